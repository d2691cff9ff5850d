"""Aligns each forward pass in a trace with the model's config, and gives the calls their ops.

An ambiguous match counts as no match.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from kperf.models.decoder import Layer, Load, Model
from kperf.records import names, shapes
from kperf.trace.arrays import runs, split
from kperf.trace.measurements import gpu_metrics
from kperf.trace.model import fitting, layouts, passes
from kperf.trace.model.fitting import Fitted, Misfit, Peaks
from kperf.trace.model.layouts import Slot
from kperf.trace.model.passes import Call, Pass
from kperf.trace.ops import lengths
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NONE, Ints, Trace
from kperf.wording import count, size

_ASSUMES_MATCH = "it is the model's op that matches its position and duration"
_ASSUMES_UNIFORM_ROUTING = ", and tokens are routed to the experts uniformly"
_NO_CONTEXT = "the steps do not state the requests' lengths; pass --context"
_CONTEXT_BIN_RATIO = 1.2  # passes whose contexts differ by less than this ratio share their measurements
_MIN_FITTED_SHARE = 0.8  # this share of the layers must fit the config
_MIN_GEMM_US = 5  # a shorter unnamed kernel is not taken for a GEMM, since a norm also takes a few microseconds
_HEAD_TIME_TOLERANCE = 0.1  # calls of the output head differ in time by less than this share
_MAX_PASS_RATIO = 1.5  # a pass whose GEMMs take longer than this, relative to the median, has another token count
# Sampled DRAM traffic is off by this share, plus the traffic of this much of a neighbouring kernel's time.
_TRAFFIC_TOLERANCE = 0.06
_SAMPLE_BLUR_US = 5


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


class _Claim(NamedTuple):
    call: Call
    slot: Slot | None  # None for attention
    layer: Layer
    is_feeder: bool = False  # the call is the norm or activation before the slot's GEMM


@dataclass
class _PassGroup:
    """The forward passes that have the same workload."""

    model: Model
    passes: list[Pass]
    load: Load
    peaks: Peaks
    with_unnamed: bool  # treat long kernels with uninformative names as GEMMs

    def _gemms(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if call.part or (self.with_unnamed and call.time_us >= self._min_gemm_us)]

    @cached_property
    def _min_gemm_us(self) -> float:
        """Returns the shortest time that a GEMM of the model can take."""
        weights = {weight for layer in self.model.layers for weight in layer.weights if "router" not in weight.role}
        floors = (max(fitting.floors_us(Slot("", (weight,)), self.load.tokens, self.peaks)) for weight in weights)
        return max(min(floors), _MIN_GEMM_US)

    def claims(self) -> list[_Claim]:
        """Returns the role of each matched call, or raises `Misfit` if too few layers fit."""
        layers = self.model.layers
        by_structure = defaultdict(list)
        for forward_pass in self.passes:
            for number, calls in enumerate(forward_pass.between[1:-1]):
                gemms = self._with_expert_loop_merged(layers[number], layers[number + 1], self._gemms(calls))
                key = layers[number].weights, layers[number + 1].weights, tuple(call.part for call in gemms)
                by_structure[key].append((number, gemms))
        claims = []
        fitted_count = 0
        problem = ""
        slots_at_ends: dict[Hashable, list[Slot | None]] = {}
        for occurrences in sorted(by_structure.values(), key=len):
            number, example = occurrences[0]
            options = [
                (after, before)
                for after in layouts.after_attention(layers[number])
                for before in layouts.before_attention(layers[number + 1])
                if fitting.allows(after + before, example)
            ]
            if not options:
                problem = _describe_mismatch(example, layers[number])
                continue
            times = [
                median(call.time_us for call in column)
                for column in zip(*(calls for _, calls in occurrences), strict=True)
            ]
            slots, cut = fitting.best(options, times, self.load.tokens, self.peaks)
            slots_at_ends["after", layers[number].weights] = slots[:cut]
            slots_at_ends["before", layers[number + 1].weights] = slots[cut:]
            fitted_count += len(occurrences)
            claims += [
                _Claim(call, slot, layers[layer_number])
                for layer_number, calls in occurrences
                for call, slot in zip(calls, slots, strict=True)
                if slot
            ]
        if fitted_count < _MIN_FITTED_SHARE * sum(map(len, by_structure.values())):
            raise Misfit(problem)
        for forward_pass in self.passes:
            claims += (_Claim(call, None, layer) for call, layer in zip(forward_pass.attention, layers, strict=True))
            claims += self._at_the_ends(forward_pass, slots_at_ends)
        return claims + self._earlier_heads(claims)

    def _earlier_heads(self, claims: list[_Claim]) -> list[_Claim]:
        """Returns claims for an output head before the first pass.

        It belongs to the prefill, and equals any other head.
        """
        heads = [claim for claim in claims if claim.slot and claim.slot.label == "lm_head"]
        taken = {claim.call.position for claim in claims}
        return [
            head._replace(call=call)
            for head in heads[:1]
            for call in self.passes[0].between[0]
            if call.symbol == head.call.symbol
            and call.position not in taken
            and abs(call.time_us / head.call.time_us - 1) < _HEAD_TIME_TOLERANCE
        ]

    def _with_expert_loop_merged(self, layer: Layer, following: Layer, calls: list[Call]) -> list[Call]:
        """Returns the calls with a loop over experts merged into one call.

        A plain PyTorch model runs that loop between its router and the next layer's projections.
        """
        if not any(weight.experts for weight in layer.weights) or any(call.part == passes.EXPERTS for call in calls):
            return calls
        after = max(_fused_expert_layouts(layer), key=len)
        before = max(layouts.before_attention(following), key=len)
        first = next(position for position, slot in enumerate(after) if slot.is_routed)
        return passes.with_loop_joined(calls, first, len(after) - first - 1 + len(before))

    def _at_the_ends(self, forward_pass: Pass, slots_at_ends: dict[Hashable, list[Slot | None]]) -> Iterator[_Claim]:
        """Yields claims for the GEMMs before the first attention call and after the last.

        The first layer begins as the others do, and the last ends as they do. The longest GEMM after it is the head.
        """
        first = self.model.layers[0]
        last = self.model.layers[-1]
        similar = (slots for key, slots in slots_at_ends.items() if _begins_like(key, first))
        before = slots_at_ends.get(("before", first.weights)) or next(similar, [])
        after = slots_at_ends.get(("after", last.weights), [])
        opening = self._gemms(forward_pass.between[0])
        closing = self._gemms(forward_pass.between[-1])
        if before and len(opening) >= len(before):
            yield from (
                _Claim(call, slot, first) for call, slot in zip(opening[-len(before) :], before, strict=True) if slot
            )
        has_moe_kernel = any(call.part == passes.EXPERTS for call in closing)
        is_looped = any(slot and slot.is_whole_layer for slot in after) and not has_moe_kernel
        if after and len(closing) >= len(after) and not is_looped:
            yield from (_Claim(call, slot, last) for call, slot in zip(closing, after, strict=False) if slot)
        next_pass_calls = len(before) if forward_pass.is_followed else 0
        if after and (rest := closing[len(after) : len(closing) - next_pass_calls]):
            head = max(rest, key=lambda call: call.time_us)
            if head.part != passes.EXPERTS:
                yield _Claim(head, Slot("lm_head", (self.model.head,)), last)


def _begins_like(key: Hashable, layer: Layer) -> bool:
    """Returns whether the key is for the start of a layer with the same attention, though perhaps another MLP."""
    assert isinstance(key, tuple)
    side, weights = key
    if side != "before":
        return False
    return layouts.before_attention(layer._replace(weights=weights)) == layouts.before_attention(layer)


def _fused_expert_layouts(layer: Layer) -> list[layouts.Layout]:
    return [layout for layout in layouts.after_attention(layer) if any(slot.is_whole_layer for slot in layout)]


def _describe_mismatch(calls: Sequence[Call], layer: Layer) -> str:
    has_experts = any(weight.experts for weight in layer.weights)
    routed = sum(call.part == passes.EXPERTS for call in calls)
    seen = count(len(calls) - routed, "GEMM") + (f" and {count(routed, 'kernel')} for experts" if routed else "")
    return f"its layers have {'experts' if has_experts else 'a dense MLP'}, but a layer in the trace runs {seen}"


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


def _match_lane(
    trace: Trace, placed: Placement, lane: slice, given: ModelInput, loads: dict[int, Load]
) -> Iterator[tuple[_PassGroup, list[_Claim]]]:
    """Yields one lane's forward passes grouped by workload, each group with its claims."""
    rows = lane.start + np.flatnonzero(~placed.leftover[lane])
    model = given.model
    calls = passes.calls_of(trace, rows)
    if not (attention_calls := passes.attention_per_step(calls, placed.step)) or not given.peaks:
        return
    if attention_calls % len(model.layers):
        raise Misfit(f"it has {count(len(model.layers), 'layer')}, but a step runs attention {attention_calls} times")
    grouped: dict[Hashable, list[Pass]] = defaultdict(list)
    for forward_pass in _typical_passes(list(passes.passes(calls, placed.step, len(model.layers))), placed):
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
        try:
            yield _first_fitting(
                trace,
                [_PassGroup(model, similar, load, given.peaks, unnamed) for unnamed in (False, True)],
                attention_calls,
            )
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


def _first_fitting(trace: Trace, attempts: list[_PassGroup], per_step: int) -> tuple[_PassGroup, list[_Claim]]:
    """Returns the first attempt that the trace does not contradict, or raises the first attempt's `Misfit`."""
    misfits = []
    for pass_group in attempts:
        try:
            claims = pass_group.claims()
            _check(trace, pass_group, claims, per_step)
            return pass_group, claims + _feeders(pass_group, claims)
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _feeders(pass_group: _PassGroup, claims: list[_Claim]) -> list[_Claim]:
    return [
        _Claim(fed, slot, layer, is_feeder=True)
        for call, slot, layer, _ in claims
        if slot and (fed := call.feeder) and slot.feeder(fed.part, pass_group.model, 1)
    ]


def _tokens(slot: Slot, load: Load) -> int:
    return round(load.requests if slot.label == "lm_head" else load.tokens)


def _check(trace: Trace, pass_group: _PassGroup, claims: list[_Claim], per_step: int) -> None:
    """Raises `Misfit` if the matched calls' times or DRAM traffic contradict the config."""
    by_slot = defaultdict[Slot, list[Call]](list)
    model = pass_group.model
    for claimed in claims:
        if claimed.slot:
            by_slot[claimed.slot].append(claimed.call)
    heads = sum(len(calls) for slot, calls in by_slot.items() if slot.label == "lm_head")
    if per_step > len(model.layers) and heads < _MIN_FITTED_SHARE * len(pass_group.passes):
        raise Misfit(f"it has {count(len(model.layers), 'layer')}, but a step runs attention {per_step} times")
    fitted = []
    for slot, calls in by_slot.items():
        name = trace.symbols[calls[0].symbol].name
        tokens = _tokens(slot, pass_group.load)
        kernel = names.labels([name])[name]
        fitted.append(
            Fitted(slot, tokens, median(call.time_us for call in calls), kernel, names.is_vendor_kernel(name))
        )
        if trace.metrics and not slot.is_routed:
            _check_traffic(trace, fitted[-1], calls, pass_group.peaks)
    # A prefill may run the output head on all its tokens.
    usable = [
        gemm for gemm in fitted if gemm.slot.label != "lm_head" or pass_group.load.tokens == pass_group.load.requests
    ]
    fitting.check(usable, pass_group.peaks, is_cached=model.stored_bytes <= 2 * pass_group.peaks.cache_bytes)


def _check_traffic(trace: Trace, fitted: Fitted, calls: list[Call], peaks: Peaks) -> None:
    """Raises `Misfit` if a memory-bound GEMM's sampled DRAM traffic contradicts the size of its weights."""
    memory_us, compute_us = fitting.floors_us(fitted.slot, fitted.tokens, peaks)
    longest = np.array(
        [max(call.rows, key=lambda row: trace.launches.end[row] - trace.launches.start[row]) for call in calls]
    )
    start, end = trace.launches.start[longest], trace.launches.end[longest]
    moved = gpu_metrics.of_calls(trace, longest, start, end, end - start).get("dram_gbs", np.nan) * (end - start)
    if memory_us < 2 * compute_us or np.isfinite(moved).mean() <= 0.5:
        return
    needed = fitted.slot.weight_bytes(fitted.tokens)
    sampled = float(np.nanmedian(moved))
    error = _TRAFFIC_TOLERANCE + _SAMPLE_BLUR_US / fitted.time_us
    if sampled < (1 - error) * needed or (fitted.is_vendor_kernel and sampled > (1 + error) * needed):
        raise Misfit(f"its {fitted.slot.label} has {size(needed)}, but `{fitted.kernel}` moves {size(sampled)}")


def _site(pass_group: _PassGroup, claimed: _Claim, is_even: bool) -> Site:
    if claimed.slot and claimed.is_feeder:
        label, keys = claimed.slot.feeder(
            claimed.call.part, pass_group.model, _tokens(claimed.slot, pass_group.load)
        ) or ("", {})
    elif claimed.slot:
        label = claimed.slot.label
        keys = claimed.slot.declaration(
            pass_group.model, _tokens(claimed.slot, pass_group.load), pass_group.peaks.tflops
        )
    elif declared := layouts.attention(pass_group.model, claimed.layer, pass_group.load, is_even):
        label = "attn"
        keys = declared
    else:
        return Site("attn", "", no_floor=_NO_CONTEXT, distinct_by=claimed.layer.attention)
    assumption = _ASSUMES_MATCH + (_ASSUMES_UNIFORM_ROUTING if claimed.slot and claimed.slot.is_routed else "")
    return replace(Site.declared(label, shapes.render(keys)), assumption=assumption)


def _apply_claims(
    trace: Trace, placed: Placement, calls: Calls, matches: list[tuple[_PassGroup, list[_Claim]]]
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
                if (
                    key := (claim.slot or claim.layer.attention, claim.is_feeder and claim.call.part)
                ) not in site_numbers:
                    site_numbers[key] = len(sites)
                    sites.append(_site(pass_group, claim, is_even))
                rows += claim.call.rows
                which += [site_numbers[key]] * len(claim.call.rows)
                leader += [min(claim.call.rows)] * len(claim.call.rows)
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


def _kernels(trace: Trace, matches: list[tuple[_PassGroup, list[_Claim]]]) -> list[str]:
    """Returns the matched kernels, and those between a pass's first and last attention, which repeat in each layer."""
    symbols = {int(trace.launches.symbol[row]) for _, claims in matches for claim in claims for row in claim.call.rows}
    for pass_group, _ in matches:
        for forward_pass in pass_group.passes:
            layer_rows = slice(forward_pass.attention[0].rows[0], forward_pass.attention[-1].rows[0])
            symbols.update(np.unique(trace.launches.symbol[layer_rows]).tolist())
    return sorted({trace.symbols[index].name for index in symbols if trace.symbols[index].kind == "kernel"})
