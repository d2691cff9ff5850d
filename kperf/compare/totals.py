"""A comparison's verdicts on the whole: the step, or without steps the GPU's total time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare import batches, verdicts
from kperf.compare.matching import Series
from kperf.queries.frames import frame, id_list, query
from kperf.stats.difference import Rules, Sides

WALL_TIME, BUSY_TIME, TOTAL_TIME = "step (wall time)", "step (GPU busy)", "total (GPU time)"
COLUMNS = ["label", "program", "regime", "shape", *verdicts.COLUMNS, "base_times", "new_times", "more_runs"]
# Idle time varies by this much between equal processes, and three of them can agree by chance.
_HOST_NOISE = 0.15
Place = tuple[str, str]  # a program and a regime


class _Total(NamedTuple):
    place: Place
    label: str
    by_run: dict[int, float]
    noise: float = 0
    on_like_batches: bool = False


def judged(connection: Connection, series: list[Series], sides: Sides, rules: Rules) -> tuple[pd.DataFrame, set[Place]]:
    """Also returns where the two sides served different traffic."""
    programs = {run: each.example["program"] for each in series for run in each.rows}
    found = list(_of_steps(connection, {_place(each) for each in series}, programs, sides))
    with_steps = {run for each in found for run in each.by_run}
    found += _of_rows([each for each in series if with_steps.isdisjoint(each.rows)], sides)
    rows = []
    for (program, regime), label, by_run, noise, on_like_batches in found:
        base, new = ([by_run[run] for run in side if by_run.get(run)] for side in sides)
        complete = len(base + new) == list(programs.values()).count(program)
        verdict = verdicts.judged(base, new, rules, len(found), complete, noise)
        if on_like_batches:
            verdict["note"] = "; ".join(filter(None, (verdict.get("note"), batches.LIKE)))
            verdict |= {} if base and new else verdicts.refused(batches.NONE_ALIKE)
        rows.append({"label": label, "program": program, "regime": regime, "shape": ""} | verdict)
    return frame(rows, [*COLUMNS, "alarm_pct", "noise_pct"]), {each.place for each in found if each.on_like_batches}


def _place(series: Series) -> Place:
    return series.example["program"], series.example["regime"]


def _of_steps(
    connection: Connection, places: set[Place], programs: Mapping[int, str], sides: Sides
) -> Iterator[_Total]:
    """A step takes as long as its slowest rank, which in a job is the one that sets the pace."""
    lines = query(
        connection,
        "SELECT run_id, line, regime, requests, step_us + coalesce(between_us, 0) AS wall_us, busy_us "
        f"FROM all_regimes WHERE run_id IN ({id_list(programs)}) AND steps > 0 AND busy_us > 0 "
        "AND (sets_pace OR run_id NOT IN (SELECT run_id FROM job_rank WHERE sets_pace))",
    )
    for (program, regime), own in lines.groupby([lines["run_id"].map(programs), "regime"]):
        if (place := (str(program), str(regime))) not in places:
            continue
        runs = own.groupby("run_id")[["wall_us", "busy_us"]].max()
        host_share = max(1 - (runs["busy_us"] / runs["wall_us"]).mean(), 0)
        alike = batches.on_like_batches(connection, own, sides) if own["requests"].notna().all() else None
        for label, column, noise in ((WALL_TIME, "wall_us", _HOST_NOISE * host_share), (BUSY_TIME, "busy_us", 0)):
            times = (runs if alike is None else alike.reindex(runs.index, fill_value=0))[column]
            by_run = dict(zip(times.index.tolist(), times.tolist(), strict=True))
            yield _Total(place, label, by_run, noise, alike is not None)


def _is_matched(series: Series, sides: Sides) -> bool:
    return all(series.rows.keys() & side for side in sides)


def _sums(series: list[Series], column: str) -> dict[int, float]:
    """By run, as a mean over its ranks."""
    found: dict[int, float] = defaultdict(float)
    for each in series:
        for run, rows in each.rows.items():
            found[run] += fmean(row[column] for row in rows)
    return found


def _of_rows(series: list[Series], sides: Sides) -> Iterator[_Total]:
    """The rows of a benchmark, and records without calls, are no parts of one whole."""
    places = defaultdict(list)
    for each in series:
        if each.example["calls"] and each.example["timing"] != "benchmark":
            places[_place(each)].append(each)
    for place, own in sorted(places.items()):
        length = _lengths([each for each in own if _is_matched(each, sides)])
        times = {run: time_us / length.get(run, 1) for run, time_us in _sums(own, "weight_us").items()}
        if any(times.values()):
            yield _Total(place, TOTAL_TIME, times)


def _lengths(matched: list[Series]) -> dict[int, float]:
    """A longer capture is not a slower program. It shows in how often most of the rows on both sides are called."""
    ratios = defaultdict(list)
    for calls in (_sums([each], "weight") for each in matched):
        for run, number in calls.items():
            ratios[run].append(number / fmean(calls.values()))
    return {run: median(each) for run, each in ratios.items()}


def unjudged_pct(series: list[Series], sides: Sides, totals: pd.DataFrame, uneven: set[Place]) -> float:
    """The share of a program's GPU time that neither a row's verdict nor a total's covers; the largest of any side.

    A total that is proven faster covers its regime. So does one that is the same, where the traffic makes rows differ.
    """
    settled = {
        (row.program, row.regime)
        for row in totals.itertuples()
        if row.verdict == "faster" or (row.verdict == "same" and (row.program, row.regime) in uneven)
    }
    shares = [0.0]
    for program in {each.example["program"] for each in series}:
        own = [each for each in series if each.example["program"] == program]
        lacking = [each for each in own if not _is_matched(each, sides) or depends_on_traffic(each, uneven)]
        part = _sums([each for each in lacking if _place(each) not in settled], "weight_us")
        whole = _sums(own, "weight_us")
        shares += [100 * sum(part[run] for run in side) / (sum(whole[run] for run in side) or 1) for side in sides]
    return max(shares)


def depends_on_traffic(series: Series, uneven: set[Place]) -> bool:
    """An op's shape says how much it does. A bare kernel does as much as its step's batch asks for."""
    return _place(series) in uneven and not series.example["op"]
