"""Formats numbers, durations and lists for use in sentences."""

import re
from collections.abc import Iterable, Sequence

_MAX_SHAPE_CHARS = 160  # an optimizer's shape lists every tensor of the model
_MAX_RANK_RANGES = 6


def micros(value: float) -> str:
    """Returns a number of microseconds without its unit, with more decimals the smaller it is."""
    magnitude = abs(value)
    if magnitude >= 1000 or not magnitude:
        return f"{value:,.0f}"
    return f"{value:.2f}" if magnitude >= 0.1 else f"{value:.3f}"


def duration(value_us: float) -> str:
    """Returns a measured time with its unit. It switches to ms where `estimate` does, as the two appear together."""
    if abs(value_us) >= 999.5:
        decimals = 1 if abs(value_us) >= 1e5 else 2
        return f"{value_us / 1e3:,.{decimals}f} ms"
    return f"{value_us:.0f} µs" if abs(value_us) >= 100 else f"{micros(value_us)} µs"


def estimate(value_us: float) -> str:
    """Returns a predicted time with its unit, rounded to three significant digits."""
    rounded = float(f"{value_us:.3g}")
    return f"{rounded / 1e3:,g} ms" if abs(rounded) >= 1000 else f"{rounded:g} µs"


def percent(value: float) -> str:
    """Returns a whole percentage, or one decimal for a share under 1 %."""
    return f"{value:.0f} %" if value >= 1 or value < 0.05 else f"{value:.1f} %"


def speedup(ratio: float) -> str:
    """Returns a ratio of two times, to three significant digits."""
    return f"{ratio:.2f}×" if ratio < 9.995 else f"{float(f'{ratio:.3g}'):,g}×"


def short_shape(shape: str) -> str:
    compact = re.sub(r"(?<!\S)(op|dtype)=", "", shape)
    return compact if len(compact) <= _MAX_SHAPE_CHARS else f"{compact[: _MAX_SHAPE_CHARS - 1]}…"


def place(run: str, regime: str, hardware: object = None) -> str:
    return " · ".join(part for part in (run, regime, hardware) if isinstance(part, str) and part)


def count(number: int, noun: str) -> str:
    """Returns text such as `1 launch` or `1,024 launches`."""
    plural = re.sub(r"(?<=[^aeiou])y$", "ie", noun) + ("es" if noun.endswith("ch") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def first_few(names: Sequence[str], limit: int) -> str:
    """Returns text such as `a, b` or `a, b, c and 4 more`."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def listed_ranks(numbers: Iterable[int]) -> str:
    """Returns text such as `rank 3`, `ranks 0 and 6` or `ranks 0, 4 to 7 and 9`."""
    ranges: list[list[int]] = []  # of consecutive ranks
    for number in sorted(numbers):
        if ranges and ranges[-1][-1] == number - 1:
            ranges[-1].append(number)
        else:
            ranges.append([number])
    shown = ranges[:_MAX_RANK_RANGES]
    hidden = sum(map(len, ranges[_MAX_RANK_RANGES:]))
    parts: list[str] = []
    for ranks in shown:
        if len(ranks) < 3:
            parts += map(str, ranks)
        else:
            parts.append(f"{ranks[0]} to {ranks[-1]}")
    if hidden:
        parts.append(f"{hidden:,} more")
    if len(parts) == 1:
        return f"rank{'s' if len(shown[0]) > 1 else ''} {parts[0]}"
    return f"ranks {', '.join(parts[:-1])} and {parts[-1]}"


def size(number: float) -> str:
    """Returns a number of bytes in decimal units, to match bandwidths."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= scale:
            return f"{float(f'{number / scale:.3g}'):g} {unit}"
    return f"{number:.0f} bytes"
