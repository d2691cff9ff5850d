"""Forms jobs from stored runs, and stores what their ranks say together."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection, func, select

from kperf.analysis import findings
from kperf.analysis.job_analysis import Job, candidate, grouped
from kperf.db import contents, job_tables, loading, profiles
from kperf.db.schema import job, job_run, run
from kperf.ingest.results import nccl_tests
from kperf.jobs import ceilings, grouping


def any_communicates(connection: Connection, run_ids: Collection[int]) -> bool:
    return any(each.communicates for each in loading.outlines(connection, run_ids))


def gather(connection: Connection, run_ids: Collection[int], asked_name: str | None = None) -> list[int]:
    """Puts the runs of one command into jobs, and returns those jobs. A run leaves a job only for a named one."""
    sizes = connection.execute(select(job.c.id, job.c.asked_name, func.count()).join(job_run).group_by(job.c.id)).all()
    before = job_tables.of_runs(connection, run_ids)
    if asked_name:
        kept = {id_ for id_, asked, _ in sizes if asked == asked_name}
    else:
        kept = {id_ for id_, asked, size in sizes if id_ in before and (asked or size > 1)}
    settled = {id_: job_tables.runs_of(connection, id_) for id_ in kept}
    offered = set(run_ids) - {run_id for each in settled.values() for run_id in each}
    if offered:
        closed = set() if asked_name else {id_ for id_, asked, _ in sizes if asked}
        stored = [
            candidate(loading.outlines(connection, each), id_) for id_, each in settled.items() if id_ not in closed
        ]
        for run_id in job_tables.paces(connection, [id_ for id_, _, size in sizes if size > 1]) & offered:
            _advise_alone(connection, run_id)  # its findings were those of the job that it leaves
        _enrol(connection, grouped(loading.outlines(connection, offered), stored, bool(asked_name)), asked_name)
    after = job_tables.of_runs(connection, run_ids)
    update(connection, before | after)
    return sorted(after)


def _enrol(connection: Connection, found: list[grouping.Candidate], asked_name: str | None) -> None:
    job_tables.release(connection, [run_id for each in found if each.job_id is None for run_id in each.run_ids])
    job_tables.drop_empty(connection)  # which frees their names
    for each in sorted(found, key=lambda each: min(each.run_ids)):
        runs = connection.execute(select(run.c.name, run.c.source_path).where(run.c.id.in_(each.run_ids))).all()
        name = asked_name or grouping.name_for([row.name for row in runs], [row.source_path for row in runs])
        job_tables.enrol(connection, each.job_id or job_tables.create(connection, name, asked_name), each.run_ids)


def _advise_alone(connection: Connection, run_id: int) -> None:
    alone = replace(loading.run(connection, run_id), ranks=())
    contents.replace_findings(connection, findings.with_findings(alone, profiles.catalog(connection)))


def update(connection: Connection, job_ids: Iterable[int]) -> None:
    """Call it whenever a job's runs, their floors or the ceilings have changed."""
    job_tables.drop_empty(connection)
    for job_id in sorted(set(job_ids) & job_tables.of_runs(connection)):
        found = Job(
            loading.outlines(connection, job_tables.runs_of(connection, job_id)), partial(loading.run, connection)
        )
        catalog, timed = profiles.catalog(connection), ceilings.timed(loading.of_format(connection, nccl_tests.FORMAT))
        pace, table = found.advised(catalog), found.collectives(catalog, timed)
        for run_id in job_tables.paces(connection, [job_id]) - {pace and pace.id}:
            _advise_alone(connection, run_id)
        job_tables.write(
            connection, job_id, found.world_size, found.steps, (row._asdict() for row in table), found.notes()
        )
        if pace:
            contents.replace_findings(connection, pace)
