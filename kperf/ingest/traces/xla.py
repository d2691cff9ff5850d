"""Reads the `trace.json.gz` that JAX's and TensorFlow's profilers write."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kperf import limits
from kperf.errors import InputError, NotForIngest
from kperf.ingest.traces.chrome import Clock, Event, parse_int, text
from kperf.ingest.traces.json_stream import EventStream
from kperf.trace.arrays import lookup, pick
from kperf.trace.builder import Interned, TraceBuilder
from kperf.trace.tables import NONE, Frame, Symbol, Trace

XPLANE = ".xplane.pb"
_GPU = re.compile(r"/device:GPU:(\d{1,6})")
_FRAME = re.compile(r"\$(.*\.py):(\d+) (.*)")
_EVENTS_KEPT = 1_000_000  # the profiler's own limit when it writes this file


class _Args(msgspec.Struct, gc=False):
    name: Any = None
    correlation_id: Any = None
    cuda_graph_id: Any = None
    hlo_op: Any = None
    step_num: Any = None
    kernel_details: Any = ""
    memcpy_details: Any = ""
    memset_details: Any = msgspec.field(default="", name="Memset_details")


class _Event(Event, gc=False):
    args: _Args | None = None


def recognises(head: bytes) -> bool:
    return bool(re.search(rb'"name"\s*:\s*"[^"]{0,100}/(device:[GT]PU:\d+|host:CPU)', head))


def refusal(path: Path) -> InputError:
    beside = path.with_name(path.name.removesuffix(XPLANE) + ".trace.json.gz")
    where = f"ingest {beside}" if beside.exists() else f"ingest the {beside.name} that the profiler wrote beside it"
    return NotForIngest.at(path, None, f"is XProf's own format, which kperf does not read; {where}")


def _symbol(name: str, args: _Args) -> Symbol:
    size = re.search(r"(?:num_bytes|size):(\d{1,18})", f"{args.memcpy_details} {args.memset_details}")
    size_bytes = int(size[1]) if size else None
    where = "traceEvents index"
    if copy := re.match(r"Memcpy(?:([HDP])2([HDP]))?", name):
        way = f"{copy[1]}to{copy[2]}" if copy[1] else "?"
        return Symbol(
            "memcpy", f"[memcpy {way}]", bytes=size_bytes, table=where, pageable="pageable" in str(args.memcpy_details)
        )
    if name.startswith("Memset"):
        return Symbol("memset", "[memset]", bytes=size_bytes, table=where)
    grid = re.search(r"grid:([\d,]+)", str(args.kernel_details))
    # Inside a command buffer, the op is the whole buffer; a fusion's kernel is named after its own op.
    op = args.hlo_op if isinstance(args.hlo_op, str) and not args.hlo_op.startswith("command_buffer") else ""
    return Symbol("kernel", name, grid[1].replace(",", "x") if grid else "", table=where, op=op)


def read(path: Path, content: str | None = None) -> Trace:
    builder = TraceBuilder()
    threads = Interned()
    clock = Clock()
    no_args = _Args()
    devices: dict[Any, int] = {}
    streams: set[tuple[Any, Any]] = set()
    call_ids = []
    launch_ids = []
    row = -1
    for events in EventStream(path, _Event, content).events():  # processes and threads are named before they are used
        spans = [event for event in events if event.ph == "X"]
        intervals = zip(*(column.tolist() for column in clock.intervals(spans)), strict=True)
        for row, event in enumerate(events, row + 1):  # noqa: B020
            times: tuple[int, int] = next(intervals) if event.ph == "X" else (0, 0)
            name = text(bytes(event.name))
            args = event.args or no_args
            owner = (event.pid, event.tid)
            if event.ph == "M":
                if name == "process_name" and (gpu := _GPU.search(str(args.name))):
                    devices[event.pid] = int(gpu[1])
                elif name == "thread_name" and str(args.name).startswith("Stream #"):
                    streams.add(owner)
            elif event.ph != "X":
                continue
            elif event.pid in devices:
                if owner in streams:  # the device's other rows repeat the kernels by op and module
                    correlation = parse_int(args.correlation_id, -2)
                    replay = correlation if parse_int(args.cuda_graph_id, 0) and correlation >= 0 else NONE
                    stream = parse_int(event.tid, 0)
                    builder.launch(
                        _symbol(name, args), *times, row, device=devices[event.pid], stream=stream, replay=replay
                    )
                    launch_ids.append(correlation)
            elif args.correlation_id is not None:
                # XLA names a launch's API call after its kernel.
                called = name.partition(" ")[0] if re.match(r"(cu|cuda|hip)[A-Z]", name) else "launch"
                builder.host_call(called, *times, threads[owner])
                call_ids.append(parse_int(args.correlation_id))
            elif args.step_num is not None:
                builder.range(f"{name} {args.step_num}", *times, threads[owner])
            elif frame := _FRAME.fullmatch(name):
                builder.range(Frame(f"{frame[1]}({frame[2]}): {frame[3]}"), *times, threads[owner], 1)
            elif not name.startswith("$"):  # the runtime's ranges cannot be distinguished from the user's
                builder.range(name, *times, threads[owner], 1)
        if len(launch_ids) > limits.LAUNCHES:
            raise InputError.at(path, None, f"has more launches than the limit of {limits.LAUNCHES:,}")
    trace = builder.build("xla")
    call = lookup(np.array(call_ids, np.int64), np.array(launch_ids, np.int64))
    calls = trace.host_calls
    launches = replace(trace.launches, call=call, thread=pick(calls.thread, call), issued=pick(calls.start, call, 0))
    if row >= _EVENTS_KEPT:
        trace = trace.warning("The profiler writes at most a million events to this file, so it may be cut short.")
    return replace(trace, launches=launches)
