"""Extracts one step's sampled DRAM bandwidth and allocated memory from a trace."""

import numpy as np
from numpy.typing import NDArray

from kperf.records.sample import Series
from kperf.trace.tables import NONE, Ints, Trace

MOST_POINTS = 2000  # about one for each pixel of a wide screen


def bandwidth(trace: Trace, launch: int, origin: int, begin: int, end: int) -> Series | None:
    """Returns the DRAM bandwidth from `begin` to `end`, on the GPU of this launch."""
    lane_key = int(trace.launches.process[launch]), int(trace.launches.device[launch])
    metrics = trace.metrics.get(trace.boards.get(lane_key, NONE))
    if not metrics or "dram_pct" not in metrics.figures:
        return None
    peak, unit = (metrics.peak_gbs, "GB/s") if metrics.peak_gbs else (100, "%")
    values = metrics.figures["dram_pct"][1:] / 100 * peak
    return _cut(metrics.time - origin, values, begin - origin, end - origin, unit, peak)


def memory(trace: Trace, launch: int, origin: int, host_end: int) -> Series | None:
    """Returns the allocated bytes during the step. The host allocates, so the step's host times apply."""
    events = trace.allocated.get(int(trace.launches.device[launch]))
    if events is None or events[0].min() == events[0].max():  # all events have the same time
        return None
    order = np.argsort(events[0], kind="stable")
    time = events[0][order]
    size = events[1][order].astype(float)
    # An event holds the larger of the sizes before and after it, so the size between two is at most the smaller one.
    values = np.append(np.minimum(size[:-1], size[1:]), size[-1])
    return _cut(np.append(time, max(time[-1], host_end)) - origin, values, 0, host_end - origin, "bytes", None)


def _cut(
    edges: Ints, values: NDArray[np.float64], begin: int, end: int, unit: str, peak: float | None
) -> Series | None:
    """Returns the series from `begin` to `end`, downsampled if necessary.

    Each value holds from its edge to the next.
    """
    begin, end = max(begin, int(edges[0])), min(end, int(edges[-1]))
    if begin >= end:
        return None
    kept = np.concatenate([[begin], edges[(begin < edges) & (edges < end)], [end]])
    if is_reduced := len(kept) > MOST_POINTS + 1:
        kept = np.linspace(begin, end, MOST_POINTS + 1).astype(np.int64)
    first = np.searchsorted(edges, kept[:-1], "right") - 1
    last = np.maximum(np.searchsorted(edges, kept[1:]) - 1, first)
    peaks = np.maximum(np.maximum.reduceat(values[: last[-1] + 1], first), values[last])
    return Series(unit, kept.tolist(), peaks.round().astype(np.int64).tolist(), peak, is_reduced)
