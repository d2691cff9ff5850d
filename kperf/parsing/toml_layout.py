"""Finds the lines of a TOML file's tables and keys, which tomli does not report."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|""?(?!"))*+"{3,5}' r"|'''.*?'{3,5}" r'|"(?:[^"\\\n]++|\\.)*+"' r"|'[^'\n]*'|#[^\n]*", re.S
)
_SEVERAL_LINES = re.compile(r"=[ \t]*[\[{]")  # a list or an inline table, which may span lines
_HEADER = re.compile(r"""\s*(\[\[?)\s*["']?([^\]."'\s]*)["']?\s*(\.?)""")
_NAME = re.compile(r""""[^"]*"|'[^']*'|[\w-]+""")
_DOTTED = re.compile(rf"[\s\[]*((?:(?:{_NAME.pattern})\s*\.?\s*)*+)")
Place = tuple[str | int, ...]


class TableLines(NamedTuple):
    name: str
    first: int  # the header's line, from 1
    last: int  # the last line of its last key


def _masked(match: re.Match[str]) -> str:
    return "" if match[0].startswith("#") else "\n".join("~" * (match[0].count("\n") + 1))


def array_tables(text: str) -> list[TableLines]:
    """Returns the lines of each `[[name]]` in valid TOML, with sub-tables but without trailing comments or blanks."""
    lines = text.split("\n")
    # Only a multi-line value can hold a line that looks like a header or a comment.
    is_plain = not _SEVERAL_LINES.search(text) and '"""' not in text and "'''" not in text
    masked = lines if is_plain else _STRING_OR_COMMENT.sub(_masked, text).split("\n")
    spans: list[TableLines] = []
    name = ""
    first = 0

    def ending_before(index: int) -> list[TableLines]:
        while first and masked[index - 1].lstrip()[:1] in ("", "#"):
            index -= 1
        return [TableLines(name, first, index)] if first else []

    for index in _headers(masked, is_plain):
        if (header := _HEADER.match(lines[index])) and not (header[3] and header[2] == name):
            spans += ending_before(index)
            name = header[2]
            first = index + 1 if header[1] == "[[" and not header[3] else 0
    return spans + ending_before(len(lines))


def _headers(masked: list[str], is_plain: bool) -> Iterator[int]:
    depth = 0
    for index, bare in enumerate(masked):
        if not depth and "[" in bare and bare.lstrip().startswith("["):
            yield index
        elif not is_plain:
            depth += bare.count("[") + bare.count("{") - bare.count("]") - bare.count("}")


def line_of(key: str, lines: list[str], span: TableLines) -> int:
    """Returns the line of a key, or of the table's header if the table lacks the key."""
    start = re.compile(rf"""\s*["']?{re.escape(key)}["']?\s*[=.]""", re.I)
    return next((number for number in range(span.first, span.last + 1) if start.match(lines[number - 1])), span.first)


def lines_of_keys(text: str) -> dict[Place, int]:
    """Returns the line of each table and of each key that begins a line, by its path of names and indices."""
    lines: dict[Place, int] = {}
    counts: dict[Place, int] = {}  # the latest index of each array of tables
    table: Place = ()
    depth = 0
    masked = _STRING_OR_COMMENT.sub(_masked, text).split("\n")
    for number, (line, bare) in enumerate(zip(text.split("\n"), masked, strict=True), 1):
        names = [name.strip("\"'") for name in _NAME.findall(_DOTTED.match(line)[1])] if not depth else []  # type: ignore[index]
        is_header = bool(names) and bare.lstrip().startswith("[")
        if is_header or (names and "=" in bare):
            place = () if is_header else table
            for position, name in enumerate(names, 1):
                place += (name,)
                lines.setdefault(place, number)
                if position == len(names) and bare.lstrip().startswith("[["):
                    counts[place] = counts.get(place, -1) + 1
                if place in counts:
                    place += (counts[place],)
                    lines.setdefault(place, number)
            table = place if is_header else table
        depth += bare.count("[") + bare.count("{") - bare.count("]") - bare.count("}")
    return lines
