"""Hashes and reads a large file while the database's libraries load and the database opens, which takes a second."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

from kperf import limits
from kperf.errors import KperfError
from kperf.parsing import files
from kperf.records import Reading, ReadOptions

# The reading is wasted if the file proves to be stored already, so it is begun only where a second counts.
_WORTHWHILE = range(32 * limits.MIB, 512 * limits.MIB)
_Result = TypeVar("_Result")


class Begun(NamedTuple):
    sha256: Future[str]
    reading: Future[Reading | KperfError]


def begin(paths: Sequence[Path], options: ReadOptions) -> Begun | None:
    """Only for a lone file: several are read by worker processes."""
    if len(paths) != 1 or options.shapes_from or not paths[0].is_file() or paths[0].stat().st_size not in _WORTHWHILE:
        return None
    sha256 = _in_background(lambda: files.sha256(paths[0]))
    from kperf.workflows import reading  # NumPy loads on one core, and the other hashes meanwhile

    return Begun(sha256, _in_background(lambda: reading.attempt(paths[0], options)))


def _in_background(function: Callable[[], _Result]) -> Future[_Result]:
    result: Future[_Result] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # a daemon, so that nobody waits for a wasted reading
    return result
