"""Aligns each forward pass in a trace with the model's config, and gives the calls their ops.

An ambiguous match counts as no match.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from kperf.models.decoder import ROLES, Load, Model
from kperf.records import shapes
from kperf.records.steps import LLAMA_CPP
from kperf.trace.arrays import runs, split
from kperf.trace.model import ggml, layouts, passes, refutation
from kperf.trace.model.fitting import Misfit, Peaks
from kperf.trace.model.pass_groups import Claim, GgmlPassGroup, PassGroup
from kperf.trace.model.passes import Pass
from kperf.trace.ops import lengths
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NONE, Bools, Ints, Trace
from kperf.wording import count

_ASSUMES_MATCH = "it is the model's op that matches its position and duration"
_ASSUMES_FULL_GRID = "its tensor fills its grid"
_NO_CONTEXT = "the steps do not state the requests' lengths; pass --context"
_CONTEXT_BIN_RATIO = 1.2  # passes whose contexts differ by less than this ratio share their measurements
_MAX_PASS_RATIO = 1.5  # a pass whose GEMMs take longer than this, relative to the median, has another token count


class ModelInput(NamedTuple):
    """What the user passed about the model and its workload."""

    model: Model
    batch: int | None
    context: int | None
    peaks: Peaks | None  # None on an unknown GPU

    def load(self, placed: Placement, step: int) -> Load | None:
        """Returns the step's workload, or None if it is unknown. The step's range overrides --batch and --context."""
        engine = placed.engine[step] if step != NONE else None
        if engine:
            if not (engine.tokens and engine.requests):
                return None
            if stated := lengths.of_step(engine):
                return Load(engine.requests, engine.tokens, stated.context, stated.pairs)
            if engine.tokens != engine.requests:
                return Load(engine.requests, engine.tokens)
        if not (batch := engine.requests if engine else self.batch):
            return None
        is_prefill = step != NONE and placed.names[placed.steps.regime[step]].lower() in ("prefill", "prompt")
        if not self.context:
            return None if is_prefill else Load(batch, batch)
        total = batch * self.context
        if is_prefill:
            return Load(batch, total, total, total * (self.context + 1) / 2)
        return Load(batch, batch, total, total)


class Matched(NamedTuple):
    calls: Calls
    outcome: str
    loads: dict[int, Load]  # by step; empty if the config does not fit
    passes: Counter[int]  # the number of forward passes in each step
    kernels: list[str]  # the kernels of the model's layers and its output head


def claim(trace: Trace, lane: Ints, placed: Placement, calls: Calls, given: ModelInput) -> Matched:
    """Returns the calls with the model's ops assigned, and a sentence on how much was matched or why nothing was."""
    model = given.model
    loads = {step: load for step in np.unique(placed.step).tolist() if (load := given.load(placed, step))}
    unmatched = Matched(calls, "", loads, Counter(loads.keys()), [])
    if not loads:
        return unmatched._replace(outcome="--model-config needs --batch, since the steps do not state their batch.")
    if unknown := sorted({layer.unknown for layer in model.layers if layer.unknown}):
        return unmatched._replace(
            outcome=f"--model-config matched nothing: kperf cannot describe {', '.join(unknown)}."
        )
    if reason := _unmatchable(model):
        return unmatched._replace(outcome=f"--model-config gives the step's limit, but matches no kernels {reason}.")
    if not given.peaks:
        return unmatched._replace(outcome="--model-config matched nothing, since the GPU is unknown; pass --hardware.")
    try:
        matches = [match for part in runs(lane) for match in _match_lane(trace, placed, part, given, loads)]
    except Misfit as misfit:
        problem = f"--model-config does not fit this trace, so it gives no floors: {misfit}."
        return Matched(calls, f"{problem} Check the config, --batch and --tp.", {}, Counter(), [])
    if not matches:
        return unmatched._replace(outcome="--model-config matched nothing: no kernel's name shows attention.")
    counts = Counter(forward_pass.step for pass_group, _ in matches for forward_pass in pass_group.passes)
    lanes = len({int(lane[pass_group.passes[0].attention[0].rows[0]]) for pass_group, _ in matches})
    counts = Counter({step: max(number // lanes, 1) if lanes > 1 else number for step, number in counts.items()})
    calls, share = _apply_claims(trace, placed, calls, matches)
    outcome = f"--model-config matched {share:.1f} % of the GPU time to the ops of {len(model.layers)} layers."
    return Matched(calls, outcome, {step: loads[step] for step in counts}, counts, _kernels(trace, matches))


def _unmatchable(model: Model) -> str | None:
    """Returns why the kernels cannot be matched, which takes layers of dense attention, each followed by an MLP."""
    if model.ep > 1:
        return "under expert parallelism"
    for block in model.blocks:
        is_sparse = block.attention and (block.attention.top_k or block.attention.is_shared)
        if block.state or is_sparse or any(weight.role not in ROLES for weight in block.weights):
            return f"in a model whose block `{block.name}` has kernels of its own"
    if not all(layer.attention and len(layer.blocks) > 1 for layer in model.layers):
        return "in a model whose layers lack attention or an MLP"
    return None


def _match_lane(
    trace: Trace, placed: Placement, lane: slice, given: ModelInput, loads: dict[int, Load]
) -> Iterator[tuple[PassGroup, list[Claim]]]:
    """Yields one lane's forward passes grouped by workload, each group with its claims."""
    rows = lane.start + np.flatnonzero(~placed.leftover[lane])
    model = given.model
    calls = passes.calls_of(trace, rows)
    if not (attention_calls := passes.attention_per_step(calls, placed.step)) or not given.peaks:
        return
    if attention_calls % len(model.layers):
        raise Misfit(f"it has {count(len(model.layers), 'layer')}, but a step runs attention {attention_calls} times")
    grouped: dict[Hashable, list[Pass]] = defaultdict(list)
    is_llama_cpp = any(engine and engine.stack == LLAMA_CPP for engine in placed.engine)
    all_passes = list(passes.passes(calls, placed.step, len(model.layers)))
    if is_llama_cpp:
        all_passes = [passes.within_its_step(forward_pass, placed.step) for forward_pass in all_passes]
    for forward_pass in _typical_passes(all_passes, placed):
        if load := loads.get(forward_pass.step):
            regime = placed.steps.regime[forward_pass.step] if forward_pass.step != NONE else NONE
            grouped[regime, load[:2], round(math.log(load.context or 1, _CONTEXT_BIN_RATIO))].append(forward_pass)
    for number, similar in enumerate(sorted(grouped.values(), key=len, reverse=True)):
        step_loads = [loads[forward_pass.step] for forward_pass in similar]
        load = Load(
            step_loads[0].requests,
            step_loads[0].tokens,
            context=_mean_length([step_load.context for step_load in step_loads]),
            pairs=_mean_length([step_load.pairs for step_load in step_loads]),
        )
        attempts = [PassGroup(model, similar, load, given.peaks, trace.symbols, unnamed) for unnamed in (False, True)]
        if is_llama_cpp:
            attempts = [GgmlPassGroup(model, similar, load, given.peaks, trace.symbols)]
        try:
            yield _first_fitting(trace, attempts, attention_calls)
        except Misfit:
            if not number:  # a rarer workload may run other kernels without contradicting the config
                raise


def _mean_length(lengths: list[float | None]) -> float | None:
    """Returns the mean, in which an unknown length counts as 0, or None if all are unknown."""
    return fmean(length or 0 for length in lengths) or None


def _typical_passes(all_passes: list[Pass], placed: Placement) -> list[Pass]:
    """Returns the passes whose token count is the stated one.

    If no range states a pass's tokens, a pass that is unlike most, such as the prefill, has another count than --batch.
    """

    def signature(forward_pass: Pass) -> tuple[tuple[int, ...], float]:
        gemms = [call for call in forward_pass.between[min(1, len(forward_pass.attention) - 1)] if call.part]
        return tuple(call.symbol for call in gemms[:2]), sum(call.time_us for call in gemms[:3])

    grouped = defaultdict(list)
    kept = []
    for forward_pass in all_passes:
        grouped[placed.steps.regime[forward_pass.step] if forward_pass.step != NONE else NONE].append(forward_pass)
    for regime, members in grouped.items():
        [(kernels, _)] = Counter(signature(forward_pass)[0] for forward_pass in members).most_common(1)
        median_us = median(signature(forward_pass)[1] for forward_pass in members)
        is_stated = members[0].step != NONE and placed.engine[members[0].step]
        if regime != NONE or len(grouped) == 1:
            for forward_pass in members:
                symbols, time_us = signature(forward_pass)
                if is_stated or (symbols == kernels and time_us <= _MAX_PASS_RATIO * median_us):
                    kept.append(forward_pass)
    return kept


def _first_fitting(trace: Trace, attempts: list[PassGroup], per_step: int) -> tuple[PassGroup, list[Claim]]:
    """Returns the first attempt that the trace does not contradict, or raises the first attempt's `Misfit`."""
    misfits = []
    for pass_group in attempts:
        try:
            claims = pass_group.claims()
            refutation.check(trace, pass_group, claims, per_step)
            return pass_group, claims + pass_group.feeders(claims)
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _site(pass_group: PassGroup, claimed: Claim, is_even: bool) -> Site:
    if claimed.slot and claimed.is_feeder:
        label, keys = claimed.slot.feeder(claimed.call.part, pass_group.model, pass_group.tokens(claimed)) or ("", {})
    elif claimed.slot:
        label = claimed.slot.label
        keys = claimed.slot.declaration(pass_group.model, pass_group.tokens(claimed), pass_group.peaks.tflops)
    elif declared := layouts.attention(pass_group.model, claimed.layer, pass_group.load, is_even):
        label = "attn"
        keys = declared
    else:
        return Site("attn", "", no_floor=_NO_CONTEXT, distinct_by=claimed.layer.attention)
    return replace(Site.declared(label, shapes.render(keys)), assumption=_ASSUMES_MATCH)


def _apply_claims(
    trace: Trace, placed: Placement, calls: Calls, matches: list[tuple[PassGroup, list[Claim]]]
) -> tuple[Calls, float]:
    """Returns the calls with the matched ops, and the matched percentage of the passes' time.

    A launch whose op already has recorded work keeps it.
    """
    is_known = np.array([*(bool(site.work) and site.kind == "op" for site in calls.sites), False])[calls.site]
    sites: list[Site] = []
    rows = []
    which = []
    leader = []
    matched_us = 0.0
    for pass_group, claims in matches:
        step = pass_group.passes[0].step
        site_numbers = dict[Hashable, int]()
        is_even = step == NONE or not placed.engine[step]
        for claim in claims:
            matched_us += claim.call.time_us
            if not is_known[claim.call.rows].any():
                key = claim.slot or claim.layer.attention, claim.is_feeder and claim.call.part, claim.on_outputs
                if key not in site_numbers:
                    site_numbers[key] = len(sites)
                    sites.append(_site(pass_group, claim, is_even))
                rows += claim.call.rows
                which += [site_numbers[key]] * len(claim.call.rows)
                leader += [min(claim.call.rows)] * len(claim.call.rows)
        if isinstance(pass_group, GgmlPassGroup):
            for site, members in _small_ops(trace, placed, pass_group, claims, is_known):
                matched_us += (trace.launches.end - trace.launches.start)[members].sum() / 1e3
                rows += members.tolist()
                which += [len(sites)] * len(members)
                leader += members.tolist()
                sites.append(site)
    taken = np.array(rows, np.int64)
    new_calls = calls.claim(taken, sites, np.array(which, np.int64), np.array(leader, np.int64))
    # A call that lost its first launch to a match needs a new leader.
    orphans = np.setdiff1d(np.flatnonzero(np.isin(calls.leader, taken)), taken)
    leaders = new_calls.leader.copy()
    for members in split(calls.leader[orphans]).values():
        leaders[orphans[members]] = orphans[members[0]]
    counted = (
        np.isin(placed.step, [forward_pass.step for pass_group, _ in matches for forward_pass in pass_group.passes])
        & ~placed.leftover
    )
    total_us = (trace.launches.end - trace.launches.start)[counted].sum() / 1e3
    return replace(new_calls, leader=leaders), min(100 * matched_us / total_us, 100)


def _small_ops(
    trace: Trace, placed: Placement, pass_group: PassGroup, claims: list[Claim], is_known: Bools
) -> Iterator[tuple[Site, Ints]]:
    """Yields the ops of ggml's kernels between the claimed calls, each with its launches."""
    is_left = np.isin(placed.step, [forward_pass.step for forward_pass in pass_group.passes]) & ~is_known
    is_left[[row for claimed in claims for row in claimed.call.rows]] = False
    rows = np.flatnonzero(is_left)
    for symbol, members in split(trace.launches.symbol[rows]).items():
        if op := ggml.small_op(trace.symbols[symbol], pass_group.model, pass_group.load):
            label, keys = op
            yield replace(Site.declared(label, shapes.render(keys)), assumption=_ASSUMES_FULL_GRID), rows[members]


def _kernels(trace: Trace, matches: list[tuple[PassGroup, list[Claim]]]) -> list[str]:
    """Returns the matched kernels, and those between a pass's first and last attention, which repeat in each layer."""
    symbols = {int(trace.launches.symbol[row]) for _, claims in matches for claim in claims for row in claim.call.rows}
    for pass_group, _ in matches:
        for forward_pass in pass_group.passes:
            layer_rows = slice(forward_pass.attention[0].rows[0], forward_pass.attention[-1].rows[0])
            symbols.update(np.unique(trace.launches.symbol[layer_rows]).tolist())
    return sorted({trace.symbols[index].name for index in symbols if trace.symbols[index].kind == "kernel"})
