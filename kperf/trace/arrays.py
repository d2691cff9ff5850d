"""Vectorised grouping, joining and interval arithmetic on columns of integers."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from kperf.trace.tables import NONE, Bools, Ints


def factorize(values: Ints) -> tuple[Ints, Ints]:
    """Dense codes in the order of the values, and the distinct values."""
    if not len(values):
        return np.zeros(0, np.int32), values
    low = int(values.min())
    span = int(values.max()) - low + 1
    if span == 1:
        return np.zeros(len(values), np.int32), values[:1]
    if _fits_table(span, len(values)):
        offsets = np.subtract(values, low, dtype=np.intp)  # any other type of index is converted at each use
        present = np.zeros(span, bool)
        present[offsets] = True
        return (np.cumsum(present, dtype=np.int32) - 1).take(offsets), np.flatnonzero(present) + low
    ordered = np.sort(values)
    distinct = ordered[changes(ordered)]
    return np.searchsorted(distinct, values).astype(np.int32), distinct


def _fits_table(span: int, rows: int) -> bool:
    """A table with a cell for every possible value is several times faster than a sort or a search."""
    return span <= 2 * rows + 1024


def group(*keys: Ints) -> tuple[Ints, Ints]:
    """Dense codes for the distinct rows of the columns, in sorted order, and the first row of each."""
    heads = np.flatnonzero(np.logical_or.reduce([changes(key) for key in keys]))
    if 4 * len(heads) < len(keys[0]):  # lanes and steps come in long runs, and one row of each will do
        codes, first = group(*(key[heads] for key in keys))
        return np.repeat(codes, np.diff(heads, append=len(keys[0]))), heads[first]
    codes, distinct = factorize(keys[0])
    for key in keys[1:]:
        if len(key) and key.min() != key.max():
            inner, values = factorize(key)
            codes, distinct = factorize(codes.astype(np.int64) * len(values) + inner)
    first = np.full(len(distinct), len(codes))
    np.minimum.at(first, codes[heads], heads)
    return codes, first


def changes(values: Ints) -> Bools:
    """True at the first element of each run of equal values."""
    mask = np.ones(len(values), bool)
    mask[1:] = values[1:] != values[:-1]
    return mask


def runs(values: Ints) -> Iterator[slice]:
    return (slice(low, high) for low, high in pairwise([*np.flatnonzero(changes(values)).tolist(), len(values)]))


def split(keys: Ints) -> dict[int, Ints]:
    """The rows of each key, in order."""
    if len(keys) and keys.min() == keys.max():
        return {int(keys[0]): np.arange(len(keys))}
    order = np.argsort(keys, kind="stable")
    return {int(keys[order[part.start]]): order[part] for part in runs(keys[order])}


def lookup(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the first row of `keys` that holds it, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    low, high = int(keys.min()), int(keys.max())
    if _fits_table(high - low + 1, len(keys) + len(wanted)):
        table = np.full(high - low + 3, len(keys))  # its ends are for values outside
        np.minimum.at(table, np.subtract(keys, low - 1, dtype=np.intp), np.arange(len(keys)))
        table[table == len(keys)] = NONE
        return table.take(np.subtract(wanted, low - 1, dtype=np.intp), mode="clip")
    order = np.argsort(keys, kind="stable")
    rows: Ints = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    rows[keys[rows] != wanted] = NONE
    return rows


def pick(values: Ints, rows: Ints, missing: int = NONE) -> Ints:
    """`values[rows]`, with `missing` where a row is NONE."""
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    picked = values.take(rows)
    picked[rows == NONE] = missing
    return picked


def totals(codes: Ints, values: Ints, size: int) -> Ints:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, codes, values)
    return sums


def spread(first: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """For stretches of consecutive numbers: which stretch each number is in, and the numbers."""
    stretch = np.repeat(np.arange(len(first)), lengths)
    return stretch, np.arange(len(stretch)) + (first - (np.cumsum(lengths) - lengths))[stretch]


def uncovered_start(start: Ints, end: Ints, groups: Ints | None = None) -> Ints:
    """Where each interval emerges from the earlier ones of its group. Rows are sorted by group, then start.

    The pieces from there to `end` are disjoint and make up the group's union.
    """
    if not len(start):
        return start
    shift: Ints | int = 0
    if groups is not None:
        # Laid end to end, the groups need only one running maximum.
        first = np.flatnonzero(changes(groups))
        spans = np.maximum.reduceat(end, first) - start[first]
        shift = np.repeat(np.cumsum(spans) - spans - start[first], np.diff(first, append=len(start)))
    reach = end + shift
    np.maximum.accumulate(reach, out=reach)
    reach[1:] = reach[:-1].copy()
    reach -= shift
    reach[0] = start[0]
    return np.clip(reach, start, end, out=reach)


class Coverage:
    """Intervals that do not overlap, in order."""

    def __init__(self, start: Ints, end: Ints) -> None:
        self._start = start
        self._end = end
        self._through = np.cumsum(end - start)

    @classmethod
    def of(cls, start: Ints, end: Ints) -> "Coverage":
        """The union of any intervals, sorted by start."""
        emerges = uncovered_start(start, end)
        visible = emerges < end
        return cls(emerges[visible], end[visible])

    def after(self, time: Ints, covered: Ints) -> tuple[Ints, Ints]:
        """The moment by which so much has been covered since `time`, and the interval that holds it."""
        target = self._before(time) + covered
        interval = np.searchsorted(self._through, target, side="right")
        return self._end[interval] - (self._through[interval] - target), interval

    def within(self, start: Ints, end: Ints) -> Ints:
        return self._before(end) - self._before(start)

    def _before(self, time: Ints) -> Ints:
        if not len(self._start):
            return np.zeros_like(time)
        last = np.searchsorted(self._start, time, side="right") - 1
        return np.where(last < 0, 0, self._through[last] - np.maximum(self._end[last] - time, 0))
