"""One row of a comparison: the verdict on two sides' times."""

import math
from dataclasses import replace

from kperf.queries.frames import Record
from kperf.stats.difference import LEAST_RUNS, MOST_RUNS, Difference, Rules, judge
from kperf.stats.paired import paired_figures
from kperf.wording import count

COLUMNS = [*Difference._fields[:-1], "base_runs", "new_runs", "geomean_change_pct", "repeats_faster", "note"]
# A row that looks slower by so many thresholds, and by so many times the assumed noise, needs a verdict to pass.
_THRESHOLDS, _DEVIATIONS = 2.5, 3.5
_ALWAYS_ALARMING_PCT = 30


def judged(
    base: list[float], new: list[float], rules: Rules, rows: int, complete: bool, noise: float = 0, averaged: int = 1
) -> Record:
    """`complete` says that every run has a time, so that they can be paired. See `judge` for the rest."""
    row: Record = {"base_runs": len(base), "new_runs": len(new), "base_times": base, "new_times": new}
    if not base and not new:
        return row
    if not base or not new:
        mean = judge(base or new, base or new, rules).base_us
        return row | ({"verdict": "removed", "base_us": mean} if base else {"verdict": "added", "new_us": mean})
    paired = rules.paired and complete
    found = judge(base, new, replace(rules, paired=paired), rows, noise, averaged)
    noise_pct = 100 * noise * math.sqrt(1 / len(base) + 1 / len(new))
    alarm_pct = max(_THRESHOLDS * found.threshold_pct, min(_DEVIATIONS * noise_pct, _ALWAYS_ALARMING_PCT))
    row |= found._asdict() | {"alarm_pct": alarm_pct, "noise_pct": noise_pct}
    if min(len(base), len(new)) < LEAST_RUNS:
        row["note"] = f"needs {LEAST_RUNS} runs on each side, so {found.more_runs} more"
    elif found.more_runs:
        row["note"] = f"needs about {count(found.more_runs, 'more run')}"
    elif found.verdict == "unknown":
        row["note"] = f"needs over {MOST_RUNS} runs on each side"
    return row | (paired_figures(new, base) if paired else {})


def is_within_noise(row: Record) -> bool:
    """Whether equal runs could differ as much. It is for runs too few to show their own noise."""
    change_pct = 100 * abs(math.log(row["new_us"] / row["base_us"]))
    return bool(change_pct < max(row["threshold_pct"], _DEVIATIONS * row["noise_pct"]))


def refused(reason: str, verdict: str = "unknown") -> Record:
    """What replaces the verdict on times that cannot be compared."""
    figures = ("change_pct", "low_pct", "high_pct", "geomean_change_pct", "repeats_faster", "more_runs")
    return dict.fromkeys(figures) | {"verdict": verdict, "note": reason}
