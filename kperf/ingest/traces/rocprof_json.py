"""Reads the output of `rocprofv3 --output-format json`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.traces import rocprof
from kperf.parsing import files
from kperf.records import ReportedGpu
from kperf.trace.builder import Interned, TraceBuilder
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Block, Symbol, Trace

_KEY = "rocprofiler-sdk-tool"
_GPU = 2  # an agent's type
_Count = Annotated[int, msgspec.Meta(ge=0, lt=NEVER)]


class _Handle(msgspec.Struct, frozen=True, gc=False):
    handle: int = 0


class _Size(msgspec.Struct, frozen=True, gc=False):
    x: _Count = 1
    y: _Count = 1
    z: _Count = 1


class _Correlation(msgspec.Struct, frozen=True, gc=False):
    internal: int = NONE


class _Dispatch(msgspec.Struct, gc=False):
    agent_id: _Handle
    kernel_id: int
    workgroup_size: _Size
    grid_size: _Size
    queue_id: _Handle = _Handle()
    group_segment_size: _Count | None = None


class _Record(msgspec.Struct, gc=False, kw_only=True):
    start_timestamp: _Count
    end_timestamp: _Count
    kind: _Count = 0
    operation: _Count = 0
    thread_id: int = 0
    correlation_id: _Correlation = _Correlation()
    stream_id: _Handle = _Handle()


class _Kernel(_Record, gc=False):
    dispatch_info: _Dispatch


class _Copy(_Record, gc=False):
    src_agent_id: _Handle
    dst_agent_id: _Handle
    bytes: _Count | None = None


class _Records(msgspec.Struct, frozen=True):
    kernel_dispatch: tuple[_Kernel, ...] = ()
    hip_api: tuple[_Record, ...] = ()
    marker_api: tuple[_Record, ...] = ()
    memory_copy: tuple[_Copy, ...] = ()


class _Agent(msgspec.Struct):
    id: _Handle
    type: int = _GPU
    product_name: str = ""
    logical_node_id: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    cu_count: int | None = None
    gfx_target_version: int | None = None


class _Symbol(msgspec.Struct, gc=False):
    kernel_id: int
    kernel_name: str = ""
    formatted_kernel_name: str = ""
    arch_vgpr_count: _Count = 0
    accum_vgpr_count: _Count = 0


class _Domain(msgspec.Struct):
    operations: list[str]


class _Marker(msgspec.Struct):
    key: int
    value: str


class _Strings(msgspec.Struct, frozen=True):
    buffer_records: tuple[_Domain, ...] = ()
    marker_api: tuple[_Marker, ...] = ()

    def operation(self, record: _Record) -> str:
        listed = self.buffer_records[record.kind].operations if record.kind < len(self.buffer_records) else []
        return listed[record.operation] if record.operation < len(listed) else ""


class _Process(msgspec.Struct):
    agents: tuple[_Agent, ...] = ()
    kernel_symbols: tuple[_Symbol, ...] = ()
    strings: _Strings = _Strings()
    buffer_records: _Records = _Records()
    callback_records: dict[str, list[msgspec.Raw]] | None = None


def recognises(head: bytes) -> bool:
    return f'"{_KEY}"'.encode() in head[:200]


def read(path: Path) -> Trace:
    data = b"".join(files.blocks(path, 4 * limits.MIB, limits.ROCPROF_JSON_BYTES)).removeprefix(b"\xef\xbb\xbf")
    try:
        decoded = msgspec.json.decode(data, type=dict[str, list[_Process] | _Process]).get(_KEY, [])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = f"is truncated, or not as rocprofv3 writes it ({error}); capture again with --output-format csv"
        raise InputError.at(path, None, problem) from error
    processes = decoded if isinstance(decoded, list) else [decoded]
    builder = TraceBuilder()
    gpus: dict[tuple[int, int], ReportedGpu] = {}
    for number, process in enumerate(processes):
        gpus |= {(number, device): gpu for device, gpu in _add(builder, number, process).items()}
    trace = replace(builder.build("rocprof"), gpus=gpus)
    if any((process.callback_records or {}).get("counter_collection") for process in processes):
        trace = trace.warning("Its counters are not read; for those, capture with --output-format csv.")
    return rocprof.with_marker_warnings(trace)


def _add(builder: TraceBuilder, number: int, process: _Process) -> dict[int, ReportedGpu]:
    """Adds one process's events to the builder, and returns its GPUs by device."""
    records = process.buffer_records
    strings = process.strings
    threads = Interned()
    queues = Interned()

    def interval(record: _Record) -> tuple[int, int, int]:
        return record.start_timestamp, record.end_timestamp, number << THREAD_BITS | threads[record.thread_id]

    texts = {marker.key: marker.value for marker in strings.marker_api}
    for marker in records.marker_api:
        if (text := texts.get(marker.correlation_id.internal)) and marker.end_timestamp > marker.start_timestamp:
            builder.range(text, *interval(marker))
    calls = {
        call.correlation_id: builder.host_call(strings.operation(call), *interval(call)) for call in records.hip_api
    }
    gpus = {agent.id: agent for agent in process.agents if agent.type == _GPU}

    def launch(record: _Record, row: int, symbol: Symbol, agent: _Handle, queue: _Handle | None) -> None:
        start, end, thread = interval(record)
        builder.launch(
            symbol,
            start,
            end,
            row,
            process=number,
            device=gpus[agent].logical_node_id if agent in gpus else 0,
            stream=queues[record.stream_id, queue],
            thread=thread if texts and not calls else NONE,
            issued=start,
            call=calls.get(record.correlation_id, NONE),
        )

    known = {kernel_symbol.kernel_id: kernel_symbol for kernel_symbol in process.kernel_symbols}
    for row, kernel in enumerate(records.kernel_dispatch):
        info = kernel.dispatch_info
        launch(kernel, row, _symbol(info, known.get(info.kernel_id)), info.agent_id, info.queue_id)
    for row, copy in enumerate(records.memory_copy):
        label = rocprof.copy_label(strings.operation(copy), copy.src_agent_id != copy.dst_agent_id)
        symbol = Symbol("memcpy", label, bytes=copy.bytes, table="memory_copy index")
        launch(copy, row, symbol, copy.src_agent_id if copy.src_agent_id in gpus else copy.dst_agent_id, None)
    return {
        agent.logical_node_id: rocprof.gpu(agent.product_name, agent.cu_count, agent.gfx_target_version)
        for agent in gpus.values()
    }


def _symbol(info: _Dispatch, known: _Symbol | None) -> Symbol:
    known = known or _Symbol(info.kernel_id, f"kernel_{info.kernel_id}")
    items = msgspec.structs.astuple(info.grid_size)
    group = msgspec.structs.astuple(info.workgroup_size)
    block = Block.of(group, known.arch_vgpr_count + known.accum_vgpr_count, info.group_segment_size)
    name = known.formatted_kernel_name or known.kernel_name
    return Symbol("kernel", name, rocprof.grid(items, group), table="kernel_dispatch index", block=block)
