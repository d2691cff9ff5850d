"""Computes the floors, SOL, recoverable time and flags of one measurement on one hardware profile."""

from kperf.records import LINKS, Floor, messages, shapes
from kperf.records.runs import Row
from kperf.roofline.accumulators import likely_peak, peak_for
from kperf.roofline.hardware import Profile

FLAGS = {
    "overlapped": "Much of its traced time is waiting or overlap: its own time is under 80 % of it.",
    "fits_l2": "Faster than DRAM allows, and all or enough of its bytes fit in the last-level cache.",
    "suspect": "Over 105 % of the speed of light: the shape, the type or the ceiling is probably wrong.",
    "mismatch": "The floor or percentage that the record states is not the computed one.",
    "partial_floor": "Its compute floor is unknown, so only the memory floor applies, and it may be far too low.",
    "no_floor": "Its bytes and FLOPs, or the GPU's peak, are unknown. Its time and share are still counted.",
    "leftover": "It was launched before the capture began. It belongs to no step, and has no share.",
    "estimated": "Its work is inferred, not recorded: floor_note says what is assumed.",
    "loose_floor": (
        "Its floor and SOL hold for any routing, mask or accumulator, which the file does not show. "
        "Its recoverable time and its advice rest on its expected time."
    ),
    "counted": (
        "Its floor rests on its measured traffic and FLOPs. It may need less, and have more to recover, "
        "so traffic gives no SOL."
    ),
    "sampled": "Its traffic comes from sampled GPU metrics, and may be off by 10 %.",
}
SHARED_INPUTS = "its inputs of equal shape are one tensor, since it is too fast for them to be several"
SWITCH_REDUCES = "the switch reduces (NVLS), since no ring is that fast"
_FP32_ACCUMULATION = "it accumulates in fp32"
_AS_STATED = "it does the expected work that its record states"
_MAX_BOOST = 1.2  # a GeForce card may run this far above its rated clock; a judgement
_NEVER_CACHED = ("paged_attention",)  # each layer reads its own KV cache, once a step
_STREAMED = ("pointwise", "foreach")  # PyTorch records their sizes, so these are not in doubt
_PARTIAL_PROFILE = (
    "ncu saw less traffic or time than the op needs, so it may have only a part of each call; "
    "profile without a kernel filter, and give each call a range of its own name"
)
_OVERLAPPED_BELOW = 0.8  # of the traced time; the flag's description quotes it
_SUSPECT_ABOVE_PCT = 105  # allows for the error of a measured ceiling; the flag's description quotes it
_SM_BUSY_MARGIN = 1.05  # the SMs may seem this much busier than their busiest pipeline, with no other work
_STATED_PCT_TOLERANCE = 0.5
_OUTPUT_SHARE_OF_CACHE = 0.5  # on an H100, about 21 MB of a kernel's output is still in the 50 MiB L2 when it ends
_UNKNOWN_GAINS = (None, None, None, None)
_NO_EXPECTED_TIME = (None, None, None, None)
WRONG = "its result is wrong, so its time says nothing"
UNDECLARED = "no op or bytes are declared for it"
RECOVERABLE = (
    "Recoverable time is the most that tuning can take off the GPU's busy time; idle time is a separate matter."
)


def recoverable_us(time_us: float, own_us: float | None, floor_us: float, latency_us: float | None) -> float:
    return max(0.0, min(time_us - max(floor_us, latency_us or 0.0), time_us if own_us is None else own_us))


def cached_output_bytes(row: Row, profile: Profile) -> int:
    """Returns how much of the output may still be in the cache when a call ends, and so costs no DRAM time."""
    if not (row.written_bytes and row.bytes) or row.peak_class in LINKS:
        return 0
    return min(row.written_bytes, row.bytes, int(_OUTPUT_SHARE_OF_CACHE * profile.cache_bytes))


def floor(row: Row, profile: Profile | None) -> Floor:
    if row.correct is False:
        return _floor(row._replace(no_floor=WRONG, counted_bytes=None), profile)
    if row.kind == "collective" and row.peak_class == "gpu_link" and row.bytes is not None:
        return _of_a_collective(row, row.bytes, profile)
    result = _checked_floor(row, profile)
    is_of_its_op = result.sol_pct is not None and row.bytes is not None and result.roof != "link"
    return _with_expected_time(row, result, profile) if profile and is_of_its_op else result


def _with_expected_time(row: Row, least: Floor, profile: Profile) -> Floor:
    """Adds the floors of the expected work. Tuning cannot change the data, so the gains rest on those."""
    has_expected_work = bool(row.expected_bytes or row.expected_flops)
    slower_peak = likely_peak(profile, row.peak_class, row.kernel)
    if not (has_expected_work or slower_peak):
        return least
    flops = row.expected_flops or row.flops
    expected = _floor(row._replace(bytes=row.expected_bytes or row.bytes, flops=flops), profile)
    assumptions = [row.expected_if or _AS_STATED] if has_expected_work else []
    expected_us = expected.floor_us or 0.0
    compute_us = expected.compute_floor_us
    bound = expected.bound
    time_us = row.time_us + (row.uncounted_us or 0.0)
    slower_us = flops / slower_peak.value / 1e6 if flops and slower_peak else 0.0
    if expected_us < slower_us <= _MAX_BOOST * time_us:
        assumptions.append(_FP32_ACCUMULATION)
        expected_us = compute_us = slower_us
        bound = _bound("compute", expected_us, time_us, profile)
    if not assumptions:
        return least
    result = least._replace(
        expected_memory_us=expected.memory_floor_us,
        expected_compute_us=compute_us,
        expected_us=expected_us,
        expected_note=", and ".join(assumptions),
    )
    if expected_us <= (least.floor_us or 0.0):
        return result
    # A call that beats its expected time did less work, by an unknown amount.
    gains = _gains(row, time_us, expected_us, least.latency_floor_us) if expected_us <= time_us else _UNKNOWN_GAINS
    flags = ",".join(filter(None, (least.flags, "loose_floor")))
    return _with_gains(result._replace(bound=bound, flags=flags), gains)


def _with_gains(result: Floor, gains: tuple[float | None, ...]) -> Floor:
    per_call_us, total_us, share_pct, step_us = gains
    return result._replace(
        recoverable_us=per_call_us,
        recoverable_total_us=total_us,
        recoverable_pct=share_pct,
        recoverable_step_us=step_us,
    )


def _of_a_collective(row: Row, size: int, profile: Profile | None) -> Floor:
    """Returns a collective's floor, with no recoverable time: it includes waiting, which no tuning recovers."""
    if (factor := bus_factor(row.shape)) is None:
        return _floor(row._replace(no_floor="the trace does not say how many ranks its group has"), profile)
    result = _floor(row._replace(bytes=round(size * factor)), profile)
    if factor > 1 and (result.sol_pct or 0) > 100:
        row = row._replace(assumption=SWITCH_REDUCES)
        factor = 1
    return _with_gains(_checked_floor(row._replace(bytes=round(size * factor)), profile), _UNKNOWN_GAINS)


def bus_factor(shape: str) -> float | None:
    keys = shapes.parse(shape)
    ranks = keys.get("group_size", "")
    return messages.bus_factor(keys.get("collective", ""), int(ranks) if ranks.isdecimal() else None)


def _checked_floor(row: Row, profile: Profile | None) -> Floor:
    """Returns the floor. If the measured time beats it, the floor is explained or withdrawn."""
    result = _floor(row, profile)
    if row.timing == "ncu" and row.bytes and profile and _is_partial_profile(row, result, profile):
        return _floor(row._replace(no_floor=_PARTIAL_PROFILE), profile)
    if "suspect" not in result.flags:
        return result
    if result.roof == "memory" and row.shared_bytes:
        row = row._replace(bytes=row.shared_bytes, assumption=row.assumption or SHARED_INPUTS)
        result = _floor(row, profile)
    if "suspect" in result.flags.split(",") and row.assumption:
        reason = (
            f"an estimate of its work is withdrawn, since it ran faster than that allows (assumed: {row.assumption})"
        )
        return _floor(row._replace(no_floor=reason), profile)
    if "suspect" in result.flags.split(",") and _is_partly_cached(row, result, profile):
        return result._replace(flags=result.flags.replace("suspect", "fits_l2"))
    return result


def _is_partial_profile(row: Row, result: Floor, profile: Profile) -> bool:
    """Returns whether ncu saw only a part of each call.

    Whatever does not fit in the cache must show in the counters, and with ncu's cache flush nothing beats the floor.
    """
    cached = profile.cache_bytes
    has_too_little_traffic = row.counted_bytes is not None and row.counted_bytes + 2 * cached < (
        row.shared_bytes or row.bytes or 0
    )
    return bool(cached and has_too_little_traffic) or ("suspect" in result.flags and not row.shared_bytes)


def _is_partly_cached(row: Row, result: Floor, profile: Profile | None) -> bool:
    """Returns whether the time is explained by a full cache of data that the previous op has just written."""
    if not (profile and row.bytes and result.memory_floor_us and row.op in _STREAMED):
        return False
    uncached = 1 - profile.cache_bytes / row.bytes
    return result.roof == "memory" and uncached * result.memory_floor_us <= row.time_us


def _floor(row: Row, profile: Profile | None) -> Floor:
    """Returns the floors, SOL and flags that the row's work gives, taking that work at face value."""
    flags = ["overlapped"] if row.own_us is not None and row.own_us < _OVERLAPPED_BELOW * row.time_us else []
    if row.leftover:
        flags.append("leftover")
    # Counters see only DRAM, which is not what limits work that leaves the GPU.
    leaves_gpu = row.kind == "collective" or row.op in ("collective", "host_copy")
    counted = row.bytes is None and row.counted_bytes is not None and not leaves_gpu
    is_sampled = row.counted_bytes is not None and row.counted.source == "sampled"
    if counted:
        row = row._replace(bytes=row.counted_bytes, flops=row.counted_flops, peak_class="fp32", no_floor=None)
    latency = profile.ceiling("latency") if profile else None
    latency_us = latency.value if latency else None
    over_link = row.peak_class in LINKS
    rate = profile.ceiling(row.peak_class if over_link else "bandwidth") if profile else None
    if row.no_floor or row.bytes is None or profile is None or rate is None:
        note = _why_no_floor(row, profile)
        return Floor(latency_floor_us=latency_us, flags=",".join([*flags, "no_floor"]), floor_note=note)
    if counted:
        flags.append("counted")
    if is_sampled:
        flags.append("sampled")
    if row.assumption:
        flags.append("estimated")

    cached_bytes = 0 if counted else cached_output_bytes(row, profile)
    memory_us = (row.bytes - cached_bytes) / rate.value / 1e3
    compute_us = _compute_floor_us(row, profile)
    if counted:
        compute_us = _counted_compute_us(row, profile, memory_us)
    floor_us = max(memory_us, compute_us or 0.0)
    roof = "memory" if floor_us == memory_us else "compute"
    if over_link:
        roof = "link"
    time_us = row.time_us + (row.uncounted_us or 0.0)
    sol_pct = 100 * floor_us / time_us
    fits_cache = roof == "memory" and row.bytes <= profile.cache_bytes
    if sol_pct > 100 and fits_cache and row.op not in _NEVER_CACHED:
        flags.append("fits_l2")
    elif sol_pct > _SUSPECT_ABOVE_PCT:
        flags.append("suspect")
    if _misstated(row, floor_us, sol_pct):
        flags.append("mismatch")
    bound = None
    notes = [f"assumed: {row.assumption}"] if row.assumption else []
    if compute_us is None:
        flags.append("partial_floor")
        notes.append(_why_partial(row, profile))
    else:
        bound = _bound(roof, floor_us, time_us, profile)
    gains = _gains(row, time_us, floor_us, latency_us)
    # A kernel that moves its data many times may do so at the peak bandwidth, and still be far from its speed of light.
    stated_sol_pct = None if counted and roof == "memory" else sol_pct
    floors = None if over_link else memory_us, compute_us, latency_us, floor_us
    remarks = ",".join(flags), "; ".join(notes) or None
    # Built by position, since this runs for every row of a run.
    return Floor._make((*floors, stated_sol_pct, roof, bound, *gains, *remarks, *_NO_EXPECTED_TIME))


def _bound(roof: str, floor_us: float, time_us: float, profile: Profile) -> str:
    return "latency" if floor_us < profile.latency_max_floor_us and time_us < profile.latency_max_time_us else roof


def _compute_floor_us(row: Row, profile: Profile) -> float | None:
    if row.flops == 0 or row.peak_class == "mem":
        return 0.0
    peak = peak_for(profile, row.peak_class, row.kernel)
    return row.flops / peak.value / 1e6 if row.flops and peak else None


def counted_flops_by_class(row: Row) -> dict[str, float]:
    """Splits a call's counted FLOPs between fp32 and fp64, in the proportion of its main kernel."""
    if row.counted_flops is None:
        return {}
    fp64_flops = row.counted.fp64_flops
    fp64_share = fp64_flops / (fp64_flops + (row.counted.fp32_flops or 0)) if fp64_flops else 0
    return {"fp32": (1 - fp64_share) * row.counted_flops, "fp64": fp64_share * row.counted_flops}


def counted_compute_floors_us(row: Row, profile: Profile) -> dict[str, float]:
    """Returns the least time for each kind of counted work: a peak class, `tensor cores` or `fp64 pipeline`.

    Counted FLOPs miss the tensor cores, and a data sheet's fp64 peak may be theirs. So a pipeline's busy time is a
    floor too.
    """
    floors_us = {}
    for peak_class, flops in counted_flops_by_class(row).items():
        if peak := profile.ceiling(peak_class):
            floors_us[peak_class] = flops / peak.value / 1e6
    main_kernel_us = row.time_us * (row.kernel_share or 1)
    for pipeline, busy_pct in (("tensor cores", row.counted.tensor_pct), ("fp64 pipeline", row.counted.fp64_pct)):
        if busy_pct:
            floors_us[pipeline] = busy_pct / 100 * main_kernel_us
    return floors_us


def _counted_compute_us(row: Row, profile: Profile, memory_us: float) -> float | None:
    """Returns the compute floor from counters, or None if it is unknown.

    Without counted FLOPs and their peak, the floor is known only if the SMs are otherwise mostly idle.
    """
    floors_us = counted_compute_floors_us(row, profile)
    floor_us = max(floors_us.values(), default=0.0)
    if row.counted_flops == 0 or "fp32" in floors_us:
        return floor_us
    sm_pct = row.counted.sm_pct or row.counted.issue_pct
    if sm_pct is None:
        return None
    sm_busy_us = sm_pct / 100 * row.time_us * (row.kernel_share or 1)
    return floor_us if sm_busy_us <= max(memory_us, _SM_BUSY_MARGIN * floor_us) else None


def _gains(
    row: Row, time_us: float, floor_us: float, latency_us: float | None
) -> tuple[float, float, float | None, float | None]:
    """Returns the recoverable time: per call, in total, as a share of the regime, and per step."""
    gain = recoverable_us(time_us, row.own_us, floor_us, latency_us)
    total = recoverable_total_us(row, floor_us, latency_us)
    share_pct = None
    if row.calls and row.regime_own_us:
        share_pct = 100 * total / row.regime_own_us
    elif row.traced_share_pct is not None:
        share_pct = row.traced_share_pct * gain / time_us
    step_us = total / row.steps if row.calls and row.steps else None
    return gain, total, share_pct, step_us


def recoverable_total_us(row: Row, floor_us: float, latency_us: float | None) -> float:
    """Returns the recoverable time of all calls. If a record gives only their median time, that represents each."""
    calls = 1 if row.timing == "benchmark" else row.calls or 1
    if row.total_us is not None:
        return recoverable_us(row.total_us, row.total_own_us, calls * floor_us, calls * (latency_us or 0))
    total = calls * recoverable_us(row.time_us + (row.uncounted_us or 0), row.own_us, floor_us, latency_us)
    return total if row.total_own_us is None else min(total, row.total_own_us)


def _misstated(row: Row, floor_us: float, sol_pct: float) -> bool:
    if row.stated_pct is not None and abs(row.stated_pct - sol_pct) > _STATED_PCT_TOLERANCE:
        return True
    # The same tolerance as a share of the time, but never tighter than a floor printed with two decimals.
    return row.stated_floor_us is not None and abs(row.stated_floor_us - floor_us) > 0.005 * max(row.time_us, 1.1)


def _why_no_floor(row: Row, profile: Profile | None) -> str:
    if row.no_floor:
        return row.no_floor
    if row.bytes is None:
        return UNDECLARED
    if row.gpu is None:
        return "the file does not name its GPU; pass --hardware"
    if profile:
        return f"profile {profile.name} has no {row.peak_class} rate; try `kperf refresh` or `kperf calibrate`"
    return f"there is no hardware profile for {row.gpu!r}; see `kperf hardware`"


def _why_partial(row: Row, profile: Profile) -> str:
    if row.flops is None:
        return (
            "its FLOPs were not counted; `ncu --set full` counts them, on its raw page"
            if row.counted.source != "rocprof"
            else "its FLOPs were not counted"
        )
    if row.peak_class is None:
        return "it has FLOPs but no type; give it a dtype or a peak_class, or pass --dtype"
    return f"profile {profile.name} has no {row.peak_class} peak"
