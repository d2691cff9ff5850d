"""Times single calls: by the wall clock, or under the profiler on a GPU."""

import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, perf_counter_ns
from typing import Any

import torch

from kperf.gpu.bench.timing_analysis import Recording

# The flush reads this multiple of the last-level cache. Writing would leave dirty lines for the timed call to evict.
_FLUSH_FACTOR = 4
_AMD_CACHE_BYTES = 256 << 20  # AMD GPUs have an Infinity Cache of up to this size behind their L2
# The spin kernel runs for the host time of the call plus a margin, at an assumed SM clock of 2 GHz.
_CYCLES_PER_US = 2000
_SPIN_MARGIN_US = 100
_MAX_SPIN_US = 2000
# After the checker's work, the host takes several times as long to issue a short call as it does in a loop.
_MAX_REHEARSED_US = 3000


@dataclass
class Rounds:
    """How many rounds are run. Their time includes drawing the inputs and checking the results."""

    least: int
    usual: int  # unless they take more than `patience_s`
    most: int  # if they take less than `budget_s`
    budget_s: float
    patience_s: float

    def __iter__(self) -> Iterator[int]:
        start_s = perf_counter()
        for number in range(self.most):
            limit_s = self.patience_s if number < self.usual else self.budget_s
            if number >= self.least and perf_counter() - start_s > limit_s:
                return
            yield number


TIMED_ROUNDS = Rounds(least=3, usual=7, most=40, budget_s=0.2, patience_s=3)
WALL_ROUNDS = Rounds(least=3, usual=5, most=9, budget_s=0.05, patience_s=0.5)


class Cache:
    """Puts the GPU's last-level cache into the same state before each call."""

    def __init__(self) -> None:
        size = _AMD_CACHE_BYTES if torch.version.hip else torch.cuda.get_device_properties(None).L2_cache_size
        self.flush_buffer = torch.zeros(_FLUSH_FACTOR * size // 4, device="cuda")

    def fill_with(self, tensors: Iterable[Any]) -> None:
        """Flushes the cache, and then reads the tensors."""
        self.flush_buffer.sum()
        for tensor in tensors:
            if tensor.is_cuda:
                storage = tensor.untyped_storage()
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).sum(dtype=torch.uint8)


class WallTimer:
    """Measures how long the host takes to issue a call, and how long until the GPU has finished it."""

    def __init__(self, prepare_gpu: Callable[[str], None] | None, rehearse: Callable[[str], None]) -> None:
        self.prepare_gpu = prepare_gpu
        self.rehearse = rehearse
        self.host_us: dict[str, list[float]] = defaultdict(list)
        self.wall_us: dict[str, list[float]] = defaultdict(list)

    def measure(self, name: str, call: Callable[[], Any]) -> Any:
        synchronize = torch.cuda.synchronize  # the call may replace it
        if self.prepare_gpu:
            if min(self.wall_us[name], default=math.inf) < _MAX_REHEARSED_US:
                self.rehearse(name)
            self.prepare_gpu(name)
            synchronize()
        start_ns = perf_counter_ns()
        returned = call()
        issued_ns = perf_counter_ns()
        if self.prepare_gpu:
            synchronize()
        self.wall_us[name].append(max(perf_counter_ns() - start_ns, 1) / 1e3)
        self.host_us[name].append(max(issued_ns - start_ns, 1) / 1e3)
        return returned

    def median_host_us(self) -> dict[str, float]:
        return {name: statistics.median(times_us) for name, times_us in self.host_us.items()}


class GpuTimer:
    """Keeps the GPU spinning while the host launches a call, so that its kernels run as from a full queue."""

    def __init__(self, prepare_gpu: Callable[[str], None], host_us: Mapping[str, float]) -> None:
        self.prepare_gpu = prepare_gpu
        self.spin_cycles = {
            name: round(_CYCLES_PER_US * min(_SPIN_MARGIN_US + time_us, _MAX_SPIN_US))
            for name, time_us in host_us.items()
        }
        self.marker = torch.zeros(1, dtype=torch.int16, device="cuda")
        self.order: list[str] = []
        self.events: list[dict[str, Any]] = []

    @contextmanager
    def profiling(self) -> Iterator[None]:
        torch.cuda._sleep(1)  # loads the timer's own kernels
        self.marker.heaviside_(self.marker)
        torch.cuda.synchronize()
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            yield
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.json"
            profile.export_chrome_trace(str(path))
            self.events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]

    def measure(self, name: str, call: Callable[[], Any]) -> Any:
        mark = self.marker.heaviside_
        self.order.append(name)
        self.prepare_gpu(name)
        torch.cuda._sleep(self.spin_cycles[name])
        mark(self.marker)
        returned = call()
        mark(self.marker)
        return returned

    def recording(self) -> Recording:
        return Recording(self.events, self.order, self.spin_cycles)
