"""Ops that a range declares: `qkv op=gemm M=2 …`."""

from dataclasses import replace

import numpy as np

from kperf.records import shapes
from kperf.trace.arrays import factorize, pick
from kperf.trace.nesting import Moments, innermost, open_at, parents
from kperf.trace.ops.calls import Calls, Site, leaders
from kperf.trace.tables import NONE, Bools, Frame, Ints, Trace, name_of

_NESTED = "its range holds another op's, which takes part of its launches; declare only the inner ops or the outer one"


def claim(trace: Trace, lane: Ints, issued: Moments, calls: Calls) -> Calls:
    """A launch takes the innermost such range at its API call; a graph's node takes the one at its capture."""
    found = [None if isinstance(text, Frame) else shapes.declaration(name_of(text)) for text in trace.texts]
    if not any(found):
        return calls
    declares = trace.per_range([each is not None for each in found])
    op_range = open_at(innermost, trace.ranges, declares, issued)
    replay = np.full(len(op_range), NONE, np.int64)
    if trace.captures:
        captured = pick(open_at(innermost, trace.ranges, declares, Moments(*trace.captures)), trace.launches.node)
        np.copyto(op_range, captured, where=captured != NONE)
        np.copyto(replay, trace.launches.replay, where=captured != NONE)
    rows = np.flatnonzero(op_range != NONE)
    holds_others = _around_others(trace, declares, op_range[rows])
    which, used = factorize(2 * trace.ranges.text[op_range[rows]] + holds_others[op_range[rows]])
    sites = [
        _site(Site.declared(*declaration), bool(index % 2))
        for index in used.tolist()
        if (declaration := found[index // 2])
    ]
    return calls.claim(rows, sites, which, leaders(rows, lane[rows], replay[rows], op_range[rows]))


def _site(site: Site, holds_others: bool) -> Site:
    return replace(site, no_floor=_NESTED) if holds_others and site.work else site


def _around_others(trace: Trace, declares: Bools, used: Ints) -> Bools:
    """The ranges inside which another op launched something."""
    rows = np.flatnonzero(declares)
    found = np.zeros(len(declares), bool)
    parent = np.full(len(declares), NONE)
    parent[rows] = pick(rows, parents(trace.ranges.take(rows)))
    while len(used := np.unique(parent[used][parent[used] != NONE])):
        found[used] = True
    return found
