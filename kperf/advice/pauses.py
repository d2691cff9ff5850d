"""Finds the host's long pauses between API calls, and what it was inside during each."""

from typing import NamedTuple

from kperf.advice.ops import Op
from kperf.advice.step import AnalysedStep
from kperf.records import families
from kperf.records.sample import Text
from kperf.replay.program import ApiCall

_MIN_PAUSE_US = 1500  # issuing one launch never takes this long
_PLANNED_KERNEL = r"(?i)cudnn|miopen|fft|cusparse|cusolver"


class Pause(NamedTuple):
    call: ApiCall  # the call that ends it
    enclosing: list[Text]  # the ranges that are open in its middle, innermost first
    op: Op | None  # the op in which most of it lies
    op_share: float  # of the pause

    @property
    def is_in_library(self) -> bool:
        """Returns whether it lies in a GPU library that plans for each shape. Any other pause is CPU work."""
        calls = self.op.calls if self.op else []
        return any(call.family in families.MATRIX or call.has_kernel(_PLANNED_KERNEL) for call in calls)


def find(step: AnalysedStep) -> list[Pause]:
    """Returns the pauses outside loaders. A loop over the model's parameters is launch overhead, and not a pause."""
    pauses = [
        _pause_before(step, call)
        for call, untraced_us in zip(step.program.api_calls, step.program.host_work_us(1), strict=True)
        if untraced_us > _MIN_PAUSE_US and not call.loading_us
    ]
    return [pause for pause in pauses if not _is_loop_over_parameters(step, pause)]


def _is_loop_over_parameters(step: AnalysedStep, pause: Pause) -> bool:
    """An optimizer has such a loop. So does gradient clipping, which gathers the tensors for a foreach op."""
    if any(text.name.startswith("Optimizer.step") for text in pause.enclosing):
        return True
    return "_foreach_" in (next_label(step, pause) or "")


def next_label(step: AnalysedStep, pause: Pause) -> str | None:
    """Returns the label of the first launch after the pause, if the step has one."""
    for call in step.program.api_calls:
        if call.host_call >= pause.call.host_call and call.launches:
            return step.rows[step.sample.launches[call.launches[0]].measurement].label
    return None


def recurring(step: AnalysedStep) -> list[Pause]:
    """Returns the pauses for which no earlier detector has a remedy.

    In a trace of a single step there are none, since a pause may be start-up or the profiler's own work.
    """
    if step.repeats <= 1 or not step.is_steady:
        return []
    return [pause for pause in find(step) if pause.call.host_call not in step.explained_waits]


def _pause_before(step: AnalysedStep, call: ApiCall) -> Pause:
    sample = step.sample
    end = sample.host_calls[call.host_call].start if call.host_call < len(sample.host_calls) else sample.host_end
    start = end - 1e3 * call.host_work_us
    middle = (start + end) / 2
    open_ranges = [index for index, span in enumerate(sample.ranges) if 0 <= middle - span.start < span.duration]
    enclosing = list(step.enclosing(open_ranges[-1])) if open_ranges else []
    for op in step.ops:
        if op.range in open_ranges:
            span = sample.ranges[op.range]
            share = (min(end, span.start + span.duration) - max(start, span.start)) / (end - start)
            if share > 0.5:
                return Pause(call, enclosing, op, share)
    return Pause(call, enclosing, op=None, op_share=0)
