"""Computes the minimum bytes and FLOPs of one step of a decoder on one GPU, whatever the engine."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kperf.models.decoder import Attention, Layer, Load, Model, Weight
from kperf.records.dtypes import DTYPES
from kperf.roofline import identity
from kperf.roofline.hardware import Catalog, Profile
from kperf.wording import count

USABLE_MEMORY = 0.95  # of the nominal size; the driver and the engine's context take the rest
# The peak class that is used when the GPU lacks a precision.
_FALLBACK_PEAKS = {"fp8": "bf16", "fp4": "bf16", "int8": "bf16", "tf32": "fp32"}


class StepWork(NamedTuple):
    bytes: int
    flops: dict[str, int]  # by peak class
    left_out: tuple[str, ...]  # what is not counted; the totals are still a lower bound


class Limit(NamedTuple):
    """The minimum time of a decode step, and whether the model fits in memory."""

    hardware: str
    batch: int
    context: int
    step_bytes: int
    step_flops: int
    memory_floor_us: float
    compute_floor_us: float | None
    model_floor_us: float
    max_tokens_per_s: float
    roof: str | None  # None if the compute floor is unknown
    needed_bytes: int
    memory_bytes: int | None
    fits: bool | None
    left_out: str | None


def work(model: Model, load: Load) -> StepWork:
    """Returns the step's work. Requests are assumed to be equally long, and their lengths include the new tokens."""
    flops: dict[str, float] = defaultdict(float)
    embedding_bytes = (
        min(load.tokens / model.tp, model.head.n) * model.hidden * DTYPES[model.embedding_dtype or model.dtype].width
    )
    size = model.vector_bytes + model.head.bytes + embedding_bytes
    flops[model.head.peak_class] += 2 * load.requests * model.head.n * model.head.k
    cache = DTYPES[model.kv_dtype]
    for layer in model.layers:
        for weight in layer.weights:
            size += weight.bytes * experts_reached(weight, load.tokens)
            flops[weight.peak_class] += 2 * load.tokens * (weight.top_k or 1) * weight.n * weight.k
        if attention := layer.attention:
            cached, pairs = _attended(attention, load)
            size += (cached + load.tokens) * attention.kv_heads * attention.kv_dim * cache.width
            flops[cache.peak_class.replace("fp32", "tf32")] += _attention_flops(layer, attention, cached, pairs)
    left_out = (*unknown_layers(model), *(["the KV cache"] if load.context is None else []))
    return StepWork(round(size), {name: round(value) for name, value in flops.items() if value}, left_out)


def unknown_layers(model: Model) -> list[str]:
    kinds = [layer.unknown for layer in model.layers if layer.unknown]
    return [f"{kind} in {count(kinds.count(kind), 'layer')}" for kind in dict.fromkeys(kinds)]


def experts_reached(weight: Weight, tokens: float) -> float:
    """Returns the expected number of experts that randomly routed tokens reach. A dense matrix counts as one."""
    return weight.experts * (1 - (1 - weight.top_k / weight.experts) ** tokens) if weight.experts else 1.0


def _attended(attention: Attention, load: Load) -> tuple[float, float]:
    """Returns the entries that are read from the KV cache, and the number of unmasked query-key pairs."""
    if load.requests <= 0:
        return 0, 0
    new = load.tokens / load.requests
    window = attention.window
    cached = max((load.context or 0) / load.requests - new, 0)

    def pairs_up_to(length: float) -> float:
        if window is None or length <= window:
            return length * (length + 1) / 2
        if attention.chunked:
            return length // window * pairs_up_to(window) + pairs_up_to(length % window)
        return pairs_up_to(window) + (length - window) * window

    pairs = load.requests * (pairs_up_to(cached + new) - pairs_up_to(cached))
    if load.pairs is not None:
        pairs = load.pairs if window is None else min(load.pairs, pairs)
    if window is not None:
        cached = cached % window if attention.chunked else min(cached, window - 1)
    return load.requests * cached, pairs


def _attention_flops(layer: Layer, attention: Attention, cached: float, pairs: float) -> float:
    standard = 2 * attention.heads * (attention.head_dim + attention.v_head_dim) * pairs
    if (up_projection := next((weight for weight in layer.weights if weight.role == "kv_b_proj"), None)) is None:
        return standard
    # MLA either decompresses the cached entries again, or works on the latents with absorbed weights.
    absorbed = 2 * attention.heads * (attention.kv_dim + up_projection.k) * pairs
    return min(standard + 2 * cached * up_projection.n * up_projection.k, absorbed)


def floors_us(bytes: int, flops: Mapping[str, int], profile: Profile) -> tuple[float, float | None]:
    """Returns the memory floor, and the compute floor, which is None if a peak is unknown."""
    memory_us = bytes / profile.ceilings["bandwidth"].value / 1e3
    compute_us = 0.0
    for name, value in flops.items():
        if peak := profile.ceiling(name) or profile.ceiling(_FALLBACK_PEAKS.get(name)):
            compute_us += value / peak.value / 1e6
        elif value:
            return memory_us, None
    return memory_us, compute_us


def cache_bytes(model: Model, batch: int, context: int) -> int:
    """Returns the size of the KV cache once each request has `context` tokens."""
    layers = (layer.attention for layer in model.layers if layer.attention)
    values = sum(min(context, layer.window or context) * layer.kv_heads * layer.kv_dim for layer in layers)
    return round(batch * values * DTYPES[model.kv_dtype].width)


def memory_bytes(profile: Profile) -> int | None:
    """Returns the GPU's nominal memory size. A user's profile gets that of the bundled profile whose GPU it names."""
    bundled = filter(None, map(Catalog().find, (profile.name, *profile.reported_names)))
    return next(
        (device.memory_gib * 2**30 for known in bundled if (device := identity.devices().get(known.name))), None
    )


def of_decode(model: Model, profile: Profile, batch: int, context: int) -> Limit:
    """Returns the limit of one decode step on this GPU."""
    step = work(model, Load(batch, batch, batch * context))
    memory_us, compute_us = floors_us(step.bytes, step.flops, profile)
    floor_us = max(memory_us, compute_us or 0)
    roof: str | None = "memory" if floor_us == memory_us else "compute"
    if compute_us is None:
        roof = None
    needed = model.stored_bytes + cache_bytes(model, batch, context)
    memory = memory_bytes(profile)
    fits = None if memory is None else needed <= USABLE_MEMORY * memory
    return Limit(
        hardware=profile.name,
        batch=batch,
        context=context,
        step_bytes=step.bytes,
        step_flops=sum(step.flops.values()),
        memory_floor_us=memory_us,
        compute_floor_us=compute_us,
        model_floor_us=floor_us,
        max_tokens_per_s=batch / floor_us * 1e6,
        roof=roof,
        needed_bytes=needed,
        memory_bytes=memory,
        fits=None if fits and step.left_out else fits,
        left_out="; ".join(step.left_out) or None,
    )
