"""Lists the ways in which engines divide a layer's weights among kernels, and the op of each such kernel."""

from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from kperf.models import limit
from kperf.models.decoder import Layer, Load, Model, Weight
from kperf.records import dtypes


class Slot(NamedTuple):
    """The weights that one call multiplies by."""

    label: str
    weights: tuple[Weight, ...]
    is_whole_layer: bool = False  # one fused MoE kernel multiplies by all the experts' matrices

    @property
    def is_routed(self) -> bool:
        return bool(self.weights[0].experts)

    def active_experts(self, tokens: float) -> float:
        """Returns the expected number of experts that randomly routed tokens reach, or 1 for a dense weight."""
        _, expected = limit.experts_read(self.weights[0], tokens)
        return expected

    def weight_bytes(self, tokens: float) -> float:
        return self.active_experts(tokens) * sum(weight.bytes for weight in self.weights)

    def flops(self, tokens: float) -> float:
        return 2 * tokens * sum((weight.top_k or 1) * weight.n * weight.k for weight in self.weights)

    def declaration(self, model: Model, tokens: int, peak_classes: Container[str]) -> dict[str, object]:
        """Returns the keys of the slot's op.

        Weights of a dtype that is not among the GPU's `peak_classes` are dequantized.
        """
        first = self.weights[0]
        n = sum(weight.n for weight in self.weights)
        keys: dict[str, object] = {"op": "gemm", "M": tokens, "N": n, "K": first.k}
        if self.is_whole_layer:
            keys = {"op": "routed_moe", "tokens": tokens, "top_k": first.top_k, "experts": first.experts}
            keys |= {"hidden": first.k, "inter": first.n} | ({} if len(self.weights) == 3 else {"matrices": 2})
        elif self.is_routed:
            keys = {"op": "routed_gemm", "rows": tokens * first.top_k, "experts": first.experts, "N": n, "K": first.k}
            keys |= {"top_k": first.top_k} | ({} if first.role == "experts_down_proj" else {"rows_in": tokens})
        keys["dtype"] = model.dtype
        if first.dtype != model.dtype:
            # llama.cpp, whose activations are fp32, quantizes them to 8 bits instead.
            activation_class = "int8" if model.dtype == "fp32" else dtypes.DTYPES[model.dtype].peak_class
            keys |= {
                "wdtype": first.dtype,
                "peak_class": first.peak_class if first.peak_class in peak_classes else activation_class,
            }
        if first.group and first.group_n == 1 and not self.is_routed:
            keys["group"] = first.group
        return keys

    def feeder(self, part: str, model: Model, tokens: int) -> tuple[str, dict[str, object]] | None:
        """Returns the label and op of the norm or activation before the GEMM, or None if it may quantize."""
        first = self.weights[0]
        if first.peak_class != dtypes.DTYPES[model.dtype].peak_class or first.experts or self.label == "lm_head":
            return None
        sizes = {"rows": tokens, "N": first.k, "dtype": model.dtype}
        if part == "act":
            return ("act", {"op": "swiglu", **sizes}) if first.role.endswith("down_proj") else None
        op = "add_rms_norm" if part == "add_norm" else "rms_norm"
        return ("norm", {"op": op, **sizes}) if first.k == model.hidden and first.role != "o_proj" else None


Layout = tuple[Slot, ...]
_FUSED_LABELS: dict[tuple[str, ...], str] = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("q_proj", "k_proj"): "qk_proj",
    ("k_proj", "v_proj"): "kv_proj",
    ("q_a_proj", "kv_a_proj"): "qkv_a_proj",
    **{(f"{kind}gate_proj", f"{kind}up_proj"): f"{kind}gate_up_proj" for kind in ("", "experts_", "shared_")},
}


def _layouts_of(layer: Layer, *roles: str) -> list[Layout]:
    """Returns every layout of these weights, in order, with neighbours that read the same input fused or separate."""
    weights = [weight for role in roles for weight in layer.weights if weight.role == role]

    def layouts_from(rest: Sequence[Weight]) -> Iterator[Layout]:
        if not rest:
            yield ()
        for size in range(1, len(rest) + 1):
            label = _FUSED_LABELS.get(tuple(weight.role for weight in rest[:size])) if size > 1 else rest[0].role
            if label and len({weight.dtype for weight in rest[:size]}) == 1:
                yield from (
                    (Slot(label, tuple(rest[:size])), *later_slots) for later_slots in layouts_from(rest[size:])
                )

    return list(layouts_from(weights))


def _concatenations(*parts: Sequence[Layout]) -> list[Layout]:
    """Returns every concatenation of one layout from each part."""
    return [sum(choice, ()) for choice in product(*parts)]


def _absorbed(layer: Layer) -> list[Layout]:
    """Returns the layouts of MLA's absorbed `kv_b_proj`: in decoding, half applies before attention, half after."""
    return [
        (Slot(weight.role, (weight._replace(n=weight.n // 2),)),)
        for weight in layer.weights
        if weight.role == "kv_b_proj"
    ]


@cache
def before_attention(layer: Layer) -> list[Layout]:
    if not _absorbed(layer):
        return _layouts_of(layer, "q_proj", "k_proj", "v_proj")
    latents = [*_layouts_of(layer, "q_proj", "q_a_proj", "kv_a_proj", "q_b_proj")]
    latents += _layouts_of(layer, "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj")
    return list(dict.fromkeys(_concatenations(latents, [*_layouts_of(layer, "kv_b_proj"), *_absorbed(layer)])))


@cache
def after_attention(layer: Layer) -> list[Layout]:
    """Returns every layout of the GEMMs between a layer's attention and the end of the layer."""
    output = _concatenations([(), *_absorbed(layer)], _layouts_of(layer, "o_proj"))
    if not (experts := tuple(weight for weight in layer.weights if weight.experts)):
        return _concatenations(output, _layouts_of(layer, "gate_proj", "up_proj", "down_proj"))
    routed = [
        *_layouts_of(layer, *(expert.role for expert in experts)),
        (Slot("experts", experts, is_whole_layer=True),),
    ]
    router = [*_layouts_of(layer, "router"), ()]  # it may be fused with the top-k selection
    shared = _layouts_of(layer, "shared_gate_proj", "shared_up_proj", "shared_down_proj")
    shared = _concatenations(shared, list(dict.fromkeys([*_layouts_of(layer, "shared_router"), ()])))
    orders = ((router, routed, shared), (shared, router, routed), (router, shared, routed))
    return list(dict.fromkeys(layout for order in orders for layout in _concatenations(output, *order)))


def attention(model: Model, layer: Layer, load: Load, is_even: bool) -> dict[str, object] | None:
    """Returns the keys of the layer's attention op. `is_even` says that all requests are equally long."""
    if not (spec := layer.attention) or not load.context or not load.pairs:
        return None
    requests = round(load.requests)
    length = load.context / load.requests
    is_latent = spec.kv_dim != spec.head_dim + spec.v_head_dim
    window = spec.window if spec.window and spec.window < length else None
    sizes: dict[str, object] = {"heads": spec.heads, "kv_heads": spec.kv_heads, "head_dim": spec.head_dim}
    sizes |= {"v_head_dim": spec.v_head_dim} if spec.v_head_dim != spec.head_dim else {}
    types = {"dtype": model.dtype} | ({"kv_dtype": model.kv_dtype} if model.kv_dtype != model.dtype else {})
    if model.dtype == "fp32" and model.kv_dtype != "fp32":  # the queries are converted, to use the tensor cores
        types["peak_class"] = "fp16"
    if is_even and not is_latent:
        q_len = round(load.tokens / requests)
        lengths = {"op": "attention", "batch": requests, "q_len": q_len, "kv_len": round(length)}
        return lengths | sizes | {"causal": int(q_len > 1)} | ({"window": window} if window else {}) | types
    context = load.context
    pairs = load.pairs
    if window:
        context = min(context, requests * (window - 1) + load.tokens)
        pairs = min(pairs, load.tokens * window)
    sizes |= {"kv_dim": spec.kv_dim} if is_latent else {}
    lengths = {"context": round(context), "pairs": round(pairs)}
    return {"op": "paged_attention", "tokens": round(load.tokens)} | sizes | types | lengths
