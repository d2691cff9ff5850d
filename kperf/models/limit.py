"""Computes the minimum bytes and FLOPs of one step of a decoder on its busiest GPU, whatever the engine."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

from kperf.models.decoder import Attention, Block, Load, Model, State, Weight
from kperf.models.sharding import local_experts, peak_class
from kperf.records.dtypes import DTYPES
from kperf.roofline.hardware import Profile
from kperf.wording import count

NOTABLE_RATIO = 1.02  # an expected time is worth showing if it exceeds the bound by this much
# The peak class that is used when the GPU lacks a precision.
_FALLBACK_PEAKS = {"fp4": "fp8", "fp8": "bf16", "int8": "bf16", "bf16": "fp16", "tf32": "fp32"}
_CACHED_ROLES = ("k_proj", "v_proj", "kv_a_proj")
_STATE_FLOPS = 4  # per element and token: one multiply-add updates it, and one reads it out


class StepWork(NamedTuple):
    bytes: int  # a bound, whatever the routing
    flops: dict[str, int]  # by peak class
    left_out: tuple[str, ...]  # what is not counted; the totals are still a lower bound
    expected_bytes: int  # if tokens are routed uniformly, and a recurrent state is also written back


def work(model: Model, load: Load) -> StepWork:
    """Returns the step's work. Requests are assumed to be equally long, and their lengths include the new tokens."""
    outputs = load.outputs or load.requests
    flops: dict[str, float] = defaultdict(float)
    flops[model.head.peak_class] += 2 * outputs * model.head.n * model.head.k
    embedding_rows = min(load.tokens / model.tp, model.head.n)
    size: float = model.vector_bytes + model.head.bytes
    size += embedding_rows * model.hidden * DTYPES[model.embedding_dtype or model.dtype].width
    beyond_bound = 0.0
    blocks = model.blocks
    last_stored = max((index for index, block in enumerate(blocks) if _stores(block)), default=0)
    for index, block in enumerate(blocks):
        # Once the last cache is filled, only the tokens that need logits go on. llama.cpp drops the others there.
        share = min(outputs / load.tokens, 1) if index >= last_stored and load.tokens else 1
        for weight in block.weights:
            tokens = load.tokens if weight.role in _CACHED_ROLES else share * load.tokens
            if weight.experts:
                tokens = share * (load.routed or load.tokens)
            fewest, expected = experts_read(weight, tokens, model.ep)
            size += weight.bytes * fewest
            beyond_bound += weight.bytes * (expected - fewest)
            rows = tokens * weight.top_k / model.ep if weight.experts else tokens
            flops[weight.peak_class] += 2 * rows * weight.n * weight.k
        if attention := block.attention:
            cached, pairs = _attended(attention, load)
            dtype = min(model.kv_dtype, attention.read_as or model.kv_dtype, key=lambda name: DTYPES[name].width)
            if not attention.is_shared:  # a shared cache may still be in L2
                entries = cached + _kept(attention, load)
                size += entries * attention.kv_heads * attention.kv_dim * DTYPES[dtype].width
            flops[peak_class(dtype)] += share * _attention_flops(block, attention, cached, pairs)
        if state := block.state:
            # An engine may replay a few tokens rather than write the state in every step.
            size += load.requests * _state_bytes(state, model)
            is_resumed = load.context is None or load.context > load.tokens
            beyond_bound += load.requests * _state_bytes(state, model) * is_resumed
            flops[peak_class(model.dtype)] += _STATE_FLOPS * load.tokens * state.recurrent
    lacks_context = load.context is None and any(block.attention for block in blocks)
    return StepWork(
        bytes=round(size),
        flops={name: round(value) for name, value in flops.items() if value},
        left_out=(*unknown_layers(model), *(["the KV cache"] if lacks_context else [])),
        expected_bytes=round(size + beyond_bound),
    )


def _stores(block: Block) -> bool:
    return bool(block.state or (block.attention and not block.attention.is_shared))


def unknown_layers(model: Model) -> list[str]:
    kinds = [layer.unknown for layer in model.layers if layer.unknown]
    return [f"{kind} in {count(kinds.count(kind), 'layer')}" for kind in dict.fromkeys(kinds)]


def experts_read(weight: Weight, tokens: float, ep: int = 1) -> tuple[int, float]:
    """Returns the fewest matrices that the busiest GPU reads, and how many uniformly routed tokens reach on it.

    The fewest are read if all tokens choose the same experts. A dense weight is one matrix.
    """
    if not weight.experts:
        return 1, 1
    fewest = ceil(weight.top_k / ep)
    return fewest, max(local_experts(weight, ep) * (1 - (1 - weight.top_k / weight.experts) ** tokens), fewest)


def _kept(attention: Attention, load: Load) -> float:
    """Returns the new entries that must be written. Those that have already left the window need not be."""
    if attention.window and not attention.chunked:
        return min(load.tokens, load.requests * attention.window)
    return load.tokens / attention.ratio


def _attended(attention: Attention, load: Load) -> tuple[float, float]:
    """Returns the entries that are read from the cache, and the number of unmasked query-key pairs.

    In sparse attention, all the queries of a request may select the same entries.
    """
    if load.requests <= 0:
        return 0, 0
    new = load.tokens / load.requests
    earlier = max((load.context or 0) / load.requests - new, 0)
    most = attention.window or attention.top_k  # entries for one query
    ratio = attention.ratio

    def pairs_up_to(length: float) -> float:
        if most and length > most * ratio:
            if attention.chunked:
                return length // most * pairs_up_to(most) + pairs_up_to(length % most)
            return pairs_up_to(most * ratio) + (length - most * ratio) * most
        entries = length // ratio
        return ratio * entries * (entries - 1) / 2 + entries * (length - entries * ratio + 1)

    pairs = load.requests * (pairs_up_to(earlier + new) - pairs_up_to(earlier))
    if load.pairs is not None:
        pairs = load.pairs if not most and ratio == 1 else min(load.pairs, pairs)
    cached = earlier // ratio
    if most:
        cached = cached % most if attention.chunked else min(cached, most - 1)
    return load.requests * cached, pairs


def _attention_flops(block: Block, attention: Attention, cached: float, pairs: float) -> float:
    standard = 2 * attention.heads * (attention.head_dim + attention.v_head_dim) * pairs
    if (up_projection := next((weight for weight in block.weights if weight.role == "kv_b_proj"), None)) is None:
        return standard
    # MLA either decompresses the cached entries again, or works on the latents with absorbed weights.
    absorbed = 2 * attention.heads * (attention.kv_dim + up_projection.k) * pairs
    return min(standard + 2 * cached * up_projection.n * up_projection.k, absorbed)


def _state_bytes(state: State, model: Model) -> float:
    return state.recurrent * DTYPES[state.dtype].width + state.convolution * DTYPES[model.dtype].width


def cache_bytes(model: Model, batch: int, context: int) -> int:
    """Returns the size of the KV cache and the recurrent states, once each request has `context` tokens."""
    size = 0.0
    for block in model.blocks:
        if (attention := block.attention) and not attention.is_shared:
            entries = min(context, attention.window or context) // attention.ratio
            size += entries * attention.kv_heads * attention.kv_dim * DTYPES[model.kv_dtype].width
            size += attention.pending * DTYPES[model.dtype].width
        if block.state:
            size += _state_bytes(block.state, model)
    return round(batch * size)


def floors_us(bytes: int, flops: Mapping[str, int], profile: Profile) -> tuple[float, float | None]:
    """Returns the memory floor, and the compute floor, which is None if a peak is unknown."""
    memory_us = bytes / profile.ceilings["bandwidth"].value / 1e3
    compute_us = 0.0
    for name, value in flops.items():
        while not profile.ceiling(name) and name in _FALLBACK_PEAKS:
            name = _FALLBACK_PEAKS[name]
        if peak := profile.ceiling(name):
            compute_us += value / peak.value / 1e6
        elif value:
            return memory_us, None
    return memory_us, compute_us


def least_us(bytes: int, flops: Mapping[str, int], profile: Profile) -> float:
    memory_us, compute_us = floors_us(bytes, flops, profile)
    return max(memory_us, compute_us or 0)
