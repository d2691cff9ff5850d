"""What a gate learns from the rivals in a benchmark. They are never gated, but they show a slow machine."""

import pandas as pd

from kperf.compare import matching
from kperf.compare.run_comparison import Comparison
from kperf.queries.frames import Record
from kperf.wording import count

_MIN_ROWS = 3  # fewer may have slowed down together by chance
_NEARLY_ALL = 0.8  # of the rivals' rows


def _machine_slowdown_pct(rivals: pd.DataFrame, min_change_pct: float) -> float | None:
    changes_pct = rivals["change_pct"].dropna()
    if len(changes_pct) < _MIN_ROWS or (median_pct := float(changes_pct.median())) <= min_change_pct:
        return None
    return median_pct if (changes_pct > median_pct / 2).mean() >= _NEARLY_ALL else None


def excuse_the_machine(comparison: Comparison) -> list[str]:
    """If nearly all rivals are slower, a slowdown that is no larger than theirs becomes `unknown`. Returns a note."""
    rows = comparison.rows
    is_rival = rows["is_rival"].astype(bool)
    slowdown_pct = _machine_slowdown_pct(rows[is_rival], comparison.terms.rules.min_change_pct)
    if slowdown_pct is None:
        return []
    beyond_pct = 100 * ((100 + rows["change_pct"]) / (100 + slowdown_pct) - 1)
    is_explained = (rows["low_pct"] <= slowdown_pct) | (beyond_pct <= rows["threshold_pct"])
    is_excused = ~is_rival & (rows["verdict"] == "slower") & is_explained
    rows.loc[is_excused, ["verdict", "note", "alarm_pct"]] = "unknown", "is no slower than its rivals are", 0
    return [
        f"Nearly all rivals are slower, typically by {slowdown_pct:.1f} %. That points at the machine, such as its "
        "clocks, its driver or another job on it."
    ]


def notes(rivals: list[Record]) -> list[str]:
    """Returns a sentence for each rival that is slower or wrong, with its worst row."""
    by_news: dict[tuple[str, str], list[Record]] = {}
    for row in rivals:
        if row["verdict"] in ("slower", "wrong"):
            by_news.setdefault((row["impl"], row["verdict"]), []).append(row)
    sentences = []
    for (impl, verdict), rows in by_news.items():
        worst = max(rows, key=lambda row: row["change_pct"] or 0)
        example = matching.row_name(worst) + (f", by {worst['change_pct']:.1f} %" if verdict == "slower" else "")
        amount = f"in {count(len(rows), 'row')}, such as" if len(rows) > 1 else "in"
        sentences.append(f"The rival {impl} is {verdict} {amount} {example}. Rivals are not gated.")
    return sentences
