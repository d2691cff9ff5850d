"""The Timeline page: a sample step, the launches that a finding changes, and the step replayed with its fix."""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from dash import dcc, html

from kperf.dashboard import scope as scopes
from kperf.dashboard import ui
from kperf.dashboard.figures import timeline as figures
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.present import findings
from kperf.queries import timeline
from kperf.records.runs import Finding, Regime
from kperf.wording import count, duration, percent

_USAGE = "Hold Ctrl and scroll to zoom, and drag to move, or use +, − and the arrow keys. Click a launch to open it."
_SERIES_NOTES = {
    "bandwidth": "DRAM is the sampled bandwidth, up to its peak.",
    "memory": "Tensors is the memory that PyTorch has allocated, on the host's clock.",
}
_NO_FINDING = "none"
_ZOOM_KEYS = {"Zoom in": "+", "Zoom out": "-", "Whole step": "0"}


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    try:
        picture = picture_of(connection, scope, params)
    except KperfError as error:
        return scope.page(ui.empty("No timeline", str(error)))
    assert scope.focus
    regime = scope.focus.regime
    view = {name: params[name] for name in ("findings", "highlight", "replay", "sample") if params.get(name)}
    controls = ui.row(
        *_finding_pickers(scope, regime, params),
        _step_class_picker(picture),
        ui.download("timeline.json", {}, "Download for Perfetto", **scope.params, **view),
    )
    notices = [
        ui.notice(f"{findings.sentence(finding, regime.gain_basis)} {finding.change}")
        for finding in _highlighted(scope, params)
    ]
    return scope.page(*scope.narrowed(), controls, _timeline_card(scope, regime, picture), *notices)


def picture_of(connection: Connection, scope: scopes.Scope, params: ui.Params) -> timeline.Picture:
    """Returns the sample step that the URL selects. A trace without steps is never replayed."""
    if scope.focus is None:
        raise KperfError(timeline.NO_SAMPLE)
    regime = scope.focus.regime
    sample_index = next(iter(ui.whole_numbers(params, "sample")), None)
    positions = [finding.position for finding in _highlighted(scope, params)]
    with_replay = bool(params.get("replay") and regime.steps)
    return timeline.picture(connection, regime, positions, with_replay, sample_index)


def _highlighted(scope: scopes.Scope, params: ui.Params) -> list[Finding]:
    """Returns the findings to highlight. They have their own key, so that looking at one leaves the ticks alone."""
    return scope.ticked(params, "highlight" if params.get("highlight") else "findings")


def _finding_pickers(scope: scopes.Scope, regime: Regime, params: ui.Params) -> list[Any]:
    if not regime.steps or not regime.findings:
        return []

    def option(chosen: list[Finding]) -> str:
        return ",".join(str(finding.position) for finding in chosen) or _NO_FINDING

    titles = {_NO_FINDING: _NO_FINDING}
    titles |= {str(finding.position): ui.without_backticks(findings.title(finding)) for finding in regime.findings}
    shown = option(_highlighted(scope, params))
    for several in (option(scope.ticked(params)), shown):
        titles.setdefault(several, f"Findings {several}")
    return [
        ui.picker("highlight", "Highlight a finding", shown, titles, "sample", width=420, titles=titles),
        ui.picker("replay", "Replayed step", params.get("replay") or None, ["shown"], width=130, unset="hidden"),
    ]


def _step_class_picker(picture: timeline.Picture) -> Any:
    if len(picture.classes) < 2:
        return None
    titles = {}
    for index, step_class in enumerate(picture.classes):
        detail = f"part {index + 1}" if step_class.is_part else percent(100 * step_class.share)
        titles[str(index)] = f"Step {step_class.number:,}, {detail}"
    return ui.picker("sample", "Class of steps", str(picture.sample), titles, "zoom", width=150, titles=titles)


def _timeline_card(scope: scopes.Scope, regime: Regime, picture: timeline.Picture) -> Any:
    canvas_key = uuid4().hex  # by which assets/timeline.js matches the data to this canvas
    attributes: dict[str, Any] = {"data-key": canvas_key, "aria-label": "Timeline of the sample step"}
    canvas = html.Canvas(id="timeline", tabIndex=0, **attributes)
    return ui.card(
        _title(regime, picture),
        _legend(picture),
        html.Div([canvas, html.Div(id="timeline-tip", hidden=True)], className="timeline"),
        dcc.Store("timeline-data", data=figures.drawing(picture, scope.measurement_url) | {"key": canvas_key}),
        aside=[html.Button(text, value=key, className="button zoom") for text, key in _ZOOM_KEYS.items()],
        note=_note(regime, picture),
    )


def _title(regime: Regime, picture: timeline.Picture) -> str:
    if regime.steps:
        subject = f"Step {picture.number:,} of {regime.steps:,}"
    else:
        subject = "The benchmark's kernels" if regime.is_kernel_benchmark else "The whole trace"
    if picture.is_part:
        subject += ", in part"
    launches = sum(span.kind == "launch" for track in picture.tracks if track.section == "gpu" for span in track.slices)
    return f"{subject}: {duration(picture.end_us - picture.begin_us)}, {count(launches, 'launch')}"


def _legend(picture: timeline.Picture) -> Any:
    def group(title: str, colours: Iterable[tuple[str, str]]) -> Any:
        swatches = [html.Span([html.I(style={"background": colour}), name]) for name, colour in colours]
        return html.Div([html.B(title), *swatches])

    groups = [group("SOL", [*figures.SOL_BANDS.values(), *figures.UNRATED.items()])]
    if picture.replayed_us:
        groups.append(group("Replayed", [figures.CHANGED]))
    groups.append(group("Idle", figures.GAPS.values()))
    groups.append(group("Host", figures.API_CALLS.items()))
    return html.Div(groups, className="key")


def _note(regime: Regime, picture: timeline.Picture) -> str:
    notes = [_USAGE]
    if regime.timeline and regime.timeline.ignored_idle:
        notes.append(f"The launches are drawn back to back, without the {regime.timeline.ignored_idle}'s idle time.")
    for name, series in picture.series.items():
        notes.append(_SERIES_NOTES[name])
        if series.is_reduced:
            notes.append(f"It is reduced to {len(series.values):,} points, each the maximum of its segment.")
    if picture.hidden:
        notes.append(f"Not drawn: {count(picture.hidden, 'range')} that only wrap others, or are nested too deeply.")
    return " ".join(notes)
