"""Compare: the verdict, where the step's time moved, and each measurement's change with its interval."""

from typing import Any

import dash_mantine_components as dmc
from dash import html

from kperf.compare import run_comparison
from kperf.compare.step_diff import StepDiff
from kperf.dashboard import change_cards, ui
from kperf.dashboard.grid import grid
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import changes, step_diff
from kperf.queries.frames import records
from kperf.stats.difference import Rules
from kperf.wording import duration, estimate

_SWITCHES = {"paired": "Paired", "allow_hardware": "Allow different hardware", "allow_timing": "Allow ncu with traced"}
_DEFAULT_CHANGE_PCT = 2


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    choices = run_comparison.choices(connection)
    base, new = (params["base"], params.get("new", "")) if "base" in params else choices.likely()
    names = choices.newest_first()
    on = {name: name in params for name in _SWITCHES}
    form = ui.form(
        "/compare",
        _side("base", "Base runs, or a commit", base, names),
        _side("new", "New runs, or a commit", new, names),
        ui.field("min_change", "Least change, %", params.get("min_change", str(_DEFAULT_CHANGE_PCT)), 120),
        *(dmc.Checkbox(label=label, checked=on[name], value=name, mb=8) for name, label in _SWITCHES.items()),
        button="Compare",
    )
    if not base.strip() or not new.strip():
        hint = "Pick names, or type globs. A verdict needs three runs on each side: `kperf profile --repeat 5`."
        newest = f"The newest runs are {', '.join(choices.runs[:-9:-1])}."
        return ui.Page([form, ui.empty("Choose the runs to compare", newest, hint)] if names else ui.nothing_ingested())
    try:
        rules = Rules(ui.number(params, "min_change", _DEFAULT_CHANGE_PCT), paired=on["paired"])
        found = run_comparison.by_name(
            connection, base, new, run_comparison.Terms(rules, None, on["allow_hardware"], on["allow_timing"])
        )
    except run_comparison.Unlike as error:
        remedy = f"{'untick' if on[error.term] else 'tick'} “{_SWITCHES[error.term]}” to compare them all the same"
        return ui.Page([form, ui.notice(f"{error.problem}; {remedy}", "bad")])
    except KperfError as error:
        return ui.Page([form, ui.notice(str(error), "bad")])
    verdicts = [change_cards.verdict(*each) for each in changes.verdicts(found)]
    page = [
        form,
        ui.card("Verdict", *verdicts, *map(ui.hint, found.too_few), aside=changes.sides(found)),
        *(ui.notice(note, "warn") for note in found.notes if note not in found.too_few),
        *(_moved(each) for each in found.diffs if not each.is_noise),
        *change_cards.judged(found.rows, rules.min_change_pct, params, changes.method(found)),
    ]
    if len(found.steps):
        table = grid("steps", records(found.steps), changes.step_columns(found.steps), params)
        page.append(
            ui.card("The step", table, note="Wall time is far noisier than kernel times, so it is judged apart.")
        )
    return ui.Page([*page, *(_moved(each) for each in found.diffs if each.is_noise)], {"base": base, "new": new})


def _side(name: str, label: str, value: str, names: list[str]) -> Any:
    """It offers the names, and takes any other text too."""
    return dmc.Autocomplete(
        name=name,
        label=label,
        value=value,
        data=names,
        limit=200,
        clearable=True,
        w=240,
        maw="100%",
        comboboxProps=ui.DROPDOWN,
    )


def _moved(found: StepDiff) -> Any:
    before, after = found.step_us
    figures = [("Step", duration(after), f"was {duration(before)} {step_diff.change(found)}")]
    if found.predicted and step_diff.has_gain(found):
        how = "with the profiler's cost taken out" if step_diff.is_slowed(found) else "as traced"
        span = f"{estimate(found.predicted.gain_low_us)} to {estimate(found.predicted.gain_high_us)}"
        figures.append(("Predicted gain", estimate(found.predicted.gain_us), span))
        figures.append(("Measured gain", estimate(step_diff.measured_gain_us(found)), how))
    most, cells = found.parts["moved_us"].abs().max(), []
    for part in records(found.parts):
        is_slower = part["moved_us"] > 0
        bar = ui.bar(part["moved_us"], most, "unknown" if found.is_noise else "slower" if is_slower else "faster")
        change = f"{step_diff.signed(part['moved_us'])}: {duration(part['base_us'])} to {duration(part['new_us'])}"
        halves = [
            html.Div(None if is_slower else bar, style={"direction": "rtl"}),
            html.Div(bar if is_slower else None),
        ]
        cells += [html.Span(part["part"]), html.Div(halves, className="halves"), html.Span(change, className="hint")]
    notices = map(ui.notice, [*step_diff.untraced(found), *step_diff.gone(found)])
    return ui.card(step_diff.title(found), ui.stats(*figures), *notices, html.Div(cells, className="meters"))
