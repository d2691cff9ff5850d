"""Finds the program's steps, and times, traces or checks some of them.

A step ends when the first optimizer steps. Without an optimizer, it ends at each token of Transformers' `generate`, or
else when the outermost module returns.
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
from .loaders import worker_limit
from .remedies import DISCOVERY_STEPS, GENERATION, Call, Patcher
from .report import Report
from .timing import BlockTimer

WARM_UP_STEPS = 4
TRACED_STEPS = 4
FEWEST_STEPS = WARM_UP_STEPS + TRACED_STEPS
_MAX_TRACED_STEPS = 8
_MAX_TRACED_PERIOD = 32  # steps
_NOTABLE_LOADER_SHARE = 0.05  # of the step
_MAX_FIRST_REQUEST_S = 20  # a longer first request is timed, since there may be no second
_CALLS_TO_DEFINE_STEP = 3  # without an optimizer, the first module that is called this often defines the step
_SAMPLED_OUTPUT_STEPS = 2  # the second step's outputs show the effect of a changed optimizer
_REPORT_EVERY_S = 2


def _tracer_seconds() -> float:
    """Returns the CPU time so far of the sandbox's tracer, which each file operation waits for; 0 without one."""
    with suppress(OSError):
        if tracer := re.search(r"TracerPid:\s*([1-9]\d*)", Path("/proc/self/status").read_text()):
            user_ticks, system_ticks = Path(f"/proc/{tracer[1]}/stat").read_text().rpartition(")")[2].split()[11:13]
            return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
    return 0


class StepWatcher:
    def __init__(self, torch: Any, plan: dict[str, Any], patcher: Patcher, report: Report) -> None:
        self.torch = torch
        self.patcher = patcher
        self.report = report
        self.tasks: list[str] = plan["tasks"]
        self.backward_passes = 0
        self.stepped_after: int | None = None  # the number of backward passes when the last step ended
        self.is_first_request = True
        self.peak_bytes = 0  # as it was before the profiler started
        self.patched_modules: set[int] = set()  # the ids of the patched modules and of their submodules
        self.call_counts: Counter[int] = Counter()
        self.step_source: Any = None  # the module, or the optimizer and its step function, whose call ends a step
        self.has_optimizer = False
        self.is_exiting = False
        self.weights: list[Any] = []
        self._restart()
        self._seed()
        self.original_module_call = torch.nn.Module.__call__
        torch.nn.Module.__call__ = self.module_finder = self._make_module_finder()
        imports.wrap(torch.optim.Optimizer, "__init__", self._create_optimizer)
        hooked = torch.optim.Optimizer.profile_hook_step
        torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: self._wrap_step(hooked(step)))
        for name in ("backward", "grad"):
            imports.wrap(torch.autograd, name, self._backward)
        imports.after(GENERATION, self._patch_generation)
        if "check" in self.tasks:
            numerics.remove_dropout(torch)
        atexit.register(self._on_exit)

    def _restart(self) -> None:
        self.report.facts.update(steps=0, step_us=None, is_done=False)
        self.numerics: dict[str, Any] = {}
        self.sampled_in: dict[str, int] = {}  # the step in which each kind of sample was last taken
        self.warm_up_from = 0  # a number of steps
        self.timer: BlockTimer | None = None
        self.last_report_s = 0.0
        self.profiler: Any = None

    def _seed(self) -> None:
        """Gives all arms the same weights and data. The program's own seeds are set later, and take precedence."""
        seed = int(os.environ.get("RANK", "0"))
        random.seed(seed)
        self.torch.default_generator.manual_seed(seed)
        self.torch.cuda.manual_seed_all(seed)
        imports.after("numpy.random", lambda module: module.seed(seed))

    def _make_module_finder(self) -> Call:
        """Returns a replacement for `Module.__call__` that finds the outermost modules. Nested calls bypass it."""

        def call(module: Any, *arguments: Any, **options: Any) -> Any:
            is_main = not self._is_recording_graph() and threading.current_thread() is threading.main_thread()
            if not is_main or not self.report.is_main_process:
                return self.original_module_call(module, *arguments, **options)
            self.torch.nn.Module.__call__ = self.original_module_call
            try:
                if id(module) not in self.patched_modules and self._has_weights(module):
                    self._patch_module(module)
                return self.original_module_call(module, *arguments, **options)
            finally:
                if self.report.facts["steps"] < DISCOVERY_STEPS:
                    self.torch.nn.Module.__call__ = self.module_finder

        return call

    def _is_recording_graph(self) -> bool:
        """Returns whether torch.compile, torch.export or torch.jit.trace is recording, and must not see
        kperf's code.
        """
        return bool(self.torch.compiler.is_compiling() or self.torch.jit.is_tracing())

    def _has_weights(self, module: Any) -> bool:
        """Returns False for a lazy module before its first call, and for a module on the meta device."""
        weights = list(module.parameters())
        is_lazy = any(map(self.torch.nn.parameter.is_lazy, weights))
        return not is_lazy and not all(weight.is_meta for weight in weights)

    def _patch_module(self, module: Any) -> None:
        self.patched_modules.update(map(id, module.modules()))
        self.report.add_site("model")
        if "check" in self.tasks:
            numerics.clear_drop_rates(module)
        batch_norm = self.torch.nn.modules.batchnorm._BatchNorm
        if any(isinstance(layer, batch_norm) and layer.training for layer in module.modules()):
            self.report.facts["trains_batch_norm"] = True
        patched = self.patcher.patch_model(module, module._compiled_call_impl or module._call_impl)

        def call(*arguments: Any, **options: Any) -> Any:
            if self._is_recording_graph():
                return module._call_impl(*arguments, **options)
            if self.patcher.requests and not self.has_optimizer:
                if self.report.facts["steps"] < DISCOVERY_STEPS:
                    self.report.places.model_called(module, None)
                return patched(*arguments, **options)
            should_sample = self._is_sample_due("outputs") and (self.torch.is_grad_enabled() or not self.has_optimizer)
            result = (
                self._call_and_sample(patched, arguments, options) if should_sample else patched(*arguments, **options)
            )
            if self.report.facts["steps"] < DISCOVERY_STEPS:
                self.report.places.model_called(module, result)
            if not self.has_optimizer and self.report.is_main_process:
                self.call_counts[id(module)] += 1
                if self.step_source is None and self.call_counts[id(module)] == _CALLS_TO_DEFINE_STEP:
                    self.step_source = module
                if module is self.step_source:
                    self._step_ended()
            return result

        module._compiled_call_impl = call  # as `Module.compile` does, so it is neither copied nor saved

    def _is_sample_due(self, name: str) -> bool:
        """Returns whether this kind of sample is wanted in the current step, and has not been taken yet."""
        steps: int = self.report.facts["steps"]
        return steps < (_SAMPLED_OUTPUT_STEPS if name == "outputs" else 1) and self.sampled_in.get(name) != steps

    def _sample(self, name: str, tensors: Iterable[Any]) -> None:
        self.sampled_in[name] = self.report.facts["steps"]
        self.numerics.setdefault(name, []).append(numerics.sample(self.torch, tensors))

    def _call_and_sample(self, call: Call, arguments: Any, options: Any) -> Any:
        torch = self.torch

        def random_state() -> list[Any]:
            backends = (torch, torch.cuda) if torch.cuda.is_initialized() else (torch,)
            return [backend.get_rng_state().tolist() for backend in backends]

        self._sample("inputs", numerics.tensors_in(torch, (arguments, options)))
        state_before = random_state()
        result = call(*arguments, **options)
        self._sample("outputs", (tensor for tensor in numerics.tensors_in(torch, result) if tensor.is_floating_point()))
        self.numerics["is_random"] = self.numerics.get("is_random") or state_before != random_state()
        return result

    def _create_optimizer(self, original: Call, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        self.report.add_site("optimizer")
        if not self.has_optimizer and not self.report.facts["is_done"] and self.profiler is None:
            self.has_optimizer = True
            self.step_source = None
            self._restart()
            self.torch.nn.Module.__call__ = self.module_finder

    def _wrap_step(self, step: Call) -> Call:
        patched: dict[int, Call] = {}

        @self.torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        @functools.wraps(step)
        def wrapped_step(optimizer: Any, *arguments: Any, **options: Any) -> Any:
            if id(optimizer) not in patched:
                patched[id(optimizer)] = self.patcher.patch_optimizer(optimizer, step)
                self.step_source = self.step_source or (optimizer, wrapped_step)
            result = patched[id(optimizer)](optimizer, *arguments, **options)
            # A subclass's step may call its parent's, which is wrapped too.
            if self.step_source == (optimizer, wrapped_step) and self.report.is_main_process:
                after_step(optimizer)
            return result

        after_step = self.torch.compiler.disable(self._optimizer_stepped)
        return wrapped_step  # type: ignore[no-any-return]

    def _backward(self, original: Call, *arguments: Any, **options: Any) -> Any:
        if not self._is_recording_graph():
            self.backward_passes += 1
        return original(*arguments, **options)

    def _optimizer_stepped(self, optimizer: Any) -> None:
        if self.backward_passes and self.stepped_after == self.backward_passes:
            return  # DeepSpeed steps its optimizer once for each parameter group
        self.stepped_after = self.backward_passes
        if self._is_sample_due("gradients"):
            self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            # A fused optimizer is given the gradients with their loss scale.
            scale = getattr(optimizer, "grad_scale", None)
            gradients = (weight.grad for weight in self.weights if weight.grad is not None)
            self._sample("gradients", gradients if scale is None else ())
        self._step_ended()

    def _patch_generation(self, module: Any) -> None:
        """Ends a step at each token, where the logits are processed, since the compiler may hide the model's call."""

        def process(original: Call, processors: Any, input_ids: Any, scores: Any, **options: Any) -> Any:
            if not self.has_optimizer and self.report.is_main_process:
                if self.step_source is not module:
                    self.step_source = module
                    self._restart()
                if self._is_sample_due("outputs"):
                    self._sample("inputs", [input_ids])
                    self._sample("outputs", [scores])
                self._token_ended()
            return original(processors, input_ids, scores, **options)

        imports.wrap(module.LogitsProcessorList, "__call__", process)

    def _token_ended(self) -> None:
        """The first request meets each length for the first time, and libraries plan or compile for each."""
        if self.patcher.requests > 1 and self.is_first_request and not self.profiler:
            self.is_first_request = False
            self.timer = None
            self.warm_up_from = self.report.facts["steps"]
        self._step_ended()

    def _may_be_cold(self, timer: BlockTimer) -> bool:
        is_generating = self.patcher.requests and not self.has_optimizer
        return bool(is_generating and self.is_first_request and timer.elapsed_s() < _MAX_FIRST_REQUEST_S)

    def _synchronize(self) -> None:
        if self.torch.cuda.is_initialized():
            self.torch.cuda.synchronize()

    def _step_ended(self) -> None:
        facts = self.report.facts
        if facts["is_done"]:  # other ranks may need this one, so it keeps running until the runner ends them all
            return
        facts["steps"] += 1
        if facts["steps"] == DISCOVERY_STEPS:
            self.torch.nn.Module.__call__ = self.original_module_call
        warm_up_steps = facts["steps"] - self.warm_up_from
        if "check" in self.tasks:
            if facts["steps"] == _SAMPLED_OUTPUT_STEPS:
                self._finish()
        elif self.profiler:
            self.profiler.step()
        elif self.timer:
            if self.timer.count_step() and not self._may_be_cold(self.timer):
                self._end_timing(self.timer)
        elif "time" in self.tasks:
            if warm_up_steps >= WARM_UP_STEPS + self.patcher.loaders.prefetched_batches:
                self._start_timing()
        elif warm_up_steps >= WARM_UP_STEPS - 1:  # the last step of the warm-up is the profiler's
            self._reset_peak_memory()
            self._start_trace(warm_up_steps=1, traced_steps=TRACED_STEPS)
        if time.perf_counter() > self.last_report_s + _REPORT_EVERY_S and not self.profiler:
            self.last_report_s = time.perf_counter()
            self.report.write()

    def _reset_peak_memory(self) -> None:
        if self.torch.cuda.is_initialized():
            self.torch.cuda.reset_peak_memory_stats()

    def _start_timing(self) -> None:
        loaders = self.patcher.loaders
        self._reset_peak_memory()
        self.tracer_start_s = _tracer_seconds()
        self.timer = BlockTimer(self._synchronize, lambda: loaders.waited_s, loaders.workers)

    def _record_times(self, timer: BlockTimer) -> None:
        step_us, loader_us = timer.median_block()
        tracer_share = (_tracer_seconds() - self.tracer_start_s) / timer.elapsed_s()
        self.report.facts.update(
            step_us=step_us, loader_us=loader_us, tracer_share=tracer_share, timing_s=timer.elapsed_s()
        )

    def _end_timing(self, timer: BlockTimer) -> None:
        self._record_times(timer)
        if "trace" not in self.tasks:
            self._finish()
            return
        # The workers fill their queue while the profiler starts. It is drained again if the step waited for them.
        facts = self.report.facts
        if facts["loader_us"] > _NOTABLE_LOADER_SHARE * facts["step_us"]:
            self._start_trace(1 + self.patcher.loaders.prefetched_batches, min(timer.block_unit, _MAX_TRACED_STEPS))
        elif timer.period and TRACED_STEPS < timer.period <= _MAX_TRACED_PERIOD:
            self._start_trace(warm_up_steps=1, traced_steps=timer.period)
        else:
            self._start_trace(warm_up_steps=1, traced_steps=TRACED_STEPS)

    def _start_trace(self, warm_up_steps: int, traced_steps: int) -> None:
        """Starts the profiler. This follows the timing, because a process stays slower once it has been profiled."""
        start_s = time.perf_counter()

        def export(profiler: Any) -> None:
            if not self.is_exiting:  # its last step would be the program's shutdown
                profiler.export_chrome_trace(str(self.report.path("json")))
                self.report.facts["tracing_s"] = time.perf_counter() - start_s
                self._finish()

        self.peak_bytes = self._peak_memory_bytes()
        self.profiler = self.torch.profiler.profile(
            record_shapes=True,
            with_stack=not self.torch.is_anomaly_enabled(),  # anomaly mode's tracebacks would add millions of frames
            schedule=self.torch.profiler.schedule(wait=0, warmup=warm_up_steps, active=traced_steps, repeat=1),
            on_trace_ready=export,
        )
        facts = self.report.facts
        if facts["step_us"]:
            timed = {
                "kperfTimedStepNs": 1e3 * facts["step_us"],
                "kperfLoaderWaitNs": 1e3 * facts["loader_us"],
                "kperfLoaderWorkers": self.patcher.loaders.workers,
                "kperfWorkerLimit": worker_limit(),
            }
            for name, value in timed.items():
                self.profiler.preset_metadata_json(name, str(round(value)))
        self.profiler.start()

    def _on_exit(self) -> None:
        """Times a program that exits early on the steps that it has run."""
        facts = self.report.facts
        if self.report.is_main_process and facts["steps"] and not facts["is_done"]:
            self.is_exiting = True
            if self.profiler:
                self.profiler.stop()  # otherwise it would crash the interpreter's shutdown
            elif self.timer:
                self.timer.end_early()
                if self.timer.blocks:
                    self._record_times(self.timer)
            if facts["step_us"] and not hasattr(sys, "last_value"):
                self._finish()
            self.report.write()

    def _peak_memory_bytes(self) -> int:
        if self.torch.cuda.is_initialized():
            # A graph's replay allocates nothing, and works in a pool of its own.
            segments = self.torch.cuda.memory_snapshot() if self.torch.cuda.get_allocator_backend() == "native" else []
            pooled = (segment for segment in segments if any(segment.get("segment_pool_id", ())))
            pool_bytes = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
            return int(self.torch.cuda.max_memory_allocated() + pool_bytes)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _finish(self) -> None:
        self.patcher.withdraw_ineffective()
        self.numerics["weights"] = [numerics.sample(self.torch, self.weights)]
        self.report.write(
            is_done=True,
            peak_memory_bytes=self.peak_bytes or self._peak_memory_bytes(),
            has_gpu=self.torch.cuda.is_initialized(),
            numerics=self.numerics,
        )
