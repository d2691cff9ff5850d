"""Reads traces of the PyTorch profiler (Kineto), from NVIDIA and AMD GPUs."""

import multiprocessing
import pickle
import re
import subprocess
import sys
from array import array
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kperf import limits
from kperf.errors import InputError, KperfError
from kperf.ingest.traces import kineto_comms
from kperf.ingest.traces.chrome import Clock, parse_int, text
from kperf.ingest.traces.json_stream import EventStream
from kperf.ingest.traces.kineto_events import LAUNCHES, Args, Batch, Event, Role
from kperf.ingest.traces.kineto_frames import without_stale_lines
from kperf.parsing import files
from kperf.records import ReportedGpu
from kperf.records.sample import TimedLoader
from kperf.trace.arrays import factorize, group, lookup, pick, split
from kperf.trace.builder import Interned, TraceBuilder, append, columns
from kperf.trace.nesting import Moments, innermost, open_at
from kperf.trace.tables import NEVER, NONE, Block, HostCalls, Ints, Ranges, Symbol, Trace

_PART_BYTES = 16 * limits.MIB  # starting a process takes as long as reading this much
_FIRST_BYTES = limits.MIB // 16  # read first, to get the time origin that all parts share
# the main process could read this much in the time that it spends importing the database's libraries
_LOADING_BYTES = 24 * limits.MIB
_MAX_CLOCK_SKEW_NS = 1000  # the most by which the clocks of ops and API calls disagree
_DIRECTION = re.compile(r"[HDAP]to[HDAP]")


class _Device(msgspec.Struct):
    name: str = ""
    id: int = 0
    sms: Any = msgspec.field(default=None, name="numSms")
    memory: Any = msgspec.field(default=None, name="totalGlobalMem")
    major: Any = msgspec.field(default=None, name="computeMajor")
    minor: Any = msgspec.field(default=None, name="computeMinor")

    def reported(self) -> ReportedGpu:
        return ReportedGpu(self.name).described(self.sms, self.memory, self.major, self.minor)


class _Ops(NamedTuple):
    id: Ints
    start: Ints
    end: Ints
    thread: Ints


class _Collector:
    def __init__(self, origin: int | None = None) -> None:
        self.builder = TraceBuilder()
        self.threads = Interned()
        self.clock = Clock(origin)
        self.rows = 0
        self.header = dict[str, bytes]()
        # Flat tables. An API call and a launch each have a correlation id and an op's id; `ops` has the columns of
        # `_Ops`.
        self.call_ids = array("q")
        self.launch_ids = array("q")
        self.ops = array("q")
        # ROCm records the kernel's name with its API call.
        self.kernel_names = Interned({b"": 0})
        self.call_kernels = array("q")
        self.allocated = array("q")
        self.comms = kineto_comms.Collector()
        self._symbols: dict[tuple[str, str, bytes, int, bytes, int, int], Symbol] = {}

    def read(self, stream: EventStream) -> "_Collector":
        for events in stream.events():
            self.add(events)
            self._check(stream.path)
        self.header = {key: bytes(value) for key, value in stream.header.items()}
        return self

    def _check(self, path: Path) -> None:
        if len(self.launch_ids) // 2 > limits.LAUNCHES:
            raise InputError.at(path, None, f"has more launches than the limit of {limits.LAUNCHES:,}")

    def extend(self, later: "_Collector", path: Path) -> None:
        threads = self.threads.numbers(later.threads)
        self.builder.extend(later.builder, threads, self.rows)
        self.comms.extend(later.comms, threads)
        append(self.ops, later.ops, 4, {3: threads})
        append(self.call_kernels, later.call_kernels, 1, {0: self.kernel_names.numbers(later.kernel_names)})
        for name in ("call_ids", "launch_ids", "allocated"):
            getattr(self, name).extend(getattr(later, name))
        self.rows += later.rows
        self.header |= later.header
        self._check(path)

    def add(self, events: list[Event]) -> None:
        batch = Batch(events, self.rows, self.clock, self.threads)
        role = batch.role
        self.rows += len(events)
        self._add_ranges(batch, np.flatnonzero(role >= Role.RANGE), np.flatnonzero(role == Role.OP))
        for _, kind, args, start, end, thread, _ in batch.select(batch.is_noted):
            self.comms.add(kind.name, args, start, end, thread)
        for _, kind, args, start, end, thread, _ in batch.select(role == Role.CALL):
            self.builder.host_call(kind.name, start, end, thread)
            self.call_ids.extend((parse_int(args.correlation), parse_int(args.external) or NONE))
            self.call_kernels.append(self.kernel_names[bytes(args.kernel)])
        for event, kind, args, start, end, _, row in batch.select(role == Role.LAUNCH):
            symbol = self._symbol(LAUNCHES[kind.category], kind.name, args)
            device = parse_int(args.device, parse_int(event.pid, 0))
            stream = parse_int(args.stream, parse_int(event.tid, 0))
            self.builder.launch(symbol, start, end, row, device=device % 2**31, stream=stream)
            self.launch_ids.extend((parse_int(args.correlation, -2), parse_int(args.external) or NONE))
        for _, _, args, start, *_ in batch.select(role == Role.ALLOCATION):
            released = parse_int(-args.change, 0) if isinstance(args.change, int | float) else 0
            self.allocated.extend((parse_int(args.device_id, 0), start, parse_int(args.allocated, 0) + released))

    def _add_ranges(self, batch: Batch, ranges: Ints, ops: Ints) -> None:
        index, texts = batch.texts(ops, args := batch.args(ops))
        self.builder.ranges(batch.start[ranges], batch.end[ranges], batch.thread[ranges], index[ranges], texts)
        ids = np.array([parse_int(arg.external) for arg in args], np.int64)
        self.ops.frombytes(np.column_stack((ids, batch.start[ops], batch.end[ops], batch.thread[ops])).tobytes())

    def _symbol(self, kind: str, name: str, args: Args) -> Symbol:
        key = (
            kind,
            name,
            bytes(args.grid),
            parse_int(args.bytes),
            bytes(args.block),
            parse_int(args.registers),
            parse_int(args.smem),
        )
        if key not in self._symbols:
            raw_grid, size, raw_block, registers, smem_bytes = key[2:]
            if kind == "kernel":
                grid, block = (
                    re.findall(r"\d{1,18}", raw.decode(errors="replace"))[:3] for raw in (raw_grid, raw_block)
                )
                symbol = Symbol(kind, name, "x".join(grid), block=Block.of(map(int, block), registers, smem_bytes))
            else:
                direction = _DIRECTION.search(name)
                label = "[memset]" if kind == "memset" else f"[memcpy {direction[0] if direction else '?'}]"
                symbol = Symbol(kind, label, bytes=None if size == NONE else size, pageable="Pageable" in name)
            self._symbols[key] = symbol._replace(table="traceEvents index")
        if args.collective is not None:
            return self._symbols[key]._replace(message=kineto_comms.stated(args))
        return self._symbols[key]

    def trace(self) -> Trace:
        trace = self.builder.build("kineto")
        correlation, launch_op_id = columns(self.launch_ids, 2)
        call_id, call_op_id = columns(self.call_ids, 2)
        ops = _Ops(*columns(self.ops, 4))
        calls = replace(trace.host_calls, thread=_threads_of_ops(trace.host_calls, call_op_id, ops))
        call = lookup(call_id, correlation)
        # Some launch calls are not traced (Triton before 2024, parts of ROCm); the kernel still names its op.
        op = np.where((call == NONE) & (launch_op_id != NONE), lookup(ops.id, launch_op_id), NONE)
        is_replay = np.array(["GraphLaunch" in name for name in trace.call_names], np.int64)[calls.name]
        launches = replace(
            trace.launches,
            call=call,
            thread=np.where(op == NONE, pick(calls.thread, call), pick(ops.thread, op)),
            issued=np.where(op == NONE, pick(calls.start, call, 0), pick(ops.start, op, 0)),
            replay=np.where(pick(is_replay, call, 0), correlation, NONE),
        )
        kernel = columns(self.call_kernels, 1)[0]
        raw_names = list(self.kernel_names)
        unlaunched = np.setdiff1d(np.flatnonzero(kernel), call).tolist()
        named = {index: text(raw_names[kernel[index]]) for index in unlaunched}
        trace = replace(trace, launches=launches, host_calls=calls, call_kernels=named)
        trace = without_stale_lines(replace(trace, ranges=_ranges_trimmed_to_calls(trace)))
        trace = replace(trace, notes=self.comms.notes(), messages=list(self.comms.messages))
        device, time, size = columns(self.allocated, 3)
        trace = replace(trace, allocated={number: (time[rows], size[rows]) for number, rows in split(device).items()})
        owners = list(self.threads)
        pids = Interned()
        process = np.array([pids[pid] for pid, _ in owners], np.int64)[calls.thread]
        known = call_id >= 0
        if known.any() and len(group(call_id[known], process[known])[1]) > len(np.unique(call_id[known])):
            raise KperfError(
                "merges several processes, whose kernels have the same ids and cannot be told apart; "
                "ingest each rank's own file"
            )
        return trace


def _ranges_trimmed_to_calls(trace: Trace) -> Ranges:
    """Returns the ranges, each ending before a launch call that it only seems to contain.

    Ops and API calls are timed by different clocks, so a launch may seem to begin inside the op just before it.
    """
    ranges = trace.ranges
    calls = trace.host_calls.take(trace.launches.call[trace.launches.call != NONE])
    enclosing = open_at(innermost, ranges, np.ones(len(ranges), bool), Moments(calls.thread, calls.start))
    overlap = pick(ranges.end, enclosing, NEVER) - calls.start
    is_before = (
        (overlap < (calls.end - calls.start) / 4)
        & (overlap < _MAX_CLOCK_SKEW_NS)
        & (pick(ranges.start, enclosing) < calls.start)
    )
    end = ranges.end.copy()
    end[enclosing[is_before]] = calls.start[is_before]
    return replace(ranges, end=end)


def _threads_of_ops(calls: HostCalls, op_id: Ints, ops: _Ops) -> Ints:
    """Returns each call's thread id as its ops record it. Some versions give a thread's calls and ops different ids."""
    op = np.where(op_id == NONE, NONE, lookup(ops.id, op_id))
    in_its_op = (pick(ops.start, op, NEVER) <= calls.start) & (calls.start <= pick(ops.end, op))
    aliased = np.flatnonzero(in_its_op & ~np.isin(calls.thread, ops.thread))
    alias = lookup(calls.thread[aliased], calls.thread)
    return np.where(alias == NONE, calls.thread, pick(ops.thread[op[aliased]], alias))


def part(path: Path, within: range, origin: int | None = None) -> _Collector:
    return _Collector(origin).read(EventStream(path, Event, part=within))


def _read_in_parallel(path: Path) -> _Collector | None:
    """Reads the file in parallel parts, and returns what they collected.

    Returns None for a small file, and if a part cannot be read: a single reader then reports what is wrong, and where.
    """
    size = files.likely_size(path)
    parts = min(size // _PART_BYTES, limits.cores())
    if parts < 2 or multiprocessing.parent_process():  # a worker's siblings are busy with other files
        return None
    with suppress(KperfError, EOFError, pickle.UnpicklingError), ExitStack() as stack:
        first = part(path, range(_FIRST_BYTES))
        if not first.clock.origin:
            return None
        # This process also imports the database's libraries meanwhile, so it takes a smaller part.
        later = ((size + _LOADING_BYTES) * number // parts - _LOADING_BYTES for number in range(1, parts))
        bounds = [_FIRST_BYTES, *(max(bound, _FIRST_BYTES) for bound in later), limits.COUNT]
        main_part, *others = pairwise(bounds)
        command = [sys.executable, "-P", "-m", "kperf.ingest.traces.kineto_parts", str(path)]
        workers = []
        for start, stop in others:
            numbers = map(str, (start, stop, first.clock.origin))
            worker = subprocess.Popen([*command, *numbers], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        first.extend(part(path, range(*main_part), first.clock.origin), path)
        for worker in workers:
            first.extend(pickle.loads(worker.communicate()[0]), path)
        return first
    return None


def _with_timing(trace: Trace, header: Mapping[str, msgspec.Raw]) -> Trace:
    """Adds what `kperf try` and `kperf profile --torch` measured before they started the profiler."""
    step_ns, wait_ns, workers, worker_limit = (
        parse_int(bytes(header.get(key, b"")).decode("latin-1").strip())
        for key in ("kperfTimedStepNs", "kperfLoaderWaitNs", "kperfLoaderWorkers", "kperfWorkerLimit")
    )
    if step_ns <= 0:
        return trace
    has_loader = min(wait_ns, workers) >= 0 and worker_limit > 0
    # The step may be a median and the wait a mean, which can then be the longer of the two.
    loader = TimedLoader(min(wait_ns, step_ns) / 1e3, workers, worker_limit) if has_loader else None
    return replace(trace, timed_step_us=step_ns / 1e3, timed_loader=loader)


def read(path: Path, content: str | None = None) -> Trace:
    collector = (content is None and _read_in_parallel(path)) or _Collector().read(EventStream(path, Event, content))
    header = {key: msgspec.Raw(value) for key, value in collector.header.items()}
    trace = replace(collector.trace(), world=kineto_comms.world(header, collector.clock.origin))
    trace = _with_timing(trace, header)
    try:
        devices = msgspec.json.decode(header.get("deviceProperties", b"[]"), type=list[_Device] | None) or []
    except (msgspec.ValidationError, UnicodeDecodeError) as error:
        raise InputError.at(path, None, f"deviceProperties is malformed: {error}") from error
    gpus = {device.id: gpu for device in devices if (gpu := device.reported()).name or gpu.sms}
    common_gpu = next(iter(gpus.values())) if len({(gpu.name, gpu.sms) for gpu in gpus.values()}) == 1 else None
    used = factorize(trace.launches.device)[1].tolist()
    trace = replace(trace, world=trace.world._replace(gpus=len(devices)))
    return replace(trace, gpus={(0, device): reported for device in used if (reported := gpus.get(device, common_gpu))})
