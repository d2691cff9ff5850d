"""Queries a series, which is the runs of one benchmark suite night after night."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row, func, select

from kperf.db import profiles, schema
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.records import RESULT_FORMATS
from kperf.records.nights import BENCHMARK, SKIPPED, TEST_KEY
from kperf.wording import count

_NIGHT_COLUMNS = ["run_id", "run", "series", "measured_at", "commit_sha", "subject", "hardware"]
_EARLIER_RUNS_SEARCHED = 30  # for the op of a test that crashed before it recorded one


def in_order(runs: Iterable[Row[Any]]) -> list[Row[Any]]:
    """Returns rows of `run`, oldest first. One with no date follows the runs of its series that were stored before."""
    latest: dict[str | None, tuple[datetime, int]] = defaultdict(lambda: (datetime.min, 0))
    positioned = []
    for run in sorted(runs, key=lambda run: (run.ingested_at, run.id)):
        moment = run.measured_at or run.committed_at
        position = (moment, run.commit_depth or 0) if moment else latest[run.series]
        latest[run.series] = max(latest[run.series], position)
        positioned.append((position, run))
    return [run for _, run in sorted(positioned, key=lambda pair: pair[0])]


def places(connection: Connection) -> dict[int, int]:
    """Returns a sort key by run id: the id itself, but permuted within each series so that its nights are in order."""
    ids_by_series = defaultdict(list)
    for run in in_order(connection.execute(select(schema.run))):
        ids_by_series[run.series or run.id].append(run.id)
    return {run_id: place for ids in ids_by_series.values() for run_id, place in zip(ids, sorted(ids), strict=True)}


def _conditions(connection: Connection) -> dict[int, tuple[str | None, str | None]]:
    """Returns the hardware and model of each run of a series, from its first measurement."""
    run = schema.run.c
    row = schema.measurement.c
    first_row = (row.run_id == run.id) & (row.position == 0)
    # An outer join makes SQLite look up one row per run. With an inner join it scans every measurement.
    statement = select(run.id, row.gpu, row.model).outerjoin_from(schema.run, schema.measurement, first_row)
    catalog = profiles.catalog(connection)
    found = connection.execute(statement.where(run.series.is_not(None)))
    return {run_id: (gpu and catalog.name_of(gpu), model) for run_id, gpu, model in found}


def newest(connection: Connection, runs: Sequence[Row[Any]]) -> list[Row[Any]]:
    """Returns the runs without those that a later night of their series, on the same GPU and model, supersedes."""
    members = [run for run in runs if run.series is not None]
    if not members:
        return list(runs)
    conditions = _conditions(connection)
    last_of_series: dict[str, Row[Any]] = {}
    last_of_group: dict[tuple[Any, ...], Row[Any]] = {}
    superseded = set()
    for run in reversed(in_order(members)):
        last = last_of_series.setdefault(run.series, run)
        hardware, model = conditions[run.id]
        if hardware:  # without one, as when every benchmark crashed, any later night supersedes it
            last = last_of_group.setdefault((run.series, hardware, model), run)
        if not _is_same_night(run, last):
            superseded.add(run.id)
    return [run for run in runs if run.id not in superseded]


def _is_same_night(run: Row[Any], other: Row[Any]) -> bool:
    """Returns whether the two have one commit and one day, as repeats, shards and ranks do."""
    night, other_night = ((side.commit_sha, side.measured_at and side.measured_at.date()) for side in (run, other))
    if any((*night, *other_night)):
        return night == other_night
    # Tables with no commit or date may share a name such as results.csv by chance.
    is_chance = run.format in RESULT_FORMATS and "series" not in json.loads(run.options)
    return is_chance or run.id == other.id


def notes(connection: Connection, shown: Sequence[Row[Any]], has_chosen_newest: bool) -> list[str]:
    """Returns sentences on what the shown runs leave out: earlier nights, and benchmarks that crashed."""
    result = []
    run = schema.run.c
    if has_chosen_newest:
        sizes = connection.execute(select(run.series, func.count()).where(run.is_current).group_by(run.series))
        shown_sizes = Counter(row.series for row in shown if row.series)
        for name, size in sizes:
            if 0 < shown_sizes[name] < size:
                earlier = count(size - shown_sizes[name], "earlier run")
                result.append(f"Series {name} has {earlier}, not shown; name one with --run, or all with --run '*'.")
    problem = schema.run_problem.c
    is_crash = (problem.suite == BENCHMARK) & (problem.outcome != SKIPPED)
    crashes = select(problem.run_id, func.count()).where(is_crash).group_by(problem.run_id).order_by(problem.run_id)
    names = {row.id: row.name for row in shown}
    for run_id, number in connection.execute(crashes):
        if run_id in names:
            failed = count(number, "benchmark test")
            result.append(f"{failed} failed in {names[run_id]}, with no time; the view test_problems lists them.")
    return result


def nights(connection: Connection, series: str | None = None) -> pd.DataFrame:
    """Returns a row per current run of that series, or of every series, oldest first."""
    run = schema.run.c
    is_member = run.series.is_not(None) if series is None else run.series == series
    conditions = _conditions(connection)
    rows = []
    for row in in_order(connection.execute(select(schema.run).where(run.is_current, is_member))):
        hardware, _ = conditions[row.id]
        rows.append((row.id, row.name, row.series, row.measured_at, row.commit_sha, row.subject, hardware))
    return frame(rows, _NIGHT_COLUMNS)


def environment(connection: Connection, run_id: int) -> pd.DataFrame:
    """Returns what the run's `meta.json` says, in its order."""
    sql = "SELECT section, key, value FROM run_setting WHERE run_id = :run ORDER BY position"
    return query(connection, sql, run=run_id)


def test_problems(connection: Connection, run_ids: Collection[int]) -> pd.DataFrame:
    """Returns the runs' tests that did not pass. A benchmark that names no op gets the one that it had before."""
    table = query(
        connection,
        "SELECT p.run_id, r.name AS run, p.suite, p.test, p.op, p.workload, p.dtype, p.outcome, p.message "
        f"FROM run_problem p JOIN run r ON r.id = p.run_id WHERE p.run_id IN ({id_list(run_ids)}) "
        "ORDER BY p.run_id, p.position",
    )
    rows = records(table)
    crashes = defaultdict(list)
    for row in rows:
        if row["op"] is None and row["suite"] == BENCHMARK and row["outcome"] != SKIPPED:
            crashes[row["run_id"]].append(row)
    for run_id, unnamed in crashes.items():
        _name_ops(connection, run_id, unnamed)
    return frame(rows, list(table.columns))


def _name_ops(connection: Connection, run_id: int, unnamed: list[Record]) -> None:
    """Sets each problem's op from the latest earlier night in which its test has a measurement."""
    run = schema.run.c
    series = select(run.series).where(run.id == run_id).scalar_subquery()
    ids = [row.id for row in in_order(connection.execute(select(schema.run).where(run.series == series)))]
    earlier_ids = ids[: ids.index(run_id)] if ids else []
    measurement = schema.measurement.c
    key = schema.measurement_key.c
    tests = select(key.value, measurement.workload, measurement.label).join(schema.measurement)
    for earlier_id in earlier_ids[::-1][:_EARLIER_RUNS_SEARCHED]:
        found = connection.execute(tests.where(measurement.run_id == earlier_id, key.key == TEST_KEY))
        labels = {(function, workload): label for function, workload, label in found}
        for row in unnamed:
            row["op"] = labels.get((row["test"].partition("[")[0], row["workload"]))
        if not (unnamed := [row for row in unnamed if row["op"] is None]):
            return
