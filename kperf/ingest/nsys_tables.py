"""Reads whole columns of an nsys SQLite export into arrays, without changing the file."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw
import numpy as np

from kperf import limits
from kperf.trace.builder import Interned
from kperf.trace.tables import Ints

# Each query has its own connection, so none needs the mutex.
_FLAGS = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI | apsw.SQLITE_OPEN_NOMUTEX
_CHUNK_ROWS = 1 << 16
_SEPARATOR = "\x1f\x1e\x1d\x1c"  # long enough that no text holds it, even one of uninitialised memory


class Export:
    def __init__(self, path: Path) -> None:
        # immutable: no lock, journal or -shm file is ever made beside the export.
        self._uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        self.tables = {name for (name,) in self.rows("select name from sqlite_master where type = 'table'")}

    def rows(self, query: str) -> list[Any]:
        with closing(apsw.Connection(self._uri, _FLAGS)) as connection:
            connection.execute("pragma cache_size = 64")  # a scan never returns to a page
            return connection.execute(query).fetchall()

    def columns(self, table: str) -> set[str]:
        return {row[1] for row in self.rows(f"pragma table_info({table})")}

    def last_row(self, table: str) -> int:
        return int(self.rows(f"select ifnull(max(rowid), 0) from {table}")[0][0]) if table in self.tables else 0

    def row_ids(self, table: str, count: int) -> Ints:
        """Unless someone deleted rows, they need not be read."""
        return np.arange(1, count + 1) if self.last_row(table) == count else self.fetch(table, "rowid")[0]

    def strings(self, ids: Ints) -> dict[int, str]:
        """Only the strings asked for: the table also holds the program's environment and command line."""
        return self.strings_where(f"id in ({','.join(map(str, np.unique(ids).tolist()))})")

    def strings_where(self, condition: str) -> dict[int, str]:
        found = self.rows(f"select id, cast(ifnull(value, '') as blob) from StringIds where {condition}")
        return {id_: value.decode(errors="replace") for id_, value in found}

    def fetch(self, table: str, *numbers: str, where: str = "1", text: "Texts | None" = None) -> list[Ints]:
        """One array per expression, none of which may be NULL; then the codes of `text`, if given.

        SQLite joins each column into one string and NumPy parses it. Both release the GIL, and
        no Python object is made per row: this is several times faster than a cursor.
        """
        joined = [f"group_concat({expression})" for expression in numbers]
        if text:
            joined.append(f"cast(group_concat({text.expression}, '{_SEPARATOR}') as blob)")

        def chunk(low: int) -> list[Ints]:
            rows = f"rowid between {low} and {low + _CHUNK_ROWS - 1} and ({where})"
            count, *values = self.rows(f"select count(*), {', '.join(joined)} from {table} where {rows}")[0]
            if not count:
                return []
            arrays: list[Ints] = [np.fromstring(value or "", np.int64, sep=",") for value in values[: len(numbers)]]
            arrays += [text.codes((values[-1] or b"").decode(errors="replace"))] if text else []
            if any(len(array) != count for array in arrays):
                raise ValueError(f"{table} has rows without a time or an id")
            return arrays

        with ThreadPoolExecutor(min(limits.cores(), 16)) as pool:
            chunks = [arrays for arrays in pool.map(chunk, self._chunk_starts(table)) if arrays]
        empty = np.zeros(0, np.int64)
        return [np.concatenate([empty, *(arrays.pop(0) for arrays in chunks)]) for _ in joined]

    def _chunk_starts(self, table: str) -> list[int]:
        starts: list[int] = []
        query = f"select min(rowid) from {table}"
        while table in self.tables and (start := self.rows(query)[0][0]) is not None:
            starts.append(start)
            query = f"select min(rowid) from {table} where rowid >= {start + _CHUNK_ROWS}"
        return starts


class Texts:
    """A text column, kept as one code per row and each distinct text once."""

    def __init__(self, expression: str, tidy: Callable[[str], str]) -> None:
        self.expression = expression
        self.distinct = Interned()
        self._tidy, self._lock = tidy, threading.Lock()

    def codes(self, joined: str) -> Ints:
        with self._lock:
            return np.fromiter(map(self.distinct.__getitem__, self._tidy(joined).split(_SEPARATOR)), np.int64)
