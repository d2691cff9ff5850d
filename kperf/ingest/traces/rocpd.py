"""Reads the database that rocprofv3 writes by default. Its schema is not stable, so ROCm's own `rocpd` converts it."""

import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import apsw

from kperf.errors import InputError, NotForIngest
from kperf.ingest import text_formats
from kperf.ingest.nsys.sqlite_tables import Export
from kperf.ingest.traces import rocprof
from kperf.parsing import files
from kperf.trace.tables import Trace


def recognises(path: Path) -> bool:
    with suppress(apsw.Error):
        return any(table.startswith("rocpd_") for table in Export(path).tables)
    return False


def read(path: Path) -> Trace:
    convert = ["convert", "-i", str(path.absolute()), "--output-format", "csv"]
    if not (program := shutil.which("rocpd")):
        remedy = f"Run this, and ingest its *kernel_trace.csv: {shlex.join(['rocpd', *convert])}"
        raise NotForIngest.at(path, None, f"needs ROCm's rocpd, which is not on the PATH. {remedy}")
    with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
        command = [program, *convert, "--output-path", folder, "--output-file", "out"]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        kernels = next(Path(folder).rglob("*kernel_trace.csv"), None)
        if kernels:  # the reader takes the markers' texts from the database, if the conversion left them out
            kernels.with_name(kernels.name.removesuffix("kernel_trace.csv") + rocprof.DATABASE).symlink_to(
                path.absolute()
            )
        parsed = text_formats.parse(kernels, files.read_text(kernels)) if kernels and not process.returncode else None
    if not isinstance(parsed, Trace):
        output = (process.stderr + process.stdout).strip()[-600:] or "it printed nothing."
        raise InputError.at(path, None, f"`rocpd convert` gave no kernels: {output} Capture with --kernel-trace.")
    return parsed
