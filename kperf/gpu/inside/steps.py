"""Finds the program's steps, and times or traces some of them.

A step ends at the first optimizer's step. A program without one ends a step at the call of its outermost module.
"""

import atexit
import functools
import os
import random
import re
import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import imports, numerics
from .remedies import Call, Changes
from .report import Report

WARM_UP, TRACED = 4, 4
FEWEST_STEPS = WARM_UP + TRACED
BLOCKS, _BLOCK_STEPS, _BLOCK_S = 3, 4, 0.3  # a block has a multiple of four steps, for what comes every few steps
_SETTLED = 3  # calls of one module, after which it is the one that steps


def _tracer_seconds() -> float:
    """Returns the CPU time so far of the sandbox's tracer, which each file operation waits for; 0 without one."""
    with suppress(OSError):
        if tracer := re.search(r"TracerPid:\s*([1-9]\d*)", Path("/proc/self/status").read_text()):
            user_ticks, system_ticks = Path(f"/proc/{tracer[1]}/stat").read_text().rpartition(")")[2].split()[11:13]
            return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
    return 0


class Watcher:
    def __init__(self, torch: Any, plan: dict[str, Any], changes: Changes, report: Report) -> None:
        self.torch, self.changes, self.report, self.peak = torch, changes, report, 0
        self.is_timed, self.is_traced = ("time" in plan["tasks"]), ("trace" in plan["tasks"])
        self.adopted: set[int] = set()  # modules, and those within them
        self.calls: Counter[int] = Counter()
        self.stepper: Any = None
        self.has_optimizer = False
        self.is_exiting = False
        self.weights: list[Any] = []
        self._restart()
        self._seed()
        self.module_call = torch.nn.Module.__call__
        torch.nn.Module.__call__ = self.finder = self._finding()
        imports.wrap(torch.optim.Optimizer, "__init__", self._optimizer_built)
        hooked = torch.optim.Optimizer.profile_hook_step
        torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: self._stepping(hooked(step)))
        atexit.register(self._ended_early)

    def _restart(self) -> None:
        self.report.facts.update(steps=0, blocks_us=[], is_done=False)
        self.numerics: dict[str, Any] = {}
        self.sampled_in: dict[str, int] = {}  # the last step of each sample
        self.timed = self.said = self.began = self.last = 0.0
        self.profiler: Any = None

    def _seed(self) -> None:
        """So that all arms start from the same weights and data. The program's own seeds come later, and hold."""
        seed = int(os.environ.get("RANK", "0"))
        random.seed(seed)
        self.torch.default_generator.manual_seed(seed)
        self.torch.cuda.manual_seed_all(seed)
        imports.after("numpy.random", lambda module: module.seed(seed))

    def _finding(self) -> Call:
        """Stands in for every module's call until the steps are known. Calls within a call do not pass through it."""

        def call(module: Any, *arguments: Any, **options: Any) -> Any:
            is_main = not self._is_recording_graph() and threading.current_thread() is threading.main_thread()
            if not is_main or not self.report.is_own:
                return self.module_call(module, *arguments, **options)
            self.torch.nn.Module.__call__ = self.module_call
            try:
                if id(module) not in self.adopted and self._has_weights(module):
                    self._adopt(module)
                return self.module_call(module, *arguments, **options)
            finally:
                if self.report.facts["steps"] < 2:
                    self.torch.nn.Module.__call__ = self.finder

        return call

    def _is_recording_graph(self) -> bool:
        """kperf's own work must not end up in the graph of torch.compile, torch.export or torch.jit.trace."""
        return bool(self.torch.compiler.is_compiling() or self.torch.jit.is_tracing())

    def _has_weights(self, module: Any) -> bool:
        """A lazy module gets them in its first call, and one on the meta device has none."""
        weights = list(module.parameters())
        return not any(map(self.torch.nn.parameter.is_lazy, weights)) and not all(each.is_meta for each in weights)

    def _adopt(self, module: Any) -> None:
        self.adopted.update(map(id, module.modules()))
        self.report.site("model")
        changed = self.changes.model(module, module._compiled_call_impl or module._call_impl)

        def call(*arguments: Any, **options: Any) -> Any:
            if self._is_recording_graph():
                return module._call_impl(*arguments, **options)
            is_due = self._is_due("outputs") and (self.torch.is_grad_enabled() or not self.has_optimizer)
            result = self._sampled(changed, arguments, options) if is_due else changed(*arguments, **options)
            if not self.has_optimizer and self.report.is_own:
                self.calls[id(module)] += 1
                self.stepper = module if self.stepper is None and self.calls[id(module)] == _SETTLED else self.stepper
                if module is self.stepper:
                    self._step_ended()
            return result

        module._compiled_call_impl = call  # as `Module.compile` does, so it is neither copied nor saved

    def _is_due(self, name: str) -> bool:
        """Once a step. The second step's outputs show what a change of the optimizer does."""
        steps: int = self.report.facts["steps"]
        return steps < (2 if name == "outputs" else 1) and self.sampled_in.get(name) != steps

    def _keep(self, name: str, tensors: Iterable[Any]) -> None:
        self.sampled_in[name] = self.report.facts["steps"]
        self.numerics.setdefault(name, []).extend(numerics.sample(self.torch, tensors))

    def _sampled(self, call: Call, arguments: Any, options: Any) -> Any:
        torch = self.torch

        def random_state() -> list[Any]:
            return [each.get_rng_state().tolist() for each in (torch, *[torch.cuda] * torch.cuda.is_initialized())]

        self._keep("inputs", numerics.tensors_in(torch, (arguments, options)))
        before, result = random_state(), call(*arguments, **options)
        self._keep("outputs", (each for each in numerics.tensors_in(torch, result) if each.is_floating_point()))
        self.numerics["is_random"] = before != random_state()
        return result

    def _optimizer_built(self, original: Call, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        self.report.site("optimizer")
        if not self.has_optimizer and not self.report.facts["is_done"] and self.profiler is None:
            self.has_optimizer, self.stepper = True, None
            self._restart()
            self.torch.nn.Module.__call__ = self.finder

    def _stepping(self, step: Call) -> Call:
        changed: dict[int, Call] = {}

        @self.torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        @functools.wraps(step)
        def stepping(optimizer: Any, *arguments: Any, **options: Any) -> Any:
            if id(optimizer) not in changed:
                changed[id(optimizer)] = self.changes.optimizer(optimizer, step)
                self.stepper = self.stepper or (optimizer, stepping)
            result = changed[id(optimizer)](optimizer, *arguments, **options)
            # A subclass's step may call its parent's, which is wrapped too.
            if self.stepper == (optimizer, stepping) and self.report.is_own:
                ended(optimizer)
            return result

        ended = self.torch.compiler.disable(self._optimizer_stepped)
        return stepping  # type: ignore[no-any-return]

    def _optimizer_stepped(self, optimizer: Any) -> None:
        if self._is_due("gradients"):
            self.weights = [each for group in optimizer.param_groups for each in group["params"]]
            self._keep("gradients", (each.grad for each in self.weights if each.grad is not None))
        self._step_ended()

    def _now(self) -> float:
        if self.torch.cuda.is_initialized():
            self.torch.cuda.synchronize()
        return time.perf_counter()

    def _step_ended(self) -> None:
        facts = self.report.facts
        if facts["is_done"]:  # other ranks may need this one, so it goes on until the runner ends them all
            return
        facts["steps"] += 1
        if facts["steps"] == 2:
            self.torch.nn.Module.__call__ = self.module_call
        if self.profiler:
            self.profiler.step()
        elif self.began:
            self._timed()
        # Without timing, the last step of the warm-up is the profiler's own.
        elif facts["steps"] >= (WARM_UP + self.changes.prefetched if self.is_timed else WARM_UP - 1):
            self._begin()
        if time.perf_counter() > self.said + 2 and not self.profiler:
            self.said = time.perf_counter()
            self.report.write()

    def _begin(self) -> None:
        if self.torch.cuda.is_initialized():
            self.torch.cuda.reset_peak_memory_stats()
        self.tracer_began_s = _tracer_seconds()
        self.began = self.first_block_began = self._now()
        if not self.is_timed:
            self._trace()

    def _timed(self) -> None:
        """The GPU is waited for only between blocks, so the host runs ahead of it as it always does."""
        self.timed, self.last = self.timed + 1, time.perf_counter()
        if self.timed % _BLOCK_STEPS == 0 and self.last > self.began + _BLOCK_S:
            now = self._now()
            self.report.facts["blocks_us"].append(1e6 * (now - self.began) / self.timed)
            self.timed, self.began = 0, now
            if len(self.report.facts["blocks_us"]) == BLOCKS:
                tracer_s = _tracer_seconds() - self.tracer_began_s
                self.report.facts["tracer_share"] = tracer_s / (now - self.first_block_began)
                (self._trace if self.is_traced else self._finish)()

    def _trace(self) -> None:
        """It comes after the timing, since a profiler leaves a process slower."""

        def export(profiler: Any) -> None:
            if not self.is_exiting:  # its last step would be the program's shutdown
                profiler.export_chrome_trace(str(self.report.path("json")))
                self._finish()

        self.peak = self._peak()
        self.profiler = self.torch.profiler.profile(
            record_shapes=True,
            with_stack=not self.torch.is_anomaly_enabled(),  # whose tracebacks would make millions of frames
            schedule=self.torch.profiler.schedule(wait=0, warmup=1, active=TRACED, repeat=1),
            on_trace_ready=export,
        )
        if blocks := self.report.facts["blocks_us"]:
            self.profiler.preset_metadata_json("kperfTimedStepNs", str(round(1e3 * sorted(blocks)[BLOCKS // 2])))
        self.profiler.start()

    def _ended_early(self) -> None:
        """A short program is timed on the steps that it has."""
        facts = self.report.facts
        if self.report.is_own and facts["steps"] and not facts["is_done"]:
            self.is_exiting = True
            if self.profiler:
                self.profiler.stop()  # or it would crash the interpreter's shutdown
            if self.timed >= _BLOCK_STEPS:
                facts["blocks_us"].append(1e6 * (self.last - self.began) / self.timed)
            if facts["blocks_us"] and not hasattr(sys, "last_value"):
                self._finish()
            self.report.write()

    def _peak(self) -> int:
        if self.torch.cuda.is_initialized():
            return int(self.torch.cuda.max_memory_allocated())
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _finish(self) -> None:
        self.changes.verify()
        self.numerics["weights"] = numerics.sample(self.torch, self.weights)
        peak, has_gpu = self.peak or self._peak(), self.torch.cuda.is_initialized()
        self.report.write(is_done=True, peak_memory_bytes=peak, has_gpu=has_gpu, numerics=self.numerics)
