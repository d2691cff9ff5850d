"""Runs a user's SQL: a single query, which cannot write, attach a database or read files."""

import re
import sqlite3
import time
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, text

from kperf import limits
from kperf.db import secrets
from kperf.errors import KperfError

_SQLITE_ALLOWED = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION)
_SQLITE_PRAGMAS = ("table_info", "table_xinfo", "table_list", "index_list", "foreign_key_list")
_REFUSAL = "only one read-only query is allowed, such as SELECT * FROM kernels"
# A read-only transaction still lets a privileged role read files, signal processes or run SQL from a string.
# All of that takes a volatile function, an extension's function or a system view, by name.
_POSTGRES_FORBIDDEN = r"""
    SELECT proname FROM pg_proc WHERE proname = ANY(:words) AND proname NOT IN ('random', 'clock_timestamp')
        AND prorettype <> CAST('tsm_handler' AS regtype)
        AND (provolatile = 'v' OR proname ~ '^pg_|_to_xml|^current_setting$'
            OR pronamespace <> CAST('pg_catalog' AS regnamespace))
    UNION SELECT relname FROM pg_class WHERE relname = ANY(:words) AND (relname ~ '^pg_' OR relkind = 'f')"""


class Result(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool


def execute(connection: Connection, query: str, seconds: float, max_rows: int | None) -> Result:
    if not query.strip(" ;\n\t") or "\0" in query:
        raise KperfError(_REFUSAL)
    known_secrets = secrets.stored_values(connection)
    run = _sqlite if connection.dialect.name == "sqlite" else _postgres
    try:
        cursor = run(connection, query.encode(errors="replace").decode(), seconds)
        rows = []
        size = 0
        deadline = time.monotonic() + seconds
        for row in islice(cursor, None if max_rows is None else max_rows + 1):
            size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if size > limits.QUERY_BYTES:
                raise KperfError(f"the result is over the limit of {limits.QUERY_BYTES >> 20} MiB; add a LIMIT")
            if time.monotonic() > deadline:
                raise KperfError(_error_message("interrupted", seconds))
            rows.append(tuple(row))
        columns = [column[0] for column in cursor.description or ()]
        cursor.close()
    except connection.dialect.loaded_dbapi.Error as error:
        raise KperfError(_error_message(str(error), seconds)) from None
    except MemoryError:
        raise KperfError("the query ran out of memory; select fewer columns, or add a LIMIT") from None
    shown = [tuple(row) for row in secrets.redact_rows(columns, rows[:max_rows], known_secrets)]
    return Result(columns, shown, max_rows is not None and len(rows) > max_rows)


def _error_message(cause: str, seconds: float) -> str:
    cause = cause.strip().split("\n")[0]
    if "interrupted" in cause or "statement timeout" in cause:
        return f"the query ran past the limit of {seconds:g} s"
    if re.search("authoriz|one statement|multiple commands|read-?only|data-modifying|cannot modify", cause):
        return _REFUSAL
    return f"SQL error: {cause}"


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    allowed = action in _SQLITE_ALLOWED and second not in ("load_extension", "fts3_tokenizer")
    is_schema_pragma = action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _SQLITE_PRAGMAS
    # Opening a table-valued function such as json_each needs this permission. query_only still blocks a real update.
    opens_function = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    return sqlite3.SQLITE_OK if allowed or is_schema_pragma or opens_function else sqlite3.SQLITE_DENY


def _sqlite(connection: Connection, query: str, seconds: float) -> Any:
    """Returns the query's cursor. The time limit stays on the connection, so the caller must not reuse it."""
    raw: Any = connection.connection.driver_connection
    deadline = time.monotonic() + seconds
    raw.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.DOCUMENT_BYTES)
    raw.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    raw.set_authorizer(_authorize)
    try:
        return raw.execute(query)
    finally:
        raw.set_authorizer(None)  # it is needed only to prepare the statement, and would deny the rollback


def _postgres(connection: Connection, query: str, seconds: float) -> Any:
    bare = re.sub(r"\A(?:\s+|\(|--[^\n]*|/\*.*?\*/)*+", "", query, flags=re.S)
    if not re.match(r"(select|with|values|table)\b", bare, re.I) or re.search(r'u&"', query, re.I):
        raise KperfError(_REFUSAL)
    words = sorted(set(re.findall(r"[a-z_][a-z0-9_]*", query.lower())))
    if forbidden := connection.scalar(text(_POSTGRES_FORBIDDEN), {"words": words}):
        raise KperfError(f"{forbidden} is not allowed: {_REFUSAL}")
    connection.execute(text(f"SET LOCAL statement_timeout = {max(round(seconds * 1000), 1)}"))
    raw: Any = connection.connection.driver_connection
    # A named cursor takes exactly one query, and streams its rows.
    return raw.cursor("kperf_query").execute(query.strip().rstrip(";"))
