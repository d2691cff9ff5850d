"""The first pass: drops launches with unusable times, and puts the rest in the order that later passes rely on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kperf import limits
from kperf.errors import KperfError, NotForIngest
from kperf.trace import nesting
from kperf.trace.arrays import changes, group
from kperf.trace.tables import NEVER, Ints, Trace
from kperf.trace.waits import clocks, host


class Ordered(NamedTuple):
    trace: Trace  # with its launches sorted by lane and start
    lane: Ints  # per launch; a lane is one process on one device
    lost: Ints  # the host calls whose launches the profiler did not record


def ordered(trace: Trace) -> Ordered:
    with ThreadPoolExecutor(1) as pool:  # NumPy releases the GIL
        depth_check = pool.submit(nesting.limit_depth, trace.ranges)
        lost = pool.submit(host.lost_calls, trace)  # among all launches, so that one with bad times is not lost too
        trace, lane = _sorted_by_lane_and_start(_with_usable_times(trace))
    depth_check.result()
    return Ordered(clocks.aligned(trace, lane), lane, lost.result())


def _with_usable_times(trace: Trace) -> Trace:
    """Returns the trace without launches whose duration is invalid, or raises an error if none is left."""
    launches = trace.launches
    duration = launches.end - launches.start
    usable = (duration > 0) & (duration <= limits.LAUNCH_NS)
    if not usable.all():
        bad = np.flatnonzero(~usable)
        where = ", ".join(f"{trace.symbols[launches.symbol[index]].table} {launches.row[index]}" for index in bad[:5])
        problem = f"{len(bad)} rejected: launches whose duration is zero, negative, missing or over an hour ({where})"
        if not usable.any():
            raise KperfError(f"holds no usable times. {problem}")
        trace = replace(trace, launches=launches.take(usable)).warning(f"{problem}.")
    if not len(launches):
        raise NotForIngest("holds no GPU launches; capture with GPU tracing on, while the program runs kernels")
    if endless := int((trace.ranges.end == NEVER).sum()):
        trace = trace.warning(f"{endless} of its ranges never end; they count as open to the end of the trace.")
    return trace


def _sorted_by_lane_and_start(trace: Trace) -> tuple[Trace, Ints]:
    launches = trace.launches
    lane, _ = group(launches.process, launches.device)
    order = np.argsort(launches.start, kind="stable")
    if lane.any():
        order = order[np.argsort(lane[order], kind="stable")]
    # Break ties by the launches' own properties, so that the result does not depend on their order in the file.
    differs_from_previous = changes(launches.start[order]) | changes(lane[order])
    differs_from_next = np.append(differs_from_previous[1:], True)
    tied = np.flatnonzero(~(differs_from_previous & differs_from_next))
    rows = order[tied]
    symbol_order = np.argsort(sorted(range(len(trace.symbols)), key=lambda index: repr(trace.symbols[index])))
    keys = (launches.issued[rows], launches.stream[rows], symbol_order[launches.symbol[rows]], -launches.end[rows])
    order[tied] = rows[np.lexsort((*keys, launches.start[rows], lane[rows]))]
    return replace(trace, launches=launches.take(order)), lane[order]
