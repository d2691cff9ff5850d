"""A subject against its alternatives, per workload and per op."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.db import profiles
from kperf.name_matching import choose
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.queries.selection import current_runs
from kperf.records import shapes
from kperf.roofline.hardware import Profile

MISSING = "missing"
_VIEW = (
    "run op workload dtype subject time_us best_other best_other_us ratio tflops sol_pct bound id hardware shape flags"
    " correct"
)
_SUMMARY = (
    "run op subject workloads geomean_ratio worst_ratio ahead level behind median_sol_pct at_ceiling wrong_results"
)


class Sweep(NamedTuple):
    """Workloads of one op and type that differ in size."""

    op: str
    dtype: str | None
    axis: str  # a key of their shapes, or `bytes`
    fixed: str  # what they have in common, where the op has other workloads too
    rows: list[Record]  # every implementation's, by `size`


def workloads(connection: Connection, run: str | None = None, op: str | None = None) -> pd.DataFrame:
    return of_runs(connection, [row.id for row in current_runs(connection, run) if row.subject], op)


def of_runs(connection: Connection, run_ids: list[int], op: str | None = None) -> pd.DataFrame:
    """The view `implementations`, its bands, and `alternatives`: every other implementation's time.

    A workload that the subject lacks has a row too, in the band `missing`.
    """
    view = query(
        connection,
        f"SELECT i.* FROM implementations i JOIN measurement m ON m.id = i.id WHERE m.run_id IN ({id_list(run_ids)})",
    )
    subjects, known = {row["id"]: row for row in records(view)}, profiles.catalog(connection).profiles
    contests: dict[tuple[int, int], list[Record]] = {}
    for row in _entrants(connection, run_ids):
        contests.setdefault((row["run_id"], row["contest"]), []).append(row)
    rows: list[Record] = []
    for entrants in contests.values():
        own = [each | subjects[each["id"]] for each in entrants if each["id"] in subjects]
        rivals = sorted((each for each in entrants if each["impl"] != each["subject"]), key=itemgetter("time_us"))
        wrong = ", ".join(each["impl"] for each in rivals if each["correct"] is False) or None
        rivals = [each for each in rivals if each["correct"] is not False]
        others = {"wrong": wrong, "alternatives": {each["impl"]: each["time_us"] for each in reversed(rivals)}}
        for row in own:
            band = _ratio_band(row["ratio"], [each["impl"] for each in rivals if each["comparable"]])
            band = "wrong" if row["correct"] is False else band
            rows.append(row | others | {"ratio_band": band, "sol_band": _sol_band(row, known.get(row["hardware"]))})
        if not own:
            names = {name: entrants[0][name] for name in ("run", "op", "workload", "dtype", "subject", "shape")}
            rows.append(names | others | {"ratio_band": MISSING, "sol_band": "not rated"})
    if op is not None:
        chosen = choose("op", op, {row["op"] for row in rows})
        rows = [row for row in rows if row["op"] in chosen]
    return frame(rows, [*_VIEW.split(), "ratio_band", "sol_band", "alternatives", "wrong"])


def _entrants(connection: Connection, run_ids: list[int]) -> list[Record]:
    """Every implementation's rows. `contest` is shared by those of one workload."""
    found = query(
        connection,
        "SELECT m.id, m.run_id, r.name AS run, r.subject, m.contest, m.label AS op, m.shape, m.dtype, m.impl, "
        "coalesce(m.workload, m.shape) AS workload, m.time_us, m.comparable, m.correct, m.bytes, m.peak_class, "
        "f.floor_us, f.sol_pct FROM measurement m JOIN run r ON r.id = m.run_id "
        f"JOIN measurement_floor f ON f.measurement_id = m.id WHERE m.run_id IN ({id_list(run_ids)}) "
        "AND r.is_current AND r.subject IS NOT NULL AND m.contest IS NOT NULL ORDER BY m.id",
    )
    return records(found)


def _ratio_band(ratio: float | None, rivals: list[str]) -> str:
    if ratio is None or all(name.endswith("-ref") for name in rivals):
        return "not rated"
    exact = round(ratio, 12)  # 1.05 ms over 1 ms must not fall short by a rounding error
    return "ahead" if exact >= 1.05 else "level" if exact >= 0.95 else "behind"


def _sol_band(row: Record, profile: Profile | None) -> str:
    if row["sol_pct"] is None or profile is None:
        return "not rated"
    rates = (
        (profile.ceiling("bandwidth"), row["bytes"] and row["bytes"] / row["time_us"] / 1e3),
        (profile.ceiling(row["peak_class"]), row["tflops"]),
    )
    if row["sol_pct"] > 105 or any(
        rate and limit and limit.datasheet and rate > limit.datasheet for limit, rate in rates
    ):
        return "suspect"
    if row["bound"] in ("latency", None):
        return "not rated"
    return "at ceiling" if row["sol_pct"] >= 80 else "below"


def timed(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["ratio_band"] != MISSING]


def per_op(table: pd.DataFrame) -> pd.DataFrame:
    """Only rated workloads count in the ratios and in the median."""
    groups = defaultdict(list)
    for row in records(timed(table)):
        groups[row["run"], row["op"], row["subject"]].append(row)
    rows = []
    for names, group in groups.items():
        ratios = [row["ratio"] for row in group if row["ratio_band"] not in ("not rated", "wrong")]
        sols = [row["sol_pct"] for row in group if row["sol_band"] in ("at ceiling", "below")]
        bands = Counter(row["ratio_band"] for row in group)
        spread = (statistics.geometric_mean(ratios), min(ratios)) if ratios else (None, None)
        standing = bands["ahead"], bands["level"], bands["behind"]
        at_ceiling = sum(row["sol_band"] == "at ceiling" for row in group)
        median = statistics.median(sols) if sols else None
        rows.append((*names, len(group), *spread, *standing, median, at_ceiling, bands["wrong"] or None))
    return frame(rows, _SUMMARY.split())


def widened(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A column of times per alternative, and those columns' names."""
    impls = sorted({impl for times in table["alternatives"] for impl in times})
    columns = {f"vs {impl}_us": [times.get(impl) for times in table["alternatives"]] for impl in impls}
    return table.drop(columns="alternatives").assign(**columns), list(columns)


def sweeps(connection: Connection, run: str) -> list[Sweep]:
    """The longest first, and those along one key before those along bytes. Wrong results are left out."""
    kinds = defaultdict(list)
    for row in _entrants(connection, [each.id for each in current_runs(connection, run)]):
        if row["correct"] is not False:
            kinds[row["run_id"], row["op"], row["dtype"]].append(row | {"keys": _keys(row)})
    found = [sweep for rows in kinds.values() for sweep in _sweeps(rows)]
    return sorted(found, key=lambda sweep: (sweep.axis == "bytes", -_length(sweep.rows)))


def _keys(row: Record) -> dict[str, str]:
    """A benchmark names a workload by its own keys. Each side of a shape such as `64x4096` is a key by itself."""
    found: dict[str, str] = {}
    for key, value in (shapes.parse(row["workload"]) or shapes.parse(row["shape"])).items():
        sides = value.split("x") if re.fullmatch(r"\d+(x\d+)+", value) else []
        found |= {f"{key}[{index}]": side for index, side in enumerate(sides)} or {key: value}
    return {key: value for key, value in found.items() if key not in ("op", "dtype")}


def _length(rows: list[Record]) -> int:
    return len({row["size"] for row in rows})


def _sweeps(rows: list[Record]) -> Iterator[Sweep]:
    def sweep(axis: str, fixed: str, sized: list[Record]) -> Sweep:
        return Sweep(rows[0]["op"], rows[0]["dtype"], axis, fixed, sorted(sized, key=itemgetter("size")))

    along = defaultdict(list)
    for row in rows:
        for key, value in row["keys"].items():
            if re.fullmatch(r"[0-9]{1,18}", value) and int(value):
                others = shapes.render({name: text for name, text in row["keys"].items() if name != key})
                along[key, others].append(row | {"size": int(value)})
    for (key, others), sized in along.items():
        if len(sized) == len(rows) and _length(sized) > 1:
            yield sweep(key, "", sized)
            return
        if _length(sized) > 2:
            yield sweep(key, others, sized)
    if _length(sized := [row | {"size": row["bytes"]} for row in rows if row["bytes"]]) > 1:
        yield sweep("bytes", "", sized)
