"""Detects long host time inside a library's op, which builds a plan or compiles a kernel for each new shape."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kperf.advice import constants, pauses
from kperf.advice.pauses import Pause
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, site
from kperf.records import Estimate, families
from kperf.replay.edits import Edit


def is_in_cudnn_attention(pause: Pause) -> bool:
    calls = pause.op.calls if pause.op else []
    return any(
        call.family == families.ATTENTION and ("cudnn" in call.row.label or call.has_kernel("cudnn")) for call in calls
    )


def without_planning(found: Sequence[Pause], share_left: float) -> Edit:
    return Edit(pauses={pause.call.host_call: 1 - pause.op_share * (1 - share_left) for pause in found})


def _proposal(step: AnalysedStep, remedy: str, op: str, found: Sequence[Pause], share_left: Estimate) -> Proposal:
    return Proposal(
        remedy,
        lambda scenario: without_planning(found, share_left[scenario]),
        target={"op": op} if remedy == "fixed-shapes" else {},
        amounts={"time_us": sum(pause.op_share * pause.call.host_work_us for pause in found)},
        figures={"op": op, "has_fixed_shapes": step.has_fixed_shapes},
        site=site(((pause.call.host_work_us, pause.enclosing) for pause in found), op),
    )


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    in_attention = []
    by_op = defaultdict(list)
    for pause in pauses.recurring(step):
        if is_in_cudnn_attention(pause):
            in_attention.append(pause)
        elif pause.op and pause.is_in_library:
            by_op[pause.op.name].append(pause)
    if in_attention and (op := in_attention[0].op):
        yield _proposal(step, "attention-backend", op.name, in_attention, constants.LEFT_OF_A_CUDNN_PLAN)
    for name, found in by_op.items():
        yield _proposal(step, "fixed-shapes", name, found, constants.LEFT_OF_A_LIBRARY_PAUSE)
