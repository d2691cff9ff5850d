"""A serving engine's layer of experts, where its op records only the tokens and the router's scores.

The weights and the choice of experts then show in the ops inside it, if only as a view or an allocation.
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

_EXPERTS = ("moe", "moe_gemm", "grouped_gemm", "routed_moe", "routed_gemm")
_EVEN = "tokens go to all experts with equal chance"
_UNSEEN = "its experts' weights appear in no recorded op; declare its work with --ops"
_MATCHED = "it quantises its activations to the type of its weights"
# These kernels widen narrow weights, and multiply in the type of the activations.
_WIDENS = re.compile(r"(?i)marlin|wna16|gptq_awq|(bf|fp)16x(bf|fp)16x|E2m1Bfloat16")


def complete(trace: Trace, calls: Calls) -> Calls:
    sites = list(calls.sites)
    for index, site in enumerate(sites):
        if site.work or not vocabulary.is_among("experts", site.label):
            continue
        ranges = trace.ranges
        first = np.flatnonzero(calls.site == index)[:1]
        is_layer = trace.per_range([name_of(text) == site.label for text in trace.texts])
        for layer in open_at(
            innermost, ranges, is_layer, Moments(trace.launches.thread[first], trace.launches.issued[first])
        ):
            if _has_listed_experts(trace, calls, layer):
                continue
            inside = (ranges.thread == ranges.thread[layer]) & (ranges.start > ranges.start[layer])
            texts = np.unique(ranges.text[inside & (ranges.end <= ranges.end[layer])])
            own, *others = (_tensors(trace, text) for text in (ranges.text[layer], *texts))
            if len(own) >= 2 and len(own[0].shape) == len(own[1].shape) == 2:
                kernels = np.unique(trace.launches.symbol[calls.site == index]).tolist()
                widens = any(_WIDENS.search(trace.symbols[kernel].name) for kernel in kernels)
                sites[index] = _site(site, own[0], own[1].shape[1], [each for part in others for each in part], widens)
    return replace(calls, sites=tuple(sites))


def _has_listed_experts(trace: Trace, calls: Calls, layer: int) -> bool:
    """Whether an op inside the layer has the experts' work already, which must not count twice."""
    ranges = trace.ranges
    launches = trace.launches
    during = (launches.issued >= ranges.start[layer]) & (launches.issued <= ranges.end[layer])
    sites = np.unique(calls.site[during & (launches.thread == ranges.thread[layer]) & ~calls.free])
    return any(calls.sites[index].work.get("op") in _EXPERTS for index in sites.tolist())


def _tensors(trace: Trace, index: int) -> list[Argument]:
    return recorded.tensors(text) if isinstance(text := trace.texts[index], FrameworkOp) else []


def _site(site: Site, states: Argument, experts: int, inside: list[Argument], widens: bool) -> Site:
    tokens, hidden = states.shape
    chosen = [
        each.shape[1] for each in inside if len(each.shape) == 2 and each.shape[0] == tokens and "int" in each.dtype
    ]
    top_k = min((size for size in chosen if 1 < size < experts), default=None)
    # The largest tensor with a matrix per expert holds the gate and up projections. Four-bit weights come in pairs.
    stacks = [each for each in inside if len(each.shape) == 3 and each.shape[0] == experts]
    stacks = [
        stack for stack in stacks if hidden in stack.shape[1:] or (stack.width == 1 and hidden / 2 in stack.shape[1:])
    ]
    if not stacks or not top_k:
        return replace(site, no_floor=_UNSEEN)
    weights = max(stacks, key=lambda each: each.elements * each.width)
    packed = hidden not in weights.shape[1:] or (weights.dtype == "uint8" and hidden / 2 in weights.shape[1:])
    keys = {"op": "routed_moe", "tokens": tokens, "top_k": top_k, "experts": experts, "hidden": hidden}
    keys |= {"inter": weights.elements * (2 if packed else 1) // (2 * experts * hidden), "dtype": states.dtype}
    wdtype = "fp4" if packed else weights.dtype
    is_narrow = wdtype in ("fp4", "fp8", "int8") and not widens
    shape = shapes.render(keys | ({"peak_class": wdtype} if is_narrow else {}) | {"wdtype": wdtype})
    return replace(Site.declared(site.label, shape), assumption=f"{_EVEN}, and {_MATCHED}" if is_narrow else _EVEN)
