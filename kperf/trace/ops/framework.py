"""Ops that PyTorch recorded."""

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
    """The outermost op that has a formula takes the launch; failing that, the innermost op."""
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
    in_context = np.array([table.needs_context(name) for name in names])[ranges.text[op_range[rows]]]

    plain = rows[~in_context]
    which, used = factorize(ranges.text[op_range[plain]])
    sites = [table.site(_op(trace, index), options.dtype) for index in used.tolist()]
    calls = calls.claim(plain, sites, which, leaders(plain, lane[plain], op_range[plain]))

    rest = rows[in_context]
    which, cases = _cases(trace, rest, op_range[rest])
    sites = [table.site(_op(trace, index), options.dtype, context) for index, context in cases]
    return calls.claim(rest, sites, which, leaders(rest, lane[rest], op_range[rest]))


def _op(trace: Trace, index: int) -> FrameworkOp:
    text = trace.texts[index]
    assert isinstance(text, FrameworkOp)
    return text


def _known_ops(trace: Trace, names: list[str], table: aten.AtenTable, issued: Moments) -> Ints:
    known = trace.per_range([table.knows(name) for name in names])
    found = open_at(outermost, trace.ranges, known, issued)
    on_lists = trace.per_range([name.startswith("aten::_foreach_") for name in names])
    if not on_lists.any():
        return found
    # A foreach op whose tensors are not alike runs a plain op on each, and those record their own shapes.
    looped = on_lists.astype(np.int8)
    multi_tensor = trace.per_launch([MULTI_TENSOR in symbol.name for symbol in trace.symbols])
    looped[found[multi_tensor & (found != NONE)]] = 0
    inside = open_at(outermost, trace.ranges, known & ~on_lists, issued)
    return np.where(pick(looped, found, 0), inside, found)


def _cases(trace: Trace, rows: Ints, op_range: Ints) -> tuple[Ints, list[tuple[int, Context]]]:
    """The distinct pairs of an op's text and its context, and which of them each launch has."""
    which = np.zeros(len(rows), np.int32)
    cases: dict[tuple[int, Context], int] = {}
    if len(rows):
        surroundings = Surroundings(trace)
        symbol = trace.launches.symbol[rows]
        for index, members in split(op_range).items():
            context = surroundings.of(index, tuple(trace.symbols[each] for each in symbol[members].tolist()))
            which[members] = cases.setdefault((int(trace.ranges.text[index]), context), len(cases))
    return which, list(cases)
