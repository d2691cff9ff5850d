"""Detects launch overhead: so many short kernels that the host cannot launch them as fast as the GPU runs them."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from kperf.advice import constants
from kperf.advice.detectors import input, optimizer, sync
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, site
from kperf.replay.constants import LATENCY_US
from kperf.replay.edits import Edit
from kperf.replay.program import ApiCall
from kperf.replay.threads import MAIN

_MIN_GRAPH_LAUNCHES = 16  # fewer consecutive launches are not worth a graph
_MAX_LAUNCH_GAP_US = 2 * LATENCY_US  # a longer gap has another cause, and a graph does not close it


def _capturable_segments(step: AnalysedStep, first_dynamic_call: int) -> Iterator[list[ApiCall]]:
    """Yields the runs of API calls that a CUDA graph could capture.

    A graph cannot contain a synchronization, long host work, or another graph. Nor can it contain anything from the
    host call `first_dynamic_call` on, whose output shape is data-dependent.
    """
    pauses = input.find_pauses(step)
    segment: list[ApiCall] = []
    for call in step.program.api_calls[1:]:
        if call.actor != MAIN:
            continue
        replays_graph = any(step.sample.launches[index].in_graph for index in call.launches)
        follows_pause = call.host_call in pauses.loading or call.host_call in pauses.other
        if call.blocks or replays_graph or follows_pause or call.host_call >= first_dynamic_call:
            yield segment
            segment = []
        else:
            segment.append(call)
    yield segment


def _site(step: AnalysedStep, indices: list[int]) -> str:
    launches = [step.sample.launches[index] for index in indices]
    [(phase, count)] = Counter(step.rows[launch.measurement].phase for launch in launches).most_common(1)
    default = phase if phase and count > len(launches) / 2 else "the whole step"
    frames = ([text for text in step.enclosing(launch.range) if text.kind == "frame"] for launch in launches)
    return site(((1.0, texts) for texts in frames), default)


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    program = step.program
    waits = sync.blocking_calls_by_cause(step)
    dynamic_ops = [(calls[0], op) for op, calls in waits.items() if sync.REASONS.get(op) == "shape"]
    first_dynamic_call, dynamic_op = min(dynamic_ops, default=(len(step.sample.host_calls) + 1, None))
    segments = [
        segment
        for segment in _capturable_segments(step, first_dynamic_call)
        if sum(len(call.launches) for call in segment) >= _MIN_GRAPH_LAUNCHES
    ]
    calls = [call for segment in segments for call in segment]
    launches = [index for call in calls for index in call.launches]
    if not launches or not step.is_steady:
        return
    host_work_us = dict(zip((call.host_call for call in program.api_calls), program.host_work_us(1), strict=True))
    host_us = sum(host_work_us[call.host_call] + call.cost_us for call in calls)

    def edit(scenario: int) -> Edit:
        gap_us = constants.GRAPH_GAP_US[scenario]
        gaps_us = {index: gap_us for index in launches if gap_us < program.tasks[index].gap_us <= _MAX_LAUNCH_GAP_US}
        replay_us = constants.HOST_US_PER_GRAPH_NODE[scenario] * len(launches)
        host_share = min(replay_us / host_us, 1) if host_us else 1
        return Edit(gaps=gaps_us, host={call.host_call: host_share for call in calls})

    durations_us = [program.tasks[index].duration_us for index in launches]
    figures = {
        "median_us": median(durations_us),
        "waits_between": len(segments) > 1 and bool(waits),
        "sizing_op": dynamic_op,
        "has_graphs": sum(launch.in_graph for launch in step.sample.launches) >= _MIN_GRAPH_LAUNCHES,
        "grows_a_cache": not step.is_training and sync.is_decode_loop(step),
        "optimizer": optimizer.name_of(step),
    }
    amounts = {"time_us": host_us, "launches": len(launches), "kernels_us": sum(durations_us)}
    yield Proposal("cuda-graph", edit, amounts=amounts, figures=figures, site=_site(step, launches))
