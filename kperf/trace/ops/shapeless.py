"""Separates the calls of an op that has no recorded shape, by what they launch."""

from dataclasses import replace

import numpy as np

from kperf.trace.arrays import group
from kperf.trace.ops.calls import Calls
from kperf.trace.ops.lengths import PAGED
from kperf.trace.tables import Trace

_GRIDS_SHOWN = 3


def split(trace: Trace, calls: Calls) -> Calls:
    """Returns the calls with one site for each distinct set of launches of such an op.

    One op on a small tensor and on a large one should be two measurements, and only the kernels and grids show the
    difference. The same holds for paged attention with and without a sliding window.
    """
    is_shapeless = np.array([site.shapeless or site.work.get("op") == PAGED for site in calls.sites] + [False])
    rows = np.flatnonzero(is_shapeless[calls.site])
    if not len(rows):
        return calls
    call, first = group(calls.leader[rows])
    symbol = trace.launches.symbol[rows]
    # Hash each call's launches, in any order, as a sum of one random number per symbol.
    signature = np.zeros(len(first), np.int64)
    np.add.at(signature, call, np.random.default_rng(0).integers(2**40, size=len(trace.symbols))[symbol])
    kind, examples = group(calls.site[rows[first]], signature)
    members = np.flatnonzero(np.isin(call, examples))
    launched: list[list[int]] = [[] for _ in examples]
    for index, code in zip(kind[call[members]].tolist(), symbol[members].tolist(), strict=True):
        launched[index].append(code)

    sites = []
    for example, indices in zip(examples.tolist(), launched, strict=True):
        site = calls.sites[calls.site[rows[first[example]]]]
        symbols = [trace.symbols[index] for index in indices]
        grids = list(dict.fromkeys(symbol.grid for symbol in symbols if symbol.grid))
        shape = "grid=" + "+".join(grids[:_GRIDS_SHOWN]) if grids else symbols[0].shape
        if site.shapeless:
            sites.append(replace(site, shape=f"{site.shape} {shape}".strip(), distinct_by=tuple(sorted(indices))))
        else:  # paged attention's grids vary with the sequence lengths, so only the names count
            sites.append(replace(site, distinct_by=tuple(sorted({symbol.name for symbol in symbols}))))
    return calls.claim(rows, sites, kind[call], calls.leader[rows])
