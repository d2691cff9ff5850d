"""A comparison's changes with their intervals, beside the band of changes that do not matter."""

from kperf.dashboard.figures import style
from kperf.present.changes import row_names
from kperf.queries.frames import Record
from kperf.wording import short_shape

_MOST_ROWS = 25


def figure(rows: list[Record], min_change_pct: float) -> tuple[style.Figure, int]:
    """Also returns how many rows it leaves out. Those that are slower or faster come first."""
    on_both = [row for row in rows if row["change_pct"] is not None]
    on_both.sort(key=lambda row: {"slower": 0, "faster": 1}.get(row["verdict"], 2))
    changed = sum(row["verdict"] in ("slower", "faster") for row in on_both)
    shown = on_both[: max(_MOST_ROWS, min(changed, 4 * _MOST_ROWS))]
    traces = []
    for verdict, (colour, symbol) in style.VERDICTS.items():
        if own := [(place, row) for place, row in enumerate(shown) if row["verdict"] == verdict]:
            ends = [
                [None if row[end] is None else abs(row[end] - row["change_pct"]) for _, row in own]
                for end in ("high_pct", "low_pct")
            ]
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": verdict,
                    "x": [row["change_pct"] for _, row in own],
                    "y": [place for place, _ in own],
                    "error_x": {"array": ends[0], "arrayminus": ends[1], "color": colour, "thickness": 1.5},
                    "marker": {"color": colour, "symbol": symbol, "size": 10},
                    "customdata": [row["id"] for _, row in own],
                    "hovertext": [
                        style.lines(r["label"], short_shape(r["shape"]), r["regime"], f"{r['change_pct']:+.1f} %")
                        for _, r in own
                    ],
                    **style.POINTS,
                }
            )
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": -min_change_pct, "x1": min_change_pct}
    drawn = style.figure(
        traces,
        110 + 24 * len(shown),
        xaxis=style.axis("change in time, % (the band is too small to matter)"),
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
