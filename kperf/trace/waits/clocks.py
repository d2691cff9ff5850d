"""Corrects a GPU's timestamps where the profiler recorded them late or early relative to the host's."""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import runs
from kperf.trace.tables import NONE, Ints, Trace
from kperf.trace.waits import host
from kperf.wording import duration

_MIN_SKEW_NS = 20_000  # a smaller skew does not change the cause of any gap
_MIN_VIOLATIONS = 2  # this many impossible orderings prove a skew
_EARLY_ONE_IN = 10  # the GPU's clock is early only if one launch in this many starts before its API call
_EARLY_QUANTILE = 0.01  # the correction ignores the most extreme of those


def aligned(trace: Trace, lane: Ints) -> Trace:
    """Returns the trace with each lane's clock skew removed. The launches must be sorted by lane.

    Skew shows as a launch that starts before its API call, or a synchronization that returns before its launch ends.
    """
    launches = trace.launches
    calls = trace.host_calls
    if not len(calls):
        return trace
    shift = np.zeros(len(launches), np.int64)
    following = _following_syncs(trace)
    for part in runs(lane):
        rows = part.start + np.flatnonzero(launches.call[part] != NONE)
        start_delay = launches.start[rows] - launches.issued[rows]  # the most that the clock can be set back
        waited = rows[following[rows] != NONE]
        overdue = launches.end[waited] - calls.end[following[waited]]
        if len(waited) >= _MIN_VIOLATIONS and min(np.median(overdue), start_delay.min()) > _MIN_SKEW_NS:
            shift[part] = -min(np.median(overdue), start_delay.min())
        elif (start_delay < -_MIN_SKEW_NS).sum() >= max(_MIN_VIOLATIONS, len(rows) / _EARLY_ONE_IN):
            shift[part] = -np.quantile(start_delay, _EARLY_QUANTILE)
    if not shift.any():
        return trace
    largest = int(shift[np.abs(shift).argmax()])
    trace = replace(trace, launches=replace(launches, start=launches.start + shift, end=launches.end + shift))
    return trace.warning(
        f"The GPU's clock is {duration(abs(largest) / 1e3)} {'late' if largest < 0 else 'early'} relative to the "
        "host's, so its launches are shifted by that much. Their durations are unchanged."
    )


def _following_syncs(trace: Trace) -> Ints:
    """Returns, for each launch, the synchronization that is its thread's very next API call, or NONE."""
    calls = trace.host_calls
    is_wait = host.named(trace, "(Device|Stream|Ctx)Synchronize")
    if not is_wait.any():
        return np.full(len(trace.launches), NONE)
    order = np.lexsort((calls.start, calls.thread))
    following = np.full(len(calls) + 1, NONE)
    is_next = is_wait[order[1:]] & (calls.thread[order[1:]] == calls.thread[order[:-1]])
    following[order[:-1][is_next]] = order[1:][is_next]
    return following[trace.launches.call]
