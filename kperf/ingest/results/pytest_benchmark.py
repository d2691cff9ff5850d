"""Reads the JSON of pytest-benchmark. A test's time is its median, and its params are the axes."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from kperf import limits
from kperf.ingest.results import result_rows
from kperf.ingest.results.result_rows import Result, Results, word
from kperf.parsing import files
from kperf.records import Origin, Reading, ReadOptions, shapes

_SECONDS = dict.fromkeys(("median", "mean", "min", "max", "q1", "q3", "stddev"), "s")
_UNSERIALIZABLE = re.compile(r"UNSERIALIZABLE\[(.*)\]", re.S)
_NAMED = re.compile(r"<(?:function|built-in function|built-in method|class) '?(?:numpy\.)?([\w.]+)[ '>].*", re.S)


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "benchmarks" in document and "machine_info" in document


def read(path: Path, document: dict[str, Any], options: ReadOptions) -> Reading:
    with result_rows.expecting(path, "pytest-benchmark's JSON"):
        rows = [_result(index, entry) for index, entry in enumerate(document["benchmarks"])]
    files_by_name: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        files_by_name[row.cells["name"]].add(row.cells["file"])
    # Tests of one name in two files or classes are two benchmarks.
    rows = [
        row._replace(axes={**row.axes, "file": word(row.cells["file"])})
        if len(files_by_name[row.cells["name"]]) > 1
        else row
        for row in rows
    ]
    return result_rows.read(Results(path, "pytest-benchmark", rows, {"name": "name", "time": "median"}), options)


def _param(value: Any) -> str | None:
    """Returns the param as a word, or None for an object that shows only its address, which differs in every run."""
    if isinstance(value, str) and (match := _UNSERIALIZABLE.fullmatch(value)):
        value = named[1] if (named := _NAMED.fullmatch(match[1])) else match[1]
    return None if " at 0x" in str(value) or len(str(value)) > 100 else word(value)


def _result(index: int, entry: dict[str, Any]) -> Result:
    name, _, case = entry["name"].strip().removesuffix("]").partition("[")
    params = {word(key): _param(value) for key, value in (entry.get("params") or {}).items()}
    axes = {key: value for key, value in params.items() if value is not None}
    if case and (not params or len(axes) < len(params)):
        axes["param"] = word(case)
    stats = {key: value for key, value in entry["stats"].items() if key != "data"}
    extra = {key: value for key, value in (entry.get("extra_info") or {}).items() if value is not None}
    keys = {key: shapes.spell(value) for key, value in extra.items()}
    cells = keys | {key: str(stats[key]) for key in _SECONDS if stats.get(key) is not None}
    file = str(entry.get("fullname") or "").partition("[")[0].rpartition("::")[0]
    cells |= {"name": name, "group": str(entry.get("group") or ""), "file": file, "param": case}
    keys |= {"group": cells["group"]} if cells["group"] else {}
    spread = {f"{key}_seconds": stats[key] for key in ("min", "q1", "q3") if files.is_number(stats.get(key))}
    calls = stats.get("rounds", 0) * stats.get("iterations", 1)
    origin = Origin(json.dumps(entry | {"stats": stats}) + "\n", source_rows=f"benchmarks[{index}], {entry['name']}")
    valid_calls = int(calls) if 1 <= calls <= limits.COUNT else None
    return Result(
        place=entry["name"],
        origin=origin,
        axes=axes,
        cells=cells,
        units=_SECONDS,
        keys=keys | spread,
        calls=valid_calls,
    )
