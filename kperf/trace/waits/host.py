"""Classifies the host's API calls, and finds calls without a launch and launches without a call."""

import re

import numpy as np

from kperf.trace.arrays import group, pick
from kperf.trace.nesting import Intervals, Moments, open_at, outermost
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Bools, Ints, Trace

LAUNCHING = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
# Calls that return only when the GPU has caught up. Asynchronous copies to pageable memory also block.
BLOCKING = re.compile(r"Synchronize|^(cu|cuda|hip)(Memcpy(?!.*Async)|(Mem|Host)?Free(Host)?$)")


def named(trace: Trace, pattern: re.Pattern[str] | str) -> Bools:
    """Returns a mask of the host calls whose name matches."""
    return trace.per_call([bool(re.search(pattern, name)) for name in trace.call_names])


def accepted(trace: Trace, rows: Ints) -> Ints:
    """Returns when the API call of each launch in `rows` returned, or its estimated issue time if it has no call."""
    return np.maximum(trace.launches.issued[rows], pick(trace.host_calls.end, trace.launches.call[rows], -NEVER))


def blocking(trace: Trace) -> Bools:
    """Returns a mask of the host calls that wait for the GPU."""
    blocks = named(trace, BLOCKING)
    calls = trace.launches.call[trace.per_launch([symbol.pageable for symbol in trace.symbols])]
    blocks[calls[calls != NONE]] = True
    return blocks


def capturing(trace: Trace) -> Intervals:
    """Returns the intervals in which each process was capturing a graph. The `thread` column holds the process."""
    calls = trace.host_calls
    begins, ends = (np.flatnonzero(named(trace, f"Stream{word}Capture")) for word in ("Begin", "End"))
    events = np.concatenate([begins, ends])
    events = events[np.lexsort((calls.start[events], calls.thread[events] >> THREAD_BITS))]
    process = calls.thread[events] >> THREAD_BITS
    is_begin = np.isin(events, begins)
    closes = np.append(process[1:] == process[:-1], False)  # the next event belongs to the same process
    end = np.where(closes, np.roll(calls.start[events], -1), NEVER)
    return Intervals(calls.start[events][is_begin], end[is_begin], process[is_begin])


def lost_calls(trace: Trace) -> Ints:
    """Returns the calls that launched a kernel or a graph of which the profiler has no record."""
    calls = trace.host_calls
    call_of_launch = trace.launches.call
    has_launch = np.zeros(len(calls), bool)
    has_launch[call_of_launch[call_of_launch != NONE]] = True
    lost = np.flatnonzero(named(trace, LAUNCHING) & ~has_launch)
    if not len(lost):
        return lost
    captures = capturing(trace)
    moments = Moments(calls.thread[lost] >> THREAD_BITS, calls.start[lost])
    lost = lost[open_at(outermost, captures, np.ones(len(captures.start), bool), moments) == NONE]
    # One launch may be traced twice, as a runtime call and as the driver's call inside it.
    lost = lost[open_at(outermost, calls, has_launch, Moments(calls.thread[lost], calls.start[lost])) == NONE]
    is_lost = np.zeros(len(calls), bool)
    is_lost[lost] = True
    enclosing = open_at(outermost, calls, is_lost, Moments(calls.thread[has_launch], calls.start[has_launch]))
    return np.setdiff1d(lost, enclosing)


def leftovers(trace: Trace, lane: Ints) -> Bools:
    """Returns a mask of the launches issued before the capture: they have no API call and precede all that do."""
    launches = trace.launches
    orphan = launches.thread == NONE
    if orphan.all() or not orphan.any():
        return np.zeros(len(launches), bool)
    stream, stream_first = group(lane, launches.stream)
    first_with_call = np.full(len(stream_first), NEVER)
    np.minimum.at(first_with_call, stream[~orphan], launches.start[~orphan])
    # For a stream that is not used again, the cut-off is when the last of its lane's streams begins.
    used = first_with_call != NEVER
    latest = np.full(int(lane.max()) + 1, -NEVER)
    np.maximum.at(latest, lane[stream_first][used], first_with_call[used])
    is_leftover: Bools = orphan & (launches.start < np.where(used, first_with_call, latest[lane[stream_first]])[stream])
    return is_leftover
