"""Computes the busiest GPU's share of a model, under tensor and expert parallelism."""

from math import ceil
from pathlib import Path

from kperf.errors import InputError, KperfError
from kperf.models.decoder import Block, Layer, Model, Weight
from kperf.records.dtypes import DTYPES


def peak_class(dtype: str) -> str:
    """Returns the peak class of a GEMM in this dtype. An engine may run fp32 on the tensor cores, as TF32."""
    return DTYPES["tf32" if dtype == "fp32" else dtype].peak_class


def check(tp: int, ep: int) -> None:
    if min(tp, ep) < 1:
        raise KperfError(f"--tp and --ep are numbers of GPUs, so they cannot be {min(tp, ep)}")
    if max(tp, ep) % min(tp, ep):
        raise KperfError(f"--tp {tp} and --ep {ep} use the same GPUs, so one must be a multiple of the other")


def local_experts(weight: Weight, ep: int) -> int:
    """Returns the number of these matrices on the busiest GPU."""
    return ceil(weight.experts / ep) if weight.experts else 1


def sharded(path: Path, model: Model, tp: int, ep: int, is_tied: bool, other_bytes: int = 0) -> Model:
    """Returns the busiest GPU's shard, with `stored_bytes` filled in.

    `other_bytes` are those of lookup tables, and of weights that kperf cannot describe.
    """
    weights = [weight for layer in model.layers for weight in layer.weights]
    fewest_experts = min((weight.experts for weight in weights if weight.experts), default=0)
    if ep > max(fewest_experts, 1):
        problem = f"has {fewest_experts or 'no'} experts in a layer, so --ep cannot be {ep}"
        raise InputError.at(path, None, f"{problem}; use --tp")
    expert_tp = max(tp // ep, 1)

    def shard(block: Block) -> Block:
        shares = tuple(_weight_share(weight, expert_tp if weight.experts else tp) for weight in block.weights)
        if attention := block.attention:
            attention = attention._replace(heads=ceil(attention.heads / tp), kv_heads=ceil(attention.kv_heads / tp))
        if state := block.state:
            state = state._replace(
                recurrent=_share(state.recurrent, state.parts, tp),
                convolution=_share(state.convolution, state.parts, tp),
            )
        return Block(block.name, shares, attention, state)

    layers = tuple(Layer(tuple(map(shard, layer.blocks)), layer.unknown) for layer in model.layers)
    head = model.head._replace(n=ceil(model.head.n / tp))  # engines pad the vocabulary
    embedding = 0 if is_tied else round(head.n * head.k * DTYPES[model.embedding_dtype or model.dtype].width)
    matrices = sum(weight.bytes * local_experts(weight, ep) for layer in layers for weight in layer.weights)
    return model._replace(
        layers=layers,
        head=head,
        stored_bytes=matrices + head.bytes + embedding + model.vector_bytes + other_bytes // tp,
        tp=tp,
        ep=ep,
        is_uneven=any(_is_uneven(weight, expert_tp if weight.experts else tp, ep) for weight in weights),
    )


def _share(size: int, parts: int, gpus: int) -> int:
    """With fewer parts than GPUs, as with KV heads, each GPU has a copy of one."""
    return size * ceil(parts / gpus) // parts


def _weight_share(weight: Weight, gpus: int) -> Weight:
    parts = ceil(weight.parts / gpus)
    if weight.split == "n":
        return weight._replace(n=_share(weight.n, weight.parts, gpus), parts=parts)
    k = _share(weight.k, weight.parts, gpus)
    return weight._replace(k=k, group=min(weight.group, k), parts=parts)


def _is_uneven(weight: Weight, gpus: int, ep: int) -> bool:
    return bool(max(weight.parts, gpus) % min(weight.parts, gpus) or weight.experts % ep)
