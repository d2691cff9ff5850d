"""The whole answer of `kperf bench`."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare.attempts import REFERENCE, Attempt, Score
from kperf.queries import implementations, provenance
from kperf.queries.frames import Record, frame, id_list, query, records

FAILED = "failed"  # the band of an implementation that crashed, hung or did not build
CAUSE_COLUMNS = (
    "remedy",
    "cause",
    "change",
    "evidence",
    "site",
    "source_line",
    "gain_us",
    "gain_low_us",
    "gain_high_us",
)


class BenchResult(NamedTuple):
    workloads: pd.DataFrame  # see `workload_rows`
    problems: list[str]  # wrong results and failures
    warnings: list[str]
    is_checked: bool  # every result was compared with a reference
    attempts: Sequence[Attempt] = ()  # one for each solution
    best: Sequence[Attempt] = ()  # so far, for each problem
    score: Score | None = None  # of a suite
    next: Sequence[Sequence[str]] = ()  # the commands worth running next


def workload_rows(connection: Connection, run_ids: list[int], failures: Sequence[Record]) -> pd.DataFrame:
    """Returns the rows of `kperf impls` with their kernels and speed-up, and a row for each failure."""
    table = implementations.of_runs(connection, run_ids)
    kernels = _kernels(connection, run_ids)
    rows = records(table)
    for row in rows:
        reference_us = row["time_us"] if row["subject"] == REFERENCE else row["alternatives"].get(REFERENCE)
        is_ranked = row["correct"] and row["ratio"] and reference_us
        row["reference_us"] = reference_us
        row["speedup"] = reference_us / row["time_us"] if is_ranked else None
        row["kernels"] = kernels.get(row["id"])
    missing = {
        (row["run"], row["op"], row["shape"], row["subject"]): row
        for row in rows
        if row["ratio_band"] == implementations.MISSING
    }
    for failure in failures:
        names = {"op": failure["label"], "subject": failure["impl"]}
        failed_row = missing.get((failure["run"], failure["label"], failure["shape"], failure["impl"]))
        if failed_row is None:
            failed_row = failure | names | {"sol_band": "not rated", "alternatives": {}}
            rows.append(failed_row)
        failed_row |= {"ratio_band": FAILED, "problem": failure["problem"]}
    return frame(rows, [*map(str, table.columns), "reference_us", "speedup", "kernels"])


def with_causes(connection: Connection, run_ids: list[int], workloads: pd.DataFrame) -> pd.DataFrame:
    """Adds why each subject's main kernel is slow, and what a fix saves in one call."""
    causes = {row_id: cause for run_id in run_ids for row_id, cause in provenance.causes(connection, run_id).items()}
    rows = records(workloads)
    for row in rows:
        row["has_counters"] = row["id"] in causes
        if cause := causes.get(row["id"]):
            row |= {
                "remedy": cause.remedy,
                "cause": cause.text.title,
                "change": cause.text.change,
                "evidence": cause.text.evidence,
                "site": cause.line and cause.line.site,
                "source_line": cause.line and cause.line.text.strip(),
                "gain_us": cause.saved_us,
                "gain_low_us": cause.saved_low_us,
                "gain_high_us": cause.saved_high_us,
            }
    return frame(rows, [*map(str, workloads.columns), "has_counters", *CAUSE_COLUMNS])


def _kernels(connection: Connection, run_ids: list[int]) -> dict[int, list[Record]]:
    """Returns the kernels of each measurement, with their launches and time in one call."""
    table = query(
        connection,
        "SELECT m.id, m.calls, k.short_name, k.launches, k.total_us FROM measurement m "
        f"JOIN measurement_kernel k ON k.measurement_id = m.id WHERE m.run_id IN ({id_list(run_ids)}) "
        "AND m.calls > 0 AND k.launches > 0 AND k.total_us IS NOT NULL ORDER BY m.id, k.position",
    )
    kernels: dict[int, list[Record]] = {}
    for row in records(table):
        per_call = {
            "launches": round(row["launches"] / row["calls"], 2),
            "time_us": round(row["total_us"] / row["calls"], 2),
        }
        kernels.setdefault(row["id"], []).append({"name": row["short_name"], **per_call})
    return kernels
