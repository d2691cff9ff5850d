"""Diagnoses why a kernel misses its floor, from its launch and its counters, and predicts its time after the fix.

A symptom is a cause only if fixing it would close much of the distance to the floor. The time after the fix is bounded
by the floor, by the busiest remaining unit, and by the size of the symptom.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kperf.advice import cause_constants as const
from kperf.records import SCENARIOS, Estimate, families
from kperf.records.runs import Row

_DOUBLE_ARGUMENT = re.compile(r"\bdouble\d? ?(const ?)?\*|<.*\bdouble\b")


class Cause(NamedTuple):
    remedy: str
    new_us: Estimate  # the kernel's time after the fix
    figures: Mapping[str, Any]


class _Utilization(NamedTuple):
    """The share of its peak throughput that each unit reaches. It is 0 where it was not measured."""

    dram: float
    l2: float
    l1: float
    sm: float


def _share(pct: float | None) -> float:
    """Converts a counter's percentage to a share. A counter that was not collected is no evidence, and so gives 0."""
    return 0 if pct is None else pct / 100


def _is_at_least(value: float | None, threshold: float) -> bool:
    return value is not None and value >= threshold


@dataclass(frozen=True)
class _Kernel:
    """The main kernel of a measurement. Times are for one launch."""

    row: Row
    time_us: float

    @property
    def _dominates_row(self) -> bool:
        return _is_at_least(self.row.kernel_share, const.MAIN_KERNEL_SHARE)

    @cached_property
    def has_op_floor(self) -> bool:
        """Returns whether its floor comes from its op's shapes, and not from the traffic that was measured."""
        return self.row.floor_us is not None and "counted" not in self.row.flags and self._dominates_row

    def _share_of_time(self, floor_us: float | None) -> float:
        if floor_us is None or self.row.kernel_share is None or not self._dominates_row:
            return 0
        return floor_us / (self.row.time_us * self.row.kernel_share)

    @property
    def memory_floor_share(self) -> float:
        return self._share_of_time(self.row.memory_floor_us) if self.has_op_floor else 0

    @property
    def compute_floor_share(self) -> float:
        return self._share_of_time(self.row.compute_floor_us)

    @cached_property
    def utilization(self) -> _Utilization:
        row = self.row
        counters = row.counted
        dram = _share(counters.dram_pct)
        if counters.dram_pct is None and row.counted_bytes and row.memory_floor_us and self._dominates_row:
            dram = row.memory_floor_us * row.counted_bytes / (row.bytes or row.counted_bytes) / row.time_us
        sm = _share(counters.sm_pct or counters.issue_pct)
        return _Utilization(dram=dram, l2=_share(counters.l2_pct), l1=_share(counters.l1_pct), sm=sm)

    @property
    def has_busy_unit(self) -> bool:
        return max(self.utilization) >= const.BUSY_UTILIZATION

    @property
    def is_matmul(self) -> bool:
        """Returns whether it is a GEMM, convolution or attention, which run few warps on purpose."""
        tensor_pct = self.row.counted.tensor_pct
        return self.row.family in families.MATRIX or (tensor_pct is not None and tensor_pct > const.MIN_TENSOR_CORE_PCT)

    @property
    def is_memory_latency_bound(self) -> bool:
        """Decides from its counters, or without them from whether its op is memory-bound."""
        if self.has_busy_unit:
            return False
        if self.row.counted.source in ("ncu", "rocprof") and self.row.counted.l1_pct is not None:
            return True
        return self.row.roof == "memory" and self.row.bound is not None and not self.is_matmul

    @property
    def traffic_ratio(self) -> float:
        """Returns its measured DRAM traffic over the bytes that its op needs, or 0 if either is unknown."""
        if not (self.has_op_floor and self.row.counted_bytes and self.row.bytes):
            return 0
        return self.row.counted_bytes / self.row.bytes

    def share_of_dram_traffic(self, sectors: float) -> float:
        dram_bytes = self.row.counted.dram_bytes
        return min(const.SECTOR_BYTES * sectors / dram_bytes, 1) if dram_bytes else 1

    def time_after_fix(
        self, max_speedup: float = math.inf, *, dram: float = 1, l2: float = 1, l1: float = 1, sm: float = 1
    ) -> Estimate:
        """Returns its time after a fix. The keyword arguments give the share of each unit's work that remains."""
        before = self.utilization
        memory_share = max(before.dram * dram, before.l2 * l2, before.l1 * l1, self.memory_floor_share)
        compute_share = max(before.sm * sm, self.compute_floor_share)

        def time_us(scenario: int) -> float:
            share_left = max(
                memory_share / const.MEMORY_UTILIZATION[scenario],
                compute_share / const.SM_UTILIZATION[scenario],
                1 / max_speedup ** const.SPEEDUP_EXPONENT[scenario],
            )
            return float(min(max(self.time_us * share_left, const.MIN_KERNEL_US[scenario]), self.time_us))

        return Estimate._make(map(time_us, SCENARIOS))


def _few_blocks(kernel: _Kernel) -> Iterator[Cause]:
    row = kernel.row
    if not row.blocks or not row.sms:
        return
    waves = row.waves or 1  # what is unknown is assumed to be fine
    occupancy_pct = row.occupancy_pct or 100
    filled_share = waves * occupancy_pct / 100  # of all the GPU's warp slots
    if row.blocks <= const.MAX_BLOCKS_PER_SM * row.sms:
        max_speedup = row.sms / row.blocks
        if kernel.is_memory_latency_bound:
            max_speedup = 1 / min(filled_share, row.blocks / row.sms)
        new_us = kernel.time_after_fix(max_speedup)
        if row.floor_us is None and not any(kernel.utilization):
            new_us = _discounted_for_unknown_work(kernel, new_us, max_speedup)
        yield Cause("more-blocks", new_us, {"filled_pct": None})
    elif (
        waves < const.SMALL_GRID_WAVES and filled_share <= const.SMALL_GRID_OCCUPANCY and kernel.is_memory_latency_bound
    ):
        new_us = kernel.time_after_fix(const.TARGET_OCCUPANCY / filled_share)
        yield Cause("more-blocks", new_us, {"filled_pct": 100 * filled_share})


def _discounted_for_unknown_work(kernel: _Kernel, new_us: Estimate, max_speedup: float) -> Estimate:
    discounted = max_speedup / (const.UNKNOWN_GEMM_DISCOUNT if kernel.is_matmul else const.UNKNOWN_WORK_DISCOUNT)
    speedups = Estimate(
        low=discounted**const.UNKNOWN_WORK_LOW_EXPONENT,
        likely=discounted,
        high=const.UNKNOWN_WORK_HIGH_FACTOR * discounted,
    )

    def time_us(scenario: int) -> float:
        speedup = max(min(speedups[scenario], const.UNKNOWN_WORK_MAX_SPEEDUP[scenario]), 1)
        return max(new_us[scenario], kernel.time_us / speedup)

    return Estimate._make(map(time_us, SCENARIOS))


def _atomics(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    if _is_at_least(counters.shared_atomic_pct, const.MIN_SHARED_ATOMIC_PCT):
        new_us = kernel.time_after_fix(l1=const.ATOMICS_CACHE_LEFT, sm=const.SHARED_ATOMICS_SM_LEFT)
        yield Cause("fewer-atomics", new_us, {"is_shared": True})
    elif counters.atomics and counters.requests and kernel.utilization.dram < const.BUSY_UTILIZATION:
        is_contended = _is_at_least(counters.atomic_pct, const.MIN_L2_ATOMIC_PCT)
        has_many_atomics = counters.atomics >= const.MIN_ATOMIC_REQUEST_SHARE * counters.requests
        if is_contended or (has_many_atomics and kernel.utilization.sm < const.BUSY_UTILIZATION):
            new_us = kernel.time_after_fix(l1=const.ATOMICS_CACHE_LEFT, l2=const.ATOMICS_CACHE_LEFT)
            yield Cause("fewer-atomics", new_us, {"is_shared": False})


def _double_precision(kernel: _Kernel) -> Iterator[Cause]:
    row = kernel.row
    sm_utilization = kernel.utilization.sm
    # A kernel whose data is fp64 uses double precision on purpose.
    has_fp64_data = row.peak_class == "fp64" or _DOUBLE_ARGUMENT.search(row.kernel or "")
    if has_fp64_data or row.counted.fp64_pct is None or not sm_utilization:
        return
    is_sm_busy = sm_utilization >= const.BUSY_UTILIZATION
    if row.counted.fp64_pct < (const.MIN_FP64_PCT_IF_SM_BUSY if is_sm_busy else const.MIN_FP64_PCT):
        return
    issue_utilization = _share(row.counted.issue_pct)
    sm_left = issue_utilization / sm_utilization
    if _share(row.counted.fp64_pct) < const.PLAIN_FP64_RATIO * issue_utilization:
        sm_left *= const.FP64_FUNCTIONS_LEFT
    yield Cause("use-float32", kernel.time_after_fix(sm=sm_left), {})


def _local_memory(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    if counters.local_sectors and counters.sectors:
        global_share = counters.sectors / (counters.sectors + counters.local_sectors)
        if global_share > (const.MAX_GLOBAL_SHARE_IF_BUSY if kernel.has_busy_unit else const.MAX_GLOBAL_SHARE):
            return
        new_us = kernel.time_after_fix(
            const.LOCAL_MEMORY_SPEEDUP_MARGIN / global_share,
            # With an op floor, that floor bounds the DRAM time instead.
            dram=0 if kernel.has_op_floor else max(global_share, kernel.share_of_dram_traffic(counters.sectors)),
            l1=global_share,
            l2=global_share,
            sm=max(global_share, const.LOCAL_MEMORY_MIN_SM_LEFT),
        )
        yield Cause("keep-in-registers", new_us, {})
    elif counters.scratch_bytes and kernel.traffic_ratio >= const.MIN_SCRATCH_TRAFFIC_RATIO:
        new_us = kernel.time_after_fix(kernel.traffic_ratio, dram=0, l1=const.SCRATCH_L1_LEFT)
        yield Cause("keep-in-registers", new_us, {})


def _bank_conflicts(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    conflict_share = _share(counters.conflict_pct)
    # rocprof does not report the ways.
    has_few_ways = counters.conflict_ways and counters.conflict_ways < const.MIN_CONFLICT_WAYS
    if conflict_share < const.MIN_CONFLICT_SHARE or has_few_ways:
        return
    l1_left = max(1 - conflict_share / max(kernel.utilization.l1, conflict_share), 0)
    time_left = max(1 - conflict_share / const.MEMORY_UTILIZATION.likely, const.MIN_TIME_LEFT_BY_PADDING)
    yield Cause("pad-shared-memory", kernel.time_after_fix(1 / time_left, l1=l1_left), {})


def _uncoalesced(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    if not counters.sectors or not counters.ideal_sectors:
        return
    ratio = counters.sectors / counters.ideal_sectors
    if ratio >= const.MIN_SECTOR_RATIO:
        dram_left = 0 if kernel.has_op_floor else kernel.share_of_dram_traffic(counters.ideal_sectors)
        new_us = kernel.time_after_fix(ratio, dram=dram_left, l1=1 / ratio, l2=1 / ratio)
        yield Cause("coalesce", new_us, {"ratio": ratio})


def _low_occupancy(kernel: _Kernel) -> Iterator[Cause]:
    row = kernel.row
    if not row.occupancy_pct or row.waves is None or row.waves <= 1 or kernel.is_matmul:
        return
    has_counters = row.counted.l1_pct is not None
    threshold_pct = const.LOW_OCCUPANCY_PCT if has_counters else const.LOW_OCCUPANCY_PCT_WITHOUT_COUNTERS
    if row.occupancy_pct <= threshold_pct and kernel.is_memory_latency_bound:
        yield Cause("raise-occupancy", kernel.time_after_fix(100 * const.TARGET_OCCUPANCY / row.occupancy_pct), {})


def _tail_effect(kernel: _Kernel) -> Iterator[Cause]:
    row = kernel.row
    if not row.blocks or not row.sms or not row.waves or row.blocks <= row.sms or row.waves > const.MAX_TAIL_WAVES:
        return
    # Without counters, only an uneven number of blocks per SM counts: a partial wave may run faster than a full one.
    blocks_per_sm = row.blocks / row.sms
    used_share = blocks_per_sm / math.ceil(blocks_per_sm)
    if row.counted.active_pct is not None:
        used_share = max(min(used_share, row.waves / math.ceil(row.waves)), row.counted.active_pct / 100)
    elif row.roof == "memory" and row.bound is not None:
        return
    if used_share <= const.MAX_TAIL_UTILIZATION:
        fastest_us = kernel.time_after_fix().high
        new_us = Estimate._make(max(kernel.time_us * used_share**power, fastest_us) for power in const.TAIL_EXPONENT)
        yield Cause("fill-the-last-wave", new_us, {"used_pct": 100 * used_share})


def _repeated_loads(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    # Spills and scattered accesses add traffic too, so their counters must be known.
    if counters.local_sectors is None and counters.scratch_bytes is None:
        return
    ratio = kernel.traffic_ratio
    if ratio < const.MIN_DRAM_REREAD_RATIO or kernel.utilization.dram < const.BUSY_UTILIZATION:
        yield from _repeated_cache_loads(kernel)
        return
    max_speedup = const.DRAM_REUSE_SPEEDUP_MARGIN * ratio
    new_us = kernel.time_after_fix(max_speedup, dram=0, l1=1 / ratio, l2=1 / ratio, sm=1 / ratio)
    halfway_us = max((new_us.likely + kernel.time_us) / 2, new_us.low)  # some extra passes may be unavoidable
    yield Cause("reuse-data", new_us._replace(low=halfway_us), {"ratio": ratio, "level": "DRAM"})


def _repeated_cache_loads(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    needed_bytes = kernel.row.bytes if kernel.has_op_floor else counters.dram_bytes
    if not counters.ideal_sectors or not needed_bytes:
        return
    ratio = const.SECTOR_BYTES * counters.ideal_sectors / needed_bytes
    is_mostly_loads = not counters.instructions or (
        counters.requests is not None and counters.instructions <= const.MAX_INSTRUCTIONS_PER_LOAD * counters.requests
    )
    cache_utilization = max(kernel.utilization.l1 if is_mostly_loads else 0, kernel.utilization.l2)
    if ratio >= const.MIN_CACHE_REREAD_RATIO and cache_utilization >= const.BUSY_UTILIZATION:
        cache_left = max(1 / ratio, const.CACHE_REUSE_MIN_CACHE_LEFT)
        sm_left = max(cache_left, const.CACHE_REUSE_MIN_SM_LEFT)
        max_speedup = min(ratio, const.CACHE_REUSE_MAX_SPEEDUP)
        new_us = kernel.time_after_fix(max_speedup, l1=cache_left, l2=cache_left, sm=sm_left)
        yield Cause("reuse-data", new_us, {"ratio": ratio, "level": "the caches"})


def _unvectorized_accesses(kernel: _Kernel) -> Iterator[Cause]:
    counters = kernel.row.counted
    if not (counters.requests and counters.ideal_sectors and counters.instructions and counters.dram_bytes):
        return
    requested_bytes = counters.ideal_sectors * const.SECTOR_BYTES
    width_bytes = requested_bytes / counters.requests / const.WARP_SIZE
    min_ratio, max_ratio = const.STREAMING_RATIO_RANGE
    is_streaming = (
        min_ratio <= requested_bytes / counters.dram_bytes <= max_ratio
        and counters.instructions <= const.MAX_STREAMING_INSTRUCTIONS * counters.requests
    )
    is_stalled = _is_at_least(counters.memory_stall_pct, const.MIN_MEMORY_STALL_PCT)
    has_enough_warps = _is_at_least(counters.achieved_occupancy_pct, const.MIN_ACHIEVED_OCCUPANCY_PCT)
    max_width_bytes = const.WORD_ACCESS_BYTES if is_stalled and has_enough_warps else const.NARROW_ACCESS_BYTES
    if is_streaming and width_bytes <= max_width_bytes:
        l1_left = max(width_bytes / const.MAX_ACCESS_BYTES, const.VECTORIZED_MIN_L1_LEFT)
        max_speedup = const.SATURATING_ACCESS_BYTES / width_bytes
        new_us = kernel.time_after_fix(max_speedup, l1=l1_left, sm=const.VECTORIZED_SM_FACTOR * l1_left)
        yield Cause("wider-accesses", new_us, {"width": width_bytes})


# The more specific symptoms come first.
_SYMPTOMS: tuple[Callable[[_Kernel], Iterator[Cause]], ...] = (
    _few_blocks,
    _atomics,
    _double_precision,
    _local_memory,
    _bank_conflicts,
    _uncoalesced,
    _low_occupancy,
    _tail_effect,
    _repeated_loads,
    _unvectorized_accesses,
)


def diagnose(row: Row) -> Cause | None:
    """Returns the most specific cause whose fix saves enough of the main kernel's time, if there is one."""
    if not row.kernel_us or row.kind == "collective" or "overlapped" in row.flags or "suspect" in row.flags:
        return None
    kernel = _Kernel(row, row.kernel_us)
    candidates = [cause for symptom in _SYMPTOMS for cause in symptom(kernel)]
    if not candidates:
        return None

    def gain_us(cause: Cause) -> float:
        return kernel.time_us - cause.new_us.likely

    floor_share = max(kernel.memory_floor_share / const.MEMORY_UTILIZATION.likely, kernel.compute_floor_share)
    distance_us = kernel.time_us * (1 - floor_share)
    min_gain_us = max(
        kernel.time_us * (1 - 1 / const.MIN_SPEEDUP),
        const.MIN_EXPLAINED_SHARE * distance_us,
        const.MIN_SHARE_OF_BEST_GAIN * max(map(gain_us, candidates)),
    )
    return next((cause for cause in candidates if gain_us(cause) >= min_gain_us), None)
