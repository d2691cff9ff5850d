"""Vectorised grouping, joining and interval arithmetic on columns of integers."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from kperf.trace.tables import NONE, Bools, Ints


def factorize(values: Ints) -> tuple[Ints, Ints]:
    """Returns a dense code for each value, and the sorted distinct values that the codes index."""
    if not len(values):
        return np.zeros(0, np.int32), values
    low = int(values.min())
    span = int(values.max()) - low + 1
    if span == 1:
        return np.zeros(len(values), np.int32), values[:1]
    if _fits_table(span, len(values)):
        offsets = np.subtract(values, low, dtype=np.intp)  # NumPy would convert any other index type at each use
        present = np.zeros(span, bool)
        present[offsets] = True
        return (np.cumsum(present, dtype=np.int32) - 1).take(offsets), np.flatnonzero(present) + low
    ordered = np.sort(values)
    distinct = ordered[changes(ordered)]
    return np.searchsorted(distinct, values).astype(np.int32), distinct


def _fits_table(span: int, rows: int) -> bool:
    """Returns whether to use a table indexed by value, which is several times faster than a sort or a search."""
    return span <= 2 * rows + 1024


def group(*keys: Ints) -> tuple[Ints, Ints]:
    """Returns a dense code for each row's combination of keys, in sorted order, and the first row of each group."""
    run_starts = np.flatnonzero(np.logical_or.reduce([changes(key) for key in keys]))
    if 4 * len(run_starts) < len(keys[0]):  # lanes and steps come in long runs, so group one row per run
        codes, first = group(*(key[run_starts] for key in keys))
        return np.repeat(codes, np.diff(run_starts, append=len(keys[0]))), run_starts[first]
    codes, distinct = factorize(keys[0])
    for key in keys[1:]:
        if len(key) and key.min() != key.max():
            inner, values = factorize(key)
            codes, distinct = factorize(codes.astype(np.int64) * len(values) + inner)
    first = np.full(len(distinct), len(codes))
    np.minimum.at(first, codes[run_starts], run_starts)
    return codes, first


def changes(values: Ints) -> Bools:
    """Returns a mask that is true at the first element of each run of equal values."""
    mask = np.ones(len(values), bool)
    mask[1:] = values[1:] != values[:-1]
    return mask


def runs(values: Ints) -> Iterator[slice]:
    """Yields a slice for each run of equal values."""
    return (slice(low, high) for low, high in pairwise([*np.flatnonzero(changes(values)).tolist(), len(values)]))


def split(keys: Ints) -> dict[int, Ints]:
    """Returns the row numbers of each distinct key, in ascending order."""
    if len(keys) and keys.min() == keys.max():
        return {int(keys[0]): np.arange(len(keys))}
    order = np.argsort(keys, kind="stable")
    return {int(keys[order[part.start]]): order[part] for part in runs(keys[order])}


def lookup(keys: Ints, wanted: Ints) -> Ints:
    """Returns the first row of `keys` that holds each wanted value, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    low, high = int(keys.min()), int(keys.max())
    if _fits_table(high - low + 1, len(keys) + len(wanted)):
        table = np.full(high - low + 3, len(keys))  # the first and last cells catch values out of range
        np.minimum.at(table, np.subtract(keys, low - 1, dtype=np.intp), np.arange(len(keys)))
        table[table == len(keys)] = NONE
        return table.take(np.subtract(wanted, low - 1, dtype=np.intp), mode="clip")
    order = np.argsort(keys, kind="stable")
    rows: Ints = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    rows[keys[rows] != wanted] = NONE
    return rows


def pick(values: Ints, rows: Ints, missing: int = NONE) -> Ints:
    """Returns `values[rows]`, with `missing` where a row is NONE."""
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    picked = values.take(rows)
    picked[rows == NONE] = missing
    return picked


def totals(codes: Ints, values: Ints, size: int) -> Ints:
    """Returns the sum of `values` for each code from 0 to `size - 1`."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, codes, values)
    return sums


def spread(first: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Expands the segments `range(first, first + length)`. Returns each number's segment, and the numbers."""
    segment = np.repeat(np.arange(len(first)), lengths)
    return segment, np.arange(len(segment)) + (first - (np.cumsum(lengths) - lengths))[segment]


def uncovered_start(start: Ints, end: Ints, groups: Ints | None = None) -> Ints:
    """Returns the start of the part of each interval that no earlier interval of its group covers.

    Rows must be sorted by group, then by start. The pieces from there to `end` are disjoint and form the group's union.
    """
    if not len(start):
        return start
    shift: Ints | int = 0
    if groups is not None:
        # Shifting the groups so that they lie end to end lets one running maximum serve them all.
        first = np.flatnonzero(changes(groups))
        spans = np.maximum.reduceat(end, first) - start[first]
        shift = np.repeat(np.cumsum(spans) - spans - start[first], np.diff(first, append=len(start)))
    latest_end = end + shift
    np.maximum.accumulate(latest_end, out=latest_end)
    latest_end[1:] = latest_end[:-1].copy()
    latest_end -= shift
    latest_end[0] = start[0]
    return np.clip(latest_end, start, end, out=latest_end)


class Coverage:
    """A sorted set of disjoint intervals, which answers how much of a time window they cover."""

    def __init__(self, start: Ints, end: Ints) -> None:
        self._start = start
        self._end = end
        self._cumulative = np.cumsum(end - start)

    @classmethod
    def of(cls, start: Ints, end: Ints) -> "Coverage":
        """Returns the union of intervals that are sorted by start and may overlap."""
        visible_start = uncovered_start(start, end)
        visible = visible_start < end
        return cls(visible_start[visible], end[visible])

    def after(self, time: Ints, covered: Ints) -> tuple[Ints, Ints]:
        """Returns the time at which `covered` ns have been covered since `time`, and the interval that contains it."""
        target = self._covered_before(time) + covered
        interval = np.searchsorted(self._cumulative, target, side="right")
        return self._end[interval] - (self._cumulative[interval] - target), interval

    def within(self, start: Ints, end: Ints) -> Ints:
        """Returns the covered time between `start` and `end`."""
        return self._covered_before(end) - self._covered_before(start)

    def _covered_before(self, time: Ints) -> Ints:
        if not len(self._start):
            return np.zeros_like(time)
        last = np.searchsorted(self._start, time, side="right") - 1
        return np.where(last < 0, 0, self._cumulative[last] - np.maximum(self._end[last] - time, 0))
