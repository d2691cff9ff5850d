"""Measurements by recoverable time, and what reaching a speed of light would win."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.errors import KperfError
from kperf.names import COPIES_WITHIN_GPU
from kperf.queries import step
from kperf.queries.frames import Record, records
from kperf.queries.kernels import RANK, call_weight, weight_us
from kperf.roofline.floors import recoverable_us

GROUPS = ("ranked", "partial_floor", "no_floor")
_SMALL_LAUNCH_US = 3.0
_NEGLIGIBLE_PCT = 0.1


def rank(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows with a whole floor by recoverable time; then those with part of one; then those with none, by own time."""
    group = pd.Series("ranked", rows.index, object).mask(rows["bound"].isna(), "partial_floor")
    group = group.mask(rows["floor_us"].isna(), "no_floor")
    total = call_weight(rows) * rows["recoverable_us"]
    # Records state a rounded share, which is all that makes their regimes comparable.
    first = total if rows["total_own_us"].notna().all() else rows["recoverable_pct"]
    keyed = rows.assign(_group=group.map(GROUPS.index), _first=first, _total=total, _own=weight_us(rows))
    order = keyed.sort_values(
        ["_group", "_first", "_total", "_own"], ascending=[True, False, False, False], kind="stable"
    )
    ranked = rows.assign(group=group, remedy=_remedies(rows)).loc[order.index].reset_index(drop=True)
    return ranked.assign(rank=pd.Series(ranked.index + 1).where(ranked["group"] == "ranked"))


def _remedies(rows: pd.DataFrame) -> "pd.Series[str]":
    """A launch of a few microseconds is mostly fixed cost, which no tuning removes."""
    per_call = (rows["launches"] / rows["calls"]).fillna(1)
    small = (rows["time_us"] / per_call < _SMALL_LAUNCH_US) & (rows["sol_pct"].fillna(0) < 50)
    small &= rows["kind"].isin(["op", "kernel"]) & (rows["timing"] != "benchmark")
    advice = per_call.map(lambda n: f"fuse its {n:.0f} launches" if n >= 1.5 else "fuse with a neighbour")
    return advice.astype(object).where(small)


class WhatIf(NamedTuple):
    """An upper bound: all of the GPU time that is saved is taken to come off the step."""

    target_sol_pct: float
    rows: int
    saved_pct: float | None  # of the regime's GPU time
    saved_step_us: float | None
    step_us: float | None
    new_step_us: float | None
    speedup: float | None  # of the step where it is known, else of the GPU time
    steps_per_s: float | None
    new_steps_per_s: float | None


def gains(rows: pd.DataFrame, target_sol_pct: float) -> pd.DataFrame:
    """Adds what each row would save at that speed of light: per call, per step, and as a share of its regime."""
    if not 1 <= target_sol_pct <= 100:
        raise KperfError(f"the target is a percentage of the speed of light, from 1 to 100, not {target_sol_pct:g}")
    saved = [
        recoverable_us(row["time_us"], row["own_us"], row["floor_us"] * 100 / target_sol_pct, row["latency_floor_us"])
        if row["floor_us"] is not None
        else None
        for row in records(rows[["time_us", "own_us", "floor_us", "latency_floor_us"]])
    ]
    per_call = pd.Series(saved, rows.index, float)
    fraction = (per_call / rows["recoverable_us"]).where(per_call != 0, 0)
    return rows.assign(
        saved_us=per_call,
        saved_step_us=fraction * rows["recoverable_step_us"],
        saved_pct=fraction * rows["recoverable_pct"],
    )


def what_if(rows: pd.DataFrame, line: Record | None, target_sol_pct: float) -> WhatIf:
    """For rows of one rank and regime, and that regime's row of `step.split`."""
    saved = gains(rows, target_sol_pct)
    saved_pct = float(saved["saved_pct"].sum()) if saved["saved_pct"].notna().all() else None
    if line and line["steps"]:
        before = line["step_us"]
        # Medians times calls can pass the total where times are skewed.
        after = before - min(float(saved["saved_step_us"].sum()), line["busy_us"])
        if after > 0:
            figures = (before - after, before, after, before / after, 1e6 / before, 1e6 / after)
            return WhatIf(target_sol_pct, len(rows), saved_pct, *figures)
    speedup = 100 / (100 - saved_pct) if saved_pct is not None and saved_pct < 100 else None
    return WhatIf(target_sol_pct, len(rows), saved_pct, None, None, None, speedup, None, None)


@dataclass
class Focus:
    """One regime of one run; where it has several ranks, the slowest."""

    run: str
    regime: str
    rows: pd.DataFrame  # ranked
    line: Record | None  # its row of `step.split`

    def group(self, name: str) -> pd.DataFrame:
        return self.rows[self.rows["group"] == name]

    def large_apart(self) -> pd.DataFrame:
        """Rows that cannot be ranked, and are too large to overlook: 2 % of the time or more."""
        size = weight_us(self.rows)
        large = (self.rows["group"] != "ranked") & (size >= 0.02 * size.sum())
        return self.rows.loc[size[large].sort_values(ascending=False).index]

    def worthwhile(self) -> pd.DataFrame:
        ranked = self.group("ranked")
        return ranked[(ranked["recoverable_us"] > 0) & ~(ranked["recoverable_pct"] < _NEGLIGIBLE_PCT)]

    def unranked_pct(self) -> float:
        """The share of the time in rows that have no whole floor."""
        return self._share_pct(self.rows["group"] != "ranked")

    def transfer_pct(self) -> float:
        """The share of the time in copies that leave the GPU."""
        within = self.rows["label"].isin(COPIES_WITHIN_GPU)
        return self._share_pct((self.rows["kind"] == "memcpy") & ~within)

    def _share_pct(self, chosen: "pd.Series[bool]") -> float:
        size = weight_us(self.rows)
        return float(100 * size[chosen].sum() / size.sum()) if size.sum() else 0.0


def focuses(connection: Connection, rows: pd.DataFrame, limit: int | None = None) -> tuple[list[Focus], int]:
    """The newest run first; in it, the regime with the most GPU time, and what is outside all regimes last.

    Returns at most `limit` of them, and how many there are.
    """
    sized = rows.assign(size=weight_us(rows), named=rows["regime"] != "")
    groups = sized.groupby(["run_id", "named", "run", "regime", "hardware", "model"], dropna=False)
    sizes = groups["size"].sum().reset_index().sort_values(["run_id", "named", "size"], ascending=False, kind="stable")
    number = groups.ngroup()
    result = []
    for index in sizes.index[:limit]:
        own = rows[number == index]
        line = next((line for line in records(step.split(connection, own)) if line["is_slowest"]), None)
        if line:
            own = own[own[RANK].fillna(-1).eq([-1 if line[key] is None else line[key] for key in RANK]).all(axis=1)]
        result.append(Focus(str(sizes.at[index, "run"]), str(sizes.at[index, "regime"]), rank(own), line))
    return result, len(sizes)
