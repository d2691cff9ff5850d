"""Detects loops over micro-batches, slices, experts or tensors that one batched call could replace."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kperf.advice import constants, loops, memory
from kperf.advice.loops import Iterations, Loop
from kperf.advice.ops import Op, calls_of, host_calls_of, saved_activation_bytes
from kperf.advice.proposal import Proposal, without_ops
from kperf.advice.step import AnalysedStep, Call, site, total_us
from kperf.records import families
from kperf.replay.edits import Edit, together

_ROUTING_US = 60  # sorting the tokens by expert takes about ten launches
_MAX_SPEEDUP_WITHOUT_FLOOR = 4  # of one call
_LIVE_TENSORS = 3  # in inference, an op needs about this many tensors of its input's size at once
_VIEW_NODES = ("SelectBackward0", "SliceBackward0", "TBackward0")


def _is_loop_overhead(step: AnalysedStep, op: Op) -> bool:
    """Returns whether the op only accumulates the iterations' gradients, or pads a slice's gradient with zeros."""
    if op.is_forward:
        return False
    if op.name in ("aten::select_backward", "aten::slice_backward"):
        return True
    if op.name == "aten::add_" and any("AccumulateGrad" in text.name for text in step.enclosing(op.range)):
        return True
    is_added_by_autograd = op.name in ("aten::add", "aten::add_") and step.sample.ranges[op.range].parent == op.node
    return is_added_by_autograd and op.input_bytes(1) > 0 and step.range_name(op.node).endswith(_VIEW_NODES)


def _share_of_batched_call_us(step: AnalysedStep, call: Call, shares_weights: bool, scenario: int) -> float:
    """Returns what one iteration's call adds to the batched call.

    A small kernel loses a roughly fixed time to its ramp-up and tail. A large one is already as fast as it will get.
    """
    row = call.row
    saved_us = constants.SMALL_KERNEL_OVERHEAD_US[scenario]
    min_us = row.memory_floor_us / step.typical_sol("bandwidth")[scenario] if row.memory_floor_us else 0
    if call.family in families.MATRIX:
        compute_us = row.compute_floor_us / step.typical_sol("product")[scenario] if row.compute_floor_us else 0
        if shares_weights:  # the batched call reads them only once
            saved_us += min_us
            min_us = compute_us
        else:
            min_us = max(compute_us, min_us)
    if not row.floor_us:
        min_us = call.time_us / _MAX_SPEEDUP_WITHOUT_FLOOR
    return min(max(call.time_us - saved_us, min_us), call.time_us)


def _batched(step: AnalysedStep, iterations: Iterations, shares_weights: bool, scenario: int) -> Edit:
    """Returns an edit in which the first iteration does the work of all."""
    overhead = {op for iteration in iterations for op in iteration if op.calls and _is_loop_overhead(step, op)}
    corresponding: dict[tuple[str, int], list[Call]] = defaultdict(list)  # by label and occurrence in an iteration
    for iteration in iterations:
        occurrences = Counter[str]()
        for call in calls_of(op for op in iteration if op not in overhead):
            occurrences[call.row.label] += 1
            corresponding[call.row.label, occurrences[call.row.label]].append(call)
    batched_durations_us: dict[int, float] = {}
    for calls in corresponding.values():
        summed_us = sum(_share_of_batched_call_us(step, call, shares_weights, scenario) for call in calls)
        factor = max(summed_us, *(call.time_us for call in calls)) / calls[0].time_us
        batched_durations_us |= {index: factor * time_us for index, time_us in calls[0].launches.items()}
    removal = without_ops([*(op for iteration in iterations[1:] for op in iteration), *overhead])
    return replace(removal, durations={**removal.durations, **batched_durations_us})


def _bytes_per_iteration(step: AnalysedStep, over: str, forward_ops: list[Op]) -> float:
    """Returns the extra memory for each further iteration that runs at once."""
    if over == "micro-batches":
        return saved_activation_bytes(forward_ops)
    # In training, all iterations of one forward pass already keep their activations.
    if over == "slices" and not step.is_training:
        return _LIVE_TENSORS * max((op.input_bytes(1) for op in forward_ops), default=0)
    return 0


def _proposal(step: AnalysedStep, over: str, similar_loops: list[Loop]) -> Proposal | None:
    main_loop = max(similar_loops, key=lambda loop: total_us(calls_of(loop.iterations[0])) * len(loop.iterations))
    count = len(main_loop.iterations)
    forward_ops = [op for op in main_loop.iterations[0] if op.is_forward and op.calls]
    more_bytes = (count - 1) * _bytes_per_iteration(step, over, forward_ops)
    at_once = 1 + int(memory.share_that_fits(step, more_bytes) * (count - 1))
    if at_once < 2:
        return None

    def edit(scenario: int) -> Edit:
        groups = [
            iterations[start : start + at_once]
            for loop in similar_loops
            for iterations in (loop.iterations, loop.backward)
            for start in range(0, len(iterations), at_once)
        ]
        edits = [_batched(step, group, over != "experts", scenario) for group in groups]
        if over == "experts":
            first_calls = [call for loop in similar_loops for call in calls_of(loop.iterations[0])[:1]]
            edits.append(Edit(added={min(call.launches): _ROUTING_US for call in first_calls}))
        return together(edits)

    ops = [op for loop in similar_loops for iteration in (*loop.iterations, *loop.backward) for op in iteration]
    figures = memory.figures(step, more_bytes) | {
        "rounds": count,
        "at_once": at_once,
        "loops": len(similar_loops),
        "ops": [op.name for op in forward_ops],
    }
    first_op_name = forward_ops[0].name if forward_ops else ""
    default_site = "the whole step" if over == "micro-batches" else first_op_name
    return Proposal(
        "batch-the-loop",
        edit,
        calls_of(ops),
        target={"over": over},
        figures=figures,
        site=site(((1.0, step.enclosing(op.range)) for op in forward_ops), default_site),
        explains=(),
        waits=[] if over == "micro-batches" else host_calls_of(ops),
    )


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    loops_by_kind = defaultdict(list)
    for loop in loops.find(step):
        loops_by_kind[loop.over].append(loop)
    for over, similar_loops in loops_by_kind.items():
        if proposal := _proposal(step, over, similar_loops):
            yield proposal
