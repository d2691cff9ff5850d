"""Reads the collectives of an nsys export, and its rank in a job.

NCCL's NVTX ranges carry their communicator and size in a payload, which `nsys export --include-blobs=true` keeps.
"""

import re
import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kperf.ingest.nsys.sqlite_tables import Export
from kperf.records import launcher, messages
from kperf.records.messages import Message
from kperf.trace.builder import Interned
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Notes, World

_HEADER = struct.Struct("<4Q")  # a payload's domain, schema, size and offset
_COMMUNICATOR = "NCCL communicator ID"
_SIZE = "Message size [bytes]"
_PEER = "Peer rank"
_RANKS = "No. of ranks"
_RANK = "Rank"
_PARENT = "Parent NCCL communicator ID"
_KEY = "Key"
_FORMATS = dict.fromkeys((_COMMUNICATOR, _PARENT, _SIZE), "<Q") | dict.fromkeys((_PEER, _RANKS, _RANK, _KEY), "<i")
_MESSAGE_BYTES_LIMIT = NEVER >> 24  # a larger size is corrupt, and could overflow when multiplied by the group size


class _Call(NamedTuple):
    start: int
    end: int
    thread: int
    name: str
    payload: dict[str, int]


def _calls(export: Export) -> list[_Call]:
    """Returns the NVTX ranges of NCCL's calls, with their decoded payloads."""
    if "binaryData" not in export.columns("NVTX_EVENTS") or "NVTX_PAYLOAD_SCHEMA_ENTRIES" not in export.tables:
        return []
    names = export.strings_where("value glob 'nccl[A-Z]*' and length(value) < 40")
    if not names:
        return []
    schemas: dict[int, dict[str, int]] = defaultdict(dict)
    for schema, name, offset in export.rows('select schemaId, name, "offset" from NVTX_PAYLOAD_SCHEMA_ENTRIES'):
        if name in _FORMATS:
            schemas[schema][name] = offset or 0
    rows = export.rows(
        'select start, "end", globalTid, textId, binaryData from NVTX_EVENTS where "end" >= start and globalTid > 0 '
        f"and textId in ({','.join(map(str, names))})"
    )
    return [_Call(start, end, thread, names[text], _payload(blob, schemas)) for start, end, thread, text, blob in rows]


def _payload(blob: object, schemas: dict[int, dict[str, int]]) -> dict[str, int]:
    if not isinstance(blob, bytes):
        return {}
    try:
        _, schema, _, start = _HEADER.unpack_from(blob)
        return {
            name: struct.unpack_from(_FORMATS[name], blob, start + offset)[0]
            for name, offset in schemas[schema].items()
        }
    except (struct.error, OverflowError):
        return {}


def _communicators(calls: list[_Call]) -> dict[tuple[int, int], tuple[int, int | None]]:
    """Returns, by communicator and process, the communicator's size and the process's rank in it.

    The calls that create and destroy a communicator record both. A split records only its parent's, so its own are
    known only if the file has all of the parent's ranks.
    """
    groups: dict[tuple[int, int], tuple[int, int | None]] = {}
    with_size = [call for call in calls if call.payload.get(_COMMUNICATOR) and _RANKS in call.payload]
    children = defaultdict(list)
    parents = defaultdict(set)
    for call in (call for call in with_size if {_PARENT, _KEY, _RANK} <= call.payload.keys()):
        children[call.payload[_COMMUNICATOR]].append(call)
        parents[call.payload[_PARENT]].add(call.payload[_RANK])
    for communicator, members in children.items():
        if len(parents[members[0].payload[_PARENT]]) == members[0].payload[_RANKS]:
            for rank, call in enumerate(sorted(members, key=lambda call: (call.payload[_KEY], call.payload[_RANK]))):
                groups[communicator, call.thread >> THREAD_BITS] = len(members), rank
    for call in (call for call in with_size if not re.search("Split|Shrink|Grow", call.name)):
        groups[call.payload[_COMMUNICATOR], call.thread >> THREAD_BITS] = call.payload[_RANKS], call.payload.get(_RANK)
    return groups


def notes(export: Export) -> tuple[Notes, list[Message]]:
    """Returns NCCL's ranges as notes, and the messages that they index."""
    calls = _calls(export)
    communicators = _communicators(calls)
    distinct = Interned()
    rows = []
    for call, kind in ((call, kind) for call in calls if (kind := messages.kind_of(call.name))):
        communicator = call.payload.get(_COMMUNICATOR)
        size = call.payload.get(_SIZE)
        group_size, group_rank = communicators.get((communicator or 0, call.thread >> THREAD_BITS), (None, None))
        if size is not None and size >= _MESSAGE_BYTES_LIMIT:
            size = None
        group = f"{communicator:x}" if communicator else ""
        message = Message(kind, group_size=group_size, group=group, place=group_rank, peer=call.payload.get(_PEER))
        message = message._replace(share=size) if kind in messages.IN_SHARES else message._replace(bytes=size)
        rows.append((call.start, call.end, call.thread, distinct[message.sized()], NONE, 0))
    return Notes(*np.array(rows, np.int64).reshape(-1, 6).T), list(distinct)


def world(export: Export) -> World:
    """Returns the rank, world size, host and start time that the export records."""

    def column(table: str, name: str, condition: str = "1") -> list[object]:
        present = name in export.columns(table)
        return [row[0] for row in export.rows(f"select {name} from {table} where {condition}")] if present else []

    # Only the variables that hold a rank are read: the environment may hold secrets.
    wanted = " or ".join(f"value glob '{name}=*'" for pair in launcher.VARIABLES for name in pair)
    settings = [str(setting).partition("=") for setting in column("META_DATA_CAPTURE", "value", wanted)]
    rank, size = launcher.rank_in({name: value.strip('"') for name, _, value in settings}) or (None, None)
    hosts = column("TARGET_INFO_SYSTEM_ENV", "value", "name = 'Hostname'")
    starts = [start for start in column("TARGET_INFO_SESSION_START_TIME", "utcEpochNs") if isinstance(start, int)]
    origin = starts[0] if starts and 0 < starts[0] < NEVER else 0
    gpus = len(column("TARGET_INFO_GPU", "id"))
    return World(rank=rank, size=size, host=str(hosts[0]) if hosts else None, origin=origin, gpus=gpus)
