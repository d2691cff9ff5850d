"""Detects activation checkpointing, which reruns forward ops in the backward pass to save memory that may be free."""

import re
from collections import defaultdict
from collections.abc import Iterator

from kperf.advice import constants, memory
from kperf.advice.ops import AUTOGRAD_NODE_PREFIX, Op, calls_of, host_calls_of, saved_activation_bytes
from kperf.advice.proposal import Proposal, without_ops
from kperf.advice.step import AnalysedStep
from kperf.replay.edits import Edit, together

# None of PyTorch's own derivatives calls these ops.
_FORWARD_ONLY = re.compile(
    r"aten::(linear|conv(_transpose)?\dd|scaled_dot_product_attention|(layer|batch|group|rms)_norm)$"
)
_PYTORCH_NODE = re.compile(r"Backward\d$|^CheckpointFunction")
_MIN_COMMON_TRIPLES = 3  # any node that shares this many runs of three ops with the forward pass is repeating it

Signature = tuple[str, str]


def _signature(op: Op) -> Signature:
    return op.name, op.text.dims


def _triples(ops: list[Op]) -> set[tuple[Signature, ...]]:
    signatures = [_signature(op) for op in ops if op.text.dims]
    return set(zip(signatures, signatures[1:], signatures[2:], strict=False))


def _recomputed_segments(step: AnalysedStep) -> list[list[Op]]:
    """Returns the repeated ops of each autograd node that reruns a segment of the forward pass."""
    ops_by_node = defaultdict(list)
    for op in step.ops:
        if op.calls:
            ops_by_node[op.node].append(op)
    forward = ops_by_node.pop(-1, [])
    forward_signatures = set(map(_signature, forward))
    forward_triples = _triples(forward)
    segments = []
    for node, ops in ops_by_node.items():
        repeated = [op for op in ops if _signature(op) in forward_signatures]
        is_pytorch_node = _PYTORCH_NODE.search(step.range_name(node).removeprefix(AUTOGRAD_NODE_PREFIX))
        runs_forward_op = is_pytorch_node and any(_FORWARD_ONLY.match(op.name) for op in repeated)
        if runs_forward_op or len(_triples(ops) & forward_triples) >= _MIN_COMMON_TRIPLES:
            segments.append(repeated)
    return segments


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    if not (segments := _recomputed_segments(step)):
        return
    # Each micro-batch frees its activations before the next one begins.
    more_bytes = sum(map(saved_activation_bytes, segments)) / max(len(step.micro_batches), 1)
    segments_that_fit = int(memory.share_that_fits(step, more_bytes) * len(segments))
    ops = [op for segment in segments[:segments_that_fit] for op in segment]
    if not ops:
        return
    all_host_calls = host_calls_of(step.ops)

    def edit(scenario: int) -> Edit:
        # Both passes also lose the saved-tensor hooks that discard and restore each activation.
        pauses = dict.fromkeys(all_host_calls, constants.LEFT_WITHOUT_CHECKPOINTS[scenario])
        return together([without_ops(ops), Edit(pauses=pauses)])

    figures = memory.figures(step, more_bytes) | {"parts": len(segments)}
    yield Proposal("store-activations", edit, calls_of(ops), figures=figures, explains=())
