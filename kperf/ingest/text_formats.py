"""Detects the format of a text file that is read whole, and calls its reader."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kperf import limits
from kperf.errors import InputError, NotForIngest
from kperf.ingest import measurements_toml
from kperf.ingest.counters import ncu, ncu_source, rocprof_counters
from kperf.ingest.csv_table import CsvTable, key
from kperf.ingest.nsys import stats_csv
from kperf.ingest.results import (
    experiments,
    flashinfer,
    google_benchmark,
    junit,
    llama_bench,
    meta_file,
    nccl_tests,
    nvbench,
    pytest_benchmark,
    row_table,
    timing_table,
    triton_report,
    tritonbench,
    trtexec,
)
from kperf.ingest.traces import kineto, rocprof, xla
from kperf.parsing import files
from kperf.records import Reading, ReadOptions
from kperf.trace.tables import Trace

_CSV_READERS: list[tuple[Callable[[set[str]], bool], Callable[[CsvTable], Reading | Trace]]] = [
    (ncu.is_header, ncu.read),
    (ncu_source.is_header, ncu_source.refuse_alone),
    (rocprof.is_kernel_trace, rocprof.read),
    (rocprof_counters.is_header, rocprof_counters.refuse_untimed),
    (rocprof.is_api_trace, rocprof.refuse_api_trace),
    (stats_csv.is_launch_list, stats_csv.read_launch_list),
    (stats_csv.is_summary, stats_csv.read_summary),
]
_TableReader = Callable[[row_table.RowTable, ReadOptions], Reading]
# Tools whose rows may come as CSV or as JSON.
_TOOL_TABLES: list[tuple[Callable[[set[str]], bool], _TableReader]] = [
    (llama_bench.is_header, llama_bench.read),
    (flashinfer.is_header, flashinfer.read),
    (trtexec.is_header, trtexec.read),
]
_JSON_KEY = re.compile(r'"(\w+)"\s*:')
_LATER_ARRAY = re.compile(r'^\[\s*\{\s*"\w', re.M)
_HEAD_CHARS = 1 << 14
_TOML_TABLE = re.compile(r"""^[ \t]*\[\[?[ \t]*["']?(m|hardware|site|op|budget)["']?[ \t]*[\].]""", re.M | re.I)


def is_known_log(text: str) -> bool:
    """Returns whether a log or a page of notes holds results."""
    return nccl_tests.recognises(text) or trtexec.is_log(text) or llama_bench.is_markdown(text)


def parse(path: Path, text: str, options: ReadOptions | None = None) -> Reading | Trace | None:
    """Returns the file's content, or None if no reader recognises it."""
    first = text.lstrip()[:1]
    options = options or ReadOptions()
    if row_table.is_json_array(text) or (first == "{" and row_table.is_json_lines(path, text)):
        return _read_json_rows(path, text, options)
    if first == "{":
        document = files.read_json(path, text)
        if isinstance(document, dict) and "traceEvents" in document:
            return xla.read(path, text) if xla.recognises(text[: limits.MIB].encode()) else kineto.read(path, text)
        if nvbench.recognises(document):
            return nvbench.read(path, document, options)
        if google_benchmark.recognises(document):
            return google_benchmark.read(path, document, options)
        if pytest_benchmark.recognises(document):
            return pytest_benchmark.read(path, document, options)
        if experiments.recognises(document):
            return experiments.read(path, text, document)
        if llama_bench.is_header(set(document)):  # JSON Lines with one test
            return _read_json_rows(path, text, options)
        if meta_file.recognises(path):  # skipping it would let the night before pass for the newest
            problem = "describes a night, but no results come with it; ingest it together with them, or remove it"
            raise InputError.at(path, None, problem)
    elif first == "<":
        return junit.read(path, text)
    elif nccl_tests.recognises(text):
        return nccl_tests.read(path, text)
    elif _TOML_TABLE.search(text) or path.suffix.lower() == ".toml":
        return measurements_toml.read(path, text)
    elif llama_bench.is_markdown(text):
        return llama_bench.read(llama_bench.from_markdown(path, text), options)
    elif json_text := llama_bench.json_in(text):
        return _read_json_rows(path, json_text, options)
    elif trtexec.is_log(text):
        return trtexec.read(trtexec.from_log(path, text), options)
    elif array := _LATER_ARRAY.search(text, 0, _HEAD_CHARS):
        line = text.count("\n", 0, array.start()) + 1
        raise NotForIngest.at(path, line, "a JSON array begins here, below other text; save the array alone")
    elif table := tritonbench.find(path, text):
        return _with_warnings(tritonbench.read(table, options), table)
    elif table := CsvTable.find(path, text, _is_header) or CsvTable.guess(path, text):
        return _with_warnings(_read_csv(table, options), table)
    return None


def _with_warnings(parsed: Reading | Trace, table: CsvTable) -> Reading | Trace:
    if isinstance(parsed, Trace):
        return parsed.warning(*table.warnings)
    return replace(parsed, warnings=[*parsed.warnings, *table.warnings])


def _is_header(columns: set[str]) -> bool:
    known = (knows for knows, _ in (*_CSV_READERS, *_TOOL_TABLES))
    return any(knows(columns) for knows in (*known, google_benchmark.is_header, timing_table.is_header))


def _tool_reader(columns: set[str]) -> _TableReader | None:
    return next((reader for knows, reader in _TOOL_TABLES if knows(columns)), None)


def _read_json_rows(path: Path, text: str, options: ReadOptions) -> Reading:
    # A damaged file is recognised by its first keys, so that a folder does not skip it.
    first_keys = {key(name) for name in _JSON_KEY.findall(text[:_HEAD_CHARS])}
    with _skippable(not options.column and not _tool_reader(first_keys)):
        table = row_table.from_json(path, text)
        return (_tool_reader(table.keys()) or timing_table.read)(table, options)


def _read_csv(table: CsvTable, options: ReadOptions) -> Reading | Trace:
    columns = set(table.columns)
    if reader := next((reader for knows, reader in _CSV_READERS if knows(columns)), None):
        return reader(table)
    if google_benchmark.is_header(columns):
        return google_benchmark.read_csv(table, options)
    if tool_reader := _tool_reader(columns):
        return tool_reader(row_table.from_csv(table), options)
    if not timing_table.is_header(columns) and triton_report.recognises(table, options):
        return triton_report.read(table, options)
    with _skippable(not timing_table.is_header(columns) and not options.column):
        return timing_table.read(row_table.from_csv(table), options)


@contextmanager
def _skippable(is_unclaimed: bool) -> Iterator[None]:
    """Turns errors into `NotForIngest` for a table not known to hold times, so that they do not fail its folder."""
    try:
        yield
    except InputError as error:
        if not is_unclaimed:
            raise
        skipped = NotForIngest(*error.args)
        skipped.path = error.path
        raise skipped from error
