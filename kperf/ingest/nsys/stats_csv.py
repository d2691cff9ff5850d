"""Reads CSV from `nsys stats`: kernel summaries, and the per-launch `cuda_gpu_trace`."""

import re
from dataclasses import replace
from decimal import Decimal

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.csv_table import CsvRow, CsvTable
from kperf.ingest.rejects import Rejects
from kperf.records import KernelUse, Measurement, Reading, ReportedGpu, Stated, Subject, Times, names
from kperf.records.steps import Timeline
from kperf.trace.builder import Interned, TraceBuilder
from kperf.trace.ops import unattributed
from kperf.trace.tables import Symbol, Trace

_MEMORY_OP = re.compile(r"\[CUDA (?:Unified Memory )?(memcpy|memset)\s*(.*)\]")
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_HOST_REPORT_COLUMNS = {"num_calls", "range", "nvtx_range", "style", "source"}
_HOST_TIMES = "this report holds times of API calls or ranges, not of kernels; use `nsys stats -r {}`"


def is_summary(columns: set[str]) -> bool:
    counted = columns & {"instances", "count", "num_calls", "operations", "kern_inst"}
    return bool(counted) and any(column.startswith("total_time") for column in columns)


def is_launch_list(columns: set[str]) -> bool:
    return "name" in columns and {"start", "duration"} <= {column.partition("_")[0] for column in columns}


def _symbol(name: str, grid: list[str], size: int | None = None) -> Symbol:
    if not (match := _MEMORY_OP.fullmatch(name)):
        return Symbol("kernel", name, "x".join(grid), table="line")
    direction = re.sub(r"(\w)\w*-to-(\w)\w*", r"\1to\2", match[2])
    return Symbol(match[1], "[memset]" if match[1] == "memset" else f"[memcpy {direction}]", bytes=size, table="line")


def _rows(table: CsvTable) -> list[CsvRow]:
    rows = list(table.rows(notes=("Processing [", "SKIPPED", "NOTICE", "#")))
    figures = [column for column in table.columns if table.timed(column.rpartition("_")[0]) or "%" in column]
    table.learn_decimal_mark(row.cells[column] for row in rows for column in figures)
    return rows


def read_summary(table: CsvTable) -> Reading:
    """Returns one measurement for each row of a summary such as `cuda_gpu_kern_sum`."""
    columns = set(table.columns)
    name_column = next((column for column in ("name", "operation", "kernel_name") if column in columns), None)
    total = table.timed("total_time")
    typical = table.timed("med", "median", "avg", "average")
    if columns & _HOST_REPORT_COLUMNS or not name_column:
        raise table.fault(table.header_line, _HOST_TIMES.format("cuda_gpu_kern_sum"))
    if not total or not typical:
        raise table.fault(
            table.header_line, "the time columns name no unit; write them as `Total Time (ns)`, `Avg (ns)`"
        )
    count_column = next((column for column in ("instances", "count", "operations") if column in columns), None)
    listed = _rows(table)
    rows = [row for row in listed if row.cells.get("category", "").upper() != "CUDA_API"]
    if listed and not rows:
        raise table.fault(table.header_line, _HOST_TIMES.format("cuda_gpu_kern_sum"))
    grid_column = table.column("gridxyz")
    labels = names.labels(row.cells[name_column] for row in rows)
    reading = Reading("nsys-stats")
    rejects = Rejects()
    for row in rows:
        time_us = rejects.check_time(table.microseconds(row, typical), f"line {row.line}")
        total_us = time_us and rejects.check_time(table.microseconds(row, total), f"line {row.line}")
        if not time_us or not total_us:
            continue
        symbol = _symbol(row.cells[name_column], re.findall(r"\d+", row.cells.get(grid_column, "")))
        is_kernel = symbol.kind == "kernel"
        label = labels[symbol.name] if is_kernel else symbol.name
        site = unattributed.site(symbol, label)
        calls = table.count(row, count_column) or None
        share = table.number(row, "time_%")
        share_pct = float(share) if share is not None and share.is_finite() and 0 <= share <= 100 else None
        reading.measurements.append(
            Measurement(
                Subject(site.label, site.shape, kind=site.kind, timing="trace"),
                Times(time_us, calls, calls, total_own_us=total_us, traced_share_pct=share_pct),
                Stated(no_floor=site.no_floor),
                table.origin(row),
                [KernelUse(symbol.name, calls, total_us)] if is_kernel else [],
                dict(table.others(row, (name_column, count_column, total[0], typical[0], "time_%", grid_column))),
            )
        )
    rejects.close(table.path, reading)
    reading.warnings.append(
        "A summary has no timeline: overlap is not subtracted from its times, and idle time is unknown."
    )
    if len(rows) < len(listed):
        _share_without_api_calls(reading)
    else:
        _allow_for_missing_rows(reading)
    return reading


def _share_without_api_calls(reading: Reading) -> None:
    """Recomputes the shares, since the report's own are of a total that includes the host's time."""
    gpu_us = _listed_us(reading)
    reading.measurements = [
        row._replace(times=row.times._replace(traced_share_pct=100 * (row.times.total_own_us or 0) / gpu_us))
        for row in reading.measurements
    ]
    reading.warnings.append("Its rows of API calls are left out; shares are of the GPU's rows that it lists.")


def _listed_us(reading: Reading) -> float:
    return sum(row.times.total_own_us for row in reading.measurements if row.times.total_own_us)


def _allow_for_missing_rows(reading: Reading) -> None:
    """Adds the total GPU time as a timeline, if the shares show that rows were left out of the report."""
    shares = [row.times.traced_share_pct for row in reading.measurements if row.times.traced_share_pct is not None]
    # Each share is rounded to a tenth of a percent.
    if len(shares) == len(reading.measurements) and 0 < sum(shares) < 99.9 - 0.05 * len(shares):
        reading.timelines.append(Timeline("", 100 * _listed_us(reading) / sum(shares)))
        reading.warnings.append(f"Its rows cover {sum(shares):.1f} % of the time; shares are of the whole.")


def read_launch_list(table: CsvTable) -> Trace:
    """Returns the launches of `cuda_gpu_trace` as a trace without host calls or ranges."""
    # The lists of API calls and of ranges have the same times and names, but a thread in place of a stream.
    if "tid" in table.columns and "strm" not in table.columns:
        raise table.fault(table.header_line, _HOST_TIMES.format("cuda_gpu_trace"))
    start = table.timed("start")
    duration = table.timed("duration")
    if not start or not duration:
        raise InputError.at(table.path, table.header_line, "needs the columns `Start (ns)` and `Duration (ns)`")
    size_column = next(
        (column for column in table.columns if column.startswith("bytes_") and column[6:] in _BYTES), None
    )
    axes = [table.column(f"grd{axis}") for axis in "xyz"]
    builder = TraceBuilder()
    streams = Interned()
    gpus = {}
    for row in _rows(table):
        begin, length = (_scaled(table.number(row, column), scale) for column, scale in (start, duration))
        grid = [str(axis) for column in axes if (axis := table.count(row, column)) is not None]
        size = table.number(row, size_column)
        # Sizes are printed with three decimals, so below 0.1 of the unit the rounding would show in the floor.
        known = size is not None and size.is_finite() and (size >= Decimal("0.1") or size_column == "bytes_b")
        size_bytes = _scaled(size, _BYTES[size_column[6:]]) if known and size_column else None
        if size_bytes is not None and not 0 <= size_bytes <= limits.COUNT:
            raise table.fault(row.line, f"{size_column} is {size}; a size must be from 0 to 2^63 bytes")
        symbol = _symbol(row.cells["name"], grid, size_bytes)
        named = re.fullmatch(r"(.*?)\s*\(([0-9]{1,6})\)", row.cells.get("device", ""))
        device = int(named[2]) if named else 0
        if named:
            gpus[0, device] = ReportedGpu(named[1])
        builder.launch(symbol, begin, begin + length, row.line, device=device, stream=streams[row.cells.get("strm")])
    return replace(builder.build("nsys-stats"), gpus=gpus)


def _scaled(value: Decimal | None, scale: int) -> int:
    return round(value * scale) if value is not None and value.is_finite() else 0
