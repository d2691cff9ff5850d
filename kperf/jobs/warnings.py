"""Warnings about what a job's measurements cannot show."""

from collections.abc import Sequence

import numpy as np

from kperf import limits
from kperf.jobs.matching import Matched
from kperf.jobs.rank import Rank
from kperf.records import messages
from kperf.trace.tables import NONE
from kperf.wording import count, listed_ranks

_ALL_RANKS = "Ingest the other ranks in the same command, or all of them with --as-job NAME"
_MAX_WORLD_SIZE = 1 << 20  # so that a corrupt size does not list billions of missing ranks


def warnings(ranks: Sequence[Rank], matched: Matched, world_size: int | None, is_cut: bool) -> list[str]:
    if len(ranks) == 1:
        which = f"Only rank {ranks[0].number} of {world_size:,} is here" if world_size else "Only one rank is here"
        return [f"{which}, so the times of its collectives include waiting for the others. {_ALL_RANKS}."]
    texts = []
    present = {rank.number for rank in ranks}
    if world_size and len(present) < world_size:
        missing = [number for number in range(min(world_size, _MAX_WORLD_SIZE)) if number not in present]
        texts.append(
            f"Of {world_size:,} ranks, the job lacks {listed_ranks(missing)}. "
            f"In their groups, transfer cannot be told from waiting for them. {_ALL_RANKS}."
        )
    elif any(group.lacks_ranks for group in matched.groups):
        texts.append("Some groups were not found on all their ranks, so transfer cannot be told from waiting in those.")
    texts += _unmatched(ranks, matched)
    if is_cut:
        texts.append(f"Only a run's first {limits.COLLECTIVES_LOGGED:,} collectives are matched.")
    return texts


def _unmatched(ranks: Sequence[Rank], matched: Matched) -> list[str]:
    peerless = 0
    unmatched_by_rank = {}
    partly_matched = 0
    has_unnamed_groups = False
    for index, rank in enumerate(ranks):
        log = rank.entries
        facts = [
            (
                message.kind in messages.POINT_TO_POINT and (message.peer, message.peer_rank) == (None, None),
                message.group_size == 1,
            )
            for message in rank.messages
        ]
        has_no_peer, is_alone = np.array(facts, bool).reshape(-1, 2)[log.message].T
        is_relevant = (log.line != NONE) & ~is_alone
        is_unmatched = is_relevant & matched.is_unmatched(index)
        peerless += int((is_unmatched & has_no_peer).sum())
        if number := int((is_unmatched & ~has_no_peer).sum()):
            unmatched_by_rank[rank.number] = number
        partly_matched += int((is_relevant & (matched.transfer[index] != NONE) & ~matched.is_whole[index]).sum())
        has_unnamed_groups |= any(not message.group and message.group_size != len(ranks) for message in rank.messages)
    texts = []
    if unmatched_by_rank:
        collectives = count(sum(unmatched_by_rank.values()), "collective")
        texts.append(
            f"{collectives} of {listed_ranks(list(unmatched_by_rank))} match none of another rank, "
            "so their times include waiting. Their group's other ranks may be missing, or captured at another time."
        )
    if peerless:
        texts.append(
            f"{count(peerless, 'launch')} that send or receive name no single peer. "
            "They cannot be matched, so their times include waiting."
        )
    if partly_matched:
        texts.append(
            f"{count(partly_matched, 'launch')} belong to collectives that were not found on every rank. "
            "Their transfer time is taken from others of the same size."
        )
    if has_unnamed_groups and len(ranks) > 2 and matched.groups:
        texts.append(
            "The traces name no process groups, so a group is made of the ranks whose collectives end together."
        )
    return texts
