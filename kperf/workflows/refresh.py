"""Reads runs again that older code has read, from their sources and with their options."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from kperf import version
from kperf.db import contents, profiles, runs, schema
from kperf.db.loading import is_outdated
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.queries import advised
from kperf.queries.selection import current_runs
from kperf.records import ReadOptions
from kperf.records.runs import Run
from kperf.roofline import hardware
from kperf.wording import count
from kperf.workflows import job_updates, reading, sources, storing

_COMMUNICATES = (schema.measurement.c.kind == "collective") | (schema.measurement.c.comm_us > 0)


class Refreshed(NamedTuple):
    run: str
    outcome: str  # refreshed, current or failed
    detail: str = ""


def refresh(
    store: Store, patterns: tuple[str, ...] = (), progress: Callable[[str], None] = lambda message: None
) -> Iterator[Refreshed]:
    """Each run keeps its name, id, commit and tags. One that cannot be read stays as it is."""
    with store.reading() as connection:
        chosen = {run.id: run for pattern in patterns or (None,) for run in current_runs(connection, pattern)}
        communicating = set(connection.scalars(select(schema.measurement.c.run_id).where(_COMMUNICATES).distinct()))
        job_of = {row.run_id: row.job_id for row in connection.execute(select(schema.job_run))}
    _update_profiles(store, progress)
    together: dict[Hashable, list[tuple[Row[Any], ReadOptions]]] = defaultdict(list)
    for run in chosen.values():
        if not is_outdated(run):
            yield Refreshed(run.name, "current")
        elif altered := next((each for each in sources.states(store, run) if each[1] != "same"), None):
            state = "is missing" if altered[1] == "missing" else "has changed since it was ingested"
            yield Refreshed(run.name, "failed", f"{altered[0]} {state}")
        else:
            # Which command brought a run is not known any more, so a folder and a commit stand for it.
            origin = store.located(run.source_path).parent, run.commit_sha
            is_rank = run.id in communicating or run.id in job_of
            together[origin if is_rank else run.id].append((run, sources.stored_options(store, run)))
    for group in together.values():
        with store.writing() as connection:  # an interruption must not leave part of a job
            outcomes = {run.id: _read_again(store, connection, run, options, progress) for run, options in group}
            job_updates.gather(connection, [run_id for run_id, each in outcomes.items() if each.outcome == "refreshed"])
        yield from outcomes.values()
    _update_advice(store, set(chosen), progress)


def _update_advice(store: Store, run_ids: set[int], progress: Callable[[str], None]) -> None:
    """The advice needs only what is stored, so it is updated even where a run's file is gone."""
    with store.reading() as connection:
        versions = connection.execute(select(schema.run.c.id, schema.run.c.advised_by)).all()
    stale = [run.id for run in versions if run.id in run_ids and version.is_older_advice(run.advised_by)]
    updated = 0
    for run_id in stale:
        with store.writing() as connection:
            run = advised.run(connection, run_id)
            if not run.has_stale_advice:
                contents.replace_findings(connection, run)
                updated += 1
    if updated:
        progress(f"Recomputed the advice of {count(updated, 'run')}.")


def _update_profiles(store: Store, progress: Callable[[str], None]) -> None:
    """The database keeps its own copy of each profile that it uses."""
    with store.writing() as connection:
        if newer := [latest for each in profiles.stored(connection) if (latest := hardware.updated(each)) != each]:
            storing.change_profiles(connection, newer)
            progress(f"Updated the hardware profiles {', '.join(each.name for each in newer)}.")


def _read_again(
    store: Store, connection: Connection, run: Row[Any], options: ReadOptions, progress: Callable[[str], None]
) -> Refreshed:
    path = store.located(run.source_path)
    progress(f"Reading {path}")
    found = reading.attempt(path, options)
    if isinstance(found, KperfError):
        return Refreshed(run.name, "failed", str(found))
    if not runs.clear(connection, run.id, found, version.current()):
        return Refreshed(run.name, "failed", "it was removed meanwhile")
    storing.fill(connection, Run(run.id, run.name, found.format, run.source_path), found, options)
    return Refreshed(run.name, "refreshed")
