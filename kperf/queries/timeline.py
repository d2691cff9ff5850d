"""Lays out a regime's sample step as tracks of slices, optionally with a replay in which some findings are fixed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from kperf.advice.advisor import rank_samples
from kperf.advice.changes import Change
from kperf.analysis import predictions
from kperf.errors import KperfError
from kperf.queries import advised
from kperf.records import LIKELY, names
from kperf.records.runs import Regime, Row
from kperf.records.sample import SampleStep, Series
from kperf.replay.constants import OVERHEAD
from kperf.replay.edits import Edit
from kperf.replay.engine import Played
from kperf.replay.regime import Replay

_MAX_RANGE_DEPTH = 12  # per thread; what does not fit is counted but not drawn
_WRAPPER_SHARE = 0.9  # a Python frame that spends this much of its time in one call only wraps that call
_MAX_NAMED_GAPS = 300  # only the longest gaps are named
_SITE_KINDS = ("loader", "blocking call", "op", "call", "frame", "module", "range")  # most informative first
_WHOLE_STEP_SHARE = 0.95  # a range that covers this much of the step does not explain a gap
_MIN_RETIMED_SHARE = 1e-3  # of a call's time; a smaller change in the replay is ignored
_OVERLAP_TOLERANCE_US = 1e-4
NO_SAMPLE = "This regime has no sample step. Only a trace has one."


class Slice(NamedTuple):
    start_us: float
    time_us: float
    name: str  # for a gap: what the host was running, if that is known
    kind: str  # launch, call, blocking call, a kind of range, or the cause of a gap
    row: int | None = None  # for a launch: the index of its measurement in `Picture.rows`
    is_marked: bool = False  # a chosen finding changes it


class Track(NamedTuple):
    """A row of slices that are in time order and do not overlap."""

    section: str  # gpu, replay or host
    name: str
    slices: list[Slice]


class _Thread(NamedTuple):
    ranges: list[Slice]
    calls: list[Slice]


class Picture(NamedTuple):
    """Everything needed to draw one step."""

    number: int  # of the step
    begin_us: float  # on the GPU; all times are relative to the start of the step's range
    end_us: float
    tracks: list[Track]
    rows: Sequence[Row]  # the run's rows by position, followed by rows for the calls that the replay changes
    hidden: int  # the number of ranges, mostly Python frames, that are left out for lack of room
    replayed_us: float | None
    is_part: bool  # the sample is only part of a step that is too large to store whole
    series: Mapping[str, Series]  # bandwidth and memory, where the trace has them
    sample: int  # its index among the regime's classes
    classes: Sequence["StepClass"]


class StepClass(NamedTuple):
    """A group of similar steps, described by the sample that represents them."""

    number: int
    share: float  # of the steady steps; for a part of a step, the number of times that it counts
    step_us: float  # including the gap before the step
    busy_us: float
    launches: int
    is_part: bool


def classes(regime: Regime) -> list[StepClass]:
    """Returns the regime's classes of steps, most common first."""
    rank = rank_samples(regime)
    return [_class_of(sample) for sample in rank.samples] if rank else []


def _class_of(sample: SampleStep) -> StepClass:
    return StepClass(
        number=sample.number,
        share=sample.weight,
        step_us=(sample.end - sample.begin) / 1e3,
        busy_us=sum(launch.own for launch in sample.launches) / 1e3,
        launches=len(sample.launches),
        is_part=sample.is_part,
    )


def picture(
    connection: Connection,
    regime: Regime,
    positions: Collection[int] = (),
    replay: bool = False,
    index: int | None = None,
) -> Picture:
    """Returns the tracks of one sample step. `positions` are the findings to mark, and to fix in the replay.

    `index` chooses among the classes of steps. By default, it is the one in which the findings save the most.
    """
    if not (rank := rank_samples(regime)):
        raise KperfError(NO_SAMPLE)
    advisor = advised.advisor_of(connection, regime) if positions or replay else None
    changes = predictions.changes(regime, advisor, positions) if advisor else []
    edits = advisor.estimator.combined(changes) if advisor else [Edit()] * len(rank.samples)
    if index is None or index >= len(edits):
        index = _sample_that_gains_most(advisor.replay, edits) if advisor else 0
    sample = rank.samples[index]
    edit = edits[index]
    rows = list(regime.run.rows)
    edited_calls = {call for change in changes for call in _targeted_calls(change.edits[LIKELY][index])}
    launches = _launch_slices(sample, rows, edit, edited_calls)
    host_slices = _host_slices(sample, edited_calls)
    host_tracks, hidden = _host_tracks(host_slices, sample.host_end / 1e3)
    tracks = [*_stream_tracks("gpu", sample, launches), Track("gpu", "idle", _gap_slices(sample, host_slices))]
    played = advisor.replay.played(index, edits, OVERHEAD.likely) if advisor and replay else None
    if played:
        launches, rows = _with_replayed_rows(sample, launches, played, rows, _launches_with_new_work(changes, index))
        replayed = _at_replayed_times(launches, played, sample.begin / 1e3)
        tracks += _stream_tracks("replay", sample, replayed, edit.moved)
    series = {"bandwidth": sample.bandwidth, "memory": sample.memory}
    return Picture(
        number=sample.number,
        begin_us=sample.begin / 1e3,
        end_us=sample.end / 1e3,
        tracks=tracks + host_tracks,
        rows=rows,
        hidden=hidden,
        replayed_us=played.period_us if played else None,
        is_part=sample.is_part,
        series={name: values for name, values in series.items() if values},
        sample=index,
        classes=list(map(_class_of, rank.samples)),
    )


def _sample_that_gains_most(replay: Replay, edits: Sequence[Edit]) -> int:
    """Returns the index of the class of steps that contributes the most to the edits' gain."""
    edited = [index for index, edit in enumerate(edits) if edit != Edit()]
    if len(edited) < 2:
        return next(iter(edited), 0)

    def weighted_gain_us(index: int) -> float:
        before_us = replay.played(index, [Edit()] * len(edits), OVERHEAD.likely).period_us
        after_us = replay.played(index, edits, OVERHEAD.likely).period_us
        return round(replay.weights[index] * (before_us - after_us), 3)

    return max(edited, key=weighted_gain_us)


def _targeted_calls(edit: Edit) -> set[int]:
    """Returns the host calls that one finding is about.

    If it changes launches, then the shorter pauses around them are a side effect, which may reach the whole step.
    """
    pauses = () if edit.durations else edit.pauses
    return {*edit.host, *edit.unblocked, *pauses}


def _launch_slices(sample: SampleStep, rows: Sequence[Row], edit: Edit, edited_calls: Collection[int]) -> list[Slice]:
    captions = names.captions(kernel.name for kernel in sample.kernels if kernel.kind == "kernel")
    slices = []
    for index, launch in enumerate(sample.launches):
        is_marked = index in edit.durations or index in edit.gaps or index in edit.moved
        is_marked |= launch.host_call in edited_calls
        is_marked |= edit.on_time and rows[launch.measurement].kind == "collective"
        name = sample.kernels[launch.kernel].name
        caption = captions.get(name, name)
        slices.append(
            Slice(launch.start / 1e3, launch.duration / 1e3, caption, "launch", launch.measurement, is_marked)
        )
    return slices


def _launches_with_new_work(changes: Sequence[Change], sample_index: int) -> set[int]:
    """Returns the launches whose floor no longer applies. A tuned kernel does the same work; a fused one does not."""
    work_changes = (change for change in changes if change.definition.kind not in ("tune", "kernel"))
    return {launch for change in work_changes for launch in change.edits[LIKELY][sample_index].durations}


def _with_replayed_rows(
    sample: SampleStep, launches: list[Slice], played: Played, rows: list[Row], with_new_work: Collection[int]
) -> tuple[list[Slice], list[Row]]:
    """Returns the launches and rows, with a new row for each call whose time the replay changes."""
    launches_by_call = defaultdict(list)
    for index, launch in enumerate(sample.launches):
        launches_by_call[launch.measurement, launch.call].append(index)
    launches = launches.copy()
    added_rows: dict[Row, int] = {}
    for (position, _), indices in launches_by_call.items():
        before_us = sum(launches[index].time_us for index in indices)
        after_us = sum(played.durations_us[index] for index in indices)
        if not after_us or abs(after_us - before_us) <= _MIN_RETIMED_SHARE * before_us:
            continue
        row = rows[position]._replace(time_us=float(f"{after_us:.3g}"))
        if row.floor_us and row.kind != "collective" and all(index not in with_new_work for index in indices):
            row = row._replace(sol_pct=100 * row.floor_us / row.time_us)
        else:
            row = row._replace(floor_us=None, sol_pct=None, bound=None, bytes=None, flops=None)
        row_index = added_rows.setdefault(row, len(rows) + len(added_rows))
        for index in indices:
            launches[index] = launches[index]._replace(row=row_index)
    return launches, [*rows, *added_rows]


def _at_replayed_times(launches: list[Slice], played: Played, begin_us: float) -> list[Slice]:
    """Moves the launches to their replayed times. The step repeats, so one that ends before the period wraps around."""
    slices = []
    for launch, end_us, time_us in zip(launches, played.ends_us, played.durations_us, strict=True):
        start_us = max(end_us - time_us, 0) if end_us > 0 else (end_us - time_us) % played.period_us
        slices.append(launch._replace(start_us=begin_us + start_us, time_us=time_us))
    return slices


def _gap_slices(sample: SampleStep, threads: list[_Thread]) -> list[Slice]:
    """Returns the idle gaps. A wait for the host is named after what the host ran for at least half of it."""
    gaps = [Slice(gap.start / 1e3, gap.duration / 1e3, "", gap.cause) for gap in sample.gaps]
    whole_step_us = _WHOLE_STEP_SHARE * sample.host_end / 1e3
    sites = [
        site
        for thread in threads
        for site in (*thread.ranges, *thread.calls)
        if site.time_us < whole_step_us or site.kind in ("loader", "blocking call")
    ]
    # Among ops, prefer the outermost, which the program itself called. Among other kinds, prefer the innermost.
    sites.sort(key=lambda site: (_SITE_KINDS.index(site.kind), -site.time_us if site.kind == "op" else site.time_us))
    starts_us = np.array([site.start_us for site in sites])
    ends_us = np.array([site.start_us + site.time_us for site in sites])
    host_waits = [index for index, gap in enumerate(gaps) if gap.kind == "host"]
    host_waits.sort(key=lambda index: -gaps[index].time_us)
    for index in host_waits[:_MAX_NAMED_GAPS]:
        gap = gaps[index]
        overlap_us = np.minimum(ends_us, gap.start_us + gap.time_us) - np.maximum(starts_us, gap.start_us)
        covers = overlap_us >= gap.time_us / 2
        if covers.any():
            gaps[index] = gap._replace(name=sites[covers.argmax()].name)
    return gaps


def _pack_into_tracks(section: str, name: str, slices: Iterable[Slice]) -> Iterator[Track]:
    """Returns as many tracks of that name as are needed for no slices to overlap."""
    rows: list[list[Slice]] = []
    for slice_ in sorted(slices, key=lambda slice_: (slice_.start_us, -slice_.time_us)):
        for row in rows:
            if row[-1].start_us + row[-1].time_us <= slice_.start_us + _OVERLAP_TOLERANCE_US:
                row.append(slice_)
                break
        else:
            rows.append([slice_])
    return (Track(section, name, row) for row in rows)


def _stream_tracks(section: str, sample: SampleStep, launches: list[Slice], moved: Collection[int] = ()) -> list[Track]:
    by_stream = defaultdict(list)
    for index, (launch, slice_) in enumerate(zip(sample.launches, launches, strict=True)):
        if slice_.time_us:
            by_stream["new stream" if index in moved else f"stream {launch.stream}"].append(slice_)
    busiest_first = sorted(by_stream, key=lambda stream: -len(by_stream[stream]))
    return [track for stream in busiest_first for track in _pack_into_tracks(section, stream, by_stream[stream])]


def _host_slices(sample: SampleStep, marked: Collection[int]) -> list[_Thread]:
    """Returns the host's threads, the step's own first. Threads that only poll, such as a watchdog, are omitted."""
    ranges = defaultdict(list)
    for range_ in sample.ranges:
        text = sample.texts[range_.text]
        ranges[range_.thread].append(Slice(range_.start / 1e3, range_.duration / 1e3, text.name, text.kind))
    calls = defaultdict(list)
    for index, call in enumerate(sample.host_calls):
        kind = "blocking call" if call.blocking else "call"
        calls[call.thread].append(Slice(call.start / 1e3, call.duration / 1e3, call.name, kind, None, index in marked))
    launching = {sample.host_calls[launch.host_call].thread for launch in sample.launches if launch.host_call >= 0}
    threads = sorted({sample.thread, *launching, *ranges}, key=lambda thread: (thread != sample.thread, thread))
    return [_Thread(ranges[thread], calls[thread]) for thread in threads]


def _host_tracks(threads: list[_Thread], host_end_us: float) -> tuple[list[Track], int]:
    """Returns the threads' tracks, and the number of ranges that are left out."""

    def encloses_step(span: Slice) -> bool:
        return span.start_us <= 0 and span.start_us + span.time_us >= host_end_us - _OVERLAP_TOLERANCE_US

    tracks: list[Track] = []
    hidden = 0
    number = 0
    for thread in threads:
        # Frames such as `main`, and all those of a sleeping thread, say nothing about this step.
        ranges = [span for span in thread.ranges if not (span.kind == "frame" and encloses_step(span))]
        nested = _nested_tracks(f"thread {number + 1}", ranges)
        hidden += len(thread.ranges) - sum(len(track.slices) for track in nested)
        if nested or thread.calls:
            number += 1
            tracks += [*nested, *_pack_into_tracks("host", f"API calls {number}", thread.calls)]
    return tracks, hidden


def _nested_tracks(name: str, ranges: list[Slice]) -> list[Track]:
    """Returns a track per level of nesting. If there are too many, Python frames give way to ops and annotations."""
    tracks = list(_pack_into_tracks("host", name, ranges))
    if len(tracks) <= _MAX_RANGE_DEPTH:
        return tracks
    others = [span for span in ranges if span.kind != "frame"]
    frames = [span for span in _without_wrappers(ranges) if span.kind == "frame"]
    frame_levels = [track.slices for track in _pack_into_tracks("host", name, frames)]
    for depth in range(min(len(frame_levels), _MAX_RANGE_DEPTH), -1, -1):
        tracks = list(_pack_into_tracks("host", name, chain(*frame_levels[:depth], others)))
        if len(tracks) <= _MAX_RANGE_DEPTH:
            break
    return tracks[:_MAX_RANGE_DEPTH]


def _without_wrappers(ranges: list[Slice]) -> list[Slice]:
    """Returns the ranges without the frames that spend nearly all their time in one other frame."""
    ordered = sorted(ranges, key=lambda span: (span.start_us, -span.time_us))
    wrappers = set()
    stack: list[int] = []
    for index, span in enumerate(ordered):
        while stack and ordered[stack[-1]].start_us + ordered[stack[-1]].time_us <= span.start_us:
            stack.pop()
        if stack:
            parent = ordered[stack[-1]]
            if parent.kind == span.kind == "frame" and span.time_us >= _WRAPPER_SHARE * parent.time_us:
                wrappers.add(stack[-1])
        stack.append(index)
    return [span for index, span in enumerate(ordered) if index not in wrappers]
