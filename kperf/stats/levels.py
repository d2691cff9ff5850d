"""Splits the recent history of many rows into levels, and tells a level's runs from its outliers.

A history is a matrix of log times, with a row per measurement and a column per run, oldest first. NaN is a missing run.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

# The costs are in squared deviations. One stray run is an outlier, and two that agree are a new level.
_OUTLIER_COST = 20
_NEW_LEVEL_COST = 1.5 * _OUTLIER_COST
MEDIAN_DIFFERENCE = 0.954  # of two normal values, in deviations
_MIN_DIFFERENCES = 4  # the median of fewer may be a step
_MAX_ASSUMED_NOISE = 0.02  # of a row with fewer


class Levels(NamedTuple):
    """Each matrix has the shape of the history."""

    mean: Floats  # of the run's level, without its outliers
    size: Floats  # the number of runs in that mean
    is_outlier: Bools
    is_current: Bools  # the run is in the newest level, and no outlier


def row_medians(values: Floats) -> Floats:
    """Ignores NaN, and is far faster on short rows than `np.nanmedian`."""
    ordered = np.sort(values, axis=1)
    count = np.count_nonzero(~np.isnan(values), axis=1)
    rows = np.arange(len(values))
    return np.asarray((ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2)


def _rough_noise(history: Floats, smallest_step: Floats) -> Floats:
    """Returns a deviation for each row that errs on the high side, since a false step would hide noise."""
    differences = np.abs(np.diff(history, axis=1, prepend=np.nan))
    own = np.nan_to_num(row_medians(differences)) / MEDIAN_DIFFERENCE
    is_short = np.count_nonzero(~np.isnan(differences), axis=1) < _MIN_DIFFERENCES
    own = np.where(is_short, np.minimum(own, _MAX_ASSUMED_NOISE), own)
    typical, high = np.quantile(own, [0.5, 0.9])
    noise = np.clip(2 * own, typical, np.maximum(own, high))
    return np.asarray(np.maximum(noise, smallest_step / np.sqrt(_OUTLIER_COST)))


def _cheapest_path(history: Floats, noise: Floats) -> Floats:
    """Returns each run's level, by Viterbi's algorithm. The candidates are the row's own times."""
    runs = history.shape[1]
    rows = np.arange(len(history))
    # Of two runs that disagree, the slower one is the likelier outlier.
    cost = np.where(np.isnan(history), np.inf, 1e-6 * history)
    best_before = np.zeros((runs, len(history)), int)
    is_new_level = np.zeros((runs, *history.shape), bool)
    for run in range(runs):
        best_before[run] = cost.argmin(axis=1)
        switching = cost.min(axis=1, keepdims=True) + _NEW_LEVEL_COST
        is_new_level[run] = (switching < cost) & ~np.isnan(history)
        distance = np.nan_to_num((history[:, [run]] - history) / noise[:, None])
        cost = np.where(is_new_level[run], switching, cost) + np.minimum(distance**2, _OUTLIER_COST)
    path = np.empty_like(history)
    state = cost.argmin(axis=1)
    for run in reversed(range(runs)):
        path[:, run] = history[rows, state]
        state = np.where(is_new_level[run, rows, state], best_before[run], state)
    return path


def find(history: Floats, smallest_step: Floats, min_noise: Floats) -> Levels:
    """Each row needs at least one run. No change below its `smallest_step` starts a level or is an outlier."""
    noise = np.maximum(_rough_noise(history, smallest_step), min_noise)
    path = _cheapest_path(history, noise)
    number = np.cumsum(np.diff(path, axis=1, prepend=path[:, :1]) != 0, axis=1)
    is_outlier = ((history - path) / noise[:, None]) ** 2 > _OUTLIER_COST
    is_cold_run = is_outlier.mean(axis=0) > 0.5  # so it is an outlier in the noisier rows too
    is_outlier |= is_cold_run & (history != path) & ~np.isnan(history)
    is_inlier = ~is_outlier & ~np.isnan(history)
    level = (number + history.shape[1] * np.arange(len(history))[:, None]).ravel()
    sizes = np.bincount(level, is_inlier.ravel())
    sums = np.bincount(level, np.where(is_inlier, history, 0).ravel())
    size = sizes[level].reshape(history.shape)
    mean = sums[level].reshape(history.shape) / np.maximum(size, 1)
    newest = np.where(is_inlier, number, -1).max(axis=1, keepdims=True)  # a level may have only cold runs
    return Levels(mean, size, is_outlier, is_inlier & (number == newest))
