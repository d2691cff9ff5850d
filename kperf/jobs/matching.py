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

_MAX_FAILURES = 3  # after this many ranks in a row pair with no other, the rest of their group is skipped
_UNNAMED_CHANNEL = 1  # holds the collectives whose trace does not describe their group

# Unnamed groups that run in lockstep are separated by when their collectives end.
_MIN_GROUP_GAP_NS = 20_000  # the ends of two groups are at least this far apart,
_MIN_GROUP_GAP_RATIO = 4  # and this many median gaps
_MIN_RANKS_TO_SPLIT = 4  # two groups of two
_MIN_SPLIT_REPEATS = 3  # a split must recur this often,
_SPLIT_ONE_IN = 5  # and in one collective out of this many


class Group(NamedTuple):
    """Ranks that take part in the same collectives: a process group, or the two ends of a send."""

    ranks: list[int]  # indices into the job's ranks
    rows: Ints  # by rank and collective: the row of that rank's log, or NONE
    lacks_ranks: bool  # the last to arrive may be a missing one, so transfer cannot be separated from waiting


@dataclass(frozen=True)
class Matched:
    """The matched groups, and for each rank, columns with one entry per collective of its log."""

    groups: list[Group] = field(default_factory=list)
    group: list[Ints] = field(default_factory=list)  # index into `groups`, or NONE
    transfer: list[Ints] = field(default_factory=list)  # nanoseconds, or NONE if it cannot be separated from waiting
    is_last: list[Bools] = field(default_factory=list)  # this rank was the last to arrive
    is_whole: list[Bools] = field(default_factory=list)  # the collective was found on every rank of its group

    def is_unmatched(self, rank: int) -> Bools:
        """Returns which of the rank's collectives have no transfer time, though their group lacks no rank."""
        lacks_ranks = np.array([*(group.lacks_ranks for group in self.groups), False])  # NONE indexes the last
        unmatched: Bools = (self.transfer[rank] == NONE) & ~lacks_ranks[self.group[rank]]
        return unmatched


def match(ranks: Sequence[Rank], world_size: int | None) -> Matched:
    """Returns the groups of ranks that share collectives, and each rank's transfer time in each collective."""
    sizes = [len(rank.entries) for rank in ranks]
    matched = Matched(
        group=[np.full(size, NONE) for size in sizes],
        transfer=[np.full(size, NONE) for size in sizes],
        is_last=[np.zeros(size, bool) for size in sizes],
        is_whole=[np.zeros(size, bool) for size in sizes],
    )
    is_job_complete = len(ranks) >= (world_size or 0)
    for channel, series in _channels(ranks, (world_size or len(ranks)) == 2).items():
        unpaired = sorted(series, key=lambda index: -len(series[index]))
        failures = 0
        while len(unpaired) > 1 and failures < _MAX_FAILURES:
            lead, *others = unpaired
            tried = {
                index: pair(series[lead], series[index], ranks[lead].shares_clock_with(ranks[index]))
                for index in others
            }
            paired = {index: pairs for index, pairs in tried.items() if pairs and len(pairs.first)}
            unpaired = [index for index in others if index not in paired]
            failures = 0 if paired else failures + 1
            if paired:
                message = ranks[lead].messages[ranks[lead].entries.message[series[lead].row[0]]]
                lacks_ranks = _lacks_ranks(message, 1 + len(paired), is_job_complete)
                _add_group(matched, series, lead, paired, channel == _UNNAMED_CHANNEL, lacks_ranks)
    incomplete = [number for number, group in enumerate(matched.groups) if group.lacks_ranks]
    for group_of, transfer in zip(matched.group, matched.transfer, strict=True):
        transfer[np.isin(group_of, incomplete)] = NONE
    return matched


def _lacks_ranks(message: Message, found: int, is_job_complete: bool) -> bool:
    if message.kind in messages.POINT_TO_POINT:
        return False
    return found < message.group_size if message.group_size else not is_job_complete


def _channel(message: Message, rank: int, is_pair: bool) -> Hashable | None:
    """Returns a key that is equal on all ranks that share the collective, or None if those ranks cannot be known."""
    group = (message.group, message.first, message.group_size)
    if message.group_size == 1:
        return None
    if message.kind not in messages.POINT_TO_POINT:
        return group
    group_rank = message.place
    peer = message.peer
    if message.peer_rank is not None:
        group_rank = rank
        peer = message.peer_rank
    elif group_rank is None and message.first is not None and message.stride:
        group_rank = (rank - message.first) // message.stride
    if group_rank is None or peer is None:
        return (*group, "both ways") if is_pair or (message.group_size == 2 and message.group) else None
    ends = {
        "send": (group_rank, peer),
        "recv": (peer, group_rank),
        "sendrecv": ("both ways", *sorted((group_rank, peer))),
    }
    return *group, *ends[message.kind]


def _signature(message: Message) -> Hashable:
    if message.kind in messages.POINT_TO_POINT:
        return message.bytes
    is_uneven = message.kind in ("alltoall", "gather", "scatter")  # each rank may contribute a different size
    return message.kind, None if is_uneven else message.bytes or message.share


def _channels(ranks: Sequence[Rank], is_pair: bool) -> dict[int, dict[int, Collectives]]:
    """Returns the collectives by channel, and then by the index of their rank."""
    channels = Interned({None: 0, ("", None, None): _UNNAMED_CHANNEL})
    signatures = Interned()
    by_channel: dict[int, dict[int, Collectives]] = defaultdict(dict)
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
        sequence = np.where(is_p2p, NONE, log.sequence)  # a rank numbers its sends to all peers in one sequence
        all_collectives = Collectives(
            np.arange(len(log)), signature, sequence, log.start, log.end, together.astype(bool)
        )
        for number, rows in split(channel).items():
            if number:
                by_channel[number][index] = all_collectives.take(rows)
    return by_channel


def _add_group(
    matched: Matched,
    series: dict[int, Collectives],
    lead: int,
    paired: dict[int, Pairs],
    is_unnamed: bool,
    lacks_ranks: bool,
) -> None:
    """Adds to `matched` the group of the rank `lead` and the ranks paired with it.

    A collective's transfer time is its shortest duration on any rank. The rest of a rank's time is waiting.
    """
    ours = series[lead]
    members = [lead, *paired]
    rows = np.full((len(members), len(ours)), NONE)
    duration = np.full(rows.shape, NEVER)
    arrival = np.full(rows.shape, -NEVER)
    rows[0] = ours.row
    duration[0] = ours.end - ours.start
    arrival[0] = ours.start
    for member, (index, (first, second, clock)) in enumerate(paired.items(), 1):
        theirs = series[index].take(second)
        rows[member, first] = theirs.row
        duration[member, first] = theirs.end - theirs.start
        # With no common clock, assume that the two end together.
        arrival[member, first] = clock.set_back(theirs.start) if clock else ours.end[first] - duration[member, first]
    shortest = duration.min(axis=0)
    last = arrival.argmax(axis=0)
    is_whole = (rows != NONE).all(axis=0)

    # At the edges of a capture some ranks lack a collective, perhaps the last to arrive. Its transfer time is then
    # taken from collectives of the same kind and size.
    median_by_kind = {
        kind: int(np.median(shortest[is_whole][of_kind])) for kind, of_kind in split(ours.signature[is_whole]).items()
    }
    for member, index in enumerate(members):
        collectives = series[index]
        typical = np.array([median_by_kind.get(kind, NONE) for kind in collectives.signature.tolist()])
        matched.transfer[index][collectives.row] = np.minimum(typical, collectives.end - collectives.start)
        matched.transfer[index][rows[member, is_whole]] = shortest[is_whole]
        matched.is_whole[index][rows[member, is_whole]] = True
        matched.is_last[index][rows[member, is_whole & (last == member)]] = True
        matched.group[index][collectives.row] = len(matched.groups)
    subgroups = _lockstep_subgroups(arrival + duration, is_whole & ours.together) if is_unnamed else {}
    is_split = np.zeros(len(ours), bool)
    for columns in subgroups.values():
        is_split[columns] = True
    matched.groups.append(Group(members, np.where(is_split, NONE, rows), lacks_ranks))
    for subgroup, columns in subgroups.items():
        part = np.ix_(subgroup, columns)
        for number, (member, member_rows) in enumerate(zip(subgroup, rows[part], strict=True)):
            matched.transfer[members[member]][member_rows] = duration[part].min(axis=0)
            matched.is_last[members[member]][member_rows] = arrival[part].argmax(axis=0) == number
            matched.group[members[member]][member_rows] = len(matched.groups)
        matched.groups.append(Group([members[member] for member in subgroup], rows[part], lacks_ranks))


def _lockstep_subgroups(ends: Ints, chosen: Bools) -> dict[tuple[int, ...], list[int]]:
    """Returns the subgroups of ranks that run in lockstep, each with the columns of its collectives.

    The ranks of a subgroup end together, and at a different time from the others. Ends also scatter by chance, so a
    split counts only if its subgroups are equally large, and if it recurs.
    """
    splits = defaultdict(list)
    if len(ends) < _MIN_RANKS_TO_SPLIT:
        return {}
    for column in np.flatnonzero(chosen).tolist():
        order = np.argsort(ends[:, column])
        gaps = np.diff(ends[order, column])
        is_wide = gaps > max(_MIN_GROUP_GAP_NS, _MIN_GROUP_GAP_RATIO * np.median(gaps))
        parts = np.split(order, np.flatnonzero(is_wide) + 1)
        sizes = {len(part) for part in parts}
        if len(parts) > 1 and len(sizes) == 1 and sizes != {1}:
            splits[frozenset(tuple(sorted(part.tolist())) for part in parts)].append(column)
    subgroups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for groups, columns in splits.items():
        if len(columns) >= max(_MIN_SPLIT_REPEATS, chosen.sum() / _SPLIT_ONE_IN):
            for members in sorted(groups):
                subgroups[members] += columns
    return subgroups
