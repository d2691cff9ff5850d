"""Warnings about what a trace cannot show."""

import numpy as np

from kperf.records import names
from kperf.trace.analysis import Analysis
from kperf.trace.ops.unattributed import OPAQUE_GRAPH
from kperf.trace.tables import NONE, Bools
from kperf.trace.waits import host


def blind_spots(analysis: Analysis) -> list[str]:
    trace = analysis.trace
    launches = analysis.trace.launches
    current = ~analysis.placed.leftover

    def share(chosen: Bools) -> str:
        return f"{100 * analysis.own[chosen].sum() / max(analysis.own[current].sum(), 1):.1f} % of the GPU time"

    warnings = []
    hidden = current & trace.per_launch([symbol.kind == "graph" for symbol in trace.symbols])
    if hidden.any():
        warnings.append(f"{share(hidden)} is hidden in graph replays: {OPAQUE_GRAPH}.")
    if len(host.capturing(trace).start) and not (launches.replay != NONE).any():
        warnings.append(
            "The trace holds a CUDA graph capture, but no replay, so the captured launches never ran. "
            "Pass it as --shapes-from, with a trace that replays the graph."
        )
    orphans = current & (launches.thread == NONE) & (analysis.placed.step == NONE)
    if orphans.any() and len(trace.ranges) and trace.timing == "trace":
        warnings.append(
            f"{orphans.sum():,} of {len(launches):,} launches ({share(orphans)}) have no API call in the trace, "
            "so they cannot be attributed to a range. They are listed by kernel, outside every regime."
        )
    if len(late := np.flatnonzero(analysis.overrun & ~analysis.collective)):
        longest = late[(launches.end - launches.start)[late].argmax()]
        warnings.append(
            f"{len(late):,} launches, such as `{names.short_name(trace.symbols[launches.symbol[longest]].name)}`, end "
            "after later launches on the same stream, so the profiler recorded their end too late. Their durations "
            "are too long; their own times exclude the overlap with those later launches."
        )
    return warnings
