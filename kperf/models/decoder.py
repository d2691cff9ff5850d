"""Describes a decoder and the workload of one step. Sizes are those on one GPU."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from kperf.records.dtypes import DTYPES


class Weight(NamedTuple):
    """One weight matrix, with `k` inputs and `n` outputs."""

    role: str  # such as q_proj
    n: int
    k: int
    dtype: str
    peak_class: str  # the precision of its GEMM: an engine may quantize the activations, or dequantize the weights
    experts: int = 0  # on all GPUs; each has a matrix of this size. It is 0 for a dense weight
    top_k: int = 0
    group: int = 0  # elements along k per scale, as in op=gemm; 0 if there are no scales, or the dtype includes them
    group_n: int = 1  # rows that share a scale
    scale_width: float = 0  # bytes of one scale, with its zero point
    bias_width: float = 0  # bytes per element of the bias, or 0 if there is none
    parts: int = 1  # that tensor parallelism can put on different GPUs, such as heads
    split: str = "n"  # the side that has those parts

    @property
    def bytes(self) -> int:
        """Returns the size of one matrix, with its scales and its bias."""
        scales = ceil(self.k / self.group) * ceil(self.n / self.group_n) if self.group else 0
        return round(self.n * self.k * DTYPES[self.dtype].width + scales * self.scale_width + self.n * self.bias_width)

    @property
    def parameters(self) -> int:
        return self.n * (self.k + bool(self.bias_width)) * (self.experts or 1)


# The matrices that can be matched with a trace's kernels, in the order in which a layer has them.
ROLES = (
    *("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"),
    *("gate_proj", "up_proj", "down_proj", "router", "experts_gate_proj", "experts_up_proj", "experts_down_proj"),
    *("shared_gate_proj", "shared_up_proj", "shared_down_proj", "shared_router", "lm_head"),
)


class Attention(NamedTuple):
    """A cache that grows with the context, and the heads that read it."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int  # 0 for an indexer, which only scores the keys
    kv_dim: int  # elements that one KV head caches per entry; MLA has one head, whose key includes the value
    window: int | None = None
    chunked: bool = False  # the window does not slide: a query sees only its own chunk of that many tokens
    top_k: int | None = None  # in sparse attention, the entries that each query reads
    ratio: int = 1  # tokens per entry
    pending: int = 0  # elements that a request keeps of the tokens that make up its next entry
    read_as: str | None = None  # the dtype in which engines keep it, whatever the KV cache's is
    is_shared: bool = False  # it reads an earlier layer's cache


class State(NamedTuple):
    """What linear attention or Mamba keeps for each request, whatever its length. Sizes are in elements."""

    recurrent: int
    dtype: str  # of the recurrent part
    convolution: int  # the last inputs of its convolution, in the activations' dtype
    parts: int = 1


class Block(NamedTuple):
    name: str
    weights: tuple[Weight, ...]  # matrices that a checkpoint fuses, as Phi's does, are separate
    attention: Attention | None = None
    state: State | None = None


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]
    unknown: str | None = None  # a part that kperf cannot describe, and has no block for

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for block in self.blocks for weight in block.weights)

    @cached_property
    def attention(self) -> Attention | None:
        """Returns the first, which is the main one."""
        return next((block.attention for block in self.blocks if block.attention), None)


class Model(NamedTuple):
    name: str  # its family
    hidden: int
    dtype: str  # of the activations
    kv_dtype: str
    layers: tuple[Layer, ...]
    head: Weight
    parameters: int  # of the whole text model, on all GPUs
    stored_bytes: int  # of all the weights on one GPU, with the embedding
    vector_bytes: int = 0  # of the norms and other small weights, which every step reads
    embedding_dtype: str | None = None  # if it is not `dtype`
    tp: int = 1  # the GPUs that share each layer's heads and dense weights
    ep: int = 1  # the GPUs over which whole experts are spread
    is_uneven: bool = False  # the GPUs' shares differ, and these are the sizes on the busiest

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer.blocks]


class Load(NamedTuple):
    """The workload of one step, or the mean of several."""

    requests: float
    tokens: float  # new tokens in this step
    context: float | None = None  # the sum of the requests' lengths
    pairs: float | None = None  # unmasked query-key pairs, ignoring any sliding window
    outputs: float | None = None  # the tokens that need logits, if not one for each request
    routed: float | None = None  # the tokens that reach the experts, if other GPUs' requests add to `tokens`
