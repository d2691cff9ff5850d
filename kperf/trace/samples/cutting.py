"""Cuts one step out of a trace, as a sample that the database keeps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kperf.records import sample
from kperf.trace import vocabulary
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import Coverage, factorize, lookup, runs, split
from kperf.trace.nesting import Moments, innermost, open_at, parents
from kperf.trace.ops.modules import MODULE
from kperf.trace.samples import series
from kperf.trace.tables import NONE, THREAD_BITS, Frame, FrameworkOp, Ints, Launches, Text
from kperf.trace.waits import host, idle_causes


def _text(text: Text) -> sample.Text | None:
    """None for a frame of a library."""
    if isinstance(text, FrameworkOp):
        return sample.Text("op", text.name, *(part.decode(errors="replace") for part in text[1:5]))
    if not isinstance(text, Frame):
        return sample.Text("loader" if vocabulary.is_among("loaders", text) else "range", text)
    if text.name.startswith(MODULE):
        return sample.Text("module", text.name.removeprefix(MODULE))
    return sample.Text("frame", text.name) if vocabulary.is_users(text.name) else None


def _rows(*columns: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True)


class Window(NamedTuple):
    """A step, or a part of one."""

    rows: Ints  # its launches, by start
    thread: int
    origin: int  # on the host
    host_end: int
    begin: int  # on the GPU
    end: int


def cut(
    analysis: Analysis, gaps: idle_causes.Gaps, window: Window, number: int, measurement: Ints
) -> sample.SampleStep:
    """`measurement` is each launch's position in the run."""
    trace = analysis.trace
    (rows, thread, origin, host_end, begin, end) = window
    launches = trace.launches.take(rows)
    process = thread >> THREAD_BITS
    calls = trace.host_calls
    ranges = trace.ranges
    in_step = (origin <= calls.start) & (calls.start < host_end) & (calls.thread >> THREAD_BITS == process)
    call_rows = np.union1d(np.flatnonzero(in_step), launches.call[launches.call != NONE])
    call_rows = call_rows[np.argsort(calls.start[call_rows], kind="stable")]
    calls = calls.take(call_rows)
    ranges = ranges.take((ranges.start < host_end) & (ranges.end > origin) & (ranges.thread >> THREAD_BITS == process))
    ranges = ranges.take(np.lexsort((-ranges.end, ranges.start)))
    text, used = factorize(ranges.text)
    is_frame = np.array([isinstance(trace.texts[index], Frame) for index in used.tolist()], bool)[text]
    frames = np.diff(np.searchsorted(ranges.start[is_frame], np.append(origin, calls.start)))
    texts = [_text(trace.texts[index]) for index in used.tolist()]
    ranges = ranges.take(np.array([text is not None for text in texts], bool)[text])

    threads = np.unique(np.concatenate([[thread], calls.thread, ranges.thread]))
    kernel, symbols = factorize(launches.symbol)
    every = np.ones(len(ranges), bool)
    range_start = np.maximum(ranges.start, origin)
    range_end = np.minimum(ranges.end, host_end)
    launch_rows = _rows(
        *(launches.start - origin, launches.end - launches.start, analysis.own[rows], launches.stream, kernel),
        *(lookup(call_rows, launches.call), launches.replay != NONE, measurement[rows]),
        factorize(analysis.calls.leader[rows])[0],
        open_at(innermost, ranges, every, Moments(launches.thread, launches.issued)),
    )
    host_rows = _rows(
        *(calls.start - origin, calls.end - calls.start, lookup(threads, calls.thread)),
        *(np.array(trace.call_names, object)[calls.name], host.blocking(trace)[call_rows]),
        *(open_at(innermost, ranges, every, Moments(calls.thread, calls.start)), frames),
    )
    range_rows = _rows(
        *(range_start - origin, range_end - range_start, lookup(threads, ranges.thread)),
        *(factorize(ranges.text)[0], parents(ranges)),
    )
    return sample.SampleStep(
        number,
        begin - origin,
        end - origin,
        host_end - origin,
        int(np.searchsorted(threads, thread)),
        [sample.Kernel(s.kind, s.name, s.grid, s.bytes, s.pageable) for s in (trace.symbols[i] for i in symbols)],
        [sample.Launch(*row) for row in launch_rows],
        [sample.HostCall(*row) for row in host_rows],
        [text for text in texts if text is not None],
        [sample.Range(*row) for row in range_rows],
        _gaps(gaps, launches, begin, end, origin),
        earlier={stream: time - origin for stream, time in _earlier(analysis, window).items()},
        bandwidth=series.bandwidth(trace, int(rows[0]), origin, begin, end),
        memory=series.memory(trace, int(rows[0]), origin, host_end),
    )


def _earlier(analysis: Analysis, window: Window) -> dict[int, int]:
    """When each stream had finished its launches of the steps before. Those further back hold nothing up."""
    launches = analysis.trace.launches
    last = int(window.rows[-1])
    first = max(int(window.rows[0]) - len(window.rows) - 1000, 0)
    near = np.setdiff1d(np.arange(first, last), window.rows, assume_unique=True)
    issued = np.where(launches.thread[near] == NONE, launches.start[near], launches.issued[near])
    near = near[
        (analysis.lane[near] == analysis.lane[last]) & ((issued < window.origin) | analysis.placed.leftover[near])
    ]
    return {stream: int(launches.end[near[own]].max()) for stream, own in split(launches.stream[near]).items()}


def _gaps(gaps: idle_causes.Gaps, launches: Launches, begin: int, end: int, origin: int) -> list[sample.Gap]:
    """Cuts the step at every edge of a launch or a gap, and names the cause of each piece."""
    near = slice(np.searchsorted(gaps.end, begin), np.searchsorted(gaps.start, end))
    start, issued, stalled, stop = (
        column[near] for column in (gaps.start, gaps.issued, gaps.unexplained_from, gaps.end)
    )
    edges = np.unique(
        np.concatenate([[begin, end], start, issued, stop, launches.start, launches.end]).clip(begin, end)
    )
    covers = (
        Coverage(start, issued),
        Coverage(stalled, stop),
        Coverage(start, stop),
        Coverage.of(launches.start, launches.end),
    )
    causes = ("host", "unexplained", "", "", "other")
    cause = np.select([cover.within(edges[:-1], edges[1:]) > 0 for cover in covers], list(range(4)), 4)
    return [
        sample.Gap(int(edges[part.start]) - origin, int(edges[part.stop] - edges[part.start]), name)
        for part in runs(cause)
        if (name := causes[cause[part.start]])
    ]
