"""Estimates the noise between runs of many rows at once, each of which has only a few runs.

Each row has its own deviation. Their distribution is learnt from all rows (empirical Bayes), and so is the weight of
the tails. A row's own runs then say where in that distribution it lies.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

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
_FITTING_ROUNDS = 40


class Noise(NamedTuple):
    weights: Floats  # for each row, the probability of each deviation
    tail: float

    def deviations(self) -> Floats:
        """Returns each row's median deviation."""
        return np.asarray(_DEVIATIONS[(self.weights.cumsum(axis=1) < 0.5).sum(axis=1)])

    def margins(self, probability: float) -> Floats:
        """Returns the distance above its level that a row's next run exceeds with this probability."""
        beyond = self.weights @ special.stdtr(self.tail, -_DISTANCES / _DEVIATIONS[:, None])
        log_beyond = np.log(np.maximum(beyond, 1e-300))
        upper = np.clip((beyond > probability).sum(axis=1), 1, len(_DISTANCES) - 1)
        rows = np.arange(len(beyond))
        before, after = log_beyond[rows, upper - 1], log_beyond[rows, upper]
        share = np.clip((before - np.log(probability)) / np.maximum(before - after, 1e-12), 0, 1)
        return np.asarray(_DISTANCES[upper - 1] + share * (_DISTANCES[upper] - _DISTANCES[upper - 1]))


def _log_likelihoods(residuals: Floats, freedom: Floats, tail: float) -> Floats:
    """Returns the log likelihood of each row under each deviation."""
    squares = (residuals**2 / tail).astype(np.float32)
    spread = np.column_stack(
        [(freedom * np.log1p(squares / np.float32(deviation**2))).sum(axis=1) for deviation in _DEVIATIONS]
    )
    log_density = special.gammaln((tail + 1) / 2) - special.gammaln(tail / 2) - np.log(tail) / 2 - np.log(_DEVIATIONS)
    return np.asarray(freedom.sum(axis=1, keepdims=True) * log_density - (tail + 1) / 2 * spread)


def _fit_deviations(log_likelihoods: Floats) -> tuple[float, Floats]:
    """Fits the distribution of deviations by expectation maximization. Returns its log likelihood, and the weights."""
    peak = log_likelihoods.max(axis=1, keepdims=True)
    likelihoods = np.exp(log_likelihoods - peak)
    assumed = shares = _ASSUMED / _ASSUMED.sum()
    for _ in range(_FITTING_ROUNDS):
        rows = shares * ((1 / (likelihoods @ shares)) @ likelihoods)
        shares = (rows + _ASSUMED_ROWS * assumed) / (len(likelihoods) + _ASSUMED_ROWS)
    totals = likelihoods @ shares
    return float(np.log(totals).sum() + peak.sum()), likelihoods * shares / totals[:, None]


def fit(residuals: Floats, freedom: Floats) -> Noise:
    """`residuals` are the runs' distances from their levels, and `freedom` is each one's degrees of freedom."""
    candidates = []
    for tail in _TAILS:
        evidence, weights = _fit_deviations(_log_likelihoods(residuals, freedom, tail))
        candidates.append((evidence + _EVIDENCE_FOR_TAIL * (tail == _ASSUMED_TAIL), Noise(weights, tail)))
    return max(candidates, key=lambda candidate: candidate[0])[1]
