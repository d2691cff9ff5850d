"""Between SQL results, DataFrames and plain rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from sqlalchemy import Connection, text

from kperf.db import secrets

Record = dict[str, Any]

# pandas holds whole numbers with gaps as floats, and SQLite has no booleans.
_INTEGERS = {
    *("id", "process", "device", "calls", "launches", "steps", "bytes", "flops", "counted_bytes", "counted_flops"),
    *(
        "line_start",
        "line_end",
        "repeats",
        "repeats_faster",
        "rank",
        "finding",
        "steady_steps",
        "base_runs",
        "new_runs",
    ),
    *("weight", "number", "tokens", "line", "position", "finding", "steady_steps", "best_order", "pointless_after"),
    *("group_size", "machines", "last_arrivals", "matched", "world_size", "more_runs", "measurement_id"),
    *("wrong_results", "blocks", "threads", "registers", "smem_bytes", "sms"),
}
_BOOLEANS = {"is_current", "agrees", "is_empty", "full_names", "comparable", "leftover", "inferred"}
_BOOLEANS |= {"sets_pace", "is_straggler", "includes_waiting", "is_outlier", "in_outlier", "correct"}
_QUANTITIES = ("_us", "_pct", "_gbs", "ratio", "tflops", "_per_s", "requests", "waves", "_mhz")


def query(connection: Connection, sql: str, **parameters: Any) -> pd.DataFrame:
    """Returns the result with its secrets redacted, since whatever is shown of a record passes through here."""
    result = connection.execute(text(sql), parameters)
    names = list(result.keys())
    rows = secrets.redact_rows(names, result.all(), secrets.stored_values(connection))
    return frame(rows, names)


def frame(rows: Iterable[Any], columns: list[str]) -> pd.DataFrame:
    """From sequences or dicts. A column of numbers is numeric even if all of it is unknown."""
    listed = [[row.get(name) for name in columns] if isinstance(row, dict) else row for row in rows]
    by_column = zip(*listed, strict=True) if listed else [()] * len(columns)
    return pd.DataFrame({name: _column(name, values) for name, values in zip(columns, by_column, strict=True)})


def _column(name: str, values: tuple[Any, ...]) -> Any:
    if name in _INTEGERS or name.endswith(_QUANTITIES):
        return np.array(values, np.int64 if name in _INTEGERS and None not in values else float)
    return list(values) if values else np.array([], object)


def records(table: pd.DataFrame) -> list[Record]:
    """Plain Python values, with None for unknown."""
    columns = []
    for name, column in table.items():
        kind = int if name in _INTEGERS else bool if name in _BOOLEANS else None
        # Only NaN differs from itself.
        columns.append([None if v is None or v != v else kind(v) if kind else v for v in column.tolist()])
    names = [str(name) for name in table.columns]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def id_list(ids: Iterable[int]) -> str:
    """For `IN (…)`. Whole numbers are safe to write out, and need no limit on parameters."""
    return ",".join(str(int(id_)) for id_ in ids) or "NULL"
