"""Splits measurements by the PyTorch module that launched them."""

import pandas as pd
from sqlalchemy import Connection

from kperf.errors import KperfError
from kperf.queries.frames import id_list, query

_AMOUNTS = [
    *("weight", "weight_us", "calls", "launches", "total_us", "total_own_us", "own_step_us"),
    *("share_pct", "traced_share_pct", "recoverable_pct", "recoverable_step_us"),
]


def split(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per measurement and module, with that module's share of each amount."""
    parts = query(
        connection,
        "SELECT m.id, x.module, x.own_us AS module_us FROM measurement_module x "
        f"JOIN measurement m ON m.id = x.measurement_id WHERE m.run_id IN ({id_list(rows['run_id'].unique())})",
    )
    if parts.empty and len(rows):
        raise KperfError(
            "these runs have no module information; capture with the PyTorch profiler and `with_stack=True`"
        )
    merged = rows.merge(parts, on="id", how="left")
    by_row = merged.groupby("id")["module_us"]
    share = (merged["module_us"] / by_row.transform("sum")).fillna(1 / by_row.transform("size"))
    amounts = {name: merged[name] * share for name in _AMOUNTS}
    return merged.assign(**amounts, module=merged["module"].fillna(""))
