"""Finds the runs that are repeats of one program, so that a report can show only one of them."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare.programs import stem
from kperf.queries import jobs
from kperf.queries.frames import query, records

_MIN_COMMON_ROWS = 0.9  # the share of their rows that repeats have in common
# Runs whose times differ by a larger ratio may well be a before and an after.
_MAX_GPU_RATIO = 1.1
_MAX_WALL_RATIO = 1.5


class _Run(NamedTuple):
    name: str
    gpu_us: float
    wall_us: float
    row_keys: set[Hashable]


class Repeats(NamedTuple):
    shown: str  # the run with the median time
    runs: list[str]
    least_pct: float  # the GPU time of the fastest run, relative to that of the shown run
    most_pct: float  # the same for the slowest run


def folded(connection: Connection, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[Repeats]]:
    """Returns the rows with only one run for each set of repeats, and those sets.

    Repeats have the same commit, GPU and model, nearly the same rows and times, and names that differ only in a
    counter. For a job, only the rank that sets the pace is kept.
    """
    rows = jobs.at_pace(connection, rows, by=["run_id"])
    commits = {row["id"]: row["commit_sha"] for row in records(query(connection, "SELECT id, commit_sha FROM run"))}
    walls = query(connection, "SELECT run_id, sum(step_us) AS wall_us FROM all_regimes WHERE steps > 0 GROUP BY run_id")
    wall_times_us = dict(zip(walls["run_id"], walls["wall_us"], strict=True))
    clusters_by_setup: dict[Hashable, list[list[_Run]]] = defaultdict(list)
    for run_id, run_rows in rows.groupby("run_id"):
        run = _Run(
            name=run_rows["run"].iloc[0],
            gpu_us=float((run_rows["weight_us"] / run_rows["steps"].fillna(1)).sum()),
            wall_us=wall_times_us.get(run_id, 0),
            row_keys=set(zip(run_rows["regime"], run_rows["label"], run_rows["shape"], strict=True)),
        )
        hardware = frozenset(run_rows["hardware"].dropna())
        models = frozenset(run_rows["model"].dropna())
        clusters = clusters_by_setup[stem(run.name), commits[run_id], hardware, models]
        if cluster := next((cluster for cluster in clusters if _is_repeat(cluster[0], run)), None):
            cluster.append(run)
        else:
            clusters.append([run])
    all_repeats = [_summary(cluster) for cluster in chain(*clusters_by_setup.values()) if len(cluster) > 1]
    hidden = {name for repeats in all_repeats for name in repeats.runs if name != repeats.shown}
    return rows[~rows["run"].isin(hidden)], all_repeats


def _summary(runs: list[_Run]) -> Repeats:
    by_time = sorted(runs, key=lambda run: (run.gpu_us, run.name))
    shown = by_time[(len(by_time) - 1) // 2]

    def relative_pct(run: _Run) -> float:
        return 100 * (run.gpu_us / shown.gpu_us - 1) if shown.gpu_us else 0

    return Repeats(shown.name, [run.name for run in runs], relative_pct(by_time[0]), relative_pct(by_time[-1]))


def _is_repeat(one: _Run, other: _Run) -> bool:
    def is_close(a_us: float, b_us: float, max_ratio: float) -> bool:
        return max(a_us, b_us) <= max_ratio * min(a_us, b_us)

    return (
        is_close(one.gpu_us, other.gpu_us, _MAX_GPU_RATIO)
        and is_close(one.wall_us, other.wall_us, _MAX_WALL_RATIO)
        and len(one.row_keys & other.row_keys) >= _MIN_COMMON_ROWS * len(one.row_keys | other.row_keys)
    )
