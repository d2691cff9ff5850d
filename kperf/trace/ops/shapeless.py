"""Tells apart the calls of an op that has no shape, by what they launch."""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import group
from kperf.trace.ops.calls import Calls
from kperf.trace.ops.lengths import PAGED
from kperf.trace.tables import Trace

_GRIDS_SHOWN = 3


def split(trace: Trace, calls: Calls) -> Calls:
    """One op on a small and on a large tensor are two measurements, and only their kernels and grids show it.

    The same goes for paged attention with and without a sliding window.
    """
    is_shapeless = np.array([site.shapeless or site.work.get("op") == PAGED for site in calls.sites] + [False])
    rows = np.flatnonzero(is_shapeless[calls.site])
    if not len(rows):
        return calls
    call, first = group(calls.leader[rows])
    symbol = trace.launches.symbol[rows]
    # A sum of random numbers, one per symbol, stands for the set of a call's launches.
    signature = np.zeros(len(first), np.int64)
    np.add.at(signature, call, np.random.default_rng(0).integers(2**40, size=len(trace.symbols))[symbol])
    kind, examples = group(calls.site[rows[first]], signature)
    members = np.flatnonzero(np.isin(call, examples))
    launched: list[list[int]] = [[] for _ in examples]
    for index, each in zip(kind[call[members]].tolist(), symbol[members].tolist(), strict=True):
        launched[index].append(each)

    sites = []
    for example, indices in zip(examples.tolist(), launched, strict=True):
        site = calls.sites[calls.site[rows[first[example]]]]
        symbols = [trace.symbols[index] for index in indices]
        grids = list(dict.fromkeys(symbol.grid for symbol in symbols if symbol.grid))
        shape = "grid=" + "+".join(grids[:_GRIDS_SHOWN]) if grids else symbols[0].shape
        if site.shapeless:
            sites.append(replace(site, shape=f"{site.shape} {shape}".strip(), apart=tuple(sorted(indices))))
        else:  # its grids follow the lengths
            sites.append(replace(site, apart=tuple(sorted({symbol.name for symbol in symbols}))))
    return calls.claim(rows, sites, kind[call], calls.leader[rows])
