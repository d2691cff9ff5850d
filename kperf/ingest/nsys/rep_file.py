"""Exports `.nsys-rep` files, which only nsys itself can read."""

import shlex
import shutil
import subprocess
from pathlib import Path

from kperf.errors import InputError

MAGIC = b"NVIDIA Tegra Profiler Report"
SUFFIXES = (".nsys-rep", ".qdrep")


def export(report: Path, target: Path, nsys: str | None = None) -> Path:
    """Runs `nsys export` to write the report as SQLite, and returns `target`."""
    program = nsys or shutil.which("nsys")
    if program is None:
        export = ["nsys", "export", "-t", "sqlite", "--include-blobs=true"]
        command = shlex.join([*export, "-o", str(report.with_suffix(".sqlite")), str(report)])
        raise InputError.at(
            report, None, f"needs nsys, which is not on the PATH. Run this, and ingest the result: {command}"
        )
    # Blobs hold the sizes of NCCL's messages. Older versions of nsys lack that flag.
    for flags in (["--type=sqlite", "--include-blobs=true"], ["--type", "sqlite"]):
        argv = [program, "export", *flags, "--output", str(target.absolute()), str(report.absolute())]
        process = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)
        if "include-blobs" not in process.stderr + process.stdout:
            break
    if process.returncode or not target.exists():
        raise InputError.at(report, None, f"`nsys export` failed: {(process.stderr + process.stdout).strip()[-600:]}")
    return target
