"""How much of a regime's GPU time has a floor, and how far the regime as a whole is from those floors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kperf.records import families
from kperf.records.runs import Regime, Row
from kperf.roofline import usual

_COVERED = 0.8  # of the GPU's time must have a floor before a step is judged as a whole
_LARGE_ROW = 0.1  # of the step
_MATMULS_COVERED = 0.9  # of the matmuls' time must have a floor for an MFU
_MATMULS_COMPUTE_BOUND = 0.25  # of that time; with less, the step is decoding and an MFU misleads


class Family(NamedTuple):
    """One kind of op. Times are per step, or totals where there are no steps."""

    name: str
    own_us: float
    floor_us: float
    with_floor_us: float  # the part of own_us that has a floor


def by_family(regime: Regime) -> list[Family]:
    """Returns the kinds of op, the one with the most time first."""
    grouped = defaultdict(list)
    for row in regime.rows:
        grouped[row.family].append(row)
    kinds = []
    for name, rows in grouped.items():
        with_floor = [row for row in rows if row.sol_pct is not None]  # and so not from measured traffic
        kinds.append(Family(name, own_us(regime, rows), _floors_us(regime, with_floor), own_us(regime, with_floor)))
    return sorted(kinds, key=lambda family: -family.own_us)


def own_us(regime: Regime, rows: Iterable[Row]) -> float:
    """Returns what the rows add to the GPU's busy time, per step."""
    return sum(row.weight_us for row in rows) / (regime.steps or 1)


def _with_floor(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.floor_us is not None]


def _floors_us(regime: Regime, rows: Iterable[Row]) -> float:
    """A kernel that overlaps another owns part of its time, and so the same part of its floor."""
    total_us = 0.0
    for row in rows:
        share_of_sol = row.weight * (row.floor_us or 0) / (row.total_us or row.weight * row.time_us)
        total_us += own_us(regime, [row]) * min(share_of_sol, 1)
    return total_us


def floors_us(regime: Regime) -> float | None:
    """Returns the sum of a step's floors, or None if they say little: a collective's or a tiny launch's does."""
    with_floor = _with_floor(regime.rows)
    meaningful = [row for row in with_floor if row.bound != "latency" and row.kind != "collective"]
    busy_us = own_us(regime, regime.rows)
    if not busy_us or own_us(regime, with_floor) < _COVERED * busy_us or own_us(regime, meaningful) < busy_us / 2:
        return None
    return _floors_us(regime, with_floor) or None


def expected_us(regime: Regime) -> float | None:
    """Returns the sum of a step's floors with each row's expected work, or None if no floor is loose."""
    if not any(row.has_loose_floor for row in regime.rows):
        return None
    return _floors_us(regime, (row.at_expected_work() for row in _with_floor(regime.rows)))


def judged_share(regime: Regime) -> float:
    """Returns the share of the kernels' time with a whole floor that rests on their op, and not on their traffic."""
    kernels = [row for row in regime.rows if row.kind != "collective"]
    kernels_us = own_us(regime, kernels)
    judged = (row for row in kernels if row.bound and "counted" not in row.flags)
    return own_us(regime, judged) / kernels_us if kernels_us else 0.0


def is_judged(regime: Regime) -> bool:
    return judged_share(regime) >= _COVERED


def rests_on_traffic(regime: Regime) -> bool:
    """A floor from counters is that of what a kernel did, which may be needless."""
    counted = [row for row in regime.rows if "counted" in row.flags]
    return own_us(regime, counted) > (1 - _COVERED) * own_us(regime, regime.rows)


def mfu_pct(regime: Regime, step_us: float) -> float | None:
    """Returns the time of the matmuls' FLOPs at the peak of their types, as a share of the step."""
    matmuls = [
        row if row.beats_expected_time else row.at_expected_work()
        for row in regime.rows
        if row.family in families.MATRIX
    ]
    with_floor_us = own_us(regime, _with_floor(matmuls))
    compute_bound_us = own_us(regime, (row for row in matmuls if row.roof == "compute"))
    if not with_floor_us or with_floor_us < _MATMULS_COVERED * own_us(regime, matmuls):
        return None
    if compute_bound_us < _MATMULS_COMPUTE_BOUND * with_floor_us:
        return None
    at_peak_us = sum(row.weight * (row.compute_floor_us or 0) for row in matmuls) / (regime.steps or 1)
    return 100 * at_peak_us / step_us


def unjudged(regime: Regime) -> list[Row]:
    """Returns the rows with no whole floor, if they hold too much of the GPU's time to ignore."""
    rows = [row for row in regime.rows if row.bound is None and row.kind != "collective"]
    return rows if own_us(regime, rows) > (1 - _COVERED) * own_us(regime, regime.rows) else []


def _is_far_below(row: Row) -> bool:
    return row.kind != "collective" and "overlapped" not in row.flags and usual.is_far_below(row)


def unproven(rows: Iterable[Row], total_us: float) -> list[Row]:
    """Returns the rows that would be slow if they did their least work, if together they are large."""
    loose = [row for row in rows if row.has_loose_floor and _is_far_below(row)]
    is_large = sum(row.weight_us for row in loose) >= _LARGE_ROW * total_us
    return sorted(loose, key=lambda row: -row.weight_us) if is_large else []


def slow_rows(rows: Iterable[Row], total_us: float) -> list[list[Row]]:
    """Returns the rows far below what their kind usually reaches, grouped by label, for the large labels only."""
    by_label = defaultdict(list)
    for row in map(Row.at_expected_work, rows):
        if _is_far_below(row):
            by_label[row.label].append(row)

    def group_us(group: list[Row]) -> float:
        return sum(row.weight_us for row in group)

    large = [group for group in by_label.values() if group_us(group) >= _LARGE_ROW * total_us]
    return [sorted(group, key=lambda row: -row.weight_us) for group in sorted(large, key=group_us, reverse=True)]
