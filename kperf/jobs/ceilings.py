"""Computes a collective's floor: from nccl-tests results on the same kind of GPU, or else from the link's peak."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kperf import limits
from kperf.records import messages, shapes
from kperf.records.runs import Run
from kperf.roofline.hardware import Profile

UNKNOWN_LINK = "the group spans machines, and their link is unknown"
UNKNOWN_MACHINES = "the traces do not name the group's machines"
# A table is extrapolated only if its smallest size is latency-bound, or its largest is bandwidth-bound.
_LATENCY_BOUND_BYTES = 64 * 1024
_BANDWIDTH_BOUND_BYTES = 64 * limits.MIB


class Timed(NamedTuple):
    """One result of nccl-tests."""

    run: str
    hardware: str | None
    kind: str
    bytes: int
    group_size: int
    machines: int
    time_us: float


class CollectiveFloor(NamedTuple):
    floor_us: float | None
    source: str  # where the floor comes from, or why there is none


class Collective(NamedTuple):
    kind: str
    bytes: int | None
    group_size: int | None
    machines: int | None  # None where the traces do not show them


def timed(runs: Iterable[Run]) -> list[Timed]:
    """Returns the correct rows of these runs of nccl-tests."""
    results = []
    for run in runs:
        for row in (row for row in run.rows if row.correct is not False):
            sizes = (row.number(key) for key in ("bytes", "group_size", "machines"))
            results.append(Timed(run.name, row.hardware, shapes.parse(row.shape)["collective"], *sizes, row.time_us))  # type: ignore[call-arg]
    return results


def _family(hardware: str | None) -> str | None:
    """Returns the profile's name without its memory size, since GPUs that differ only in that have the same links."""
    return re.sub(r"-\d+gb$", "", hardware) if hardware else None


def ceiling(wanted: Collective, profile: Profile | None, timed: Sequence[Timed], time_us: float) -> CollectiveFloor:
    """Returns the floor of a collective that took `time_us`.

    An all-reduce that beats a ring was reduced in the switch, so its bytes count only once.
    """
    if wanted.bytes is None or not wanted.kind:
        return CollectiveFloor(None, "the trace does not state its size")
    if (factor := messages.bus_factor(wanted.kind, wanted.group_size)) is None:
        return CollectiveFloor(None, "the trace does not state its group's size")
    if profile is None:
        return CollectiveFloor(None, "the GPU is unknown; ingest with --hardware")
    if wanted.machines is None:
        return CollectiveFloor(None, UNKNOWN_MACHINES)
    comparable = [row for row in timed if _family(row.hardware) == _family(profile.name) and _fits(row, wanted)]
    if comparable and (measured_us := _interpolated(comparable, wanted.bytes)):
        return CollectiveFloor(measured_us, f"nccl-tests ({', '.join(dict.fromkeys(row.run for row in comparable))})")
    if wanted.machines > 1:
        return CollectiveFloor(None, UNKNOWN_LINK)
    if (link := profile.ceiling("gpu_link")) is None:
        return CollectiveFloor(None, f"profile {profile.name} has no gpu_link rate")
    origin = "data sheet" if link.origin == "datasheet" else link.origin
    once_us = wanted.bytes / link.value / 1e3
    source = f"{origin} ({link.value:g} GB/s)"
    if factor > 1 and factor * once_us > time_us:
        return CollectiveFloor(once_us, f"{source}, reduced in the switch")
    return CollectiveFloor(factor * once_us, source)


def _fits(row: Timed, wanted: Collective) -> bool:
    if wanted.kind in messages.POINT_TO_POINT:  # the test is a ring, which is limited by its slowest link
        return row.kind == "sendrecv" and (row.machines > 1) == (wanted.machines != 1)
    return (row.kind, row.group_size, row.machines) == (wanted.kind, wanted.group_size, wanted.machines)


def _interpolated(rows: Sequence[Timed], size: int) -> float | None:
    sizes = sorted({row.bytes for row in rows})
    best = [min(row.time_us for row in rows if row.bytes == size) for size in sizes]
    times = np.minimum.accumulate(best[::-1])[::-1]  # a message could always be padded to a size that is faster
    if size > sizes[-1]:
        return float(times[-1] * size / sizes[-1]) if sizes[-1] >= _BANDWIDTH_BOUND_BYTES else None
    if size < sizes[0] and sizes[0] > _LATENCY_BOUND_BYTES:
        return None
    return float(np.interp(size, sizes, times))  # latency + bytes / bandwidth is linear in the size
