"""Runs a workload's implementations in interleaved order: under the profiler on a GPU, or by wall time on a CPU."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kperf.gpu.bench.timing_analysis import Call, Recording, calls_by_implementation
from kperf.gpu.bench.workloads import Implementations

Announce = Callable[[str], None]  # is told which implementation is about to run

# Each implementation is called until it has used this much time, within the two limits on its calls.
_TIME_BUDGET_US = 15_000
_MIN_CALLS = 7
_MAX_CALLS = 40
_CPU_BUDGET_FACTOR = 4  # wall time is noisier than kernel time, so it gets a larger budget
# The flush reads this multiple of the last-level cache. Writing would leave dirty lines for the timed call to evict.
_FLUSH_FACTOR = 4
# The spin kernel runs for the host time of the call plus a margin, at an assumed SM clock of 2 GHz.
_CYCLES_PER_US = 2000
_SPIN_MARGIN_US = 100
_MAX_SPIN_US = 2000


def _interleaved(costs_us: Mapping[str, float]) -> Iterator[str]:
    """Yields the order of the calls. It rotates in each round, and slow implementations skip evenly spaced rounds."""
    calls = {
        name: min(max(round(_TIME_BUDGET_US / cost_us), _MIN_CALLS), _MAX_CALLS) for name, cost_us in costs_us.items()
    }
    names = list(calls)
    rounds = max(calls.values())
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if (number + 1) * calls[name] // rounds > number * calls[name] // rounds:
                yield name


def _wall_us(call: Callable[[], Any]) -> float:
    start_ns = time.perf_counter_ns()
    call()
    return max(time.perf_counter_ns() - start_ns, 1) / 1e3


def time_on_cpu(implementations: Implementations, announce: Announce) -> dict[str, list[Call]]:
    def timed(name: str) -> Call:
        announce(name)
        return Call(_wall_us(implementations[name]))

    costs_us = {name: timed(name).time_us / _CPU_BUDGET_FACTOR for name in implementations}
    calls = defaultdict(list)
    for name in _interleaved(costs_us):
        calls[name].append(timed(name))
    return calls


class GpuTimer:
    def __init__(self, is_warm: bool, cache_bytes: int) -> None:
        self.flush_buffer = None if is_warm else torch.zeros(_FLUSH_FACTOR * cache_bytes // 4, device="cuda")
        self.marker = torch.zeros(1, dtype=torch.int16, device="cuda")

    def time(self, implementations: Implementations, announce: Announce) -> dict[str, list[Call]]:
        return calls_by_implementation(self.record(implementations, announce))

    def record(self, implementations: Implementations, announce: Announce) -> Recording:
        """Calls each implementation several times under the profiler, and returns the trace."""
        costs_us = {}
        spin_cycles = {}
        self._run_between_markers(lambda: None, 1)  # loads the timer's own kernels
        for name, call in implementations.items():
            announce(name)
            host_us = _wall_us(call)
            costs_us[name] = host_us + _wall_us(torch.cuda.synchronize)
            spin_cycles[name] = round(_CYCLES_PER_US * min(_SPIN_MARGIN_US + host_us, _MAX_SPIN_US))
        order = list(_interleaved(costs_us))
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            for name in order:
                announce(name)
                if self.flush_buffer is None:  # the previous call left another implementation's buffers in the cache
                    implementations[name]()
                self._run_between_markers(implementations[name], spin_cycles[name])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profile.export_chrome_trace(str(path))
            trace = json.loads(path.read_text(errors="replace"), strict=False)
        return Recording(trace["traceEvents"], order, spin_cycles)

    def _run_between_markers(self, call: Callable[[], Any], spin_cycles: int) -> None:
        """Keeps the GPU spinning while the host launches the call, so that its kernels run as from a full queue."""
        if self.flush_buffer is not None:
            self.flush_buffer.sum()
        torch.cuda._sleep(spin_cycles)
        self.marker.heaviside_(self.marker)
        call()
        self.marker.heaviside_(self.marker)
        torch.cuda.synchronize()
