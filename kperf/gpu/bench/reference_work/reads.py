"""Says what each kind of op reads and computes to produce the needed elements of its results."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from kperf.gpu.bench.reference_work import indexing, kinds, masks, products, windows
from kperf.gpu.bench.reference_work.formulas import Formulas
from kperf.gpu.bench.reference_work.masks import Mask, TooLarge
from kperf.gpu.bench.reference_work.steps import PARTLY_USED, Demand, Step, View, views_in

_WITHOUT_ARITHMETIC = kinds.COPIES | {"tril", "triu"}


def demand(step: Step, needs: list[Mask], formulas: Formulas) -> Demand | None:
    """Returns the step's demand, or None if the op has no formula. `needs` has a mask for each of its results."""
    try:
        return _demand(step, needs, formulas)
    except TooLarge:
        whole = _from_formula(step, needs, formulas) or _everything(step, needs)
        whole.assumption = f"{step.op} reads all of its operands"
        return whole


def _demand(step: Step, needs: list[Mask], formulas: Formulas) -> Demand | None:
    if step.name in kinds.FILLS or step.name in kinds.STREAMING or not step.operands():
        return _everything(step, needs)
    if kinds.is_attention(step):
        return products.attention(step, needs, formulas)
    if step.name == "convolution_backward":
        return windows.convolution_backward(step, needs)
    if step.name == "mkldnn_rnn_layer":
        return products.recurrent_layer(step, needs)
    if step.name == "linalg_solve_triangular":
        return products.triangular_solve(step, needs)
    rule = _rule(step)
    if rule is None:
        return _from_formula(step, needs, formulas)
    # Results of one shape, such as values and their indices, come from the same elements.
    alike = [mask for view, mask in zip(step.results, needs, strict=True) if view and view.shape == step.result.shape]
    needed = reduce(masks.either, alike)
    has_other_needs = sum(mask.any() for mask in needs) > sum(mask.any() for mask in alike)
    found = rule(step, step.result.whole if has_other_needs else needed)
    if rule in (_reduction, _rows, _layer_norm, _batch_norm):
        source, read = found.reads[0]
        work = formulas.work(step)
        found.flops = masks.count(read, [(work and work.flops) or source.numel])
    return found


def _rule(step: Step) -> Callable[[Step, Mask], Demand] | None:
    if step.name in _RULES:
        return _RULES[step.name]
    if kinds.is_reduction(step):
        return _reduction
    return _pointwise if kinds.is_pointwise(step) else None


def _everything(step: Step, needs: list[Mask]) -> Demand:
    reads = [(view, view.whole) for _, view in step.operands()]
    is_partial = bool(reads) and any(needed.any() and not needed.all() for needed in needs)
    return Demand(reads, assumption=PARTLY_USED.format(op=step.op) if is_partial else None)


def _from_formula(step: Step, needs: list[Mask], formulas: Formulas) -> Demand | None:
    work = formulas.work(step)
    is_aten = step.op.startswith("aten::")
    if work is None:
        return _everything(step, needs) if step.name.startswith("_foreach_") else None
    found = _everything(step, needs)
    found.flops = work.flops or 0
    found.is_matrix = formulas.is_matrix(work)
    found.assumption = found.assumption or work.assumption
    if step.name.startswith(_SAMPLING) and ("grid" in step.name or step.result.numel < found.reads[0][0].numel):
        found.assumption = f"{step.op} samples as much of its input as it can"
    tensors = {*(view for view, _ in found.reads), *views_in(step.results)}
    if is_aten and work.op not in ("moe_gemm", "attention") and not step.name.startswith(_SAMPLING):
        return found
    if (work.bytes or 0) < sum(view.bytes().size for view in tensors):
        # It touches only a part of its tensors, such as a KV cache, and the formula does not say which part.
        free_bytes = sum(view.bytes().size for view in tensors if not view.storage.is_input)
        found.unplaced_bytes = (work.bytes or 0) - free_bytes
        found.reads = [(view, read) for view, read in found.reads if not view.storage.is_input]
        if step.result.storage.is_input:
            found.written = step.result.bytes(masks.nothing(step.result.ndim))
    return found


def _pointwise(step: Step, needed: Mask) -> Demand:
    reads = []
    for name, view in step.operands():
        read = masks.both(needed, ~step.skipped[name]) if name in step.skipped else needed
        reads.append((view, masks.unbroadcast(read, view.shape)))
    return Demand(reads, 0 if step.name in _WITHOUT_ARITHMETIC else masks.count(needed, step.result.shape))


def _axes(step: Step, ndim: int) -> list[int]:
    axes = [step["dim"]] if isinstance(step["dim"], int) else step["dim"] or range(ndim)
    return sorted(axis % ndim for axis in axes) if ndim else []


def _reduction(step: Step, needed: Mask) -> Demand:
    source = step.operands()[0][1]
    if needed.ndim < source.ndim:
        needed = np.expand_dims(needed, _axes(step, source.ndim))
    return Demand([(source, needed)])


def _rows(step: Step, needed: Mask) -> Demand:
    axes = _axes(step, needed.ndim)
    read = masks.any_along(needed, axes)
    if step.name in kinds.SCANS and axes:  # a scan needs nothing after the last element that is used
        read = np.flip(np.logical_or.accumulate(np.flip(needed, axes[0]), axes[0]), axes[0])
    return Demand(
        [(view, masks.both(read, ~step.skipped.get(name, masks.nothing(0)))) for name, view in step.operands()]
    )


def _layer_norm(step: Step, needed: Mask) -> Demand:
    source: View = step["input"]
    normalized = step["normalized_shape"]
    axes = range(-len(normalized) if isinstance(normalized, list) else -1, 0)
    parameters = [(view, masks.unbroadcast(needed, view.shape)) for name, view in step.operands() if name != "input"]
    return Demand([(source, masks.any_along(needed, axes)), *parameters])


def _batch_norm(step: Step, needed: Mask) -> Demand:
    source: View = step["input"]
    channels = masks.compact(masks.projection(needed, 1, source.shape[1]))
    is_fixed = kinds.is_batch_norm_with_fixed_statistics(step)
    names = ("weight", "bias", "running_mean", "running_var") if is_fixed else ("weight", "bias")
    parameters = [(view, channels) for name, view in step.operands() if name in names]
    return Demand([(source, needed if is_fixed else masks.along(channels, 1, source.ndim)), *parameters])


def _part(needed: Mask, axis: int, start: int, size: int) -> Mask:
    return needed if needed.shape[axis] == 1 else needed.take(range(start, start + size), axis)


def _concatenation(step: Step, needed: Mask) -> Demand:
    axis = step["dim"] % needed.ndim
    reads = []
    start = 0
    for view in step["tensors"]:
        if view.numel:
            is_stacked = step.name == "stack"
            size = 1 if is_stacked else view.shape[axis]
            part = _part(needed, axis, start, size)
            reads.append((view, part.squeeze(axis) if is_stacked else part))
            start += size
    return Demand(reads)


def _constant_padding(step: Step, needed: Mask) -> Demand:
    source: View = step["self"]
    for back, (before, after) in enumerate(zip(step["pad"][::2], step["pad"][1::2], strict=True), 1):
        axis = source.ndim - back
        if needed.shape[axis] > 1 or min(before, after) < 0:  # negative padding crops
            positions = np.arange(source.shape[axis]) + before
            is_kept = (positions >= 0) & (positions < step.result.shape[axis])
            needed = masks.both(needed.take(positions, axis, mode="clip"), masks.along(is_kept, axis, source.ndim))
    return Demand([(source, needed)])


def _flip(step: Step, needed: Mask) -> Demand:
    return Demand([(step["self"], np.flip(needed, step["dims"]) if needed.ndim else needed)])


def _diagonal(step: Step, needed: Mask) -> Demand:
    source: View = step["self"]
    axes = (0, 1) if step.name == "trace" else (step["dim1"], step["dim2"])
    rows, columns = (source.shape[axis] for axis in axes)
    masks.check_size((rows, columns))
    diagonal = masks.with_ndim(np.eye(rows, columns, step["offset"] or 0, dtype=bool), source.ndim)
    assumption = None if needed.all() else PARTLY_USED.format(op=step.op)
    return Demand([(source, np.moveaxis(diagonal, (-2, -1), axes))], assumption=assumption)


_SAMPLING = (
    "upsample",
    "_upsample",
    "grid_sampler",
    "cudnn_grid_sampler",
    "bucketize",
    "searchsorted",
    "masked_scatter",
)
_RULES: dict[str, Callable[[Step, Mask], Demand]] = {
    **dict.fromkeys(kinds.MATMULS, products.matmul),
    **dict.fromkeys(kinds.CONVOLUTIONS, windows.convolution),
    **dict.fromkeys(kinds.POOLS, windows.pooling),
    **dict.fromkeys(kinds.GATHERS, indexing.gather),
    **dict.fromkeys(kinds.SCATTERS, indexing.scatter),
    **dict.fromkeys(kinds.LOSSES_OF_ONE_CLASS, indexing.negative_log_likelihood),
    **dict.fromkeys(kinds.ROW_OPS | kinds.SCANS, _rows),
    **dict.fromkeys(kinds.LAYER_NORMS, _layer_norm),
    **dict.fromkeys(kinds.BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("cat", "stack"), _concatenation),
    "masked_select": indexing.masked_select,
    "constant_pad_nd": _constant_padding,
    "flip": _flip,
    **dict.fromkeys(("trace", "diagonal_copy"), _diagonal),
}
