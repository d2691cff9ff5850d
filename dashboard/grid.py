"""Tables, as AG Grids. Values sort as numbers and show as `kperf.present.columns` writes them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dash_ag_grid as dag

from kperf.dashboard.ui import Params, url
from kperf.present.columns import cells_by_column, column
from kperf.present.document import Table, plain
from kperf.queries.frames import Record
from kperf.roofline.floors import FLAGS

_RENDERERS = {"sol_pct": "Sol", "flags": "Flags", "lines": "Lines"}
_RENDERERS |= dict.fromkeys(("verdict", "ratio_band", "sol_band", "step", "section", "agrees"), "Mark")
_ELASTIC = ("label", "shape", "name", "note", "change", "warning", "floor_note", "workload")
_ROW_PX, _TALL = 34, 22
Link = Callable[[Record], str]


def to_measurement(row: Record) -> str:
    return url("/measurement", id=row["id"])


def grid(
    name: str,
    rows: Sequence[Record],
    columns: Iterable[str],
    params: Params,
    link: tuple[str, Link] | None = None,
    **props: Any,
) -> Any:
    """`link` names the column whose cells lead somewhere. A column that is blank throughout is left out."""
    texts = cells_by_column(rows, columns)
    # Long labels and shapes do not fit side by side at 1280 pixels, so the shape goes below.
    stacked = bool(link and link[0] == "label" and "shape" in texts and max(map(len, texts["label"]), default=0) > 24)
    below = texts.pop("shape") if stacked else None
    if stacked:
        props["options"] = props.get("options", {}) | {"rowHeight": 44}
    data = [
        {
            "below": below[index] if below else None,
            "id": row.get("id"),
            "v": [row[each] if column(each).numeric else None for each in texts],
            "t": [cells[index] for cells in texts.values()],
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
        definition = _definition(each, index, spec.title, spec.numeric, cells) | {"headerTooltip": spec.help or None}
        if renderer := "Link" if link and each == link[0] else _RENDERERS.get(each):
            definition["cellRenderer"] = renderer
        if each == "label" and stacked:
            definition["getQuickFilterText"] = {"function": "params.value + ' ' + params.data.below"}
        if each == "sol_pct":
            definition |= {"minWidth": 104, "width": 104}
        definitions.append(definition)
    return _grid(name, data, definitions, params, **props)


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
    header = max(map(len, re.split("[ -]", title)), default=0) * 7 + 26
    width = max(
        header, min(round(longest * (7.8 if numeric else 7 + 9 / (longest + 1))), 420) + 20 + 12 * (name in _RENDERERS)
    )
    elastic = name in _ELASTIC or longest > 40
    return {
        "colId": name,
        "headerName": title,
        "valueGetter": {"function": f"params.data.{'v' if numeric else 't'}[{index}]"},
        "valueFormatter": {"function": f"params.data.t[{index}]"},
        "tooltipValueGetter": {"function": f"tooltip(params, {index})"},
        **({"type": "rightAligned", "sortingOrder": ["desc", "asc", None]} if numeric else {}),
        **({"flex": width, "minWidth": min(width, 200 if name == "label" else 130)} if elastic else {"width": width}),
    }


def _grid(name: str, data: list[Record], definitions: list[dict[str, Any]], params: Params, **props: Any) -> Any:
    sorted_by, _, direction = params.get(f"sort-{name}", "").rpartition(":")
    for definition in definitions:
        if definition["colId"] == sorted_by and direction in ("asc", "desc"):
            definition["sort"] = direction
    if definitions and not any("flex" in definition for definition in definitions):
        for definition in definitions:
            definition |= {"flex": definition["width"], "minWidth": definition["width"]}
    searched = props.pop("searched", True)
    tall = len(data) > _TALL
    options = {
        "domLayout": "normal" if tall else "autoHeight",
        "rowHeight": _ROW_PX,
        "quickFilterText": params.get("q", "") * searched,
        "enableBrowserTooltips": True,
        "enableCellTextSelection": True,
        "ensureDomOrder": True,
        "animateRows": False,
        "context": {"name": name, "flags": FLAGS, "searched": searched},
        **props.pop("options", {}),
    }
    return dag.AgGrid(
        id={"grid": name},
        rowData=data,
        columnDefs=definitions,
        defaultColDef={"cellDataType": False, "wrapHeaderText": True, "autoHeaderHeight": True},
        dashGridOptions=options,
        eventListeners={"sortChanged": ["rememberSort(params)"]},
        style={"height": _TALL * _ROW_PX if tall else None},
        className=f"grid grid-{name}",
        **props,
    )
