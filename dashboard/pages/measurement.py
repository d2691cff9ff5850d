"""The page of one measurement: why it is slow, how its floor is derived, and its kernels, history and source."""

from typing import Any

import pandas as pd
from dash import dcc, html

from kperf.compare import history
from kperf.compare.run_comparison import COMMIT
from kperf.dashboard import change_cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.figures import history as history_figure
from kperf.dashboard.figures import spread
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import explanation, launches
from kperf.present.columns import cell
from kperf.queries import provenance
from kperf.queries.frames import Record, records
from kperf.records import names
from kperf.roofline.floors import RECOVERABLE
from kperf.wording import count, duration

_MAX_ID_DIGITS = 18  # a longer id could overflow the database's integers
_CEILING_COLUMNS = ("ceiling", "value", "unit", "origin", "datasheet", "note")


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    row_id = _row_id(connection, params)
    if row_id is None:
        run = params.get("run", "")
        gone = f"Run {run} no longer has this measurement. It was removed, or read again with other names or shapes."
        return ui.Page(ui.notice(gone, "warn", ui.link("Its kernels", "/", run=run)))
    explained = provenance.explain(connection, row_id)
    row = explained.row
    scope = scopes.of_measurement(connection, row)
    points = records(provenance.with_keys(connection, history.of_measurement(connection, row)))
    page = [
        _heading(row, scope),
        _summary_card(row, explained.record.peak_pct),
        _cause_card(explained),
        _same_commit_card(connection, row, points),
        ui.row(
            ui.card("The floor", html.Pre(explanation.working(explained)), note=RECOVERABLE),
            ui.card("Time per call", ui.plot("spread", spread.figure(row)), note=explanation.timing(row)),
            kind="pair",
        ),
        _ceilings_card(explained, params),
        _kernels_card(explained.kernels),
        _history_card(row, points),
        _source_card(row),
    ]
    pinned = {"id": str(row_id), "run": row["run"], "row": provenance.row_keys(connection, row["run_id"])[row_id]}
    return ui.Page(page, pinned, scope)


def _row_id(connection: Connection, params: ui.Params) -> int | None:
    """Returns the current id of the row that the URL names, or None if its run no longer has that row."""
    typed_id = params.get("id", "")
    if not typed_id.isdecimal() or len(typed_id) > _MAX_ID_DIGITS:
        raise KperfError("The URL names no measurement; open one from the Kernels page.")
    if not params.get("row"):
        return int(typed_id)
    return provenance.find(connection, int(typed_id), params.get("run", ""), params["row"])


def _heading(row: Record, scope: ui.Params) -> Any:
    context = " · ".join(filter(None, (row["regime"], row["phase"], row["impl"], row["hardware"], row["model"])))
    run_link = ui.link(row["run"], "/" if row["total_us"] is None else "/overview", **scope)
    subtitle = html.P([run_link, f" · {context}"], className="hint")
    return html.Div([html.H1(row["label"]), html.Code(row["shape"]), subtitle], className="title")


def _summary_card(row: Record, peak_pct: float | None) -> Any:
    def formatted(column: str) -> str:
        if row[column] is None:
            return "unknown"
        return duration(row[column]) if column.endswith("_us") else f"{cell(column, row[column])} %"

    recoverable_basis = "per call"
    if row["recoverable_step_us"] is not None:
        recoverable_basis += f"; {formatted('recoverable_step_us')} per step"
    if row["share_pct"] is None:
        share = ("Share", formatted("traced_share_pct"), "of its regime's traced time")
    else:
        share = ("Share", formatted("share_pct"), "of its regime's own time")
    efficiency = ("Speed of light", formatted("sol_pct"), f"{row['bound']}-bound" if row["bound"] else "")
    if row["sol_pct"] is None and peak_pct is not None:
        efficiency = ("Bandwidth used", f"{cell('sol_pct', peak_pct)} %", "its speed of light is unknown")
    expected = []
    if row["expected_us"] is not None:
        expected = [("Expected", formatted("expected_us"), f"if {row['expected_note']}")]
    stats = ui.stats(
        ("Time", formatted("time_us"), f"own time {formatted('own_us')}"),
        ("Floor", formatted("floor_us"), f"{row['roof']} roof" if row["roof"] else ""),
        efficiency,
        *expected,
        ("Recoverable", formatted("recoverable_us"), recoverable_basis),
        share,
    )
    warnings = explanation.flag_meanings(row)
    if not row["is_current"]:
        warnings.append("This is an earlier version of the run.")
    return ui.card(None, stats, *(ui.notice(text, "warn") for text in warnings))


def _cause_card(explained: provenance.Explanation) -> Any:
    sections = explanation.why(explained)
    if not sections:
        return None
    paragraphs: list[Any] = []
    if "Cause" in sections:
        headline, *details = sections["Cause"]
        paragraphs = [html.P(html.Strong(ui.prose(headline))), *(html.P(ui.prose(text)) for text in details)]
        if line := explanation.line_at_fault(explained):
            paragraphs.insert(1, html.Pre(line, id="line-at-fault"))
    gauges_by_section = {
        "Launch": launches.launch_gauges(explained.record),
        "Traffic": launches.traffic_gauges(explained.record),
    }
    columns = [
        html.Div([html.H3(title), html.P(ui.prose(" ".join(sections[title]))), ui.meters(map(_meter, gauges))])
        for title, gauges in gauges_by_section.items()
        if title in sections
    ]
    return ui.card("Why it takes this long", *paragraphs, ui.row(*columns, kind="why"))


def _meter(gauge: launches.Gauge) -> ui.Meter:
    return gauge.name, [ui.bar(1, 1, "whole"), ui.bar(min(gauge.value, gauge.most), gauge.most)], gauge.text


def _same_commit_card(connection: Connection, row: Record, points: list[Record]) -> Any:
    """Returns the times of this measurement in all runs of its commit."""
    commits = [point["commit_sha"] for point in points]
    is_only_run = len(points) == 1 and points[0]["runs"] == 1
    if not row["commit_sha"] or row["commit_sha"] not in commits or is_only_run:
        return None
    index = commits.index(row["commit_sha"])
    runs = []
    for sibling in records(provenance.with_keys(connection, pd.DataFrame(points[index]["siblings"]))):
        is_shown = sibling["id"] == row["id"]
        name = html.B(sibling["run"]) if is_shown else dcc.Link(sibling["run"], href=to_measurement(sibling))
        runs.append(html.Span([name, f" {duration(sibling['time_us'])}"]))
    link = None
    if index > 0:
        base = _comparison_side(points[index - 1])
        link = ui.link("Compare with the commit before", "/compare", base=base, new=_comparison_side(points[index]))
    title = f"Runs of commit {cell('commit_sha', row['commit_sha'])}"
    return ui.card(title, html.Div(runs, className="key"), aside=link)


def _comparison_side(point: Record) -> str:
    """Returns the name under which the Compare page finds a point of a history."""
    return f"{COMMIT}{point['commit_sha']}" if point["commit_sha"] else str(point["run"])


def _ceilings_card(explained: provenance.Explanation, params: ui.Params) -> Any:
    ceilings = explanation.used_ceilings(explained)
    if not ceilings:
        return None
    return ui.card(f"Ceilings of {explained.row['hardware']}", grid("ceilings", ceilings, _CEILING_COLUMNS, params))


def _kernels_card(kernels: pd.DataFrame) -> Any:
    if kernels.empty:
        return None
    captions = names.captions(kernels["name"])
    entries = []
    for kernel in records(kernels):
        summary: list[Any] = [html.B(captions[kernel["name"]])]
        if kernel["launches"] and kernel["total_us"]:
            summary.append(f" · {count(kernel['launches'], 'launch')}, {duration(kernel['total_us'])}")
        entries.append(html.Details([html.Summary(summary), html.Pre(kernel["name"])]))
    return ui.card("Kernels", *entries, note="Open one for its full name.")


def _history_card(row: Record, points: list[Record]) -> Any:
    if len(points) < 2:
        return None
    plot = ui.plot("history", history_figure.figure(points))
    link = ui.link("All its series", "/history", label=row["label"])
    return ui.card("History", plot, *change_cards.steps_of_a_history(points), aside=link)


def _source_card(row: Record) -> Any:
    link = None
    if row["source_url"]:
        link = html.A("Open these lines ↗", href=row["source_url"], target="_blank", rel="noreferrer")
    paragraphs = map(html.P, explanation.source(row))
    return ui.card("Source", *paragraphs, html.Pre(explanation.numbered_text(row)), aside=link)
