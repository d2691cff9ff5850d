"""Turns the trace that `GpuTimer` records into the time of each call. It needs neither a GPU nor PyTorch."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kperf.errors import KperfError

Event = dict[str, Any]  # an event of a Chrome trace

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_HOST_CATEGORIES = ("cuda_runtime", "cuda_driver")
_SPIN_KERNEL = "spin_kernel"
# The spin kernel is among this many events before the first marker: each of the two has a host event and a GPU event.
_SPIN_LOOKBACK = 4
_LAUNCH_LOOKAHEAD = 32  # events after a call, among which the next launch is


class Recording(NamedTuple):
    """A trace in which each timed call consists of a spin kernel, a marker kernel, the call, and a second marker."""

    events: Sequence[Event]
    order: Sequence[str]  # the implementation of each timed call
    spin_cycles: Mapping[str, int]  # by implementation


class Call(NamedTuple):
    time_us: float
    launches: Sequence[Event] = ()
    is_left_running: bool = False
    clock_mhz: float | None = None  # the SM clock just before the call


def calls_by_implementation(recording: Recording) -> dict[str, list[Call]]:
    """Returns the timed calls. A call owns the launches that the host issued between its markers, on any stream."""
    events = _in_launch_order(recording.events)
    markers = [index for index, event in enumerate(events) if _is_marker(event)]
    if len(markers) != 2 * len(recording.order):
        raise KperfError(
            f"the profiler saw {len(markers) // 2} of {len(recording.order)} calls; is another profiler attached?"
        )
    calls = defaultdict(list)
    for name, first, last in zip(recording.order, markers[::2], markers[1::2], strict=True):
        between = events[first + 1 : last]
        launches = [event for event in between if event["cat"] in _GPU_CATEGORIES]
        is_left_running = _is_left_running(events[first], between, events[last]) or _is_continued(events, last)
        clock_mhz = _clock_mhz(events[max(first - _SPIN_LOOKBACK, 0) : first], recording.spin_cycles[name])
        calls[name].append(Call(_busy_us(launches), launches, is_left_running, clock_mhz))
    return calls


def _correlation(event: Event) -> int:
    return int(event["args"]["correlation"])


def _end_us(event: Event) -> float:
    return float(event["ts"] + event["dur"])


def _in_launch_order(events: Sequence[Event]) -> list[Event]:
    categories = (*_GPU_CATEGORIES, *_HOST_CATEGORIES)
    correlated = [
        event for event in events if event.get("cat") in categories and "correlation" in event.get("args", {})
    ]
    return sorted(correlated, key=_correlation)


def _is_marker(event: Event) -> bool:
    """Recognizes `heaviside` on int16, which a benchmark is unlikely to call."""
    return event["cat"] == "kernel" and "heaviside" in event["name"] and "short" in event["name"]


def _clock_mhz(preceding: Sequence[Event], spin_cycles: int) -> float | None:
    spin_us = next((event["dur"] for event in preceding if _SPIN_KERNEL in event["name"]), None)
    return spin_cycles / spin_us if spin_us else None


def _busy_us(launches: Sequence[Event]) -> float:
    """Returns the time during which at least one of the launches runs."""
    total_us = 0.0
    covered_until_us = -math.inf
    for launch in sorted(launches, key=lambda launch: launch["ts"]):
        overlap_us = max(covered_until_us - launch["ts"], 0)
        total_us += max(launch["dur"] - overlap_us, 0)
        covered_until_us = max(covered_until_us, _end_us(launch))
    return total_us


def _is_left_running(first_marker: Event, between: Sequence[Event], last_marker: Event) -> bool:
    """Returns whether work on another stream outlasts the call, or runs ahead of it with nothing waiting for it."""
    waits = [event for event in between if "WaitEvent" in event["name"] or "Synchronize" in event["name"]]
    last_wait = max(map(_correlation, waits), default=0)
    main_stream = last_marker["args"].get("stream")
    for event in between:
        if event["cat"] not in _GPU_CATEGORIES or event["args"].get("stream") == main_stream:
            continue
        outlasts_call = _end_us(event) > _end_us(last_marker)
        runs_ahead = event["ts"] < first_marker["ts"] and _correlation(event) > last_wait
        if outlasts_call or runs_ahead:
            return True
    return False


def _is_continued(events: Sequence[Event], last_marker: int) -> bool:
    """Returns whether the next launch after a call comes from another host thread, and so is not the checker's."""
    threads = {}
    for event in events[last_marker - 1 : last_marker + _LAUNCH_LOOKAHEAD]:
        is_calls_own = _correlation(event) < _correlation(events[last_marker])  # autograd launches from its own thread
        if event["cat"] in _HOST_CATEGORIES and "Launch" in event["name"] and not is_calls_own:
            threads[_correlation(event)] = event.get("tid")
        if len(threads) == 2:
            break
    return len(set(threads.values())) > 1


def summarize(calls: Sequence[Call]) -> dict[str, Any]:
    """Returns the statistics of one implementation's calls, under the keys of a record."""
    times_us = sorted(call.time_us for call in calls)
    deciles_us = statistics.quantiles(times_us, n=10, method="inclusive")
    trimmed = len(times_us) // 10
    record: dict[str, Any] = {
        "time_us": statistics.median(times_us),
        "p10_us": deciles_us[0],
        "p90_us": deciles_us[-1],
        "calls": len(calls),
        "trimmed_us": statistics.fmean(times_us[trimmed : len(times_us) - trimmed]),
    }
    launches = [launch for call in calls for launch in call.launches]
    if not launches:
        return record
    record["launches"] = len(launches)
    if clocks_mhz := [call.clock_mhz for call in calls if call.clock_mhz]:
        record["clock_mhz"] = round(statistics.median(clocks_mhz))
    return record | _kernel_summary(launches)


def _kernel_summary(launches: Sequence[Event]) -> dict[str, Any]:
    """Returns the total of each kernel, and the launch configuration of the kernel that takes the most time."""
    by_kernel = defaultdict(list)
    for launch in launches:
        by_kernel[launch["name"]].append(launch)
    totals_us = Counter({name: sum(launch["dur"] for launch in group) for name, group in by_kernel.items()})
    kernels = [
        {"name": name, "launches": len(by_kernel[name]), "total_us": total_us}
        for name, total_us in totals_us.most_common()
    ]
    [(main_kernel, main_us)] = totals_us.most_common(1)
    arguments = by_kernel[main_kernel][0]["args"]
    if "grid" not in arguments or "block" not in arguments:
        return {"kernels": kernels}
    configuration = {
        "kernel_us": main_us / len(by_kernel[main_kernel]),
        "kernel_share": main_us / totals_us.total(),
        "blocks": math.prod(arguments["grid"]),
        "threads": math.prod(arguments["block"]),
    }
    for record_key, trace_key in (("registers", "registers per thread"), ("smem_bytes", "shared memory")):
        if trace_key in arguments:
            configuration[record_key] = arguments[trace_key]
    return {"kernels": kernels, "launch": configuration}
