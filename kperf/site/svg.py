"""Draws the dashboard's figures as static SVG. Plotly's script would add 4.7 MB to what a reader loads.

It knows the part of Plotly's format that those figures use: scatter traces, error bars, rules, bands and labels.
Horizontal positions are percentages, so a plot fits any screen while its text keeps its size.
"""

import html
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from markupsafe import Markup

from kperf.dashboard.figures import labels, style
from kperf.present.document import printable
from kperf.site.axes import Axis

Trace = dict[str, Any]

_LETTER_PX = 6.6
_PHONE_PX = 280  # the width of a plot's frame
_DESKTOP_PX = 1100
_MIN_TICK_PX = 16  # between slanted labels
_SLANT = 0.72  # the height of a slanted label, as a share of its length
_DASHES = {"dash": "6 4", "dot": "2 3"}
_TEXT_ANCHORS = {"middle right": "start", "middle left": "end"}
_SPARKLINE_PX = (72, 20)
_MIN_SPARKLINE_SPAN = 0.2  # of the time; a tighter range would make noise look like a change


def _text(plotly_text: str) -> str:
    """Returns markup for a figure's text. It is escaped already, but is escaped anew so that nothing rests on that."""
    return html.escape(printable(html.unescape(plotly_text.replace("<br>", "\n"))))


def _each(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value] * count


def _colour(trace: Trace) -> str:
    marker = trace.get("marker", {})
    return str(marker.get("color") or (marker.get("line") or trace.get("line", {})).get("color", style.BLUE))


def _marker(symbol: str, size: float, x: str, y: float, title: str = "") -> str:
    hollow = ' fill="transparent"' if symbol.endswith("-open") else ""
    place = f'x="{x}" y="{y:.1f}" width="{size:.3g}" height="{size:.3g}"'
    return f'<use href="#{symbol.removesuffix("-open")}" {place}{hollow}>{title and f"<title>{title}</title>"}</use>'


def _stroke(line: dict[str, Any], colour: str) -> str:
    dashes = _DASHES.get(line.get("dash", ""), "none")
    return f'stroke="{colour}" stroke-width="{line.get("width", 1)}" stroke-dasharray="{dashes}"'


class _Panel:
    """One pair of axes with its traces."""

    def __init__(self, layout: dict[str, Any], traces: list[Trace], number: str) -> None:
        self.traces = traces
        self.shapes = [] if number else layout.get("shapes", [])
        self.annotations = [] if number else layout.get("annotations", [])
        self.height = layout["height"] - layout["margin"]["t"] - layout["margin"]["b"]
        self.x = Axis(layout[f"xaxis{number}"], self._values("x"))
        self.y = Axis(layout[f"yaxis{number}"], self._values("y"))

    def _values(self, axis: str) -> list[float]:
        values = [value for trace in self.traces for value in trace[axis]]
        values += [end for trace in self.traces for _, *ends in _error_bars(trace, axis) for end in ends]
        own_shapes = [shape for shape in self.shapes if shape.get(f"{axis}ref") != "paper"]
        return values + [shape[f"{axis}{end}"] for shape in own_shapes for end in (0, 1)]

    def _left(self, value: float) -> str:
        return f"{100 * self.x.share(value):.2f}%"

    def _top(self, share: float) -> float:
        return float(self.height * (1 - share))

    def _points(self, trace: Trace) -> dict[int, tuple[float, float]]:
        pairs = enumerate(zip(trace["x"], trace["y"], strict=True))
        return {index: (x, y) for index, (x, y) in pairs if self.x.can_show(x) and self.y.can_show(y)}

    def markup(self, panel_count: int) -> str:
        x_ticks = self.x.ticks()
        y_ticks = self.y.ticks()
        longest_px = _LETTER_PX * max((len(label) for _, label in x_ticks), default=0)
        left_px = 12 + _LETTER_PX * max((len(label) for _, label in y_ticks), default=0)
        shares = sorted(share for share, _ in x_ticks)
        nearest = min((right - left for left, right in pairwise(shares)), default=1)
        needed_px = (longest_px + 4) / max(nearest, 0.001)  # the width at which level labels do not touch
        fit = "tight" if needed_px > _DESKTOP_PX / panel_count else "snug" if needed_px > _PHONE_PX else "loose"
        fit += " named" if left_px > _PHONE_PX / 3 else ""  # a phone has no room for names beside the frame
        if fit.startswith("tight"):
            left_px = max(left_px, _SLANT * _LETTER_PX * len(x_ticks[0][1]))
        min_px = left_px + max(_MIN_TICK_PX * len(x_ticks), _PHONE_PX / 2)
        sizes = f"--left:{left_px:.0f}px;--slanted:{_SLANT * longest_px + 20:.0f}px;--least:{min_px:.0f}px"
        sizes += f";--row:{self.height / max(len(y_ticks), 1):.0f}px"
        parts = [*self._grid(x_ticks, y_ticks), *map(self._shape, self.shapes), self._lines()]
        parts += [
            *map(self._markers, self.traces),
            *map(self._names, self.traces),
            *map(self._annotation, self.annotations),
        ]
        return (
            f'<div class="panel {fit}" style="{sizes}"><div class="y-title">{_text(self.y.title)}</div>'
            f'<div class="frame"><svg height="{self.height}" role="img">{"".join(parts)}</svg></div>'
            f'<div class="x-title">{_text(self.x.title)}</div></div>'
        )

    def _grid(self, x_ticks: list[tuple[float, str]], y_ticks: list[tuple[float, str]]) -> Iterator[str]:
        for share, label in x_ticks:
            yield (
                f'<svg x="{100 * share:.2f}%" y="{self.height}" class="x-tick">'
                f'<path d="M0 0v-{self.height}"/><text y="16">{_text(label)}</text></svg>'
            )
        for share, label in y_ticks:
            yield (
                f'<svg y="{self._top(share):.1f}" class="y-tick">'
                f'<line x2="100%"/><text x="-6" y="4">{_text(label)}</text></svg>'
            )

    def _shape(self, shape: dict[str, Any]) -> str:
        def shares(name: str, axis: Axis) -> list[float]:
            ends = [shape[f"{name}0"], shape[f"{name}1"]]
            return ends if shape.get(f"{name}ref") == "paper" else [axis.share(end) for end in ends]

        left, right = (100 * share for share in shares("x", self.x))
        bottom, top = map(self._top, shares("y", self.y))
        if shape["type"] == "rect":
            box = f'x="{left:.2f}%" width="{right - left:.2f}%" y="{top:.1f}" height="{bottom - top:.1f}"'
            return f'<rect {box} fill="{shape["fillcolor"]}" opacity="{shape["opacity"]}"/>'
        ends = f'x1="{left:.2f}%" x2="{right:.2f}%" y1="{bottom:.1f}" y2="{top:.1f}"'
        return f"<line {ends} {_stroke(shape['line'], shape['line']['color'])}/>"

    def _lines(self) -> str:
        """A polyline takes no percentages, so the lines lie in a box of their own that is stretched to the frame."""
        lines = []
        for trace in self.traces:
            if "lines" in trace["mode"] and trace["line"]["width"]:
                points = self._points(trace).values()
                path = " ".join(f"{100 * self.x.share(x):.2f},{self._top(self.y.share(y)):.1f}" for x, y in points)
                kind = ' class="label"' if "text" in trace["mode"] else ""  # a leader line is hidden with its name
                lines.append(f'<polyline{kind} points="{path}" {_stroke(trace["line"], _colour(trace))}/>')
        return f'<svg class="lines" viewBox="0 0 100 {self.height}" preserveAspectRatio="none">{"".join(lines)}</svg>'

    def _markers(self, trace: Trace) -> str:
        count = len(trace["x"])
        is_visible = "markers" in trace["mode"]
        if not is_visible and "hovertext" not in trace:
            return ""
        marker = trace.get("marker", {})
        symbols = _each(marker.get("symbol", "circle"), count)
        sizes = _each(marker.get("size", 12), count)
        hovers = _each(trace.get("hovertext", ""), count)
        parts = list(self._bars(trace))
        for index, (x, y) in self._points(trace).items():
            if 0 <= (share := self.y.share(y)) <= 1:
                title = _text(hovers[index])
                parts.append(_marker(symbols[index], sizes[index], self._left(x), self._top(share), title))
        opacity = marker.get("opacity", 1) if is_visible else 0
        return f'<g fill="{_colour(trace)}" stroke="{_colour(trace)}" opacity="{opacity}">{"".join(parts)}</g>'

    def _names(self, trace: Trace) -> str:
        """Returns the texts beside the markers."""
        if "text" not in trace["mode"]:
            return ""
        sizes = _each(trace.get("marker", {}).get("size", 0), len(trace["x"]))
        names = []
        for index, (x, y) in self._points(trace).items():
            if text := trace["text"][index]:
                position = trace["textposition"][index]
                dx, dy = labels.text_offsets(sizes[index], 0)[position]
                anchor = _TEXT_ANCHORS.get(position, "middle")
                names.append(self._label(text, self.x.share(x), self.y.share(y), dx, dy, anchor))
        return "".join(names)

    def _bars(self, trace: Trace) -> Iterator[str]:
        for index, low, high in _error_bars(trace, "x"):
            top = self._top(self.y.share(trace["y"][index]))
            yield f'<line x1="{self._left(low)}" x2="{self._left(high)}" y1="{top:.1f}" y2="{top:.1f}"/>'
        for index, low, high in _error_bars(trace, "y"):
            left = self._left(trace["x"][index])
            bottom, top = (self._top(self.y.share(end)) for end in (low, high))
            yield f'<line x1="{left}" x2="{left}" y1="{bottom:.1f}" y2="{top:.1f}"/>'

    def _annotation(self, label: dict[str, Any]) -> str:
        x_share = self.x.share_of_scaled(label["x"])
        y_share = label["y"] if label.get("yref") == "paper" else self.y.share_of_scaled(label["y"])
        return self._label(label["text"], x_share, y_share, label.get("xshift", 0), label.get("yshift", 0))

    def _label(
        self, text: str, x_share: float, y_share: float, right_px: float, up_px: float, anchor: str = "middle"
    ) -> str:
        place = f'x="{100 * x_share:.2f}%" y="{self._top(y_share):.1f}" dx="{right_px:.0f}" dy="{4 - up_px:.0f}"'
        return f'<text class="label" style="text-anchor:{anchor}" {place}>{_text(text)}</text>'


def _error_bars(trace: Trace, axis: str) -> Iterator[tuple[int, float, float]]:
    """Yields the index of each point that has a bar, and the bar's ends."""
    if bars := trace.get(f"error_{axis}"):
        for index, (value, above, below) in enumerate(zip(trace[axis], bars["array"], bars["arrayminus"], strict=True)):
            if above is not None and below is not None:
                yield index, value - below, value + above


def _legend(traces: list[Trace]) -> str:
    entries = []
    for trace in traces:
        if trace.get("name") and trace.get("showlegend", True):
            colour = _colour(trace)
            if "markers" in trace["mode"]:
                symbol = _each(trace["marker"].get("symbol", "circle"), 1)[0].removesuffix("-open")
                sample = _marker(symbol, 9, "8", 6)
            else:
                sample = f'<path d="M0 6h16" {_stroke(trace["line"], colour)}/>'
            swatch = f'<svg width="16" height="12" fill="{colour}" stroke="{colour}">{sample}</svg>'
            entries.append(f"<span>{swatch}{_text(trace['name'])}</span>")
    return f'<div class="legend">{"".join(entries)}</div>'


def draw(figure: style.Figure) -> Markup:
    """Plots that lie side by side become panels, which a narrow screen shows below each other."""
    by_panel: dict[str, list[Trace]] = {}
    for trace in figure["data"]:
        if trace["type"] != "scatter":
            raise NotImplementedError(f"a static plot has no traces of type {trace['type']}")
        by_panel.setdefault(trace.get("xaxis", "x").removeprefix("x"), []).append(trace)
    panels = [_Panel(figure["layout"], traces, number).markup(len(by_panel)) for number, traces in by_panel.items()]
    return Markup(f'{_legend(figure["data"])}<div class="panels">{"".join(panels)}</div>')


def sparkline(times_us: Sequence[float]) -> Markup:
    width, height = _SPARKLINE_PX
    middle_us = (max(times_us) + min(times_us)) / 2
    span_us = max(max(times_us) - min(times_us), _MIN_SPARKLINE_SPAN * middle_us)
    step = width / max(len(times_us) - 1, 1)
    tops = [height / 2 - (height - 4) * (time_us - middle_us) / span_us for time_us in times_us]
    points = " ".join(f"{index * step:.0f},{top:.1f}" for index, top in enumerate(tops))
    return Markup(f'<svg class="spark" width="{width}" height="{height}"><polyline points="{points}"/></svg>')
