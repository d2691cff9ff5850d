"""Runs a file of benchmarks, starting it again after a crash or a hang, and writes its results as records."""

import importlib.util
import json
import math
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import InputError, KperfError
from kperf.gpu.bench.problems import catalog
from kperf.gpu.bench.problems.catalog import Catalog, Problem
from kperf.gpu.bench.problems.solutions import BUILDING_FILE
from kperf.parsing.toml_writing import toml_table
from kperf.redaction import redact, secret_values
from kperf.runner import processes
from kperf.wording import count

Record = dict[str, Any]
ON_CPU = "it is timed on the CPU, by wall time"
_THROTTLED_SHARE = 0.95  # of the highest clock in the sweep
_DEFAULT_TIMEOUT_S = 120
_BUILD_TIMEOUT_S = 900  # for a solution's C++ or CUDA extension


class BenchOptions(NamedTuple):
    file: str
    select: tuple[str, ...] = ()
    compile: bool = False
    warm: bool = False
    timeout_s: float = _DEFAULT_TIMEOUT_S  # for one call, including its compilation
    solutions: tuple[str, ...] = ()


@dataclass
class Sweep:
    """The results that a benchmark process, and any that replaced it after a crash, have reported."""

    plan: BenchOptions
    workloads: list[Record] | None = None
    done: int = 0
    rows: list[Record] = field(default_factory=list)
    failed: dict[tuple[int, str], str] = field(default_factory=dict)  # by workload and implementation
    machine: Record = field(default_factory=dict)
    catalog: Catalog = field(default_factory=Catalog)

    def take(self, event: Record) -> None:
        """Adds an event that the benchmark process has reported."""
        if "refused" in event:
            raise InputError.at(Path(self.plan.file), None, event["refused"])
        if "workloads" in event:
            self.workloads = event["workloads"]
        if "failed" in event:
            workload, impl = event["failed"]
            self.failed[workload, impl] = event["problem"]
        if "rows" in event:
            self.rows += event.pop("rows")
            self.machine |= event
        if "done" in event:
            self.done = event["done"] + 1

    def problems(self) -> list[str]:
        """Returns a sentence for each row that is missing or wrong."""
        workloads = self.workloads or []
        missing = [
            f"{_named(workloads[index] | {'impl': impl})} has no time: {problem}"
            for (index, impl), problem in self.failed.items()
        ]
        return missing + [f"{_named(row)} is wrong: {row['notes']}." for row in self.rows if row["correct"] is False]

    def warnings(self) -> list[str]:
        warnings = self.problems() + self.catalog.warnings
        if self.workloads and (remaining := len(self.workloads) - self.done):
            warnings.append(f"The sweep was interrupted, with {count(remaining, 'workload')} left.")
        for reason in dict.fromkeys(row["unchecked"] for row in self.rows if row["unchecked"]):
            rows = [row for row in self.rows if row["unchecked"] == reason]
            warnings.append(
                f"The check is incomplete for {count(len(rows), 'row')}, such as {_named(rows[0])}: {reason}."
            )
        if on_cpu := sum("launches" not in row for row in self.rows):
            warnings.append(f"In {count(on_cpu, 'row')} nothing ran on a GPU, so the time is wall time, with no floor.")
        clocks_mhz = [row["clock_mhz"] for row in self.rows if "clock_mhz" in row]
        if throttled := [mhz for mhz in clocks_mhz if mhz < _THROTTLED_SHARE * max(clocks_mhz)]:
            warnings.append(
                f"The GPU's clock fell from {max(clocks_mhz):,} to {min(throttled):,} MHz, "
                f"in {count(len(throttled), 'row')}."
            )
        return warnings


def _named(row: Record) -> str:
    workload = " ".join(filter(None, (row["label"], row["workload"], row.get("dtype"))))
    return f"{row['impl']} on {workload}" if row["impl"] else workload


def check(plan: BenchOptions) -> Catalog:
    """Returns the problems that the options name, and raises if they cannot be run."""
    found = catalog.find(Path(plan.file), [Path(solution) for solution in plan.solutions])
    if not importlib.util.find_spec("torch"):
        raise KperfError("this needs PyTorch: pip install torch, or install kperf with its extra [gpu]")
    return found


def run(sweep: Sweep, log: Path, on_progress: Callable[[Sweep], None]) -> None:
    """Adds results to the sweep as they arrive, so that an interrupt keeps what has finished."""
    while sweep.workloads is None or sweep.done < len(sweep.workloads):
        with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
            _run_process(sweep, Path(folder), log, on_progress)
    if not sweep.workloads:
        raise KperfError(f"-k {' -k '.join(sweep.plan.select)} selects no workload of {sweep.plan.file}")


class _Monitor:
    """Follows the two files that the benchmark process writes: its events, and what it is running now."""

    def __init__(self, sweep: Sweep, folder: Path, on_progress: Callable[[Sweep], None]) -> None:
        self.sweep = sweep
        self.folder = folder
        self.on_progress = on_progress
        self.secrets = secret_values((), os.environ)
        self.status = b""
        self.is_building = False
        self.status_since_s = 0.0
        self.events_offset = 0

    def poll(self, seconds: float) -> bool:
        """Reads what is new, and returns whether the process has hung."""
        with suppress(FileNotFoundError), (self.folder / "events").open("rb") as events:
            events.seek(self.events_offset)
            for line in events:
                if not line.endswith(b"\n"):  # it is still being written
                    break
                self.events_offset += len(line)
                self.sweep.take(json.loads(redact(line.decode(), self.secrets)))  # an exception may quote a secret
                self.on_progress(self.sweep)
        status = (self.folder / "doing").read_bytes()
        is_building = (self.folder / "building").exists()
        if (status, is_building) != (self.status, self.is_building):
            self.status = status
            self.is_building = is_building
            self.status_since_s = seconds
        timeout_s = self.sweep.plan.timeout_s
        if not self.status:  # a short timeout must not cut off the imports
            timeout_s = max(timeout_s, _DEFAULT_TIMEOUT_S)
        if is_building:
            timeout_s = max(timeout_s, _BUILD_TIMEOUT_S)
        return seconds - self.status_since_s > timeout_s

    def running(self) -> tuple[int, str] | None:
        """Returns the workload and the implementation that were announced last."""
        if not self.status:
            return None
        workload, impl, _ = json.loads(self.status)
        return workload, impl


def _run_process(sweep: Sweep, folder: Path, log: Path, on_progress: Callable[[Sweep], None]) -> None:
    """Runs the remaining workloads in one process. If it crashes or hangs, records which implementation was running."""
    progress = {"first": sweep.done, "failed": list(sweep.failed)}
    problems = [asdict(problem) for problem in sweep.catalog.problems]
    (folder / "plan").write_text(json.dumps(sweep.plan._asdict() | progress | {"problems": problems}))
    (folder / "doing").touch()
    earlier_failures = len(sweep.failed)
    monitor = _Monitor(sweep, folder, on_progress)
    try:
        ended = processes.run(
            [sys.executable, "-m", "kperf.gpu.bench.sweep", str(folder)],
            log,
            {BUILDING_FILE: str(folder / "building")},
            should_stop=monitor.poll,
        )
    finally:
        monitor.poll(0)  # reads the last events
    has_reported_failure = ended.status == 0 and len(sweep.failed) > earlier_failures
    if sweep.workloads is not None and (sweep.done == len(sweep.workloads) or has_reported_failure):
        return
    if ended.status is None:
        problem = f"it hung for {sweep.plan.timeout_s:g} s; --timeout allows more"
    else:
        problem = f"its process {ended.problem() or 'ended'}"
    running = monitor.running()
    if running is None or running in sweep.failed:
        raise InputError.at(Path(sweep.plan.file), None, f"{problem}:\n{processes.tail(log)}")
    sweep.failed[running] = problem


def write(sweep: Sweep, stem: Path) -> dict[str, Path]:
    """Writes a records file for each subject, because a run has only one subject, and returns the files."""
    by_subject = defaultdict(list)
    problems = {problem.name: problem for problem in sweep.catalog.problems}
    for row in sweep.rows:
        for subject in _subjects(row, problems.get(row["label"])):
            by_subject[subject].append(row)
    gpu = sweep.machine.get("gpu", {})
    paths = {}
    for number, (subject, rows) in enumerate(by_subject.items(), 1):
        is_first = number == 1
        header = {"subject": subject, "warnings": sweep.warnings() if is_first else None, "timing": "benchmark"}
        tables = [toml_table(None, header | sweep.machine["versions"])]
        if gpu:
            tables.append(toml_table("gpu", gpu))
        tables += [toml_table("m", _record(row, gpu, sweep.plan.warm)) for row in rows]
        paths[subject] = stem.with_name(f"{stem.name}.toml" if is_first else f"{stem.name}.{number}.toml")
        paths[subject].write_text("\n".join(tables), encoding="utf-8")
    return paths


def _subjects(row: Record, problem: Problem | None) -> list[str]:
    """Each solution is the subject of a run, with the reference as its alternative."""
    if not (problem and problem.solutions):
        return [catalog.REFERENCE if problem else row["subject"]]
    return [row["impl"]] if row["impl"] in problem.solutions else list(problem.solutions)


def _record(row: Record, gpu: Record, is_warm: bool) -> Record:
    record = {
        key: round(value, 4) if key.endswith("_us") and value else value
        for key, value in row.items()
        if key not in ("subject", "unchecked", "warning")
    }
    if row["max_error"] is not None and not math.isfinite(row["max_error"]):
        record["max_error"] = None
    if "launches" not in row:
        return record | {"no_floor": ON_CPU}
    if "launch" in row:
        record["launch"] = row["launch"] | {key: gpu[key] for key in ("sms", "capability")}
    return record | {"hardware": gpu["name"], "regime": "warm L2" if is_warm else None}
