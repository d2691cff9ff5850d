"""Re-reads the runs that an older version of kperf ingested, from their source files and with their options."""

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
    """Yields each run's outcome. A run keeps its name, id, commit and tags; one that cannot be read is unchanged."""
    with store.reading() as connection:
        chosen = {run.id: run for pattern in patterns or (None,) for run in current_runs(connection, pattern)}
        communicating = set(connection.scalars(select(schema.measurement.c.run_id).where(_COMMUNICATES).distinct()))
        job_of = {row.run_id: row.job_id for row in connection.execute(select(schema.job_run))}
    _update_profiles(store, progress)
    groups: dict[Hashable, list[tuple[Row[Any], ReadOptions]]] = defaultdict(list)
    for run in chosen.values():
        if not is_outdated(run):
            yield Refreshed(run.name, "current")
        elif problem := _file_problem(store, run):
            yield Refreshed(run.name, "failed", problem)
        else:
            # Which command ingested a run is not stored, so ranks with the same folder and commit are read together.
            origin = store.located(run.source_path).parent, run.commit_sha
            is_rank = run.id in communicating or run.id in job_of
            groups[origin if is_rank else run.id].append((run, sources.stored_options(store, run)))
    for group in groups.values():
        with store.writing() as connection:  # one transaction, so that an interruption cannot leave half a job
            results = {run.id: _read_again(store, connection, run, options, progress) for run, options in group}
            refreshed_ids = [run_id for run_id, result in results.items() if result.outcome == "refreshed"]
            job_updates.gather(connection, refreshed_ids)
        yield from results.values()
    _update_advice(store, set(chosen), progress)


def _file_problem(store: Store, run: Row[Any]) -> str | None:
    """Describes the first of the run's files that is missing or has changed, if any."""
    for path, state in sources.states(store, run):
        if state == "missing":
            return f"{path} is missing"
        if state == "changed":
            return f"{path} has changed since it was ingested"
    return None


def _update_advice(store: Store, run_ids: set[int], progress: Callable[[str], None]) -> None:
    """Recomputes outdated findings. This needs only stored data, so it works even if a run's file is gone."""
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
    """Updates the database's own copies of the hardware profiles that it uses."""
    with store.writing() as connection:
        newer = [latest for stored in profiles.stored(connection) if (latest := hardware.updated(stored)) != stored]
        if newer:
            storing.change_profiles(connection, newer)
            progress(f"Updated the hardware profiles {', '.join(profile.name for profile in newer)}.")


def _read_again(
    store: Store, connection: Connection, run: Row[Any], options: ReadOptions, progress: Callable[[str], None]
) -> Refreshed:
    path = store.located(run.source_path)
    progress(f"Reading {path}")
    result = reading.attempt(path, options)
    if isinstance(result, KperfError):
        return Refreshed(run.name, "failed", str(result))
    if not runs.clear(connection, run.id, result, version.current()):
        return Refreshed(run.name, "failed", "the run was removed during the refresh")
    storing.fill(connection, Run(run.id, run.name, result.format, run.source_path), result, options)
    return Refreshed(run.name, "refreshed")
