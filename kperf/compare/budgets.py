"""Checks runs against the limits that a team has set for some of its measurements."""

import fnmatch
import operator
import statistics
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare import matching
from kperf.compare.commits import Runs
from kperf.ingest.budgets import Budget
from kperf.queries import jobs
from kperf.queries.frames import Record, frame
from kperf.records import shapes

# Each limit of a budget, with the column that it applies to and the comparison that breaks it.
_LIMITS = (("max_time_us", "time_us", operator.gt), ("min_sol_pct", "sol_pct", operator.lt))
COLUMNS = ["label", "regime", "shape", "impl", "budget", "limit", "value", "verdict"]


class Checked(NamedTuple):
    rows: pd.DataFrame
    failures: list[str]
    warnings: list[str]


def check(connection: Connection, runs: Runs, budgets: list[Budget]) -> Checked:
    """A budget covers the subject's rows, and not its rivals'."""
    table = matching.rows_of(connection, [run.id for run in runs])
    table = matching.with_jobs_as_runs(table, jobs.leaders(connection, runs))
    all_series = matching.match(connection, table, extra_keys=("hardware", "timing"))
    matching.mark_rivals(all_series, runs)
    rows = []
    failures = []
    warnings = []
    for budget in budgets:
        covered = [series for series in all_series if _covers(budget, series.example)]
        if not covered:
            warnings.append(f"The budget for {budget.label} matches no measurement.")
        for series in covered:
            name = matching.row_name(series.example)
            for key, column, breaks in _LIMITS:
                if (limit := getattr(budget, key)) is None:
                    continue
                values = [value for run in series.rows if (value := series.mean(column, [run])) is not None]
                value = statistics.median(values) if values else None
                if value is None:
                    verdict = "unknown"
                    warnings.append(f"{name} has no SOL, so its budget cannot be checked.")
                elif breaks(value, limit):
                    verdict = "broken"
                    failures.append(f"{name} breaks its budget: {column} is {value:.4g}, against {limit:g}.")
                else:
                    verdict = "kept"
                rows.append(series.example | {"budget": key, "limit": limit, "value": value, "verdict": verdict})
    return Checked(frame(rows, COLUMNS), failures, warnings)


def _covers(budget: Budget, row: Record) -> bool:
    def matches(pattern: str | None, text: str) -> bool:
        return pattern is None or pattern == text or fnmatch.fnmatchcase(text, pattern)

    has_name = matches(budget.label, row["label"]) and matches(budget.regime, row["regime"])
    return has_name and not row["is_rival"] and shapes.includes(row["shape"], budget.shape or "")
