"""A kernel far from its floor, for no known cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kperf.advice import constants, floor_coverage
from kperf.advice.proposal import Proposal, fused
from kperf.advice.step import AnalysedStep, Call
from kperf.records import Estimate, families, names
from kperf.records.runs import Row
from kperf.records.steps import ENGINES
from kperf.replay.edits import Edit, together
from kperf.roofline import usual
from kperf.roofline.floors import recoverable_total_us

_MOST = 5  # findings of this kind, per regime
_SMALL_US = 3.0
_LARGE_SHARE = 0.01  # of a run's GPU time
_HIGHEST_AIM = 0.9  # of the speed of light; a judgement
_MUCH, _BELOW = 0.25, 0.8  # a row with this share of the time counts below this share of what is usual


def is_librarys(row: Row, stack: str) -> bool:
    """An engine's user writes none of its kernels."""
    is_recorded_product = row.family in families.MATRIX and "::" in row.label and row.timing != "record"
    is_vendors = row.timing != "record" and names.is_vendors(row.kernel or "")
    return stack in ENGINES or is_recorded_product or is_vendors or row.label.startswith(("aten::", "triton_", "["))


class Aims:
    """The share of the speed of light that tuning can be hoped to reach, for the rows of one run."""

    def __init__(self, rows: Sequence[Row], stack: str) -> None:
        self.stack = stack
        # What the program's best large kernels reach shows what this GPU allows.
        least_us = _LARGE_SHARE * sum(row.weight_us for row in rows)
        sound = (row for row in rows if row.bound == "memory" and not row.flags and row.weight_us >= least_us)
        self.best_memory_bound = max(((row.sol_pct or 0) / 100 for row in sound), default=0)

    def of(self, row: Row) -> Estimate:
        if is_librarys(row, self.stack):  # it can at best be swapped for a typical one
            typical = usual.of_row(row)
            if typical is None or row.bound == "memory":
                return constants.REPLACED
            return typical._replace(low=min(constants.REPLACED.low, typical.low))
        shown_possible = min(self.best_memory_bound, _HIGHEST_AIM) if row.bound == "memory" else 0
        return constants.TUNED._replace(likely=max(constants.TUNED.likely, shown_possible))


def ranked(rows: Iterable[Row], aims: Aims, total_us: float) -> list[Row]:
    """Returns the rows that tuning saves the most on, without those that are as good as they can be hoped to get."""
    whole = [row for row in rows if row.bound and row.timing != "benchmark" and row.recoverable_total_us]
    whole = [row for row in whole if row.kind != "collective" and "suspect" not in row.flags]
    slow = {row.position for same in floor_coverage.slow_rows(whole, total_us) for row in same}

    def is_worth(row: Row) -> bool:
        is_far = row.position in slow or (row.bound != "latency" and (row.sol_pct or 0) < constants.FAR_PCT)
        is_most = row.weight_us >= _MUCH * total_us and usual.is_far_below(row, _BELOW)
        return is_far or is_most or not is_librarys(row, aims.stack)

    # No aim wins more than the floor allows, so the rest need not be looked at.
    largest = sorted(filter(is_worth, whole), key=lambda row: -(row.recoverable_total_us or 0))[:1000]
    gains = [(saved_us(row, aims.of(row).likely), row) for row in largest]
    return [row for gain_us, row in sorted(gains, key=lambda each: -each[0])[:_MOST] if gain_us > 0]


def saved_us(row: Row, share_of_light: float) -> float:
    """Over all the row's calls."""
    return recoverable_total_us(row, (row.floor_us or 0) / share_of_light, row.latency_floor_us)


def target(row: Row) -> dict[str, str]:
    return {"label": row.label, "shape": row.shape, "phase": row.phase}


def _mean_us(row: Row) -> float:
    """Calls with no shapes may differ so much that their median says little."""
    return row.total_us / row.calls if row.total_us and row.calls else row.time_us


def is_fusable(row: Row) -> bool:
    """Whether a call's time is in having several launches. That of a product is in its weights, however it is cut."""
    launches = (row.launches or 1) / (row.calls or 1)
    is_small = _mean_us(row) / launches < _SMALL_US or row.bound == "latency"
    return launches >= 1.5 and (is_small or (launches >= 3 and row.family not in families.MATRIX))


def way(row: Row) -> str:
    """What its author should look at: fuse, small, or the roof that it is under."""
    if is_fusable(row):
        return "fuse"
    return "small" if _mean_us(row) < _SMALL_US and (row.sol_pct or 0) < 50 else row.roof or ""


def figures(row: Row, aims: Aims) -> dict[str, Any]:
    usually = usual.of_row(row) if usual.is_far_below(row) else None
    return {
        "row": row,
        "counted": row.counted,
        "way": "library" if is_librarys(row, aims.stack) else way(row),
        "launches": (row.launches or 1) / (row.calls or 1),
        "aim_pct": 100 * aims.of(row).likely,
        "usual_pct": usually and 100 * usually.likely,
    }


def reaching(step: AnalysedStep, calls: list[Call], shares: Estimate) -> Proposal:
    """The calls reach a share of the speed of light. Those that are fused also lose the host's time for launching."""

    def at(share: float) -> Edit:
        return together(_shortened(step, call, share) for call in calls if call.row.recoverable_total_us is not None)

    return Proposal("tune", lambda outlook: at(shares[outlook]), calls, utmost=at(max(shares)))


def _shortened(step: AnalysedStep, call: Call, share_of_light: float) -> Edit:
    """A call's time may be mostly waiting for another kernel; only its own part can be won."""
    least_us = max((call.row.floor_us or 0) / share_of_light, call.row.latency_floor_us or 0)
    own = {index: step.sample.launches[index].own / 1e3 for index in call.launches}
    if (gain := min(call.time_us - least_us, sum(own.values()))) <= 0:
        return Edit()
    if is_fusable(call.row):
        return fused(step, [call], call.time_us - gain)
    return Edit({i: max(time_us - gain * own[i] / sum(own.values()), 1e-3) for i, time_us in call.launches.items()})


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    by_row: dict[int, list[Call]] = defaultdict(list)
    for call in step.calls:
        if step.explained.isdisjoint(call.launches):
            by_row[call.row.position].append(call)
    rows = [step.rows[position] for position in by_row]
    aims = Aims(step.rows, step.stack)
    for row in ranked(rows, aims, max((row.regime_own_us or 0 for row in rows), default=0)):
        found = reaching(step, by_row[row.position], aims.of(row))
        yield replace(found, target=target(row), figures=figures(row, aims), row=row)
