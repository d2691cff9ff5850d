"""Plots the subject's speed relative to its best alternative, with a point for each workload, by op."""

from kperf.dashboard.figures import style
from kperf.queries.frames import Record

_TICK_EXPONENTS = range(-10, 11)  # of two
_MAX_OP_LENGTH = 24
# The colour and symbol of each band. A higher ratio is better, so the triangles are the reverse of the verdicts'.
_BANDS = {
    "ahead": (style.GREEN, "triangle-up"),
    "level": style.VERDICTS["same"],
    "behind": (style.ORANGE, "triangle-down"),
    "not rated": style.VERDICTS["unknown"],
}


def _hover(row: Record) -> str:
    return style.lines(row["op"], f"{row['workload']} {row['dtype']}", f"{row['ratio']:.2f} × {row['best_other']}")


def figure(rows: list[Record], by: str = "op") -> style.Figure:
    ops = {op: position for position, op in enumerate(dict.fromkeys(row[by] for row in rows))}
    traces = []
    for band, (colour, symbol) in _BANDS.items():
        if band_rows := [row for row in rows if row["ratio_band"] == band and row["ratio"]]:
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": band,
                    "x": [ops[row[by]] for row in band_rows],
                    "y": [row["ratio"] for row in band_rows],
                    "marker": {"color": colour, "symbol": symbol, "size": 9, "opacity": 0.75},
                    "customdata": [row["id"] for row in band_rows],
                    "hovertext": [_hover(row) for row in band_rows],
                    **style.HOVER,
                }
            )
    bottom_margin_px = 36 + 5 * min(max(map(len, ops)), _MAX_OP_LENGTH)
    return style.figure(
        traces,
        250 + bottom_margin_px,
        xaxis=style.axis(
            tickvals=list(ops.values()),
            ticktext=[style.text(op, _MAX_OP_LENGTH) for op in ops],
            range=[-0.6, len(ops) - 0.4],
            tickangle=-30,
        ),
        yaxis=style.axis(
            "speed-up over the best alternative",
            type="log",
            tickvals=[2.0**n for n in _TICK_EXPONENTS],
            ticktext=[f"1/{2**-n}" if n < 0 else str(2**n) for n in _TICK_EXPONENTS],
        ),
        shapes=[style.rule("y", 1)],
        showlegend=True,
        margin=style.MARGIN | {"b": bottom_margin_px},
    )
