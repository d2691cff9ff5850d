"""A decoder as its config describes it, and what one step asks of it. Sizes are those on one GPU."""

from math import ceil
from typing import NamedTuple

from kperf.records.dtypes import DTYPES


class Weight(NamedTuple):
    """One matrix, which turns `k` values into `n`."""

    role: str  # such as q_proj; see ROLES
    n: int
    k: int
    dtype: str
    peak_class: str  # of the unit that multiplies it: an engine may quantise the activations, or widen the weights
    experts: int = 0  # each has a matrix of this size. 0 for a dense one
    top_k: int = 0
    group: int = 0  # values along k that share a scale, as in op=gemm. 0 if there are none, or the type includes them
    group_n: int = 1  # rows that share a scale
    scale_width: float = 0  # bytes of one scale, with its zero point
    bias_width: float = 0  # bytes of one of the bias's n values. 0 if there is no bias

    @property
    def bytes(self) -> int:
        """Of one matrix, with its scales and its bias."""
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
    kv_dim: int  # what one KV head caches for a token. Latent attention has one head, whose key holds the value
    window: int | None = None
    chunked: bool = False  # the window does not slide: a query sees only its own chunk of that many tokens


class Layer(NamedTuple):
    weights: tuple[Weight, ...]  # in the order of ROLES. Matrices that a checkpoint joins, as Phi's does, stand apart
    attention: Attention | None
    unknown: str | None = None  # what kperf cannot describe of it, such as "linear attention". That has no weights here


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
    tp: int = 1  # the GPUs that share each layer


class Load(NamedTuple):
    """One step, or the mean of several."""

    requests: float
    tokens: float  # that are new in this step
    context: float | None = None  # the sum of the requests' lengths
    pairs: float | None = None  # of a query and a key that it sees, with no window
