"""The tests that failed in the runs that a gate checks. A benchmark that crashed has no row that could be slower."""

import textwrap

import pandas as pd
from sqlalchemy import Connection

from kperf.compare.commits import Runs
from kperf.queries import series
from kperf.queries.frames import Record, records
from kperf.records.nights import BENCHMARK, SKIPPED
from kperf.wording import count

CRASHED = "crashed"
_MAX_MESSAGE = 200  # characters


def find(connection: Connection, runs: Runs) -> list[Record]:
    """Returns the failed benchmarks, and the failed correctness tests of ops."""
    problems = records(series.test_problems(connection, [run.id for run in runs]))
    return [test for test in problems if test["outcome"] != SKIPPED and (test["suite"] == BENCHMARK or test["op"])]


def mark_rows(rows: pd.DataFrame, failed_tests: list[Record]) -> None:
    """Gives the verdict `crashed` to the rows of a comparison that are missing because their test failed."""
    crashed = {(test["op"], test["workload"]) for test in failed_tests if test["suite"] == BENCHMARK}
    has_crashed = [key in crashed for key in zip(rows["label"], rows["workload"], strict=True)]
    rows.loc[(rows["verdict"] == "removed") & pd.Series(has_crashed, rows.index, bool), "verdict"] = CRASHED


def sentences(failed_tests: list[Record]) -> list[str]:
    """Returns a sentence for each op, with its first failure."""
    by_op: dict[tuple[str, str], list[Record]] = {}
    for test in failed_tests:
        by_op.setdefault((test["op"] or test["test"].partition("[")[0], test["suite"]), []).append(test)
    result = []
    for (op, suite), tests in by_op.items():
        what = (
            f"crashed in {count(len(tests), 'benchmark')}"
            if suite == BENCHMARK
            else f"failed {count(len(tests), 'correctness test')}"
        )
        message = textwrap.shorten(tests[0]["message"] or "no message", _MAX_MESSAGE, placeholder="…")
        result.append(f"{op} {what}{', such as' if len(tests) > 1 else ':'} {tests[0]['test']} ({message}).")
    return result
