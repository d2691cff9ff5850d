"""Where a series of times stepped: binary segmentation, with each split judged as a comparison."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kperf.stats.difference import LEAST_RUNS, Difference, Rules, judge

_ODD = 6  # times the usual difference between two runs in a row, which is about their deviation


class ChangePoint(NamedTuple):
    difference: Difference
    before: list[int]  # the runs of the levels on either side, by their place among all the times
    after: list[int]


def change_points(points: Sequence[Sequence[float]], rules: Rules, averaged: float = 1) -> dict[int, ChangePoint]:
    """`points` holds each commit's times, if any. The keys are the commits at which a new level begins."""
    times = [*chain(*points)]
    owners = [index for index, own in enumerate(points) for _ in own]
    kept: dict[int, list[int]] = {}
    for place in _usual_runs(times, rules):
        kept.setdefault(owners[place], []).append(place)
    runs = list(kept.values())
    found = _steps([[times[place] for place in own] for own in runs], rules, averaged)
    edges = [0, *found, len(runs)]
    return {
        list(kept)[cut]: ChangePoint(found[cut], [*chain(*runs[low:cut])], [*chain(*runs[cut:high])])
        for low, cut, high in zip(edges, found, edges[2:], strict=False)
    }


def _usual_runs(times: Sequence[float], rules: Rules) -> list[int]:
    """One or two runs far from their neighbours are no level of their own, and would hide any step as noise."""
    logs = np.log(times)
    if len(logs) < 2 * LEAST_RUNS + 1:
        return list(range(len(logs)))
    # A run stays if two others, among the three before it and the three after it, are like it.
    near = np.lib.stride_tricks.sliding_window_view(
        np.pad(logs, LEAST_RUNS, constant_values=np.inf), 2 * LEAST_RUNS + 1
    )
    distance = np.sort(np.abs(near - logs[:, None]), axis=1)[:, LEAST_RUNS - 1]
    far = max(_ODD * np.median(np.abs(np.diff(logs))), 2 * rules.min_change_pct / 100)
    return [int(place) for place in np.flatnonzero(distance <= far)]


def _steps(points: Sequence[Sequence[float]], rules: Rules, averaged: float) -> dict[int, Difference]:
    cuts: list[int] = []
    pending = [(0, len(points))]
    while pending:
        low, high = pending.pop()
        if (cut := _best_cut(points[low:high], rules)) is not None:
            cuts.append(low + cut)
            pending += [(low, low + cut), (low + cut, high)]
    # Cutting first and pruning after finds a step that was later undone, which no single split shows.
    cuts.sort()
    tests = max(len(points) - 1, 1)
    known: dict[tuple[int, int, int], Difference] = {}
    while True:
        edges = [0, *cuts, len(points)]
        around = list(zip(edges, cuts, edges[2:], strict=False))
        for low, cut, high in (triple for triple in around if triple not in known):
            known[low, cut, high] = judge(
                [*chain(*points[low:cut])], [*chain(*points[cut:high])], rules, tests, 0, averaged
            )
        found = {triple[1]: known[triple] for triple in around}
        doubtful = [cut for cut, change in found.items() if change.verdict not in ("faster", "slower")]
        if not doubtful:
            return found
        cuts.remove(min(doubtful, key=lambda cut: abs(found[cut].change_pct)))


def _best_cut(points: Sequence[Sequence[float]], rules: Rules) -> int | None:
    """The split that explains the most variance, with enough runs on both sides."""
    runs = np.array([len(times) for times in points])
    logs = np.array([sum(map(math.log, times)) for times in points])
    if len(points) < 2 or 100 * math.expm1(np.ptp(logs / runs)) < rules.min_change_pct:
        return None
    counts = np.cumsum(runs)
    sums = np.cumsum(logs)
    left = counts[:-1]
    right = counts[-1] - counts[:-1]
    gain = left * right * (sums[:-1] / left - (sums[-1] - sums[:-1]) / right) ** 2
    gain[(left < LEAST_RUNS) | (right < LEAST_RUNS)] = 0
    return int(gain.argmax()) + 1 if gain.max() > 1e-12 else None
