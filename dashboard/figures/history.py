"""Plots a measurement across commits, with its change points."""

from typing import Any

from kperf.dashboard.address import to_measurement
from kperf.dashboard.figures import style
from kperf.present.changes import commit_name
from kperf.queries.frames import Record
from kperf.wording import count, duration

_MAX_TICKS = 14
_MANY_POINTS = 60  # from here on, the markers are small
_Y_MARGIN = 0.08  # an axis that fits the points tightly would make noise look like a change


def _trace(points: dict[int, Record], **more: Any) -> dict[str, Any]:
    """The keys of `points` are their positions on the x axis."""
    return {
        "type": "scatter",
        "x": list(points),
        "y": [point["time_us"] for point in points.values()],
        "customdata": list(map(to_measurement, points.values())),
        "hovertext": [
            style.lines(commit_name(point), duration(point["time_us"]), count(point["runs"], "run"), point["result"])
            for point in points.values()
        ],
        **style.POINTS,
        **more,
    }


def figure(points: list[Record]) -> style.Figure:
    names = list(map(commit_name, points))
    positions = list(range(len(points)))
    right = {position: point for position, point in enumerate(points) if not point["result"]}
    wrong = {position: point for position, point in enumerate(points) if point["result"]}
    ranges = {
        "array": [point["max_us"] - point["time_us"] for point in right.values()],
        "arrayminus": [point["time_us"] - point["min_us"] for point in right.values()],
        "thickness": 1,
    }
    line = {"color": style.BLUE, "width": 1.5}
    marker = {"size": 9 if len(points) < _MANY_POINTS else 4}
    traces = [_trace(right, mode="lines+markers", error_y=ranges, line=line, marker=marker, showlegend=False)]
    if wrong:
        cross = {"color": style.ORANGE, "symbol": "x", "size": 12}
        traces.append(_trace(wrong, mode="markers", marker=cross, name="wrong result", showlegend=True))
    change_points = [(position - 0.5, point) for position, point in enumerate(points) if point["step"]]
    ticks = slice(None, None, len(points) // _MAX_TICKS + 1)
    min_us = min(point["min_us"] for point in points)
    max_us = max(point["max_us"] for point in points)
    return style.figure(
        traces,
        340,
        xaxis=style.axis(
            "commit",
            tickvals=positions[ticks],
            ticktext=[style.text(name, 20) for name in names[ticks]],
            range=[-0.6, len(points) - 0.4],
        ),
        yaxis=style.axis("µs per call", range=[(1 - _Y_MARGIN) * min_us, (1 + _Y_MARGIN) * max_us]),
        shapes=[style.rule("x", position, "dash") for position, _ in change_points],
        annotations=[
            {
                "x": position,
                "y": 1,
                "yref": "paper",
                "yanchor": "bottom",
                "showarrow": False,
                "text": f"{point['step']} {point['change_pct']:+.1f} %",
            }
            for position, point in change_points
        ],
    )
