"""Stores which runs belong to each job, and the results of analysing them together."""

from collections.abc import Collection, Iterable
from itertools import count
from typing import Any

from sqlalchemy import Connection, select

from kperf.db import rows
from kperf.db.schema import job, job_collective, job_note, job_rank, job_run
from kperf.records.runs import RankStep


def create(connection: Connection, wanted: str, asked_name: str | None) -> int:
    """Creates a job named `wanted`, with a numeric suffix if that name is taken, and returns its id."""
    taken = set(connection.scalars(select(job.c.name)))
    names = (f"{wanted}-{number}" if number > 1 else wanted for number in count(1))
    free_name = next(name for name in names if name not in taken)
    return rows.insert_one(connection, job, name=free_name, asked_name=asked_name)


def release(connection: Connection, run_ids: Collection[int]) -> None:
    """Removes the runs from their jobs."""
    for table in (job_run, job_rank):
        connection.execute(table.delete().where(table.c.run_id.in_(run_ids)))


def add_runs(connection: Connection, job_id: int, run_ids: Collection[int]) -> None:
    """Moves the runs into the job, out of any other."""
    new = sorted(set(run_ids) - set(runs_of(connection, job_id)))
    release(connection, new)
    rows.insert(connection, job_run, ({"run_id": run_id, "job_id": job_id} for run_id in new))


def drop_empty(connection: Connection) -> None:
    connection.execute(job.delete().where(job.c.id.not_in(select(job_run.c.job_id))))


def of_runs(connection: Connection, run_ids: Collection[int] | None = None) -> set[int]:
    """Returns the ids of the jobs that contain these runs, or of all jobs if `run_ids` is None."""
    memberships = connection.execute(select(job_run.c.run_id, job_run.c.job_id))
    return {job_id for run_id, job_id in memberships if run_ids is None or run_id in run_ids}


def runs_of(connection: Connection, job_id: int) -> list[int]:
    return list(connection.scalars(select(job_run.c.run_id).where(job_run.c.job_id == job_id).order_by("run_id")))


def with_job_advice(connection: Connection, job_ids: Collection[int]) -> set[int]:
    """Returns the runs whose findings depend on these jobs: each job's pace setter, and the ranks that wait for it."""
    depends = job_rank.c.sets_pace | job_rank.c.wait_us.is_not(None)
    return set(connection.scalars(select(job_rank.c.run_id).where(depends, job_rank.c.job_id.in_(job_ids))))


def write(
    connection: Connection,
    job_id: int,
    world_size: int | None,
    ranks: Iterable[RankStep],
    collectives: Iterable[dict[str, Any]],
    notes: Iterable[str],
) -> None:
    for table in (job_rank, job_collective, job_note):
        connection.execute(table.delete().where(table.c.job_id == job_id))
    connection.execute(job.update().where(job.c.id == job_id).values(world_size=world_size))
    rows.insert(connection, job_rank, (rank._asdict() | {"job_id": job_id} for rank in ranks))
    rows.insert_list(connection, job_collective, job_id, collectives)
    rows.insert_list(connection, job_note, job_id, ({"note": note} for note in notes))
