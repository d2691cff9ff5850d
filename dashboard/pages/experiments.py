"""The Experiments page: what was tried and decided, with a point for each paired process."""

from typing import Any

from dash import html

from kperf.dashboard import change_cards, ui
from kperf.dashboard.figures import gains, paired
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.present import experiments as present
from kperf.queries import experiments
from kperf.queries.frames import records

_MAX_EXCERPTS = 20
_USUAL_MIN_CHANGES_PCT = (0, 0.5, 1, 2, 5, 10)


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
    newest_first = listed[::-1]
    columns = [name for name in present.EXPERIMENT_COLUMNS if name != "match"]
    table = grid("experiments", newest_first, columns, params, link)
    name = params.get("name") or newest_first[0]["experiment"]
    detail = experiments.detail(
        connection,
        name,
        *ui.whole_numbers(params, "version")[:1],
        min_change_pct=ui.number(params, "min_change", experiments.MIN_CHANGE_PCT),
        reference=params.get("reference") or None,
    )
    excerpts = [
        html.P([html.B(row["experiment"]), f" {row['match']}"], className="hint")
        for row in newest_first[:_MAX_EXCERPTS]
        if row["match"]
    ]
    page = [search, ui.card("Experiments", table, *excerpts), *_detail(detail, params)]
    return ui.Page(page, {"name": detail.about["experiment"]})


def _detail(detail: experiments.Detail, params: ui.Params) -> list[Any]:
    warnings = [ui.notice(text, "warn") for text in (*present.warnings(detail.about), *detail.remarks)]
    facts = ui.facts((title, ui.prose(text)) for title, text in present.about(detail))
    verdicts = [change_cards.verdict(*verdict) for verdict in present.verdicts(detail.results)]
    terms = _terms(detail.results, params) if verdicts else None
    cards = [ui.card(detail.about["experiment"], *verdicts, terms, facts, *warnings)]
    if detail.judged is not None:
        return [
            *cards,
            *change_cards.comparison_rows(detail.judged, detail.judged["threshold_pct"].min(), params, None),
        ]
    if rows := present.gain_rows(detail.changes):
        gains_grid = grid("gains", rows, rows[0], params)
        gains_grid.defaultColDef["sortable"] = False  # its figures are formatted text, which would sort wrongly
        plot = ui.plot("gains", gains.figure(detail.changes))
        cards.append(ui.card(present.GAINS_TITLE, plot, gains_grid, note=present.READING_GAINS))
    if patch := detail.texts.get("patch"):
        cards.append(ui.card("The patch", html.Pre(patch, id="patch")))
    screens = detail.results.cells.groupby(["screen", "reference"], sort=False, dropna=False)
    for index, ((screen, reference), cells) in enumerate(screens):
        figure = paired.figure(records(cells), records(experiments.paired_changes(cells)))
        table = html.Details(
            [html.Summary("Cells"), grid(f"cells-{index}", records(cells), present.cell_columns(cells), params)],
            open=index == 0,
        )
        cards.append(ui.card(present.screen_title(screen, reference), ui.plot(f"screen-{index}", figure), table))
    if len(detail.hashes):
        cards.append(
            ui.card("Source and log hashes", grid("hashes", records(detail.hashes), detail.hashes.columns, params))
        )
    return cards


def _terms(results: experiments.Results, params: ui.Params) -> Any:
    """Returns the pickers that correspond to --reference and --min-change."""
    chosen_pct = results.min_change_pct
    changes_pct = [f"{change_pct:g}" for change_pct in sorted({*_USUAL_MIN_CHANGES_PCT, chosen_pct})]
    return ui.row(
        ui.picker("reference", "Reference arm", params.get("reference"), results.cells["arm"], unset="as recorded"),
        ui.picker("min_change", "Minimum change, %", f"{chosen_pct:g}", changes_pct, width=150),
    )
