"""Experiments: what was tried and decided, with each paired process drawn."""

from typing import Any

from dash import html

from kperf.dashboard import change_cards, ui
from kperf.dashboard.figures import gains, paired
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.present import changes
from kperf.queries import experiments
from kperf.queries.frames import records


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    words = params.get("words", "")
    listed = records(experiments.search(connection, words))
    if not listed and not words:
        hint = "Ingest an A/B record with `kperf ingest`, or keep a comparison with `kperf compare --save NAME`."
        return ui.Page(ui.empty("No experiments yet", hint))
    search = ui.form(
        "/experiments",
        ui.field("words", "Was it tried before?", words, 360, placeholder="words in a record"),
        button="Search",
    )
    if not listed:
        return ui.Page([search, ui.empty("No experiment mentions all of those words")])
    link = ("experiment", lambda row: ui.url("/experiments", name=row["experiment"], words=words or None))
    table = grid(
        "experiments", listed[::-1], [name for name in changes.EXPERIMENT_COLUMNS if name != "match"], params, link
    )
    detail = experiments.detail(
        connection, params.get("name") or listed[-1]["experiment"], *ui.whole_numbers(params, "version")[:1]
    )
    found = [
        html.P([html.B(row["experiment"]), f" {row['match']}"], className="hint")
        for row in listed[::-1][:20]
        if row["match"]
    ]
    page = [search, ui.card("Experiments", table, *found), *_detail(detail, params)]
    return ui.Page(page, {"name": detail.about["experiment"]})


def _detail(detail: experiments.Detail, params: ui.Params) -> list[Any]:
    warnings = [ui.notice(text, "warn") for text in (*changes.warnings(detail.about), *detail.remarks)]
    shown = [ui.card(detail.about["experiment"], ui.facts(changes.about(detail)), *warnings)]
    if detail.judged is not None:
        return [*shown, *change_cards.judged(detail.judged, detail.judged["threshold_pct"].min(), params, None)]
    if rows := changes.gain_rows(detail.changes):
        listed = grid("gains", rows, rows[0], params)
        listed.defaultColDef["sortable"] = False  # its figures are words, which would sort wrongly
        plot = ui.plot("gains", gains.figure(detail.changes))
        shown.append(ui.card(changes.GAINS_TITLE, plot, listed, note=changes.READING_GAINS))
    screens = detail.cells.groupby(["screen", "reference"], sort=False, dropna=False)
    for index, ((screen, reference), cells) in enumerate(screens):
        figure = paired.figure(records(cells), records(experiments.paired_changes(cells)))
        table = html.Details(
            [html.Summary("Cells"), grid(f"cells-{index}", records(cells), changes.cell_columns(cells), params)],
            open=index == 0,
        )
        shown.append(ui.card(changes.screen_title(screen, reference), ui.plot(f"screen-{index}", figure), table))
    if len(detail.hashes):
        shown.append(
            ui.card("Source and log hashes", grid("hashes", records(detail.hashes), detail.hashes.columns, params))
        )
    return shown
