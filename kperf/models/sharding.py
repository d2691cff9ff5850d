"""Computes one GPU's share of a model under tensor parallelism."""

from math import ceil
from pathlib import Path

from kperf.errors import InputError
from kperf.models.decoder import Attention, Layer, Model, Weight
from kperf.records.dtypes import DTYPES

_REPLICATED = ("q_a_proj", "kv_a_proj", "router", "shared_router")


def peak_class(dtype: str) -> str:
    """Returns the peak class of a GEMM in this dtype. An engine may run fp32 on the tensor cores, as TF32."""
    return DTYPES["tf32" if dtype == "fp32" else dtype].peak_class


def sharded(path: Path, model: Model, tp: int, is_tied: bool, unknown_bytes: int = 0) -> Model:
    """Returns one GPU's shard, with `stored_bytes` filled in.

    Engines pad the vocabulary, so it is the only size that need not be divisible by `tp`.
    """

    def part(size: int, what: str) -> int:
        if size % tp:
            raise InputError.at(path, None, f"--tp {tp} does not divide {what}, {size:,}; choose one that does")
        return size // tp

    def attention_of(attention: Attention) -> Attention:
        heads = part(attention.heads, "the number of attention heads")
        is_replicated = tp % attention.kv_heads == 0
        return attention._replace(
            heads=heads, kv_heads=1 if is_replicated else part(attention.kv_heads, "the number of KV heads")
        )

    def weight_of(weight: Weight, kv_heads: int) -> Weight:
        if weight.role in _REPLICATED:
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

    layers = tuple(map(layer_of, model.layers))
    head = model.head._replace(n=ceil(model.head.n / tp))
    embedding = 0 if is_tied else round(head.n * head.k * DTYPES[model.embedding_dtype or model.dtype].width)
    matrices = sum(weight.bytes * (weight.experts or 1) for layer in layers for weight in layer.weights)
    stored = matrices + head.bytes + embedding + model.vector_bytes + unknown_bytes // tp
    return model._replace(layers=layers, head=head, stored_bytes=stored, tp=tp)
