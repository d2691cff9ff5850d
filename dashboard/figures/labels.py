"""Places the labels of a plot with logarithmic axes, clear of its points and of each other."""

import math
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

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
    """A rectangle in pixels, positioned by its centre. With arrays as its fields, it stands for many."""

    x: Any
    y: Any
    width: Any
    height: Any

    def touches(self, other: "Box") -> Any:
        overlaps_horizontally = abs(self.x - other.x) < (self.width + other.width) / 2
        return overlaps_horizontally & (abs(self.y - other.y) < (self.height + other.height) / 2)

    def distance_to(self, x: Any, y: Any) -> Any:
        dx = np.maximum(abs(x - self.x) - self.width / 2, 0)
        return np.hypot(dx, np.maximum(abs(y - self.y) - self.height / 2, 0))


class Name(NamedTuple):
    """A point's name, and where it goes."""

    text: str
    position: str  # Plotly's `textposition`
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

    @cached_property
    def _all_points(self) -> Box:
        """A library's night has thousands. They are all known before the first label is placed."""
        return Box(*np.array(self.points, float).reshape(-1, 4).T)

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
        points = self._all_points
        is_elsewhere = np.hypot(points.x - point.x, points.y - point.y) > _SAME_SPOT_PX
        for position, (dx, dy) in text_offsets(point.width, width_px).items():
            box = Box(point.x + dx, point.y + dy, width_px, _LINE_PX)
            distances = box.distance_to(points.x, points.y)
            is_nearest = (distances[is_elsewhere] >= box.distance_to(point.x, point.y)).all()
            is_uncovered = (distances >= points.width / 2).all()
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
            if box.touches(self._all_points).any() or not self._has_room(box):
                continue
            leader = _dots([point.x, point.y], end)
            if not any(dot.touches(other) for dot in leader for other in texts):
                self.taken += [box, *leader]
                return Name(text, position, self._values(*end))
        return None

    def label_line(self, x: float, y: float, text: str, direction: int = -1, is_rising: bool = False) -> None:
        """Puts the text above or below a line, to the left of this point, or to the right if `direction` is 1.

        A rising line gains a decade with each decade. Text above it extends to the left, and text below to the right.
        """
        width_px = _LETTER_PX * len(text)
        x_px, y_px = self.pixels(x, y)
        further_x_px, further_y_px = self.pixels(10 * x, 10 * y)
        slope = (further_y_px - y_px) / (further_x_px - x_px) if is_rising else 0
        for slide_px, side in product(_SLIDE_PX, (1, -1)):
            anchor = x_px + direction * slide_px, y_px + direction * slide_px * slope
            dx = (-side if is_rising else direction) * (width_px / 2 + 2)
            dy = side * (_LINE_PX / 2 + 1)
            box = Box(anchor[0] + dx, anchor[1] + dy, width_px, _LINE_PX)
            if self._has_room(box) and not box.touches(self._all_points).any():
                self.taken.append(box)
                log_x, log_y = map(math.log10, self._values(*anchor))
                position = {"x": log_x, "y": log_y, "xshift": dx, "yshift": dy}
                self.annotations.append({"text": style.text(text), "showarrow": False, "xanchor": "center", **position})
                return

    def _has_room(self, box: Box) -> bool:
        width_px, height_px = self.sizes
        fits_across = box.width / 2 <= box.x <= width_px - box.width / 2
        is_inside = fits_across and box.height / 2 <= box.y <= height_px - box.height / 2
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
