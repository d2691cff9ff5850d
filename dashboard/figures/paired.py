"""Plots one table of an experiment: each process's change against the reference, and their geometric mean."""

from itertools import cycle
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import duration


def figure(cells: list[Record], processes: list[Record]) -> style.Figure:
    """Returns the figure. If the processes are not paired, or not recorded, it shows the times themselves."""
    settings = {params: position for position, params in enumerate(dict.fromkeys(cell["params"] for cell in cells))}
    arms = list(dict.fromkeys(row["arm"] for row in processes or cells))
    traces: list[dict[str, Any]] = []
    for index, (arm, (colour, symbol)) in enumerate(zip(arms, cycle(style.SERIES), strict=False)):
        arm_cells = [cell for cell in cells if cell["arm"] == arm]
        if processes:
            dots = [(row["params"], row["change_pct"], _hover(row)) for row in processes if row["arm"] == arm]
        else:
            dots = [
                (cell["params"], time_us, style.lines(arm, duration(time_us)))
                for cell in arm_cells
                for time_us in cell["times"] or [cell["median_us"]]
            ]
        offset = 0.5 * ((index + 0.5) / len(arms) - 0.5)  # spreads the arms over half the distance between settings
        common: dict[str, Any] = {"type": "scatter", "mode": "markers", "legendgroup": str(index)}
        process_markers = {
            "name": style.text(arm),
            "x": [settings[params] + offset for params, _, _ in dots],
            "y": [value for _, value, _ in dots],
            "hovertext": [hover for _, _, hover in dots],
            "marker": {"color": colour, "symbol": symbol, "size": 8, "opacity": 0.7},
        }
        mean_markers = {
            "x": [settings[cell["params"]] + offset for cell in arm_cells],
            "y": [cell["geomean_change_pct" if processes else "median_us"] for cell in arm_cells],
            "marker": {"symbol": "line-ew", "size": 26, "line": {"color": colour, "width": 2}},
            "showlegend": False,
            "hoverinfo": "skip",
        }
        traces += [common | style.POINTS | process_markers, common | mean_markers]
    caption = "each point is a process, and the dash is their " + ("geometric mean" if processes else "median")
    return style.figure(
        traces,
        380,
        xaxis=style.axis(
            caption,
            tickvals=list(settings.values()),
            ticktext=[style.text(params, 24) for params in settings],
            range=[-0.5, len(settings) - 0.5],
        ),
        yaxis=style.axis("% slower than the reference") if processes else style.axis("µs", type="log"),
        shapes=[style.rule("y", 0)] if processes else [],
        showlegend=True,
    )


def _hover(process: Record) -> str:
    times = f"{duration(process['time_us'])} against {duration(process['reference_us'])}"
    return style.lines(f"{process['arm']}, process {process['process']}", times, f"{process['change_pct']:+.2f} %")
