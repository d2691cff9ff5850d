"""The title, format and help text of each column. Units are defined here and nowhere else."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kperf.wording import micros, short_shape

UNKNOWN = "?"


def _percent(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 1 or not value else f"{value:.2f}"


def _rate(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.3f}"


class Column(NamedTuple):
    title: str
    write: Callable[[Any], str] = str
    numeric: bool = False
    absent: str = ""  # shown for NULL: UNKNOWN, or nothing where the column does not apply
    help: str = ""


def _time(title: str, help: str = "", absent: str = UNKNOWN) -> Column:
    return Column(f"{title} µs", micros, True, absent, help)


def _share(title: str, help: str = "") -> Column:
    return Column(f"{title} %", _percent, True, UNKNOWN, help)


def _signed_percent(title: str) -> Column:
    return Column(f"{title} %", "{:+z.1f}".format, True)


def _count(title: str, absent: str = "") -> Column:
    return Column(title, "{:,.0f}".format, True, absent)


def _number(title: str, absent: str = UNKNOWN) -> Column:
    return Column(title, lambda value: f"{value:,.0f}" if value >= 1e4 else f"{value:.5g}", True, absent)


def _yes_no(title: str, no: str = "no") -> Column:
    return Column(title, lambda value: "yes" if value else no, absent=UNKNOWN)


COLUMNS = {
    "id": Column("id", numeric=True),
    "rank": Column("#", numeric=True),
    "shape": Column("shape", short_shape),
    "calls": _count("calls", UNKNOWN),
    "launches": _count("launches", UNKNOWN),
    "bytes": _count("bytes", UNKNOWN),
    "time_us": _time("time", "The median time of a call."),
    "own_us": _time("own", "The median time that a call adds to the GPU's busy time."),
    "total_own_us": _time("total"),
    "total_us": _time("total"),
    "own_step_us": _time("per step", "Its own time in one step."),
    "floor_us": _time("floor", "The larger of the memory floor and the compute floor."),
    "sol_pct": _share("SOL", "Speed of light: the floor as a share of the time."),
    "expected_us": _time("expected", "The floor of its expected work, where that depends on routing or a mask.", ""),
    "expected_pct": Column("expected %", _percent, True, "", "The expected time as a share of the time."),
    "bound": Column("bound", absent=UNKNOWN, help="What limits it: memory bandwidth, compute, or launch latency."),
    "share_pct": _share("share", "Its own time as a share of its regime's GPU time."),
    "traced_share_pct": _share("traced share", "Its traced time, including waits, as a share of its regime's."),
    "with_floor_pct": _share("with floor"),
    "recoverable_us": _time("recov.", "The most that tuning can save per call."),
    "recoverable_step_us": Column("recov. µs/step", micros, True, UNKNOWN, "The most that tuning can save per step."),
    "recoverable_pct": _share("recov.", "The most that tuning can save, as a share of its regime's GPU time."),
    "saved_step_us": Column("saved µs/step", micros, True, UNKNOWN),
    "saved_pct": _share("saved"),
    "idle_step_us": _time("idle before"),
    "rate_gbs": Column("GB/s", "{:,.1f}".format, True),
    "tflops": Column("TFLOP/s", lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", True, UNKNOWN),
    "counted_bytes": _count("counted bytes", UNKNOWN),
    "traffic_ratio": Column(
        "counted ÷ model", "{:.2f}".format, True, UNKNOWN, "Measured DRAM traffic over the bytes that the op needs."
    ),
    "floor_note": Column("why"),
    "record_hash": Column("hash"),
    "source_file": Column("file"),
    "source_sha256": Column("SHA-256", lambda value: str(value)[:12]),
    "commit_sha": Column("commit", lambda value: re.sub(r"^([0-9a-f]{10})[0-9a-f]{30}", r"\1", value)),
    "is_current": _yes_no("current"),
    "ingested_at": Column("ingested (UTC)"),
    "step_us": _time("step"),
    "steady_step_us": _time("steady step", "The mean step without outliers and stalls."),
    "step_with_outliers_us": _time("with outliers", "The mean of all steps, with outliers and stalls."),
    "steady_steps": _count("steady"),
    "finding": _count("finding"),
    "busy_us": _time("busy"),
    "comm_us": _time("communication"),
    **{f"{part}_us": _time(part) for part in ("plan", "outside", "other", "idle")},
    "host_wait_us": _time(
        "host wait", "The time in which the GPU was idle because the host had not yet issued the next launch."
    ),
    "untraced_step_us": _time("untraced", "An estimate of the step with no profiler attached."),
    "between_us": _time("between", "The time from one step's end to the next one's beginning.", ""),
    "stall_us": Column("stall µs", lambda value: micros(value) if value else "", True),
    "is_outlier": Column("outlier", lambda value: "yes" if value else ""),
    "in_outlier": Column("in an outlier", lambda value: "yes" if value else ""),
    "wait_us": _time("wait"),
    "compute_us": _time("compute", "The time in which the GPU ran anything other than a collective."),
    "unmatched_us": _time("transfer or wait", "The time in collectives that were not found on all their ranks."),
    "exposed_comm_us": _time("transfer", "The time in which a collective transferred data and nothing else ran."),
    "other_idle_us": _time("other idle", "The time in which the GPU was idle although work had been launched."),
    "last_arrivals": _count("last in"),
    "group_size": _count("group", UNKNOWN),
    "algbw_gbs": Column("algbw GB/s", _rate, True, UNKNOWN, "Algorithm bandwidth: the message size over its time."),
    "busbw_gbs": Column(
        "busbw GB/s", _rate, True, UNKNOWN, "Bus bandwidth: the rate on one rank's link, as nccl-tests defines it."
    ),
    "includes_waiting": _yes_no("with waiting"),
    "gap_us": _time("usual gap", absent=""),
    "p50_us": _time("p50", absent=""),
    "p99_us": _time("p99", absent=""),
    "requests": Column("requests", lambda value: f"{value:,.1f}".removesuffix(".0"), True),
    "tokens_per_s": Column("tokens/s", "{:,.0f}".format, True),
    "is_slowest": _yes_no("slowest"),
    "idle_pct": _share("idle"),
    "best_other_us": _time("best other", absent=""),
    "ratio": Column("ratio", "{:.2f}".format, True, help="The best alternative's time over the subject's."),
    "geomean_ratio": Column("geomean ratio", "{:.2f}".format, True),
    "worst_ratio": Column("worst", "{:.2f}".format, True),
    "median_sol_pct": _share("median SOL"),
    "ratio_band": Column("standing"),
    "sol_band": Column("SOL band"),
    "base_us": _time("base", absent=""),
    "new_us": _time("new", absent=""),
    "moved_us": Column("moved µs", lambda value: f"{value:+z,.1f}", True),
    "new_step_us": _time("new step"),
    "gain_us": _time("gain"),
    "gain_low_us": _time("from"),
    "gain_high_us": _time("to"),
    "speedup": Column("times as fast", "{:.2f}".format, True),
    "wall_us": _time("wall", "The wall time, with the host's part.", ""),
    "reference_us": _time("reference", absent=""),
    "solution_sha256": Column("SHA-256", lambda value: str(value)[:12]),
    "attempt": _count("attempt"),
    "median_us": _time("median"),
    "min_us": _time("min"),
    "max_us": _time("max"),
    "change_pct": _signed_percent("change"),
    "latest_change_pct": Column("change %", "{:+z.1f}".format, True, help="A change that the latest run brought."),
    "checked": Column("checked", help="How many of its results were checked for correctness."),
    "recent_times": Column(
        "trend", lambda times: f"{micros(times[0])} to {micros(times[-1])} µs", help="Its time in the latest runs."
    ),
    "low_pct": _signed_percent("from"),
    "high_pct": _signed_percent("to"),
    "geomean_change_pct": Column("geomean %", "{:+z.2f}".format, True),
    "step_effect_us": Column("µs/step", lambda value: f"{value:+z,.1f}", True, UNKNOWN),
    "repeats_faster": _count("faster in"),
    "repeats": _count("of"),
    "agrees": _yes_no("agrees", "NO"),
    "is_empty": Column("proves nothing", lambda value: "empty file" if value else ""),
    "ok": _yes_no("ok", "NO"),
    "full_names": _yes_no("full names"),
    "bandwidth_gbs": _number("GB/s"),
    "host_link_gbs": _number("host GB/s"),
    "gpu_link_gbs": _number("peer GB/s"),
    "l2_mib": _number("L2 MiB"),
    "llc_mib": _number("last cache MiB"),
    "int8_tflops": _number("int8 TOP/s"),
    "latency_us": _time("latency"),
    "model_floor_us": _time("model's floor"),
    "model_tokens_per_s": Column("most tokens/s", "{:,.0f}".format, True),
    "value": _number("value"),
    "limit": _number("limit"),
    "datasheet": _number("data sheet", ""),
    **{f"{name}_tflops": _number(f"{name} TF/s") for name in ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "fp4")},
    **{
        name: _count(name.replace("_", " "))
        for name in (
            *("process", "device", "steps", "measurements", "warnings", "workloads", "ahead", "level", "behind"),
            *("at_ceiling", "cells", "disagree", "unchecked", "empty_logs", "runs", "records", "bad_records"),
            *("number", "tokens", "ranks", "world_size", "ops", "slower", "failed", "wrong_results"),
        )
    },
}


def column(name: str) -> Column:
    if name.startswith("vs "):  # an alternative implementation's time
        return _time(name.removeprefix("vs ").removesuffix("_us"), absent="")
    return COLUMNS.get(name) or Column(name.replace("_", " "))


def cell(name: str, value: Any) -> str:
    spec = column(name)
    return spec.absent if value is None else spec.write(value)


def cells_by_column(rows: Sequence[dict[str, Any]], names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the formatted cells of each column, except for columns that are blank in every row."""
    written = {name: [cell(name, row[name]) for row in rows] for name in names}
    return {name: cells for name, cells in written.items() if any(cells) or not rows}
