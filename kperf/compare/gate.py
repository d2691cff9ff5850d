"""The CI gate, which checks a commit's runs against a baseline or the recent history, and against budgets."""

import fnmatch
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row

from kperf.compare import batches, budgets, commits, crashes, matching, rivals
from kperf.compare.budgets import COLUMNS as BUDGET_COLUMNS
from kperf.compare.run_comparison import Comparison, Runs, Terms, compare
from kperf.errors import NoMatch
from kperf.ingest.budgets import Budget
from kperf.queries import jobs, series
from kperf.queries.frames import Record, frame, query, records
from kperf.queries.selection import current_runs, read_otherwise, runs_of_jobs
from kperf.stats import from_history
from kperf.wording import count

# Exit statuses.
PASS = 0
REGRESSION = 1
NO_EVIDENCE = 3

_MAX_UNDECIDED_SHARE = 0.5  # of the rows that were compared


@dataclass(frozen=True)
class Candidates:
    """Selects the runs. The new ones are those of `commit` that match `new`, or by default the newest commit's."""

    commit: str | None = None
    new: str | None = None
    base: str | None = None
    base_commit: str | None = None
    window: int = 15
    max_unmatched: float = 10  # percent of the GPU time


@dataclass
class Gate:
    comparison: Comparison | None = None
    budgets: pd.DataFrame = field(default_factory=lambda: frame([], BUDGET_COLUMNS))
    failures: list[str] = field(default_factory=list)
    test_failures: list[str] = field(default_factory=list)  # those of the failures that quote a test's message
    warnings: list[str] = field(default_factory=list)  # why the evidence is too little
    notes: list[str] = field(default_factory=list)  # news that does not affect the status

    @property
    def status(self) -> int:
        if self.failures:
            return REGRESSION
        return NO_EVIDENCE if self.warnings else PASS

    @property
    def verdict(self) -> str:
        return {PASS: "pass", REGRESSION: "fail", NO_EVIDENCE: "inconclusive"}[self.status]

    def rows(self) -> pd.DataFrame:
        """Returns everything that was judged: measurements, steps and budgets."""
        judged = [self.comparison.rows, self.comparison.steps] if self.comparison else []
        tables = [table for table in (*judged, self.budgets) if len(table)]
        return pd.concat(tables, ignore_index=True) if tables else self.budgets


def check(connection: Connection, wanted: Candidates, terms: Terms, limits: list[Budget]) -> Gate:
    gate = Gate()
    groups = commits.in_order(connection)
    try:
        newest = next((group[0].commit_sha for group in reversed(groups) if group[0].commit_sha), None)
        new = _runs(connection, groups, wanted.new, wanted.commit or (None if wanted.new else newest))
        if wanted.commit or not wanted.new:
            new = series.newest(connection, new)  # of a commit that was measured on several nights
        if limits:
            gate.budgets, gate.failures, gate.warnings = budgets.check(connection, new, limits)
        failed_tests = crashes.find(connection, new)
        history, base = _baseline(connection, groups, wanted, new, terms.rules.paired)
        if base:
            gate.comparison = compare(connection, base, new, terms, history)
            crashes.mark_rows(gate.comparison.rows, failed_tests)
            judge_comparison(gate, gate.comparison, wanted.max_unmatched)
        elif not limits:
            gate.warnings.append("No earlier commit has comparable runs. Ingest a baseline, or name one with --base.")
        gate.test_failures = crashes.sentences(failed_tests)
        gate.failures[:0] = gate.test_failures
    except NoMatch as error:
        gate.warnings.append(f"Nothing to judge: {error}.")
    return gate


def _baseline(
    connection: Connection, groups: list[Runs], wanted: Candidates, new: Runs, is_paired: bool
) -> tuple[Runs | None, Runs]:
    """Returns the history and the base, each oldest first. Pairs keep the order of their names, and have no history."""
    if wanted.base or wanted.base_commit:
        base = _runs(connection, groups, wanted.base, wanted.base_commit)
        base_ids = {run.id for run in base}
        return (None, base) if is_paired else ([], [run for run in chain(*groups) if run.id in base_ids])
    recent = _recent_commits(connection, groups, new, wanted.window)
    outdated = read_otherwise([*chain(*recent), *new])
    # If every run is outdated, they are kept, so that `compare` raises the error that says what to do.
    recent = list(filter(None, ([run for run in group if run not in outdated] for group in recent))) or recent
    if not recent:
        return None, []
    return None if is_paired else [*chain(*recent[:-1])], recent[-1]


def _runs(connection: Connection, groups: list[Runs], pattern: str | None, commit: str | None) -> Runs:
    if commit is None:
        if pattern is None:
            raise NoMatch("no run has a commit; ingest with --commit, or name the runs with --new")
        return current_runs(connection, pattern)
    runs = commits.runs_of(groups, commit)
    if pattern is not None:
        job_run_ids = runs_of_jobs(connection, pattern)
        runs = [run for run in runs if fnmatch.fnmatchcase(run.name, pattern) or run.id in job_run_ids]
    if not runs:
        raise NoMatch(f"no run that matches {pattern!r} has the commit {commit!r}")
    return runs


def _recent_commits(connection: Connection, groups: list[Runs], new: Runs, window: int) -> list[Runs]:
    """Returns the commits just before the new runs, oldest first, with the same hardware, model and kind of timing."""
    new_ids = {run.id for run in new}
    position = next(index for index, group in enumerate(groups) if any(run.id in new_ids for run in group))
    new_conditions = {_conditions(connection, run) for run in new}
    recent: list[Runs] = []
    run_count = 0
    for group in reversed(groups[:position]):
        if comparable := [run for run in group if run.commit_sha and _conditions(connection, run) in new_conditions]:
            recent.insert(0, comparable)
            run_count += len(set(jobs.leaders(connection, comparable).values())) if len(comparable) > 1 else 1
        if len(recent) == window or run_count >= from_history.RUNS:
            break
    return recent


def _conditions(connection: Connection, run: Row[Any]) -> frozenset[tuple[Any, ...]]:
    table = query(connection, "SELECT DISTINCT hardware, model, timing FROM all_kernels WHERE run_id = :id", id=run.id)
    return frozenset(tuple(row.values()) for row in records(table))


def judge_comparison(gate: Gate, comparison: Comparison, max_unmatched_pct: float) -> None:
    """Only the subject is gated. What happens to its rivals is a note."""
    gate.notes += rivals.excuse_the_machine(comparison)
    all_rows = records(comparison.rows)
    rows = [row for row in all_rows if not row["is_rival"]]
    steps = records(comparison.steps)
    worst_first = sorted(rows + steps, key=lambda row: (row["verdict"] != "wrong", -(row["change_pct"] or 0)))
    for row in worst_first:
        if row["verdict"] == "slower":
            gate.failures.append(f"{matching.row_name(row)} is {row['change_pct']:.1f} % slower.")
        elif row["verdict"] == "wrong":
            gate.failures.append(f"{matching.row_name(row)} gives a wrong result.")
        elif _may_be_slower(row):
            gate.warnings.append(
                f"{matching.row_name(row)} may be slower ({row['change_pct']:+.1f} %), but the runs are too few or "
                f"noisy to tell: it {row['note'].partition(';')[0]}."
            )
    gate.warnings += _coverage_warnings(comparison, rows, steps, max_unmatched_pct)
    gate.notes += rivals.notes([row for row in all_rows if row["is_rival"]])
    gate.notes += [
        f"{matching.row_name(row)} is still {row['earlier_change_pct']:.1f} % slower, as it was in the run before."
        for row in rows
        if row["earlier_change_pct"] and row["verdict"] != "slower"
    ]


def _may_be_slower(row: Record) -> bool:
    has_alarm = row["verdict"] == "unknown" and None not in (row["low_pct"], row["alarm_pct"])
    return bool(has_alarm and row["change_pct"] > row["alarm_pct"])


def _coverage_warnings(
    comparison: Comparison, rows: list[Record], steps: list[Record], max_unmatched_pct: float
) -> list[str]:
    """Returns why the comparison covers too little of the program to pass, if it does."""
    if comparison.too_few:
        return comparison.too_few
    has_much_unmatched = comparison.unmatched_pct > max_unmatched_pct
    regimes_without_match = dict.fromkeys(row["regime"] for row in steps if row["note"] == batches.NO_MATCH_NOTE)
    if has_much_unmatched and regimes_without_match:
        return [f"{regime} {batches.NO_MATCH_NOTE}." for regime in regimes_without_match]
    compared = [row for row in rows if row["low_pct"] is not None]
    totals_cover_all = any(row["verdict"] in ("same", "faster") for row in steps) and not comparison.unmatched_pct
    if not compared and not totals_cover_all:
        if all(row["verdict"] in ("added", "removed", crashes.CRASHED) for row in rows):
            return ["No measurement is on both sides, so nothing was compared."]
        return ["No measurement could be judged."]
    undecided = sum(row["verdict"] == "unknown" for row in compared)
    if undecided > _MAX_UNDECIDED_SHARE * len(compared):
        return [
            f"{undecided:,} of {count(len(compared), 'row')} could not be judged: the runs are too few or too noisy. "
            "Add runs, or raise --min-change."
        ]
    if has_much_unmatched:
        return [
            f"{comparison.unmatched_pct:.0f} % of the GPU time is in rows that only one side has, and its total is not "
            "proven faster. If that change is intended, raise --max-unmatched."
        ]
    return []
