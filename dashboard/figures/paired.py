"""An experiment's screen: each process's change against the reference, and their geometric mean."""

from itertools import cycle
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import duration


def figure(cells: list[Record], processes: list[Record]) -> style.Figure:
    """Where the processes are not paired, or not recorded, the times themselves are drawn."""
    settings = {params: place for place, params in enumerate(dict.fromkeys(cell["params"] for cell in cells))}
    arms = list(dict.fromkeys(row["arm"] for row in processes or cells))
    traces: list[dict[str, Any]] = []
    for index, (arm, (colour, symbol)) in enumerate(zip(arms, cycle(style.SERIES), strict=False)):
        own = [cell for cell in cells if cell["arm"] == arm]
        if processes:
            dots = [(p["params"], p["change_pct"], _hover(p)) for p in processes if p["arm"] == arm]
        else:
            dots = [
                (c["params"], t, style.lines(arm, duration(t))) for c in own for t in c["times"] or [c["median_us"]]
            ]
        shift = 0.5 * ((index + 0.5) / len(arms) - 0.5)
        shared = {"type": "scatter", "mode": "markers", "legendgroup": str(index)}
        traces += [
            shared | style.POINTS | {
                "name": style.text(arm),
                "x": [settings[params] + shift for params, _, _ in dots],
                "y": [value for _, value, _ in dots],
                "hovertext": [hover for _, _, hover in dots],
                "marker": {"color": colour, "symbol": symbol, "size": 8, "opacity": 0.7},
            },
            shared | {
                "x": [settings[cell["params"]] + shift for cell in own],
                "y": [cell["geomean_change_pct" if processes else "median_us"] for cell in own],
                "marker": {"symbol": "line-ew", "size": 26, "line": {"color": colour, "width": 2}},
                "showlegend": False,
                "hoverinfo": "skip",
            },
        ]  # fmt: skip
    caption = "a mark per process; a dash for their " + ("geometric mean" if processes else "median")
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
