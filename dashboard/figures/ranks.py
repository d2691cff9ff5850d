"""Plots a job: each rank's step, which rank arrives last, and bus bandwidth by message size."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kperf.dashboard.figures import style
from kperf.queries.frames import Record
from kperf.wording import count, duration, size

_PARTS = {
    "compute_us": ("compute", style.BLUE),
    "exposed_comm_us": ("transfer", style.PINK),
    "wait_us": ("waiting for other ranks", "#ecd0e1"),
    "unmatched_us": ("transfer or waiting", "#b9a3c9"),
    "host_wait_us": ("waiting for its host", "#e9c84a"),
    "other_idle_us": ("other idle", style.GREY),
}
_MAX_SPACED_BARS = 48  # with more ranks, the bars touch
_MAX_LABELLED_RANKS = 24  # with more ranks, not every one gets a tick
_MAX_NAMED_STRAGGLERS = 4
Link = Callable[[Record], str]


def _bars(ranks: Sequence[Record], values: list[float], hover: list[str], link: Link, **more: Any) -> dict[str, Any]:
    numbers = [row["rank"] for row in ranks]
    links = [link(row) for row in ranks]
    return {"type": "bar", "x": numbers, "y": values, "hovertext": hover, "customdata": links, **style.HOVER, **more}


def _layout(ranks: Sequence[Record], heights: Sequence[float]) -> dict[str, Any]:
    """Returns the common layout. It labels the stragglers, because one bar among hundreds is easily missed."""
    stragglers = [(row, height) for row, height in zip(ranks, heights, strict=True) if row["is_straggler"]][
        :_MAX_NAMED_STRAGGLERS
    ]
    arrow = {"ax": 0, "ay": -18, "arrowhead": 2, "arrowcolor": style.ORANGE}
    return {
        "xaxis": style.axis("rank", showgrid=False, dtick=1 if ranks[-1]["rank"] < _MAX_LABELLED_RANKS else None),
        "bargap": 0 if len(ranks) > _MAX_SPACED_BARS else 0.25,
        "annotations": [{"x": row["rank"], "y": y, "text": f"rank {row['rank']}", **arrow} for row, y in stragglers],
    }


def _part_bars(ranks: Sequence[Record], part: str, link: Link) -> dict[str, Any]:
    name, colour = _PARTS[part]
    times_us = [0 if row[part] is None else row[part] for row in ranks]
    hover = [
        style.lines(f"rank {row['rank']}", row["host"], f"{name}: {duration(time_us)}")
        for row, time_us in zip(ranks, times_us, strict=True)
    ]
    times_ms = [time_us / 1e3 for time_us in times_us]
    return _bars(ranks, times_ms, hover, link, name=name, marker={"color": colour, "line": {"width": 0}})


def split(ranks: Sequence[Record], columns: Sequence[str], link: Link) -> style.Figure:
    traces = [_part_bars(ranks, part, link) for part in _PARTS if part in columns]
    heights = [row["step_us"] / 1e3 for row in ranks]
    yaxis = style.axis("ms per step", range=[0, 1.15 * max(heights)])
    return style.figure(traces, 340, barmode="stack", yaxis=yaxis, **_layout(ranks, heights))


def last_arrivals(ranks: Sequence[Record], link: Link) -> style.Figure:
    shares = [100 * row["last_arrivals"] / max(row["matched"], 1) for row in ranks]
    hover = [f"rank {row['rank']} arrives last in {row['last_arrivals']:,} of {row['matched']:,}" for row in ranks]
    colours = [style.ORANGE if row["is_straggler"] else style.BLUE for row in ranks]
    marker = {"color": colours, "line": {"color": colours, "width": [1 if share else 0 for share in shares]}}
    yaxis = style.axis("% of its collectives", range=[0, 1.2 * max(*shares, 1)])
    return style.figure([_bars(ranks, shares, hover, link, marker=marker)], 300, yaxis=yaxis, **_layout(ranks, shares))


def bandwidth(rows: Sequence[Record], curves: Mapping[tuple[str, int], list[tuple[int, float]]]) -> style.Figure:
    traces: list[dict[str, Any]] = []
    for number, key in enumerate(dict.fromkeys((row["kind"], row["group_size"]) for row in rows)):
        kind, group_size = key
        group = [row for row in rows if (row["kind"], row["group_size"]) == key]
        name = f"{kind}, {count(group_size or 0, 'rank')}"
        colour, symbol = style.SERIES[number % len(style.SERIES)]
        if number >= len(style.SERIES):
            symbol += "-open"
        points = {
            "x": [row["bytes"] for row in group],
            "y": [row["busbw_gbs"] for row in group],
            "marker": {"color": colour, "symbol": symbol, "size": 10},
            "hovertext": [_hover(row) for row in group],
            **style.POINTS,
        }
        traces.append({"type": "scatter", "mode": "markers", "name": name, "legendgroup": name, **points})
        if curve := curves.get(key):
            x, y = map(list, zip(*curve, strict=True))
            line = {"line": {"color": colour, "width": 1.5, "dash": "dot"}, "hoverinfo": "skip", "showlegend": False}
            traces.append({"type": "scatter", "mode": "lines", "x": x, "y": y, "legendgroup": name, **line})
    xaxis = style.log_axis("bytes", (size_bytes for trace in traces for size_bytes in trace["x"]), has_si_prefixes=True)
    return style.figure(
        traces, 300 + 8 * len(traces), xaxis=xaxis, yaxis=style.axis("GB/s", rangemode="tozero"), showlegend=True
    )


def _hover(row: Record) -> str:
    figures = f"{duration(row['time_us'])}, {row['busbw_gbs']:.3g} GB/s"
    sol = None if row["sol_pct"] is None else f"{row['sol_pct']:.1f} % of the ceiling"
    return style.lines(f"{row['kind']} of {size(row['bytes'])}", figures, sol, row["ceiling"])
