"""Resolves the names and globs that a user typed to existing runs, regimes and models."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row, select

from kperf.db import schema
from kperf.db.loading import is_outdated
from kperf.errors import KperfError, NoMatch
from kperf.name_matching import choose
from kperf.queries import series
from kperf.records import TRACE_FORMATS
from kperf.wording import first_few

NO_PLAN = "none"
_RUN_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Filter:
    """A field that is None matches everything. If `plan` is None, the newest plan that fits is used."""

    run: str | None = None
    model: str | None = None
    hardware: str | None = None
    regime: str | None = None
    plan: str | None = None
    job: str | None = None
    version: int | None = None  # the id of a run, which may be an earlier version

    def for_folding(self, by: str | None) -> "Filter":
        """Returns the filter for grouping by `by`. A phase or module is split by a plan only if one is named."""
        return replace(self, plan=self.plan or NO_PLAN) if by in ("phase", "module") else self


def narrowed(rows: pd.DataFrame, where: Filter, *columns: str) -> pd.DataFrame:
    """Returns the rows that pass the filter in the given columns."""
    for column in columns:
        if (pattern := getattr(where, column)) is not None:
            rows = rows[rows[column].isin(choose(column, pattern, set(rows[column].dropna())))]
    return rows


def current_runs(connection: Connection, pattern: str | None = None) -> list[Row[Any]]:
    """Returns the current runs that match the pattern. If none does, it is matched against the names of jobs."""
    runs = {
        row.name: row for row in connection.execute(select(schema.run).where(schema.run.c.is_current).order_by("id"))
    }
    if pattern is None:
        return list(runs.values())
    try:
        return [runs[name] for name in choose("run", pattern, runs)]
    except NoMatch:
        if run_ids := runs_of_jobs(connection, pattern):
            return [run for run in runs.values() if run.id in run_ids]
        raise


def named_runs(connection: Connection, patterns: Iterable[str]) -> list[str]:
    """Returns the names of the runs, or of the jobs' runs, that match. Raises if a pattern matches nothing."""
    return list(dict.fromkeys(run.name for pattern in patterns for run in current_runs(connection, pattern)))


def _jobs(connection: Connection) -> list[tuple[str, int]]:
    """Returns (job name, run id) for each run of each job."""
    rows = connection.execute(select(schema.job.c.name, schema.job_run.c.run_id).join(schema.job_run))
    return [(name, run_id) for name, run_id in rows]


def runs_of_jobs(connection: Connection, pattern: str) -> set[int]:
    return {run_id for name, run_id in _jobs(connection) if name == pattern or fnmatch.fnmatchcase(name, pattern)}


def chosen_runs(connection: Connection, where: Filter) -> list[Row[Any]]:
    """Returns the current runs that match the filter's run and job, or the one version that it names.

    Of a series, that is only the newest night, unless the filter names runs or jobs.
    """
    if where.version is not None:
        return list(connection.execute(select(schema.run).where(schema.run.c.id == where.version)))
    if nights := _nights_to_choose_from(connection, where):
        return series.newest(connection, nights)
    runs = current_runs(connection, where.run)
    if where.job is None:
        return runs
    known = _jobs(connection)
    names = set(choose("job", where.job, {name for name, _ in known}))
    wanted = {run_id for name, run_id in known if name in names}
    return [run for run in runs if run.id in wanted]


def _nights_to_choose_from(connection: Connection, where: Filter) -> list[Row[Any]]:
    """Returns all runs if the filter names none, or those of the series that it names. A run's name comes first."""
    if where.job is not None or where.version is not None:
        return []
    runs = current_runs(connection)
    if any(run.name == where.run for run in runs):
        return []
    return [run for run in runs if where.run in (None, run.series)]


def left_out(connection: Connection, where: Filter, shown: Sequence[Row[Any]]) -> list[str]:
    """Returns notes on the earlier nights and the crashed benchmarks that the runs which a filter chose do not show."""
    notes = series.notes(connection, shown, bool(_nights_to_choose_from(connection, where)))
    if len(shown) == 1 and where.run == shown[0].name == shown[0].series:
        last = series.in_order(run for run in current_runs(connection) if run.series == where.run)[-1]
        if last.name != where.run:
            notes.append(f"This is the run named {where.run}. The newest of its series is {last.name}.")
    return notes


def one_run(connection: Connection, name: str) -> Row[Any]:
    runs = chosen_runs(connection, Filter(name))
    if len(runs) > 1:
        raise KperfError(f"{name!r} matches {len(runs)} runs; name one")
    return runs[0]


def read_otherwise(runs: Sequence[Row[Any]]) -> list[Row[Any]]:
    """Returns the traces that were read by a different version of kperf than the most recently read one.

    The way a trace's steps and calls are timed changes between versions. A record's times do not depend on the version.
    """
    traces = [run for run in runs if run.format in TRACE_FORMATS]
    latest = max(traces, key=lambda run: (not is_outdated(run), run.id), default=None)
    return [run for run in traces if latest and run.read_by != latest.read_by]


def outdated(runs: Iterable[Row[Any]]) -> list[str]:
    """Returns a note if an older version of kperf read any of these runs."""
    names = [run.name for run in runs if is_outdated(run)]
    if not names:
        return []
    listed = first_few(names, _RUN_NAMES_SHOWN)
    return [f"An older kperf read {listed}, so steps and floors may be out of date; `kperf refresh` reads runs again."]
