"""A measurement over commits, with its change points."""

from kperf.dashboard.figures import style
from kperf.present.columns import cell
from kperf.queries.frames import Record
from kperf.wording import count, duration


def figure(points: list[Record]) -> style.Figure:
    names = [cell("commit_sha", point["commit_sha"]) or point["run"] for point in points]
    places = list(range(len(points)))
    trace = {
        "type": "scatter",
        "mode": "lines+markers",
        "x": places,
        "y": [point["time_us"] for point in points],
        "error_y": {
            "array": [point["max_us"] - point["time_us"] for point in points],
            "arrayminus": [point["time_us"] - point["min_us"] for point in points],
            "thickness": 1,
        },
        "line": {"color": style.BLUE, "width": 1.5},
        "marker": {"size": 9 if len(points) < 60 else 4},
        "customdata": [point["id"] for point in points],
        "hovertext": [
            style.lines(name, duration(p["time_us"]), count(p["runs"], "run"))
            for name, p in zip(names, points, strict=True)
        ],
        **style.POINTS,
    }
    steps = [(place - 0.5, point) for place, point in enumerate(points) if point["step"]]
    ticks = slice(None, None, len(points) // 14 + 1)
    return style.figure(
        [trace],
        340,
        xaxis=style.axis(
            "commit",
            tickvals=places[ticks],
            ticktext=[style.text(name, 20) for name in names[ticks]],
            range=[-0.6, len(points) - 0.4],
        ),
        # A range that hugs the points would make noise look like a step.
        yaxis=style.axis(
            "µs per call", range=[0.92 * min(p["min_us"] for p in points), 1.08 * max(p["max_us"] for p in points)]
        ),
        shapes=[style.rule("x", place, "dash") for place, _ in steps],
        annotations=[
            {
                "x": place,
                "y": 1,
                "yref": "paper",
                "yanchor": "bottom",
                "showarrow": False,
                "text": f"{p['step']} {p['change_pct']:+.1f} %",
            }
            for place, p in steps
        ],
    )
