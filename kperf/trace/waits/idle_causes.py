"""Finds why the GPU was not running a step's work: the host, other work, launch latency, or nothing in the trace."""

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
# Sites are looked up at sampled moments.
_SAMPLES_PER_TIMELINE = 20_000
_MAX_SAMPLES = 200_000  # per cause, over all timelines
_MAX_SITES = 20  # per timeline and cause; the rest are summed
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Gaps(NamedTuple):
    """The intervals in which a lane's GPU ran nothing, in order. From `start` to `issued`, it waited for the host."""

    start: Ints
    issued: Ints
    end: Ints
    launch: Ints  # the lane's next launch, or NONE
    unexplained_from: Ints  # `issued` if the launch then took too long to start, and otherwise `end`


@dataclass(frozen=True)
class Idle:
    """Each span's time by what the GPU was doing, and the gaps of each lane."""

    active: Ints  # the GPU ran something, for any regime or process
    host: Ints  # it was idle, waiting for the host
    unexplained: Ints
    gaps: dict[int, Gaps]


def idle(trace: Trace, lane: Ints, spans: Spans) -> Idle:
    """Returns how much of each span the GPU was active, waiting for the host, or idle for no known reason."""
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
    """Returns each lane's gaps. Lanes that share a physical GPU also count each other's launches as work."""
    launches = trace.launches
    parts = list(runs(lane))
    lane_keys = [(int(launches.process[part.start]), int(launches.device[part.start])) for part in parts]
    boards = [trace.boards.get(key, key[1]) for key in lane_keys]
    is_blocking = np.append(host.blocking(trace), False)
    horizon = NEVER // 4  # far outside the trace, yet safe to subtract
    result = {}
    for part, board in zip(parts, boards, strict=True):
        start, end = launches.start[part], launches.end[part]
        if boards.count(board) > 1:
            rows = np.r_[tuple(other for other, other_board in zip(parts, boards, strict=True) if other_board == board)]
            rows = rows[np.argsort(launches.start[rows], kind="stable")]
            start, end = launches.start[rows], launches.end[rows]
        gap_start = np.append(start[0] - horizon, np.maximum.accumulate(end))
        gap_end = np.append(start, start[-1] + horizon)
        is_gap = np.flatnonzero(gap_start < gap_end)
        gap_start = gap_start[is_gap]
        gap_end = gap_end[is_gap]
        following = part.start + (
            is_gap if boards.count(board) == 1 else np.searchsorted(launches.start[part], gap_end)
        )
        launch = np.where(following < part.stop, following, NONE)

        # After the last launch, the host has issued nothing. A blocking copy's call returns only after the copy, so if
        # it began before the gap, the host was not late.
        issued = host.accepted(trace, launch)
        blocked = np.flatnonzero(is_blocking[launches.call[launch]])
        issued[blocked[launches.issued[launch[blocked]] <= gap_start[blocked]]] = -NEVER
        issued[launches.thread[launch] == NONE] = -NEVER
        issued[launch == NONE] = NEVER
        issued = np.clip(issued, gap_start, gap_end)
        unexplained_from = np.where(gap_end - issued > _QUEUE_NS, issued, gap_end)
        result[int(lane[part.start])] = Gaps(
            start=gap_start, issued=issued, end=gap_end, launch=launch, unexplained_from=unexplained_from
        )
    return result


def idle_before(trace: Trace, lane: Ints, placed: Placement, spans: Spans) -> Ints:
    """Returns the idle time just before each launch, counted from the beginning of its step at the earliest."""
    launches = trace.launches
    idle_since = np.empty(len(launches), np.int64)
    spans_by_lane = split(lane[spans.first])
    for part in runs(lane):
        rows = spans_by_lane.get(int(lane[part.start]), np.zeros(0, np.int64))
        begins = np.full(len(placed.steps) + 1, NEVER)  # the last entry is for launches outside every step
        begins[spans.step[rows]] = spans.begin[rows]
        if (spans.step[rows] != NONE).any():
            begins[NONE] = NEVER  # idle time between steps is not a wait
        idle_since[part] = begins[placed.step[part]]
        np.maximum(idle_since[part][1:], np.maximum.accumulate(launches.end[part])[:-1], out=idle_since[part][1:])
    gap: Ints = np.maximum(launches.start - idle_since, 0)
    return gap


class _Moments(NamedTuple):
    """Moments spread evenly over one cause's idle time. Each represents `weight` nanoseconds."""

    span: Ints
    time: Ints
    launch: Ints
    gap: Ints  # the length of the gap that it lies in
    weight: NDArray[np.float64]


def sites(
    trace: Trace, lane: Ints, placed: Placement, calls: Calls, spans: Spans, idle_times: Idle
) -> dict[int, list[Wait]]:
    """Returns, for each timeline, the total host waits and unexplained waits by site."""
    waits: dict[int, list[Wait]] = defaultdict(list)
    for cause, per_span in (("host", idle_times.host), ("unexplained", idle_times.unexplained)):
        sampled = _sample(lane, spans, idle_times, cause, per_span)
        if not len(sampled.time):
            continue
        known = [("launch", f"before {site.label}") for site in calls.sites] + [("launch", "after the last launch")]
        site = np.where(sampled.launch == NONE, len(calls.sites), calls.site[sampled.launch])
        if cause == "host":
            threads = (pick(trace.launches.thread, sampled.launch), pick(placed.steps.thread, spans.step[sampled.span]))
            activity, names = _activities(trace, placed.steps.range[placed.steps.range != NONE], threads, sampled.time)
            site = np.where(activity == NONE, site, len(known) + activity)
            known += names
        canonical = {entry: index for index, entry in enumerate(known)}
        site = np.array([canonical[entry] for entry in known])[site]
        pair, first = group(spans.timeline[sampled.span], site)
        total = np.bincount(pair, sampled.weight)
        gap = np.bincount(pair, sampled.gap) / np.bincount(pair)
        for timeline, rows in split(spans.timeline[sampled.span[first]]).items():
            rows = rows[np.argsort(-total[rows], kind="stable")]
            for row in rows[:_MAX_SITES].tolist():
                kind, name = known[site[first[row]]]
                waits[timeline].append(Wait(cause, name, float(total[row]) / 1e3, kind, float(gap[row]) / 1e3))
            if len(rest := rows[_MAX_SITES:]):
                mean_gap = float(np.average(gap[rest], weights=total[rest]))
                waits[timeline].append(Wait(cause, "elsewhere", float(total[rest].sum()) / 1e3, "rest", mean_gap / 1e3))
    return waits


def _sample(lane: Ints, spans: Spans, idle_times: Idle, cause: str, per_span: Ints) -> _Moments:
    """Returns moments sampled evenly from the spans' idle time, laid end to end, and mapped back to trace time."""
    per_timeline = totals(spans.timeline, per_span, int(spans.timeline.max()) + 1)
    count = int(np.clip(_MAX_SAMPLES // len(per_timeline), 1, _SAMPLES_PER_TIMELINE))
    timeline, number = spread(np.zeros(len(per_timeline), np.int64), np.where(per_timeline > 0, count, 0))
    # Jitter the moments, since evenly spaced ones could alias with the program's own period.
    fraction = (number + (number + 1) * _GOLDEN_RATIO % 1) / count
    offset = (np.cumsum(per_timeline) - per_timeline)[timeline] + (fraction * per_timeline[timeline]).astype(np.int64)
    cumulative = np.cumsum(per_span)
    span = np.searchsorted(cumulative, offset, side="right")
    into_span = offset - (cumulative - per_span)[span]

    time, launch, length = (np.zeros(len(span), np.int64) for _ in range(3))
    for index, rows in split(lane[spans.first[span]]).items():
        gaps = idle_times.gaps[index]
        begin = spans.begin[span[rows]]
        end = spans.end[span[rows]]
        low, high = (gaps.start, gaps.issued) if cause == "host" else (gaps.unexplained_from, gaps.end)
        time[rows], gap = Coverage(low, high).after(begin, into_span[rows])
        launch[rows] = gaps.launch[gap]
        length[rows] = np.minimum(high[gap], end) - np.maximum(low[gap], begin)
    return _Moments(span, time, launch, length, per_timeline[timeline] / count)


def _activities(
    trace: Trace, step_ranges: Ints, threads: tuple[Ints, Ints], time: Ints
) -> tuple[Ints, list[tuple[str, str]]]:
    """Returns what the host was doing at each time, as an index or NONE, and the (kind, name) pairs that it indexes.

    The thread of the next launch takes precedence over the step's thread.
    """
    calls = trace.host_calls
    ranges = trace.ranges
    moments = Moments(np.concatenate(threads), np.tile(time, 2))
    names = [_activity(text) for text in trace.texts]
    kinds = [kind for kind, _ in names]

    def in_range(kind: str) -> Ints:
        chosen = trace.per_range([text_kind == kind for text_kind in kinds])
        chosen[step_ranges] = False
        return pick(ranges.text, open_at(outermost if kind == "op" else innermost, ranges, chosen, moments))

    in_call = pick(calls.name, open_at(outermost, calls, calls.end - calls.start > _LONG_CALL_NS, moments))
    in_call = np.where(in_call == NONE, NONE, len(names) + in_call)
    activity = np.full(len(time), NONE)
    for candidates in (in_range("loader"), in_call, in_range("op"), in_range("frame"), in_range("range")):
        for on_thread in candidates.reshape(2, -1):
            activity = np.where(activity == NONE, on_thread, activity)
    return activity, names + [("call", name) for name in trace.call_names]


def _activity(text: Text) -> tuple[str, str]:
    """Returns the kind of site that a range is, and its name."""
    if isinstance(text, Frame):
        return ("frame", text.name) if vocabulary.is_user_frame(text.name) else ("", "")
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
