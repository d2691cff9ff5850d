"""Matches collectives across ranks, and splits each rank's time in them into transfer and waiting."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kperf.jobs.pairing import Collectives, Pairs, pair
from kperf.jobs.rank import Rank
from kperf.records import messages
from kperf.records.messages import Message
from kperf.trace.arrays import split
from kperf.trace.builder import Interned
from kperf.trace.tables import NEVER, NONE, Bools, Ints

_PATIENCE = 3  # ranks in a row that pair with nobody; the rest of their group is then given up
_NAMELESS = 1  # the channel of collectives whose trace says nothing of their group
_APART_NS = 20_000  # between the ends of two groups' collectives


class Group(NamedTuple):
    """Ranks that take part in the same collectives: a process group, or the two ends of a send."""

    ranks: list[int]  # indices into the job's ranks
    rows: Ints  # by rank and collective: the row of that rank's log, or NONE


@dataclass(frozen=True)
class Matched:
    """Columns beside each rank's log."""

    groups: list[Group] = field(default_factory=list)
    group: list[Ints] = field(default_factory=list)  # or NONE
    transfer: list[Ints] = field(default_factory=list)  # nanoseconds, or NONE where waiting cannot be told apart
    is_last: list[Bools] = field(default_factory=list)
    is_whole: list[Bools] = field(default_factory=list)  # every rank of its group has it


def match(ranks: Sequence[Rank], world_size: int | None) -> Matched:
    sizes = [len(rank.entries) for rank in ranks]
    found = Matched(
        [],
        *([np.full(size, NONE) for size in sizes] for _ in range(2)),
        *([np.zeros(size, bool) for size in sizes] for _ in range(2)),
    )
    for channel, series in _channels(ranks, (world_size or len(ranks)) == 2).items():
        left = sorted(series, key=lambda index: -len(series[index]))
        failures = 0
        while len(left) > 1 and failures < _PATIENCE:
            lead, *others = left
            tried = {
                index: pair(series[lead], series[index], ranks[lead].shares_clock_with(ranks[index]))
                for index in others
            }
            paired = {index: pairs for index, pairs in tried.items() if pairs and len(pairs.first)}
            left = [index for index in others if index not in paired]
            failures = 0 if paired else failures + 1
            if paired:
                _add(found, series, lead, paired, is_nameless=channel == _NAMELESS)
    return found


def _channel(message: Message, rank: int, is_pair: bool) -> Hashable | None:
    """What the ranks that share a collective have in common. None if its other ranks cannot be known."""
    group = (message.group, message.first, message.group_size)
    if message.group_size == 1:
        return None
    if message.kind not in messages.POINT_TO_POINT:
        return group
    place = message.place
    peer = message.peer
    if message.peer_rank is not None:
        place = rank
        peer = message.peer_rank
    elif place is None and message.first is not None and message.stride:
        place = (rank - message.first) // message.stride
    if place is None or peer is None:
        return (*group, "both ways") if is_pair or (message.group_size == 2 and message.group) else None
    ends = {"send": (place, peer), "recv": (peer, place), "sendrecv": ("both ways", *sorted((place, peer)))}
    return *group, *ends[message.kind]


def _signature(message: Message) -> Hashable:
    if message.kind in messages.POINT_TO_POINT:
        return message.bytes
    is_uneven = message.kind in ("alltoall", "gather", "scatter")  # each rank may bring another size
    return message.kind, None if is_uneven else message.bytes or message.share


def _channels(ranks: Sequence[Rank], is_pair: bool) -> dict[int, dict[int, Collectives]]:
    channels = Interned({None: 0, ("", None, None): _NAMELESS})
    signatures = Interned()
    found: dict[int, dict[int, Collectives]] = defaultdict(dict)
    for index, rank in enumerate(ranks):
        log = rank.entries
        described = [
            (
                channels[_channel(message, rank.number, is_pair)],
                signatures[_signature(message)],
                message.kind in messages.ENDS_TOGETHER,
                message.kind in messages.POINT_TO_POINT,
            )
            for message in rank.messages
        ]
        channel, signature, together, is_p2p = np.array(described, np.int64).reshape(-1, 4)[log.message].T
        sequence = np.where(is_p2p, NONE, log.sequence)  # a rank counts its sends to all peers in one series
        whole = Collectives(np.arange(len(log)), signature, sequence, log.start, log.end, together.astype(bool))
        for number, rows in split(channel).items():
            if number:
                found[number][index] = whole.take(rows)
    return found


def _add(
    found: Matched, series: dict[int, Collectives], lead: int, paired: dict[int, Pairs], is_nameless: bool
) -> None:
    ours = series[lead]
    members = [lead, *paired]
    rows = np.full((len(members), len(ours)), NONE)
    duration = np.full(rows.shape, NEVER)
    arrival = np.full(rows.shape, -NEVER)
    rows[0] = ours.row
    duration[0] = ours.end - ours.start
    arrival[0] = ours.start
    for place, (index, (first, second, clock)) in enumerate(paired.items(), 1):
        theirs = series[index].take(second)
        rows[place, first] = theirs.row
        duration[place, first] = theirs.end - theirs.start
        # With no common clock, the two are taken to end together.
        arrival[place, first] = clock.set_back(theirs.start) if clock else ours.end[first] - duration[place, first]
    shortest = duration.min(axis=0)
    last = arrival.argmax(axis=0)
    is_whole = (rows != NONE).all(axis=0)

    # At the edges of a capture some ranks lack a collective, perhaps the last to arrive. Its like tell its time.
    usual = {kind: int(np.median(shortest[is_whole][alike])) for kind, alike in split(ours.signature[is_whole]).items()}
    for place, index in enumerate(members):
        own = series[index]
        like = np.array([usual.get(kind, NONE) for kind in own.signature.tolist()])
        found.transfer[index][own.row] = np.minimum(like, own.end - own.start)
        found.transfer[index][rows[place, is_whole]] = shortest[is_whole]
        found.is_whole[index][rows[place, is_whole]] = True
        found.is_last[index][rows[place, is_whole & (last == place)]] = True
        found.group[index][own.row] = len(found.groups)
    apart = _apart(arrival + duration, is_whole & ours.together) if is_nameless else {}
    is_split = np.zeros(len(ours), bool)
    for columns in apart.values():
        is_split[columns] = True
    found.groups.append(Group(members, np.where(is_split, NONE, rows)))
    for places, columns in apart.items():
        part = np.ix_(places, columns)
        for number, (place, own_rows) in enumerate(zip(places, rows[part], strict=True)):
            found.transfer[members[place]][own_rows] = duration[part].min(axis=0)
            found.is_last[members[place]][own_rows] = arrival[part].argmax(axis=0) == number
            found.group[members[place]][own_rows] = len(found.groups)
        found.groups.append(Group([members[place] for place in places], rows[part]))


def _apart(ends: Ints, chosen: Bools) -> dict[tuple[int, ...], list[int]]:
    """Groups that run in lockstep, with their collectives. Each ends as one, and at another time than the others.

    Ends also scatter by chance, so a split counts only if its groups are equally large, and if it recurs.
    """
    splits = defaultdict(list)
    for column in np.flatnonzero(chosen).tolist() if len(ends) >= 4 else ():
        order = np.argsort(ends[:, column])
        gaps = np.diff(ends[order, column])
        is_wide = gaps > max(_APART_NS, 4 * np.median(gaps))
        parts = np.split(order, np.flatnonzero(is_wide) + 1)
        if len(parts) > 1 and {len(part) for part in parts} == {len(parts[0])} != {1}:
            splits[frozenset(tuple(sorted(part.tolist())) for part in parts)].append(column)
    found: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for groups, columns in splits.items():
        for places in sorted(groups) if len(columns) >= max(3, chosen.sum() / 5) else ():
            found[places] += columns
    return found
