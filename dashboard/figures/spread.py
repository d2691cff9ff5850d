"""Plots one measurement's times beside its floors."""

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import duration

_BARS = {
    "p90_us": ("p90", style.BLUE),
    "time_us": ("median", style.BLUE),
    "p10_us": ("p10", style.BLUE),
    "own_us": ("own time", style.GREEN),
    "expected_us": ("expected", style.GREY),
    "floor_us": ("floor", style.GREY),
    "latency_floor_us": ("latency floor", style.GREY),
}


def figure(row: Record) -> style.Figure:
    bars = [(title, colour, row[name]) for name, (title, colour) in _BARS.items() if row[name] is not None]
    titles, colours, times = zip(*bars, strict=True)
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": titles,
        "x": times,
        "marker": {"color": colours},
        "text": [duration(time_us) for time_us in times],
        "textposition": "outside",
        "hoverinfo": "skip",
    }
    return style.figure(
        [trace],
        80 + 30 * len(bars),
        xaxis=style.axis("µs", range=[0, 1.3 * max(times)]),
        yaxis=style.axis(autorange="reversed", ticksuffix=" "),
        margin={"l": 10, "r": 10, "t": 4, "b": 10},
        bargap=0.35,
    )
