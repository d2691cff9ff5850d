"""Finds the range that was open on a thread at a given time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kperf import limits
from kperf.errors import KperfError
from kperf.trace.arrays import pick, runs, split
from kperf.trace.tables import NEVER, NONE, Bools, HostCalls, Ints, Notes, Ranges

Search = Callable[[Ints, Ints, Ints], Ints]


class Intervals(NamedTuple):
    start: Ints
    end: Ints
    thread: Ints


Timed = Ranges | HostCalls | Notes | Intervals


class Moments:
    """Points in time, each on a thread."""

    def __init__(self, thread: Ints, time: Ints) -> None:
        self.time = time
        self.rows: dict[int, Ints | slice] = {}
        if len(thread) and thread.min() == thread.max():
            self.rows[int(thread[0])] = slice(None)  # a slice saves two copies in every search
        else:
            self.rows |= split(thread)
        self.rows.pop(NONE, None)


def open_at(search: Search, ranges: Timed, chosen: Bools, moments: Moments) -> Ints:
    """Returns, for each moment, the open range of its thread that `search` selects among the chosen ones, or NONE."""
    open_range = np.full(len(moments.time), NONE, np.int32)
    index = in_order(ranges, chosen)
    for part in runs(ranges.thread[index]):
        thread_ranges = index[part]
        if (rows := moments.rows.get(int(ranges.thread[thread_ranges[0]]))) is not None:
            hit = search(ranges.start[thread_ranges], ranges.end[thread_ranges], moments.time[rows])
            open_range[rows] = pick(thread_ranges.astype(np.int32), hit)
    return open_range


def in_order(ranges: Timed, chosen: Bools) -> Ints:
    """Returns the indices of the chosen ranges, sorted by thread and start, with an enclosing range first."""
    index = np.flatnonzero(chosen)
    thread = ranges.thread[index]
    start = ranges.start[index]
    # already sorted, as one thread writes them
    if (thread[1:] == thread[:-1]).all() and (start[1:] > start[:-1]).all():
        return index
    return index[np.lexsort((-ranges.end[index], start, thread))]


def outermost(start: Ints, end: Ints, time: Ints) -> Ints:
    """Returns the first range that is open at each time, or NONE."""
    first = np.searchsorted(np.maximum.accumulate(end), time, side="right")  # the first to end after the time
    first[np.append(start, NEVER)[first] > time] = NONE
    return first


def innermost(start: Ints, end: Ints, time: Ints) -> Ints:
    """Returns the open range that started last at each time, or NONE. Ranges need not nest properly."""
    latest = np.searchsorted(start, time, side="right") - 1
    _climb(latest, _enclosing(end), end, time)
    return latest


def _enclosing(end: Ints) -> Ints:
    """Returns, for each of a thread's sorted ranges, the last earlier range that does not end before it."""
    parent = np.arange(len(end)) - 1
    parent[1:][end[1:] > np.maximum.accumulate(end)[:-1]] = NONE  # these end after every earlier range
    _climb(parent, parent, end, end - 1)
    return parent


def parents(ranges: Ranges) -> Ints:
    """Returns the range that encloses each range on its thread, or NONE."""
    parent = np.full(len(ranges), NONE)
    index = in_order(ranges, np.ones(len(ranges), bool))
    for part in runs(ranges.thread[index]):
        parent[index[part]] = pick(index[part], _enclosing(ranges.end[index[part]]))
    return parent


def _climb(pointer: Ints, parent: Ints, end: Ints, time: Ints) -> None:
    """Follows `parent` from each pointer until it reaches a range that ends after its time."""
    moving = np.flatnonzero(pick(end, pointer, NEVER) <= time)
    for _ in range(limits.RANGE_DEPTH):
        if not len(moving):
            return
        reached = pointer[moving] = parent[pointer[moving]]
        moving = moving[(reached != NONE) & (end[reached] <= time[moving])]
    raise _too_deep()


def _too_deep() -> KperfError:
    return KperfError(f"its ranges nest deeper than the limit of {limits.RANGE_DEPTH}; is a pop missing?")


def limit_depth(ranges: Ranges) -> None:
    """Raises an error if ranges nest deeper than the limit."""
    # The depth cannot exceed the number of ranges open at once, which is quicker to count.
    open_at_once = np.arange(len(ranges)) - np.searchsorted(np.sort(ranges.end), np.sort(ranges.start))
    if open_at_once.max(initial=0) < limits.RANGE_DEPTH:
        return
    ancestor = parents(ranges)
    depth = (ancestor != NONE).astype(np.int64)
    while (ancestor != NONE).any():  # each round doubles the distance to `ancestor`
        depth = depth + pick(depth, ancestor, 0)
        ancestor = pick(ancestor, ancestor)
    if depth.max() >= limits.RANGE_DEPTH:
        raise _too_deep()


def roots(ranges: Ranges, chosen: Bools) -> Bools:
    """Returns a mask of the chosen ranges that no other chosen range of their thread contains."""
    is_root = np.zeros(len(chosen), bool)
    index = in_order(ranges, chosen)
    for part in runs(ranges.thread[index]):
        latest_end = np.maximum.accumulate(ranges.end[index[part]])
        is_root[index[part]] = np.append(True, latest_end[1:] > latest_end[:-1])
    return is_root
