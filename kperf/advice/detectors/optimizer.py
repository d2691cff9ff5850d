"""Detects an unfused optimizer, which passes over the parameters once per arithmetic op instead of once per step."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kperf.advice import constants
from kperf.advice.proposal import Proposal, fused
from kperf.advice.step import AnalysedStep, Call, launches_of, total_us
from kperf.records import LIKELY, families
from kperf.replay.edits import Edit

_FUSED_KERNEL = r"Fused(Adam|Sgd|Adagrad|Optimizer|LAMB)|AdamFunctor|SGDFunctor|kOptimizer|^triton_"
_FUSABLE_OPTIMIZERS = ("Adam", "AdamW", "SGD")  # fused Adagrad runs on a GPU only in the newest releases
_HOST_SHARE_LEFT = 0.1  # a fused optimizer still loops over the parameters in Python
_MIN_CALLS = 3
_MIN_SINGLE_OP_CALLS = 20  # an update with a single kind of op saves only launches, so it needs many
_MAX_FUSED_SHARE = 0.2  # if fused kernels take more of the optimizer's time, it counts as fused
_FUSED_ADAM_TRAFFIC = 7 / 4  # the fused kernel moves seven tensors of the parameters' size, and `addcdiv` moves four


def _update_calls(step: AnalysedStep) -> list[Call]:
    calls = step.of_family(families.OPTIMIZER)
    # Foreach ops outside the optimizer's own range clip or unscale gradients.
    in_optimizer = [call for call in calls if call.inside(r"Optimizer\.step")]
    return in_optimizer or [call for call in calls if all(text.kind == "op" for text in call.enclosing)]


def _addcdiv_calls(calls: list[Call]) -> list[Call]:
    """Returns the calls of the last op in the update of Adam, RMSprop and Adagrad."""
    return [call for call in calls if "addcdiv" in call.row.label or call.has_kernel("addcdiv|PointwiseOp.*divides")]


def name_of(step: AnalysedStep) -> str | None:
    """Returns the optimizer's class. Without a range that names it, only Adam is recognized, which includes AdamW."""
    for text in step.sample.texts:
        if match := re.match(r"Optimizer\.step#(\w+)\.", text.name):
            return match[1]
    calls = _update_calls(step)
    if any(call.has_kernel("AdamFunctor|FusedAdam") for call in calls):
        return "Adam"
    # Adam updates its first moment with `lerp`.
    has_lerp = any("lerp" in call.row.label or call.has_kernel("(?i)lerp") for call in calls)
    return "Adam" if has_lerp and _addcdiv_calls(calls) else None


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    calls = _update_calls(step)
    already_fused_us = total_us(call for call in calls if call.has_kernel(_FUSED_KERNEL))
    if len(calls) < _MIN_CALLS or already_fused_us > _MAX_FUSED_SHARE * total_us(calls):
        return
    name = name_of(step)
    addcdivs = _addcdiv_calls(calls)
    has_several_ops = len({call.row.label.strip("_") for call in calls}) > 1
    if not (name or addcdivs) or not (has_several_ops or len(calls) >= _MIN_SINGLE_OP_CALLS):
        return

    def fused_us(scenario: int) -> float:
        if name in ("Adam", "AdamW") and addcdivs and all(call.row.floor_us for call in addcdivs):
            sizes = [call.row.bytes for call in addcdivs if call.row.bytes]
            floor_us = sum(step.memory_floor_us(_FUSED_ADAM_TRAFFIC * size) for size in sizes)
            return floor_us / step.typical_sol("fused_optimizer")[scenario]
        if not has_several_ops:
            return total_us(calls)
        share_left = constants.LEFT_BY_FUSED_ADAM if addcdivs else constants.LEFT_BY_FUSED_OPTIMIZER
        return total_us(calls) * share_left[scenario]

    def edit(scenario: int) -> Edit:
        return fused(step, calls, fused_us(scenario), _HOST_SHARE_LEFT)

    # The optimizer's loops over the parameters run between its launches, and fusing shortens those too.
    host_calls = {step.sample.launches[index].host_call for index in launches_of(calls)}
    upper_bound = replace(edit(LIKELY).upper_bound(), pauses=dict.fromkeys(host_calls, 0.0))
    optimizer_range = calls[0].inside(r"Optimizer\.step")
    has_stack = any(text.kind == "frame" for text in calls[0].enclosing)
    yield Proposal(
        "fuse-optimizer" if name in _FUSABLE_OPTIMIZERS else "compile-optimizer",
        edit,
        calls,
        amounts={"launches": len(launches_of(calls))},
        figures={"optimizer": name if optimizer_range else None},
        site=optimizer_range.name if optimizer_range and not has_stack else None,
        upper_bound=upper_bound,
    )
