"""Judges one row of a comparison from the times on its two sides."""

import math
from dataclasses import replace

from kperf.queries.frames import Record
from kperf.stats import from_history
from kperf.stats.difference import MAX_RUNS, MIN_RUNS, Difference, Rules, judge
from kperf.stats.paired import paired_figures
from kperf.wording import count

COLUMNS = [*Difference._fields[:-1], "base_runs", "new_runs", "geomean_change_pct", "repeats_faster", "note"]
# A row without a verdict keeps the gate from passing if it looks slower by both of these multiples.
_ALARM_THRESHOLDS = 2.5  # of the smallest change that counts
_NOISE_DEVIATIONS = 3.5  # of the assumed noise
_MAX_NOISE_ALLOWANCE_PCT = 30  # noise never excuses a larger slowdown


def judge_row(
    base_us: list[float],
    new_us: list[float],
    rules: Rules,
    row_count: int,
    is_complete: bool,
    noise: float = 0,
    averaged_calls: int = 1,
) -> Record:
    """Returns the verdict and its figures. Runs can be paired only if `is_complete`: every run has a time.

    `judge` describes the other arguments.
    """
    row: Record = {"base_runs": len(base_us), "new_runs": len(new_us), "base_times": base_us, "new_times": new_us}
    row |= {"min_noise": noise, "averaged_calls": averaged_calls, "recent_times": [*base_us, *new_us]}
    if not base_us and not new_us:
        return row
    if not new_us:
        return row | {"verdict": "removed", "base_us": judge(base_us, base_us, rules).base_us}
    if not base_us:
        return row | {"verdict": "added", "new_us": judge(new_us, new_us, rules).base_us}
    is_paired = rules.paired and is_complete
    difference = judge(base_us, new_us, replace(rules, paired=is_paired), row_count, noise, averaged_calls)
    noise_pct = 100 * noise * math.sqrt(1 / len(base_us) + 1 / len(new_us))
    noise_allowance_pct = min(_NOISE_DEVIATIONS * noise_pct, _MAX_NOISE_ALLOWANCE_PCT)
    alarm_pct = max(_ALARM_THRESHOLDS * difference.threshold_pct, noise_allowance_pct)
    row |= difference._asdict() | {"alarm_pct": alarm_pct, "noise_pct": noise_pct}
    if min(len(base_us), len(new_us)) < MIN_RUNS:
        row["note"] = f"needs {MIN_RUNS} runs on each side, so {difference.more_runs} more"
    elif difference.more_runs:
        row["note"] = f"needs about {count(difference.more_runs, 'more run')}"
    elif difference.verdict == "unknown":
        row["note"] = f"needs over {MAX_RUNS} runs on each side"
    if is_paired:
        row |= paired_figures(new_us, base_us)
    return row


def judge_from_history(rows: list[Record], rules: Rules) -> None:
    """Judges the rows of `judge_row` again, each against the newest level of its base times, which are oldest first."""
    rows = [row for row in rows if row.get("change_pct") is not None]
    if not rows:
        return
    gated_count = max(sum(not row.get("is_rival") for row in rows), 1)
    histories, new_times, min_noise = ([row[name] for row in rows] for name in ("base_times", "new_times", "min_noise"))
    for row, judged in zip(rows, from_history.judge(histories, new_times, rules, min_noise, gated_count), strict=True):
        row |= _against_level(row, judged, rules, gated_count)


def _against_level(row: Record, judged: from_history.Judged, rules: Rules, row_count: int) -> Record:
    """Repeats on both sides get the test of a comparison. The history decides only what that leaves open."""
    difference = judged.difference
    level = {"base_times": judged.baseline, "base_runs": len(judged.baseline), "note": None}
    if min(len(judged.baseline), len(row["new_times"])) >= MIN_RUNS:
        repeated = judge_row(
            judged.baseline, row["new_times"], rules, row_count, False, row["min_noise"], row["averaged_calls"]
        )
        is_clear = difference.verdict == "same" or (difference.low_pct or 0) > difference.threshold_pct
        if repeated["verdict"] != "unknown" or not is_clear:
            return level | repeated | {"recent_times": row["recent_times"]}
    level |= difference._asdict() | {"earlier_change_pct": judged.earlier_change_pct}
    if difference.verdict != "unknown":
        return level
    if len(row["base_times"]) < MIN_RUNS:
        return level | {"note": f"needs {MIN_RUNS} earlier runs to show its noise"}
    # Among thousands of rows, some always look slower by chance.
    return level | {"note": "varies this much between runs", "alarm_pct": None}


def is_within_noise(row: Record) -> bool:
    """Returns whether identical runs could differ this much.

    It is for runs that are too few to show their own noise.
    """
    change_pct = 100 * abs(math.log(row["new_us"] / row["base_us"]))
    return bool(change_pct < max(row["threshold_pct"], _NOISE_DEVIATIONS * row["noise_pct"]))


def not_comparable(reason: str, verdict: str = "unknown") -> Record:
    """Returns the fields that replace the verdict when the times cannot be compared."""
    figures = ("change_pct", "low_pct", "high_pct", "geomean_change_pct", "repeats_faster", "more_runs")
    return dict.fromkeys(figures) | {"verdict": verdict, "note": reason}
