"""Cuts the sampled bandwidth and the allocated memory of one step out of a trace."""

import numpy as np
from numpy.typing import NDArray

from kperf.records.sample import Series
from kperf.trace.tables import NONE, Ints, Trace

MOST_POINTS = 2000  # about one for each pixel of a wide screen


def bandwidth(trace: Trace, launch: int, origin: int, begin: int, end: int) -> Series | None:
    """On the GPU of this launch, from `begin` to `end`."""
    place = int(trace.launches.process[launch]), int(trace.launches.device[launch])
    metrics = trace.metrics.get(trace.boards.get(place, NONE))
    if not metrics or "dram_pct" not in metrics.figures:
        return None
    most, unit = (metrics.peak_gbs, "GB/s") if metrics.peak_gbs else (100, "%")
    values = metrics.figures["dram_pct"][1:] / 100 * most
    return _cut(metrics.time - origin, values, begin - origin, end - origin, unit, most)


def memory(trace: Trace, launch: int, origin: int, host_end: int) -> Series | None:
    """The host allocates, so its times count."""
    events = trace.allocated.get(int(trace.launches.device[launch]))
    if events is None or events[0].min() == events[0].max():  # no course over time is known
        return None
    order = np.argsort(events[0], kind="stable")
    time = events[0][order]
    size = events[1][order].astype(float)
    # An event holds the larger of the sizes before and after it, so what lies between two is at most their smaller.
    values = np.append(np.minimum(size[:-1], size[1:]), size[-1])
    return _cut(np.append(time, max(time[-1], host_end)) - origin, values, 0, host_end - origin, "bytes", None)


def _cut(
    edges: Ints, values: NDArray[np.float64], begin: int, end: int, unit: str, most: float | None
) -> Series | None:
    """Each value holds from its edge to the next."""
    begin, end = max(begin, int(edges[0])), min(end, int(edges[-1]))
    if begin >= end:
        return None
    kept = np.concatenate([[begin], edges[(begin < edges) & (edges < end)], [end]])
    if is_reduced := len(kept) > MOST_POINTS + 1:
        kept = np.linspace(begin, end, MOST_POINTS + 1).astype(np.int64)
    first = np.searchsorted(edges, kept[:-1], "right") - 1
    last = np.maximum(np.searchsorted(edges, kept[1:]) - 1, first)
    peaks = np.maximum(np.maximum.reduceat(values[: last[-1] + 1], first), values[last])
    return Series(unit, kept.tolist(), peaks.round().astype(np.int64).tolist(), most, is_reduced)
