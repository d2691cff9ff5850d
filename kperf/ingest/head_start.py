"""Lets an nsys export be read while the database's libraries load, which takes a second on one core."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kperf import limits
from kperf.ingest import nsys
from kperf.ingest.trace.model import Trace

# The reading is wasted if the file proves to be stored already, so it is begun only where a second counts.
_WORTHWHILE = range(32 * limits.MIB, 512 * limits.MIB)
_begun: dict[Path, Future[Trace]] = {}


def begin(paths: Sequence[Path]) -> None:
    """Only for a lone file: several are read by worker processes."""
    path = paths[0]
    if len(paths) == 1 and path.suffix == ".sqlite" and path.is_file() and path.stat().st_size in _WORTHWHILE:
        sys.setswitchinterval(0.0005)  # imports hold the GIL, and the reader needs it often, for a moment
        _begun[path] = ThreadPoolExecutor(1).submit(nsys.read, path)


def read(path: Path) -> Trace:
    return _begun.pop(path).result() if path in _begun else nsys.read(path)
