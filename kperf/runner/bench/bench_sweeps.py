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
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import InputError, KperfError
from kperf.gpu.bench.problems import catalog
from kperf.gpu.bench.problems.catalog import Catalog
from kperf.gpu.bench.problems.solutions import BUILDING_FILE
from kperf.gpu.bench.workloads import OPTIONAL
from kperf.parsing.toml_writing import toml_table
from kperf.redaction import redact, secret_values
from kperf.runner import processes
from kperf.wording import count, duration

Record = dict[str, Any]
ON_CPU = "it is timed on the CPU, by wall time"
WARM = "warm L2"  # the regime of --warm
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
    counters: bool = False
    ops: str | None = None  # a file of extra op formulas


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
    notes: list[str] = field(default_factory=list)  # on counters that are missing

    def process_plan(self) -> Record:
        """Returns what a process needs to load the workloads."""
        return self.plan._asdict() | {"problems": [asdict(problem) for problem in self.catalog.problems]}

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

    def failures(self) -> list[Record]:
        """Returns the workload, the implementation and the reason of each failure. The inputs' has no `impl`."""
        workloads = self.workloads or []
        return [
            workloads[index] | {"impl": impl or None, "problem": problem}
            for (index, impl), problem in self.failed.items()
            if not impl.startswith(OPTIONAL)
        ]

    def problems(self) -> list[str]:
        """Returns a sentence for each row that is missing or wrong."""
        alike = defaultdict(list)  # a solution that does not build fails in the same way on every workload
        for number, failure in enumerate(self.failures()):
            key = (failure["label"], failure["impl"], failure["problem"]) if self.catalog.problems else number
            alike[key].append(failure)
        missing = [f"{_named_all(group)} has no time: {group[0]['problem']}" for group in alike.values()]
        return missing + [f"{_named(row)} is wrong: {row['notes']}." for row in self.rows if row["correct"] is False]

    def has_begun(self, label: str) -> bool:
        return any(workload["label"] == label for workload in (self.workloads or [])[: self.done])

    def part(self, label: str) -> "Sweep":
        """Returns the results of one problem."""
        workloads = self.workloads or []
        indices = [index for index, workload in enumerate(workloads) if workload["label"] == label]
        return replace(
            self,
            workloads=[workloads[index] for index in indices],
            done=sum(index < self.done for index in indices),
            rows=[row for row in self.rows if row["label"] == label],
            failed={
                (indices.index(index), impl): why for (index, impl), why in self.failed.items() if index in indices
            },
            catalog=Catalog([problem for problem in self.catalog.problems if problem.name == label]),
        )

    def with_subject(self, subject: str) -> "Sweep":
        """Returns one problem's results without the other solutions, which are not this one's rivals."""
        others = {name for problem in self.catalog.problems for name in problem.solutions} - {subject}
        return replace(
            self,
            rows=[row | {"subject": subject} for row in self.rows if row["impl"] not in others],
            failed={key: problem for key, problem in self.failed.items() if key[1] not in others},
        )

    def give_up(self, index: int, impl: str) -> None:
        """Skips the remaining workloads of a solution that cost a process, since each would cost another."""
        workloads = self.workloads or []
        label = workloads[index]["label"]
        if any(problem.name == label and impl in problem.solutions for problem in self.catalog.problems):
            for later in range(index + 1, len(workloads)):
                if workloads[later]["label"] == label:
                    self.failed[later, impl] = f"it was skipped after it failed on {workloads[index]['workload']}"

    def warnings(self) -> list[str]:
        warnings = self.problems() + self.catalog.warnings + self.notes
        if self.workloads and (remaining := len(self.workloads) - self.done):
            warnings.append(f"The sweep was interrupted, with {count(remaining, 'workload')} left.")
        for reason in dict.fromkeys(row["unchecked"] for row in self.rows if row["unchecked"]):
            rows = [row for row in self.rows if row["unchecked"] == reason]
            warnings.append(
                f"The check is incomplete for {count(len(rows), 'row')}, such as {_named(rows[0])}: {reason}."
            )
        if limited := [row for row in self.rows if row.get("host_limited")]:
            worst = max(limited, key=lambda row: (row["impl"] == row["subject"], row["host_us"] / row["time_us"]))
            warnings.append(
                f"The host is the limit in {_named_all([worst, *(row for row in limited if row is not worst)])}: "
                f"it takes {duration(worst['host_us'])} to issue a call "
                f"that the GPU runs in {duration(worst['time_us'])}."
            )
        for text in dict.fromkeys(row["warning"] for row in self.rows if row.get("warning")):
            rows = [row for row in self.rows if row.get("warning") == text]
            warnings.append(f"{_named_all(rows)}: {text.removesuffix('.')}.")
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


def _named_all(rows: list[Record]) -> str:
    return _named(rows[0]) + (f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else "")


def run_name(plan: BenchOptions, found: Catalog, given: str | None) -> str:
    if given:
        return redact(given)
    return redact(found.problems[0].name if len(found.problems) == 1 else Path(plan.file).resolve().stem or "suite")


def check(plan: BenchOptions) -> Catalog:
    """Returns the problems that the options name, and raises if they cannot be run."""
    found = catalog.find(Path(plan.file), [Path(solution) for solution in plan.solutions])
    if not importlib.util.find_spec("torch"):
        raise KperfError("this needs PyTorch: pip install torch, or install kperf with its extra [gpu]")
    return found


def run(
    sweep: Sweep, log: Path, on_progress: Callable[[Sweep], None], meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Adds results to the sweep as they arrive, so that an interrupt keeps what has finished.

    `meanwhile` is called each time that a process has been started.
    """
    while sweep.workloads is None or sweep.done < len(sweep.workloads):
        with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
            _run_process(sweep, Path(folder), log, _Monitor(sweep, Path(folder), on_progress, meanwhile))
    if not sweep.workloads:
        raise KperfError(f"-k {' -k '.join(sweep.plan.select)} selects no workload of {sweep.plan.file}")


class _Monitor:
    """Follows the two files that the benchmark process writes: its events, and what it is running now."""

    def __init__(
        self, sweep: Sweep, folder: Path, on_progress: Callable[[Sweep], None], meanwhile: Callable[[], None]
    ) -> None:
        self.meanwhile: Callable[[], None] | None = meanwhile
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
        if meanwhile := self.meanwhile:
            self.meanwhile = None
            meanwhile()
            return False  # `seconds` is out of date now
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


def _run_process(sweep: Sweep, folder: Path, log: Path, monitor: _Monitor) -> None:
    """Runs the remaining workloads in one process. If it crashes or hangs, records which implementation was running."""
    progress = {"first": sweep.done, "failed": list(sweep.failed)}
    (folder / "plan").write_text(json.dumps(sweep.process_plan() | progress))
    (folder / "doing").touch()
    earlier_failures = len(sweep.failed)
    try:
        ended = processes.run(
            [sys.executable, "-m", "kperf.gpu.bench.sweep", str(folder)],
            log,
            {BUILDING_FILE: str(folder / "building")},
            should_stop=monitor.poll,
        )
    finally:
        monitor.meanwhile = None
        monitor.poll(0)  # reads the last events
    has_reported_failure = ended.status == 0 and len(sweep.failed) > earlier_failures
    if sweep.workloads is not None and sweep.done == len(sweep.workloads):
        return
    if has_reported_failure and monitor.running() in sweep.failed:  # it left the GPU unusable
        sweep.give_up(*list(sweep.failed)[-1])
        return
    if ended.status is None:
        problem = f"it hung for {sweep.plan.timeout_s:g} s; --timeout allows more"
    else:
        problem = f"its process {ended.problem() or 'ended'}"
    running = monitor.running()
    if running is None or running in sweep.failed:
        raise InputError.at(Path(sweep.plan.file), None, f"{problem}:\n{processes.tail(log)}")
    sweep.failed[running] = problem
    sweep.give_up(*running)


def write(sweep: Sweep, stem: Path, keys: Record | None = None) -> dict[str, Path]:
    """Writes a records file for each subject, because a run has only one subject, and returns the files.

    Every record gets the `keys`.
    """
    by_subject = defaultdict(list)
    for row in sweep.rows:
        by_subject[row["subject"]].append(row)
    gpu = sweep.machine.get("gpu", {})
    paths = {}
    for number, (subject, rows) in enumerate(by_subject.items(), 1):
        is_first = number == 1
        header: Record = {"subject": subject, "warnings": sweep.warnings() if is_first else None, "timing": "benchmark"}
        if all(row["impl"] != subject for row in rows):
            header["subject_failed"] = True
        tables = [toml_table(None, header | sweep.machine["versions"] | (keys or {}))]
        if gpu:
            tables.append(toml_table("gpu", gpu))
        # An unchecked subject has no ratio, so none of its alternatives is comparable with it.
        unranked = {(row["label"], row["shape"]) for row in rows if row["impl"] == subject and row["unchecked"]}
        for row in rows:
            is_unranked = row["unchecked"] or (row["label"], row["shape"]) in unranked
            record = _record(row, gpu, sweep.plan.warm) | ({"comparable": False} if is_unranked else {})
            tables.append(toml_table("m", record))
        paths[subject] = stem.with_name(f"{stem.name}.toml" if is_first else f"{stem.name}.{number}.toml")
        paths[subject].write_text("\n".join(tables), encoding="utf-8")
    return paths


def _record(row: Record, gpu: Record, is_warm: bool) -> Record:
    record = {
        key: round(value, 4) if key.endswith("_us") and value else value
        for key, value in row.items()
        if key not in ("subject", "warning")
    }
    if row["max_error"] is not None and not math.isfinite(row["max_error"]):
        record["max_error"] = None
    placed = {"hardware": gpu.get("name"), "regime": WARM if is_warm else None}
    if "launches" not in row:  # a wrong one may have skipped its work, and belongs beside the rows that did not
        return record | {"no_floor": ON_CPU} | (placed if gpu and row["correct"] is False else {})
    if "launch" in row:
        record["launch"] = row["launch"] | {key: gpu[key] for key in ("sms", "capability")}
    return record | placed
