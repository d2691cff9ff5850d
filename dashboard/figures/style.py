"""The style that all figures share.

Text and grid colours come from the style sheet, so that one figure suits both themes.
"""

import html
import math
from collections.abc import Iterable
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
_LOG_PADDING = 0.06  # of the span, on each side of the values
_MIN_LOG_PADDING = 0.02  # in decades
# Asked for more ticks than this, Plotly labels every digit of a decade, and 70, 80 and 90 collide.
_MIN_LOG_TICKS = 3
_MAX_LOG_TICKS = 8
_TICKS_WITHIN_DECADE = 5  # there Plotly spaces them evenly


def series(index: int) -> tuple[str, str]:
    """Returns a colour and a symbol. Once the colours are used up, they return with other symbols."""
    lap, position = divmod(index, len(SERIES))
    colour, _ = SERIES[position]
    _, symbol = SERIES[(position + lap) % len(SERIES)]
    return colour, symbol


def text(value: object, max_length: int = 90) -> str:
    """Shortens the text and escapes it, because Plotly interprets some HTML in its labels."""
    shown = str(value)
    return html.escape(shown if len(shown) <= max_length else f"{shown[: max_length - 1]}…", quote=False)


def short_names(names: list[str], max_length: int) -> list[str]:
    """Returns names that stay distinct. Long ones lose the words that all share, and then their middle."""
    if max(map(len, names), default=0) <= max_length:
        return names
    shared = set.intersection(*(set(name.split()) for name in names))
    own_words = [" ".join(word for word in name.split() if word not in shared) or name for name in names]
    half = max_length // 2
    cut = [name if len(name) <= max_length else f"{name[: half - 1]}…{name[-half:]}" for name in own_words]
    return next((shorter for shorter in (cut, own_words) if len(set(shorter)) == len(names)), names)


def lines(*values: object) -> str:
    return "<br>".join(text(value) for value in values if value)


def rule(axis: str, at: float, dash: str = "solid") -> dict[str, Any]:
    """Returns a line across the plot, at a value of the axis `x` or `y`."""
    other = "y" if axis == "x" else "x"
    across = {f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1, f"{axis}0": at, f"{axis}1": at}
    return {"type": "line", **across, "line": {"color": GREY, "width": 1, "dash": dash}, "layer": "below"}


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 10}, "automargin": True, "zeroline": False, **settings}


def log_axis(title: str, values: Iterable[float], has_si_prefixes: bool = False) -> dict[str, Any]:
    """Returns a logarithmic axis that spans the values, and labels each tick with its whole value.

    The ticks are not fixed, so that they follow a zoom. The unit belongs in the title, since Plotly would put
    a suffix only on the powers of ten.
    """
    exponents = [math.log10(value) for value in values if value > 0] or [0]
    padding = max(_LOG_PADDING * (max(exponents) - min(exponents)), _MIN_LOG_PADDING)
    low = min(exponents) - padding
    high = max(exponents) + padding
    return axis(
        title,
        type="log",
        range=[low, high],
        nticks=_TICKS_WITHIN_DECADE
        if high - low < 1
        else min(max(math.ceil(high - low), _MIN_LOG_TICKS), _MAX_LOG_TICKS),
        tickformat="~s" if has_si_prefixes else ",~r",
    )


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
