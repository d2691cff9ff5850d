"""Explains a straggler: what it was doing while the other ranks waited."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from kperf.advice.step import Lateness
from kperf.jobs.shares import median_wait_us
from kperf.records.runs import RankStep, Regime
from kperf.records.steps import Timeline
from kperf.wording import duration, percent, short_shape

_PARTS = ("host", "compute", "idle")
_SAME_WITHIN = 0.02  # call counts or times that differ by less than this share count as equal
_MAJORITY = 0.5


class _Work(NamedTuple):
    """The calls of one label and shape in a step, and their time outside collectives."""

    calls: float = 0
    time_us: float = 0


def _parts(rank: RankStep, timeline: Timeline) -> dict[str, float]:
    """Returns the time per step spent waiting for the host, computing, and idle for other reasons."""
    steps = timeline.steps or 1
    host_us = timeline.host_us or 0
    return {
        "host": host_us / steps,
        "compute": rank.compute_us,
        "idle": ((timeline.span_us or 0) - timeline.busy_us - host_us) / steps,
    }


def lateness(ranks: Sequence[tuple[RankStep, Timeline]], regime_of: Callable[[RankStep], Regime]) -> Lateness | None:
    """Returns why the worst straggler among one regime's ranks is late, or None if there is no straggler."""
    timelines = dict(ranks)
    stragglers = sorted((rank for rank, _ in ranks if rank.is_straggler), key=lambda rank: rank.wait_us or 0)
    if not stragglers:
        return None
    late = stragglers[0]
    timeline = timelines[late]
    late_us = _parts(late, timeline)
    others = {rank: _parts(rank, timelines[rank]) for rank in timelines if not rank.is_straggler}
    median_us = {part: median(parts[part] for parts in others.values()) for part in _PARTS}
    # The cause is the part in which it most exceeds the median. The peer is the rank closest to that median.
    part = max(_PARTS, key=lambda part: late_us[part] - median_us[part])
    peer = min(others, key=lambda rank: abs(others[rank][part] - median_us[part]))

    period = "a step" if timeline.steps else "in all"
    comparison = f"{duration(late_us[part])} {period}, against {duration(median_us[part])} on the usual rank"
    idle_pct = 100 * (1 - timeline.busy_us / (timeline.span_us or 1))
    idle = f"The GPU of rank {late.rank} is idle for {percent(idle_pct)} of the step"
    if part == "compute":
        cause, detail, site = _explain_compute(regime_of(late), regime_of(peer), late.compute_us - peer.compute_us)
        explanation = f"Rank {late.rank} computes for {comparison}. {detail}"
    elif part == "idle":
        cause = "idle"
        site = ""
        explanation = f"{idle}. Although its kernels are already launched, it is idle for {comparison}."
    else:
        cause = "host"
        detail, site = _explain_host(timeline, timelines[peer], late_us[part] - median_us[part])
        explanation = f"{idle}: it waits for its host for {comparison}.{detail}"
    lead_us = median_wait_us([rank.wait_us for rank, _ in ranks if rank.wait_us is not None]) - (late.wait_us or 0)
    return Lateness([rank.rank for rank in stragglers], lead_us, cause, explanation, site)


def _explain_host(late: Timeline, peer: Timeline, excess_us: float) -> tuple[str, str]:
    """Returns a sentence on where the late rank's host spends its extra time, and the site if one stands out."""
    peer_us = {wait.site: wait.total_us for wait in peer.steady_waits("host")}
    waits = [wait for wait in late.steady_waits("host") if wait.site_kind != "rest"]
    extra_us = {wait: wait.total_us - peer_us.get(wait.site, 0) for wait in waits}
    if not extra_us:
        return "", ""
    largest = max(extra_us, key=extra_us.__getitem__)
    if extra_us[largest] < excess_us / 3:
        return f" Its host is slower throughout; the largest part is {largest.place}.", ""
    return f" Of the difference, {duration(min(extra_us[largest], excess_us))} is {largest.place}.", largest.site


def _work_per_step(regime: Regime) -> dict[tuple[str, str], _Work]:
    """Returns the work in one step, by label and shape."""
    steps = regime.steps or 1
    work: dict[tuple[str, str], _Work] = defaultdict(_Work)
    for row in regime.rows:
        calls, time_us = work[row.label, row.shape]
        compute_us = row.weight_us - (row.comm_us or 0)
        work[row.label, row.shape] = _Work(calls + row.weight / steps, time_us + compute_us / steps)
    return dict(work)


def _explain_compute(late: Regime, peer: Regime, excess_us: float) -> tuple[str, str, str]:
    """Returns the cause (`slower` or `more work`), a sentence on it, and the label that differs most."""
    late_work = _work_per_step(late)
    peer_work = _work_per_step(peer)
    extra_us = {key: work.time_us - peer_work.get(key, _Work()).time_us for key, work in late_work.items()}
    same_calls = [
        key
        for key, work in late_work.items()
        if key in peer_work and abs(work.calls - peer_work[key].calls) <= _SAME_WITHIN * work.calls
    ]
    is_slower = sum(extra_us[key] for key in same_calls) > _MAJORITY * excess_us
    # A slow GPU is slow at most kernels. One slow kernel among unchanged ones points to its data instead.
    slowed = [key for key in same_calls if extra_us[key] > _SAME_WITHIN * peer_work[key].time_us]
    slowed_us = sum(peer_work[key].time_us for key in slowed)
    is_slower &= slowed_us > _MAJORITY * sum(peer_work[key].time_us for key in same_calls)

    label, shape = max(extra_us, key=extra_us.__getitem__)
    name = f"{label} {short_shape(shape)}".strip()
    difference = f"The largest difference is {duration(extra_us[label, shape])}, in {name}."
    if is_slower:
        return "slower", f"It runs the same calls more slowly. {difference}", label
    return "more work", f"It has more work. {difference}", label
