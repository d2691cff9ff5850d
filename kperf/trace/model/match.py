"""Aligns each pass through a model with its config, and gives the calls their ops. An ambiguous match is no match."""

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

_MATCHED = "its place and its time match it with that op of the model"
_EVEN = ", and tokens go to all experts with equal chance"
_NO_CONTEXT = "the steps do not state the requests' lengths; pass --context"
_SPREAD = 1.2  # passes whose contexts differ by less share their measurements
_MOST_LAYERS = 0.8  # must fit
_TRAFFIC, _BLUR_US = 0.06, 5  # sampled traffic is off by that share, and by so much of a neighbour's time


class Given(NamedTuple):
    model: Model
    batch: int | None
    context: int | None
    peaks: Peaks | None  # None on an unknown GPU

    def load(self, placed: Placement, step: int) -> Load | None:
        """What the step's range states comes first."""
        engine = placed.engine[step] if step != NONE else None
        if engine and not (engine.tokens and engine.requests):
            return None
        if engine and (stated := lengths.of_step(engine)):
            return Load(engine.requests or 0, engine.tokens or 0, stated.context, stated.pairs)
        if engine and engine.tokens != engine.requests:
            return Load(engine.requests or 0, engine.tokens or 0)
        if not (batch := engine.requests if engine else self.batch):
            return None
        total = batch * self.context if self.context else None
        if step != NONE and placed.names[placed.steps.regime[step]].lower() in ("prefill", "prompt"):
            return Load(batch, total, total, total * ((self.context or 0) + 1) / 2) if total else None
        return Load(batch, batch, total, total)


class Matched(NamedTuple):
    calls: Calls
    outcome: str
    loads: dict[int, Load]  # by step, of which `passes` has the number of passes; empty if the config does not fit
    passes: Counter[int]
    kernels: list[str]  # of the model's layers and its head


class _Claim(NamedTuple):
    call: Call
    slot: Slot | None  # None for attention
    layer: Layer
    is_feeder: bool = False  # of the slot's product


@dataclass
class _Alike:
    """Passes of one load."""

    model: Model
    passes: list[Pass]
    load: Load
    peaks: Peaks
    with_unnamed: bool  # long kernels whose names do not tell are taken for products

    def _products(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if call.part or (self.with_unnamed and call.time_us >= self._shortest_us)]

    @cached_property
    def _shortest_us(self) -> float:
        """Of a product. Norms and the like take a few microseconds too."""
        weights = {weight for layer in self.model.layers for weight in layer.weights if "router" not in weight.role}
        return max(
            min(max(fitting.floors_us(Slot("", (weight,)), self.load.tokens, self.peaks)) for weight in weights), 5
        )

    def claims(self) -> list[_Claim]:
        layers = self.model.layers
        alike = defaultdict(list)
        for each in self.passes:
            for number, calls in enumerate(each.between[1:-1]):
                found = self._joined(layers[number], layers[number + 1], self._products(calls))
                key = layers[number].weights, layers[number + 1].weights, tuple(call.part for call in found)
                alike[key].append((number, found))
        claims = []
        fitted = 0
        problem = ""
        ends: dict[Hashable, list[Slot | None]] = {}
        for same in sorted(alike.values(), key=len):
            number, example = same[0]
            options = [
                (after, before)
                for after in layouts.after_attention(layers[number])
                for before in layouts.before_attention(layers[number + 1])
                if fitting.allows(after + before, example)
            ]
            if not options:
                problem = _wrong_number(example, layers[number])
                continue
            times = [
                median(call.time_us for call in column) for column in zip(*(calls for _, calls in same), strict=True)
            ]
            slots, cut = fitting.best(options, times, self.load.tokens, self.peaks)
            ends["after", layers[number].weights], ends["before", layers[number + 1].weights] = slots[:cut], slots[cut:]
            fitted += len(same)
            claims += [
                _Claim(call, slot, layers[n])
                for n, calls in same
                for call, slot in zip(calls, slots, strict=True)
                if slot
            ]
        if fitted < _MOST_LAYERS * sum(map(len, alike.values())):
            raise Misfit(problem)
        for each in self.passes:
            claims += (_Claim(call, None, layer) for call, layer in zip(each.attention, layers, strict=True))
            claims += self._at_the_ends(each, ends)
        return claims + self._earlier_heads(claims)

    def _earlier_heads(self, claims: list[_Claim]) -> list[_Claim]:
        """The first step may begin with the head of the prompt's pass, which is that of any other."""
        heads = [each for each in claims if each.slot and each.slot.label == "lm_head"]
        taken = {each.call.place for each in claims}
        return [
            head._replace(call=call)
            for head in heads[:1]
            for call in self.passes[0].between[0]
            if call.symbol == head.call.symbol
            and call.place not in taken
            and abs(call.time_us / head.call.time_us - 1) < 0.1
        ]

    def _joined(self, layer: Layer, following: Layer, calls: list[Call]) -> list[Call]:
        """A plain PyTorch model loops over its experts, between its router and the next layer's projections."""
        if not any(weight.experts for weight in layer.weights) or any(call.part == passes.EXPERTS for call in calls):
            return calls
        after, before = (max(each, key=len) for each in (_looped(layer), layouts.before_attention(following)))
        first = next(place for place, slot in enumerate(after) if slot.is_routed)
        return passes.with_loop_joined(calls, first, len(after) - first - 1 + len(before))

    def _at_the_ends(self, own: Pass, ends: dict[Hashable, list[Slot | None]]) -> Iterator[_Claim]:
        """The first layer begins as the others do, and the last one ends so. The longest product after is the head."""
        first = self.model.layers[0]
        last = self.model.layers[-1]
        before = ends.get(("before", first.weights)) or next((v for k, v in ends.items() if _begins(k, first)), [])
        after, opening, closing = (
            ends.get(("after", last.weights), []),
            *map(self._products, own.between[:: len(own.attention)]),
        )
        if before and len(opening) >= len(before):
            yield from (
                _Claim(call, slot, first) for call, slot in zip(opening[-len(before) :], before, strict=True) if slot
            )
        is_looped = any(slot and slot.is_whole_layer for slot in after) and all(
            c.part != passes.EXPERTS for c in closing
        )
        if after and len(closing) >= len(after) and not is_looped:
            yield from (_Claim(call, slot, last) for call, slot in zip(closing, after, strict=False) if slot)
        if after and (rest := closing[len(after) : len(closing) - (len(before) if own.is_followed else 0)]):
            head = max(rest, key=lambda call: call.time_us)
            yield from [_Claim(head, Slot("lm_head", (self.model.head,)), last)] if head.part != passes.EXPERTS else []


def _begins(key: Hashable, layer: Layer) -> bool:
    """Whether the key is that of a layer with the same attention, though perhaps another MLP."""
    assert isinstance(key, tuple)
    return key[0] == "before" and layouts.before_attention(layer._replace(weights=key[1])) == layouts.before_attention(
        layer
    )


def _looped(layer: Layer) -> list[layouts.Layout]:
    return [layout for layout in layouts.after_attention(layer) if any(slot.is_whole_layer for slot in layout)]


def _wrong_number(calls: Sequence[Call], layer: Layer) -> str:
    has = any(weight.experts for weight in layer.weights)
    routed = sum(call.part == passes.EXPERTS for call in calls)
    found = count(len(calls) - routed, "product") + (f" and {count(routed, 'kernel')} for experts" if routed else "")
    return f"its layers have {'experts' if has else 'a dense MLP'}, which the trace's {found} in a layer cannot be"


def claim(trace: Trace, lane: Ints, placed: Placement, calls: Calls, given: Given) -> Matched:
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
        found = [each for part in runs(lane) for each in _of_lane(trace, placed, part, given, loads)]
    except Misfit as misfit:
        problem = f"--model-config does not fit this trace, so it gives no floors: {misfit}."
        return Matched(calls, f"{problem} Check the config, --batch and --tp.", {}, Counter(), [])
    if not found:
        return unmatched._replace(outcome="--model-config matched nothing: no kernel's name shows attention.")
    counts = Counter(each.step for alike, _ in found for each in alike.passes)
    lanes = len({int(lane[alike.passes[0].attention[0].rows[0]]) for alike, _ in found})
    counts = Counter({step: max(number // lanes, 1) if lanes > 1 else number for step, number in counts.items()})
    calls, share = _claimed(trace, placed, calls, found)
    outcome = f"--model-config matched {share:.1f} % of the GPU time to the ops of {len(model.layers)} layers."
    return Matched(calls, outcome, {step: loads[step] for step in counts}, counts, _kernels(trace, found))


def _of_lane(
    trace: Trace, placed: Placement, lane: slice, given: Given, loads: dict[int, Load]
) -> Iterator[tuple[_Alike, list[_Claim]]]:
    rows = lane.start + np.flatnonzero(~placed.leftover[lane])
    model = given.model
    calls = passes.calls_of(trace, rows)
    if not (usual := passes.attention_per_step(calls, placed.step)) or not given.peaks:
        return
    if usual % len(model.layers):
        raise Misfit(f"it has {count(len(model.layers), 'layer')}, but a step runs attention {usual} times")
    grouped: dict[Hashable, list[Pass]] = defaultdict(list)
    for each in _steady(list(passes.passes(calls, placed.step, len(model.layers))), placed):
        if load := loads.get(each.step):
            regime = placed.steps.regime[each.step] if each.step != NONE else NONE
            grouped[regime, load[:2], round(math.log(load.context or 1, _SPREAD))].append(each)
    for number, same in enumerate(sorted(grouped.values(), key=len, reverse=True)):
        own = [loads[each.step] for each in same]
        load = Load(*own[0][:2], *(fmean(each[part] or 0 for each in own) or None for part in (2, 3)))
        try:
            yield _checked(trace, [_Alike(model, same, load, given.peaks, unnamed) for unnamed in (False, True)], usual)
        except Misfit:
            if not number:  # a rarer load may run other kernels, without refuting the config
                raise


def _steady(found: list[Pass], placed: Placement) -> list[Pass]:
    """Where no range states a pass's tokens, one that is unlike most, such as the prompt's, has others than given."""

    def shape(own: Pass) -> tuple[tuple[int, ...], float]:
        products = [call for call in own.between[min(1, len(own.attention) - 1)] if call.part]
        return tuple(call.symbol for call in products[:2]), sum(call.time_us for call in products[:3])

    grouped = defaultdict(list)
    kept = []
    for each in found:
        grouped[placed.steps.regime[each.step] if each.step != NONE else NONE].append(each)
    for regime, same in grouped.items():
        [(kernels, _)] = Counter(shape(each)[0] for each in same).most_common(1)
        usual_us = median(shape(each)[1] for each in same)
        is_stated = same[0].step != NONE and placed.engine[same[0].step]
        if regime != NONE or len(grouped) == 1:
            kept += [
                each for each in same if is_stated or (shape(each)[0] == kernels and shape(each)[1] <= 1.5 * usual_us)
            ]
    return kept


def _checked(trace: Trace, attempts: list[_Alike], per_step: int) -> tuple[_Alike, list[_Claim]]:
    """The first attempt that the trace does not refute. Failing all, the first one's reason counts."""
    misfits = []
    for alike in attempts:
        try:
            claims = alike.claims()
            _check(trace, alike, claims, per_step)
            return alike, claims + _feeders(alike, claims)
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _feeders(alike: _Alike, claims: list[_Claim]) -> list[_Claim]:
    return [
        _Claim(fed, slot, layer, is_feeder=True)
        for call, slot, layer, _ in claims
        if slot and (fed := call.feeder) and slot.feeder(fed.part, alike.model, 1)
    ]


def _tokens(slot: Slot, load: Load) -> int:
    return round(load.requests if slot.label == "lm_head" else load.tokens)


def _check(trace: Trace, alike: _Alike, claims: list[_Claim], per_step: int) -> None:
    by_slot = defaultdict[Slot, list[Call]](list)
    model = alike.model
    for each in claims:
        if each.slot:
            by_slot[each.slot].append(each.call)
    heads = sum(len(calls) for slot, calls in by_slot.items() if slot.label == "lm_head")
    if per_step > len(model.layers) and heads < _MOST_LAYERS * len(alike.passes):
        raise Misfit(f"it has {count(len(model.layers), 'layer')}, but a step runs attention {per_step} times")
    fitted = []
    for slot, calls in by_slot.items():
        name = trace.symbols[calls[0].symbol].name
        tokens = _tokens(slot, alike.load)
        kernel = names.labels([name])[name]
        fitted.append(Fitted(slot, tokens, median(call.time_us for call in calls), kernel, names.is_vendors(name)))
        if trace.metrics and not slot.is_routed:
            _check_traffic(trace, fitted[-1], calls, alike.peaks)
    # A prompt's pass may run the head on all its tokens.
    usable = [each for each in fitted if each.slot.label != "lm_head" or alike.load.tokens == alike.load.requests]
    fitting.check(usable, alike.peaks, is_cached=model.stored_bytes <= 2 * alike.peaks.cache_bytes)


def _check_traffic(trace: Trace, fitted: Fitted, calls: list[Call], peaks: Peaks) -> None:
    memory_us, compute_us = fitting.floors_us(fitted.slot, fitted.tokens, peaks)
    last = np.array(
        [max(call.rows, key=lambda row: trace.launches.end[row] - trace.launches.start[row]) for call in calls]
    )
    start, end = trace.launches.start[last], trace.launches.end[last]
    moved = gpu_metrics.of_calls(trace, last, start, end, end - start).get("dram_gbs", np.nan) * (end - start)
    if memory_us < 2 * compute_us or np.isfinite(moved).mean() <= 0.5:
        return
    needed = fitted.slot.weight_bytes(fitted.tokens)
    sampled = float(np.nanmedian(moved))
    error = _TRAFFIC + _BLUR_US / fitted.time_us
    if sampled < (1 - error) * needed or (fitted.is_vendors and sampled > (1 + error) * needed):
        raise Misfit(f"its {fitted.slot.label} has {size(needed)}, but {fitted.kernel} moves {size(sampled)}")


def _site(alike: _Alike, own: _Claim, is_even: bool) -> Site:
    if own.slot and own.is_feeder:
        label, keys = own.slot.feeder(own.call.part, alike.model, _tokens(own.slot, alike.load)) or ("", {})
    elif own.slot:
        label = own.slot.label
        keys = own.slot.declaration(alike.model, _tokens(own.slot, alike.load), alike.peaks.tflops)
    elif declared := layouts.attention(alike.model, own.layer, alike.load, is_even):
        label = "attn"
        keys = declared
    else:
        return Site("attn", "", no_floor=_NO_CONTEXT, apart=own.layer.attention)
    assumption = _MATCHED + (_EVEN if own.slot and own.slot.is_routed else "")
    return replace(Site.declared(label, shapes.render(keys)), assumption=assumption)


def _claimed(
    trace: Trace, placed: Placement, calls: Calls, found: list[tuple[_Alike, list[_Claim]]]
) -> tuple[Calls, float]:
    """A launch whose op has recorded work keeps it. Also returns the matched share of the passes' time, in %."""
    is_known = np.array([*(bool(site.work) and site.kind == "op" for site in calls.sites), False])[calls.site]
    sites: list[Site] = []
    rows = []
    which = []
    leader = []
    matched_us = 0.0
    for alike, claims in found:
        step = alike.passes[0].step
        numbers = dict[Hashable, int]()
        is_even = step == NONE or not placed.engine[step]
        for each in claims:
            matched_us += each.call.time_us
            if not is_known[each.call.rows].any():
                if (key := (each.slot or each.layer.attention, each.is_feeder and each.call.part)) not in numbers:
                    numbers[key] = len(sites)
                    sites.append(_site(alike, each, is_even))
                rows += each.call.rows
                which += [numbers[key]] * len(each.call.rows)
                leader += [min(each.call.rows)] * len(each.call.rows)
    taken = np.array(rows, np.int64)
    claimed = calls.claim(taken, sites, np.array(which, np.int64), np.array(leader, np.int64))
    # What is left of a call that lost its first launch needs a new one.
    orphans = np.setdiff1d(np.flatnonzero(np.isin(calls.leader, taken)), taken)
    leaders = claimed.leader.copy()
    for same in split(calls.leader[orphans]).values():
        leaders[orphans[same]] = orphans[same[0]]
    counted = np.isin(placed.step, [each.step for alike, _ in found for each in alike.passes]) & ~placed.leftover
    total_us = (trace.launches.end - trace.launches.start)[counted].sum() / 1e3
    return replace(claimed, leader=leaders), min(100 * matched_us / total_us, 100)


def _kernels(trace: Trace, found: list[tuple[_Alike, list[_Claim]]]) -> list[str]:
    """Those from a pass's first attention to its last, which repeat in each layer, and those that were matched."""
    symbols = {int(trace.launches.symbol[row]) for _, claims in found for each in claims for row in each.call.rows}
    for each in (each for alike, _ in found for each in alike.passes):
        symbols.update(
            np.unique(trace.launches.symbol[each.attention[0].rows[0] : each.attention[-1].rows[0]]).tolist()
        )
    return sorted({trace.symbols[index].name for index in symbols if trace.symbols[index].kind == "kernel"})
