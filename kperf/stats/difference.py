"""Decides whether two sets of runs differ. Each run gives one time; docs/compare.md describes the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # it loads `special` on first use, which most commands never reach
from numpy.typing import NDArray

from kperf.errors import KperfError

MIN_RUNS = 3
MAX_RUNS = 50
Sides = tuple[list[int], list[int]]  # the ids of the base runs and of the new ones


@dataclass(frozen=True)
class Rules:
    min_change_pct: float = 2.0  # the smallest change that matters
    tick_ns: float = 32.0  # of the GPU's timer
    alpha: float = 0.05  # the significance level for all the rows together
    paired: bool = False

    def __post_init__(self) -> None:
        if not (0 <= self.min_change_pct < 100 and 0 <= self.tick_ns < 1e9 and 0 < self.alpha < 1):
            raise KperfError("the least change must be from 0 to under 100 %, and the tick a number of ns from 0")


class Difference(NamedTuple):
    base_us: float  # geometric means over the runs
    new_us: float
    change_pct: float
    low_pct: float | None
    high_pct: float | None
    threshold_pct: float
    verdict: str
    more_runs: int | None = None  # for an `unknown`: how many more runs would decide it, if the trend holds


def judge(
    base: Sequence[float],
    new: Sequence[float],
    rules: Rules,
    rows: int = 1,
    min_noise: float = 0,
    averaged: float = 1,
) -> Difference:
    """Returns the verdict from a t interval on log times, with a Bonferroni correction for `rows` comparisons.

    A change is significant only if the whole interval lies beyond the smallest change that matters. `min_noise` is a
    relative deviation between runs that is assumed even if these few agree better. `averaged` is the number of calls
    that each time is the mean of, whose rounding to ticks partly cancels.
    """
    base_level = math.fsum(map(math.log, base)) / len(base)
    new_level = math.fsum(map(math.log, new)) / len(new)
    base_us = math.exp(base_level)
    new_us = math.exp(new_level)
    change = new_level - base_level
    tick = rules.tick_ns / 1e3 / base_us
    threshold = max(rules.min_change_pct, 100 * tick)
    if min(len(base), len(new)) < MIN_RUNS:
        return Difference(
            base_us=base_us,
            new_us=new_us,
            change_pct=_pct(change),
            low_pct=None,
            high_pct=None,
            threshold_pct=threshold,
            verdict="unknown",
            more_runs=max(MIN_RUNS - len(base), 0) + max(MIN_RUNS - len(new), 0),
        )

    before = np.log(base)
    after = np.log(new)
    # Runs that agree to the tick are not free of noise: rounding alone has this variance.
    rounding = max(tick**2 / 12 / averaged, min_noise**2, 1e-18)
    if rules.paired:
        variances = [max((after - before).var(ddof=1), 2 * rounding)]
        sizes = np.array([len(base)])
    else:
        variances = [max(side.var(ddof=1), rounding) for side in (before, after)]
        sizes = np.array([len(base), len(new)])
    margin = float(_margin(variances, sizes, rules.alpha / rows))
    low, high = _pct(change - margin), _pct(change + margin)
    if low > threshold or high < -threshold:
        verdict = "slower" if low > 0 else "faster"
    else:
        verdict = "same" if -threshold <= low and high <= threshold else "unknown"
    difference = Difference(base_us, new_us, _pct(change), low, high, threshold, verdict)
    if verdict != "unknown":
        return difference
    room = min(abs(change - math.log1p(edge / 100)) for edge in (threshold, max(-threshold, -99)))
    more = _more_runs(variances, sizes, rules.alpha / rows, room)
    return difference._replace(more_runs=2 * more if more and rules.paired else more)


def _margin(variances: Sequence[float], sizes: NDArray[Any], alpha: float) -> Any:
    """Returns half the width of Welch's interval. The last axis of `sizes` has one entry per side."""
    parts = np.array(variances) / sizes
    variance = parts.sum(axis=-1)
    return -scipy.special.stdtrit(variance**2 / (parts**2 / (sizes - 1)).sum(axis=-1), alpha / 2) * np.sqrt(variance)


def _more_runs(variances: Sequence[float], sizes: NDArray[Any], alpha: float, room: float) -> int | None:
    """Returns how many more runs bring the margin below `room`, or None if MAX_RUNS per side would not.

    Runs are added to the smaller side first.
    """
    planned = np.maximum(sizes, np.arange(sizes.min() + 1, MAX_RUNS + 1)[:, None])
    enough = np.flatnonzero(_margin(variances, planned, alpha) < room)
    return int((planned[enough[0]] - sizes).sum()) if len(enough) else None


def _pct(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))
