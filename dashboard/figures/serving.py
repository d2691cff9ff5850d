"""Plots a serving engine's step time, against the batch size and over time."""

from collections.abc import Sequence
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import count, duration

_MAX_POINTS = 1500  # per regime
_SLOWEST_POINTS = 150  # these are always drawn too
_LOG_SCALE_RATIO = 20  # times that span a larger ratio get a logarithmic axis


def _thinned(steps: list[Record]) -> list[Record]:
    if len(steps) <= _MAX_POINTS:
        return steps
    slowest = sorted(steps, key=lambda step: -step["step_us"])[:_SLOWEST_POINTS]
    return steps[:: len(steps) // _MAX_POINTS + 1] + slowest


def _points(steps: Sequence[Record], x: str, divisor: float) -> list[dict[str, Any]]:
    traces = []
    for number, regime in enumerate(dict.fromkeys(step["regime"] for step in steps)):
        regime_steps = _thinned([step for step in steps if step["regime"] == regime and step[x] is not None])
        colour, symbol = style.series(number)
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": style.text(regime),
                "x": [step[x] / divisor for step in regime_steps],
                "y": [step["step_us"] / 1e3 for step in regime_steps],
                "marker": {"color": colour, "symbol": symbol, "size": 7, "opacity": 0.7},
                "hovertext": [_hover(step) for step in regime_steps],
                **style.POINTS,
            }
        )
    return traces


def _hover(step: Record) -> str:
    amounts = [count(int(step[f"{noun}s"]), noun) for noun in ("request", "token") if step[f"{noun}s"] is not None]
    return style.lines(f"{step['regime']} {step['number']}", duration(step["step_us"]), ", ".join(amounts))


def _figure(steps: Sequence[Record], traces: list[dict[str, Any]], xaxis: dict[str, Any]) -> style.Figure:
    times = [step["step_us"] for step in steps if step["step_us"]]
    yaxis = style.axis("step, ms", rangemode="tozero")
    if max(times) > _LOG_SCALE_RATIO * min(times):
        yaxis = style.log_axis("step, ms", (time_us / 1e3 for time_us in times))
    return style.figure(traces, 300, xaxis=xaxis, yaxis=yaxis, showlegend=True)


def by_batch(steps: Sequence[Record]) -> style.Figure:
    max_requests = max((step["requests"] for step in steps if step["requests"]), default=0)
    xaxis = style.axis(
        "requests in the batch", range=[0, 1.05 * max_requests + 0.5], dtick=1 if max_requests < 8 else None
    )
    return _figure(steps, _points(steps, "requests", 1), xaxis)


def over_time(steps: Sequence[Record]) -> style.Figure:
    return _figure(steps, _points(steps, "start_us", 1e6), style.axis("seconds since the first step"))
