"""Records the fixture of tests/test_gpu_timer.py. It needs a GPU.

    python scripts/record_timer_fixture.py tests/fixtures/gpu-timer.json.gz

The file holds the trace of `GpuTimer` and, as an independent check, times measured with CUDA events.
"""

import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from kperf.gpu.bench.timing import Cache, GpuTimer, WallTimer

SPIN_CYCLES = 4_000_000  # about 2 ms, so that each implementation gets few calls and the file stays small

source = torch.ones(1 << 29, device="cuda")
target = torch.empty_like(source)
side_stream = torch.cuda.Stream()


def add() -> None:
    torch.add(source, 1, out=target)


def copy() -> None:
    target.copy_(source)


def add_twice() -> None:
    add()
    add()


def add_twice_with_a_host_gap() -> None:
    add()
    time.sleep(0.01)
    add()


def two_streams() -> None:
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(SPIN_CYCLES)
    torch.cuda._sleep(SPIN_CYCLES)
    torch.cuda.current_stream().wait_stream(side_stream)


def unjoined_stream() -> None:
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        add()


def host_only() -> None:
    time.sleep(0.003)


def event_time_us(call: Callable[[], None]) -> float:
    """Returns the median time between two CUDA events around the call, launched while the GPU is busy."""
    times_us = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(SPIN_CYCLES)
        start.record()
        call()
        end.record()
        torch.cuda.synchronize()
        times_us.append(1e3 * start.elapsed_time(end))
    return statistics.median(times_us)


calls = (add, copy, add_twice, add_twice_with_a_host_gap, two_streams, unjoined_stream, host_only)
implementations = {call.__name__: call for call in calls}
event_times_us = {name: event_time_us(call) for name, call in implementations.items()}
cache = Cache()
wall = WallTimer(lambda name: cache.fill_with(()))
for name, call in implementations.items():
    wall.measure(name, call)
timer = GpuTimer(wall.prepare_gpu, wall.median_host_us())
with timer.profiling():
    for name, call in 7 * list(implementations.items()):
        timer.measure(name, call)
        torch.cuda.synchronize()
fixture = {
    "gpu": torch.cuda.get_device_name(),
    "torch": torch.__version__,
    "elements": source.numel(),
    "event_times_us": event_times_us,
    "recording": timer.recording()._asdict(),
}
Path(sys.argv[1]).write_bytes(gzip.compress(json.dumps(fixture).encode()))
