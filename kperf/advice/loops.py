"""Finds the loops of a sample step whose iterations are independent of each other.

A model's layers and an RNN's time steps repeat too. A trace does not record which tensor an op reads, so a loop counts
only if the shapes show that each iteration starts from its own input.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kperf.advice.ops import Op, Shape
from kperf.advice.step import AnalysedStep

Iterations = list[list[Op]]  # the ops of each iteration
Column = Sequence[Op]  # the same op in each iteration

_MIN_ITERATIONS = 4
_MIN_TENSORS = 12  # a loop over fewer tensors is not worth the foreach ops
_MAX_SHORT_PERIOD = 64  # every period up to this many ops is tried
_MAX_LONG_PERIODS = 64  # a longer one is tried if it is among the most common distances between equal ops
_MAX_START_OFFSET = 3  # how far into a repetition to look for the slice that begins an iteration
_SPLIT_LOOKBACK = 16  # how many ops before a loop to search for the split that feeds it
_MAX_BACKWARD_SLACK = 8  # a backward iteration has up to this many fewer nodes than an equal share of all nodes
_MAX_COUNT_DIFFERENCE = 2  # between the iterations of a loop and those of its backward pass

_SLICES = ("aten::select", "aten::slice", "aten::narrow")
_SPLITS = ("aten::unbind", "aten::chunk", "aten::split")
_HOST_READS = ("aten::item", "aten::is_nonzero", "aten::equal")
_RECURRENT = re.compile(r"aten::(tanh|sigmoid|\w*(lstm|gru|rnn)\w*)_?$")


class Loop(NamedTuple):
    over: str  # micro-batches, slices, experts or tensors
    iterations: Iterations
    backward: Iterations = []  # noqa: RUF012


class _Repetition(NamedTuple):
    """A segment of a sequence that repeats with some period."""

    start: int
    period: int
    length: int


class _Piece(NamedTuple):
    """Describes a tensor of which every iteration takes a different slice."""

    other_dims: Shape  # its shape without the sliced axis
    axis: int

    def matches(self, shape: Shape) -> bool:
        return self.other_dims in (shape, _without_axis(shape, self.axis))


def find(step: AnalysedStep) -> list[Loop]:
    batches = step.micro_batches
    if len(batches) > 1 and len({tuple(op.name for op in batch if op.is_matmul) for batch in batches}) == 1:
        return [Loop("micro-batches", batches)]
    forward = [op for op in step.ops if op.is_forward and not op.is_optimizer]
    loops = []
    claimed: set[Op] = set()
    for start, period, length in _repetitions([op.name for op in forward], _likely_periods(forward)):
        # The ops just before a loop may happen to equal those that end its iterations.
        candidates = range(start, start + _MAX_START_OFFSET)
        first = next((index for index in candidates if forward[index].name in _SLICES), start)
        iterations = [forward[index : index + period] for index in range(first, start + length - period + 1, period)]
        if len(iterations) < _MIN_ITERATIONS or not claimed.isdisjoint([*iterations[1], *iterations[-2]]):
            continue
        if over := _loop_kind(iterations, forward[max(first - _SPLIT_LOOKBACK, 0) : first]):
            loops.append(Loop(over, iterations))
            claimed.update(op for iteration in iterations for op in iteration)
    return _with_backward(step, loops) if loops and step.is_training else loops


def _likely_periods(ops: list[Op]) -> set[int]:
    """Returns the most common distances between ops of equal name and shape, which may be the periods of long loops."""
    positions = defaultdict(list)
    for index, op in enumerate(ops):
        if op.name in _SLICES or op.calls:
            positions[op.name, op.text.dims].append(index)
    distances = Counter(
        later - earlier
        for indices in positions.values()
        if len(indices) >= _MIN_ITERATIONS
        for earlier, later in pairwise(indices)
    )
    return {distance for distance, _ in distances.most_common(_MAX_LONG_PERIODS)}


def _repetitions(names: Sequence[str], long_periods: set[int]) -> list[_Repetition]:
    """Returns the repeating segments, longest first, each with its shortest period."""
    _, codes = np.unique(np.array(names, str), return_inverse=True)
    period_by_segment: dict[tuple[int, int], int] = {}
    for period in sorted({*range(1, _MAX_SHORT_PERIOD + 1), *long_periods}):
        if _MIN_ITERATIONS * period > len(names):
            break
        is_repeated = np.concatenate([[0], codes[period:] == codes[:-period], [0]])
        runs = np.flatnonzero(np.diff(is_repeated)).reshape(-1, 2)  # the start and end of each run of ones
        is_long_enough = runs[:, 1] - runs[:, 0] >= (_MIN_ITERATIONS - 1) * period
        for start, end in runs[is_long_enough].tolist():
            period_by_segment.setdefault((start, end + period), period)
    repetitions = [_Repetition(start, period, end - start) for (start, end), period in period_by_segment.items()]
    return sorted(repetitions, key=lambda repetition: -repetition.length)


def _loop_kind(iterations: Iterations, preceding: list[Op]) -> str | None:
    """Returns what the loop runs over, or None if its iterations may depend on each other."""
    columns = [column for column in zip(*iterations, strict=True) if any(op.calls for op in column)]
    if not columns or not all(column[0].text.dims for column in columns):
        return None
    matmuls = [column for column in columns if any(op.is_matmul for op in column)]
    if matmuls and all(map(_has_uneven_rows, matmuls)):
        return "experts"
    if any(column[0].name in _HOST_READS for column in columns):  # the host reads each result, which is another problem
        return None
    # Libraries such as DDP also copy one tensor after another, and their users cannot change that.
    does_arithmetic = any(
        op.calls and op.name.startswith("aten::") and op.name not in ("aten::copy_", "aten::to") for op in iterations[0]
    )
    if does_arithmetic and not matmuls and len(iterations) >= _MIN_TENSORS:
        input_shapes = {op.shapes[0] for op in columns[0] if op.shapes}
        if len(input_shapes) > 2:
            return "tensors"
    return "slices" if _starts_from_a_slice(iterations, preceding, [column[1] for column in columns]) else None


def _has_uneven_rows(column: Column) -> bool:
    """Returns whether weights of one shape get row counts that go up and down, as the experts of an MoE layer do."""
    shapes = [op.shapes for op in column if len(op.shapes) > 1]
    row_counts = [arguments[0][:-1] for arguments in shapes]
    is_monotonic = row_counts in (sorted(row_counts), sorted(row_counts, reverse=True))
    return not is_monotonic and len(set(row_counts)) > 2 and len({arguments[1] for arguments in shapes}) == 1


def _without_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _split_axis_and_count(op: Op) -> tuple[int, float]:
    """Returns the axis along which `unbind`, `chunk` or `split` cuts, and the number of pieces."""
    shape = op.shapes[0]
    axis = op.int_argument(1 if op.name == "aten::unbind" else 2) or 0  # `dim` defaults to 0
    length = shape[axis % len(shape)]
    if op.name == "aten::unbind":
        return axis, length
    size = op.int_argument(1) or 1  # a list of sizes is not recorded as an integer
    return axis, size if op.name == "aten::chunk" else length / size


def _pieces(iterations: Iterations, preceding: list[Op]) -> Iterator[_Piece]:
    cuts = []
    for column in zip(*iterations, strict=True):
        slices_one_shape = column[0].name in _SLICES and len({op.text.dims for op in column}) == 1
        if slices_one_shape and len({op.int_argument(2) for op in column}) == len(column):
            cuts.append((column[0], column[0].int_argument(1)))
    for op in preceding:
        if op.name in _SPLITS and op.shapes and op.shapes[0]:
            split_axis, count = _split_axis_and_count(op)
            if abs(count - len(iterations)) <= 1:
                cuts.append((op, split_axis))
    for op, axis in cuts:
        if op.shapes and (shape := op.shapes[0]) and axis is not None:
            yield _Piece(_without_axis(shape, axis % len(shape)), axis % len(shape))


def _combines_two_tensors(op: Op) -> bool:
    if op.name in ("aten::cat", "aten::addmm"):
        return True
    if op.is_matmul or op.name == "aten::copy_" or len(op.shapes) < 2:
        return False
    return bool(op.shapes[0]) and op.shapes[0] == op.shapes[1]


def _starts_from_a_slice(iterations: Iterations, preceding: list[Op], gpu_ops: list[Op]) -> bool:
    """Returns whether an iteration, whose ops with launches are `gpu_ops`, reads only its own slices."""
    pieces = list(_pieces(iterations, preceding))
    input_shape = gpu_ops[0].shapes[0] if gpu_ops[0].shapes else ()
    input_piece = next((piece for piece in pieces if input_shape and piece.matches(input_shape)), None)
    recurrent_ops = [op for op in gpu_ops if _RECURRENT.match(op.name)]
    if input_piece is None or any("cell" in op.name for op in recurrent_ops):
        return False
    # Combining n pieces takes n - 1 binary ops. One more is a residual, or else reads the previous iteration's state.
    if sum(map(_combines_two_tensors, gpu_ops)) < len(pieces):
        return True
    ends_in_a_scalar = not any(gpu_ops[-1].shapes)
    has_matmul = any(op.is_matmul for op in gpu_ops)
    return input_piece.axis == 0 and not recurrent_ops and (ends_in_a_scalar or has_matmul)


def _with_backward(step: AnalysedStep, loops: list[Loop]) -> list[Loop]:
    """Gives each loop the segment of the backward pass that repeats as often. The last loop's segment comes first."""
    ops_by_node = defaultdict(list)
    for op in step.ops:
        if not op.is_forward:
            ops_by_node[op.node].append(op)
    names = [step.range_name(node) for node in ops_by_node]
    nodes = list(ops_by_node.values())
    equal_shares = {len(names) // len(loop.iterations) for loop in loops}
    periods = {share - slack for share in equal_shares for slack in range(min(_MAX_BACKWARD_SLACK, share))}
    repetitions = _repetitions(names, periods)
    claimed: set[int] = set()

    def claim_backward(loop: Loop) -> Iterations:
        for start, period, length in repetitions:
            count = length // period
            if abs(count - len(loop.iterations)) <= _MAX_COUNT_DIFFERENCE and start + period not in claimed:
                end = start + period * count
                claimed.update(range(start, end))
                return [[op for node in nodes[i : i + period] for op in node] for i in range(start, end, period)]
        return []

    return [
        loop if loop.over == "tensors" else loop._replace(backward=claim_backward(loop)) for loop in reversed(loops)
    ]
