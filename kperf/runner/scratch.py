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
def folder(place: str | None = None) -> Iterator[Path]:
    """Yields an empty folder in `place` or $TMPDIR. A lock marks it as in use until the block or the process ends."""
    parent = Path(place or tempfile.gettempdir()).resolve()
    _remove_abandoned(parent)
    # It gets its name only once it is locked, because another kperf could otherwise take it for abandoned.
    path = Path(tempfile.mkdtemp(prefix=f".{PREFIX}", dir=parent))
    lock = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # on a file system without locks, no other kperf can lock and remove it either
            fcntl.flock(lock, fcntl.LOCK_EX)
        path = path.rename(parent / path.name.removeprefix("."))
        with processes.signals_as_interrupts():
            yield path
    finally:
        remove_tree(path)
        os.close(lock)


def remove_tree(top: str | Path) -> None:
    """Removes a folder even if a program, or overlayfs, took the permissions off folders in it."""
    for parent, names, _ in os.walk(top):
        for name in names:
            subfolder = Path(parent, name)
            with suppress(OSError):
                if not subfolder.is_symlink():
                    subfolder.chmod(0o700)
    shutil.rmtree(top, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(path)
            finally:
                os.close(lock)
