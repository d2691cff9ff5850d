"""The Compare page: the verdict, where the step's time changed, and each measurement's change with its interval."""

from typing import Any

import dash_mantine_components as dmc
from dash import html

from kperf.compare import choices, run_comparison
from kperf.compare.step_diff import StepDiff
from kperf.dashboard import change_cards, ui
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import changes, step_diff
from kperf.queries import provenance
from kperf.queries.frames import records
from kperf.stats.difference import Rules
from kperf.wording import duration, estimate

_SWITCHES = {
    "paired": "Paired",
    "allow_hardware": "Allow different hardware",
    "allow_timing": "Allow mixing ncu and trace times",
}
_DEFAULT_CHANGE_PCT = 2
_SUGGESTED_RUNS = 8


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    offered = choices.offered(connection)
    base, new = (
        (params["base"], params.get("new", "")) if "base" in params else choices.likely_pair(connection, offered)
    )
    names = offered.newest_first()
    is_on = {name: name in params for name in _SWITCHES}
    form = ui.form(
        "/compare",
        _side_field("base", "Base runs, or a commit", base, names),
        _side_field("new", "New runs, or a commit", new, names),
        ui.field("min_change", "Minimum change, %", params.get("min_change", str(_DEFAULT_CHANGE_PCT)), 130),
        *(dmc.Checkbox(label=label, checked=is_on[name], value=name, mb=8) for name, label in _SWITCHES.items()),
        button="Compare",
    )
    if not base.strip() or not new.strip():
        hint = "Pick names, or type globs. A verdict needs three runs on each side: `kperf profile --repeat 5`."
        newest = f"The newest runs are {', '.join([*reversed(offered.runs)][:_SUGGESTED_RUNS])}."
        return ui.Page([form, ui.empty("Choose the runs to compare", newest, hint)] if names else ui.nothing_ingested())
    try:
        rules = Rules(ui.number(params, "min_change", _DEFAULT_CHANGE_PCT), paired=is_on["paired"])
        comparison = run_comparison.by_name(
            connection, base, new, run_comparison.Terms(rules, None, is_on["allow_hardware"], is_on["allow_timing"])
        )
    except run_comparison.Unlike as error:
        remedy = f"{'untick' if is_on[error.term] else 'tick'} “{_SWITCHES[error.term]}” to compare them anyway"
        return ui.Page([form, ui.notice(f"{error.problem}; {remedy}", "bad")])
    except KperfError as error:
        return ui.Page([form, ui.notice(str(error), "bad")])
    verdicts = [change_cards.verdict(name, text) for name, text in changes.verdicts(comparison)]
    if comparison.too_few and (commit := comparison.new[0].commit_sha):
        link = ui.link("Check this commit", "/check", commit=commit)
        verdicts.append(ui.notice("One new run is enough if earlier commits show the noise.", link=link))
    page = [
        form,
        ui.card("Verdict", *verdicts, *map(ui.hint, comparison.too_few), aside=changes.sides(comparison)),
        *(ui.notice(note, "warn") for note in comparison.notes if note not in comparison.too_few),
        *(_step_card(diff) for diff in comparison.diffs if not diff.is_noise),
        *change_cards.comparison_rows(
            provenance.with_keys(connection, comparison.rows), rules.min_change_pct, params, changes.method(comparison)
        ),
    ]
    if len(comparison.steps):
        table = grid("steps", records(comparison.steps), changes.step_columns(comparison.steps), params)
        page.append(
            ui.card("The step", table, note="Wall time is far noisier than kernel times, so it is judged separately.")
        )
    return ui.Page(
        [*page, *(_step_card(diff) for diff in comparison.diffs if diff.is_noise)], {"base": base, "new": new}
    )


def _side_field(name: str, label: str, value: str, names: list[str]) -> Any:
    """Returns a field that suggests the names, but accepts any text."""
    return dmc.Autocomplete(
        name=name,
        label=label,
        value=value,
        data=names,
        limit=ui.MAX_OPTIONS,
        clearable=True,
        w=185,
        maw="100%",
        comboboxProps=ui.DROPDOWN,
    )


def _step_card(diff: StepDiff) -> Any:
    """Returns the card that shows how the step time changed, and in which parts."""
    before_us, after_us = diff.step_us
    figures = [("Step", duration(after_us), f"was {duration(before_us)} {step_diff.change(diff)}")]
    if diff.predicted and step_diff.has_gain(diff):
        basis = "without the profiler's overhead" if step_diff.is_slowed(diff) else "as traced"
        span = f"{estimate(diff.predicted.gain_low_us)} to {estimate(diff.predicted.gain_high_us)}"
        figures.append(("Predicted gain", estimate(diff.predicted.gain_us), span))
        figures.append(("Measured gain", estimate(step_diff.measured_gain_us(diff)), basis))
    largest_us = diff.parts["moved_us"].abs().max()
    cells = []
    for part in records(diff.parts):
        is_slower = part["moved_us"] > 0
        direction = "slower" if is_slower else "faster"
        bar = ui.bar(part["moved_us"], largest_us, "unknown" if diff.is_noise else direction)
        change = f"{step_diff.signed(part['moved_us'])}: {duration(part['base_us'])} to {duration(part['new_us'])}"
        halves = [
            html.Div(None if is_slower else bar, style={"direction": "rtl"}),
            html.Div(bar if is_slower else None),
        ]
        cells += [html.Span(part["part"]), html.Div(halves, className="halves"), html.Span(change, className="hint")]
    notices = map(ui.notice, [*step_diff.untraced(diff), *step_diff.gone(diff)])
    return ui.card(step_diff.title(diff), ui.stats(*figures), *notices, html.Div(cells, className="meters"))
