"""Reads Google Benchmark's JSON and CSV. A benchmark's repetitions become one row, and its arguments are the axes."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from kperf import limits
from kperf.ingest.csv_table import CsvTable, is_figure, ns_per
from kperf.ingest.results import result_rows
from kperf.ingest.results.result_rows import Result, Results, listed, word
from kperf.parsing import files
from kperf.records import Origin, Reading, ReadOptions

_Entry = dict[str, Any]
_TIMES = ("real_time", "cpu_time")
_AGGREGATE = re.compile(r"(.+)_(mean|median|stddev|cv|BigO|RMS)")
# parts of a name that do not describe the workload
_SETTINGS = ("min_time", "min_warmup_time", "iterations", "repeats")
_TIMERS = ("real_time", "manual_time", "process_time")
_TEXTS = ("name", "time_unit", "label", "error_occurred", "error_message")
_BOOKKEEPING = ("family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads", "iterations")


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "benchmarks" in document and "context" in document


def is_header(columns: set[str]) -> bool:
    return {"name", "iterations", "real_time", "cpu_time"} <= columns


def read(path: Path, document: dict[str, Any], options: ReadOptions) -> Reading:
    with result_rows.expecting(path, "Google Benchmark's JSON"):
        results = _results(path, [(entry, None) for entry in document["benchmarks"]])
    return result_rows.read(results, options)


def read_csv(table: CsvTable, options: ReadOptions) -> Reading:
    table.limit_rows(limits.MEASUREMENTS)
    rows = list(table.rows(ragged=True))
    entries = list[tuple[_Entry, Origin | None]]()
    table.learn_decimal_mark(row.cells[name] for row in rows for name in _TIMES)
    for row in rows:
        entry: _Entry = {name: cell for name, cell in row.cells.items() if name in _TEXTS and cell}
        entry["error_occurred"] = row.cells.get("error_occurred", "").lower() == "true"
        # The row of a fitted complexity has `N` or `lgN` among its numbers.
        for name in () if row.cells["name"].endswith(("_BigO", "_RMS")) else row.cells.keys() - {"", *_TEXTS}:
            if (name in _TIMES or is_figure(row.cells[name])) and (value := table.number(row, name)) is not None:
                entry[name] = float(value)
        entries.append((entry, table.origin(row)))
    with result_rows.expecting(table.path, "Google Benchmark's CSV"):
        results = _results(table.path, entries)
    return result_rows.read(results, options)


def _results(path: Path, entries: list[tuple[_Entry, Origin | None]]) -> Results:
    """Returns one row per benchmark, with warnings about the entries that have no time."""
    names = {entry["name"] for entry, _ in entries}
    runs: dict[tuple[str, Any], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    failed = []
    fitted = []
    for index, (entry, _) in enumerate(entries):
        name, aggregate = _aggregate(entry, names)
        if entry.get("error_occurred") or entry.get("skipped"):
            failed.append(f"{name} ({entry.get('error_message') or entry.get('skip_message') or 'no reason given'})")
        elif aggregate in ("BigO", "RMS"):
            fitted.append(name)
        else:
            runs[name, entry.get("family_index")][aggregate].append(index)
    rows = []
    untimed = []
    for (name, _), kinds in runs.items():
        if indices := kinds.get("") or kinds.get("median") or kinds.get("mean"):
            texts = "".join(_raw_text(*entries[index]) for index in indices)
            first = entries[indices[0]][1]
            last = entries[indices[-1]][1]
            origin = Origin(texts, first.line_start, last.line_end) if first and last else None
            origin = origin or Origin(texts, source_rows=f"benchmarks[{indices[0]}], {name}")
            rows.append(_result(name, [entries[index][0] for index in indices], origin))
        else:
            untimed.append(name)
    notes = (
        ("These failed or were skipped, and have no time", failed),
        ("The rows BigO and RMS are fits and not times, so they are left out", fitted),
        ("These have neither repetitions nor a median or mean, and are left out", untimed),
    )
    warnings = [f"{note}: {listed(about)}." for note, about in notes if about]
    roles = {"name": "name", "time": "real_time", "bytes": "bytes"}
    return Results(path, "google-benchmark", rows, roles, warnings=warnings)


def _raw_text(entry: _Entry, origin: Origin | None) -> str:
    return origin.raw_text if origin else json.dumps(entry) + "\n"


def _aggregate(entry: _Entry, names: set[str]) -> tuple[str, str]:
    """Returns the benchmark's name and the statistic that the entry holds.

    CSV and old JSON have it only as a suffix.
    """
    match = _AGGREGATE.fullmatch(entry["name"])
    if entry.get("run_type") == "aggregate":
        aggregate = entry.get("aggregate_name") or entry["name"].rpartition("_")[2]
        return entry["name"].removesuffix(f"_{aggregate}"), aggregate
    if match and "run_type" not in entry and names & {f"{match[1]}_stddev", f"{match[1]}_BigO"}:
        return match[1], match[2]
    return entry["name"], ""


def _axes(parts: list[str]) -> dict[str, str]:
    """Returns a name's axes: `BM_copy/fast/8/cols:64/manual_time` has case=fast arg0=8 cols=64 timer=manual_time."""
    axes: dict[str, str] = {}
    position = 0
    for part in parts:
        name, _, value = part.rpartition(":")
        if name in _SETTINGS:
            continue
        if re.fullmatch(r"-?\d+", value):
            axes[word(name) or f"arg{position}"] = value
            position += 1
        else:
            kind = "timer" if part in _TIMERS else "case"
            axes[kind] = "/".join(filter(None, (axes.get(kind), word(part))))
    return axes


def _result(name: str, repeats: list[_Entry], origin: Origin) -> Result:
    """Returns a benchmark's row, with the median of each counter over its repetitions."""
    label, *parts = name.split("/")
    axes = _axes(parts)
    first = repeats[0]
    unit = first.get("time_unit") or ""
    if unit and not ns_per(unit):
        raise ValueError(f"{name} has the time_unit {unit}")
    if len({ns_per(repeat.get("time_unit") or "") for repeat in repeats}) > 1:
        raise ValueError(f"the repetitions of {name} differ in time_unit")
    counters = (field for field in first if field not in _BOOKKEEPING and field not in _TEXTS)
    numeric = (field for field in counters if all(files.is_number(repeat.get(field)) for repeat in repeats))
    figures = {field: median(repeat[field] for repeat in repeats) for field in numeric}
    keys = {field: value for field, value in figures.items() if field != "bytes"}
    cells = {field: str(value) for field, value in keys.items()} | {"name": label, "label": str(first.get("label", ""))}
    arguments = (value for axis, value in axes.items() if axis not in ("case", "timer"))
    cells |= {f"arg{position}": value for position, value in enumerate(arguments)}
    if template := re.search(r"<(.*)>$", label):
        cells["template"] = template[1]
    # A rate is per second of CPU time, unless the name says otherwise. With threads, it depends on the version.
    basis = "real_time" if re.search("real|manual", axes.get("timer", "")) else "cpu_time"
    is_exact = first.get("threads", 1) == 1 and axes.get("threads", "1") == "1" and not first["name"].endswith("_mean")
    if is_exact and unit and {"bytes_per_second", basis} <= figures.keys():
        moved = median(repeat["bytes_per_second"] * repeat[basis] for repeat in repeats) * (ns_per(unit) or 0) / 1e9
        cells["bytes"] = str(round(moved)) if 1 <= moved <= limits.COUNT else ""
    # An aggregate's `iterations` counts the repetitions.
    calls = sum(repeat.get("iterations", 0) for repeat in repeats) if first["name"] == name else 0
    keys |= {"benchmark_label": cells["label"]} if cells["label"] else {}
    valid_calls = int(calls) if 1 <= calls <= limits.COUNT else None
    units = dict.fromkeys(_TIMES, unit)
    return Result(place=name, origin=origin, axes=axes, cells=cells, units=units, keys=keys, calls=valid_calls)
