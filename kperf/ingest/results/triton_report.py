"""Reads the CSV of Triton's `perf_report`: the x columns, and then a column of results for each implementation."""

import re
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from kperf import limits
from kperf.errors import InputError, NotForIngest, suggest
from kperf.ingest.csv_table import CsvRow, CsvTable, is_figure, key
from kperf.ingest.results import result_rows, units
from kperf.ingest.results.op_template import OpTemplate
from kperf.ingest.results.result_rows import Result, Results, flag, listed, word
from kperf.ingest.results.timing_table import RIVALS, STATISTIC
from kperf.records import Reading, ReadOptions

# Newer versions put the plot's ylabel after each name: `Triton (ms)`, `Triton-min (Time (ms))`.
_YLABEL = re.compile(r"(.+?) ?\(((?:[^()]|\([^()]*\))*)\)")
_SUFFIX = re.compile(r"(.+?)[ _-]([mun]s|µs)")
_BOUND = re.compile(r"(.+)-(min|max)", re.I)
_NOT_TEXT = re.compile(r"[-+\d.,e]+|nan|-?inf|none|n/?a|null|oom|#.*", re.I)
_SAMPLED_ROWS = 1000


class _Column(NamedTuple):
    key: str
    name: str
    ylabel: str | None  # None where the header has none
    unit: str | None


class _Layout(NamedTuple):
    x_columns: list[_Column]
    timed: list[_Column]
    bounds: list[_Column]  # such as `Triton-min`


def _column(title: str) -> _Column:
    if match := _YLABEL.fullmatch(title) or _SUFFIX.fullmatch(title):
        name, ylabel = match.groups()
        # Other brackets, as in `Triton (fp16)`, are part of the name.
        if not ylabel or units.named_in(ylabel) or units.is_no_time(ylabel) or STATISTIC.search(key(ylabel)):
            return _Column(key(title), name, ylabel, units.named_in(ylabel))
    return _Column(key(title), title, None, None)


def recognises(table: CsvTable, options: ReadOptions) -> bool:
    """Returns whether this is a `perf_report` table.

    A column of implementations or statistics makes it a long table.
    """
    columns = [_column(title) for title in table.titles if title]
    axes = set(map(key, result_rows.named_axes(options)))  # a text axis may have a name such as `method`
    columns = [columns[0], *(column for column in columns[1:] if column.key not in axes)] if columns else []
    unlabelled = [column for column in columns if column.ylabel is None and column.key not in axes]
    is_long = any(RIVALS.search(column.key) for column in unlabelled) or any(
        STATISTIC.search(key(column.name)) or units.named_in(column.name) == column.name != "S"
        for column in columns[1:]
    )
    if is_long or "time" in result_rows.named_roles(options) or len(columns) < 2:
        return False
    if options.unit or result_rows.named_axes(options):
        return True
    # Without flags, accept only Triton's own form: many tables have time columns that are not implementations.
    ylabels = [column.ylabel for column in dropwhile(lambda column: column.ylabel is None, columns)]
    if ylabels:
        return len(set(ylabels)) == 1 and "".join(table.titles).endswith(")")
    return any(re.search(r"\d[.,]\d+\W*$", line) for line in table.lines[table.header_line :][:5])


def read(table: CsvTable, options: ReadOptions) -> Reading:
    columns = [_column(title) for title in table.titles if title]
    if not options.unit and not any(column.unit for column in columns):
        raise _refusal(table, columns)
    table.limit_rows(limits.MEASUREMENTS)
    if len(table.lines) * len(columns) > limits.MEASUREMENTS:  # the first rows show how many times each row has
        timed = _layout(table, columns, list(islice(table.rows(), _SAMPLED_ROWS)), options).timed
        table.limit_rows(limits.MEASUREMENTS, len(timed))
    rows = list(table.rows())
    x_columns, timed, bounds = _layout(table, columns, rows, options)
    warnings = []
    if left_out := [column.key for column in columns if column not in (*x_columns, *timed, *bounds)]:
        warnings.append(f"These columns hold no times, and are left out: {listed(left_out)}.")
    if not result_rows.named_axes(options) and all(column.ylabel is None for column in timed):
        warnings.append(
            f"The shape is taken to be {listed(column.name for column in x_columns)}, and the implementations "
            f"{listed(column.name for column in timed)}; --column shape=A,B names other columns for the shape."
        )
    if coarse := [row.line for row in rows if any(_is_coarse(row.cells[column.key]) for column in timed)]:
        warnings.append(f"line {listed(map(str, coarse))}: a time has only one digit; use a smaller unit in Triton.")
    results = []
    for row in rows:
        axes = {word(x.name): word(table.plain(row.cells[x.key])) for x in x_columns if row.cells[x.key]}
        for column in timed:
            column_bounds = (bound for bound in bounds if bound.name[:-4] == column.name and row.cells[bound.key])
            keys = {f"time_{bound.name[-3:].lower()}": table.plain(row.cells[bound.key]) for bound in column_bounds}
            cells = {"impl": column.name, "time": row.cells[column.key]}
            unit = {"time": column.unit or ""}
            results.append(Result(f"line {row.line}, {column.name}", table.origin(row), axes, cells, unit, keys))
    roles = {"impl": "impl", "time": "time"}
    return result_rows.read(Results(table.path, "triton", results, roles, table, warnings), options)


def _layout(table: CsvTable, columns: list[_Column], rows: list[CsvRow], options: ReadOptions) -> _Layout:
    table.learn_decimal_mark(cell for row in rows for cell in row.cells.values() if is_figure(cell))
    x_columns = _x_columns(table, columns, rows, options)
    names = {column.name for column in columns}
    others = [column for column in columns if column not in x_columns]
    bounds = [column for column in others if (match := _BOUND.fullmatch(column.name)) and match[1] in names]
    has_units = any(column.unit for column in others)
    timed = [column for column in others if column not in bounds and _holds_times(column, has_units)]
    if not timed:
        raise _refusal(table, columns)
    return _Layout(x_columns, timed, bounds)


def _holds_times(column: _Column, others_have_units: bool) -> bool:
    if others_have_units:
        return bool(column.unit)
    return column.key != "diff" and not units.is_no_time(column.ylabel or column.name)


def _is_coarse(cell: str) -> bool:
    """Returns whether the time has one significant digit. Older versions print one decimal, so 0.14 ms becomes 0.1."""
    return bool(re.fullmatch(r"0[.,][1-9]", cell))


def _x_columns(table: CsvTable, columns: list[_Column], rows: list[CsvRow], options: ReadOptions) -> list[_Column]:
    """Returns the columns that hold the x values: those that --column names, or else the leading ones."""
    if named := result_rows.named_axes(options):
        by_key = {column.key: column for column in columns}
        for name in (name for name in named if key(name) not in by_key):
            problem = f"has no column {name!r} for --column shape{suggest(name, table.titles)}"
            raise table.fault(table.header_line, f"{problem}; it has {listed(table.titles, 30)}")
        return [by_key[key(name)] for name in named]
    if columns[-1].ylabel is not None or any(column.unit for column in columns[1:]):
        leading = list(takewhile(lambda column: column.ylabel is None, columns))
        return leading or [column for column in columns if column.ylabel is None] or columns[:1]
    in_op = {key(name) for name in OpTemplate(options.op).fields} if options.op else set()

    def is_x(column: _Column) -> bool:
        """Returns whether the column is an x axis: sizes are integers, and times are not."""
        cells = [table.plain(row.cells[column.key]) for row in rows]
        is_timed = any(re.fullmatch(r"-?\d*\.\d+(e.*)?", cell, re.I) for cell in cells)
        is_empty = all(cell.lower() in ("", "nan", "inf", "0") for cell in cells)
        return column.key in in_op or not (is_timed or is_empty)

    def is_text(column: _Column) -> bool:
        cells = {row.cells[column.key] for row in rows}
        return all(re.search("[a-z]", cell, re.I) and not _NOT_TEXT.fullmatch(cell) for cell in cells)

    # The x columns come first, so a column of fractions before a text axis is one of them.
    last_text = max((index for index, column in enumerate(columns) if is_text(column)), default=0)
    kinds = [index <= last_text or is_x(column) for index, column in enumerate(columns)]
    if kinds[-1] or kinds != sorted(kinds, reverse=True):
        problem = "kperf cannot tell the x columns from the implementations; name the former, as in"
        raise table.fault(table.header_line, f"{problem} {flag('column', 'shape', columns[0].name)}")
    return columns[: sum(kinds)]


def _refusal(table: CsvTable, columns: list[_Column]) -> InputError:
    if units.is_no_time(figure := columns[-1].ylabel or columns[-1].name):
        problem = f"holds {figure}, which is not a time; have the benchmark return its time, and kperf computes rates"
    else:
        problem = (
            "looks like a table of Triton's perf_report, but does not state its unit. If it holds times, and not "
            "rates such as GB/s, pass --unit s, ms, us or ns. If it has one time in each row, pass --column time=NAME"
        )
    return NotForIngest.at(table.path, None, problem)
