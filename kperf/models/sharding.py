"""One GPU's share of a model under tensor parallelism."""

from math import ceil
from pathlib import Path

from kperf.errors import InputError
from kperf.models.decoder import Attention, Layer, Model, Weight
from kperf.records.dtypes import DTYPES

_WHOLE = ("q_a_proj", "kv_a_proj", "router", "shared_router")


def peak_class(dtype: str) -> str:
    """An engine may multiply fp32 on the tensor cores."""
    return DTYPES["tf32" if dtype == "fp32" else dtype].peak_class


def sharded(path: Path, whole: Model, tp: int, is_tied: bool, unknown_bytes: int = 0) -> Model:
    """Also fills in `stored_bytes`. Engines pad the vocabulary, so that alone need not divide."""

    def part(size: int, what: str) -> int:
        if size % tp:
            raise InputError.at(path, None, f"--tp {tp} does not divide {what}, {size:,}; choose one that does")
        return size // tp

    def attention_of(attention: Attention) -> Attention:
        heads = part(attention.heads, "the number of attention heads")
        is_copied = tp % attention.kv_heads == 0
        return attention._replace(
            heads=heads, kv_heads=1 if is_copied else part(attention.kv_heads, "the number of KV heads")
        )

    def weight_of(weight: Weight, kv_heads: int) -> Weight:
        if weight.role in _WHOLE:
            return weight
        if weight.role in ("k_proj", "v_proj"):
            return weight._replace(n=weight.n // min(tp, kv_heads))
        if weight.role.endswith(("o_proj", "down_proj")):
            k = part(weight.k, f"the inputs of {weight.role}")
            return weight._replace(k=k, group=min(weight.group, k))
        return weight._replace(n=part(weight.n, f"the outputs of {weight.role}"))

    def layer_of(layer: Layer) -> Layer:
        attention = layer.attention and attention_of(layer.attention)
        kv_heads = layer.attention.kv_heads if layer.attention else 1
        return Layer(tuple(weight_of(weight, kv_heads) for weight in layer.weights), attention, layer.unknown)

    layers = tuple(map(layer_of, whole.layers))
    head = whole.head._replace(n=ceil(whole.head.n / tp))
    embedding = 0 if is_tied else round(head.n * head.k * DTYPES[whole.embedding_dtype or whole.dtype].width)
    matrices = sum(weight.bytes * (weight.experts or 1) for layer in layers for weight in layer.weights)
    stored = matrices + head.bytes + embedding + whole.vector_bytes + unknown_bytes // tp
    return whole._replace(layers=layers, head=head, stored_bytes=stored, tp=tp)
