"""Runs the passes over a trace, in order."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from kperf.records import ReadOptions
from kperf.trace import order, vocabulary
from kperf.trace.arrays import factorize
from kperf.trace.measurements import counters
from kperf.trace.measurements.own_time import overruns, own_times
from kperf.trace.model import match, stages
from kperf.trace.nesting import Moments
from kperf.trace.ops import (
    captured,
    collectives,
    declared,
    experts,
    framework,
    inductor,
    lengths,
    shapeless,
    shapes_from,
    sites,
    unattributed,
)
from kperf.trace.ops.calls import Calls
from kperf.trace.ops.site_rules import read_rules
from kperf.trace.steps import closures, inference, marks, placement
from kperf.trace.tables import NONE, Bools, FrameworkOp, Ints, Text, Trace
from kperf.trace.waits import host


@dataclass(frozen=True)
class Analysis:
    """A trace, whose launches are sorted by lane and start, and the tables that the passes made from it."""

    trace: Trace
    lane: Ints  # per launch, like the three columns below; a lane is one process on one device
    collective: Bools
    overrun: Bools  # the launch ends after a later one on its stream
    own: Ints  # own time in ns: the duration, with overlapped time counted only once
    placed: placement.Placement
    calls: Calls
    carried: collectives.Carried
    counted: counters.Counted
    matched: match.Matched | None

    def process_numbers(self) -> Ints:
        return factorize(self.trace.launches.process)[0]


def analyse(
    ordered: order.Ordered,
    options: ReadOptions,
    shape_sources: Sequence[shapes_from.Segment] = (),
    counter_sources: Sequence[Trace] = (),
    model: match.ModelInput | None = None,
) -> Analysis:
    """Returns the trace's steps, ops, own times and counters.

    `shape_sources` holds the launches of `--shapes-from` with their ops, and `counter_sources` the traces of
    `--counters-from`.
    """
    passes_of = model and partial(stages.segments, sum(bool(layer.attention) for layer in model.model.layers))
    analysis = _analyse(ordered, options, shape_sources, counter_sources, model, passes_of)
    if analysis.matched and not analysis.matched.kernels and (analysis.placed.steps.range == NONE).any():
        # A config that does not fit must not name the steps either.
        return _analyse(ordered, options, shape_sources, counter_sources, model, find_passes=None)
    return analysis


def _analyse(
    ordered: order.Ordered,
    options: ReadOptions,
    shape_sources: Sequence[shapes_from.Segment],
    counter_sources: Sequence[Trace],
    model: match.ModelInput | None,
    find_passes: inference.PassFinder | None,
) -> Analysis:
    trace, lane, lost = ordered
    trace = closures.trimmed(trace)
    launches = trace.launches
    issued = Moments(launches.thread, launches.issued)
    with ThreadPoolExecutor(1) as pool:  # NumPy releases the GIL
        placing = pool.submit(placement.place, trace, lane, issued, lost, options, find_passes)
        calls = declared.claim(trace, lane, issued, Calls.unclaimed(len(launches)))
        collective = _is_collective(trace)
        overrun = overruns(trace, lane)
        own_ns = own_times(trace, lane, collective | overrun)
    placed, warnings = placing.result()
    trace = trace.warning(*warnings)

    if options.sites:
        calls, warnings = sites.claim(read_rules(options.sites), trace, lane, placed, calls)
        trace = trace.warning(*warnings)
    carried = collectives.carried(trace, collective)
    calls = _claim_framework_ops(trace, lane, issued, collectives.claim(trace, calls, carried), options)
    if shape_sources:
        calls, outcome = shapes_from.claim(trace, lane, placed, calls, shape_sources)
        trace = trace.warning(f"--shapes-from matched {outcome}.")
    elif _has_capture_of_its_graphs(trace, calls):
        calls, _ = shapes_from.claim(trace, lane, placed, calls, shape_segments(trace, options))
    if matched := model and match.claim(trace, lane, placed, calls, model):
        calls = matched.calls
        trace = trace.warning(matched.outcome)
    calls = unattributed.claim(trace, lengths.complete(placed, shapeless.split(trace, calls)))
    counted = counters.of_trace(trace)
    if counter_sources:
        counted, outcome = counters.joined(trace, counter_sources)
        trace = counters.with_peaks(trace, counter_sources).warning(outcome)
    return Analysis(
        trace=trace,
        lane=lane,
        collective=collective,
        overrun=overrun,
        own=own_ns,
        placed=placed.following(calls.leader),
        calls=calls,
        carried=carried,
        counted=counted,
        matched=matched or None,
    )


def shape_segments(trace: Trace, options: ReadOptions) -> list[shapes_from.Segment]:
    """Returns a trace's kernels with their ops, so that their shapes can be copied to launches that have none."""
    trace, lane, _ = order.ordered(captured.with_captured_launches(trace))
    issued = Moments(trace.launches.thread, trace.launches.issued)
    calls = declared.claim(trace, lane, issued, Calls.unclaimed(len(trace.launches)))
    return shapes_from.segments(trace, lane, _claim_framework_ops(trace, lane, issued, calls, options))


def _is_collective(trace: Trace) -> Bools:
    return trace.per_launch([unattributed.is_collective(symbol) for symbol in trace.symbols])


def _has_capture_of_its_graphs(trace: Trace, calls: Calls) -> bool:
    """Returns whether the trace holds both graph replays without ops and the graph capture that recorded their ops."""
    has_ops = any(isinstance(text, FrameworkOp) for text in trace.texts)
    return has_ops and bool((calls.free & (trace.launches.replay != NONE)).any() and len(host.capturing(trace).start))


def _claim_framework_ops(trace: Trace, lane: Ints, issued: Moments, calls: Calls, options: ReadOptions) -> Calls:
    if not any(isinstance(text, FrameworkOp) for text in trace.texts):
        return calls
    trace = replace(trace, texts=[_without_build_number(text) for text in trace.texts])
    on_dram = ~_is_collective(trace) & trace.per_launch([not symbol.leaves_gpu for symbol in trace.symbols])
    calls = inductor.claim(trace, lane, issued, calls)
    return experts.complete(trace, framework.claim(trace, lane, issued, calls, on_dram, options))


def _without_build_number(text: Text) -> Text:
    if isinstance(text, FrameworkOp) and text.name[-1:].isdigit() and vocabulary.is_among("numbered", text.name):
        return text._replace(name=marks.without_counter(text.name))
    return text
