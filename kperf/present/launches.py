"""How a measurement's main kernel is launched, and what was counted of it, in words."""

from typing import NamedTuple

from kperf.records.runs import Row
from kperf.roofline.hardware import is_amd
from kperf.wording import count, percent, size

_UNITS = {"dram_pct": "DRAM", "l2_pct": "L2", "l1_pct": "L1", "sm_pct": "SMs", "issue_pct": "issue slots"}
_UNITS |= {"tensor_pct": "tensor cores", "fp64_pct": "fp64"}
_SOURCES = {"ncu": "Counted by ncu", "rocprof": "Counted by rocprofv3", "sampled": "Sampled"}


def _unit(row: Row) -> str:
    return "CU" if is_amd(row.hardware or "") else "SM"


def spread(row: Row) -> str:
    return count(row.blocks or 0, "block") + (f" on {row.sms} {_unit(row)}s" if row.sms else "")


def launch(row: Row) -> list[str]:
    if not row.blocks:
        return []
    waves = f", which is {row.waves:,.2f} waves" if row.waves else ""
    sentences = [f"{spread(row)}{waves}."]
    if (row.kernel_share or 1) < 0.995:
        sentences.insert(0, f"Its main kernel takes {percent(100 * (row.kernel_share or 0))} of its time.")
    if row.threads:
        registers = f" of {row.registers} registers" if row.registers else ""
        smem = f", and {size(row.smem_bytes)} of shared memory" if row.smem_bytes else ""
        sentences.append(f"A block has {row.threads} threads{registers}{smem}.")
    if row.occupancy_pct:
        limit = f", limited by {row.occupancy_limit}" if row.occupancy_pct < 100 and row.occupancy_limit else ""
        sentences.append(f"Its theoretical occupancy is {row.occupancy_pct:.3g} %{limit}.")
    return sentences


def traffic(row: Row) -> list[str]:
    counted = row.counted
    sentences = []
    if row.counted_bytes:
        verb = "is expected to need" if row.expected_bytes else "needs"
        op_bytes = row.expected_bytes or row.bytes
        needed = f", {row.counted_bytes / op_bytes:.2f} times what its op {verb}" if op_bytes else ""
        rate = row.counted_bytes / row.time_us / 1e3
        sentences.append(f"It moves {size(row.counted_bytes)} through DRAM, at {rate:,.0f} GB/s{needed}.")
    busy = [f"{unit} {pct:.0f} %" for unit, pct in _utilization(row).items()]
    if busy:
        sentences.append(f"{_SOURCES[counted.source]}, utilization: {', '.join(busy)}.")
    return sentences + ([f"The clock was {counted.clock_mhz:,.0f} MHz."] if counted.clock_mhz else [])


class Gauge(NamedTuple):
    name: str
    value: float
    most: float
    text: str


def launch_gauges(row: Row) -> list[Gauge]:
    gauges = []
    if row.blocks and row.sms:
        used = min(row.blocks, row.sms)
        gauges.append(Gauge(f"{_unit(row)}s with a block", used, row.sms, f"{used} of {row.sms}"))
    shares = {"Theoretical occupancy": row.occupancy_pct, "Achieved occupancy": row.counted.achieved_occupancy_pct}
    return gauges + [Gauge(name, pct, 100, percent(pct)) for name, pct in shares.items() if pct]


def traffic_gauges(row: Row) -> list[Gauge]:
    sizes = {"Its op needs": row.bytes, "Expected": row.expected_bytes, "It moves": row.counted_bytes}
    sizes = sizes if row.counted_bytes and row.bytes else {}
    maximum = max(filter(None, sizes.values()), default=0)
    gauges = [Gauge(name, amount, maximum, size(amount)) for name, amount in sizes.items() if amount]
    return gauges + [Gauge(f"{unit} utilization", pct, 100, f"{pct:.0f} %") for unit, pct in _utilization(row).items()]


def _utilization(row: Row) -> dict[str, float]:
    return {unit: pct for name, unit in _UNITS.items() if (pct := getattr(row.counted, name) or 0) >= 0.5}
