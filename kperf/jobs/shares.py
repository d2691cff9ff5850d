"""Splits each rank's step into compute, communication and waiting, and finds the rank that the others wait for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.jobs.matching import Matched
from kperf.jobs.rank import Rank
from kperf.trace.tables import NONE

# A straggler waits less than the median rank, by at least these shares of the step and of that rank's waiting.
_MIN_LEAD_OF_STEP = 0.02
_MIN_LEAD_OF_WAITING = 0.25
_TIE_SHARE = 0.25  # ranks that differ by less than this share of that lead are all stragglers
_MIN_LATE_STEPS = 0.7  # a rank that is late in a smaller share of its steps is only late by chance


class Line(NamedTuple):
    """One regime of one rank. Times are totals."""

    rank: int  # an index into the job's ranks
    position: int  # the index of its timeline in its run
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
    total_wait_us: float | None  # includes the waiting that other work hides
    unmatched_us: float  # the part of exposed_comm_us that may be waiting
    matched: int
    last_arrivals: int
    by_step: NDArray[np.float64]  # its waiting in each step that has a collective


def share(line: Line, rank: Rank, matched: Matched, all_lines: Sequence[Line]) -> Share:
    """Returns the breakdown of one regime's step on one rank. `all_lines` are all of that rank's regimes.

    Arrivals outside every step count towards the regime with the most time.
    """
    log = rank.entries
    transfer = matched.transfer[line.rank]
    in_regime = log.line == line.position
    counted = in_regime
    if line == max(all_lines, key=lambda other: other.span_us):
        counted = in_regime | ~np.isin(log.line, [NONE, *(other.position for other in all_lines)])
    known = in_regime & (transfer != NONE)
    steps = line.steps or 1
    waited = np.where(known, log.exposed - log.exposed_in_last(np.maximum(transfer, 0)), 0) / 1e3
    comm_us = min(line.comm_us, line.busy_us)
    wait_us = min(float(waited.sum()), comm_us)
    total_wait_us = float((log.end - log.start - transfer)[known].sum()) / 1e3
    by_step = np.bincount(log.step[known], waited[known])[np.unique(log.step[known])]
    return Share(
        compute_us=(line.busy_us - comm_us) / steps,
        exposed_comm_us=(comm_us - wait_us) / steps,
        wait_us=wait_us / steps if known.any() else None,
        total_wait_us=total_wait_us / steps if known.any() else None,
        unmatched_us=max(round(comm_us - float(log.exposed[known].sum()) / 1e3, 3), 0) / steps,
        matched=int(matched.is_whole[line.rank][counted].sum()),
        last_arrivals=int(matched.is_last[line.rank][counted].sum()),
        by_step=by_step,
    )


def median_wait_us(waits: Sequence[float]) -> float:
    """Returns the upper median of the waits. Of two ranks, that is the one that waits."""
    return sorted(waits)[len(waits) // 2]


def stragglers(lines: Sequence[Line], shares: Sequence[Share]) -> list[int]:
    """Returns the stragglers as indices into one regime's lines, latest first, or [] if the late rank keeps changing.

    Counting last arrivals would blame a rank that is late only because it waited for another in another group.
    The rank at the root of such a chain is the one that waits least.
    """
    waits = {index: breakdown.wait_us for index, breakdown in enumerate(shares) if breakdown.wait_us is not None}
    if len(waits) < 2:
        return []
    median_wait = median_wait_us(list(waits.values()))
    min_wait = min(waits.values())
    lead = median_wait - min_wait
    step_us = float(np.median([line.span_us / (line.steps or 1) for line in lines]))
    if lead <= max(_MIN_LEAD_OF_STEP * step_us, _MIN_LEAD_OF_WAITING * median_wait):
        return []
    # A rank may be late because it waited in a group whose waiting is unknown.
    min_unmatched_us = min(shares[index].unmatched_us for index in waits)
    return [
        index
        for index in sorted(waits, key=waits.__getitem__)
        if waits[index] <= min_wait + _TIE_SHARE * lead
        and shares[index].unmatched_us - min_unmatched_us < lead / 2
        and (shares[index].by_step < median_wait - lead / 2).mean() >= _MIN_LATE_STEPS
    ]


def pace(lines: Sequence[Line], shares: Sequence[Share], late: Sequence[int]) -> int:
    """Returns the line that sets the pace: the straggler, else the rank that waits least, else the busiest."""
    if late:
        return late[0]

    def slack(index: int) -> tuple[bool, float, float]:
        wait_us = shares[index].wait_us
        return wait_us is None, wait_us or 0, -shares[index].compute_us

    return min(range(len(lines)), key=slack)
