"""Plots a comparison's changes with their intervals, over a band that marks the changes too small to count."""

from typing import Any

from kperf.dashboard.address import to_measurement
from kperf.dashboard.figures import style
from kperf.present.changes import row_names
from kperf.queries.frames import Record
from kperf.wording import short_shape

_USUAL_ROWS = 25
_MAX_ROWS = 100  # if more than the usual number of rows are slower or faster


def _trace(verdict: str, rows: dict[int, Record]) -> dict[str, Any]:
    """Returns the points of one verdict. The keys of `rows` are their positions on the y axis."""
    colour, symbol = style.VERDICTS[verdict]

    def error_bars(key: str) -> list[float | None]:
        return [None if row[key] is None else abs(row[key] - row["change_pct"]) for row in rows.values()]

    return {
        "type": "scatter",
        "mode": "markers",
        "name": verdict,
        "x": [row["change_pct"] for row in rows.values()],
        "y": list(rows),
        "error_x": {
            "array": error_bars("high_pct"),
            "arrayminus": error_bars("low_pct"),
            "color": colour,
            "thickness": 1.5,
        },
        "marker": {"color": colour, "symbol": symbol, "size": 10},
        "customdata": [row["id"] and to_measurement(row) for row in rows.values()],
        "hovertext": [
            style.lines(row["label"], short_shape(row["shape"]), row["regime"], f"{row['change_pct']:+.1f} %")
            for row in rows.values()
        ],
        **style.POINTS,
    }


def figure(rows: list[Record], min_change_pct: float) -> tuple[style.Figure, int]:
    """Returns the figure, with the slower and faster rows first, and the number of rows that it omits."""
    on_both = [row for row in rows if row["change_pct"] is not None]
    on_both.sort(key=lambda row: {"slower": 0, "faster": 1}.get(row["verdict"], 2))
    changed_count = sum(row["verdict"] in ("slower", "faster") for row in on_both)
    shown = on_both[: max(_USUAL_ROWS, min(changed_count, _MAX_ROWS))]
    traces = []
    for verdict in style.VERDICTS:
        if verdict_rows := {position: row for position, row in enumerate(shown) if row["verdict"] == verdict}:
            traces.append(_trace(verdict, verdict_rows))
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": -min_change_pct, "x1": min_change_pct}
    drawn = style.figure(
        traces,
        110 + 24 * len(shown),
        xaxis=style.axis("change in time, % (changes inside the band do not count)"),
        yaxis=style.axis(
            tickvals=list(range(len(shown))),
            ticktext=[f"{style.text(label, 44)} {style.text(rest, 48)} " for label, rest in row_names(shown, on_both)],
            range=[len(shown) - 0.5, -0.5],
        ),
        shapes=[
            band | {"fillcolor": style.GREY, "opacity": 0.15, "line": {"width": 0}, "layer": "below"},
            style.rule("x", 0),
        ],
        showlegend=True,
    )
    return drawn, len(on_both) - len(shown)
