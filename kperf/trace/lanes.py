"""Describes each lane (one process on one device) as a possible rank of a job, with a log of its collectives."""

import numpy as np

from kperf import limits
from kperf.records import messages, shapes
from kperf.records.messages import Log, Message
from kperf.records.steps import Lane
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import changes, group, lookup, pick, runs
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NEVER, NONE, Ints

_WORLD_SIZE_LIMIT = 2**31  # a larger size is corrupt
_MAX_SIZE_DIGITS = 12  # a message of a terabyte or more is a mistake in the range


def lanes(analysis: Analysis, spans: Spans, process: Ints) -> list[Lane]:
    """Returns each lane with its rank and its log of collectives, or [] for a trace without real timestamps."""
    trace = analysis.trace
    parts = list(runs(analysis.lane))
    if trace.timing != "trace":
        return []
    bounds = np.searchsorted(analysis.carried.rows, [0, *(part.stop for part in parts)])
    counts = np.diff(bounds)
    # A rank's process may also touch another GPU, so the rank belongs to the lane with the most collectives.
    # If several lanes run collectives, the file holds several ranks, and the rank that it reports is ignored.
    main = int(np.lexsort(([part.stop - part.start for part in parts], counts))[-1])
    is_one_rank = np.count_nonzero(counts) <= 1
    max_logged = limits.COLLECTIVES_LOGGED // max(int(np.count_nonzero(counts)), 1)
    result = []
    for number, part in enumerate(parts):
        chosen = np.arange(bounds[number], bounds[number + 1])[:max_logged]
        log = _log(analysis, spans, part, chosen, bool(counts[number] > max_logged))
        rank, size = trace.world[:2] if is_one_rank and number == main else (None, None)
        if rank is None or size is None or not rank < size < _WORLD_SIZE_LIMIT:
            rank = size = None
        result.append(
            Lane(
                process=int(process[part.start]),
                device=int(trace.launches.device[part.start]),
                rank=rank,
                world_size=size,
                host=trace.world.host,
                collectives=int(counts[number]),
                log=messages.pack(log),
            )
        )
    return result


def _log(analysis: Analysis, spans: Spans, lane: slice, chosen: Ints, is_cut: bool) -> Log:
    """Returns the log of one lane's collectives. `chosen` holds rows of `analysis.carried`."""
    if not len(chosen):
        return Log([], [], [], [], [], [], [], [], [], [], analysis.trace.world.origin)
    launches = analysis.trace.launches
    rows = analysis.carried.rows[chosen]
    start = launches.start[rows]
    end = launches.end[rows]
    exposed = analysis.own[rows]
    head, tail = _exposed_head_and_tail(analysis, lane, start, end)
    tail = np.minimum(tail, exposed)

    lane_spans = np.flatnonzero(analysis.lane[spans.first] == analysis.lane[lane.start])
    span = pick(lane_spans, lookup(spans.step[lane_spans], analysis.placed.step[rows]))
    span[analysis.placed.leftover[rows]] = NONE
    span_index = np.arange(len(spans))
    step_number = span_index - np.maximum.accumulate(np.where(changes(spans.timeline), span_index, 0)) + 1

    message, first = group(analysis.carried.message[chosen], analysis.calls.site[rows])
    distinct_messages = [_declared_message(analysis, int(chosen[index])) for index in first.tolist()]
    return Log(
        messages=distinct_messages,
        message=message.tolist(),
        sequence=analysis.carried.sequence[chosen].tolist(),
        start=start.tolist(),
        duration=(end - start).tolist(),
        exposed=exposed.tolist(),
        head=np.minimum(head, exposed - tail).tolist(),
        tail=tail.tolist(),
        line=pick(spans.timeline, span).tolist(),
        step=pick(step_number, span).tolist(),
        origin=analysis.trace.world.origin,
        is_cut=is_cut,
    )


def _declared_message(analysis: Analysis, row: int) -> Message:
    """Returns a collective's message, completed from an enclosing range such as `op=all_reduce bytes=1024`."""
    message = analysis.carried.messages[int(analysis.carried.message[row])]
    keys = shapes.parse(analysis.calls.sites[analysis.calls.site[analysis.carried.rows[row]]].shape)
    kind = messages.kind_of(keys.get("op", ""))
    size = keys.get("bytes", "")
    if kind and size.isascii() and size.isdigit() and len(size) <= _MAX_SIZE_DIGITS:
        return messages.merged([message, Message(kind, int(size))])
    return message


def _exposed_head_and_tail(analysis: Analysis, lane: slice, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Returns how long each collective runs with no other work beside it: after its start, and before its end."""
    others = ~analysis.collective[lane] & ~analysis.overrun[lane]
    starts = analysis.trace.launches.start[lane][others]
    latest_end = np.maximum.accumulate(analysis.trace.launches.end[lane][others])
    following = np.searchsorted(starts, start, side="right")
    is_covered = pick(latest_end, following - 1, -NEVER) > start
    head = np.where(is_covered, 0, np.minimum(np.append(starts, NEVER)[following], end) - start)
    tail = end - np.clip(pick(latest_end, np.searchsorted(starts, end) - 1, -NEVER), start, end)
    return head, tail
