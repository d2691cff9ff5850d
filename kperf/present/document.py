"""Renders a page of headings, sentences and tables as terminal text or Markdown, and rows as CSV or JSON."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from kperf.present.columns import cells_by_column, column

_MIN_WRAP_WIDTH = 24  # a narrower column would be hard to read
_COLUMN_GAP = 2  # in Tabulate's simple format
_MAX_UNDERLINE = 100
_WRAPPABLE_TITLES = {"shape", "label", "why", "change", "note", "decision", "name", "reported names", "origin"}
_SOURCE_COLUMNS = ("lines", "record_hash")  # which link to a row's source
_KPERF_CODE = re.compile(r"(`(?:kperf [^`\n]+|(?:record_shapes|with_stack|profile_memory)=True)`)")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Heading(NamedTuple):
    text: str
    level: int = 2


class Code(NamedTuple):
    text: str


class Table(NamedTuple):
    titles: list[str]
    numeric: list[bool]
    cells: list[list[str]]
    links: dict[tuple[int, int], str]  # by row and column
    names: Sequence[str] = ()  # of the columns
    rows: Sequence[dict[str, Any]] = ()  # that the cells were written from

    @classmethod
    def of(cls, rows: Sequence[dict[str, Any]], names: Iterable[str]) -> "Table":
        by_column = cells_by_column(rows, names)
        specs = [column(name) for name in by_column]
        links: dict[tuple[int, int], str] = {}
        for position, name in enumerate(by_column):
            if name in _SOURCE_COLUMNS:
                urls = (row.get("source_url") for row in rows)
                links |= {(index, position): url for index, url in enumerate(urls) if url}
        cells = [list(row) for row in zip(*by_column.values(), strict=True)]
        return cls(
            [spec.title for spec in specs], [spec.numeric for spec in specs], cells, links, list(by_column), rows
        )

    @classmethod
    def raw(cls, names: list[str], rows: Sequence[Sequence[Any]]) -> "Table":
        """Builds a table for the result of a user's SQL, whose columns have no known units."""
        numeric = [any(isinstance(row[i], int | float | Decimal) for row in rows) for i in range(len(names))]
        return cls(names, numeric, [[raw_text(value) for value in row] for row in rows], {})


Block = Heading | Code | Table | str


def raw_text(value: Any) -> str:
    if value is None:
        return "NULL"
    return f"{value:.10g}" if isinstance(value, float) else str(plain(value))


def printable(text: str) -> str:
    """Replaces control characters, because names come from files and must not be able to control a terminal."""
    return _CONTROL.sub(" ", text)


def as_text(blocks: Iterable[Block], width: int | None = None) -> str:
    """Returns the page as plain text. Given a width, it wraps long names and shapes so that tables fit."""
    parts: list[str] = []
    previous: Block | None = None
    for block in blocks:
        if isinstance(block, Table):
            text = _text_table(block, width)
        elif isinstance(block, Heading):
            text = f"{block.text}\n{'=' * min(len(block.text), _MAX_UNDERLINE)}" if block.level <= 2 else block.text
        elif isinstance(block, Code):
            text = "\n".join(f"    {line}" for line in block.text.rstrip("\n").split("\n"))
        else:
            text = block
        needs_blank_line = isinstance(block, Heading) or isinstance(previous, Table | Code)
        parts.append(("\n" if needs_blank_line and parts else "") + printable(text))
        previous = block
    return "\n".join(parts) + "\n"


def _text_table(table: Table, width: int | None) -> str:
    table = table._replace(cells=[[printable(text).replace("\n", " ") for text in row] for row in table.cells])
    text = _tabulate(table, "simple")
    if width is None or not table.cells or max(map(len, text.split("\n"))) <= width:
        return text
    # Tabulate pads its headers. Passing the titles as an ordinary row instead saves two characters per column.
    as_rows = table._replace(titles=[], cells=[table.titles, *table.cells])
    rule, titles, *rows, _ = _tabulate(as_rows, "simple", _wrap_widths(table, width)).split("\n")
    return "\n".join([titles, rule, *rows])


def _wrap_widths(table: Table, width: int) -> list[int | None]:
    """Returns the width at which each column wraps. Figures never wrap, so a table may still exceed the terminal."""
    lengths = [max(map(len, texts)) for texts in zip(table.titles, *table.cells, strict=True)]
    wrappable = [length for title, length in zip(table.titles, lengths, strict=True) if title in _WRAPPABLE_TITLES]
    available = width - _COLUMN_GAP * (len(lengths) - 1) - (sum(lengths) - sum(wrappable))
    fitting = (
        limit for limit in range(width, _MIN_WRAP_WIDTH, -1) if sum(min(n, limit) for n in wrappable) <= available
    )
    limit = next(fitting, _MIN_WRAP_WIDTH)
    return [limit if title in _WRAPPABLE_TITLES else None for title in table.titles]


def _tabulate(table: Table, style: str, wrap_widths: list[int | None] | None = None) -> str:
    from tabulate import tabulate

    alignment = ["right" if numeric else "left" for numeric in table.numeric] if table.cells else None
    return tabulate(
        table.cells, table.titles, style, disable_numparse=True, colalign=alignment, maxcolwidths=wrap_widths
    )


class WithCode(str):
    """A sentence in which backticks mark code. In a plain string, only kperf's own commands and settings are code."""


def _escaped(text: str) -> str:
    """Escapes text for Markdown. A zero-width space after @ and # keeps a name from becoming a mention or a link."""
    text = printable(text).replace("\n", " ").replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\|*~\[\]$`]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"@(?=\w)|(?<!\w)#(?=\d)", r"\g<0>&#8203;", text)


def _prose(text: str) -> str:
    parts = re.split(r"(`[^`\n]+`)" if isinstance(text, WithCode) else _KPERF_CODE, text)
    # Not every renderer leaves HTML in a code span alone.
    return "".join(
        printable(part) if index % 2 and "<" not in part else _escaped(part) for index, part in enumerate(parts)
    )


def as_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(_markdown_table(block))
        elif isinstance(block, Heading):
            text = _prose(block.text) if isinstance(block.text, WithCode) else _escaped(block.text)
            parts.append(f"{'#' * block.level} {text}")
        elif isinstance(block, Code):
            parts.append(as_text([block]).rstrip("\n"))
        else:
            parts.append(_prose(block))
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    cells = [[_escaped(text) for text in row] for row in table.cells]
    for (row, position), url in table.links.items():
        safe_url = re.sub(r"[ ()<>|]", _percent_encoded, url)
        cells[row][position] = f"[{cells[row][position]}]({safe_url})"
    return _tabulate(table._replace(titles=[_escaped(title) for title in table.titles], cells=cells), "pipe")


def _percent_encoded(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def plain(value: Any) -> Any:
    """Converts the value to one that JSON can hold."""
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == value.to_integral() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)


def as_json(names: list[str], rows: Iterable[Sequence[Any]]) -> str:
    keys = [name if names.index(name) == index else f"{name}:{index + 1}" for index, name in enumerate(names)]
    objects = (json.dumps(dict(zip(keys, map(plain, row), strict=True)), default=str) for row in rows)
    return "[" + ",\n ".join(objects) + "]\n"


def as_csv(names: list[str], rows: Iterable[Sequence[Any]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [_csv_field(plain(value)) for value in row] for row in (names, *rows)
    )
    return output.getvalue()


def _csv_field(value: Any) -> Any:
    """Returns the value for CSV. An apostrophe keeps a spreadsheet from running text that begins like a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if isinstance(value, str):
        value = printable(value)
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return int(value) if isinstance(value, bool) else value
