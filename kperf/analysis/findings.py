"""A run's findings, in the words of its stack; and what several changes win together."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from kperf import limits
from kperf.advice.advisor import (
    Advisor,
    Change,
    JobReplay,
    Ranked,
    common_figures,
    rank_samples,
    stack_of,
    without_replay,
)
from kperf.advice.detectors import kernel, tune
from kperf.analysis import remedies
from kperf.errors import KperfError
from kperf.models import limit
from kperf.records import Estimate
from kperf.records.runs import Finding, Regime, Row, Run
from kperf.records.steps import Timeline
from kperf.roofline.hardware import Catalog, Profile


def advisor_of(regime: Regime, catalog: Catalog, job: JobReplay | None = None) -> Advisor | None:
    """None where there is no step to replay."""
    if job is None and (own := rank_samples(regime)):
        job = JobReplay([own], None, is_complete=False)
    profile = catalog.profiles.get(regime.hardware or "")
    return job and Advisor(regime, profile, remedies.offered(stack_of(regime)), job)


def is_advised(run: Run) -> bool:
    """Replaying every rank of a large job would take most of its ingest, only to say the same again and again."""
    is_pace = any(rank.sets_pace and rank.run_id == run.id for rank in run.ranks)
    return is_pace or all((lane.world_size or 1) <= limits.RANKS_ADVISED for lane in run.lanes)


def with_findings(run: Run, catalog: Catalog, jobs: Mapping[int, JobReplay] = {}) -> Run:
    """`jobs` holds, by timeline, the other ranks of a run that sets a job's pace."""
    regimes = run.regimes if is_advised(run) else []
    with_steps = {each.place[:2] for each in regimes if each.steps}
    lines = [replace(line, untraced_step_us=None) if line.samples else line for line in run.timelines]
    for regime in (each for each in run.regimes if each.line is not None):
        lines[regime.line or 0] = _with_limit(lines[regime.line or 0], catalog.profiles.get(regime.hardware or ""))
    found = []
    for regime in regimes:
        if advisor := advisor_of(regime, catalog, jobs.get(regime.line or 0)):
            ranked = advisor.ranked()
            if regime.steps and regime.line is not None and advisor.steps[0].sample.host_calls:
                lines[regime.line] = replace(lines[regime.line], untraced_step_us=advisor.untraced_us)
        elif not regime.steps and regime.place[:2] in with_steps:
            continue  # start-up, and what else lies between the steps
        else:
            ranked = without_replay(regime)
        found += [_worded(regime, position, each) for position, each in enumerate(ranked, 1)]
    return replace(run, timelines=lines, findings=found)


def _with_limit(line: Timeline, profile: Profile | None) -> Timeline:
    """A step that beats the model's limit refutes it."""
    if not (line.model_bytes and line.model_flops):
        return line
    memory_us, compute_us = (
        limit.floors_us(round(line.model_bytes), json.loads(line.model_flops), profile) if profile else (0, 0)
    )
    floor_us, roof = max((memory_us, "memory"), (compute_us or 0, "compute"))
    is_sound = 0 < floor_us <= 1.05 * line.steady_busy_us
    return replace(line, model_floor_us=floor_us if is_sound else None, model_roof=roof if is_sound else None)


def _worded(regime: Regime, position: int, ranked: Ranked) -> Finding:
    change, (low_us, gain_us, high_us) = ranked.change, ranked.gain_us
    words = remedies.words(change.remedy, {**change.figures, "gain_us": gain_us})
    return Finding(
        *regime.place,
        position=position,
        **words._asdict(),
        site=change.site,
        gain_us=gain_us,
        gain_low_us=low_us,
        gain_high_us=high_us,
        gain_left_us=ranked.gain_left_us,
        gain_pct=ranked.gain_pct,
        remedy=change.remedy,
        target=change.target,
        row=change.row.position if change.row else None,
        best_order=ranked.place.best_order,
        best_step_us=ranked.place.best_step_us,
        pointless_after=ranked.place.pointless_after,
    )


def cause(regime: Regime, row: Row) -> tuple[remedies.Words, float] | None:
    """Why one row is slow, whether or not the step would gain; and the time that mending it takes off a call."""
    stack = stack_of(regime)
    if found := kernel.diagnosis(row, stack):
        remedy, gain_us, figures = found[0], found[1].likely * (row.kernel_share or 1) * row.time_us, found[2]
    elif row.bound and row.kind != "collective" and (least_us := (row.floor_us or 0) / tune.aim(row, stack).likely):
        remedy, figures = "tune", tune.figures(row, stack)
        gain_us = row.time_us - max(least_us, row.latency_floor_us or 0)
    else:
        return None
    if gain_us < row.time_us / 10 or remedy not in remedies.offered(stack):
        return None
    return remedies.words(remedy, {**common_figures(regime), **figures, "gain_us": gain_us}), gain_us


class WhatIf(NamedTuple):
    """Where there are no steps, the times are the GPU's over all the recorded calls."""

    step_us: float  # with no profiler attached
    new_step_us: float
    gain_us: float
    gain_low_us: float
    gain_high_us: float
    speedup: float


def changes(regime: Regime, advisor: Advisor, positions: Collection[int]) -> list[Change]:
    """What the advisor proposes for these of the regime's findings."""
    current = {(each.remedy, each.target): each for each in advisor.changes} if positions else {}
    found = []
    for finding in _chosen(regime, positions):
        if (change := current.get((finding.remedy or "", finding.target or ""))) is None:
            raise KperfError(f"finding {finding.position} of {regime.run.name} cannot be replayed; try `kperf refresh`")
        found.append(change)
    return found


def _chosen(regime: Regime, positions: Collection[int]) -> list[Finding]:
    listed = {each.position: each for each in regime.findings}
    for position in set(positions) - set(listed):
        raise KperfError(f"{regime.run.name} has no finding {position}; `kperf advise` lists its {len(listed)}")
    return [listed[position] for position in dict.fromkeys(positions)]


def what_if(
    regime: Regime, advisor: Advisor | None, positions: Collection[int], rows: Collection[int], target_sol_pct: float
) -> WhatIf | None:
    """Some findings are followed, and the rows at some positions reach a speed of light.

    With no step to replay, all of the GPU's time that is saved comes off the whole. None if that whole is unknown.
    """
    if advisor:
        step_us = advisor.untraced_us
        gain = advisor.estimate([*changes(regime, advisor, positions), advisor.tuning(rows, target_sol_pct / 100)])
    else:
        step_us = _total_us(regime)
        saved = {each.row: (each.gain_low_us, each.gain_us, each.gain_high_us) for each in _chosen(regime, positions)}
        for row in (row for row in regime.rows if row.position in rows and row.recoverable_total_us):
            saved[row.position] = (tune.saved_us(row, target_sol_pct / 100) / (regime.steps or 1),) * 3
        gain = Estimate(*map(sum, zip((0.0, 0.0, 0.0), *saved.values(), strict=True)))
    if step_us <= gain.likely:
        return None
    after_us = step_us - gain.likely
    return WhatIf(step_us, after_us, gain.likely, gain.low, gain.high, step_us / after_us)


def _total_us(regime: Regime) -> float:
    """Records may list only some of a regime's kernels, with each one's share of it."""
    if regime.timeline and regime.steps:
        return regime.step_us
    totals = [
        100 * row.recoverable_total_us / row.recoverable_pct
        for row in regime.rows
        if row.recoverable_pct and row.recoverable_total_us
    ]
    return sorted(totals)[len(totals) // 2] / (regime.steps or 1) if totals else 0.0
