"""Bulk inserts."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Table

# PostgreSQL refuses NUL, and no engine takes half a surrogate pair. JSON escapes can produce both.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(value: Any) -> Any:
    if type(value) is str and not (value.isascii() and "\0" not in value):
        return _UNSTORABLE.sub("\ufffd", value)
    return value


def insert(connection: Connection, table: Table, rows: Iterable[dict[str, Any]]) -> None:
    cleaned = ({name: storable(value) for name, value in row.items()} for row in rows)
    while batch := list(islice(cleaned, 5000)):
        connection.execute(table.insert(), batch)


def insert_one(connection: Connection, table: Table, **values: Any) -> int:
    """Returns the new row's id."""
    result = connection.execute(table.insert(), {name: storable(value) for name, value in values.items()})
    [id_] = result.inserted_primary_key or [0]
    return int(id_)


def insert_list(connection: Connection, table: Table, owner: int, rows: Iterable[dict[str, Any]]) -> None:
    """For tables whose key is an owner's id and a position."""
    owner_column = table.columns[0].name
    insert(connection, table, ({owner_column: owner, "position": index, **row} for index, row in enumerate(rows)))
