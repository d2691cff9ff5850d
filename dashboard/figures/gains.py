"""Plots the predicted and the measured gain of each arm of an experiment, with their ranges."""

from typing import Any, NamedTuple

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import estimate


class _Kind(NamedTuple):
    gain_key: str
    low_key: str
    high_key: str
    offset: float  # from the arm's line
    colour: str
    symbol: str


_KINDS = {
    "predicted": _Kind("predicted_us", "predicted_low_us", "predicted_high_us", -0.16, style.ORANGE, "diamond-open"),
    "measured": _Kind("measured_us", "low_us", "high_us", 0.16, style.BLUE, "circle"),
}


def _trace(name: str, kind: _Kind, arms: list[Record], us_per_unit: float) -> dict[str, Any]:
    shown = {position: arm for position, arm in enumerate(arms) if arm[kind.gain_key] is not None}

    def error_bars(key: str, sign: int) -> list[float | None]:
        return [
            None if arm[key] is None else max(sign * (arm[key] - arm[kind.gain_key]), 0) / us_per_unit
            for arm in shown.values()
        ]

    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [arm[kind.gain_key] / us_per_unit for arm in shown.values()],
        "y": [position + kind.offset for position in shown],
        "error_x": {
            "array": error_bars(kind.high_key, 1),
            "arrayminus": error_bars(kind.low_key, -1),
            "color": kind.colour,
            "thickness": 1.5,
        },
        "marker": {"color": kind.colour, "symbol": kind.symbol, "size": 10},
        "hovertext": [style.lines(arm["arm"], f"{name}: {estimate(arm[kind.gain_key])}") for arm in shown.values()],
        **style.POINTS,
    }


def figure(arms: list[Record]) -> style.Figure:
    gains_us = [arm[kind.gain_key] for arm in arms for kind in _KINDS.values() if arm[kind.gain_key] is not None]
    unit, us_per_unit = ("ms", 1000) if any(abs(gain_us) >= 1000 for gain_us in gains_us) else ("µs", 1)
    traces = [_trace(name, kind, arms, us_per_unit) for name, kind in _KINDS.items()]
    return style.figure(
        traces,
        100 + 42 * len(arms),
        xaxis=style.axis(f"{unit} saved per step", rangemode="tozero"),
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
