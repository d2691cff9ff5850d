"""What if: the step, were some findings followed and some rows to reach a speed of light."""

from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.dashboard import cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.present import advice, findings, step
from kperf.present.top import gain_columns
from kperf.queries import top, what_if
from kperf.queries.frames import Record
from kperf.wording import count, estimate


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    if scope.focus is None or ((rows := scope.focus.group("ranked")).empty and not scope.focus.regime.findings):
        return scope.page(ui.empty("Nothing to project", "No measurement here has a whole floor."))
    listed = scope.focus.regime.findings if scope.focus.regime.steps else []
    ticked = [str(each.position) for each in scope.ticked(params)]
    boxes = [
        dmc.Checkbox(
            label=html.Span(ui.prose(f"{findings.title(each)}: {estimate(each.gain_us)}")),
            value=str(each.position),
            mb=6,
        )
        for each in listed
    ]
    followed = dmc.CheckboxGroup(boxes, id="followed", value=ticked)
    target = ui.number(params, "sol", 80)
    keys = {id_: scope.keys[id_] for id_ in rows["id"].tolist()}
    wanted = set(params["rows"].split(",") if "rows" in params else list(keys.values())[:3]) - {""}
    chosen = [id_ for id_, key in keys.items() if wanted & {key, str(id_)}]
    lost = f"This address names {count(len(wanted) - len(chosen), 'row')} that the run no longer has here."
    marks = [{"value": value, "label": f"{value} %"} for value in (25, 50, 75, 100)]
    slider = dmc.Slider(
        id="target", value=target, min=1, max=100, marks=marks, thumbLabel="Target speed of light", mb=28, mr=18
    )
    table = grid(
        "what-if",
        scope.rows(rows),
        ["phase", "label", "shape", "impl", *gain_columns(rows)],
        params,
        ("label", to_measurement),
        options={"rowSelection": {"mode": "multiRow"}},
        searched=False,
        getRowId="'' + params.data.id",
        selectedRows={"ids": [str(id_) for id_ in chosen]},
    )
    outlook = _outlook(connection, scope.focus, chosen, target, ticked)
    return scope.page(
        *scope.narrowed(),
        *([ui.notice(lost, "warn")] if len(chosen) < len(wanted) else []),
        dcc.Store("what-if-scope", data=scope.params),
        ui.card("Target speed of light", slider, html.Div(outlook, id="outlook")),
        ui.card("Findings to apply", followed) if boxes else followed,
        ui.card("Rows to improve", table),
    )


def outlook_of(
    connection: Connection, params: ui.Params, selected: list[Record], target: float, ticked: list[str]
) -> Any:
    scope = scopes.resolve(connection, params)
    ids = [row["id"] for row in selected] if isinstance(selected, list) else list(map(int, selected["ids"]))
    return _outlook(connection, scope.focus, ids, target, ticked) if scope and scope.focus else None


def _outlook(connection: Connection, focus: top.Focus, ids: list[int], target: float, ticked: list[str]) -> Any:
    regime, rows = focus.regime, focus.rows.loc[focus.rows["id"].isin(ids), "id"].tolist()
    result = what_if.what_if(connection, regime, list(map(int, ticked)), rows, target)
    if not result:
        return ui.notice("These rows state no share of a regime's time, so their effect on a step is unknown.")
    assumptions = [ui.notice(text, "info") for text in advice.assumptions(result, regime)]
    if regime.timeline and regime.timeline.samples:
        bottlenecks = (ui.notice(text, "warn") for text in step.bottlenecks(focus.assessment))
        return [cards.replayed(result), *assumptions, *bottlenecks]
    figures = ui.stats(
        ("Speed-up at the target", f"{result.speedup:.2f}×", f"{count(len(rows), 'row')} at {target:g} % SOL"),
        ("Time saved", f"{100 * result.gain_us / result.step_us:.1f} %", "of the GPU's busy time"),
    )
    return [figures, *assumptions]
