"""Ranks the measurements that are worth optimizing, and computes what each would save at a target SOL."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.advice.detectors import tune
from kperf.analysis.assessment import Assessment, assess
from kperf.analysis.predictions import WhatIf
from kperf.queries import advised, findings, jobs
from kperf.queries.frames import Record, records
from kperf.queries.kernels import without_leftovers, without_rivals
from kperf.queries.what_if import check_target, what_if
from kperf.records.runs import Regime, Row, leading
from kperf.records.steps import HARNESS
from kperf.roofline.floors import recoverable_total_us, recoverable_us

GROUPS = ("ranked", "partial_floor", "beats_expected", "no_floor", "collective")
_FUSION_COLUMNS = [
    "time_us",
    "label",
    "phase",
    "kind",
    "timing",
    "op",
    "calls",
    "launches",
    "bound",
    "sol_pct",
    "total_us",
]
_GAIN_COLUMNS = ("time_us", "own_us", "calls", "total_us", "total_own_us", "timing")
# Shares of the regime's GPU time, in percent.
_NEGLIGIBLE_PCT = 0.1
_NOTABLE_PCT = 0.5


def rank(rows: pd.DataFrame, listed: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Sorts the rows: those with a full floor, then those with only a memory floor, then those with none.

    In a group, rows that one of the `listed` findings is about come in the findings' order, so that `top` and `advise`
    agree. The rest follow by recoverable time. Collectives come last, since their times include waiting.
    """
    group = pd.Series("ranked", rows.index, object).mask(rows["bound"].isna(), "partial_floor")
    group = group.mask(rows["floor_us"].isna(), "no_floor")
    group = group.mask(rows["floor_us"].notna() & rows["recoverable_total_us"].isna(), "collective")
    group = group.mask(rows["expected_us"].notna() & rows["recoverable_total_us"].isna(), "beats_expected")
    positions = {row["measurement_id"]: row["position"] for row in reversed(list(listed)) if not row["pointless_after"]}
    finding = rows["id"].map(positions).astype(float)
    total_us = rows["recoverable_total_us"]
    # A record may state only a rounded share, which is then the only way to compare rows across its regimes.
    recoverable = total_us if rows["total_own_us"].notna().all() else rows["recoverable_pct"]
    keys = pd.DataFrame(
        {
            "group": group.map(GROUPS.index),
            "finding": finding,
            "recoverable": recoverable,
            "total": total_us,
            "own": rows["weight_us"],
        }
    )
    order = keys.sort_values(keys.columns.tolist(), ascending=[True, True, False, False, False], kind="stable").index
    ranked = rows.assign(group=group, remedy=_fusions(rows)).loc[order].reset_index(drop=True)
    numbers = pd.Series(ranked.index + 1).where(ranked["group"] == "ranked")
    return ranked.assign(rank=numbers, finding=finding.loc[order].to_numpy())


def _fusions(rows: pd.DataFrame) -> "pd.Series[str]":
    """Returns a fusion hint for each row that the `tune` detector would recommend fusing."""
    hints = []
    for columns in records(rows[_FUSION_COLUMNS]):
        row = Row(**columns)
        way = tune.what_to_inspect(row) if row.kind in ("op", "kernel") and row.timing != "benchmark" else ""
        launches = (row.launches or 1) / (row.calls or 1)
        hints.append({"fuse": f"fuse its {launches:.0f} launches", "small": "fuse with a neighbor"}.get(way))
    return pd.Series(hints, rows.index, object)


def gains(rows: pd.DataFrame, target_sol_pct: float) -> pd.DataFrame:
    """Adds what each row would save at the target SOL: per call, per step, and as a share of its regime."""
    check_target(target_sol_pct)
    columns = [*_GAIN_COLUMNS, "floor_us", "expected_us", "latency_floor_us", "recoverable_total_us"]
    saved = [_saved_us(row, target_sol_pct) for row in records(rows[columns])]
    per_call_us = pd.Series([per_call for per_call, _ in saved], rows.index, float)
    total_us = pd.Series([total for _, total in saved], rows.index, float)
    fraction = (total_us / rows["recoverable_total_us"]).where(total_us != 0, 0)
    return rows.assign(
        saved_us=per_call_us,
        saved_step_us=fraction * rows["recoverable_step_us"],
        saved_pct=fraction * rows["recoverable_pct"],
    )


def _saved_us(row: Record, target_sol_pct: float) -> tuple[float | None, float | None]:
    """Returns the time saved per call and in total."""
    if row["floor_us"] is None or row["recoverable_total_us"] is None:
        return None, None
    target_us = (row["expected_us"] or row["floor_us"]) * 100 / target_sol_pct
    latency_us = row["latency_floor_us"]
    total_us = recoverable_total_us(Row(**{name: row[name] for name in _GAIN_COLUMNS}), target_us, latency_us)
    return recoverable_us(row["time_us"], row["own_us"], target_us, latency_us), total_us


@dataclass
class Focus:
    """A regime to show, with those of its rows that were selected."""

    regime: Regime
    rows: pd.DataFrame  # ranked

    @cached_property
    def assessment(self) -> Assessment:
        return assess(self.regime)

    @property
    def plan_us(self) -> float | None:
        """The time in the plan's kernels, summed over all steps, or None if no plan applies."""
        planned = self.rows[self.rows["section"] == "plan"]
        own_us = planned["weight_us"].sum() - planned["comm_us"].sum()
        return float(own_us) if self.rows["plan"].notna().any() else None

    def group(self, name: str) -> pd.DataFrame:
        return self.rows[self.rows["group"] == name]

    def unranked(self) -> pd.DataFrame:
        """Returns the rows that cannot be ranked but are too large to ignore, largest first."""
        own_us = self.rows["weight_us"]
        is_large = (self.rows["group"] != "ranked") & (own_us >= _NOTABLE_PCT / 100 * own_us.sum())
        large: pd.DataFrame = self.rows[is_large]
        return large.sort_values("weight_us", ascending=False, kind="stable")

    def worthwhile(self) -> pd.DataFrame:
        """Returns the ranked rows that have a finding or more than a negligible recoverable time."""
        ranked = self.group("ranked")
        is_notable = (ranked["recoverable_total_us"] > 0) & ~(ranked["recoverable_pct"] < _NEGLIGIBLE_PCT)
        return ranked[is_notable | ranked["finding"].notna()]


class Ranking(NamedTuple):
    focus: Focus
    rows: int  # to show in each table
    best: pd.DataFrame
    target_sol_pct: float | None
    tuned: WhatIf | None  # if the best rows reached that target


def ranking(connection: Connection, focus: Focus, rows: int, target_sol_pct: float | None = None) -> Ranking:
    """Returns the focus's best rows. The step is replayed only if a target SOL is given."""
    best = focus.worthwhile().head(rows)
    tuned = None
    if target_sol_pct is not None and len(best):
        tuned = what_if(connection, focus.regime, (), best["id"].tolist(), target_sol_pct)
    return Ranking(focus, rows, best, target_sol_pct, tuned)


def across(connection: Connection, focus: Focus, rows: pd.DataFrame) -> Focus:
    """Returns the focus with all of `rows` ranked together, even if they span several regimes, models or ranks."""
    rows = without_rivals(connection, without_leftovers(rows))
    return focus if len(rows) == len(focus.rows) else Focus(focus.regime, rank(rows, findings.of(connection, rows)))


def by_wall_time(regimes: pd.DataFrame) -> pd.DataFrame:
    """Sorts regimes longest first, then the unnamed one, and a harness last. For records, GPU time stands in."""
    priority = regimes["regime"].map({"": 1, HARNESS: 0}).fillna(2)
    keyed = regimes.assign(_priority=priority, _time=regimes["wall_us"].fillna(regimes["own_us"]))
    return regimes.loc[keyed.sort_values(["_priority", "_time"], ascending=False, kind="stable").index]


def focuses(connection: Connection, rows: pd.DataFrame, limit: int) -> tuple[list[Focus], int]:
    """Returns at most `limit` regimes, newest run first, and a lower bound on the number that are not shown."""
    rows = jobs.at_pace(connection, without_leftovers(rows), by=["run_id"])
    run_ids = sorted(set(rows["run_id"].tolist()))
    selected = set(rows["id"].tolist())
    regimes: list[Regime] = []
    while run_ids and len(regimes) < limit:
        of_run = advised.run(connection, run_ids.pop()).regimes
        regimes += leading([regime for regime in of_run if any(row.id in selected for row in regime.rows)])
    shown = []
    for regime in regimes[:limit]:
        in_regime = rows[rows["id"].isin([row.id for row in regime.rows])]
        shown.append(Focus(regime, rank(in_regime, map(regime.finding_columns, regime.findings))))
    return shown, len(regimes) - len(shown) + len(run_ids)
