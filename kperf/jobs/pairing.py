"""Which of one rank's collectives in a group are which of another's, whatever their clocks say."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kperf.trace.arrays import changes, spread
from kperf.trace.tables import Bools, Columns, Ints

_CLOCKS_AGREE_NS = 50_000
_SLACK_NS = 20_000  # by which two ends of one collective may miss each other after the clocks are set
_NEAR_NS = 1_000_000  # a difference between clocks that NTP would leave
_MOST_SHIFT, _WINDOW = 4000, 48  # collectives
_LEAST_FIT = 0.7  # of the collectives that both ranks could have, so many must pair up


@dataclass(frozen=True)
class Collectives(Columns):
    """One rank's collectives in one group, in order."""

    row: Ints  # in its log
    signature: Ints  # equal where kind and size are
    sequence: Ints
    start: Ints
    end: Ints
    together: Bools  # no rank can finish it before all have begun


class Offset(NamedTuple):
    """How far the second rank's clock is ahead of the first's: a line, since clocks drift."""

    at: int = 0
    ahead: int = 0
    drift: float = 0.0

    def set_back(self, times: Ints) -> Ints:
        return times - self.ahead - np.round(self.drift * (times - self.at)).astype(np.int64)


class Pairs(NamedTuple):
    first: Ints
    second: Ints
    clock: Offset | None  # None where nothing ends together, so that it cannot be set

    def where(self, chosen: Bools) -> "Pairs":
        return Pairs(self.first[chosen], self.second[chosen], self.clock)


class _Shift(NamedTuple):
    by: int  # collectives by which the second trace starts later
    ahead: int  # its clock


def pair(a: Collectives, b: Collectives, is_one_clock: bool) -> Pairs | None:
    """None if the two do not take part in the same collectives."""
    if (a.sequence >= 0).all() and (b.sequence >= 0).all():
        _, first, second = np.intersect1d(_numbered(a), _numbered(b), return_indices=True)
        if not len(first):
            return None
        found = Pairs(first, second, Offset() if is_one_clock else _clock(a, b, first, second))
        fits = (a.signature[first] == b.signature[second]) & (~a.together[first] | _overlap(a, b, found))
        if fits.mean() >= _LEAST_FIT:  # some versions count sends too, and so differently on each rank
            return found.where(a.signature[first] == b.signature[second])
    if a.together.any() and b.together.any():
        return _by_ends(a, b, is_one_clock)
    if (shift := _shift(a, b)) is None:
        return None
    found = Pairs(*_shifted(len(a), len(b), shift.by), Offset() if is_one_clock else None)
    return found.where(a.signature[found.first] == b.signature[found.second])


def _numbered(series: Collectives) -> Ints:
    """One call may launch several kernels, which then share its number."""
    every = np.arange(len(series))
    return (series.sequence << 8) + every - np.maximum.accumulate(np.where(changes(series.sequence), every, 0))


def _middle(values: Ints) -> int:
    return int(np.sort(values)[len(values) // 2])


def _clock(a: Collectives, b: Collectives, first: Ints, second: Ints) -> Offset | None:
    together = a.together[first]
    times = b.end[second[together]]
    ahead = b.end[second[together]] - a.end[first[together]]
    if not len(times):
        return None
    halves = [
        (_middle(t), _middle(d))
        for t, d in zip(np.array_split(times, 2), np.array_split(ahead, 2), strict=True)
        if len(t)
    ]
    (early, ahead_early) = halves[0]
    (late, ahead_late) = halves[-1]
    scatter = _middle(np.abs(np.diff(ahead, prepend=ahead[0])))  # of ends that should coincide
    if max(abs(ahead_early), abs(ahead_late)) <= max(_CLOCKS_AGREE_NS, 2 * scatter):
        return Offset()
    drift = (ahead_late - ahead_early) / max(late - early, 1)
    is_drift = len(times) >= 8 and abs(drift) < 1e-3  # no crystal is further off
    return Offset(early, ahead_early, drift) if is_drift else Offset(ahead=_middle(ahead))


def _overlap(a: Collectives, b: Collectives, pairs: Pairs) -> Bools:
    clock = pairs.clock or Offset()
    start, end = clock.set_back(b.start[pairs.second]), clock.set_back(b.end[pairs.second])
    return (start <= a.end[pairs.first] + _SLACK_NS) & (a.start[pairs.first] <= end + _SLACK_NS)


def _shifted(size_a: int, size_b: int, shift: int) -> tuple[Ints, Ints]:
    second = np.arange(max(-shift, 0), min(size_b, size_a - shift))
    return second + shift, second


def _shift(a: Collectives, b: Collectives) -> _Shift | None:
    """At the right shift, the ends keep a constant distance. Half of them are enough, since a launch may be lost."""
    least = int(np.clip(min(len(a), len(b)) // 2, 1, _WINDOW // 3))
    shifts = np.arange(max(least - len(b), -_MOST_SHIFT), min(len(a) - least, _MOST_SHIFT) + 1)
    low, high = np.maximum(-shifts, 0), np.minimum(len(b), len(a) - shifts)
    second = low[:, None] + np.arange(_WINDOW) * np.minimum(high - low, _WINDOW)[:, None] // _WINDOW
    first = second + shifts[:, None]
    ahead = np.sort(b.end[second] - a.end[first], axis=1)
    halves = ahead[:, _WINDOW // 2 - 1 :] - ahead[:, : _WINDOW // 2 + 1]
    spread_ns = halves.min(axis=1)
    usual = ahead[np.arange(len(shifts)), halves.argmin(axis=1) + _WINDOW // 4]
    fits = (a.signature[first] == b.signature[second]).mean(axis=1) >= 0.5
    if not fits.any():
        return None
    if len(a) == len(b) and fits[shifts == 0].all():  # a few ends may keep their distance roughly by chance
        fits &= (shifts == 0) | (high - low >= _WINDOW // 3) | ((high - low >= 6) & (spread_ns <= _SLACK_NS))
    # A very regular program fits about as well a whole step off. Then the clocks decide, or else the longest overlap.
    fits &= spread_ns <= 3 * spread_ns[fits].min() + _SLACK_NS // 2
    best = np.lexsort((spread_ns, low - high, np.abs(usual) > _NEAR_NS, ~fits))[0]
    return _Shift(int(shifts[best]), int(usual[best]))


def _by_ends(a: Collectives, b: Collectives, is_one_clock: bool) -> Pairs | None:
    rows_a = np.flatnonzero(a.together)
    rows_b = np.flatnonzero(b.together)
    ours = a.take(rows_a)
    theirs = b.take(rows_b)
    clock = Offset()
    if not is_one_clock:
        if (shift := _shift(ours, theirs)) is None:
            return None
        clock = Offset(ahead=shift.ahead)
    # Where ends scatter, the distance between them says little, and the clocks may well agree.
    found = max((_nearest(ours, theirs, each) for each in (clock, Offset())), key=lambda pairs: len(pairs.first))
    for _ in range(0 if is_one_clock else 3):  # each round sets the clock over a longer stretch
        found = _nearest(ours, theirs, _clock(ours, theirs, found.first, found.second) or Offset())
    if not len(found.first):
        return None
    before = min(found.first[0], found.second[0])
    after = min(len(ours) - found.first[-1], len(theirs) - found.second[-1])
    possible = before + min(np.ptp(found.first), np.ptp(found.second)) + after
    if len(found.first) < _LEAST_FIT * possible:
        return None
    return _filled(a, b, Pairs(rows_a[found.first], rows_b[found.second], found.clock))


def _nearest(a: Collectives, b: Collectives, clock: Offset) -> Pairs:
    """Each of the second's collectives with the one that ends nearest to it, if they are alike and overlap."""
    order = np.argsort(a.end, kind="stable")
    ends = clock.set_back(b.end)
    after = np.searchsorted(a.end[order], ends)
    candidates = order[np.clip(after[:, None] + np.arange(-2, 2), 0, len(a) - 1)]
    distance = np.where(
        a.signature[candidates] == b.signature[:, None], np.abs(a.end[candidates] - ends[:, None]), 2**62
    )
    found = Pairs(candidates[np.arange(len(b)), distance.argmin(axis=1)], np.arange(len(b)), clock)
    nearest = distance.min(axis=1)
    by_first = np.lexsort((nearest, found.first))
    is_best = np.zeros(len(b), bool)
    is_best[by_first[changes(found.first[by_first])]] = True
    return found.where(is_best & (nearest < 2**62) & _overlap(a, b, found))


def _filled(a: Collectives, b: Collectives, anchors: Pairs) -> Pairs:
    """Pairs in order what lies between two anchors, such as broadcasts, where both ranks have as many."""
    first = anchors.first
    second = anchors.second
    between_a = np.diff(first, append=len(a))
    between_b = np.diff(second, append=len(b))
    lengths = np.where(between_a == between_b, between_a, 1)
    lengths[-1] = min(between_a[-1], between_b[-1])
    before = min(first[0], second[0])
    stretch, rows = spread(np.append(second[0] - before, second), np.append(before, np.maximum(lengths, 1)))
    found = Pairs(rows + np.append(first[0] - second[0], first - second)[stretch], rows, anchors.clock)
    return found.where(a.signature[found.first] == b.signature[rows])
