"""Compresses a replayed step to a period that was computed without replaying it."""

import numpy as np

from kperf.replay.engine import Played


def compressed(played: Played, period_us: float) -> Played:
    """Shrinks all idle gaps by the same factor, and shrinks the launches only if the gaps are not enough."""
    ends_us = np.array(played.ends_us).clip(0, played.period_us)
    starts_us = (ends_us - played.durations_us).clip(0)
    edges_us = np.unique([0, played.period_us, *starts_us, *ends_us])
    started = np.searchsorted(np.sort(starts_us), edges_us[:-1], "right")
    finished = np.searchsorted(np.sort(ends_us), edges_us[:-1], "right")
    running = started - finished  # the number of launches in each interval between two edges
    intervals_us = np.diff(edges_us)
    busy_us = intervals_us[running > 0].sum()
    idle_us = intervals_us[running == 0].sum()
    busy_factor = period_us / busy_us if busy_us > period_us else 1
    idle_factor = max(period_us - busy_us, 0) / idle_us if idle_us else 0
    new_edges_us = np.append(0, np.cumsum(intervals_us * np.where(running > 0, busy_factor, idle_factor)))
    return Played(
        period_us=period_us,
        ends_us=np.interp(ends_us, edges_us, new_edges_us).tolist(),
        durations_us=[busy_factor * duration_us for duration_us in played.durations_us],
    )
