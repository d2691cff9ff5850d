"""Reads a file into a `Reading` with its FLOPs and bytes filled in. Several files are read in worker processes."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

from kperf import limits
from kperf.errors import InputError, KperfError, suggest
from kperf.ingest import correctness, formats
from kperf.ingest.counters import source_lines
from kperf.parsing import files
from kperf.records import LLAMA_BENCH, RESULT_FORMATS, TABLE_OPTIONS, Reading, ReadOptions, names
from kperf.records.nights import series_name
from kperf.roofline import ops
from kperf.roofline.work import with_work
from kperf.trace.analysis import Analysis, analyse, shape_segments
from kperf.trace.measurements.measure import summarize
from kperf.trace.model import step_limits
from kperf.trace.ops.shapes_from import Segment
from kperf.trace.order import Ordered, ordered
from kperf.trace.tables import Trace

_MIN_BYTES_FOR_WORKERS = 16 * limits.MIB  # below this, starting the workers takes longer than reading
_WORKERS_MEMORY_BYTES = 4096 * limits.MIB  # the budget for all workers together
_MIN_WORKERS = 4  # that the memory budget allows, however large the files are


def read(path: Path, options: ReadOptions) -> Reading:
    with formats.naming(path):
        parsed = _parse(path, options)
        reading = _read_trace(parsed, options) if isinstance(parsed, Ordered) else parsed
    if len(reading.measurements) > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    table_flags = [f"--{name}" for name in TABLE_OPTIONS if getattr(options, name)]
    if table_flags and reading.format not in RESULT_FORMATS:
        warning = f"Ignored {' and '.join(table_flags)}, since this file is not a table of benchmark results."
        reading = replace(reading, warnings=[*reading.warnings, warning])
    if options.model_config and not isinstance(parsed, Ordered) and reading.format != LLAMA_BENCH:
        warning = "Ignored --model-config, which applies to traces and to llama-bench's results."
        reading = replace(reading, warnings=[*reading.warnings, warning])
    if options.meta:
        from kperf.ingest.results import meta_file

        reading = meta_file.applied(reading, meta_file.read(options.meta))
    library = ops.OpLibrary(options.ops) if options.ops else ops.bundled()
    reading = with_work(correctness.marked(reading), library, options.dtype)
    reading = _with_subject(path, reading, options.subject or reading.subject)
    if options.test_results:
        from kperf.ingest.results import correctness_tests

        reading = correctness_tests.applied(reading, options.test_results)
    return replace(reading, series=options.series or reading.series or _default_series(path, reading, options))


def _default_series(path: Path, reading: Reading, options: ReadOptions) -> str | None:
    """Returns the series of a night's file, or of results that compare implementations. Other files have none."""
    is_suite = reading.format == "junit" or (reading.format in RESULT_FORMATS and reading.subject)
    return series_name(names.stem(path.name)) if is_suite or (options.meta and not reading.experiment) else None


def _parse(path: Path, options: ReadOptions) -> Reading | Ordered:
    """Parses a file, and sorts a trace's launches. The unsorted ones are freed on return, before the analysis."""
    parsed = formats.parse(path, options)
    return ordered(parsed) if isinstance(parsed, Trace) else parsed


def _read_trace(trace: Ordered, options: ReadOptions) -> Reading:
    model = step_limits.given(trace.trace, options)
    own, counter_traces = _with_counter_files(trace.trace, options)
    analysis = analyse(trace._replace(trace=own), options, _shape_segments(options), counter_traces, model)
    reading = summarize(analysis)
    return step_limits.with_limits(reading, analysis, model.model) if model else reading


def _shape_segments(options: ReadOptions) -> list[Segment]:
    """Returns the segments of the --shapes-from traces, from which ops and shapes are copied."""
    all_segments = []
    for path in options.shapes_from:
        with formats.naming(path):
            trace = formats.parse(path)
            segments = shape_segments(trace, options) if isinstance(trace, Trace) else []
            if not any(site and not site.shapeless for segment in segments for site in segment.sites):
                raise KperfError("has no ops with shapes to copy; trace with record_shapes=True, or declare the ops")
            all_segments += segments
    return all_segments


def _with_counter_files(trace: Trace, options: ReadOptions) -> tuple[Trace, list[Trace]]:
    """Returns the trace, and the --counters-from traces. Source pages are joined to those, or else to the trace."""
    counter_traces = []
    pages = []
    for path in options.counters_from:
        with formats.naming(path):
            if page := formats.source_page(path):
                pages.append(page)
                continue
            counted = formats.parse(path)
            if not isinstance(counted, Trace) or not counted.counters:
                raise KperfError("holds no counters; pass the output of `ncu --set full` or of `rocprofv3 --pmc`")
            counter_traces.append(counted)
    if not pages:
        return trace, counter_traces
    if counter_traces:
        counter_traces = [source_lines.attached(counted, pages) for counted in counter_traces]
    elif trace.format == "ncu":
        trace = source_lines.attached(trace, pages)
    else:
        problem = (
            "is ncu's source page, which has no counters of whole kernels; pass its raw page to --counters-from too"
        )
        raise InputError.at(pages[0].path, None, problem)
    return trace.warning(*source_lines.warnings(pages, counter_traces or [trace])), counter_traces


def analysed(path: Path, options: ReadOptions) -> Analysis:
    """Returns the per-launch analysis of a trace, without summarizing it into measurements."""
    with formats.naming(path):
        parsed = _parse(path, options)
        if not isinstance(parsed, Ordered):
            raise KperfError("is not a trace: it has no individual launches")
        return analyse(parsed, options, _shape_segments(options), model=step_limits.given(parsed.trace, options))


def _with_subject(path: Path, reading: Reading, wanted: str | None) -> Reading:
    """Gives each implementation's name one capitalization, and chooses the subject."""
    spellings: dict[str, str] = {}  # the first one seen, by its case-folded form
    rows = []
    for row in reading.measurements:
        if impl := row.subject.impl:
            spelling = spellings.setdefault(impl.casefold(), impl)
            row = row._replace(subject=row.subject._replace(impl=spelling))
        rows.append(row)
    if not spellings:
        return reading
    if wanted and wanted.casefold() not in spellings:
        if wanted == reading.subject and rows[0].keys.get("subject_failed"):  # `kperf bench` has only its rivals' times
            return replace(reading, measurements=rows)
        listed = ", ".join(spellings.values())
        raise InputError.at(
            path, None, f"has no implementation {wanted!r}{suggest(wanted, spellings)}; it has {listed}"
        )
    first = reading.first_impl or next(iter(spellings))
    warnings = list(reading.warnings)
    if not wanted and first.casefold() not in spellings:
        warnings.append(f"The first implementation, {first}, has no usable time.")
    subject = spellings.get((wanted or first).casefold(), next(iter(spellings.values())))
    if not wanted and len(spellings) > 1:
        warnings.append(f"The subject is {subject}, the first implementation; use --subject to choose another.")
    return replace(reading, measurements=rows, subject=subject, warnings=warnings)


def attempt(path: Path, options: ReadOptions) -> Reading | KperfError:
    """Returns the reading, or the error instead of raising it."""
    try:
        return read(path, options)
    except KperfError as error:
        return error
    except MemoryError:
        return InputError.at(path, None, "needs more memory than is available; capture a shorter window")


def _die_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _worker_count(sizes: list[int]) -> int:
    """Returns one worker per available core, or fewer for large files, since each needs about its size in memory."""
    if not sizes:
        return 1
    fit_in_memory = _WORKERS_MEMORY_BYTES // max(*sizes, 1)
    return min(limits.cores(), len(sizes), max(fit_in_memory, _MIN_WORKERS))


def read_all(paths: Mapping[Path, ReadOptions], jobs: int | None) -> Iterator[Reading | KperfError]:
    """Reads each path with its options, and yields the results in the order of the paths."""
    sizes = sorted(map(files.likely_size, paths))
    jobs = jobs or _worker_count(sizes)
    if jobs < 2 or sum(sizes[:-1]) < _MIN_BYTES_FOR_WORKERS:
        yield from (attempt(path, options) for path, options in paths.items())
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _die_with_parent) as pool:
        waiting: deque[Future[Reading | KperfError]] = deque()
        try:
            for path, options in paths.items():
                waiting.append(pool.submit(attempt, path, options))
                if len(waiting) > jobs:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenProcessPool as error:
            raise KperfError("a reader process was killed, probably for lack of memory; retry with --jobs 1") from error
