"""Selects measurements by a filter, assigns them to a plan's sections, and groups them by label, phase or module."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row, func, select

from kperf.db import profiles, schema
from kperf.db.plans import FROM_MODEL_CONFIG
from kperf.errors import KperfError
from kperf.name_matching import choose
from kperf.queries.frames import Record, id_list, query
from kperf.queries.selection import NO_PLAN, Filter, chosen_runs, left_out, narrowed, outdated

RANK = ["process", "device"]
# Any two programs share a few library kernels, so a plan applies by default only if it passes one of these tests.
_MIN_SHARE_IN_PLAN = 0.5  # of the measurements
_MAX_SHARE_UNMEASURED = 0.75  # of the plan's kernels


@dataclass
class Selection:
    rows: pd.DataFrame  # `plan`, `section`, and the columns of the view `kernels`
    plan: str | None = None
    unmeasured: list[str] = field(default_factory=list)  # the plan's kernels that match no row
    notes: list[str] = field(default_factory=list)


def measurements(connection: Connection, where: Filter) -> Selection:
    """Returns the measurements that pass the filter, split by the named plan or else by the first that fits."""
    chosen = chosen_runs(connection, where)
    runs = id_list(run.id for run in chosen)
    rows = query(connection, f"SELECT * FROM all_kernels WHERE run_id IN ({runs}) ORDER BY id")
    rows = rows.drop(columns=["is_current", "commit_sha"])
    profile = profiles.catalog(connection).find(where.hardware) if where.hardware else None
    rows = narrowed(rows, replace(where, hardware=profile.name) if profile else where, "hardware", "model", "regime")
    shown = set(rows["run_id"])
    selection = Selection(rows, notes=outdated(run for run in chosen if run.id in shown))
    selection.notes += left_out(connection, where, chosen)
    sections: pd.Series[Any] = pd.Series(dtype=object)
    runs = id_list(rows["run_id"].unique())
    for plan in _plans(connection, where.plan, [run.name for run in chosen if run.id in shown]):
        covered = query(
            connection,
            f"SELECT id, section FROM plan_sections WHERE plan = :plan AND run_id IN ({runs})",
            plan=plan.name,
        )
        in_scope = covered[covered["id"].isin(rows["id"])]
        if where.plan or (len(in_scope) and _fits(connection, plan, runs, covered["section"])):
            selection.plan = plan.name
            sections = in_scope.set_index("id")["section"]
            if others := len(rows) - len(in_scope):
                scope = " on ".join(filter(None, (plan.model, plan.hardware)))
                selection.notes.append(f"Plan {plan.name} is for {scope}; {others} other measurements are left out.")
            rows = rows[rows["id"].isin(in_scope["id"])]
            selection.unmeasured = _unmeasured(connection, plan, rows)
            break
    ordered = rows.assign(plan=selection.plan, section=rows["id"].map(sections))[["plan", "section", *rows.columns]]
    selection.rows = _by_size(ordered)
    return selection


def _plans(connection: Connection, name: str | None, runs: list[str]) -> list[Row[Any]]:
    """Returns the plans to try: the user's, then the one derived from a model config if its run is shown alone."""
    if name == NO_PLAN:
        return []
    plans = {row.name: row for row in connection.execute(select(schema.plan).order_by(schema.plan.c.id.desc()))}
    if name is not None:
        return [plans[choose("plan", name, plans)[0]]]
    declared = [plan for plan in plans.values() if plan.source != FROM_MODEL_CONFIG]
    return declared + [plan for plan in plans.values() if plan.source == FROM_MODEL_CONFIG and [plan.name] == runs]


def _fits(connection: Connection, plan: Row[Any], runs: str, sections: "pd.Series[str]") -> bool:
    """Returns whether the plan has enough in common with the runs to be applied without being named."""
    if (sections == "plan").mean() >= _MIN_SHARE_IN_PLAN:
        return True
    ids = query(connection, f"SELECT id, run_id FROM measurement WHERE run_id IN ({runs})")
    entry = schema.plan_entry.c
    size = connection.scalars(select(func.count()).where(entry.plan_id == plan.id, ~entry.is_label)).one()
    return len(_unmeasured(connection, plan, ids)) <= _MAX_SHARE_UNMEASURED * size


def _unmeasured(connection: Connection, plan: Row[Any], rows: pd.DataFrame) -> list[str]:
    matches = query(
        connection,
        "SELECT x.id, x.entry FROM measurement m JOIN plan_matches x ON x.id = m.id "
        f"WHERE x.plan_id = :id AND m.run_id IN ({id_list(rows['run_id'].unique())})",
        id=plan.id,
    )
    measured = matches.loc[matches["id"].isin(rows["id"]), "entry"]
    entries = query(
        connection, "SELECT * FROM plan_entry WHERE plan_id = :id AND NOT is_label ORDER BY position", id=plan.id
    )
    return list(entries.loc[~entries["position"].isin(measured), "name"])


def regimes_of(connection: Connection, run_id: int, lane: Record | None) -> set[str]:
    """Returns the regimes in which a run, or one process and device of it, has measurements other than leftovers."""
    columns = schema.measurement.c
    conditions = [columns.run_id == run_id, ~columns.leftover]
    if lane:
        conditions += [columns[key] == lane[key] for key in RANK]
    return set(connection.scalars(select(columns.regime).distinct().where(*conditions)))


def without_leftovers(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["leftover"].astype(bool)]


def without_rivals(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows without those of a subject's alternatives, which are not the user's to tune."""
    subjects = query(connection, "SELECT id, subject FROM run WHERE subject IS NOT NULL")
    subject = rows["run_id"].map(dict(zip(subjects["id"], subjects["subject"], strict=True)))
    return rows[subject.isna() | rows["impl"].isna() | (rows["impl"] == subject)]


def total_us(rows: pd.DataFrame) -> "pd.Series[float]":
    """Returns each row's total time, including waiting. A record with no total gets its median times its weight."""
    return rows["total_us"].fillna(rows["weight"] * rows["time_us"])


def _by_size(rows: pd.DataFrame) -> pd.DataFrame:
    """Sorts the plan's rows first, then by run, then the largest regime and the largest row first."""
    keyed = rows.assign(_size=rows["weight_us"], _outside=rows["section"] != "plan")
    keyed["_regime"] = keyed.groupby(["run_id", "regime"])["_size"].transform("sum")
    order = keyed.sort_values(
        ["_outside", "run_id", "_regime", "_size"], ascending=[True, True, False, False], kind="stable"
    )
    return order[rows.columns].reset_index(drop=True)


def fold(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    """Groups the rows by `by`, summing over shapes. Times per step and shares are averaged over the ranks."""
    if by not in ("label", "phase", "module"):
        raise KperfError(f"rows can be grouped by label, phase or module, not by {by!r}")
    regime = ["run", "hardware", "model", "regime"]
    rows = without_leftovers(rows)
    has_floor = rows["sol_pct"].notna()  # a floor from measured traffic gives no SOL
    rank_ids = rows.groupby(RANK, dropna=False).ngroup()
    rank_count = rank_ids.groupby([rows[key] for key in regime], dropna=False).transform("nunique")
    averaged = ["own_step_us", "share_pct", "traced_share_pct", "recoverable_pct", "recoverable_step_us"]
    parts = rows[["calls", "launches", "total_own_us"]].assign(
        **{name: rows[name] / rank_count for name in averaged},
        measurements=1,
        _floor=(rows["weight"] * rows["floor_us"]).where(has_floor),
        _time=total_us(rows).where(has_floor),
        _covered=rows["weight_us"].where(has_floor, 0),
        _all=rows["weight_us"],
    )
    keys = ["plan", "section", *regime, by, "impl"]
    folded = parts.groupby([rows[key] for key in keys], dropna=False, sort=False).sum(min_count=1).reset_index()
    folded[["calls", "launches"]] = folded[["calls", "launches"]].round()  # a split by module leaves fractions
    folded["sol_pct"] = 100 * folded["_floor"] / folded["_time"]
    folded["with_floor_pct"] = 100 * folded["_covered"] / folded["_all"]
    folded["_group"] = folded.groupby(["section", *regime], dropna=False, sort=False).ngroup()
    folded = folded.sort_values(["_group", "_all"], ascending=[True, False], kind="stable")
    return folded[[name for name in folded.columns if not name.startswith("_")]].reset_index(drop=True)
