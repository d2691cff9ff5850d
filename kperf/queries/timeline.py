"""A regime's sample step as tracks of slices, and the same step replayed with some findings followed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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

_DEEPEST = 12  # rows of ranges on one thread; deeper ones are counted, not drawn
_NAMED_GAPS = 300  # the longest
_SITES = ("loader", "blocking call", "op", "call", "frame", "module", "range")  # the most telling first
NO_SAMPLE = "This regime has no sample step. Only a trace has one."


class Slice(NamedTuple):
    start_us: float
    time_us: float
    name: str  # of a gap: what the host was in, if that is known
    kind: str  # launch, call, blocking call, a kind of range, or the cause of a gap
    row: int | None = None  # a launch's measurement, by its place in the picture's rows
    is_marked: bool = False  # a chosen finding changes it


class Track(NamedTuple):
    """Its slices are in order, and do not overlap."""

    section: str  # gpu, replay or host
    name: str
    slices: list[Slice]


class Picture(NamedTuple):
    number: int  # of the step
    begin_us: float  # on the GPU. Times count from the start of the step's range
    end_us: float
    tracks: list[Track]
    rows: Sequence[Row]  # the run's by position, and then those of the launches that the replay changes
    hidden: int  # ranges that are nested too deeply to show
    replayed_us: float | None
    is_part: bool  # of a step that is too large to keep whole
    series: Mapping[str, Series]  # bandwidth and memory, where the trace has them
    sample: int  # its index among the regime's classes
    classes: Sequence["StepClass"]


class StepClass(NamedTuple):
    """Steps that are alike, by the sample that stands for them."""

    number: int
    share: float  # of the steady steps; for a part of a step, how often it counts
    step_us: float  # with the time before it
    busy_us: float
    launches: int
    is_part: bool


def classes(regime: Regime) -> list[StepClass]:
    """The most usual first."""
    own = rank_samples(regime)
    return [_class_of(each) for each in own.samples] if own else []


def _class_of(sample: SampleStep) -> StepClass:
    times = (sample.end - sample.begin) / 1e3, sum(launch.own for launch in sample.launches) / 1e3
    return StepClass(sample.number, sample.weight, *times, len(sample.launches), sample.is_part)


def picture(
    connection: Connection,
    regime: Regime,
    positions: Collection[int] = (),
    replay: bool = False,
    index: int | None = None,
) -> Picture:
    """`positions` are findings to mark, and to follow in the replay.

    `index` chooses among the classes of steps. Without it, the first sample that the findings change is shown.
    """
    if not (own := rank_samples(regime)):
        raise KperfError(NO_SAMPLE)
    advisor = advised.advisor_of(connection, regime) if positions or replay else None
    changes = predictions.changes(regime, advisor, positions) if advisor else []
    edits = advisor.combined(changes) if advisor else [Edit()] * len(own.samples)
    if index is None or index >= len(edits):
        index = next((index for index, edit in enumerate(edits) if edit != Edit()), 0)
    sample, edit, rows = own.samples[index], edits[index], list(regime.run.rows)
    calls = {*edit.host, *edit.pauses, *edit.unblocked}
    launches = _launches(sample, rows, edit, calls)
    host, hidden = _host(sample, calls)
    tracks = [*_streams("gpu", sample, launches), Track("gpu", "idle", _gaps(sample, host))]
    played = advisor.replay.played(index, edits, OVERHEAD.likely) if advisor and replay else None
    if played:
        launches, rows = _retimed(sample, launches, played, rows, _with_other_work(changes, index))
        tracks += _streams("replay", sample, _placed(launches, played, sample.begin / 1e3), edit.moved)
    series = {name: each for name, each in (("bandwidth", sample.bandwidth), ("memory", sample.memory)) if each}
    return Picture(
        *(sample.number, sample.begin / 1e3, sample.end / 1e3, tracks + host, rows, hidden),
        *(played.period_us if played else None, sample.is_part, series, index, list(map(_class_of, own.samples))),
    )


def _launches(sample: SampleStep, rows: Sequence[Row], edit: Edit, calls: Collection[int]) -> list[Slice]:
    captions = names.captions(each.name for each in sample.kernels if each.kind == "kernel")
    found = []
    for index, launch in enumerate(sample.launches):
        is_marked = index in edit.durations or index in edit.gaps or index in edit.moved or launch.host_call in calls
        is_marked |= edit.on_time and rows[launch.measurement].kind == "collective"
        times, name = (launch.start / 1e3, launch.duration / 1e3), sample.kernels[launch.kernel].name
        found.append(Slice(*times, captions.get(name, name), "launch", launch.measurement, is_marked))
    return found


def _with_other_work(changes: Sequence[Change], index: int) -> set[int]:
    """The launches whose floor no longer holds. A kernel that is tuned does the same work; a fused one does not."""
    others = (each for each in changes if each.definition.kind not in ("tune", "kernel"))
    return {launch for each in others for launch in each.edits[LIKELY][index].durations}


def _retimed(
    sample: SampleStep, launches: list[Slice], played: Played, rows: list[Row], other_work: Collection[int]
) -> tuple[list[Slice], list[Row]]:
    """A call whose time the replay changes gets a row of its own, with its new figures."""
    calls = defaultdict(list)
    for index, launch in enumerate(sample.launches):
        calls[launch.measurement, launch.call].append(index)
    launches, added = launches.copy(), dict[Row, int]()
    for (position, _), own in calls.items():
        before_us, after_us = sum(launches[i].time_us for i in own), sum(played.durations_us[i] for i in own)
        if not after_us or abs(after_us - before_us) <= 1e-3 * before_us:
            continue
        row = rows[position]._replace(time_us=float(f"{after_us:.3g}"))
        if row.floor_us and row.kind != "collective" and all(index not in other_work for index in own):
            row = row._replace(sol_pct=100 * row.floor_us / row.time_us)
        else:
            row = row._replace(floor_us=None, sol_pct=None, bound=None, bytes=None, flops=None)
        place = added.setdefault(row, len(rows) + len(added))
        for index in own:
            launches[index] = launches[index]._replace(row=place)
    return launches, [*rows, *added]


def _placed(launches: list[Slice], played: Played, begin_us: float) -> list[Slice]:
    """Within one period. The step repeats, so what begins before the period is drawn at its end."""
    found = []
    for each, end_us, time_us in zip(launches, played.ends_us, played.durations_us, strict=True):
        start_us = max(end_us - time_us, 0) if end_us > 0 else (end_us - time_us) % played.period_us
        found.append(each._replace(start_us=begin_us + start_us, time_us=time_us))
    return found


def _gaps(sample: SampleStep, host: list[Track]) -> list[Slice]:
    """A wait for the host is named after what the host was in for most of it."""
    gaps = [Slice(gap.start / 1e3, gap.duration / 1e3, "", gap.cause) for gap in sample.gaps]
    whole_us = 0.95 * sample.host_end / 1e3  # a range around all of the step says nothing
    sites = [each for track in host for each in track.slices if each.time_us < whole_us or each.kind in _SITES[:2]]
    # Of ops the outermost is the one that the program called; of the rest, the innermost says most.
    sites.sort(key=lambda each: (_SITES.index(each.kind), -each.time_us if each.kind == "op" else each.time_us))
    starts, ends = np.array([each.start_us for each in sites]), np.array([sum(each[:2]) for each in sites])
    waits = sorted((index for index, gap in enumerate(gaps) if gap.kind == "host"), key=lambda i: -gaps[i].time_us)
    for index in waits[:_NAMED_GAPS]:
        gap = gaps[index]
        covers = np.minimum(ends, gap.start_us + gap.time_us) - np.maximum(starts, gap.start_us) >= gap.time_us / 2
        if covers.any():
            gaps[index] = gap._replace(name=sites[covers.argmax()].name)
    return gaps


def _packed(section: str, name: str, slices: Iterable[Slice]) -> Iterator[Track]:
    """Overlapping slices go on further tracks of that name."""
    rows: list[list[Slice]] = []
    for each in sorted(slices, key=lambda each: (each.start_us, -each.time_us)):
        free = next((row for row in rows if row[-1].start_us + row[-1].time_us <= each.start_us + 1e-4), None)
        if free is None:
            rows.append([each])
        else:
            free.append(each)
    return (Track(section, name, row) for row in rows)


def _streams(section: str, sample: SampleStep, launches: list[Slice], moved: Collection[int] = ()) -> list[Track]:
    by_stream = defaultdict(list)
    for index, (launch, each) in enumerate(zip(sample.launches, launches, strict=True)):
        if each.time_us:
            by_stream["new stream" if index in moved else f"stream {launch.stream}"].append(each)
    busiest_first = sorted(by_stream, key=lambda stream: -len(by_stream[stream]))
    return [track for stream in busiest_first for track in _packed(section, stream, by_stream[stream])]


def _host(sample: SampleStep, marked: Collection[int]) -> tuple[list[Track], int]:
    """The step's own thread first. Threads that only ask, such as a watchdog, are left out."""
    ranges, calls = defaultdict(list), defaultdict(list)
    for each in sample.ranges:
        text = sample.texts[each.text]
        ranges[each.thread].append(Slice(each.start / 1e3, each.duration / 1e3, text.name, text.kind))
    for index, call in enumerate(sample.host_calls):
        kind = "blocking call" if call.blocking else "call"
        calls[call.thread].append(Slice(call.start / 1e3, call.duration / 1e3, call.name, kind, None, index in marked))
    launching = {sample.host_calls[launch.host_call].thread for launch in sample.launches if launch.host_call >= 0}
    threads = sorted({sample.thread, *launching, *ranges}, key=lambda thread: (thread != sample.thread, thread))
    tracks, hidden = [], 0
    for number, thread in enumerate(threads, 1):
        nested = list(_packed("host", f"thread {number}", ranges[thread]))
        tracks += [*nested[:_DEEPEST], *_packed("host", f"API calls {number}", calls[thread])]
        hidden += sum(len(track.slices) for track in nested[_DEEPEST:])
    return tracks, hidden
