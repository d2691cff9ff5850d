"""Finds the message of each collective, and gives each message size its own site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kperf.records import messages, names, shapes
from kperf.records.messages import Message
from kperf.trace.arrays import group, pick, split
from kperf.trace.builder import Interned
from kperf.trace.nesting import Moments, innermost, open_at
from kperf.trace.ops import unattributed
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.tables import NONE, Bools, Ints, Notes, Trace, World

ACROSS_MACHINES = "its group may span machines, since the trace lists too few GPUs for it"
_WITHIN_A_MACHINE = "its group shares one machine's links"


@dataclass(frozen=True)
class Carried:
    """The message and sequence number of each collective launch."""

    rows: Ints  # indices into the trace's launches
    message: Ints  # index into `messages`
    sequence: Ints
    messages: Sequence[Message]


def carried(trace: Trace, collective: Bools) -> Carried:
    """Returns each collective's message, merged from its kernel's arguments, its enclosing ranges and its name."""
    rows = np.flatnonzero(collective)
    launches = trace.launches.take(rows)
    notes = trace.notes
    known = list(trace.messages)
    descriptions = []
    sequence = np.full(len(rows), NONE)
    if notes and len(rows):
        # The ranges around a graph launch say nothing about the graph's nodes.
        issued = Moments(np.where(launches.replay == NONE, launches.thread, NONE), launches.issued)
        enclosing = [open_at(innermost, notes, notes.source == source, issued) for source in np.unique(notes.source)]
        sequence = pick(notes.sequence, enclosing[0])
        descriptions = [pick(notes.message, note) for note in enclosing]
        descriptions.append(_grouped_messages(notes, known, issued, np.max(enclosing, axis=0) == NONE, launches.device))
    case, first = group(launches.symbol, *descriptions)
    distinct = Interned()
    message_of_case = []
    for row in first.tolist():
        symbol = trace.symbols[launches.symbol[row]]
        noted = [known[description[row]] for description in descriptions if description[row] != NONE]
        named = Message(messages.kind_of(names.short_name(names.demangled(symbol.name))))
        message_of_case.append(distinct[messages.merged([symbol.message or Message(), *noted, named])])
    return Carried(rows, np.array(message_of_case, np.int64)[case], sequence, list(distinct))


def _grouped_messages(notes: Notes, known: list[Message], issued: Moments, lacks_note: Bools, device: Ints) -> Ints:
    """Returns the message of each launch that serves a group of calls, as an index into `known`, or NONE.

    Between `ncclGroupStart` and `ncclGroupEnd`, the kernel is launched after the ranges of all the calls. The combined
    messages are appended to `known`.
    """
    message_of_launch = np.full(len(lacks_note), NONE)
    communicates = np.array([bool(message.kind) and message.group_size != 1 for message in known])[notes.message]
    candidates = notes.take(communicates & (notes.source == 0))
    combined = Interned()
    for thread, thread_notes in split(candidates.thread).items():
        rows = np.arange(len(message_of_launch))[issued.rows.get(thread, slice(0))]
        rows = rows[np.argsort(issued.time[rows], kind="stable")]
        batches = split(np.searchsorted(issued.time[rows], candidates.start[thread_notes]))
        for (first, batch), following in zip(batches.items(), [*batches, len(rows)][1:], strict=True):
            launched = rows[first:following]
            parts = [known[index] for index in candidates.message[thread_notes[batch]]]
            if not len(launched) or not lacks_note[launched[0]]:
                continue
            # One thread may drive several GPUs with one call each. The calls are then divided among its launches.
            gpus = len(set(device[launched[: len(parts)]].tolist()))
            if gpus == 1 or (len(set(parts)) == 1 and len(parts) % gpus == 0):
                message_of_launch[launched[:gpus]] = (
                    len(known) + combined[_combined_message(parts[: len(parts) // gpus])]
                )
    known += combined
    return message_of_launch


def _combined_message(parts: list[Message]) -> Message:
    """Returns one message for grouped calls. Links are full duplex, so the larger of sends and receives counts."""
    kinds = {part.kind for part in parts}
    peers = {(part.peer, part.peer_rank) for part in parts}
    if not kinds <= set(messages.POINT_TO_POINT):
        if len({(part.kind, part.group) for part in parts}) > 1:
            return Message()
        size = sum(part.bytes for part in parts if part.bytes)
        share = sum(part.share for part in parts if part.share)
        return parts[0]._replace(bytes=size or None, share=share or None)
    size = max(sum(part.bytes for part in parts if part.bytes and part.kind == kind) for kind in kinds)
    peer, peer_rank = peers.pop() if len(peers) == 1 else (None, None)
    kind = kinds.pop() if len(kinds) == 1 else "sendrecv"
    return parts[0]._replace(kind=kind, bytes=size or None, peer=peer, peer_rank=peer_rank)


def claim(trace: Trace, calls: Calls, collectives: Carried) -> Calls:
    """Returns the calls with a site for each collective whose size is known. The others stay plain kernels."""
    is_sized = np.array([message.bytes is not None for message in collectives.messages], bool)[collectives.message]
    chosen = is_sized & calls.free[collectives.rows]
    rows = collectives.rows[chosen]
    message = collectives.message[chosen]
    if not len(rows):
        return calls
    which, first = group(trace.launches.symbol[rows], message)
    symbols = [trace.symbols[index] for index in trace.launches.symbol[rows[first]].tolist()]
    labels = names.labels(symbol.name for symbol in symbols)
    world = trace.world._replace(gpus=max(trace.world.gpus, len({device for _, device in trace.gpus})))
    sites = [
        _with_message(unattributed.site(symbol, labels[symbol.name]), collectives.messages[index], world)
        for symbol, index in zip(symbols, message[first].tolist(), strict=True)
    ]
    return calls.claim(rows, sites, which, rows)


def _with_message(site: Site, message: Message, world: World) -> Site:
    keys = {"collective": message.kind or None, "bytes": message.bytes, "group_size": message.group_size}
    site = replace(site, shape=shapes.render({key: value for key, value in keys.items() if value is not None}))
    if not message.may_share_a_machine(world.gpus, world.size):
        return replace(site, work={"bytes": str(message.bytes)}, no_floor=ACROSS_MACHINES)
    work = {"bytes": str(message.bytes), "peak_class": "gpu_link"}
    return replace(site, work=work, no_floor=None, assumption=_WITHIN_A_MACHINE)
