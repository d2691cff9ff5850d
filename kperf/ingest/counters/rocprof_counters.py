"""Reads the output of `rocprofv3 --pmc`, which has a row for each dispatch and counter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kperf.errors import InputError
from kperf.ingest.csv_table import CsvRow, CsvTable
from kperf.trace.tables import Trace

COLUMNS = {"kernel_name", "counter_name", "counter_value"}
_IDENTITY = ("process_id", "dispatch_id", "correlation_id")
_TRAFFIC = {"fetchsize": "FETCH_SIZE", "writesize": "WRITE_SIZE"}  # also spelt FetchSize and WriteSize
_FIGURES = {
    "ldsbankconflict": "conflict_pct",
    "memunitbusy": "l1_pct",
    "valubusy": "sm_pct",
    "mfmautil": "tensor_pct",
    "occupancypercent": "achieved_occupancy_pct",
}
_KILOBYTE = 1024  # the unit of FETCH_SIZE and WRITE_SIZE, according to their formulas
_VALUE_LIMIT = 2**50  # a larger counter is corrupt
_HOW_TO_COLLECT_BOTH = (
    "the two counters may not fit one pass, so give rocprofv3 -i a file with the lines `pmc: FETCH_SIZE` and "
    "`pmc: WRITE_SIZE`, and ingest the folder of both passes"
)

Dispatch = tuple[str, ...]


def is_header(columns: set[str]) -> bool:
    """Returns whether this is a counter file. Either counter column is enough to tell.

    Read as a kernel trace instead, the file would count each launch many times.
    """
    return "kernel_name" in columns and bool(columns & {"counter_name", "counter_value"})


def refuse_untimed(table: CsvTable) -> Trace:
    problem = "holds counters but no times; add --kernel-trace, and ingest the *kernel_trace.csv beside this file"
    raise InputError.at(table.path, table.header_line, problem)


def dispatch_of(row: CsvRow, counted: CsvTable, timed: CsvTable) -> Dispatch:
    """Returns the row's values of the id columns that the counter file and the timing file share.

    They may be one file.
    """
    shared = [name for name in _IDENTITY if name in counted.columns and name in timed.columns]
    if not set(shared) - {"process_id"}:
        raise counted.fault(counted.header_line, "needs Dispatch_Id to tell launches apart; ingest the original file")
    return tuple(row.cells[name] for name in shared)


def dispatches(table: CsvTable) -> Iterator[CsvRow]:
    """Yields the first row of each dispatch."""
    seen = set()
    for row in table.rows():
        if (dispatch := dispatch_of(row, table, table)) not in seen:
            seen.add(dispatch)
            yield row


def with_counters(trace: Trace, passes: Sequence[CsvTable], timed: CsvTable, lines: Mapping[Dispatch, int]) -> Trace:
    """Returns the trace with the counters of all passes.

    `lines` maps the first pass's dispatches to lines of `timed`.
    """
    first = passes[0]
    if not set(first.columns) >= COLUMNS:
        raise first.fault(first.header_line, "needs both Counter_Name and Counter_Value; ingest the original file")
    line_of_launch = {launch: lines.get(dispatch_of(row, first, timed)) for launch, row in _numbered(first)}
    counters: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.full(len(timed.lines) + 1, np.nan))
    for table in passes:
        line_of_dispatch = {
            dispatch_of(row, table, table): line_of_launch.get(launch) for launch, row in _numbered(table)
        }
        table.learn_decimal_mark((row.cells["counter_value"] for row in table.rows()), default=".")
        for row in table.rows():
            name = (_TRAFFIC | _FIGURES).get(row.cells["counter_name"].lower().replace("_", ""))
            line = line_of_dispatch[dispatch_of(row, table, table)]
            value = table.number(row, "counter_value") if name and line else None
            if name and value is not None and value.is_finite() and 0 <= value < _VALUE_LIMIT:
                counters[name][line] = float(value)
                if (scratch_bytes := table.count(row, "scratch_size")) is not None:
                    counters["scratch_bytes"][line] = scratch_bytes
    trace = trace.warning(
        "rocprofv3 runs kernels one at a time to count them: idle times are not the program's, and copies are left out."
    )
    if "conflict_pct" not in counters:
        trace = trace.warning("To diagnose a slow kernel, also collect LDSBankConflict, MemUnitBusy and VALUBusy.")
    if not (traffic := [counters[name] for name in _TRAFFIC.values() if name in counters]):
        return replace(trace, counters=dict(counters)).warning(f"It lacks DRAM traffic; {_HOW_TO_COLLECT_BOTH}.")
    counters["counted_bytes"] = _KILOBYTE * np.sum(traffic, axis=0)
    for missing in sorted(set(_TRAFFIC.values()) - set(counters)):
        trace = trace.warning(
            f"It lacks {missing}, so counted bytes are only a part of the traffic; {_HOW_TO_COLLECT_BOTH}."
        )
    return replace(trace, counters={**counters, "dram_bytes": counters["counted_bytes"]})


def _numbered(table: CsvTable) -> Iterator[tuple[tuple[str, str, int], CsvRow]]:
    """Yields each dispatch with a key that is the same in every pass: its kernel, grid and occurrence number."""
    seen: Counter[tuple[str, str]] = Counter()
    for row in sorted(dispatches(table), key=lambda row: table.count(row, "dispatch_id") or 0):
        kernel = row.cells["kernel_name"], row.cells.get("grid_size", "")
        seen[kernel] += 1
        yield (*kernel, seen[kernel]), row
