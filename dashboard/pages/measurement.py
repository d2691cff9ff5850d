"""One measurement: its floor worked out, its times, kernels, history and source."""

from typing import Any

from dash import html

from kperf.compare import history
from kperf.dashboard import cards, change_cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.figures import history as history_figure
from kperf.dashboard.figures import spread
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import explanation, launches
from kperf.present.columns import cell
from kperf.queries import provenance
from kperf.queries.frames import Record, records
from kperf.records import names
from kperf.roofline.floors import RECOVERABLE
from kperf.wording import duration


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    if not params.get("id", "").isdecimal() or len(params["id"]) > 18:
        raise KperfError("The address names no measurement; open one from the Kernels page.")
    id_, name = int(params["id"]), params.get("run", "")
    if params.get("row") and not (id_ := provenance.find(connection, id_, name, params["row"]) or 0):
        gone = f"Run {name} no longer has this measurement. It was removed, or read again with other names or shapes."
        return ui.Page(ui.notice(gone, "warn", ui.link("Its kernels", "/", run=name)))
    found = provenance.explain(connection, id_)
    row = found.row
    where = " · ".join(filter(None, (row["regime"], row["phase"], row["impl"], row["hardware"], row["model"])))
    scope = scopes.of_measurement(connection, row)
    run = ui.link(row["run"], "/" if row["total_us"] is None else "/overview", **scope)
    warnings = explanation.flag_meanings(row) + (
        [] if row["is_current"] else ["This is an earlier version of the run."]
    )
    page = [
        html.Div(
            [html.H1(row["label"]), html.Code(row["shape"]), html.P([run, f" · {where}"], className="hint")],
            className="title",
        ),
        ui.card(None, _figures(row), *(ui.notice(text, "warn") for text in warnings)),
        _why(found),
        ui.row(
            ui.card("The floor", html.Pre(explanation.working(found)), note=RECOVERABLE),
            ui.card("Times of a call", ui.plot("spread", spread.figure(row)), note=explanation.timing(row)),
            kind="pair",
        ),
    ]
    if ceilings := explanation.used_ceilings(found):
        columns = ["ceiling", "value", "unit", "origin", "datasheet", "note"]
        page.append(ui.card(f"Ceilings of {row['hardware']}", grid("ceilings", ceilings, columns, params)))
    if len(found.kernels):
        captions = names.captions(found.kernels["name"])
        kernels = [
            html.Details([html.Summary([html.B(captions[k["name"]]), _launches(k)]), html.Pre(k["name"])])
            for k in records(found.kernels)
        ]
        page.append(ui.card("Kernels", *kernels, note="Open one for its full name."))
    points = records(history.of_measurement(connection, row))
    if len(points) > 1:
        everything = ui.link("All its series", "/history", label=row["label"])
        plot = ui.plot("history", history_figure.figure(points))
        page.append(ui.card("History", plot, *change_cards.steps_of_a_history(points), aside=everything))
    page[3:3] = _siblings(row, points)
    link = (
        html.A("Open these lines ↗", href=row["source_url"], target="_blank", rel="noreferrer")
        if row["source_url"]
        else None
    )
    page.append(
        ui.card("Source", *map(html.P, explanation.source(row)), html.Pre(explanation.numbered_text(row)), aside=link)
    )
    pinned = {"id": str(id_), "run": row["run"], "row": provenance.row_keys(connection, row["run_id"])[id_]}
    return ui.Page(page, pinned, scope)


def _siblings(row: Record, points: list[Record]) -> list[Any]:
    """The same measurement in the other runs of its commit."""
    place = next((place for place, point in enumerate(points) if point["commit_sha"] == row["commit_sha"]), None)
    if place is None or not row["commit_sha"] or (len(points) == 1 and points[0]["runs"] == 1):
        return []
    runs = [
        html.Span(
            [
                html.B(each["run"]) if each["id"] == row["id"] else ui.link(each["run"], "/measurement", id=each["id"]),
                f" {duration(each['time_us'])}",
            ]
        )
        for each in points[place]["siblings"]
    ]
    before = cards.across(points[place - 1], points[place], "Compare with the commit before") if place else None
    return [
        ui.card(
            f"Runs of commit {cell('commit_sha', row['commit_sha'])}", html.Div(runs, className="key"), aside=before
        )
    ]


def _launches(kernel: Record) -> str:
    return (
        f" · {kernel['launches']:,} launches, {duration(kernel['total_us'])}"
        if kernel["launches"] and kernel["total_us"]
        else ""
    )


def _figures(row: Record) -> Any:
    def shown(name: str) -> str:
        if row[name] is None:
            return "unknown"
        return duration(row[name]) if name.endswith("_us") else f"{cell(name, row[name])} %"

    share = "share_pct" if row["share_pct"] is not None else "traced_share_pct"
    per_step = (
        "per call" if row["recoverable_step_us"] is None else f"per call; {shown('recoverable_step_us')} per step"
    )
    return ui.stats(
        ("Time", shown("time_us"), f"own time {shown('own_us')}"),
        ("Floor", shown("floor_us"), f"{row['roof']} roof" if row["roof"] else ""),
        ("Speed of light", shown("sol_pct"), f"{row['bound']}-bound" if row["bound"] else ""),
        ("Recoverable", shown("recoverable_us"), per_step),
        ("Share", shown(share), f"of its regime's {'own' if share == 'share_pct' else 'traced'} time"),
    )


def _why(found: provenance.Explanation) -> Any:
    if not (why := explanation.why(found)):
        return None
    cause = [html.P(ui.prose(text)) for text in why.get("Cause", [])]
    cause[:1] = [html.P(html.Strong(ui.prose(text))) for text in why.get("Cause", [])[:1]]
    gauges = {"Launch": launches.launch_gauges(found.record), "Traffic": launches.traffic_gauges(found.record)}
    parts = [
        html.Div([html.H3(title), html.P(" ".join(why[title])), ui.meters(map(_meter, own))])
        for title, own in gauges.items()
        if title in why
    ]
    return ui.card("Why it takes this long", *cause, ui.row(*parts, kind="why"))


def _meter(gauge: launches.Gauge) -> tuple[str, list[Any], str]:
    return gauge.name, [ui.bar(1, 1, "whole"), ui.bar(min(gauge.value, gauge.most), gauge.most)], gauge.text
