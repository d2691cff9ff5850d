"""Which layout of a layer's weights the products between two attention calls are, by their times against their work."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kperf.trace.model.layouts import Layout, Slot
from kperf.trace.model.passes import EXPERTS, Call
from kperf.wording import duration, size

_SHARES = np.geomspace(0.05, 1.05, 40)  # of the speed of light, that a layer's kernels may reach
_FASTEST = 1.1  # times what the peaks allow; beyond it, a weight is too large for its kernel
_STREAMED = 0.97  # of the data sheet's bandwidth, which no kernel passes with what the cache cannot hold
_LARGE_US = 10  # a floor from which a kernel's time tells of its work
_FIXED_US = 3.0  # of a kernel's time, whatever it does
# The most by which large products of one type differ in their share of the speed of light, and the least share.
_APART = 4.0
_VENDORS_APART = 1.8
_VENDORS_LEAST = 0.3


class Peaks(NamedTuple):
    bandwidth_gbs: float
    tflops: Mapping[str, float]
    cache_bytes: int = 0


class Fitted(NamedTuple):
    """A slot, with the usual time of its calls."""

    slot: Slot
    tokens: float
    time_us: float
    kernel: str
    is_vendors: bool


class Misfit(Exception):
    """The trace refutes the config. Its text says how."""


def floors_us(slot: Slot, tokens: float, peaks: Peaks) -> tuple[float, float]:
    """Of memory, and of arithmetic."""
    tflops = peaks.tflops.get(slot.weights[0].peak_class) or peaks.tflops.get("bf16") or math.inf
    return slot.weight_bytes(tokens) / peaks.bandwidth_gbs / 1e3, slot.flops(tokens) / tflops / 1e6


def allows(layout: Layout, calls: Sequence[Call]) -> bool:
    """A kernel for experts multiplies no dense weight. Plain products serve experts only after a router."""
    if len(layout) != len(calls):
        return False
    pairs = list(zip(layout, calls, strict=True))
    has_own = any(call.part == EXPERTS for call in calls)
    is_dense = all(call.part != EXPERTS for slot, call in pairs if not slot.is_routed)
    may_be_plain = not has_own and any(slot.label == "router" for slot in layout)
    routed = ((slot, call) for slot, call in pairs if slot.is_routed)
    return is_dense and all(call.part == EXPERTS or (may_be_plain and not slot.is_whole_layer) for slot, call in routed)


def _cost(layout: Layout, times: Sequence[float], tokens: float, peaks: Peaks) -> float:
    """How badly one share of the speed of light explains these times. Experts may reach another."""
    total = 0.0
    for is_routed in {slot.is_routed for slot in layout}:
        own = [
            (max(floors_us(slot, tokens, peaks)), t)
            for slot, t in zip(layout, times, strict=True)
            if slot.is_routed == is_routed
        ]
        floors, measured = np.array(own).T
        fixed = min(_FIXED_US + 2, 0.8 * min(times))
        total += float((np.log(measured / (fixed + floors / _SHARES[:, None])) ** 2).sum(axis=1).min())
    return total


def best(
    options: Sequence[tuple[Layout, Layout]], times: Sequence[float], tokens: float, peaks: Peaks
) -> tuple[list[Slot | None], int]:
    """Each call's slot, or None where layouts that fit about as well disagree; and how many end the first layer."""
    costs = sorted(
        (_cost(after + before, times, tokens, peaks), number) for number, (after, before) in enumerate(options)
    )
    close = [sum(options[number], ()) for cost, number in costs if cost <= 1.3 * costs[0][0] + 0.02]
    return [same[0] if len(set(same)) == 1 else None for same in zip(*close, strict=True)], len(options[costs[0][1]][0])


def check(fitted: Sequence[Fitted], peaks: Peaks, is_cached: bool) -> None:
    """Raises `Misfit` unless the dense products' times can be those of their weights. Routing blurs the experts'."""
    shares: dict[tuple[str, bool, bool], list[tuple[float, Fitted]]] = {}
    for each in (each for each in fitted if not each.slot.is_routed):
        memory_us, compute_us = floors_us(each.slot, each.tokens, peaks)
        floor_us = max(0 if is_cached else memory_us, compute_us)
        uncached_us = memory_us - peaks.cache_bytes / peaks.bandwidth_gbs / 1e3
        if floor_us > _FASTEST * each.time_us or uncached_us > _STREAMED * each.time_us:
            raise Misfit(f"{_needs(each, floor_us)}, but {each.kernel} takes only {duration(each.time_us)}")
        if floor_us >= _LARGE_US or (
            each.time_us >= 10 * _LARGE_US and each.is_vendors and each.slot.label != "router"
        ):
            is_steady = each.is_vendors and memory_us > 2 * compute_us
            share = floor_us / max(each.time_us - _FIXED_US, floor_us / _FASTEST)
            shares.setdefault((each.slot.weights[0].dtype, is_steady, memory_us > compute_us), []).append((share, each))
    for (_, is_steady, _), same in shares.items():
        (least, slowest) = min(same, key=lambda e: e[0])
        (most, _) = max(same, key=lambda e: e[0])
        if most > (_VENDORS_APART if is_steady else _APART) * least or (is_steady and most < _VENDORS_LEAST):
            floor_us = max(floors_us(slowest.slot, slowest.tokens, peaks))
            raise Misfit(
                f"{_needs(slowest, floor_us)}, but {slowest.kernel} takes as much as {duration(slowest.time_us)}"
            )


def _needs(fitted: Fitted, floor_us: float) -> str:
    return f"its {fitted.slot.label} of {size(fitted.slot.weight_bytes(fitted.tokens))} needs {duration(floor_us)}"
