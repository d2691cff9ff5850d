"""A subject's ratio to the best alternative: a mark per workload, by op."""

from kperf.dashboard.figures import style
from kperf.queries.frames import Record

_POWERS = range(-10, 11)
_LONGEST = 24  # letters of an op's name
_BANDS = {"ahead": "faster", "level": "same", "behind": "slower", "not rated": "unknown"}


def figure(rows: list[Record]) -> style.Figure:
    ops = {op: place for place, op in enumerate(dict.fromkeys(row["op"] for row in rows))}
    traces = []
    for band, like in _BANDS.items():
        colour, symbol = (
            style.VERDICTS[like][0],
            {"ahead": "triangle-up", "behind": "triangle-down"}.get(band, style.VERDICTS[like][1]),
        )
        if own := [row for row in rows if row["ratio_band"] == band and row["ratio"]]:
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": band,
                    "x": [ops[row["op"]] for row in own],
                    "y": [row["ratio"] for row in own],
                    "marker": {"color": colour, "symbol": symbol, "size": 9, "opacity": 0.75},
                    "customdata": [row["id"] for row in own],
                    "hovertext": [
                        style.lines(r["op"], f"{r['workload']} {r['dtype']}", f"{r['ratio']:.2f} × {r['best_other']}")
                        for r in own
                    ],
                    **style.HOVER,
                }
            )
    below_px = 36 + 5 * min(max(map(len, ops)), _LONGEST)
    return style.figure(
        traces,
        250 + below_px,
        xaxis=style.axis(
            tickvals=list(ops.values()),
            ticktext=[style.text(op, _LONGEST) for op in ops],
            range=[-0.6, len(ops) - 0.4],
            tickangle=-30,
        ),
        yaxis=style.axis(
            "times as fast",
            type="log",
            tickvals=[2.0**n for n in _POWERS],
            ticktext=[f"1/{2**-n}" if n < 0 else str(2**n) for n in _POWERS],
        ),
        shapes=[style.rule("y", 1)],
        showlegend=True,
        margin=style.MARGIN | {"b": below_px},
    )
