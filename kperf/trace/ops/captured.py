"""Makes launches out of the API calls that a graph's capture recorded, so that they get their ops like any other."""

from dataclasses import replace

import numpy as np

from kperf.trace.builder import Interned
from kperf.trace.nesting import Moments, open_at, outermost
from kperf.trace.tables import NONE, THREAD_BITS, Launches, Symbol, Trace
from kperf.trace.waits import host

FIRST_GRAPH = 2**40  # a captured graph's number is added to this, and stands in for a stream


def with_captured_launches(trace: Trace) -> Trace:
    """A kernel's name is "" where the profiler does not note it with the call, as on NVIDIA GPUs."""
    calls = trace.host_calls
    captures = host.capturing(trace)
    rows = np.flatnonzero(host.named(trace, "Kernel") & host.named(trace, host.LAUNCHING))
    at = Moments(calls.thread[rows] >> THREAD_BITS, calls.start[rows])
    graph = open_at(outermost, captures, np.ones(len(captures.start), bool), at)
    is_node = (graph != NONE) & ~np.isin(rows, trace.launches.call)
    rows = rows[is_node]
    graph = graph[is_node].astype(np.int64)
    symbols = Interned({symbol: index for index, symbol in enumerate(trace.symbols)})
    symbol = np.array([symbols[Symbol("kernel", trace.call_kernels.get(row, ""))] for row in rows.tolist()], np.int64)
    start = calls.start[rows]
    thread = calls.thread[rows]
    zero = np.zeros_like(rows)
    none = np.full_like(rows, NONE)
    nodes = Launches(
        start,
        start + 1,
        thread >> THREAD_BITS,
        zero,
        FIRST_GRAPH + graph,
        symbol,
        zero,
        thread,
        start,
        rows,
        none,
        none,
    )
    return replace(trace, launches=trace.launches.extended(nodes), symbols=list(symbols))
