"""A recorded op's arguments, as the functions that an [[aten]] entry may call."""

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
_BARE_POINT = re.compile(r"\.(?!\d)")  # PyTorch writes 2.0 as "2.", which is not JSON
# A trace records an argument that names a type as its number in c10::ScalarType.
_SCALAR_TYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "fp16", "fp32", "fp64"])),
    **{9: "c64", 10: "c128", 11: "bool", 15: "bf16"},
    **dict.fromkeys(range(23, 27), "fp8"),
}


class Unknown(KperfError):
    """The trace does not hold something that the op's work depends on."""


def sizes(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "1"


def numel(shape: list[int]) -> Any:
    return number(math.prod(number(size) for size in shape))


def _per_axis(*lists: list[int]) -> list[list[Any]]:
    """Pairs the lists up by axis. A list of one value serves every axis of the first."""
    axes = zip(*(values * len(lists[0]) if len(values) == 1 else values for values in lists), strict=True)
    return [[number(value) for value in axis] for axis in axes]


def _unconvolved(*lists: list[int]) -> list[int]:
    """The output size of a transposed convolution: size, kernel, stride, padding, dilation, output padding."""
    return [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in _per_axis(*lists)]


def _pooled(*lists: list[int]) -> list[int]:
    """The output size of pooling, rounded down: size, kernel, stride, padding, dilation."""
    return [max(1, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in _per_axis(*lists)]


def _padded(shape: list[int], padding: list[int]) -> list[int]:
    """The padding comes in pairs, from the last axis backwards."""
    added = [number(before) + number(after) for before, after in zip(padding[::2], padding[1::2], strict=True)]
    return [size + more for size, more in zip_longest(reversed(shape), added, fillvalue=0)][::-1]


PLAIN: Functions = {
    **ARITHMETIC,
    "numel": numel,
    "sizes": sizes,
    "unconvolved": _unconvolved,
    "pooled": _pooled,
    "padded": _padded,
    "tensor": lambda shape, dtype: f"{sizes(shape if isinstance(shape, list) else [shape])}:{dtype}",
    "both": lambda *tensors: "+".join(tensors),
}


class Arguments:
    """Each function takes the positions of the op's arguments."""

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
        if found := self.recorded_type(position) or self.assumed_dtype:
            return found
        if self.types and self.types[position] in ("", "Scalar", "ScalarList"):
            raise ValueError("the argument is not a tensor")
        raise Unknown(NO_TYPES)

    def arg(self, position: int, default: Any = _REQUIRED) -> Any:
        """A recorded scalar or list. None, and what the trace does not record, give the default."""
        text = self.values[position] if position < len(self.values) else ""
        if text:
            return "inf" if text.endswith("inf") else json.loads(_BARE_POINT.sub("", text.lower()))
        if default is _REQUIRED:
            raise Unknown(f"its work depends on argument {position}, whose value this trace does not record")
        return default

    def flag(self, position: int, default: Any = _REQUIRED) -> int:
        """Anything but a truth value here means that the signature has moved."""
        value = self.arg(position, None)
        if self.is_tensor(position) or not isinstance(value, bool | None):
            raise ValueError("the argument is not a flag")
        return int(self.arg(position, default))

    def named_type(self, position: int, default: str | None = None) -> str | None:
        value = self.arg(position, None)
        return _SCALAR_TYPES.get(value, default) if type(value) is int else default

    def sum_type(self, position: int) -> str | None:
        """The type of a sum, where it is not its input's: the one named at `position`, or int64 for whole numbers."""
        found = self.named_type(position, self.dtype(0) if dtypes.is_floating(self.dtype(0)) else "int64")
        return None if found == self.dtype(0) else found

    def axes(self, position: int) -> Any:
        """The axes of a reduction. Some overloads have a flag or a type in that place; they reduce all."""
        value = self.arg(position, [])
        is_axis = type(value) is int and -len(self.dims[0]) <= value < len(self.dims[0])
        return value if is_axis or (isinstance(value, list) and self.dims[0]) else []

    def present(self, position: int) -> int:
        return int(position < len(self.dims) and bool(self.dims[position]))

    def is_tensor(self, position: int) -> int:
        """Unlike `present`, this is true of a tensor with no axes."""
        return int(bool(self.present(position) or self.recorded_type(position)))

    def stored(self, position: int) -> list[int]:
        """The shape without its expanded axes, whose elements are read once."""
        strides = self.strides[position] if position < len(self.strides) else []
        return [min(size, 1) if stride == 0 else size for size, stride in zip_longest(self.dims[position], strides)]

    def expanded(self, *positions: int) -> Any:
        """The bytes that the tensors only seem to hold, by repeating elements; None if there are none."""
        repeated = {position: numel(self.size(position)) - numel(self.stored(position)) for position in positions}
        return sum(count * dtypes.DTYPES[self.dtype(at)].width for at, count in repeated.items() if count) or None

    def _real(self, positions: tuple[int, ...]) -> list[int]:
        with_axes = [position for position in positions if self.present(position)]
        return with_axes or [next(filter(self.is_tensor, positions), positions[0])]

    def tensors(self, *positions: int) -> str:
        return "+".join(f"{sizes(self.stored(p))}:{self.dtype(p)}" for p in self._real(positions))

    def result(self, dtype: str, *positions: int) -> str:
        """The broadcast of the tensors, in `dtype`. For '' they are promoted; 'float' also makes whole numbers fp32."""
        real = self._real(positions)
        axes = zip_longest(*(reversed(self.dims[position]) for position in real), fillvalue=1)
        shape = [0 if 0 in axis else max(axis) for axis in axes][::-1]
        if dtype in ("", "float"):
            promoted = self.dtype(real[0]) if self.in_place() else self._promoted(real, positions)
            dtype = "fp32" if dtype and not dtypes.is_floating(promoted) else promoted
        return f"{sizes(shape)}:{dtype}"

    def _promoted(self, real: list[int], positions: tuple[int, ...]) -> str:
        """Numbers and tensors with no axes count only if they are of a higher kind: a float beside integers."""
        found = dtypes.promoted([self.dtype(position) for position in real])
        lesser = [dtype for position in positions if position not in real and (dtype := self._number_type(position))]
        higher = [dtype for dtype in lesser if dtypes.kind(dtype) > dtypes.kind(found)]
        return dtypes.promoted(higher) if higher else found

    def _number_type(self, position: int) -> str | None:
        if dtype := self.recorded_type(position):
            return {"fp64": "fp32", "c128": "c64"}.get(dtype, dtype)  # Python's numbers are recorded at full width
        text = self.values[position] if position < len(self.values) else ""
        if text in ("", "True", "False"):
            return None
        return "int64" if text.lstrip("-").isdigit() else "fp32"

    def joined(self, position: int) -> Any:
        """All the elements of a list of tensors."""
        if not self.dims[position]:
            raise Unknown("the trace does not record the shapes of so long a list of tensors")
        return sum(numel(shape) for shape in self.dims[position])
