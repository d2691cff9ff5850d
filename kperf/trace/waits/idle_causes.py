"""Why the GPU did not work on a step: the host, other work, the queue, or nothing that the trace shows."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.records import shapes
from kperf.records.steps import Wait
from kperf.trace import vocabulary
from kperf.trace.arrays import Coverage, group, pick, runs, split, spread, totals
from kperf.trace.nesting import Moments, innermost, open_at, outermost
from kperf.trace.ops.calls import Calls
from kperf.trace.steps import marks
from kperf.trace.steps.placement import Placement
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NEVER, NONE, Frame, FrameworkOp, Ints, Text, Trace
from kperf.trace.waits import host

_QUEUE_NS = 10_000  # queued launches follow each other within 1 to 5 µs, on NVIDIA and AMD
_LONG_CALL_NS = 50_000  # an API call that takes longer is a site of its own
_SAMPLES, _MOST_SAMPLES = 20_000, 200_000  # moments at which sites are looked up: per line, and per cause in all
_SITES = 20  # per line and cause; the rest are added up
_GOLDEN = (5**0.5 - 1) / 2


class Gaps(NamedTuple):
    """The times in which a lane's GPU ran nothing at all, in order. Up to `issued`, the host is the cause."""

    start: Ints
    issued: Ints
    end: Ints
    launch: Ints  # the lane's next launch, or NONE
    unexplained_from: Ints  # `issued` if the launch then failed to start, else `end`


@dataclass(frozen=True)
class Idle:
    """Columns beside the spans, and the gaps of each lane."""

    active: Ints  # the GPU ran something, for any regime or process
    host: Ints
    unexplained: Ints
    gaps: dict[int, Gaps]


def idle(trace: Trace, lane: Ints, spans: Spans) -> Idle:
    active, by_host, unexplained = (np.zeros(len(spans), np.int64) for _ in range(3))
    lanes = _gaps(trace, lane)
    for number, rows in split(lane[spans.first]).items():
        gaps = lanes[number]
        begin = spans.begin[rows]
        end = spans.end[rows]
        active[rows] = end - begin - Coverage(gaps.start, gaps.end).within(begin, end)
        by_host[rows] = Coverage(gaps.start, gaps.issued).within(begin, end)
        unexplained[rows] = Coverage(gaps.unexplained_from, gaps.end).within(begin, end)
    return Idle(active, by_host, unexplained, lanes)


def _gaps(trace: Trace, lane: Ints) -> dict[int, Gaps]:
    launches = trace.launches
    parts = list(runs(lane))
    places = [(int(launches.process[part.start]), int(launches.device[part.start])) for part in parts]
    boards = [trace.boards.get(place, place[1]) for place in places]
    blocks = np.append(host.blocking(trace), False)
    horizon = NEVER // 4  # far outside the trace, yet safe to subtract
    result = {}
    for part, board in zip(parts, boards, strict=True):
        start, end = launches.start[part], launches.end[part]
        if boards.count(board) > 1:
            rows = np.r_[tuple(other for other, its in zip(parts, boards, strict=True) if its == board)]
            rows = rows[np.argsort(launches.start[rows], kind="stable")]
            start, end = launches.start[rows], launches.end[rows]
        before = np.append(start[0] - horizon, np.maximum.accumulate(end))
        after = np.append(start, start[-1] + horizon)
        is_gap = np.flatnonzero(before < after)
        before = before[is_gap]
        after = after[is_gap]
        following = part.start + (is_gap if boards.count(board) == 1 else np.searchsorted(launches.start[part], after))
        launch = np.where(following < part.stop, following, NONE)

        # After the last launch, the host has issued nothing. A blocking copy's call ends only after the copy,
        # so one that began before the gap is no sign of a late host.
        issued = host.accepted(trace, launch)
        blocked = np.flatnonzero(blocks[launches.call[launch]])
        issued[blocked[launches.issued[launch[blocked]] <= before[blocked]]] = -NEVER
        issued[launches.thread[launch] == NONE] = -NEVER
        issued[launch == NONE] = NEVER
        issued = np.clip(issued, before, after)
        result[int(lane[part.start])] = Gaps(
            before, issued, after, launch, np.where(after - issued > _QUEUE_NS, issued, after)
        )
    return result


def idle_before(trace: Trace, lane: Ints, placed: Placement, spans: Spans) -> Ints:
    """The gap that ends at each launch, counted from the beginning of its step at the earliest."""
    launches = trace.launches
    since = np.empty(len(launches), np.int64)
    of_lane = split(lane[spans.first])
    for part in runs(lane):
        rows = of_lane.get(int(lane[part.start]), np.zeros(0, np.int64))
        begins = np.full(len(placed.steps) + 1, NEVER)  # the last entry is for launches outside every step
        begins[spans.step[rows]] = spans.begin[rows]
        if (spans.step[rows] != NONE).any():
            begins[NONE] = NEVER  # between steps, nothing was waited for
        since[part] = begins[placed.step[part]]
        np.maximum(since[part][1:], np.maximum.accumulate(launches.end[part])[:-1], out=since[part][1:])
    gap: Ints = np.maximum(launches.start - since, 0)
    return gap


class _Moments(NamedTuple):
    """Moments spread evenly over one cause's idle time. Each stands for `weight` nanoseconds."""

    span: Ints
    time: Ints
    launch: Ints
    gap: Ints  # the length of the gap that it lies in
    weight: NDArray[np.float64]


def sites(
    trace: Trace, lane: Ints, placed: Placement, calls: Calls, spans: Spans, found: Idle
) -> dict[int, list[Wait]]:
    """Per line, the host's and the unexplained waits by site, as totals."""
    waits: dict[int, list[Wait]] = defaultdict(list)
    for cause, per_span in (("host", found.host), ("unexplained", found.unexplained)):
        at = _sample(lane, spans, found, cause, per_span)
        if not len(at.time):
            continue
        known = [("launch", f"before {site.label}") for site in calls.sites] + [("launch", "after the last launch")]
        site = np.where(at.launch == NONE, len(calls.sites), calls.site[at.launch])
        if cause == "host":
            threads = (pick(trace.launches.thread, at.launch), pick(placed.steps.thread, spans.step[at.span]))
            activity, names = _activities(trace, placed.steps.range[placed.steps.range != NONE], threads, at.time)
            site = np.where(activity == NONE, site, len(known) + activity)
            known += names
        same = {entry: index for index, entry in enumerate(known)}
        site = np.array([same[entry] for entry in known])[site]
        pair, first = group(spans.line[at.span], site)
        total = np.bincount(pair, at.weight)
        gap = np.bincount(pair, at.gap) / np.bincount(pair)
        for line, rows in split(spans.line[at.span[first]]).items():
            rows = rows[np.argsort(-total[rows], kind="stable")]
            for row in rows[:_SITES].tolist():
                kind, name = known[site[first[row]]]
                waits[line].append(Wait(cause, name, float(total[row]) / 1e3, kind, float(gap[row]) / 1e3))
            if len(rest := rows[_SITES:]):
                usual = float(np.average(gap[rest], weights=total[rest]))
                waits[line].append(Wait(cause, "elsewhere", float(total[rest].sum()) / 1e3, "rest", usual / 1e3))
    return waits


def _sample(lane: Ints, spans: Spans, found: Idle, cause: str, per_span: Ints) -> _Moments:
    """Lays the spans' idle time end to end, chooses moments in it, and finds when each really was."""
    per_line = totals(spans.line, per_span, int(spans.line.max()) + 1)
    count = int(np.clip(_MOST_SAMPLES // len(per_line), 1, _SAMPLES))
    line, number = spread(np.zeros(len(per_line), np.int64), np.where(per_line > 0, count, 0))
    # Evenly spaced moments could fall in step with the program's own rhythm.
    fraction = (number + (number + 1) * _GOLDEN % 1) / count
    place = (np.cumsum(per_line) - per_line)[line] + (fraction * per_line[line]).astype(np.int64)
    through = np.cumsum(per_span)
    span = np.searchsorted(through, place, side="right")
    into_span = place - (through - per_span)[span]

    time, launch, length = (np.zeros(len(span), np.int64) for _ in range(3))
    for index, rows in split(lane[spans.first[span]]).items():
        gaps = found.gaps[index]
        begin = spans.begin[span[rows]]
        end = spans.end[span[rows]]
        low, high = (gaps.start, gaps.issued) if cause == "host" else (gaps.unexplained_from, gaps.end)
        time[rows], gap = Coverage(low, high).after(begin, into_span[rows])
        launch[rows] = gaps.launch[gap]
        length[rows] = np.minimum(high[gap], end) - np.maximum(low[gap], begin)
    return _Moments(span, time, launch, length, per_line[line] / count)


def _activities(
    trace: Trace, step_ranges: Ints, threads: tuple[Ints, Ints], time: Ints
) -> tuple[Ints, list[tuple[str, str]]]:
    """What the host was in, as an index into the kinds and names that are returned, or NONE.

    The thread of the next launch is asked first, and then the step's.
    """
    calls = trace.host_calls
    ranges = trace.ranges
    moments = Moments(np.concatenate(threads), np.tile(time, 2))
    names = [_activity(text) for text in trace.texts]
    kinds = [kind for kind, _ in names]

    def in_range(kind: str) -> Ints:
        chosen = trace.per_range([each == kind for each in kinds])
        chosen[step_ranges] = False
        return pick(ranges.text, open_at(outermost if kind == "op" else innermost, ranges, chosen, moments))

    in_call = pick(calls.name, open_at(outermost, calls, calls.end - calls.start > _LONG_CALL_NS, moments))
    in_call = np.where(in_call == NONE, NONE, len(names) + in_call)
    found = np.full(len(time), NONE)
    for candidates in (in_range("loader"), in_call, in_range("op"), in_range("frame"), in_range("range")):
        for on_thread in candidates.reshape(2, -1):
            found = np.where(found == NONE, on_thread, found)
    return found, names + [("call", name) for name in trace.call_names]


def _activity(text: Text) -> tuple[str, str]:
    """The kind of site that a range is, and its name."""
    if isinstance(text, Frame):
        return ("frame", text.name) if vocabulary.is_users(text.name) else ("", "")
    if isinstance(text, FrameworkOp):
        name = text.name.removeprefix("autograd::engine::evaluate_function: ")
        return "range" if vocabulary.is_among("plumbing", name) else "op", marks.without_counter(name)
    if declaration := shapes.declaration(text):
        return "op", declaration.label
    if vocabulary.is_among("loaders", text):
        return "loader", marks.without_counter(text)
    if vocabulary.is_among("plumbing", text) or vocabulary.engine_step(text):
        return "", ""
    return "range", marks.without_counter(text)
