"""Across a change: where the step's time moved, and which findings went away."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.advice import floor_coverage
from kperf.advice.remedies import catalog
from kperf.analysis.predictions import WhatIf
from kperf.compare.programs import is_one_program
from kperf.queries import advised
from kperf.queries.what_if import what_if
from kperf.records.runs import Finding, Regime

HOST, BETWEEN, IDLE = "waiting for the host", "between steps", "other idle time"
_GONE = 1 / 3  # a finding with less than this share of its gain left has gone


class StepDiff(NamedTuple):
    """One regime. A step is the geometric mean over a side's runs, as in its verdict, each on its slowest rank."""

    regime: str
    step_us: tuple[float, float]  # base and new, with the time between steps
    untraced_us: tuple[float, float]  # the same with the profiler's cost taken out
    parts: pd.DataFrame  # `part`, `base_us`, `new_us` and `moved_us`; they add up to the step
    is_one_program: bool
    gone: list[Finding]  # the base's findings
    predicted: WhatIf | None  # for all of those together
    is_noise: bool = False  # equal runs could differ as much
    program: str = ""  # where the runs are of several


def between(connection: Connection, base: Sequence[int], new: Sequence[int], regimes: set[str]) -> Iterator[StepDiff]:
    """Yields a diff for each regime, the one with the most time first. `base` and `new` are runs' ids."""
    before = _by_name(connection, base, regimes)
    after = _by_name(connection, new, regimes)
    pairs = [(name, name) for name in before if name in after]
    if not pairs and len(before) == len(after) == 1:  # such as a marked step and an inferred one
        pairs = list(zip(before, after, strict=True))
    for old_name, new_name in pairs:
        yield _diff(connection, new_name, before[old_name], after[new_name])


def _diff(connection: Connection, name: str, base: list[Regime], new: list[Regime]) -> StepDiff:
    parts = pd.DataFrame({"base_us": _parts(base), "new_us": _parts(new)}).fillna(0)
    steps_us = float(parts["base_us"].sum()), float(parts["new_us"].sum())
    parts = parts.rename_axis("part").reset_index()
    parts["moved_us"] = parts["new_us"] - parts["base_us"]
    parts = parts[parts[["base_us", "new_us"]].abs().max(axis=1) > 1e-6]
    parts = parts.sort_values("moved_us", key=abs, ascending=False, kind="stable").reset_index(drop=True)
    typical_base, typical_new = (sorted(side, key=_untraced_us)[len(side) // 2] for side in (base, new))
    is_same_program = is_one_program(typical_base.rows, typical_new.rows)
    is_current = not (typical_base.run.is_outdated or typical_new.run.is_outdated)
    gone = _gone(typical_base.findings, typical_new.findings) if is_same_program and is_current else []
    return StepDiff(
        regime=name,
        step_us=steps_us,
        untraced_us=(geometric_mean(map(_untraced_us, base)), geometric_mean(map(_untraced_us, new))),
        parts=parts,
        is_one_program=is_same_program,
        gone=gone,
        predicted=what_if(connection, typical_base, [finding.position for finding in gone]) if gone else None,
    )


def _gone(earlier: list[Finding], later: list[Finding]) -> list[Finding]:
    """Returns the findings that the change fixed.

    A remedy that is now needed on a new target, such as the second of two odd sizes, has not gone.
    """
    known = {(finding.remedy, finding.target) for finding in earlier}

    def left_us(finding: Finding) -> float:
        gains_us = (
            other.gain_us
            for other in later
            if other.remedy == finding.remedy
            and (other.target == finding.target or (other.remedy, other.target) not in known)
        )
        return max(gains_us, default=0)

    def threshold_us(finding: Finding) -> float:
        is_general = catalog()[finding.remedy].is_general if finding.remedy else False
        gain_us = min(finding.gain_us, finding.gain_left_us) if is_general else finding.gain_us
        # Applying an alternative shrinks the finding too, so it must shrink well beyond that.
        alternatives_us = (other.gain_us for other in earlier if other.pointless_after == finding.position)
        after_alternative_us = max(gain_us - max(alternatives_us, default=0), 0)
        return min(_GONE * gain_us, after_alternative_us / 2)

    return [finding for finding in earlier if left_us(finding) <= threshold_us(finding)]


def _by_name(connection: Connection, run_ids: Sequence[int], wanted: set[str]) -> dict[str, list[Regime]]:
    """Returns each wanted regime's slowest rank in every run, the regime with the most time first."""
    by_name: dict[str, list[Regime]] = defaultdict(list)
    for run_id in run_ids:
        regimes = advised.run(connection, run_id).regimes
        slowest = {regime.name: regime for regime in reversed(regimes) if regime.timeline and regime.steps}
        for name, regime in slowest.items():
            if name in wanted:
                by_name[name].append(regime)
    return dict(sorted(by_name.items(), key=lambda item: -sum(regime.wall_us for regime in item[1])))


def _untraced_us(regime: Regime) -> float:
    return regime.timeline.real_step_us if regime.timeline else regime.step_us


def _steady_parts(regime: Regime) -> dict[str, float]:
    """Returns the steady step by kind of op and by kind of wait."""
    assert regime.timeline
    line = regime.timeline
    # The rows count every step, so they are scaled to the steady ones.
    steady_share = line.steady_busy_us * (line.steps or 1) / line.busy_us if line.busy_us else 1
    parts = {family.name: steady_share * family.own_us for family in floor_coverage.by_family(regime)}
    parts[HOST] = line.breakdown().host_us
    return parts | {IDLE: line.steady_us - sum(parts.values()), BETWEEN: line.between_us or 0}


def _parts(side: list[Regime]) -> "pd.Series[float]":
    runs = pd.DataFrame(map(_steady_parts, side)).fillna(0)
    step_us = runs.sum(axis=1)
    # The parts' means add up to more than the geometric mean. The excess comes off those that make the step scatter.
    scatter = runs.mul(step_us - step_us.mean(), axis=0).sum()
    excess_us = step_us.mean() - geometric_mean(step_us)
    return runs.mean() - excess_us * scatter / scatter.sum() if excess_us > 1e-9 * step_us.mean() else runs.mean()
