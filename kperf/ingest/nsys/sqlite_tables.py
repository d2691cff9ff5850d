"""Reads whole columns of an nsys SQLite export into arrays, without changing the file."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import numpy as np

from kperf import limits
from kperf.trace.arrays import group
from kperf.trace.builder import Interned
from kperf.trace.tables import Ints

# Each query has its own connection, so none needs the mutex.
_FLAGS = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI | apsw.SQLITE_OPEN_NOMUTEX
_CHUNK_ROWS = 1 << 16
_SEPARATOR = "\x1f\x1e\x1d\x1c"  # long enough that no text contains it, even one of uninitialised memory
_MAX_THREADS = 16


class Selected(NamedTuple):
    columns: list[Ints]
    distinct: list[Any]  # if not empty, the last column holds indices into this list


class Coded(NamedTuple):
    """Describes values that are read as one code per row, with each distinct value kept once."""

    joined: list[str]  # the SQL aggregates to select
    decode: Callable[[list[Any], int], Selected]  # takes their results and the number of rows


Selection = Callable[[], Selected]  # waits for a read that has been started


class Export:
    def __init__(self, path: Path) -> None:
        # immutable: no lock, journal or -shm file is ever made beside the export.
        self._uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        self.tables = {name for (name,) in self.rows("select name from sqlite_master where type = 'table'")}
        # One queue serves all tables, so that the first is processed while the next are still being read.
        self._pool = ThreadPoolExecutor(min(limits.cores(), _MAX_THREADS))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def rows(self, query: str) -> list[Any]:
        with closing(apsw.Connection(self._uri, _FLAGS)) as connection:
            connection.execute("pragma cache_size = 64")  # a scan never returns to a page
            return connection.execute(query).fetchall()

    def columns(self, table: str) -> set[str]:
        return {row[1] for row in self.rows(f"pragma table_info({table})")}

    def last_row(self, table: str) -> int:
        return int(self.rows(f"select ifnull(max(rowid), 0) from {table}")[0][0]) if table in self.tables else 0

    def row_ids(self, table: str, count: int) -> Ints:
        """Returns the table's row ids, which need to be read only if rows were deleted."""
        return np.arange(1, count + 1) if self.last_row(table) == count else self.fetch(table, "rowid")[0]

    def strings(self, ids: Iterable[int]) -> dict[int, str]:
        """Returns only the requested strings, since the table also holds the program's environment and command line."""
        return self.strings_where(f"id in ({','.join(map(str, set(ids)))})")

    def strings_where(self, condition: str) -> dict[int, str]:
        rows = self.rows(f"select id, cast(ifnull(value, '') as blob) from StringIds where {condition}")
        return {id_: value.decode(errors="replace") for id_, value in rows}

    def fetch(self, table: str, *numbers: str, where: str = "1") -> list[Ints]:
        return self.select(table, *numbers, where=where)().columns

    def select(self, table: str, *numbers: str, where: str = "1", coded: Coded | None = None) -> Selection:
        """Starts reading one array per expression, none of which may be NULL, and then the codes of `coded`, if given.

        SQLite joins each column into one string and NumPy parses it. Both release the GIL, and
        no Python object is made per row: this is several times faster than a cursor.
        """
        joined = [*map(_group_concat, numbers), *(coded.joined if coded else [])]

        def chunk(low: int) -> Selected | None:
            rows = f"rowid between {low} and {low + _CHUNK_ROWS - 1} and ({where})"
            count, *values = self.rows(f"select count(*), {', '.join(joined)} from {table} where {rows}")[0]
            if not count:
                return None
            try:
                columns = [_parsed(value, count) for value in values[: len(numbers)]]
                codes, distinct = coded.decode(values[len(numbers) :], count) if coded else ([], [])
            except ValueError as error:
                raise ValueError(f"{table} has rows without a time or an id") from error
            return Selected([*columns, *codes], distinct)

        starts = self._chunk_starts(table)
        return partial(
            _concatenated, self._pool.map(chunk, starts), len(numbers) + bool(coded), len(starts) * _CHUNK_ROWS
        )

    def _chunk_starts(self, table: str) -> list[int]:
        """Returns the first row id of each chunk. Row ids may have gaps of any size."""
        if table not in self.tables:
            return []
        following = f"select (select min(rowid) from {table} where rowid >= low + {_CHUNK_ROWS}) from starts"
        starts = f"select min(rowid) from {table} union all {following} where low is not null"
        return [low for (low,) in self.rows(f"with recursive starts(low) as ({starts}) select low from starts")[:-1]]


def texts(expression: str, tidy: Callable[[str], str]) -> Coded:
    def decode(values: list[Any], count: int) -> Selected:
        """Returns the coding of a text column. `tidy` is applied to a whole chunk's joined text."""
        distinct = Interned()
        codes = distinct.numbers(tidy((values[0] or b"").decode(errors="replace")).split(_SEPARATOR))
        return Selected([_checked_length(codes, count)], list(distinct))

    return Coded([f"cast(group_concat({expression}, '{_SEPARATOR}') as blob)"], decode)


def tuples(*expressions: str) -> Coded:
    """Returns the coding of numeric columns whose values repeat together."""

    def decode(values: list[Any], count: int) -> Selected:
        columns = [_parsed(value, count) for value in values]
        codes, first = group(*columns)
        return Selected([codes], list(zip(*(column[first].tolist() for column in columns), strict=True)))

    return Coded(list(map(_group_concat, expressions)), decode)


def _group_concat(expression: str) -> str:
    return f"group_concat({expression})"


def _parsed(joined: str | None, count: int) -> Ints:
    return _checked_length(np.fromstring(joined or "", np.int64, sep=","), count)


def _checked_length(column: Ints, count: int) -> Ints:
    if len(column) != count:
        raise ValueError("a column has empty cells")
    return column


def _concatenated(chunks: Iterator[Selected | None], width: int, max_rows: int) -> Selected:
    """Returns the chunks concatenated. Each is copied as it arrives, so that later ones can reuse its memory."""
    columns = [np.empty(max_rows, np.int64) for _ in range(width)]
    size = 0
    distinct = Interned()
    for arrays, values in filter(None, chunks):
        if values:
            arrays[-1] = distinct.numbers(values).take(arrays[-1])
        for column, array in zip(columns, arrays, strict=True):
            column[size : size + len(array)] = array
        size += len(arrays[0])
    for column in columns:
        column.resize(size, refcheck=False)
    return Selected(list(columns), list(distinct))
