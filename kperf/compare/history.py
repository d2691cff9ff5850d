"""A measurement over commits, and where it stepped."""

import statistics
from itertools import chain

import pandas as pd
from sqlalchemy import Connection, select

from kperf.compare import commits, matching
from kperf.db import schema
from kperf.name_matching import choose
from kperf.queries import jobs
from kperf.queries.frames import Record, frame, id_list, query
from kperf.queries.selection import Filter, chosen_runs, narrowed, read_otherwise
from kperf.records import shapes
from kperf.stats.change_points import change_points
from kperf.stats.difference import MOST_RUNS, Rules

SERIES = ["label", "regime", "phase", "shape", "impl", "hardware", "model", "timing"]
_POINT = ["commit_sha", "run", "runs", "time_us", "min_us", "max_us", "step", "change_pct", "low_pct", "high_pct"]
_RECENT = 10  # commits
_LATER = ["id", "siblings", "order", "sides"]


def labels(connection: Connection) -> list[str]:
    return list(connection.scalars(select(schema.measurement.c.label).distinct().order_by("label")))


def history(connection: Connection, label: str, where: Filter, rules: Rules, shape: str | None = None) -> pd.DataFrame:
    """A row per series and commit. Other GPUs, models and kinds of timing are other series.

    Those that stepped come first. At a step, `sides` names the runs that were judged, as `compare` takes them.
    """
    known = labels(connection)
    by_kernel = [each for each in known if each.endswith(f"::{label}") or each.startswith(f"{label}[")]
    chosen = [label] if label in known else by_kernel or choose("label", label, known)
    sql = f"SELECT {matching.COLUMNS} FROM all_kernels WHERE label = :label AND correct IS NOT FALSE ORDER BY id"
    table = pd.concat([query(connection, sql, label=each) for each in chosen], ignore_index=True)
    table = narrowed(table, where, "run", "hardware", "model", "regime")
    if shape is not None:
        table = table.loc[[shapes.includes(each, shape) for each in table["shape"]]]
    if where.job is not None:
        table = table[table["run_id"].isin([run.id for run in chosen_runs(connection, Filter(job=where.job))])]
    groups, having = commits.in_order(connection), set(table["run_id"])
    leaders = jobs.leaders(connection, [run for group in groups for run in group if run.id in having])
    also = ("hardware", "model", "timing")
    found = matching.across_grids(matching.match(connection, matching.led(table, leaders), also), _successors, also)
    every = [_points(series, groups, leaders, rules) for series in sorted(found, key=lambda each: -len(each.rows))]
    every.sort(key=lambda points: not has_step(points))
    rows = [point | {"series": number} for number, points in enumerate(every, 1) for point in points]
    return frame(rows, ["series", *SERIES, *_POINT, *_LATER])


def has_step(points: list[Record]) -> bool:
    return any(point["step"] for point in points)


def _points(series: matching.Series, groups: list[commits.Runs], leaders: dict[int, int], rules: Rules) -> list[Record]:
    seen = [[run for run in group if run.id in series.rows] for group in groups]
    seen = [list({run.source_sha256: run for run in group}.values()) for group in seen if group]
    # Beside runs of commits, one without is a trial of who knows what. It is shown, but not judged.
    has_commits = sum(bool(group[0].commit_sha) for group in seen) > 1
    older = {run.id for run in read_otherwise([run for group in seen for run in group])}
    usable = [
        [run.id for run in group if (run.commit_sha or not has_commits) and run.id not in older] for group in seen
    ]
    order = commits.order_of([group for group in seen if group[0].commit_sha] or seen)
    names = {name: series.example[name] for name in SERIES}
    points = [names | _point(series, group) | {"step": None, "order": order} for group in seen]
    judged = [*chain(*usable)]
    for index, (change, before, after) in change_points([*map(series.times, usable)], rules, series.averaged).items():
        # More runs than these would only make the comparison slow.
        nearest = ({judged[place] for place in side} for side in (before[-MOST_RUNS:], after[:MOST_RUNS]))
        sides = [commits.side_name(groups, {run for run in leaders if leaders[run] in side}) for side in nearest]
        points[index] |= change._asdict() | {"step": change.verdict, "sides": sides}
    return points


def _point(series: matching.Series, group: commits.Runs) -> Record:
    times = series.times([run.id for run in group], "time_us")
    siblings = [
        {"run": run.name, "id": series.rows[run.id][0]["id"], "time_us": time_us}
        for run, time_us in zip(group, times, strict=True)
    ]
    spread = {"time_us": statistics.median(times), "min_us": min(times), "max_us": max(times)}
    return siblings[0] | spread | {"commit_sha": group[0].commit_sha, "runs": len(group), "siblings": siblings}


def _successors(same: list[matching.Series]) -> list[matching.Series]:
    """The grids that some runs lack, if no run has two of them."""
    runs = {run for series in same for run in series.rows}
    partial = [series for series in same if len(series.rows) < len(runs)]
    is_apart = sum(len(series.rows) for series in partial) == len({run for series in partial for run in series.rows})
    return partial if len(partial) > 1 and is_apart else []


def of_measurement(connection: Connection, row: Record) -> pd.DataFrame:
    """The one series that a row of `all_kernels` belongs to."""
    table = history(
        connection, row["label"], Filter(regime=row["regime"]), Rules(), matching.without_grid(row["shape"])
    )
    if len(own := table.loc[[any(each["id"] == row["id"] for each in runs) for runs in table["siblings"]], "series"]):
        return table.loc[table["series"].isin(own)]
    for name in ("hardware", "model", "impl", "timing"):
        table = table[table[name].isna() if row[name] is None else table[name] == row[name]]
    table = table.loc[[shapes.match_key(shape) == shapes.match_key(row["shape"]) for shape in table["shape"]]]
    if table["series"].nunique() > 1:
        table = table[table["phase"] == row["phase"]]
    return table if table["series"].nunique() == 1 else table.iloc[:0]


def likely_label(connection: Connection) -> str:
    """A label to open on: the one that moved most in the last commits, or else that with the most to recover."""
    recent = [group for group in commits.in_order(connection) if group[0].commit_sha][-_RECENT:]
    series = "label, shape, regime, impl, model"
    moved = query(
        connection,
        f"SELECT label FROM (SELECT {series}, avg(coalesce(trimmed_us, time_us)) AS mean_us FROM all_kernels "
        f"WHERE run_id IN ({id_list(run.id for run in chain(*recent))}) GROUP BY {series}, commit_sha) c "
        f"GROUP BY {series} HAVING count(*) > 1 ORDER BY max(mean_us) / min(mean_us) DESC LIMIT 1",
    )
    if len(moved):
        return str(moved["label"].iloc[0])
    found = query(
        connection,
        "SELECT label FROM all_kernels WHERE run_id = (SELECT id FROM run WHERE EXISTS "
        "(SELECT 1 FROM measurement WHERE run_id = run.id) ORDER BY commit_sha IS NULL, id DESC LIMIT 1) "
        "ORDER BY coalesce(recoverable_pct, 0) DESC LIMIT 1",
    )
    return str(found["label"].iloc[0])
