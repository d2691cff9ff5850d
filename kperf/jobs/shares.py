"""Each rank's step split by what its GPU did, and which rank the others wait for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.jobs.matching import Matched
from kperf.jobs.rank import Rank
from kperf.trace.tables import NONE

# A straggler waits less than the usual rank, by this share of the step and of the usual rank's waiting.
_OF_THE_STEP = 0.02
_OF_THE_WAITING = 0.25
_ALIKE = 0.25  # ranks share the blame if they differ by less than this share of that lead
_STEADY = 0.7  # of its steps. A rank that is late in fewer only had its turn


class Line(NamedTuple):
    """One regime of one rank. Times are totals."""

    rank: int  # an index into the job's ranks
    position: int  # of its timeline in its run
    regime: str
    steps: int | None
    span_us: float
    busy_us: float
    comm_us: float  # the collectives' part of busy_us


class Share(NamedTuple):
    """Times are per step. The first three add up to the GPU's busy time."""

    compute_us: float
    exposed_comm_us: float
    wait_us: float | None  # None if none of its collectives was matched
    total_wait_us: float | None  # also the waiting that other work hides
    unmatched_us: float  # the part of exposed_comm_us that may be waiting
    matched: int
    last_arrivals: int
    by_step: NDArray[np.float64]  # its waiting in each step that has a collective


def share(line: Line, rank: Rank, matched: Matched, all_lines: Sequence[Line]) -> Share:
    """`all_lines` are those of this rank. Arrivals outside every step count for the one with the most time."""
    log = rank.entries
    transfer = matched.transfer[line.rank]
    own = log.line == line.position
    counted = own
    if line == max(all_lines, key=lambda each: each.span_us):
        counted = own | ~np.isin(log.line, [NONE, *(all_line.position for all_line in all_lines)])
    known = own & (transfer != NONE)
    steps = line.steps or 1
    waited = np.where(known, log.exposed - log.exposed_in_last(np.maximum(transfer, 0)), 0) / 1e3
    comm_us = min(line.comm_us, line.busy_us)
    wait_us = min(float(waited.sum()), comm_us)
    in_all_us = float((log.end - log.start - transfer)[known].sum()) / 1e3
    by_step = np.bincount(log.step[known], waited[known])[np.unique(log.step[known])]
    return Share(
        (line.busy_us - comm_us) / steps,
        (comm_us - wait_us) / steps,
        wait_us / steps if known.any() else None,
        in_all_us / steps if known.any() else None,
        max(round(comm_us - float(log.exposed[known].sum()) / 1e3, 3), 0) / steps,
        int(matched.is_whole[line.rank][counted].sum()),
        int(matched.is_last[line.rank][counted].sum()),
        by_step,
    )


def usual_wait_us(waits: Sequence[float]) -> float:
    """The upper median, which of two ranks is the one that waits."""
    return sorted(waits)[len(waits) // 2]


def stragglers(lines: Sequence[Line], shares: Sequence[Share]) -> list[int]:
    """Indices into the lines of one regime, the latest first. None stands out where lateness wanders.

    Counting last arrivals would blame a rank that is late only because it waited for another in another group.
    The rank at the root of such a chain is the one that waits least.
    """
    waits = {index: each.wait_us for index, each in enumerate(shares) if each.wait_us is not None}
    if len(waits) < 2:
        return []
    usual = usual_wait_us(list(waits.values()))
    least = min(waits.values())
    lead = usual - least
    step_us = float(np.median([line.span_us / (line.steps or 1) for line in lines]))
    if lead <= max(_OF_THE_STEP * step_us, _OF_THE_WAITING * usual):
        return []
    return [
        index
        for index in sorted(waits, key=waits.__getitem__)
        if waits[index] <= least + _ALIKE * lead and (shares[index].by_step < usual - lead / 2).mean() >= _STEADY
    ]


def pace(lines: Sequence[Line], shares: Sequence[Share], late: Sequence[int]) -> int:
    """The line that sets the pace: the straggler's, else the one that waits least, else the one that works longest."""
    if late:
        return late[0]

    def slack(index: int) -> tuple[bool, float, float]:
        wait_us = shares[index].wait_us
        return wait_us is None, wait_us or 0, -shares[index].compute_us

    return min(range(len(lines)), key=slack)
