"""Runs an untouched PyTorch program for a few steps, with kperf.gpu.inside in each of its Python processes."""

import getpass
import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kperf.errors import KperfError
from kperf.gpu import inside
from kperf.gpu.inside import files
from kperf.records.names import natural
from kperf.runner import processes
from kperf.runner.processes import Ended

NOTICE = (
    "The program really runs, a few steps at a time. Its files go to a scratch folder, and trackers are off.",
    "kperf cannot guard what it sends over the network, or what a shell command or a library's own C code writes.",
)
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys
import kperf_inside
kperf_inside.start()
others = [each for each in sys.path if each != os.path.dirname(__file__)]
if own := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    own.loader.exec_module(importlib.util.module_from_spec(own))
"""
# A wrapper may set PYTHONPATH anew before it calls one of these.
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate")
_LAUNCHER = """\
#!/bin/sh
here=$(dirname "$0")
PATH=$(printf %s "$PATH" | tr : '\\n' | grep -vxF "$here" | paste -sd: -)
PYTHONPATH="$here/../site-packages${PYTHONPATH:+:$PYTHONPATH}" exec "$(basename "$0")" "$@"
"""


class Outcome(NamedTuple):
    ended: Ended
    facts: dict[str, Any]  # as the first rank reports them
    problem: str | None = None
    traces: Sequence[Path] = ()

    @property
    def step_us(self) -> float:
        return float(statistics.median(self.facts["blocks_us"]))


def _reports(out: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(out.glob("*.report"))]


def _environment(scratch: Path, out: Path, remedies: Sequence[str], tasks: Sequence[str]) -> dict[str, str]:
    packages, launchers, temporary = (scratch / name for name in ("site-packages", "bin", "tmp"))
    shutil.copytree(
        Path(inside.__file__).parent, packages / "kperf_inside", ignore=shutil.ignore_patterns("__pycache__")
    )
    (packages / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    for folder in (launchers, temporary):
        folder.mkdir()
    for name in filter(shutil.which, _LAUNCHERS):
        (launchers / name).write_text(_LAUNCHER)
        (launchers / name).chmod(0o700)
    plan = {"out": str(out), "scratch": str(scratch), "remedies": list(remedies), "tasks": tasks, "runner": os.getpid()}
    (scratch / "plan").write_text(json.dumps(plan))
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
    return {
        inside.PLAN: str(scratch / "plan"),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(packages), os.environ.get("PYTHONPATH")))),
        "PATH": os.pathsep.join((str(launchers), os.environ.get("PATH", os.defpath))),
        **{"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": compiled},
    }


@contextmanager
def shared_bytecode() -> Iterator[dict[str, str]]:
    """Variables for a series of runs. Many containers keep no bytecode, so each process compiles PyTorch anew."""
    with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
        is_off = os.environ.get("PYTHONDONTWRITEBYTECODE")
        yield {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder} if is_off else {}


def _unguarded(scratch: Path) -> str | None:
    """The command of a process that has loaded PyTorch without kperf inside."""
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # Until it has started its own program, a child looks like its parent.
            is_new = each.cmdline() != psutil.Process(each.ppid()).cmdline()
            is_guarded = (scratch / f"{each.pid}.guarded").exists
            if (
                is_new
                and not is_guarded()
                and any("libtorch_python" in own.path for own in each.memory_maps())
                and not is_guarded()
            ):
                return " ".join(each.cmdline())
    return None


def run(
    command: Sequence[str],
    out: Path,
    log: Path,
    remedies: Sequence[str],
    tasks: Sequence[str],
    timeout_s: float,
    is_over: Callable[[], bool] = bool,
    variables: Mapping[str, str] = {},
) -> Outcome:
    """The tasks are `time` and `trace`. `timeout_s` is the longest time with no step, and `is_over` may stop it."""
    with tempfile.TemporaryDirectory(prefix="kperf-") as name:
        scratch, steps, since_s, checked_s, stopped = Path(name).resolve(), 0, 0.0, 0.0, ""

        def should_stop(seconds: float) -> bool:
            nonlocal steps, since_s, checked_s, stopped
            reports = _reports(out)
            if (now := sum(each["steps"] for each in reports)) != steps:
                steps, since_s = now, seconds
            if not steps and seconds > checked_s + 0.2:
                checked_s = seconds
                if other := _unguarded(scratch):
                    raise KperfError(
                        f"kperf cannot get inside `{other}`, and has stopped it. It needs Python 3.10 or later, "
                        "without -I, -E or -S, and with the PYTHONPATH that kperf sets"
                    )
            if seconds > since_s + timeout_s:
                stopped = f"{'hung' if steps else 'took no step'} for {timeout_s:g} s"
            elif is_over():
                stopped = "was stopped, since the budget is spent"
            return bool(stopped) or _is_done(reports)

        try:
            environment = {**variables, **_environment(scratch, out, remedies, tasks)}
            ended = processes.run(command, log, environment, should_stop=should_stop)
        finally:
            _remove_made_folders(scratch)
    reports = _reports(out)
    done = [each for each in reports if each["is_done"]]
    if _is_done(reports):
        return Outcome(
            ended._replace(status=0), done[0], traces=sorted(out.glob("*.json"), key=lambda path: natural(path.name))
        )
    facts = reports[0] if reports else {}
    return Outcome(ended, facts, stopped or _problem(ended, log, facts.get("steps", 0)))


def _is_done(reports: list[dict[str, Any]]) -> bool:
    done = [each for each in reports if each["is_done"]]
    return bool(done) and len(done) >= done[0]["ranks"]


def _problem(ended: Ended, log: Path, steps: int) -> str:
    if not ended.problem():
        return f"ended after only {steps} steps" if steps else "ended without a step"
    tail = processes.tail(log)
    if "out of memory" in tail.lower():
        return "ran out of memory"
    errors = [line for line in tail.splitlines() if "Error" in line or "Exception" in line] or tail.splitlines()
    return f"crashed: it {ended.problem()}: {errors[-1].strip()[:200]}"


def _remove_made_folders(scratch: Path) -> None:
    with suppress(FileNotFoundError):
        for name in sorted((scratch / files.MADE).read_text().splitlines(), reverse=True):
            with suppress(OSError):
                Path(name).rmdir()


def required(outcome: Outcome, log: Path) -> Outcome:
    """Of the program as it is written."""
    if outcome.problem:
        hint = (
            " A step is an optimizer's step, or else a call of a torch.nn.Module; --timeout allows more time."
            if "step" in outcome.problem
            else ""
        )
        raise KperfError(f"the program {outcome.problem}.{hint} Its output ends:\n{processes.tail(log)}")
    return outcome


def timed_and_traced(command: Sequence[str], out: Path, log: Path, remedies: Sequence[str], *rest: Any) -> Outcome:
    """A program with too few steps for both runs a second time, for the trace."""
    outcome = run(command, out, log, remedies, ["time", "trace"], *rest)
    if outcome.problem or outcome.traces:
        return outcome
    (again := out / "traced").mkdir()
    traced = run(command, again, log, remedies, ["trace"], *rest)
    return traced if traced.problem else outcome._replace(traces=traced.traces)


def capture(command: Sequence[str], out: Path, timeout_s: float) -> Sequence[Path]:
    """A trace for each rank."""
    out.mkdir()
    outcome = required(timed_and_traced(command, out, log := out.with_suffix(".log"), (), timeout_s), log)
    if not outcome.facts["has_gpu"]:
        raise KperfError(f"the program uses no GPU, so there are no findings; its trace is {outcome.traces[0]}")
    return outcome.traces
