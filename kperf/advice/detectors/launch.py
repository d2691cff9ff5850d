"""Detects launch overhead: so many short kernels that the host cannot launch them as fast as the GPU runs them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from statistics import median

from kperf.advice import compiled, constants, pauses
from kperf.advice.detectors import fusion, growth, optimizer, planning, sync
from kperf.advice.ops import calls_of
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, launches_of, site
from kperf.records import HIGH, LIKELY, LOW, families
from kperf.records.steps import ENGINES, LLAMA_CPP, PREFILL_REGIMES, PYTORCH_STACKS
from kperf.replay.constants import LATENCY_US
from kperf.replay.edits import Edit, together
from kperf.replay.program import ApiCall
from kperf.replay.threads import MAIN

_MIN_GRAPH_LAUNCHES = 16  # fewer consecutive launches are not worth a graph
_TRANSFORMERS_MODEL = re.compile(r"ForCausalLM|ForConditionalGeneration|LMHeadModel")
_MIN_COMPILER_SHARE = 0.2  # if its graphs save less of the launch overhead, only a capture by hand is advised
_MAX_LAUNCH_GAP_US = 2 * LATENCY_US  # a longer gap has another cause, and a graph does not close it


def _capturable_segments(
    step: AnalysedStep, first_dynamic_call: int, removed_waits: Collection[int]
) -> Iterator[list[ApiCall]]:
    """Yields the runs of API calls that a CUDA graph could capture.

    A graph cannot contain a synchronization, long host work, or another graph. Nor can it contain anything from the
    host call `first_dynamic_call` on, whose output shape is data-dependent.
    """
    paused_calls = {pause.call.host_call for pause in pauses.find(step)}
    segment: list[ApiCall] = []
    for call in step.program.api_calls[1:]:
        if call.actor != MAIN:
            continue
        replays_graph = any(step.sample.launches[index].in_graph for index in call.launches)
        follows_pause = call.loading_us or call.host_call in paused_calls
        blocks = call.blocks and call.host_call not in removed_waits
        if blocks or replays_graph or follows_pause or call.host_call >= first_dynamic_call:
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


def _launches(calls: Iterable[ApiCall]) -> list[int]:
    return [index for call in calls for index in call.launches]


def _issuing_us(step: AnalysedStep, calls: Iterable[ApiCall]) -> float:
    return compiled.host_us(step, {call.host_call for call in calls})


def _replayed(step: AnalysedStep, calls: list[ApiCall], scenario: int, entry_us: float = 0) -> Edit:
    """Returns the edit in which graphs replay these calls. `entry_us` is the host's time for calling the graphs."""
    launches = _launches(calls)
    gap_us = constants.GRAPH_GAP_US[scenario]
    gaps_us = {index: gap_us for index in launches if gap_us < step.program.tasks[index].gap_us <= _MAX_LAUNCH_GAP_US}
    replay_us = entry_us + constants.HOST_US_PER_GRAPH_NODE[scenario] * len(launches)
    issuing_us = _issuing_us(step, calls)
    host_share = replay_us / issuing_us if issuing_us else 1
    if not entry_us:
        host_share = min(host_share, 1)
    return Edit(gaps=gaps_us, host={call.host_call: host_share for call in calls})


def _amounts(step: AnalysedStep, calls: list[ApiCall]) -> dict[str, float]:
    launches = _launches(calls)
    kernels_us = sum(step.program.tasks[index].duration_us for index in launches)
    return {"time_us": _issuing_us(step, calls), "launches": len(launches), "kernels_us": kernels_us}


class _CompilerGraphs:
    """What `torch.compile(model, mode="reduce-overhead")` replays of the calls that a graph could capture."""

    def __init__(self, step: AnalysedStep, calls: list[ApiCall]) -> None:
        update = compiled.update_launches(step)
        outside = update | compiled.launches_between_modules(step)
        self.step = step
        self.calls = calls
        self.in_model = [call for call in calls if outside.isdisjoint(call.launches)]
        self.chains = [] if step.is_compiled else fusion.find_chains(step, step.explained | update)
        self.obstacle = compiled.obstacle(step)

    def saves_little(self) -> bool:
        saved_us = _issuing_us(self.step, self.in_model) - compiled.entry_us(self.step, LIKELY, has_graphs=True)
        return bool(self.obstacle) or saved_us < _MIN_COMPILER_SHARE * _issuing_us(self.step, self.calls)

    def edit(self, scenario: int) -> Edit:
        replayed = _replayed(
            self.step, self.in_model, scenario, compiled.entry_us(self.step, scenario, has_graphs=True)
        )
        if scenario == HIGH:  # the compiler also fuses, which took nanoGPT below its traced GPU time
            return together([replayed, fusion.compiled_edit(self.step, self.chains, LIKELY)])
        return replayed


def _static_cache(step: AnalysedStep, calls: list[ApiCall]) -> Proposal | None:
    """No graph can replay a decode step whose KV cache grows. With a static cache, the model is compiled and replayed.

    Sampling and the stopping criteria stay eager.
    """
    if step.stack not in PYTORCH_STACKS or step.is_training or not sync.is_decode_loop(step):
        return None
    appends = growth.kv_cache_appends(step)
    matmuls = [step.sample.launches[index].host_call for index in launches_of(step.of_family(*families.MATRIX))]
    in_model = [call for call in calls if matmuls and min(matmuls) <= call.host_call <= max(matmuls)]
    if not appends or not _launches(in_model):
        return None
    outside = set(range(len(step.sample.launches))) - set(_launches(in_model))
    chains = fusion.find_chains(step, outside)
    small_copies = shortened(calls_of(appends), lambda call: 0)
    plans = list(filter(planning.is_in_cudnn_attention, pauses.recurring(step)))  # a fixed length needs only one

    def edit(scenario: int) -> Edit:
        return together(
            [
                _replayed(step, calls if scenario == HIGH else in_model, scenario),
                fusion.compiled_edit(step, chains, scenario),
                planning.without_planning(plans, constants.LEFT_OF_A_CUDNN_PLAN[scenario]),
                small_copies,
            ]
        )

    modules = [text.name for text in step.sample.texts if text.kind == "module"]
    return Proposal(
        "static-cache",
        edit,
        amounts=_amounts(step, in_model) | {"appends": len(appends)},
        figures={"is_transformers": any(map(_TRANSFORMERS_MODEL.search, modules))},
        site=_site(step, _launches(in_model)),
        # The compiler is part of this change, and would only recompile for each length without it.
        explains=[call for chain in fusion.find_chains(step, ()) for call in chain],
    )


def _has_an_option(step: AnalysedStep, calls: list[ApiCall], has_graphs: bool) -> bool:
    """Returns False where no option of an engine would put these launches into a graph.

    An engine captures only the model, and may leave out a prefill's attention. llama.cpp captures no prefill.
    """
    is_prefill = step.regime in PREFILL_REGIMES
    if step.stack == LLAMA_CPP:
        return not (has_graphs or is_prefill)
    if step.stack not in ENGINES or not has_graphs:
        return True
    attention = set(launches_of(step.of_family(families.ATTENTION)))
    return not is_prefill and not attention.isdisjoint(_launches(calls))


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    waits = sync.blocking_calls_by_cause(step)
    dynamic_ops = [(calls[0], op) for op, calls in waits.items() if sync.REASONS.get(op) == "shape"]
    first_dynamic_call, dynamic_op = min(dynamic_ops, default=(len(step.sample.host_calls) + 1, None))
    # A mask whose size never changes is likely a constant, such as a graph's training nodes.
    constant_masks = {index for _, op in dynamic_ops for index in waits[op] if step.has_fixed_shapes}
    if constant_masks:
        first_dynamic_call = len(step.sample.host_calls) + 1
    segments = [
        segment
        for segment in _capturable_segments(step, first_dynamic_call, constant_masks)
        if len(_launches(segment)) >= _MIN_GRAPH_LAUNCHES
    ]
    calls = [call for segment in segments for call in segment]
    if not calls or not step.is_steady:
        return
    if static_cache := _static_cache(step, calls):
        yield static_cache
        return
    has_graphs = sum(launch.in_graph for launch in step.sample.launches) >= _MIN_GRAPH_LAUNCHES
    if not _has_an_option(step, calls, has_graphs):
        return
    needs_padding = step.is_training and step.has_varying_shapes and not dynamic_op
    compiler = _CompilerGraphs(step, calls)
    can_compile = step.stack in PYTORCH_STACKS and not has_graphs
    is_by_compiler = can_compile and step.is_training and not constant_masks
    is_only_by_hand = is_by_compiler and not step.is_compiled and compiler.saves_little()

    def edit(scenario: int) -> Edit:
        """The compiler's graphs hold the model alone. A capture by hand also holds the update, and is cheap to call."""
        if scenario == LOW and (constant_masks or needs_padding):  # the program may not allow fixed shapes
            return Edit()
        by_hand = _replayed(step, calls, scenario)
        if constant_masks:
            return replace(by_hand, unblocked=frozenset(constant_masks))
        if not is_by_compiler or (scenario == LIKELY and is_only_by_hand):
            return by_hand
        return together([by_hand, compiler.edit(HIGH)]) if scenario == HIGH else compiler.edit(scenario)

    matmuls = set(launches_of(step.of_family(*families.MATRIX)))
    splits_the_model = bool(waits) and sum(not matmuls.isdisjoint(_launches(segment)) for segment in segments) > 1

    def tried_edit(scenario: int) -> Edit:
        """A wait inside the model breaks the compiler's graph, and a new shape records another."""
        is_doubtful = needs_padding or bool(dynamic_op) or bool(compiler.obstacle)
        if is_doubtful and scenario != HIGH:
            return fusion.compiled_edit(step, compiler.chains, scenario)
        return compiler.edit(scenario)

    figures = {
        "median_us": median(step.program.tasks[index].duration_us for index in _launches(calls)),
        "waits_between": len(segments) > 1 and bool(waits),
        "layer_stack": compiled.layer_stack(step),
        "sizing_op": dynamic_op,
        "has_fixed_shapes": step.has_fixed_shapes,
        "needs_padding": needs_padding,
        "has_graphs": has_graphs,
        "grows_a_cache": not step.is_training and sync.is_decode_loop(step),
        "optimizer": optimizer.name_of(step),
        "is_only_by_hand": is_only_by_hand,
        "obstacle": compiler.obstacle,
        "accumulates": len(step.micro_batches) > 1,
    }
    yield Proposal(
        "cuda-graph",
        edit,
        amounts=_amounts(step, calls),
        figures=figures,
        site=_site(step, _launches(calls)),
        needs=["remove-sync"] if splits_the_model else [],
        tried_edit=tried_edit if can_compile else None,
    )
