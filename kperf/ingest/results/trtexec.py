"""Reads trtexec's profile of a TensorRT engine's layers: the JSON of --exportProfile, or the log of --dumpProfile."""

import re
from collections import Counter
from pathlib import Path

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.results import result_rows, row_table
from kperf.ingest.results.result_rows import Result, Results
from kperf.ingest.results.row_table import RowTable
from kperf.parsing import files
from kperf.records import Reading, ReadOptions, Stated
from kperf.wording import count

_UNITS = dict.fromkeys(("timeMs", "averageMs", "medianMs"), "ms")
_TITLE = re.compile(r"=== Profile \((\d{1,18}) iterations ?\) ===", re.I)
_LOG_TAG = re.compile(r"^.*?\[\d\d/\d\d/\d{4}-[\d:]+\] \[I\]")
_DEVICE = re.compile(r"Selected Device: (.+)", re.I)
_FIGURES = r"(?P<timeMs>\d+\.\d+)\s+(?P<averageMs>\d+\.\d+)(?:\s+(?P<medianMs>\d+\.\d+))?\s+(?P<percentage>\d+\.\d+)"
_NAME_LAST = re.compile(rf"{_FIGURES}\s+(?P<name>\S.*)")
_NAME_FIRST = re.compile(rf"(?P<name>.*?\S)\s+{_FIGURES}")  # in older versions
_NO_SHAPES = "trtexec's profile states no shapes; trace the engine with nsys to see its kernels"


def is_header(columns: set[str]) -> bool:
    return {"name", "timems", "averagems"} <= columns


def is_log(text: str) -> bool:
    return bool(_TITLE.search(text))


def from_log(path: Path, text: str) -> RowTable:
    """Returns the log's profiles with the fields of the JSON, in which a count comes before the layers."""
    rows = []
    gpu = ""
    title_line = None  # set while inside a profile
    layout = None
    for number, raw in enumerate(files.without_colours(text).split("\n"), 1):
        line = _LOG_TAG.sub("", raw).replace("\xa0", " ").strip()
        if device := _DEVICE.match(line):
            gpu = device[1]
        elif (title := _TITLE.search(line)) and not title_line:
            title_line = number
            layout = None
            rows.append(row_table.at_line(number, raw, {"count": title[1]}))
        elif not (title_line and line):
            continue
        elif layout is None:
            layout = _NAME_FIRST if line.lower().startswith("layer") else _NAME_LAST
        elif not (layer := layout.fullmatch(line)):
            problem = f"is not a layer of the profile at line {title_line}; save the whole log, or use --exportProfile"
            raise InputError.at(path, number, problem)
        elif layer["name"].lower() == "total":
            title_line = None
        else:
            rows.append(row_table.at_line(number, raw, layer.groupdict("") | {"gpu": gpu}))
    if title_line:
        raise InputError.at(path, title_line, "this profile lacks its row Total, so it is cut short; save it whole")
    return RowTable.of(path, "a log", rows)


def read(table: RowTable, options: ReadOptions) -> Reading:
    cells_by_row = [row.by_key() for row in table.rows]
    profile_count = sum("name" not in cells for cells in cells_by_row)
    profile = 0
    iterations = None
    occurrences = Counter[tuple[int, str]]()
    idle_layers = 0
    rows = []
    for row, by_key in zip(table.rows, cells_by_row, strict=True):
        if "name" not in by_key:
            if not re.fullmatch(r"\d{1,18}", by_key.get("count", "")):
                raise table.fault(row, "is neither a layer nor the count of iterations; export the profile again")
            profile += 1
            iterations = min(int(by_key["count"]), limits.COUNT) or None
            continue
        cells = {name: by_key.get(name.lower(), "") for name in ("name", "gpu", "percentage", *_UNITS)}
        if _is_zero(cells["averageMs"]):
            idle_layers += 1
            continue
        # A layer that runs in fewer than half of the iterations has a median of 0.
        cells["time"] = cells["averageMs"] if _is_zero(cells["medianMs"] or "0") else cells["medianMs"]
        cells["profile"] = f"profile {profile}" if profile_count > 1 else ""
        occurrences[profile, cells["name"]] += 1
        occurrence = occurrences[profile, cells["name"]]
        rows.append(
            Result(
                place=row.place,
                origin=row.origin,
                axes={"occurrence": str(occurrence)} if occurrence > 1 else {},
                cells=cells,
                units=_UNITS | {"time": "ms"},
                keys={"averageMs": cells["averageMs"]},
                calls=iterations,
                stated=Stated(no_floor=_NO_SHAPES),
            )
        )
    warnings = [f"Left out {count(idle_layers, 'layer')} that took no time."] if idle_layers else []
    roles = {"name": "name", "time": "time", "total": "timeMs", "hardware": "gpu", "regime": "profile"}
    return result_rows.read(Results(table.path, "trtexec", rows, roles, table.csv, warnings, timing="trace"), options)


def _is_zero(text: str) -> bool:
    return bool(re.fullmatch(r"0([.,]0*)?", text))
