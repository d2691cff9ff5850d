"""Reads rocprofv3 CSV: a kernel trace or a counter collection, with the other files of the same capture."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import apsw

from kperf.errors import InputError
from kperf.ingest.counters import rocprof_counters
from kperf.ingest.csv_table import CsvRow, CsvTable
from kperf.ingest.nsys.sqlite_tables import Export
from kperf.parsing import files
from kperf.records import ReportedGpu
from kperf.records.names import natural
from kperf.trace.builder import Interned, TraceBuilder
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Block, Symbol, Trace
from kperf.wording import count

_KERNELS = "kernel_trace.csv"
_COUNTERS = "counter_collection.csv"
_MARKERS = "marker_api_trace.csv"
_API = "hip_api_trace.csv"
_AGENTS = "agent_info.csv"
_COPIES = "memory_copy_trace.csv"
_REGIONS = "regions_trace.csv"  # `rocpd convert` writes markers and API calls as regions
DATABASE = "results.db"
# A database from before August 2026 names a marker after its roctx call, and keeps its text in `extdata`.
_UNNAMED_MARKER = re.compile(r"roctx(ThreadRange|ProcessRange|RangePush|RangeStart|Mark)A")
_MARKER_TEXTS = """select tid, start, "end", cast(json_extract(extdata, '$.message') as blob) as text from regions
    where category like 'MARKER%' and json_valid(extdata) and text is not null"""
_CALL_COLUMNS = {"function", "thread_id", "start_timestamp", "end_timestamp"}
# The files of one capture, and the columns that each must have.
_REQUIRED_COLUMNS = {
    _MARKERS: _CALL_COLUMNS,
    _API: _CALL_COLUMNS,
    _AGENTS: {"product_name"},
    _REGIONS: _CALL_COLUMNS,
    _COPIES: {"direction", "start_timestamp", "end_timestamp"},
    _COUNTERS: rocprof_counters.COLUMNS,
}
_PASS = re.compile(r"(pmc|pass)_\d+")
_MAX_UNMARKED_SHARE = 0.1  # if a larger share of the launches follows the last marker, the markers may be truncated


def is_kernel_trace(columns: set[str]) -> bool:
    return {"kernel_name", "start_timestamp", "end_timestamp"} <= columns


def is_api_trace(columns: set[str]) -> bool:
    return columns >= _CALL_COLUMNS or columns >= _REQUIRED_COLUMNS[_COPIES]


def companions(path: Path) -> list[Path]:
    """Returns the other files of the capture. They share a prefix, and each counter pass has its own folder."""
    later = [file for counters in _later_passes(path) for file in (counters, *_siblings(counters, _KERNELS))]
    return [*_siblings(path), *later, *filter(None, [_database(path)])]


def _database(path: Path) -> Path | None:
    """Returns the database that `rocpd convert` made the capture's regions from, if it lies beside them."""
    regions = next((file for file in _siblings(path) if file.name.endswith(_REGIONS)), None)
    database = regions and regions.with_name(regions.name.removesuffix(_REGIONS) + DATABASE)
    return database if database and database.is_file() else None


def _siblings(path: Path, *more: str) -> list[Path]:
    suffix = next((suffix for suffix in (_KERNELS, _COUNTERS) if path.name.endswith(suffix)), None)
    if suffix is None:
        return []
    prefix = path.name.removesuffix(suffix)
    siblings = (path.with_name(prefix + other) for other in (*_REQUIRED_COLUMNS, *more) if other != suffix)
    return [file for file in siblings if file.is_file()]


def _later_passes(path: Path) -> list[Path]:
    """Returns the same process's counter files from the later passes.

    Each pass runs the program again with new process ids, so files are matched by their order.
    """
    if not _PASS.fullmatch(path.absolute().parent.name):
        return []
    root = path.parent.parent if path.parent.name else path.absolute().parent.parent
    folders = _in_natural_order(folder for folder in root.iterdir() if _PASS.fullmatch(folder.name))
    first, *later = (_in_natural_order(folder.glob(f"*{_COUNTERS}")) for folder in folders)
    capture_files = {file.resolve() for file in (path, *_siblings(path))}
    position = next((position for position, file in enumerate(first) if file.resolve() in capture_files), None)
    if position is None:
        return []
    return [pass_files[position] for pass_files in later if len(pass_files) == len(first)]


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: natural(path.name))


def refuse_api_trace(table: CsvTable) -> Trace:
    problem = (
        f"holds markers, API calls or copies, but no kernel times; ingest the *{_KERNELS} of the same capture beside it"
    )
    raise InputError.at(table.path, None, problem)


def _table(path: Path, suffix: str) -> CsvTable:
    if table := CsvTable.find(path, files.read_text(path), _REQUIRED_COLUMNS[suffix].issubset):
        return table
    raise InputError.at(path, None, "lacks its header, so it may be cut short; restore it, or move it away")


class _Capture:
    def __init__(self, path: Path) -> None:
        paths = {suffix: file for file in _siblings(path) for suffix in _REQUIRED_COLUMNS if file.name.endswith(suffix)}
        self.tables = {suffix: _table(file, suffix) for suffix, file in paths.items()}
        self.builder = TraceBuilder()
        self._processes = Interned()
        self._threads = Interned()
        self._queues = Interned()
        self._calls: dict[tuple[int, str | None], int] = {}
        self._has_markers = False
        self._path = path
        self._unnamed_markers = 0

    @cached_property
    def _marker_texts(self) -> dict[tuple[str, int, int], str]:
        """The texts that `rocpd convert` leaves out, by thread, start and end."""
        if not (database := _database(self._path)):
            return {}
        try:
            rows = Export(database).rows(_MARKER_TEXTS)
        except apsw.Error as error:
            problem = f"its markers cannot be read ({error}); capture again with --output-format csv"
            raise InputError.at(database.resolve(), None, problem) from error
        return {(str(thread), start, end): text.decode(errors="replace") for thread, start, end, text in rows}

    def _add_marker(self, row: CsvRow, start: int, end: int) -> None:
        text: str | None = row.cells["function"]
        if _UNNAMED_MARKER.fullmatch(row.cells["function"]):
            text = self._marker_texts.get((row.cells["thread_id"], start, end))
        if text is None:
            self._unnamed_markers += 1
        else:
            self.builder.range(text, start, end, self._thread(row))
            self._has_markers = True

    def rows(self, suffix: str) -> Iterator[tuple[CsvTable, CsvRow]]:
        if table := self.tables.get(suffix):
            yield from ((table, row) for row in table.rows())

    def _thread(self, row: CsvRow) -> int:
        """Returns the row's global thread id.

        `rocpd convert` may merge processes, each of which numbers its own threads.
        """
        return self._processes[row.cells.get("guid")] << THREAD_BITS | self._threads[row.cells.get("thread_id")]

    def add_host_side(self) -> None:
        for suffix in (_MARKERS, _API, _REGIONS):
            for source, row in self.rows(suffix):
                start, end = _interval(source, row)
                thread = self._thread(row)
                if end < start:
                    raise source.fault(row.line, "ends before it starts; is the file truncated?")
                domain = row.cells.get("domain", "").upper()
                if suffix == _MARKERS or "MARKER" in domain:
                    self._add_marker(row, start, end)
                elif suffix == _API or "HIP" in domain:
                    call = self.builder.host_call(row.cells["function"], start, end, thread)
                    self._calls[thread >> THREAD_BITS, row.cells.get("correlation_id")] = call

    def launch(self, source: CsvTable, row: CsvRow, symbol: Symbol, agent: str) -> None:
        start, end = _interval(source, row)
        thread = self._thread(row)
        process = thread >> THREAD_BITS
        self.builder.launch(
            symbol,
            start,
            end,
            row.line,
            process=process,
            device=_agent(agent),
            stream=self._queues[row.cells.get("stream_id") or None, row.cells.get("queue_id")],
            thread=thread if self._has_markers and not self._calls else NONE,
            issued=start,
            call=self._calls.get((process, row.cells.get("correlation_id")), NONE),
        )

    def trace(self) -> Trace:
        gpus: dict[tuple[int, int], ReportedGpu] = {}
        for table, row in self.rows(_AGENTS):
            if row.cells.get("agent_type", "GPU") == "GPU":
                device = _agent(row.cells.get("logical_node_id") or row.cells.get("node_id", ""))
                figures = table.count(row, "cu_count"), table.count(row, "gfx_target_version")
                gpus |= {
                    (process, device): gpu(row.cells["product_name"], *figures) for process in self._processes.values()
                }
        warnings = [f"{table.path.name}, {text}" for table in self.tables.values() for text in table.warnings]
        if self._unnamed_markers:
            database = self._path.name.removesuffix(_KERNELS).removesuffix(_COUNTERS) + DATABASE
            remedy = f"Put the database that it converted beside this file, as {database}"
            if _database(self._path):
                remedy = "Its database lacks them too; capture with --output-format csv"
            markers = count(self._unnamed_markers, "marker")
            warnings.append(f"Left out {markers}, since `rocpd convert` did not write their text. {remedy}.")
        return replace(self.builder.build("rocprof"), gpus=gpus).warning(*warnings)


def _interval(table: CsvTable, row: CsvRow) -> tuple[int, int]:
    if any(re.search(r"\de", row.cells[column], re.I) for column in ("start_timestamp", "end_timestamp")):
        raise table.fault(row.line, "a timestamp was rounded, as spreadsheets do; ingest the original file")
    start, end = table.count(row, "start_timestamp"), table.count(row, "end_timestamp")
    return (0, 0) if start is None or end is None or max(start, end) >= NEVER else (start, end)


def _agent(text: str) -> int:
    match = re.search(r"[0-9]{1,6}", text)
    return int(match[0]) if match else 0


def read(table: CsvTable) -> Trace:
    capture = _Capture(table.path)
    capture.add_host_side()
    counted = table if rocprof_counters.is_header(set(table.columns)) else capture.tables.get(_COUNTERS)
    agents = set()
    lines = {}
    for row in rocprof_counters.dispatches(table) if counted is table else table.rows():
        if counted:
            lines[rocprof_counters.dispatch_of(row, counted, table)] = row.line
        agents.add(row.cells.get("agent_id", ""))
        capture.launch(table, row, _symbol(table, row), row.cells.get("agent_id", ""))
    # Counters are looked up by a launch's line, which a copy from another file could share with a kernel.
    for source, row in () if counted else capture.rows(_COPIES):
        origin, target = (row.cells.get(f"{end}_agent_id", "") for end in ("source", "destination"))
        label = copy_label(row.cells["direction"], origin != target)
        symbol = Symbol("memcpy", label, bytes=source.count(row, "bytes"), table=f"{_COPIES} line")
        capture.launch(source, row, symbol, target if "HtoD" in label or origin not in agents else origin)
    trace = capture.trace()
    if counted:
        passes = [counted, *(_table(file, _COUNTERS) for file in _later_passes(table.path))]
        trace = rocprof_counters.with_counters(trace, passes, table, lines)
    return with_marker_warnings(trace)


def with_marker_warnings(trace: Trace) -> Trace:
    """Returns the trace with warnings if its markers seem truncated, or cannot be tied to the launching API calls."""
    if not len(trace.ranges):
        return trace
    if (late := int((trace.launches.issued > trace.ranges.end.max()).sum())) > _MAX_UNMARKED_SHARE * len(
        trace.launches
    ):
        trace = trace.warning(
            f"{late:,} of {len(trace.launches):,} launches come after the last marker. "
            "If the program marks them too, its markers are cut short."
        )
    if not len(trace.host_calls):
        return trace.warning(
            f"There is no {_API}, so kernels are placed in markers by when they ran, not when they were launched. "
            "That is right only if each range waits for its kernels; add --hip-trace."
        )
    return trace


def _symbol(table: CsvTable, row: CsvRow) -> Symbol:
    axes = ("_x", "_y", "_z") if "grid_size_x" in row.cells else ("",)  # a counter file has only the total sizes
    items, group = ([table.count(row, f"{name}_size{axis}") for axis in axes] for name in ("grid", "workgroup"))
    registers = sum(table.count(row, name) or 0 for name in ("vgpr_count", "accum_vgpr_count"))
    lds_bytes = table.count(row, "lds_block_size" if "lds_block_size" in row.cells else "group_segment_size")
    block = Block.of(group, registers, lds_bytes)
    return Symbol("kernel", row.cells["kernel_name"], grid(items, group), table="line", block=block)


def grid(items: Sequence[int | None], workgroup: Sequence[int | None]) -> str:
    """Returns the grid in workgroups, as CUDA counts it. rocprofv3 gives it in work-items."""
    return "x".join(str(-(-total // size)) for total, size in zip(items, workgroup, strict=True) if total and size)


def copy_label(direction: str, is_between_agents: bool) -> str:
    way = "to".join(end[0] for end in re.findall("HOST|DEVICE", direction.upper())) or "?"
    return f"[memcpy {'PtoP' if way == 'DtoD' and is_between_agents else way}]"


def gpu(name: str, compute_units: int | None, target: int | None) -> ReportedGpu:
    """Returns the reported GPU. The target of gfx942 is 90402, which is capability 9.4 with stepping 2."""
    return ReportedGpu(
        name,
        sms=compute_units,
        capability=f"{target // 10000}.{target // 100 % 100}.{target % 100}" if target else None,
    )
