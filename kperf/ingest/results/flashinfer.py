"""Reads the CSV of FlashInfer's `flashinfer_benchmark.py`: a row per routine, workload and backend."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from kperf import limits
from kperf.ingest.results import result_rows
from kperf.ingest.results.result_rows import Result, Results, word
from kperf.ingest.results.row_table import RowTable, TableRow
from kperf.records import Reading, ReadOptions, Stated, dtypes

_ROLES = {"name": "routine", "impl": "backend", "time": "median_time"}
_UNITS = {"median_time": "ms", "std_time": "ms"}
_RATES = ("tb_per_sec", "tflops")
# These say how a row was run or which kernel its backend chose. They must not separate the backends of one workload.
_NOT_WORKLOAD = {
    *("resolved_backend", "cute_dsl_impl", "kda_variant", "kda_variant_policy", "sm_count"),
    *("refcheck", "allow_output_mismatch", "generate_repro_command", "repro_command", "case_tag"),
}
# These belong to the workload only in a file that has several values of them.
_HARNESS = ("no_cuda_graph", "use_cupti", "random_seed")
_COMMUNICATION = re.compile(r"allreduce|a2a|comm")
_NARROW_TYPE = re.compile(r"fp8|fp4|int4|int8")
_NARROW_PEAKS = {"fp8": "fp8", "fp4": "fp4", "int4": "int8", "int8": "int8"}
_FROM_RATES = "it needs the bytes and FLOPs from which FlashInfer computed its rates"


def is_header(columns: set[str]) -> bool:
    return set(_ROLES.values()) <= columns


def read(table: RowTable, options: ReadOptions) -> Reading:
    cells_by_row = [row.by_key() for row in table.rows]
    if table.csv:
        table.csv.learn_decimal_mark(cells.get(name, "") for cells in cells_by_row for name in (*_UNITS, *_RATES))
    constant = {name for name in _HARNESS if len({cells.get(name) for cells in cells_by_row}) == 1}
    not_axes = {*_ROLES.values(), *_UNITS, *_RATES, *_NOT_WORKLOAD, *constant}
    rows = [_result(table, row, cells, not_axes) for row, cells in zip(table.rows, cells_by_row, strict=True)]
    rows = _with_needed_tags(rows)
    warnings = []
    if any(cells.get("allow_output_mismatch", "").lower() == "true" for cells in cells_by_row):
        warnings.append("It ran with --allow_output_mismatch, and does not mark wrong results; the log names them.")
    return result_rows.read(Results(table.path, "flashinfer", rows, _ROLES, table.csv, warnings), options)


def _result(table: RowTable, row: TableRow, cells: Mapping[str, str], not_axes: set[str]) -> Result:
    given = {name: cell for name, cell in cells.items() if cell not in ("", "None")}
    axes = {name: _axis_value(name, table.plain(cell)) for name, cell in given.items() if name not in not_axes}
    return Result(
        place=row.place,
        origin=row.origin,
        axes=axes,
        cells=cells,
        units=_UNITS,
        keys={name: cell for name, cell in given.items() if name not in axes},
        stated=_work(table, cells),
    )


def _with_needed_tags(rows: list[Result]) -> list[Result]:
    """Adds `case_tag` to the workloads that only it tells apart, since some flags have no column."""

    def workload(row: Result) -> tuple[object, ...]:
        return row.cells.get("routine"), *row.axes.items()

    tags = defaultdict(set)
    for row in rows:
        tags[workload(row), row.cells.get("backend")].add(row.cells.get("case_tag", ""))
    ambiguous = {identity for (identity, _), backend_tags in tags.items() if len(backend_tags) > 1}
    return [
        row._replace(axes={**row.axes, "case_tag": word(row.cells.get("case_tag") or "None")})
        if workload(row) in ambiguous
        else row
        for row in rows
    ]


def _axis_value(name: str, text: str) -> str:
    return (name.endswith("dtype") and dtypes.find(text)) or word(text)


def _work(table: RowTable, cells: Mapping[str, str]) -> Stated:
    """Returns the bytes and FLOPs that the row's rates imply."""
    if _COMMUNICATION.search(cells.get("routine", "")):
        return Stated(no_floor="it communicates, and its rates are not those of one GPU's memory")
    try:
        time_ms, tb_per_s, tflops = (float(table.plain(cells.get(name, ""))) for name in ("median_time", *_RATES))
    except ValueError:
        return Stated()
    moved = tb_per_s * time_ms * 1e9
    flops = tflops * time_ms * 1e9
    if not (math.isfinite(moved + flops) and 0 < moved <= limits.COUNT and 0 <= flops <= limits.COUNT):
        return Stated()
    return Stated(bytes=round(moved), flops=round(flops), peak_class=_peak_class(cells), assumption=_FROM_RATES)


def _peak_class(cells: Mapping[str, str]) -> str | None:
    """Returns the class of the narrowest type that the routine may compute in, so that the floor is a lower bound."""
    routine = cells.get("routine", "")
    names = [cells.get("cutlass_variant", ""), "" if "quant" in routine else routine]
    if narrow := _NARROW_TYPE.search(" ".join(names)):
        return _NARROW_PEAKS[narrow[0]]
    stated = (dtypes.find(cells.get(name, "").replace("fp8_", "")) for name in ("q_dtype", "input_dtype"))
    dtype = next(filter(None, stated), None)
    return dtype and dtypes.DTYPES[dtype].peak_class
