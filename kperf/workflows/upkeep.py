"""Removing runs, changing hardware profiles, and copying a database."""

from pathlib import Path

from sqlalchemy import func, select

from kperf.db import profiles, runs, schema
from kperf.db.clone import clone
from kperf.db.job_tables import of_runs
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.ingest.results import nccl_tests
from kperf.queries.selection import named_runs
from kperf.roofline.hardware import Profile, read_profiles
from kperf.workflows import job_updates
from kperf.workflows.storing import change_profiles


def remove_runs(store: Store, patterns: tuple[str, ...]) -> list[str]:
    """If any pattern matches nothing, nothing is removed."""
    with store.reading() as connection:
        names = named_runs(connection, patterns)
    with store.writing() as connection:
        doomed = connection.execute(select(schema.run).where(schema.run.c.name.in_(names))).all()
        were_ceilings = any(run.format == nccl_tests.FORMAT for run in doomed)
        affected = of_runs(connection, None if were_ceilings else {run.id for run in doomed})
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


def copy(source: Store, target: Store) -> int:
    """Copies one consistent state, ids included, into an empty database. Returns the number of runs."""
    occupied = KperfError(f"{target.name} already holds data; copy into a new or empty database")
    if target.path and source.is_at(target.path):
        raise occupied
    with source.reading() as theirs, target.filling() as ours:
        if any(ours.execute(select(table).limit(1)).first() for table in (schema.run, schema.plan, schema.profile)):
            raise occupied
        clone(theirs, ours)
        for column in (schema.run.c.source_path, schema.run_file.c.path):  # relative ones were to the other folder
            paths = {path: target.stored_path(source.located(path)) for path in ours.scalars(select(column))}
            for old, new in ((old, new) for old, new in paths.items() if old != new):
                ours.execute(column.table.update().where(column == old).values({column: new}))
        return ours.scalars(select(func.count()).select_from(schema.run)).one()
