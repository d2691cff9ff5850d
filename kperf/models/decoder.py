"""Describes a decoder and the workload of one step. Sizes are those on one GPU."""

from math import ceil
from typing import NamedTuple

from kperf.records.dtypes import DTYPES


class Weight(NamedTuple):
    """One weight matrix, with `k` inputs and `n` outputs."""

    role: str  # such as q_proj; see ROLES
    n: int
    k: int
    dtype: str
    peak_class: str  # the precision of its GEMM: an engine may quantize the activations, or dequantize the weights
    experts: int = 0  # each expert has a matrix of this size; 0 for a dense weight
    top_k: int = 0
    group: int = 0  # elements along k per scale, as in op=gemm; 0 if there are no scales, or the dtype includes them
    group_n: int = 1  # rows that share a scale
    scale_width: float = 0  # bytes of one scale, with its zero point
    bias_width: float = 0  # bytes per element of the bias, or 0 if there is none

    @property
    def bytes(self) -> int:
        """Returns the size of one matrix, with its scales and its bias."""
        scales = ceil(self.k / self.group) * ceil(self.n / self.group_n) if self.group else 0
        return round(self.n * self.k * DTYPES[self.dtype].width + scales * self.scale_width + self.n * self.bias_width)


ROLES = (
    *("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"),
    *("gate_proj", "up_proj", "down_proj", "router", "experts_gate_proj", "experts_up_proj", "experts_down_proj"),
    *("shared_gate_proj", "shared_up_proj", "shared_down_proj", "shared_router", "lm_head"),
)


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    kv_dim: int  # elements that one KV head caches per token; MLA has one head, whose key includes the value
    window: int | None = None
    chunked: bool = False  # the window does not slide: a query sees only its own chunk of that many tokens


class Layer(NamedTuple):
    weights: tuple[Weight, ...]  # in the order of ROLES; matrices that a checkpoint fuses, as Phi's does, are separate
    attention: Attention | None
    unknown: str | None = None  # a part that kperf cannot describe, such as "linear attention", and has no weights for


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
    tp: int = 1  # the tensor-parallel size


class Load(NamedTuple):
    """The workload of one step, or the mean of several."""

    requests: float
    tokens: float  # new tokens in this step
    context: float | None = None  # the sum of the requests' lengths
    pairs: float | None = None  # unmasked query-key pairs, ignoring any sliding window
