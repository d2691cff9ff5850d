"""How far a regime as a whole is from its floors, and what kperf cannot judge or explain of it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kperf.records import families
from kperf.records.runs import Regime, Row
from kperf.roofline import usual

SEEN = 0.8  # of the GPU's time must have a floor before a step is judged as a whole
LARGE_ROW = 0.1  # of the step


class Family(NamedTuple):
    """Times are per step, or totals where there are no steps."""

    name: str
    own_us: float
    floor_us: float
    with_floor_us: float


def by_family(regime: Regime) -> list[Family]:
    """The most time first."""
    grouped = defaultdict(list)
    for row in regime.rows:
        grouped[row.family].append(row)
    found = []
    for name, rows in grouped.items():
        rated = [row for row in rows if row.floor_us is not None]
        found.append(
            Family(name, own_us(regime, rows), sum(_floor_us(regime, row) for row in rated), own_us(regime, rated))
        )
    return sorted(found, key=lambda each: -each.own_us)


def own_us(regime: Regime, rows: Iterable[Row]) -> float:
    return sum(row.weight_us for row in rows) / (regime.steps or 1)


def _floor_us(regime: Regime, row: Row) -> float:
    """A kernel that overlaps another has part of its time, and so the same part of its floor."""
    reached = row.weight * (row.floor_us or 0) / (row.total_us or row.weight * row.time_us)
    return own_us(regime, [row]) * min(reached, 1)


def floors_us(regime: Regime) -> float | None:
    """The sum of a step's floors. None unless they speak for it: a collective's or a tiny launch's floor does not."""
    rated = [row for row in regime.rows if row.floor_us is not None]
    telling = [row for row in rated if row.bound != "latency" and row.kind != "collective"]
    busy_us = own_us(regime, regime.rows)
    if not busy_us or own_us(regime, rated) < SEEN * busy_us or own_us(regime, telling) < busy_us / 2:
        return None
    return sum(_floor_us(regime, row) for row in rated) or None


def rests_on_traffic(regime: Regime) -> bool:
    """A floor from counters is that of what a kernel did, which may be needless."""
    counted = [row for row in regime.rows if "counted" in row.flags]
    return own_us(regime, counted) > (1 - SEEN) * own_us(regime, regime.rows)


def mfu_pct(regime: Regime, step_us: float) -> float | None:
    """The matrix ops' FLOPs at the peak of their types, as a share of the step. It does not describe decoding."""
    matrix = [row for row in regime.rows if row.family in families.MATRIX]
    rated = [row for row in matrix if row.floor_us is not None]
    computing = [row for row in rated if row.roof == "compute"]
    if (
        not 0 < 0.9 * own_us(regime, matrix) <= own_us(regime, rated)
        or own_us(regime, computing) < own_us(regime, rated) / 4
    ):
        return None
    return 100 * sum(row.weight * (row.compute_floor_us or 0) for row in matrix) / (regime.steps or 1) / step_us


def unjudged(regime: Regime) -> list[Row]:
    """The rows with no whole floor, if they hold too much of the GPU's time to be passed over."""
    rows = [row for row in regime.rows if row.bound is None and row.kind != "collective"]
    return rows if own_us(regime, rows) > (1 - SEEN) * own_us(regime, regime.rows) else []


def slow_rows(rows: Iterable[Row], total_us: float) -> list[list[Row]]:
    """Rows far below what their kind usually reaches, by label, where those of one label hold a tenth of the time."""
    by_label = defaultdict(list)
    for row in rows:
        if row.kind != "collective" and "overlapped" not in row.flags and usual.is_far_below(row):
            by_label[row.label].append(row)
    found = [sorted(same, key=lambda row: -row.weight_us) for same in by_label.values()]
    found.sort(key=lambda same: -sum(row.weight_us for row in same))
    return [same for same in found if sum(row.weight_us for row in same) >= LARGE_ROW * total_us]
