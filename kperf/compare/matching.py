"""Matches the measurements of different runs that are the same thing, and gives one time per run for each."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import itemgetter
from statistics import fmean, geometric_mean
from typing import Any

import pandas as pd
from sqlalchemy import Connection

from kperf.compare.commits import Runs
from kperf.queries.frames import Record, id_list, query, records
from kperf.queries.provenance import kernel_names
from kperf.records import shapes
from kperf.records.runs import is_rival
from kperf.wording import place, short_shape

COLUMNS = (
    "id, run, run_id, run_id AS member_id, hardware, model, process, device, regime, phase, label, shape, impl, "
    "workload, kind, timing, calls, steps, time_us, own_us, own_step_us, sol_pct, flags, "
    "trimmed_us, p10_us, p90_us, weight, weight_us, op, correct"
)
_MAX_AVERAGED_CALLS = 16
Key = tuple[Any, ...]


@dataclass
class Series:
    """One measurement across runs."""

    rows: dict[int, list[Record]] = field(default_factory=lambda: defaultdict(list))  # by run, with a row per rank
    example: Record = field(default_factory=dict)
    has_several_grids: bool = False  # its runs launch the kernel with different grids

    def _all_rows(self) -> list[Record]:
        return [row for rows in self.rows.values() for row in rows]

    @cached_property
    def statistic(self) -> str:
        """Returns the column to compare. A trimmed mean is preferred, because a median moves in whole timer ticks."""
        return "trimmed_us" if all(row["trimmed_us"] for row in self._all_rows()) else "time_us"

    @property
    def averaged_calls(self) -> int:
        """Returns over how many calls the rounding to timer ticks averages out. It does so only if their times vary."""
        rows = self._all_rows()
        if self.statistic == "time_us" or any(row["p10_us"] == row["p90_us"] or not row["calls"] for row in rows):
            return 1
        return int(min(_MAX_AVERAGED_CALLS, *(row["calls"] for row in rows)))

    def times(self, run_ids: list[int], column: str | None = None) -> list[float]:
        """Returns one time for each of the runs that has the measurement, combined over that run's ranks."""
        column = column or self.statistic
        # In a collective, all but the shortest include waiting for other ranks.
        combine: Callable[[list[float]], float] = min if self.example["kind"] == "collective" else geometric_mean
        by_run = filter(None, map(self.rows.get, run_ids))
        return [combine([row[column] for row in rows]) if len(rows) > 1 else rows[0][column] for rows in by_run]

    def right_runs(self, run_ids: list[int]) -> list[int]:
        """Returns those of the runs that have the measurement, with no wrong result."""
        present = (run for run in run_ids if run in self.rows)
        return [run for run in present if all(row["correct"] is not False for row in self.rows[run])]

    def mean(self, column: str, run_ids: list[int]) -> float | None:
        values = [row[column] for run in run_ids for row in self.rows.get(run, ())]
        return None if not values or None in values else fmean(values)

    def values(self, column: str, run_ids: list[int]) -> set[Any]:
        return {row[column] for run in run_ids for row in self.rows.get(run, ())}


def bare_label(row: Record) -> str:
    """Returns the label without a kernel's functor in brackets, which depends on what else its trace contains."""
    return re.sub(r"(?<=.)\[.*\]$", "", row["label"]) if row["kind"] in ("kernel", "collective") else str(row["label"])


def rows_of(connection: Connection, run_ids: list[int], without_rivals: Iterable[int] = ()) -> pd.DataFrame:
    """Of the runs in `without_rivals`, it returns only the subject's rows."""
    subject = "(SELECT subject FROM run WHERE run.id = run_id)"
    return query(
        connection,
        f"SELECT {COLUMNS} FROM all_kernels WHERE run_id IN ({id_list(run_ids)}) AND NOT leftover "
        f"AND NOT coalesce(run_id IN ({id_list(without_rivals)}) AND impl <> {subject}, FALSE) ORDER BY id",
    )


def with_jobs_as_runs(table: pd.DataFrame, leaders: Mapping[int, int]) -> pd.DataFrame:
    """Assigns all rows of a job to the run that represents the job. `member_id` keeps each row's original run."""
    return table.assign(run_id=table["run_id"].map(leaders))


def match(connection: Connection, table: pd.DataFrame, extra_keys: tuple[str, ...] = ()) -> list[Series]:
    """Groups rows by regime, label and shape; and by phase, kernels, model or GPU where one run has
    several such rows.
    """
    kernels = kernel_names(connection, table["id"])
    groups: dict[Key, list[Record]] = defaultdict(list)
    context_of = itemgetter("regime", "impl", "workload", *extra_keys)
    for row in records(table):
        row["kernels"] = tuple(sorted(kernels[row["id"]])) if row["id"] in kernels else ()
        groups[bare_label(row), shapes.match_key(row["shape"]), context_of(row)].append(row)
    all_series = []
    for rows in chain.from_iterable(map(_split, groups.values())):
        series = Series(example=rows[-1])
        for row in rows:
            series.rows[row["run_id"]].append(row)
        all_series.append(series)
    return all_series


def _split(rows: list[Record]) -> list[list[Record]]:
    """Splits rows by each column that tells apart several of them in one run."""
    parts = [rows]
    if len({row["run_id"] for row in rows}) == len(rows):
        return parts
    for column in ("phase", "kernels", "model", "hardware"):
        finer_parts: dict[Key, list[Record]] = defaultdict(list)
        for index, part in enumerate(parts):
            must_split = _varies_within_a_run(part, column)
            for row in part:
                finer_parts[index, row[column] if must_split else None].append(row)
        parts = list(finer_parts.values())
    return parts


def mark_rivals(all_series: list[Series], runs: Runs) -> None:
    """Sets `is_rival` in each example."""
    subjects = {run.id: run.subject for run in runs}
    for series in all_series:
        subject = subjects[series.example["run_id"]]
        series.example["is_rival"] = is_rival(series.example["impl"], subject)


def row_name(row: Record) -> str:
    """Returns the label, with a benchmark's implementation and workload, or else with its program and regime."""
    name = row["label"]
    if row.get("impl"):
        name += f" ({', '.join(filter(None, (row['impl'], short_shape(row['shape']) or row['workload'])))})"
    where = place(row.get("program", ""), row["regime"])
    return f"{name} in {where}" if where else str(name)


def without_grid(shape: str) -> str:
    return re.sub(r"(?<!\S)grid=\S+", "", shape)


def join_across_grids(
    all_series: list[Series], choose: Callable[[list[Series]], list[Series]], extra_keys: tuple[str, ...] = ()
) -> list[Series]:
    """Joins the series of a kernel whose grid changed. `choose` picks the series to join among one kernel's grids."""
    by_kernel: dict[Key, list[Series]] = defaultdict(list)
    for series in all_series:
        row = series.example
        context = (row[name] for name in ("regime", "impl", "workload", *extra_keys))
        by_kernel[bare_label(row), shapes.match_key(without_grid(row["shape"])), *context].append(series)
    joined = []
    for variants in by_kernel.values():
        has_several_grids = len({series.example["shape"] for series in variants}) > 1
        chosen = choose(variants) if has_several_grids else []
        joined += [series for series in variants if not any(series is other for other in chosen)]
        if chosen:
            joined.append(_pooled(chosen))
    return joined


def _pooled(variants: list[Series]) -> Series:
    """Returns one series for several grids. If a rank has more than one of them, their calls are pooled."""
    by_rank: dict[Key, list[Record]] = defaultdict(list)
    for variant in variants:
        for row in variant._all_rows():
            by_rank[row["member_id"], row["process"], row["device"]].append(row)
    newest_example = max((variant.example for variant in variants), key=lambda row: row["id"])
    series = Series(example=newest_example, has_several_grids=True)
    for rows in by_rank.values():
        pooled = dict(rows[0])
        weights = [row["weight"] for row in rows]
        for name in ("time_us", "trimmed_us", "calls", "own_step_us", "weight", "weight_us"):
            values = [row[name] for row in rows]
            if None in values:
                pooled[name] = None
            else:
                pooled[name] = fmean(values, weights) if name in ("time_us", "trimmed_us") else sum(values)
        series.rows[pooled["run_id"]].append(pooled)
    return series


def _varies_within_a_run(rows: list[Record], column: str) -> bool:
    # Ranks may use different kernels for one op, but they never have different GPUs or models by accident.
    unit = ("member_id", "process", "device") if column in ("phase", "kernels") else ("run_id",)
    first_values: dict[Key, Any] = {}
    return any(first_values.setdefault(tuple(row[name] for name in unit), row[column]) != row[column] for row in rows)
