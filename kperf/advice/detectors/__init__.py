"""One module per cause. Each has `detect(step)`, which yields proposals."""

from collections.abc import Callable, Iterable

from kperf.advice.detectors import (
    alignment,
    allocator,
    attention,
    batching,
    causal,
    cpu_ops,
    debugging,
    doubles,
    fusion,
    growth,
    indexing,
    input,
    kernel,
    launch,
    layout,
    optimizer,
    overlap,
    precision,
    recomputation,
    straggler,
    sync,
    transfer,
    tune,
    weights,
)
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep

_WASTE = (debugging, allocator, recomputation, batching, cpu_ops, growth, weights, doubles, indexing)
_CAUSES = (precision, alignment, layout, optimizer, attention, causal, transfer, sync, input, straggler, overlap)
# The blanket remedies come last, since they leave alone what a cause explains.
# A kernel that would be fused away needs no cause of its own.
DETECTORS: list[Callable[[AnalysedStep], Iterable[Proposal]]] = [
    each.detect for each in (*_WASTE, *_CAUSES, launch, fusion, kernel, tune)
]
