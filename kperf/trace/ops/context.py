"""Infers what an op's arguments leave out from its kernels, its nested ops and its neighbours."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kperf.records import dtypes
from kperf.trace.ops import parameters
from kperf.trace.ops.arguments import NO_TYPES, Arguments, Unknown, numel
from kperf.trace.ops.parameters import Parameter
from kperf.trace.tables import FrameworkOp, Symbol

_CAT_TYPE = re.compile(r"CatArrayBatchedCopy\w*<(?:[^<,]*OpaqueType<(\d+)|([^,]+))")
_BY_WIDTH = {1: "uint8", 2: "fp16", 4: "fp32", 8: "int64", 16: "c128"}
# Patterns for the dtype in a kernel's name, lowest precision first. cuBLAS and hipBLASLt use one or two letters.
_NAMED_TYPES = {
    "fp4": re.compile(r"(?i:e2m1|fp4)|nvjet_(sm\d+_)?o|Cijk_.{10}F4"),
    "fp8": re.compile(
        r"(?i:e4m3|e5m2|fp8(?!KVCache)|float8)|KVCacheDataType\)[12]|nvjet_(sm\d+_)?[qr]|Cijk_.{10}[FB]8"
    ),
    "wide": re.compile(r"(?i:f16|fp16|float16|half|tf32|f32f32|[hs]gemm)|nvjet_(sm\d+_)?[hst]|Cijk_.{10}[BHS]+_"),
}
_WINDOWED = "SlidingOrChunked"  # in the names of TensorRT-LLM's attention kernels
_PARTIAL_CONTEXT = "it attends to a sliding window or a chunk of the context, whose size the step's lengths do not give"

# Returns the keys of an op's declaration. A known op whose arguments do not fit has only `op`.
Declare = Callable[[FrameworkOp], Mapping[str, str]]


@dataclass(frozen=True)
class Context:
    kernels: tuple[Symbol, ...] = ()
    inner: tuple[FrameworkOp, ...] = ()
    in_optimizer: bool = False
    parameters: tuple[Parameter, ...] = field(default=(), hash=False)  # too long to hash for every call
    consumer: FrameworkOp | None = None  # the next op, if nothing else shows the size of the result
    neighbours: tuple[FrameworkOp, ...] = field(default=(), compare=False)  # the nearest first


class OpCall(Arguments):
    """The arguments of one call, plus the formula functions that need its context. These may set `assumption`."""

    CONTEXTUAL = (
        "lists",
        "list_elements",
        "list_dtype",
        "joined_dtype",
        "concatenated",
        "stacked",
        "indexed",
        "in_optimizer",
        "product_dtype",
        "cache_dtype",
        "query_dtype",
        "whole_context",
    )
    FUNCTIONS = Arguments.FUNCTIONS + CONTEXTUAL

    def __init__(self, op: FrameworkOp, assumed_dtype: str | None, context: Context, declare: Declare) -> None:
        super().__init__(op, assumed_dtype)
        self.context = context
        self._declare = declare
        self.assumption: str | None = None
        self._multi_tensor = [kernel for kernel in context.kernels if parameters.MULTI_TENSOR in kernel.name]

    def in_optimizer(self) -> int:
        return int(self.context.in_optimizer)

    def lists(self) -> int:
        """Returns how many of the arguments are lists of tensors."""
        return max(1, int(self.types.count("TensorList")))

    def list_dtype(self) -> str:
        types = {parameter.dtype for parameter in self.context.parameters}
        parameter_type = types.pop() if len(types) == 1 else None
        if dtype := parameters.element_type(self._multi_tensor) or self.assumed_dtype:
            return dtype
        if parameter_type:
            self.assumption = self.assumption or "its tensor lists have the dtype of the parameters"
            return parameter_type
        raise Unknown(NO_TYPES)

    def list_elements(self) -> Any:
        """Returns the number of elements in each tensor list of a multi-tensor op."""
        position = self.types.index("TensorList") if "TensorList" in self.types else 0
        if self.dims[position]:
            return self.joined(position)
        if self.name == "aten::_foreach_add_" and self.lists() == 1 and self.arg(self.count() - 1, None) == 1:
            self.assumption = "it adds 1 to an optimizer's step counters"
            return sum(parameters.blocks(self._multi_tensor)) or len(self._multi_tensor)
        elements, self.assumption = parameters.estimate(self._multi_tensor, self.context.parameters, self.list_dtype())
        return elements

    def joined_dtype(self, position: int) -> str:
        """Returns the dtype of the tensors that are concatenated. The kernel's name often gives only their width."""
        match = next(filter(None, (_CAT_TYPE.search(kernel.name) for kernel in self.context.kernels)), None)
        if match and match[2] and (stated := dtypes.find(match[2])):
            return stated
        inner = [dtype for _, dtype in _tensors(self.context.inner)]
        neighbours = list(_tensors(self.context.neighbours))
        shapes = self.dims[position]
        total = self.joined(position) if shapes else None
        same_size = [dtype for shape, dtype in neighbours if shape in shapes or numel(shape) == total]
        if match and match[1] and int(match[1]) in _BY_WIDTH:
            width = int(match[1])
            floating = [dtype for _, dtype in neighbours if dtypes.is_floating(dtype)]
            candidates = [*inner, *same_size, *floating, self.assumed_dtype, _BY_WIDTH[width]]
            return next(dtype for dtype in candidates if dtype and dtypes.DTYPES[dtype].width == width)
        if inner:  # it copied the tensors one by one, as it does when their dtypes differ
            return min(inner, key=lambda name: dtypes.DTYPES[name].width)
        if self.assumed_dtype:
            return self.assumed_dtype
        if not same_size:
            raise Unknown(NO_TYPES)
        self.assumption = "its tensors have the dtype of a same-sized tensor in a neighbouring op"
        return same_size[0]

    def concatenated(self) -> Any:
        """Returns the elements of a `cat`. If its list is too long to be recorded, the next op may show the result."""
        if self.dims[0] or not self.context.consumer:
            return self.joined(0)
        # The kernel's grid.y is the number of tensors, and each adds at least 1 to the concatenated axis.
        grids = [kernel.grid.split("x") for kernel in self.context.kernels if _CAT_TYPE.search(kernel.name)]
        parts = sum(int(grid[1]) for grid in grids if len(grid) > 1)
        axis = self.arg(1, 0)
        for shape, dtype in _tensors([self.context.consumer]):
            if -len(shape) <= axis < len(shape) and 0 < parts <= shape[axis] and dtype == self.joined_dtype(0):
                self.assumption = "the next op takes its result"
                return numel(shape)
        return self.joined(0)

    def stacked(self) -> Any:
        """Returns the elements of a `stack`.

        If its list is too long to be recorded, its views of the tensors show them.
        """
        if self.dims[0]:
            return self.joined(0)
        views = [Arguments(op) for op in self.context.inner if op.name in ("aten::unsqueeze", "aten::view")]
        return sum(numel(view.size(0)) for view in views) or self.joined(0)

    def indexed(self) -> Any:
        """Returns the shape of `x[indices]`.

        The op takes a view of `x` in that shape, with stride 0 on the indexed axes.
        """
        for view in (Arguments(op) for op in self.context.inner if op.name == "aten::as_strided"):
            is_input = view.recorded_type(0) == self.recorded_type(0) and numel(view.size(0)) == numel(self.size(0))
            if is_input and 0 in view.arg(2, []):
                return view.arg(1)
        raise Unknown("the trace does not record its indices")

    def product_dtype(self, position: int) -> str:
        """Returns the dtype of a layer's GEMM, for a layer that may quantize its input first."""
        stated = [work["dtype"] for work in self._nested_declarations("gemm") if "dtype" in work]
        dtype = next(iter(stated), None) or _dtype_in_kernel_names(self.context.kernels)
        if not dtype:
            raise Unknown("neither the ops inside it nor its kernels' names show whether its GEMM runs in fp8")
        return self.dtype(position) if dtype == "wide" else dtype

    def cache_dtype(self, row: int) -> str:
        """Returns the dtype of an attention layer's KV cache.

        A 3-D cache has at least `row` elements in its last axis.
        """
        largest_argument = max(numel(shape) for shape in self.dims)
        cache_types = [
            "fp8" if dtype == "uint8" else dtype  # vLLM stores fp8 as uint8
            for shape, dtype in _tensors(self.context.inner)
            if (len(shape) > 3 or (len(shape) == 3 and shape[2] >= row)) and numel(shape) > largest_argument
            if dtypes.DTYPES[dtype].width <= 2 or dtype == self.dtype(0)
        ]
        if cache_types:
            return min(cache_types, key=lambda name: dtypes.DTYPES[name].width)
        if self.dtype(0) == "fp8" or _dtype_in_kernel_names(self.context.kernels) == "fp8":
            return "fp8"
        raise Unknown("neither the ops inside it nor its kernels' names show the dtype of its KV cache")

    def query_dtype(self, cache: str) -> str:
        """Returns the dtype of an attention layer's matmuls.

        The layer may quantize its queries to match the KV cache.
        """
        stated = [work["dtype"] for work in self._nested_declarations("attention") if "dtype" in work]
        if not stated and cache == "fp8" != self.dtype(0):
            self.assumption = "its matmuls run in fp8, the dtype of its KV cache"
            return cache
        return min(stated, key=lambda name: dtypes.DTYPES[name].width, default=self.dtype(0))

    def whole_context(self) -> int:
        """Returns 1, or raises `Unknown` if a nested op or kernel shows that attention skips part of the context."""
        is_partial = any("window" in work or "dtype" not in work for work in self._nested_declarations("attention"))
        if is_partial or any(_WINDOWED in kernel.name for kernel in self.context.kernels):
            raise Unknown(_PARTIAL_CONTEXT)
        return 1

    def _nested_declarations(self, kind: str) -> list[Mapping[str, str]]:
        return [work for work in map(self._declare, self.context.inner) if work.get("op", "").endswith(kind)]


def _dtype_in_kernel_names(kernels: Iterable[Symbol]) -> str | None:
    names = {kernel.name for kernel in kernels}
    return next((dtype for dtype, pattern in _NAMED_TYPES.items() if any(map(pattern.search, names))), None)


def _tensors(ops: Iterable[FrameworkOp]) -> Iterator[tuple[list[int], str]]:
    for op in ops:
        arguments = Arguments(op)
        for position in range(arguments.count()):
            if dtype := arguments.recorded_type(position):
                yield arguments.size(position), dtype
