"""Finds the elements that gathers read and scatters write. An element that is indexed twice counts once."""

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kperf.gpu.bench.reference_work import masks
from kperf.gpu.bench.reference_work.masks import Mask, Shape, TooLarge
from kperf.gpu.bench.reference_work.steps import PARTLY_USED, Demand, Step, View

_DISTINCT = "its indices are as distinct as possible"
_ACCUMULATING = ("index_add", "index_reduce", "scatter_add", "scatter_reduce")
Indices = dict[int, NDArray[Any]]  # by the axis that they index; they broadcast against each other


def gather(step: Step, needed: Mask) -> Demand:
    source: View = step["weight"] or step["self"]
    if step.name.startswith("_embedding_bag"):
        needed = masks.everything(step["indices"].ndim + 1)
    part, selected, assumption = _selected(step, source, needed)
    reads = [(part, selected)]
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
    part, reached, assumption = _selected(step, target, masks.everything(0))
    accumulates = step.name in _ACCUMULATING or bool(step["accumulate"] or step["reduce"])
    is_placed = part == target
    is_used = masks.both(needed, reached) if is_placed else reached
    reads = []
    if is_used.any():
        # `scatter` reads only as much of its source as the index covers.
        operands = [view.corner(step["index"].shape) if name == "src" else view for name, view in step.operands()]
        reads = [(view, view.whole) for view in operands[1:]]
        if masks.count(is_used, part.shape) < masks.count(reached, part.shape):
            assumption = PARTLY_USED.format(op=step.op)
    if step.result == target:
        if accumulates:
            reads.append((part, is_used))
        return Demand(reads, assumption=assumption, written=part.bytes(reached))
    if not (accumulates or is_placed):
        return Demand([*reads, (target, needed)], assumption=f"{step.op} reads the elements that it replaces")
    return Demand([*reads, (target, needed if accumulates else masks.both(needed, ~reached))], assumption=assumption)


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


def _selected(step: Step, source: View, needed: Mask) -> tuple[View, Mask, str | None]:
    """Returns the elements of the source that the indices reach for the needed results, and any assumption.

    If their places are unknown, or too many for a mask, as many elements in a corner of the source stand in for them.
    """
    if not source.ndim:
        return source, source.whole, None
    is_elementwise = step.name == "gather" or step.name.startswith("scatter")
    index_views = _index_views(step, source)
    axes = list(range(source.ndim) if step.name == "take" or is_elementwise else index_views)
    index_shape = np.broadcast_shapes(*(view.shape for view in index_views.values() if view.dtype != "bool"))
    count = math.prod(index_shape)
    may_repeat = (index_shape or (1,))[step["dim"]] > 1 if is_elementwise else count > 1
    assumption = _DISTINCT if may_repeat else None
    if all(view in step.values for view in index_views.values()):
        indices = _indices(step, source, index_views, is_elementwise)
        with contextlib.suppress(TooLarge):
            return source, _reached(source.shape, indices, needed), None
        axes = sorted(indices)
        places = np.ravel_multi_index([indices[axis] for axis in axes], [source.shape[axis] for axis in axes], "wrap")
        count = len(np.unique(places))
        assumption = None
    elif any(view.dtype == "bool" for view in index_views.values()):
        return source, source.whole, "its boolean index selects everything"
    corner = list(source.shape)
    if is_elementwise:  # each row is indexed on its own
        corner = list(index_shape or (1,))
        corner[step["dim"]] = count * corner[step["dim"]] // max(1, math.prod(corner))
    else:
        for axis in reversed(axes):
            corner[axis] = min(count, source.shape[axis])
            count = max(1, count // max(1, source.shape[axis]))
    return source.corner(corner), source.whole, assumption if needed.all() else PARTLY_USED.format(op=step.op)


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


def _reached(shape: Shape, indices: Indices, needed: Mask) -> Mask:
    axes = sorted(indices)
    index_shape = np.broadcast_shapes(*(index.shape for index in indices.values()))
    index_ndim = len(index_shape)
    if needed.all():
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
