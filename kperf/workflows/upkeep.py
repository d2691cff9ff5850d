"""Removes runs, changes hardware profiles, and copies a database."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import func, select

from kperf.db import profiles, runs, schema
from kperf.db.clone import clone
from kperf.db.job_tables import of_runs
from kperf.db.store import Connection, Store
from kperf.errors import KperfError
from kperf.ingest.results import nccl_tests
from kperf.queries.selection import named_runs
from kperf.roofline.hardware import Profile, read_profiles
from kperf.workflows import job_updates
from kperf.workflows.storing import change_profiles


def remove_runs(store: Store, patterns: tuple[str, ...]) -> list[str]:
    """Removes the matching runs, and returns their names. If any pattern matches nothing, nothing is removed."""
    with store.reading() as connection:
        names = named_runs(connection, patterns)
    with store.writing() as connection:
        removed = connection.execute(select(schema.run).where(schema.run.c.name.in_(names))).all()
        # Results of nccl-tests are the ceilings for collectives, so removing them affects every job.
        affects_all_jobs = any(run.format == nccl_tests.FORMAT for run in removed)
        affected = of_runs(connection, None if affects_all_jobs else {run.id for run in removed})
        runs.remove(connection, names)
        job_updates.update(connection, affected)
    return names


def add_profiles(store: Store, path: Path) -> tuple[list[Profile], int]:
    """Returns the profiles, and how many measurements got new floors."""
    with store.writing() as connection:
        added = read_profiles(path, profiles.catalog(connection).profiles)
        return added, change_profiles(connection, added)


def remove_profile(store: Store, name: str) -> int:
    with store.writing() as connection:
        return change_profiles(connection, remove=name)


@contextmanager
def _copying(source: Store, target: Store) -> Iterator[Connection]:
    """Yields a writer of the target, which has all the source's rows."""
    if source.is_sqlite and target.path and not os.path.lexists(target.path):
        with source.copying_file(target.path) as writer:
            yield writer
        return
    not_empty = KperfError(f"{target.name} already holds data; copy into a new or empty database")
    if target.path and source.is_at(target.path):
        raise not_empty
    with source.reading() as reader, target.filling() as writer:
        if any(writer.execute(select(table).limit(1)).first() for table in (schema.run, schema.plan, schema.profile)):
            raise not_empty
        clone(reader, writer)
        yield writer


def copy(source: Store, target: Store) -> int:
    """Copies a consistent snapshot, including ids, into an empty database. Returns the number of runs."""
    with _copying(source, target) as writer:
        # A relative path is relative to its database's folder, so it has to be rewritten for the target.
        for column in (schema.run.c.source_path, schema.run_file.c.path):
            paths = {path: target.stored_path(source.located(path)) for path in writer.scalars(select(column))}
            for old, new in paths.items():
                if old != new:
                    writer.execute(column.table.update().where(column == old).values({column: new}))
        return writer.scalars(select(func.count()).select_from(schema.run)).one()
