"""Sets a GPU's clock right where the profiler stamped it late or early against the host's."""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import runs
from kperf.trace.tables import NONE, Ints, Trace
from kperf.trace.waits import host
from kperf.wording import duration

_LEAST_NS = 20_000  # a smaller difference changes no cause of a gap
_FEWEST = 2  # impossible orders that prove it


def aligned(trace: Trace, lane: Ints) -> Trace:
    """The launches are sorted by lane. No launch begins before its call, and no wait returns before its launch ends."""
    launches = trace.launches
    calls = trace.host_calls
    if not len(calls):
        return trace
    shift = np.zeros(len(launches), np.int64)
    following = _waits_that_follow(trace)
    for part in runs(lane):
        rows = part.start + np.flatnonzero(launches.call[part] != NONE)
        room = launches.start[rows] - launches.issued[rows]  # by which the clock could be set back
        waited = rows[following[rows] != NONE]
        overdue = launches.end[waited] - calls.end[following[waited]]
        if len(waited) >= _FEWEST and min(np.median(overdue), room.min()) > _LEAST_NS:
            shift[part] = -min(np.median(overdue), room.min())
        elif (room < -_LEAST_NS).sum() >= max(_FEWEST, len(rows) / 10):
            shift[part] = -np.quantile(room, 0.01)
    if not shift.any():
        return trace
    largest = int(shift[np.abs(shift).argmax()])
    trace = replace(trace, launches=replace(launches, start=launches.start + shift, end=launches.end + shift))
    return trace.warning(
        f"The GPU's clock is stamped {duration(abs(largest) / 1e3)} {'late' if largest < 0 else 'early'} against the "
        "host's, so its launches are moved by that. Their lengths are as they were."
    )


def _waits_that_follow(trace: Trace) -> Ints:
    """For each launch, the synchronisation that is its thread's very next call, or NONE."""
    calls = trace.host_calls
    is_wait = host.named(trace, "(Device|Stream|Ctx)Synchronize")
    if not is_wait.any():
        return np.full(len(trace.launches), NONE)
    order = np.lexsort((calls.start, calls.thread))
    following = np.full(len(calls) + 1, NONE)
    is_next = is_wait[order[1:]] & (calls.thread[order[1:]] == calls.thread[order[:-1]])
    following[order[:-1][is_next]] = order[1:][is_next]
    return following[trace.launches.call]
