"""Compares the subject (the implementation under test) with its alternatives, per workload and per op."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.db import profiles
from kperf.name_matching import choose
from kperf.parsing import files
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.queries.selection import Filter, chosen_runs
from kperf.records import shapes
from kperf.roofline.hardware import Profile

MISSING = "missing"
HOST_KEYS = ("wall_us", "host_us", "host_limited")
_VIEW_COLUMNS = (
    "run op workload dtype subject time_us best_other best_other_us ratio tflops sol_pct bound id hardware shape flags"
    " correct"
)
_SUMMARY_COLUMNS = (
    "run op subject workloads geomean_ratio worst_ratio ahead level behind median_sol_pct at_ceiling wrong_results"
)
# Thresholds for the best alternative's time divided by the subject's.
_AHEAD_RATIO = 1.05
_LEVEL_RATIO = 0.95
_AT_CEILING_SOL_PCT = 80
_SUSPECT_SOL_PCT = 105  # so far above the ceiling that the time or the declared work is probably wrong


class Sweep(NamedTuple):
    """Workloads of one op and dtype that differ in size."""

    op: str
    dtype: str | None
    axis: str  # a key of their shapes, or `bytes`
    fixed: str  # the keys that they share, if the op has other workloads too
    rows: list[Record]  # of all implementations, sorted by `size`
    impls: list[str]  # all of its run's, with the subject first, so that each has one place in every sweep


def workloads(connection: Connection, run: str | None = None, op: str | None = None) -> pd.DataFrame:
    return of_runs(connection, [row.id for row in chosen_runs(connection, Filter(run)) if row.subject], op)


def of_runs(connection: Connection, run_ids: list[int], op: str | None = None) -> pd.DataFrame:
    """Returns the view `implementations` with its bands, and every other implementation's time in `alternatives`.

    A workload that the subject did not run also gets a row, in the band `missing`.
    """
    view = query(
        connection,
        f"SELECT i.* FROM implementations i JOIN measurement m ON m.id = i.id WHERE m.run_id IN ({id_list(run_ids)})",
    )
    subjects = {row["id"]: row for row in records(view)}
    known_profiles = profiles.catalog(connection).profiles
    by_workload: dict[tuple[int, int], list[Record]] = {}
    keys = record_keys(connection, run_ids, [*HOST_KEYS, "notes", "unchecked"])
    for row in _results(connection, run_ids):
        by_workload.setdefault((row["run_id"], row["contest"]), []).append(row | _bench_keys(row, keys[row["id"]]))
    rows: list[Record] = []
    for results in by_workload.values():
        subject_rows = [row | subjects[row["id"]] for row in results if row["id"] in subjects]
        others = sorted((row for row in results if row["impl"] != row["subject"]), key=itemgetter("time_us"))
        alternatives = [row for row in others if row["correct"] is not False]
        comparable = [row["impl"] for row in alternatives if row["comparable"]]
        shared_columns = {
            "wrong": ", ".join(row["impl"] for row in others if row["correct"] is False) or None,
            "alternatives": {row["impl"]: row["time_us"] for row in reversed(alternatives)},
        }
        for row in subject_rows:
            best_other = next((other for other in alternatives if other["impl"] == row["best_other"]), None)
            ratio_band = "wrong" if row["correct"] is False else _ratio_band(_fair_ratio(row, best_other), comparable)
            sol_band = "not rated" if row["is_unchecked"] else _sol_band(row, known_profiles.get(row["hardware"]))
            rows.append(row | shared_columns | {"ratio_band": ratio_band, "sol_band": sol_band})
        if not subject_rows:
            names = {name: results[0][name] for name in ("run", "op", "workload", "dtype", "subject", "shape")}
            rows.append(names | shared_columns | {"ratio_band": MISSING, "sol_band": "not rated"})
    if op is not None:
        chosen = choose("op", op, {row["op"] for row in rows})
        rows = [row for row in rows if row["op"] in chosen]
    return frame(
        rows,
        [*_VIEW_COLUMNS.split(), "ratio_band", "sol_band", "alternatives", "wrong", "floor_us", *HOST_KEYS, "problem"],
    )


def record_keys(connection: Connection, run_ids: Iterable[int], names: Iterable[str]) -> dict[int, Record]:
    """Returns the values of these keys, by measurement. The names are the program's own."""
    listed = ", ".join(f"'{name}'" for name in names)
    table = query(
        connection,
        "SELECT m.id, k.key, k.value, k.is_json FROM measurement m JOIN measurement_key k ON k.measurement_id = m.id "
        f"WHERE m.run_id IN ({id_list(run_ids)}) AND k.key IN ({listed})",
    )
    keys: dict[int, Record] = defaultdict(dict)
    for row in records(table):
        with suppress(ValueError):  # redaction may have broken it
            keys[row["id"]][row["key"]] = json.loads(row["value"]) if row["is_json"] else row["value"]
    return keys


def _bench_keys(row: Record, keys: Record) -> Record:
    """Returns what `kperf bench` adds to a record. In another file, keys of these names may hold anything."""
    times = {name: keys.get(name) if files.is_number(keys.get(name)) else None for name in ("wall_us", "host_us")}
    problem = keys.get("notes") if row["correct"] is False else keys.get("unchecked")
    return times | {
        "host_limited": keys.get("host_limited") is True,
        "is_unchecked": "unchecked" in keys and not row["comparable"],
        "problem": problem and str(problem),
    }


def _fair_ratio(row: Record, best_other: Record | None) -> float | None:
    """Returns the ratio that decides the band. A subject that waits for the host is ahead only if its wall time is."""
    ratio: float | None = row["ratio"]
    if ratio and best_other and row["host_limited"] and row["wall_us"] and best_other["wall_us"]:
        return min(ratio, float(best_other["wall_us"] / row["wall_us"]))
    return ratio


def _results(connection: Connection, run_ids: list[int]) -> list[Record]:
    """Returns the measurements of all implementations. Those of one workload have the same `contest`."""
    table = query(
        connection,
        "SELECT m.id, m.run_id, r.name AS run, r.subject, m.contest, m.label AS op, m.shape, m.dtype, m.impl, "
        "coalesce(m.workload, m.shape) AS workload, m.time_us, m.comparable, m.correct, m.bytes, m.peak_class, "
        "f.memory_floor_us, f.floor_us, f.sol_pct FROM measurement m JOIN run r ON r.id = m.run_id "
        f"JOIN measurement_floor f ON f.measurement_id = m.id WHERE m.run_id IN ({id_list(run_ids)}) "
        "AND r.is_current AND r.subject IS NOT NULL AND m.contest IS NOT NULL ORDER BY m.id",
    )
    return records(table)


def _ratio_band(ratio: float | None, alternatives: list[str]) -> str:
    if ratio is None or all(name.endswith("-ref") for name in alternatives):
        return "not rated"
    rounded = round(ratio, 12)  # so that 1.05 ms / 1 ms does not miss the threshold by a rounding error
    if rounded >= _AHEAD_RATIO:
        return "ahead"
    return "level" if rounded >= _LEVEL_RATIO else "behind"


def _sol_band(row: Record, profile: Profile | None) -> str:
    if row["sol_pct"] is None or profile is None:
        return "not rated"
    bandwidth = profile.ceiling("bandwidth")
    # The memory floor leaves out the output that stays in L2, so the DRAM rate is worked back from it.
    dram_gbs = bandwidth and row["memory_floor_us"] and bandwidth.value * row["memory_floor_us"] / row["time_us"]
    rates = (
        (bandwidth, dram_gbs),
        (profile.ceiling(row["peak_class"]), row["tflops"]),
    )
    exceeds_datasheet = any(rate and limit and limit.datasheet and rate > limit.datasheet for limit, rate in rates)
    if row["sol_pct"] > _SUSPECT_SOL_PCT or exceeds_datasheet:
        return "suspect"
    if row["bound"] in ("latency", None):
        return "not rated"
    return "at ceiling" if row["sol_pct"] >= _AT_CEILING_SOL_PCT else "below"


def timed(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the workloads that the subject ran."""
    return table[table["id"].notna()]


def per_op(table: pd.DataFrame) -> pd.DataFrame:
    """Returns a summary row per run and op. Only rated workloads count in the ratios and the median SOL."""
    groups = defaultdict(list)
    for row in records(timed(table)):
        groups[row["run"], row["op"], row["subject"]].append(row)
    rows = []
    for (run, op, subject), group in groups.items():
        ratios = [row["ratio"] for row in group if row["ratio_band"] not in ("not rated", "wrong")]
        sols = [row["sol_pct"] for row in group if row["sol_band"] in ("at ceiling", "below")]
        bands = Counter(row["ratio_band"] for row in group)
        rows.append(
            {
                "run": run,
                "op": op,
                "subject": subject,
                "workloads": len(group),
                "geomean_ratio": statistics.geometric_mean(ratios) if ratios else None,
                "worst_ratio": min(ratios, default=None),
                "ahead": bands["ahead"],
                "level": bands["level"],
                "behind": bands["behind"],
                "median_sol_pct": statistics.median(sols) if sols else None,
                "at_ceiling": sum(row["sol_band"] == "at ceiling" for row in group),
                "wrong_results": bands["wrong"] or None,
            }
        )
    return frame(rows, _SUMMARY_COLUMNS.split())


def widened(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Returns the table with one column of times per alternative, and the names of those columns."""
    impls = sorted({impl for times in table["alternatives"] for impl in times})
    columns = {f"vs {impl}_us": [times.get(impl) for times in table["alternatives"]] for impl in impls}
    return table.drop(columns="alternatives").assign(**columns), list(columns)


def sweeps(connection: Connection, run: str) -> list[Sweep]:
    """Returns the run's size sweeps: those along a shape key before those along bytes, and then the longest first.

    Wrong results are excluded.
    """
    groups: dict[tuple[int, str, str | None], list[Record]] = defaultdict(list)
    for row in _results(connection, [run_row.id for run_row in chosen_runs(connection, Filter(run))]):
        if row["correct"] is not False:
            groups[row["run_id"], row["op"], row["dtype"]].append(row | {"keys": _keys(row)})
    is_subject = {row["impl"]: row["impl"] == row["subject"] for rows in groups.values() for row in rows}
    impls = sorted(is_subject, key=lambda impl: (not is_subject[impl], impl))
    all_sweeps = [sweep for rows in groups.values() for sweep in _sweeps(rows, impls)]
    return sorted(all_sweeps, key=lambda sweep: (sweep.axis == "bytes", -_size_count(sweep.rows)))


def _keys(row: Record) -> dict[str, str]:
    """Returns the keys of the workload's name, or else of its shape. `64x4096` becomes one key per dimension."""
    keys: dict[str, str] = {}
    for key, value in (shapes.parse(row["workload"]) or shapes.parse(row["shape"])).items():
        dimensions = value.split("x") if re.fullmatch(r"\d+(x\d+)+", value) else []
        keys |= {f"{key}[{index}]": size for index, size in enumerate(dimensions)} or {key: value}
    return {key: value for key, value in keys.items() if key not in ("op", "dtype")}


def _is_size(value: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,18}", value) and int(value))


def curves(rows: list[Record]) -> list[list[Record]]:
    """Splits a sweep's rows into the runs of points that a line may join: one variant of the problem, as it grows.

    A row that belongs to no such run is alone in its list.
    """
    by_variant = defaultdict(list)
    for row in rows:
        variant = frozenset((key, None if _is_size(value) else value) for key, value in row["keys"].items())
        by_variant[row["impl"], variant].append(row)
    split = []
    for variant_rows in by_variant.values():
        is_curve = all(_grows(smaller, larger) for smaller, larger in pairwise(variant_rows))
        split += [variant_rows] if is_curve else [[row] for row in variant_rows]
    return split


def _grows(smaller: Record, larger: Record) -> bool:
    sizes = [(int(value), int(larger["keys"][key])) for key, value in smaller["keys"].items() if _is_size(value)]
    return smaller["size"] < larger["size"] and all(before <= after for before, after in sizes)


def _size_count(rows: list[Record]) -> int:
    return len({row["size"] for row in rows})


def _sweeps(rows: list[Record], impls: list[str]) -> Iterator[Sweep]:
    """Yields the sweeps among one op's rows. It stops at a key that alone distinguishes all the workloads."""

    def sweep(axis: str, fixed: str, sized: list[Record]) -> Sweep:
        return Sweep(rows[0]["op"], rows[0]["dtype"], axis, fixed, sorted(sized, key=itemgetter("size")), impls)

    along = defaultdict(list)
    for row in rows:
        for key, value in row["keys"].items():
            if _is_size(value):
                others = shapes.render({name: text for name, text in row["keys"].items() if name != key})
                along[key, others].append(row | {"size": int(value)})
    for (key, others), sized in along.items():
        if len(sized) == len(rows) and _size_count(sized) > 1:
            yield sweep(key, "", sized)
            return
        if _size_count(sized) > 2:
            yield sweep(key, others, sized)
    sized = [row | {"size": row["bytes"]} for row in rows if row["bytes"]]
    if _size_count(sized) > 1:
        yield sweep("bytes", "", sized)
