"""Private temporary folders. One that a killed kperf left behind is removed when the next one is made."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kperf.runner import processes

PREFIX = "kperf-scratch-"


@contextmanager
def folder() -> Iterator[Path]:
    """Yields an empty folder, whose lock marks it as in use until the block or the process ends."""
    parent = Path(tempfile.gettempdir()).resolve()
    _remove_abandoned(parent)
    # It gets its name only once it is locked, or another kperf could take it for abandoned.
    path = Path(tempfile.mkdtemp(prefix=f".{PREFIX}", dir=parent))
    lock = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # on a file system without locks, no other kperf can lock and remove it either
            fcntl.flock(lock, fcntl.LOCK_EX)
        path = path.rename(parent / path.name.removeprefix("."))
        with processes.signals_as_interrupts():
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path, ignore_errors=True)
            finally:
                os.close(lock)
