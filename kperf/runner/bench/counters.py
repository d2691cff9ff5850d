"""Adds ncu's counters and source lines to the main kernel of each correct row of a subject."""

import json
import math
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec

from kperf.errors import KperfError
from kperf.gpu.bench import failures
from kperf.gpu.bench.problems import solutions
from kperf.gpu.bench.problems.catalog import REFERENCE
from kperf.ingest import formats
from kperf.ingest.counters import source_lines
from kperf.records import counters, names
from kperf.records.counters import SourceLine
from kperf.runner import scratch
from kperf.runner.bench.bench_sweeps import Record, Sweep
from kperf.runner.bench.snapshots import Snapshot
from kperf.runner.profile import ncu
from kperf.trace.measurements.counters import blocks_of, is_same_work
from kperf.trace.tables import Trace
from kperf.workflows import folders

_MAX_LAUNCHES_PER_CALL = 8  # of a main kernel; with more, ncu takes only the first of each launch configuration


def add(sweep: Sweep, snapshots: Mapping[str, Snapshot], folder: Path) -> None:
    """Runs ncu once for each subject, and leaves its pages in the folder. `sweep.notes` says what is missing."""
    if not (subjects := _subjects(sweep)):
        sweep.notes.append("No correct subject launched a kernel, so there are no counters.")
        return
    if not (program := shutil.which("ncu")):
        sweep.notes.append("ncu is not on the PATH, so there are no counters. It comes with Nsight Compute.")
        return
    for number, (name, rows) in enumerate(subjects.items(), 1):
        try:
            trace = _profile(program, sweep, name, rows, folder / f"counters-{number}-{folders.file_name(name)}.ncu")
        except KperfError as error:
            sweep.notes.append(f"{name} has no counters. {error}")
            continue
        for row in rows.values():
            if not _join(row, trace, _source_files(snapshots, row)):
                workload = " ".join(filter(None, (row["label"], row["workload"])))
                sweep.notes.append(f"ncu saw no launch like that of `{_main_kernel(row)}` in {workload}.")


def _subjects(sweep: Sweep) -> dict[str, dict[int, Record]]:
    """Returns the rows to examine, by implementation and by the index of their workload."""
    workloads = sweep.workloads or []
    solved = {problem.name: problem.solutions or [REFERENCE] for problem in sweep.catalog.problems}
    subjects: dict[str, dict[int, Record]] = defaultdict(dict)
    for row in sweep.rows:
        is_subject = row["impl"] in solved.get(row["label"], [row["subject"]])
        if is_subject and row["correct"] is not False and "launch" in row:
            index = next(index for index, workload in enumerate(workloads) if workload.items() <= row.items())
            subjects[row["impl"]][index] = row
    return subjects


def _profile(program: str, sweep: Sweep, name: str, rows: Mapping[int, Record], export: Path) -> Trace:
    """Returns the launches of ncu's raw page, with the lines of its source page if there is one."""
    others = {solution for problem in sweep.catalog.problems for solution in problem.solutions} - {name}
    plan = sweep.process_plan() | {"profiled": name, "profiled_workloads": list(rows), "skipped": list(others)}
    with scratch.folder() as folder:
        (folder / "plan").write_text(json.dumps(plan))
        command = [sys.executable, "-m", "kperf.gpu.bench.profiling", str(folder / "plan")]
        capability = sweep.machine["gpu"]["capability"]
        pages = ncu.collect([program, *_filter(list(rows.values()))], command, capability, export, sweep.notes.append)
    trace = formats.parse(pages[0])
    assert isinstance(trace, Trace)
    listed = list(filter(None, map(formats.source_page, pages[1:])))
    return source_lines.attached(trace, listed) if listed else trace


def _main_kernel(row: Record) -> str:
    return names.short_name(names.demangled(row["kernels"][0]["name"]))


def _filter(rows: list[Record]) -> list[str]:
    pattern = "|".join(sorted({re.sub(r"\W", ".", _main_kernel(row)) for row in rows}))
    flags = ["--profile-from-start", "off", "--kernel-name", f"regex:^({pattern})$"]
    if any(row["kernels"][0]["launches"] > _MAX_LAUNCHES_PER_CALL * row["calls"] for row in rows):
        flags += ["--filter-mode", "per-launch-config", "--launch-count", "1"]
    return flags


def _source_files(snapshots: Mapping[str, Snapshot], row: Record) -> list[str]:
    """Returns the files that the user edits for this row's solution. A JSON's sources have no lines of their own."""
    if row["label"] not in snapshots:
        return []
    source = snapshots[row["label"]].sources[row["impl"]]
    return [str(source.path.parent / name) for name in source.on_disk if not name.endswith(".json")]


def _in_users_file(line: SourceLine, source_files: list[str]) -> SourceLine:
    """A solution is compiled from a copy in kperf's cache, or from a string in its Python file."""
    is_copy = Path(line.file).is_relative_to(solutions.builds_folder())
    if is_copy and (found := failures.locate(failures.lines_of(line.file), line.line, source_files)):
        return msgspec.structs.replace(line, file=found[0], line=found[1])
    return line


def _join(row: Record, trace: Trace, source_files: list[str]) -> bool:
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
    lines = trace.source_lines.get(position)
    lines = lines and {metric: _in_users_file(line, source_files) for metric, line in lines.items()}
    launch["counters"] = counters.pack(counters.Counters("ncu", **of_kernel, lines=lines))
    if row["launches"] == row["calls"] and "counted_bytes" in figures:  # the kernel is the whole call
        row["counted_bytes"] = round(figures["counted_bytes"])
    return True
