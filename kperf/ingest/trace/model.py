"""A trace as every reader delivers it: columns of launches and of ranges. Times are whole nanoseconds."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kperf.names import COPIES_WITHIN_GPU
from kperf.records import ReportedGpu

Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bools: TypeAlias = NDArray[np.bool_]

NONE = -1  # in a column of ids or indices
NEVER = 2**62  # the end of a range that has none
THREAD_BITS = 24  # a thread's id is its process's id, shifted left by this, plus its own


class Symbol(NamedTuple):
    """What was launched."""

    kind: str  # kernel, memset, memcpy or graph
    name: str  # a kernel's full name, else the label: [memset], [memcpy HtoD], [graph]
    grid: str = ""
    bytes: int | None = None
    table: str = ""  # what its row numbers refer to
    graph: int | None = None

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


@dataclass
class Launches:
    start: Ints
    end: Ints
    process: Ints
    device: Ints
    stream: Ints
    symbol: Ints
    row: Ints
    thread: Ints  # of the API call, or NONE
    issued: Ints  # the time of the API call
    replay: Ints  # one id per graph replay, or NONE
    node: Ints  # index into the trace's captures, or NONE

    def __len__(self) -> int:
        return len(self.start)

    def keep(self, index: Ints) -> None:
        """Selects in place, a column at a time, so that only one column is ever held twice."""
        for column in fields(self):
            setattr(self, column.name, getattr(self, column.name)[index])


@dataclass
class Ranges:
    start: Ints
    end: Ints
    thread: Ints
    text: Ints  # index into the trace's texts
    domain: Ints  # 0 is the default


class Captures(NamedTuple):
    """Where and when each graph node was recorded."""

    thread: Ints
    time: Ints


@dataclass
class Trace:
    format: str
    launches: Launches
    symbols: list[Symbol]
    ranges: Ranges
    texts: list[str | FrameworkOp]
    captures: Captures | None = None
    gpus: dict[tuple[int, int], ReportedGpu] = field(default_factory=dict)  # by process and device
    boards: dict[tuple[int, int], int] = field(default_factory=dict)  # the physical GPU, where it is known
    timing: str = "trace"
    counters: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # indexed by a launch's row
    warnings: list[str] = field(default_factory=list)


class Interned(dict[Any, int]):
    """Numbers values in the order in which they are first looked up."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class TraceBuilder:
    """For readers that meet events one at a time."""

    def __init__(self) -> None:
        self.symbols, self.texts = Interned(), Interned()
        self._launches, self._ranges = array("q"), array("q")

    def launch(
        self,
        symbol: Symbol,
        start: int,
        end: int,
        row: int,
        *,
        process: int = 0,
        device: int = 0,
        stream: int = 0,
        thread: int = NONE,
        issued: int = 0,
    ) -> None:
        if not (abs(start) < NEVER and abs(end) < NEVER):
            start = end = 0  # rejected later, with the other launches that have no duration
        self._launches.extend(
            (start, end, process, device, stream, self.symbols[symbol], row, thread, issued, NONE, NONE)
        )

    def range(self, text: str | FrameworkOp, start: int, end: int, thread: int, domain: int = 0) -> None:
        if -NEVER < start <= end:
            self._ranges.extend((min(start, NEVER), min(end, NEVER), thread, self.texts[text], domain))

    def build(self, format: str) -> Trace:
        launches = Launches(*columns(self._launches, len(fields(Launches))))
        ranges = Ranges(*columns(self._ranges, len(fields(Ranges))))
        return Trace(format, launches, list(self.symbols), ranges, list(self.texts))


def columns(rows: "array[int]", width: int) -> list[Ints]:
    return [column.copy() for column in np.frombuffer(rows, np.int64).reshape(-1, width).T]
