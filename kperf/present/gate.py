"""Builds the page of the CI gate. It leads with what failed, and counts what needs no attention."""

import pandas as pd

from kperf.compare.crashes import CRASHED
from kperf.compare.gate import NO_EVIDENCE, PASS, REGRESSION, Gate
from kperf.compare.run_comparison import Comparison
from kperf.present import changes, document, step_diff
from kperf.present.document import Block, Heading, Table
from kperf.queries.frames import Record, frame, records
from kperf.wording import count

_TITLES = {PASS: "passed", REGRESSION: "regression", NO_EVIDENCE: "too little evidence"}
_FAILING = ("wrong", "slower", CRASHED)
_MAX_ROWS = 100  # in a table
_MAX_SENTENCES = 12  # of one kind; the table has the other failures
_SUSPECT_THRESHOLDS = 4  # an undecided row is shown if it looks slower by this many thresholds
_MAX_WHOLE_TABLE = 25  # a longer table shows only what changed
_MAX_OTHER_ROWS = 10  # of each verdict that fails nothing, in such a table
_MAX_COMMENT_CHARACTERS = 60_000  # GitHub refuses a comment of over 65,536
_ALL_ROWS = "`kperf check --format csv` prints every row."


def sentences(texts: list[str], noun: str, limit: int) -> list[str]:
    limit = min(limit, _MAX_SENTENCES)
    omitted = len(texts) - limit
    return [*texts[:limit], *([f"And {count(omitted, f'more {noun}')}."] if omitted > 0 else [])]


def _omitted_rows(omitted: int) -> list[Block]:
    return [f"{count(omitted, 'row')} not shown. {_ALL_ROWS}"] if omitted > 0 else []


def _looks_slower(row: Record) -> bool:
    limit_pct = row["alarm_pct"] if row["alarm_pct"] is not None else _SUSPECT_THRESHOLDS * (row["threshold_pct"] or 0)
    return row["change_pct"] is not None and bool(row["change_pct"] > limit_pct)


def _notable(rows: list[Record], limit: int) -> list[Record]:
    """Returns the rows to show: the failures, and then the largest other changes."""

    def largest(verdict: str) -> list[Record]:
        chosen = [row for row in rows if row["verdict"] == verdict]
        return sorted(chosen, key=lambda row: -abs(row["change_pct"] or 0))

    failed = [row for verdict in _FAILING for row in largest(verdict)]
    if len(rows) <= min(limit, _MAX_WHOLE_TABLE):
        return failed + [row for row in rows if row["verdict"] not in _FAILING]
    suspects = [row for row in largest("unknown") if _looks_slower(row)]
    others = (suspects, largest("removed"), largest("faster"))
    return [*failed, *(row for group in others for row in group[:_MAX_OTHER_ROWS])][:limit]


def _evidence(comparison: Comparison, limit: int) -> list[Block]:
    is_rival = comparison.rows["is_rival"].astype(bool)
    gated = comparison.rows[~is_rival]
    shown = _notable(records(gated), limit)
    blocks: list[Block] = [Heading(f"{changes.tally(gated)}:", 3)]
    if shown:
        blocks.append(Table.of(shown, changes.comparison_columns(frame(shown, list(gated.columns)))))
    blocks += _omitted_rows(len(gated) - len(shown))
    if is_rival.any():
        subjects = ", ".join(sorted({run.subject for run in comparison.new if run.subject}))
        blocks.append(f"Only {subjects} is gated. Its rivals' rows: {changes.tally(comparison.rows[is_rival])}.")
    if len(steps := records(comparison.steps)):
        shown_steps = Table.of(
            _notable(steps, limit) if len(steps) > limit else steps, changes.step_columns(comparison.steps)
        )
        blocks += [Heading("Totals, judged separately:", 3), shown_steps]
    clear_diffs = [diff for diff in comparison.diffs if not diff.is_noise]
    blocks += [block for diff in clear_diffs[: limit // 20] for block in step_diff.blocks(diff)]
    return [*blocks, changes.sides(comparison)]


def gated_rows(comparison: Comparison) -> pd.DataFrame:
    """Returns all rows but the rivals', with the failures first, and otherwise the largest change first."""
    rows = [row for row in records(comparison.rows) if not row["is_rival"]]
    rows.sort(key=lambda row: (row["verdict"] not in _FAILING, -abs(row["change_pct"] or 0)))
    return frame(rows, list(comparison.rows.columns))


def title(gate: Gate) -> str:
    return f"kperf check: {_TITLES[gate.status]}"


def all_clear(gate: Gate) -> list[str]:
    return ["No row is slower than its noise explains."] if gate.status == PASS and gate.comparison else []


def page(gate: Gate, limit: int = _MAX_ROWS) -> list[Block]:
    blocks: list[Block] = [Heading(title(gate)), *all_clear(gate)]
    blocks += sentences(gate.failures, "failure", limit)
    blocks += sentences(gate.warnings, "warning", limit)
    blocks += sentences(gate.notes, "note", limit)
    if gate.comparison:
        blocks += _evidence(gate.comparison, limit)
        blocks += sentences([note for note in gate.comparison.notes if note not in gate.warnings], "note", limit)
    if budgets := sorted(records(gate.budgets), key=lambda row: row["verdict"] == "kept"):
        blocks += [Heading("Budgets:", 3), Table.of(budgets[:limit], gate.budgets.columns)]
        blocks += _omitted_rows(len(budgets) - limit)
    return blocks


def comment(gate: Gate) -> str:
    """Returns the page as Markdown that fits in a pull request's comment, however long the names are."""
    for limit in (_MAX_ROWS, 20, 2):
        if len(text := document.as_markdown(page(gate, limit))) <= _MAX_COMMENT_CHARACTERS:
            return text
    return f"{text[:_MAX_COMMENT_CHARACTERS]}…\n"
