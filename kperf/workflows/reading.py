"""From a file to a reading with its work filled in; several files at once in worker processes."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from kperf import limits
from kperf.errors import InputError, KperfError, suggest
from kperf.ingest import formats
from kperf.records import Reading, ReadOptions
from kperf.roofline import ops
from kperf.roofline.work import add_work

_WORTH_WORKERS = 16 * limits.MIB  # below this, starting them takes longer than reading


def read(path: Path, options: ReadOptions) -> Reading:
    reading = formats.read(path, options)
    for row in reading.measurements:
        row.gpu, row.model = options.hardware or row.gpu, options.model or row.model
    if options.hardware:
        reading.gpus = []
    add_work(reading, ops.OpLibrary(options.ops) if options.ops else ops.bundled())
    _choose_subject(path, reading, options.subject or reading.subject)
    return reading


def _choose_subject(path: Path, reading: Reading, wanted: str | None) -> None:
    spellings: dict[str, str] = {}
    for row in reading.measurements:
        row.impl = row.impl and spellings.setdefault(row.impl.casefold(), row.impl)
    if not spellings:
        return
    if wanted and wanted.casefold() not in spellings:
        listed = ", ".join(spellings.values())
        raise InputError.at(
            path, None, f"has no implementation {wanted!r}{suggest(wanted, spellings)}; it has {listed}"
        )
    reading.subject = spellings[wanted.casefold()] if wanted else next(iter(spellings.values()))
    if not wanted and len(spellings) > 1:
        reading.warnings.append(f"The subject is {reading.subject}, the first implementation; --subject names another.")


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


def read_all(paths: list[Path], options: ReadOptions, jobs: int) -> Iterator[Reading | KperfError]:
    """Results in the order of the paths."""
    sizes = sorted(path.stat().st_size * (15 if path.suffix == ".gz" else 1) for path in paths)
    if jobs < 2 or sum(sizes[:-1]) < _WORTH_WORKERS:
        yield from (attempt(path, options) for path in paths)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _die_with_parent) as pool:
        waiting: deque[Future[Reading | KperfError]] = deque()
        try:
            for path in paths:
                waiting.append(pool.submit(attempt, path, options))
                if len(waiting) > jobs:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenProcessPool as error:
            raise KperfError("a reader was killed, probably for memory; run it again with --jobs 1") from error
