"""The least time for a collective: what nccl-tests measured on such GPUs, or else the data sheet's link."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kperf import limits
from kperf.records import messages, shapes
from kperf.records.runs import Run
from kperf.roofline.hardware import Profile

UNKNOWN_LINK = "the group spans machines, and their link is unknown"
# A table says nothing past its ends, unless latency rules at the one or bandwidth at the other.
_LATENCY_BOUND = 64 * 1024
_BANDWIDTH_BOUND = 64 * limits.MIB


class Timed(NamedTuple):
    """A row of nccl-tests."""

    run: str
    hardware: str | None
    kind: str
    bytes: int
    group_size: int
    machines: int
    time_us: float


class CollectiveFloor(NamedTuple):
    floor_us: float | None
    source: str  # or why there is no floor


class Collective(NamedTuple):
    kind: str
    bytes: int | None
    group_size: int | None
    machines: int | None  # None where the traces do not name them
    spans_machines: bool


def timed(runs: Iterable[Run]) -> list[Timed]:
    """The rows of these runs of nccl-tests."""
    found = []
    for run in runs:
        for row in (row for row in run.rows if row.correct is not False):
            sizes = (row.number(key) for key in ("bytes", "group_size", "machines"))
            found.append(Timed(run.name, row.hardware, shapes.parse(row.shape)["collective"], *sizes, row.time_us))  # type: ignore[call-arg]
    return found


def _family(hardware: str | None) -> str | None:
    """GPUs that differ only in their memory have the same links."""
    return re.sub(r"-\d+gb$", "", hardware) if hardware else None


def ceiling(wanted: Collective, profile: Profile | None, timed: Sequence[Timed], time_us: float) -> CollectiveFloor:
    """`time_us` is what it took. An all-reduce that beats a ring was reduced in the switch, so its bytes count once."""
    if wanted.bytes is None or not wanted.kind:
        return CollectiveFloor(None, "the trace does not state its size")
    if (factor := messages.bus_factor(wanted.kind, wanted.group_size)) is None:
        return CollectiveFloor(None, "the trace does not state its group's size")
    if profile is None:
        return CollectiveFloor(None, "the GPU is unknown; ingest with --hardware")
    alike = [row for row in timed if _family(row.hardware) == _family(profile.name) and _fits(row, wanted)]
    if alike and (tested_us := _interpolated(alike, wanted.bytes)):
        return CollectiveFloor(tested_us, f"nccl-tests ({', '.join(dict.fromkeys(row.run for row in alike))})")
    if wanted.spans_machines:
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
    if wanted.kind in messages.POINT_TO_POINT:  # the test is a ring, which its slowest link holds up
        return row.kind == "sendrecv" and (row.machines > 1) == wanted.spans_machines
    is_placed_alike = (
        row.machines == wanted.machines if wanted.machines else (row.machines > 1) == wanted.spans_machines
    )
    return (row.kind, row.group_size) == (wanted.kind, wanted.group_size) and is_placed_alike


def _interpolated(rows: Sequence[Timed], size: int) -> float | None:
    sizes = sorted({row.bytes for row in rows})
    best = [min(row.time_us for row in rows if row.bytes == size) for size in sizes]
    times = np.minimum.accumulate(best[::-1])[::-1]  # a message could always be padded to a size that is faster
    if size > sizes[-1]:
        return float(times[-1] * size / sizes[-1]) if sizes[-1] >= _BANDWIDTH_BOUND else None
    if size < sizes[0] > _LATENCY_BOUND:
        return None
    return float(np.interp(size, sizes, times))  # latency plus bytes over bandwidth is a line
