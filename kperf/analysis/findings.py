"""Gives a run its findings: what to change, in which order, and what that saves."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kperf import limits
from kperf.advice import remedies, row_gains
from kperf.advice.advisor import Advisor, JobReplay, rank_samples
from kperf.advice.changes import Gain, in_order
from kperf.advice.ranking import Place
from kperf.models import limit
from kperf.records import LLAMA_BENCH, sample
from kperf.records.runs import Finding, RankStep, Regime, Run
from kperf.records.steps import Timeline
from kperf.replay.regime import Replay
from kperf.roofline.hardware import Catalog, Profile

_TIMING_ERROR = 1.05  # by so much a step may seem to beat its model's limit


def advisor_of(regime: Regime, catalog: Catalog, job: JobReplay | None = None) -> Advisor | None:
    """Returns None where there is no step to replay."""
    if job is None and (samples := rank_samples(regime)):
        job = JobReplay([samples], None, is_complete=False)
    return job and Advisor(regime, catalog.profiles.get(regime.hardware or ""), job)


def timed_excess_us(regime: Regime) -> float:
    """Returns the step that was timed before the trace less what the trace explains of it, or 0 if the two agree."""
    line = regime.timeline
    if not (line and line.samples and sample.is_timed(line.samples) and (samples := rank_samples(regime))):
        return 0
    return Replay([samples]).timed_excess_us


def waiting_runs(ranks: Sequence[RankStep]) -> set[int]:
    """Returns the ids of a job's runs that are known to follow another rank's pace.

    Such a rank gains nothing from a change of its own, so it has no findings: those of the pace are the job's.
    """
    paces = {rank.run_id for rank in ranks if rank.sets_pace}
    return {rank.run_id for rank in ranks if rank.wait_us is not None} - paces


def is_advised(regime: Regime) -> bool:
    """Replaying every rank of a large job would take most of its ingest, only to repeat the same findings."""
    run = regime.run
    if run.sets_pace:  # one file may hold several ranks
        return not regime.rank or regime.rank.sets_pace or regime.rank.wait_us is None
    is_small = all((lane.world_size or 1) <= limits.RANKS_ADVISED for lane in run.lanes)
    return is_small and run.id not in waiting_runs(run.ranks)


def with_findings(run: Run, catalog: Catalog, jobs: Mapping[int, JobReplay] = {}) -> Run:
    """`jobs` holds, by timeline, the other ranks of a run that sets a job's pace."""
    lines = [replace(line, untraced_step_us=None) if line.samples else line for line in run.timelines]
    for regime in run.regimes:
        if regime.line is not None:
            lines[regime.line] = _with_limit(lines[regime.line], catalog.profiles.get(regime.hardware or ""))
    regimes = [regime for regime in run.regimes if is_advised(regime)]
    findings = []
    for regime in regimes:
        if regime.line is not None and (advisor := advisor_of(regime, catalog, jobs.get(regime.line))):
            ordered = in_order(advisor.gains(), advisor.joint_gain_us, advisor.untraced_us)
            findings += _findings(regime, ordered, advisor.untraced_us)
            if regime.steps and advisor.steps[0].sample.host_calls:
                lines[regime.line] = replace(lines[regime.line], untraced_step_us=advisor.untraced_us)
        elif not regime.is_outside and run.format != LLAMA_BENCH:
            ordered = in_order(row_gains.of_regime(regime), row_gains.joint_gain_us)
            findings += _findings(regime, ordered, step_us=None)
    return replace(run, timelines=lines, findings=findings, has_stale_advice=False)


def _with_limit(line: Timeline, profile: Profile | None) -> Timeline:
    """Adds the least time that the model's work allows, unless the step refutes it by being faster."""
    if not (line.model_bytes and line.model_flops):
        return line
    if profile:
        flops = json.loads(line.model_flops)
        memory_us, compute_us = limit.floors_us(round(line.model_bytes), flops, profile)
        floor_us, roof = max((memory_us, "memory"), (compute_us or 0, "compute"))
        if 0 < floor_us <= _TIMING_ERROR * line.steady_busy_us:
            expected_us = limit.least_us(round(line.model_expected_bytes or line.model_bytes), flops, profile)
            return replace(line, model_floor_us=floor_us, model_roof=roof, model_expected_us=expected_us)
    return replace(line, model_floor_us=None, model_roof=None, model_expected_us=None)


def text_of(gain: Gain) -> remedies.Text:
    return remedies.text(gain.change.remedy, {**gain.change.figures, "gain_us": gain.saved_us.likely})


def _findings(regime: Regime, ordered: Sequence[tuple[Gain, Place]], step_us: float | None) -> list[Finding]:
    """`step_us` is the replayed step before any change, if there is one."""
    position_of = {place.candidate: position for position, (_, place) in enumerate(ordered, 1)}
    findings = []
    applied = 0
    for gain, place in ordered:
        is_applied = place.alternative_to is None
        applied += is_applied
        if is_applied and step_us is not None:
            step_us -= place.gain_left_us
        process, device, name = regime.place
        findings.append(
            Finding(
                process=process,
                device=device,
                regime=name,
                position=position_of[place.candidate],
                **text_of(gain)._asdict(),
                site=gain.change.site,
                gain_us=gain.saved_us.likely,
                gain_low_us=gain.saved_us.low,
                gain_high_us=gain.saved_us.high,
                gain_left_us=place.gain_left_us,
                gain_pct=gain.pct,
                hidden_gain_us=gain.hidden_us,
                remedy=gain.change.remedy,
                target=gain.change.target,
                row=gain.change.row.position if gain.change.row else None,
                best_order=applied if is_applied else None,
                best_step_us=step_us if is_applied else None,
                pointless_after=None if place.alternative_to is None else position_of[place.alternative_to],
            )
        )
    return findings
