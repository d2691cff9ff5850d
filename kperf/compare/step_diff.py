"""Across a change: where the step's time moved, and which findings went away."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.advice import floor_coverage
from kperf.analysis.findings import WhatIf
from kperf.compare.programs import is_one_program
from kperf.db import loading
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
    """`base` and `new` are runs' ids. The regime with the most time comes first."""
    before, after = (_by_name(connection, side, regimes) for side in (base, new))
    pairs = [(name, name) for name in before if name in after]
    if not pairs and len(before) == len(after) == 1:  # such as a marked step and an inferred one
        pairs = list(zip(before, after, strict=True))
    for old_name, new_name in pairs:
        sides = before[old_name], after[new_name]
        parts = pd.DataFrame({"base_us": _parts(sides[0]), "new_us": _parts(sides[1])}).fillna(0)
        steps = float(parts["base_us"].sum()), float(parts["new_us"].sum())
        parts = (
            parts.rename_axis("part").reset_index().assign(moved_us=lambda table: table["new_us"] - table["base_us"])
        )
        parts = parts[parts[["base_us", "new_us"]].abs().max(axis=1) > 1e-6]
        parts = parts.sort_values("moved_us", key=abs, ascending=False, kind="stable").reset_index(drop=True)
        old, now = (sorted(side, key=_untraced_us)[len(side) // 2] for side in sides)
        is_one = is_one_program(old.rows, now.rows)
        gone = _gone(old.findings, now.findings) if is_one and not (old.run.is_outdated or now.run.is_outdated) else []
        predicted = what_if(connection, old, [each.position for each in gone]) if gone else None
        untraced = geometric_mean(map(_untraced_us, sides[0])), geometric_mean(map(_untraced_us, sides[1]))
        yield StepDiff(new_name, steps, untraced, parts, is_one, gone, predicted)


def _gone(earlier: list[Finding], later: list[Finding]) -> list[Finding]:
    """A remedy that is called for on a new target, such as the second of two odd sizes, has not gone either."""
    known = {(each.remedy, each.target) for each in earlier}

    def left_us(finding: Finding) -> float:
        same = (each for each in later if each.remedy == finding.remedy)
        left = (each for each in same if each.target == finding.target or (each.remedy, each.target) not in known)
        return max((each.gain_us for each in left), default=0)

    return [each for each in earlier if left_us(each) <= _GONE * min(each.gain_us, each.gain_left_us)]


def _by_name(connection: Connection, run_ids: Sequence[int], wanted: set[str]) -> dict[str, list[Regime]]:
    found: dict[str, list[Regime]] = defaultdict(list)
    for run in (loading.run(connection, run_id) for run_id in run_ids):
        slowest = {each.name: each for each in reversed(run.regimes) if each.timeline and each.steps}
        for name, regime in slowest.items():
            found[name] += [regime] if name in wanted else []
    return {name: same for name, same in sorted(found.items(), key=lambda e: -sum(r.wall_us for r in e[1])) if same}


def _untraced_us(regime: Regime) -> float:
    return (regime.timeline and regime.timeline.untraced_step_us) or regime.step_us


def _parts(side: list[Regime]) -> "pd.Series[float]":
    found = []
    for regime in side:
        line, steps = regime.run.timelines[regime.line or 0], regime.steps or 1
        parts = {each.name: each.own_us for each in floor_coverage.by_family(regime)} | {
            HOST: (line.host_us or 0) / steps
        }
        found.append(parts | {IDLE: regime.wall_us / steps - sum(parts.values()), BETWEEN: line.between_us or 0})
    runs = pd.DataFrame(found).fillna(0)
    step_us = runs.sum(axis=1)
    # The parts' means add up to more than the geometric mean. The excess comes off those that make the step scatter.
    scatter = runs.mul(step_us - step_us.mean(), axis=0).sum()
    excess_us = step_us.mean() - geometric_mean(step_us)
    return runs.mean() - excess_us * scatter / scatter.sum() if excess_us > 1e-9 * step_us.mean() else runs.mean()
