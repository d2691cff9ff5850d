"""Jobs: their ranks and collectives, and which of their runs stands for them."""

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

LANE = ["run_id", "process", "device"]


class JobTables(NamedTuple):
    name: str
    ranks: pd.DataFrame  # its rows of the views of these names
    collectives: pd.DataFrame
    notes: list[str]


class Verdict(NamedTuple):
    """One regime of a job."""

    ranks: list[Record]
    stragglers: list[Record]  # the latest first
    lateness: Lateness | None  # of the first


def listing(connection: Connection) -> pd.DataFrame:
    """The newest first."""
    return query(connection, "SELECT * FROM jobs ORDER BY last_run_id DESC")


def job(connection: Connection, name: str | None = None, regime: str | None = None) -> JobTables:
    """Without a name, the newest. The name of one of its runs will do too."""
    known, runs = list(listing(connection)["job"]), current_runs(connection)
    if not known:
        older = "".join(f" {note}" for note in outdated(runs))
        raise NoMatch(f"there is no job; ingest the traces of its ranks in one command, or with --as-job NAME.{older}")
    of_runs = query(connection, "SELECT run, job FROM runs WHERE job IS NOT NULL").set_index("run")["job"]
    if name and name not in known and name in of_runs.index:
        name = of_runs[name]
    if len(chosen := known[:1] if name is None else choose("job", name, known)) > 1:
        raise KperfError(f"{name!r} matches {len(chosen)} jobs; name one of {', '.join(chosen[:12])}")
    [name] = chosen
    ranks = query(connection, "SELECT * FROM ranks WHERE job = :job ORDER BY rank, line", job=name)
    if regime is not None:
        ranks = ranks[ranks["regime"].isin(choose("regime", regime, set(ranks["regime"])))]
    wall = (ranks["step_us"] * ranks["steps"].fillna(1)).groupby(ranks["regime"]).transform("sum")
    ranks = ranks.loc[wall.sort_values(ascending=False, kind="stable").index].reset_index(drop=True)
    collectives = query(
        connection, "SELECT * FROM collectives WHERE job = :job ORDER BY total_us DESC, bytes", job=name
    )
    notes = query(
        connection,
        "SELECT note FROM job_note n JOIN job j ON j.id = n.job_id WHERE j.name = :job ORDER BY position",
        job=name,
    )
    own = set(ranks["run_id"])
    return JobTables(name, ranks, collectives, [*notes["note"], *outdated(run for run in runs if run.id in own)])


def verdicts(connection: Connection, found: JobTables) -> list[Verdict]:
    """One per regime, the one with the most time first."""
    steps = loading.ranks(connection, int(listing(connection).set_index("job")["job_id"][found.name]))
    runs = {run.id: run for run in loading.outlines(connection, {step.run_id for step in steps})}
    result = []
    for regime, same in found.ranks.groupby("regime", sort=False):
        ranks = records(same)
        late = sorted((row for row in ranks if row["is_straggler"]), key=lambda row: row["wait_us"])
        own = [step for step in steps if step.regime == regime]
        result.append(Verdict(ranks, late, lateness_among(own, runs, partial(loading.run, connection))))
    return result


def _lanes(connection: Connection, run_ids: Iterable[int]) -> pd.DataFrame:
    return query(
        connection,
        f"SELECT DISTINCT job, sets_pace, {', '.join(LANE)} FROM ranks WHERE run_id IN ({id_list(run_ids)})",
    ).astype({"sets_pace": bool})


def at_pace(connection: Connection, rows: pd.DataFrame, by: Iterable[str] = LANE) -> pd.DataFrame:
    """Leaves out a job's other ranks, where the rows include the one that sets its pace."""
    lanes, keys = _lanes(connection, rows["run_id"].unique()), list(by)
    if lanes.empty:
        return rows
    places = pd.MultiIndex.from_frame(rows[keys])
    paces = lanes[lanes["sets_pace"] & pd.MultiIndex.from_frame(lanes[keys]).isin(places)]
    is_led = rows["run_id"].isin(lanes.loc[lanes["job"].isin(paces["job"]), "run_id"])
    return rows[~is_led | places.isin(pd.MultiIndex.from_frame(paces[keys]))]


def leaders(connection: Connection, runs: Iterable[Row[Any]]) -> dict[int, int]:
    """For each run's id, that of the run that stands for its job among these: a job's ranks are not repeats."""
    found = {run.id: run.id for run in runs}
    lanes = _lanes(connection, found).sort_values(["sets_pace", "run_id"], ascending=[False, True])
    first = lanes.groupby("job")["run_id"].transform("first")
    return found | dict(zip(lanes["run_id"].tolist(), first.tolist(), strict=True))


def lanes(connection: Connection, run_id: int) -> list[Record]:
    """The ranks of a run's job, or else the run's own processes and devices. The one that sets the pace says so."""
    found = query(
        connection,
        "SELECT DISTINCT rank, run, run_id, process, device, sets_pace FROM ranks "
        "WHERE job = (SELECT job FROM runs WHERE run_id = :run) ORDER BY rank",
        run=run_id,
    )
    if len(found) < 2:
        found = query(
            connection,
            "SELECT NULL AS rank, run, run_id, process, device, max(step_us * coalesce(steps, 0)) AS wall_us "
            "FROM all_regimes WHERE run_id = :run AND process IS NOT NULL "
            "GROUP BY run, run_id, process, device ORDER BY process, device",
            run=run_id,
        )
        found["sets_pace"] = found["wall_us"].rank(method="first", ascending=False) == 1
    return records(found)


def ceiling_curves(connection: Connection, found: JobTables) -> dict[tuple[str, int], list[tuple[int, float]]]:
    """For each kind and size of group that has a floor: the bus bandwidth of its ceiling, by bytes."""
    rows = [row for row in records(found.collectives) if row["floor_us"] and row["bytes"]]
    if not rows:
        return {}
    first = id_list(found.ranks["run_id"].head(1))
    names = query(connection, f"SELECT DISTINCT hardware FROM all_kernels WHERE run_id IN ({first})")["hardware"]
    profile, tests = (
        profiles.catalog(connection).profiles.get(names.iloc[0]),
        timed(loading.of_format(connection, nccl_tests.FORMAT)),
    )
    low, high = min(row["bytes"] for row in rows).bit_length(), max(row["bytes"] for row in rows).bit_length()
    curves = {}
    for row in rows:
        kind, group_size = row["kind"], row["group_size"]
        spans = (row["machines"] or 1) > 1 or (group_size or 1) > messages.GPUS_IN_A_MACHINE
        points = []
        for size in (2**power for power in range(max(low - 3, 0), high + 3)):
            floor_us, source = ceiling(
                Collective(kind, size, group_size, row["machines"], spans), profile, tests, row["time_us"]
            )
            if floor_us and source == row["ceiling"]:
                points.append((size, (messages.bus_factor(kind, group_size) or 0) * size / floor_us / 1e3))
        curves[kind, group_size] = points
    return curves
