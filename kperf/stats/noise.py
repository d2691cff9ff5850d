"""Estimates the noise between runs of many rows at once, each of which has only a few runs.

Each row has its own deviation. Their distribution is learnt from all rows (empirical Bayes), and so is the weight of
the tails. A row's own runs then say where in that distribution it lies.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from kperf.stats.levels import Floats

_DEVIATIONS = np.geomspace(5e-4, 0.5, 46)  # the candidates, as log ratios
_DISTANCES = np.geomspace(5e-4, 20, 160)  # at which a tail's probability is tabulated
# What is assumed without data: about 1 %, within a factor of three. It counts as much as this many rows.
_ASSUMED = np.exp(-0.5 * np.log(_DEVIATIONS / 0.01) ** 2)
_ASSUMED_ROWS = 2
# Student's degrees of freedom, from nearly normal to very heavy tails. A few runs cannot rule out heavy ones.
_TAILS = (200, 30, 12, 7, 5, 4, 3)
_ASSUMED_TAIL = 7
_EVIDENCE_FOR_TAIL = 3  # the log likelihood ratio that another tail needs
_EVIDENCE_FOR_HEAVY_TAIL = 20  # the same, against a normal one
_HEAVIER = {12: 7, 7: 5, 5: 4, 4: 3}
_FITTING_ROUNDS = 40


class Noise(NamedTuple):
    weights: Floats  # for each row, the probability of each deviation
    tail: float

    def deviations(self) -> Floats:
        """Returns each row's median deviation."""
        return np.asarray(_DEVIATIONS[(self.weights.cumsum(axis=1) < 0.5).sum(axis=1)])

    def margins(self, probability: float) -> Floats:
        """Returns the distance above its level that a row's next run exceeds with this probability."""
        beyond = self.weights @ scipy.special.stdtr(self.tail, -_DISTANCES / _DEVIATIONS[:, None])
        log_beyond = np.log(np.maximum(beyond, 1e-300))
        upper = np.clip((beyond > probability).sum(axis=1), 1, len(_DISTANCES) - 1)
        rows = np.arange(len(beyond))
        before, after = log_beyond[rows, upper - 1], log_beyond[rows, upper]
        share = np.clip((before - np.log(probability)) / np.maximum(before - after, 1e-12), 0, 1)
        return np.asarray(_DISTANCES[upper - 1] + share * (_DISTANCES[upper] - _DISTANCES[upper - 1]))


class _Fit(NamedTuple):
    evidence: float  # its log likelihood
    weights: Floats


def _log_likelihoods(residuals: Floats, freedom: Floats, tail: float) -> Floats:
    """Returns the log likelihood of each row under each deviation."""
    squares = (residuals**2 / tail).astype(np.float32)
    spread = np.column_stack(
        [np.vecdot(freedom, np.log1p(squares / np.float32(deviation**2))) for deviation in _DEVIATIONS]
    )
    log_density = math.lgamma((tail + 1) / 2) - math.lgamma(tail / 2) - np.log(tail) / 2 - np.log(_DEVIATIONS)
    return np.asarray(freedom.sum(axis=1, keepdims=True) * log_density - (tail + 1) / 2 * spread)


def _fit_deviations(log_likelihoods: Floats) -> _Fit:
    """Fits the distribution of deviations by expectation maximization."""
    peak = log_likelihoods.max(axis=1, keepdims=True)
    likelihoods = np.exp(log_likelihoods - peak)
    assumed = shares = _ASSUMED / _ASSUMED.sum()
    for _ in range(_FITTING_ROUNDS):
        rows = shares * ((1 / (likelihoods @ shares)) @ likelihoods)
        shares = (rows + _ASSUMED_ROWS * assumed) / (len(likelihoods) + _ASSUMED_ROWS)
    totals = likelihoods @ shares
    return _Fit(float(np.log(totals).sum() + peak.sum()), likelihoods * shares / totals[:, None])


def fit(residuals: Floats, freedom: Floats) -> Noise:
    """`residuals` are the runs' distances from their levels, and `freedom` is each one's degrees of freedom."""
    fits = {tail: _fit_deviations(_log_likelihoods(residuals, freedom, tail)) for tail in _TAILS}
    best = max(_TAILS, key=lambda tail: fits[tail].evidence)
    if fits[best].evidence < fits[_ASSUMED_TAIL].evidence + _EVIDENCE_FOR_TAIL:
        best = _ASSUMED_TAIL
    # Short histories understate a heavy tail: 4 degrees of freedom are mostly fitted as 7.
    if best in _HEAVIER and fits[best].evidence > fits[_TAILS[0]].evidence + _EVIDENCE_FOR_HEAVY_TAIL:
        best = _HEAVIER[best]
    return Noise(fits[best].weights, best)
