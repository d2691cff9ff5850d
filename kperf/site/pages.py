"""What a page is made of: the blocks that the CLI prints, and a few that only a browser can show."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kperf.dashboard.figures.style import Figure
from kperf.present import document
from kperf.present.document import Table

PAGE_LINK = "page:"  # followed by a page's key. Its address depends on whether the site is a folder or one file
_OTHERS_UNKNOWN = "others not recorded"
_NAME_COLUMNS = ("label", "op", "workload")


class Plot(NamedTuple):
    title: str
    figure: Figure
    caption: str = ""


class Notice(NamedTuple):
    text: str
    kind: str = "info"  # or good, warn, bad


class Stats(NamedTuple):
    """A row of large figures."""

    items: list[tuple[str, str, str]]  # a title, a figure, and the kind of notice whose colour it has


class Facts(NamedTuple):
    items: list[tuple[str, str]]


class Link(NamedTuple):
    """A heading that leads to another page."""

    text: str
    key: str


class Entry(NamedTuple):
    link: Link
    summary: str
    origin: str


class Entries(NamedTuple):
    """The pages of one section of the index."""

    items: list[Entry]


class Search(NamedTuple):
    """A field that filters the rows of the tables below it."""

    placeholder: str


class Folded(NamedTuple):
    """A table or plot that is closed until the reader opens it."""

    summary: str
    block: Table | Plot


Block = document.Block | Plot | Notice | Stats | Facts | Link | Entries | Search | Folded


class Stamp(NamedTuple):
    """Where a page's figures come from. A list is empty if that was not recorded."""

    commits: list[str]
    dates: list[str]
    gpus: list[str]
    versions: list[str]

    @classmethod
    def of_all(cls, stamps: Iterable["Stamp"]) -> "Stamp":
        by_field = list(zip(*stamps, strict=True)) or [()] * len(cls._fields)
        return cls(*map(_merged, by_field))


def _merged(lists: Sequence[list[str]]) -> list[str]:
    """Returns the distinct values. If only some are known, it says so, lest those seem to hold for all."""
    known = list(dict.fromkeys(value for values in lists for value in values if value != _OTHERS_UNKNOWN))
    has_gaps = any(not values or _OTHERS_UNKNOWN in values for values in lists)
    return [*known, _OTHERS_UNKNOWN] if known and has_gaps else known


class Page(NamedTuple):
    key: str  # unique, and never shown
    title: str
    stamp: Stamp
    blocks: Sequence[Block]
    parent: str | None = None  # a key
    summary: str = ""  # one sentence for the index
    section: str = ""  # of the index, for a page without a parent
    is_digest: bool = False  # other pages have all that it has, so one file needs no copy


def linked(table: Table, name: str, keys: Iterable[str | None]) -> Table:
    """Returns the table with each cell of a column leading to a page. There is a key for each row."""
    if name not in table.names:
        return table
    position = table.names.index(name)
    links = {(row, position): PAGE_LINK + key for row, key in enumerate(keys) if key}
    return table._replace(links=table.links | links)


def without(table: Table, name: str) -> Table:
    """Returns the table without a column."""
    if name not in table.names:
        return table
    kept = [position for position, other in enumerate(table.names) if other != name]
    return table._replace(
        titles=[table.titles[position] for position in kept],
        numeric=[table.numeric[position] for position in kept],
        names=[table.names[position] for position in kept],
        cells=[[row[position] for position in kept] for row in table.cells],
        links={(row, kept.index(position)): url for (row, position), url in table.links.items() if position in kept},
    )


def is_wrong(table: Table, row: int) -> bool:
    return bool(table.rows) and (table.rows[row].get("correct") is False or table.rows[row].get("verdict") == "wrong")


def name_column(table: Table) -> int:
    """Returns the position of the column that best says what a row is."""
    named = (table.names.index(name) for name in _NAME_COLUMNS if name in table.names)
    return next(named, table.numeric.index(False) if False in table.numeric else 0)


def for_readers(table: Table) -> Table:
    """Drops the ids, which mean nothing without the database, and marks each wrong result beside its name."""
    table = without(table, "id")
    first = name_column(table)
    cells = [
        [*row[:first], f"{row[first]} (wrong result)", *row[first + 1 :]] if is_wrong(table, index) else row
        for index, row in enumerate(table.cells)
    ]
    return table._replace(cells=cells)
