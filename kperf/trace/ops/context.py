"""What an op's arguments leave out, taken from its kernels and from the ops in and around it."""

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
# The types that kernels' names show, the narrowest first. cuBLAS and hipBLASLt spell each with a letter or two.
_NAMED_TYPES = {
    "fp4": re.compile(r"(?i:e2m1|fp4)|nvjet_(sm\d+_)?o|Cijk_.{10}F4"),
    "fp8": re.compile(
        r"(?i:e4m3|e5m2|fp8(?!KVCache)|float8)|KVCacheDataType\)[12]|nvjet_(sm\d+_)?[qr]|Cijk_.{10}[FB]8"
    ),
    "wide": re.compile(r"(?i:f16|fp16|float16|half|tf32|f32f32|[hs]gemm)|nvjet_(sm\d+_)?[hst]|Cijk_.{10}[BHS]+_"),
}
_WINDOWED = "SlidingOrChunked"  # in the names of TensorRT-LLM's attention kernels
_NOT_WHOLE = "it attends to a window or to a part of the context, whose size the step's lengths do not give"

# The keys of an op's declaration. A listed op whose arguments do not fit has only `op`.
Declare = Callable[[FrameworkOp], Mapping[str, str]]


@dataclass(frozen=True)
class Context:
    kernels: tuple[Symbol, ...] = ()
    inner: tuple[FrameworkOp, ...] = ()
    in_optimizer: bool = False
    parameters: tuple[Parameter, ...] = field(default=(), hash=False)  # too long to hash for every call
    consumer: FrameworkOp | None = None  # the next op, where the size of a result can come from nowhere else
    neighbours: tuple[FrameworkOp, ...] = field(default=(), compare=False)  # the nearest first


class OpCall(Arguments):
    """The arguments of one call, with the functions that need its context. Those may leave an assumption."""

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
        """How many of the arguments are lists of tensors."""
        return max(1, int(self.types.count("TensorList")))

    def list_dtype(self) -> str:
        types = {parameter.dtype for parameter in self.context.parameters}
        only = types.pop() if len(types) == 1 else None
        if found := parameters.element_type(self._multi_tensor) or self.assumed_dtype:
            return found
        if only:
            self.assumption = self.assumption or "its lists have the type of the parameters"
            return only
        raise Unknown(NO_TYPES)

    def list_elements(self) -> Any:
        """The elements of each list of a multi-tensor op."""
        position = self.types.index("TensorList") if "TensorList" in self.types else 0
        if self.dims[position]:
            return self.joined(position)
        if self.name == "aten::_foreach_add_" and self.lists() == 1 and self.arg(self.count() - 1, None) == 1:
            self.assumption = "it adds 1 to an optimizer's step counters"
            return sum(parameters.blocks(self._multi_tensor)) or len(self._multi_tensor)
        elements, self.assumption = parameters.estimate(self._multi_tensor, self.context.parameters, self.list_dtype())
        return elements

    def joined_dtype(self, position: int) -> str:
        """The type of a list that is concatenated. The kernel's name often gives only its width."""
        named = next(filter(None, (_CAT_TYPE.search(kernel.name) for kernel in self.context.kernels)), None)
        if named and named[2] and (found := dtypes.find(named[2])):
            return found
        inner = [dtype for _, dtype in _tensors(self.context.inner)]
        around = list(_tensors(self.context.neighbours))
        shapes = self.dims[position]
        total = self.joined(position) if shapes else None
        alike = [dtype for shape, dtype in around if shape in shapes or numel(shape) == total]
        if named and named[1] and int(named[1]) in _BY_WIDTH:
            floating = [dtype for _, dtype in around if dtypes.is_floating(dtype)]
            candidates = [*inner, *alike, *floating, self.assumed_dtype, _BY_WIDTH[int(named[1])]]
            return next(
                candidate for candidate in candidates if candidate and dtypes.DTYPES[candidate].width == int(named[1])
            )
        if inner:  # it copied the tensors one by one, as it does when their types differ
            return min(inner, key=lambda name: dtypes.DTYPES[name].width)
        if self.assumed_dtype:
            return self.assumed_dtype
        if not alike:
            raise Unknown(NO_TYPES)
        self.assumption = "its tensors have the type of one of their size in a neighbouring op"
        return alike[0]

    def concatenated(self) -> Any:
        """The elements of a concatenation. Where its list is too long, the op that follows may show the result."""
        if self.dims[0] or not self.context.consumer:
            return self.joined(0)
        # The second axis of the kernel's grid counts the tensors, and each adds to the axis along which they join.
        grids = [kernel.grid.split("x") for kernel in self.context.kernels if _CAT_TYPE.search(kernel.name)]
        parts = sum(int(grid[1]) for grid in grids if len(grid) > 1)
        axis = self.arg(1, 0)
        for shape, dtype in _tensors([self.context.consumer]):
            if -len(shape) <= axis < len(shape) and 0 < parts <= shape[axis] and dtype == self.joined_dtype(0):
                self.assumption = "the next op takes its result"
                return numel(shape)
        return self.joined(0)

    def stacked(self) -> Any:
        """The elements of a stack. Where its list is too long, the views that it takes of the tensors show them."""
        if self.dims[0]:
            return self.joined(0)
        views = [Arguments(op) for op in self.context.inner if op.name in ("aten::unsqueeze", "aten::view")]
        return sum(numel(view.size(0)) for view in views) or self.joined(0)

    def indexed(self) -> Any:
        """The shape of `x[indices]`. The op views `x` in that shape, with stride 0 along the indexed axes."""
        for view in (Arguments(op) for op in self.context.inner if op.name == "aten::as_strided"):
            is_input = view.recorded_type(0) == self.recorded_type(0) and numel(view.size(0)) == numel(self.size(0))
            if is_input and 0 in view.arg(2, []):
                return view.arg(1)
        raise Unknown("the trace does not record its indices")

    def product_dtype(self, position: int) -> str:
        """The type in which a layer multiplies, if it may quantise its input first."""
        stated = [work["dtype"] for work in self._inside("gemm") if "dtype" in work]
        found = next(iter(stated), None) or _named_type(self.context.kernels)
        if not found:
            raise Unknown("neither the ops inside it nor its kernels' names show whether it multiplies in fp8")
        return self.dtype(position) if found == "wide" else found

    def cache_dtype(self, row: int) -> str:
        """The type of an attention layer's KV pool. A pool of three axes has at least `row` elements in its last."""
        own = max(numel(shape) for shape in self.dims)
        pools = [
            "fp8" if dtype == "uint8" else dtype  # vLLM keeps fp8 in bytes
            for shape, dtype in _tensors(self.context.inner)
            if (len(shape) > 3 or (len(shape) == 3 and shape[2] >= row)) and numel(shape) > own
            if dtypes.DTYPES[dtype].width <= 2 or dtype == self.dtype(0)
        ]
        if pools:
            return min(pools, key=lambda name: dtypes.DTYPES[name].width)
        if self.dtype(0) == "fp8" or _named_type(self.context.kernels) == "fp8":
            return "fp8"
        raise Unknown("neither the ops inside it nor its kernels' names show the type of its KV cache")

    def query_dtype(self, cache: str) -> str:
        """The type in which an attention layer multiplies. It may quantise its queries to match the cache."""
        stated = [work["dtype"] for work in self._inside("attention") if "dtype" in work]
        if not stated and cache == "fp8" != self.dtype(0):
            self.assumption = "it multiplies in fp8, the type of its cache"
            return cache
        return min(stated, key=lambda name: dtypes.DTYPES[name].width, default=self.dtype(0))

    def whole_context(self) -> int:
        """Refuses an attention layer whose inner op or kernel shows that it leaves keys out."""
        is_partial = any("window" in work or "dtype" not in work for work in self._inside("attention"))
        if is_partial or any(_WINDOWED in kernel.name for kernel in self.context.kernels):
            raise Unknown(_NOT_WHOLE)
        return 1

    def _inside(self, kind: str) -> list[Mapping[str, str]]:
        return [work for work in map(self._declare, self.context.inner) if work.get("op", "").endswith(kind)]


def _named_type(kernels: Iterable[Symbol]) -> str | None:
    names = {kernel.name for kernel in kernels}
    return next((dtype for dtype, pattern in _NAMED_TYPES.items() if any(map(pattern.search, names))), None)


def _tensors(ops: Iterable[FrameworkOp]) -> Iterator[tuple[list[int], str]]:
    for op in ops:
        arguments = Arguments(op)
        for position in range(arguments.count()):
            if dtype := arguments.recorded_type(position):
                yield arguments.size(position), dtype
