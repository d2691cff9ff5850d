"""Finds the change points in a series of times by binary segmentation, judging each split as a comparison."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.stats.difference import MIN_RUNS, Difference, Rules, judge
from kperf.stats.levels import MEDIAN_DIFFERENCE

_OUTLIER_RATIO = 6  # an outlier is this many median differences between consecutive runs from its neighbours
_MIN_LONG_SERIES = 20  # commits
_NOISE_DEVIATIONS = 4


class ChangePoint(NamedTuple):
    difference: Difference
    before: list[int]  # the runs of the levels on either side, as indices into all the times
    after: list[int]


def change_points(points: Sequence[Sequence[float]], rules: Rules, averaged: float = 1) -> dict[int, ChangePoint]:
    """Returns the change points, by the commit at which a new level begins. `points` holds each commit's times."""
    times = [*chain(*points)]
    owners = [index for index, commit_times in enumerate(points) for _ in commit_times]
    kept: dict[int, list[int]] = {}
    for position in _inliers(times, rules):
        kept.setdefault(owners[position], []).append(position)
    runs = list(kept.values())
    steps = _steps([[times[position] for position in positions] for positions in runs], rules, averaged)
    edges = [0, *steps, len(runs)]
    return {
        list(kept)[cut]: ChangePoint(steps[cut], [*chain(*runs[low:cut])], [*chain(*runs[cut:high])])
        for low, cut, high in zip(edges, steps, edges[2:], strict=False)
    }


def _inliers(times: Sequence[float], rules: Rules) -> list[int]:
    """Returns the runs that are not outliers.

    One or two runs far from their neighbours are not a level of their own, and would hide a real step as noise.
    """
    logs = np.log(times)
    if len(logs) < 2 * MIN_RUNS + 1:
        return list(range(len(logs)))
    # A run is kept if it is close to two of the three runs before it and the three after it.
    near = np.lib.stride_tricks.sliding_window_view(np.pad(logs, MIN_RUNS, constant_values=np.inf), 2 * MIN_RUNS + 1)
    distance = np.sort(np.abs(near - logs[:, None]), axis=1)[:, MIN_RUNS - 1]
    far = max(_OUTLIER_RATIO * np.median(np.abs(np.diff(logs))), 2 * rules.min_change_pct / 100)
    return list(np.flatnonzero(distance <= far).tolist())


def _steps(points: Sequence[Sequence[float]], rules: Rules, averaged: float) -> dict[int, Difference]:
    """Returns the significant change points, by the index of the first point after each."""
    cuts: list[int] = []
    pending = [(0, len(points))]
    while pending:
        low, high = pending.pop()
        if (cut := _best_cut(points[low:high], rules)) is not None:
            cuts.append(low + cut)
            pending += [(low, low + cut), (low + cut, high)]
    # Splitting first and pruning afterwards finds a step that was later undone, which no single split shows.
    cuts.sort()
    tests = max(len(points) - 1, 1)
    known: dict[tuple[int, int, int], Difference] = {}
    while True:
        edges = [0, *cuts, len(points)]
        around = list(zip(edges, cuts, edges[2:], strict=False))
        for low, cut, high in (triple for triple in around if triple not in known):
            before = [*chain(*points[low:cut])]
            after = [*chain(*points[cut:high])]
            known[low, cut, high] = judge(before, after, rules, rows=tests, averaged=averaged)
        differences = {triple[1]: known[triple] for triple in around}
        insignificant = [cut for cut, change in differences.items() if change.verdict not in ("faster", "slower")]
        if not insignificant:
            return differences
        cuts.remove(min(insignificant, key=lambda cut: abs(differences[cut].change_pct)))


def _best_cut(points: Sequence[Sequence[float]], rules: Rules) -> int | None:
    """Returns the split that explains the most variance, with enough runs on both sides."""
    runs = np.array([len(times) for times in points])
    logs = np.array([sum(map(math.log, times)) for times in points])
    if len(points) < 2 or 100 * math.expm1(np.ptp(logs / runs)) < rules.min_change_pct:
        return None
    counts = np.cumsum(runs)
    sums = np.cumsum(logs)
    left = counts[:-1]
    right = counts[-1] - counts[:-1]
    gain = left * right * (sums[:-1] / left - (sums[-1] - sums[:-1]) / right) ** 2
    gain[(left < MIN_RUNS) | (right < MIN_RUNS)] = 0
    if gain.max() <= 1e-12 or _is_only_noise(logs / runs, gain.max() / counts[-1]):
        return None
    return int(gain.argmax()) + 1


def _is_only_noise(levels: NDArray[np.float64], explained: float) -> bool:
    """Returns whether a long series has neither a step nor a bump. Splitting it to the end would only take time."""
    if len(levels) < _MIN_LONG_SERIES:
        return False
    deviation = np.median(np.abs(np.diff(levels))) / MEDIAN_DIFFERENCE
    bumps = np.convolve(levels - np.median(levels), np.ones(MIN_RUNS), "valid") / math.sqrt(MIN_RUNS)
    return bool(max(math.sqrt(explained), np.abs(bumps).max()) < _NOISE_DEVIATIONS * deviation)
