"""Sets of the bytes of one storage, which let views of different shapes be united and compared.

A set treats the storage as a contiguous array, and holds a mask over that array. The array's shape is given by its
cuts: the storage's size, followed by the stride of each axis. Each cut divides the one before it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kperf.gpu.bench.reference_work import masks
from kperf.gpu.bench.reference_work.masks import Mask, TooLarge

Cuts = tuple[int, ...]


class Layout(NamedTuple):
    """Where a tensor lies in its storage, in bytes. Its last axis runs over the bytes of one element."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def moving_axes(self) -> list[tuple[int, int, int]]:
        """Returns the position, size and stride of each axis that reaches more than one address."""
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        return [(axis, size, stride) for axis, (size, stride) in axes if size > 1 and stride]


@dataclass(frozen=True)
class ByteSet:
    cuts: Cuts
    mask: Mask
    # Set where a mask would be too large. The set then has at least this many bytes, at unknown places.
    at_least: int | None = None

    @staticmethod
    def empty(nbytes: int) -> "ByteSet":
        return ByteSet((nbytes, 1), masks.nothing(1))

    @staticmethod
    def somewhere(nbytes: int, at_least: int) -> "ByteSet":
        if at_least <= 0:
            return ByteSet.empty(nbytes)
        return ByteSet((nbytes, 1), masks.everything(1), at_least if at_least < nbytes else None)

    @staticmethod
    def of(nbytes: int, layout: Layout, selected: Mask) -> "ByteSet":
        """Returns the bytes of a tensor's selected elements."""
        if 0 in layout.shape or not selected.any():
            return ByteSet.empty(nbytes)
        if selected.all() and _is_dense(layout.moving_axes(), nbytes):
            return ByteSet.somewhere(nbytes, nbytes)
        expanded = [axis for axis, stride in enumerate(layout.strides) if not stride]
        selected = masks.any_along(selected[..., None], expanded)
        try:
            return _marked(nbytes, layout, selected)
        except TooLarge:
            axes = layout.moving_axes()
            reached = math.prod(size for _, size, _ in axes)
            span = 1 + sum((size - 1) * stride for _, size, stride in axes)  # less, if windows overlap
            return ByteSet.somewhere(nbytes, masks.count(selected, [min(reached, span)]))

    def __bool__(self) -> bool:
        return bool(self.mask.any())

    @property
    def size(self) -> int:
        return self.at_least or masks.count(self.mask, self.cuts[:1])

    @property
    def is_full(self) -> bool:
        return self.at_least is None and bool(self.mask.all())

    def __or__(self, other: "ByteSet") -> "ByteSet":
        if self.is_full or not other:
            return self
        if other.is_full or not self:
            return other
        try:
            cuts, mine, theirs = self._aligned(other)
            return ByteSet(cuts, masks.compact(masks.either(mine, theirs)))
        except TooLarge:
            return ByteSet.somewhere(self.cuts[0], max(self.size, other.size))

    def __sub__(self, other: "ByteSet") -> "ByteSet":
        if other.is_full:
            return ByteSet.empty(self.cuts[0])
        if not (self and other):
            return self
        try:
            cuts, mine, theirs = self._aligned(other)
            return ByteSet(cuts, masks.compact(masks.both(mine, ~theirs)))
        except TooLarge:
            return ByteSet.somewhere(self.cuts[0], self.size - other.size)

    def _aligned(self, other: "ByteSet") -> tuple[Cuts, Mask, Mask]:
        cuts = _compatible(self.cuts, other.cuts)
        return cuts, self._recut(cuts), other._recut(cuts)

    def _recut(self, cuts: Cuts) -> Mask:
        if self.at_least:
            raise TooLarge
        shared = _compatible(self.cuts, cuts)
        return _regrouped(_regrouped(self.mask, self.cuts, shared), shared, cuts)

    def elements(self, layout: Layout) -> Mask:
        """Returns the elements of a tensor that have a byte in the set. Raises `TooLarge` if that is unknown."""
        ndim = len(layout.shape) - 1
        if 0 in layout.shape:
            return masks.nothing(ndim)
        if self.mask.size == 1 and self.at_least is None:
            return self.mask.reshape((1,) * ndim)
        cuts = _cuts(self.cuts[0], layout)
        window = _window(np.ascontiguousarray(self._recut(cuts)), cuts, layout)
        masks.check_size(window.shape)
        return masks.compact(np.asarray(window.any(axis=-1)))


def _is_dense(axes: list[tuple[int, int, int]], nbytes: int, unit: int = 1) -> bool:
    """Returns whether the axes reach each `unit` of a block of `nbytes` exactly once."""
    for _, size, stride in sorted(axes, key=lambda axis: axis[2]):
        if stride != unit:
            return False
        unit *= size
    return unit == nbytes


@lru_cache(maxsize=4096)
def _cuts(nbytes: int, layout: Layout) -> Cuts:
    """Returns cuts such that each axis of the tensor stays within one axis of the storage."""
    axes = layout.moving_axes()
    candidates = {*layout.strides, *(size * stride for _, size, stride in axes)} - {0, 1}
    cuts = [nbytes]
    for cut in sorted(candidates, reverse=True):
        last_inside = layout.offset % cut + sum((size - 1) * stride for _, size, stride in axes if stride < cut)
        divides = cuts[-1] % cut == 0 and all(stride % cut == 0 for _, _, stride in axes if stride >= cut)
        if cut < cuts[-1] and divides and last_inside < cut:
            cuts.append(cut)
    return (*cuts, 1)


def _marked(nbytes: int, layout: Layout, selected: Mask) -> ByteSet:
    cuts = _cuts(nbytes, layout)
    shape = []
    for outer, inner in pairwise(cuts):
        axes = [axis for axis in layout.moving_axes() if inner <= axis[2] < outer]
        is_constant = _is_dense(axes, outer, inner) and all(selected.shape[axis] == 1 for axis, _, _ in axes)
        shape.append(1 if is_constant else outer // inner)
    mask = masks.blank(shape)
    window = _window(mask, cuts, layout)
    masks.check_size(window.shape)
    np.copyto(window, True, where=selected)
    return ByteSet(cuts, masks.compact(mask))


def _window(mask: Mask, cuts: Cuts, layout: Layout) -> Mask:
    """Returns the view of a storage's mask that has the tensor's axes."""
    start = 0
    shape = [1] * len(layout.shape)
    strides = [0] * len(layout.shape)
    for (outer, inner), mask_size, mask_stride in zip(pairwise(cuts), mask.shape, mask.strides, strict=True):
        if mask_size > 1:
            start += layout.offset % outer // inner * mask_stride
            for axis, size, stride in layout.moving_axes():
                if inner <= stride < outer:
                    shape[axis] = size
                    strides[axis] = stride // inner * mask_stride
    if start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= mask.size:
        raise ValueError("a tensor reaches past the end of its storage")  # as_strided does not check
    return as_strided(mask.reshape(-1)[start:], shape, strides)


def _compatible(first: Cuts, second: Cuts) -> Cuts:
    """Returns the cuts of either list that fit between the cuts of both."""
    cuts = sorted({*first, *second}, reverse=True)
    return tuple(cut for cut in cuts if all(cut % other == 0 or other % cut == 0 for other in cuts))


def _regrouped(mask: Mask, old: Cuts, new: Cuts) -> Mask:
    """Returns the mask for other cuts. Between two cuts that both lists have, the axes are merged and split anew."""
    if old == new:
        return mask
    before: list[int] = []
    after: list[int] = []
    for outer, inner in pairwise(cut for cut in old if cut in new):
        old_axes = slice(old.index(outer), old.index(inner))
        new_axes = slice(new.index(outer), new.index(inner))
        is_constant = math.prod(mask.shape[old_axes]) == 1
        before += [1 if is_constant else size for size in _shape(old)[old_axes]]
        after += [1 if is_constant else size for size in _shape(new)[new_axes]]
    masks.check_size(before)
    return masks.compact(np.broadcast_to(mask, before).reshape(after))


def _shape(cuts: Cuts) -> list[int]:
    return [outer // inner for outer, inner in pairwise(cuts)]
