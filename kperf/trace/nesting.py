"""Which range was open on a thread at a given time."""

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
            self.rows[int(thread[0])] = slice(None)  # which saves two copies in every search
        else:
            self.rows |= split(thread)
        self.rows.pop(NONE, None)


def open_at(search: Search, ranges: Timed, chosen: Bools, moments: Moments) -> Ints:
    """For each moment, the chosen range of its thread that `search` selects, or NONE."""
    found = np.full(len(moments.time), NONE, np.int32)
    index = in_order(ranges, chosen)
    for part in runs(ranges.thread[index]):
        own = index[part]
        if (rows := moments.rows.get(int(ranges.thread[own[0]]))) is not None:
            hit = search(ranges.start[own], ranges.end[own], moments.time[rows])
            found[rows] = pick(own.astype(np.int32), hit)
    return found


def in_order(ranges: Timed, chosen: Bools) -> Ints:
    """The chosen ranges by thread and start, an enclosing one first."""
    index = np.flatnonzero(chosen)
    thread = ranges.thread[index]
    start = ranges.start[index]
    if (thread[1:] == thread[:-1]).all() and (start[1:] > start[:-1]).all():  # as one thread writes them
        return index
    return index[np.lexsort((-ranges.end[index], start, thread))]


def outermost(start: Ints, end: Ints, time: Ints) -> Ints:
    first = np.searchsorted(np.maximum.accumulate(end), time, side="right")  # the first to end after the time
    first[np.append(start, NEVER)[first] > time] = NONE
    return first


def innermost(start: Ints, end: Ints, time: Ints) -> Ints:
    """The range that started last among those open. Ranges need not nest properly."""
    found = np.searchsorted(start, time, side="right") - 1
    _climb(found, _enclosing(end), end, time)
    return found


def _enclosing(end: Ints) -> Ints:
    """For ranges in order, the last earlier one that ends no sooner."""
    parent = np.arange(len(end)) - 1
    parent[1:][end[1:] > np.maximum.accumulate(end)[:-1]] = NONE  # these outlast all before them
    _climb(parent, parent, end, end - 1)
    return parent


def parents(ranges: Ranges) -> Ints:
    """The range around each range on its thread, or NONE."""
    found = np.full(len(ranges), NONE)
    index = in_order(ranges, np.ones(len(ranges), bool))
    for part in runs(ranges.thread[index]):
        found[index[part]] = pick(index[part], _enclosing(ranges.end[index[part]]))
    return found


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
    # No ranges nest deeper than there are ranges open at once, which is quicker to count.
    open_at_once = np.arange(len(ranges)) - np.searchsorted(np.sort(ranges.end), np.sort(ranges.start))
    if open_at_once.max(initial=0) < limits.RANGE_DEPTH:
        return
    above = parents(ranges)
    depth = (above != NONE).astype(np.int64)
    while (above != NONE).any():  # each round doubles the distance that `above` spans
        depth = depth + pick(depth, above, 0)
        above = pick(above, above)
    if depth.max() >= limits.RANGE_DEPTH:
        raise _too_deep()


def roots(ranges: Ranges, chosen: Bools) -> Bools:
    """The chosen ranges that no other chosen range of their thread contains."""
    is_root = np.zeros(len(chosen), bool)
    index = in_order(ranges, chosen)
    for part in runs(ranges.thread[index]):
        reach = np.maximum.accumulate(ranges.end[index[part]])
        is_root[index[part]] = np.append(True, reach[1:] > reach[:-1])
    return is_root
