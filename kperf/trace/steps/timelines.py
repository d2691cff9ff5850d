"""Aggregates spans and idle time into one timeline per lane and regime."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from msgspec import structs

from kperf import limits
from kperf.records import families, sample
from kperf.records.steps import ENGINES, Step, Timeline, Wait
from kperf.trace import vocabulary
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import Coverage, group, runs, totals
from kperf.trace.measurements import gpu_metrics
from kperf.trace.samples import cutting, sampling
from kperf.trace.steps import classes
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NEVER, NONE, Bools, Frame, Ints, Trace, name_of
from kperf.trace.vocabulary import EngineStep
from kperf.trace.waits import idle_causes

# In a regime with only one step, an unexplained gap that exceeds both of these is a stall.
_MIN_STALL_SHARE = 0.25
_MIN_STALL_NS = 1_000_000
# Sampled DRAM traffic includes all work on the GPU, so it is kept only if the regime's work is this
# many times the rest.
_MIN_BUSY_TO_OTHER_RATIO = 50


class TimelineBuilder:
    """Builds the timelines, in the order of `spans.timeline`.

    Launches outside every regime have one span and no steps.
    """

    def __init__(self, analysis: Analysis, spans: Spans, process: Ints) -> None:
        self.analysis = analysis
        self.spans = spans
        self.parts = list(runs(spans.timeline))
        self.timelines = [self._empty_timeline(part, process) for part in self.parts]
        if analysis.trace.timing == "trace":
            self.idle = idle_causes.idle(analysis.trace, analysis.lane, spans)
            self.sampler = sampling.Sampler(analysis, spans, self.idle)
            self.is_outlier = np.concatenate(
                [self._outliers(part, line) for part, line in zip(self.parts, self.timelines, strict=True)]
            )
            self._add_times()

    def _empty_timeline(self, part: slice, process: Ints) -> Timeline:
        trace = self.analysis.trace
        placed = self.analysis.placed
        launch = self.spans.first[part.start]
        step = self.spans.step[part.start]
        engine = placed.engine[step] if step != NONE else None
        regime = placed.names[placed.regime[launch]]
        return Timeline(
            regime=regime,
            busy_us=int(self.spans.own[part].sum()) / 1e3,
            process=int(process[launch]),
            device=int(trace.launches.device[launch]),
            # Other engines are patched to write vLLM's step ranges, so an engine's own names come first.
            stack=engine.stack if engine and self._stack not in ENGINES else self._stack,
            ignored_idle=placed.ignored_idle.get((int(self.analysis.lane[launch]), regime)),
        )

    @cached_property
    def _stack(self) -> str:
        return stack_of(self.analysis.trace)

    def _outliers(self, part: slice, timeline: Timeline) -> Bools:
        """Returns a mask of the outlier steps.

        A long prompt, or the update after gradient accumulation, is not an outlier.
        """
        lengths = self.spans.own[part] if timeline.ignored_idle else self.sampler.lengths(part)
        work = self.sampler.work[part]
        if len(lengths) > 1 and self.analysis.placed.engine[self.spans.step[part.start]]:
            extra = work.sum(axis=1) - np.median(work.sum(axis=1))
            return classes.outliers(lengths, extra > (lengths - np.median(lengths)) / 2)
        updates = work[:, sampling.FAMILIES.index(families.OPTIMIZER)] > 0
        is_outlier = classes.outliers(lengths, updates & (updates.mean() < 0.5))
        timed_us = self._timed_us(timeline)
        return classes.without_typical(is_outlier, lengths, 1e3 * timed_us) if timed_us else is_outlier

    def _timed_us(self, timeline: Timeline) -> float | None:
        """Returns the regime's step as it was timed before the profiler started."""
        return self.analysis.trace.timed_step_us if timeline.regime == "ProfilerStep" else None

    def _add_times(self) -> None:
        """Fills in each timeline's breakdown of time, its waits and its steps."""
        analysis = self.analysis
        spans = self.spans
        idle = self.idle
        trace = analysis.trace
        lane = analysis.lane[spans.first]
        # In a lane that has steps, idle time outside every regime does not count as waiting.
        idle_counts = (spans.step != NONE) | ~np.isin(lane, lane[spans.step != NONE])
        steady_waits = self._waits(idle_counts & ~self.is_outlier)
        outlier_waits = self._waits(idle_counts & self.is_outlier)
        has_calls = np.bincount(analysis.lane, trace.launches.call != NONE) > 0
        has_frames = any(isinstance(text, Frame) for text in trace.texts)
        rows = np.flatnonzero(~analysis.placed.leftover)
        timeline_of_launch, _ = group(analysis.lane[rows], analysis.placed.regime[rows])
        graph_pct = (
            100 * np.bincount(timeline_of_launch, trace.launches.replay[rows] != NONE) / np.bincount(timeline_of_launch)
        )
        is_comm = analysis.collective[rows]
        comm_ns = totals(timeline_of_launch[is_comm], analysis.own[rows[is_comm]], len(self.parts))

        for number, part in enumerate(self.parts):
            span_ns = int((spans.end[part] - spans.begin[part]).sum())
            active_ns = int(idle.active[part].sum())
            busy_ns = min(int(spans.own[part].sum()), active_ns)
            other_ns = active_ns - busy_ns
            timeline = replace(
                self.timelines[number],
                busy_us=busy_ns / 1e3,
                span_us=span_ns / 1e3,
                other_us=other_ns / 1e3,
                comm_us=min(int(comm_ns[number]), busy_ns) / 1e3,
                has_frames=has_frames,
            )
            if timeline.ignored_idle:
                timeline = replace(timeline, span_us=timeline.busy_us, other_us=0.0)
            elif idle_counts[part.start]:
                host_ns = int(idle.host[part].sum())
                queue_ns = span_ns - active_ns - host_ns - int(idle.unexplained[part].sum())
                waits = [*steady_waits[number], *(wait._replace(in_outlier=True) for wait in outlier_waits[number])]
                waits += [Wait(name, "", ns / 1e3) for name, ns in (("other", other_ns), ("queue", queue_ns)) if ns]
                timeline = replace(timeline, waits=waits, graph_pct=float(graph_pct[number]))
                if has_calls[lane[part.start]]:
                    timeline = replace(timeline, host_us=host_ns / 1e3)
            if trace.metrics and timeline.regime and not timeline.ignored_idle:
                traffic, clock = gpu_metrics.of_steps(
                    trace, spans.first[part.start], spans.begin[part], spans.end[part]
                )
                traffic_is_its_own = other_ns < busy_ns / _MIN_BUSY_TO_OTHER_RATIO
                timeline = replace(timeline, counted_bytes=traffic if traffic_is_its_own else None, clock_mhz=clock)
            if timeline.regime and trace.allocated:
                timeline = replace(timeline, peak_memory_bytes=self._peak_memory(part))
            has_steps = timeline.regime and not timeline.is_harness
            self.timelines[number] = self._with_steps(timeline, part) if has_steps else timeline

    def _peak_memory(self, part: slice) -> float | None:
        """Returns the most bytes allocated during a step. The host allocates, so the steps' host times apply."""
        trace = self.analysis.trace
        steps = self.analysis.placed.steps
        step = self.spans.step[part]
        device = int(trace.launches.device[self.spans.first[part.start]])
        if device not in trace.allocated:
            return None
        time, size = trace.allocated[device]
        latest = (np.searchsorted(steps.start[step], time, "right") - 1).clip(0)
        is_inside = (steps.start[step][latest] <= time) & (time <= steps.until[step][latest])
        return float(size[is_inside].max()) if is_inside.any() else None

    def _waits(self, chosen: Bools) -> dict[int, list[Wait]]:
        analysis = self.analysis
        idle = replace(self.idle, host=self.idle.host * chosen, unexplained=self.idle.unexplained * chosen)
        return idle_causes.sites(analysis.trace, analysis.lane, analysis.placed, analysis.calls, self.spans, idle)

    def _with_steps(self, timeline: Timeline, part: slice) -> Timeline:
        spans = self.spans
        placed = self.analysis.placed
        busy = np.minimum(spans.own[part], self.idle.active[part])
        lengths = spans.end[part] - spans.begin[part]
        between = spans.between[part]
        if timeline.ignored_idle:
            lengths = busy
            between = np.full(len(busy), NONE)
        step = spans.step[part]
        engine = (
            [placed.engine[index] or EngineStep("", {}) for index in step.tolist()] if placed.engine[step[0]] else []
        )
        first_begin = spans.begin[spans.step != NONE].min(initial=NEVER)
        # Built by position from columns, since a trace can have a great many steps.
        listed = [
            Step(*row)
            for row in zip(
                range(1, len(step) + 1),
                (lengths / 1e3).tolist(),
                (busy / 1e3).tolist(),
                [engine_step.requests for engine_step in engine] or [None] * len(step),
                [engine_step.tokens for engine_step in engine] or [None] * len(step),
                ((spans.begin[part] - first_begin) / 1e3).tolist(),
                [None if ns == NONE else ns / 1e3 for ns in between.tolist()],
                self.is_outlier[part].tolist(),
                strict=True,
            )
        ]
        if len(listed) == 1 and timeline.host_us is not None:
            listed[0] = listed[0]._replace(stall_us=self._stall_ns(part.start) / 1e3)
        steady = [row for row in listed if not row.is_outlier]
        gaps_us = [row.between_us for row in steady if row.between_us is not None]
        p50, p99 = np.quantile(lengths, [0.5, 0.99]).tolist()
        timeline = replace(timeline, steps=len(step), p50_us=p50 / 1e3, p99_us=p99 / 1e3, listed=listed)
        timeline = replace(timeline, left_out=[row for row in listed if row.is_outlier or row.stall_us])
        timeline = replace(timeline, between_us=sum(gaps_us) / len(gaps_us) if gaps_us else 0.0)
        requests = [row.requests for row in listed if row.requests is not None]
        if len(requests) == len(listed):
            timeline = replace(timeline, requests=sum(requests) / len(listed))
        tokens = [row.tokens for row in steady if row.tokens is not None]
        if engine and len(tokens) == len(steady) and timeline.steady_us:
            timeline = replace(timeline, tokens_per_s=1e6 * sum(tokens) / len(steady) / timeline.steady_us)
        return replace(timeline, inferred=bool(placed.steps.range[step[0]] == NONE))

    def _stall_ns(self, span: int) -> int:
        """Returns the longest unexplained gap in the span if it is a stall, or else 0.

        A step that was cut out of a longer run may wait for earlier work that the trace lacks.
        """
        spans = self.spans
        gaps = self.idle.gaps[int(self.analysis.lane[spans.first[span]])]
        begin = spans.begin[span]
        end = spans.end[span]
        longest = int(Coverage(spans.begin[[span]], spans.end[[span]]).within(gaps.unexplained_from, gaps.end).max())
        return longest if longest > max(_MIN_STALL_SHARE * (end - begin), _MIN_STALL_NS) else 0

    def with_samples(self, measurement: Ints) -> list[Timeline]:
        """Returns the timelines, with sample steps added to the regimes that take the most wall time.

        `measurement` is the index of each launch's measurement in the run.
        """
        timelines = list(self.timelines)
        wanted = [
            number
            for number, timeline in enumerate(timelines)
            if (timeline.steps or timeline.waits or timeline.ignored_idle) and not timeline.is_harness
        ]
        for number in sorted(wanted, key=lambda number: -(timelines[number].span_us or 0))[: limits.SAMPLED_REGIMES]:
            part = self.parts[number]
            samples = self.sampler.samples(part, self.is_outlier[part], measurement)
            if timed_us := self._timed_us(timelines[number]):
                loader = self.analysis.trace.timed_loader
                samples = [structs.replace(step, timed_us=timed_us, timed_loader=loader) for step in samples]
            if timelines[number].ignored_idle:
                samples = [cutting.back_to_back(step) for step in samples]
            timelines[number] = replace(timelines[number], samples=sample.pack(samples))
        return timelines


def stack_of(trace: Trace) -> str:
    """Returns the name of the software stack that the traced program uses, such as `pytorch` or `cuda`."""
    if trace.format == "xla":
        return "jax"
    named = vocabulary.stack_of({*map(name_of, trace.texts), *(symbol.name for symbol in trace.symbols)})
    is_hip = trace.format == "rocprof" or any(name.startswith("hip") for name in trace.call_names)
    return named or ("hip" if is_hip else "cuda")
