"""Assigns the ops that ranges declare, such as `qkv op=gemm M=2 …`."""

from dataclasses import replace

import numpy as np

from kperf.records import shapes
from kperf.trace.arrays import factorize, pick
from kperf.trace.nesting import Moments, innermost, open_at, parents
from kperf.trace.ops.calls import Calls, Site, leaders
from kperf.trace.tables import NONE, Bools, Frame, Ints, Trace, name_of

_NESTED = (
    "its range contains another op's range, which takes some of its launches; declare only the inner ops or the outer "
    "one"
)


def claim(trace: Trace, lane: Ints, issued: Moments, calls: Calls) -> Calls:
    """Returns the calls with each launch in the innermost declaring range around its API call.

    A graph node uses the range that was open when it was captured.
    """
    declarations = [None if isinstance(text, Frame) else shapes.declaration(name_of(text)) for text in trace.texts]
    if not any(declarations):
        return calls
    declares = trace.per_range([declaration is not None for declaration in declarations])
    op_range = open_at(innermost, trace.ranges, declares, issued)
    replay = np.full(len(op_range), NONE, np.int64)
    if trace.captures:
        captured = pick(open_at(innermost, trace.ranges, declares, Moments(*trace.captures)), trace.launches.node)
        np.copyto(op_range, captured, where=captured != NONE)
        np.copyto(replay, trace.launches.replay, where=captured != NONE)
    rows = np.flatnonzero(op_range != NONE)
    holds_others = _containing_other_ops(trace, declares, op_range[rows])
    # The lowest bit of the key says whether the range contains other ops.
    which, used = factorize(2 * trace.ranges.text[op_range[rows]] + holds_others[op_range[rows]])
    sites = [
        _site(Site.declared(*declaration), bool(index % 2))
        for index in used.tolist()
        if (declaration := declarations[index // 2])
    ]
    return calls.claim(rows, sites, which, leaders(rows, lane[rows], replay[rows], op_range[rows]))


def _site(site: Site, holds_others: bool) -> Site:
    return replace(site, no_floor=_NESTED) if holds_others and site.work else site


def _containing_other_ops(trace: Trace, declares: Bools, used: Ints) -> Bools:
    """Returns a mask of the ranges inside which another declared op launched something."""
    rows = np.flatnonzero(declares)
    contains_op = np.zeros(len(declares), bool)
    parent = np.full(len(declares), NONE)
    parent[rows] = pick(rows, parents(trace.ranges.take(rows)))
    while len(used := np.unique(parent[used][parent[used] != NONE])):
        contains_op[used] = True
    return contains_op
