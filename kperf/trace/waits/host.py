"""What the host's API calls did, and which launches and calls the trace holds only one half of."""

import re

import numpy as np

from kperf.trace.arrays import group, pick
from kperf.trace.nesting import Intervals, Moments, open_at, outermost
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Bools, Ints, Trace

LAUNCHING = re.compile(r"Launch(Cooperative)?Kernel|GraphLaunch")
# Calls that return only when the GPU has caught up. So do asynchronous copies to pageable memory.
BLOCKING = re.compile(r"Synchronize|^(cu|cuda|hip)(Memcpy(?!.*Async)|(Mem|Host)?Free(Host)?$)")


def named(trace: Trace, pattern: re.Pattern[str] | str) -> Bools:
    """The host calls whose name matches."""
    return trace.per_call([bool(re.search(pattern, name)) for name in trace.call_names])


def accepted(trace: Trace, rows: Ints) -> Ints:
    """When the API calls of these launches had ended. Without a call, when the launch is thought to be issued."""
    return np.maximum(trace.launches.issued[rows], pick(trace.host_calls.end, trace.launches.call[rows], -NEVER))


def blocking(trace: Trace) -> Bools:
    """The host calls that wait for the GPU."""
    blocks = named(trace, BLOCKING)
    calls = trace.launches.call[trace.per_launch([symbol.pageable for symbol in trace.symbols])]
    blocks[calls[calls != NONE]] = True
    return blocks


def capturing(trace: Trace) -> Intervals:
    """When each process recorded its launches into a graph instead of running them. `thread` holds the process."""
    calls = trace.host_calls
    begins, ends = (np.flatnonzero(named(trace, f"Stream{word}Capture")) for word in ("Begin", "End"))
    events = np.concatenate([begins, ends])
    events = events[np.lexsort((calls.start[events], calls.thread[events] >> THREAD_BITS))]
    process = calls.thread[events] >> THREAD_BITS
    is_begin = np.isin(events, begins)
    closes = np.append(process[1:] == process[:-1], False)  # the next event is of the same process
    end = np.where(closes, np.roll(calls.start[events], -1), NEVER)
    return Intervals(calls.start[events][is_begin], end[is_begin], process[is_begin])


def lost_calls(trace: Trace) -> Ints:
    """The calls that launched a kernel or a graph of which the profiler has no record."""
    calls = trace.host_calls
    tied = trace.launches.call
    has_launch = np.zeros(len(calls), bool)
    has_launch[tied[tied != NONE]] = True
    lost = np.flatnonzero(named(trace, LAUNCHING) & ~has_launch)
    if not len(lost):
        return lost
    captures = capturing(trace)
    at = Moments(calls.thread[lost] >> THREAD_BITS, calls.start[lost])
    lost = lost[open_at(outermost, captures, np.ones(len(captures.start), bool), at) == NONE]
    # One launch may be traced twice, as a runtime call and as the driver's call inside it.
    lost = lost[open_at(outermost, calls, has_launch, Moments(calls.thread[lost], calls.start[lost])) == NONE]
    is_lost = np.zeros(len(calls), bool)
    is_lost[lost] = True
    around = open_at(outermost, calls, is_lost, Moments(calls.thread[has_launch], calls.start[has_launch]))
    return np.setdiff1d(lost, around)


def leftovers(trace: Trace, lane: Ints) -> Bools:
    """The launches from before the capture: they have no API call, and run ahead of all that have one."""
    launches = trace.launches
    orphan = launches.thread == NONE
    if orphan.all() or not orphan.any():
        return np.zeros(len(launches), bool)
    stream, heads = group(lane, launches.stream)
    first_tied = np.full(len(heads), NEVER)
    np.minimum.at(first_tied, stream[~orphan], launches.start[~orphan])
    # A stream that is not used again is judged by the last of its lane's streams to begin.
    used = first_tied != NEVER
    latest = np.full(int(lane.max()) + 1, -NEVER)
    np.maximum.at(latest, lane[heads][used], first_tied[used])
    is_leftover: Bools = orphan & (launches.start < np.where(used, first_tied, latest[lane[heads]])[stream])
    return is_leftover
