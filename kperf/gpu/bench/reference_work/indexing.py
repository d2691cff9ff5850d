"""Finds the elements that gathers read and scatters write. An element that is indexed twice counts once."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kperf.gpu.bench.reference_work import masks
from kperf.gpu.bench.reference_work.masks import Mask, Shape, TooLarge
from kperf.gpu.bench.reference_work.steps import Demand, Step, View

_DISTINCT = "its indices are as distinct as possible"
_ACCUMULATING = ("index_add", "index_reduce", "scatter_add", "scatter_reduce")
Indices = dict[int, NDArray[Any]]  # by the axis that they index; they broadcast against each other


def gather(step: Step, needed: Mask) -> Demand:
    source: View = step["weight"] or step["self"]
    if step.name.startswith("_embedding_bag"):
        needed = masks.everything(step["indices"].ndim + 1)
    selected, assumption = _selected(step, source, needed)
    reads = [(source, selected)]
    for name, view in step.operands():
        if name == "index" and step.name in ("gather", "take"):
            reads.append((view, needed))
        elif step.name == "embedding" and name == "indices":
            reads.append((view, np.asarray(needed.any(axis=-1))))
        elif name not in ("self", "weight"):
            reads.append((view, view.whole))
    return Demand(reads, assumption=assumption)


def scatter(step: Step, needed: Mask) -> Demand:
    target: View = step["self"]
    reached, assumption = _selected(step, target, None)
    accumulates = step.name in _ACCUMULATING or bool(step["accumulate"] or step["reduce"])
    reads = []
    if masks.both(needed, reached).any():
        reads = [(view, _scattered_part(step, name, view)) for name, view in step.operands() if name != "self"]
    if step.result != target:
        reads.append((target, needed if accumulates else masks.both(needed, ~reached)))
        return Demand(reads, assumption=assumption)
    if accumulates:
        reads.append((target, masks.both(needed, reached)))
    return Demand(reads, assumption=assumption, written=reached)


def _scattered_part(step: Step, name: str, view: View) -> Mask:
    """`scatter` reads only as much of its source as the index covers."""
    return _corner(view.shape, step["index"].shape) if name == "src" else view.whole


def negative_log_likelihood(step: Step, needed: Mask) -> Demand:
    """It reads one score for each target that is not ignored."""
    scores: View = step["self"]
    target: View = step["target"]
    axis = min(1, scores.ndim - 1)
    # Which score it is changes no count, and the first keeps the mask small.
    selected = masks.along(np.arange(scores.shape[axis]) == 0, axis, scores.ndim)
    if target in step.values:
        is_counted = masks.compact(np.asarray(step.values[target] != step["ignore_index"]))
        if is_counted.size * selected.size <= masks.MAX_ELEMENTS:
            selected = selected & np.expand_dims(is_counted, axis)
        else:
            assumption = "the rows of ignored targets are read too"
            return Demand([(scores, selected), (target, target.whole)], target.numel, assumption=assumption)
    return Demand([(scores, selected), (target, target.whole)], target.numel)


def masked_select(step: Step, needed: Mask) -> Demand:
    source: View = step["self"]
    mask: View = step["mask"]
    if mask not in step.values:
        return Demand([(source, source.whole), (mask, mask.whole)], assumption="it reads what it does not select")
    return Demand([(source, masks.unbroadcast(step.values[mask], source.shape)), (mask, mask.whole)])


def _selected(step: Step, source: View, needed: Mask | None) -> tuple[Mask, str | None]:
    """Returns the elements of the source that the indices reach for the needed results, and any assumption."""
    if not source.ndim:
        return source.whole, None
    is_elementwise = step.name == "gather" or step.name.startswith("scatter")
    index_views = _index_views(step, source)
    if all(view in step.values for view in index_views.values()):
        try:
            indices = _indices(step, source, index_views, is_elementwise)
            return _reached(source.shape, indices, needed), None
        except TooLarge:
            pass
    # Without the places, the first elements stand in for them.
    if is_elementwise:
        shape = step["index"].shape or (1,)
        return _corner(source.shape, shape), _DISTINCT if shape[step["dim"]] > 1 else None
    remaining = math.prod(np.broadcast_shapes(*(view.shape for view in index_views.values())))
    assumption = _DISTINCT if remaining > 1 else None
    corner = list(source.shape)
    for axis in reversed(range(source.ndim) if step.name == "take" else index_views):
        corner[axis] = min(remaining, source.shape[axis])
        remaining = max(1, remaining // max(1, source.shape[axis]))
    return _corner(source.shape, corner), assumption


def _corner(shape: Shape, corner: Shape) -> Mask:
    mask = masks.everything(len(shape))
    for axis, (size, kept) in enumerate(zip(shape, corner, strict=False)):
        if kept < size:
            line = masks.blank([size])
            line[:kept] = True
            mask = masks.both(mask, masks.along(line, axis, len(shape)))
    return mask


def _index_views(step: Step, source: View) -> dict[int, View]:
    """Returns each index tensor by the first axis that it indexes."""
    if not isinstance(step["indices"], list):
        return {(step["dim"] or 0) % source.ndim: step["index"] or step["indices"]}
    by_axis = {}
    axis = 0
    for view in step["indices"]:
        if view:
            by_axis[axis] = view
        axis += view.ndim if view and view.dtype in ("bool", "uint8") else 1
    return by_axis


def _indices(step: Step, source: View, index_views: dict[int, View], is_elementwise: bool) -> Indices:
    indices: Indices = {}
    for axis, view in index_views.items():
        values = step.values[view]
        if view.dtype in ("bool", "uint8"):
            indices |= dict(enumerate(np.nonzero(np.broadcast_to(values, view.shape)), axis))
        elif step.name == "take":
            indices |= dict(enumerate(np.unravel_index(values % source.numel, source.shape)))
        elif is_elementwise:
            indices |= dict(enumerate(np.indices(view.shape, sparse=True))) | {axis: values}
        else:
            indices[axis] = np.atleast_1d(values) if step.name == "index_select" else values
    return indices


def _reached(shape: Shape, indices: Indices, needed: Mask | None) -> Mask:
    axes = sorted(indices)
    index_shape = np.broadcast_shapes(*(index.shape for index in indices.values()))
    index_ndim = len(index_shape)
    if needed is None or needed.all():
        needed = masks.everything(len(shape) - len(axes) + index_ndim)
    # The result has the indices' axes in place of the indexed ones if those are adjacent, and in front otherwise.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    needed = np.moveaxis(needed, range(start, start + index_ndim), range(index_ndim))
    index_shape = np.broadcast_shapes(index_shape, needed.shape[:index_ndim])
    other_shape = needed.shape[index_ndim:]
    masks.check_size((*index_shape, *other_shape))
    reached = masks.blank([*(shape[axis] for axis in axes), *other_shape])
    places = tuple(np.broadcast_to(indices[axis], index_shape) for axis in axes)
    if needed.all():
        reached[places] = True
    else:
        np.logical_or.at(reached, places, needed)
    return masks.compact(np.moveaxis(reached, range(len(axes)), axes))
