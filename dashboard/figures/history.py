"""Plots a measurement across commits, with its change points."""

from kperf.dashboard.figures import style
from kperf.present.columns import cell
from kperf.queries.frames import Record
from kperf.wording import count, duration

_MAX_TICKS = 14
_MANY_POINTS = 60  # from here on, the markers are small
_Y_MARGIN = 0.08  # an axis that fits the points tightly would make noise look like a change


def figure(points: list[Record]) -> style.Figure:
    names = [cell("commit_sha", point["commit_sha"]) or point["run"] for point in points]
    positions = list(range(len(points)))
    trace = {
        "type": "scatter",
        "mode": "lines+markers",
        "x": positions,
        "y": [point["time_us"] for point in points],
        "error_y": {
            "array": [point["max_us"] - point["time_us"] for point in points],
            "arrayminus": [point["time_us"] - point["min_us"] for point in points],
            "thickness": 1,
        },
        "line": {"color": style.BLUE, "width": 1.5},
        "marker": {"size": 9 if len(points) < _MANY_POINTS else 4},
        "customdata": [point["id"] for point in points],
        "hovertext": [
            style.lines(name, duration(point["time_us"]), count(point["runs"], "run"))
            for name, point in zip(names, points, strict=True)
        ],
        **style.POINTS,
    }
    change_points = [(position - 0.5, point) for position, point in enumerate(points) if point["step"]]
    ticks = slice(None, None, len(points) // _MAX_TICKS + 1)
    min_us = min(point["min_us"] for point in points)
    max_us = max(point["max_us"] for point in points)
    return style.figure(
        [trace],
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
