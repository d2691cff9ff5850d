"""Each launch's own time: what it adds to the time that the GPU is busy."""

import numpy as np

from kperf.trace.arrays import Coverage, group, runs, uncovered_start
from kperf.trace.tables import NONE, Bools, Ints, Trace


def own_times(trace: Trace, lane: Ints, last: Bools) -> Ints:
    """The part of each launch after all earlier ones have ended. The `last` ones get what no other covers."""
    launches = trace.launches
    own = np.empty(len(launches), np.int64)
    for part in runs(lane):
        start = launches.start[part]
        end = launches.end[part]
        late = last[part]
        if not late.any():
            own[part] = end - uncovered_start(start, end)
            continue
        own[part][~late] = end[~late] - uncovered_start(start[~late], end[~late])
        emerges = uncovered_start(start[late], end[late])
        own[part][late] = end[late] - emerges - Coverage.of(start[~late], end[~late]).within(emerges, end[late])
    return own


def overruns(trace: Trace, lane: Ints) -> Bools:
    """The launches that outlast the next two of their stream, which a stream does not allow: the end is stamped late.

    One may be outlasted under programmatic dependent launch, and a graph's branches may share a stream's id.
    """
    launches = trace.launches
    found = np.zeros(len(launches), bool)
    if not (launches.end[:-1] >= launches.end[1:]).any():
        return found
    stream, _ = group(lane, launches.stream)
    order = np.argsort(stream, kind="stable")
    end = launches.end[order]
    stream = stream[order]
    found[order[:-2]] = (stream[:-2] == stream[2:]) & (end[:-2] >= end[1:-1]) & (end[:-2] >= end[2:])
    found[launches.replay != NONE] = False
    return found
