"""Plots one table of an experiment: each process's change against the reference, and their geometric mean."""

from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import duration

_MAX_NAME_LENGTH = 48
_ARM_PX = 14
_SETTING_GAP_PX = 16
_MIN_PLOT_PX = 90


def figure(cells: list[Record], processes: list[Record]) -> style.Figure:
    """Returns the figure. If the processes are not paired, or not recorded, it shows the times themselves."""
    settings = {params: position for position, params in enumerate(dict.fromkeys(cell["params"] for cell in cells))}
    arms = list(dict.fromkeys(row["arm"] for row in processes or cells))
    traces: list[dict[str, Any]] = []
    for index, arm in enumerate(arms):
        colour, symbol = style.series(index)
        arm_cells = [cell for cell in cells if cell["arm"] == arm]
        if processes:
            dots = [(row["params"], row["change_pct"], _hover(row)) for row in processes if row["arm"] == arm]
        else:
            dots = [
                (cell["params"], time_us, style.lines(arm, duration(time_us)))
                for cell in arm_cells
                for time_us in cell["times"] or [cell["median_us"]]
            ]
        offset = 0.7 * ((index + 0.5) / len(arms) - 0.5)  # leaves a gap between the settings
        common: dict[str, Any] = {"type": "scatter", "mode": "markers", "legendgroup": str(index)}
        process_markers = {
            "name": style.text(arm),
            "y": [settings[params] + offset for params, _, _ in dots],
            "x": [value for _, value, _ in dots],
            "hovertext": [hover for _, _, hover in dots],
            "marker": {"color": colour, "symbol": symbol, "size": 8, "opacity": 0.7},
        }
        mean_markers = {
            "y": [settings[cell["params"]] + offset for cell in arm_cells],
            "x": [cell["geomean_change_pct" if processes else "median_us"] for cell in arm_cells],
            "marker": {"symbol": "line-ns", "size": 16, "line": {"color": colour, "width": 2}},
            "showlegend": False,
            "hoverinfo": "skip",
        }
        traces += [common | style.POINTS | process_markers, common | mean_markers]
    if processes:
        xaxis = style.axis("change in time, % (a point is a process, and the dash their geometric mean)")
    else:
        times_us = (time_us for trace in traces for time_us in trace["x"] if time_us)
        xaxis = style.log_axis("µs (a point is a process, and the dash their median)", times_us)
    plot_px = max(len(settings) * (_ARM_PX * len(arms) + _SETTING_GAP_PX), _MIN_PLOT_PX)
    return style.figure(
        traces,
        plot_px + style.MARGIN["t"] + style.MARGIN["b"],
        xaxis=xaxis,
        yaxis=style.axis(
            tickvals=list(settings.values()),
            ticktext=[f"{style.text(name)} " for name in style.short_names(list(settings), _MAX_NAME_LENGTH)],
            range=[len(settings) - 0.5, -0.5],
        ),
        shapes=[style.rule("x", 0)] if processes else [],
        showlegend=True,
    )


def _hover(process: Record) -> str:
    times = f"{duration(process['time_us'])} against {duration(process['reference_us'])}"
    return style.lines(
        process["params"], f"{process['arm']}, process {process['process']}", times, f"{process['change_pct']:+.2f} %"
    )
