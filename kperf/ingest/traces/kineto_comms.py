"""Reads the collectives of a PyTorch trace, and its rank in a job."""

import math
import re
from array import array
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec

from kperf import limits
from kperf.ingest.traces.chrome import parse_int
from kperf.records import dtypes, messages
from kperf.records.messages import Message
from kperf.trace.builder import Interned, append, columns
from kperf.trace.tables import NEVER, NONE, Ints, Notes, World

NOTHING = msgspec.Raw(b"")
# The sources of notes, the most trustworthy first.
_STATED, _BASE_OP, _RANGE, _OTHER_OP = range(4)
_PEERS = re.compile(r" (\d{1,9})(?:->|<-)(\d{1,9})$")
# Larger values are corrupt.
_MAX_RANKS = 2**24
_MAX_ELEMENTS = limits.COUNT >> 28
_SEQUENCE_LIMIT = 2**48


class Args(msgspec.Struct, gc=False):
    """The arguments of an event that may describe a collective."""

    dims: msgspec.Raw = msgspec.field(default=NOTHING, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=NOTHING, name="Input type")
    values: msgspec.Raw = msgspec.field(default=NOTHING, name="Concrete Inputs")
    collective: Any = msgspec.field(default=None, name="Collective name")
    elements_in: Any = msgspec.field(default=None, name="In msg nelems")
    elements_out: Any = msgspec.field(default=None, name="Out msg nelems")
    dtype: Any = None
    group_size: Any = msgspec.field(default=None, name="Group size")
    group: Any = msgspec.field(default=None, name="Process Group Name")
    ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    source: Any = msgspec.field(default=None, name="Src Rank")
    destination: Any = msgspec.field(default=None, name="Dst Rank")
    sequence: Any = msgspec.field(default=None, name="Seq")


def _bounded(value: Any, maximum: int = _MAX_RANKS) -> int | None:
    return parse_int(value) if 0 <= parse_int(value) <= maximum else None


def _listed(raw: msgspec.Raw) -> list[Any]:
    try:
        return msgspec.json.decode(raw, type=list)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []


def _bytes(elements: int | None, dtype: Any) -> int | None:
    name = dtypes.find(dtype) if isinstance(dtype, str) else None
    if elements is None or name is None or elements > _MAX_ELEMENTS:
        return None
    return round(elements * dtypes.DTYPES[name].width)


def _tensor_bytes(args: Args) -> list[int]:
    """Returns the size of each argument that is a tensor of a known dtype."""
    sizes = []
    for dims, dtype in zip(_listed(args.dims), _listed(args.types), strict=False):
        is_tensor = isinstance(dims, list) and all(type(size) is int and size >= 0 for size in dims)
        if is_tensor and (size := _bytes(math.prod(dims), dtype)) is not None:
            sizes.append(size)
    return sizes


@lru_cache(maxsize=256)
def _layout(listed: str) -> tuple[int | None, int | None]:
    """Returns a group's first rank and its stride. The profiler truncates a long list of ranks with three dots."""
    ranks = [int(rank) for rank in re.findall(r"\d{1,9}", listed.partition("...")[0])]
    strides = {after - before for before, after in pairwise(ranks)}
    first_rank = ranks[0] if ranks else None
    stride = strides.pop() if len(strides) == 1 and min(strides) > 0 else None
    return first_rank, stride


def stated(args: Args) -> Message | None:
    """Returns the message that PyTorch 2.2 and later record on `record_param_comms` and on the collective's kernel."""
    if not isinstance(args.collective, str) or not (kind := messages.kind_of(args.collective)):
        return None
    group_size = _bounded(args.group_size) or None
    sent, received = (
        _bytes(_bounded(elements, NEVER), args.dtype) for elements in (args.elements_in, args.elements_out)
    )
    size = max(sent or 0, received or 0) or None
    is_share = kind == "allgather" and sent == received and group_size != 1
    other_end = args.source if kind == "recv" else args.destination
    peer = _bounded(other_end) if kind in messages.POINT_TO_POINT else None
    group = "" if args.group is None else str(args.group)
    first, stride = _layout(str(args.ranks))
    message = Message(kind, group_size=group_size, group=group, first=first, stride=stride, peer_rank=peer)
    return message._replace(share=size).sized() if is_share else message._replace(bytes=size)


@lru_cache(maxsize=1 << 14)
def is_noted(name: str) -> bool:
    """Returns whether a range or an op of this name describes a collective."""
    if name == "record_param_comms" or name.startswith(("nccl:", "rccl:")):
        return True
    is_extension_op = "::" in name and not name.startswith(("aten::", "autograd::"))
    return is_extension_op and messages.kind_of(name) in ("allreduce", "allgather", "reducescatter")


def _from_param_comms(args: Args) -> tuple[Message | None, int]:
    """Returns the message and sequence number of a `record_param_comms` event.

    Older versions have no named arguments, but the second input is the sequence number and the last the group's size.
    """
    values = _listed(args.values)
    has_inputs = len(values) in (8, 10)
    sequence = parse_int(args.sequence, parse_int(values[1]) if has_inputs else NONE)
    sequence = sequence if sequence < _SEQUENCE_LIMIT else NONE
    if args.collective is not None:
        return stated(args), sequence
    return Message(group_size=_bounded(values[-1]) or None) if has_inputs else None, sequence


def _from_tensors(name: str, args: Args) -> tuple[Message, int]:
    """Returns the message of a range or an op that records only its tensors, and the source of that note."""
    kind = messages.kind_of(name)
    sizes = _tensor_bytes(args)
    if name.startswith("c10d::") and kind != "allreduce" and len(sizes) == 2 and min(sizes):
        return Message(kind, max(sizes), group_size=_bounded(max(sizes) // min(sizes))), _BASE_OP
    size = sizes[0] if sizes else None
    message = Message(kind, share=size) if kind in ("allgather", "gather") else Message(kind, size)
    if peers := _PEERS.search(name):
        message = message._replace(place=int(peers[1]), peer=int(peers[2]))
    return message, _OTHER_OP if "::" in name else _RANGE


class Collector:
    def __init__(self) -> None:
        self.messages = Interned()
        self._rows = array("q")

    def add(self, name: str, args: Args, start: int, end: int, thread: int) -> None:
        sequence = NONE
        source = _STATED
        if name == "record_param_comms":
            message, sequence = _from_param_comms(args)
        else:
            message, source = _from_tensors(name, args)
        if message and message != Message() and start <= end < NEVER:
            self._rows.extend((start, end, thread, self.messages[message], sequence, source))

    def extend(self, later: "Collector", threads: Ints) -> None:
        append(self._rows, later._rows, 6, {2: threads, 3: self.messages.numbers(later.messages)})

    def notes(self) -> Notes:
        return Notes(*columns(self._rows, 6))


def world(header: Mapping[str, msgspec.Raw], first_event_ns: int) -> World:
    """Returns the rank, world size, host and time origin that the trace's header reports."""

    def value(key: str) -> Any:
        try:
            return msgspec.json.decode(header.get(key, b"null"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    info = value("distributedInfo")
    host = value("host_name")
    rank, size = (_bounded(info.get(key)) if isinstance(info, dict) else None for key in ("rank", "world_size"))
    origin = first_event_ns + parse_int(value("baseTimeNanoseconds"), 0)
    return World(rank, size, host if isinstance(host, str) else None, origin if abs(origin) < NEVER else 0)
