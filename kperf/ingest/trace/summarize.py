"""Folds attributed launches into measurements."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kperf import limits
from kperf.errors import KperfError
from kperf.ingest.trace import timeline
from kperf.ingest.trace.arrays import changes, group, totals, uncovered_start
from kperf.ingest.trace.attribute import COLLECTIVE, HOST_COPY, OPAQUE_GRAPH, Attribution
from kperf.ingest.trace.model import NONE, Ints
from kperf.records import KernelUse, Measurement, Reading

# Past this share of an op's time in collectives or host copies, DRAM is not what limits it.
_OFF_DRAM_SHARE = 0.1
_HASHED = (
    *("process", "device", "regime", "phase", "label", "shape", "calls", "launches", "time_us", "p10_us", "p90_us"),
    *("own_us", "total_own_us", "counted_bytes", "counted_flops", "kernels", "source_rows"),
)


class _Calls:
    """The calls of a trace, each with its time and the measurement that it belongs to."""

    def __init__(self, found: Attribution) -> None:
        launches, leader = found.trace.launches, found.calls.leader
        is_leader = leader == np.arange(len(leader), dtype=leader.dtype)
        self.leader = np.flatnonzero(is_leader)
        self.of_launch = (np.cumsum(is_leader, dtype=np.int32) - 1)[leader]
        self.members = np.argsort(self.of_launch, kind="stable")
        call, end = self.of_launch[self.members], launches.end[self.members]
        self.offsets = np.append(np.flatnonzero(changes(call)), len(call))
        self.time = np.add.reduceat(end - uncovered_start(launches.start[self.members], end, call), self.offsets[:-1])
        keys = (found.lane, found.regimes.regime, found.regimes.phase, found.calls.site)
        self.measurement, first = group(*(key[self.leader] for key in keys))
        self.first_launch = self.leader[first]
        self.counts = np.bincount(self.measurement)
        self.starts = np.cumsum(self.counts) - self.counts

    def sum(self, per_launch: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(per_launch[self.members], self.offsets[:-1])

    def ranked(self, values: NDArray[Any]) -> Ints:
        """The calls by measurement, then by value."""
        order = np.argsort(values)
        narrow = self.measurement.astype(np.min_scalar_type(len(self.counts)))  # 16 bits sort by radix
        return order[np.argsort(narrow[order], kind="stable")]

    def quantile(self, ranked: NDArray[Any], fraction: float) -> NDArray[np.float64]:
        place = (self.counts - 1) * fraction
        low, high = (ranked[self.starts + rounded(place).astype(np.int64)] for rounded in (np.floor, np.ceil))
        return np.asarray(low + (high - low) * (place % 1), np.float64)

    def median(self, per_launch: NDArray[Any]) -> NDArray[np.float64]:
        values = self.sum(per_launch)
        return self.quantile(values[self.ranked(values)], 0.5)


def summarize(found: Attribution) -> Reading:
    trace, process = found.trace, found.process_numbers()
    with ThreadPoolExecutor(1) as pool:  # NumPy releases the GIL
        lines = pool.submit(timeline.timelines, trace, found.lane, process, found.regimes, found.own)
        rows = _measurements(found, process)
    warnings = trace.warnings + _blind_spots(found)
    return Reading(trace.format, rows, lines.result(), sorted(set(trace.gpus.values()), key=repr), warnings=warnings)


def _measurements(found: Attribution, process: Ints) -> list[Measurement]:
    trace, launches = found.trace, found.trace.launches
    calls = _Calls(found)
    size = len(calls.counts)
    if size > limits.MEASUREMENTS:
        raise KperfError(f"has {size:,} distinct measurements, past the limit of {limits.MEASUREMENTS:,}")
    of_launch = calls.measurement[calls.of_launch]
    ranked = calls.ranked(calls.time)
    times = calls.time[ranked]
    traced = totals(calls.measurement, calls.time, size)
    line, _ = group(found.lane[calls.first_launch], found.regimes.regime[calls.first_launch])
    figures: dict[str, NDArray[Any]] = {
        "process": process[calls.first_launch],
        "device": launches.device[calls.first_launch],
        "calls": calls.counts,
        "launches": np.bincount(of_launch),
        "p10_us": calls.quantile(times, 0.1) / 1e3,
        "p90_us": calls.quantile(times, 0.9) / 1e3,
        "own_us": calls.median(found.own) / 1e3,
        "total_own_us": totals(of_launch, found.own, size) / 1e3,
        "comm_us": totals(of_launch[found.collective], found.own[found.collective], size) / 1e3,
        "traced_share_pct": 100 * traced / totals(line, traced, size)[line],
    }
    if trace.timing == "trace":
        gaps = timeline.idle_before(trace, found.lane, found.regimes.step)
        figures["idle_before_us"] = totals(of_launch, gaps, size) / 1e3

    rows = []
    medians = (calls.quantile(times, 0.5) / 1e3).tolist()
    for index, values in enumerate(zip(*(column.tolist() for column in figures.values()), strict=True)):
        row = _measurement(
            found, int(calls.first_launch[index]), medians[index], dict(zip(figures, values, strict=True))
        )
        row.source_rows = _median_rows(found, calls, ranked, times, index)
        rows.append(row)
    _add_kernels(found, of_launch, rows)
    _add_counters(found, calls, rows)
    for row in rows:
        row.raw_text = json.dumps({name: getattr(row, name) for name in _HASHED}, ensure_ascii=False) + "\n"
    rows.sort(key=lambda row: (row.process, row.device, row.regime, row.phase, row.label, row.shape, row.raw_text))
    return rows


def _measurement(found: Attribution, launch: int, time_us: float, figures: dict[str, Any]) -> Measurement:
    trace, placed = found.trace, found.regimes
    site = found.calls.sites[found.calls.site[launch]]
    gpu = trace.gpus.get((int(trace.launches.process[launch]), figures["device"]))
    return Measurement(
        site.label,
        time_us,
        site.shape,
        placed.names[placed.regime[launch]],
        placed.names[placed.phase[launch]],
        site.kind,
        trace.timing,
        gpu.name if gpu else None,
        work=site.work,
        no_floor=site.no_floor,
        **figures,
    )


def _median_rows(found: Attribution, calls: _Calls, ranked: Ints, times: Ints, index: int) -> str:
    """The rows of the earliest call that has the median time."""
    part = slice(calls.starts[index], calls.starts[index] + calls.counts[index])
    call = ranked[part][times[part] == times[part][(calls.counts[index] - 1) // 2]].min()
    members = calls.members[calls.offsets[call] : calls.offsets[call + 1]]
    tables = defaultdict(list)
    for launch in members[:64].tolist():
        tables[found.trace.symbols[found.trace.launches.symbol[launch]].table].append(found.trace.launches.row[launch])
    listed = "; ".join(f"{table} {', '.join(map(str, rows))}" for table, rows in tables.items())
    return listed + (f" and {len(members) - 64} more" if len(members) > 64 else "")


def _add_kernels(found: Attribution, of_launch: Ints, rows: list[Measurement]) -> None:
    launches = found.trace.launches
    pair, first = group(of_launch, launches.symbol)
    spent = totals(pair, launches.end - launches.start, len(first))
    uses: list[dict[str, list[int]]] = [{} for _ in rows]
    foreign: dict[tuple[int, str], int] = defaultdict(int)
    all_ns = totals(of_launch[first], spent, len(rows))
    for launch, count, total in zip(first.tolist(), np.bincount(pair).tolist(), spent.tolist(), strict=True):
        index, symbol = int(of_launch[launch]), found.trace.symbols[launches.symbol[launch]]
        if symbol.kind == "kernel":
            use = uses[index].setdefault(symbol.name, [0, 0])
            use[:] = use[0] + count, use[1] + total
        if found.collective[launch] or symbol.leaves_gpu:
            foreign[index, HOST_COPY if symbol.leaves_gpu else COLLECTIVE] += total
    for row, use_by_name in zip(rows, uses, strict=True):
        row.kernels = [KernelUse(name, count, total / 1e3) for name, (count, total) in use_by_name.items()]
    for (index, reason), total in foreign.items():
        if total > _OFF_DRAM_SHARE * all_ns[index]:
            rows[index].no_floor = reason


def _add_counters(found: Attribution, calls: _Calls, rows: list[Measurement]) -> None:
    for name, values in found.trace.counters.items():
        per_launch = values[found.trace.launches.row]
        complete = np.isfinite(np.bincount(calls.measurement, calls.sum(per_launch)))
        for row, known, median in zip(rows, complete, calls.median(np.nan_to_num(per_launch)).tolist(), strict=True):
            if known and name in ("counted_bytes", "counted_flops"):
                setattr(row, name, round(median))
            elif known:
                row.keys[name] = median


def _blind_spots(found: Attribution) -> list[str]:
    trace, launches = found.trace, found.trace.launches
    total = found.own.sum()
    warnings = []
    hidden = np.array([symbol.kind == "graph" for symbol in trace.symbols])[launches.symbol]
    if hidden.any():
        share = 100 * found.own[hidden].sum() / total
        warnings.append(f"{share:.1f} % of the GPU time is hidden in graph replays: {OPAQUE_GRAPH}.")
    orphans = launches.thread == NONE
    if orphans.any() and len(trace.ranges.start) and trace.timing == "trace":
        warnings.append(
            f"{orphans.sum():,} of {len(launches):,} launches ({100 * found.own[orphans].sum() / total:.1f} % of the "
            "GPU time) have no API call in the trace, so no range can claim them: they are listed by kernel, "
            "outside every regime."
        )
    return warnings
