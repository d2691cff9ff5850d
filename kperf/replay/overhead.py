"""Estimates the host time that the profiler itself took."""

import math
from bisect import bisect_right
from itertools import pairwise
from statistics import median

from kperf.records import names
from kperf.records.sample import SampleStep
from kperf.replay import constants

_MIN_NESTED_OPS = 10  # fewer give no reliable median
_PLAUSIBLE_UNIT_RATIOS = (1 / 4, 2)  # outside this range, the unit from launches is ignored in favour of that from ops


def before_calls_us(step: SampleStep, calls: list[int], ignored_threads: set[int]) -> list[float]:
    """Returns the profiler's overhead before each of these host calls, followed by that after the last one."""
    starts = [step.host_calls[index].start for index in calls]
    ops = [span for span in step.ranges if step.texts[span.text].kind == "op" and span.thread not in ignored_threads]
    if not ops:
        return _without_ops_us(step, starts)
    units = [0.0] * (len(calls) + 1)
    for op in ops:
        is_generated = names.GENERATED.match(step.texts[op.text].name)
        op_units = constants.UNITS_PER_OP + (constants.UNITS_PER_GENERATED_OP if is_generated else 0)
        # Half is spent on entering the op, and half on leaving it.
        for time in (op.start, op.start + op.duration):
            units[bisect_right(starts, time)] += op_units / 2
    for position in range(len(calls)):
        units[position] += constants.UNITS_PER_API_CALL
    for call in step.host_calls:
        units[bisect_right(starts, call.start - 1)] += constants.UNITS_PER_FRAME * call.frames
    unit_us = _unit_us(step)
    return [unit_us * count for count in units]


def _without_ops_us(step: SampleStep, starts: list[int]) -> list[float]:
    """Estimates the overhead of a profiler that records no ops, such as nsys, from the time between launches."""
    launch_starts = {step.host_calls[launch.host_call].start for launch in step.launches if launch.host_call >= 0}
    intervals_ns = [later - earlier for earlier, later in pairwise(sorted(launch_starts))]
    is_eager = sum(launch.in_graph for launch in step.launches) < len(step.launches) / 2
    interval_us = median(intervals_ns) / 1e3 if intervals_ns and is_eager else 0
    overhead_us = constants.NSYS_SHARE_OF_A_LAUNCH * min(interval_us, constants.MAX_LAUNCH_INTERVAL_US)
    return [*(overhead_us if start in launch_starts else 0.0 for start in starts), 0.0]


def _unit_us(step: SampleStep) -> float:
    """Returns the unit of overhead, as the geometric mean of two measures of the host's speed.

    One is the time from an op's start to the start of its first nested op, which is mostly spent recording the two.
    The other is the duration of a launch's API call, which is misleading when the launch queue is full.
    """
    first_child_delays_ns: dict[int, int] = {}
    for span in step.ranges:
        if span.parent >= 0:
            parent = step.ranges[span.parent]
            if step.texts[span.text].kind == step.texts[parent.text].kind == "op":
                first_child_delays_ns.setdefault(span.parent, span.start - parent.start)
    from_ops_us = constants.DEFAULT_UNIT_US
    if len(first_child_delays_ns) >= _MIN_NESTED_OPS:
        from_ops_us = median(first_child_delays_ns.values()) / 1e3
    launch_calls_ns = [
        step.host_calls[launch.host_call].duration
        for launch in step.launches
        if launch.host_call >= 0 and not launch.in_graph
    ]
    if not launch_calls_ns:
        return from_ops_us
    from_launches_us = median(launch_calls_ns) / 1e3 / constants.UNITS_IN_A_LAUNCH
    min_ratio, max_ratio = _PLAUSIBLE_UNIT_RATIOS
    is_plausible = min_ratio * from_ops_us < from_launches_us < max_ratio * from_ops_us
    return math.sqrt(from_ops_us * from_launches_us) if is_plausible else from_ops_us
