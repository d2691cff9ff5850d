"""Measures the error of a tensor element by element, so that no large element can hide a wrong small one.

An element's error is divided by its magnitude plus the usual magnitude in its row. Without the second term, a sum that
cancels to nearly zero could never pass.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kperf.gpu.bench.checking.tensors import Tensor, is_identical

_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 5e-3, 1: 0.25}  # by the size of a real number in bytes
_BF16_TOLERANCE = 3e-2
TF32_TOLERANCE = _TOLERANCES[2]  # it has the mantissa of fp16
# A small bias in every element is worse than the same error in one element, so the overall error counts this much more.
OVERALL_WEIGHT = 3
_CHUNK_ELEMENTS = 1 << 25  # bounds the temporary memory
_SAMPLE_ELEMENTS = 1 << 14
# Magnitudes above a gap of this ratio, such as a mask's -1e9, are outliers if enough of the sample is below it.
_GAP_RATIO = 100
_MIN_SHARE_BELOW_GAP = 0.02
_MIN_ELEMENTS_BELOW_GAP = 8
# A row's usual magnitude is the square of its mean square root, which a few large elements barely move. This factor
# makes it the standard deviation of normal values.
_POWER_MEAN_FACTOR = 1.5
_MIN_ROW_ELEMENTS = 32  # with fewer, the row's own magnitude is a matter of chance
_SMALLEST_ROW_SCALE = 1 / 16  # of the tensor's median magnitude
_MAX_ABSOLUTE_SHARE = 0.1  # of the usual magnitude; a larger absolute tolerance would let zeros pass
_MAX_UNMATCHED_ERROR = 10  # times the tolerance, for the elements that a problem allows to be outside it


class Error(NamedTuple):
    size: float = 0.0  # that of the worst element, or the weighted overall error if that is larger
    position: int = 0  # of the worst element, in row-major order
    elements_off: int = 0


class Allowance(NamedTuple):
    tolerance: float
    absolute: float = 0.0
    matched_share: float = 1.0


def tolerance_of(dtype: Any) -> float:
    if dtype == torch.bfloat16:
        return _BF16_TOLERANCE
    if dtype.is_complex:
        return _TOLERANCES[dtype.itemsize // 2]
    return _TOLERANCES[dtype.itemsize] if dtype.is_floating_point else 0


def widened(tensor: Tensor) -> Tensor:
    """Returns the tensor in a dtype in which differences can be computed."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.to(torch.float32 if tensor.is_floating_point() and tensor.itemsize < 8 else torch.float64)


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns the absolute differences. Equal infinities and two NaNs give 0, and one NaN gives infinity."""
    actual, expected = widened(actual), widened(expected)
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs().nan_to_num_(math.inf, math.inf).masked_fill_(is_equal, 0)


def measure(actual: Tensor, expected: Tensor, allowance: Allowance, magnitudes: Tensor | None = None) -> Error:
    """`magnitudes` replaces an element's own where that is smaller. It is that of the terms which cancel in it."""
    actual = actual.to(expected.device).reshape(expected.shape)
    if not expected.numel() or is_identical(actual, expected):
        return Error()
    outlier_limit, median = _levels(expected)
    rows = [_as_rows(tensor) for tensor in (actual, expected, expected if magnitudes is None else magnitudes)]
    worst, worst_index, elements_off, error_squares, value_squares = 0.0, 0, 0, 0.0, 0.0
    for offset, chunk in _chunks(rows[0].shape):
        own = widened(rows[1][chunk]).abs().nan_to_num_(0, 0)
        scale = _row_scales(own, outlier_limit, median)
        weight = own
        if magnitudes is not None:
            terms = rows[2][chunk]
            scale = torch.maximum(scale, torch.maximum(terms, terms.median(-1, keepdim=True).values))
            weight = torch.maximum(own, terms / OVERALL_WEIGHT)
        differences = distance(rows[0][chunk], rows[1][chunk])
        if allowance.absolute:
            differences = (differences - (_MAX_ABSOLUTE_SHARE * scale).clamp(max=allowance.absolute)).clamp_(min=0)
        divisor = (own + scale).clamp_(max=torch.finfo(own.dtype).max)
        relative = differences.div_(divisor).nan_to_num_(0, math.inf).flatten()
        norms = torch.linalg.vector_norm(relative), torch.linalg.vector_norm((weight / divisor).nan_to_num_(0))
        largest, index = relative.max(0)
        figures = (largest, index, (relative > allowance.tolerance).sum(), *norms)
        largest, index, off, error_norm, value_norm = torch.stack([figure.double() for figure in figures]).tolist()
        if largest > worst:
            worst, worst_index = largest, offset + int(index)
        elements_off += int(off)
        error_squares += error_norm * error_norm
        value_squares += value_norm * value_norm
    overall = OVERALL_WEIGHT * math.sqrt(error_squares / value_squares) if value_squares else 0
    may_be_off = (1 - allowance.matched_share) * expected.numel()
    if elements_off <= may_be_off and worst <= _MAX_UNMATCHED_ERROR * allowance.tolerance:
        worst = min(worst, allowance.tolerance)
    return Error(max(worst, overall), worst_index, elements_off)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def _chunks(shape: tuple[int, int]) -> Iterator[tuple[int, tuple[slice, slice]]]:
    """Yields the offset and the index of each chunk, which is some whole rows or a part of one."""
    row_count, row_length = shape
    rows_per_chunk = max(_CHUNK_ELEMENTS // row_length, 1)
    for row in range(0, row_count, rows_per_chunk):
        for column in range(0, row_length, _CHUNK_ELEMENTS):
            yield row * row_length + column, (slice(row, row + rows_per_chunk), slice(column, column + _CHUNK_ELEMENTS))


def _levels(expected: Tensor) -> tuple[float, float]:
    """Returns the magnitude above which an element is an outlier, and the median of the other nonzero magnitudes."""
    elements = expected.flatten()
    step = elements.numel() // _SAMPLE_ELEMENTS | 1  # an odd step visits every column
    sample = widened(elements[::step]).abs()
    sample = sample[sample.isfinite() & (sample > 0)].sort().values.cpu()
    if not len(sample):
        return math.inf, 0.0
    lowest = max(_MIN_ELEMENTS_BELOW_GAP, int(_MIN_SHARE_BELOW_GAP * len(sample)))
    gaps = (sample[lowest:] / _GAP_RATIO > sample[lowest - 1 : -1]).nonzero()
    ordinary = sample[: lowest + int(gaps[0])] if len(gaps) else sample
    # The sample may have missed a few outliers, so there is a limit even if it has no gap.
    return math.sqrt(_GAP_RATIO) * float(ordinary[-1]), float(ordinary[len(ordinary) // 2])


def _row_scales(magnitudes: Tensor, outlier_limit: float, median: float) -> Tensor:
    """Returns the usual magnitude in each element's row: of its outliers for an outlier, and of the rest otherwise."""
    is_outlier = magnitudes > min(outlier_limit, torch.finfo(magnitudes.dtype).max)
    roots = magnitudes.sqrt()

    def usual(counted: Tensor) -> Tensor:
        count = torch.count_nonzero(counted, dim=-1).unsqueeze(-1)
        scale = _POWER_MEAN_FACTOR * (counted.sum(-1, keepdim=True) / count.clamp(min=1)).square()
        return torch.where(
            count >= _MIN_ROW_ELEMENTS, scale.clamp(min=_SMALLEST_ROW_SCALE * median), scale.clamp(min=median)
        )

    if not is_outlier.any():
        return usual(roots)
    return torch.where(is_outlier, usual(roots * is_outlier), usual(roots * ~is_outlier))
