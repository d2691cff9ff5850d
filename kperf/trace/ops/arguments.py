"""Exposes a recorded op's arguments as the functions that an [[aten]] entry may call."""

import json
import math
import re
from itertools import zip_longest
from typing import Any

from kperf.errors import KperfError
from kperf.parsing.expr import ARITHMETIC, Functions, number
from kperf.records import dtypes
from kperf.trace.tables import FrameworkOp

NO_TYPES = "the trace states no element type for its tensors; pass --dtype"
_REQUIRED = object()
_TRAILING_POINT = re.compile(r"\.(?!\d)")  # PyTorch writes 2.0 as "2.", which is not JSON
# A trace records a dtype argument as its number in c10::ScalarType.
_SCALAR_TYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "fp16", "fp32", "fp64"])),
    **{9: "c64", 10: "c128", 11: "bool", 15: "bf16"},
    **dict.fromkeys(range(23, 27), "fp8"),
}


class Unknown(KperfError):
    """Raised when the trace lacks something that the op's work depends on."""


def sizes(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "1"


def numel(shape: list[int]) -> Any:
    return number(math.prod(number(size) for size in shape))


def _per_axis(*lists: list[int]) -> list[list[Any]]:
    """Returns the lists' values grouped by axis. A list of one value is repeated for every axis of the first."""
    axes = zip(*(values * len(lists[0]) if len(values) == 1 else values for values in lists), strict=True)
    return [[number(value) for value in axis] for axis in axes]


def _transposed_conv_size(*lists: list[int]) -> list[int]:
    """Returns a transposed convolution's output size from: size, kernel, stride, padding, dilation, output padding."""
    return [
        (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1
        for size, kernel, stride, padding, dilation, output_padding in _per_axis(*lists)
    ]


def _pooled(*lists: list[int]) -> list[int]:
    """Returns a pooling op's output size, rounded down, from: size, kernel, stride, padding, dilation."""
    return [
        max(1, (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1)
        for size, kernel, stride, padding, dilation in _per_axis(*lists)
    ]


def _padded(shape: list[int], padding: list[int]) -> list[int]:
    """Returns the padded shape. As in `F.pad`, the padding comes in pairs, from the last axis backwards."""
    added = [number(before) + number(after) for before, after in zip(padding[::2], padding[1::2], strict=True)]
    return [size + more for size, more in zip_longest(reversed(shape), added, fillvalue=0)][::-1]


PLAIN: Functions = {
    **ARITHMETIC,
    "numel": numel,
    "sizes": sizes,
    "unconvolved": _transposed_conv_size,
    "pooled": _pooled,
    "padded": _padded,
    "tensor": lambda shape, dtype: f"{sizes(shape if isinstance(shape, list) else [shape])}:{dtype}",
    "both": lambda *tensors: "+".join(tensors),
}


class Arguments:
    """The arguments of one recorded op. The methods that formulas call take argument positions."""

    FUNCTIONS: tuple[str, ...] = (
        *("count", "size", "dtype", "arg", "flag", "axes", "present", "is_tensor", "in_place", "stored", "expanded"),
        *("tensors", "result", "joined", "named_type", "sum_type"),
    )

    def __init__(self, op: FrameworkOp, assumed_dtype: str | None = None) -> None:
        self.dims, self.types, self.values, self.strides = (json.loads(text or b"[]") or [] for text in op[1:5])
        self.name = op.name
        self.assumed_dtype = assumed_dtype

    def functions(self) -> Functions:
        return {**PLAIN, **{name: getattr(self, name) for name in self.FUNCTIONS}}

    def count(self) -> int:
        return len(self.dims)

    def in_place(self) -> int:
        return int(self.name.endswith("_"))

    def size(self, position: int) -> Any:
        return self.dims[position]

    def recorded_type(self, position: int) -> str | None:
        return dtypes.find(self.types[position]) if position < len(self.types) else None

    def dtype(self, position: int) -> str:
        if dtype := self.recorded_type(position) or self.assumed_dtype:
            return dtype
        if self.types and self.types[position] in ("", "Scalar", "ScalarList"):
            raise ValueError("the argument is not a tensor")
        raise Unknown(NO_TYPES)

    def arg(self, position: int, default: Any = _REQUIRED) -> Any:
        """Returns a recorded scalar or list, or `default` if the argument is None or was not recorded."""
        text = self.values[position] if position < len(self.values) else ""
        if text:
            return "inf" if text.endswith("inf") else json.loads(_TRAILING_POINT.sub("", text.lower()))
        if default is _REQUIRED:
            raise Unknown(f"its work depends on argument {position}, whose value this trace does not record")
        return default

    def flag(self, position: int, default: Any = _REQUIRED) -> int:
        """Returns a boolean argument as 0 or 1.

        Any other type raises an error, since the op's signature has changed.
        """
        value = self.arg(position, None)
        if self.is_tensor(position) or not isinstance(value, bool | None):
            raise ValueError("the argument is not a flag")
        return int(self.arg(position, default))

    def named_type(self, position: int, default: str | None = None) -> str | None:
        value = self.arg(position, None)
        return _SCALAR_TYPES.get(value, default) if type(value) is int else default

    def sum_type(self, position: int) -> str | None:
        """Returns a sum's dtype if it differs from the input's: the argument at `position`, or int64 for integers."""
        dtype = self.named_type(position, self.dtype(0) if dtypes.is_floating(self.dtype(0)) else "int64")
        return None if dtype == self.dtype(0) else dtype

    def axes(self, position: int) -> Any:
        """Returns the axes of a reduction.

        Some overloads have a flag or a dtype at that position, and reduce all axes.
        """
        value = self.arg(position, [])
        is_axis = type(value) is int and -len(self.dims[0]) <= value < len(self.dims[0])
        return value if is_axis or (isinstance(value, list) and self.dims[0]) else []

    def present(self, position: int) -> int:
        return int(position < len(self.dims) and bool(self.dims[position]))

    def is_tensor(self, position: int) -> int:
        """Returns 1 if the argument is a tensor. Unlike `present`, this includes a 0-dimensional tensor."""
        return int(bool(self.present(position) or self.recorded_type(position)))

    def stored(self, position: int) -> list[int]:
        """Returns the shape with each expanded (stride 0) axis set to 1, since its elements are read only once."""
        strides = self.strides[position] if position < len(self.strides) else []
        return [min(size, 1) if stride == 0 else size for size, stride in zip_longest(self.dims[position], strides)]

    def expanded(self, *positions: int) -> Any:
        """Returns the bytes that `expand` adds to the tensors' apparent size, or None if it adds none."""
        repeated = {position: numel(self.size(position)) - numel(self.stored(position)) for position in positions}
        added = [count * dtypes.DTYPES[self.dtype(position)].width for position, count in repeated.items() if count]
        return sum(added) or None

    def _shaped_positions(self, positions: tuple[int, ...]) -> list[int]:
        """Returns the positions of the tensors that have axes, or else that of the first 0-dimensional tensor."""
        with_axes = [position for position in positions if self.present(position)]
        return with_axes or [next(filter(self.is_tensor, positions), positions[0])]

    def tensors(self, *positions: int) -> str:
        return "+".join(
            f"{sizes(self.stored(position))}:{self.dtype(position)}" for position in self._shaped_positions(positions)
        )

    def result(self, dtype: str, *positions: int) -> str:
        """Returns the broadcast shape of the tensors, with `dtype`.

        A `dtype` of '' applies type promotion, and 'float' also promotes integers to fp32.
        """
        shaped = self._shaped_positions(positions)
        axes = zip_longest(*(reversed(self.dims[position]) for position in shaped), fillvalue=1)
        shape = [0 if 0 in axis else max(axis) for axis in axes][::-1]
        if dtype in ("", "float"):
            promoted = self.dtype(shaped[0]) if self.in_place() else self._promoted(shaped, positions)
            dtype = "fp32" if dtype and not dtypes.is_floating(promoted) else promoted
        return f"{sizes(shape)}:{dtype}"

    def _promoted(self, shaped: list[int], positions: tuple[int, ...]) -> str:
        """Returns the promoted dtype. Scalars and 0-dimensional tensors count only if they are of a higher kind.

        An example is a float beside integer tensors.
        """
        tensor_type = dtypes.promoted([self.dtype(position) for position in shaped])
        scalar_types = [
            dtype for position in positions if position not in shaped and (dtype := self._scalar_type(position))
        ]
        higher = [dtype for dtype in scalar_types if dtypes.kind(dtype) > dtypes.kind(tensor_type)]
        return dtypes.promoted(higher) if higher else tensor_type

    def _scalar_type(self, position: int) -> str | None:
        if dtype := self.recorded_type(position):
            return {"fp64": "fp32", "c128": "c64"}.get(dtype, dtype)  # Python scalars are recorded at full width
        text = self.values[position] if position < len(self.values) else ""
        if text in ("", "True", "False"):
            return None
        return "int64" if text.lstrip("-").isdigit() else "fp32"

    def joined(self, position: int) -> Any:
        """Returns the total number of elements in a list of tensors."""
        if not self.dims[position]:
            raise Unknown("its tensor list is too long for the profiler to record the shapes")
        return sum(numel(shape) for shape in self.dims[position])
