"""Plots a sweep: each implementation's time against the problem size, and its share of the speed of light."""

from typing import Any

from kperf.dashboard.address import to_measurement
from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.queries.implementations import Sweep, curves
from kperf.wording import duration, percent, size

_MAX_TICKS = 9
_SECOND_PLOT = {"xaxis": "x2", "yaxis": "y2", "showlegend": False}
_FLOOR_LINE = {"color": style.GREY, "width": 2, "dash": "dash"}


def figure(sweep: Sweep) -> style.Figure:
    """Returns both plots. The times span orders of magnitude, so only the second plot shows a gap of 10 %."""
    has_floors = any(row["floor_us"] for row in sweep.rows)
    traces: list[dict[str, Any]] = []
    for index, impl in enumerate(sweep.impls):
        for number, (mode, rows) in enumerate(_pieces([row for row in sweep.rows if row["impl"] == impl])):
            points = _points(index, rows) | {"mode": mode, "showlegend": number == 0}
            traces.append(points | {"y": [row["time_us"] for row in rows]})
            if has_floors:
                traces.append(points | {"y": [row["sol_pct"] for row in rows]} | _SECOND_PLOT)
    times_us = [row[name] for row in sweep.rows for name in ("time_us", "floor_us") if row[name]]
    axes = {"xaxis": _size_axis(sweep), "yaxis": style.log_axis("µs per call", times_us)}
    if has_floors:
        traces += _floors([row for row in sweep.rows if row["floor_us"]])
        axes["xaxis"] |= {"domain": [0, 0.47]}
        axes["xaxis2"] = _size_axis(sweep) | {"domain": [0.53, 1], "anchor": "y2"}
        axes["yaxis2"] = style.axis("% of the speed of light", anchor="x2", rangemode="tozero")
    return style.figure(traces, 380, showlegend=True, **axes)


def _pieces(rows: list[Record]) -> list[tuple[str, list[Record]]]:
    """Returns the rows of each line, and then those that no line joins, with Plotly's mode for them."""
    split = curves(rows)
    lone_rows = [curve[0] for curve in split if len(curve) == 1]
    lines = [("lines+markers", curve) for curve in split if len(curve) > 1]
    return [*lines, ("markers", lone_rows)] if lone_rows else lines


def _points(index: int, rows: list[Record]) -> dict[str, Any]:
    colour, symbol = style.series(index)
    return {
        "type": "scatter",
        "name": style.text(rows[0]["impl"]),
        "legendgroup": str(index),
        "x": [row["size"] for row in rows],
        "line": {"color": colour, "width": 1.5, "dash": "solid" if index < len(style.SERIES) else "dot"},
        "marker": {"color": colour, "symbol": symbol, "size": 7},
        "customdata": list(map(to_measurement, rows)),
        "hovertext": [_hover(row) for row in rows],
        **style.POINTS,
    }


def _floors(rows: list[Record]) -> list[dict[str, Any]]:
    """Returns the floors in both plots. Where implementations differ in a workload's floor, the lowest is drawn."""
    highest_first = sorted(rows, key=lambda row: -row["floor_us"])
    by_workload = {row["contest"]: row | {"impl": "floor"} for row in highest_first}
    common = {"type": "scatter", "name": "floor", "legendgroup": "floor", "hoverinfo": "skip", "line": _FLOOR_LINE}
    dash = {"symbol": "line-ew", "size": 14, "line": {"color": style.GREY, "width": 2}}
    traces: list[dict[str, Any]] = []
    for mode, piece in _pieces(sorted(by_workload.values(), key=lambda row: row["size"])):
        points = {"x": [row["size"] for row in piece], "y": [row["floor_us"] for row in piece]}
        look = {"mode": mode, "marker": dash} if mode == "markers" else {"mode": "lines"}
        traces.append({**common, **points, **look, "showlegend": not traces})
    ends = [rows[0]["size"], rows[-1]["size"]]
    return [*traces, {**common, "mode": "lines", "x": ends, "y": [100, 100], **_SECOND_PLOT}]


def _size_axis(sweep: Sweep) -> dict[str, Any]:
    sizes = sorted({row["size"] for row in sweep.rows})
    min_tick_ratio = (sizes[-1] / sizes[0]) ** (1 / _MAX_TICKS)
    ticks = sizes[:1]
    for value in sizes:
        if value >= min_tick_ratio * ticks[-1]:
            ticks.append(value)
    names = [size(value) if sweep.axis == "bytes" else f"{value:,}" for value in ticks]
    return style.log_axis(style.text(sweep.axis), sizes) | {"tickvals": ticks, "ticktext": names}


def _hover(row: Record) -> str:
    share = row["sol_pct"] and f"{percent(row['sol_pct'])} of the speed of light"
    return style.lines(row["impl"], row["workload"], duration(row["time_us"]), share)
