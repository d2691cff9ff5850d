"""Which measurements of different runs are the same thing, and each run's one figure for it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any

import pandas as pd
from sqlalchemy import Connection

from kperf.queries.frames import Record, id_list, query, records
from kperf.queries.provenance import kernel_names
from kperf.records import shapes

COLUMNS = (
    "id, run, run_id, run_id AS member_id, hardware, model, process, device, regime, phase, label, shape, impl, "
    "workload, kind, timing, calls, steps, time_us, own_us, own_step_us, sol_pct, flags, "
    "trimmed_us, p10_us, p90_us, weight, weight_us, op, correct"
)
_MOST_AVERAGED = 16
Key = tuple[Any, ...]


@dataclass
class Series:
    """One measurement across runs."""

    rows: dict[int, list[Record]] = field(default_factory=lambda: defaultdict(list))  # by run: a row per rank
    example: Record = field(default_factory=dict)
    regridded: bool = False  # its runs launch it with different grids

    @cached_property
    def statistic(self) -> str:
        """A median moves in whole ticks of the timer, and a trimmed mean does not. The two are never mixed."""
        return "trimmed_us" if all(row["trimmed_us"] for rows in self.rows.values() for row in rows) else "time_us"

    @property
    def averaged(self) -> int:
        """Over how many calls the rounding to ticks cancels. It does only if their times differ."""
        rows = [row for rows in self.rows.values() for row in rows]
        if self.statistic == "time_us" or any(row["p10_us"] == row["p90_us"] for row in rows):
            return 1
        return int(min(_MOST_AVERAGED, *(row["calls"] or 1 for row in rows)))

    def times(self, run_ids: list[int], column: str | None = None) -> list[float]:
        """The run is the unit of evidence, so its ranks give one time."""
        ranks = ([row[column or self.statistic] for row in self.rows[run]] for run in run_ids if run in self.rows)
        if self.example["kind"] == "collective":  # all but the shortest include waiting
            return [min(times) for times in ranks]
        return [geometric_mean(times) if len(times) > 1 else times[0] for times in ranks]

    def mean(self, column: str, run_ids: list[int]) -> float | None:
        values = [row[column] for run in run_ids for row in self.rows.get(run, ())]
        return None if not values or None in values else fmean(values)

    def values(self, column: str, run_ids: list[int]) -> set[Any]:
        return {row[column] for run in run_ids for row in self.rows.get(run, ())}


def bare_label(row: Record) -> str:
    """The functor in a kernel's label depends on what else its trace holds."""
    return re.sub(r"(?<=.)\[.*\]$", "", row["label"]) if row["kind"] in ("kernel", "collective") else str(row["label"])


def rows_of(connection: Connection, run_ids: list[int]) -> pd.DataFrame:
    return query(
        connection,
        f"SELECT {COLUMNS} FROM all_kernels WHERE run_id IN ({id_list(run_ids)}) AND NOT leftover ORDER BY id",
    )


def led(table: pd.DataFrame, leaders: Mapping[int, int]) -> pd.DataFrame:
    """Gives a job's rows to the run that stands for it. `member_id` keeps their own."""
    return table.assign(run_id=table["run_id"].map(leaders))


def match(connection: Connection, table: pd.DataFrame, also: tuple[str, ...] = ()) -> list[Series]:
    """By regime, label and shape; then by phase, kernel names or model, where one run has several such rows."""
    kernels = kernel_names(connection, table["id"])
    groups: dict[Key, list[Record]] = defaultdict(list)
    for row in records(table):
        row["kernels"] = tuple(sorted(kernels.get(row["id"], ())))
        key = (row["regime"], bare_label(row), shapes.match_key(row["shape"]), row["impl"], row["workload"])
        groups[(*key, *(row[name] for name in also))].append(row)
    for column in ("phase", "kernels", "model", "hardware"):
        finer: dict[Key, list[Record]] = defaultdict(list)
        for key, rows in groups.items():
            needed = _varies_within_a_run(rows, column)
            for row in rows:
                finer[(*key, row[column] if needed else None)].append(row)
        groups = finer
    result = []
    for rows in groups.values():
        series = Series(example=rows[-1])
        for row in rows:
            series.rows[row["run_id"]].append(row)
        result.append(series)
    return result


def without_grid(shape: str) -> str:
    return re.sub(r"(?<!\S)grid=\S+", "", shape)


def across_grids(
    found: list[Series], belong_together: Callable[[list[Series]], list[Series]], also: tuple[str, ...] = ()
) -> list[Series]:
    """Joins the series of a kernel whose grid changed. Among those of one kernel, the callable picks which."""
    namesakes: dict[Key, list[Series]] = defaultdict(list)
    for series in found:
        row = series.example
        place = (row[name] for name in ("regime", "impl", "workload", *also))
        namesakes[bare_label(row), shapes.match_key(without_grid(row["shape"])), *place].append(series)
    result = []
    for same in namesakes.values():
        chosen = belong_together(same) if len({each.example["shape"] for each in same}) > 1 else []
        result += [each for each in same if not any(each is other for other in chosen)]
        result += [_pooled(chosen)] if chosen else []
    return result


def _pooled(parts: list[Series]) -> Series:
    """Where a rank has several of the grids, their calls are taken together."""
    lanes: dict[Key, list[Record]] = defaultdict(list)
    for row in (row for part in parts for rows in part.rows.values() for row in rows):
        lanes[row["member_id"], row["process"], row["device"]].append(row)
    series = Series(example=max((part.example for part in parts), key=lambda row: row["id"]), regridded=True)
    for rows in lanes.values():
        pooled, weights = dict(rows[0]), [row["weight"] for row in rows]
        for name in ("time_us", "trimmed_us", "calls", "own_step_us", "weight", "weight_us"):
            values = [row[name] for row in rows]
            is_mean = name in ("time_us", "trimmed_us")
            pooled[name] = None if None in values else fmean(values, weights) if is_mean else sum(values)
        series.rows[pooled["run_id"]].append(pooled)
    return series


def _varies_within_a_run(rows: list[Record], column: str) -> bool:
    # Ranks may use different kernels for one op; they are never different GPUs or models by accident.
    place = ("member_id", "process", "device") if column in ("phase", "kernels") else ("run_id",)
    seen: dict[Key, Any] = {}
    return any(seen.setdefault(tuple(row[name] for name in place), row[column]) != row[column] for row in rows)
