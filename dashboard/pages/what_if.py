"""The What if page: the predicted step, with some findings applied and some rows tuned to a target SOL."""

from collections.abc import Sequence
from typing import Any

import dash_mantine_components as dmc
import pandas as pd
from dash import dcc, html

from kperf.dashboard import cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.present import advice, findings, step
from kperf.present.top import gain_columns
from kperf.queries import top, what_if
from kperf.queries.frames import Record
from kperf.records.runs import Finding
from kperf.wording import count, estimate

_DEFAULT_TARGET_SOL_PCT = 80
_DEFAULT_ROWS = 3  # are selected if the URL names none


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    focus = scope.focus
    if focus is None or (focus.group("ranked").empty and not focus.regime.findings):
        return scope.page(ui.empty("Nothing to predict", "No measurement here has a whole floor."))
    rows = focus.group("ranked")
    row_ids, missing = _selected_rows(scope, rows, params)
    target_sol_pct = ui.number(params, "sol", _DEFAULT_TARGET_SOL_PCT)
    positions = [finding.position for finding in scope.ticked(params)]
    prediction = _prediction(connection, focus, row_ids, target_sol_pct, positions)
    page = scope.narrowed()
    if missing > 0:
        page.append(ui.notice(f"This URL names {count(missing, 'row')} that the run no longer has here.", "warn"))
    return scope.page(
        *page,
        dcc.Store("what-if-scope", data=scope.as_drawn()),
        ui.card(
            "Target speed of light",
            _target_slider(target_sol_pct),
            html.Div(prediction, id="prediction"),
            aside="The SOL that the ticked rows are assumed to reach.",
        ),
        _findings_card(focus.regime.findings if focus.regime.steps else [], positions),
        ui.card("Rows to tune", _rows_grid(scope, rows, row_ids, params)),
    )


def update_prediction(
    connection: Connection,
    params: ui.Params,
    selected: list[Record] | dict[str, list[str]],
    target_sol_pct: float,
    ticked: list[str],
) -> Any:
    """Returns the prediction for the browser's controls. The grid reports only keys until its selection changes."""
    scope = scopes.resolve_again(connection, params, ticked)
    assert scope.focus
    keys = [row["key"] for row in selected] if isinstance(selected, list) else selected["ids"]
    row_ids, missing = _selected_rows(scope, scope.focus.group("ranked"), {"rows": ",".join(keys)})
    if missing > 0:
        return ui.notice(f"The run no longer has {missing} of the ticked rows. Reload the page.", "warn")
    return _prediction(connection, scope.focus, row_ids, target_sol_pct, list(map(int, ticked)))


def _selected_rows(scope: scopes.Scope, rows: pd.DataFrame, params: ui.Params) -> tuple[list[int], int]:
    """Returns the ids of the rows that the URL names by key or id, and the number of names that match no row."""
    row_ids = rows["id"].tolist()
    if "rows" not in params:
        return row_ids[:_DEFAULT_ROWS], 0
    names = set(params["rows"].split(",")) - {""}
    selected = [row_id for row_id in row_ids if names & {scope.keys[row_id], str(row_id)}]
    return selected, len(names) - len(selected)


def _findings_card(listed: Sequence[Finding], positions: list[int]) -> Any:
    checkboxes = []
    for finding in cards.with_alternatives_grouped(listed):
        label = f"{findings.title(finding)}: saves {estimate(finding.gain_us)}"
        if finding.pointless_after:
            label += f", as an alternative to finding {finding.pointless_after}"
        checkboxes.append(dmc.Checkbox(label=html.Span(ui.prose(label)), value=str(finding.position), mb=6))
    group = dmc.CheckboxGroup(checkboxes, id="applied", value=list(map(str, positions)))
    return ui.card("Findings to apply", group) if checkboxes else group  # the callbacks need it even if it is empty


def _target_slider(target_sol_pct: float) -> Any:
    marks = [{"value": sol_pct, "label": f"{sol_pct} %"} for sol_pct in (25, 50, 75, 100)]
    return dmc.Slider(
        id="target", value=target_sol_pct, min=1, max=100, marks=marks, thumbLabel="Target speed of light", mb=28, mr=18
    )


def _rows_grid(scope: scopes.Scope, rows: pd.DataFrame, selected_ids: list[int], params: ui.Params) -> Any:
    return grid(
        "what-if",
        scope.rows(rows),
        ["phase", "label", "shape", "impl", *gain_columns(rows)],
        params,
        ("label", to_measurement),
        options={"rowSelection": {"mode": "multiRow"}},
        searched=False,
        getRowId="params.data.key",
        selectedRows={"ids": [scope.keys[row_id] for row_id in selected_ids]},
    )


def _prediction(
    connection: Connection, focus: top.Focus, row_ids: list[int], target_sol_pct: float, positions: list[int]
) -> Any:
    regime = focus.regime
    result = what_if.what_if(connection, regime, positions, row_ids, target_sol_pct)
    if not result:
        return ui.notice("These rows state no share of a regime's time, so their effect on a step is unknown.")
    assumptions = [ui.notice(text) for text in advice.assumptions(result, regime)]
    tuned = f"{count(len(row_ids), 'row')} at {target_sol_pct:g} % SOL"
    if regime.timeline and regime.timeline.samples:
        bottlenecks = [ui.notice(f"As traced: {text}", "warn") for text in step.bottlenecks(focus.assessment)]
        scenario = f"with {count(len(positions), 'finding')} and {tuned}"
        return [cards.replayed_stats(result, scenario), *assumptions, *bottlenecks]
    stats = ui.stats(
        ("Speed-up at the target", f"{result.speedup:.2f}×", tuned),
        ("Time saved", f"{100 * result.gain_us / result.step_us:.1f} %", "of the GPU's busy time"),
    )
    return [stats, *assumptions]
