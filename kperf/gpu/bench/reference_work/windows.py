"""Convolutions and pooling. Taps that fall on padding cost nothing, and inputs that a stride skips are not read."""

import math
from typing import Any, NamedTuple

import numpy as np

from kperf.gpu.bench.reference_work import masks
from kperf.gpu.bench.reference_work.masks import Mask
from kperf.gpu.bench.reference_work.steps import PARTLY_USED, Demand, Step, View

DIRECT_METHOD = "no Winograd or FFT convolution saves FLOPs"


class _Reach(NamedTuple):
    """What the needed outputs take, along the spatial axes."""

    pairs: int  # of an output position and a tap that meets an input position
    inputs: Mask
    taps: Mask
    overlaps: bool  # neighbouring windows share inputs, which fast algorithms exploit


def _per_axis(value: Any, ndim: int, default: Any) -> list[int]:
    values = value or default
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * ndim if len(values) == 1 else values


def _reach(step: Step, source: View, result_shape: tuple[int, ...], kernel: list[int], needed: Mask) -> _Reach:
    ndim = len(kernel)
    strides = _per_axis(step["stride"], ndim, kernel)
    paddings = _per_axis(step["padding"], ndim, 0)
    dilations = _per_axis(step["dilation"], ndim, 1)
    pairs = 1
    inputs = source.whole
    taps = source.whole
    for axis, size, stride, padding, dilation in zip(
        range(source.ndim - ndim, source.ndim), kernel, strides, paddings, dilations, strict=True
    ):
        outputs = masks.projection(needed, axis, result_shape[axis])
        is_read = masks.blank([source.shape[axis]])
        # A transposed convolution is the plain one with its input and output exchanged.
        coarse, fine = (is_read, outputs) if _is_transposed(step) else (outputs, is_read)
        pairs_by_tap = []
        for tap in range(size):
            shift = tap * dilation - padding
            first = max(0, -(shift // stride))
            met = fine[first * stride + shift :: stride][: max(0, len(coarse) - first)]
            meeting = coarse[first : first + len(met)]
            read, wanted = (meeting, met) if _is_transposed(step) else (met, meeting)
            read |= wanted
            pairs_by_tap.append(int(np.count_nonzero(wanted)))
        pairs *= sum(pairs_by_tap)
        inputs = masks.both(inputs, masks.along(is_read, axis, source.ndim))
        taps = masks.both(taps, masks.along(np.array(pairs_by_tap) > 0, axis, source.ndim))
    return _Reach(pairs, inputs, taps, any(size > stride for size, stride in zip(kernel, strides, strict=True)))


def _is_transposed(step: Step) -> bool:
    return bool(step["transposed"]) or step.name.endswith("_transpose")


def _assumption(step: Step, needed: Mask) -> str | None:
    """The needed outputs are taken axis by axis, which is exact if they form a box."""
    box = math.prod(int(masks.projection(needed, axis, size).sum()) for axis, size in enumerate(needed.shape))
    return PARTLY_USED.format(op=step.op) if box > np.count_nonzero(needed) else None


def pooling(step: Step, needed: Mask) -> Demand:
    source: View = step["self"]
    ndim = 3 if "3d" in step.name else 2
    kernel = _per_axis(step["kernel_size"], ndim, None)
    reach = _reach(step, source, step.result.shape, kernel, needed)
    read = masks.both(reach.inputs, masks.any_along(needed, range(-ndim, 0)))
    return Demand([(source, read)], masks.count(read, source.shape), assumption=_assumption(step, needed))


def convolution(step: Step, needed: Mask) -> Demand:
    source: View = step["input"] or step["self"]
    demand = _convolution(step, source, step.result.shape, needed)
    if bias := step["bias"]:
        demand.reads.append((bias, masks.compact(masks.projection(needed, 1, bias.numel))))
    return demand


def convolution_backward(step: Step, needs: list[Mask]) -> Demand:
    """Each of the gradients of the input and of the weight takes the multiply-adds of the forward pass."""
    gradient: View = step["grad_output"]
    demand = _convolution(step, step["input"], gradient.shape, gradient.whole)
    source_read, weight_read = demand.reads
    factors = [read for read, needed in zip((weight_read, source_read), needs, strict=False) if needed.any()]
    demand.reads = [(gradient, gradient.whole), *factors]
    demand.flops *= len(factors)
    if any(needed.any() and not needed.all() for needed in needs):
        demand.assumption = PARTLY_USED.format(op=step.op)
    return demand


def _convolution(step: Step, source: View, result_shape: tuple[int, ...], needed: Mask) -> Demand:
    weight: View = step["weight"]
    groups = step["groups"]
    reach = _reach(step, source, result_shape, list(weight.shape[2:]), needed)
    samples = masks.projection(needed, 0, result_shape[0])
    channels = masks.projection(needed, 1, result_shape[1])
    group_inputs = source.shape[1] // groups
    source_channels = np.repeat(channels.reshape(groups, -1).any(axis=1), group_inputs)
    source_read = masks.both(masks.along(samples, 0, source.ndim), masks.along(source_channels, 1, source.ndim))
    if _is_transposed(step):
        filters = np.repeat(channels.reshape(groups, -1), group_inputs, axis=0)
        weight_read = masks.compact(filters.reshape(filters.shape + (1,) * (weight.ndim - 2)))
    else:
        weight_read = masks.along(channels, 0, weight.ndim)
    reads = [(source, masks.both(source_read, reach.inputs)), (weight, masks.both(weight_read, reach.taps))]
    flops = 2 * int(samples.sum()) * int(channels.sum()) * group_inputs * reach.pairs
    assumption = _assumption(step, needed) or (DIRECT_METHOD if reach.overlaps else None)
    return Demand(reads, flops, is_matrix=True, assumption=assumption)
