"""The summaries of the commands that compare or measure: compare, check, ab and try."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kperf.compare.gate import Gate
from kperf.compare.run_comparison import Comparison
from kperf.present import changes, experiments
from kperf.present.summary import Summary
from kperf.queries.experiments import Results
from kperf.queries.frames import Record, records
from kperf.wording import count, place

_WORST_FIRST = ("wrong", "crashed", "broken", "slower", "faster", "unknown", "removed", "added", "same", "kept")
_CHANGE = ("verdict", "change_pct", "low_pct", "high_pct", "note")
_OF_A_COMPARED_ROW = ("label", "program", "regime", "shape", "workload", "impl", "base_us", "new_us", *_CHANGE)
_OF_A_BUDGET = ("budget", "limit", "value")
_OF_AN_ARM = ("overall_verdict", "overall_change_pct", "overall_low_pct", "overall_high_pct")
_OF_A_CELL = ("screen", "params", "arm", "reference", "median_us", "geomean_change_pct", *_CHANGE, *_OF_AN_ARM)
_OF_A_REMEDY = (
    "remedy",
    "flags",
    "outcome",
    "measured_us",
    "low_us",
    "high_us",
    "step_us",
    "output_change",
    "gradient_change",
)


def _worst_first(rows: Iterable[Record], names: Sequence[str]) -> list[Record]:
    ordered = sorted(rows, key=lambda row: _WORST_FIRST.index(row["verdict"]))
    return [{name: row.get(name) for name in names} for row in ordered]


def _overall(verdicts: Iterable[str]) -> str:
    """Returns the worst news. Only rows that are all the same make the whole the same."""
    present = set(verdicts)
    news = next((verdict for verdict in ("wrong", "slower", "faster") if verdict in present), None)
    return news or ("same" if present == {"same"} else "unknown")


def _failures(problems: Iterable[str]) -> list[Record]:
    return [{"verdict": "failed", "problem": problem} for problem in problems]


def compare(comparison: Comparison) -> Summary:
    rows = [*records(comparison.steps), *records(comparison.rows)]
    verdict = _overall(row["verdict"] for row in rows)
    sentences = changes.verdicts(comparison)
    headline = next((text for its_verdict, text in reversed(sentences) if its_verdict == verdict), None)
    if verdict == "unknown":
        headline = f"Not every row could be judged: {changes.tally(comparison.rows)}."
    worst = next((row["id"] for row in rows if row["verdict"] == verdict and row.get("id")), None)
    return Summary(
        verdict,
        headline or sentences[0][1],
        items=_worst_first(rows, _OF_A_COMPARED_ROW),
        warnings=comparison.notes,
        next=[f"kperf explain {worst}"] if worst and verdict in ("wrong", "slower") else [],
    )


def check(gate: Gate) -> Summary:
    items = _worst_first(
        [row for row in records(gate.rows()) if not row.get("is_rival")], (*_OF_A_COMPARED_ROW, *_OF_A_BUDGET)
    )
    reasons = gate.failures or gate.warnings
    headline = reasons[0] if reasons else f"No regression in {count(len(items), 'row')}."
    if len(gate.failures) > 1:
        headline = f"{headline.removesuffix('.')}, and {count(len(gate.failures) - 1, 'other check')} failed."
    slower = (item["label"] for item in items if item["verdict"] == "slower" and item["shape"])
    return Summary(
        gate.verdict,
        headline,
        items=items,
        warnings=[*gate.warnings, *gate.notes, *(gate.comparison.notes if gate.comparison else ())],
        next=[shlex.join(["kperf", "history", label]) for label in dict.fromkeys(slower)],
    )


def ab(results: Results, record: Mapping[str, Any], next_command: Sequence[str]) -> Summary:
    """The verdict is the worst news among the arms and the cells. It counts only changes that are known to matter."""
    judged = _worst_first((cell for cell in records(results.cells) if cell["verdict"]), _OF_A_CELL)
    sentences = experiments.verdicts(results)
    decided = [
        sentence
        for sentence, overall in zip(sentences, results.overall, strict=True)
        if overall.pooled and overall.pooled.is_beyond_min_change
    ]
    verdict = _overall([*(cell["verdict"] for cell in judged), *(arm_verdict for arm_verdict, _ in decided)])
    headline = next((text for arm_verdict, text in [*decided, *sentences] if arm_verdict == verdict), None)
    failures = record.get("failures", ())
    if failures:
        verdict, headline = "fail", f"{failures[0]}"
    elif not headline and verdict in ("slower", "faster"):
        cell = judged[0]
        amount = f"{abs(cell['geomean_change_pct']):.1f} % {verdict}"
        headline = f"{cell['arm']} is {amount} than {cell['reference']} on {place(cell['screen'], cell['params'])}."
    headline = headline or next((text for _, text in sentences), "No two arms have times to compare.")
    return Summary(
        verdict, headline, [*_failures(failures), *judged], record.get("notes", ()), [shlex.join(next_command)]
    )


def try_(record: Mapping[str, Any], is_faster: bool, next_command: Sequence[str]) -> Summary:
    tried = sorted(record["changes"], key=lambda change: change["outcome"] != "kept")
    remedies = ({name: change[name] for name in _OF_A_REMEDY} for change in tried)
    return Summary(
        "faster" if is_faster else "unknown",
        record["conclusion"],
        items=[*({"write": line, "is_in_patch": line not in record["by_hand"]} for line in record["lines"]), *remedies],
        warnings=[*record.get("failures", ()), *record["notes"]],
        next=[shlex.join(next_command)],
    )
