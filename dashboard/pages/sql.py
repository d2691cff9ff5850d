"""The SQL page: a read-only console, with the schema and examples."""

from decimal import Decimal
from functools import partial
from typing import Any

import dash_mantine_components as dmc
from dash import html

from kperf.dashboard import grid_filters, ui
from kperf.dashboard.grid import raw_grid
from kperf.db import readonly
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.parsing import files
from kperf.present.document import raw_text
from kperf.queries import inventory
from kperf.wording import count

_TIMEOUT_S = 5
_MAX_ROWS = 2000


def run(connection: Connection, query: str) -> readonly.Result:
    return readonly.execute(connection, query, _TIMEOUT_S, _MAX_ROWS)


def as_shown(result: readonly.Result, params: ui.Params) -> list[Any]:
    """Returns the rows in the order of the grid, whose columns are named c0, c1 and so on."""
    indices = {f"c{index}": index for index in range(len(result.columns))}
    rows = list(result.rows)
    for key, direction in reversed(grid_filters.sort_order("result", indices, params)):  # each sort is stable
        rows.sort(key=partial(_sort_key, indices[key]), reverse=direction == "desc")
    return rows


def _sort_key(index: int, row: Any) -> tuple[bool, float, str]:
    is_number = isinstance(row[index], int | float | Decimal)
    return row[index] is not None, row[index] if is_number else 0, "" if is_number else raw_text(row[index])


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    examples = {title: text.strip() for title, text in files.read_toml(files.DATA / "queries.toml").items()}
    query = params.get("query") or next(iter(examples.values()))
    views = [
        html.Details([html.Summary(name), html.P(", ".join(columns), className="hint")])
        for name, columns in inventory.views(connection).items()
    ]
    editor = dmc.Textarea(
        name="query", value=query, autosize=True, minRows=4, className="sql", **{"aria-label": "Query"}
    )
    limits = (
        f"Read-only; at most {_TIMEOUT_S} s and {_MAX_ROWS:,} rows. "
        "Ctrl+Enter runs it. `kperf sql` has no limit on rows."
    )
    console = [
        ui.card("Query", ui.form("/sql", editor, button="Run", kind="console"), note=limits),
        ui.card("Views", ui.row(*views, kind="views")),
    ]
    links = html.Ul([html.Li(ui.link(title, "/sql", query=text)) for title, text in examples.items()])
    above = ui.row(html.Div(console), ui.card("Examples", links), kind="with-side")
    return ui.Page([above, _result(connection, query, params)])


def _result(connection: Connection, query: str, params: ui.Params) -> Any:
    try:
        result = run(connection, query)
    except KperfError as error:
        return ui.notice(str(error), "bad")
    title = f"The first {_MAX_ROWS:,} rows" if result.truncated else count(len(result.rows), "row")
    table = raw_grid("result", result.columns, result.rows, params)
    for column in table.columnDefs:  # any part of a text may be what was asked for, so a wide result scrolls
        column["minWidth"] = max(column["minWidth"], column.get("flex", 0))
    return ui.card(title, table, aside=ui.download("query.csv", params, query=query))
