"""Finds the `nn.Module` that issued each launch, in a trace with Python stacks."""

from collections import defaultdict

import numpy as np

from kperf.trace.arrays import group, totals
from kperf.trace.nesting import Moments, innermost, open_at, parents
from kperf.trace.steps import marks
from kperf.trace.tables import NONE, Frame, Ints, Trace, name_of

MODULE = "nn.Module: "  # the prefix of the profiler's frame for a module


def own_times(trace: Trace, own_ns: Ints, measurement: Ints) -> dict[int, dict[str, float]]:
    """Returns each measurement's own time in microseconds by module path, such as `Block/Attention/Linear`."""
    is_module = [isinstance(text, Frame) and text.name.startswith(MODULE) for text in trace.texts]
    if not any(is_module):
        return {}
    ranges = trace.ranges.take(trace.per_range(is_module))
    parent = parents(ranges).tolist()
    paths = {NONE: ""}
    for index in np.lexsort((-ranges.end, ranges.start)).tolist():  # an outer module comes first
        name = marks.without_counter(name_of(trace.texts[ranges.text[index]]).removeprefix(MODULE))
        paths[index] = f"{paths[parent[index]]}/{name}".removeprefix("/")
    module = open_at(
        innermost, ranges, np.ones(len(ranges), bool), Moments(trace.launches.thread, trace.launches.issued)
    )
    pair, first = group(measurement, module)
    times_us: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for launch, total_ns in zip(first.tolist(), totals(pair, own_ns, len(first)).tolist(), strict=True):
        times_us[int(measurement[launch])][paths[int(module[launch])]] += total_ns / 1e3
    return {index: dict(by_path) for index, by_path in times_us.items()}
