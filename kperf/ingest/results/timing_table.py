"""Reads tables with a row per workload and implementation, as CSV or JSON.

A timing table uses kperf's column names. A long table uses others, which --column maps to roles.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from kperf.errors import InputError, NotForIngest
from kperf.ingest.csv_table import key, ns_per
from kperf.ingest.results import result_rows, units
from kperf.ingest.results.result_rows import Result, Results, flag, listed, word
from kperf.ingest.results.row_table import RowTable, TableRow
from kperf.records import Reading, ReadOptions, Subject, dtypes, shapes

_TIME_STEMS = ("time", "median", "median_time", "latency", "duration", "mean", "mean_time", "avg", "gpu_time")
_NAMES = {
    "op": ("op", "operator"),
    "name": ("label", "kernel", "name"),
    "impl": ("impl", "implementation", "backend", "provider"),
    "hardware": ("hardware", "gpu"),
    "stated_shape": ("shape",),
    "correct": ("correct", "is_correct", "disposition"),  # cutlass_profiler's Disposition is passed or incorrect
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
_FRACTION = re.compile(r"-?(\d*\.\d+(e[-+]?\d+)?|\d+e-\d+)", re.I)
_SUBJECT = Subject("", workload="", dtype="")


def is_header(columns: set[str]) -> bool:
    timed = any(column.startswith(_TIME_STEMS) for column in columns)
    return bool(columns & {*_NAMES["op"], *_NAMES["name"]}) and (timed or {"op", "impl"} <= columns)


def read(table: RowTable, options: ReadOptions) -> Reading:
    """Assigns roles and axes to the columns, and returns the table's measurements."""
    columns = table.columns
    lines = table.rows
    by_key = {key(column): column for column in columns}
    named = result_rows.named_roles(options)
    is_long = "time" in named or not is_header(set(by_key))
    roles = _roles(by_key, is_long)
    if "time" not in named and ("time" not in roles or (is_long and not (options.column or options.unit))):
        if is_long:
            raise _refusal(table)
        problem = (
            "no column names a time with its unit; call it time_ms, time_us or time_ns, or pass --column time=NAME"
        )
        raise InputError.at(table.path, table.csv.header_line if table.csv else None, f"{problem} and --unit")
    taken = {key(name) for name in (roles | named).values()}
    unassigned = [column for column in columns if key(column) not in taken]
    unassigned = [column for column in unassigned if not (STATISTIC.search(key(column)) or units.is_no_time(column))]
    if table.csv:
        time = by_key.get(key((roles | named)["time"]), "")
        table.csv.learn_decimal_mark(line.cells.get(time, "") for line in lines)
    # A column of fractions is more often a result than a parameter. If it does distinguish rows, kperf asks the user.
    candidates = (column for column in unassigned if is_long and not _NOTE.search(key(column)))
    axes = [column for column in candidates if not _has_fractions(table, column)]
    rows = [_result(line, axes, unassigned, table, is_long) for line in lines]
    other_columns = [column for column in unassigned if not _is_object(lines[0].cells.get(column, ""))] if lines else []
    return result_rows.read(
        Results(table.path, "timings", rows, roles, table.csv, other_columns=other_columns if is_long else None),
        options,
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


def _has_fractions(table: RowTable, column: str) -> bool:
    return any(_FRACTION.fullmatch(table.plain(row.cells.get(column, ""))) for row in table.rows)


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


def _result(line: TableRow, axes: Sequence[str], unassigned: Sequence[str], table: RowTable, is_long: bool) -> Result:
    cells = line.cells | {column: table.plain(line.cells.get(column, "")) for column in unassigned}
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
        place=line.place,
        origin=line.origin,
        axes=axis_values,
        cells=cells,
        keys=kept,
        subject=subject,
    )


def _refusal(table: RowTable) -> InputError:
    """Returns the error for a table with unknown columns, suggesting the flags that would probably read it."""
    columns = table.columns
    lines = table.rows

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
    timed = [column for column in figures if units.named_in(column)]
    wide_flags = ""
    if not (timed or time):
        timed = [column for column in figures if _has_fractions(table, column)]
        wide_flags = " --unit UNIT"
    if table.csv and len(timed) > 1:
        x_columns = columns[: columns.index(timed[0])] or [column for column in columns if column not in timed]
        shape = flag("column", "shape", ",".join(x_columns) or "NAME")
        flags.append(f"(or, if it has a column for each implementation, with {shape}{wide_flags})")
    problem = f"is {table.kind} whose columns kperf does not know: {listed(columns, 30)}"
    return NotForIngest.at(table.path, None, f"{problem}. If each row has a time, ingest it with {' '.join(flags)}")


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[\d.,]+(e[-+]?\d+)?", text, re.I))
