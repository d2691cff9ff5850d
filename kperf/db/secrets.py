"""Redacts the secrets in stored records from query results. The stored records are not changed."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, select

from kperf import redaction
from kperf.db import schema


def stored_values(connection: Connection) -> set[str]:
    """Returns the secrets in the experiments' command lines. A failure message may repeat one without its flag."""
    if "secrets" not in connection.info:
        lines = []
        for arms, change in connection.execute(select(schema.experiment.c.arms, schema.experiment.c.change)):
            lines += [*json.loads(arms).values(), change or ""]
        connection.info["secrets"] = redaction.distinct_values("\n".join(lines))
    values: set[str] = connection.info["secrets"]
    return values


def redact_columns(columns: Mapping[str, Sequence[Any]], values: Collection[str]) -> dict[str, Sequence[Any]]:
    """Returns a query's columns, by name, with secrets redacted."""
    return dict(zip(columns, _redacted(list(columns), list(columns.values()), values), strict=True))


def redact_rows(
    names: Sequence[str], rows: Sequence[Sequence[Any]], values: Collection[str]
) -> Sequence[Sequence[Any]]:
    """Returns a query's rows with secrets redacted, or the same object if they contain none."""
    if not rows:
        return rows
    columns = list(zip(*rows, strict=True))
    redacted = _redacted(names, columns, values)
    if all(new is old for new, old in zip(redacted, columns, strict=True)):
        return rows
    return list(zip(*redacted, strict=True))


def _redacted(names: Sequence[str], columns: Sequence[Sequence[Any]], values: Collection[str]) -> list[Sequence[Any]]:
    redacted = [redaction.redact_column(column, values) for column in columns]
    if "key" in names and "value" in names:  # as in the view `record_keys`
        value_index = names.index("value")
        keys = columns[names.index("key")]
        redacted[value_index] = [
            redaction.redact_setting(str(key), value) for key, value in zip(keys, redacted[value_index], strict=True)
        ]
    return redacted
