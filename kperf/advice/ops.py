"""The top-level PyTorch ops of a sample step, each with everything that it launched. Times are in microseconds."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from kperf.records import dtypes, families
from kperf.records.sample import SampleStep, Text

if TYPE_CHECKING:
    from kperf.advice.step import Call

Shape = tuple[int, ...]
AUTOGRAD_NODE_PREFIX = "autograd::engine::evaluate_function: "
_DEFAULT_ELEMENT_BYTES = 4
_MAX_SAVED_INPUTS = 3  # enough for attention's query, key and value
# The backward pass of these ops needs none of their inputs.
_SAVES_NOTHING = re.compile(
    r"aten::(add|sub|neg|to|mean|sum|cat|stack|copy|clone|contiguous|reshape|fill|zero|relu|dropout)_?$"
)


@lru_cache(maxsize=1 << 14)
def parse_arguments(text: str) -> list[Any]:
    """Returns an op's recorded sizes, types or values, or an empty list if they were not recorded."""
    try:
        parsed = json.loads(text or "[]")
    except ValueError:
        return []
    return parsed if isinstance(parsed, list) else []


def shape_of(dims: Any) -> Shape:
    """Returns the shape, which is empty for a scalar and for anything that is not a tensor."""
    return tuple(dims) if isinstance(dims, list) and all(isinstance(size, int) for size in dims) else ()


def shapes_of(text: Text) -> list[Shape]:
    return [shape_of(dims) for dims in parse_arguments(text.dims)]


def _element_bytes(type_name: Any) -> float:
    dtype = dtypes.find(str(type_name).removeprefix("c10::"))
    return dtypes.DTYPES[dtype].width if dtype else _DEFAULT_ELEMENT_BYTES


@dataclass(eq=False)
class Op:
    """An op that is not nested in another op. In the backward pass, it lies directly in an autograd node."""

    text: Text
    range: int
    node: int  # the range of the innermost autograd node around it, or -1 in the forward pass
    calls: list["Call"] = field(default_factory=list)
    host_calls: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.text.name

    @property
    def is_forward(self) -> bool:
        return self.node < 0

    @property
    def shapes(self) -> list[Shape]:
        return shapes_of(self.text)

    @property
    def types(self) -> list[Any]:
        return parse_arguments(self.text.types)

    def int_argument(self, position: int) -> int | None:
        """Returns the argument at this position if it was recorded and is an integer."""
        values = parse_arguments(self.text.values)
        if position < len(values) and re.fullmatch(r"-?\d{1,19}", str(values[position])):
            return int(values[position])
        return None

    @property
    def is_matmul(self) -> bool:
        """Returns whether it launches a GEMM, a convolution or attention."""
        return any(call.family in families.MATRIX for call in self.calls)

    @property
    def is_optimizer(self) -> bool:
        return any(call.family == families.OPTIMIZER for call in self.calls)

    def input_bytes(self, count: int | None = None) -> float:
        """Returns the size of the tensors among its first `count` arguments, or among all of them."""
        arguments = zip(self.shapes[:count], self.types, strict=False)
        return sum(math.prod(shape) * _element_bytes(type_name) for shape, type_name in arguments if shape)


def calls_of(ops: Iterable[Op]) -> list["Call"]:
    return [call for op in ops for call in op.calls]


def host_calls_of(ops: Iterable[Op]) -> list[int]:
    return [index for op in ops for index in op.host_calls]


def top_level_ops(sample: SampleStep, calls: Sequence["Call"]) -> list[Op]:
    """Returns the ops in the order in which they began."""
    ops: list[Op] = []
    op_by_range: list[Op | None] = []
    node_by_range: list[int] = []
    for index, span in enumerate(sample.ranges):
        text = sample.texts[span.text]
        has_parent = 0 <= span.parent < index
        op = op_by_range[span.parent] if has_parent else None
        node = node_by_range[span.parent] if has_parent else -1
        if text.name.startswith(AUTOGRAD_NODE_PREFIX):
            op = None
            node = index
        elif op is None and text.kind == "op" and "::" in text.name and "autograd::" not in text.name:
            op = Op(text, index, node)
            ops.append(op)
        op_by_range.append(op)
        node_by_range.append(node)
    for index, host_call in enumerate(sample.host_calls):
        if host_call.range >= 0 and (op := op_by_range[host_call.range]):
            op.host_calls.append(index)
    for call in calls:
        range_index = sample.launches[min(call.launches)].range
        if range_index >= 0 and (op := op_by_range[range_index]):
            op.calls.append(call)
    return ops


def _has_weight(op: Op) -> bool:
    """Returns whether the op is a linear layer or a convolution, whose second argument is a weight."""
    if not op.is_matmul or len(op.shapes) < 2 or any(call.family == families.ATTENTION for call in op.calls):
        return False
    return len(op.shapes[1]) == 2 or "conv" in op.name


def saved_activation_bytes(ops: Sequence[Op]) -> float:
    """Returns what autograd saves of these forward ops for the backward pass: their inputs, without the weights."""
    total_bytes = 0.0
    previous: Op | None = None
    for op in ops:
        if not op.calls:
            continue
        if _has_weight(op):
            shares_input = previous is not None and previous.is_matmul and previous.shapes[:1] == op.shapes[:1]
            if not shares_input:
                total_bytes += op.input_bytes(1)
        elif not _SAVES_NOTHING.match(op.name):
            total_bytes += op.input_bytes(_MAX_SAVED_INPUTS)
        previous = op
    return total_bytes
