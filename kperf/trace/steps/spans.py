"""When each step began and ended on its GPU, as a stopwatch would have it."""

from dataclasses import dataclass

import numpy as np

from kperf.trace.arrays import changes, group, pick, runs, split, totals, uncovered_start
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Bools, Columns, Ints, Trace
from kperf.trace.waits import host

_LAUNCH_LATENCY_NS = 100_000  # a launch that takes longer to start on an idle GPU was waiting for something
_LONGEST_SCHEDULING_NS = 50_000_000


@dataclass(frozen=True)
class Spans(Columns):
    """A row per lane and step, by line and time. A line is one regime of one lane.

    A lane's launches outside every regime form one span, from the first to the last, whose step is NONE.
    """

    line: Ints
    step: Ints
    first: Ints  # its first launch
    begin: Ints
    end: Ints
    own: Ints  # of its launches
    between: Ints  # since the end of the span before it; NONE unless that is the same regime's previous step


def spans(trace: Trace, lane: Ints, placed: Placement, own: Ints) -> Spans:
    launches = trace.launches
    steps = placed.steps
    rows = np.flatnonzero(~placed.leftover)
    span, first = group(lane[rows], placed.step[rows])
    first = rows[first]
    step = placed.step[first]
    is_step = step != NONE
    host_start = pick(steps.start, step, NEVER)
    host_end = pick(steps.end, step, -NEVER)

    end = np.where(host_end == NEVER, -NEVER, host_end)  # a range that never ends closes with its last launch
    np.maximum.at(end, span, launches.end[rows])
    earlier = _earlier_work_ends(trace, lane, placed, first, host_start)
    # Work on other streams may go on beside the step; the step has begun once its own main stream has.
    ready = np.minimum(earlier, _main_stream_starts(trace, rows, span, first))
    begin = np.maximum(np.minimum(host_start, launches.start[first]), np.where(is_step, ready, -NEVER))
    begin = np.where(is_step & _waited_unseen(trace, lane, placed, first, begin), launches.start[first], begin)
    end = _through_scheduling(
        begin, end, np.where(host_end == pick(steps.until, step), NEVER, pick(steps.until, step, NEVER))
    )

    line, _ = group(lane[first], placed.regime[first])
    order = np.lexsort((end, begin, line))
    begin = uncovered_start(begin[order], end[order], line[order])
    line = line[order]
    step = step[order]
    first = first[order]
    end = end[order]
    between = np.where(_follows(placed, lane[first], line, step, begin), begin - np.roll(end, 1), NONE)
    return Spans(line, step, first, begin, end, totals(span, own[rows], len(first))[order], between)


def _follows(placed: Placement, lane: Ints, line: Ints, step: Ints, begin: Ints) -> Bools:
    """Whether each span is the next step of the span before it, with no other regime's step between the two.

    An engine's step lasts until its next one, unless it had no requests.
    """
    steps = placed.steps
    number = np.empty(len(steps), np.int64)
    number[np.lexsort((steps.start, steps.regime, steps.thread >> THREAD_BITS))] = np.arange(len(steps))
    rows = np.flatnonzero(step != NONE)
    place = np.full(len(step), NONE)
    place[rows[np.lexsort((begin[rows], lane[rows]))]] = np.arange(len(rows))
    is_next = (np.diff(place, prepend=NEVER) == 1) & (np.diff(pick(number, step), prepend=NEVER) == 1)
    is_engines = np.array([each is not None for each in placed.engine] + [False])[step]
    follows: Bools = is_next & ~changes(line) & ~is_engines
    return follows


def _earlier_work_ends(trace: Trace, lane: Ints, placed: Placement, first: Ints, time: Ints) -> Ints:
    """When the GPU of each launch `first` had finished all that was issued before `time`."""
    launches = trace.launches
    issued = np.where(placed.leftover, -NEVER, np.where(launches.thread == NONE, launches.start, launches.issued))
    ends = np.full(len(first), -NEVER)
    asked = split(lane[first])
    for part in runs(lane):
        if (rows := asked.get(int(lane[part.start]))) is not None:
            order = np.argsort(issued[part], kind="stable")
            reach = np.maximum.accumulate(launches.end[part][order])
            ends[rows] = pick(reach, np.searchsorted(issued[part][order], time[rows]) - 1, -NEVER)
    return ends


def _main_stream_starts(trace: Trace, rows: Ints, span: Ints, first: Ints) -> Ints:
    """When each span's first launch starts on the stream that has most of its launches."""
    launches = trace.launches
    if launches.stream.min() == launches.stream.max():
        return launches.start[first]
    pair, heads = group(span, launches.stream[rows])
    order = np.lexsort((-np.bincount(pair), span[heads]))
    return launches.start[rows[heads[order][changes(span[heads][order])]]]


def _waited_unseen(trace: Trace, lane: Ints, placed: Placement, first: Ints, begin: Ints) -> Bools:
    """Whether each launch `first` follows no step, and started late: the GPU was on work that the trace lacks."""
    launches = trace.launches
    follows_a_step = (first > 0) & (lane[first - 1] == lane[first]) & (placed.step[first - 1] != NONE)
    delay = launches.start[first] - np.maximum(host.accepted(trace, first), begin)
    return np.asarray(~follows_a_step & (launches.thread[first] != NONE) & (delay > _LAUNCH_LATENCY_NS))


def _through_scheduling(begin: Ints, end: Ints, next_begins: Ints) -> Ints:
    """A serving engine's step lasts until its next one begins, unless the engine had nothing to do in between."""
    pause = np.where(next_begins == NEVER, 0, np.maximum(next_begins - end, 0))
    if not pause.any():
        return end
    usual = min(5 * int(np.median(pause[next_begins != NEVER])), _LONGEST_SCHEDULING_NS)
    return np.where(pause <= np.maximum(end - begin, usual), end + pause, end)
