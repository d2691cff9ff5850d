"""Settings of the whole process that make a large ingest quicker."""

import ctypes
import os
import platform

from kperf import limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def for_ingest() -> None:
    """Call it before NumPy loads, and only where no program of the user's inherits the environment."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and kperf multiplies no matrices
    if platform.libc_ver()[0] == "glibc":
        # Freed arrays stay in a few heaps, so the next ones need not fault their pages in again.
        heaps = max(limits.cores() // 2, 1)
        for option, value in ((_M_TRIM_THRESHOLD, 1 << 28), (_M_MMAP_THRESHOLD, 1 << 25), (_M_ARENA_MAX, heaps)):
            ctypes.CDLL(None).mallopt(option, value)
