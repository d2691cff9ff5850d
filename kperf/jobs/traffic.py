"""A job's collectives by kind, size and group: their time, waiting and bandwidth against a ceiling."""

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


class Traffic(NamedTuple):
    kind: str
    bytes: int | None
    group_size: int | None
    machines: int | None
    calls: int
    time_us: float  # the median of the calls' shortest times among the ranks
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
    """The most time first. `is_complete` says that no rank of the job is missing."""
    alike: dict[tuple[Collective, bool, bool], list[_Calls]] = defaultdict(list)
    found = [calls for group in matched.groups for calls in _of_group(group, ranks, is_complete)]
    for calls in (*found, *_unmatched(ranks, matched)):
        alike[calls.collective, calls.includes_waiting, calls.waits is None].append(calls)
    return sorted((_row(parts, profile, timed) for parts in alike.values()), key=lambda row: -row.total_us)


def _collective(message: Message, among: Sequence[Rank], is_all: bool) -> Collective:
    if message.kind in messages.POINT_TO_POINT:
        message = message._replace(kind="sendrecv", group_size=2)
    elif message.group_size is None and is_all:
        message = message._replace(group_size=len(among)).sized()
    hosts = {rank.host for rank in among}
    if None not in hosts and len(among) == message.group_size:
        return Collective(message.kind, message.bytes, message.group_size, len(hosts), len(hosts) > 1)
    by_number = {rank.number // messages.GPUS_IN_A_MACHINE for rank in among}
    spans = len(hosts - {None}) > 1 or len(by_number) > 1 or message.must_span_machines
    return Collective(message.kind, message.bytes, message.group_size, None, spans)


def _of_group(group: Group, ranks: Sequence[Rank], is_complete: bool) -> Iterator[_Calls]:
    among = [ranks[index] for index in group.ranks]
    rows = group.rows[:, (group.rows != NONE).all(axis=0)]
    rows = rows[:, np.any([rank.entries.line[own] != NONE for rank, own in zip(among, rows, strict=True)], axis=0)]
    durations = np.array([(rank.entries.end - rank.entries.start)[own] for rank, own in zip(among, rows, strict=True)])
    # Where the ranks bring different sizes, the largest sets the time.
    sizes = [
        np.array([m.bytes or 0 for m in rank.messages])[rank.entries.message[own]]
        for rank, own in zip(among, rows, strict=True)
    ]
    for place, calls in split(np.argmax(sizes, axis=0)).items():
        for message, same in split(among[place].entries.message[rows[place, calls]]).items():
            collective = _collective(among[place].messages[message], among, is_complete)
            own = durations[:, calls[same]]
            is_short = len(among) < collective.group_size if collective.group_size else not is_complete
            yield _Calls(collective, is_short, own.min(axis=0), (own - own.min(axis=0)).ravel())


def _unmatched(ranks: Sequence[Rank], matched: Matched) -> Iterator[_Calls]:
    for rank, transfer in zip(ranks, matched.transfer, strict=True):
        log = rank.entries.take((transfer == NONE) & (rank.entries.line != NONE))
        for message, same in split(log.message).items():
            collective = _collective(rank.messages[message], [rank], is_all=False)
            yield _Calls(collective, collective.group_size != 1, (log.end - log.start)[same], None)


def _row(parts: list[_Calls], profile: Profile | None, timed: Sequence[Timed]) -> Traffic:
    (kind, size, group_size, machines, _), includes_waiting, _, _ = parts[0]
    times = np.concatenate([part.times for part in parts]) / 1e3
    waits = [part.waits for part in parts if part.waits is not None]
    time_us = float(np.median(times))
    factor = messages.bus_factor(kind, group_size)
    algbw = None if size is None else size / time_us / 1e3
    floor_us, source = ceiling(parts[0].collective, profile, timed, time_us)
    return Traffic(
        kind or "unknown",
        size,
        group_size,
        machines,
        len(times),
        time_us,
        float(times.sum()),
        float(np.concatenate(waits).mean()) / 1e3 if waits else None,
        algbw,
        None if algbw is None or factor is None else algbw * factor,
        floor_us,
        None if floor_us is None else 100 * floor_us / time_us,
        source,
        includes_waiting,
    )
