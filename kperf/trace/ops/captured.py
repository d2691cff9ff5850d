"""Turns the API calls in a CUDA graph capture into launches, so that they get their ops like any other launch."""

from dataclasses import replace

import numpy as np

from kperf.trace.builder import Interned
from kperf.trace.nesting import Moments, open_at, outermost
from kperf.trace.tables import NONE, THREAD_BITS, Launches, Symbol, Trace
from kperf.trace.waits import host

FIRST_GRAPH = 2**40  # a captured launch's stream id is this plus the number of its graph


def with_captured_launches(trace: Trace) -> Trace:
    """Returns the trace with a launch added for each kernel that was captured into a graph.

    The kernel's name is "" if the profiler does not record it with the API call, as on NVIDIA GPUs.
    """
    calls = trace.host_calls
    captures = host.capturing(trace)
    rows = np.flatnonzero(host.named(trace, "Kernel") & host.named(trace, host.LAUNCHING))
    moments = Moments(calls.thread[rows] >> THREAD_BITS, calls.start[rows])
    graph = open_at(outermost, captures, np.ones(len(captures.start), bool), moments)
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
        start=start,
        end=start + 1,
        process=thread >> THREAD_BITS,
        device=zero,
        stream=FIRST_GRAPH + graph,
        symbol=symbol,
        row=zero,
        thread=thread,
        issued=start,
        call=rows,
        replay=none,
        node=none,
    )
    return replace(trace, launches=trace.launches.extended(nodes), symbols=list(symbols))
