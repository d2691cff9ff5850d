"""The statistics of an experiment, from its processes' times: for each cell, and pooled for each arm."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kperf.records import Cell
from kperf.stats.difference import Difference, Rules, judge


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


def judge_cells(
    pairs: Sequence[tuple[Sequence[float], Sequence[float]]], min_change_pct: float
) -> list[Difference | None]:
    """Returns each paired cell's difference from its reference. The intervals hold for all cells at once."""
    rules = Rules(min_change_pct, paired=True)
    rows = sum(bool(reference) for _, reference in pairs)
    return [judge(reference, times, rules, rows) if reference else None for times, reference in pairs]


class Pooled(NamedTuple):
    """One arm against the reference, over all the settings of a screen."""

    verdict: str  # faster or slower if the interval excludes zero and is not wholly too small to matter
    is_beyond_min_change: bool  # the whole interval is
    change_pct: float
    low_pct: float | None
    high_pct: float | None
    threshold_pct: float
    processes: int
    pairs_faster: int
    setting_changes_pct: dict[str, float]

    @property
    def pairs(self) -> int:
        return self.processes * len(self.setting_changes_pct)


def pool(
    arm: Mapping[str, Mapping[int, float]], reference: Mapping[str, Mapping[int, float]], min_change_pct: float
) -> Pooled | None:
    """Pools times that are given by setting and process. Returns None if no setting is paired in all the processes.

    The settings of one process share its noise, so a process gives one sample: the geometric mean of its settings.
    """
    paired_in = {setting: times.keys() & reference.get(setting, {}).keys() for setting, times in arm.items()}
    processes = sorted(set().union(*paired_in.values()))
    settings = [setting for setting, numbers in paired_in.items() if numbers and len(numbers) == len(processes)]
    if not settings:
        return None

    def by_process(side: Mapping[str, Mapping[int, float]]) -> list[float]:
        return [statistics.geometric_mean(side[setting][number] for setting in settings) for number in processes]

    figures = {
        setting: paired_figures(*([side[setting][number] for number in processes] for side in (arm, reference)))
        for setting in settings
    }
    difference = judge(by_process(reference), by_process(arm), Rules(min_change_pct, paired=True))
    verdict = difference.verdict
    if verdict == "unknown" and difference.low_pct is not None and difference.high_pct is not None:
        if difference.low_pct > 0:
            verdict = "slower"
        elif difference.high_pct < 0:
            verdict = "faster"
    return Pooled(
        verdict=verdict,
        is_beyond_min_change=difference.verdict in ("faster", "slower"),
        change_pct=difference.change_pct,
        low_pct=difference.low_pct,
        high_pct=difference.high_pct,
        threshold_pct=difference.threshold_pct,
        processes=len(processes),
        pairs_faster=sum(of_setting["repeats_faster"] for of_setting in figures.values()),
        setting_changes_pct={setting: of_setting["geomean_change_pct"] for setting, of_setting in figures.items()},
    )
