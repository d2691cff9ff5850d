"""Judges the newest runs of many rows against each row's history, which gives both its baseline and its noise.

One new run is enough. docs/ci.md describes the method.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from kperf.stats import levels, noise
from kperf.stats.difference import MIN_RUNS, Difference, Rules
from kperf.stats.levels import Bools, Floats

_FALSE_ALARMS = 0.015  # the chance that any of the rows is called slower on a quiet night
RUNS = 15  # of a history; more add little
_MAX_BASELINE_RUNS = 10  # older ones would lag behind a drift
_MAX_UNSEEN_MARGIN = 0.2  # noise that too few runs have shown never excuses a slowdown of a third
_MAX_NOISE_IN_THRESHOLDS = 1.25  # a noisier row is not called the same
_MAX_SAME_IN_THRESHOLDS = 2.5  # nor is one that moved by more
_USUAL_OUTLIERS_QUANTILE = 0.75  # of the runs; one with twice as many outliers was cold, or had a real regression

Times = Sequence[float]


class Judged(NamedTuple):
    difference: Difference
    baseline: list[float]  # the times of the level that the new runs were compared with
    earlier_change_pct: float | None  # of a slowdown in the last earlier run, which the new ones confirm


def _matrix(rows: Sequence[Times]) -> Floats:
    """Returns the log times, with each row's newest in the last column."""
    matrix = np.full((len(rows), max(map(len, rows))), np.nan)
    for index, times in enumerate(rows):
        matrix[index, -len(times) :] = times
    return np.asarray(np.log(matrix))


def _residuals(times: Floats, mean: Floats, size: Floats, is_outlier: Bools) -> tuple[Floats, Floats]:
    """Returns each run's distance from its level and its degrees of freedom. A run pulls its own level towards it."""
    freedom = np.where(is_outlier, 1, np.maximum(size - 1, 0) / np.maximum(size, 1))
    counts = is_outlier.sum(axis=0)
    is_odd_run = counts > 2 * np.quantile(counts, _USUAL_OUTLIERS_QUANTILE, method="lower")
    freedom[np.isnan(times) | (is_outlier & is_odd_run)] = 0
    return np.where(freedom > 0, (times - mean) / np.sqrt(np.maximum(freedom, 1e-9)), 0), freedom


def _noise(history: Floats, found: levels.Levels, new: Floats) -> noise.Noise:
    new_size = np.count_nonzero(~np.isnan(new), axis=1, keepdims=True) * np.ones_like(new)
    earlier = _residuals(history, found.mean, found.size, found.is_outlier)
    later = _residuals(new, np.nanmean(new, axis=1, keepdims=True), new_size, np.zeros(new.shape, bool))
    residuals, freedom = (np.hstack(parts) for parts in zip(earlier, later, strict=True))
    return noise.fit(residuals, freedom)


def judge(
    histories: Sequence[Times], new_times: Sequence[Times], rules: Rules, min_noise: Times | float = 0, tests: int = 0
) -> list[Judged]:
    """Returns a verdict for each row. Each needs one earlier time, oldest first, and one new time.

    `min_noise` is a deviation that is assumed even if a row's runs agree better. The false alarms are shared among
    `tests` rows, which is all of them by default.
    """
    history, new = _matrix(histories), _matrix(new_times)
    tick = rules.tick_ns / 1e3 / np.exp(levels.row_medians(history))
    threshold = np.log1p(np.maximum(rules.min_change_pct / 100, tick))
    # Runs that agree to the tick are not free of noise.
    least_deviation = np.maximum(tick / np.sqrt(12), min_noise)
    found = levels.find(history, np.maximum(threshold, 1e-6), least_deviation)
    fitted = _noise(history, found, new)
    probability = _FALSE_ALARMS / (tests or len(history))
    is_unseen = np.count_nonzero(~np.isnan(history), axis=1) < MIN_RUNS
    run_margin = np.minimum(fitted.margins(probability), np.where(is_unseen, _MAX_UNSEEN_MARGIN, np.inf))
    run_margin = np.maximum(run_margin, -special.ndtri(probability) * least_deviation)

    in_baseline = found.is_current & (found.is_current[:, ::-1].cumsum(axis=1)[:, ::-1] <= _MAX_BASELINE_RUNS)
    new_level = levels.row_medians(new)
    new_runs = np.count_nonzero(~np.isnan(new), axis=1)

    def against(is_used: Bools, level: Floats, runs: Floats | int) -> tuple[Floats, Floats]:
        """Returns the change from the mean of some earlier runs, and its margin."""
        used_runs = is_used.sum(axis=1)
        return level - np.where(is_used, history, 0).sum(axis=1) / used_runs, run_margin * np.sqrt(
            1 / used_runs + 1 / runs
        )

    # A jump in the last earlier run is a new level if it is a speed-up, or if the new runs confirm it.
    only_last = np.broadcast_to(np.arange(history.shape[1]) == history.shape[1] - 1, history.shape)
    jump, jump_margin = against(in_baseline, history[:, -1], 1)
    since_jump, since_margin = against(only_last, new_level, new_runs)
    has_jumped = found.is_outlier[:, -1] & (np.abs(jump) > np.maximum(jump_margin, threshold))
    is_confirmed = has_jumped & (jump > 0) & (np.abs(since_jump) < np.clip(since_margin, threshold, jump / 2))
    in_baseline = np.where((is_confirmed | (has_jumped & (jump < 0)))[:, None], only_last, in_baseline)

    change, margin = against(in_baseline, new_level, new_runs)
    is_quiet = np.maximum(fitted.deviations(), least_deviation) <= _MAX_NOISE_IN_THRESHOLDS * threshold
    # Noise easily explains half the margin, so a change must pass the threshold by that much.
    has_changed = np.abs(change) > np.maximum(margin, threshold + margin / 2)
    is_same = is_quiet & (
        np.abs(change) <= np.maximum(threshold, np.minimum(margin / 2, _MAX_SAME_IN_THRESHOLDS * threshold))
    )
    verdicts = np.where(has_changed, np.where(change > 0, "slower", "faster"), np.where(is_same, "same", "unknown"))

    columns = [np.exp(new_level - change), np.exp(new_level)]
    columns += [
        100 * np.expm1(np.minimum(ratio, 50)) for ratio in (change, change - margin, change + margin, threshold)
    ]
    differences = map(
        Difference._make, zip(*(column.tolist() for column in (*columns, verdicts)), [None] * len(new), strict=True)
    )
    baselines = (times[is_used].tolist() for times, is_used in zip(np.exp(history), in_baseline, strict=True))
    earlier_pct = (pct or None for pct in np.where(is_confirmed, 100 * np.expm1(jump), 0).tolist())
    return list(map(Judged, differences, baselines, earlier_pct))
