"""What several changes to a stored run win together: findings, and rows that reach a speed of light."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection

from kperf.advice.advisor import Advisor
from kperf.analysis import findings
from kperf.analysis.job_analysis import Job
from kperf.db import loading, profiles
from kperf.errors import KperfError
from kperf.records.runs import Finding, Regime


def advisor_of(connection: Connection, regime: Regime) -> Advisor | None:
    """None where there is no step to replay."""
    job = None
    if regime.rank and regime.rank.sets_pace and len({rank.rank for rank in regime.run.ranks}) > 1:
        runs = loading.outlines(connection, {rank.run_id for rank in regime.run.ranks})
        job = Job(runs, partial(loading.run, connection)).replay(regime.rank)
    return findings.advisor_of(regime, profiles.catalog(connection), job)


def check_target(target_sol_pct: float) -> None:
    if not 1 <= target_sol_pct <= 100:
        raise KperfError(f"the target is a percentage of the speed of light, from 1 to 100, not {target_sol_pct:g}")


def what_if(
    connection: Connection,
    regime: Regime,
    positions: Collection[int],
    row_ids: Collection[int] = (),
    target_sol_pct: float = 80,
) -> findings.WhatIf | None:
    """None where the rows state no share of a whole."""
    check_target(target_sol_pct)
    rows = {row.id: row.position for row in regime.rows}
    if missing := set(row_ids) - set(rows):
        raise KperfError(
            f"row {min(missing)} is not of {regime.run.name} {regime.name}; choose with --run and --regime"
        )
    chosen = {rows[id_] for id_ in row_ids}
    return findings.what_if(regime, advisor_of(connection, regime), positions, chosen, target_sol_pct)


class Stage(NamedTuple):
    """One change of the best set, on top of those before it."""

    finding: Finding
    before_us: float
    after_us: float


def best_set(regime: Regime) -> list[Stage]:
    chosen = sorted((each for each in regime.findings if each.best_order), key=lambda each: each.best_order or 0)
    if not chosen or not regime.steps:
        return []
    times = [each.best_step_us or 0 for each in chosen]
    return list(map(Stage, chosen, [times[0] + chosen[0].gain_us, *times], times))
