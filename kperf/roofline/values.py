"""The values that an op's keys can take, and the functions that formulas may call on them."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from kperf.errors import KperfError
from kperf.parsing.expr import ARITHMETIC, Functions, number
from kperf.records import dtypes

_SIZES = re.compile(r"\d+(?:[x×]\d+)+", re.I)
_LIST = re.compile(r"\[[-\d,\s]*\]")
_SIGNED = ("dim", "ord")


class Tensor(NamedTuple):
    shape: list[int]
    dtype: str


def parse(key: str, text: str) -> Any:
    """Returns a key's value: a dtype, a number, a list (`4x128` or `[0,2]`) or tensors (`4x128:bf16+128:fp32`)."""
    if key.endswith("dtype"):
        return dtypes.canonical(text)
    if text.isdecimal() and len(text) < 20:  # by far the most common
        return int(text)
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    if text.lower() == "none":
        return []
    if key == "ord" and text.lower().lstrip("+-") == "inf":
        return "inf"
    try:
        if ":" in text:
            pairs = (tensor.split(":") for tensor in text.split("+"))
            return [Tensor(_sizes(shape), dtypes.canonical(dtype)) for shape, dtype in pairs]
        if _SIZES.fullmatch(text):
            return _sizes(text)
        if _LIST.fullmatch(text):
            return [_signed(key, int(item)) for item in text[1:-1].split(",") if item.strip()]
        return _signed(key, int(text) if text.lstrip("-").isdigit() else float(text))
    except ValueError as error:
        raise KperfError(f"{key}={text} is not a number; write it as 4096 or 0.5") from error


def _sizes(text: str) -> list[int]:
    return [_signed("a size", int(size)) for size in re.split("[x×]", text.lower())]


def _signed(key: str, value: float) -> Any:
    if number(value) < 0 and key not in _SIGNED:
        raise KperfError(f"{key} is {value}, but cannot be negative")
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _product(sizes: Any) -> Any:
    result = 1
    for size in _listed(sizes):
        result = number(result * number(size))
    return result


def _kept(shape: Any, dim: Any) -> Any:
    """Returns the number of elements left after reducing the axes `dim`. No axes means all of them."""
    sizes = _listed(shape)
    reduced = {range(len(sizes))[axis] for axis in _listed(dim)} or set(range(len(sizes)))
    return _product([size for axis, size in enumerate(sizes) if axis not in reduced])


def _convolved(size: Any, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[int]:
    def per_axis(value: Any) -> list[Any]:
        items = [number(item) for item in _listed(value)]
        return items * len(_listed(size)) if len(items) == 1 else items

    axes = zip(*map(per_axis, (size, kernel, stride, padding, dilation)), strict=True)
    out = [
        math.floor((length + 2 * pad - dilate * (taps - 1) - 1) / step) + 1 for length, taps, step, pad, dilate in axes
    ]
    if min(out) < 1:
        raise ValueError("the kernel is larger than the input")
    return out


@lru_cache(maxsize=256)
def _width(dtype: str) -> float:
    return dtypes.DTYPES[dtypes.canonical(dtype)].width


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    return list({(*tensor.shape, tensor.dtype): tensor for tensor in tensors}.values())


FUNCTIONS: Functions = {
    **ARITHMETIC,
    "width": _width,
    "prod": _product,
    "kept": _kept,
    "convolved": _convolved,
    "distinct": _distinct,
    "elements": lambda tensors: sum(_product(tensor.shape) for tensor in tensors),
    "nbytes": lambda tensors: sum(_product(tensor.shape) * _width(tensor.dtype) for tensor in tensors),
}
