"""Judges a comparison's totals: the step time, or the total GPU time of runs without steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare import batches, verdicts
from kperf.compare.matching import Series
from kperf.queries.frames import frame, id_list, query
from kperf.stats.difference import Rules, Sides

WALL_TIME = "step (wall time)"
BUSY_TIME = "step (GPU busy)"
TOTAL_TIME = "total (GPU time)"
WITH_OUTLIERS = "step (with outliers)"
COLUMNS = ["label", "program", "regime", "shape", *verdicts.COLUMNS, "base_times", "new_times", "more_runs"]
# Idle time varies by this much between identical processes, and three of them can agree by chance.
_HOST_NOISE = 0.15
_MORE_OUTLIERS = 0.02  # of the step; from this increase on, the outliers are judged too
Scope = tuple[str, str]  # a program and a regime


class _Total(NamedTuple):
    scope: Scope
    label: str
    by_run_us: dict[int, float]
    noise: float = 0
    is_batch_matched: bool = False


def judge_totals(
    connection: Connection, all_series: list[Series], sides: Sides, rules: Rules, is_history: bool
) -> tuple[pd.DataFrame, set[Scope]]:
    """Returns the verdicts, and the scopes in which the two sides served different traffic.

    With `is_history`, the base runs are oldest first, and may have several levels.
    """
    program_by_run = {run: series.example["program"] for series in all_series for run in series.rows}
    run_counts = Counter(program_by_run.values())
    totals = list(_step_totals(connection, set(map(_scope, all_series)), program_by_run, sides))
    runs_with_steps = {run for total in totals for run in total.by_run_us}
    totals += _gpu_time_totals([series for series in all_series if runs_with_steps.isdisjoint(series.rows)], sides)
    rows = []
    for total in totals:
        program, regime = total.scope
        base_us, new_us = ([total.by_run_us[run] for run in side if total.by_run_us.get(run)] for side in sides)
        is_complete = len(base_us) + len(new_us) == run_counts[program]
        verdict = verdicts.judge_row(base_us, new_us, rules, len(totals), is_complete, total.noise)
        if total.is_batch_matched and not (base_us and new_us):
            verdict |= verdicts.not_comparable(batches.NO_MATCH_NOTE)
        rows.append({"label": total.label, "program": program, "regime": regime, "shape": ""} | verdict)
    if is_history:
        verdicts.judge_from_history(rows, rules)
    for total, row in zip(totals, rows, strict=True):
        if total.is_batch_matched and row["change_pct"] is not None:
            row["note"] = "; ".join(filter(None, (row.get("note"), batches.MATCHED_NOTE)))
    different_traffic = {total.scope for total in totals if total.is_batch_matched}
    return frame(rows, [*COLUMNS, "alarm_pct", "noise_pct"]), different_traffic


def _scope(series: Series) -> Scope:
    return series.example["program"], series.example["regime"]


def _step_totals(
    connection: Connection, scopes: set[Scope], program_by_run: Mapping[int, str], sides: Sides
) -> Iterator[_Total]:
    """Yields the wall time and the GPU time of a step. A step takes as long as its slowest rank."""
    timelines = query(
        connection,
        "SELECT run_id, line, regime, requests, step_us + coalesce(between_us, 0) AS wall_us, busy_us, "
        "step_with_outliers_us + coalesce(between_us, 0) AS all_us "
        f"FROM all_regimes WHERE run_id IN ({id_list(program_by_run)}) AND steps > 0 AND busy_us > 0 "
        "AND (sets_pace OR run_id NOT IN (SELECT run_id FROM job_rank WHERE sets_pace))",
    )
    for (program, regime), group in timelines.groupby([timelines["run_id"].map(program_by_run), "regime"]):
        if (scope := (str(program), str(regime))) not in scopes:
            continue
        by_run = group.groupby("run_id")[["wall_us", "busy_us", "all_us"]].max()
        idle_share = max(1 - (by_run["busy_us"] / by_run["wall_us"]).mean(), 0)
        is_serving = group["requests"].notna().all()
        batch_matched = batches.matched_step_times(connection, group, sides) if is_serving else None
        if batch_matched is not None:
            by_run = batch_matched.reindex(by_run.index, fill_value=0)
        for label, column, noise in ((WALL_TIME, "wall_us", _HOST_NOISE * idle_share), (BUSY_TIME, "busy_us", 0)):
            by_run_us = dict(zip(by_run.index.tolist(), by_run[column].tolist(), strict=True))
            yield _Total(scope, label, by_run_us, noise, batch_matched is not None)
        if batch_matched is None and _outliers_grew(by_run, sides):
            by_run_us = dict(zip(by_run.index.tolist(), by_run["all_us"].tolist(), strict=True))
            yield _Total(scope, WITH_OUTLIERS, by_run_us, _HOST_NOISE * idle_share)


def _outliers_grew(by_run: pd.DataFrame, sides: Sides) -> bool:
    """A regression may show as one slow step in each capture, which the steady step leaves out."""
    slowdown = by_run["all_us"] / by_run["wall_us"]
    in_base, in_new = (slowdown[slowdown.index.isin(side)].median() for side in sides)
    return bool(in_new > in_base + _MORE_OUTLIERS)


def _is_on_both_sides(series: Series, sides: Sides) -> bool:
    return all(series.rows.keys() & side for side in sides)


def _sums_by_run(all_series: list[Series], column: str) -> dict[int, float]:
    """Returns the sum of the column for each run, averaged over the run's ranks."""
    sums: dict[int, float] = defaultdict(float)
    for series in all_series:
        for run, rows in series.rows.items():
            sums[run] += fmean(row[column] for row in rows)
    return sums


def _gpu_time_totals(all_series: list[Series], sides: Sides) -> Iterator[_Total]:
    by_scope = defaultdict(list)
    for series in all_series:
        # Benchmark rows, and records without call counts, do not add up to a program's time.
        if series.example["calls"] and series.example["timing"] != "benchmark":
            by_scope[_scope(series)].append(series)
    for scope, scope_series in sorted(by_scope.items()):
        lengths = _capture_lengths([series for series in scope_series if _is_on_both_sides(series, sides)])
        sums_us = _sums_by_run(scope_series, "weight_us")
        by_run_us = {run: time_us / lengths.get(run, 1) for run, time_us in sums_us.items()}
        if any(by_run_us.values()):
            yield _Total(scope, TOTAL_TIME, by_run_us)


def _capture_lengths(matched: list[Series]) -> dict[int, float]:
    """Returns each run's relative length, by its rows' call counts, so that a longer capture does not seem slower."""
    ratios_by_run = defaultdict(list)
    for series in matched:
        calls_by_run = _sums_by_run([series], "weight")
        for run, calls in calls_by_run.items():
            ratios_by_run[run].append(calls / fmean(calls_by_run.values()))
    return {run: median(ratios) for run, ratios in ratios_by_run.items()}


def unjudged_pct(all_series: list[Series], sides: Sides, totals: pd.DataFrame, different_traffic: set[Scope]) -> float:
    """Returns the largest share of a program's GPU time, on either side, that no verdict covers.

    A total that is proven faster covers its regime. So does an unchanged total where the traffic makes the rows differ.
    """
    covered = {
        (row.program, row.regime)
        for row in totals.itertuples()
        if row.verdict == "faster" or (row.verdict == "same" and (row.program, row.regime) in different_traffic)
    }

    def is_unjudged(series: Series) -> bool:
        lacks_verdict = not _is_on_both_sides(series, sides) or depends_on_traffic(series, different_traffic)
        return lacks_verdict and _scope(series) not in covered

    shares_pct = [0.0]
    for program in {series.example["program"] for series in all_series}:
        program_series = [series for series in all_series if series.example["program"] == program]
        unjudged_us = _sums_by_run(list(filter(is_unjudged, program_series)), "weight_us")
        if not unjudged_us:
            continue
        totals_us = _sums_by_run(program_series, "weight_us")
        for side in sides:
            if side_us := sum(totals_us[run] for run in side):
                shares_pct.append(100 * sum(unjudged_us[run] for run in side) / side_us)
    return max(shares_pct)


def depends_on_traffic(series: Series, different_traffic: set[Scope]) -> bool:
    """Returns whether the row's work follows the batch. An op's shape fixes its work, but a bare kernel has none."""
    return _scope(series) in different_traffic and not series.example["op"]
