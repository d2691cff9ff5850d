"""Judges the newest runs of many rows against each row's history, which gives both its baseline and its noise.

One new run is enough. docs/ci.md describes the method.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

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
    new_size = _run_counts(new)[:, None] * np.ones_like(new)
    earlier = _residuals(history, found.mean, found.size, found.is_outlier)
    later = _residuals(new, np.nanmean(new, axis=1, keepdims=True), new_size, np.zeros(new.shape, bool))
    residuals, freedom = (np.hstack(parts) for parts in zip(earlier, later, strict=True))
    return noise.fit(residuals, freedom)


class _Limits(NamedTuple):
    """For each row, as log ratios."""

    threshold: Floats  # the smallest change that matters
    run_margin: Floats  # of one run around its level
    deviation: Floats


def _run_counts(times: Floats) -> Floats:
    return np.asarray(np.count_nonzero(~np.isnan(times), axis=1), float)


def _change(before: Floats, after: Floats, limits: _Limits) -> tuple[Floats, Floats]:
    """Returns the change from the mean of some runs to the median of others, and its margin."""
    change = levels.row_medians(after) - np.nanmean(before, axis=1)
    return change, limits.run_margin * np.sqrt(1 / _run_counts(before) + 1 / _run_counts(after))


def _baselines(history: Floats, found: levels.Levels, new: Floats, limits: _Limits) -> tuple[Floats, Floats]:
    """Returns the history with only each row's baseline left, and the slowdowns that the new runs confirm, or 0.

    A jump in the last earlier run is the baseline if it is a speed-up, or if the new runs confirm it.
    """
    runs_from_end = found.is_current[:, ::-1].cumsum(axis=1)[:, ::-1]
    level = np.where(found.is_current & (runs_from_end <= _MAX_BASELINE_RUNS), history, np.nan)
    last_run = np.full_like(history, np.nan)
    last_run[:, -1] = history[:, -1]
    jump, jump_margin = _change(level, last_run, limits)
    since_jump, since_margin = _change(last_run, new, limits)
    has_jumped = found.is_outlier[:, -1] & (np.abs(jump) > np.maximum(jump_margin, limits.threshold))
    is_confirmed = has_jumped & (jump > 0) & (np.abs(since_jump) < np.clip(since_margin, limits.threshold, jump / 2))
    if has_jumped.mean() > 0.5 and is_confirmed.sum() < has_jumped.sum() / 2:
        is_confirmed[:] = False  # that run was cold, and these few rows agree with it by chance
    is_new_level = is_confirmed | (has_jumped & (jump < 0))
    return np.where(is_new_level[:, None], last_run, level), np.where(is_confirmed, jump, 0)


def _verdicts(change: Floats, margin: Floats, limits: _Limits) -> list[str]:
    # Noise easily explains half the margin, so a change must pass the threshold by that much.
    has_changed = np.abs(change) > np.maximum(margin, limits.threshold + margin / 2)
    is_small = np.abs(change) <= np.clip(margin / 2, limits.threshold, _MAX_SAME_IN_THRESHOLDS * limits.threshold)
    is_quiet = limits.deviation <= _MAX_NOISE_IN_THRESHOLDS * limits.threshold
    cases = [has_changed & (change > 0), has_changed, is_small & is_quiet]
    return list(np.select(cases, ["slower", "faster", "same"], "unknown").tolist())


def _pct(log_ratios: Floats) -> list[float]:
    return list((100 * np.expm1(np.minimum(log_ratios, 50))).tolist())


def judge(
    histories: Sequence[Times], new_times: Sequence[Times], rules: Rules, min_noise: Times | float = 0, tests: int = 0
) -> list[Judged]:
    """Returns a verdict for each row. Each needs one earlier time, oldest first, and one new time.

    `min_noise` is a deviation that is assumed even if a row's runs agree better. The false alarms are shared among
    `tests` rows, which is all of them by default.
    """
    history = _matrix(histories)
    new = _matrix(new_times)
    tick = rules.tick_ns / 1e3 / np.exp(levels.row_medians(history))
    threshold = np.log1p(np.maximum(rules.min_change_pct / 100, tick))
    least_deviation = np.maximum(tick / np.sqrt(12), min_noise)  # runs that agree to the tick are not free of noise
    found = levels.find(history, np.maximum(threshold, 1e-6), least_deviation)
    fitted = _noise(history, found, new)

    probability = _FALSE_ALARMS / (tests or len(history))
    most_margin = np.where(_run_counts(history) < MIN_RUNS, _MAX_UNSEEN_MARGIN, np.inf)
    least_margin = -scipy.special.ndtri(probability) * least_deviation
    run_margin = np.maximum(np.minimum(fitted.margins(probability), most_margin), least_margin)
    limits = _Limits(threshold, run_margin, np.maximum(fitted.deviations(), least_deviation))

    baselines, confirmed = _baselines(history, found, new, limits)
    change, margin = _change(baselines, new, limits)
    differences = map(
        Difference,
        np.exp(np.nanmean(baselines, axis=1)).tolist(),
        np.exp(levels.row_medians(new)).tolist(),
        _pct(change),
        _pct(change - margin),
        _pct(change + margin),
        _pct(threshold),
        _verdicts(change, margin, limits),
    )
    return [
        Judged(difference, [time_us for time_us in times_us if not math.isnan(time_us)], earlier_pct or None)
        for difference, times_us, earlier_pct in zip(
            differences, np.exp(baselines).tolist(), _pct(confirmed), strict=True
        )
    ]
