"""The CI gate: a commit's runs against a baseline or the recent history, and against budgets."""

import fnmatch
import statistics
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row

from kperf.compare import batches, commits, matching
from kperf.compare.run_comparison import Comparison, Runs, Terms, compare
from kperf.errors import NoMatch
from kperf.ingest.budgets import Budget
from kperf.queries import jobs
from kperf.queries.frames import frame, query, records
from kperf.queries.selection import current_runs, read_otherwise, runs_of_jobs
from kperf.records import shapes
from kperf.wording import place

PASS, REGRESSION, NO_EVIDENCE = 0, 1, 3
_ENOUGH_HISTORY = 8  # runs; older commits are used only to reach this many
_BUDGETS = ["label", "regime", "shape", "budget", "limit", "value", "verdict"]


@dataclass(frozen=True)
class Candidates:
    """The new runs are those of `commit` that match `new`; with neither, those of the newest commit."""

    commit: str | None = None
    new: str | None = None
    base: str | None = None
    base_commit: str | None = None
    window: int = 5
    max_unmatched: float = 10  # percent of the GPU time


@dataclass
class Gate:
    comparison: Comparison | None = None
    budgets: pd.DataFrame = field(default_factory=lambda: frame([], _BUDGETS))
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return REGRESSION if self.failures else NO_EVIDENCE if self.warnings else PASS

    def rows(self) -> pd.DataFrame:
        """Everything that was judged: measurements, steps and budgets."""
        judged = [self.comparison.rows, self.comparison.steps] if self.comparison else []
        tables = [table for table in (*judged, self.budgets) if len(table)]
        return pd.concat(tables, ignore_index=True) if tables else self.budgets


def check(connection: Connection, wanted: Candidates, terms: Terms, budgets: list[Budget]) -> Gate:
    gate = Gate()
    groups = commits.in_order(connection)
    try:
        newest = next((group[0].commit_sha for group in reversed(groups) if group[0].commit_sha), None)
        new = _runs(connection, groups, wanted.new, wanted.commit or (None if wanted.new else newest))
        if budgets:
            _judge_budgets(connection, gate, new, budgets)
        if wanted.base or wanted.base_commit:
            base = _runs(connection, groups, wanted.base, wanted.base_commit)
        else:
            base = _recent(connection, groups, new, wanted.window)
            older = read_otherwise(base + new)
            base = [run for run in base if run not in older] or base  # with none left, `compare` says what to do
        if base:
            gate.comparison = compare(connection, base, new, terms)
            judge_comparison(gate, gate.comparison, wanted.max_unmatched)
        elif not budgets:
            gate.warnings.append("No earlier commit has comparable runs. Ingest a baseline, or name one with --base.")
    except NoMatch as error:
        gate.warnings.append(f"Nothing to judge: {error}.")
    return gate


def _runs(connection: Connection, groups: list[Runs], pattern: str | None, commit: str | None) -> Runs:
    if commit is None:
        if pattern is None:
            raise NoMatch("no run has a commit; ingest with --commit, or name the runs with --new")
        return current_runs(connection, pattern)
    runs = commits.runs_of(groups, commit)
    if pattern is not None:
        of_jobs = runs_of_jobs(connection, pattern)
        runs = [run for run in runs if fnmatch.fnmatchcase(run.name, pattern) or run.id in of_jobs]
    if not runs:
        raise NoMatch(f"no run that matches {pattern!r} has the commit {commit!r}")
    return runs


def _recent(connection: Connection, groups: list[Runs], new: Runs, window: int) -> Runs:
    """Runs of the commits just before the new ones, from the same hardware, model and kind of timing."""
    ids = {run.id for run in new}
    position = next(index for index, group in enumerate(groups) if any(run.id in ids for run in group))
    wanted = {_conditions(connection, run) for run in new}
    base: Runs = []
    for group in reversed(groups[:position]):
        alike = [run for run in group if run.commit_sha and _conditions(connection, run) in wanted]
        base, window = base + alike, window - bool(alike)
        if len(set(jobs.leaders(connection, base).values())) >= _ENOUGH_HISTORY or not window:
            break
    return base


def _conditions(connection: Connection, run: Row[Any]) -> frozenset[tuple[Any, ...]]:
    found = query(connection, "SELECT DISTINCT hardware, model, timing FROM all_kernels WHERE run_id = :id", id=run.id)
    return frozenset(tuple(row.values()) for row in records(found))


def judge_comparison(gate: Gate, comparison: Comparison, max_unmatched_pct: float) -> None:
    rows, steps = records(comparison.rows), records(comparison.steps)
    for row in rows + steps:
        where = place(row["program"], row["regime"])
        name = row["label"] + (where and f" in {where}")
        if row["verdict"] == "slower":
            gate.failures.append(f"{name} is {row['change_pct']:.1f} % slower.")
        elif row["verdict"] == "wrong":
            gate.failures.append(f"{name} gives a wrong result.")
        elif row["verdict"] == "unknown" and row["low_pct"] is not None and row["change_pct"] > row["alarm_pct"]:
            gate.warnings.append(
                f"{name} may be slower ({row['change_pct']:+.1f} %), but the runs are too few or noisy to tell: "
                f"it {row['note'].partition(';')[0]}."
            )
    if comparison.too_few:
        gate.warnings += comparison.too_few
    elif comparison.unmatched_pct > max_unmatched_pct and (
        unlike := dict.fromkeys(row["regime"] for row in steps if row["note"] == batches.NONE_ALIKE)
    ):
        gate.warnings += [f"{regime} {batches.NONE_ALIKE}." for regime in unlike]
    elif not any(row["verdict"] in ("same", "faster", "slower") for row in rows) and not _is_settled(comparison):
        is_disjoint = all(row["verdict"] in ("added", "removed") for row in rows)
        gate.warnings.append(
            "No measurement is on both sides, so nothing was compared."
            if is_disjoint
            else "No measurement could be judged: the runs are too few or too noisy."
        )
    elif comparison.unmatched_pct > max_unmatched_pct:
        gate.warnings.append(
            f"{comparison.unmatched_pct:.0f} % of the GPU time is in rows that only one side has, and its total is not "
            "proven faster. If that change is meant, raise --max-unmatched."
        )


def _is_settled(comparison: Comparison) -> bool:
    return bool(comparison.steps["verdict"].isin(["same", "faster"]).any()) and not comparison.unmatched_pct


def _judge_budgets(connection: Connection, gate: Gate, new: Runs, budgets: list[Budget]) -> None:
    table = matching.led(matching.rows_of(connection, [run.id for run in new]), jobs.leaders(connection, new))
    found = matching.match(connection, table, also=("hardware", "timing"))
    rows = []
    for budget in budgets:
        covered = [series for series in found if _covers(budget, series.example)]
        if not covered:
            gate.warnings.append(f"The budget for {budget.label} matches no measurement.")
        for series in covered:
            for key, column, sign in (("max_time_us", "time_us", 1), ("min_sol_pct", "sol_pct", -1)):
                if (limit := getattr(budget, key)) is None:
                    continue
                values = [value for run in series.rows if (value := series.mean(column, [run])) is not None]
                value = statistics.median(values) if values else None
                verdict = "unknown" if value is None else "broken" if sign * (value - limit) > 0 else "kept"
                label = series.example["label"]
                rows.append((label, series.example["regime"], series.example["shape"], key, limit, value, verdict))
                if verdict == "broken":
                    gate.failures.append(f"{label} breaks its budget: {column} is {value:.4g}, against {limit:g}.")
                elif verdict == "unknown":
                    gate.warnings.append(f"{label} has no floor, so its budget cannot be checked.")
    gate.budgets = frame(rows, _BUDGETS)


def _covers(budget: Budget, row: dict[str, Any]) -> bool:
    def fits(pattern: str | None, text: str) -> bool:
        return pattern is None or pattern == text or fnmatch.fnmatchcase(text, pattern)

    named = fits(budget.label, row["label"]) and fits(budget.regime, row["regime"])
    return named and shapes.includes(row["shape"], budget.shape or "")
