"""Follows a measurement across commits, and finds the commits at which its time changed."""

import statistics
from collections.abc import Callable, Collection
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection, select

from kperf.compare import attempts, commits, matching
from kperf.db import schema
from kperf.name_matching import choose
from kperf.queries import jobs
from kperf.queries.frames import Record, frame, query
from kperf.queries.selection import Filter, chosen_runs, narrowed, read_otherwise
from kperf.records import shapes
from kperf.stats import from_history
from kperf.stats.change_points import change_points
from kperf.stats.difference import MAX_RUNS, Rules

SERIES = ["label", "regime", "phase", "shape", "impl", "hardware", "model", "timing"]
_POINT = ["commit_sha", "run", "runs", "time_us", "min_us", "max_us", "step", "change_pct", "low_pct", "high_pct"]
_DETAILS = ["id", "siblings", "order", "sides", "result"]
_CONDITIONS = ("hardware", "model", "timing")  # measurements that differ in these belong to different series
UNCONFIRMED = "unconfirmed"
WRONG = "wrong"


def labels(connection: Connection) -> list[str]:
    return list(connection.scalars(select(schema.measurement.c.label).distinct().order_by("label")))


def of_label(
    connection: Connection, label: str, where: Filter, rules: Rules, shape: str | None, locate: Callable[[str], Path]
) -> pd.DataFrame:
    """Returns the attempts if the label names problems, and otherwise its `history` over commits.

    Solutions that were measured with `--commit` at several commits are followed over those.
    """
    found = [attempts.stored(connection, name, locate) for name in _chosen_labels(connection, label)]
    if not all(found):
        return history(connection, label, where, rules, shape)
    measurements = _measurements(connection, label, where, shape)  # each attempt's run has the reference's
    commits_of_runs = select(schema.run.c.commit_sha).where(schema.run.c.name.in_(set(measurements["run"]))).distinct()
    if len(set(connection.scalars(commits_of_runs)) - {None}) > 1:
        return history(connection, label, where, rules, shape)
    table = pd.concat([attempts.history(of_problem, shape) for of_problem in found], ignore_index=True)
    return table[table["run"].isin(measurements["run"])]


def history(connection: Connection, label: str, where: Filter, rules: Rules, shape: str | None = None) -> pd.DataFrame:
    """Returns a row for each series and commit. The series with news come first.

    At a change point, `step` is the verdict, and `sides` names the compared runs in the form that `compare` takes.
    A recent jump with too few runs for that has the step `unconfirmed`.
    A commit with a wrong result has the `result` `wrong`. The times of its wrong runs are not judged.
    """
    histories = of_rows(connection, _measurements(connection, label, where, shape), commits.in_order(connection), rules)
    for number, points in enumerate(histories, 1):
        for point in points:
            point["series"] = number
    return frame(chain(*histories), ["series", *SERIES, *_POINT, *_DETAILS])


def of_rows(
    connection: Connection, table: pd.DataFrame, groups: list[commits.Runs], rules: Rules
) -> list[list[Record]]:
    """Returns the points of each series in the table of measurements, ordered by `urgency`."""
    run_ids = set(table["run_id"])
    leaders = jobs.leaders(connection, [run for group in groups for run in group if run.id in run_ids])
    matched = matching.match(connection, matching.with_jobs_as_runs(table, leaders), _CONDITIONS)
    all_series = matching.join_across_grids(matched, _successive_grids, _CONDITIONS)
    matching.mark_rivals(all_series, [*chain(*groups)])
    all_series.sort(key=lambda series: (series.example["is_rival"], -len(series.rows)))

    def side_name(leader_ids: set[int]) -> str:
        return commits.side_name(groups, {run for run, leader in leaders.items() if leader in leader_ids})

    commits_with = cache(lambda run_ids: _commits_with(run_ids, groups))  # most series have the same runs
    histories = [_points(series, commits_with(frozenset(series.rows)), side_name, rules) for series in all_series]
    _mark_unconfirmed(histories, rules)
    return sorted(histories, key=urgency)


def urgency(points: list[Record]) -> int:
    """Returns 0 for a result that is wrong now, 1 for a change point, 2 for an unconfirmed jump, and otherwise 3."""
    if points[-1]["result"] == WRONG:
        return 0
    steps = {point["step"] for point in points} - {None}
    if steps - {UNCONFIRMED}:
        return 1
    return 2 if steps else 3


def _chosen_labels(connection: Connection, label: str) -> list[str]:
    stored = schema.measurement.c.label
    if connection.scalar(select(stored).where(stored == label).limit(1)):  # listing the labels reads every night
        return [label]
    all_labels = labels(connection)
    same_kernel = [name for name in all_labels if name.endswith(f"::{label}") or name.startswith(f"{label}[")]
    return list(same_kernel or choose("label", label, all_labels))


def _measurements(connection: Connection, label: str, where: Filter, shape: str | None) -> pd.DataFrame:
    chosen = _chosen_labels(connection, label)
    sql = f"SELECT {matching.COLUMNS} FROM all_kernels WHERE label = :label ORDER BY id"
    table = pd.concat([query(connection, sql, label=name) for name in chosen], ignore_index=True)
    table = narrowed(table, where, "run", "hardware", "model", "regime")
    if shape is not None:
        table = table.loc[[shapes.includes(row_shape, shape) for row_shape in table["shape"]]]
    if where.job is not None:
        table = table[table["run_id"].isin([run.id for run in chosen_runs(connection, Filter(job=where.job))])]
    return table


def has_step(points: list[Record]) -> bool:
    return any(point["step"] for point in points)


def has_wrong_result(points: list[Record]) -> bool:
    return any(point["result"] == WRONG for point in points)


class _Commit(NamedTuple):
    """The runs of one commit that have a series. A file that is stored under two names counts once."""

    sha: str | None
    run_names: dict[int, str]  # by id
    judged_ids: list[int]


class _Commits(NamedTuple):
    all: list[_Commit]
    order: str  # in a sentence


def _commits_with(run_ids: Collection[int], groups: list[commits.Runs]) -> _Commits:
    by_commit = []
    for group in groups:
        if by_file := {run.source_sha256: run for run in group if run.id in run_ids}:
            by_commit.append(list(by_file.values()))
    committed = [group for group in by_commit if group[0].commit_sha]
    # Among runs of commits, a run without a commit may be any experiment. It is shown, but not judged.
    needs_commit = len(committed) > 1
    outdated_ids = {run.id for run in read_otherwise([*chain(*by_commit)])}
    found = [
        _Commit(
            group[0].commit_sha,
            {run.id: run.name for run in group},
            [run.id for run in group if (run.commit_sha or not needs_commit) and run.id not in outdated_ids],
        )
        for group in by_commit
    ]
    return _Commits(found, commits.order_of(committed or by_commit))


def _points(
    series: matching.Series, its_commits: _Commits, side_name: Callable[[set[int]], str], rules: Rules
) -> list[Record]:
    """Returns a point for each commit that has the series, with the change points marked."""
    common = {name: series.example[name] for name in SERIES} | {"step": None, "order": its_commits.order}
    points: list[Record] = [_point(series, commit) | common for commit in its_commits.all]
    judged_ids = [run_id for commit in its_commits.all for run_id in series.right_runs(commit.judged_ids)]
    times_us = [point["judged_times"] for point in points]
    found = change_points(times_us, rules, series.averaged_calls) if judged_ids else {}
    for index, (change, before, after) in found.items():
        # More than the nearest runs would only make the comparison slow.
        nearest = before[-MAX_RUNS:], after[:MAX_RUNS]
        sides = [side_name({judged_ids[position] for position in positions}) for positions in nearest]
        points[index] |= change._asdict() | {"step": change.verdict, "sides": sides}
    return points


def _mark_unconfirmed(histories: list[list[Record]], rules: Rules) -> None:
    """Marks a jump in the last commit or two, as the gate sees it. A change point needs three runs after it."""
    recent = [[point for point in points if point["judged_times"]] for points in histories]
    for commits_after in (1, 2):
        open_cases = [
            points for points in recent if len(points) > commits_after and not has_step(points[-commits_after:])
        ]
        if not open_cases:
            return
        earlier = [[*chain(*(point["judged_times"] for point in points[:-commits_after]))] for points in open_cases]
        verdicts = from_history.judge(
            [times_us[-from_history.RUNS :] for times_us in earlier],
            [points[-commits_after]["judged_times"] for points in open_cases],
            rules,
        )
        for points, (change, *_) in zip(open_cases, verdicts, strict=True):
            last_us = statistics.median(points[-1]["judged_times"])
            has_lasted = abs(last_us - change.new_us) < abs(last_us - change.base_us)
            if change.verdict in ("faster", "slower") and has_lasted:
                points[-commits_after] |= change._asdict() | {"step": UNCONFIRMED}


def _point(series: matching.Series, commit: _Commit) -> Record:
    times_us = series.times(list(commit.run_names), "time_us")
    siblings = [
        {"run": name, "id": series.rows[run_id][0]["id"], "time_us": time_us}
        for (run_id, name), time_us in zip(commit.run_names.items(), times_us, strict=True)
    ]
    right_ids = series.right_runs(list(commit.run_names))
    # The time of a wrong result is shown only if the commit has no other.
    shown = [
        sibling for run_id, sibling in zip(commit.run_names, siblings, strict=True) if run_id in right_ids
    ] or siblings
    times_us = [sibling["time_us"] for sibling in shown]
    return {
        **shown[0],
        "result": WRONG if len(right_ids) < len(siblings) else None,
        "time_us": statistics.median(times_us),
        "min_us": min(times_us),
        "max_us": max(times_us),
        "commit_sha": commit.sha,
        "runs": len(shown),
        "siblings": siblings,
        "judged_times": series.times(series.right_runs(commit.judged_ids)),
    }


def _successive_grids(variants: list[matching.Series]) -> list[matching.Series]:
    """Returns the grids that only some runs have, provided that no run has two of them."""
    all_runs = {run for series in variants for run in series.rows}
    partial = [series for series in variants if len(series.rows) < len(all_runs)]
    partial_runs = [run for series in partial for run in series.rows]
    are_disjoint = len(partial_runs) == len(set(partial_runs))
    return partial if len(partial) > 1 and are_disjoint else []


def of_measurement(connection: Connection, row: Record) -> pd.DataFrame:
    """Returns the one series that a row of `all_kernels` belongs to, or an empty table."""
    shape = matching.without_grid(row["shape"])
    table = history(connection, row["label"], Filter(regime=row["regime"]), Rules(), shape)
    contains_row = [any(sibling["id"] == row["id"] for sibling in siblings) for siblings in table["siblings"]]
    if any(contains_row):
        return table.loc[table["series"].isin(table.loc[contains_row, "series"])]
    for name in ("hardware", "model", "impl", "timing"):
        table = table[table[name].isna() if row[name] is None else table[name] == row[name]]
    table = table.loc[[shapes.match_key(shape) == shapes.match_key(row["shape"]) for shape in table["shape"]]]
    if table["series"].nunique() > 1:
        table = table[table["phase"] == row["phase"]]
    return table if table["series"].nunique() == 1 else table.iloc[:0]
