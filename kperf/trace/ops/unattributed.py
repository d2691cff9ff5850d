"""The last pass: makes each launch that still has no op a call of its own, named after its kernel."""

from dataclasses import replace

import numpy as np

from kperf.records import names
from kperf.trace import vocabulary
from kperf.trace.arrays import factorize
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.tables import Symbol, Trace

OPAQUE_GRAPH = "the kernels of this graph were not traced; capture with --cuda-graph-trace=node"
COLLECTIVE = "a collective is limited by the interconnect, and the trace does not state its size"
HOST_COPY = "a copy that leaves the GPU is limited by the link, not by DRAM"
UNSIZED_COPY = "the trace does not state this copy's size"
_LINKS = {f"[memcpy {way}]": "host_link" for way in ("HtoD", "DtoH", "HtoA", "AtoH")} | {"[memcpy PtoP]": "gpu_link"}


def is_collective(symbol: Symbol) -> bool:
    return symbol.kind == "kernel" and vocabulary.is_collective(symbol.name)


def claim(trace: Trace, calls: Calls) -> Calls:
    rows = np.flatnonzero(calls.free)
    which, used = factorize(trace.launches.symbol[rows])
    symbols = [trace.symbols[index] for index in used.tolist()]
    labels = names.labels(symbol.name for symbol in symbols if symbol.kind == "kernel")
    return calls.claim(rows, (site(symbol, labels.get(symbol.name, symbol.name)) for symbol in symbols), which, rows)


def site(symbol: Symbol, label: str) -> Site:
    """Returns the site of a launch with no op. A copy or a memset has known work, and so gets a floor."""
    base = Site(symbol.op or label or "(unnamed)", symbol.shape, symbol.kind, distinct_by=symbol.name)
    if is_collective(symbol):
        return replace(base, kind="collective", no_floor=COLLECTIVE)
    if symbol.kind == "graph":
        return replace(base, no_floor=OPAQUE_GRAPH)
    if symbol.bytes is None:
        return replace(base, no_floor=UNSIZED_COPY) if symbol.kind == "memcpy" else base
    if not symbol.leaves_gpu:
        read_and_written = symbol.kind == "memcpy"
        return replace(base, work={"bytes": str(symbol.bytes * (2 if read_and_written else 1))})
    if symbol.name in _LINKS:
        return replace(base, work={"bytes": str(symbol.bytes), "peak_class": _LINKS[symbol.name]})
    return replace(base, work={"bytes": str(symbol.bytes)}, no_floor=HOST_COPY)
