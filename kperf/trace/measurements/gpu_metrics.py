"""What sampled GPU metrics say about calls and steps. A sample is too coarse for a short kernel."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kperf.trace.arrays import Coverage, group, split
from kperf.trace.tables import NONE, GpuMetrics, Ints, Trace

Floats = NDArray[np.float64]
_FEWEST = 4  # whole samples within a call
_ALONE = 0.05  # of a call's time may be shared with other launches, or be gaps between its own
LEAST_DRAM_PCT = 5  # samples are whole percents, so less than this gives no usable traffic
_FALLEN = 0.95  # of the highest clock


def _boards(trace: Trace) -> Iterator[tuple[GpuMetrics, Ints]]:
    """Each sampled GPU, with its launches by start."""
    launches = trace.launches
    lane, first = group(launches.process, launches.device)
    places = zip(launches.process[first].tolist(), launches.device[first].tolist(), strict=True)
    for board, rows in split(np.array([trace.boards.get(place, NONE) for place in places])[lane]).items():
        if board in trace.metrics:
            yield trace.metrics[board], rows[np.argsort(launches.start[rows], kind="stable")]


def _integral(metrics: GpuMetrics, name: str) -> Floats:
    """Up to each sample, in the figure's unit times nanoseconds."""
    return np.append(0, np.cumsum(metrics.figures[name][1:] * np.diff(metrics.time)))


def of_calls(trace: Trace, first: Ints, start: Ints, end: Ints, time: Ints) -> dict[str, Floats]:
    """Each figure's mean during each call, which has this first launch and these times. NaN where it cannot be told."""
    launches = trace.launches
    found = dict[str, Floats]()
    for metrics, rows in _boards(trace):
        busy = Coverage.of(launches.start[rows], launches.end[rows])
        calls = np.flatnonzero(np.isin(first, rows))
        inner = np.searchsorted(metrics.time, start[calls]), np.searchsorted(metrics.time, end[calls], "right") - 1
        running = _running(launches.start[rows], launches.end[rows], start[calls], end[calls])
        is_alone = np.maximum(running, end[calls] - start[calls]) <= (1 + _ALONE) * time[calls]
        usable = is_alone & (inner[1] - inner[0] >= _FEWEST) & (inner[0] > 0) & (inner[1] < len(metrics.time) - 1)
        calls = calls[usable]
        low = inner[0][usable]
        high = inner[1][usable]
        worked = [busy.within(np.zeros_like(each), each) for each in (metrics.time, start[calls], end[calls])]
        for name in metrics.figures:
            through = _integral(metrics, name)
            mean = (through[high] - through[low]) / (metrics.time[high] - metrics.time[low])
            if name == "dram_pct":  # which ramps up and down. A sample at an edge is shared by the GPU's busy time
                whole = np.interp(worked[2], worked[0], through) - np.interp(worked[1], worked[0], through)
                mean = np.clip(whole / time[calls], 0.92 * mean, 1.04 * mean)
                if metrics.peak_gbs:
                    found.setdefault("dram_gbs", np.full(len(first), np.nan))[calls] = mean / 100 * metrics.peak_gbs
            found.setdefault(name, np.full(len(first), np.nan))[calls] = mean
    return found


def _running(starts: Ints, ends: Ints, low: Ints, high: Ints) -> Floats:
    """The sum of all launches' times within each interval."""

    def since(edges: Ints, time: Ints) -> Floats:
        edges = np.sort(edges)
        passed = np.searchsorted(edges, time)
        return np.asarray(passed * time.astype(float) - np.append(0, np.cumsum(edges, dtype=float))[passed])

    return (since(starts, high) - since(ends, high)) - (since(starts, low) - since(ends, low))


def of_steps(trace: Trace, launch: int, begin: Ints, end: Ints) -> tuple[float | None, float | None]:
    """The mean traffic of the sampled ones among these steps, and the clock. `launch` is one of theirs."""
    place = int(trace.launches.process[launch]), int(trace.launches.device[launch])
    if (metrics := trace.metrics.get(trace.boards.get(place, NONE))) is None:
        return None, None
    slack = int(np.median(np.diff(metrics.time)))
    sampled = (begin >= metrics.time[0] - slack) & (end <= metrics.time[-1] + slack) & (end - begin >= _FEWEST * slack)
    if not sampled.any():
        return None, None

    def total(name: str) -> float | None:
        if name not in metrics.figures:
            return None
        low, high = (np.interp(each[sampled], metrics.time, _integral(metrics, name)) for each in (begin, end))
        return float((high - low).sum())

    dram = total("dram_pct")
    clock = total("clock_mhz")
    traffic = dram / 100 * metrics.peak_gbs / sampled.sum() if dram is not None and metrics.peak_gbs else None
    return traffic and float(traffic), clock and clock / float((end - begin)[sampled].sum())


def clock_warnings(trace: Trace) -> list[str]:
    """An idle GPU lowers its clock too, so only busy samples count."""
    found = []
    for metrics, rows in _boards(trace) if trace.metrics else ():
        busy = Coverage.of(trace.launches.start[rows], trace.launches.end[rows])
        is_busy = busy.within(metrics.time[:-1], metrics.time[1:]) > np.diff(metrics.time) / 2
        if "clock_mhz" not in metrics.figures or not is_busy.any():
            continue
        clock = metrics.figures["clock_mhz"][1:][is_busy]
        highest = np.quantile(clock, 0.98)
        if (fallen := clock < _FALLEN * highest).mean() >= 0.05:
            found.append(
                f"The GPU's clock fell from {highest:,.0f} to about {np.median(clock[fallen]):,.0f} MHz for "
                f"{100 * fallen.mean():.0f} % of its busy time. Power or heat may limit it: "
                "see `nvidia-smi -q -d PERFORMANCE`."
            )
    return found
