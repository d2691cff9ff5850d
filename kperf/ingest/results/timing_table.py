"""Reads tables with a row per workload and implementation, as CSV or JSON Lines.

A timing table uses kperf's column names. A long table uses others, which --column maps to roles.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kperf import limits
from kperf.errors import InputError, NotForIngest
from kperf.ingest.csv_table import CsvTable, key, ns_per
from kperf.ingest.results import result_rows, units
from kperf.ingest.results.result_rows import Result, Results, flag, listed, word
from kperf.parsing import files
from kperf.records import Origin, Reading, ReadOptions, Subject, dtypes, shapes

_TIME_STEMS = ("time", "median", "median_time", "latency", "duration", "mean", "mean_time", "avg", "gpu_time")
_NAMES = {
    "op": ("op", "operator"),
    "name": ("label", "kernel", "name"),
    "impl": ("impl", "implementation", "backend", "provider"),
    "hardware": ("hardware", "gpu"),
    "stated_shape": ("shape",),
    **{name: (name,) for name in ("workload", "params", "dtype", "model", "regime", "bytes", "flops", "peak_class")},
}
_LONG_NAMES = {
    "name": ("kernel_name", "op_name", "benchmark"),
    "hardware": ("gpu_name", "device_name"),
}
_UNITS = ("unit", "units", "time_unit", "metric_unit")
# Columns that hold results, and columns that say when and how they were measured. Neither describes the workload.
STATISTIC = re.compile(
    r"(^|_)(time|latency|duration|elapsed|runtime|median|mean|avg|average|std|stddev|stdev|p\d\d|y_value|ms|us|ns"
    r"|iterations|iters|samples|rounds|error|correct|start|begin|end)(_|$)|^(min|max|total|value)$"
)
_NOTE = re.compile(
    r"(^|_)(timestamp|date|version|commit|sha|host|hostname|notes?|remarks?|comments?|metric|x_label)(_|$)"
)
RIVALS = re.compile(r"(^|_)(impl|implementation|backend|provider|framework|library|variant|method)(_|$)")
_SUBJECT = Subject("", workload="", dtype="")


class _Line(NamedTuple):
    origin: Origin
    cells: dict[str, str]  # by the column's name, as the file spells it


def is_header(columns: set[str]) -> bool:
    timed = any(column.startswith(_TIME_STEMS) for column in columns)
    return bool(columns & {*_NAMES["op"], *_NAMES["name"]}) and (timed or {"op", "impl"} <= columns)


def read(table: CsvTable, options: ReadOptions) -> Reading:
    table.limit_rows(limits.MEASUREMENTS)
    titles = dict(zip(table.columns, table.titles, strict=True))
    lines = [
        _Line(table.origin(row), {titles[column]: cell for column, cell in row.cells.items() if column})
        for row in table.rows()
    ]
    return _read(table.path, [titles[column] for column in table.columns if column], lines, table, options)


def is_json_lines(path: Path, text: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    with suppress(ValueError, RecursionError):
        return bool(rest.lstrip().startswith("{") or path.suffix == ".jsonl") and isinstance(json.loads(first), dict)
    return False


def read_json_lines(path: Path, text: str, options: ReadOptions) -> Reading:
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            if not isinstance(entry := files.read_json(path, line, number), dict):
                raise InputError.at(path, number, "is not a JSON object, as each line of JSON Lines must be")
            cells = {name: _cell(value) for name, value in entry.items()}
            lines.append(_Line(Origin(line + "\n", number, number), cells))
    return _read(path, list(dict.fromkeys(name for line in lines for name in line.cells)), lines, None, options)


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    if value is None:
        return ""
    return str(value) if isinstance(value, bool) else shapes.spell(value)


def _read(path: Path, columns: list[str], lines: list[_Line], table: CsvTable | None, options: ReadOptions) -> Reading:
    """Assigns roles and axes to the columns, and returns the table's measurements."""
    by_key = {key(column): column for column in columns}
    named = result_rows.named_roles(options)
    is_long = "time" in named or not is_header(set(by_key))
    roles = _roles(by_key, is_long)
    if "time" not in named and ("time" not in roles or (is_long and not (options.column or options.unit))):
        if is_long:
            raise _refusal(path, columns, lines, table)
        problem = (
            "no column names a time with its unit; call it time_ms, time_us or time_ns, or pass --column time=NAME"
        )
        raise InputError.at(path, table.header_line if table else None, f"{problem} and --unit")
    taken = {key(name) for name in (roles | named).values()}
    unassigned = [column for column in columns if key(column) not in taken]
    unassigned = [column for column in unassigned if not (STATISTIC.search(key(column)) or units.is_no_time(column))]
    if table:
        time = by_key.get(key((roles | named)["time"]), "")
        table.learn_decimal_mark(line.cells.get(time, "") for line in lines)
    # A column of fractions is more often a result than a parameter. If it does distinguish rows, kperf asks the user.
    candidates = (column for column in unassigned if is_long and not _NOTE.search(key(column)))
    axes = [column for column in candidates if not any(_is_fraction(_plain(table, line, column)) for line in lines)]
    rows = [_result(line, axes, unassigned, table, is_long) for line in lines]
    other_columns = [column for column in unassigned if not _is_object(lines[0].cells.get(column, ""))] if lines else []
    return result_rows.read(
        Results(path, "timings", rows, roles, table, other_columns=other_columns if is_long else None), options
    )


def _roles(by_key: Mapping[str, str], is_long: bool) -> dict[str, str]:
    """Returns the column that has each role, judging by the columns' names."""
    roles: dict[str, str] = {}
    for role, spellings in (*_NAMES.items(), *(_LONG_NAMES.items() if is_long else ()), ("unit", _UNITS)):
        if column := next((by_key[spelling] for spelling in spellings if spelling in by_key), None):
            roles.setdefault(role, column)
    if "op" in roles:
        roles.pop("name", None)
    for role, stems in (("time", _TIME_STEMS), ("p10", ("p10", "time_p10")), ("p90", ("p90", "time_p90"))):
        timed = (
            name for stem in stems for name in by_key if name.startswith(f"{stem}_") and ns_per(name[len(stem) + 1 :])
        )
        if timed_key := next(timed, None):
            roles[role] = by_key[timed_key]
    bare = next((by_key[stem] for stem in _TIME_STEMS if stem in by_key), None)
    if "time" in roles and not is_long:  # next to time_ms, a column `unit` is about something else
        roles.pop("unit", None)
    return roles if "time" in roles or not bare else roles | {"time": bare}


def _plain(table: CsvTable | None, line: _Line, column: str) -> str:
    text = line.cells.get(column, "")
    return table.plain(text) if table else text


def _is_fraction(text: str) -> bool:
    return bool(re.fullmatch(r"-?(\d*\.\d+(e[-+]?\d+)?|\d+e-\d+)", text, re.I))


def _is_object(text: str) -> bool:
    return text.startswith("{") and text.endswith("}")


def _unpacked(column: str, text: str) -> Iterator[tuple[str, str]]:
    """Yields the keys and values of a cell that holds a JSON object, and otherwise the cell itself."""
    with suppress(ValueError, RecursionError):
        if _is_object(text):
            yield from [(word(name), word(value)) for name, value in json.loads(text).items() if value is not None]
            return
    if text:
        yield word(column), text


def _result(
    line: _Line, axes: Sequence[str], unassigned: Sequence[str], table: CsvTable | None, is_long: bool
) -> Result:
    cells = line.cells | {column: _plain(table, line, column) for column in unassigned}
    axis_values = {name: word(value) for column in axes for name, value in _unpacked(column, cells[column])}
    pair = {key(name): name for name in axis_values if key(name) in ("x_name", "x_value")}
    if len(pair) == 2:
        name = axis_values.pop(pair["x_name"])
        value = axis_values.pop(pair["x_value"])
        axis_values = {name: value} | axis_values | {name: value}
    axis_values = {
        name: (name.lower().endswith("dtype") and dtypes.find(value)) or value for name, value in axis_values.items()
    }
    for column, text in line.cells.items():  # so that --op and --where can name what these cells hold
        if _is_object(text):
            cells = dict(_unpacked(column, text)) | cells
        elif "=" in text and key(column) in ("shape", "params"):
            cells = shapes.parse(text.replace(";", " ")) | cells
    kept = {key(column): text for column, text in line.cells.items() if text and column not in axes}
    subject = Subject("") if is_long else _SUBJECT
    return Result(
        place=f"line {line.origin.line_start}",
        origin=line.origin,
        axes=axis_values,
        cells=cells,
        keys=kept,
        subject=subject,
    )


def _refusal(path: Path, columns: list[str], lines: list[_Line], table: CsvTable | None) -> InputError:
    """Returns the error for a table with unknown columns, suggesting the flags that would probably read it."""

    def first(patterns: Iterable[str], among: Sequence[str]) -> str | None:
        return next((column for pattern in patterns for column in among if re.search(pattern, key(column))), None)

    roles = _roles({key(column): column for column in columns}, True)
    figures = [
        column
        for column in columns
        if not units.is_no_time(column) and any(_is_number(line.cells.get(column, "")) for line in lines)
    ]
    stems = ("median|(_|p)50(_|$)", r"(^|_)(time|latency|duration|elapsed|runtime|mean|avg|[mun]s)(_|$)", "^value$")
    time = roles.get("time") or first(stems, figures)
    flags = [flag("column", "time", time or "NAME")]
    if "impl" not in roles and (impl := first([RIVALS.pattern], columns)):
        flags.append(flag("column", "impl", impl))
    stated = dict.fromkeys(line.cells.get(roles["unit"], "") for line in lines) if "unit" in roles else {}
    if not all(map(ns_per, stated)):
        flags += [flag("where", roles["unit"], unit) for unit in stated if ns_per(unit)]
    if not stated and not units.named_in(time or ""):
        flags.append("--unit UNIT")
    if table and sum(bool(units.named_in(column)) for column in figures) > 1:
        flags.append(f"(or, if it has a column for each implementation, with {flag('column', 'shape', columns[0])})")
    kind = "a table" if table else "JSON Lines"
    problem = f"is {kind} whose columns kperf does not know: {listed(columns, 30)}"
    return NotForIngest.at(path, None, f"{problem}. If each row has a time, ingest it with {' '.join(flags)}")


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[\d.,]+(e[-+]?\d+)?", text, re.I))
