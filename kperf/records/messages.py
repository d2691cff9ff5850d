"""Describes a collective's message and group, and the log of one rank's collectives that the database stores."""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

# Each kind's spellings in NCCL, PyTorch and the serving engines. The first match wins.
_SPELLINGS = {
    "reducescatter": "reducescatter|userbuffers.*gpu(rr|rw|mc)rs",
    "allgather": "allgather|userbuffers.*gpu(rr|rw|mc)ag",
    "allreduce": "allreduce|barrier|crossdevicereduce|userbuffers.*sum",
    "alltoall": "alltoall|all2all",
    "broadcast": "broadcast|bcast",
    "sendrecv": "sendrecv",
    **{
        kind: f"^(nccl|rccl|c10d|kuserbuffers(push|pull))?(devkernel|kernel)?{kind}"
        for kind in ("send", "recv", "reduce", "gather", "scatter")
    },
}
KINDS = tuple(_SPELLINGS)
POINT_TO_POINT = ("send", "recv", "sendrecv")
ENDS_TOGETHER = ("allreduce", "allgather", "reducescatter", "alltoall", "")  # no rank can finish before all have begun
IN_SHARES = ("allgather", "reducescatter", "alltoall", "gather", "scatter")  # the trace may give only one rank's part


class Message(NamedTuple):
    """One collective's kind, size and group. None and "" mean that the trace does not say."""

    kind: str = ""
    bytes: int | None = None  # as nccl-tests counts them: the whole buffer, even for an all-gather
    share: int | None = None  # one rank's part of the bytes, where only that is recorded
    group_size: int | None = None
    group: str = ""  # its name
    first: int | None = None  # the group's first rank
    stride: int | None = None  # between its ranks
    place: int | None = None  # this rank's index in the group
    peer: int | None = None  # the index in the group of the other end of a send or a receive
    peer_rank: int | None = None  # the other end's global rank

    def sized(self) -> "Message":
        """Returns the message with `bytes` computed from `share`, if that is all that was recorded."""
        if self.bytes is None and self.share is not None and self.group_size:
            return self._replace(bytes=self.share * self.group_size)
        return self

    def may_share_a_machine(self, gpus: int, world_size: int | None) -> bool:
        """Returns whether its ranks would be on one machine, if each machine runs `gpus` consecutive ranks."""
        if self.group_size == 1:
            return True
        if self.kind in POINT_TO_POINT or not self.group_size:
            return max(world_size or 0, 2) <= gpus
        first = self.first or 0
        return gpus > 0 and first // gpus == (first + (self.stride or 1) * (self.group_size - 1)) // gpus


def merged(descriptions: Iterable[Message]) -> Message:
    """Returns a message with each field taken from the first description that has it."""
    fields = zip(*descriptions, Message(), strict=True)
    return Message._make(
        next((value for value in values if value not in (None, "")), values[-1]) for values in fields
    ).sized()


@lru_cache(maxsize=1 << 12)
def kind_of(name: str) -> str:
    """Returns the kind of collective that an op, a range or a kernel is named after, or ""."""
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    return next((kind for kind, pattern in _SPELLINGS.items() if re.search(pattern, letters)), "")


def bus_factor(kind: str, group_size: int | None) -> float | None:
    """Returns how many times the message crosses a rank's link, which turns nccl-tests' algbw into its busbw."""
    if kind in (*POINT_TO_POINT, "broadcast", "reduce"):
        return 1.0
    if not kind or not group_size:
        return None
    return (2 if kind == "allreduce" else 1) * (group_size - 1) / group_size


class Log(msgspec.Struct, frozen=True):
    """A rank's collectives as columns, sorted by start. Times are nanoseconds."""

    messages: list[Message]
    message: list[int]
    sequence: list[int]  # its sequence number in its group, or -1
    start: list[int]  # after `origin`
    duration: list[int]
    # The time in which nothing else runs, and the parts of that at the collective's very start and very end.
    exposed: list[int]
    head: list[int]
    tail: list[int]
    line: list[int]  # the index of its timeline, or -1 if it was issued before the capture
    step: list[int]  # from 1
    origin: int = 0  # on its machine's clock
    is_cut: bool = False  # the rank had more collectives than the limit


def pack(log: Log) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(log))


def unpack(data: bytes) -> Log:
    return msgspec.msgpack.decode(zlib.decompress(data), type=Log)
