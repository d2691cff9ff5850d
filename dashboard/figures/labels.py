"""Places the words of a plot with logarithmic axes, clear of its points and of each other."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from kperf.dashboard.figures import style

_WIDTH_PX = 1100  # in a window of 1280 pixels; a wider one only has more room
_LETTER_PX, _LINE_PX = 7.0, 14
Offset = tuple[float, float]


class Box(NamedTuple):
    """In pixels, by its middle."""

    x: float
    y: float
    width: float
    height: float

    def touches(self, other: "Box") -> bool:
        is_across = abs(self.x - other.x) < (self.width + other.width) / 2
        return is_across and abs(self.y - other.y) < (self.height + other.height) / 2


class Labels:
    def __init__(self, x_range: list[float], y_range: list[float], height_px: int) -> None:
        """The ranges are powers of ten, as Plotly has them."""
        self.ranges = x_range, y_range
        self.sizes = _WIDTH_PX, height_px - style.MARGIN["t"] - style.MARGIN["b"]
        self.taken: list[Box] = []
        self.annotations: list[dict[str, Any]] = []

    def pixels(self, x: float, y: float) -> list[float]:
        axes = zip((x, y), self.ranges, self.sizes, strict=True)
        return [size * (math.log10(value) - low) / (high - low) for value, (low, high), size in axes]

    def keep_clear(self, x: float, y: float, size_px: float) -> None:
        across, up = self.pixels(x, y)
        self.taken.append(Box(across, up, size_px, size_px))

    def name(self, x: float, y: float, size_px: float, words: str) -> None:
        """Beside a point of that size. Where there is no room, the point goes without."""
        side, rise = (size_px + _LETTER_PX * len(words)) / 2 + 6, (size_px + _LINE_PX) / 2 + 1
        corners = [(across * (side - 3), up * (rise - 3)) for up in (-1, 1) for across in (1, -1)]
        self._place(x, y, words, [(side, 0), (-side, 0), (0, -rise), (0, rise), *corners])

    def along(self, x: float, y: float, words: str, direction: int = -1) -> None:
        """Above a line or else below it, from this point to the left, or with a `direction` of 1 to the right."""
        first, rise = _LETTER_PX * len(words) / 2 + 2, _LINE_PX / 2 + 1
        offsets = [(direction * (first + on), up) for on in range(0, 600, 30) for up in (rise, -rise)]
        self._place(x, y, words, offsets)

    def _place(self, x: float, y: float, words: str, offsets: Iterable[Offset]) -> None:
        across, up = self.pixels(x, y)
        for right, higher in offsets:
            box = Box(across + right, up + higher, _LETTER_PX * len(words), _LINE_PX)
            is_inside = box.width / 2 <= box.x <= self.sizes[0] - box.width / 2 and 0 <= box.y <= self.sizes[1]
            if is_inside and not any(map(box.touches, self.taken)):
                self.taken.append(box)
                place = {"x": math.log10(x), "y": math.log10(y), "xshift": right, "yshift": higher}
                self.annotations.append({"text": style.text(words), "showarrow": False, "xanchor": "center", **place})
                return
