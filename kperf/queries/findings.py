"""Queries of findings, as rows of the view `findings`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from sqlalchemy import Connection

from kperf import version
from kperf.analysis.assessment import in_listing_order
from kperf.queries import advised
from kperf.queries.frames import id_list, query, records
from kperf.queries.step import PLACE, place

# The view's columns, repeated here because the view omits earlier versions of a run.
_COLUMNS = """r.name AS run, process, device, regime, place AS position, kind, title, change, evidence, site, gain_us,
    gain_low_us, gain_high_us, caveat, gain_pct, f.run_id, remedy, target, gain_left_us,
    (SELECT id FROM measurement m WHERE m.run_id = f.run_id AND m.position = f.measurement) AS measurement_id,
    best_order, best_step_us, pointless_after, action, hidden_gain_us"""


def with_stale_advice(connection: Connection, rows: pd.DataFrame) -> list[int]:
    """Returns the ids of the rows' runs whose findings have to be recomputed."""
    runs = query(connection, f"SELECT id, advised_by FROM run WHERE id IN ({id_list(rows['run_id'].unique())})")
    return [run["id"] for run in records(runs) if version.is_older_advice(run["advised_by"])]


def of(connection: Connection, rows: pd.DataFrame) -> list[Mapping[str, Any]]:
    """Returns the findings of the ranks and regimes that the measurements in `rows` belong to."""
    stale = with_stale_advice(connection, rows)
    current = id_list(set(rows["run_id"].tolist()) - set(stale))
    stored = query(
        connection, f"SELECT {_COLUMNS} FROM finding f JOIN run r ON r.id = f.run_id WHERE run_id IN ({current})"
    )
    findings: list[Mapping[str, Any]] = [*records(stored)]
    for run_id in stale:
        regimes = advised.run(connection, run_id).regimes
        findings += [regime.finding_columns(finding) for regime in regimes for finding in regime.findings]
    wanted = {place(row) for row in records(rows[PLACE].drop_duplicates())}
    return in_listing_order(finding for finding in findings if place(finding) in wanted)
