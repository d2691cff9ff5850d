"""Whether two sets of runs differ. Each run gives one time; docs/compare.md has the reasoning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from kperf.errors import KperfError

LEAST_RUNS = 3


@dataclass(frozen=True)
class Rules:
    min_change_pct: float = 2.0  # the least change that matters
    tick_ns: float = 32.0  # of the GPU's timer
    alpha: float = 0.05  # for all the rows together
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


def judge(
    base: Sequence[float], new: Sequence[float], rules: Rules, rows: int = 1, least_noise: float = 0
) -> Difference:
    """A t interval on log times, widened for `rows` rows at once. All of it must clear the least change.

    `least_noise` is a relative deviation between runs that is assumed even if these few agree better.
    """
    before, after = np.log(base), np.log(new)
    base_us, new_us = math.exp(before.mean()), math.exp(after.mean())
    change = after.mean() - before.mean()
    tick = rules.tick_ns / 1e3 / base_us
    threshold = max(rules.min_change_pct, 100 * tick)
    if min(len(base), len(new)) < LEAST_RUNS:
        return Difference(base_us, new_us, _pct(change), None, None, threshold, "unknown")

    # Runs that agree to the tick are not free of noise: rounding alone has this variance.
    rounding = max(tick**2 / 12, least_noise**2, 1e-18)
    if rules.paired:
        variance, freedom = max((after - before).var(ddof=1), 2 * rounding) / len(base), len(base) - 1.0
    else:
        parts = [(max(side.var(ddof=1), rounding) / len(side), len(side) - 1) for side in (before, after)]
        variance = sum(part for part, _ in parts)
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Welch
    margin = stats.t.isf(rules.alpha / rows / 2, freedom) * math.sqrt(variance)
    low, high = _pct(change - margin), _pct(change + margin)
    if low > threshold or high < -threshold:
        verdict = "slower" if low > 0 else "faster"
    else:
        verdict = "same" if -threshold <= low and high <= threshold else "unknown"
    return Difference(base_us, new_us, _pct(change), low, high, threshold, verdict)


def _pct(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 50))
