"""Plots the roofline, and time against bytes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from kperf.dashboard.address import to_measurement
from kperf.dashboard.figures import style
from kperf.dashboard.figures.labels import Labels, Name
from kperf.queries.frames import Record, records
from kperf.roofline.hardware import PEAK_CLASSES, Profile
from kperf.wording import count, duration, percent, short_shape

Point = Callable[[Record], tuple[float, float]]
RIVALS = "rivals"
# By a row's section: the name, colour and symbol of its series.
_SECTIONS = {
    RIVALS: ("rivals", *style.SERIES[4]),
    "plan": ("in the plan", *style.SERIES[0]),
    "outside": ("outside the plan", *style.SERIES[1]),
    None: ("measurements", *style.SERIES[0]),
}
_HOLLOW_NOTE = "A hollow point mostly waits for other kernels."
_NEGLIGIBLE_PCT = 0.5  # of the GPU time
_MAX_LABELLED_POINTS = 12
_MAX_LABEL_LENGTH = 30
_AXIS_MARGIN = 2  # an axis starts this factor below its lowest value
_ROOF_LABEL_ROOM = 30  # the intensity axis extends this factor to the right, for the roofs' labels
_LINE_SHARE = 0.037  # of the roofline's height, which a line of text takes


def _is_drawn(table: pd.DataFrame) -> "pd.Series[bool]":
    """Returns which rows can be drawn. The plots have roofs for DRAM and compute, but none for a link."""
    return table["floor_us"].notna() & (table["roof"] != "link") & ~table["leftover"].astype(bool)


def _own_pct(table: pd.DataFrame) -> "pd.Series[float]":
    """Returns each row's share of the GPU time. A record may state only its traced share, which includes waiting."""
    own_ratio = (table["own_us"] / table["time_us"]).fillna(1)
    return table["share_pct"].fillna(table["traced_share_pct"] * own_ratio).fillna(0)


def left_out(table: pd.DataFrame) -> str | None:
    """Returns a sentence about the rows that cannot be drawn, if there are any."""
    missing = table[~_is_drawn(table) & (table["weight_us"] > 0)]
    if missing.empty:
        return None
    reasons = missing["floor_note"].where(missing["floor_us"].isna(), "a link limits it, not DRAM")
    reason = missing["weight_us"].groupby(reasons).sum().idxmax()
    share = percent(100 * missing["weight_us"].sum() / table["weight_us"].sum())
    return f"Not drawn: {count(len(missing), 'row')}, with {share} of the GPU time. For most of that, {reason}."


def plots(table: pd.DataFrame, profiles: list[Profile]) -> Iterator[tuple[str, style.Figure, str]]:
    """Yields a title, a figure and a caption for each plot that has points."""
    for profile in profiles:
        drawn = table.assign(own_pct=_own_pct(table))[(table["hardware"] == profile.name) & _is_drawn(table)]
        drawn = drawn.assign(
            bytes=drawn["expected_bytes"].fillna(drawn["bytes"]).fillna(drawn["counted_bytes"]),
            flops=drawn["expected_flops"].fillna(drawn["flops"]),
        )
        rows = [row for row in records(drawn) if row["bytes"]]
        note = _HOLLOW_NOTE
        if any(row["bytes"] / row["time_us"] > profile.ceilings["bandwidth"].value * 1e3 for row in rows):
            note += " A point faster than DRAM may have its data in L2."
        if any(row["expected_bytes"] for row in rows):
            note += " Work that depends on routing or a mask is drawn as expected, and may be less."
        if with_flops := [row for row in rows if row["flops"]]:
            caption = f"A point's area grows with its own time. {note}"
            if without_flops := len(rows) - len(with_flops):
                caption += f" Rows without FLOPs ({without_flops}) are in the next plot."
            axis_tflops = _lowest_tflops(with_flops) / _AXIS_MARGIN
            if any(row["tflops"] < axis_tflops for row in with_flops):
                caption += " Some rows with negligible time may lie below the axis."
            yield f"Roofline of {profile.name}", _roofline(with_flops, profile), caption
        if rows:
            caption = f"Tuning could save the height above the line, unless a row is compute-bound. {note}"
            yield f"Time against bytes on {profile.name}", _time_against_bytes(rows, profile), caption


def _size(row: Record) -> float:
    return 8 + 4 * math.sqrt(min(row["own_pct"], 100))


def _points(rows: list[Record], point: Point, names: dict[int, Name]) -> list[dict[str, Any]]:
    """Returns the markers, and an invisible line that takes their hovers and clicks.

    A name is its marker's own text, so that it follows a zoom and is hidden with its series.
    Among overlapping markers Plotly picks the smallest, but on a line it picks the nearest point.
    """
    beside = {id_: name for id_, name in names.items() if not name.leader_end}
    traces: list[dict[str, Any]] = []
    for section, (name, colour, symbol) in _SECTIONS.items():
        if section_rows := [row for row in rows if row["section"] == section]:
            # The named points have a trace of their own, since Plotly is slow to draw thousands of empty texts.
            named = [row for row in section_rows if row["id"] in beside]
            unnamed = [row for row in section_rows if row["id"] not in beside]
            if unnamed:
                traces.append(_trace(unnamed, point, name, mode="markers", **_markers(unnamed, colour, symbol)))
            if named:
                texts = {
                    "mode": "markers+text",
                    "text": [style.text(beside[row["id"]].text) for row in named],
                    "textposition": [beside[row["id"]].position for row in named],
                    "showlegend": not unnamed,
                }
                traces.append(_trace(named, point, name, **texts, **_markers(named, colour, symbol)))
            for row in unnamed:
                if (point_name := names.get(row["id"])) and point_name.leader_end:
                    traces.append(_leader(point(row), point_name.leader_end, point_name) | {"legendgroup": name})
            section_rows = sorted(section_rows, key=_size)  # among equally near points, Plotly picks the last
            links = {
                "customdata": list(map(to_measurement, section_rows)),
                "hovertext": list(map(_hover, section_rows)),
                **style.HOVER,
            }
            traces.append(_trace(section_rows, point, name, mode="lines", line={"width": 0}, showlegend=False, **links))
    return traces


def _markers(rows: list[Record], colour: str, symbol: str) -> dict[str, Any]:
    marker = {
        "color": colour,
        "symbol": [f"{symbol}-open" if "overlapped" in row["flags"] else symbol for row in rows],
        "size": list(map(_size, rows)),
        "opacity": 0.75,
        "line": {"width": 1, "color": colour},
    }
    return {"marker": marker, "hoverinfo": "skip"}


def _leader(start: tuple[float, float], end: tuple[float, float], name: Name) -> dict[str, Any]:
    x, y = map(list, zip(start, end, strict=True))
    text = {"mode": "lines+text", "text": ["", style.text(name.text)], "textposition": [name.position] * 2}
    return _line(x, y) | text | {"line": {"color": style.GREY, "width": 0.8}}


def _trace(rows: list[Record], point: Point, name: str, **more: Any) -> dict[str, Any]:
    x, y = zip(*map(point, rows), strict=True)
    return {"type": "scatter", "name": name, "legendgroup": name, "x": x, "y": y, **more}


class _LineLabel(NamedTuple):
    x: float
    y: float
    text: str
    direction: int = -1  # to the left
    is_rising: bool = False


def _figure(
    lines: list[dict[str, Any]],
    line_labels: list[_LineLabel],
    rows: list[Record],
    point: Point,
    axes: list[dict[str, Any]],
    height: int,
) -> style.Figure:
    """Returns the figure with its lines labelled, and its largest points too where there is room."""
    xaxis, yaxis = axes
    labels = Labels(xaxis["range"], yaxis["range"], height)
    for row in rows:
        labels.keep_clear(*point(row), _size(row))
    for line_label in line_labels:
        labels.label_line(*line_label)
    for line in lines:
        labels.keep_clear_of_line(line["x"], line["y"])
    names = {}
    largest: dict[str, Record] = {}
    own_rows = [row for row in rows if row["section"] != RIVALS]
    for row in sorted(own_rows, key=_size, reverse=True)[:_MAX_LABELLED_POINTS]:
        largest.setdefault(row["label"].rpartition("::")[2], row)
    for text, row in zip(style.short_names(list(largest), _MAX_LABEL_LENGTH), largest.values(), strict=True):
        if name := labels.name_point(*point(row), _size(row), text):
            names[row["id"]] = name
    return style.figure(
        lines + _points(rows, point, names),
        height,
        xaxis=xaxis,
        yaxis=yaxis,
        annotations=labels.annotations,
        hoverdistance=26,
    )


def _hover(row: Record) -> str:
    if row["sol_pct"] is None:
        floor = f"its measured traffic takes {duration(row['floor_us'])} at the peak bandwidth"
    else:
        floor = f"floor {duration(row['floor_us'])}, SOL {row['sol_pct']:.1f} %"
    figures = f"{duration(row['time_us'])}, {floor}"
    if row["expected_us"] is not None:
        figures += f", expected {duration(row['expected_us'])}"
    gain = None if row["recoverable_us"] is None else f"{duration(row['recoverable_us'])} recoverable per call"
    return style.lines(
        row["label"], short_shape(row["shape"]), row["impl"], figures, gain, row["peak_class"], row["flags"]
    )


def _line(x: list[float], y: list[float], dash: str = "solid") -> dict[str, Any]:
    line = {"color": style.GREY, "width": 1.5, "dash": dash}
    return {"type": "scatter", "mode": "lines", "x": x, "y": y, "line": line, "hoverinfo": "skip", "showlegend": False}


def _lowest_tflops(rows: list[Record]) -> float:
    """Returns the lowest rate among the rows that matter. An op on a few elements would stretch the axis."""
    has_shares = any(row["own_pct"] for row in rows)
    skipped_pct = 0.0
    for row in sorted(rows, key=lambda row: row["tflops"]):
        skipped_pct += row["own_pct"] if has_shares else 100  # an unknown share may be large
        if skipped_pct >= _NEGLIGIBLE_PCT:
            break
    return float(row["tflops"])


def _roof_labels(peaks: dict[float, list[str]], min_ratio: float) -> dict[float, str]:
    """Returns the label of each roof. A roof within `min_ratio` of the one above has no room, and shares its label."""
    texts_by_roof: dict[float, list[str]] = {}
    previous_peak = math.inf
    for peak in sorted(peaks, reverse=True):
        roof = peak if previous_peak > min_ratio * peak else min(texts_by_roof)
        texts_by_roof.setdefault(roof, []).append(f"{', '.join(peaks[peak])}: {peak:,.4g}")
        previous_peak = peak
    return {roof: f"{'; '.join(texts)} TFLOP/s" for roof, texts in texts_by_roof.items()}


def _roofline(rows: list[Record], profile: Profile) -> style.Figure:
    bandwidth_tbs = profile.ceilings["bandwidth"].value / 1e3  # the slope of the memory roof
    peaks: dict[float, list[str]] = {}
    for name in PEAK_CLASSES:
        if name in profile.ceilings:
            peaks.setdefault(profile.ceilings[name].value, []).append(name)
    intensities = [row["flops"] / row["bytes"] for row in rows]
    left = min(*intensities, 1) / 2
    right = max(*intensities, *(peak / bandwidth_tbs for peak in peaks)) * _ROOF_LABEL_ROOM
    ridge = max(peaks) / bandwidth_tbs if peaks else right
    roofs = [_line([left, ridge], [left * bandwidth_tbs, ridge * bandwidth_tbs])]
    for peak in peaks:
        roofs.append(_line([peak / bandwidth_tbs, right], [peak, peak], "solid" if peak == max(peaks) else "dot"))
    bottom = min(left * bandwidth_tbs, _lowest_tflops(rows)) / _AXIS_MARGIN
    top = 1.5 * max(ridge * bandwidth_tbs, *(row["tflops"] for row in rows))
    labels = [
        _LineLabel(right, peak, text) for peak, text in _roof_labels(peaks, (top / bottom) ** _LINE_SHARE).items()
    ]
    middle = math.sqrt(left * ridge)
    labels.append(_LineLabel(middle, middle * bandwidth_tbs, f"{bandwidth_tbs * 1e3:,.0f} GB/s", is_rising=True))
    axes = [style.log_axis("FLOP per byte", (left, right)), style.log_axis("TFLOP/s", (bottom, top))]
    return _figure(roofs, labels, rows, lambda row: (row["flops"] / row["bytes"], row["tflops"]), axes, 500)


def _time_against_bytes(rows: list[Record], profile: Profile) -> style.Figure:
    bytes_per_us = profile.ceilings["bandwidth"].value * 1e3
    times_us = [row["time_us"] for row in rows]
    sizes = [row["bytes"] for row in rows]
    latency = profile.ceiling("latency")
    min_us = latency.value if latency else min(times_us) / 10
    knee = min_us * bytes_per_us  # where the memory floor meets the latency floor
    left = min(sizes) / _AXIS_MARGIN
    right = max(*sizes, knee) * _AXIS_MARGIN
    start = max(left, knee)
    floors = [_line([start, right], [start / bytes_per_us, right / bytes_per_us])]
    labels = [_LineLabel(right, right / bytes_per_us, "memory floor", is_rising=True)]
    if latency and left < knee:
        floors.append(_line([left, knee], [min_us, min_us], "dot"))
        labels.append(_LineLabel(left, min_us, f"latency floor: {min_us:g} µs", direction=1))
    axes = [
        style.log_axis("bytes per call", (left, right), has_si_prefixes=True),
        style.log_axis("µs per call", [*times_us, *floors[0]["y"]]),
    ]
    return _figure(floors, labels, rows, lambda row: (row["bytes"], row["time_us"]), axes, 460)
