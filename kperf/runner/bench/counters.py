"""Adds ncu's counters and source lines to the main kernel of each correct row of a subject."""

import json
import math
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kperf.errors import KperfError
from kperf.ingest import formats
from kperf.ingest.counters import source_lines
from kperf.records import counters, names
from kperf.runner import scratch
from kperf.runner.profile import ncu
from kperf.trace.measurements.counters import blocks_of, is_same_work
from kperf.trace.tables import Trace

Record = dict[str, Any]

_MAX_LAUNCHES_PER_CALL = 8  # of a main kernel; with more, ncu takes only the first of each launch configuration


def add(rows: Mapping[int, Record], plan: Record, capability: str, stem: Path, notify: Callable[[str], None]) -> None:
    """`rows` are one implementation's, by the index of their workload. `notify` is told why counters are missing."""
    rows = {index: row for index, row in rows.items() if row["correct"] is not False and "launch" in row}
    if not rows:
        return
    if not (program := shutil.which("ncu")):
        notify("ncu is not on the PATH, so there are no counters. It comes with Nsight Compute.")
        return
    [name] = {row["impl"] for row in rows.values()}
    try:
        with scratch.folder() as folder:
            plan_file = folder / "plan"
            plan_file.write_text(json.dumps(plan | {"profiled": name, "profiled_workloads": list(rows)}))
            command = [sys.executable, "-m", "kperf.gpu.bench.profiling", str(plan_file)]
            export = stem.with_name(f"{stem.name}.ncu")
            pages = ncu.collect([program, *_filter(list(rows.values()))], command, capability, export, notify)
        trace = read(pages)
    except KperfError as error:
        notify(f"{name} has no counters. {error}")
        return
    for row in rows.values():
        if not join(row, trace):
            notify(f"ncu saw no launch like that of `{_main_kernel(row)}` in {row['label']} {row['workload']}.")


def _main_kernel(row: Record) -> str:
    return names.short_name(names.demangled(row["kernels"][0]["name"]))


def _filter(rows: list[Record]) -> list[str]:
    pattern = "|".join(sorted({re.sub(r"\W", ".", _main_kernel(row)) for row in rows}))
    flags = ["--profile-from-start", "off", "--kernel-name", f"regex:^({pattern})$"]
    if any(row["kernels"][0]["launches"] > _MAX_LAUNCHES_PER_CALL * row["calls"] for row in rows):
        flags += ["--filter-mode", "per-launch-config", "--launch-count", "1"]
    return flags


def read(pages: list[Path]) -> Trace:
    """Returns the launches of ncu's raw page, with the lines of its source page if there is one."""
    trace = formats.parse(pages[0])
    assert isinstance(trace, Trace)
    listed = list(filter(None, map(formats.source_page, pages[1:])))
    return source_lines.attached(trace, listed) if listed else trace


def join(row: Record, trace: Trace) -> bool:
    """Gives the row the counters of the launch with its kernel's name and grid and the nearest time, if any."""
    launch = row["launch"]
    launches = trace.launches
    times_ns = {
        int(position): int(time_ns)
        for index, position, time_ns in zip(launches.symbol, launches.row, launches.end - launches.start, strict=True)
        if names.short_name(names.demangled(trace.symbols[index].name)) == _main_kernel(row)
        and blocks_of(trace.symbols[index]) == launch["blocks"]
        and is_same_work(time_ns, 1e3 * launch["kernel_us"])
    }
    if not times_ns:
        return False
    position = min(times_ns, key=lambda position: abs(times_ns[position] - 1e3 * launch["kernel_us"]))
    figures = {
        name: float(values[position]) for name, values in trace.counters.items() if math.isfinite(values[position])
    }
    of_kernel = {name: value for name, value in figures.items() if name in counters.FIGURES}
    launch["counters"] = counters.pack(counters.Counters("ncu", **of_kernel, lines=trace.source_lines.get(position)))
    if row["launches"] == row["calls"] and "counted_bytes" in figures:  # the kernel is the whole call
        row["counted_bytes"] = round(figures["counted_bytes"])
    return True
