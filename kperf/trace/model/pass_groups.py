"""Gives each GEMM and attention call of some forward passes its role in the model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

from kperf.models.decoder import Block, Layer, Load, Model
from kperf.trace.model import fitting, ggml, layouts, passes
from kperf.trace.model.fitting import Misfit, Peaks
from kperf.trace.model.layouts import Layout, Slot
from kperf.trace.model.passes import Call, Pass
from kperf.trace.tables import Symbol
from kperf.wording import count

MIN_FITTED_SHARE = 0.8  # this share of the layers must fit the config
_MIN_GEMM_US = 5  # a shorter unnamed kernel is not taken for a GEMM, since a norm also takes a few microseconds
_HEAD_TIME_TOLERANCE = 0.1  # calls of the output head differ in time by less than this share
_MAX_VECTORS = 8  # ggml's matrix-vector kernels take up to this many tokens

Options = list[tuple[Layout, Layout]]  # the end of one layer, and the beginning of the next


class Claim(NamedTuple):
    call: Call
    slot: Slot | None  # None for attention
    layer: Layer
    is_feeder: bool = False  # the call is the norm or activation before the slot's GEMM
    on_outputs: bool = False  # it runs only on each request's last token


@dataclass
class PassGroup:
    """The forward passes that have the same workload."""

    model: Model
    passes: list[Pass]
    load: Load
    peaks: Peaks
    symbols: Sequence[Symbol]
    with_unnamed: bool = False  # treat long kernels with uninformative names as GEMMs

    def _gemms(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if call.part or (self.with_unnamed and call.time_us >= self._min_gemm_us)]

    @cached_property
    def _min_gemm_us(self) -> float:
        """Returns the shortest time that a GEMM of the model can take."""
        weights = {weight for layer in self.model.layers for weight in layer.weights if "router" not in weight.role}
        floors = (max(fitting.floors_us(Slot("", (weight,)), self.load.tokens, self.peaks)) for weight in weights)
        return max(min(floors), _MIN_GEMM_US)

    def tokens(self, claim: Claim) -> int:
        return round(self.load.requests if claim.on_outputs else self.load.tokens)

    def feeders(self, claims: list[Claim]) -> list[Claim]:
        return [
            claim._replace(call=fed, is_feeder=True)
            for claim in claims
            if claim.slot and (fed := claim.call.feeder) and claim.slot.feeder(fed.part, self.model, 1)
        ]

    def _options(self, layer: Layer, following: Layer, calls: list[Call]) -> Options:
        return _allowed(layouts.after_attention(layer), layouts.before_attention(following), calls)

    def claims(self) -> list[Claim]:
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
            options = self._options(layers[number], layers[number + 1], example)
            if not options:
                problem = self._describe_mismatch(example, layers[number])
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
                Claim(call, slot, layers[layer_number])
                for layer_number, calls in occurrences
                for call, slot in zip(calls, slots, strict=True)
                if slot
            ]
        if fitted_count < MIN_FITTED_SHARE * sum(map(len, by_structure.values())):
            raise Misfit(problem)
        for forward_pass in self.passes:
            claims += (Claim(call, None, layer) for call, layer in zip(forward_pass.attention, layers, strict=True))
            claims += self._at_the_ends(forward_pass, slots_at_ends)
        return claims + self._earlier_heads(claims)

    def _describe_mismatch(self, calls: Sequence[Call], layer: Layer) -> str:
        has_experts = any(weight.experts for weight in layer.weights)
        routed = sum(call.part == passes.EXPERTS for call in calls)
        seen = count(len(calls) - routed, "GEMM") + (f" and {count(routed, 'kernel')} for experts" if routed else "")
        return f"its layers have {'experts' if has_experts else 'a dense MLP'}, but a layer in the trace runs {seen}"

    def _earlier_heads(self, claims: list[Claim]) -> list[Claim]:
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

    def _at_the_ends(self, forward_pass: Pass, slots_at_ends: dict[Hashable, list[Slot | None]]) -> Iterator[Claim]:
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
                Claim(call, slot, first) for call, slot in zip(opening[-len(before) :], before, strict=True) if slot
            )
        has_moe_kernel = any(call.part == passes.EXPERTS for call in closing)
        is_looped = any(slot and slot.is_whole_layer for slot in after) and not has_moe_kernel
        if after and len(closing) >= len(after) and not is_looped:
            yield from (Claim(call, slot, last) for call, slot in zip(closing, after, strict=False) if slot)
        next_pass_calls = len(before) if forward_pass.is_followed else 0
        if after and (rest := closing[len(after) : len(closing) - next_pass_calls]):
            head = max(rest, key=lambda call: call.time_us)
            if head.part != passes.EXPERTS:
                yield Claim(head, Slot("lm_head", (self.model.head,)), last, on_outputs=True)


class GgmlPassGroup(PassGroup):
    """Passes of llama.cpp. Each is a whole step, and its kernels name the types of their weights."""

    def feeders(self, claims: list[Claim]) -> list[Claim]:
        return []  # the grids give the sizes of all small ops

    def _with_expert_loop_merged(self, layer: Layer, following: Layer, calls: list[Call]) -> list[Call]:
        return calls

    def _options(self, layer: Layer, following: Layer, calls: list[Call]) -> Options:
        return self._typed(layouts.after_attention(layer), ggml.before_attention(following), calls)

    def _typed(self, ends: Sequence[Layout], beginnings: Sequence[Layout], calls: list[Call]) -> Options:
        return ggml.fitting(_allowed(ends, beginnings, calls), calls, self.symbols)

    def _at_the_ends(self, forward_pass: Pass, slots_at_ends: dict[Hashable, list[Slot | None]]) -> Iterator[Claim]:
        """After the last attention's projection, only the tokens whose logits are wanted go on, if there are any."""
        first = self.model.layers[0]
        last = self.model.layers[-1]
        opening = self._gemms(forward_pass.between[0])
        closing = self._gemms(forward_pass.between[-1])
        for call, slot in self._fitted(self._typed([()], ggml.before_attention(first), opening), opening):
            yield Claim(call, slot, first)
        ends = layouts.after_attention(last)
        options = self._typed(ends, [(Slot("lm_head", (self.model.head,)),)], closing)
        options = options or self._typed(list({layout[:1] for layout in ends}), [()], closing)
        for call, slot in self._fitted(options, closing):
            is_batched = "mul_mat_vec" not in self.symbols[call.symbol].name
            has_all_tokens = slot.label in ("kv_b_proj", "o_proj") and (is_batched or self.load.tokens <= _MAX_VECTORS)
            yield Claim(call, slot, last, on_outputs=not has_all_tokens)

    def _describe_mismatch(self, calls: Sequence[Call], layer: Layer) -> str:
        stated = {dtype for call in calls if (dtype := ggml.weight_dtype(self.symbols[call.symbol].name))}
        stored = {weight.dtype for other in self.model.layers for weight in other.weights}
        if foreign := sorted(stated - stored):
            return f"it has no weights in {' or '.join(foreign)}, which the trace's kernels multiply"
        return super()._describe_mismatch(calls, layer) + (f" in {' and '.join(sorted(stated))}" if stated else "")

    def _fitted(self, options: Options, calls: list[Call]) -> list[tuple[Call, Slot]]:
        if not options:
            return []
        slots, _ = fitting.best(options, [call.time_us for call in calls], self.load.requests, self.peaks)
        return [(call, slot) for call, slot in zip(calls, slots, strict=True) if slot]


def _allowed(ends: Sequence[Layout], beginnings: Sequence[Layout], calls: list[Call]) -> Options:
    return [(end, beginning) for end in ends for beginning in beginnings if fitting.allows(end + beginning, calls)]


def _begins_like(key: Hashable, layer: Layer) -> bool:
    """Returns whether the key is for the start of a layer with the same attention, though perhaps another MLP."""
    assert isinstance(key, tuple)
    side, weights = key
    if side != "before":
        return False
    return layouts.before_attention(Layer((Block("", weights),))) == layouts.before_attention(layer)


def _fused_expert_layouts(layer: Layer) -> list[layouts.Layout]:
    return [layout for layout in layouts.after_attention(layer) if any(slot.is_whole_layer for slot in layout)]
