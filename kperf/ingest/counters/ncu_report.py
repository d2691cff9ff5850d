"""`.ncu-rep` files, which only ncu itself can read."""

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
    """Of ncu's two pages, only this one names the GPU."""
    program = shutil.which("ncu")
    if program is None:
        export = shlex.join(["ncu", "--import", str(report), *_RAW_PAGE])
        command = f"{export} > {shlex.quote(str(report.with_suffix('.csv')))}"
        # As an unknown format it is only skipped in a folder, which may well hold that export.
        raise NotForIngest.at(
            report, None, f"needs ncu, which is not on the PATH. Run this, and ingest the result: {command}"
        )
    done = subprocess.run(
        [program, "--import", str(report.absolute()), *_RAW_PAGE],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},  # ncu writes numbers in the user's locale
        check=False,
    )
    if not done.returncode and (table := CsvTable.find(report, done.stdout, ncu.is_header)):
        return table
    said = (done.stderr + done.stdout).strip()[-600:] or "it printed nothing."
    problem = f"`ncu --import` gave no kernels: {said} Check that the file is whole, and no newer than this ncu."
    raise InputError.at(report, None, problem)
