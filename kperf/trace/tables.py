"""A trace as every reader delivers it: tables of launches, host calls and ranges. Times are whole nanoseconds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kperf.records import ReportedGpu
from kperf.records.messages import Message
from kperf.records.names import COPIES_WITHIN_GPU

Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bools: TypeAlias = NDArray[np.bool_]

NONE = -1  # in a column of ids or indices
NEVER = 2**62  # the end of a range that has none
THREAD_BITS = 24  # a thread's id is its process's id, shifted left by this, plus its own


class Block(NamedTuple):
    """What one block of a launch takes. None stands for unknown."""

    threads: int | None = None
    registers: int | None = None  # of a thread
    smem_bytes: int | None = None
    occupancy_pct: float | None = None  # where the profiler has worked it out
    occupancy_limit: str | None = None

    @classmethod
    def of(cls, sizes: Iterable[int | None], registers: int | None, smem_bytes: int | None) -> "Block":
        """Figures that no GPU allows are unknown."""
        listed = [size or 0 for size in sizes]
        threads = math.prod(listed) if listed else 0
        return cls(
            threads if 0 < threads <= 2048 else None,
            registers if registers and 0 < registers <= 1024 else None,
            smem_bytes if smem_bytes is not None and 0 <= smem_bytes < 2**24 else None,
        )


class Symbol(NamedTuple):
    """What was launched."""

    kind: str  # kernel, memset, memcpy or graph
    name: str  # a kernel's full name, else the label: [memset], [memcpy HtoD], [graph]
    grid: str = ""
    bytes: int | None = None
    table: str = ""  # what its row numbers refer to
    graph: int | None = None
    op: str = ""  # where the profiler itself names the launch's op, as XLA's does
    pageable: bool = False  # a copy whose host memory is not pinned
    message: Message | None = None  # where the profiler states it on a collective's kernel
    block: Block = Block()

    @property
    def shape(self) -> str:
        keys = {"grid": self.grid or None, "bytes": self.bytes, "graph": self.graph}
        return " ".join(f"{key}={value}" for key, value in keys.items() if value is not None)

    @property
    def leaves_gpu(self) -> bool:
        return self.kind == "memcpy" and self.name not in COPIES_WITHIN_GPU


class FrameworkOp(NamedTuple):
    """A range that the framework opened itself. The rest is JSON, parsed only if it launched something."""

    name: str
    dims: bytes = b""
    types: bytes = b""
    values: bytes = b""
    strides: bytes = b""
    counted: tuple[float, float] | None = None  # the bytes and FLOPs of a generated kernel, by its compiler's count


class Frame(NamedTuple):
    """A call of a Python function, named as `train.py(82): step`."""

    name: str


Text: TypeAlias = str | FrameworkOp | Frame


def name_of(text: Text) -> str:
    return text if isinstance(text, str) else text.name


@dataclass(frozen=True)
class Columns:
    """Columns of one length, which nobody can write to."""

    def __post_init__(self) -> None:
        for column in fields(self):
            getattr(self, column.name).setflags(write=False)

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self, rows: Ints | Bools) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    def extended(self, more: Self) -> Self:
        return type(self)(*(np.append(getattr(self, c.name), getattr(more, c.name)) for c in fields(self)))


@dataclass(frozen=True)
class Launches(Columns):
    start: Ints
    end: Ints
    process: Ints
    device: Ints
    stream: Ints
    symbol: Ints
    row: Ints
    thread: Ints  # that issued it, or NONE
    issued: Ints  # when that thread began to issue it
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
    """Host ranges that say what the collective launched in them carries."""

    start: Ints
    end: Ints
    thread: Ints
    message: Ints  # index into the trace's messages
    sequence: Ints  # or NONE
    source: Ints  # where notes of several sources disagree, the lowest is right


class GpuMetrics(NamedTuple):
    """Samples of one GPU. Each is the mean over the interval that ends at its time."""

    time: Ints
    figures: Mapping[str, NDArray[np.float64]]  # named as in kperf.records.counters
    peak_gbs: float | None  # that `dram_pct` is a share of


class World(NamedTuple):
    """What the file says of its place in a job."""

    rank: int | None = None
    size: int | None = None
    host: str | None = None
    origin: int = 0  # the time 0 of the trace, on its machine's clock


class Captures(NamedTuple):
    """Where and when each graph node was recorded."""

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
    boards: Mapping[tuple[int, int], int] = field(default_factory=dict)  # the physical GPU, where it is known
    timing: str = "trace"
    counters: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # indexed by a launch's row
    metrics: Mapping[int, GpuMetrics] = field(default_factory=dict)  # by board
    allocated: Mapping[int, tuple[Ints, Ints]] = field(default_factory=dict)  # by device: times, and the bytes in use
    call_kernels: Mapping[int, str] = field(default_factory=dict)  # the kernel that a call with no launch names
    warnings: tuple[str, ...] = ()
    notes: Notes | None = None
    messages: Sequence[Message] = ()
    world: World = field(default_factory=World)
    timed_step_us: float | None = None  # a step of the PyTorch profiler, timed before that started

    def warning(self, *texts: str) -> "Trace":
        """The same trace with more warnings."""
        return replace(self, warnings=(*self.warnings, *texts))

    def per_launch(self, per_symbol: Sequence[bool]) -> Bools:
        return _of_each(per_symbol, self.launches.symbol)

    def per_range(self, per_text: Sequence[bool]) -> Bools:
        return _of_each(per_text, self.ranges.text)

    def per_call(self, per_name: Sequence[bool]) -> Bools:
        return _of_each(per_name, self.host_calls.name)


def _of_each(per_code: Sequence[bool], codes: Ints) -> Bools:
    return np.array(per_code, bool).take(codes) if any(per_code) else np.zeros(len(codes), bool)
