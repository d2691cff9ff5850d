"""Picks the layout of a layer's weights that best explains the times of the GEMMs between two attention calls."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kperf.trace.model.layouts import Layout, Slot
from kperf.trace.model.passes import EXPERTS, Call
from kperf.wording import duration, size

_SOL_CANDIDATES = np.geomspace(0.05, 1.05, 40)  # fractions of SOL that a layer's kernels may reach
_MAX_SOL = 1.1  # a kernel that seems faster than this cannot have so large a weight
_MAX_DRAM_SOL = 0.97  # no kernel streams uncached data faster than this share of the data sheet's bandwidth
_LARGE_US = 10  # from this floor up, a kernel's time reflects its work
_OVERHEAD_US = 3.0  # the part of a kernel's time that does not depend on its work
# When fitting a layout, the overhead is the smaller of this time and this share of the shortest call.
_MAX_FIT_OVERHEAD_US = 5.0
_MAX_FIT_OVERHEAD_SHARE = 0.8
# Layouts fit about equally well if their costs are within this ratio and margin.
_TIE_RATIO = 1.3
_TIE_MARGIN = 0.02
# Large GEMMs of one dtype differ in their SOL by at most this ratio.
_MAX_SOL_RATIO = 4.0
# A vendor library's memory-bound GEMMs are more uniform than that, and the best of them reaches a minimum SOL.
_MAX_VENDOR_SOL_RATIO = 1.8
_MIN_VENDOR_SOL = 0.3


class Peaks(NamedTuple):
    bandwidth_gbs: float
    tflops: Mapping[str, float]
    cache_bytes: int = 0


class Fitted(NamedTuple):
    """A slot with the median time of its calls."""

    slot: Slot
    tokens: float
    time_us: float
    kernel: str
    is_vendor_kernel: bool


class Misfit(Exception):
    """Raised when the trace contradicts the config. The message says how."""


def floors_us(slot: Slot, tokens: float, peaks: Peaks) -> tuple[float, float]:
    """Returns the slot's memory floor and its compute floor."""
    tflops = peaks.tflops.get(slot.weights[0].peak_class) or peaks.tflops.get("bf16") or math.inf
    return slot.weight_bytes(tokens) / peaks.bandwidth_gbs / 1e3, slot.flops(tokens) / tflops / 1e6


def allows(layout: Layout, calls: Sequence[Call]) -> bool:
    """Returns whether the calls can have this layout.

    An MoE kernel never multiplies a dense weight, and plain GEMMs serve experts only after a router.
    """
    if len(layout) != len(calls):
        return False
    pairs = list(zip(layout, calls, strict=True))
    has_moe_kernel = any(call.part == EXPERTS for call in calls)
    is_dense = all(call.part != EXPERTS for slot, call in pairs if not slot.is_routed)
    may_be_plain = not has_moe_kernel and any(slot.label == "router" for slot in layout)
    routed = ((slot, call) for slot, call in pairs if slot.is_routed)
    return is_dense and all(call.part == EXPERTS or (may_be_plain and not slot.is_whole_layer) for slot, call in routed)


def _cost(layout: Layout, times: Sequence[float], tokens: float, peaks: Peaks) -> float:
    """Returns how badly a single SOL explains these times. The experts may have a different SOL from the rest."""
    total = 0.0
    for is_routed in {slot.is_routed for slot in layout}:
        pairs = [
            (max(floors_us(slot, tokens, peaks)), time_us)
            for slot, time_us in zip(layout, times, strict=True)
            if slot.is_routed == is_routed
        ]
        floors, measured = np.array(pairs).T
        overhead_us = min(_MAX_FIT_OVERHEAD_US, _MAX_FIT_OVERHEAD_SHARE * min(times))
        total += float((np.log(measured / (overhead_us + floors / _SOL_CANDIDATES[:, None])) ** 2).sum(axis=1).min())
    return total


def best(
    options: Sequence[tuple[Layout, Layout]], times: Sequence[float], tokens: float, peaks: Peaks
) -> tuple[list[Slot | None], int]:
    """Returns each call's slot, and how many of the calls belong to the first of the two layers.

    A slot is None if layouts that fit about equally well disagree on it.
    """
    costs = sorted(
        (_cost(after + before, times, tokens, peaks), number) for number, (after, before) in enumerate(options)
    )
    best_cost, best_number = costs[0]
    tied = [sum(options[number], ()) for cost, number in costs if cost <= _TIE_RATIO * best_cost + _TIE_MARGIN]
    slots = [choices[0] if len(set(choices)) == 1 else None for choices in zip(*tied, strict=True)]
    return slots, len(options[best_number][0])


def check(fitted: Sequence[Fitted], peaks: Peaks, is_cached: bool) -> None:
    """Raises `Misfit` if the dense GEMMs' times contradict their weights. Expert GEMMs vary too much with routing."""
    sols: dict[tuple[str, bool, bool], list[tuple[float, Fitted]]] = {}
    for gemm in fitted:
        if gemm.slot.is_routed:
            continue
        memory_us, compute_us = floors_us(gemm.slot, gemm.tokens, peaks)
        floor_us = max(0 if is_cached else memory_us, compute_us)
        uncached_us = memory_us - peaks.cache_bytes / peaks.bandwidth_gbs / 1e3
        if floor_us > _MAX_SOL * gemm.time_us or uncached_us > _MAX_DRAM_SOL * gemm.time_us:
            raise Misfit(f"{_needs(gemm, floor_us)}, but `{gemm.kernel}` takes only {duration(gemm.time_us)}")
        is_long_vendor_call = gemm.time_us >= 10 * _LARGE_US and gemm.is_vendor_kernel and gemm.slot.label != "router"
        if floor_us >= _LARGE_US or is_long_vendor_call:
            is_uniform = gemm.is_vendor_kernel and memory_us > 2 * compute_us
            sol = floor_us / max(gemm.time_us - _OVERHEAD_US, floor_us / _MAX_SOL)
            key = gemm.slot.weights[0].dtype, is_uniform, memory_us > compute_us
            sols.setdefault(key, []).append((sol, gemm))
    for (_, is_uniform, _), comparable in sols.items():
        min_sol, slowest = min(comparable, key=lambda pair: pair[0])
        max_sol = max(sol for sol, _ in comparable)
        max_ratio = _MAX_VENDOR_SOL_RATIO if is_uniform else _MAX_SOL_RATIO
        if max_sol > max_ratio * min_sol or (is_uniform and max_sol < _MIN_VENDOR_SOL):
            floor_us = max(floors_us(slowest.slot, slowest.tokens, peaks))
            took = duration(slowest.time_us)
            raise Misfit(f"{_needs(slowest, floor_us)}, but `{slowest.kernel}` takes as much as {took}")


def _needs(fitted: Fitted, floor_us: float) -> str:
    return f"its {fitted.slot.label} of {size(fitted.slot.weight_bytes(fitted.tokens))} needs {duration(floor_us)}"
