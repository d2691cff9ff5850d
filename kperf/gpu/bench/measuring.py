"""Checks and times the implementations of one workload, and makes their rows."""

import functools
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from kperf.errors import KperfError
from kperf.gpu.bench import timing
from kperf.gpu.bench.checking import draws
from kperf.gpu.bench.checking.checker import Checker
from kperf.gpu.bench.checking.tampering import Guard
from kperf.gpu.bench.dispatch import OpMode
from kperf.gpu.bench.reference_work import work_of
from kperf.gpu.bench.timing_analysis import Call, calls_by_implementation, summarize
from kperf.gpu.bench.workloads import BUILD, OPTIONAL, Announce, Implementations, Workload
from kperf.records import shapes

Row = dict[str, Any]

_LEFT_RUNNING = "it leaves work running on another stream or thread"
# The host limits a call if the wall time exceeds the GPU's by the GPU's time, and by more than a few launches take.
_LAUNCH_ALLOWANCE_US = 150


@functools.cache
def _cache() -> timing.Cache:
    return timing.Cache()


class Measurement:
    def __init__(
        self, workload: Workload, plan: dict[str, Any], failed: list[str], announce: Announce, guard: Guard
    ) -> None:
        self.workload = workload
        self.plan = plan
        self.failed = failed
        self.guard = guard
        self._tell_runner = announce
        self._running = BUILD
        self._tampered: dict[str, str] = {}
        self._peak_bytes: dict[str, int] = {}
        self.reference = ""
        self.subject = ""

    def announce(self, name: str) -> None:
        """Says whose code runs next, after undoing what the previous code has replaced."""
        if self._running in (BUILD, self.reference) or self._running.startswith(OPTIONAL):
            self.guard.accept_operators()
            if replaced := self.guard.undo():
                raise KperfError(f"the benchmark replaces {replaced}, so its times cannot be trusted")
        elif replaced := self.guard.undo():
            self._tampered.setdefault(self._running, f"it replaces {replaced}")
        self._running = name
        self._tell_runner(name)

    def build(self, mode: OpMode | None = None, stage: str = BUILD) -> Implementations:
        """Returns the implementations that have not failed."""
        self.announce(stage)
        if mode or not self.reference:
            draws.seed(0)
        with mode.active() if mode else nullcontext():
            calls = self.workload.build(lambda name: self.announce(name or stage), self.failed)
        self.reference = self.reference or self.workload.reference_among(list(calls))
        self.subject = self.subject or next((name for name in calls if name != self.reference), self.reference)
        if self.plan["compile"] and self.reference in calls:
            calls[f"{self.reference}-compile"] = torch.compile(calls[self.reference], dynamic=False)
        return {name: call for name, call in calls.items() if name not in self.failed}

    def rows(self) -> Iterator[Row]:
        if self.plan["compile"]:
            torch.compiler.reset()
        if not (calls := self.build()):
            return
        checker = Checker(self.workload, calls, self.reference, self.build, self.announce, self.failed)
        del calls
        checker.check_first(self._measure_memory)
        work = self._work(checker) if checker.has_reference else {}
        checker.check_variations()
        wall, timed = self._time(checker)
        self.announce(BUILD)
        for name, verdict in checker.finish().items():
            is_left_running = any(call.is_left_running for call in timed[name])
            problem = self._tampered.get(name) or (_LEFT_RUNNING if is_left_running else verdict.problem)
            unchecked = None if problem else verdict.unchecked
            times = summarize(timed[name])
            yield {
                **self.workload.described(),
                "impl": name,
                **times,
                **work,
                **(_host_times(wall, name, times["time_us"]) if "launches" in times else {}),
                "correct": None if unchecked else not problem,
                "max_error": verdict.error,
                "notes": problem,
                "peak_memory_bytes": self._peak_bytes.get(name),
                "subject": self.subject,
                "unchecked": unchecked,
                "warning": None if problem else verdict.warning,
            }

    def _work(self, checker: Checker) -> Row:
        """Returns the keys from which the floor is computed. A declared op takes precedence over the reference."""
        if "op" in shapes.parse(self.workload.described()["shape"]):
            return {"written_bytes": checker.written_bytes}
        work = {"no_floor": "the reference cannot run under a dispatch mode; declare its op"}

        def derive(name: str, call: Callable[[], Any]) -> None:
            nonlocal work
            work = work_of(call, self.plan.get("ops"))

        checker.run_optional(f"{OPTIONAL}the floor", derive)
        return work

    def _measure_memory(self, name: str, call: Callable[[], Any]) -> Any:
        if not torch.cuda.is_initialized():
            return call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        returned = call()
        self._peak_bytes[name] = int(torch.cuda.max_memory_allocated() - before)
        return returned

    def _time(self, checker: Checker) -> tuple[timing.WallTimer, dict[str, list[Call]]]:
        """Returns the wall times, and the timed calls of each implementation."""

        def prepare_gpu(name: str) -> None:
            reach = checker.state.reach
            _cache().fill_with(map(reach.tensors.get, reach.tensors_of(name)) if self.plan["warm"] else ())

        is_on_gpu = checker.is_on_gpu or (torch.cuda.is_initialized() and not checker.state.reach.tensors)
        wall = timing.WallTimer(prepare_gpu if is_on_gpu else None, checker.rehearse)
        for _ in timing.WALL_ROUNDS if is_on_gpu else timing.TIMED_ROUNDS:
            checker.run_round(wall.measure)
        timed = {name: list(map(Call, times_us)) for name, times_us in wall.host_us.items()}
        if is_on_gpu:
            timer = timing.GpuTimer(prepare_gpu, wall.median_host_us())
            with timer.profiling():
                for _ in timing.TIMED_ROUNDS:
                    checker.run_round(timer.measure)
            on_gpu = calls_by_implementation(timer.recording())
            timed |= {name: calls for name, calls in on_gpu.items() if all(call.time_us for call in calls)}
        return wall, timed


def _host_times(wall: timing.WallTimer, name: str, gpu_us: float) -> Row:
    wall_us = statistics.median(wall.wall_us[name])
    idle_us = statistics.median_low(wall.wall_us[name]) - gpu_us
    return {
        "wall_us": wall_us,
        "host_us": statistics.median(wall.host_us[name]),
        "host_limited": idle_us > max(gpu_us, _LAUNCH_ALLOWANCE_US),
    }
