"""Queries of jobs: their ranks, their collectives, and the run that represents each job."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from sqlalchemy import Connection, Row

from kperf.advice.step import Lateness
from kperf.analysis.job_analysis import lateness_among
from kperf.db import loading, profiles
from kperf.errors import KperfError, NoMatch
from kperf.ingest.results import nccl_tests
from kperf.jobs.ceilings import Collective, ceiling, timed
from kperf.name_matching import choose
from kperf.queries.frames import Record, id_list, query, records
from kperf.queries.selection import current_runs, outdated
from kperf.records import messages

LANE = ["run_id", "process", "device"]  # the columns that identify one GPU of one process
_JOB_NAMES_SHOWN = 12
_CURVE_MARGIN = 3  # powers of two by which a ceiling's curve extends beyond the measured sizes


class JobTables(NamedTuple):
    name: str
    ranks: pd.DataFrame  # the job's rows of the view `ranks`
    collectives: pd.DataFrame  # the job's rows of the view `collectives`
    notes: list[str]


class Verdict(NamedTuple):
    """The ranks and stragglers of one regime of a job."""

    ranks: list[Record]
    stragglers: list[Record]  # the latest first
    lateness: Lateness | None  # why the first straggler is late


def listing(connection: Connection) -> pd.DataFrame:
    """Returns the view `jobs`, newest first."""
    return query(connection, "SELECT * FROM jobs ORDER BY last_run_id DESC")


def job(connection: Connection, name: str | None = None, regime: str | None = None) -> JobTables:
    """Returns the named job, or the newest if `name` is None. The name of one of the job's runs is also accepted."""
    known = list(listing(connection)["job"])
    runs = current_runs(connection)
    if not known:
        older = "".join(f" {note}" for note in outdated(runs))
        raise NoMatch(f"there is no job; ingest the traces of its ranks in one command, or with --as-job NAME.{older}")
    job_of_run = query(connection, "SELECT run, job FROM runs WHERE job IS NOT NULL").set_index("run")["job"]
    if name and name not in known and name in job_of_run.index:
        name = job_of_run[name]
    chosen = known[:1] if name is None else choose("job", name, known)
    if len(chosen) > 1:
        raise KperfError(f"{name!r} matches {len(chosen)} jobs; name one of {', '.join(chosen[:_JOB_NAMES_SHOWN])}")
    [name] = chosen
    ranks = query(connection, "SELECT * FROM ranks WHERE job = :job ORDER BY rank, line", job=name)
    if regime is not None:
        ranks = ranks[ranks["regime"].isin(choose("regime", regime, set(ranks["regime"])))]
    regime_us = (ranks["step_us"] * ranks["steps"].fillna(1)).groupby(ranks["regime"]).transform("sum")
    ranks = ranks.loc[regime_us.sort_values(ascending=False, kind="stable").index].reset_index(drop=True)
    collectives = query(
        connection, "SELECT * FROM collectives WHERE job = :job ORDER BY total_us DESC, bytes", job=name
    )
    notes = query(
        connection,
        "SELECT note FROM job_note n JOIN job j ON j.id = n.job_id WHERE j.name = :job ORDER BY position",
        job=name,
    )
    run_ids = set(ranks["run_id"])
    outdated_notes = outdated(run for run in runs if run.id in run_ids)
    return JobTables(name, ranks, collectives, [*notes["note"], *outdated_notes])


def verdicts(connection: Connection, tables: JobTables) -> list[Verdict]:
    """Returns a verdict per regime, longest regime first."""
    job_id = int(listing(connection).set_index("job")["job_id"][tables.name])
    steps = loading.ranks(connection, job_id)
    runs = {run.id: run for run in loading.outlines(connection, {step.run_id for step in steps})}
    result = []
    for regime, regime_rows in tables.ranks.groupby("regime", sort=False):
        ranks = records(regime_rows)
        stragglers = sorted((row for row in ranks if row["is_straggler"]), key=lambda row: row["wait_us"])
        regime_steps = [step for step in steps if step.regime == regime]
        lateness = lateness_among(regime_steps, runs, partial(loading.run, connection))
        result.append(Verdict(ranks, stragglers, lateness))
    return result


def _job_ranks(connection: Connection, run_ids: Iterable[int]) -> pd.DataFrame:
    return query(
        connection,
        f"SELECT DISTINCT job, sets_pace, {', '.join(LANE)} FROM ranks WHERE run_id IN ({id_list(run_ids)})",
    ).astype({"sets_pace": bool})


def at_pace(connection: Connection, rows: pd.DataFrame, by: Iterable[str] = LANE) -> pd.DataFrame:
    """Returns `rows` with only the pace-setting rank of each job. A job whose pace setter is absent keeps its rows."""
    ranks = _job_ranks(connection, rows["run_id"].unique())
    if ranks.empty:
        return rows
    keys = list(by)
    row_keys = pd.MultiIndex.from_frame(rows[keys])
    pace_setters = ranks[ranks["sets_pace"] & pd.MultiIndex.from_frame(ranks[keys]).isin(row_keys)]
    has_pace_setter = rows["run_id"].isin(ranks.loc[ranks["job"].isin(pace_setters["job"]), "run_id"])
    return rows[~has_pace_setter | row_keys.isin(pd.MultiIndex.from_frame(pace_setters[keys]))]


def leaders(connection: Connection, runs: Iterable[Row[Any]]) -> dict[int, int]:
    """Maps each run's id to that of the run that represents its job, so that ranks are not counted as repeats."""
    leader_of = {run.id: run.id for run in runs}
    ranks = _job_ranks(connection, leader_of).sort_values(["sets_pace", "run_id"], ascending=[False, True])
    first_of_job = ranks.groupby("job")["run_id"].transform("first")
    return leader_of | dict(zip(ranks["run_id"].tolist(), first_of_job.tolist(), strict=True))


def lanes(connection: Connection, run_id: int) -> list[Record]:
    """Returns the ranks of the run's job, or else the run's own processes and devices, with a column `sets_pace`."""
    table = query(
        connection,
        "SELECT DISTINCT rank, run, run_id, process, device, sets_pace FROM ranks "
        "WHERE job = (SELECT job FROM runs WHERE run_id = :run) ORDER BY rank",
        run=run_id,
    )
    if len(table) < 2:
        table = query(
            connection,
            "SELECT NULL AS rank, run, run_id, process, device, max(step_us * coalesce(steps, 0)) AS wall_us "
            "FROM all_regimes WHERE run_id = :run AND process IS NOT NULL "
            "GROUP BY run, run_id, process, device ORDER BY process, device",
            run=run_id,
        )
        table["sets_pace"] = table["wall_us"].rank(method="first", ascending=False) == 1
    return records(table)


def ceiling_curves(connection: Connection, tables: JobTables) -> dict[tuple[str, int], list[tuple[int, float]]]:
    """Returns points (bytes, peak bus bandwidth in GB/s) for each kind and group size that has a floor."""
    rows = [row for row in records(tables.collectives) if row["floor_us"] and row["bytes"]]
    if not rows:
        return {}
    first_run = id_list(tables.ranks["run_id"].head(1))
    names = query(connection, f"SELECT DISTINCT hardware FROM all_kernels WHERE run_id IN ({first_run})")["hardware"]
    profile = profiles.catalog(connection).profiles.get(names.iloc[0])
    nccl_results = timed(loading.of_format(connection, nccl_tests.FORMAT))
    low_power = max(min(row["bytes"] for row in rows).bit_length() - _CURVE_MARGIN, 0)
    high_power = max(row["bytes"] for row in rows).bit_length() + _CURVE_MARGIN
    sizes = [2**power for power in range(low_power, high_power)]
    curves = {}
    for row in rows:
        kind = row["kind"]
        group_size = row["group_size"]
        points = []
        for size in sizes:
            collective = Collective(kind, size, group_size, row["machines"])
            floor_us, source = ceiling(collective, profile, nccl_results, row["time_us"])
            if floor_us and source == row["ceiling"]:
                points.append((size, (messages.bus_factor(kind, group_size) or 0) * size / floor_us / 1e3))
        curves[kind, group_size] = points
    return curves
