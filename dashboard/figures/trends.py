"""Plots the recent times of an op's workloads, each relative to its own first."""

from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import duration

CAPTION = "Each line is a workload, and higher is slower."
_MIN_RANGE_PCT = 10  # on each side of zero; a tighter axis would make noise look like a change
_MAX_TICKS = 8
_NAMES = {"slower": "slower in this run", "faster": "faster in this run", "same": "no change found in this run"}


def figure(rows: list[Record]) -> style.Figure:
    """Each row has `recent_times`, which ends with the latest run, and the `verdict` on that run."""
    traces: list[dict[str, Any]] = []
    named = set()
    for row in rows:
        times_us = row["recent_times"]
        kind = row["verdict"] if row["verdict"] in _NAMES else "same"
        colour, symbol = style.VERDICTS[kind]
        changes_pct = [100 * (time_us / times_us[0] - 1) for time_us in times_us]
        line = {"mode": "lines", "x": list(range(1 - len(times_us), 1)), "y": changes_pct}
        traces.append({"type": "scatter", **line, "line": {"color": colour, "width": 1.2}, "showlegend": False})
        hover = style.lines(row["workload"], row["dtype"], f"{duration(times_us[0])} to {duration(times_us[-1])}")
        end = {"mode": "markers", "x": [0], "y": changes_pct[-1:], "hovertext": [hover], **style.POINTS}
        marker = {"color": colour, "symbol": symbol, "size": 8}
        traces.append(
            {"type": "scatter", **end, "marker": marker, "name": _NAMES[kind], "showlegend": kind not in named}
        )
        named.add(kind)
    all_pct = [-_MIN_RANGE_PCT, _MIN_RANGE_PCT, *(change_pct for trace in traces for change_pct in trace["y"])]
    longest = max(len(row["recent_times"]) for row in rows)
    ticks = list(range(0, -longest, -(longest // _MAX_TICKS + 1)))
    return style.figure(
        traces,
        300,
        xaxis=style.axis("runs before this one", tickvals=ticks, ticktext=[str(-tick) for tick in ticks]),
        yaxis=style.axis("change in time since the first run shown, %", range=[1.1 * min(all_pct), 1.1 * max(all_pct)]),
        shapes=[style.rule("y", 0)],
        showlegend=True,
    )
