"""An experiment's arms: the gain that was predicted beside the one that was measured, each with its range."""

from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import estimate

# The keys of a gain and of its range, its distance from the arm's line, and its mark.
_KINDS = {
    "predicted": (("predicted_us", "predicted_low_us", "predicted_high_us"), -0.16, style.ORANGE, "diamond-open"),
    "measured": (("measured_us", "low_us", "high_us"), 0.16, style.BLUE, "circle"),
}


def figure(arms: list[Record]) -> style.Figure:
    largest_us = max(abs(arm[key] or 0) for arm in arms for key in ("predicted_us", "measured_us"))
    unit, scale = ("ms", 1000) if largest_us >= 1000 else ("µs", 1)
    traces: list[dict[str, Any]] = []
    for name, ((gain, low, high), shift, colour, symbol) in _KINDS.items():
        own = [(place, arm) for place, arm in enumerate(arms) if arm[gain] is not None]
        above, below = (
            [None if arm[end] is None else max(sign * (arm[end] - arm[gain]), 0) / scale for _, arm in own]
            for end, sign in ((high, 1), (low, -1))
        )
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "x": [arm[gain] / scale for _, arm in own],
                "y": [place + shift for place, _ in own],
                "error_x": {"array": above, "arrayminus": below, "color": colour, "thickness": 1.5},
                "marker": {"color": colour, "symbol": symbol, "size": 10},
                "hovertext": [style.lines(arm["arm"], f"{name}: {estimate(arm[gain])}") for _, arm in own],
                **style.POINTS,
            }
        )
    return style.figure(
        traces,
        100 + 42 * len(arms),
        xaxis=style.axis(f"{unit} off the step", rangemode="tozero"),
        yaxis=style.axis(
            tickvals=list(range(len(arms))),
            ticktext=[
                f"{style.text(arm['arm'], 40)} ({style.text(arm['outcome'].partition(':')[0], 20)}) " for arm in arms
            ],
            range=[len(arms) - 0.5, -0.5],
        ),
        shapes=[style.rule("x", 0)],
        showlegend=True,
    )
