"""Pairs one rank's collectives in a group with another rank's, even if their clocks disagree."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kperf.trace.arrays import changes, spread
from kperf.trace.tables import Bools, Columns, Ints

_CLOCKS_AGREE_NS = 50_000  # a smaller offset between two clocks is ignored
_SLACK_NS = 20_000  # after the clocks are aligned, one collective may miss itself on the other rank by this much
_NTP_ERROR_NS = 1_000_000  # the offset that may remain between clocks that NTP keeps in sync
_MAX_DRIFT = 1e-3  # no crystal oscillator is further off
_MIN_DRIFT_SAMPLES = 8
_CLOCK_ROUNDS = 3  # each round aligns the clocks over a longer segment
_MIN_PAIRED_SHARE = 0.7  # of the collectives that both ranks could have, this share must pair up

# The search for how many collectives later one capture starts than the other.
_MAX_SHIFT = 4000
_WINDOW = 48  # the collectives compared at each shift
_MIN_EQUAL_SIGNATURES = 0.5  # this share of them must have the same kind and size
_MIN_TIGHT_OVERLAP = 6  # a short overlap counts only with this many collectives, at a very steady distance
_TIE_RATIO = 3  # a shift whose spread is within this ratio of the best fits about as well

_NO_MATCH = 2**62  # the distance to a collective of another kind or size


@dataclass(frozen=True)
class Collectives(Columns):
    """One rank's collectives in one group, in order."""

    row: Ints  # index into the rank's log
    signature: Ints  # equal for collectives of the same kind and size
    sequence: Ints
    start: Ints
    end: Ints
    together: Bools  # no rank can finish it before all have begun


class Offset(NamedTuple):
    """How far the second rank's clock is ahead of the first's. It is linear in time, since clocks drift."""

    at: int = 0
    ahead: int = 0
    drift: float = 0.0

    def set_back(self, times: Ints) -> Ints:
        """Returns times of the second rank on the first rank's clock."""
        return times - self.ahead - np.round(self.drift * (times - self.at)).astype(np.int64)


class Pairs(NamedTuple):
    """The positions of the paired collectives on the first and the second rank."""

    first: Ints
    second: Ints
    clock: Offset | None  # None if no collective ends together, so that the clocks cannot be aligned

    def where(self, chosen: Bools) -> "Pairs":
        return Pairs(self.first[chosen], self.second[chosen], self.clock)


class _Shift(NamedTuple):
    by: int  # how many collectives later the second trace starts
    ahead: int  # how far its clock is ahead


def pair(a: Collectives, b: Collectives, is_one_clock: bool) -> Pairs | None:
    """Returns the paired collectives of two ranks, or None if they do not take part in the same collectives."""
    if (a.sequence >= 0).all() and (b.sequence >= 0).all():
        _, first, second = np.intersect1d(_sequence_keys(a), _sequence_keys(b), return_indices=True)
        if not len(first):
            return None
        pairs = Pairs(first, second, Offset() if is_one_clock else _clock_offset(a, b, first, second))
        fits = (a.signature[first] == b.signature[second]) & (~a.together[first] | _overlap(a, b, pairs))
        if fits.mean() >= _MIN_PAIRED_SHARE:  # some versions also number sends, so the numbers may differ between ranks
            return pairs.where(a.signature[first] == b.signature[second])
    if a.together.any() and b.together.any():
        return _by_ends(a, b, is_one_clock)
    if (shift := _shift(a, b)) is None:
        return None
    pairs = Pairs(*_shifted(len(a), len(b), shift.by), Offset() if is_one_clock else None)
    return pairs.where(a.signature[pairs.first] == b.signature[pairs.second])


def _sequence_keys(series: Collectives) -> Ints:
    """Returns a unique key per launch. One call may launch several kernels, which then share its sequence number."""
    position = np.arange(len(series))
    return (series.sequence << 8) + position - np.maximum.accumulate(np.where(changes(series.sequence), position, 0))


def _upper_median(values: Ints) -> int:
    return int(np.sort(values)[len(values) // 2])


def _clock_offset(a: Collectives, b: Collectives, first: Ints, second: Ints) -> Offset | None:
    """Returns the offset between the clocks, estimated from the paired collectives that end together."""
    together = a.together[first]
    times = b.end[second[together]]
    ahead = b.end[second[together]] - a.end[first[together]]
    if not len(times):
        return None
    halves = [
        (_upper_median(half_times), _upper_median(half_ahead))
        for half_times, half_ahead in zip(np.array_split(times, 2), np.array_split(ahead, 2), strict=True)
        if len(half_times)
    ]
    early, ahead_early = halves[0]
    late, ahead_late = halves[-1]
    scatter = _upper_median(np.abs(np.diff(ahead, prepend=ahead[0])))  # between ends that should coincide
    if max(abs(ahead_early), abs(ahead_late)) <= max(_CLOCKS_AGREE_NS, 2 * scatter):
        return Offset()
    drift = (ahead_late - ahead_early) / max(late - early, 1)
    is_drift = len(times) >= _MIN_DRIFT_SAMPLES and abs(drift) < _MAX_DRIFT
    return Offset(early, ahead_early, drift) if is_drift else Offset(ahead=_upper_median(ahead))


def _overlap(a: Collectives, b: Collectives, pairs: Pairs) -> Bools:
    clock = pairs.clock or Offset()
    start, end = clock.set_back(b.start[pairs.second]), clock.set_back(b.end[pairs.second])
    return (start <= a.end[pairs.first] + _SLACK_NS) & (a.start[pairs.first] <= end + _SLACK_NS)


def _shifted(size_a: int, size_b: int, shift: int) -> tuple[Ints, Ints]:
    second = np.arange(max(-shift, 0), min(size_b, size_a - shift))
    return second + shift, second


def _shift(a: Collectives, b: Collectives) -> _Shift | None:
    """Returns the shift between two ranks' collectives at which their ends keep the steadiest distance.

    Only the tightest half of the distances counts, since a launch may be lost.
    """
    min_overlap = int(np.clip(min(len(a), len(b)) // 2, 1, _WINDOW // 3))
    shifts = np.arange(max(min_overlap - len(b), -_MAX_SHIFT), min(len(a) - min_overlap, _MAX_SHIFT) + 1)
    low, high = np.maximum(-shifts, 0), np.minimum(len(b), len(a) - shifts)
    second = low[:, None] + np.arange(_WINDOW) * np.minimum(high - low, _WINDOW)[:, None] // _WINDOW
    first = second + shifts[:, None]
    ahead = np.sort(b.end[second] - a.end[first], axis=1)
    half_spreads = ahead[:, _WINDOW // 2 - 1 :] - ahead[:, : _WINDOW // 2 + 1]
    spread_ns = half_spreads.min(axis=1)
    typical_ahead = ahead[np.arange(len(shifts)), half_spreads.argmin(axis=1) + _WINDOW // 4]
    fits = (a.signature[first] == b.signature[second]).mean(axis=1) >= _MIN_EQUAL_SIGNATURES
    if not fits.any():
        return None
    if len(a) == len(b) and fits[shifts == 0].all():  # a few ends may keep roughly the same distance by chance
        fits &= (
            (shifts == 0)
            | (high - low >= _WINDOW // 3)
            | ((high - low >= _MIN_TIGHT_OVERLAP) & (spread_ns <= _SLACK_NS))
        )
    # A very regular program fits about as well a whole step off. The clocks then decide, or else the longest overlap.
    fits &= spread_ns <= _TIE_RATIO * spread_ns[fits].min() + _SLACK_NS // 2
    best = np.lexsort((spread_ns, low - high, np.abs(typical_ahead) > _NTP_ERROR_NS, ~fits))[0]
    return _Shift(int(shifts[best]), int(typical_ahead[best]))


def _by_ends(a: Collectives, b: Collectives, is_one_clock: bool) -> Pairs | None:
    """Pairs the collectives that end together by their end times, and then those in between by their order."""
    rows_a = np.flatnonzero(a.together)
    rows_b = np.flatnonzero(b.together)
    ours = a.take(rows_a)
    theirs = b.take(rows_b)
    clock = Offset()
    if not is_one_clock:
        if (shift := _shift(ours, theirs)) is None:
            return None
        clock = Offset(ahead=shift.ahead)
    # If the ends scatter, their distance says little and the clocks may well agree, so try both.
    paired = max((_nearest(ours, theirs, offset) for offset in (clock, Offset())), key=lambda pairs: len(pairs.first))
    for _ in range(0 if is_one_clock else _CLOCK_ROUNDS):
        paired = _nearest(ours, theirs, _clock_offset(ours, theirs, paired.first, paired.second) or Offset())
    if not len(paired.first):
        return None
    before = min(paired.first[0], paired.second[0])
    after = min(len(ours) - paired.first[-1], len(theirs) - paired.second[-1])
    possible = before + min(np.ptp(paired.first), np.ptp(paired.second)) + after
    if len(paired.first) < _MIN_PAIRED_SHARE * possible:
        return None
    return _with_gaps_paired(a, b, Pairs(rows_a[paired.first], rows_b[paired.second], paired.clock))


def _nearest(a: Collectives, b: Collectives, clock: Offset) -> Pairs:
    """Pairs each collective of `b` with the one of `a` that ends nearest to it, if they are alike and overlap."""
    order = np.argsort(a.end, kind="stable")
    ends = clock.set_back(b.end)
    after = np.searchsorted(a.end[order], ends)
    candidates = order[np.clip(after[:, None] + np.arange(-2, 2), 0, len(a) - 1)]
    distance = np.where(
        a.signature[candidates] == b.signature[:, None], np.abs(a.end[candidates] - ends[:, None]), _NO_MATCH
    )
    pairs = Pairs(candidates[np.arange(len(b)), distance.argmin(axis=1)], np.arange(len(b)), clock)
    nearest = distance.min(axis=1)
    by_first = np.lexsort((nearest, pairs.first))
    is_best = np.zeros(len(b), bool)
    is_best[by_first[changes(pairs.first[by_first])]] = True
    return pairs.where(is_best & (nearest < _NO_MATCH) & _overlap(a, b, pairs))


def _with_gaps_paired(a: Collectives, b: Collectives, anchors: Pairs) -> Pairs:
    """Pairs in order the collectives between two anchors, such as broadcasts, if both ranks have equally many."""
    first = anchors.first
    second = anchors.second
    between_a = np.diff(first, append=len(a))
    between_b = np.diff(second, append=len(b))
    lengths = np.where(between_a == between_b, between_a, 1)
    lengths[-1] = min(between_a[-1], between_b[-1])
    before = min(first[0], second[0])
    segment, rows = spread(np.append(second[0] - before, second), np.append(before, np.maximum(lengths, 1)))
    pairs = Pairs(rows + np.append(first[0] - second[0], first - second)[segment], rows, anchors.clock)
    return pairs.where(a.signature[pairs.first] == b.signature[rows])
