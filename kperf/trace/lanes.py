"""Each lane as a possible rank of a job, with the log of its collectives."""

import numpy as np

from kperf import limits
from kperf.records import messages, shapes
from kperf.records.messages import Log, Message
from kperf.records.steps import Lane
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import changes, group, lookup, pick, runs
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NEVER, NONE, Ints


def lanes(analysis: Analysis, spans: Spans, process: Ints) -> list[Lane]:
    trace = analysis.trace
    parts = list(runs(analysis.lane))
    if trace.timing != "trace":
        return []
    bounds = np.searchsorted(analysis.carried.rows, [0, *(part.stop for part in parts)])
    counts = np.diff(bounds)
    # A rank's process may touch another GPU. Where a file holds several ranks, the one that it names is none of them.
    main = int(np.lexsort(([part.stop - part.start for part in parts], counts))[-1])
    is_one_rank = np.count_nonzero(counts) <= 1
    most = limits.COLLECTIVES_LOGGED // max(int(np.count_nonzero(counts)), 1)
    result = []
    for number, part in enumerate(parts):
        chosen = np.arange(bounds[number], bounds[number + 1])[:most]
        log = _log(analysis, spans, part, chosen, bool(counts[number] > most))
        rank, size = trace.world[:2] if is_one_rank and number == main else (None, None)
        if rank is None or size is None or not rank < size < 2**31:
            rank = size = None
        place = int(process[part.start]), int(trace.launches.device[part.start])
        result.append(Lane(*place, rank, size, trace.world.host, int(counts[number]), messages.pack(log)))
    return result


def _log(analysis: Analysis, spans: Spans, lane: slice, chosen: Ints, is_cut: bool) -> Log:
    """`chosen` are rows of `found.carried`."""
    if not len(chosen):
        return Log([], [], [], [], [], [], [], [], [], [], analysis.trace.world.origin)
    launches = analysis.trace.launches
    rows = analysis.carried.rows[chosen]
    start = launches.start[rows]
    end = launches.end[rows]
    exposed = analysis.own[rows]
    head, tail = _alone_at_the_ends(analysis, lane, start, end)
    tail = np.minimum(tail, exposed)

    own_spans = np.flatnonzero(analysis.lane[spans.first] == analysis.lane[lane.start])
    span = pick(own_spans, lookup(spans.step[own_spans], analysis.placed.step[rows]))
    span[analysis.placed.leftover[rows]] = NONE
    every = np.arange(len(spans))
    number = every - np.maximum.accumulate(np.where(changes(spans.line), every, 0)) + 1

    message, first = group(analysis.carried.message[chosen], analysis.calls.site[rows])
    listed = [_declared(analysis, int(chosen[index])) for index in first.tolist()]
    columns = (
        message,
        analysis.carried.sequence[chosen],
        start,
        end - start,
        exposed,
        np.minimum(head, exposed - tail),
    )
    places = (tail, pick(spans.line, span), pick(number, span))
    lists = [column.tolist() for column in (*columns, *places)]
    return Log(listed, *lists, origin=analysis.trace.world.origin, is_cut=is_cut)  # type: ignore[misc]


def _declared(analysis: Analysis, row: int) -> Message:
    """A range such as `op=all_reduce bytes=1024` states what the profiler does not."""
    message = analysis.carried.messages[int(analysis.carried.message[row])]
    keys = shapes.parse(analysis.calls.sites[analysis.calls.site[analysis.carried.rows[row]]].shape)
    kind = messages.kind_of(keys.get("op", ""))
    size = keys.get("bytes", "")
    if kind and size.isascii() and size.isdigit() and len(size) < 13:
        return messages.merged([message, Message(kind, int(size))])
    return message


def _alone_at_the_ends(analysis: Analysis, lane: slice, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """For how long after its start, and before its end, each collective has no other work beside it."""
    others = ~analysis.collective[lane] & ~analysis.overrun[lane]
    starts = analysis.trace.launches.start[lane][others]
    reach = np.maximum.accumulate(analysis.trace.launches.end[lane][others])
    following = np.searchsorted(starts, start, side="right")
    is_covered = pick(reach, following - 1, -NEVER) > start
    head = np.where(is_covered, 0, np.minimum(np.append(starts, NEVER)[following], end) - start)
    return head, end - np.clip(pick(reach, np.searchsorted(starts, end) - 1, -NEVER), start, end)
