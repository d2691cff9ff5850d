"""Tables, as AG Grids. Values sort as numbers and show as `kperf.present.columns` writes them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dash_ag_grid as dag
from dash import html

from kperf.dashboard import grid_filters
from kperf.dashboard.address import Params, url
from kperf.present.columns import cells_by_column, column
from kperf.present.document import Table, plain
from kperf.queries.frames import Record
from kperf.roofline.floors import FLAGS
from kperf.wording import count

_RENDERERS = {"sol_pct": "Sol", "flags": "Flags", "lines": "Lines"}
_RENDERERS |= dict.fromkeys(("verdict", "ratio_band", "sol_band", "step", "section", "agrees"), "Mark")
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
_WRAPPED = ("regime", "model", "note")  # any of whose words may matter, so they take two lines and are not cut
_ROW_PX, _TALL, _SPARE_PX = 34, 22, 700
_HEADER_LETTER_PX, _SORT_ARROW_PX = 7, 24
Link = Callable[[Record], str]


def to_measurement(row: Record) -> str:
    """With its key, the address outlasts the id."""
    return url("/measurement", id=row["id"], **({"run": row["run"], "row": row["key"]} if "key" in row else {}))


def grid(
    name: str,
    rows: Sequence[Record],
    columns: Iterable[str],
    params: Params,
    link: tuple[str, Link] | None = None,
    titles: Mapping[str, str] | None = None,
    **props: Any,
) -> Any:
    """`link` names the column whose cells lead somewhere. A column that is blank throughout is left out."""
    texts = cells_by_column(rows, columns)
    searchable = [
        grid_filters.haystack([*cells, row.get("tip")]) for row, *cells in zip(rows, *texts.values(), strict=True)
    ]
    # Long labels and shapes do not fit side by side at 1280 pixels, so the shape goes below.
    stacked = bool(link and link[0] == "label" and "shape" in texts and max(map(len, texts["label"]), default=0) > 24)
    below = texts.pop("shape") if stacked else None
    wrapped = [each for each in _WRAPPED if max(map(len, texts.get(each, [])), default=0) > 16]
    if stacked or wrapped:
        props["options"] = props.get("options", {}) | {"rowHeight": 44}
    cuts = {each: grid_filters.agreeing(cells) for each, cells in texts.items() if _is_elastic(each, cells)}
    orders = {each: grid_filters.order(each, rows, cells) for each, cells in texts.items()}
    cuts |= {"below": grid_filters.agreeing(below)} if below else {}
    data = [
        {
            "below": below[index] if below else None,
            "id": row.get("id"),
            "key": row.get("key"),
            "v": [values[index] for values in orders.values()],
            "t": [cells[index] for cells in texts.values()],
            "s": searchable[index],
            "cuts": {each: places[index] for each, places in cuts.items() if places[index]},
            "href": link[1](row) if link else None,
            "url": row.get("source_url"),
            "tip": row.get("tip"),
            "why": row.get("floor_note"),
        }
        for index, row in enumerate(rows)
    ]
    definitions = []
    for index, (each, cells) in enumerate(texts.items()):
        spec = column(each)
        definition = _definition(each, index, (titles or {}).get(each, spec.title), spec.numeric, cells)
        definition["field"] = f"v.{index}"
        definition["headerTooltip"] = spec.help or None
        definition["getQuickFilterText"] = {"function": "''" if index else "params.data.s"}
        if renderer := "Link" if link and each == link[0] else _RENDERERS.get(each, "Name" if each in cuts else None):
            definition["cellRenderer"] = renderer
        if each in wrapped and renderer != "Link":
            half = min(max(map(len, cells)), 60) * 4 + 36
            definition |= {"cellRenderer": "Wrapped", "flex": half, "minWidth": half, "width": None}
        if each == "sol_pct":
            definition |= {"minWidth": 104, "width": 104}
        definitions.append(definition)
    return _grid(name, data, definitions, params, **props)


def counted(name: str, shown: int, total: int, noun: str = "row") -> Any:
    """The number of a grid's rows. The browser keeps it up to date during a search."""
    text = count(total, noun) if shown == total else f"{shown:,} of {count(total, noun)}"
    return html.Span(text, id=f"count-{name}", **{"data-all": count(total, noun)})  # type: ignore[arg-type]


def _is_elastic(name: str, cells: list[str]) -> bool:
    return name in _ELASTIC or max(map(len, cells), default=0) > 30


def raw_grid(name: str, titles: list[str], rows: Sequence[Sequence[Any]], params: Params) -> Any:
    table = Table.raw(titles, rows)
    data = [{"v": [plain(value) for value in row], "t": texts} for row, texts in zip(rows, table.cells, strict=True)]
    definitions = [
        _definition(f"c{index}", index, title, table.numeric[index], [texts[index] for texts in table.cells])
        | {"minWidth": len(title) * 8 + 40}
        for index, title in enumerate(titles)
    ]
    return _grid(name, data, definitions, params)


def _definition(name: str, index: int, title: str, numeric: bool, cells: list[str]) -> dict[str, Any]:
    longest = max(map(len, cells), default=0)
    header = max(map(len, re.split("[ -]", title)), default=0) * _HEADER_LETTER_PX + 26
    width = max(
        header, min(round(longest * (7.8 if numeric else 7 + 16 / (longest + 1))), 420) + 20 + 12 * (name in _RENDERERS)
    )
    width += 18 * (_RENDERERS.get(name) == "Mark")  # its sign, and bold letters
    elastic, least_px = _is_elastic(name, cells), {"label": 200, "job": 100, "source_file": 90}.get(name, 130)
    filled = 2 * sum(map(bool, cells)) >= len(cells)  # a column that is mostly blank gives way to the others
    return {
        "colId": name,
        "headerName": title,
        "field": f"{'v' if numeric else 't'}.{index}",
        "valueFormatter": {"function": f"params.data.t[{index}]"},
        "tooltipValueGetter": {"function": f"tooltip(params, {index})"},
        **({"type": "rightAligned", "sortingOrder": ["desc", "asc", None]} if numeric else {}),
        **({"flex": width if filled else 60, "minWidth": min(width, least_px)} if elastic else {"width": width}),
    }


def _grid(name: str, data: list[Record], definitions: list[dict[str, Any]], params: Params, **props: Any) -> Any:
    sorted_by, _, direction = params.get(f"sort-{name}", "").rpartition(":")
    for definition in definitions:
        if definition["colId"] == sorted_by and direction in ("asc", "desc"):
            definition["sort"] = direction
    if sum(each.get("width") or each["flex"] for each in definitions) < _SPARE_PX:
        for definition in definitions:  # nothing need be cut, so all columns share what is left over
            definition["flex"] = definition["minWidth"] = definition.get("width") or definition["flex"]
    elif not any("flex" in definition for definition in definitions):
        for definition in definitions:
            definition |= {"flex": definition["width"], "minWidth": definition["width"]}
    for definition in definitions:  # measuring a header is slow, so only those are measured that may wrap
        title_px = len(definition["headerName"]) * _HEADER_LETTER_PX + 16 + _SORT_ARROW_PX
        definition["autoHeaderHeight"] = title_px > (definition.get("minWidth") or definition["width"])
    searched = props.pop("searched", True)
    tall = len(data) > _TALL
    options = {
        "domLayout": "normal" if tall else "autoHeight",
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
        style={"height": _TALL * _ROW_PX if tall else None},
        className=f"grid grid-{name}",
        **props,
    )
