"""A serving engine's step time: against the batch's size, and over time."""

from collections.abc import Sequence
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import count, duration

_MOST_POINTS = 1500  # of a regime. The slowest steps are always among them


def _thinned(steps: list[Record]) -> list[Record]:
    if len(steps) <= _MOST_POINTS:
        return steps
    slowest = sorted(steps, key=lambda step: -step["step_us"])[: _MOST_POINTS // 10]
    return steps[:: len(steps) // _MOST_POINTS + 1] + slowest


def _points(steps: Sequence[Record], x: str, per: float) -> list[dict[str, Any]]:
    traces = []
    for number, regime in enumerate(dict.fromkeys(step["regime"] for step in steps)):
        own = _thinned([step for step in steps if step["regime"] == regime and step[x] is not None])
        colour, symbol = style.SERIES[number % len(style.SERIES)]
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": style.text(regime),
                "x": [step[x] / per for step in own],
                "y": [step["step_us"] / 1e3 for step in own],
                "marker": {"color": colour, "symbol": symbol, "size": 7, "opacity": 0.7},
                "hovertext": [_hover(step) for step in own],
                **style.POINTS,
            }
        )
    return traces


def _hover(step: Record) -> str:
    amounts = [count(int(step[f"{noun}s"]), noun) for noun in ("request", "token") if step[f"{noun}s"] is not None]
    return style.lines(f"{step['regime']} {step['number']}", duration(step["step_us"]), ", ".join(amounts))


def _figure(steps: Sequence[Record], traces: list[dict[str, Any]], xaxis: dict[str, Any]) -> style.Figure:
    times = [step["step_us"] for step in steps if step["step_us"]]
    scale = {"type": "log"} if max(times) > 20 * min(times) else {"rangemode": "tozero"}
    return style.figure(traces, 300, xaxis=xaxis, yaxis=style.axis("step, ms", **scale), showlegend=True)


def by_batch(steps: Sequence[Record]) -> style.Figure:
    most = max(step["requests"] or 0 for step in steps)
    xaxis = style.axis("requests in the batch", range=[0, 1.05 * most + 0.5], dtick=1 if most < 8 else None)
    return _figure(steps, _points(steps, "requests", 1), xaxis)


def over_time(steps: Sequence[Record]) -> style.Figure:
    return _figure(steps, _points(steps, "start_us", 1e6), style.axis("seconds since the first step"))
