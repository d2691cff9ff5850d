"""Computes each launch's own time: what it adds to the time that the GPU is busy."""

import numpy as np

from kperf.trace.arrays import Coverage, group, runs, uncovered_start
from kperf.trace.tables import NONE, Bools, Ints, Trace


def own_times(trace: Trace, lane: Ints, low_priority: Bools) -> Ints:
    """Returns the part of each launch that runs after all earlier launches have ended.

    Launches marked `low_priority` get only the time that no other launch covers.
    """
    launches = trace.launches
    own_ns = np.empty(len(launches), np.int64)
    for part in runs(lane):
        start = launches.start[part]
        end = launches.end[part]
        is_low = low_priority[part]
        if not is_low.any():
            own_ns[part] = end - uncovered_start(start, end)
            continue
        own_ns[part][~is_low] = end[~is_low] - uncovered_start(start[~is_low], end[~is_low])
        visible_start = uncovered_start(start[is_low], end[is_low])
        own_ns[part][is_low] = (
            end[is_low] - visible_start - Coverage.of(start[~is_low], end[~is_low]).within(visible_start, end[is_low])
        )
    return own_ns


def overruns(trace: Trace, lane: Ints) -> Bools:
    """Returns a mask of the launches whose end was recorded too late: they outlast the next two on their stream.

    Outlasting one launch is possible with programmatic dependent launch. Graph nodes are exempt, since a graph's
    branches may share a stream id.
    """
    launches = trace.launches
    is_overrun = np.zeros(len(launches), bool)
    if not (launches.end[:-1] >= launches.end[1:]).any():
        return is_overrun
    stream, _ = group(lane, launches.stream)
    order = np.argsort(stream, kind="stable")
    end = launches.end[order]
    stream = stream[order]
    is_overrun[order[:-2]] = (stream[:-2] == stream[2:]) & (end[:-2] >= end[1:-1]) & (end[:-2] >= end[2:])
    is_overrun[launches.replay != NONE] = False
    return is_overrun
