"""`optimizer.step(closure)`, as Lightning calls it, runs the forward and backward pass inside the optimizer's range."""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import pick, split
from kperf.trace.tables import THREAD_BITS, Bools, Ints, Trace, name_of


def trimmed(trace: Trace) -> Trace:
    """Such a range then begins where the closure ends, so that it holds the update alone."""
    updates = np.flatnonzero(_named(trace, "Optimizer.step#"))
    if not len(updates):
        return trace
    ranges = trace.ranges
    process = trace.ranges.thread >> THREAD_BITS
    of_closure = _named(trace, "autograd::engine", "[pl][profile]")
    start = ranges.start.copy()
    for pid, rows in split(process[updates]).items():
        own = updates[rows]
        ends = np.sort(np.concatenate([ranges.end[of_closure & (process == pid)], _clipped(trace, process == pid)]))
        last = np.searchsorted(ends, ranges.end[own]) - 1
        start[own] = np.where(last < 0, start[own], np.maximum(start[own], pick(ends, last)))
    return replace(trace, ranges=replace(ranges, start=start))


def _clipped(trace: Trace, chosen: Bools) -> Ints:
    """When gradients had been clipped. That takes their norms right after the backward pass, and then scales them."""
    rows = np.flatnonzero(chosen & _named(trace, "autograd::engine", "aten::_foreach_", "aten::_fused_"))
    rows = rows[np.argsort(trace.ranges.start[rows], kind="stable")]
    backward, norm, scaling = (
        _named(trace, prefix)[rows] for prefix in ("autograd::engine", "aten::_foreach_norm", "aten::_foreach_mul_")
    )
    return trace.ranges.end[rows[2:][backward[:-2] & norm[1:-1] & scaling[2:]]]


def _named(trace: Trace, *prefixes: str) -> Bools:
    return trace.per_range([name_of(text).startswith(prefixes) for text in trace.texts])
