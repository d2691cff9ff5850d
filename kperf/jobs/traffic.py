"""Summarises a job's collectives by kind, size and group: their time, waiting and bandwidth against a ceiling."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kperf.jobs.ceilings import Collective, Timed, ceiling
from kperf.jobs.matching import Group, Matched
from kperf.jobs.rank import Rank
from kperf.records import messages
from kperf.records.messages import Message
from kperf.roofline.hardware import Profile
from kperf.trace.arrays import split
from kperf.trace.tables import NONE, Ints

_UNKNOWN_TRANSFER = "its transfer time is unknown"


class Traffic(NamedTuple):
    kind: str
    bytes: int | None
    group_size: int | None
    machines: int | None
    calls: int
    time_us: float  # the median, over calls, of the shortest time on any rank
    total_us: float
    wait_us: float | None  # the mean over calls and ranks
    algbw_gbs: float | None
    busbw_gbs: float | None
    floor_us: float | None
    sol_pct: float | None
    ceiling: str
    includes_waiting: bool  # some of its ranks are missing, and the last to arrive may be among them


class _Calls(NamedTuple):
    collective: Collective
    includes_waiting: bool
    times: Ints
    waits: Ints | None


def traffic(
    ranks: Sequence[Rank], matched: Matched, is_complete: bool, profile: Profile | None, timed: Sequence[Timed]
) -> list[Traffic]:
    """Returns the rows, with the most time first. `is_complete` says that no rank of the job is missing."""
    grouped: dict[tuple[Collective, bool, bool], list[_Calls]] = defaultdict(list)
    matched_calls = [calls for group in matched.groups for calls in _of_group(group, ranks, is_complete)]
    for calls in (*matched_calls, *_unmatched(ranks, matched)):
        grouped[calls.collective, calls.includes_waiting, calls.waits is None].append(calls)
    return sorted((_row(parts, profile, timed) for parts in grouped.values()), key=lambda row: -row.total_us)


def _collective(message: Message, members: Sequence[Rank], has_all_ranks: bool) -> Collective:
    if message.kind in messages.POINT_TO_POINT:
        message = message._replace(kind="sendrecv", group_size=2)
    elif message.group_size is None and has_all_ranks:
        message = message._replace(group_size=len(members)).sized()
    machines = _machines(members) if message.group_size and len(members) >= message.group_size else None
    if machines != 1 and len(members) != message.group_size:  # several groups that could not be told apart
        machines = None
    return Collective(message.kind, message.bytes, message.group_size, machines)


def _machines(members: Sequence[Rank]) -> int | None:
    """Returns the number of machines that the ranks ran on, or None if their traces do not show it."""
    machines = {rank.machine for rank in members}
    if None not in machines:
        return len(machines)
    return 1 if len({rank.run_id for rank in members}) == 1 else None


def _of_group(group: Group, ranks: Sequence[Rank], is_complete: bool) -> Iterator[_Calls]:
    members = [ranks[index] for index in group.ranks]
    rows = group.rows[:, (group.rows != NONE).all(axis=0)]
    rows = rows[
        :, np.any([rank.entries.line[rank_rows] != NONE for rank, rank_rows in zip(members, rows, strict=True)], axis=0)
    ]
    durations = np.array(
        [(rank.entries.end - rank.entries.start)[rank_rows] for rank, rank_rows in zip(members, rows, strict=True)]
    )
    # If the ranks contribute different sizes, the largest sets the time.
    sizes = [
        np.array([message.bytes or 0 for message in rank.messages])[rank.entries.message[rank_rows]]
        for rank, rank_rows in zip(members, rows, strict=True)
    ]
    for member, calls in split(np.argmax(sizes, axis=0)).items():
        for message, message_calls in split(members[member].entries.message[rows[member, calls]]).items():
            collective = _collective(members[member].messages[message], members, is_complete)
            call_durations = durations[:, calls[message_calls]]
            shortest = call_durations.min(axis=0)
            waits = None if group.lacks_ranks else (call_durations - shortest).ravel()
            yield _Calls(collective, group.lacks_ranks, shortest, waits)


def _unmatched(ranks: Sequence[Rank], matched: Matched) -> Iterator[_Calls]:
    for index, rank in enumerate(ranks):
        log = rank.entries.take(matched.is_unmatched(index) & (rank.entries.line != NONE))
        for message, rows in split(log.message).items():
            collective = _collective(rank.messages[message], [rank], has_all_ranks=False)
            yield _Calls(collective, collective.group_size != 1, (log.end - log.start)[rows], None)


def _row(parts: list[_Calls], profile: Profile | None, timed: Sequence[Timed]) -> Traffic:
    kind, size, group_size, machines = parts[0].collective
    times = np.concatenate([part.times for part in parts]) / 1e3
    waits = [part.waits for part in parts if part.waits is not None]
    time_us = float(np.median(times))
    factor = messages.bus_factor(kind, group_size)
    algbw = None if size is None or parts[0].includes_waiting else size / time_us / 1e3
    floor_us, source = ceiling(parts[0].collective, profile, timed, time_us)
    if parts[0].includes_waiting and size is not None:
        floor_us, source = None, _UNKNOWN_TRANSFER
    return Traffic(
        kind=kind or "unknown",
        bytes=size,
        group_size=group_size,
        machines=machines,
        calls=len(times),
        time_us=time_us,
        total_us=float(times.sum()),
        wait_us=float(np.concatenate(waits).mean()) / 1e3 if waits else None,
        algbw_gbs=algbw,
        busbw_gbs=None if algbw is None or factor is None else algbw * factor,
        floor_us=floor_us,
        sol_pct=None if floor_us is None else 100 * floor_us / time_us,
        ceiling=source,
        includes_waiting=parts[0].includes_waiting,
    )
