"""A kernel that is slow for the way in which it is written or launched."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kperf.advice import causes
from kperf.advice.detectors import tune
from kperf.advice.proposal import Proposal
from kperf.advice.step import AnalysedStep, Call
from kperf.records import Estimate
from kperf.records.runs import Row
from kperf.replay.edits import Edit
from kperf.roofline import usual


def diagnosis(row: Row, stack: str) -> tuple[str, Estimate, dict[str, Any]] | None:
    """The remedy, the share of the chief kernel's time that it saves, and the figures for its words."""
    is_librarys = tune.is_librarys(row, stack)
    if is_librarys and row.bound and row.counted.source in ("", "sampled") and not usual.is_far_below(row):
        return None
    if not (cause := causes.diagnose(row)):
        return None
    saved = Estimate._make(1 - new_us / (row.kernel_us or 1) for new_us in cause.new_us)
    if is_librarys:  # its caller can only try for another kernel
        saved = Estimate(saved.low / 4, 0.7 * saved.likely, saved.high)
    return cause.remedy, saved, {"row": row, "counted": row.counted, "is_librarys": is_librarys, **cause.figures}


def _proposal(step: AnalysedStep, calls: list[Call], remedy: str, saved: Estimate, figures: dict[str, Any]) -> Proposal:
    def edit(outlook: int) -> Edit:
        durations = {}
        for call in calls:
            for (index, time_us), name in zip(call.launches.items(), call.kernels, strict=True):
                if name == call.kernels[0]:
                    durations[index] = time_us - min(saved[outlook] * time_us, step.sample.launches[index].own / 1e3)
        return Edit(durations)

    row = calls[0].row
    return Proposal(remedy, edit, calls, tune.target(row), figures=figures, row=row)


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    by_row: dict[int, list[Call]] = defaultdict(list)
    for call in step.calls:
        if step.explained.isdisjoint(call.launches):
            by_row[call.row.position].append(call)
    for row in large([step.rows[position] for position in by_row]):
        if found := diagnosis(row, step.stack):
            yield _proposal(step, by_row[row.position], *found)


def large(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.kernel_us and row.weight_us >= (row.regime_own_us or 0) / 200]
