"""Derives the work of the kernels that `torch.compile` generates.

Their ops record which tensors are passed, but not how much of each is used.
"""

import math
import re

import numpy as np

from kperf.records import dtypes, names, shapes
from kperf.trace.arrays import factorize
from kperf.trace.nesting import Moments, innermost, open_at
from kperf.trace.ops import recorded
from kperf.trace.ops.calls import Calls, Site, leaders
from kperf.trace.ops.recorded import Argument
from kperf.trace.tables import NONE, FrameworkOp, Ints, Trace

_ASSUMES_ONE_PASS = "it reads or writes each of its tensors once, but no more elements than it iterates over"
_ASSUMES_IN_PLACE = "it reads and writes its first tensor, and reads any others once"
_ASSUMES_COUNT_IS_RIGHT = "Inductor's own count of its bytes and FLOPs is right"
_NO_FLOPS = "the FLOPs of this template are not recorded; set torch._inductor.config.benchmark_kernel = True"
_NO_SHAPES = "no shapes were recorded; profile with record_shapes=True"
_MAX_UNROLLED_REDUCTION = 16  # Inductor turns reductions up to about this size into pointwise kernels
# Words in the names of ops that compute each element from the same element of an input. Any other op may be a fill.
_ELEMENTWISE_WORD = re.compile(
    "add|sub|rsub|mul|div|neg|abs|pow|r?sqrt|reciprocal|exp|log|sin|cos|erf|tanh|sigmoid|clamp|"
    "relu|gelu|silu|elu|mish|softplus|hard(tanh|swish|sigmoid)|addmm|convolution|norm|softmax"
)
_NEUTRAL_WORD = re.compile(
    r"\d*|unsafe|view|unsqueeze|squeeze|leaky|min|max|native|batch|legit|no|training|prepare|online"
)


def claim(trace: Trace, lane: Ints, issued: Moments, calls: Calls) -> Calls:
    """Returns the calls with a site for each Inductor kernel that was launched outside a graph."""
    is_generated = [isinstance(text, FrameworkOp) and bool(names.GENERATED.match(text.name)) for text in trace.texts]
    if not any(is_generated):
        return calls
    op_range = open_at(innermost, trace.ranges, trace.per_range(is_generated), issued)
    rows = np.flatnonzero((op_range != NONE) & calls.free & (trace.launches.replay == NONE))
    which, used = factorize(trace.ranges.text[op_range[rows]])
    sites = [_site(text) for index in used.tolist() if isinstance(text := trace.texts[index], FrameworkOp)]
    return calls.claim(rows, sites, which, leaders(rows, lane[rows], op_range[rows]))


def _site(op: FrameworkOp) -> Site:
    label = names.generated_label(op.name)
    tensors = recorded.tensors(op)
    if not tensors and not op.counted:
        return Site(label, "", no_floor=_NO_SHAPES, distinct_by=op.name)
    kind = op.name.split("_")[1]
    size = _loop_size(kind, tensors, recorded.integers(op))
    read_and_written = tensors[:1] if _is_in_place(op.name, tensors, size) else []
    moved, flops = op.counted or (
        sum(_elements_used(op.name, tensor, size) * tensor.width for tensor in tensors + read_and_written),
        0,
    )
    keys: dict[str, object] = {"op": "generated", "n": size, "bytes": round(moved)}
    if kind == "tem" and tensors:
        if not (flops := flops or _gemm_flops(op.name, tensors)):
            return Site(label, shapes.render({"inputs": [tensor.shape for tensor in tensors]}), no_floor=_NO_FLOPS)
        # The trace does not say whether an fp32 GEMM used TF32, so the faster of the two sets the floor.
        lowest_precision = min(tensors[:3], key=lambda tensor: (tensor.elements < 2, tensor.width)).dtype
        keys |= {
            "flops": round(flops),
            "peak_class": dtypes.DTYPES[lowest_precision].peak_class.replace("fp32", "tf32"),
        }
        if "flex_" in op.name:
            keys = {"op": "flex_attention", "peak_class": keys["peak_class"]}
            query_bytes = round(tensors[0].elements * tensors[0].width)
            keys |= {"query_bytes": query_bytes, "dense_bytes": round(moved), "dense_flops": round(flops)}
    shape = shapes.render({key: value for key, value in keys.items() if value is not None})
    if op.counted:
        assumption = _ASSUMES_COUNT_IS_RIGHT
    elif read_and_written:
        assumption = _ASSUMES_IN_PLACE
    else:
        assumption = _ASSUMES_ONE_PASS
    return Site(label, shape, work=shapes.parse(shape), assumption=assumption, distinct_by=op.name)


def _is_in_place(name: str, tensors: list[Argument], size: int | None) -> bool:
    """Returns whether the kernel updates its first tensor in place.

    Inductor passes outputs last. So if only the first tensor is as large as the loop, it is both input and output.
    """
    if not tensors or tensors[0].elements != size:
        return False
    _, kind, *words = name.replace("_fused", "").replace("_to_copy", "").split("_")
    # The output of a reduction may be any of the smaller tensors.
    if any(kind != "poi" or tensor.elements >= tensors[0].elements for tensor in tensors[1:]):
        return False
    ops = [word for word in words if not _NEUTRAL_WORD.fullmatch(word)]
    return bool(ops) and all(map(_ELEMENTWISE_WORD.fullmatch, ops))


def _loop_size(kind: str, tensors: list[Argument], numbers: list[int]) -> int | None:
    """Returns the size of the kernel's loop. Its last one to three arguments are the loop's axes."""
    if kind in ("tem", "for") or not numbers:
        return None
    min_axes = 1 if kind == "poi" else 2
    products = [math.prod(numbers[-axes:]) for axes in range(min_axes, 4)]
    return max((size for size in products if any(size == tensor.elements for tensor in tensors)), default=products[0])


def _elements_used(name: str, tensor: Argument, size: int | None) -> int:
    """Returns how many of the tensor's elements the kernel accesses.

    A tensor larger than the loop is sliced or gathered from, unless the kernel reduces a few elements per output.
    """
    if not size or tensor.elements <= size:
        return tensor.elements
    reduces = re.search("_(sum|mean|amax|(avg|max)_pool)", name) and not re.search("slice|select|split|index", name)
    return tensor.elements if reduces and tensor.elements <= _MAX_UNROLLED_REDUCTION * size else size


def _gemm_flops(name: str, tensors: list[Argument]) -> int:
    """Returns the FLOPs of a GEMM template, or 0. Its operands share an axis, and give the size of the last tensor."""
    if not re.search(r"_(add|b|badd|badb|int_|scaled_)?mm(_|$)", name):
        return 0
    result = tensors[-1].elements
    for index, left in enumerate(tensors[:-1]):
        for right in tensors[index + 1 : -1]:
            batch = left.shape[0] if "bmm" in name and len(left.shape) == 3 else 1
            inner = left.shape[-1] if len(left.shape) > 1 else 0
            if inner in right.shape[-2:] and inner and left.elements * right.elements == result * batch * inner**2:
                return 2 * result * inner
    return 0
