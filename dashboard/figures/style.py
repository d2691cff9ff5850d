"""The style that all figures share.

Text and grid colours come from the style sheet, so that one figure suits both themes.
"""

import html
from typing import Any

Figure = dict[str, Any]

# These stay distinct under the common kinds of colour blindness. A symbol or a word always repeats what a colour says.
BLUE = "#3585d6"
ORANGE = "#e0821b"
GREEN = "#1a9e77"
PINK = "#c46aa3"
GREY = "#8a93a1"
SERIES = list(zip((BLUE, ORANGE, GREEN, PINK, GREY), ("circle", "diamond", "square", "triangle-up", "x"), strict=True))
VERDICTS = {
    "slower": (ORANGE, "triangle-up"),
    "faster": (GREEN, "triangle-down"),
    "same": (BLUE, "circle"),
    "unknown": (GREY, "circle-open"),
}
CONFIG: Any = {"displayModeBar": False, "responsive": True}
# Room for the usual labels and a legend. Plotly widens a margin that is too small, but draws everything twice to do so.
MARGIN = {"l": 84, "r": 16, "t": 40, "b": 48}
HOVER = {"hovertemplate": "%{hovertext}<extra></extra>"}
POINTS = HOVER | {"cliponaxis": False}  # a marker on an axis, as at zero, is drawn whole


def text(value: object, max_length: int = 90) -> str:
    """Shortens the text and escapes it, because Plotly interprets some HTML in its labels."""
    shown = str(value)
    return html.escape(shown if len(shown) <= max_length else f"{shown[: max_length - 1]}…", quote=False)


def lines(*values: object) -> str:
    return "<br>".join(text(value) for value in values if value)


def rule(axis: str, at: float, dash: str = "solid") -> dict[str, Any]:
    """Returns a line across the plot, at a value of the axis `x` or `y`."""
    other = "y" if axis == "x" else "x"
    across = {f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1, f"{axis}0": at, f"{axis}1": at}
    return {"type": "line", **across, "line": {"color": GREY, "width": 1, "dash": dash}, "layer": "below"}


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 10}, "automargin": True, "zeroline": False, **settings}


def figure(data: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    base = {
        "height": height,
        "margin": MARGIN,
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": GREY},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "itemsizing": "constant"},
        "hoverlabel": {"align": "left", "bgcolor": "#20242c", "font": {"color": "#fff"}},
        "hovermode": "closest",
    }
    return {"data": data, "layout": base | layout}
