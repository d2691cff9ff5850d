"""Aggregates attributed launches into measurements."""

import json
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kperf import limits
from kperf.errors import KperfError
from kperf.records import KernelUse, Measurement, Origin, Reading, Stated, Subject, Times
from kperf.trace import lanes
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import group, totals
from kperf.trace.blind_spots import blind_spots
from kperf.trace.measurements import gpu_metrics
from kperf.trace.measurements.call_table import CallTable, Uses
from kperf.trace.measurements.evidence import Evidence
from kperf.trace.ops import modules
from kperf.trace.ops.calls import Site
from kperf.trace.ops.unattributed import HOST_COPY
from kperf.trace.steps import timelines
from kperf.trace.steps.spans import Spans, spans
from kperf.trace.tables import Ints
from kperf.trace.waits import idle_causes

# An op that spends more than this share of its time in collectives or host copies is not limited by DRAM.
_OFF_DRAM_SHARE = 0.1
_MAX_SOURCE_ROWS = 64  # listed for one call
_COMMUNICATES = "a collective is limited by the interconnect, not by DRAM"
_COUNTED = ("counted_bytes", "counted_flops")
_HASHED = (
    *("process", "device", "regime", "phase", "label", "shape", "calls", "launches", "time_us", "p10_us", "p90_us"),
    *("own_us", "total_own_us", "counted_bytes", "counted_flops", "kernels", "source_rows"),
)
_FIELDS = (*Subject._fields, *Times._fields, *Stated._fields, "kernels", "source_rows")
_HASHED_VALUES = itemgetter(*map(_FIELDS.index, _HASHED))
_TO_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def summarize(analysis: Analysis) -> Reading:
    """Returns the analysed trace as measurements, timelines and lanes."""
    trace = analysis.trace
    process = analysis.process_numbers()
    with ThreadPoolExecutor(1) as pool:  # NumPy releases the GIL
        spans_future = pool.submit(spans, trace, analysis.lane, analysis.placed, analysis.own)
        builder_future = pool.submit(lambda: timelines.TimelineBuilder(analysis, spans_future.result(), process))
        rows, position = _measurements(analysis, CallTable(analysis), spans_future.result(), process)
    sampled_timelines = builder_future.result().with_samples(position)
    warnings = [*trace.warnings, *blind_spots(analysis), *gpu_metrics.clock_warnings(trace)]
    gpus = sorted(set(trace.gpus.values()), key=repr)
    return Reading(
        trace.format,
        rows,
        sampled_timelines,
        gpus,
        warnings=warnings,
        lanes=lanes.lanes(analysis, spans_future.result(), process),
    )


def _measurements(
    analysis: Analysis, calls: CallTable, step_spans: Spans, process: Ints
) -> tuple[list[Measurement], Ints]:
    """Returns the sorted measurements, and the index of each launch's measurement among them."""
    trace = analysis.trace
    size = len(calls.counts)
    if size > limits.MEASUREMENTS:
        raise KperfError(f"has {size:,} distinct measurements, past the limit of {limits.MEASUREMENTS:,}")
    of_launch = calls.measurement[calls.of_launch]
    uses = Uses.of(trace.launches, of_launch)
    ranked = calls.ranked(calls.time)
    times = calls.time[ranked]
    traced = totals(calls.measurement, calls.time, size)
    leftover = analysis.placed.leftover[calls.first_launch]
    timeline, _ = group(
        analysis.lane[calls.first_launch], analysis.placed.regime[calls.first_launch], leftover.view(np.int8)
    )
    figures: dict[str, NDArray[Any]] = {
        "calls": calls.counts,
        "launches": totals(uses.measurement, uses.launches, size),
        "p10_us": calls.quantile(times, 0.1) / 1e3,
        "p90_us": calls.quantile(times, 0.9) / 1e3,
        "trimmed_us": calls.trimmed_mean(times) / 1e3,
        "own_us": calls.median(analysis.own) / 1e3,
        "total_own_us": totals(of_launch, analysis.own, size) / 1e3,
        "comm_us": totals(of_launch[analysis.collective], analysis.own[analysis.collective], size) / 1e3,
        "total_us": traced / 1e3,
        "traced_share_pct": np.ma.masked_where(leftover, 100 * traced / totals(timeline, traced, size)[timeline]),
    }
    if trace.timing == "trace":
        gaps = idle_causes.idle_before(trace, analysis.lane, analysis.placed, step_spans)
        figures["idle_before_us"] = totals(of_launch, gaps, size) / 1e3

    figures["time_us"] = calls.quantile(times, 0.5) / 1e3
    kernels, reasons = _kernels(analysis, uses, size)
    evidence = Evidence(analysis, calls, uses)
    by_module = modules.own_times(trace, analysis.own, of_launch)

    sites = [analysis.calls.sites[index] for index in analysis.calls.site[calls.first_launch].tolist()]
    subjects = _subjects(analysis, calls.first_launch, sites, process)
    all_times = zip(*(figures[name].tolist() if name in figures else repeat(None) for name in Times._fields))  # noqa: B905
    sources = _median_rows(analysis, calls, ranked, times)

    rows = []
    for index, (site, subject, values, source) in enumerate(zip(sites, subjects, all_times, sources, strict=True)):
        launch, keys = evidence.of(index)
        no_floor = reasons.get(index, site.no_floor)
        counted: dict[str, Any] = {name: round(keys.pop(name)) for name in _COUNTED if name in keys} if keys else {}
        parts = (
            subject,
            Times._make(values),
            Stated(site.work, no_floor=no_floor, assumption=site.assumption, **counted),
        )
        origin = _origin(*parts, kernels[index], source)
        rows.append(Measurement(*parts, origin, kernels[index], keys, by_module.get(index, {}), launch))
    order = sorted(range(size), key=lambda index: _order(rows[index]))
    return [rows[index] for index in order], np.argsort(order).astype(np.int32)[of_launch]


def _order(row: Measurement) -> tuple[Any, ...]:
    subject = row.subject
    location = (subject.process, subject.device, subject.regime, subject.phase)
    return *location, subject.label, subject.shape, row.origin.raw_text


def _subjects(analysis: Analysis, first: Ints, sites: list[Site], process: Ints) -> Iterator[Subject]:
    """Yields the subject of each measurement. `first` holds one launch of each."""
    trace = analysis.trace
    placed = analysis.placed
    columns = (trace.launches.process, process, trace.launches.device, placed.regime, placed.phase, placed.leftover)
    for site, pid, number, device, regime, phase, leftover in zip(
        sites, *(column[first].tolist() for column in columns), strict=True
    ):
        gpu = trace.gpus.get((pid, device))
        yield Subject(
            label=site.label,
            shape=site.shape,
            regime=placed.names[regime],
            phase=placed.names[phase],
            kind=site.kind,
            timing=trace.timing,
            gpu=gpu.name if gpu else None,
            process=number,
            device=device,
            leftover=leftover,
        )


def _origin(subject: Subject, times: Times, stated: Stated, kernels: list[KernelUse], source_rows: str) -> Origin:
    """Returns the origin of a traced measurement. It has no source lines, so its hash covers its values instead."""
    values = _HASHED_VALUES((*subject, *times, *stated, kernels, source_rows))
    return Origin(_TO_JSON(dict(zip(_HASHED, values, strict=True))) + "\n", source_rows=source_rows)


def _median_rows(analysis: Analysis, calls: CallTable, ranked: Ints, times: Ints) -> Iterator[str]:
    """Yields, for each measurement, the input rows of the earliest call that has the median time."""
    is_median = times == np.repeat(times[calls.starts + (calls.counts - 1) // 2], calls.counts)
    call = np.minimum.reduceat(np.where(is_median, ranked, len(ranked)), calls.starts)
    launches = analysis.trace.launches
    symbols = analysis.trace.symbols
    for start, end in zip(calls.offsets[call].tolist(), calls.offsets[call + 1].tolist(), strict=True):
        tables = defaultdict(list)
        for launch in calls.members[start : min(end, start + _MAX_SOURCE_ROWS)].tolist():
            tables[symbols[launches.symbol.item(launch)].table].append(str(launches.row.item(launch)))
        listed = "; ".join([f"{table} {', '.join(rows)}" for table, rows in tables.items()])
        omitted = end - start - _MAX_SOURCE_ROWS
        yield f"{listed} and {omitted} more" if omitted > 0 else listed


def _kernels(analysis: Analysis, uses: Uses, size: int) -> tuple[list[list[KernelUse]], dict[int, str]]:
    """Returns each measurement's kernels and, for the measurements that DRAM does not limit, the reason."""
    launches = analysis.trace.launches
    first = uses.first
    by_name: list[dict[str, list[int]]] = [{} for _ in range(size)]
    off_dram_ns: dict[tuple[int, str], int] = defaultdict(int)
    all_ns = totals(uses.measurement, uses.spent, size)
    columns = (uses.measurement, launches.symbol[first], analysis.calls.site[first], analysis.collective[first])
    for index, which, site, is_collective, count, total in zip(
        *(column.tolist() for column in (*columns, uses.launches, uses.spent)), strict=True
    ):
        symbol = analysis.trace.symbols[which]
        if symbol.kind == "kernel":
            use = by_name[index].setdefault(symbol.name, [0, 0])
            use[:] = use[0] + count, use[1] + total
        if (is_collective or symbol.leaves_gpu) and analysis.calls.sites[site].kind == "op":
            off_dram_ns[index, HOST_COPY if symbol.leaves_gpu else _COMMUNICATES] += total
    kernels = [
        [KernelUse(name, count, total / 1e3) for name, (count, total) in totals_by_name.items()]
        for totals_by_name in by_name
    ]
    reasons = {
        index: reason for (index, reason), total in off_dram_ns.items() if total > _OFF_DRAM_SHARE * all_ns[index]
    }
    return kernels, reasons
