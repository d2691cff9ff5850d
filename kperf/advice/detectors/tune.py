"""Detects kernels that are far from their floor for no known cause."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kperf.advice import constants, floor_coverage
from kperf.advice.proposal import Proposal, fused
from kperf.advice.step import AnalysedStep, Call
from kperf.records import Estimate, dtypes, families, names, shapes
from kperf.records.runs import Row
from kperf.records.steps import ENGINES
from kperf.replay.edits import INSTANT_US, Edit, together
from kperf.roofline import usual
from kperf.roofline.floors import recoverable_total_us

_MAX_FINDINGS = 5  # of this kind, per regime
_MAX_CANDIDATES = 1000  # no target saves more than the floor allows, so the rows with less to recover are skipped
_LARGE_SHARE = 0.01  # of a run's GPU time
_HIGHEST_AIM = 0.9  # of the speed of light; a judgement
_MIN_SPEEDUP_WITHOUT_OP = 1.3  # with less to gain, the kernel is about as busy as healthy ones are; a judgement
# A library kernel with this share of the GPU time is reported if it is below this share of its typical SOL.
_DOMINANT_SHARE = 0.25
_DOMINANT_MIN_TYPICAL_SHARE = 0.8
# A shorter kernel below this SOL is too small to fill the GPU.
_SMALL_KERNEL_US = 3.0
_SMALL_KERNEL_SOL_PCT = 50
# The mean number of launches per call from which fusing them helps.
_MIN_SMALL_LAUNCHES = 1.5
_MIN_LARGE_LAUNCHES = 3
_LIBRARY_OPS = ("aten::", "triton_", "cublas", "cudnn", "[")  # the beginnings of labels; "[" is a copy or a memset


def is_library_kernel(row: Row, stack: str) -> bool:
    """Returns whether the kernel comes from a library or a compiler. All kernels of a serving engine do."""
    if stack in ENGINES or row.label.startswith(_LIBRARY_OPS):
        return True
    is_framework_matmul = row.family in families.MATRIX and "::" in row.label
    return row.timing != "record" and (is_framework_matmul or names.is_vendor_kernel(row.kernel or ""))


class Aims:
    """The share of the speed of light that tuning can be hoped to reach, for the rows of one run."""

    def __init__(self, rows: Sequence[Row], stack: str) -> None:
        self.stack = stack
        # What the program's best large kernels reach shows what this GPU allows.
        min_us = _LARGE_SHARE * sum(row.weight_us for row in rows)
        references = (row for row in rows if row.bound == "memory" and not row.flags and row.weight_us >= min_us)
        self.best_memory_bound = max((row.sol_pct / 100 for row in references if row.sol_pct), default=0)

    def of(self, row: Row) -> Estimate:
        """Without an op, nothing shows that any work is needless, so the aim applies to the kernel's busiest unit."""
        aim = self.of_busiest_unit(row)
        if "counted" not in row.flags or not row.peak_pct:
            return aim
        counted = row.counted
        units_pct = filter(None, (counted.sm_pct or counted.issue_pct, counted.l1_pct, counted.l2_pct))
        busiest_pct = max(row.peak_pct, max(units_pct, default=0) * (row.kernel_share or 1))
        return Estimate._make(share * row.peak_pct / busiest_pct for share in aim)

    def of_busiest_unit(self, row: Row) -> Estimate:
        if is_library_kernel(row, self.stack):  # it can at best be swapped for a typical one
            typical = usual.of_row(row)
            if typical is None or row.bound == "memory":
                return constants.REPLACED
            return typical._replace(low=min(constants.REPLACED.low, typical.low))
        weight_dtype = shapes.parse(row.shape).get("wdtype", "")
        if row.roof == "compute" and row.peak_class == "int8" and dtypes.is_block_quantized(weight_dtype):
            return constants.TUNED_BLOCK_QUANTIZED
        shown_possible = min(self.best_memory_bound, _HIGHEST_AIM) if row.bound == "memory" else 0
        return constants.TUNED._replace(likely=max(constants.TUNED.likely, shown_possible))


def _is_tunable(row: Row) -> bool:
    is_trustworthy = bool(row.bound) and row.timing != "benchmark" and "suspect" not in row.flags
    return is_trustworthy and row.kind != "collective" and bool(row.recoverable_total_us)


def _is_below(row: Row, sol_pct: float) -> bool:
    """Returns whether the row's SOL is below the limit, or unknown."""
    return row.peak_pct is None or row.peak_pct < sol_pct


def ranked(rows: Iterable[Row], aims: Aims, total_us: float) -> list[Row]:
    """Returns the rows that tuning saves the most on, without those that are as good as they can be hoped to get."""
    tunable = list(filter(_is_tunable, rows))
    slow_positions = {row.position for group in floor_coverage.slow_rows(tunable, total_us) for row in group}

    def is_worth_tuning(row: Row) -> bool:
        if "counted" in row.flags and not _is_below(row, 100 * aims.of(row).likely / _MIN_SPEEDUP_WITHOUT_OP):
            return False
        if row.position in slow_positions or (row.bound != "latency" and _is_below(row, constants.MIN_LIBRARY_SOL_PCT)):
            return True
        if row.weight_us >= _DOMINANT_SHARE * total_us and usual.is_far_below(row, _DOMINANT_MIN_TYPICAL_SHARE):
            return True
        return not is_library_kernel(row, aims.stack)

    candidates = sorted(filter(is_worth_tuning, tunable), key=lambda row: -(row.recoverable_total_us or 0))
    gains = [(row, saved_us(row, aims.of(row).likely)) for row in candidates[:_MAX_CANDIDATES]]
    gains.sort(key=lambda pair: -pair[1])
    return [row for row, gain_us in gains[:_MAX_FINDINGS] if gain_us > 0]


def _time_at_us(row: Row, sol: float) -> float:
    """Returns the time of one call at a share of the speed of light, or 0 if the row has no floor."""
    return (row.expected_us or row.floor_us or 0) / sol


def saved_us(row: Row, sol: float) -> float:
    """Returns the time that all the row's calls save by reaching a share of the speed of light."""
    return recoverable_total_us(row, _time_at_us(row, sol), row.latency_floor_us)


def target(row: Row) -> dict[str, str]:
    return {"label": row.label, "shape": row.shape, "phase": row.phase}


def _mean_us(row: Row) -> float:
    """Returns the mean time of a call. Calls with no shapes may differ so much that their median says little."""
    return row.total_us / row.calls if row.total_us and row.calls else row.time_us


def _launches_per_call(row: Row) -> float:
    return (row.launches or 1) / (row.calls or 1)  # a record may state neither number


def is_fusable(row: Row) -> bool:
    """Returns whether a call is slow because it has several launches."""
    if row.family == families.ATTENTION or (row.family in families.MATRIX and row.label.startswith(_LIBRARY_OPS)):
        return False  # the backend decides how the op is split into kernels, and its caller cannot fuse them
    launches = _launches_per_call(row)
    if _mean_us(row) / launches < _SMALL_KERNEL_US or row.bound == "latency":
        return launches >= _MIN_SMALL_LAUNCHES
    # A GEMM's time goes into its weights, however many launches it is split into.
    return launches >= _MIN_LARGE_LAUNCHES and row.family not in families.MATRIX


def what_to_inspect(row: Row) -> str:
    """Returns what the kernel's author should look at: `fuse`, `small`, or the roof that limits it."""
    if is_fusable(row):
        return "fuse"
    if min(_mean_us(row), row.own_us or math.inf) < _SMALL_KERNEL_US and _is_below(row, _SMALL_KERNEL_SOL_PCT):
        return "small"
    return row.roof or ""


def figures(row: Row, aims: Aims) -> dict[str, Any]:
    typical = usual.of_row(row) if usual.is_far_below(row) else None
    if typical and typical.likely > aims.of_busiest_unit(row).high:  # it is not of that kind
        typical = None
    return {
        "row": row,
        "counted": row.counted,
        "way": "library" if is_library_kernel(row, aims.stack) else what_to_inspect(row),
        "launches": _launches_per_call(row),
        "aim_pct": 100 * aims.of_busiest_unit(row).likely,
        "usual_pct": 100 * typical.likely if typical else None,
    }


def proposal_at_sol(step: AnalysedStep, calls: list[Call], sols: Estimate) -> Proposal:
    """Returns a proposal in which the calls reach a share of the speed of light. Fused calls also save host time."""

    def edit_at(sol: float) -> Edit:
        return together(_tuned(step, call, sol) for call in calls if call.row.recoverable_total_us is not None)

    return Proposal("tune", lambda scenario: edit_at(sols[scenario]), calls, upper_bound=edit_at(max(sols)))


def _tuned(step: AnalysedStep, call: Call, sol: float) -> Edit:
    target_us = _time_at_us(call.row, sol)
    if call.row.latency_floor_us:
        target_us = max(target_us, call.row.latency_floor_us)
    # A call's time may be mostly waiting for another kernel, and only its own time can be saved.
    own_us = {index: step.sample.launches[index].own / 1e3 for index in call.launches}
    total_own_us = sum(own_us.values())
    # A dependent kernel that starts early only waits, so all its work lies after that.
    working_us = call.time_us - sum(step.early_start_us[index] for index in call.launches)
    gain_us = min(working_us - target_us, total_own_us)
    if gain_us <= 0:
        return Edit()
    if is_fusable(call.row):
        return fused(step, [call], call.time_us - gain_us)
    durations_us = {
        index: max(time_us - gain_us * own_us[index] / total_own_us, INSTANT_US)
        for index, time_us in call.launches.items()
    }
    return Edit(durations_us)


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    calls_by_row = step.unexplained_calls_by_row()
    rows = [step.rows[position] for position in calls_by_row]
    aims = Aims(step.rows, step.stack)
    regime_us = max((row.regime_own_us for row in rows if row.regime_own_us), default=0)
    for row in ranked(rows, aims, regime_us):
        proposal = proposal_at_sol(step, calls_by_row[row.position], aims.of(row))
        yield replace(proposal, target=target(row), figures=figures(row, aims), row=row)
