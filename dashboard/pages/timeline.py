"""Timeline: the sample step, with the launches that a finding changes, and the step replayed without it."""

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
from kperf.wording import count, duration, percent

_HOW = "Hold Ctrl and scroll to zoom, and drag to move, or use +, − and the arrow keys. Click a launch to open it."
_SERIES = {
    "bandwidth": "DRAM is the sampled bandwidth, up to its peak.",
    "memory": "Tensors is the memory that PyTorch has allocated, at the host's times.",
}


def picture_of(connection: Connection, scope: scopes.Scope, params: ui.Params) -> timeline.Picture:
    if scope.focus is None:
        raise KperfError(timeline.NO_SAMPLE)
    regime, index = scope.focus.regime, next(iter(ui.whole_numbers(params, "sample")), None)
    positions = [each.position for each in scope.ticked(params)]
    return timeline.picture(connection, regime, positions, bool(params.get("replay")), index)


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    try:
        picture = picture_of(connection, scope, params)
    except KperfError as error:
        return scope.page(ui.empty("No timeline", str(error)))
    assert scope.focus
    regime, key = scope.focus.regime, uuid4().hex
    listed = {str(each.position): each for each in regime.findings} if regime.steps else {}
    chosen = scope.ticked(params)
    view = {name: params[name] for name in ("findings", "replay", "sample") if params.get(name)}
    launches = sum(each.kind == "launch" for track in picture.tracks if track.section == "gpu" for each in track.slices)
    which = f"Step {picture.number:,} of {regime.steps:,}" if regime.steps else "The whole trace"
    which += ", in part" if picture.is_part else ""
    canvas = html.Canvas(id="timeline", tabIndex=0, **{"data-key": key, "aria-label": "Timeline of the sample step"})  # type: ignore[arg-type]
    return scope.page(
        *scope.narrowed(),
        ui.row(
            *_choices(listed, view),
            _classes(picture),
            ui.download("timeline.json", {}, "Download for Perfetto", **scope.params, **view),
        ),
        ui.card(
            f"{which}: {duration(picture.end_us - picture.begin_us)}, {count(launches, 'launch')}",
            _key(picture),
            html.Div([canvas, html.Div(id="timeline-tip", hidden=True)], className="timeline"),
            dcc.Store("timeline-data", data=figures.drawing(picture) | {"key": key}),
            aside=[
                html.Button(text, value=value, className="button zoom")
                for text, value in (("Zoom in", "+"), ("Zoom out", "-"), ("Whole step", "0"))
            ],
            note=_note(picture),
        ),
        *(ui.notice(f"{findings.sentence(finding, True)} {finding.change}") for finding in chosen),
    )


def _choices(listed: dict[str, Any], view: ui.Params) -> list[Any]:
    if not listed:
        return []
    titles = {position: findings.title(each) for position, each in listed.items()}
    value = view.get("findings")
    titles |= {value: f"Findings {value}"} if value and value not in titles else {}
    return [
        ui.picker("findings", "Highlight a finding", value, titles, "sample", width=420, unset="none", titles=titles),
        ui.picker("replay", "Replayed step", view.get("replay"), ["shown"], width=130, unset="hidden"),
    ]


def _classes(picture: timeline.Picture) -> Any:
    titles = {
        str(index): f"Step {each.number:,}, " + (f"part {index + 1}" if each.is_part else percent(100 * each.share))
        for index, each in enumerate(picture.classes)
    }
    return (
        ui.picker("sample", "Class of steps", str(picture.sample), titles, "zoom", 150, titles=titles)
        if len(titles) > 1
        else None
    )


def _note(picture: timeline.Picture) -> str:
    notes = [_HOW]
    for name, series in picture.series.items():
        notes.append(_SERIES[name])
        if series.is_reduced:
            notes.append(f"It is reduced to {len(series.values):,} points, each the highest of its stretch.")
    notes += [f"{count(picture.hidden, 'range')} are nested too deeply to show."] if picture.hidden else []
    return " ".join(notes)


def _key(picture: timeline.Picture) -> Any:
    def entries(title: str, colours: Any) -> list[Any]:
        return [html.B(title), *(html.Span([html.I(style={"background": colour}), name]) for name, colour in colours)]

    launches = entries("SOL", [*figures.SOL_BANDS.values(), *figures.UNRATED.items()])
    launches += entries("Replayed", [figures.CHANGED]) if picture.replayed_us else []
    return html.Div([*launches, *entries("Idle", figures.GAPS.values())], className="key")
