"""What a job's figures cannot tell, in words."""

from collections.abc import Sequence

import numpy as np

from kperf import limits
from kperf.jobs.matching import Matched
from kperf.jobs.rank import Rank
from kperf.records import messages
from kperf.trace.tables import NONE
from kperf.wording import count, listed_ranks

_ALL_RANKS = "Ingest the other ranks in the same command, or all of them with --as-job NAME"


def warnings(ranks: Sequence[Rank], matched: Matched, world_size: int | None, is_cut: bool) -> list[str]:
    if len(ranks) == 1:
        which = f"Only rank {ranks[0].number} of {world_size:,} is here" if world_size else "Only one rank is here"
        return [f"{which}, so the times of its collectives include waiting for the others. {_ALL_RANKS}."]
    found = []
    present = {rank.number for rank in ranks}
    if world_size and len(present) < world_size:
        missing = [number for number in range(min(world_size, 1 << 20)) if number not in present]
        found.append(
            f"Of {world_size:,} ranks, the job lacks {listed_ranks(missing)}. "
            "If a missing rank is the last to arrive, waiting for it counts as transfer."
        )
    found += _unmatched(ranks, matched)
    if is_cut:
        found.append(f"Only a run's first {limits.COLLECTIVES_LOGGED:,} collectives are matched.")
    return found


def _unmatched(ranks: Sequence[Rank], matched: Matched) -> list[str]:
    peerless = 0
    others = {}
    edges = 0
    nameless = False
    for index, rank in enumerate(ranks):
        log = rank.entries
        facts = [
            (m.kind in messages.POINT_TO_POINT and (m.peer, m.peer_rank) == (None, None), m.group_size == 1)
            for m in rank.messages
        ]
        has_no_peer, is_alone = np.array(facts, bool).reshape(-1, 2)[log.message].T
        counts = (log.line != NONE) & ~is_alone
        lost = counts & (matched.transfer[index] == NONE)
        peerless += int((lost & has_no_peer).sum())
        if number := int((lost & ~has_no_peer).sum()):
            others[rank.number] = number
        edges += int((counts & ~lost & ~matched.is_whole[index]).sum())
        nameless |= any(not m.group and m.group_size != len(ranks) for m in rank.messages)
    found = []
    if others:
        found.append(
            f"{count(sum(others.values()), 'collective')} of {listed_ranks(list(others))} match none of another rank, "
            "so their times include waiting. Their group's other ranks may be missing, or captured at another time."
        )
    if peerless:
        found.append(
            f"{count(peerless, 'launch')} that send or receive name no single peer. "
            "They cannot be matched, so their times include waiting."
        )
    if edges:
        found.append(
            f"{count(edges, 'launch')} belong to collectives that were not found on every rank. "
            "Their transfer time is taken from others of the same size."
        )
    if nameless and len(ranks) > 2 and matched.groups:
        found.append(
            "The traces name no process groups, so a group is made of the ranks whose collectives end together."
        )
    return found
