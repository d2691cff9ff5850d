"""Bulk inserts."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, islice
from typing import Any

from sqlalchemy import Boolean, Connection, Table, Text

# PostgreSQL rejects NUL, and no engine accepts an unpaired surrogate. JSON escapes can produce both.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MAX_PARAMETERS = 999  # per statement; the lowest limit of any SQLite version
_BATCH_ROWS = 5000


def storable(value: Any) -> Any:
    """Returns the value, with any characters that a database rejects replaced by U+FFFD."""
    return _UNSTORABLE.sub("\ufffd", value) if type(value) is str and not _is_storable(value) else value


def _is_storable(text: str) -> bool:
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def insert(connection: Connection, table: Table, rows: Iterable[dict[str, Any]]) -> None:
    """Inserts rows that all have the same keys."""
    rest = iter(rows)
    if first := next(rest, None):
        names = [name for name in first if name in table.c]
        insert_tuples(connection, table, names, ([row[name] for name in names] for row in chain([first], rest)))


def insert_tuples(connection: Connection, table: Table, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Inserts rows of numbers, text and bytes. Names that the table lacks are skipped; of repeats, the last is used.

    It converts a column at a time and calls the driver directly, which is five times as fast as SQLAlchemy's insert.
    """
    rest = iter(rows)
    while batch := list(islice(rest, _BATCH_ROWS)):
        columns: dict[str, Sequence[Any]] = {}
        for name, values in dict(zip(names, zip(*batch, strict=True), strict=True)).items():
            if name not in table.c or (values[0] is None and values.count(None) == len(values)):
                continue
            kind = table.c[name].type
            if isinstance(kind, Text) and not _is_storable("".join(filter(None, values))):
                values = tuple(map(storable, values))
            elif isinstance(kind, Boolean) and connection.dialect.name == "sqlite":  # its driver adapts a bool slowly
                values = tuple(None if value is None else int(value) for value in values)
            columns[name] = values
        _execute(connection, table, columns)


def _execute(connection: Connection, table: Table, columns: dict[str, Sequence[Any]]) -> None:
    """Inserts many rows per statement, since the cost of a statement exceeds that of a short row."""
    quote = connection.dialect.identifier_preparer.quote
    width = len(columns)
    prefix = f"INSERT INTO {quote(table.name)} ({', '.join(map(quote, columns))}) VALUES "
    placeholder = "?" if connection.dialect.name == "sqlite" else "%s"
    row_placeholders = "(" + ", ".join([placeholder] * width) + ")"
    values = tuple(chain.from_iterable(zip(*columns.values(), strict=True)))
    chunk_size = _MAX_PARAMETERS // width * width
    chunks = (values[start : start + chunk_size] for start in range(0, len(values), chunk_size))
    for length, equal_chunks in groupby(chunks, len):  # only the last chunk can be shorter
        connection.exec_driver_sql(prefix + ", ".join([row_placeholders] * (length // width)), list(equal_chunks))


def insert_one(connection: Connection, table: Table, **values: Any) -> int:
    """Returns the new row's id."""
    result = connection.execute(table.insert(), {name: storable(value) for name, value in values.items()})
    [id_] = result.inserted_primary_key or [0]
    return int(id_)


def insert_list(connection: Connection, table: Table, owner: int, rows: Iterable[dict[str, Any]]) -> None:
    """Inserts numbered rows into a child table whose key is its owner's id and a position."""
    owner_column = table.columns[0].name
    insert(connection, table, ({owner_column: owner, "position": index, **row} for index, row in enumerate(rows)))
