"""Plots a sweep: each implementation's time against the problem size, and its share of the speed of light."""

from itertools import cycle
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.queries.implementations import Sweep
from kperf.wording import duration, percent, size

_MAX_TICKS = 9
_DECADE_TICKS_RATIO = 100  # times that span a larger ratio get only one tick per decade


def figure(sweep: Sweep) -> style.Figure:
    """Returns both plots. The times span orders of magnitude, so only the second plot shows a gap of 10 %."""
    impls = sorted({row["impl"] for row in sweep.rows}, key=lambda impl: (impl != sweep.rows[0]["subject"], impl))
    floors = {row["size"]: row["floor_us"] for row in sweep.rows if row["floor_us"]}
    traces: list[dict[str, Any]] = []
    for index, (impl, (colour, symbol)) in enumerate(zip(impls, cycle(style.SERIES), strict=False)):
        impl_rows = [row for row in sweep.rows if row["impl"] == impl]
        line = {
            "type": "scatter",
            "mode": "lines+markers",
            "name": style.text(impl),
            "legendgroup": str(index),
            "x": [row["size"] for row in impl_rows],
            "line": {"color": colour, "width": 1.5, "dash": "solid" if index < len(style.SERIES) else "dot"},
            "marker": {"symbol": symbol, "size": 7},
            "customdata": [row["id"] for row in impl_rows],
            "hovertext": [_hover(row) for row in impl_rows],
            **style.POINTS,
        }
        traces.append(line | {"y": [row["time_us"] for row in impl_rows]})
        if floors:
            traces.append(
                line | {"y": [row["sol_pct"] for row in impl_rows], "xaxis": "x2", "yaxis": "y2", "showlegend": False}
            )
    axes: dict[str, Any] = {"xaxis": _size_axis(sweep), "yaxis": style.axis("µs per call", type="log", dtick="D2")}
    times = [*floors.values(), *(row["time_us"] for row in sweep.rows)]
    if max(times) > _DECADE_TICKS_RATIO * min(times):
        axes["yaxis"] |= {"dtick": 1}
    if floors:
        floor = {"type": "scatter", "mode": "lines", "name": "floor", "legendgroup": "floor", "hoverinfo": "skip"}
        dashed: dict[str, Any] = {"x": list(floors), "line": {"color": style.GREY, "width": 2, "dash": "dash"}}
        traces.append(floor | dashed | {"y": list(floors.values())})
        traces.append(floor | dashed | {"y": [100] * len(floors), "xaxis": "x2", "yaxis": "y2", "showlegend": False})
        axes["xaxis"] |= {"domain": [0, 0.47]}
        axes["xaxis2"] = _size_axis(sweep) | {"domain": [0.53, 1], "anchor": "y2"}
        axes["yaxis2"] = style.axis("% of the speed of light", anchor="x2", rangemode="tozero")
    axes["yaxis"] |= {"tickformat": ",~r"}
    return style.figure(traces, 380, showlegend=True, **axes)


def _size_axis(sweep: Sweep) -> dict[str, Any]:
    sizes = sorted({row["size"] for row in sweep.rows})
    min_tick_ratio = (sizes[-1] / sizes[0]) ** (1 / _MAX_TICKS)
    ticks = sizes[:1]
    for value in sizes:
        if value >= min_tick_ratio * ticks[-1]:
            ticks.append(value)
    names = [size(value) if sweep.axis == "bytes" else f"{value:,}" for value in ticks]
    return style.axis(style.text(sweep.axis), type="log", tickvals=ticks, ticktext=names)


def _hover(row: Record) -> str:
    share = row["sol_pct"] and f"{percent(row['sol_pct'])} of the speed of light"
    return style.lines(row["impl"], row["workload"], duration(row["time_us"]), share)
