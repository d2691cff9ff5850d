"""From a file to a reading with its work filled in; several files at once in worker processes."""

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
from kperf.parsing import files
from kperf.records import RESULT_FORMATS, TABLE_OPTIONS, Reading, ReadOptions
from kperf.roofline import ops
from kperf.roofline.work import with_work
from kperf.trace.analysis import Analysis, analyse, lend
from kperf.trace.measurements.measure import summarize
from kperf.trace.model import step_limits
from kperf.trace.ops.shapes_from import Stretch
from kperf.trace.order import Ordered, ordered
from kperf.trace.tables import Trace

_WORTH_WORKERS = 16 * limits.MIB  # below this, starting them takes longer than reading
_SHARED_MEMORY = 4096 * limits.MIB


def read(path: Path, options: ReadOptions) -> Reading:
    with formats.naming(path):
        found = _parsed(path, options)
        if isinstance(found, Ordered):
            model = step_limits.given(found.trace, options)
            analysis = analyse(found, options, _lent(options), _with_counters(options), model)
            found = summarize(analysis)
            found = step_limits.with_limits(found, analysis, model.model) if model else found
    if len(found.measurements) > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    if unused := [
        f"--{name}" for name in TABLE_OPTIONS if getattr(options, name) and found.format not in RESULT_FORMATS
    ]:
        warning = f"Only tables of benchmark results take {' and '.join(unused)}, so this file is read without."
        found = replace(found, warnings=[*found.warnings, warning])
    reading = with_work(correctness.marked(found), ops.OpLibrary(options.ops) if options.ops else ops.bundled())
    return _with_subject(path, reading, options.subject or reading.subject)


def _parsed(path: Path, options: ReadOptions) -> Reading | Ordered:
    """A function of its own, so that the unsorted launches are freed before the analysis."""
    found = formats.parse(path, options)
    return ordered(found) if isinstance(found, Trace) else found


def _lent(options: ReadOptions) -> list[Stretch]:
    found = []
    for path in options.shapes_from:
        with formats.naming(path):
            trace = formats.parse(path)
            lent = lend(trace, options) if isinstance(trace, Trace) else []
            if not any(site and not site.shapeless for stretch in lent for site in stretch.sites):
                raise KperfError("has no ops with shapes to give; trace with record_shapes=True, or declare the ops")
            found += lent
    return found


def _with_counters(options: ReadOptions) -> list[Trace]:
    found = []
    for path in options.counters_from:
        with formats.naming(path):
            if not isinstance(trace := formats.parse(path), Trace) or not trace.counters:
                raise KperfError("holds no counters; give the output of `ncu --set full` or of `rocprofv3 --pmc`")
            found.append(trace)
    return found


def analysed(path: Path, options: ReadOptions) -> Analysis:
    with formats.naming(path):
        found = _parsed(path, options)
        if not isinstance(found, Ordered):
            raise KperfError("is not a trace: it holds no single launches")
        return analyse(found, options, _lent(options), model=step_limits.given(found.trace, options))


def _with_subject(path: Path, reading: Reading, wanted: str | None) -> Reading:
    """Spells each implementation one way, and chooses the one to judge."""
    spellings: dict[str, str] = {}
    rows = [
        row._replace(subject=row.subject._replace(impl=spellings.setdefault(impl.casefold(), impl)))
        if (impl := row.subject.impl)
        else row
        for row in reading.measurements
    ]
    if not spellings:
        return reading
    if wanted and wanted.casefold() not in spellings:
        listed = ", ".join(spellings.values())
        raise InputError.at(
            path, None, f"has no implementation {wanted!r}{suggest(wanted, spellings)}; it has {listed}"
        )
    first, warnings = reading.first_impl or next(iter(spellings)), list(reading.warnings)
    if not wanted and first.casefold() not in spellings:
        warnings.append(f"The first implementation, {first}, has no usable time.")
    subject = spellings.get((wanted or first).casefold(), next(iter(spellings.values())))
    if not wanted and len(spellings) > 1:
        warnings.append(f"The subject is {subject}, the first implementation; --subject names another.")
    return replace(reading, measurements=rows, subject=subject, warnings=warnings)


def attempt(path: Path, options: ReadOptions) -> Reading | KperfError:
    try:
        return read(path, options)
    except KperfError as error:
        return error
    except MemoryError:
        return InputError.at(path, None, "needs more memory than there is; capture a shorter window")


def _die_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _workers(sizes: list[int]) -> int:
    """One per core that this process may use, but few for large files, each of which takes about its size in memory."""
    return min(limits.cores(), len(sizes), max(_SHARED_MEMORY // max(*sizes, 1), 4)) if sizes else 1


def read_all(paths: Mapping[Path, ReadOptions], jobs: int | None) -> Iterator[Reading | KperfError]:
    """Results in the order of the paths, each of which has its options."""
    sizes = sorted(map(files.likely_size, paths))
    jobs = jobs or _workers(sizes)
    if jobs < 2 or sum(sizes[:-1]) < _WORTH_WORKERS:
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
            raise KperfError("a reader was killed, probably for memory; run it again with --jobs 1") from error
