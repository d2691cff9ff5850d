"""Detects float64 tensors in a program that otherwise uses lower precision."""

from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.ops import Op, calls_of
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, Call
from kperf.records import families
from kperf.replay.edits import Edit

_LOWER_PRECISIONS = {"float", "c10::Half", "c10::BFloat16"}
_WEAK_FP64_RATIO = 4  # if fp32 is more than this many times as fast, even elementwise fp64 ops are compute-bound


def _tensor_types(op: Op) -> set[str]:
    """Returns the types of the op's tensors. A Python number is recorded as a double, but promotes nothing."""
    return {str(name) for shape, name in zip(op.shapes, op.types, strict=False) if shape}


def _fp64_ops(gpu_ops: list[Op]) -> list[Op]:
    fp64_ops = []
    is_fp64 = False
    for op in gpu_ops:
        # The trace does not record the types in a tensor list, so the previous op and the kernel's name must show them.
        takes_fp64_list = (
            is_fp64
            and op.types[:1] == ["TensorList"]
            and any(call.has_kernel(r"OpaqueType<8|double") for call in op.calls)
        )
        is_fp64 = takes_fp64_list or "double" in _tensor_types(op)
        if is_fp64:
            fp64_ops.append(op)
    return fp64_ops


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    gpu_ops = [op for op in step.ops if op.calls]
    fp64_ops = _fp64_ops(gpu_ops)
    calls = [call for call in calls_of(fp64_ops) if call.family != families.TRANSFER]
    if not calls or not any(_tensor_types(op) & _LOWER_PRECISIONS for op in gpu_ops):
        return
    fp32_tflops = step.ceiling("fp32")
    fp64_tflops = step.ceiling("fp64")
    fp32_speedup = max(fp32_tflops / fp64_tflops, 1) if fp32_tflops and fp64_tflops else 1

    def edit(scenario: int) -> Edit:
        share_left = constants.LEFT_BY_FLOAT32[scenario]

        def new_us(call: Call) -> float:
            if call.family in families.MATRIX:  # the share is for a speedup of 2, so it is rescaled to this GPU's
                return call.time_us / fp32_speedup * 2 * share_left
            if fp32_speedup > _WEAK_FP64_RATIO and call.row.bytes:
                memory_us = step.memory_floor_us(call.row.bytes / 2) / step.typical_sol("bandwidth")[scenario]
                return min(call.time_us * share_left, memory_us)
            return call.time_us * share_left

        return shortened(calls, new_us)

    figures = {"wording": "float64-tensors", "first": fp64_ops[0].name}
    yield Proposal("use-float32", edit, calls, figures=figures, explains=())
