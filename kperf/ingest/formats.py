"""Detects a file's format from its content, and calls its reader.

The readers that a PyTorch trace does not need are imported on first use, which saves a tenth of a second.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kperf import limits
from kperf.errors import InputError, KperfError, NotForIngest
from kperf.ingest.counters import ncu_report, ncu_source
from kperf.ingest.csv_table import CsvTable
from kperf.ingest.nsys import rep_file
from kperf.ingest.traces import kineto, xla
from kperf.parsing import files
from kperf.records import Reading, ReadOptions
from kperf.trace.tables import Trace

_SQLITE = b"SQLite format 3\0"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_REPORTS = (*rep_file.SUFFIXES, *ncu_report.SUFFIXES)
SUFFIXES = (".sqlite", ".sqlite3", ".db", ".toml", ".json", ".jsonl", ".gz", ".csv", ".tsv", ".xml", *_REPORTS)
_LOG_SUFFIXES = (".log", ".txt", ".out", ".md")
_UNKNOWN_FORMAT = (
    "is in no format that kperf reads: an nsys SQLite export, measurements.toml, a PyTorch or JAX trace, CSV from ncu, "
    "nsys stats or rocprofv3, rocprofv3's JSON or database, a timing table (columns op, impl, time_ms), "
    "Triton's perf_report, JSON from NVBench, Google Benchmark or pytest-benchmark, an experiment, JUnit XML, "
    "or the output of nccl-tests, llama-bench, trtexec, TritonBench or FlashInfer's benchmark"
)


def companions(path: Path) -> list[Path]:
    """Returns the other files of the same capture."""
    if path.suffix != ".csv":
        return []
    from kperf.ingest.traces import rocprof

    return rocprof.companions(path)


def is_exported(path: Path) -> bool:
    """Returns whether the same capture lies beside the file in a form that kperf can read without another program."""
    if path.suffix in _REPORTS:
        return path.with_suffix(".sqlite" if path.suffix in rep_file.SUFFIXES else ".csv").exists()
    prefix, rocprof_infix, suffix = path.name.partition("_results.")
    others = ["_kernel_trace.csv", *(["_results.json"] if suffix == "db" else [])]
    return bool(rocprof_infix) and any(path.with_name(prefix + other).exists() for other in others)


def is_wanted(path: Path) -> bool:
    """Returns whether a file in a folder is worth reading. Most logs are about something else."""
    if path.suffix.lower() in _LOG_SUFFIXES:
        from kperf.ingest import text_formats

        with suppress(InputError):
            return text_formats.is_known_log(files.read_text(path))
    return path.suffix.lower() in SUFFIXES


def refuse_oversized(path: Path) -> None:
    """Raises an error if the file is past a size limit. Call it before hashing, which takes minutes at these sizes."""
    if path.stat().st_size > limits.DOCUMENT_BYTES:
        with files.reading(path), path.open("rb") as file:
            is_export = file.read(len(_SQLITE)) == _SQLITE
        if is_export:
            from kperf.ingest.nsys import nsys_reader
            from kperf.ingest.traces import rocpd

            if not rocpd.recognises(path):
                nsys_reader.opened(path)
        elif path.suffix not in _REPORTS:
            next(files.blocks(path, 1, limits.TRACE_JSON_BYTES))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the file's path to any error that lacks one."""
    try:
        yield
    except KperfError as error:
        if getattr(error, "path", None):
            raise
        raise (type(error) if isinstance(error, InputError) else InputError).at(path, None, str(error)) from error


def _is_binary(head: bytes) -> bool:
    return b"\0" in head and not head.startswith(_UTF16_MARKS)


def source_page(path: Path) -> ncu_source.SourcePage | None:
    """Returns the file's content if it is ncu's source page, which only adds to a file of counters."""
    head = next(files.blocks(path, limits.MIB, limits.COUNT), b"")
    if _is_binary(head) or b"source" not in head.replace(b"\0", b"").lower():
        return None
    table = CsvTable.find(path, files.read_text(path), ncu_source.is_header)
    if table:
        return ncu_source.read(table)
    has_only_warnings = all(line.startswith(b"==") for line in head.splitlines() if line.strip())
    return ncu_source.SourcePage(path, []) if has_only_warnings and ncu_source.NO_LINE_INFO in head else None


def parse(path: Path, options: ReadOptions | None = None) -> Reading | Trace:
    """Returns a trace if the file holds individual launches, and otherwise a reading with finished measurements."""
    head = next(files.blocks(path, limits.MIB, limits.COUNT), b"")
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"{") and b'"traceEvents"' in head:
        return xla.read(path) if xla.recognises(head) else kineto.read(path)
    from kperf.ingest.nsys import nsys_reader
    from kperf.ingest.traces import rocpd, rocprof_json

    if start.startswith(b"{") and rocprof_json.recognises(head):
        return rocprof_json.read(path)
    if head.startswith(_SQLITE):
        if path.suffix == ".gz":
            raise KperfError("is a compressed SQLite file; decompress it first")
        return rocpd.read(path) if rocpd.recognises(path) else nsys_reader.read(path)
    if head.startswith(rep_file.MAGIC) or path.suffix in rep_file.SUFFIXES:
        with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
            return nsys_reader.read(rep_file.export(path, Path(folder) / "export.sqlite"))
    from kperf.ingest import text_formats

    if head.startswith(ncu_report.MAGIC) or path.suffix in ncu_report.SUFFIXES:
        return ncu_report.read(path)
    if not start:
        raise KperfError("is empty")
    if path.name.endswith(xla.XPLANE):
        raise xla.refusal(path)
    if _is_binary(head):
        raise NotForIngest.at(path, None, f"is binary, and {_UNKNOWN_FORMAT}")
    if (parsed := text_formats.parse(path, files.read_text(path), options)) is None:
        raise NotForIngest.at(path, None, _UNKNOWN_FORMAT)
    return parsed
