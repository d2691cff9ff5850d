"""Splits CSV, JSON Lines or a JSON array into rows of named cells, so that a table's reader need not know which."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.csv_table import CsvTable, key
from kperf.parsing import files
from kperf.records import Origin, shapes

_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class TableRow(NamedTuple):
    place: str  # for messages, such as "line 3"
    origin: Origin
    cells: dict[str, str]  # by the column's name, as the file spells it

    def by_key(self) -> dict[str, str]:
        """Returns the cells by their columns' normalised keys."""
        return {key(column): cell for column, cell in self.cells.items()}


class RowTable(NamedTuple):
    path: Path
    kind: str  # for messages, such as "JSON Lines"
    columns: list[str]
    rows: list[TableRow]
    csv: CsvTable | None = None  # parses numbers as the file writes them

    @classmethod
    def of(cls, path: Path, kind: str, rows: Iterable[TableRow]) -> "RowTable":
        """Returns a table of rows that each name their own columns."""
        listed = list(rows)
        return cls(path, kind, list(dict.fromkeys(column for row in listed for column in row.cells)), listed)

    def keys(self) -> set[str]:
        return set(map(key, self.columns))

    def plain(self, text: str) -> str:
        """Returns a number in its shortest form, and any other text unchanged."""
        return self.csv.plain(text) if self.csv else text

    def fault(self, row: TableRow, problem: str) -> InputError:
        return InputError.at(self.path, row.origin.line_start, problem)


def at_line(number: int, text: str, cells: dict[str, str]) -> TableRow:
    return TableRow(f"line {number}", Origin(text + "\n", number, number), cells)


def from_csv(table: CsvTable, ragged: bool = False) -> RowTable:
    table.limit_rows(limits.MEASUREMENTS)
    titles = {column: title for column, title in zip(table.columns, table.titles, strict=True) if column}
    rows = [
        TableRow(f"line {row.line}", table.origin(row), {title: row.cells[column] for column, title in titles.items()})
        for row in table.rows(ragged)
    ]
    return RowTable(table.path, "a table", list(titles.values()), rows, table)


def is_json_lines(path: Path, text: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    with suppress(ValueError, RecursionError):
        return bool(rest.lstrip().startswith("{") or path.suffix == ".jsonl") and isinstance(json.loads(first), dict)
    return False


def is_json_array(text: str) -> bool:
    return bool(_ARRAY_OF_OBJECTS.match(text))


def from_json(path: Path, text: str) -> RowTable:
    if is_json_array(text):
        return RowTable.of(path, "a JSON array", _array_rows(path, text))
    return RowTable.of(path, "JSON Lines", _line_rows(path, text))


def _line_rows(path: Path, text: str) -> Iterator[TableRow]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    for number, line in lines:
        if not isinstance(entry := files.read_json(path, line, number), dict):
            raise InputError.at(path, number, "is not a JSON object, as each line of JSON Lines must be")
        yield at_line(number, line, _cells(entry))


def _array_rows(path: Path, text: str) -> Iterator[TableRow]:
    entries = files.read_json(path, text)
    if len(entries) > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    decoder = json.JSONDecoder()
    end = 0
    last_line = 1
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise InputError.at(
                path, last_line, f"item {number} is not a JSON object, as each row of the array must be"
            )
        # Decoding the entry again gives its extent, and so its lines.
        start = text.index("{", end)
        first_line = last_line + text.count("\n", end, start)
        end = decoder.raw_decode(text, start)[1]
        last_line = first_line + text.count("\n", start, end)
        origin = Origin(text[start:end] + "\n", first_line, last_line)
        yield TableRow(f"line {first_line}, item {number}", origin, _cells(entry))


def _cells(entry: dict[str, Any]) -> dict[str, str]:
    return {name: _cell(value) for name, value in entry.items()}


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    if value is None:
        return ""
    return str(value) if isinstance(value, bool) else shapes.spell(value)
