"""Applies a grid's search and sort order on the server, so that its rows, its count and its download agree."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from kperf.dashboard.address import Params
from kperf.present.columns import cell, column
from kperf.queries.frames import Record
from kperf.records.names import natural

_NAMESPACE = re.compile(r"(\w+::)+")
_MIN_HIDDEN_PREFIX = 12  # characters; hiding a shorter prefix would gain too little room


def search_text(texts: Iterable[str | None]) -> str:
    return "\n".join(filter(None, texts)).upper()


def _matches_search(row: Record, columns: Sequence[str], search: str) -> bool:
    """Matches as AG Grid's quick filter does: every word must occur somewhere, in any letter case."""
    # The tooltip holds what is too long for a cell, such as full kernel names and hashes.
    text = search_text([*(cell(name, row[name]) for name in columns), row.get("tip")])
    return all(word in text for word in search.upper().split())


def as_shown(name: str, rows: Sequence[Record], columns: Sequence[str], params: Params) -> list[Record]:
    """Returns the rows that the grid `name` shows, in its order."""
    search = params.get("q")
    shown = [row for row in rows if _matches_search(row, columns, search)] if search else list(rows)
    for key, direction in reversed(sort_order(name, columns, params)):  # each sort is stable
        values = sort_values(key, shown, [cell(key, row[key]) for row in shown])
        pairs = list(zip(values, shown, strict=True))
        pairs.sort(key=lambda pair: (False, 0) if pair[0] is None else (True, pair[0]), reverse=direction == "desc")
        shown = [row for _, row in pairs]
    return shown


def sort_order(name: str, columns: Collection[str], params: Params) -> list[tuple[str, str]]:
    """Returns the columns by which the grid `name` is sorted, the main one first, each with `asc` or `desc`."""
    parts = (part.rpartition(":") for part in params.get(f"sort-{name}", "").split(","))
    return [(key, direction) for key, _, direction in parts if key in columns and direction in ("asc", "desc")]


def sort_values(name: str, rows: Sequence[Record], cells: Sequence[str]) -> list[float | None]:
    """Returns the numbers by which a column sorts. Texts sort naturally, so that `9` comes before `10`."""
    if column(name).numeric:
        return [row[name] for row in rows]
    positions = {text: position for position, text in enumerate(sorted(set(cells), key=natural))}
    return [positions[text] for text in cells]


def common_prefix_lengths(texts: Sequence[str]) -> list[int]:
    """Returns the length of the whole words that each text starts with in common with another.

    A cell may hide those, and a kernel's namespace.
    """
    lengths = {text: len(match[0]) if (match := _NAMESPACE.match(text)) else 0 for text in texts}
    for before, after in pairwise(sorted(set(texts))):
        prefix = re.sub(r"[^\W_]*$", "", os.path.commonprefix([before, after]))  # noqa: RUF071
        for text in (before, after):
            lengths[text] = max(lengths[text], len(prefix))
    return [lengths[text] if _MIN_HIDDEN_PREFIX <= lengths[text] < len(text) else 0 for text in texts]
