"""Reads NVBench JSON, in the layout of 1.0.0 and the one before it.

A state is a measurement; its axes are the shape.
"""

import json
from pathlib import Path
from typing import Any

from kperf import limits
from kperf.ingest.results import result_rows
from kperf.ingest.results.result_rows import Result, Results, word
from kperf.records import Origin, Reading, ReadOptions, ReportedGpu, Subject

# Each summary's tag, and the display name that the old layout uses instead.
_SUMMARIES = {
    "seconds": ("nv/cold/time/gpu/mean", "Average GPU Time (Cold)"),
    "samples": ("nv/cold/sample_size", "Number of Samples (Cold)"),
    "rate": ("nv/cold/bw/global/bytes_per_second", "Average Global Memory Throughput"),
    "batch_seconds": ("nv/batch/time/gpu/mean", "Average GPU Time (Batch)"),
    "noise": ("nv/cold/time/gpu/stdev/relative", "GPU Relative Standard Deviation (Cold)"),
}
_SECONDS = {"seconds": "s", "batch_seconds": "s"}


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "benchmarks" in document and "devices" in document


def _named(items: Any, key: str) -> dict[str, Any]:
    """Returns the items by name. Version 1.0.0 has lists of named items where the old layout has objects."""
    return items if isinstance(items, dict) else {item.get(key) or item["name"]: item for item in items or []}


def _summaries(state: dict[str, Any]) -> dict[str, float]:
    listed = _named(state.get("summaries"), "tag")
    values = {}
    for name, spellings in _SUMMARIES.items():
        for summary in (listed[spelling] for spelling in spellings if spelling in listed):
            if (value := _named(summary.get("data", summary), "name")["value"]["value"]) is not None:
                values[name] = float(value)
    return values


def read(path: Path, document: dict[str, Any], options: ReadOptions) -> Reading:
    with result_rows.expecting(path, "NVBench JSON"):
        results = _results(path, document)
    return result_rows.read(results, options)


def _results(path: Path, document: dict[str, Any]) -> Results:
    gpus = {
        int(device["id"]): ReportedGpu(
            str(device["name"]), device.get("global_memory_bus_bandwidth", 0) / 1e9, int(device.get("l2_cache_size", 0))
        )
        for device in document["devices"] or []
    }
    rows = []
    skipped = 0
    for index, benchmark in enumerate(document["benchmarks"] or []):
        states = benchmark.get("states") or []
        label = str(benchmark["name"])
        for name, state in states.items() if isinstance(states, dict) else ((state["name"], state) for state in states):
            if state.get("is_skipped"):
                skipped += 1
                continue
            values = _summaries(state)
            axes = {
                word(axis): word(setting["value"]) for axis, setting in _named(state.get("axis_values"), "name").items()
            }
            device = state.get("device")
            subject = Subject("", device=device, gpu=gpus[device].name) if device in gpus else Subject("")
            cells = {key: str(values[key]) for key in _SECONDS if key in values}
            cells |= {"name": label, "gpu": subject.gpu or ""}
            if "rate" in values and 0 <= (moved := values["rate"] * abs(values.get("seconds", 1))) <= limits.COUNT:
                cells["bytes"] = str(round(moved))
            calls = int(values["samples"]) if 1 <= values.get("samples", 0) <= limits.COUNT else None
            raw_text = json.dumps({"benchmark": label, "state": name, "gpu": subject.gpu, **values}) + "\n"
            origin = Origin(raw_text, source_rows=f"benchmarks[{index}], state {name}")
            keys: dict[str, float] = {key: values[key] for key in ("batch_seconds", "noise") if key in values}
            rows.append(
                Result(
                    place=f"{label} {name}",
                    origin=origin,
                    axes=axes,
                    cells=cells,
                    units=_SECONDS,
                    keys=keys,
                    subject=subject,
                    calls=calls,
                )
            )
    warnings = [f"{skipped} states were skipped by the benchmark and have no time."] if skipped else []
    roles = {"name": "name", "time": "seconds", "bytes": "bytes"}
    return Results(path, "nvbench", rows, roles, warnings=warnings, gpus=list(gpus.values()))
