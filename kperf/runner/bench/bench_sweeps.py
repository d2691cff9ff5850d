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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import InputError, KperfError
from kperf.parsing.toml_writing import toml_table
from kperf.redaction import redact, secret_values
from kperf.runner import processes
from kperf.wording import count

Record = dict[str, Any]
ON_CPU = "it is timed on the CPU, by wall time"
_FALLEN = 0.95  # of the highest clock


class BenchOptions(NamedTuple):
    file: str
    select: tuple[str, ...] = ()
    compile: bool = False
    warm: bool = False
    timeout_s: float = 120  # of one call, with its compilation


@dataclass
class Sweep:
    """What one process has reported, with those that took over from it."""

    plan: BenchOptions
    workloads: list[Record] | None = None
    done: int = 0
    rows: list[Record] = field(default_factory=list)
    failed: dict[tuple[int, str], str] = field(default_factory=dict)  # by workload and implementation
    machine: Record = field(default_factory=dict)

    def take(self, event: Record) -> None:
        if "refused" in event:
            raise InputError.at(Path(self.plan.file), None, event["refused"])
        if "failed" in event:
            self.failed[event["failed"][0], event["failed"][1]] = event["problem"]
        if "rows" in event:
            self.rows += event.pop("rows")
            self.machine |= event
        self.workloads = event.get("workloads", self.workloads)
        self.done = event.get("done", self.done - 1) + 1

    def problems(self) -> list[str]:
        """Of the rows that are missing or wrong."""
        rows = [(self.workloads or [])[number] | {"impl": impl} for number, impl in self.failed]
        found = [f"{_named(row)} has no time: {why}" for row, why in zip(rows, self.failed.values(), strict=True)]
        return found + [f"{_named(row)} is wrong: {row['notes']}." for row in self.rows if row["correct"] is False]

    def warnings(self) -> list[str]:
        found = self.problems()
        if left := len(self.workloads or ()) - self.done:
            found.append(f"The sweep was interrupted, with {count(left, 'workload')} left.")
        for reason in dict.fromkeys(row["unchecked"] for row in self.rows if row["unchecked"]):
            same = [row for row in self.rows if row["unchecked"] == reason]
            found.append(f"The check is incomplete for {count(len(same), 'row')}, such as {_named(same[0])}: {reason}.")
        if on_cpu := sum("launches" not in row for row in self.rows):
            found.append(f"In {count(on_cpu, 'row')} nothing ran on a GPU, so the time is wall time, with no floor.")
        clocks = [row["clock_mhz"] for row in self.rows if "clock_mhz" in row]
        if fallen := [each for each in clocks if each < _FALLEN * max(clocks)]:
            found.append(
                f"The GPU's clock fell from {max(clocks):,} to {min(fallen):,} MHz, in {count(len(fallen), 'row')}."
            )
        return found


def _named(row: Record) -> str:
    workload = " ".join(filter(None, (row["label"], row["workload"], row.get("dtype"))))
    return f"{row['impl']} on {workload}" if row["impl"] else workload


def check(plan: BenchOptions) -> None:
    if not Path(plan.file).is_file():
        raise InputError.at(Path(plan.file), None, "is no file; name a Python file with @kperf.benchmark(…)")
    if not importlib.util.find_spec("torch"):
        raise KperfError("this needs PyTorch: pip install torch, or install kperf with its extra [gpu]")


def run(sweep: Sweep, log: Path, on_progress: Callable[[Sweep], None]) -> None:
    """Fills the sweep as results come, so that an interrupt leaves it with what is finished."""
    while sweep.workloads is None or sweep.done < len(sweep.workloads):
        with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
            _one_process(sweep, Path(folder), log, on_progress)
    if not sweep.workloads:
        raise KperfError(f"-k {' -k '.join(sweep.plan.select)} selects no workload of {sweep.plan.file}")


def _one_process(sweep: Sweep, folder: Path, log: Path, on_progress: Callable[[Sweep], None]) -> None:
    (folder / "plan").write_text(json.dumps(sweep.plan._asdict() | {"first": sweep.done, "failed": list(sweep.failed)}))
    (folder / "doing").touch()
    doing, since_s, taken, failures = b"", 0.0, 0, len(sweep.failed)
    secrets = secret_values((), os.environ)

    def hangs(seconds: float) -> bool:
        nonlocal doing, since_s, taken
        with suppress(FileNotFoundError), (folder / "events").open("rb") as events:
            events.seek(taken)
            for line in (line for line in events if line.endswith(b"\n")):
                taken += len(line)
                sweep.take(json.loads(redact(line.decode(), secrets)))  # an exception's message may quote one
                on_progress(sweep)
        if (now := (folder / "doing").read_bytes()) != doing:
            doing, since_s = now, seconds
        return seconds - since_s > max(sweep.plan.timeout_s, 0 if doing else BenchOptions._field_defaults["timeout_s"])

    try:
        ended = processes.run([sys.executable, "-m", "kperf.gpu.sweep", str(folder)], log, should_stop=hangs)
    finally:
        hangs(0)  # takes the last events
    if sweep.workloads is not None and (
        sweep.done == len(sweep.workloads) or (ended.status == 0 and len(sweep.failed) > failures)
    ):
        return
    problem = (
        f"it hung for {sweep.plan.timeout_s:g} s; --timeout allows more"
        if ended.status is None
        else f"its process {ended.problem() or 'ended'}"
    )
    if not doing or tuple(json.loads(doing)[:2]) in sweep.failed:
        raise InputError.at(Path(sweep.plan.file), None, f"{problem}:\n{processes.tail(log)}")
    number, impl, _ = json.loads(doing)
    sweep.failed[number, impl] = problem


def write(sweep: Sweep, stem: Path) -> dict[str, Path]:
    """A file for each subject, since a run has one."""
    by_subject = defaultdict(list)
    for row in sweep.rows:
        by_subject[row["subject"]].append(row)
    gpu, paths = sweep.machine.get("gpu", {}), {}
    for number, (subject, rows) in enumerate(by_subject.items()):
        head = {"subject": subject, "warnings": sweep.warnings() if not number else None, "timing": "benchmark"}
        head |= sweep.machine["versions"]
        parts = [toml_table(None, head), *([toml_table("gpu", gpu)] if gpu else [])]
        parts += [toml_table("m", _record(row, gpu, sweep.plan.warm)) for row in rows]
        paths[subject] = stem.with_name(f"{stem.name}{f'.{number + 1}' if number else ''}.toml")
        paths[subject].write_text("\n".join(parts), encoding="utf-8")
    return paths


def _record(row: Record, gpu: Record, is_warm: bool) -> Record:
    record = {
        key: round(value, 4) if key.endswith("_us") else value
        for key, value in row.items()
        if key not in ("subject", "unchecked")
    }
    if not math.isfinite(row["max_error"] or 0):
        record["max_error"] = None
    if "launches" not in row:
        return record | {"no_floor": ON_CPU}
    if "launch" in row:
        record["launch"] = row["launch"] | {key: gpu[key] for key in ("sms", "capability")}
    return record | {"hardware": gpu["name"], "regime": "warm L2" if is_warm else None}
