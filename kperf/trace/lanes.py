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


def lanes(found: Analysis, spans: Spans, process: Ints) -> list[Lane]:
    trace, parts = found.trace, list(runs(found.lane))
    if trace.timing != "trace":
        return []
    bounds = np.searchsorted(found.carried.rows, [0, *(part.stop for part in parts)])
    counts = np.diff(bounds)
    # A rank's process may touch another GPU. Where a file holds several ranks, the one that it names is none of them.
    main = int(np.lexsort(([part.stop - part.start for part in parts], counts))[-1])
    is_one_rank = np.count_nonzero(counts) <= 1
    most, result = limits.COLLECTIVES_LOGGED // max(int(np.count_nonzero(counts)), 1), []
    for number, part in enumerate(parts):
        chosen = np.arange(bounds[number], bounds[number + 1])[:most]
        log = _log(found, spans, part, chosen, bool(counts[number] > most))
        rank, size = trace.world[:2] if is_one_rank and number == main else (None, None)
        if rank is None or size is None or not rank < size < 2**31:
            rank = size = None
        place = int(process[part.start]), int(trace.launches.device[part.start])
        result.append(Lane(*place, rank, size, trace.world.host, int(counts[number]), messages.pack(log)))
    return result


def _log(found: Analysis, spans: Spans, lane: slice, chosen: Ints, is_cut: bool) -> Log:
    """`chosen` are rows of `found.carried`."""
    if not len(chosen):
        return Log([], [], [], [], [], [], [], [], [], [], found.trace.world.origin)
    launches, rows = found.trace.launches, found.carried.rows[chosen]
    start, end, exposed = launches.start[rows], launches.end[rows], found.own[rows]
    head, tail = _alone_at_the_ends(found, lane, start, end)
    tail = np.minimum(tail, exposed)

    own_spans = np.flatnonzero(found.lane[spans.first] == found.lane[lane.start])
    span = pick(own_spans, lookup(spans.step[own_spans], found.placed.step[rows]))
    span[found.placed.leftover[rows]] = NONE
    every = np.arange(len(spans))
    number = every - np.maximum.accumulate(np.where(changes(spans.line), every, 0)) + 1

    message, first = group(found.carried.message[chosen], found.calls.site[rows])
    listed = [_declared(found, int(chosen[index])) for index in first.tolist()]
    columns = (message, found.carried.sequence[chosen], start, end - start, exposed, np.minimum(head, exposed - tail))
    places = (tail, pick(spans.line, span), pick(number, span))
    lists = [column.tolist() for column in (*columns, *places)]
    return Log(listed, *lists, origin=found.trace.world.origin, is_cut=is_cut)  # type: ignore[misc]


def _declared(found: Analysis, row: int) -> Message:
    """A range such as `op=all_reduce bytes=1024` states what the profiler does not."""
    message = found.carried.messages[int(found.carried.message[row])]
    keys = shapes.parse(found.calls.sites[found.calls.site[found.carried.rows[row]]].shape)
    kind, size = messages.kind_of(keys.get("op", "")), keys.get("bytes", "")
    if kind and size.isascii() and size.isdigit() and len(size) < 13:
        return messages.merged([message, Message(kind, int(size))])
    return message


def _alone_at_the_ends(found: Analysis, lane: slice, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """For how long after its start, and before its end, each collective has no other work beside it."""
    others = ~found.collective[lane] & ~found.overrun[lane]
    starts = found.trace.launches.start[lane][others]
    reach = np.maximum.accumulate(found.trace.launches.end[lane][others])
    following = np.searchsorted(starts, start, side="right")
    is_covered = pick(reach, following - 1, -NEVER) > start
    head = np.where(is_covered, 0, np.minimum(np.append(starts, NEVER)[following], end) - start)
    return head, end - np.clip(pick(reach, np.searchsorted(starts, end) - 1, -NEVER), start, end)
