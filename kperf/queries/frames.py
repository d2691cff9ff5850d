"""Conversions between SQL results, DataFrames and plain rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sqlalchemy import Connection, text

from kperf.db import secrets

Record = dict[str, Any]

# Column types are restored by name: pandas stores an integer column with nulls as floats, and SQLite has no booleans.
_INTEGERS = {
    *("id", "process", "device", "calls", "launches", "steps", "bytes", "flops", "counted_bytes", "counted_flops"),
    *("line_start", "line_end", "repeats", "repeats_faster", "rank", "base_runs", "new_runs"),
    *("weight", "number", "tokens", "line", "position", "finding", "steady_steps", "best_order", "pointless_after"),
    *("group_size", "machines", "last_arrivals", "matched", "world_size", "more_runs", "measurement_id"),
    *("wrong_results", "blocks", "threads", "registers", "smem_bytes", "sms"),
}
_BOOLEANS = {
    *("is_current", "agrees", "is_empty", "full_names", "comparable", "leftover", "inferred"),
    *("sets_pace", "is_straggler", "includes_waiting", "is_outlier", "in_outlier", "correct", "is_rival"),
    *("host_limited", "is_best"),
}
_FLOAT_SUFFIXES = ("_us", "_pct", "_gbs", "ratio", "tflops", "_per_s", "requests", "waves", "_mhz")


def query(connection: Connection, sql: str, **parameters: Any) -> pd.DataFrame:
    """Returns the result with secrets redacted. Everything that is displayed from a record passes through here."""
    result = connection.execute(text(sql), parameters)
    names = list(result.keys())
    with result:
        columns = _by_column(result.cursor.fetchall(), names)  # the driver's tuples are the quickest to transpose
    texts = {name: values for name, values in columns.items() if not _is_numeric(name)}
    return _frame(columns | secrets.redact_columns(texts, secrets.stored_values(connection)))


def frame(rows: Iterable[Any], columns: list[str]) -> pd.DataFrame:
    """Returns a DataFrame of sequences or dicts. A numeric column stays numeric even if every value is None."""
    listed = [list(map(row.get, columns)) if isinstance(row, dict) else row for row in rows]
    return _frame(_by_column(listed, columns))


def _by_column(rows: Sequence[Sequence[Any]], names: list[str]) -> dict[str, Sequence[Any]]:
    return dict(zip(names, zip(*rows, strict=True) if rows else [()] * len(names), strict=True))


def _frame(columns: dict[str, Sequence[Any]]) -> pd.DataFrame:
    return pd.DataFrame({name: _column(name, values) for name, values in columns.items()})


def _is_numeric(name: str) -> bool:
    return name in _INTEGERS or name.endswith(_FLOAT_SUFFIXES)


def _column(name: str, values: Sequence[Any]) -> Any:
    if _is_numeric(name):
        return np.array(values, np.int64 if name in _INTEGERS and None not in values else float)
    return list(values) if values else np.array([], object)


def records(table: pd.DataFrame) -> list[Record]:
    """Returns the rows as dicts of plain Python values, with None in place of NaN."""
    columns = []
    for name, column in table.items():
        is_missing = column.isna().to_numpy()
        if is_missing.all():  # as many columns are, for each kind of run
            columns.append([None] * len(column))
            continue
        values = column.tolist()
        if is_missing.any():
            values = [None if value != value else value for value in values]  # only NaN differs from itself
        if name in _INTEGERS and column.dtype != np.int64:
            values = [None if value is None else int(value) for value in values]
        elif name in _BOOLEANS:
            values = [None if value is None else bool(value) for value in values]
        columns.append(values)
    names = [str(name) for name in table.columns]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def id_list(ids: Iterable[int]) -> str:
    """Returns the ids as text for `IN (…)`. Integers are safe to inline, which avoids the limit on bound parameters."""
    return ",".join(str(int(id_)) for id_ in ids) or "NULL"


def valid_id(id_: int) -> int:
    """Returns the id, or 0, which matches no row, if it is out of range for the database's integer type."""
    return id_ if 0 < id_ < 2**31 else 0
