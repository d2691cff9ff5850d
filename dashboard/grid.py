"""Builds tables as AG Grids. Values sort as numbers, and are displayed as `kperf.present.columns` formats them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dash_ag_grid as dag
from dash import html

from kperf.dashboard import grid_filters
from kperf.dashboard.address import Params
from kperf.dashboard.address import to_measurement as to_measurement
from kperf.present.columns import cells_by_column, column
from kperf.present.document import Table, plain
from kperf.queries.frames import Record
from kperf.roofline.floors import FLAGS
from kperf.wording import count

_RENDERERS = {"sol_pct": "Sol", "flags": "Flags", "lines": "Lines"}
_RENDERERS |= dict.fromkeys(("verdict", "ratio_band", "sol_band", "step", "result", "section", "agrees"), "Mark")
# These columns share the width that the others leave.
_ELASTIC = (
    "label",
    "shape",
    "name",
    "note",
    "change",
    "warning",
    "floor_note",
    "workload",
    "phase",
    "source_file",
    "job",
)
_WRAPPED = ("regime", "model", "note")  # any of their words may matter, so they take two lines instead of being cut

# Lengths in characters, above which a column gets special treatment.
_STACKED_LABEL_LENGTH = 24  # a longer label and its shape do not fit side by side at 1280 pixels
_WRAPPED_LENGTH = 16
_MAX_WRAPPED_LENGTH = 60  # a longer text does not make its column wider
_ELASTIC_LENGTH = 30

_MAX_UNSCROLLED_ROWS = 22
_ROW_PX = 34
_TWO_LINE_ROW_PX = 44
_NARROW_GRID_PX = 700  # a narrower grid has room to spare
_MAX_TEXT_PX = 420
_SOL_COLUMN_PX = 104
_BLANK_COLUMN_FLEX = 60
_PARAGRAPH_FLEX = 1000
_PARAGRAPH_STYLE = {"lineHeight": "20px", "paddingBlock": "6px", "wordBreak": "normal"}
_MIN_ELASTIC_PX = 130
_MIN_ELASTIC_PX_BY_NAME = {"label": 200, "job": 100, "source_file": 90}

# Estimates of the rendered sizes.
_LETTER_PX = 7
_DIGIT_PX = 7.8
_WIDE_LETTERS_PX = 16  # a short text may happen to consist of wide letters
_CELL_PADDING_PX = 20
_HEADER_PADDING_PX = 26
_RENDERER_PX = 12
_MARK_PX = 18  # for a verdict's sign and bold letters
_SORTED_HEADER_PADDING_PX = 40  # including the arrow

Link = Callable[[Record], str]


def _longest(cells: Sequence[str]) -> int:
    return max(map(len, cells), default=0)


def grid(
    name: str,
    rows: Sequence[Record],
    columns: Iterable[str],
    params: Params,
    link: tuple[str, Link] | None = None,
    titles: Mapping[str, str] | None = None,
    **props: Any,
) -> Any:
    """Returns a grid without its blank columns. `link` is a column and a function that gives each row's URL."""
    link_column, link_url = link or (None, None)
    texts = cells_by_column(rows, columns)
    search_texts = [
        grid_filters.search_text([*cells, row.get("tip")]) for row, *cells in zip(rows, *texts.values(), strict=True)
    ]
    is_stacked = link_column == "label" and "shape" in texts and _longest(texts["label"]) > _STACKED_LABEL_LENGTH
    shapes_below = texts.pop("shape") if is_stacked else None
    wrapped = [key for key in _WRAPPED if key in texts and _longest(texts[key]) > _WRAPPED_LENGTH]
    if is_stacked or wrapped:
        props["options"] = props.get("options", {}) | {"rowHeight": _TWO_LINE_ROW_PX}
    prefixes = {
        key: grid_filters.common_prefix_lengths(cells) for key, cells in texts.items() if _is_elastic(key, cells)
    }
    if shapes_below:
        prefixes["below"] = grid_filters.common_prefix_lengths(shapes_below)
    sort_values = [grid_filters.sort_values(key, rows, cells) for key, cells in texts.items()]
    # The keys are short because they are sent with every row. assets/cells.js reads them.
    data = [
        {
            "below": shapes_below[index] if shapes_below else None,
            "id": row.get("id"),
            "key": row.get("key"),
            "v": [values[index] for values in sort_values],
            "t": [cells[index] for cells in texts.values()],
            "s": search_texts[index],
            "cuts": {key: lengths[index] for key, lengths in prefixes.items() if lengths[index]},
            "href": link_url(row) if link_url else None,
            "url": row.get("source_url"),
            "tip": row.get("tip"),
            "why": row.get("floor_note"),
        }
        for index, row in enumerate(rows)
    ]
    definitions = []
    for index, (key, cells) in enumerate(texts.items()):
        spec = column(key)
        definition = _definition(key, index, (titles or {}).get(key, spec.title), spec.numeric, cells)
        definition["field"] = f"v.{index}"
        definition["headerTooltip"] = spec.help or None
        definition["getQuickFilterText"] = {"function": "''" if index else "params.data.s"}
        if key == link_column:
            definition["cellRenderer"] = "Link"
        elif key == "warning":  # whole sentences
            definition |= {"wrapText": True, "autoHeight": True, "cellStyle": _PARAGRAPH_STYLE, "flex": _PARAGRAPH_FLEX}
        elif key in wrapped:
            width_px = min(_longest(cells), _MAX_WRAPPED_LENGTH) * 4 + 36  # half the letters, and room for a word break
            definition |= {"cellRenderer": "Wrapped", "flex": width_px, "minWidth": width_px, "width": None}
        elif key in _RENDERERS:
            definition["cellRenderer"] = _RENDERERS[key]
        elif key in prefixes:
            definition["cellRenderer"] = "Name"
        if key == "sol_pct":
            definition |= {"minWidth": _SOL_COLUMN_PX, "width": _SOL_COLUMN_PX}
        definitions.append(definition)
    return _grid(name, data, definitions, params, **props)


def counted(name: str, shown: int, total: int, noun: str = "row") -> Any:
    """Returns a grid's row count, which the browser keeps up to date during a search."""
    text = count(total, noun) if shown == total else f"{shown:,} of {count(total, noun)}"
    return html.Span(text, id=f"count-{name}", **{"data-all": count(total, noun)})  # type: ignore[arg-type]


def _is_elastic(name: str, cells: list[str]) -> bool:
    return name in _ELASTIC or _longest(cells) > _ELASTIC_LENGTH


def raw_grid(name: str, titles: list[str], rows: Sequence[Sequence[Any]], params: Params) -> Any:
    table = Table.raw(titles, rows)
    data = [{"v": [plain(value) for value in row], "t": texts} for row, texts in zip(rows, table.cells, strict=True)]
    definitions = [
        _definition(f"c{index}", index, title, table.numeric[index], [texts[index] for texts in table.cells])
        | {"minWidth": len(title) * (_LETTER_PX + 1) + _SORTED_HEADER_PADDING_PX}
        for index, title in enumerate(titles)
    ]
    return _grid(name, data, definitions, params)


def _width_px(name: str, title: str, numeric: bool, cells: list[str]) -> int:
    length = _longest(cells)
    letter_px = _DIGIT_PX if numeric else _LETTER_PX + _WIDE_LETTERS_PX / (length + 1)
    cell_px = min(round(length * letter_px), _MAX_TEXT_PX) + _CELL_PADDING_PX
    if name in _RENDERERS:
        cell_px += _RENDERER_PX
    header_px = _longest(re.split("[ -]", title)) * _LETTER_PX + _HEADER_PADDING_PX  # a header wraps between words
    return max(header_px, cell_px) + (_MARK_PX if _RENDERERS.get(name) == "Mark" else 0)


def _definition(name: str, index: int, title: str, numeric: bool, cells: list[str]) -> dict[str, Any]:
    definition: dict[str, Any] = {
        "colId": name,
        "headerName": title,
        "field": f"{'v' if numeric else 't'}.{index}",
        "valueFormatter": {"function": f"params.data.t[{index}]"},
        "tooltipValueGetter": {"function": f"tooltip(params, {index})"},
    }
    if numeric:
        definition |= {"type": "rightAligned", "sortingOrder": ["desc", "asc", None]}
    width_px = _width_px(name, title, numeric, cells)
    if not _is_elastic(name, cells):
        return definition | {"width": width_px}
    is_mostly_blank = sum(map(bool, cells)) < len(cells) / 2  # then it gives way to the other columns
    min_width_px = min(width_px, _MIN_ELASTIC_PX_BY_NAME.get(name, _MIN_ELASTIC_PX))
    return definition | {"flex": _BLANK_COLUMN_FLEX if is_mostly_blank else width_px, "minWidth": min_width_px}


def _grid(name: str, data: list[Record], definitions: list[dict[str, Any]], params: Params, **props: Any) -> Any:
    by_column = {definition["colId"]: definition for definition in definitions}
    for priority, (key, direction) in enumerate(grid_filters.sort_order(name, by_column, params)):
        by_column[key] |= {"sort": direction, "sortIndex": priority}
    widths_px = [definition.get("width") or definition["flex"] for definition in definitions]
    if sum(widths_px) < _NARROW_GRID_PX or not any("flex" in definition for definition in definitions):
        for definition, width_px in zip(definitions, widths_px, strict=True):  # all columns share the spare room
            definition |= {"flex": width_px, "minWidth": width_px}
    for definition in definitions:  # measuring a header is slow, so only those that may wrap are measured
        title_px = len(definition["headerName"]) * _LETTER_PX + _SORTED_HEADER_PADDING_PX
        definition["autoHeaderHeight"] = title_px > (definition.get("minWidth") or definition["width"])
    searched = props.pop("searched", True)
    scrolls = len(data) > _MAX_UNSCROLLED_ROWS
    options = {
        "domLayout": "normal" if scrolls else "autoHeight",
        "rowHeight": _ROW_PX,
        "quickFilterText": params.get("q", "") if searched else "",
        "enableBrowserTooltips": True,
        "ensureDomOrder": True,
        "animateRows": False,
        "context": {"name": name, "flags": FLAGS, "searched": searched},
        **props.pop("options", {}),
    }
    return dag.AgGrid(
        id={"grid": name},
        rowData=data,
        columnDefs=definitions,
        defaultColDef={"cellDataType": False, "wrapHeaderText": True},
        dashGridOptions=options,
        eventListeners={
            "sortChanged": ["rememberSort(params)"],
            "filterChanged": ["showFound(params)"],
            "cellKeyDown": ["openOnEnter(params)"],
        },
        style={"height": _MAX_UNSCROLLED_ROWS * _ROW_PX if scrolls else None},
        className=f"grid grid-{name}",
        **props,
    )
