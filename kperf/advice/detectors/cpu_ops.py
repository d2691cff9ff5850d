"""Detects large tensor ops that run on the CPU, in the step's own thread."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.ops import Op, calls_of, host_calls_of
from kperf.advice.proposal import Proposal, without_ops
from kperf.advice.step import AnalysedStep, site, total_bytes
from kperf.records import LOW, families
from kperf.replay.edits import Edit, together

_MIN_OP_US = 150  # the profiler's own cost per op is far below this
_MIN_ELEMENTS = 10_000
_MIN_EXPANSION = 8  # a result that is this many times larger than its input is generated data, and not a loaded batch
_MAX_TIME_FACTOR = 2  # with the time to free their results, the ops take at most this multiple of their own time
_GPU_TRAFFIC_FACTOR = 3  # on the GPU, an op moves about this multiple of its input bytes
_MAX_NAMED_OPS = 4

_CREATES_TENSOR = re.compile(r"aten::(rand|ones|zeros|full|arange|eye|linspace|normal|tri[lu]_indices)")
_VIEWS = re.compile(
    r"aten::(select|slice|view\w*|t|transpose|permute|expand\w*|(un)?squeeze|detach_?|narrow|unbind|split\w*|chunk"
    r"|as_strided|unflatten|empty\w*|new_empty)$"
)
# These ops assemble a batch, which is a data loader's work.
_MOVES_DATA = re.compile(
    r"aten::(stack|cat|index|index_select|clone|copy_|contiguous|_?pin_memory|empty\w*|to|reshape|flatten|lift_fresh)$"
)


def _time_us(step: AnalysedStep, op: Op) -> float:
    return step.sample.ranges[op.range].duration / 1e3


def _largest_input_elements(op: Op) -> int:
    return max((math.prod(shape) for shape in op.shapes), default=0)


def _is_large_cpu_op(step: AnalysedStep, op: Op) -> bool:
    if op.host_calls or not op.name.startswith("aten::") or _time_us(step, op) < _MIN_OP_US:
        return False
    if step.sample.ranges[op.range].thread != step.sample.thread:
        return False
    if _VIEWS.match(op.name):  # a view does no work, however long the host was held up in it
        return False
    if any(text.kind == "loader" or text.name.startswith("Optimizer.step") for text in step.enclosing(op.range)):
        return False
    broadcast_elements = math.prod(max(shape, default=1) for shape in op.shapes[:2])
    return bool(_CREATES_TENSOR.match(op.name)) or max(broadcast_elements, _largest_input_elements(op)) >= _MIN_ELEMENTS


def _is_copy(op: Op, direction: str) -> bool:
    return op.calls[0].family == families.TRANSFER and direction in op.calls[0].row.label


def _avoidable_copies(step: AnalysedStep, cpu_ops: list[Op]) -> list[Op]:
    """Returns the copies of the ops' input and result, unless that is data which must go to the GPU anyway."""
    before = [op for op in step.ops if op.calls and op.range < cpu_ops[0].range]
    after = [op for op in step.ops if op.calls and op.range > cpu_ops[-1].range]
    downloads = [op for op in before[-1:] if _is_copy(op, "DtoH")]
    uploads = [op for op in after[:1] if _is_copy(op, "HtoD")]
    if downloads or not uploads:
        return downloads + uploads
    is_expanded = _largest_input_elements(cpu_ops[0]) <= _largest_input_elements(uploads[0]) / _MIN_EXPANSION
    return uploads if _CREATES_TENSOR.match(cpu_ops[0].name) or is_expanded else []


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    sample = step.sample
    call_starts = [call.start for call in sample.host_calls]
    ops_by_next_call = defaultdict(list)
    for op in step.ops:
        if _is_large_cpu_op(step, op):
            ops_by_next_call[bisect_left(call_starts, sample.ranges[op.range].start)].append(op)
    segments = {
        call: ops for call, ops in ops_by_next_call.items() if not all(_MOVES_DATA.match(op.name) for op in ops)
    }
    if not segments or not step.is_steady:
        return
    host_work_us = {call.host_call: call.host_work_us for call in step.program.api_calls if call.host_work_us}
    copies = [copy for ops in segments.values() for copy in _avoidable_copies(step, ops)]

    def saved_us(next_call: int, ops: list[Op], scenario: int) -> float:
        ops_us = sum(_time_us(step, op) for op in ops)
        if scenario != LOW:  # between and after the ops, the host also frees their large results
            last = sample.ranges[ops[-1].range]
            end = call_starts[next_call] if next_call < len(call_starts) else last.start + last.duration
            ops_us = min((end - sample.ranges[ops[0].range].start) / 1e3, _MAX_TIME_FACTOR * ops_us)
        return ops_us - constants.HOST_US_PER_GPU_OP * len(ops)

    def edit(scenario: int) -> Edit:
        pauses = {}
        added_us = {}
        for next_call, ops in segments.items():
            if next_call not in host_work_us:
                continue
            pauses[next_call] = max(1 - saved_us(next_call, ops, scenario) / host_work_us[next_call], 0)
            later_launches = (index for index, launch in enumerate(sample.launches) if launch.host_call >= next_call)
            position = next(later_launches, len(sample.launches))
            if copies:  # the next launch is the copy, which is removed
                position += 1
            if position < len(sample.launches):
                added_us[position] = step.memory_floor_us(_GPU_TRAFFIC_FACTOR * sum(op.input_bytes() for op in ops))
        if scenario != LOW:  # the host frees a result after it has been copied
            calls_after_copies = [op.host_calls[-1] + 1 for op in copies if op.host_calls]
            pauses |= dict.fromkeys(calls_after_copies, constants.LEFT_OF_A_READ[scenario])
        return together([Edit(pauses=pauses, added=added_us), without_ops(copies)])

    cpu_ops = [op for ops in segments.values() for op in ops]
    time_by_name = Counter[str]()
    for op in cpu_ops:
        time_by_name[op.name] += round(_time_us(step, op))
    [(slowest_name, _)] = time_by_name.most_common(1)
    yield Proposal(
        "compute-on-gpu",
        edit,
        amounts={"time_us": time_by_name.total(), "calls": len(cpu_ops)},
        figures={"ops": time_by_name.most_common(_MAX_NAMED_OPS), "copied_bytes": total_bytes(calls_of(copies))},
        site=site(((_time_us(step, op), step.enclosing(op.range)) for op in cpu_ops), slowest_name),
        explains=calls_of(copies),
        waits=[*segments, *(index + offset for index in host_calls_of(copies) for offset in (0, 1))],
    )
