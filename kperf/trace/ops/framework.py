"""Assigns the ops that the PyTorch profiler recorded."""

import numpy as np

from kperf.records import ReadOptions
from kperf.trace.arrays import factorize, pick, split
from kperf.trace.nesting import Moments, innermost, open_at, outermost
from kperf.trace.ops import aten
from kperf.trace.ops.calls import Calls, leaders
from kperf.trace.ops.context import Context
from kperf.trace.ops.parameters import MULTI_TENSOR
from kperf.trace.ops.surroundings import Surroundings
from kperf.trace.tables import NONE, Bools, FrameworkOp, Ints, Trace


def claim(trace: Trace, lane: Ints, issued: Moments, calls: Calls, allowed: Bools, options: ReadOptions) -> Calls:
    """Returns the calls with each launch in the outermost op that has a formula, or else in the innermost op."""
    names = [text.name if isinstance(text, FrameworkOp) else "" for text in trace.texts]
    if not any(names):
        return calls
    table = aten.AtenTable(options.ops)
    ranges = trace.ranges
    op_range = _known_ops(trace, names, table, issued)
    nearest = open_at(innermost, ranges, trace.per_range([aten.is_op(name) for name in names]), issued)
    np.copyto(op_range, nearest, where=op_range == NONE)
    # The op around a graph launch says nothing about the kernels inside.
    rows = np.flatnonzero((op_range != NONE) & calls.free & allowed & (trace.launches.replay == NONE))
    needs_context = np.array([table.needs_context(name) for name in names])[ranges.text[op_range[rows]]]

    plain = rows[~needs_context]
    which, used = factorize(ranges.text[op_range[plain]])
    sites = [table.site(_op(trace, index), options.dtype) for index in used.tolist()]
    calls = calls.claim(plain, sites, which, leaders(plain, lane[plain], op_range[plain]))

    contextual = rows[needs_context]
    which, cases = _cases(trace, contextual, op_range[contextual])
    sites = [table.site(_op(trace, index), options.dtype, context) for index, context in cases]
    return calls.claim(contextual, sites, which, leaders(contextual, lane[contextual], op_range[contextual]))


def _op(trace: Trace, index: int) -> FrameworkOp:
    text = trace.texts[index]
    assert isinstance(text, FrameworkOp)
    return text


def _known_ops(trace: Trace, names: list[str], table: aten.AtenTable, issued: Moments) -> Ints:
    """Returns the outermost op with a formula around each launch, or NONE."""
    known = trace.per_range([table.knows(name) for name in names])
    op_range = open_at(outermost, trace.ranges, known, issued)
    is_foreach = trace.per_range([name.startswith("aten::_foreach_") for name in names])
    if not is_foreach.any():
        return op_range
    # On its slow path, a foreach op runs a plain op on each tensor, and those ops record their own shapes.
    is_slow_path = is_foreach.astype(np.int8)
    multi_tensor = trace.per_launch([MULTI_TENSOR in symbol.name for symbol in trace.symbols])
    is_slow_path[op_range[multi_tensor & (op_range != NONE)]] = 0
    inside = open_at(outermost, trace.ranges, known & ~is_foreach, issued)
    return np.where(pick(is_slow_path, op_range, 0), inside, op_range)


def _cases(trace: Trace, rows: Ints, op_range: Ints) -> tuple[Ints, list[tuple[int, Context]]]:
    """Returns an index for each launch, and the distinct pairs of an op's text and context that it indexes."""
    which = np.zeros(len(rows), np.int32)
    cases: dict[tuple[int, Context], int] = {}
    if len(rows):
        surroundings = Surroundings(trace)
        symbol = trace.launches.symbol[rows]
        for index, members in split(op_range).items():
            context = surroundings.of(index, tuple(trace.symbols[code] for code in symbol[members].tolist()))
            which[members] = cases.setdefault((int(trace.ranges.text[index]), context), len(cases))
    return which, list(cases)
