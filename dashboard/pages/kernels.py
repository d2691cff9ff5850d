"""Kernels: where the step goes, the most to recover, and the plan and outside tables."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from kperf.analysis.assessment import Verdict
from kperf.dashboard import cards, grid_filters, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.grid import counted, grid, to_measurement
from kperf.db.store import Connection
from kperf.present import advice, top
from kperf.present import kernels as present
from kperf.queries.frames import Record
from kperf.queries.top import across
from kperf.roofline.floors import FLAGS, RECOVERABLE

_LINK = ("label", to_measurement)
_TOP_ROWS = 5


def _filtered(rows: pd.DataFrame, params: ui.Params) -> pd.DataFrame:
    if bound := params.get("bound"):
        rows = rows[rows["bound"] == bound]
    return rows[rows["flags"].str.contains(flag, regex=False)] if (flag := params.get("flag")) and len(rows) else rows


def tables(scope: scopes.Scope, params: ui.Params) -> Iterator[tuple[str | None, list[Record], list[str]]]:
    """Each section with its rows and columns."""
    for section, rows in present.sections(scope.selection):
        rows = _filtered(rows, params)
        columns = [*present.varying(rows, "regime"), *(name for name in present.table_columns(rows) if name != "id")]
        yield section, scope.rows(rows), columns


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    selection = scope.selection
    filters = {key: params.get(key) or None for key in ("bound", "flag")}
    page = _answer(connection, scope, params)
    page.append(
        ui.row(
            ui.search(params, "label, shape, kernel, flag…"),
            ui.picker(
                "bound", "Bound", filters["bound"], ["memory", "compute", "link", "latency"], width=150, unset="any"
            ),
            ui.picker("flag", "Flag", filters["flag"], FLAGS, width=170, unset="any"),
            ui.download("kernels.csv", params, **scope.params, **filters),
        )
    )
    for section, rows, columns in tables(scope, params):
        name = section or "kernels"
        table = grid(name, rows, columns, params, _LINK) if rows else ui.hint("None.")
        number = counted(name, len(grid_filters.as_shown(name, rows, columns, params)), len(rows))
        note = None if selection.plan else present.NO_PLAN_HINT
        page.append(ui.card(present.SECTIONS[section], table, aside=number, note=note))
    if selection.unmeasured:
        names = [{"name": name} for name in selection.unmeasured]
        page.append(
            ui.card(
                "Kernels of this plan with no measurement here",
                grid("unmeasured", names, ["name"], params, searched=False),
            )
        )
    if legend := present.legend(selection.rows):
        page.append(ui.card("Flags and unknowns", *map(ui.hint, legend)))
    return scope.page(*page)


def _answer(connection: Connection, scope: scopes.Scope, params: ui.Params) -> list[Any]:
    focus = scope.focus
    if focus is None:
        return []
    shown = [cards.step_card(focus, line)] if (line := focus.regime.timeline) else []
    if focus.assessment.verdict is Verdict.FINDINGS:
        first = advice.ending(focus.assessment)[0]
        shown.insert(0, ui.notice(str(first), link=ui.link("All findings", "/overview", **scope.params)))
    if shown and (part := scope.part()):
        shown.insert(0, ui.hint(f"For the largest part of what is chosen: {part}."))
    focus = across(connection, focus, scope.selection.rows)
    places = present.varying(focus.rows, "regime", "model", "process", "device")
    names = [*places, "label", "shape", "impl", *present.varying(focus.rows, "section")]
    ranked, unranked = [], []
    if len(best := focus.worthwhile().head(_TOP_ROWS)):
        table = grid(
            "top", scope.rows(best), [*names, *top.gain_columns(best), "remedy"], params, _LINK, searched=False
        )
        what_if = ui.link("What would that save?", "/what-if", **scope.params)
        ranked = [ui.card("Most to recover", table, aside=what_if, note=RECOVERABLE)]
    if len(apart := focus.unranked().head(_TOP_ROWS)):
        columns = [*names, "time_us", *present.known(apart, "own_step_us"), *present.share_column(apart), "floor_note"]
        table = grid("apart", scope.rows(apart), columns, params, _LINK, searched=False)
        unranked = [ui.card("Large rows without a whole floor", table, note=top.blind_spot(focus.assessment))]
    return shown + (unranked + ranked if top.blind_spot(focus.assessment) else ranked + unranked)
