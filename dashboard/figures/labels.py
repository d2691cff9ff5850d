"""Places the labels of a plot with logarithmic axes, clear of its points and of each other."""

import math
from itertools import product
from typing import Any, NamedTuple

from kperf.dashboard.figures import style

_WIDTH_PX = 1100  # in a window of 1280 pixels; a wider window only has more room
_LETTER_PX = 7.4
_LINE_PX = 14
_SLIDE_PX = range(0, 600, 30)  # how far a line's label may slide along the line to find room
_TEXT_GAP_PX = 3  # that Plotly leaves between a marker and its text
_SAME_SPOT_PX = 2  # points this close are one dot, so a name beside it fits both
_LINE_STEP_PX = 6
_LEADER_LENGTHS_PX = range(30, 150, 15)
_LEADER_ANGLES = (150, 30, 210, 330, 120, 60, 240, 300)  # in degrees; never level or upright, as the grid's lines are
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

    def distance_to(self, x: float, y: float) -> float:
        return math.hypot(max(abs(x - self.x) - self.width / 2, 0), max(abs(y - self.y) - self.height / 2, 0))


class Name(NamedTuple):
    """A point's name, and where it goes."""

    text: str = ""
    position: str = "middle right"  # Plotly's `textposition`
    leader_end: tuple[float, float] | None = None  # where it is set, if a line must lead there from the point


class Labels:
    def __init__(self, x_range: list[float], y_range: list[float], height_px: int) -> None:
        """The ranges are exponents of ten, as in Plotly's logarithmic axes."""
        self.ranges = x_range, y_range
        self.sizes = _WIDTH_PX, height_px - style.MARGIN["t"] - style.MARGIN["b"]
        self.taken: list[Box] = []
        self.points: list[Box] = []
        self.annotations: list[dict[str, Any]] = []

    def pixels(self, x: float, y: float) -> list[float]:
        axes = zip((x, y), self.ranges, self.sizes, strict=True)
        return [size * (math.log10(value) - low) / (high - low) for value, (low, high), size in axes]

    def keep_clear(self, x: float, y: float, size_px: float) -> None:
        x_px, y_px = self.pixels(x, y)
        self.points.append(Box(x_px, y_px, size_px, size_px))

    def _values(self, x_px: float, y_px: float) -> tuple[float, float]:
        axes = zip((x_px, y_px), self.ranges, self.sizes, strict=True)
        x, y = (10 ** (low + (high - low) * pixel / size) for pixel, (low, high), size in axes)
        return x, y

    def keep_clear_of_line(self, xs: list[float], ys: list[float]) -> None:
        start, end = map(self.pixels, xs, ys)
        self.taken += _dots(start, end)

    def name_point(self, x: float, y: float, size_px: float, text: str) -> Name | None:
        """Reserves room for a point's name: beside it, or else at the end of a leader line. Returns None if full."""
        x_px, y_px = self.pixels(x, y)
        point = Box(x_px, y_px, size_px, size_px)
        return self._name_beside(point, text) or self._name_with_leader(point, text)

    def _name_beside(self, point: Box, text: str) -> Name | None:
        """Uses only a place that is nearest to this point, so that the name cannot be taken for another's."""
        width_px = _LETTER_PX * len(text)
        others = [other for other in self.points if math.hypot(other.x - point.x, other.y - point.y) > _SAME_SPOT_PX]
        for position, (dx, dy) in text_offsets(point.width, width_px).items():
            box = Box(point.x + dx, point.y + dy, width_px, _LINE_PX)
            own_distance = box.distance_to(point.x, point.y)
            is_nearest = all(box.distance_to(other.x, other.y) >= own_distance for other in others)
            is_uncovered = all(box.distance_to(other.x, other.y) >= other.width / 2 for other in self.points)
            if is_nearest and is_uncovered and self._has_room(box):
                self.taken.append(box)
                return Name(text, position)
        return None

    def _name_with_leader(self, point: Box, text: str) -> Name | None:
        width_px = _LETTER_PX * len(text)
        texts = [box for box in self.taken if box.height == _LINE_PX]
        for length_px, angle in product(_LEADER_LENGTHS_PX, map(math.radians, _LEADER_ANGLES)):
            end = [point.x + length_px * math.cos(angle), point.y + length_px * math.sin(angle)]
            position = "middle right" if end[0] > point.x else "middle left"
            dx, _ = text_offsets(0, width_px)[position]
            box = Box(end[0] + dx, end[1], width_px, _LINE_PX)
            if not self._has_room(box) or any(map(box.touches, self.points)):
                continue
            leader = _dots([point.x, point.y], end)
            if not any(dot.touches(other) for dot in leader for other in texts):
                self.taken += [box, *leader]
                return Name(text, position, self._values(*end))
        return None

    def label_line(self, x: float, y: float, text: str, direction: int = -1) -> None:
        """Puts the text above or below a line, to the left of this point, or to the right if `direction` is 1."""
        dx = _LETTER_PX * len(text) / 2 + 2
        dy = _LINE_PX / 2 + 1
        offsets = [(direction * (dx + slide), y_sign * dy) for slide in _SLIDE_PX for y_sign in (1, -1)]
        x_px, y_px = self.pixels(x, y)
        for dx, dy in offsets:
            box = Box(x_px + dx, y_px + dy, _LETTER_PX * len(text), _LINE_PX)
            if self._has_room(box) and not any(map(box.touches, self.points)):
                self.taken.append(box)
                position = {"x": math.log10(x), "y": math.log10(y), "xshift": dx, "yshift": dy}
                self.annotations.append({"text": style.text(text), "showarrow": False, "xanchor": "center", **position})
                return

    def _has_room(self, box: Box) -> bool:
        width_px, height_px = self.sizes
        is_inside = box.width / 2 <= box.x <= width_px - box.width / 2 and 0 <= box.y <= height_px
        return is_inside and not any(map(box.touches, self.taken))


def _dots(start: list[float], end: list[float]) -> list[Box]:
    """Returns dots along a line, so close that no text fits between them."""
    (x0, y0), (x1, y1) = start, end
    steps = math.ceil(math.dist(start, end) / _LINE_STEP_PX)
    return [Box(x0 + (x1 - x0) * step / steps, y0 + (y1 - y0) * step / steps, 1, 1) for step in range(steps)]


def text_offsets(size_px: float, width_px: float) -> dict[str, Offset]:
    """Returns where the centre of a marker's text lies for each `textposition`, the clearest first."""
    dx = (size_px + width_px) / 2 + _TEXT_GAP_PX
    dy = (size_px + _LINE_PX) / 2 + 1
    return {"middle right": (dx, 0), "middle left": (-dx, 0), "top center": (0, dy), "bottom center": (0, -dy)}
