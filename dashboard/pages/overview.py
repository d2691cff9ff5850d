"""Overview: where the step goes, what to change, and what that would win."""

from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.advice import floor_coverage
from kperf.analysis.assessment import Assessment
from kperf.dashboard import cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.figures import serving
from kperf.db.store import Connection
from kperf.present import advice, findings
from kperf.present.step import model_limit
from kperf.queries import inventory, step, timeline, what_if
from kperf.queries.frames import Record, records
from kperf.records.runs import Finding, Regime
from kperf.records.steps import CAUSES, Timeline
from kperf.wording import count, duration, estimate, percent

_REGIMES, _SITES = 12, 6


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    if (focus := scope.focus) is None:
        return scope.page(ui.empty("No measurements here"))
    assessment = focus.assessment
    regime = assessment.regime
    line = regime.timeline
    page = scope.narrowed()
    if line:
        page += [cards.step_card(focus, line, with_findings=True), _model_limit(line)]
    page += [
        _best_set(scope, assessment),
        _findings(connection, scope, assessment, ui.whole_numbers(params, "findings")),
    ]
    lines = [each.timeline for each in regime.run.regimes if each.timeline and each.place[:2] == regime.place[:2]]
    page.append(_side_by_side(_regimes(scope, lines), _classes(scope, regime)))
    page.append(_side_by_side(_kinds(assessment), _waits(line) if line else None))
    if any(each.requests for each in lines):
        stored = records(inventory.lines(connection, scope.run["run_id"]))
        own = [each for each in stored if (each["process"], each["device"]) == regime.place[:2]]
        page.append(_serving(records(step.steps_of(connection, own))))
    return scope.page(*page)


def _side_by_side(first: Any, second: Any) -> Any:
    return ui.row(first, second, kind="" if first is None or second is None else "pair even")


def _model_limit(line: Timeline) -> Any:
    if not (words := model_limit(line)):
        return None
    if not line.model_floor_us:
        return ui.notice(words, "warn")
    step_us = line.real_step_us
    times = {"The step, with no profiler" if line.untraced_step_us else "The step": (step_us, "pale")}
    times[f"The model's {line.model_roof} floor"] = line.model_floor_us, ""
    most = max(step_us, line.model_floor_us)
    rows = [(name, [ui.bar(time_us, most, kind)], duration(time_us)) for name, (time_us, kind) in times.items()]
    return ui.card("The model's limit", html.P(words), ui.meters(rows))


def _best_set(scope: scopes.Scope, assessment: Assessment) -> Any:
    """Draws a waterfall, in which each change takes its gain off what the ones before it leave."""
    if len(stages := assessment.stages) < 2:
        return None
    first_us = stages[0].before_us
    last_us = stages[-1].after_us
    rows: list[tuple[Any, list[Any], str]] = []
    rows.append(("Now, with no profiler", [ui.bar(first_us, first_us, "pale")], estimate(first_us)))
    for finding, before_us, after_us in stages:
        bars = [ui.bar(before_us - after_us, first_us, "won", after_us)]
        figures = f"−{estimate(before_us - after_us)}, to {estimate(after_us)}"
        rows.append((ui.prose(f"{finding.position}. {findings.action(finding)}"), bars, figures))
    outcome = f"{estimate(last_us)}, {first_us / last_us:.2f}× as fast"
    rows.append(("With all of these", [ui.bar(last_us, first_us)], outcome))
    link = _to_replay(scope, [stage.finding.position for stage in stages], "Replay this set")
    return ui.card("The best set of changes", ui.meters(rows), aside=link)


def _classes(scope: scopes.Scope, regime: Regime) -> Any:
    found = timeline.classes(regime)
    if len(found) < 2 or any(each.is_part for each in found):
        return None
    most = max(each.step_us for each in found)
    rows = [
        (
            ui.link(
                f"{percent(100 * each.share)} like step {each.number:,}", "/timeline", **scope.params, sample=index
            ),
            [ui.bar(each.step_us, most, "pale"), ui.bar(each.busy_us, most)],
            f"{duration(each.step_us)}, {count(each.launches, 'launch')}",
        )
        for index, each in enumerate(found)
    ]
    note = "Each class is replayed, and counts by its share of the steady steps."
    return ui.card("Classes of steps", ui.meters(rows), aside="The dark part is busy.", note=note)


def _regimes(scope: scopes.Scope, lines: list[Timeline]) -> Any:
    if len(lines) < 2:
        return None
    has_steps, rows = any(line.steps for line in lines), []
    walls = [(line.span_us or 0) if line.steps or not has_steps else line.busy_us for line in lines]
    for line, wall_us in zip(lines[:_REGIMES], walls, strict=False):
        regime = line.regime or scopes.NO_REGIME
        name = ui.link(regime, "/overview", **scope.params | {"regime": regime})
        figures = f"busy for {duration(line.busy_us)}"
        if line.steps:
            figures = f"{duration(wall_us)}: {count(line.steady_steps, 'step')} of {duration(line.steady_us)}"
            figures += f", {percent(line.idle_pct)} idle" + (
                f"; {len(line.left_out)} left out" if line.left_out else ""
            )
        bars = [ui.bar(wall_us, max(walls), "pale"), ui.bar(line.busy_us, max(walls))]
        rows.append((html.B(regime) if regime == scope.params["regime"] else name, bars, figures))
    more = f"The picker has {count(len(lines) - _REGIMES, 'smaller regime')}." if len(lines) > _REGIMES else None
    return ui.card("Regimes, by wall time", ui.meters(rows), aside="The dark part is busy.", note=more)


def _findings(connection: Connection, scope: scopes.Scope, assessment: Assessment, ticked: list[int]) -> Any:
    listed = list(assessment.findings)
    line = assessment.regime.timeline
    can_replay = bool(line and line.steps and line.samples)
    ticked = [finding.position for finding in listed if can_replay and finding.position in ticked]
    most_us = max((finding.gain_high_us for finding in listed), default=0)
    shown = [
        _finding(scope, finding, parts, most_us, can_replay)
        for finding, parts in advice.finding_parts(assessment, listed)
    ]
    untraced = advice.untraced(assessment) if listed else None
    return ui.card(
        "What to change",
        *map(ui.notice, advice.verdict(assessment)),
        *([ui.hint(f"{untraced} The gains below refer to that step.")] if untraced else []),
        dcc.Store("overview-scope", data=scope.params),
        html.Div(_replayed(connection, scope, ticked), id="replayed"),
        dmc.CheckboxGroup(shown, id="ticked", value=list(map(str, ticked))),
        *map(ui.hint, advice.underfilled(assessment) + advice.hints(assessment)),
        aside="Gains do not add up: tick findings to replay them together." if can_replay and listed else None,
    )


def _finding(scope: scopes.Scope, finding: Finding, parts: dict[str, str], most_us: float, can_replay: bool) -> Any:
    title = html.Span(ui.prose(findings.title(finding)))
    position = str(finding.position)
    head = [dmc.Checkbox(label=title, value=position) if can_replay else html.B(title)]
    if can_replay:
        head.append(ui.link("Show in the timeline", "/timeline", **scope.params, findings=position, sample=""))
    bars = [ui.bar(finding.gain_high_us, most_us, "pale"), ui.bar(finding.gain_us, most_us, "middle")]
    gain = [
        html.Strong(estimate(finding.gain_us)),
        html.Div([*bars, ui.bar(finding.gain_low_us, most_us)], className="lengths"),
        html.Small(findings.gain_range(finding)),
    ]
    body = [html.Div(head, className="head"), ui.facts((name, ui.prose(text)) for name, text in parts.items())]
    kind = "finding alternative" if finding.pointless_after else "finding"
    return html.Article([html.Div(gain, className="gain"), html.Div(body)], className=kind)


def replayed_of(connection: Connection, params: ui.Params, ticked: list[str]) -> Any:
    scope = scopes.resolve(connection, params)
    return _replayed(connection, scope, list(map(int, ticked))) if scope else None


def _replayed(connection: Connection, scope: scopes.Scope, ticked: list[int]) -> Any:
    found = what_if.what_if(connection, scope.focus.regime, ticked) if ticked and scope.focus else None
    if not found:
        return None
    return [cards.replayed(found), _to_replay(scope, ticked, "See the replayed step")]


def _to_replay(scope: scopes.Scope, positions: list[int], text: str) -> Any:
    wanted = {"findings": ",".join(map(str, positions)), "replay": "shown", "sample": "", "zoom": ""}
    return ui.link(text, "/timeline", **scope.params, **wanted)


def _kinds(assessment: Assessment) -> Any:
    kinds = [family for family in floor_coverage.by_family(assessment.regime) if family.own_us]
    rows = []
    for name, own_us, floor_us, rated_us in kinds:
        figures = f"{duration(own_us)}, " + (f"floor {duration(floor_us)}" if rated_us else "no floor")
        if 0 < rated_us < 0.95 * own_us:
            figures += f" for {percent(100 * rated_us / own_us)} of it"
        most = kinds[0].own_us
        rows.append(
            (name, [ui.bar(own_us, most, "unknown"), ui.bar(rated_us, most, "pale"), ui.bar(floor_us, most)], figures)
        )
    aside = "The dark part is the floor; grey has none."
    return ui.card("Time by kind of op", ui.meters(rows), aside=aside, note=advice.distance(assessment))


def _waits(line: Timeline) -> Any:
    waits = sorted((wait for cause in CAUSES for wait in line.steady_waits(cause)), key=lambda wait: -wait.total_us)
    rows = [
        (
            f"{each.cause}: {each.site}" if each.site else each.cause,
            [ui.bar(each.total_us, waits[0].total_us, "idle")],
            duration(each.total_us),
        )
        for each in waits[:_SITES]
    ]
    rest_us = sum(each.total_us for each in waits[_SITES:])
    note = f"Smaller waits add up to {duration(rest_us)}." if rest_us else None
    return ui.card("Why the GPU waits", ui.meters(rows), note=note) if rows else None


def _serving(steps: list[Record]) -> Any:
    return ui.row(
        ui.card("Step time against batch size", ui.plot("batches", serving.by_batch(steps))),
        ui.card("Step time over time", ui.plot("steps", serving.over_time(steps))),
        kind="pair even",
    )
