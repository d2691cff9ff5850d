"""Folds spans and idle time into one timeline per lane and regime."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from kperf import limits
from kperf.records import families, sample
from kperf.records.steps import Step, Timeline, Wait
from kperf.trace import vocabulary
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import Coverage, group, runs, totals
from kperf.trace.measurements import gpu_metrics
from kperf.trace.samples import sampling
from kperf.trace.steps import classes
from kperf.trace.steps.spans import Spans
from kperf.trace.tables import NEVER, NONE, Bools, Frame, Ints, Trace, name_of
from kperf.trace.vocabulary import EngineStep
from kperf.trace.waits import idle_causes

_STALL = 0.25  # of a regime's only step
_LEAST_STALL_NS = 1_000_000


class Folding:
    """Timelines are in the order of the spans' lines. Launches outside every regime have no steps, and one span."""

    def __init__(self, analysis: Analysis, spans: Spans, process: Ints) -> None:
        self.found = analysis
        self.spans = spans
        self.parts = list(runs(spans.line))
        self.lines = [self._line(part, process) for part in self.parts]
        if analysis.trace.timing == "trace":
            self.idle = idle_causes.idle(analysis.trace, analysis.lane, spans)
            self.sampler = sampling.Sampler(analysis, spans, self.idle)
            self.is_outlier = np.concatenate([self._outliers(part) for part in self.parts])
            self._add_times()

    def _line(self, part: slice, process: Ints) -> Timeline:
        trace = self.found.trace
        placed = self.found.placed
        launch = self.spans.first[part.start]
        step = self.spans.step[part.start]
        engine = placed.engine[step] if step != NONE else None
        return Timeline(
            placed.names[placed.regime[launch]],
            int(self.spans.own[part].sum()) / 1e3,
            int(process[launch]),
            int(trace.launches.device[launch]),
            stack=engine.stack if engine else self._stack,
        )

    @cached_property
    def _stack(self) -> str:
        return stack_of(self.found.trace)

    def _outliers(self, part: slice) -> Bools:
        """An engine's long prompt, or the update after some accumulated steps, is no accident."""
        lengths = self.sampler.lengths(part)
        work = self.sampler.work[part]
        if self.found.placed.engine[self.spans.step[part.start]] if len(lengths) > 1 else False:
            extra = work.sum(axis=1) - np.median(work.sum(axis=1))
            return classes.outliers(lengths, extra > (lengths - np.median(lengths)) / 2)
        updates = work[:, sampling.FAMILIES.index(families.OPTIMIZER)] > 0
        return classes.outliers(lengths, updates & (updates.mean() < 0.5))

    def _add_times(self) -> None:
        found = self.found
        spans = self.spans
        idle = self.idle
        trace = found.trace
        lane = found.lane[spans.first]
        # Beside steps, the time outside every regime is not waited for.
        counts = (spans.step != NONE) | ~np.isin(lane, lane[spans.step != NONE])
        by_site = [self._waits(counts & chosen) for chosen in (~self.is_outlier, self.is_outlier)]
        has_calls = np.bincount(found.lane, trace.launches.call != NONE) > 0
        has_frames = any(isinstance(text, Frame) for text in trace.texts)
        rows = np.flatnonzero(~found.placed.leftover)
        of_launch, _ = group(found.lane[rows], found.placed.regime[rows])
        graph_pct = 100 * np.bincount(of_launch, trace.launches.replay[rows] != NONE) / np.bincount(of_launch)
        is_comm = found.collective[rows]
        comm = totals(of_launch[is_comm], found.own[rows[is_comm]], len(self.parts))

        for number, part in enumerate(self.parts):
            span = int((spans.end[part] - spans.begin[part]).sum())
            active = int(idle.active[part].sum())
            busy = min(int(spans.own[part].sum()), active)
            line = replace(self.lines[number], busy_us=busy / 1e3, span_us=span / 1e3, other_us=(active - busy) / 1e3)
            line = replace(line, comm_us=min(int(comm[number]), busy) / 1e3, has_frames=has_frames)
            if counts[part.start]:
                host_ns = int(idle.host[part].sum())
                queue_ns = span - active - host_ns - int(idle.unexplained[part].sum())
                listed = [*by_site[0][number], *(wait._replace(in_outlier=True) for wait in by_site[1][number])]
                listed += [
                    Wait(name, "", ns / 1e3) for name, ns in (("other", active - busy), ("queue", queue_ns)) if ns
                ]
                line = replace(line, waits=listed, graph_pct=float(graph_pct[number]))
                if has_calls[lane[part.start]]:
                    line = replace(line, host_us=host_ns / 1e3)
            if trace.metrics and line.regime:
                traffic, clock = gpu_metrics.of_steps(
                    trace, spans.first[part.start], spans.begin[part], spans.end[part]
                )
                line = replace(line, counted_bytes=traffic if active - busy < busy / 50 else None, clock_mhz=clock)
            if line.regime and trace.allocated:
                line = replace(line, peak_memory_bytes=self._peak_memory(part))
            self.lines[number] = self._with_steps(line, part) if line.regime else line

    def _peak_memory(self, part: slice) -> float | None:
        """The host allocates, so its times of the steps count."""
        trace = self.found.trace
        steps = self.found.placed.steps
        step = self.spans.step[part]
        time, size = trace.allocated.get(int(trace.launches.device[self.spans.first[part.start]]), (step[:0], step[:0]))
        latest = (np.searchsorted(steps.start[step], time, "right") - 1).clip(0)
        is_inside = (steps.start[step][latest] <= time) & (time <= steps.until[step][latest])
        return float(size[is_inside].max()) if is_inside.any() else None

    def _waits(self, chosen: Bools) -> dict[int, list[Wait]]:
        found = self.found
        idle = replace(self.idle, host=self.idle.host * chosen, unexplained=self.idle.unexplained * chosen)
        return idle_causes.sites(found.trace, found.lane, found.placed, found.calls, self.spans, idle)

    def _with_steps(self, line: Timeline, part: slice) -> Timeline:
        spans = self.spans
        placed = self.found.placed
        lengths = spans.end[part] - spans.begin[part]
        step = spans.step[part]
        engine = (
            [placed.engine[index] or EngineStep("", {}) for index in step.tolist()] if placed.engine[step[0]] else []
        )
        began = spans.begin[spans.step != NONE].min(initial=NEVER)
        busy = np.minimum(spans.own[part], self.idle.active[part])
        listed = [
            Step(*row)
            for row in zip(
                range(1, len(step) + 1),
                (lengths / 1e3).tolist(),
                (busy / 1e3).tolist(),
                [each.requests for each in engine] or [None] * len(step),
                [each.tokens for each in engine] or [None] * len(step),
                ((spans.begin[part] - began) / 1e3).tolist(),
                [None if ns == NONE else ns / 1e3 for ns in spans.between[part].tolist()],
                self.is_outlier[part].tolist(),
                strict=True,
            )
        ]
        if len(listed) == 1 and line.host_us is not None:
            listed[0] = listed[0]._replace(stall_us=self._stall_ns(part.start) / 1e3)
        steady = [each for each in listed if not each.is_outlier]
        betweens = [each.between_us for each in steady if each.between_us is not None]
        p50, p99 = np.quantile(lengths, [0.5, 0.99]).tolist()
        line = replace(line, steps=len(step), p50_us=p50 / 1e3, p99_us=p99 / 1e3, listed=listed)
        line = replace(line, left_out=[each for each in listed if each.is_outlier or each.stall_us])
        line = replace(line, between_us=sum(betweens) / len(betweens) if betweens else 0.0)
        if engine and all(each.requests is not None for each in listed):
            line = replace(line, requests=sum(each.requests or 0 for each in listed) / len(listed))
        if engine and all(each.tokens is not None for each in steady) and line.steady_us:
            line = replace(
                line, tokens_per_s=1e6 * sum(each.tokens or 0 for each in steady) / len(steady) / line.steady_us
            )
        return replace(line, inferred=bool(placed.steps.range[step[0]] == NONE))

    def _stall_ns(self, span: int) -> int:
        """A step that was cut from a longer run may wait for the work before it, which the trace lacks."""
        spans = self.spans
        gaps = self.idle.gaps[int(self.found.lane[spans.first[span]])]
        begin = spans.begin[span]
        end = spans.end[span]
        longest = int(Coverage(spans.begin[[span]], spans.end[[span]]).within(gaps.unexplained_from, gaps.end).max())
        return longest if longest > max(_STALL * (end - begin), _LEAST_STALL_NS) else 0

    def with_samples(self, measurement: Ints) -> list[Timeline]:
        """`measurement` is each launch's position in the run. The regimes with the most wall time are sampled."""
        lines = list(self.lines)
        wanted = [number for number, line in enumerate(lines) if line.steps or line.waits]
        for number in sorted(wanted, key=lambda number: -(lines[number].span_us or 0))[: limits.SAMPLED_REGIMES]:
            part = self.parts[number]
            timed_us = self.found.trace.timed_step_us if lines[number].regime == "ProfilerStep" else None
            samples = self.sampler.samples(part, self.is_outlier[part], measurement, timed_us)
            lines[number] = replace(lines[number], samples=sample.pack(samples))
        return lines


def stack_of(trace: Trace) -> str:
    if trace.format == "xla":
        return "jax"
    named = vocabulary.stack_of({*map(name_of, trace.texts), *(symbol.name for symbol in trace.symbols)})
    is_hip = trace.format == "rocprof" or any(name.startswith("hip") for name in trace.call_names)
    return named or ("hip" if is_hip else "cuda")
