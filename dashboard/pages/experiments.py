"""The Experiments page: what was tried and decided, with a point for each paired process."""

from typing import Any

from dash import html

from kperf.dashboard import change_cards, ui
from kperf.dashboard.figures import gains, paired
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import experiments as present
from kperf.queries import experiments
from kperf.queries.frames import Record, records

_MAX_EXCERPTS = 20
_MAX_NOTICES = 3  # of one kind; the others are folded
_DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}  # CSS classes, by a line's first character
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
    newest_first = listed[::-1]
    list_card = _list_card(connection, newest_first, params)
    if words and not params.get("name"):
        return ui.Page([search, list_card])
    detail = _chosen(connection, params.get("name") or newest_first[0]["experiment"], params)
    name = detail.about["experiment"]
    names = [name, *(row["experiment"] for row in newest_first)]
    picker = ui.picker("name", f"Experiment, of {len(listed)}", name, names, "version reference min_change", 320)
    # The list comes last, because a long one would push the chosen experiment out of view.
    return ui.Page(
        [ui.row(picker, search, kind="controls nested"), *_detail(detail, params), list_card], {"name": name}
    )


def patch(connection: Connection, params: ui.Params) -> str:
    """Returns the patch that `kperf try` stored with the experiment that the URL names."""
    detail = _chosen(connection, params.get("name", ""), params)
    if not detail.texts.get("patch"):
        raise KperfError(f"{detail.about['experiment']} has no patch")
    return detail.texts["patch"]


def _chosen(connection: Connection, name: str, params: ui.Params) -> experiments.Detail:
    return experiments.detail(
        connection,
        name,
        *ui.whole_numbers(params, "version")[:1],
        min_change_pct=ui.number(params, "min_change", experiments.MIN_CHANGE_PCT),
        reference=params.get("reference") or None,
    )


def _list_card(connection: Connection, listed: list[Record], params: ui.Params) -> Any:
    words = params.get("words") or None
    verdicts = experiments.verdicts(connection)
    rows = [row | {"arms": present.tally_of(verdicts.get(row["experiment"], []))} for row in listed]
    # Counts of problems take room only if some experiment has them.
    columns = [name for name in present.EXPERIMENT_COLUMNS if name != "match" and any(row[name] for row in listed)]
    columns.insert(1, "arms")
    link = ("experiment", lambda row: ui.url("/experiments", name=row["experiment"], words=words))
    excerpts = [
        html.P([html.B(row["experiment"]), f" {row['match']}"], className="hint")
        for row in listed[:_MAX_EXCERPTS]
        if row["match"]
    ]
    table = grid("experiments", rows, columns, params, link, {"arms": "verdicts"})
    return ui.card("Experiments that mention those words" if words else "All experiments", table, *excerpts)


def _folded(notices: list[Any], summary: str) -> list[Any]:
    """Returns the first notices, and the others folded, so that they do not push the plots out of view."""
    if len(notices) <= _MAX_NOTICES:
        return notices
    shown_count = _MAX_NOTICES - 1
    title = html.Summary(f"{len(notices) - shown_count} more {summary}")
    return [*notices[:shown_count], html.Details([title, *notices[shown_count:]], className="notices")]


def _verdict_card(detail: experiments.Detail, params: ui.Params) -> Any:
    verdicts = [change_cards.verdict(*verdict) for verdict in present.verdicts(detail.results)]
    remarks = [ui.notice(text, "warn") for text in present.remarks(detail)]
    return ui.card(
        detail.about["experiment"],
        html.P(ui.quoted(detail.about["conclusion"]), className="conclusion") if detail.about["conclusion"] else None,
        *_folded(verdicts, f"verdicts; in all, {present.tally_of(detail.results.overall)}"),
        *(ui.notice(text, "warn") for text in present.warnings(detail.about)),
        *_folded(remarks, "warnings"),
        _terms(detail.results, params) if verdicts else None,
    )


def _patch_card(detail: experiments.Detail, params: ui.Params) -> Any:
    if not (text := detail.texts.get("patch")):
        return None
    lines = [html.Span(line, className=_DIFF_LINES.get(line[0], "")) for line in text.splitlines(keepends=True)]
    caveat = present.patch_caveat(text)
    return ui.card(
        "The patch",
        ui.notice(caveat, "warn") if caveat else None,
        html.Pre(lines, id="patch"),
        aside=ui.download(
            "kperf.patch", {}, "Download", name=detail.about["experiment"], version=params.get("version")
        ),
        note="Apply it with `git apply kperf.patch`, in the folder where `kperf try` ran.",
    )


def _record_card(detail: experiments.Detail, params: ui.Params) -> Any:
    facts = ui.facts((title, ui.quoted(text)) for title, text in present.about(detail) if title != "Conclusion")
    if detail.hashes.empty:
        return ui.card("The record", facts)
    hashes = grid("hashes", records(detail.hashes), detail.hashes.columns, params)
    return ui.card("The record", facts, html.Details([html.Summary("Source and log hashes"), hashes]))


def _detail(detail: experiments.Detail, params: ui.Params) -> list[Any]:
    cards = [_verdict_card(detail, params)]
    if detail.judged is not None:
        return [
            *cards,
            *change_cards.comparison_rows(detail.judged, detail.judged["threshold_pct"].min(), params, None),
            _record_card(detail, params),
        ]
    if rows := present.gain_rows(detail.changes):
        gains_grid = grid("gains", rows, rows[0], params)
        gains_grid.defaultColDef["sortable"] = False  # its figures are formatted text, which would sort wrongly
        plot = ui.plot("gains", gains.figure(detail.changes))
        cards.append(ui.card(present.GAINS_TITLE, plot, gains_grid, note=present.READING_GAINS))
    cards.append(_patch_card(detail, params))
    screens = detail.results.cells.groupby(["screen", "reference"], sort=False, dropna=False)
    for index, ((screen, reference), cells) in enumerate(screens):
        figure = paired.figure(records(cells), records(experiments.paired_changes(cells)))
        table = html.Details(
            [
                html.Summary("The figures of each cell"),
                grid(f"cells-{index}", records(cells), present.cell_columns(cells), params),
            ],
            open=index == 0,
        )
        cards.append(ui.card(present.screen_title(screen, reference), ui.plot(f"screen-{index}", figure), table))
    return [*cards, _record_card(detail, params)]


def _terms(results: experiments.Results, params: ui.Params) -> Any:
    """Returns the pickers that correspond to --reference and --min-change."""
    chosen_pct = results.min_change_pct
    changes_pct = [f"{change_pct:g}" for change_pct in sorted({*_USUAL_MIN_CHANGES_PCT, chosen_pct})]
    return ui.row(
        ui.picker("reference", "Reference arm", params.get("reference"), results.cells["arm"], unset="as recorded"),
        ui.picker("min_change", "Minimum change, %", f"{chosen_pct:g}", changes_pct, width=150),
    )
