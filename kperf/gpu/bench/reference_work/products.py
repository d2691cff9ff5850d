"""Counts the multiply-adds of matmuls and attention, without those that a mask or an unused result makes needless."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kperf.gpu.bench.reference_work import kinds, masks
from kperf.gpu.bench.reference_work.formulas import Formulas
from kperf.gpu.bench.reference_work.forward import UNKNOWN_MASK
from kperf.gpu.bench.reference_work.masks import Mask, TooLarge
from kperf.gpu.bench.reference_work.steps import PARTLY_USED, Demand, Step, View

_MAX_BLOCKS = 256  # multiplying two masks costs a matmul on the host, so a longer axis is cut into blocks


def matmul(step: Step, needed: Mask) -> Demand:
    names = kinds.MATMULS[step.name]
    left: View = step[names[0]]
    right: View = step[names[1]]
    reads = [
        (view, masks.unbroadcast(needed, view.shape) if name == "self" else view.whole)
        for name, view in step.operands()
        if name not in names and (name != "self" or step["beta"])
    ]
    if "result" in step.skipped:
        needed = masks.both(needed, ~step.skipped["result"])
    left_nonzero = ~step.skipped.get(names[0], masks.nothing(left.ndim))
    right_nonzero = ~step.skipped.get(names[1], masks.nothing(right.ndim))
    is_vector = right.ndim == 1
    if is_vector:
        needed = needed[:, None]
        right_nonzero = right_nonzero[:, None]
    needed = masks.with_ndim(needed, left.ndim)
    columns = 1 if is_vector else right.shape[-1]

    left_uses = _uses(needed, right_nonzero.swapaxes(-1, -2), columns) * left_nonzero
    right_uses = _uses(left_nonzero.swapaxes(-1, -2), needed, left.shape[-2]) * right_nonzero
    right_read = right_uses > 0
    reads += [(left, left_uses > 0), (right, right_read[:, 0] if is_vector else right_read)]
    multiply_adds = int(left_uses.sum(dtype=np.int64)) * left.numel // max(left_uses.size, 1)
    multiply_adds //= _repeats(left, right)
    values_per_element = 2 if left.dtype == "fp4" else 1
    return Demand(reads, 2 * multiply_adds * values_per_element, is_matrix=True)


def _repeats(left: View, right: View) -> int:
    """Returns the factor that expanded operands save: equal rows give equal results, and equal terms factor out."""
    if right.ndim == 1:
        return 1
    *_, row_stride, left_inner_stride, _ = left.layout.strides
    *_, right_inner_stride, column_stride, _ = right.layout.strides
    axes = (
        (left.shape[-2], row_stride),
        (left.shape[-1], left_inner_stride and right_inner_stride),
        (right.shape[-1], column_stride),
    )
    return math.prod(size for size, stride in axes if size and not stride)


def _uses(first: Mask, second: Mask, inner_size: int) -> NDArray[Any]:
    """Returns the matrix product of two masks, or slightly less."""
    masks.check_size((*np.broadcast_shapes(first.shape[:-2], second.shape[:-2]), first.shape[-2], second.shape[-1]))
    if first.shape[-1] == 1 or second.shape[-2] == 1:
        repeats = inner_size // max(first.shape[-1], second.shape[-2])
        row_counts = first.sum(axis=-1, keepdims=True, dtype=np.int32)
        return np.asarray(row_counts * second.sum(axis=-2, keepdims=True, dtype=np.int32) * repeats)
    is_small = min(first.shape[-2], second.shape[-1]) <= _MAX_BLOCKS
    block = 1 if is_small else math.ceil(inner_size / _MAX_BLOCKS)
    starts = np.arange(0, inner_size, block)
    counts = np.add.reduceat(first, starts, axis=-1, dtype=np.float32)
    is_whole_block = np.logical_and.reduceat(second, starts, axis=-2)
    return np.asarray(counts @ is_whole_block.astype(np.float32), dtype=np.int32)


def attention(step: Step, needs: list[Mask], formulas: Formulas) -> Demand:
    """It serves every backend of `scaled_dot_product_attention`, whose tensors are [batch, heads, length, dim]."""
    query: View = step["query"]
    key: View = step["key"]
    value: View = step["value"]
    bias: View | None = step["attn_bias"] or step["attn_mask"]
    is_backward = "backward" in step.name
    q_len = query.shape[-2]
    # FlashAttention's causal mask ends at the bottom right. The others start at the top left.
    is_bottom_right = "flash" in step.name and "cpu" not in step.name
    kv_len = min(q_len, key.shape[-2]) if step["is_causal"] and not is_bottom_right else key.shape[-2]
    scores_shape = (*query.shape[:-1], key.shape[-2])
    declaration = {
        "op": "attention_backward" if is_backward else "attention",
        "heads": math.prod(query.shape[:-2]),
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": query.shape[-1],
        "v_head_dim": value.shape[-1],
        "dtype": query.dtype,
    }

    def flops(**keys: int) -> int:
        return formulas.library.work({name: str(size) for name, size in (declaration | keys).items()}).flops or 0

    is_output_needed = not is_backward and needs[0].any()
    scores = masks.any_along(needs[0], [-1]) if is_output_needed else masks.everything(query.ndim)
    assumption = UNKNOWN_MASK if bias and bias not in step.values else None
    if bias in step.values:
        scores = masks.both(scores, step.values[bias])
    total = flops(causal=int(bool(step["is_causal"])))
    if not scores.all():
        try:
            if step["is_causal"]:
                diagonal = key.shape[-2] - q_len if is_bottom_right else 0
                scores = masks.both(scores, masks.triangle(q_len, key.shape[-2], diagonal))
            total = flops(heads=1, q_len=1, kv_len=1) * masks.count(scores, scores_shape)
        except TooLarge:
            assumption = PARTLY_USED.format(op=step.op)
    if is_backward:
        # The formula recomputes the scores, which a call that also runs the forward pass could keep.
        total -= total * query.shape[-1] // (3 * query.shape[-1] + 2 * value.shape[-1])
        if not all(needed.any() for needed in needs[:3]):
            assumption = PARTLY_USED.format(op=step.op)

    keys_read = masks.any_along(scores, [-2]).swapaxes(-1, -2)
    if key.shape[:-2] != query.shape[:-2]:  # several heads share a key
        keys_read = masks.any_along(keys_read, [-3])
    keys_read = keys_read & masks.along(np.arange(key.shape[-2]) < kv_len, -2, key.ndim)
    parts = {"query": masks.any_along(scores, [-1]), "key": keys_read, "value": keys_read}
    reads = [
        (view, masks.unbroadcast(scores, view.shape) if view == bias else parts.get(name, view.whole))
        for name, view in step.operands()
        if not name.startswith(("philox", "cum_seq"))
    ]
    return Demand(reads, total, is_matrix=True, assumption=assumption)


def triangular_solve(step: Step, needs: list[Mask]) -> Demand:
    """Each right-hand side meets one half of the matrix, which is all that is read of it."""
    matrix: View = step["self"]
    sides: View = step["B"]
    size = matrix.shape[-1]
    diagonal = -1 if step["unitriangular"] else 0
    half = masks.triangle(size, size, diagonal)
    reads = [(matrix, masks.with_ndim(half.T if step["upper"] else half, matrix.ndim)), (sides, sides.whole)]
    assumption = None if needs[0].all() else PARTLY_USED.format(op=step.op)
    return Demand(reads, step.result.numel * max(0, size - 1), is_matrix=True, assumption=assumption)


def recurrent_layer(step: Step, needs: list[Mask]) -> Demand:
    """oneDNN runs one layer and direction at a time. Each token meets each weight once."""
    tokens = math.prod(step["input"].shape[:-1])
    flops = 2 * tokens * (step["weight0"].numel + step["weight1"].numel)
    assumption = PARTLY_USED.format(op=step.op) if needs[0].any() and not needs[0].all() else None
    return Demand([(view, view.whole) for _, view in step.operands()], flops, is_matrix=True, assumption=assumption)
