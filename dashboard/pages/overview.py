"""The Overview page: where the step's time goes, what to change, and what that would save."""

from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.advice import floor_coverage
from kperf.analysis.assessment import Assessment
from kperf.dashboard import cards, ui
from kperf.dashboard import scope as scopes
from kperf.dashboard.figures import serving
from kperf.db.store import Connection
from kperf.present import advice, explanation, findings
from kperf.present.step import expected_model_us, model_limit, segments
from kperf.queries import inventory, provenance, step, timeline, what_if
from kperf.queries.frames import records
from kperf.records.runs import Finding, Regime
from kperf.records.steps import CAUSES, Timeline
from kperf.wording import count, duration, estimate, percent

_MAX_SEGMENTS = 12
_MAX_WAITS = 6
_FULL_COVERAGE = 0.95  # if less of a family's time has a floor, the page says how much does
_BUSY_LEGEND = "The dark part is GPU busy time."
# The causes of idle time, named as in the step's breakdown.
_CAUSE_TITLES = {"queue": "gaps between launches", "other": "other regimes or processes"}


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    if scope.focus is None:
        return scope.page(ui.empty("No measurements here"))
    assessment = scope.focus.assessment
    regime = assessment.regime
    line = regime.timeline
    lane_lines = [other.timeline for other in regime.run.regimes if other.timeline and other.lane == regime.lane]
    page = scope.narrowed()
    if line:
        page.append(cards.step_card(scope.focus, line, with_findings=True))
    page += [
        _side_by_side(_segments_card(scope, regime), _model_limit_card(line) if line else None),
        _best_set_card(scope, assessment),
        _findings_card(connection, scope, assessment, ui.whole_numbers(params, "findings")),
        _side_by_side(_families_card(assessment), _waits_card(line) if line else None),
        _step_classes_card(scope, regime),
    ]
    if any(lane_line.requests for lane_line in lane_lines):
        page.append(_serving_cards(connection, scope, regime))
    return scope.page(*page)


def update_prediction(connection: Connection, params: ui.Params, ticked: list[str]) -> Any:
    """Returns the prediction for the findings that are ticked in the browser."""
    scope = scopes.resolve_again(connection, params, ticked)
    return _prediction(connection, scope, list(map(int, ticked)))


def _side_by_side(left: Any, right: Any) -> Any:
    """Returns a row of two cards. If one is None, the other takes the full width."""
    return ui.row(left, right, kind="" if left is None or right is None else "pair even")


def _model_limit_card(line: Timeline) -> Any:
    text = model_limit(line)
    if not text:
        return None
    floor_us = line.model_floor_us
    if not floor_us:
        return ui.notice(text, "warn")
    step_us = line.real_step_us
    step_title = "The step, with no profiler" if line.untraced_step_us else "The step"
    expected_us = expected_model_us(line)
    scale_us = max(step_us, floor_us, expected_us or 0)
    meters = [
        (step_title, [ui.bar(step_us, scale_us, "pale")], duration(step_us)),
        (f"The model's {line.model_roof} floor", [ui.bar(floor_us, scale_us)], duration(floor_us)),
    ]
    if expected_us:
        meters.insert(
            1, ("Expected, with uniform routing", [ui.bar(expected_us, scale_us, "middle")], duration(expected_us))
        )
    return ui.card("The model's limit", html.P(ui.prose(text)), ui.meters(meters))


def _best_set_card(scope: scopes.Scope, assessment: Assessment) -> Any:
    """Returns a waterfall chart, in which each change is applied on top of those before it."""
    stages = assessment.stages
    if len(stages) < 2:
        return None
    first_us = stages[0].before_us
    last_us = stages[-1].after_us
    meters: list[ui.Meter] = [("Now, with no profiler", [ui.bar(first_us, first_us, "pale")], estimate(first_us))]
    for finding, before_us, after_us in stages:
        saved_us = before_us - after_us
        title = ui.prose(f"{finding.position}. {findings.action(finding)}")
        bar = ui.bar(saved_us, first_us, "saved", start=after_us)
        meters.append((title, [bar], f"−{estimate(saved_us)}, to {estimate(after_us)}"))
    outcome = f"{estimate(last_us)}, {first_us / last_us:.2f}× as fast"
    meters.append(("With all of these", [ui.bar(last_us, first_us)], outcome))
    link = _replay_link(scope, [stage.finding.position for stage in stages], "Replay this set")
    return ui.card("The best set of changes", ui.meters(meters), aside=link)


def _findings_card(connection: Connection, scope: scopes.Scope, assessment: Assessment, ticked: list[int]) -> Any:
    listed = cards.with_alternatives_grouped(assessment.findings)
    line = assessment.regime.timeline
    can_replay = bool(line and line.steps and line.samples)
    ticked = [finding.position for finding in listed if can_replay and finding.position in ticked]
    scale_us = max((finding.gain_high_us for finding in listed), default=0)
    articles = [
        _finding_article(scope, finding, _linked_parts(scope, assessment.regime, finding, parts), scale_us, can_replay)
        for finding, parts in advice.finding_parts(assessment, listed)
    ]
    untraced = advice.untraced(assessment) if listed else None
    can_combine = can_replay and len(listed) > 1
    return ui.card(
        "What to change",
        *map(ui.notice, advice.verdict(assessment)),
        ui.hint(f"{untraced} The gains below refer to that step.") if untraced else None,
        dcc.Store("overview-scope", data=scope.as_drawn()),
        html.Div(_prediction(connection, scope, ticked), id="replayed"),
        dmc.CheckboxGroup(articles, id="ticked", value=list(map(str, ticked))),
        *map(ui.hint, advice.underfilled(assessment) + advice.hints(assessment)),
        aside="Gains do not add up: tick findings to replay them together." if can_combine else None,
    )


def _linked_parts(scope: scopes.Scope, regime: Regime, finding: Finding, parts: dict[str, str]) -> dict[str, Any]:
    """Returns the finding's parts as components. Its place links to its measurement."""
    components = {name: ui.prose(text) for name, text in parts.items()}
    row_id = regime.finding_columns(finding)["measurement_id"]
    if row_id:
        link = ui.link("Open the measurement", "/measurement", id=row_id, run=regime.run.name, row=scope.keys[row_id])
        components["Where"] = [*ui.prose(finding.site), " · ", link]
    if (line := provenance.line_at_fault(regime, finding)) and line.text:
        components["Where"].append(html.Pre(explanation.numbered_line(line)))
    return components


def _finding_article(
    scope: scopes.Scope, finding: Finding, parts: dict[str, Any], scale_us: float, can_replay: bool
) -> Any:
    title = html.Span(ui.prose(findings.title(finding)), className="finding-title")
    head: list[Any] = [title]
    if can_replay:
        position = str(finding.position)
        link = ui.link("Show in the timeline", "/timeline", **scope.params, highlight=position, sample="")
        head = [dmc.Checkbox(label=title, value=position), link]
    bars = [
        ui.bar(finding.gain_high_us, scale_us, "pale"),
        ui.bar(finding.gain_us, scale_us, "middle"),
        ui.bar(finding.gain_low_us, scale_us),
    ]
    gain = [
        html.Small("Alternative: saves" if finding.pointless_after else "Saves"),
        html.Strong(estimate(finding.gain_us)),
        html.Div(bars, className="lengths"),
        html.Small(findings.gain_range(finding)),
    ]
    body = [html.Div(head, className="head"), ui.facts(parts.items())]
    css_class = "finding alternative" if finding.pointless_after else "finding"
    return html.Article([html.Div(gain, className="gain"), html.Div(body)], className=css_class)


def _prediction(connection: Connection, scope: scopes.Scope, positions: list[int]) -> Any:
    if not positions or scope.focus is None:
        return None
    regime = scope.focus.regime
    result = what_if.what_if(connection, regime, positions)
    if not result:
        return None
    link = _replay_link(scope, positions, "See the replayed step")
    return [cards.replayed_stats(result), link, *map(ui.hint, advice.assumptions(result, regime))]


def _replay_link(scope: scopes.Scope, positions: list[int], text: str) -> Any:
    view = {"highlight": ",".join(map(str, positions)), "replay": "shown", "sample": "", "zoom": ""}
    return ui.link(text, "/timeline", **scope.params, **view)


def _segments_card(scope: scopes.Scope, regime: Regime) -> Any:
    listed = segments(regime)
    if len(listed) < 2:
        return None
    scale_us = max(segment.time_us for segment in listed)
    meters = []
    for segment in listed[:_MAX_SEGMENTS]:
        params = scope.params | {"regime": segment.regime or scopes.NO_REGIME}
        is_shown = segment.regime == regime.name
        title = html.B(segment.title) if is_shown else ui.link(segment.title, "/overview", **params)
        bars = [ui.bar(segment.time_us, scale_us, "pale"), ui.bar(segment.busy_us, scale_us)]
        meters.append((title, bars, segment.summary))
    omitted = len(listed) - len(meters)
    note = f"The picker has {count(omitted, 'more regime')}." if omitted else None
    return ui.card("Segments of the capture", ui.meters(meters), aside=_BUSY_LEGEND, note=note)


def _step_classes_card(scope: scopes.Scope, regime: Regime) -> Any:
    classes = timeline.classes(regime)
    if len(classes) < 2 or any(step_class.is_part for step_class in classes):
        return None
    scale_us = max(step_class.step_us for step_class in classes)
    meters = []
    for index, step_class in enumerate(classes):
        title = f"{percent(100 * step_class.share)} like step {step_class.number:,}"
        link = ui.link(title, "/timeline", **scope.params, sample=index)
        bars = [ui.bar(step_class.step_us, scale_us, "pale"), ui.bar(step_class.busy_us, scale_us)]
        meters.append((link, bars, f"{duration(step_class.step_us)}, {count(step_class.launches, 'launch')}"))
    note = "Each class is replayed, and weighted by its share of the steady steps."
    return ui.card("Classes of steps", ui.meters(meters), aside=_BUSY_LEGEND, note=note)


def _families_card(assessment: Assessment) -> Any:
    families = [family for family in floor_coverage.by_family(assessment.regime) if family.own_us]
    scale_us = max((family.own_us for family in families), default=0)
    meters = []
    for name, own_us, floor_us, with_floor_us in families:
        floor = f"floor {duration(floor_us)}" if with_floor_us else "no floor"
        if 0 < with_floor_us < _FULL_COVERAGE * own_us:
            floor += f" for {percent(100 * with_floor_us / own_us)} of it"
        bars = [
            ui.bar(own_us, scale_us, "unknown"),
            ui.bar(with_floor_us, scale_us, "pale"),
            ui.bar(floor_us, scale_us),
        ]
        meters.append((name, bars, f"{duration(own_us)}, {floor}"))
    note = advice.distance(assessment)
    if assessment.regime.has_overlap_in_shares:
        note = "These are summed kernel times, in which overlapping kernels count twice."
    legend = "The dark part is the floor; grey has none."
    return ui.card("Time by kind of op", ui.meters(meters), aside=legend, note=note)


def _waits_card(line: Timeline) -> Any:
    waits = sorted((wait for cause in CAUSES for wait in line.steady_waits(cause)), key=lambda wait: -wait.total_us)
    if not waits:
        return None
    scale_us = waits[0].total_us
    meters = []
    for wait in waits[:_MAX_WAITS]:
        cause = _CAUSE_TITLES.get(wait.cause, wait.cause)
        title = f"{cause}: {wait.site}" if wait.site else cause
        meters.append((title, [ui.bar(wait.total_us, scale_us, "idle")], duration(wait.total_us)))
    rest_us = sum(wait.total_us for wait in waits[_MAX_WAITS:])
    note = f"Smaller waits add up to {duration(rest_us)}." if rest_us else None
    return ui.card("Why the GPU is idle", ui.meters(meters), note=note)


def _serving_cards(connection: Connection, scope: scopes.Scope, regime: Regime) -> Any:
    run_lines = records(inventory.lines(connection, scope.run["run_id"]))
    lane_lines = [line for line in run_lines if (line["process"], line["device"]) == regime.lane]
    steps = records(step.steps_of(connection, lane_lines))
    if len(steps) < 2:
        return None
    return _side_by_side(
        ui.card("Step time against batch size", ui.plot("batches", serving.by_batch(steps))),
        ui.card("Step time over time", ui.plot("steps", serving.over_time(steps))),
    )
