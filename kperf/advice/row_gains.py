"""What fixing one row would save of the GPU's time, with no replay: for records, summaries, counters and `explain`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kperf.advice import constants, remedies
from kperf.advice.changes import Change, Gain, common_figures, stack_of
from kperf.advice.detectors import kernel, tune
from kperf.records import Estimate
from kperf.records.runs import Regime, Row

_LEAST_PCT = 0.1  # of the GPU's time


def of_regime(regime: Regime) -> list[Gain]:
    """Returns the gains that are worth a finding."""
    rows = [row.at_expected_work() for row in regime.rows]
    gains = [gain for row in kernel.large(rows) for gain in _from_causes(regime, row)]
    explained = {gain.change.row.position for gain in gains if gain.change.row}
    others = [row for row in rows if row.position not in explained]
    aims = tune.Aims(regime.run.rows, stack_of(regime))
    gains += [_from_tuning(regime, row, aims) for row in tune.ranked(others, aims, regime.busy_us)]
    return [gain for gain in gains if gain.pct is None or gain.pct >= _LEAST_PCT]


def of_row(regime: Regime, row: Row) -> Gain | None:
    """Returns the change for a row, however small it is beside the rest of its regime."""
    stack = stack_of(regime)
    row = row.at_expected_work()
    gain = next(_from_causes(regime, row), None)
    if gain is None and row.bound and row.kind != "collective":
        gain = _from_tuning(regime, row, tune.Aims(regime.run.rows, stack))
    return gain if gain and gain.saved_us.likely and gain.change.remedy in remedies.offered(stack) else None


def cause_of(regime: Regime, row: Row) -> str | None:
    """Returns the id of the remedy for how the row's main kernel is written or launched."""
    gain = next(_from_causes(regime, row.at_expected_work()), None)
    return gain and gain.change.remedy


def joint_gain_us(gains: Sequence[Gain]) -> float:
    """Returns what the changes save together. Of two changes to one row, only the stronger counts."""
    by_row_us: dict[int | None, float] = {}
    for gain in gains:
        position = gain.change.row and gain.change.row.position
        by_row_us[position] = max(by_row_us.get(position, 0), gain.saved_us.likely)
    return sum(by_row_us.values())


def _from_causes(regime: Regime, row: Row) -> Iterator[Gain]:
    main_kernel_us = row.added_us * (row.kernel_share or 1)
    for diagnosis in kernel.diagnoses(row, stack_of(regime)):
        low, likely, high = (share * main_kernel_us for share in diagnosis.saved_share)
        total_us = Estimate(min(low, (1 - constants.MARGIN) * likely), likely, high)
        yield _gain(regime, row, diagnosis.remedy, diagnosis.figures, total_us, diagnosis.site)


def _from_tuning(regime: Regime, row: Row, aims: tune.Aims) -> Gain:
    saved_us = Estimate._make(tune.saved_us(row, share_of_sol) for share_of_sol in aims.of(row))
    return _gain(regime, row, "tune", tune.figures(row, aims), saved_us)


def _gain(
    regime: Regime, row: Row, remedy: str, figures: Mapping[str, Any], total_us: Estimate, site: str | None = None
) -> Gain:
    """`total_us` is saved over all of the row's calls."""
    target = json.dumps(tune.target(row), sort_keys=True)
    change = Change(remedy, target, site or row.label, {**common_figures(regime), **figures}, row)
    per_step_us = Estimate._make(time_us / (regime.steps or 1) for time_us in total_us)
    whole_us = regime.total_busy_us
    return Gain(change, per_step_us, 100 * total_us.likely / whole_us if whole_us else None)
