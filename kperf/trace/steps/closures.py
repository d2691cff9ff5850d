"""Trims the optimizer's range where it includes the forward and backward pass.

That happens with `optimizer.step(closure)`, which Lightning uses.
"""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import pick, split
from kperf.trace.tables import THREAD_BITS, Bools, Ints, Trace, name_of


def trimmed(trace: Trace) -> Trace:
    """Returns the trace with each optimizer range starting where its closure ends, so that it holds only the update."""
    updates = np.flatnonzero(_starts_with(trace, "Optimizer.step#"))
    if not len(updates):
        return trace
    ranges = trace.ranges
    process = trace.ranges.thread >> THREAD_BITS
    in_closure = _starts_with(trace, "autograd::engine", "[pl][profile]")
    start = ranges.start.copy()
    for pid, rows in split(process[updates]).items():
        process_updates = updates[rows]
        ends = np.sort(
            np.concatenate([ranges.end[in_closure & (process == pid)], _gradient_clipping_ends(trace, process == pid)])
        )
        last = np.searchsorted(ends, ranges.end[process_updates]) - 1
        start[process_updates] = np.where(
            last < 0, start[process_updates], np.maximum(start[process_updates], pick(ends, last))
        )
    return replace(trace, ranges=replace(ranges, start=start))


def _gradient_clipping_ends(trace: Trace, chosen: Bools) -> Ints:
    """Returns the end times of gradient clipping: a `_foreach_norm` after the backward pass, then a `_foreach_mul_`."""
    rows = np.flatnonzero(chosen & _starts_with(trace, "autograd::engine", "aten::_foreach_", "aten::_fused_"))
    rows = rows[np.argsort(trace.ranges.start[rows], kind="stable")]
    backward, norm, scaling = (
        _starts_with(trace, prefix)[rows]
        for prefix in ("autograd::engine", "aten::_foreach_norm", "aten::_foreach_mul_")
    )
    return trace.ranges.end[rows[2:][backward[:-2] & norm[1:-1] & scaling[2:]]]


def _starts_with(trace: Trace, *prefixes: str) -> Bools:
    return trace.per_range([name_of(text).startswith(prefixes) for text in trace.texts])
