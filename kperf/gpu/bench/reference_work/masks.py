"""Boolean masks over a tensor's elements. An axis along which a mask is constant has size 1, so most masks are tiny."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Shape = Sequence[int]
MAX_ELEMENTS = 1 << 26  # enough for the causal mask of 8,192 tokens


class TooLarge(Exception):
    """Raised in place of allocating a mask of more than `MAX_ELEMENTS`."""


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise TooLarge


def everything(ndim: int) -> Mask:
    return np.ones((1,) * ndim, bool)


def nothing(ndim: int) -> Mask:
    return np.zeros((1,) * ndim, bool)


def blank(shape: Shape) -> Mask:
    check_size(shape)
    return np.zeros(shape, bool)


def both(first: Mask, second: Mask) -> Mask:
    check_size(np.broadcast_shapes(first.shape, second.shape))
    return np.asarray(first & second)


def either(first: Mask, second: Mask) -> Mask:
    check_size(np.broadcast_shapes(first.shape, second.shape))
    return np.asarray(first | second)


def count(mask: Mask, shape: Shape) -> int:
    """Returns how many elements of a tensor of this shape the mask selects."""
    return int(np.count_nonzero(mask)) * math.prod(shape) // max(mask.size, 1)


def any_along(mask: Mask, axes: Iterable[int]) -> Mask:
    return np.asarray(mask.any(axis=tuple(axes), keepdims=True))


def compact(mask: Mask) -> Mask:
    """Returns the same mask with size 1 on each axis along which it is constant."""
    for axis, size in enumerate(mask.shape):
        if size > 1:
            first = mask.take([0], axis)
            # Comparing the two ends first rejects most masks without a pass over them.
            if (mask.take([-1], axis) == first).all() and (mask == first).all():
                mask = first
    return mask


def with_ndim(mask: Mask, ndim: int) -> Mask:
    return mask.reshape((1,) * (ndim - mask.ndim) + mask.shape)


def unbroadcast(mask: Mask, shape: Shape) -> Mask:
    """Returns the elements of an operand of this shape that are broadcast to the selected elements of a result."""
    mask = with_ndim(mask, max(mask.ndim, len(shape)))
    added = mask.ndim - len(shape)
    repeated = [axis for axis in range(mask.ndim) if axis < added or shape[axis - added] == 1]
    reduced = any_along(mask, repeated)
    return reduced.reshape(reduced.shape[added:])


def along(selected: Mask, axis: int, ndim: int) -> Mask:
    """Returns the mask that selects these positions of one axis."""
    return compact(selected.reshape([-1 if other == axis % ndim else 1 for other in range(ndim)]))


def projection(mask: Mask, axis: int, size: int) -> Mask:
    """Returns, for each position of an axis, whether any element there is selected."""
    others = (other for other in range(mask.ndim) if other != axis)
    return np.broadcast_to(any_along(mask, others).ravel(), size)


def triangle(rows: int, columns: int, diagonal: int) -> Mask:
    """Returns the elements that `tril` keeps."""
    check_size((rows, columns))
    return np.tri(rows, columns, diagonal, dtype=bool)


def is_triangle(mask: Mask) -> bool:
    """Returns whether it is what `tril` or `triu` keeps, in every matrix of a batch."""
    if mask.ndim < 2 or min(mask.shape[-2:]) < 2 or math.prod(mask.shape[:-2]) > 1:
        return False
    matrix = mask.reshape(mask.shape[-2:])
    lower = matrix if matrix[-1, 0] else ~matrix
    hidden_rows = int(np.count_nonzero(~lower[:, 0]))
    diagonal = -hidden_rows if hidden_rows else int(np.count_nonzero(lower[0])) - 1
    return np.array_equal(lower, triangle(mask.shape[-2], mask.shape[-1], diagonal))
