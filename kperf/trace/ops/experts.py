"""Derives the work of a serving engine's MoE layer, whose op records only the tokens and the router's scores.

The weights and the selected experts appear in the ops nested inside it, if only as a view or an allocation.
"""

import re
from dataclasses import replace

import numpy as np

from kperf.records import shapes
from kperf.trace import vocabulary
from kperf.trace.nesting import Moments, innermost, open_at
from kperf.trace.ops import recorded
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.ops.recorded import Argument
from kperf.trace.tables import FrameworkOp, Trace, name_of

_EXPERT_OPS = ("moe", "moe_gemm", "grouped_gemm", "routed_moe", "routed_gemm")
_SIZES_OF_NESTED_OPS = "the tensors of the ops inside it are its weights and its chosen experts"
_NO_WEIGHTS = "its experts' weights appear in no recorded op; declare its work with --ops"
_QUANTIZED_INPUT = "it quantizes its activations to the dtype of its weights"
# These kernels dequantize the weights, and run the GEMM in the dtype of the activations.
_DEQUANTIZING_KERNEL = re.compile(r"(?i)marlin|wna16|gptq_awq|(bf|fp)16x(bf|fp)16x|E2m1Bfloat16")


def complete(trace: Trace, calls: Calls) -> Calls:
    """Returns the calls with the work filled in for each MoE layer whose op does not record it."""
    sites = list(calls.sites)
    for index, site in enumerate(sites):
        if site.work or not vocabulary.is_among("experts", site.label):
            continue
        ranges = trace.ranges
        first = np.flatnonzero(calls.site == index)[:1]
        is_layer = trace.per_range([name_of(text) == site.label for text in trace.texts])
        issued = Moments(trace.launches.thread[first], trace.launches.issued[first])
        for layer in open_at(innermost, ranges, is_layer, issued):
            if _has_listed_experts(trace, calls, layer):
                continue
            inside = (ranges.thread == ranges.thread[layer]) & (ranges.start > ranges.start[layer])
            texts = np.unique(ranges.text[inside & (ranges.end <= ranges.end[layer])])
            arguments = _tensors(trace, ranges.text[layer])
            if len(arguments) >= 2 and len(arguments[0].shape) == len(arguments[1].shape) == 2:
                kernels = np.unique(trace.launches.symbol[calls.site == index]).tolist()
                dequantizes = any(_DEQUANTIZING_KERNEL.search(trace.symbols[kernel].name) for kernel in kernels)
                states, scores = arguments[:2]
                nested = [tensor for text in texts for tensor in _tensors(trace, text)]
                sites[index] = _site(site, states, scores.shape[1], nested, dequantizes)
    return replace(calls, sites=tuple(sites))


def _has_listed_experts(trace: Trace, calls: Calls, layer: int) -> bool:
    """Returns whether an op inside the layer already has the experts' work, which must not be counted twice."""
    ranges = trace.ranges
    launches = trace.launches
    during = (launches.issued >= ranges.start[layer]) & (launches.issued <= ranges.end[layer])
    sites = np.unique(calls.site[during & (launches.thread == ranges.thread[layer]) & ~calls.free])
    return any(calls.sites[index].work.get("op") in _EXPERT_OPS for index in sites.tolist())


def _tensors(trace: Trace, index: int) -> list[Argument]:
    return recorded.tensors(text) if isinstance(text := trace.texts[index], FrameworkOp) else []


def _site(site: Site, states: Argument, experts: int, nested: list[Argument], dequantizes: bool) -> Site:
    """Returns the site of an MoE layer, with its sizes taken from the tensors of its nested ops."""
    tokens, hidden = states.shape
    index_widths = [
        tensor.shape[1]
        for tensor in nested
        if len(tensor.shape) == 2 and tensor.shape[0] == tokens and "int" in tensor.dtype
    ]
    top_k = min((size for size in index_widths if 1 < size < experts), default=None)
    # The largest tensor with a matrix per expert holds the gate and up projections. 4-bit weights are packed in pairs.
    stacks = [tensor for tensor in nested if len(tensor.shape) == 3 and tensor.shape[0] == experts]
    stacks = [
        stack for stack in stacks if hidden in stack.shape[1:] or (stack.width == 1 and hidden / 2 in stack.shape[1:])
    ]
    if not stacks or not top_k:
        return replace(site, no_floor=_NO_WEIGHTS)
    weights = max(stacks, key=lambda stack: stack.elements * stack.width)
    packed = hidden not in weights.shape[1:] or (weights.dtype == "uint8" and hidden / 2 in weights.shape[1:])
    keys = {"op": "routed_moe", "tokens": tokens, "top_k": top_k, "experts": experts, "hidden": hidden}
    keys |= {"inter": weights.elements * (2 if packed else 1) // (2 * experts * hidden), "dtype": states.dtype}
    wdtype = "fp4" if packed else weights.dtype
    quantizes_input = wdtype in ("fp4", "fp8", "int8") and not dequantizes
    shape = shapes.render(keys | ({"peak_class": wdtype} if quantizes_input else {}) | {"wdtype": wdtype})
    assumption = f"{_SIZES_OF_NESTED_OPS}, and {_QUANTIZED_INPUT}" if quantizes_input else _SIZES_OF_NESTED_OPS
    return replace(Site.declared(site.label, shape), assumption=assumption)
