"""Recomputes the statistics of an experiment's cell from its processes' times."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from kperf.records import Cell


class Recomputed(NamedTuple):
    median_us: float
    geomean_change_pct: float | None
    repeats_faster: int | None
    repeats: int | None
    agrees: bool | None
    note: str | None


def paired_figures(times: Sequence[float], reference: Sequence[float]) -> dict[str, Any]:
    ratios = [time_us / reference_us for time_us, reference_us in zip(times, reference, strict=True)]
    return {
        "paired_change_pct": [100 * (ratio - 1) for ratio in ratios],
        "geomean_change_pct": 100 * (statistics.geometric_mean(ratios) - 1),
        "repeats_faster": sum(ratio < 1 for ratio in ratios),
    }


def recompute(cell: Cell) -> Recomputed:
    """Returns the cell's statistics, and whether the stated ones agree. Without processes, the stated ones are used."""
    computed: dict[str, Any] = {"median_us": statistics.median(cell.times_us)} if cell.times_us else {}
    computed |= paired_figures(cell.times_us, cell.reference_us) if cell.reference_us else {}
    wrong = [
        f"{name} is stated as {stated}, but the processes give {_shown(computed[name])}"
        for name, stated in cell.stated.items()
        if name in computed and not _within(stated, computed[name], cell.tolerance.get(name, 0))
    ]
    agrees: bool | None = None
    if wrong:
        agrees = False
        note = "; ".join(wrong)
    elif not cell.times_us:
        note = "cannot be checked: no times per process"
    elif not cell.stated:
        note = None  # nothing is stated, so there is nothing to check
    elif cell.stated.keys() - computed.keys():
        note = "cannot be checked: the reference was not timed in the same processes"
    else:
        agrees = True
        note = None
    shown = cell.stated | computed
    faster = shown.get("repeats_faster")
    return Recomputed(
        median_us=shown["median_us"],
        geomean_change_pct=shown.get("geomean_change_pct"),
        repeats_faster=None if faster is None else int(faster),
        repeats=len(cell.times_us) or None,
        agrees=agrees,
        note=note,
    )


def _within(stated: Any, computed: Any, tolerance: float) -> bool:
    if isinstance(computed, list):
        same_length = isinstance(stated, list) and len(stated) == len(computed)
        return same_length and all(_within(a, b, tolerance) for a, b in zip(stated, computed, strict=True))
    return bool(abs(stated - computed) <= tolerance)


def _shown(value: Any) -> str:
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list) else f"{value:.6g}"
