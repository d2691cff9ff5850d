"""Traces of the PyTorch profiler (Kineto), from NVIDIA and AMD GPUs."""

import re
from array import array
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.json_stream import EventStream
from kperf.ingest.trace.arrays import factorize, lookup, pick
from kperf.ingest.trace.model import NEVER, NONE, FrameworkOp, Interned, Symbol, Trace, TraceBuilder, columns
from kperf.records import ReportedGpu

_NOTHING = msgspec.Raw(b"")
_LAUNCHES = {"kernel": "kernel", "gpu_memcpy": "memcpy", "memcpy": "memcpy", "gpu_memset": "memset", "memset": "memset"}
_API_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
_DIRECTION = re.compile(r"[HDAP]to[HDAP]")


class _Args(msgspec.Struct, gc=False):
    correlation: Any = None
    external: Any = msgspec.field(default=None, name="External id")
    device: Any = None
    stream: Any = None
    bytes: Any = None
    grid: msgspec.Raw = _NOTHING
    dims: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")
    strides: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Strides")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    # Decimal, since a float of microseconds since 1970 has no nanoseconds left.
    ts: Decimal | None = None
    dur: Decimal | None = None
    args: _Args | None = None


class _Device(msgspec.Struct):
    name: str = ""
    id: int = 0


def _id(value: Any, default: int = NONE) -> int:
    if isinstance(value, float | str) and re.fullmatch(r"[0-9]{1,18}(\.0)?", str(value)):
        value = int(str(value).removesuffix(".0"))
    return value if type(value) is int and 0 <= value < NEVER else default


class _Collector:
    def __init__(self) -> None:
        self.builder, self.threads = TraceBuilder(), Interned()
        self.origin: int | None = None
        self.api_calls, self.ops, self.links = array("q"), array("q"), array("q")
        self._symbols: dict[tuple[str, str, bytes, int], Symbol] = {}

    def add(self, events: list[_Event], first_row: int) -> None:
        no_args = _Args()
        for row, event in enumerate(events, first_row):
            if event.ph != "X" or not event.cat:
                continue
            category, args = event.cat.lower(), event.args or no_args
            if category in ("cpu_op", "operator"):
                start, end = self._times(event)
                thread = self.threads[event.pid, event.tid]
                op = FrameworkOp(event.name or "", *map(bytes, (args.dims, args.types, args.values, args.strides)))
                self.builder.range(op, start, end, thread)
                self.ops.extend((_id(args.external), thread, start))
            elif category in _API_CALLS:
                call = (_id(args.correlation), self.threads[event.pid, event.tid], self._times(event)[0])
                self.api_calls.extend((*call, "GraphLaunch" in (event.name or "")))
            elif category in _LAUNCHES:
                symbol = self._symbol(_LAUNCHES[category], event.name or "", args)
                device, stream = _id(args.device, _id(event.pid, 0)), _id(args.stream, _id(event.tid, 0))
                self.builder.launch(symbol, *self._times(event), row, device=device % 2**31, stream=stream)
                self.links.extend((_id(args.correlation, -2), _id(args.external) or NONE))
            elif category == "user_annotation":
                self.builder.range(event.name or "", *self._times(event), self.threads[event.pid, event.tid])

    def _times(self, event: _Event) -> tuple[int, int]:
        """Nanoseconds from the first event; an empty interval where the times make no sense."""
        ts, dur = event.ts, event.dur
        if (
            ts is None
            or dur is None
            or not (ts.is_finite() and dur.is_finite())
            or max(ts.adjusted(), dur.adjusted()) > 18
        ):
            return 0, 0
        if self.origin is None:
            self.origin = round(ts * 1000)
        start = round(ts * 1000) - self.origin
        return (start, start + round(dur * 1000)) if abs(start) < NEVER else (0, 0)

    def _symbol(self, kind: str, name: str, args: _Args) -> Symbol:
        key = (kind, name, bytes(args.grid), _id(args.bytes))
        if key not in self._symbols:
            if kind == "kernel":
                symbol = Symbol(kind, name, "x".join(re.findall(r"\d+", key[2].decode(errors="replace"))))
            else:
                direction = _DIRECTION.search(name)
                label = "[memset]" if kind == "memset" else f"[memcpy {direction[0] if direction else '?'}]"
                symbol = Symbol(kind, label, bytes=None if key[3] == NONE else key[3])
            self._symbols[key] = symbol._replace(table="traceEvents index")
        return self._symbols[key]

    def trace(self) -> Trace:
        trace = self.builder.build("kineto")
        launches = trace.launches
        correlation, external = columns(self.links, 2)
        api_id, api_thread, api_time, is_replay = columns(self.api_calls, 4)
        op_id, op_thread, op_time = columns(self.ops, 3)
        call = lookup(api_id, correlation)
        # Some launch calls are not traced (Triton before 2024, parts of ROCm); the kernel still names its op.
        op = np.where((call == NONE) & (external != NONE), lookup(op_id, external), NONE)
        launches.thread = np.where(op == NONE, pick(api_thread, call), pick(op_thread, op))
        launches.issued = np.where(op == NONE, pick(api_time, call, 0), pick(op_time, op, 0))
        launches.replay = np.where(pick(is_replay, call, 0), correlation, NONE)
        owners = list(self.threads)
        if len({owners[thread][0] for thread in factorize(api_thread)[1].tolist()}) > 1:
            trace.warnings.append("It merges several processes, whose ids may collide; ingest each rank's own file.")
        return trace


def read(path: Path) -> Trace:
    stream, collector, rows = EventStream(path, _Event), _Collector(), 0
    for events in stream.events():
        collector.add(events, rows)
        rows += len(events)
        if len(collector.links) // 2 > limits.LAUNCHES:
            raise InputError.at(path, None, f"has more launches than the limit of {limits.LAUNCHES:,}")
    trace = collector.trace()
    try:
        devices = msgspec.json.decode(stream.header.get("deviceProperties", b"[]"), type=list[_Device] | None) or []
    except (msgspec.ValidationError, UnicodeDecodeError) as error:
        raise InputError.at(path, None, f"deviceProperties is malformed: {error}") from error
    names = {device.id: device.name for device in devices if device.name}
    only = next(iter(names.values())) if len(set(names.values())) == 1 else None
    for device in factorize(trace.launches.device)[1].tolist():
        if name := names.get(device, only):
            trace.gpus[0, device] = ReportedGpu(name)
    return trace
