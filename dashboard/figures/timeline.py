"""Converts a sample step to the arrays that assets/timeline.js draws."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.timeline import Picture, Slice, Track
from kperf.records.sample import Series
from kperf.trace.builder import Interned
from kperf.wording import duration, estimate, short_shape

Link = Callable[[Any], str | None]  # from a measurement's id to its URL
_DARK_TEXT = "#14181f"
_LIGHT_TEXT = "#ffffff"
_MAX_NAME_LENGTH = 200
# The bands by their lowest SOL. Orange and blue stay distinct under the common kinds of colour blindness.
SOL_BANDS = {
    0: ("under 25 %", "#c4580a"),
    25: ("25 to 50 %", "#f0ab5c"),
    50: ("50 to 75 %", "#8fc1ee"),
    75: ("over 75 %", "#1f6fc4"),
}
UNRATED = {"no floor": style.GREY, "collective": style.PINK}
CHANGED = "changed, floor unknown", style.GREEN
GAPS = {
    "host": ("waiting for the host", "#e9c84a"),
    "unexplained": ("issued, but not started", "#8d6fd1"),
    "other": ("another regime or process", "#b9c0cb"),
}
API_CALLS = {"call": "#7cc4ca", "blocking call": "#4a5568"}
_HOST_COLOURS = API_CALLS | {"loader": "#e9c84a", "op": "#cfd6e2"}
_CURVES = {"bandwidth": ("DRAM", style.BLUE), "memory": ("tensors", "#7d8db3")}
_RANGE_COLOUR = "#aab6cc"
_DARK_COLOURS = {"#c4580a", "#1f6fc4", "#8d6fd1", "#4a5568", style.GREEN}


def _launch_colour_and_tooltip(picture: Picture, row_index: int) -> tuple[str, list[str]]:
    row = picture.rows[row_index]
    title = f"{row.label} {short_shape(row.shape)}".strip()
    is_changed = row_index != row.position  # the rows of the replayed step come after the traced ones
    if is_changed:
        time = f"A call would take {estimate(row.time_us)} instead of {duration(picture.rows[row.position].time_us)}"
    else:
        time = f"A call takes {duration(row.time_us)}"
    if row.kind == "collective":
        return UNRATED["collective"], [title, time if is_changed else "Its time includes waiting for other ranks."]
    if row.sol_pct is not None and row.floor_us is not None:
        _, colour = SOL_BANDS[max(lowest for lowest in SOL_BANDS if lowest <= row.sol_pct)]
        return colour, [title, f"{time}; floor {duration(row.floor_us)}, SOL {row.sol_pct:.0f} %"]
    if is_changed:
        _, colour = CHANGED
        return colour, [title, f"{time}. Its new floor is unknown."]
    if row.peak_pct is not None:
        return UNRATED["no floor"], [title, f"{time}, at {row.peak_pct:.0f} % of the peak bandwidth. It has no SOL."]
    return UNRATED["no floor"], [title, "It has no floor."]


def _appearance(picture: Picture, span: Slice, link: Link) -> dict[str, Any]:
    """Returns the colours and texts of a slice. `keeps` means that it is not dimmed while a finding is highlighted."""
    look: dict[str, Any] = {"name": span.name[:_MAX_NAME_LENGTH], "marked": span.is_marked}
    if span.row is not None:
        row = picture.rows[span.row]
        look["href"] = link(row.id)
        look["colour"], look["lines"] = _launch_colour_and_tooltip(picture, span.row)
        # A label such as `gate_up_proj` says more than a kernel's name, but one such as `aten::mm` says less.
        if row.kind == "op" and "::" not in row.label:
            look["caption"] = row.label[:_MAX_NAME_LENGTH]
    elif span.kind in GAPS:
        cause, colour = GAPS[span.kind]
        lines = ["The GPU is idle while the host runs this call."] if span.name else []
        look |= {"name": look["name"] or cause, "colour": colour, "lines": lines, "keeps": True}
    else:
        if span.kind == "frame":  # its path starts like that of every other frame
            path, _, function = span.name.rpartition(": ")
            look["caption"] = f"{function} {path.rpartition('/')[2]}"[:_MAX_NAME_LENGTH]
        colour = _HOST_COLOURS.get(span.kind, _RANGE_COLOUR)
        look |= {"colour": colour, "lines": [span.kind], "keeps": "call" not in span.kind}
    return look | {"ink": _LIGHT_TEXT if look["colour"] in _DARK_COLOURS else _DARK_TEXT}


def _with_host_delayed(track: Track, delay_us: float) -> Track:
    if track.section != "host":
        return track
    return track._replace(slices=[span._replace(start_us=span.start_us + delay_us) for span in track.slices])


def _end_us(track: Track) -> float:
    return track.slices[-1].start_us + track.slices[-1].time_us


def _curve(name: str, series: Series, delay_us: float) -> dict[str, Any]:
    title, colour = _CURVES[name]
    divisor, unit = (1e6, "MB") if series.unit == "bytes" else (1, series.unit)
    top = max(series.values) / divisor
    if series.most:
        top = max(series.most, top)
    return {
        "section": "gpu",
        "name": title,
        "start": [round(edge / 1e3 + delay_us, 3) for edge in series.edges[:-1]],
        "time": [(after - before) / 1e3 for before, after in pairwise(series.edges)],
        "value": [round(value / divisor, 1) for value in series.values],
        "most": top or 1,  # the browser divides by it
        "unit": unit,
        "colour": colour,
    }


def drawing(picture: Picture, link: Link = lambda _: None) -> dict[str, Any]:
    sections = {"host": "Host", "gpu": "GPU"}
    delay_us = 0.0
    host_ends_us = [_end_us(track) for track in picture.tracks if track.section == "host" and track.slices]
    if host_ends_us and max(host_ends_us) < picture.begin_us:
        # The host had issued the whole step before the GPU began it. The empty time between would fill the picture.
        sections["host"] = f"Host, which ran {duration(picture.begin_us)} earlier than it is drawn"
        delay_us = picture.begin_us
        picture = picture._replace(tracks=[_with_host_delayed(track, delay_us) for track in picture.tracks])
    # Slices that differ only in their first two fields, which are the times, share one appearance.
    appearances = Interned()
    tracks = [
        {
            "section": track.section,
            "name": track.name,
            "start": [round(span.start_us, 3) for span in track.slices],
            "time": [round(span.time_us, 3) for span in track.slices],
            "look": [appearances[span[2:]] for span in track.slices],
        }
        for track in picture.tracks
    ]
    # The memory curve is on the host's clock.
    curves = [_curve(name, series, delay_us if name == "memory" else 0) for name, series in picture.series.items()]
    stream_count = sum(track.section == "gpu" for track in picture.tracks)
    extents_us = [(track.slices[0].start_us, _end_us(track)) for track in picture.tracks if track.slices]
    if picture.replayed_us:
        per_step = "for a step like this one" if len(picture.classes) > 1 else "per step"
        sections["replay"] = f"Replayed, with no profiler: {estimate(picture.replayed_us)} {per_step}"
        extents_us.append((picture.begin_us, picture.begin_us + picture.replayed_us))
    return {
        "tracks": [*tracks[:stream_count], *curves, *tracks[stream_count:]],
        "looks": [_appearance(picture, Slice(0, 0, *fields), link) for fields in appearances],
        "dims": any(is_marked for *_, is_marked in appearances),
        "sections": sections,
        "step": picture.number,
        "ends": {"replay": picture.begin_us + picture.replayed_us} if picture.replayed_us else {},
        "extent": [min(start for start, _ in extents_us), max(picture.end_us, *(end for _, end in extents_us))],
    }
