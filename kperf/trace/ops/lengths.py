"""Gives paged attention its step's sequence lengths, since its tensors show only the size of the KV cache."""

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
_NO_LENGTHS = "the step's range does not state the requests' lengths; turn on the engine's detailed trace annotations"
_ASSUMES_FULL_CONTEXT = "each request attends to its whole context, with no window"
_ASSUMES_EQUAL_PROMPTS = "the prompts are equally long, and none has a cached prefix"
_BIN_RATIO = 1.2  # steps whose work differs by less than this ratio share one measurement, with their mean lengths


class Lengths(NamedTuple):
    context: float  # KV cache entries that are read, summed over the requests
    pairs: float  # query-key pairs that are not masked
    stated: bool  # false if the lengths are inferred from the token count


def of_step(step: EngineStep | None) -> Lengths | None:
    """Returns the sequence lengths of an engine's step, or None if its range does not determine them."""
    if step is None:
        return None
    keys = step.keys
    stages = [stage for stage in ("prefill", "decode") if f"{stage}_context" in step.keys]
    if stages:
        # Among a request's q new tokens, the causal mask hides q(q − 1)/2 pairs.
        hidden = sum(keys.get(f"{stage}_squares", 0) - keys.get(f"{stage}_tokens", 0) for stage in stages) / 2
        pairs = sum(keys.get(f"{stage}_pairs", 0) for stage in stages) - hidden
        context = sum(keys[f"{stage}_context"] for stage in stages)
        return Lengths(context, pairs, True) if context > 0 and pairs > 0 else None
    if step.regime == "prefill" and step.tokens and step.requests:
        return Lengths(step.tokens, step.tokens * (step.tokens / step.requests + 1) / 2, False)
    return None


def complete(placed: Placement, calls: Calls) -> Calls:
    """Returns the calls with each paged attention site split by its steps' lengths."""
    lacks_lengths = [site.work.get("op") == PAGED and "context" not in site.work for site in calls.sites]
    rows = np.flatnonzero(np.array([*lacks_lengths, False])[calls.site])
    if not len(rows):
        return calls
    lengths = [of_step(step) for step in placed.engine]
    # Steps of one regime share a bin if both their context and their pairs are close.
    bins = [
        [round(math.log(figure, _BIN_RATIO)) for figure in length[:2]] if length else [NONE, NONE] for length in lengths
    ]
    step = placed.step[calls.leader[rows]]
    keys = (pick(column, step) for column in (*np.array(bins, np.int64).reshape(-1, 2).T, placed.steps.regime))
    which, _ = group(calls.site[rows], *keys)
    sites = []
    for members in split(which).values():
        known = [
            step_lengths
            for index in np.unique(step[members]).tolist()
            if index != NONE and (step_lengths := lengths[index])
        ]
        sites.append(_site(calls.sites[calls.site[rows[members[0]]]], known))
    return calls.claim(rows, sites, which, calls.leader[rows])


def _site(site: Site, steps: list[Lengths]) -> Site:
    if not steps:
        return replace(site, work={}, no_floor=_NO_LENGTHS)
    context = round(sum(step.context for step in steps) / len(steps))
    pairs = round(sum(step.pairs for step in steps) / len(steps))
    shape = f"{site.shape} context={context} pairs={pairs}"
    assumption = "; ".join(
        filter(None, (site.assumption, _ASSUMES_FULL_CONTEXT if steps[0].stated else _ASSUMES_EQUAL_PROMPTS))
    )
    return replace(site, shape=shape, work=shapes.parse(shape), assumption=assumption)
