"""Exports `.ncu-rep` files, which only ncu itself can read."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from kperf.errors import InputError, NotForIngest
from kperf.ingest.counters import ncu
from kperf.ingest.csv_table import CsvTable

MAGIC = b"NVR\0"
SUFFIXES = (".ncu-rep", ".ncu-repz")
_RAW_PAGE = ("--csv", "--page", "raw", "--print-units", "base")


def raw_page(report: Path) -> CsvTable:
    """Returns the report's raw page, which is the only one of ncu's two pages that names the GPU."""
    program = shutil.which("ncu")
    if program is None:
        export = shlex.join(["ncu", "--import", str(report), *_RAW_PAGE])
        command = f"{export} > {shlex.quote(str(report.with_suffix('.csv')))}"
        # NotForIngest only skips the file in a folder, which may already hold that export.
        raise NotForIngest.at(
            report, None, f"needs ncu, which is not on the PATH. Run this, and ingest the result: {command}"
        )
    process = subprocess.run(
        [program, "--import", str(report.absolute()), *_RAW_PAGE],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},  # ncu writes numbers in the user's locale
        check=False,
    )
    if not process.returncode and (table := CsvTable.find(report, process.stdout, ncu.is_header)):
        return table
    output = (process.stderr + process.stdout).strip()[-600:] or "it printed nothing."
    problem = f"`ncu --import` gave no kernels: {output} Check that the file is complete, and no newer than this ncu."
    raise InputError.at(report, None, problem)
