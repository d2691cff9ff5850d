"""The tables that every trace reader produces: launches, host calls and ranges. Times are integer nanoseconds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kperf.records import ReportedGpu
from kperf.records.counters import SourceLine
from kperf.records.messages import Message
from kperf.records.names import COPIES_WITHIN_GPU
from kperf.records.sample import TimedLoader

Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bools: TypeAlias = NDArray[np.bool_]

NONE = -1  # marks a missing value in a column of ids or indices
NEVER = 2**62  # the end time of a range that was never closed
THREAD_BITS = 24  # a global thread id is `process_id << THREAD_BITS | thread_id`

# No GPU allows more than these, so a larger value in a trace is corrupt.
_MAX_BLOCK_THREADS = 2048
_MAX_REGISTERS = 1024
_SMEM_BYTES_LIMIT = 2**24


class Block(NamedTuple):
    """The resources that one thread block of a launch uses. None means unknown."""

    threads: int | None = None
    registers: int | None = None  # per thread
    smem_bytes: int | None = None
    occupancy_pct: float | None = None  # set if the profiler computed it
    occupancy_limit: str | None = None

    @classmethod
    def of(cls, sizes: Iterable[int | None], registers: int | None, smem_bytes: int | None) -> "Block":
        """Returns the block with dimensions `sizes`. Values that no GPU allows become unknown."""
        dimensions = [size or 0 for size in sizes]
        threads = math.prod(dimensions) if dimensions else 0
        return cls(
            threads if 0 < threads <= _MAX_BLOCK_THREADS else None,
            registers if registers and 0 < registers <= _MAX_REGISTERS else None,
            smem_bytes if smem_bytes is not None and 0 <= smem_bytes < _SMEM_BYTES_LIMIT else None,
        )


class Symbol(NamedTuple):
    """A kernel, memset, memcpy or graph with its launch configuration. Identical launches share one symbol."""

    kind: str  # kernel, memset, memcpy or graph
    name: str  # a kernel's full name, or a label such as [memset], [memcpy HtoD] or [graph]
    grid: str = ""
    bytes: int | None = None
    table: str = ""  # the table of the input file that `Launches.row` refers to
    graph: int | None = None
    op: str = ""  # set if the profiler names the launch's op, as XLA's does
    pageable: bool = False  # a copy whose host memory is not pinned
    message: Message | None = None  # set if the profiler records it on a collective's kernel
    block: Block = Block()

    @property
    def shape(self) -> str:
        keys = {"grid": self.grid or None, "bytes": self.bytes, "graph": self.graph}
        return " ".join(f"{key}={value}" for key, value in keys.items() if value is not None)

    @property
    def leaves_gpu(self) -> bool:
        return self.kind == "memcpy" and self.name not in COPIES_WITHIN_GPU


class FrameworkOp(NamedTuple):
    """A range that the framework opened for an op. Its arguments are JSON, parsed only if the op launched something."""

    name: str
    dims: bytes = b""
    types: bytes = b""
    values: bytes = b""
    strides: bytes = b""
    counted: tuple[float, float] | None = None  # a generated kernel's bytes and FLOPs, as its compiler counted them


class Frame(NamedTuple):
    """A call of a Python function, named as `train.py(82): step`."""

    name: str


Text: TypeAlias = str | FrameworkOp | Frame


def name_of(text: Text) -> str:
    return text if isinstance(text, str) else text.name


@dataclass(frozen=True)
class Columns:
    """A table of read-only NumPy columns of equal length."""

    def __post_init__(self) -> None:
        for column in fields(self):
            getattr(self, column.name).setflags(write=False)

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self, rows: Ints | Bools) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    def extended(self, more: Self) -> Self:
        return type(self)(
            *(np.append(getattr(self, column.name), getattr(more, column.name)) for column in fields(self))
        )


@dataclass(frozen=True)
class Launches(Columns):
    start: Ints
    end: Ints
    process: Ints
    device: Ints
    stream: Ints
    symbol: Ints
    row: Ints  # position in the input file, for error messages and counters
    thread: Ints  # the host thread that issued the launch, or NONE
    issued: Ints  # when the launching API call began
    call: Ints  # index into the trace's host calls, or NONE
    replay: Ints  # one id per graph replay, or NONE
    node: Ints  # index into the trace's captures, or NONE


@dataclass(frozen=True)
class HostCalls(Columns):
    """Calls of the CUDA or HIP API. A reader may leave out queries, which neither launch nor wait."""

    start: Ints
    end: Ints
    thread: Ints
    name: Ints  # index into the trace's call names


@dataclass(frozen=True)
class Ranges(Columns):
    start: Ints
    end: Ints
    thread: Ints
    text: Ints  # index into the trace's texts
    domain: Ints  # 0 is the default


@dataclass(frozen=True)
class Notes(Columns):
    """Host ranges that describe the message of the collective launched inside them."""

    start: Ints
    end: Ints
    thread: Ints
    message: Ints  # index into the trace's messages
    sequence: Ints  # the collective's sequence number, or NONE
    source: Ints  # where notes disagree, the one with the lowest source is trusted


class GpuMetrics(NamedTuple):
    """Samples of one GPU. Each is the mean over the interval that ends at its time."""

    time: Ints
    figures: Mapping[str, NDArray[np.float64]]  # named as in kperf.records.counters
    peak_gbs: float | None  # the bandwidth that `dram_pct` is a percentage of

    @property
    def period(self) -> int:
        """The sampling interval. It is not the median, since `kperf profile` keeps few samples of a long launch."""
        return int(np.quantile(np.diff(self.time), 0.02))


class World(NamedTuple):
    """The rank, world size and host that the trace file reports."""

    rank: int | None = None
    size: int | None = None
    host: str | None = None
    origin: int = 0  # the trace's time 0, on its machine's clock
    gpus: int = 0  # how many of its machine's GPUs the file lists


class Captures(NamedTuple):
    """The thread and time at which each CUDA graph node was captured."""

    thread: Ints
    time: Ints


@dataclass(frozen=True)
class Trace:
    format: str
    launches: Launches
    symbols: Sequence[Symbol]
    ranges: Ranges
    texts: Sequence[Text]
    host_calls: HostCalls
    call_names: Sequence[str]
    captures: Captures | None = None
    gpus: Mapping[tuple[int, int], ReportedGpu] = field(default_factory=dict)  # by process and device
    # the physical GPU, by process and device, where known
    boards: Mapping[tuple[int, int], int] = field(default_factory=dict)
    timing: str = "trace"
    counters: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # indexed by a launch's row
    source_lines: Mapping[int, dict[str, SourceLine]] = field(default_factory=dict)  # by a launch's row
    metrics: Mapping[int, GpuMetrics] = field(default_factory=dict)  # by board
    allocated: Mapping[int, tuple[Ints, Ints]] = field(default_factory=dict)  # by device: times, and the bytes in use
    # by process and device: the most bytes in use at once, where the file is sure to list all that a kernel can reach
    peak_allocated: Mapping[tuple[int, int], int] = field(default_factory=dict)
    # by host call: the kernel that it names, if its launch was not recorded
    call_kernels: Mapping[int, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: Notes | None = None
    messages: Sequence[Message] = ()
    world: World = field(default_factory=World)
    timed_step_us: float | None = None  # the step time measured before the PyTorch profiler started
    timed_loader: TimedLoader | None = None

    def warning(self, *texts: str) -> "Trace":
        """Returns a copy of the trace with these warnings added."""
        return replace(self, warnings=(*self.warnings, *texts))

    def per_launch(self, per_symbol: Sequence[bool]) -> Bools:
        return _expand_flags(per_symbol, self.launches.symbol)

    def per_range(self, per_text: Sequence[bool]) -> Bools:
        return _expand_flags(per_text, self.ranges.text)

    def per_call(self, per_name: Sequence[bool]) -> Bools:
        return _expand_flags(per_name, self.host_calls.name)


def _expand_flags(per_code: Sequence[bool], codes: Ints) -> Bools:
    return np.array(per_code, bool).take(codes) if any(per_code) else np.zeros(len(codes), bool)
