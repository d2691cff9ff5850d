"""Floors, speed of light, recoverable time and flags for one measurement on one profile."""

from dataclasses import dataclass
from typing import NamedTuple

from kperf.roofline.hardware import Profile

FLAGS = {
    "overlapped": "Much of its traced time is waiting or overlap: its own time is under 80 % of it.",
    "fits_l2": "Faster than DRAM allows, and its bytes fit the L2 cache.",
    "suspect": "Over 105 % of the speed of light: the shape, the type or the ceiling is probably wrong.",
    "mismatch": "The floor or percentage that the record states is not the computed one.",
    "partial_floor": "Its compute floor is unknown, so the memory floor stands alone and may be far too low.",
    "no_floor": "Its work or the ceiling is unknown. It keeps its time and share.",
    "counted": "The floor comes from hardware counters: the traffic it had, not the least it needs.",
}
UNDECLARED = "no op or bytes are declared for it"
RECOVERABLE = (
    "Recoverable time is the most that tuning can take off the GPU's busy time; idle time is a separate matter."
)


class Facts(NamedTuple):
    """What a floor depends on. The names are those of the measurement's columns."""

    time_us: float
    gpu: str | None = None
    bytes: int | None = None
    flops: int | None = None
    peak_class: str | None = None
    no_floor: str | None = None
    counted_bytes: int | None = None
    counted_flops: int | None = None
    own_us: float | None = None
    uncounted_us: float | None = None
    calls: int | None = None
    steps: int | None = None
    regime_own_us: float | None = None
    traced_share_pct: float | None = None
    stated_floor_us: float | None = None
    stated_pct: float | None = None


@dataclass(slots=True)
class Floor:
    memory_floor_us: float | None = None
    compute_floor_us: float | None = None
    latency_floor_us: float | None = None
    floor_us: float | None = None
    sol_pct: float | None = None
    roof: str | None = None
    bound: str | None = None
    recoverable_us: float | None = None
    recoverable_pct: float | None = None
    recoverable_step_us: float | None = None
    flags: str = ""
    floor_note: str | None = None  # why there is no floor, or only part of one


def recoverable_us(time_us: float, own_us: float | None, floor_us: float, latency_us: float | None) -> float:
    return max(0.0, min(time_us - max(floor_us, latency_us or 0.0), time_us if own_us is None else own_us))


def floor(facts: Facts, profile: Profile | None) -> Floor:
    flags = ["overlapped"] if facts.own_us is not None and facts.own_us < 0.8 * facts.time_us else []
    if facts.bytes is None and facts.counted_bytes is not None:
        facts = facts._replace(bytes=facts.counted_bytes, flops=facts.counted_flops, peak_class="fp32", no_floor=None)
        flags.append("counted")
    latency = profile.ceiling("latency") if profile else None
    result = Floor(latency_floor_us=latency.value if latency else None)
    if facts.no_floor or facts.bytes is None or profile is None:
        result.floor_note = _why_none(facts)
        result.flags = ",".join([*(flag for flag in flags if flag != "counted"), "no_floor"])
        return result

    result.memory_floor_us = facts.bytes / profile.ceilings["bandwidth"].value / 1e3
    if facts.flops == 0 or facts.peak_class == "mem":
        result.compute_floor_us = 0.0
    elif facts.flops and (peak := profile.ceiling(facts.peak_class)):
        result.compute_floor_us = facts.flops / peak.value / 1e6
    result.floor_us = max(result.memory_floor_us, result.compute_floor_us or 0.0)
    result.roof = "memory" if result.floor_us == result.memory_floor_us else "compute"
    time_us = facts.time_us + (facts.uncounted_us or 0.0)
    result.sol_pct = 100 * result.floor_us / time_us

    if result.sol_pct > 100 and result.roof == "memory" and facts.bytes <= (profile.l2_bytes or 0):
        flags.append("fits_l2")
    elif result.sol_pct > 105:
        flags.append("suspect")
    if _misstated(facts, result.floor_us, result.sol_pct):
        flags.append("mismatch")
    if result.compute_floor_us is None:
        flags.append("partial_floor")
        result.floor_note = _why_partial(facts, profile)
    else:
        tiny = result.floor_us < profile.latency_max_floor_us and time_us < profile.latency_max_time_us
        result.bound = "latency" if tiny else result.roof
    result.flags = ",".join(flags)

    gain = result.recoverable_us = recoverable_us(time_us, facts.own_us, result.floor_us, result.latency_floor_us)
    if facts.calls and facts.regime_own_us:
        result.recoverable_pct = 100 * facts.calls * gain / facts.regime_own_us
    elif facts.traced_share_pct is not None:
        result.recoverable_pct = facts.traced_share_pct * gain / time_us
    if facts.calls and facts.steps:
        result.recoverable_step_us = facts.calls * gain / facts.steps
    return result


def _misstated(facts: Facts, floor_us: float, sol_pct: float) -> bool:
    if facts.stated_pct is not None and abs(facts.stated_pct - sol_pct) > 0.5:
        return True
    # The same half point, but never tighter than a floor printed with two decimals.
    return facts.stated_floor_us is not None and abs(facts.stated_floor_us - floor_us) > 0.005 * max(facts.time_us, 1.1)


def _why_none(facts: Facts) -> str:
    if facts.no_floor:
        return facts.no_floor
    if facts.bytes is None:
        return UNDECLARED
    if facts.gpu is None:
        return "the file does not name its GPU; pass --hardware"
    return f"there is no hardware profile for {facts.gpu!r}; see `kperf hardware`"


def _why_partial(facts: Facts, profile: Profile) -> str:
    if facts.flops is None:
        return "its FLOPs were not counted"
    if facts.peak_class is None:
        return "it has FLOPs but no peak class; give peak_class"
    return f"profile {profile.name} has no {facts.peak_class} peak"
