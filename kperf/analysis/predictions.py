"""What any chosen changes to a regime save together: some of its findings, and rows that are tuned."""

from collections.abc import Collection
from typing import NamedTuple

from kperf.advice.advisor import Advisor
from kperf.advice.changes import Change
from kperf.advice.detectors import tune
from kperf.errors import KperfError
from kperf.records import Estimate
from kperf.records.runs import Finding, Regime, Row


class WhatIf(NamedTuple):
    """Where there are no steps, the times are the GPU's over all the recorded calls."""

    step_us: float  # with no profiler attached
    new_step_us: float
    gain_us: float
    gain_low_us: float
    gain_high_us: float
    speedup: float
    fused_launches: float = 0  # per step; the tuned rows are assumed to lose so many launches
    launch_gain_us: float = 0  # the part of the gain that comes from not issuing those, and not from GPU time
    tunes_measured_traffic: bool = False  # a tuned row's floor rests on its own traffic, and is no speed of light


def changes(regime: Regime, advisor: Advisor, positions: Collection[int]) -> list[Change]:
    """Returns the changes behind the findings at these positions."""
    proposed = {(change.remedy, change.target): change for change in advisor.changes} if positions else {}
    chosen = []
    for finding in _findings_at(regime, positions):
        if (change := proposed.get((finding.remedy or "", finding.target or ""))) is None:
            raise KperfError(f"finding {finding.position} of {regime.run.name} cannot be replayed; try `kperf refresh`")
        chosen.append(change)
    return chosen


def _findings_at(regime: Regime, positions: Collection[int]) -> list[Finding]:
    listed = {finding.position: finding for finding in regime.findings}
    if unknown := set(positions) - set(listed):
        raise KperfError(f"{regime.run.name} has no finding {min(unknown)}; `kperf advise` lists its {len(listed)}")
    return [listed[position] for position in dict.fromkeys(positions)]


def what_if(
    regime: Regime, advisor: Advisor | None, positions: Collection[int], rows: Collection[int], target_sol_pct: float
) -> WhatIf | None:
    """Applies the findings at `positions`, and lets the rows at the positions `rows` reach the target SOL.

    Returns None if there is no step to replay and the regime's total time is unknown.
    """
    tuned = [row for row in regime.rows if row.position in rows and row.recoverable_total_us]
    if advisor:
        result = _replayed(regime, advisor, positions, tuned, target_sol_pct / 100)
    else:
        result = _summed(regime, positions, tuned, target_sol_pct / 100)
    return result and result._replace(tunes_measured_traffic=any(row.sol_pct is None for row in tuned))


def _summed(regime: Regime, positions: Collection[int], tuned: list[Row], share_of_sol: float) -> WhatIf | None:
    steps = regime.steps or 1
    saved_us = {  # of two findings on one row, the larger counts
        finding.row: Estimate(finding.gain_low_us, finding.gain_us, finding.gain_high_us)
        for finding in sorted(_findings_at(regime, positions), key=lambda finding: finding.gain_us)
    }
    for row in tuned:
        time_us = tune.saved_us(row, share_of_sol) / steps
        saved_us[row.position] = Estimate(time_us, time_us, time_us)
    gain_us = Estimate._make(map(sum, zip((0.0, 0.0, 0.0), *saved_us.values(), strict=True)))
    has_steps = regime.timeline and regime.steps
    return _result(regime.step_us if has_steps else (regime.total_busy_us or 0) / steps, gain_us)


def _replayed(
    regime: Regime, advisor: Advisor, positions: Collection[int], tuned: list[Row], share_of_sol: float
) -> WhatIf | None:
    followed = changes(regime, advisor, positions)
    tuning = advisor.tuning({row.position for row in tuned}, share_of_sol)
    result = _result(advisor.untraced_us, advisor.estimator.estimate([*followed, tuning]))
    fused = [row for row in tuned if tune.is_fusable(row) and tune.saved_us(row, share_of_sol)]
    if not result or not fused:
        return result
    steps = regime.steps or 1
    tuning_gain_us = result.gain_us - advisor.estimator.gain_us(advisor.estimator.combined(followed))
    gpu_gain_us = sum(tune.saved_us(row, share_of_sol) for row in tuned) / steps
    return result._replace(
        fused_launches=sum((row.launches or 0) - (row.calls or 0) for row in fused) / steps,
        launch_gain_us=max(tuning_gain_us - gpu_gain_us, 0),
    )


def _result(step_us: float, gain_us: Estimate) -> WhatIf | None:
    after_us = step_us - gain_us.likely
    if after_us <= 0:
        return None
    return WhatIf(step_us, after_us, gain_us.likely, gain_us.low, gain_us.high, speedup=step_us / after_us)
