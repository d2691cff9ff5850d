"""Places the labels of a plot with logarithmic axes, clear of its points and of each other."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from kperf.dashboard.figures import style

_WIDTH_PX = 1100  # in a window of 1280 pixels; a wider window only has more room
_LETTER_PX = 7.0
_LINE_PX = 14
_SLIDE_PX = range(0, 600, 30)  # how far a line's label may slide along the line to find room
Offset = tuple[float, float]  # in pixels, to the right and upwards


class Box(NamedTuple):
    """A rectangle in pixels, positioned by its centre."""

    x: float
    y: float
    width: float
    height: float

    def touches(self, other: "Box") -> bool:
        overlaps_horizontally = abs(self.x - other.x) < (self.width + other.width) / 2
        return overlaps_horizontally and abs(self.y - other.y) < (self.height + other.height) / 2


class Labels:
    def __init__(self, x_range: list[float], y_range: list[float], height_px: int) -> None:
        """The ranges are exponents of ten, as in Plotly's logarithmic axes."""
        self.ranges = x_range, y_range
        self.sizes = _WIDTH_PX, height_px - style.MARGIN["t"] - style.MARGIN["b"]
        self.taken: list[Box] = []
        self.annotations: list[dict[str, Any]] = []

    def pixels(self, x: float, y: float) -> list[float]:
        axes = zip((x, y), self.ranges, self.sizes, strict=True)
        return [size * (math.log10(value) - low) / (high - low) for value, (low, high), size in axes]

    def keep_clear(self, x: float, y: float, size_px: float) -> None:
        x_px, y_px = self.pixels(x, y)
        self.taken.append(Box(x_px, y_px, size_px, size_px))

    def label_point(self, x: float, y: float, size_px: float, text: str) -> None:
        """Puts the text beside a point of that size, unless there is no room."""
        dx = (size_px + _LETTER_PX * len(text)) / 2 + 6
        dy = (size_px + _LINE_PX) / 2 + 1
        corners = [(x_sign * (dx - 3), y_sign * (dy - 3)) for y_sign in (-1, 1) for x_sign in (1, -1)]
        self._place(x, y, text, [(dx, 0), (-dx, 0), (0, -dy), (0, dy), *corners])

    def label_line(self, x: float, y: float, text: str, direction: int = -1) -> None:
        """Puts the text above or below a line, to the left of this point, or to the right if `direction` is 1."""
        dx = _LETTER_PX * len(text) / 2 + 2
        dy = _LINE_PX / 2 + 1
        offsets = [(direction * (dx + slide), y_sign * dy) for slide in _SLIDE_PX for y_sign in (1, -1)]
        self._place(x, y, text, offsets)

    def _place(self, x: float, y: float, text: str, offsets: Iterable[Offset]) -> None:
        """Adds the text at the first offset at which it is inside the plot and touches nothing."""
        x_px, y_px = self.pixels(x, y)
        width_px, height_px = self.sizes
        for dx, dy in offsets:
            box = Box(x_px + dx, y_px + dy, _LETTER_PX * len(text), _LINE_PX)
            is_inside = box.width / 2 <= box.x <= width_px - box.width / 2 and 0 <= box.y <= height_px
            if is_inside and not any(map(box.touches, self.taken)):
                self.taken.append(box)
                position = {"x": math.log10(x), "y": math.log10(y), "xshift": dx, "yshift": dy}
                self.annotations.append({"text": style.text(text), "showarrow": False, "xanchor": "center", **position})
                return
