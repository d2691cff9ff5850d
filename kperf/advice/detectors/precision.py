"""Detects a library's fp32 GEMMs and convolutions on a GPU whose tensor cores are several times as fast."""

import re
from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.detectors import attention, tune
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, Call, total_us
from kperf.records import Estimate, families, names
from kperf.records.steps import PYTORCH_STACKS
from kperf.replay.edits import Edit, together

_FP32_KERNEL = r"(?i)sgemm|f32f32_f32f32|simt|^Cijk_\w{9}_S_?B_"  # as cuBLAS, CUTLASS and rocBLAS name them
_TF32_KERNEL = r"(?i)tf32|tensorop_s1688gemm"
# Under autocast, these ops take a GEMM's output in the precision in which it comes.
_FOLLOWING_OPS = r"batch_norm|relu|threshold|gelu|silu|hardswish|hardtanh|pool|dropout"
_MIN_PEAK_RATIO = 1.5  # a lower precision must have this multiple of the fp32 peak to be worth a finding
_MIN_FP32_SHARE = 0.2  # of the time of the fp32 and TF32 calls together; below it, TF32 is taken to be allowed already
_TF32_ALIGNMENT = 4  # elements in 16 bytes
_HALF_ALIGNMENT = 8
# For a call with no shapes: how much longer it takes in 16 bits than the ratio of the two peaks suggests.
_SLOWDOWN_WITHOUT_SHAPES = Estimate(1.6, 1.2, 0.8)
_CAST_TRAFFIC = Estimate(1.0, 0.6, 0.0)  # that autocast's casts add, as a multiple of the op's own bytes


def _precision(call: Call) -> str | None:
    if call.row.flops and call.row.peak_class:
        return call.row.peak_class
    if call.has_kernel(_TF32_KERNEL):
        return "tf32"
    return "fp32" if call.has_kernel(_FP32_KERNEL) else None


def _follows_library_switches(step: AnalysedStep, call: Call) -> bool:
    return tune.is_library_kernel(call.row, step.stack) or any(map(names.is_vendor_kernel, call.kernels))


def _is_unaligned(call: Call, multiple: int) -> bool:
    # A gradient's operands are transposed, so M matters there too.
    sizes = [call.row.number(key) for key in ("MNK" if call.is_backward else "NK")]
    return call.row.op == "gemm" and any(size % multiple and size > multiple for size in sizes)


def _other_bottleneck_us(call: Call) -> float:
    """Returns the part of a very slow call's time that is not arithmetic, and that a higher peak does not shorten."""
    if call.row.compute_floor_us is None:
        return 0.0
    return call.time_us - call.row.compute_floor_us / constants.MIN_COMPUTE_BOUND_SOL


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    fp32_tflops = step.ceiling("fp32")
    if not fp32_tflops:
        return
    tf32_tflops = step.ceiling("tf32")
    half_tflops = step.ceiling("bf16")
    calls = [
        call
        for call in step.of_family(*families.MATRIX)
        if _precision(call) in ("fp32", "tf32") and _follows_library_switches(step, call)
    ]
    # Allowing TF32 does not affect fused attention kernels.
    fp32_calls = [call for call in calls if _precision(call) == "fp32" and call.family != families.ATTENTION]
    has_much_fp32 = total_us(fp32_calls) > _MIN_FP32_SHARE * total_us(calls)
    if has_much_fp32 and tf32_tflops and tf32_tflops >= _MIN_PEAK_RATIO * fp32_tflops:
        # PyTorch has one switch for GEMMs and another for convolutions.
        for family in (families.GEMM, families.CONVOLUTION):
            if family_calls := [call for call in fp32_calls if call.family == family]:
                yield _allow_tf32(step, family_calls, fp32_tflops, tf32_tflops)
        if step.stack not in PYTORCH_STACKS:  # elsewhere, mixed precision takes more than a switch, so TF32 comes first
            return
    if step.is_kernel_benchmark and step.stack not in PYTORCH_STACKS:  # its types are the subject, or a reference's
        return
    if calls and half_tflops and half_tflops >= _MIN_PEAK_RATIO * fp32_tflops:
        yield _autocast(step, calls, half_tflops)


def _tf32_sol(step: AnalysedStep, call: Call) -> Estimate:
    if _is_unaligned(call, _TF32_ALIGNMENT):
        return step.typical_sol("unaligned_product")
    may_be_gradient = step.is_training and not call.enclosing  # without ranges, any GEMM may be a gradient
    return step.typical_sol("tf32_gradient" if call.is_backward or may_be_gradient else "tf32_product")


def _allow_tf32(step: AnalysedStep, calls: list[Call], fp32_tflops: float, tf32_tflops: float) -> Proposal:
    def edit(scenario: int) -> Edit:
        def new_us(call: Call) -> float:
            flops = call.row.flops or call.time_us * 1e6 * fp32_tflops * step.typical_sol("fp32_product").likely
            compute_us = flops / tf32_tflops / 1e6 / _tf32_sol(step, call)[scenario]
            memory_us = step.memory_floor_us(call.row.bytes) / step.typical_sol("bandwidth")[scenario]
            return max(compute_us, memory_us, _other_bottleneck_us(call))

        return shortened(calls, new_us)

    figures = {"tf32": tf32_tflops, "fp32": fp32_tflops}
    return Proposal("allow-tf32", edit, calls, target={"family": calls[0].family}, figures=figures)


def _following_calls(step: AnalysedStep) -> list[Call]:
    """Returns the other calls that autocast moves to 16 bits. A residual stream that a layer norm reads stays fp32."""
    has_fp32_residual = any(re.search("layer_norm|rms_norm|rsqrt", call.row.label) for call in step.calls)
    pattern = _FOLLOWING_OPS if has_fp32_residual else f"{_FOLLOWING_OPS}|aten::(add|mul)_?$"
    return [
        call
        for call in step.calls
        if re.search(pattern, call.row.label) and "16" not in call.row.shape.rpartition(":")[2]
    ]


def _autocast(step: AnalysedStep, calls: list[Call], half_tflops: float) -> Proposal:
    sol_by_family = {
        families.GEMM: step.typical_sol("product"),
        families.CONVOLUTION: step.typical_sol("convolution"),
        families.ATTENTION: step.typical_sol("attention"),
    }
    following_calls = _following_calls(step)
    # In 16 bits, PyTorch has fused kernels for more kinds of attention.
    math_attention = [proposal for proposal in attention.detect(step) if proposal.figures["fell_back"]]

    def edit(scenario: int) -> Edit:
        def new_us(call: Call) -> float:
            row = call.row
            if not row.flops or not row.bytes:
                current_tflops = step.ceiling(_precision(call) or "") or half_tflops
                return call.time_us * current_tflops / half_tflops * _SLOWDOWN_WITHOUT_SHAPES[scenario]
            is_unaligned = _is_unaligned(call, _HALF_ALIGNMENT)
            sol = step.typical_sol("unaligned_product") if is_unaligned else sol_by_family[call.family]
            compute_us = row.flops / half_tflops / 1e6 / sol[scenario]
            memory_us = step.memory_floor_us(row.bytes / 2) / step.typical_sol("bandwidth")[scenario]
            return max(compute_us, memory_us, _other_bottleneck_us(call) / 2)

        faster_followers = shortened(following_calls, lambda call: call.time_us * constants.LEFT_IN_16_BITS[scenario])
        attention_edits = [proposal.edit(scenario) for proposal in math_attention]
        attention_launches = {index for attention_edit in attention_edits for index in attention_edit.durations}
        # Autocast reads each fp32 operand once more, to write it at half the size. Gradients reuse those copies.
        casts_us = {
            min(call.launches): step.memory_floor_us(call.row.bytes) * _CAST_TRAFFIC[scenario]
            for call in calls
            if call.row.flops
            and call.row.bytes
            and not call.is_backward
            and min(call.launches) not in attention_launches
        }
        host_calls = (step.sample.launches[min(call.launches)].host_call for call in calls)
        casts = Edit(added=casts_us, host=dict.fromkeys(host_calls, constants.AUTOCAST_HOST_FACTOR[scenario]))
        return together([shortened(calls, new_us), faster_followers, *attention_edits, casts])

    figures = {"half": half_tflops, "has_bf16": step.profile is not None and "bf16" in step.profile.ceilings}
    return Proposal("autocast", edit, calls, figures=figures, explains=())
