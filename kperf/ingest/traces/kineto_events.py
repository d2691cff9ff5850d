"""Defines the events of a PyTorch trace, classifies them, and turns a batch of them into columns."""

from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kperf.ingest.traces import chrome, kineto_comms
from kperf.ingest.traces.chrome import Clock, text
from kperf.parsing import files
from kperf.trace import vocabulary
from kperf.trace.builder import Interned
from kperf.trace.tables import Bools, Frame, FrameworkOp, Ints, Text

_NOTHING = kineto_comms.NOTHING
LAUNCHES = {"kernel": "kernel", "gpu_memcpy": "memcpy", "memcpy": "memcpy", "gpu_memset": "memset", "memset": "memset"}
_NUL = b"\0"  # never occurs in JSON; joining raw values and splitting them is faster than converting each
_ANNOTATION = "user_annotation"
_FRAME = "python_function"
_GPU_TYPES = (1, 6)  # CUDA and HIP, in the events of profile_memory=True


class Args(kineto_comms.Args, gc=False):
    correlation: Any = None
    external: Any = msgspec.field(default=None, name="External id")
    device: Any = None
    stream: Any = None
    bytes: Any = None
    gigabytes: Any = msgspec.field(default=None, name="kernel_num_gb")
    flops: Any = msgspec.field(default=None, name="kernel_flop")
    kernel: msgspec.Raw = _NOTHING
    grid: msgspec.Raw = _NOTHING
    block: msgspec.Raw = _NOTHING
    registers: Any = msgspec.field(default=None, name="registers per thread")
    smem: Any = msgspec.field(default=None, name="shared memory")
    strides: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Strides")
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    change: Any = msgspec.field(default=None, name="Bytes")
    device_type: Any = msgspec.field(default=None, name="Device Type")
    device_id: Any = msgspec.field(default=None, name="Device Id")


class Event(chrome.Event, gc=False):
    cat: str | None = None
    args: Args | None = None


class Role(IntEnum):
    """What an event is. Roles from CALL up happen on the host, and those from RANGE up are ranges."""

    OTHER, ALLOCATION, LAUNCH, CALL, RANGE, OP = range(6)


_NO_ARGS = Args()
_ROLES = {
    **dict.fromkeys(LAUNCHES, Role.LAUNCH),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), Role.CALL),
    **dict.fromkeys((_ANNOTATION, _FRAME), Role.RANGE),
    **dict.fromkeys(("cpu_op", "operator"), Role.OP),
}


class Kind(NamedTuple):
    role: Role
    category: str = ""
    name: str = ""
    is_noted: bool = False  # it describes a collective


class Batch:
    """The events that kperf uses, processed by column, since a Python loop would take longer than decoding them."""

    def __init__(self, events: list[Event], first_row: int, clock: Clock, threads: Interned) -> None:
        rows = [row for row, event in enumerate(events) if (event.ph == "X" and event.cat) or _is_allocation(event)]
        self.events = [events[row] for row in rows]
        self.row = first_row + np.array(rows, np.int64)
        kinds = Interned()
        names = _NUL.join([event.name for event in self.events]).split(_NUL)
        categories = [event.cat if event.ph == "X" else None for event in self.events]
        self.code = kinds.numbers(zip(categories, names, strict=False))
        self.kinds = [_kind(*kind) for kind in kinds]
        self.role = np.array([kind.role for kind in self.kinds], np.int64)[self.code]
        self.is_noted = np.array([kind.is_noted for kind in self.kinds], bool)[self.code]
        self.start, self.end, self.thread = np.zeros((3, len(rows)), np.int64)
        timed = np.flatnonzero(self.role != Role.OTHER)
        on_host = np.flatnonzero(self.role >= Role.CALL)
        self.start[timed], self.end[timed] = clock.intervals(self._at(timed))
        self.thread[on_host] = threads.numbers(map(attrgetter("pid", "tid"), self._at(on_host)))

    def _at(self, rows: Ints) -> list[Event]:
        return [self.events[row] for row in rows.tolist()]

    def args(self, rows: Ints) -> list[Args]:
        return [event.args or _NO_ARGS for event in self._at(rows)]

    def select(self, chosen: Bools) -> Iterator[tuple[Event, Kind, Args, int, int, int, int]]:
        """Yields each chosen event with its kind, arguments, start, end, thread and row."""
        rows = np.flatnonzero(chosen)
        kinds = [self.kinds[code] for code in self.code[rows].tolist()]
        start, end, thread, row = (column[rows].tolist() for column in (self.start, self.end, self.thread, self.row))
        return zip(self._at(rows), kinds, self.args(rows), start, end, thread, row, strict=True)

    def texts(self, ops: Ints, args: list[Args]) -> tuple[Ints, list[Text]]:
        """Returns each event's index into a list of range texts, and that list. `args` are the arguments of `ops`."""
        recorded = [_NUL.join((arg.dims, arg.types, arg.values, arg.strides)) for arg in args]
        counted = [None if arg.gigabytes is None else _counted(arg) for arg in args]
        index = self.code.copy()
        distinct = Interned()
        index[ops] = len(self.kinds) + distinct.numbers(zip(self.code[ops].tolist(), recorded, counted, strict=True))
        texts: list[Text] = [Frame(kind.name) if kind.category == _FRAME else kind.name for kind in self.kinds]
        texts += [
            FrameworkOp._make((self.kinds[code].name, *joined.split(_NUL), work)) for code, joined, work in distinct
        ]
        return index, texts


def _is_allocation(event: Event) -> bool:
    return event.args is not None and event.args.allocated is not None and event.args.device_type in _GPU_TYPES


def _counted(args: Args) -> tuple[float, float] | None:
    if not files.is_number(args.gigabytes) or args.gigabytes <= 0:
        return None
    return 1e9 * args.gigabytes, args.flops if files.is_number(args.flops) else 0


@lru_cache(maxsize=1 << 16)
def _kind(category: str | None, raw_name: bytes) -> Kind:
    if not category:
        return Kind(Role.ALLOCATION)
    category = category.lower()
    name = text(raw_name)
    role = _ROLES.get(category, Role.OTHER)
    is_noted = (role == Role.OP or category == _ANNOTATION) and kineto_comms.is_noted(name)
    # Older releases record annotations as ops.
    if role == Role.OP and "::" not in name and any(vocabulary.is_among(kind, name) for kind in ("steps", "phases")):
        role = Role.RANGE
    return Kind(role, category, name.partition(" at 0x")[0] if category == _FRAME else name, is_noted)
