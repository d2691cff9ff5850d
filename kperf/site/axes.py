"""The axes of a static plot: their ranges, their ticks, and where a value lies on them."""

import math
from collections.abc import Sequence
from typing import Any

_PADDING = 0.06  # of the span, on each side of an automatic range
_TICKS = 5  # about so many on a linear axis
_MAX_DECADE_TICKS = 8
_SI_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class Axis:
    """An axis as Plotly describes it. On a logarithmic one, `low` and `high` are exponents of ten."""

    def __init__(self, settings: dict[str, Any], values: Sequence[float]) -> None:
        self.settings = settings
        self.title: str = settings.get("title", {}).get("text", "")
        self.is_log = settings.get("type") == "log"
        ends: Sequence[float] = settings.get("range") or self._range(values)
        self.low, self.high = ends

    def _range(self, values: Sequence[float]) -> tuple[float, float]:
        scaled = [self._scaled(value) for value in values if self.can_show(value)] or [0]
        if self.settings.get("rangemode") == "tozero":
            scaled.append(0)
        padding = _PADDING * (max(scaled) - min(scaled)) or 0.5
        return min(scaled) - padding, max(scaled) + padding

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self.is_log else value

    def can_show(self, value: float | None) -> bool:
        return value is not None and math.isfinite(value) and (value > 0 or not self.is_log)

    def share(self, value: float) -> float:
        """Returns how far along the axis the value lies, from 0 to 1."""
        return self.share_of_scaled(self._scaled(value))

    def share_of_scaled(self, scaled: float) -> float:
        return float((scaled - self.low) / (self.high - self.low))

    def ticks(self) -> list[tuple[float, str]]:
        """Returns each tick's share of the axis, and its label."""
        ticks = self._visible(zip(self.settings.get("tickvals", ()), self.settings.get("ticktext", ()), strict=True))
        if "tickvals" in self.settings and (len(ticks) > 1 or not self.is_log):
            return ticks
        return self._visible((value, self._label(value)) for value in self._round_values())

    def _visible(self, ticks: Any) -> list[tuple[float, str]]:
        return [(self.share(value), label) for value, label in ticks if 0 <= self.share(value) <= 1]

    def _round_values(self) -> list[float]:
        low, high = sorted((self.low, self.high))
        if not self.is_log:
            return _evenly(low, high)
        if high - low < 1:
            return [value for value in _evenly(10**low, 10**high) if value > 0]
        multiples = (1, 2, 5) if high - low < 2.5 else (1,)
        stride = math.ceil((high - low) / _MAX_DECADE_TICKS)
        exponents = range(math.floor(low), math.ceil(high) + 1, stride)
        return [multiple * 10.0**exponent for exponent in exponents for multiple in multiples]

    def _label(self, value: float) -> str:
        if self.settings.get("tickformat") == "~s":
            for scale, prefix in _SI_PREFIXES:
                if value >= scale:
                    return f"{value / scale:g}{prefix}"
        return f"{value:z,.10g}"


def _evenly(low: float, high: float) -> list[float]:
    """Returns the multiples of a round step that lie between the two."""
    rough_step = (high - low) / _TICKS
    magnitude = 10.0 ** math.floor(math.log10(rough_step))
    step = min((multiple * magnitude for multiple in (1, 2, 5, 10)), key=lambda step: abs(math.log(step / rough_step)))
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
