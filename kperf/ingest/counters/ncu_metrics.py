"""Nsight Compute's metrics as kperf's counters. The details page has labels for some, and states others in rules."""

import re
from collections import defaultdict
from collections.abc import Mapping

from kperf.ingest.csv_table import key
from kperf.trace.tables import Block

TIMES = ("gpu__time_duration.sum", "gpu__time_duration.avg", "duration")  # the most exact first
_ELAPSED = "pct_of_peak_sustained_elapsed"
_ACTIVE = "pct_of_peak_sustained_active"
_DRAM = re.compile(r"dram__bytes(?:_op)?(_read|_write)?\.sum")
_FLOP = re.compile(r"sm(?:sp)?__sass_thread_inst_executed_op_(fadd|fmul|ffma)_pred_on\.sum(\.per_cycle_elapsed)?")
_ACCESS = re.compile(r"l1tex__t_(sectors|requests)_pipe_lsu_mem_(global|local)_op_(ld|st|atom|red)\.sum")
# Each figure's metrics, of which the first that the file has counts.
_PLAIN = {
    "dram_pct": (f"gpu__dram_throughput.avg.{_ELAPSED}", f"dram__throughput.avg.{_ELAPSED}", "DRAM Throughput"),
    "l2_pct": (f"lts__throughput.avg.{_ELAPSED}", "L2 Cache Throughput"),
    "l1_pct": (f"l1tex__throughput.avg.{_ELAPSED}",),
    "sm_pct": (f"sm__throughput.avg.{_ELAPSED}", "Compute (SM) Throughput"),
    "issue_pct": (f"sm__issue_active.avg.{_ELAPSED}", "Issue Slots Busy"),
    "tensor_pct": (f"sm__pipe_tensor_cycles_active.avg.{_ELAPSED}", f"sm__pipe_tensor_cycles_active.avg.{_ACTIVE}"),
    "fp64_pct": (
        f"sm__pipe_fp64_cycles_active.avg.{_ELAPSED}",
        f"sm__pipe_fp64_cycles_active.avg.{_ACTIVE}",
        "rule fp64",
    ),
    "achieved_occupancy_pct": (f"sm__warps_active.avg.{_ACTIVE}", "Achieved Occupancy"),
    "instructions": ("smsp__inst_executed.sum", "Executed Instructions"),
    "sectors": ("memory_l2_theoretical_sectors_global", "rule sectors"),
    "ideal_sectors": ("memory_l2_theoretical_sectors_global_ideal",),
    "atomic_pct": (f"lts__d_atomic_input_cycles_active.max.{_ELAPSED}",),
    "shared_atomic_pct": (f"l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum.{_ELAPSED}",),
}
# What the other figures are worked out from.
_PARTS = {
    "cycles": ("sm__cycles_elapsed.avg", "smsp__cycles_elapsed.avg", "gpc__cycles_elapsed.max", "Elapsed Cycles"),
    "active_cycles": ("sm__cycles_active.avg", "SM Active Cycles"),
    "active_l1_pct": (f"l1tex__throughput.avg.{_ACTIVE}", "L1/TEX Cache Throughput"),
    "dram_rate": ("dram__bytes.sum.per_second", "memory throughput per second"),
    "excess_sectors": ("rule excess sectors",),
    "wavefronts": ("memory_l1_wavefronts_shared", "rule wavefronts", "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"),
    "ideal_wavefronts": ("memory_l1_wavefronts_shared_ideal",),
    "excess_wavefronts": ("rule excess wavefronts", "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"),
    "stalled": ("smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio",),
    "latency": ("smsp__average_warp_latency_per_inst_issued.ratio",),
    "sms": ("launch__sm_count", "device__attribute_multiprocessor_count", "# SMs"),
    "memory_khz": ("device__attribute_memory_clock_rate",),
    "memory_bits": ("device__attribute_global_memory_bus_width",),
    "l2_bytes": ("device__attribute_l2_cache_size",),
    "threads": ("launch__block_size", "Block Size"),
    "registers": ("launch__registers_per_thread", "Registers Per Thread"),
    "static_smem": ("launch__shared_mem_per_block_static", "Static Shared Memory Per Block"),
    "dynamic_smem": ("launch__shared_mem_per_block_dynamic", "Dynamic Shared Memory Per Block"),
    "occupancy_pct": ("sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"),
}
_LIMITS = {
    "warps": ("launch__occupancy_limit_warps", "Block Limit Warps"),
    "registers": ("launch__occupancy_limit_registers", "Block Limit Registers"),
    "shared memory": ("launch__occupancy_limit_shared_mem", "Block Limit Shared Mem"),
    "blocks": ("launch__occupancy_limit_blocks", "Block Limit SM"),
    "barriers": ("launch__occupancy_limit_barriers", "Block Limit Barriers"),
}
_KNOWN = {key(name) for table in (_PLAIN, _PARTS, _LIMITS) for names in table.values() for name in names}
_RULES = {
    r"total of (\d+) excessive sectors \(\d+% of the total (\d+) sectors": ("rule_excess_sectors", "rule_sectors"),
    r"total of (\d+) excessive wavefronts \(\d+% of the total (\d+) ": ("rule_excess_wavefronts", "rule_wavefronts"),
    r"(\d+)% of its (?i:fp64) peak": ("rule_fp64",),
}
# What each cause needs.
_NEEDED = {
    "ideal_sectors": "memory_l2_theoretical_sectors_global[_ideal]",
    "requests": "l1tex__t_requests_pipe_lsu_mem_global_op_{ld,st,atom,red}.sum",
    "local_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_{ld,st}.sum",
    "conflict_pct": "memory_l1_wavefronts_shared[_ideal]",
    "fp64_pct": _PLAIN["fp64_pct"][0],
    "sm_pct": _PLAIN["sm_pct"][0],
}


def is_used(metric: str) -> bool:
    return metric in TIMES or metric in _KNOWN or any(each.fullmatch(metric) for each in (_DRAM, _FLOP, _ACCESS))


def stated_in(rule: str) -> dict[str, float]:
    found = ((names, re.search(pattern, rule)) for pattern, names in _RULES.items())
    return {
        name: float(value) for names, match in found if match for name, value in zip(names, match.groups(), strict=True)
    }


def _first(metrics: Mapping[str, float], table: Mapping[str, tuple[str, ...]]) -> dict[str, float]:
    return {figure: metrics[key(n)] for figure, names in table.items() for n in reversed(names) if key(n) in metrics}


def parts(metrics: Mapping[str, float]) -> dict[str, float]:
    return _first(metrics, _PARTS)


def time_ns(metrics: Mapping[str, float]) -> float | None:
    return next((metrics[name] for name in TIMES if name in metrics), None)


def block(metrics: Mapping[str, float], sizes: list[int]) -> Block:
    known = {name: round(value) for name, value in parts(metrics).items()}
    limits = _first(metrics, _LIMITS)
    smem_bytes = known["static_smem"] + known.get("dynamic_smem", 0) if "static_smem" in known else None
    found = Block.of(sizes or [known.get("threads")], known.get("registers"), smem_bytes)
    limit = min(limits, key=limits.__getitem__, default=None)
    return found._replace(occupancy_pct=parts(metrics).get("occupancy_pct"), occupancy_limit=limit)


def counters(metrics: Mapping[str, float]) -> dict[str, float]:
    """Named as in kperf.records.counters. Those that add up over a call keep ncu's names, or begin with `counted`."""
    known = parts(metrics)
    found = _first(metrics, _PLAIN) | _accesses(metrics)
    dram = {match[1]: value for name, value in metrics.items() if (match := _DRAM.fullmatch(name))}
    if None in dram or len(dram) == 2:
        found["dram_bytes"] = found["counted_bytes"] = dram.get(None, sum(dram.values()))
    elif "dram_rate" in known:
        found["dram_bytes"] = found["counted_bytes"] = known["dram_rate"] * (time_ns(metrics) or 0) / 1e9
    cycles = known.get("cycles", 0)
    flop = dict[str, float]()
    for match in filter(None, map(_FLOP.fullmatch, metrics)):
        flop |= {match[1]: metrics[match[0]] * (cycles if match[2] else 1)} if cycles or not match[2] else {}
    if "ffma" in flop:
        found["counted_flops"] = sum(flop.values()) + flop["ffma"]
    if cycles and "active_cycles" in known:
        found["active_pct"] = min(100 * known["active_cycles"] / cycles, 100)
        if "active_l1_pct" in known:
            found.setdefault("l1_pct", known["active_l1_pct"] * found["active_pct"] / 100)
    if "excess_sectors" in known:
        found.setdefault("ideal_sectors", found["sectors"] - known["excess_sectors"])
    if (
        cycles
        and known.get("sms")
        and "wavefronts" in known
        and known.keys() & {"ideal_wavefronts", "excess_wavefronts"}
    ):
        ideal = known.get("ideal_wavefronts", known["wavefronts"] - known.get("excess_wavefronts", 0))
        found["conflict_pct"] = min(100 * (known["wavefronts"] - ideal) / (cycles * known["sms"]), 100)
        found["conflict_ways"] = known["wavefronts"] / ideal if ideal > 0 else 1
    if known.get("latency") and "stalled" in known:
        found["memory_stall_pct"] = min(100 * known["stalled"] / known["latency"], 100)
    added = (name for name in metrics if _DRAM.fullmatch(name) or (_FLOP.fullmatch(name) and name.endswith(".sum")))
    return found | {name: metrics[name] for name in added}


def _accesses(metrics: Mapping[str, float]) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for match in filter(None, map(_ACCESS.fullmatch, metrics)):
        unit, space, op = match.groups()
        if (unit, space) == ("requests", "global"):
            found["requests"] += metrics[match[0]]
            found["atomics"] += metrics[match[0]] if op in ("atom", "red") else 0
        elif (unit, space) == ("sectors", "local"):
            found["local_sectors"] += metrics[match[0]]
    return dict(found)


def lacking(figures: set[str]) -> list[str]:
    """The metrics that would tell more of why a kernel is slow."""
    return [metric for figure, metric in _NEEDED.items() if figure not in figures]
