"""Extracts the tensors and integers from a recorded op's arguments, whatever their positions."""

import json
import math
from itertools import zip_longest
from typing import Any, NamedTuple

from kperf.records import dtypes
from kperf.trace.tables import FrameworkOp

_SIZE_LIMIT = 2**48  # a larger size or stride is corrupt
_MAX_DIGITS = 18  # so that the number fits in an int64


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    elements: int  # stored elements: an expanded axis counts once

    @property
    def width(self) -> float:
        return dtypes.DTYPES[self.dtype].width


def _json_list(text: bytes) -> list[Any]:
    try:
        parsed = json.loads(text or b"[]")
    except (ValueError, RecursionError):
        return []
    return parsed if isinstance(parsed, list) else []


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < _SIZE_LIMIT for size in value)


def tensors(op: FrameworkOp) -> list[Argument]:
    arguments = []
    for shape, type_, strides in zip_longest(_json_list(op.dims), _json_list(op.types), _json_list(op.strides)):
        if _is_sizes(shape) and (dtype := dtypes.find(str(type_))):
            strides = strides if _is_sizes(strides) and len(strides) == len(shape) else shape
            stored = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)
            arguments.append(Argument(tuple(shape), dtype, stored))
    return arguments


def integers(op: FrameworkOp) -> list[int]:
    return [
        int(text)
        for text in map(str, _json_list(op.values))
        if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS
    ]
