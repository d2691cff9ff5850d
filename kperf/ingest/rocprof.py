"""rocprofv3 CSV: a kernel trace, with the marker, HIP API and agent files of the same capture."""

import re
from pathlib import Path

from kperf import files
from kperf.errors import InputError
from kperf.ingest.csv_table import Row, Table
from kperf.ingest.trace.model import NEVER, NONE, Interned, Symbol, Trace, TraceBuilder
from kperf.records import ReportedGpu

_KERNELS = "kernel_trace.csv"
_MARKERS, _API, _AGENTS = "marker_api_trace.csv", "hip_api_trace.csv", "agent_info.csv"


def is_kernel_trace(columns: set[str]) -> bool:
    return {"kernel_name", "start_timestamp", "end_timestamp"} <= columns


def is_api_trace(columns: set[str]) -> bool:
    return {"function", "thread_id", "start_timestamp", "end_timestamp"} <= columns


def companions(path: Path) -> list[Path]:
    """rocprofv3 gives the files of one capture one prefix."""
    if not path.name.endswith(_KERNELS):
        return []
    named = (path.with_name(path.name.removesuffix(_KERNELS) + suffix) for suffix in (_MARKERS, _API, _AGENTS))
    return [each for each in named if each.is_file()]


def refuse_api_trace(table: Table) -> Trace:
    problem = f"holds markers or API calls, but no kernel times; ingest the *{_KERNELS} of the same capture beside it"
    raise InputError.at(table.path, None, problem)


def _companion(path: Path, suffix: str) -> tuple[Table, list[Row]] | None:
    for each in companions(path):
        is_header = (lambda columns: "product_name" in columns) if suffix == _AGENTS else is_api_trace
        if each.name.endswith(suffix) and (table := Table.find(each, files.read_text(each), is_header)):
            return table, list(table.rows())
    return None


def _interval(table: Table, row: Row) -> tuple[int, int]:
    if any(re.search(r"\de", row.cells[column], re.I) for column in ("start_timestamp", "end_timestamp")):
        raise table.fault(row.line, "a timestamp was rounded, as spreadsheets do; ingest the original file")
    start, end = table.count(row, "start_timestamp"), table.count(row, "end_timestamp")
    return (0, 0) if start is None or end is None or max(start, end) >= NEVER else (start, end)


def _agent(text: str) -> int:
    match = re.search(r"[0-9]{1,6}", text)
    return int(match[0]) if match else 0


def read(table: Table) -> Trace:
    builder, threads, queues = TraceBuilder(), Interned(), Interned()
    if markers := _companion(table.path, _MARKERS):
        for row in markers[1]:
            builder.range(row.cells["function"], *_interval(markers[0], row), threads[row.cells["thread_id"]])
    calls = {}
    if api := _companion(table.path, _API):
        calls = {
            r.cells.get("correlation_id"): (threads[r.cells["thread_id"]], _interval(api[0], r)[0]) for r in api[1]
        }

    for row in table.rows():
        start, end = _interval(table, row)
        # Grid sizes count work-items; kperf's grids count workgroups, as CUDA's do.
        sizes = [(table.count(row, f"grid_size_{a}"), table.count(row, f"workgroup_size_{a}")) for a in "xyz"]
        grid = "x".join(str(-(-items // per_group)) for items, per_group in sizes if items and per_group)
        guess = (threads[row.cells.get("thread_id")], start) if markers and not api else (NONE, 0)
        thread, issued = calls.get(row.cells.get("correlation_id"), guess)
        builder.launch(
            Symbol("kernel", row.cells["kernel_name"], grid, table="line"),
            *(start, end, row.line),
            device=_agent(row.cells.get("agent_id", "")),
            stream=queues[row.cells.get("queue_id"), row.cells.get("stream_id")],
            thread=thread,
            issued=issued,
        )
    trace = builder.build("rocprof")
    if markers and not api:
        trace.warnings.append(
            f"There is no {_API}, so kernels are placed in markers by when they ran, not when they were launched. "
            "That is right only if each range waits for its kernels; add --hip-trace."
        )
    if agents := _companion(table.path, _AGENTS):
        for row in agents[1]:
            if row.cells.get("agent_type", "GPU") == "GPU":
                node = row.cells.get("logical_node_id") or row.cells.get("node_id", "")
                trace.gpus[0, _agent(node)] = ReportedGpu(row.cells["product_name"])
    return trace
