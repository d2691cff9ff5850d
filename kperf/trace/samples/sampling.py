"""Chooses the steps that stand for a regime: one of each class. A step that is too large is sampled in parts."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from kperf import limits
from kperf.records import families
from kperf.records.sample import SampleStep
from kperf.trace import vocabulary
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import Coverage, group, lookup, pick
from kperf.trace.samples.cutting import Window, cut
from kperf.trace.steps import classes
from kperf.trace.steps.classes import Floats
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NONE, THREAD_BITS, Bools, Frame, Ints
from kperf.trace.waits import host, idle_causes

FAMILIES = (*families.MATRIX, families.OPTIMIZER, families.TRANSFER, families.COLLECTIVE, families.OTHER)
_PART_EVENTS = limits.SAMPLE_EVENTS // 4


class Sampler:
    def __init__(self, analysis: Analysis, spans: Spans, idle: idle_causes.Idle) -> None:
        self.found = analysis
        self.spans = spans
        self.idle = idle
        self.launches = launches = analysis.trace.launches
        self.issued = np.where(launches.thread == NONE, launches.start, launches.issued)
        self.family = _families(analysis)
        # A launch is of the span with its lane and step.
        kinds, first = group(analysis.lane, analysis.placed.step)
        self.span = np.where(analysis.placed.leftover, NONE, lookup(kinds[spans.first], np.arange(len(first)))[kinds])
        self.work = self._work(self.span + 1, slice(None), len(spans) + 1)[1:]

    def _work(self, unit: Ints, rows: Ints | slice, size: int) -> Floats:
        """For each unit, the own time of its launches by family."""
        cell = unit.astype(np.int64) * len(FAMILIES) + self.family[rows]
        return np.asarray(np.bincount(cell, self.found.own[rows], size * len(FAMILIES)), float).reshape(size, -1)

    def lengths(self, line: slice) -> Ints:
        """Of a line's steps, each with the time before it. Where that is unknown, the usual one stands in."""
        between = self.spans.between[line]
        usual = int(np.sort(between[between != NONE])[((between != NONE).sum() - 1) // 2]) if between.max() > 0 else 0
        return np.asarray(self.spans.end[line] - self.spans.begin[line] + np.where(between == NONE, usual, between))

    def samples(self, line: slice, is_outlier: Bools, measurement: Ints, timed_us: float | None) -> list[SampleStep]:
        """The one with the most weight comes first."""
        steady = np.flatnonzero(~is_outlier)
        spans = line.start + steady
        lengths = self.lengths(line)[steady]
        work = self.work[line][steady]
        features = np.column_stack([work, np.maximum(lengths - work.sum(axis=1), 0), self._loading(spans)])
        # A step lacks the time before it, or ends with the profiler's own wait, at the edges of the capture.
        is_whole = (self.spans.between[spans] != NONE) | (self.spans.between[line].max() < 0.01 * lengths.min())
        is_whole &= (spans != line.stop - 1) | (len(spans) > 2)
        is_whole &= (spans != line.start) | (len(spans) < 4)  # it lacks the ranges that began before the capture
        gaps = self.idle.gaps[int(self.found.lane[self.spans.first[line.start]])]
        found = []
        for members, chosen in classes.classify(features, np.arange(features.shape[1]) < len(FAMILIES), is_whole):
            span = int(spans[chosen])
            whole = self._window(span)
            for window, count, collectives in self._parts(whole):
                step = cut(self.found, gaps, window, span - line.start + 1, measurement)
                step = replace(step, weight=count * len(members) / len(steady), collectives_before=collectives)
                is_last = span == line.stop - 1 and window.end == whole.end
                found.append(replace(step, is_part=window is not whole, is_last=is_last, timed_us=timed_us))
        return sorted(found, key=lambda step: -step.weight)

    def _loading(self, spans: Ints) -> Ints:
        """The host's time in loaders, which the GPU's backlog may hide from a step's length."""
        steps = self.found.placed.steps
        step = self.spans.step[spans]
        follows = self.spans.between[spans] != NONE
        since = np.where(follows, pick(steps.end, self.spans.step[spans - 1], 0), pick(steps.start, step, 0))
        loading = self._loaders.within(np.minimum(since, pick(steps.end, step, 0)), pick(steps.end, step, 0))
        return np.where(follows, loading, np.median(loading[follows]).astype(int)) if follows.any() else loading

    @cached_property
    def _loaders(self) -> Coverage:
        trace = self.found.trace
        is_loader = [isinstance(text, str) and vocabulary.is_among("loaders", text) for text in trace.texts]
        ranges = trace.ranges.take(trace.per_range(is_loader))
        ranges = ranges.take(np.argsort(ranges.start))
        return Coverage.of(ranges.start, ranges.end)

    def _window(self, span: int) -> Window:
        """A step with all that happened since the step before it."""
        spans = self.spans
        steps = self.found.placed.steps
        step = int(spans.step[span])
        begin = int(spans.begin[span])
        end = int(spans.end[span])
        mine = self.span == span
        if step == NONE:  # the whole trace stands for a step
            rows = np.flatnonzero(mine)
            origin = int(self.issued[rows].min())
            until = int(host.accepted(self.found.trace, rows).max())
            return Window(rows, int(self.launches.thread[rows[0]]), origin, min(until, end), begin, end)
        origin = int(steps.start[step])
        if spans.between[span] != NONE:
            since = min(int(steps.until[spans.step[span - 1]]), int(spans.end[span - 1]), origin)
            is_free = (self.found.placed.step == NONE) & (self.found.lane == self.found.lane[spans.first[span]])
            mine |= is_free & (self.span != NONE) & (since <= self.issued) & (self.issued < origin)
            origin = since
            begin = int(spans.end[span - 1])
        return Window(
            np.flatnonzero(mine), int(steps.thread[step]), origin, min(int(steps.until[step]), end), begin, end
        )

    def _parts(self, whole: Window) -> Iterator[tuple[Window, float, int]]:
        """Parts that stand for the window, each with how often it counts and the number of collectives before it."""
        if (events := self._events(whole)) <= limits.SAMPLE_EVENTS:
            yield whole, 1.0, 0
            return
        rows = whole.rows[np.argsort(self.issued[whole.rows], kind="stable")]
        size = min(-(-events // _PART_EVENTS), len(rows))
        bounds = np.arange(size + 1) * len(rows) // size
        origins = np.concatenate([[whole.origin], self.issued[rows[bounds[1:-1]]], [whole.host_end]])
        origins = origins.clip(whole.origin, whole.host_end)
        reach = np.maximum.accumulate(self.launches.end[rows]).clip(whole.begin, whole.end)
        ends = np.concatenate([[whole.begin], reach[bounds[1:-1] - 1], [whole.end]])
        lengths = np.diff(ends)
        work = self._work(np.repeat(np.arange(size), np.diff(bounds)), rows, size)
        features = np.column_stack([work, np.maximum(lengths - work.sum(axis=1), 0)])
        is_inside = (np.arange(size) > 0) & (np.arange(size) < size - 1)
        for members, part in classes.classify(features, np.ones(features.shape[1], bool), is_inside):
            times = (*origins[part : part + 2].tolist(), *ends[part : part + 2].tolist())
            window = Window(np.sort(rows[bounds[part] : bounds[part + 1]]), whole.thread, *times)
            count = float(lengths[members].sum() / lengths[part]) if lengths[part] else len(members)
            yield window, count, int(self.found.collective[rows[: bounds[part]]].sum())

    def _events(self, window: Window) -> int:
        """Few of Python's frames are kept, so they are not counted."""
        trace = self.found.trace
        count = len(window.rows)
        ranges = trace.ranges.take(trace.per_range([not isinstance(text, Frame) for text in trace.texts]))
        for each in (trace.host_calls, ranges):
            is_own = each.thread >> THREAD_BITS == window.thread >> THREAD_BITS
            count += int((is_own & (window.origin <= each.start) & (each.start < window.host_end)).sum())
        return count


def _families(analysis: Analysis) -> Ints:
    """Each launch's index into FAMILIES."""
    named = [
        families.TRANSFER if symbol.leaves_gpu else families.of_kernel(symbol.name) for symbol in analysis.trace.symbols
    ]
    family = np.array([FAMILIES.index(each if each in FAMILIES else families.OTHER) for each in named], np.int8)
    family = family[analysis.trace.launches.symbol]
    is_update = np.array([name.startswith("Optimizer.step") for name in analysis.placed.names])[analysis.placed.phase]
    family[is_update] = FAMILIES.index(families.OPTIMIZER)
    family[analysis.collective] = FAMILIES.index(families.COLLECTIVE)
    return family
