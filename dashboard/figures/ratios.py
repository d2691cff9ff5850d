"""Plots the subject's speed relative to its best alternative, with a point for each workload, by op."""

from typing import Any

from kperf.dashboard.address import to_measurement
from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import count

_MIN_RANGE = (0.8, 1.25)  # a tighter axis would make noise look like a lead
_MAX_OP_LENGTH = 24
_MAX_NAMED_OPS = 45  # more names would lie on each other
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
    is_named = len({row[by] for row in rows}) <= _MAX_NAMED_OPS
    if not is_named:
        rows = sorted((row for row in rows if row["ratio"]), key=lambda row: row["ratio"])
    ops = {op: position for position, op in enumerate(dict.fromkeys(row[by] for row in rows))}
    traces: list[dict[str, Any]] = []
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
                    "customdata": list(map(to_measurement, band_rows)),
                    "hovertext": [_hover(row) for row in band_rows],
                    **style.HOVER,
                }
            )
    names = style.short_names(list(ops), _MAX_OP_LENGTH) if is_named else []
    title = "" if is_named else f"{count(len(ops), by)}, from the lowest ratio; point at one for its name"
    bottom_margin_px = 36 + 5 * max(map(len, names), default=0)
    return style.figure(
        traces,
        290 + bottom_margin_px,
        xaxis=style.axis(
            title,
            tickvals=list(range(len(names))),
            ticktext=[style.text(name) for name in names],
            range=[-0.6, len(ops) - 0.4],
            tickangle=-30,
        ),
        yaxis=style.log_axis("speed-up, ×", [*_MIN_RANGE, *(ratio for trace in traces for ratio in trace["y"])]),
        shapes=[style.rule("y", 1)],
        showlegend=True,
        margin=style.MARGIN | {"b": bottom_margin_px},
    )
