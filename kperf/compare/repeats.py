"""Which runs are repeats of one program, so that a report need show only one of them."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.compare.programs import stem
from kperf.queries import jobs
from kperf.queries.frames import query, records

_IN_COMMON = 0.9  # of their rows
_GPU_SPREAD, _WALL_SPREAD = 1.1, 1.5  # runs that differ by more may well be a before and an after


class _Run(NamedTuple):
    gpu_us: float
    name: str
    wall_us: float
    content: set[Hashable]


class Repeats(NamedTuple):
    shown: str  # the run of median time
    runs: list[str]
    least_pct: float  # the fastest and the slowest run's GPU time against the one shown
    most_pct: float


def folded(connection: Connection, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[Repeats]]:
    """Repeats have one commit, GPU and model, nearly the same rows and times, and names that differ only in a counter.

    Of a job, only the rank that sets the pace is kept.
    """
    rows = jobs.at_pace(connection, rows, by=["run_id"])
    commit = {row["id"]: row["commit_sha"] for row in records(query(connection, "SELECT id, commit_sha FROM run"))}
    programs: dict[Hashable, list[list[_Run]]] = defaultdict(list)
    walls = query(connection, "SELECT run_id, sum(step_us) AS wall_us FROM all_regimes WHERE steps > 0 GROUP BY run_id")
    wall_us = dict(zip(walls["run_id"], walls["wall_us"], strict=True))
    for run_id, own in rows.groupby("run_id"):
        name = own["run"].iloc[0]
        content: set[Hashable] = set(zip(own["regime"], own["label"], own["shape"], strict=True))
        key = (
            stem(name),
            commit[run_id],
            *(frozenset(own[each].dropna()) for each in ("hardware", "model")),
        )
        run = _Run(float((own["weight_us"] / own["steps"].fillna(1)).sum()), name, wall_us.get(run_id, 0), content)
        same = next((each for each in programs[key] if _is_alike(each[0], run)), None)
        if same is None:
            programs[key].append(same := [])
        same.append(run)
    found = []
    for same in (each for alike in programs.values() for each in alike if len(each) > 1):
        times = sorted(each[:2] for each in same)
        middle_us, shown = times[(len(times) - 1) // 2]
        least, most = (100 * (times[end][0] / middle_us - 1) if middle_us else 0 for end in (0, -1))
        found.append(Repeats(shown, [each.name for each in same], least, most))
    hidden = {name for each in found for name in each.runs if name != each.shown}
    return rows[~rows["run"].isin(hidden)], found


def _is_alike(one: _Run, other: _Run) -> bool:
    times = ((one.gpu_us, other.gpu_us, _GPU_SPREAD), (one.wall_us, other.wall_us, _WALL_SPREAD))
    is_as_fast = all(max(ours, theirs) <= spread * min(ours, theirs) for ours, theirs, spread in times)
    return is_as_fast and len(one.content & other.content) >= _IN_COMMON * len(one.content | other.content)
