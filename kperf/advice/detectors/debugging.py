"""Detects debugging modes that were left on."""

from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.ops import calls_of, host_calls_of
from kperf.advice.proposal import Proposal, without_launches, without_ops
from kperf.advice.step import AnalysedStep, launches_of
from kperf.replay.constants import LATENCY_US
from kperf.replay.edits import Edit, together

_MIN_OCCURRENCES = 8  # fewer blocking launches or fills may be a coincidence
_MIN_NAN_CHECKS = 3
_NAN_CHECK_OPS = ("aten::isnan", "aten::_is_any_true", "aten::any", "aten::item", "aten::ne")
_MIN_KERNEL_NS = 5000  # a shorter kernel may finish before an ordinary launch returns
_MIN_BLOCKING_SHARE = 0.95


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    yield from _anomaly_detection(step)
    yield from _blocking_launches(step)
    yield from _filled_memory(step)


def _anomaly_detection(step: AnalysedStep) -> Iterator[Proposal]:
    """Detects autograd checking each node's results for NaN. The forward pass then also saves a traceback per op."""
    checks = [
        op
        for op in step.ops
        if op.name in _NAN_CHECK_OPS and not op.is_forward and step.sample.ranges[op.range].parent == op.node
    ]
    if sum(op.name == "aten::isnan" for op in checks) < _MIN_NAN_CHECKS:
        return
    forward_calls = host_calls_of(op for op in step.ops if op.is_forward)

    def edit(scenario: int) -> Edit:
        pauses = dict.fromkeys(forward_calls, constants.LEFT_WITHOUT_TRACEBACKS[scenario])
        return together([without_ops(checks), Edit(pauses=pauses)])

    yield Proposal(
        "debugging-off",
        edit,
        calls_of(checks),
        target={"switch": "anomaly"},
        site="the backward pass",
        waits=host_calls_of(checks),
    )


def _blocking_launches(step: AnalysedStep) -> Iterator[Proposal]:
    """Detects that nearly every launch returns only after its kernel has finished."""
    sample = step.sample
    launches = [
        launch
        for launch in sample.launches
        if launch.host_call >= 0 and not launch.in_graph and sample.kernels[launch.kernel].kind == "kernel"
    ]
    did_block = []
    for launch in launches:
        if launch.duration > _MIN_KERNEL_NS:
            call = sample.host_calls[launch.host_call]
            did_block.append(call.start <= launch.start + launch.duration <= call.start + call.duration)
    if len(did_block) >= _MIN_OCCURRENCES and sum(did_block) >= _MIN_BLOCKING_SHARE * len(did_block):
        costs_us = {launch.host_call: LATENCY_US for launch in launches}
        yield Proposal(
            "debugging-off",
            lambda scenario: Edit(costs=costs_us),
            target={"switch": "launch-blocking"},
            amounts={"calls": len(launches)},
            site="every launch",
        )


def _filled_memory(step: AnalysedStep) -> Iterator[Proposal]:
    """Detects PyTorch filling each tensor that it allocates, which it does with deterministic algorithms."""
    fills = [call for call in step.calls if call.inside(r"aten::fill_") and call.inside(r"aten::(empty|resize_)")]
    if len(fills) >= _MIN_OCCURRENCES:
        edit = without_launches(step, launches_of(fills), constants.LEFT_OF_A_READ.likely)
        yield Proposal("debugging-off", lambda scenario: edit, fills, target={"switch": "fill-memory"})
