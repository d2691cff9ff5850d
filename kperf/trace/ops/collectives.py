"""Gives each collective its message, and makes messages of different sizes different sites."""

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
from kperf.trace.tables import NONE, Bools, Ints, Notes, Trace

ACROSS_MACHINES = "its group spans machines, and the link between them is unknown"
_WITHIN_A_MACHINE = "its group shares one machine's links"


@dataclass(frozen=True)
class Carried:
    """A row per collective launch."""

    rows: Ints
    message: Ints
    sequence: Ints
    messages: Sequence[Message]


def carried(trace: Trace, collective: Bools) -> Carried:
    rows = np.flatnonzero(collective)
    launches = trace.launches.take(rows)
    notes = trace.notes
    known = list(trace.messages)
    accounts = []
    sequence = np.full(len(rows), NONE)
    if notes and len(rows):
        # The ranges around a graph's launch say nothing about its nodes.
        issued = Moments(np.where(launches.replay == NONE, launches.thread, NONE), launches.issued)
        around = [open_at(innermost, notes, notes.source == each, issued) for each in np.unique(notes.source)]
        sequence = pick(notes.sequence, around[0])
        accounts = [pick(notes.message, each) for each in around]
        accounts.append(_batches(notes, known, issued, np.max(around, axis=0) == NONE, launches.device))
    case, first = group(launches.symbol, *accounts)
    found = Interned()
    numbers = []
    for row in first.tolist():
        symbol = trace.symbols[launches.symbol[row]]
        noted = [known[account[row]] for account in accounts if account[row] != NONE]
        named = Message(messages.kind_of(names.short_name(names.demangled(symbol.name))))
        numbers.append(found[messages.merged([symbol.message or Message(), *noted, named])])
    return Carried(rows, np.array(numbers, np.int64)[case], sequence, list(found))


def _batches(notes: Notes, known: list[Message], issued: Moments, is_unnoted: Bools, device: Ints) -> Ints:
    """Calls that are grouped are launched after all their ranges. Their message is added to `known`."""
    found = np.full(len(is_unnoted), NONE)
    communicates = np.array([bool(each.kind) and each.group_size != 1 for each in known])[notes.message]
    candidates = notes.take(communicates & (notes.source == 0))
    numbers = Interned()
    for thread, own in split(candidates.thread).items():
        rows = np.arange(len(found))[issued.rows.get(thread, slice(0))]
        rows = rows[np.argsort(issued.time[rows], kind="stable")]
        batches = split(np.searchsorted(issued.time[rows], candidates.start[own]))
        for (first, batch), following in zip(batches.items(), [*batches, len(rows)][1:], strict=True):
            launched = rows[first:following]
            parts = [known[each] for each in candidates.message[own[batch]]]
            if not len(launched) or not is_unnoted[launched[0]]:
                continue
            # One thread may drive several GPUs, with a call for each. Its launches then share the calls.
            gpus = len(set(device[launched[: len(parts)]].tolist()))
            if gpus == 1 or (len(set(parts)) == 1 and len(parts) % gpus == 0):
                found[launched[:gpus]] = len(known) + numbers[_batch(parts[: len(parts) // gpus])]
    known += numbers
    return found


def _batch(parts: list[Message]) -> Message:
    """A link carries both ways at once, so the larger direction counts."""
    kinds = {part.kind for part in parts}
    peers = {(part.peer, part.peer_rank) for part in parts}
    if not kinds <= set(messages.POINT_TO_POINT):
        if len({(part.kind, part.group) for part in parts}) > 1:
            return Message()
        size, share = (sum(getattr(part, name) or 0 for part in parts) or None for name in ("bytes", "share"))
        return parts[0]._replace(bytes=size, share=share)
    size = max(sum(part.bytes or 0 for part in parts if part.kind == kind) for kind in kinds)
    peer, peer_rank = peers.pop() if len(peers) == 1 else (None, None)
    kind = kinds.pop() if len(kinds) == 1 else "sendrecv"
    return parts[0]._replace(kind=kind, bytes=size or None, peer=peer, peer_rank=peer_rank)


def claim(trace: Trace, calls: Calls, found: Carried) -> Calls:
    """Takes the collectives whose size is known. The others stay bare kernels."""
    is_sized = np.array([message.bytes is not None for message in found.messages], bool)[found.message]
    chosen = is_sized & calls.free[found.rows]
    rows = found.rows[chosen]
    message = found.message[chosen]
    if not len(rows):
        return calls
    which, first = group(trace.launches.symbol[rows], message)
    symbols = [trace.symbols[index] for index in trace.launches.symbol[rows[first]].tolist()]
    labels = names.labels(symbol.name for symbol in symbols)
    sites = [
        _sized(unattributed.site(symbol, labels[symbol.name]), found.messages[index])
        for symbol, index in zip(symbols, message[first].tolist(), strict=True)
    ]
    return calls.claim(rows, sites, which, rows)


def _sized(site: Site, message: Message) -> Site:
    keys = {"collective": message.kind or None, "bytes": message.bytes, "group_size": message.group_size}
    site = replace(site, shape=shapes.render({key: value for key, value in keys.items() if value is not None}))
    if message.must_span_machines:
        return replace(site, work={"bytes": str(message.bytes)}, no_floor=ACROSS_MACHINES)
    work = {"bytes": str(message.bytes), "peak_class": "gpu_link"}
    return replace(site, work=work, no_floor=None, assumption=_WITHIN_A_MACHINE)
