"""The Kernels page: the rows with the most recoverable time, and the tables inside and outside the plan."""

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
from kperf.queries.top import Focus, across
from kperf.roofline.floors import FLAGS, RECOVERABLE

_LINK = ("label", to_measurement)
_TOP_ROWS = 5
_BOUNDS = ("memory", "compute", "link", "latency")
_BEATS_EXPECTED = "it beats its expected time, so what it could recover is unknown"
_ORDER = "Rows with a finding come first, in the order of the overview."


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    selection = scope.selection
    page = []
    if scope.run["series"] and scope.run["commit_sha"]:
        link = ui.link("Did it regress?", "/check", commit=scope.run["commit_sha"])
        page.append(ui.notice(f"This run is part of the series {scope.run['series']}.", link=link))
    if scope.focus:
        page += _summary(scope, scope.focus)
        page += _ranking_cards(scope, across(connection, scope.focus, selection.rows), params)
    page.append(_controls(scope, params))
    for section, rows, columns in tables(scope, params):
        name = section or "kernels"
        table = grid(name, rows, columns, params, _LINK) if rows else ui.hint("None.")
        row_count = counted(name, len(grid_filters.as_shown(name, rows, columns, params)), len(rows))
        note = None if selection.plan else present.NO_PLAN_HINT
        page.append(ui.card(present.SECTIONS[section], table, aside=row_count, note=note))
    if selection.unmeasured:
        unmeasured = [{"name": name} for name in selection.unmeasured]
        table = grid("unmeasured", unmeasured, ["name"], params, searched=False)
        page.append(ui.card("Kernels of this plan with no measurement here", table))
    if legend := present.legend(selection.rows):
        page.append(ui.card("Flags and unknowns", *map(ui.hint, legend)))
    return scope.page(*page)


def tables(scope: scopes.Scope, params: ui.Params) -> Iterator[tuple[str | None, list[Record], list[str]]]:
    """Yields each section of the plan, with its filtered rows and its columns."""
    for section, all_rows in present.sections(scope.selection):
        rows = _filtered(all_rows, params)
        columns = [*present.varying(rows, "regime"), *(name for name in present.table_columns(rows) if name != "id")]
        yield section, scope.rows(rows), columns


def _filtered(rows: pd.DataFrame, params: ui.Params) -> pd.DataFrame:
    if bound := params.get("bound"):
        rows = rows[rows["bound"] == bound]
    if (flag := params.get("flag")) and len(rows):
        rows = rows[rows["flags"].str.contains(flag, regex=False)]
    return rows


def _controls(scope: scopes.Scope, params: ui.Params) -> Any:
    bound = params.get("bound") or None
    flag = params.get("flag") or None
    return ui.row(
        ui.search(params, "label, shape, kernel, flag…"),
        ui.picker("bound", "Bound", bound, _BOUNDS, width=150, unset="any"),
        ui.picker("flag", "Flag", flag, FLAGS, width=170, unset="any"),
        ui.download("kernels.csv", params, **scope.params, bound=bound, flag=flag),
    )


def _summary(scope: scopes.Scope, focus: Focus) -> list[Any]:
    """Returns the first finding and the step's breakdown, for the regime in focus."""
    summary = []
    if focus.assessment.verdict is Verdict.FINDINGS:
        first_finding = advice.ending(focus.assessment)[0]
        summary.append(ui.notice(first_finding, link=ui.link("All findings", "/overview", **scope.params)))
    if line := focus.regime.timeline:
        summary.append(cards.step_card(focus, line))
    if summary and (part := scope.part()):
        summary.insert(0, ui.hint(f"For the largest part of the selection: {part}."))
    return summary


def _ranking_cards(scope: scopes.Scope, focus: Focus, params: ui.Params) -> list[Any]:
    """Returns the top rows with and without a whole floor. The latter come first if they are most of the time."""
    places = present.varying(focus.rows, "regime", "model", "process", "device")
    name_columns = [*places, "label", "shape", "impl", *present.varying(focus.rows, "section")]
    blind_spot = top.blind_spot(focus.assessment)

    ranked_cards = []
    best = focus.worthwhile().head(_TOP_ROWS)
    if len(best):
        finding_column = present.known(best, "finding")
        columns = [*name_columns, *top.gain_columns(best), "remedy", *finding_column]
        table = grid("top", scope.rows(best), columns, params, _LINK, searched=False)
        link = ui.link("What would that save?", "/what-if", **scope.params)
        note = f"{_ORDER} {RECOVERABLE}" if finding_column else RECOVERABLE
        ranked_cards.append(ui.card("Most to recover", table, aside=link, note=note))

    unranked_cards = []
    unranked = focus.unranked().head(_TOP_ROWS)
    if len(unranked):
        why = unranked["floor_note"].mask(unranked["group"] == "beats_expected", _BEATS_EXPECTED)
        unranked = unranked.assign(floor_note=why)
        time_columns = ["time_us", *present.known(unranked, "own_step_us"), *present.share_column(unranked)]
        columns = [*name_columns, *time_columns, "floor_note"]
        table = grid("apart", scope.rows(unranked), columns, params, _LINK, searched=False)
        unranked_cards.append(ui.card("Large rows that cannot be ranked", table, note=blind_spot))

    return unranked_cards + ranked_cards if blind_spot else ranked_cards + unranked_cards
