"""Predicts the combined saving of several changes to a stored run: fixed findings, and rows tuned to a target SOL."""

from collections.abc import Collection

from sqlalchemy import Connection

from kperf.analysis import predictions
from kperf.errors import KperfError
from kperf.queries import advised
from kperf.records.runs import Regime


def check_target(target_sol_pct: float) -> None:
    if not 1 <= target_sol_pct <= 100:
        raise KperfError(f"the target is a percentage of the speed of light, from 1 to 100, not {target_sol_pct:g}")


def what_if(
    connection: Connection,
    regime: Regime,
    positions: Collection[int],
    row_ids: Collection[int] = (),
    target_sol_pct: float = 80,
) -> predictions.WhatIf | None:
    """Returns the prediction, or None if the rows have no recorded share of the regime's time."""
    check_target(target_sol_pct)
    position_of = {row.id: row.position for row in regime.rows}
    if missing := set(row_ids) - set(position_of):
        raise KperfError(
            f"row {min(missing)} is not in {regime.run.name} {regime.name}; choose with --run and --regime"
        )
    rows = {position_of[row_id] for row_id in row_ids}
    return predictions.what_if(regime, advised.advisor_of(connection, regime), positions, rows, target_sol_pct)
