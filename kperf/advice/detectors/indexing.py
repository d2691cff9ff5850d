"""Detects the slow backward kernel of indexing, which adds the rows of duplicate indices serially."""

from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.ops import calls_of
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep
from kperf.records import LOW
from kperf.replay.edits import Edit

_KERNEL = "indexing_backward_kernel"
_MIN_SLOWDOWN = 3  # relative to the segmented sum that `embedding` uses


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    ops = [op for op in step.ops if any(call.has_kernel(_KERNEL) for call in op.calls)]

    def new_durations_us(scenario: int) -> dict[int, float]:
        durations_us = {}
        for op in ops:
            floor_us = step.memory_floor_us(op.input_bytes())
            for call in op.calls:
                index, time_us = next(iter(call.launches.items()))  # the longest launch
                is_slow = floor_us > 0 and time_us > _MIN_SLOWDOWN * floor_us / constants.SEGMENTED_SUM_SOL.likely
                if _KERNEL in call.kernels[0] and is_slow:
                    new_us = floor_us / constants.SEGMENTED_SUM_SOL[scenario] + constants.SEGMENTED_SUM_SETUP_US
                    durations_us[index] = min(new_us, time_us)
        return durations_us

    if slow_launches := new_durations_us(LOW).keys():
        calls = [call for call in calls_of(ops) if slow_launches & call.launches.keys()]
        figures = {"is_backward": calls[0].is_backward}
        yield Proposal("index-select", lambda scenario: Edit(new_durations_us(scenario)), calls, figures=figures)
