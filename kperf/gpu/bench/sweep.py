"""The process that `kperf bench` starts. It reports as it goes, so that a crash or a hang loses only one row."""

import json
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kperf.gpu.bench import loading, timing
from kperf.gpu.bench.checking import Checker, Verdict, seed
from kperf.gpu.bench.failures import log_and_describe
from kperf.gpu.bench.timing_analysis import Call, summarize
from kperf.gpu.bench.workloads import BUILD, Implementations, Workload

_LEFT_RUNNING = "it leaves work running on another stream"
_STATUS_BYTES = 1024  # the status is padded to one size, so that a single write replaces it
_AMD_CACHE_BYTES = 256 << 20  # AMD GPUs have an Infinity Cache of up to this size behind their L2


class Reporter:
    """Appends a line of JSON to the file `events` for each result, and keeps what runs now in the file `doing`."""

    def __init__(self, folder: Path) -> None:
        self.events = (folder / "events").open("a", encoding="utf-8", buffering=1)
        self.status_fd = os.open(folder / "doing", os.O_WRONLY | os.O_CREAT)
        self.workload = -1
        self.impl = BUILD
        self.announcements = 0

    def report(self, **event: Any) -> None:
        print(json.dumps(event), file=self.events)

    def announce(self, impl: str) -> None:
        self.impl = impl
        self.announcements += 1
        status = json.dumps([self.workload, impl, self.announcements])
        os.pwrite(self.status_fd, status.encode().ljust(_STATUS_BYTES), 0)


class _Sweep:
    def __init__(self, plan: dict[str, Any], reporter: Reporter) -> None:
        self.plan = plan
        self.reporter = reporter
        self.timer: timing.GpuTimer | None = None

    def rows(self, workload: Workload, failed: list[str]) -> Iterator[dict[str, Any]]:
        """Checks and times each implementation that has not failed, and yields its row."""
        self.failed = failed
        calls = self._build(workload, 0)
        reference = workload.reference_among(list(calls))
        subject = next((impl for impl in calls if impl != reference), reference)
        checker = Checker(calls, None if reference in failed else calls[reference], workload.tolerance)
        if self.plan["compile"]:
            torch.compiler.reset()
            calls[f"{reference}-compile"] = torch.compile(calls[reference], dynamic=False)
        calls = {impl: call for impl, call in calls.items() if impl not in failed}
        if not calls:
            return
        is_checked = reference in calls and self._run_reference(checker, reference)
        verdicts = self._check(checker, calls, reference, is_second=False) if is_checked else {}
        wrong = [impl for impl, verdict in verdicts.items() if verdict.problem]
        timings, peak_bytes = self._time(checker, calls, wrong)
        why_unchecked: str | None
        if is_checked:
            checker.change_inputs(self._build(workload, 1))
            has_changed = self._run_reference(checker, reference)
            why_unchecked = None if has_changed else "a cached output would pass, since the result did not change"
            correct_so_far = {impl: call for impl, call in calls.items() if impl not in wrong}
            verdicts |= self._check(checker, correct_so_far, reference, is_second=True)
        else:
            why_unchecked = "the reference failed" if reference in failed else "the reference returns no tensor"
        for impl in calls:
            problem, max_error = verdicts.get(impl, Verdict())
            if any(call.is_left_running for call in timings[impl]):
                problem = _LEFT_RUNNING
            yield {
                **workload.described(),
                "impl": impl,
                **summarize(timings[impl]),
                "correct": not problem if is_checked or problem else None,
                "max_error": max_error,
                "notes": problem,
                "peak_memory_bytes": peak_bytes.get(impl),
                "subject": subject,
                "unchecked": why_unchecked if impl != reference else None,
            }

    def _build(self, workload: Workload, random_seed: int) -> Implementations:
        self.reporter.announce(BUILD)
        seed(random_seed)
        return workload.build(self.reporter.announce, self.failed)

    def _run_reference(self, checker: Checker, reference: str) -> bool:
        self.reporter.announce(reference)
        return checker.run_reference()

    def _check(self, checker: Checker, calls: Implementations, reference: str, is_second: bool) -> dict[str, Verdict]:
        verdicts = {}
        for impl, call in calls.items():
            self.reporter.announce(impl)
            verdicts[impl] = Verdict() if impl == reference else checker.check(call, is_second)
        return verdicts

    def _time(
        self, checker: Checker, calls: Implementations, wrong: list[str]
    ) -> tuple[dict[str, list[Call]], dict[str, int]]:
        """Returns the timed calls of each implementation, and the peak memory that it allocates."""
        timings: dict[str, list[Call]] = {}
        peak_bytes = {}
        announce = self.reporter.announce
        tensors = checker.expected + checker.tensors
        on_gpu = any(tensor.is_cuda for tensor in tensors) if tensors else torch.cuda.is_initialized()
        # The wrong implementations are timed separately, because they may corrupt the inputs.
        for is_wrong in (False, True):
            group = {impl: call for impl, call in calls.items() if (impl in wrong) == is_wrong}
            checker.restore()
            for impl, call in group.items():
                announce(impl)
                if on_gpu:
                    peak_bytes[impl] = _peak_bytes(call)
                else:
                    call()
            if group and on_gpu:
                self.timer = self.timer or timing.GpuTimer(self.plan["warm"], _cache_bytes())
                timings |= self.timer.time(group, announce)
        has_gpu_time = {impl for impl, timed in timings.items() if all(call.time_us for call in timed)}
        if cpu_only := {impl: call for impl, call in calls.items() if impl not in has_gpu_time}:
            timings |= timing.time_on_cpu(cpu_only, announce)
        return timings, peak_bytes


def _peak_bytes(call: Any) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return int(torch.cuda.max_memory_allocated() - before)


def _cache_bytes() -> int:
    """Returns the size of the GPU's last-level cache."""
    return _AMD_CACHE_BYTES if torch.version.hip else int(torch.cuda.get_device_properties(None).L2_cache_size)


def _machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "hip": torch.version.hip}
    for package in ("torch", "triton", "cupy", "tilelang"):
        versions[package] = getattr(sys.modules.get(package), "__version__", None)
    machine: dict[str, Any] = {
        "versions": {f"{name}_version": str(version) for name, version in versions.items() if version}
    }
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(None)
        machine["gpu"] = {
            "name": gpu.name,
            "sms": gpu.multi_processor_count,
            "capability": f"{gpu.major}.{gpu.minor}",
            "memory_bytes": gpu.total_memory,
            "l2_bytes": gpu.L2_cache_size,
        }
    return machine


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan").read_text())
    reporter = Reporter(folder)
    try:
        workloads = loading.selected_workloads(plan)
        reporter.report(workloads=[workload.described() for workload in workloads])
    except Exception as error:
        reporter.report(refused=log_and_describe(error))
        return
    sweep = _Sweep(plan, reporter)
    for index in range(plan["first"], len(workloads)):
        reporter.workload = index
        failed = [impl for failed_index, impl in plan["failed"] if failed_index == index]
        while BUILD not in failed:
            try:
                reporter.report(rows=list(sweep.rows(workloads[index], failed)), **_machine())
                break
            except Exception as error:
                reporter.report(failed=[index, reporter.impl], problem=log_and_describe(error))
                failed.append(reporter.impl)
                if not _is_gpu_usable():
                    return
        reporter.report(done=index)


def _is_gpu_usable() -> bool:
    """Returns False after a sticky error, such as an illegal address, from which only a new process recovers."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # a thread that an implementation left behind must not keep the process alive
