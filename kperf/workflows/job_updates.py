"""Groups stored runs into jobs, and stores the analysis across each job's ranks."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection, func, select

from kperf.analysis import findings
from kperf.analysis.job_analysis import Job, candidate, grouped
from kperf.db import contents, job_tables, loading, profiles, schema
from kperf.ingest.results import nccl_tests
from kperf.jobs import ceilings, grouping


def any_communicates(connection: Connection, run_ids: Collection[int]) -> bool:
    return any(run.communicates for run in loading.outlines(connection, run_ids))


def gather(connection: Connection, run_ids: Collection[int], asked_name: str | None = None) -> list[int]:
    """Assigns the runs of one command to jobs, and returns the ids of those jobs.

    A run that is already in a job of several runs moves only to a job that the user names with `asked_name`.
    """
    job = schema.job.c
    query = select(job.id, job.asked_name, func.count().label("size")).join(schema.job_run).group_by(job.id)
    stored_jobs = connection.execute(query).all()
    jobs_before = job_tables.of_runs(connection, run_ids)
    if asked_name:
        kept = [row for row in stored_jobs if row.asked_name == asked_name]
    else:
        kept = [row for row in stored_jobs if row.id in jobs_before and (row.asked_name or row.size > 1)]
    members = {row.id: job_tables.runs_of(connection, row.id) for row in kept}
    unplaced = set(run_ids).difference(*members.values())
    moved_out = unplaced & job_tables.with_job_advice(connection, [row.id for row in stored_jobs if row.size > 1])
    for run_id in moved_out:
        _advise_alone(connection, run_id)
    if unplaced:
        # Runs are added to a job that the user named only if they name it again.
        open_jobs = [row.id for row in kept if asked_name or not row.asked_name]
        candidates = [candidate(loading.outlines(connection, members[job_id]), job_id) for job_id in open_jobs]
        jobs = grouped(loading.outlines(connection, unplaced), candidates, bool(asked_name))
        _store_membership(connection, jobs, asked_name)
    jobs_after = job_tables.of_runs(connection, run_ids)
    update(connection, jobs_before | jobs_after)
    return sorted(jobs_after)


def _store_membership(connection: Connection, candidates: list[grouping.Candidate], asked_name: str | None) -> None:
    job_tables.release(connection, [run_id for job in candidates if job.job_id is None for run_id in job.run_ids])
    job_tables.drop_empty(connection)  # so that their names can be reused
    run = schema.run.c
    for job in sorted(candidates, key=lambda job: min(job.run_ids)):
        runs = connection.execute(select(run.name, run.source_path).where(run.id.in_(job.run_ids))).all()
        name = asked_name or grouping.name_for([row.name for row in runs], [row.source_path for row in runs])
        job_tables.add_runs(connection, job.job_id or job_tables.create(connection, name, asked_name), job.run_ids)


def _advise_alone(connection: Connection, run_id: int) -> None:
    """Recomputes a run's findings as if it were not part of a job."""
    alone = replace(loading.run(connection, run_id), ranks=())
    contents.replace_findings(connection, findings.with_findings(alone, profiles.catalog(connection)))


def update(connection: Connection, job_ids: Iterable[int]) -> None:
    """Recomputes the jobs' analysis. Call it whenever a job's runs, their floors or the ceilings have changed."""
    job_tables.drop_empty(connection)
    for job_id in sorted(set(job_ids) & job_tables.of_runs(connection)):
        runs = loading.outlines(connection, job_tables.runs_of(connection, job_id))
        job = Job(runs, partial(loading.run, connection))
        catalog = profiles.catalog(connection)
        link_tests = ceilings.timed(loading.of_format(connection, nccl_tests.FORMAT))
        pace = job.advised(catalog)
        waiting = findings.waiting_runs(job.steps)
        for run_id in job_tables.with_job_advice(connection, [job_id]) - waiting - {pace and pace.id}:
            _advise_alone(connection, run_id)
        collectives = (row._asdict() for row in job.collectives(catalog, link_tests))
        job_tables.write(connection, job_id, job.world_size, job.steps, collectives, job.notes())
        contents.drop_findings(connection, waiting)
        if pace:
            contents.replace_findings(connection, pace)
