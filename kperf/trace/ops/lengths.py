"""Gives paged attention the lengths of its step. Its tensors show only the size of the whole KV pool."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kperf.records import shapes
from kperf.trace.arrays import group, pick, split
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NONE
from kperf.trace.vocabulary import EngineStep

PAGED = "paged_attention"
_UNKNOWN = "the step's range does not state the requests' lengths; turn on the engine's detailed trace annotations"
_WHOLE = "each request attends to its whole context, with no window"
_EQUAL = "the prompts are equally long, and none has a cached prefix"
_SPREAD = 1.2  # steps whose work differs by less than this share a measurement, which has their mean


class Lengths(NamedTuple):
    context: float  # keys that are read, over all requests
    pairs: float  # of a query and a key that it sees
    stated: bool


def of_step(step: EngineStep | None) -> Lengths | None:
    if step is None:
        return None
    keys = step.keys
    stages = [stage for stage in ("prefill", "decode") if f"{stage}_context" in step.keys]
    if stages:
        # The causal mask hides from each of a request's q tokens the later ones: q(q − 1)/2 pairs.
        hidden = sum(keys.get(f"{stage}_squares", 0) - keys.get(f"{stage}_tokens", 0) for stage in stages) / 2
        pairs = sum(keys.get(f"{stage}_pairs", 0) for stage in stages) - hidden
        context = sum(keys[f"{stage}_context"] for stage in stages)
        return Lengths(context, pairs, True) if context > 0 and pairs > 0 else None
    if step.regime == "prefill" and step.tokens and step.requests:
        return Lengths(step.tokens, step.tokens * (step.tokens / step.requests + 1) / 2, False)
    return None


def complete(placed: Placement, calls: Calls) -> Calls:
    lacks = [site.work.get("op") == PAGED and "context" not in site.work for site in calls.sites]
    rows = np.flatnonzero(np.array([*lacks, False])[calls.site])
    if not len(rows):
        return calls
    lengths = [of_step(step) for step in placed.engine]
    # Steps of one regime are put in one bin if both their figures are near.
    bins = [
        [round(math.log(figure, _SPREAD)) for figure in length[:2]] if length else [NONE, NONE] for length in lengths
    ]
    step = placed.step[calls.leader[rows]]
    keys = (pick(column, step) for column in (*np.array(bins, np.int64).reshape(-1, 2).T, placed.steps.regime))
    which, _ = group(calls.site[rows], *keys)
    sites = []
    for same in split(which).values():
        known = [each for index in np.unique(step[same]).tolist() if index != NONE and (each := lengths[index])]
        sites.append(_site(calls.sites[calls.site[rows[same[0]]]], known))
    return calls.claim(rows, sites, which, calls.leader[rows])


def _site(site: Site, steps: list[Lengths]) -> Site:
    if not steps:
        return replace(site, work={}, no_floor=_UNKNOWN)
    context, pairs = (round(sum(step[part] for step in steps) / len(steps)) for part in (0, 1))
    shape = f"{site.shape} context={context} pairs={pairs}"
    assumption = "; ".join(filter(None, (site.assumption, _WHOLE if steps[0].stated else _EQUAL)))
    return replace(site, shape=shape, work=shapes.parse(shape), assumption=assumption)
