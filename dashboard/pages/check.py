"""The Check page: what `kperf check` says of a night or commit, by default the newest."""

from typing import Any

from kperf.compare import commits, gate
from kperf.compare.run_comparison import Comparison, Terms
from kperf.dashboard import change_cards, ui
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import changes
from kperf.present import gate as present
from kperf.present.columns import cell
from kperf.queries import provenance
from kperf.queries.frames import records
from kperf.wording import first_few

_MAX_NAMED_RUNS = 2
_MAX_NOTICES = 5  # of one kind
_METHOD = "Each row is judged against the level and the noise of its own recent runs."


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    groups = commits.in_order(connection)
    titles: dict[str, str] = {}
    for group in reversed(groups):
        if group[0].commit_sha:
            titles.setdefault(group[0].commit_sha, _title(group))
    if not titles:
        hint = (
            "Ingest with `--commit`, or a night's folder with its `meta.json`. Each is checked against those before it."
        )
        return ui.Page(ui.empty("No run has a commit", hint))
    commit = params.get("commit") or next(iter(titles))
    titles.setdefault(commit, commit)
    page = [ui.row(ui.picker("commit", "Night or commit", commit, titles, width=320, titles=titles))]
    if unchecked := commits.later_nights_without_commit(groups):
        names = first_few([run.name for run in unchecked], _MAX_NAMED_RUNS)
        page.append(ui.notice(f"Newer runs have no commit, so they are not checked: {names}.", "warn"))
    page += _other_series(groups, commit)
    try:
        result = gate.check(connection, gate.Candidates(commit=commit), Terms(), [])
    except KperfError as error:
        return ui.Page([*page, ui.notice(str(error), "bad")])
    page.append(_verdict_card(result, commit))
    if result.comparison:
        page += _evidence(connection, result.comparison, params)
    return ui.Page(page, {"commit": commit})


def _title(group: commits.Runs) -> str:
    names = list(dict.fromkeys(run.name for run in group))
    return f"{cell('commit_sha', group[0].commit_sha)}: {first_few(names, _MAX_NAMED_RUNS)}"


def _other_series(groups: list[commits.Runs], commit: str) -> list[Any]:
    """Returns a link to the newest night of each series that has no run at this commit, so the verdict omits it."""
    runs = [run for group in reversed(groups) for run in group if run.series and run.commit_sha]
    seen = {run.series for run in runs if run.commit_sha == commit}
    notices = []
    for run in runs:
        if run.series not in seen:
            seen.add(run.series)
            link = ui.link(run.name, "/check", commit=run.commit_sha)
            notices.append(ui.notice(f"The series {run.series} has no run at this commit. Its newest is", link=link))
    return notices[:_MAX_NOTICES]


def _verdict_card(result: gate.Gate, commit: str) -> Any:
    comparison_notes = result.comparison.notes if result.comparison else []
    notes = [note for note in (*result.notes, *comparison_notes) if note not in result.warnings]
    return ui.card(
        present.title(result),
        *map(ui.notice, present.all_clear(result)),
        *(ui.notice(text, "bad") for text in present.sentences(result.failures, "failure", _MAX_NOTICES)),
        *(ui.notice(text, "warn") for text in present.sentences(result.warnings, "warning", _MAX_NOTICES)),
        *map(ui.hint, present.sentences(notes, "note", _MAX_NOTICES)),
        ui.hint(changes.sides(result.comparison)) if result.comparison else None,
        note=f"This is `kperf check --commit {commit}`, with the default thresholds and no budgets.",
    )


def _evidence(connection: Connection, comparison: Comparison, params: ui.Params) -> list[Any]:
    rows = provenance.with_keys(connection, present.gated_rows(comparison))
    cards = change_cards.comparison_rows(
        rows, comparison.terms.rules.min_change_pct, params, _METHOD, "Measurements, failures first"
    )
    if len(comparison.steps):
        table = grid("steps", records(comparison.steps), changes.step_columns(comparison.steps), params)
        cards.append(ui.card("Totals, judged separately", table))
    return cards
