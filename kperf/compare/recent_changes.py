"""Finds the labels whose recent history has a change point or a wrong result, without judging every series."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from itertools import chain

from sqlalchemy import Connection, func, select

from kperf.compare import commits, history, matching
from kperf.db import schema
from kperf.queries.frames import Record, id_list, query, records
from kperf.stats.difference import MIN_RUNS, Rules

# "Recent" is as many commits as have this many measurements, within these limits.
_MAX_MEASUREMENTS = 20_000
_MIN_COMMITS = 8
_MAX_COMMITS = 60
_MAX_JUDGED_SERIES = 100


def by_label(connection: Connection, rules: Rules) -> dict[str, list[Record]]:
    """Returns the labels that have news, the worst first, each with the recent points of its most urgent series."""
    groups = commits.in_order(connection)
    suspect_ids = _suspects(connection, _recent_run_ids(connection, groups), rules)
    if not suspect_ids:
        return {}
    table = query(
        connection, f"SELECT {matching.COLUMNS} FROM all_kernels WHERE id IN ({id_list(suspect_ids)}) ORDER BY id"
    )
    histories = history.of_rows(connection, table, groups, rules)
    news = list(filter(_has_news, histories))
    news.sort(key=lambda points: (history.urgency(points), -max(abs(point.get("change_pct", 0)) for point in points)))
    found: dict[str, list[Record]] = {}
    for points in news:
        found.setdefault(points[0]["label"], points)
    return found


def _has_news(points: list[Record]) -> bool:
    """A single jump among runs without a commit is no news, because they may be of different programs."""
    steps = [point for point in points if point["step"]]
    is_step = any(point["commit_sha"] or point["step"] != history.UNCONFIRMED for point in steps)
    return is_step or points[-1]["result"] == history.WRONG


def _recent_run_ids(connection: Connection, groups: list[commits.Runs]) -> list[int]:
    """Returns the runs of the recent commits, oldest first."""
    run_id = schema.measurement.c.run_id
    candidates = [run.id for run in chain(*groups[-_MAX_COMMITS:])]
    counts = connection.execute(select(run_id, func.count()).where(run_id.in_(candidates)).group_by(run_id))
    sizes = {row[0]: row[1] for row in counts}
    run_ids: list[int] = []
    for number, group in enumerate(reversed(groups[-_MAX_COMMITS:])):
        if number >= _MIN_COMMITS and sum(sizes.get(id_, 0) for id_ in run_ids) > _MAX_MEASUREMENTS:
            break
        run_ids[:0] = [run.id for run in group]
    return run_ids


def _suspects(connection: Connection, run_ids: list[int], rules: Rules) -> list[int]:
    """Returns the measurements of the series that moved the most. A library's rivals are left out."""
    table = query(
        connection,
        "SELECT m.id, run_id, label, shape, regime, impl, workload, m.model, m.gpu, correct, "
        "coalesce(trimmed_us, time_us) AS time_us FROM measurement m JOIN run r ON r.id = m.run_id "
        f"WHERE run_id IN ({id_list(run_ids)}) AND coalesce(impl = r.subject, TRUE)",
    )
    table["shape"] = table["shape"].map({shape: matching.without_grid(shape) for shape in set(table["shape"])})
    position = {run_id: index for index, run_id in enumerate(run_ids)}
    by_series: dict[Hashable, list[Record]] = defaultdict(list)
    for row in sorted(records(table), key=lambda row: position[row["run_id"]]):
        by_series[tuple(row[name] for name in ("label", "shape", "regime", "impl", "workload", "model", "gpu"))].append(
            row
        )
    movements = [(_movement(rows), rows) for rows in by_series.values()]
    movements.sort(key=lambda pair: pair[0], reverse=True)
    moved = [rows for movement, rows in movements if 100 * (movement - 1) >= rules.min_change_pct]
    return [row["id"] for rows in moved[:_MAX_JUDGED_SERIES] for row in rows]


def _movement(rows: list[Record]) -> float:
    """Returns the ratio between the highest and lowest lasting level, or of the last run to the median if larger."""
    if rows[-1]["correct"] is not None and not rows[-1]["correct"]:
        return float("inf")
    times_us = sorted(row["time_us"] for row in rows)
    # A level has at least MIN_RUNS runs, so fewer outliers than that do not count.
    lasting = times_us[-MIN_RUNS] / times_us[MIN_RUNS - 1] if len(times_us) >= 2 * MIN_RUNS else 1
    last = rows[-1]["time_us"] / statistics.median(times_us)
    return float(max(lasting, last, 1 / last))


def likely_label(connection: Connection, news: dict[str, list[Record]]) -> str:
    """Returns the label with the most urgent news, or else the newest run's with the most recoverable time."""
    if news:
        return next(iter(news))
    most_recoverable = query(
        connection,
        "SELECT label FROM all_kernels WHERE run_id = (SELECT id FROM run WHERE EXISTS "
        "(SELECT 1 FROM measurement WHERE run_id = run.id) ORDER BY commit_sha IS NULL, id DESC LIMIT 1) "
        "ORDER BY coalesce(recoverable_pct, 0) DESC LIMIT 1",
    )
    return str(most_recoverable["label"].iloc[0])
