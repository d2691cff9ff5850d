"""Runs an unmodified PyTorch program for a few steps, with kperf.gpu.inside in each of its Python processes."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kperf.errors import KperfError
from kperf.gpu import inside
from kperf.gpu.inside.steps import FEWEST_STEPS, WARM_UP_STEPS
from kperf.records.names import natural
from kperf.redaction import redact, secret_values
from kperf.runner import processes
from kperf.runner.processes import Ended
from kperf.runner.sandbox.session import Sandbox
from kperf.runner.sandbox.spec import Tier

_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys
import kperf_inside
kperf_inside.start()
others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if original := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    original.loader.exec_module(importlib.util.module_from_spec(original))
"""
_PTH_FILE = "import sys; sys.path.append({packages!r}); import kperf_inside; kperf_inside.start()\n"
_TORCH_LIBRARY = "/torch/lib/libtorch_python"
_CHECK_EVERY_S = 0.2
_CRASHED = "crashed"
_NOTABLE_TRACER_SHARE = 0.05  # of the step


class Outcome(NamedTuple):
    ended: Ended
    facts: dict[str, Any]  # as the first rank reports them
    problem: str | None = None
    traces: Sequence[Path] = ()

    @property
    def step_us(self) -> float:
        return float(self.facts["step_us"])

    def overhead_warning(self) -> str | None:
        """Returns a sentence if the Landlock sandbox slowed the timed steps enough to mislead."""
        share = self.facts.get("tracer_share", 0)
        if share < _NOTABLE_TRACER_SHARE:
            return None
        return (
            f"The program opens many files, and the Landlock sandbox was busy with them for {100 * share:.0f} % of the "
            "time. Without it, the step and its data loading may be that much faster. Overlay mounts, which need user "
            "namespaces, do not have this cost."
        )


class _MissedProcess(Exception):
    """A process has loaded PyTorch without kperf inside, since its PYTHONPATH was reset or ignored."""

    def __init__(self, command: str, site_packages: str) -> None:
        self.command = command
        self.site_packages = site_packages


@dataclass
class Program:
    command: Sequence[str]
    sandbox: Sandbox
    timeout_s: float  # the longest time with no step
    known: Mapping[str, Any] = field(default_factory=dict)  # each remedy's figures, from the unmodified program

    def run(
        self,
        out: Path,
        log: Path,
        remedies: Sequence[str],
        tasks: Sequence[str],
        is_over: Callable[[], bool] = lambda: False,
    ) -> Outcome:
        """Runs one trial, and leaves its traces in `out`. `is_over` may stop it until it has warmed up.

        The tasks are `time` and `trace`, or `check`, which samples the results of two steps with dropout turned off.
        """
        packages = self.sandbox.disk.shared / "site-packages"  # the name keeps kperf's frames out of the user's lines
        reports = self.sandbox.disk.shared / "reports"
        while True:
            _install(packages, reports, {"remedies": list(remedies), "tasks": tasks, "known": self.known})
            watch = _Watch(reports, self.timeout_s, is_over)
            try:
                ended = self.sandbox.run(self.command, log, self._environment(packages), watch.should_stop)
                break
            except _MissedProcess as missed:
                self._add_pth_file(missed, packages)
        process_reports = _reports(reports)
        if not _is_done(process_reports):
            facts = process_reports[0] if process_reports else {}
            has_raised = self._log_traceback(reports / inside.TRACEBACK, log)
            return Outcome(ended, facts, watch.problem or _problem(ended, log, facts.get("steps", 0), has_raised))
        names = sorted((path.name for path in reports.glob("*.json")), key=natural)
        traces = [Path(shutil.move(reports / name, out)) for name in names]
        return Outcome(
            ended._replace(status=0), next(report for report in process_reports if report["is_done"]), traces=traces
        )

    def timed_and_traced(
        self, out: Path, log: Path, remedies: Sequence[str] = (), is_over: Callable[[], bool] = lambda: False
    ) -> Outcome:
        """A program with too few steps for both runs a second time, for the trace."""
        outcome = self.run(out, log, remedies, ["time", "trace"], is_over)
        if outcome.problem or outcome.traces:
            return outcome
        traced = self.run(out, log, remedies, ["trace"], is_over)
        return traced if traced.problem else outcome._replace(traces=traced.traces)

    def first_run(self, out: Path, log: Path, notify: Callable[[str], None]) -> Outcome:
        """Times and traces the program as it is written, or raises KperfError."""
        outcome = self.timed_and_traced(out, log)
        # An overlay is not quite a file system: in a user namespace it cannot rename a folder, or copy a colleague's.
        has_crashed = outcome.problem and outcome.problem.startswith(_CRASHED)
        if has_crashed and self.sandbox.tier is Tier.OVERLAY and self.sandbox.use_next_tier():
            notify(f"The program crashed. In case the overlay mounts caused that, kperf tries {self.sandbox.tier}.")
            outcome = self.timed_and_traced(out, log)
        return required(outcome, log)

    def capture(self, out: Path, notify: Callable[[str], None]) -> Sequence[Path]:
        """Returns a trace for each rank."""
        out.mkdir()
        outcome = self.first_run(out, out.with_suffix(".log"), notify)
        if warning := outcome.overhead_warning():
            notify(f"warning: {warning}")
        if not outcome.facts["has_gpu"]:
            raise KperfError(f"the program uses no GPU, so there are no findings; its trace is {outcome.traces[0]}")
        return outcome.traces

    def _environment(self, packages: Path) -> dict[str, str]:
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, (str(packages), os.environ.get("PYTHONPATH"))))}
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):  # as in many containers, where each trial would compile PyTorch
            bytecode = self.sandbox.disk.shared / "bytecode"
            variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
        return variables

    def _log_traceback(self, traceback: Path, log: Path) -> bool:
        """Appends the program's exception to the log unless the log ends with it. Returns whether there was one."""
        if not traceback.exists():
            return False
        text = redact(traceback.read_text(errors="replace"), secret_values(self.command, os.environ))
        if text.strip().rpartition("\n")[2][-200:] not in processes.tail(log):
            with log.open("a", encoding="utf-8") as file:
                file.write(text)
        return True

    def _add_pth_file(self, missed: _MissedProcess, packages: Path) -> None:
        """Python runs a .pth file whatever its PYTHONPATH is. This one exists only inside the sandbox."""
        path = f"{missed.site_packages}/kperf_inside.pth"
        if path in self.sandbox.extra_files or self.sandbox.tier is Tier.NONE:
            raise KperfError(
                f"kperf cannot get inside `{missed.command}`, and has stopped it. It needs Python 3.10 or later, "
                "without -I, -E or -S, and with the PYTHONPATH that kperf sets"
            ) from None
        self.sandbox.extra_files[path] = _PTH_FILE.format(packages=str(packages)).encode()


def _install(packages: Path, reports: Path, plan: dict[str, Any]) -> None:
    """Writes what one trial's processes import, and empties the folder that they report to."""
    package = packages / "kperf_inside"
    if not package.exists():
        shutil.copytree(Path(inside.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        (packages / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir()
    (package / inside.PLAN).write_text(json.dumps({"out": str(reports), **plan}))


@dataclass
class _Watch:
    """Decides when a running trial ends."""

    reports: Path
    timeout_s: float
    is_over: Callable[[], bool]
    problem: str | None = None
    steps: int = 0
    last_step_s: float = 0
    last_check_s: float = 0

    def should_stop(self, seconds: float) -> bool:
        process_reports = _reports(self.reports)
        steps = sum(report["steps"] for report in process_reports)
        if steps != self.steps:
            self.steps = steps
            self.last_step_s = seconds
        if not steps and seconds > self.last_check_s + _CHECK_EVERY_S:
            self.last_check_s = seconds
            self._check_processes()
        if seconds > self.last_step_s + self.timeout_s:
            self.problem = f"{'hung' if steps else 'took no step'} for {self.timeout_s:g} s"
        elif steps <= WARM_UP_STEPS and self.is_over():  # after the warm-up, the result is seconds away
            self.problem = "was stopped, since the budget is spent"
        return bool(self.problem) or _is_done(process_reports)

    def _check_processes(self) -> None:
        for process in psutil.Process().children(recursive=True):
            marker = self.reports / f"{process.pid}.{inside.STARTED}"
            with suppress(psutil.Error):
                # Until it has started its original program, a child looks like its parent.
                if marker.exists() or process.cmdline() == psutil.Process(process.ppid()).cmdline():
                    continue
                library = next((mapped.path for mapped in process.memory_maps() if _TORCH_LIBRARY in mapped.path), None)
                if library and not marker.exists():
                    raise _MissedProcess(" ".join(process.cmdline()), library.partition(_TORCH_LIBRARY)[0])


def _reports(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.report"))]


def _is_done(reports: list[dict[str, Any]]) -> bool:
    done = [report for report in reports if report["is_done"]]
    return bool(done) and len(done) >= done[0]["ranks"]


def _problem(ended: Ended, log: Path, steps: int, has_raised: bool) -> str:
    if not ended.problem() and not has_raised:
        return f"ended after only {steps} steps, and kperf needs {FEWEST_STEPS}" if steps else "ended without a step"
    tail = processes.tail(log)
    if "out of memory" in tail.lower():
        return "ran out of memory"
    errors = [line for line in tail.splitlines() if "Error" in line or "Exception" in line] or tail.splitlines()
    return f"{_CRASHED}: it {ended.problem() or 'raised an exception'}: {errors[-1].strip()[:200]}"


def required(outcome: Outcome, log: Path) -> Outcome:
    """Returns the outcome, or raises KperfError with the end of the log if it has a problem."""
    if not outcome.problem:
        return outcome
    hint = ""
    if "step" in outcome.problem and not outcome.problem.startswith(_CRASHED):
        hint = " A step is an optimizer's step, or else a call of a torch.nn.Module."
        hint += " --timeout allows more time." if outcome.ended.status is None else ""
    raise KperfError(f"the program {outcome.problem}.{hint} Its output ends:\n{processes.tail(log)}")
