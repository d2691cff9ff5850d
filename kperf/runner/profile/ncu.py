"""Runs a command under ncu, for just the kernels of its trace that have the most to win."""

import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from kperf.errors import KperfError
from kperf.ingest import formats
from kperf.ingest.counters import ncu_report
from kperf.records import ReadOptions, names
from kperf.records.runs import Row
from kperf.redaction import redact, secret_values
from kperf.roofline.hardware import Profile
from kperf.runner import processes, scratch
from kperf.trace.order import ordered
from kperf.trace.tables import Trace
from kperf.workflows import unstored

MOST_KERNELS = 12
_WORTH = 0.01  # of the GPU's time
PERMISSION = (
    "GPU counters need root, or the driver's option NVreg_RestrictProfilingToAdminUsers=0; "
    "in a container, also --cap-add=SYS_ADMIN. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
)


def _to_win_us(row: Row) -> float:
    """A floor that rests on a kernel's own traffic, or none at all, may hide half of its time."""
    won_us = (row.recoverable_total_us or 0) - (1 / 0.8 - 1) * row.weight * (row.floor_us or 0)
    return max(won_us, row.weight_us / 2 if not row.bound else row.weight_us / 5 if "counted" in row.flags else 0)


def _chosen(rows: Sequence[Row]) -> list[Row]:
    kernels = [row for row in rows if row.blocks and row.kind != "collective" and not row.leftover]
    kernels = [row for row in kernels if row.steps or not any(each.steps for each in rows)]
    least_us = _WORTH * sum(row.weight_us for row in kernels)
    return sorted((row for row in kernels if _to_win_us(row) >= least_us), key=_to_win_us, reverse=True)[:MOST_KERNELS]


def invocations(trace: Trace, rows: Sequence[Row]) -> set[tuple[str, int]]:
    """For each row, its chief kernel's name and the number of a typical launch, as ncu counts those of a name."""
    launches = trace.launches.take(np.argsort(trace.launches.issued, kind="stable"))
    short = [names.short_name(names.demangled(each.name)) for each in trace.symbols]
    shapes = [(math.prod(map(int, filter(None, each.grid.split("x")))), each.block.threads) for each in trace.symbols]
    found = set()
    for row in rows:
        is_alone = row.launches == row.calls
        fits = [
            shape == (row.blocks, row.threads) and (not is_alone or each.name == row.kernel)
            for shape, each in zip(shapes, trace.symbols, strict=True)
        ]
        own = np.flatnonzero(np.array(fits)[launches.symbol])
        off = np.abs((launches.end - launches.start)[own] / 1e3 / (row.kernel_us or 1) - 1)
        first = own[np.argmax(off <= off.min() + 0.15)]
        name, earlier = short[launches.symbol[first]], launches.symbol[: first + 1]
        counts = Counter(earlier[launches.process[: first + 1] == launches.process[first]].tolist())
        found.add((name, sum(number for symbol, number in counts.items() if short[symbol] == name)))
    return found


def capture(
    command: Sequence[str],
    export: Path,
    options: ReadOptions,
    profiles: Sequence[Profile],
    api_range: bool,
    notify: Callable[[str], None],
) -> Path | None:
    """Returns ncu's raw page, beside the export. If there is none, `notify` hears why."""
    if not (ncu := shutil.which("ncu")):
        notify("warning: ncu is not on the PATH, so the trace has no counters. It comes with Nsight Compute.")
        return None
    [run], trace = unstored.runs([export], options, profiles, lambda message: None), formats.parse(export)
    assert isinstance(trace, Trace)
    if not (wanted := invocations(ordered(trace).trace, _chosen(run.rows))):
        notify("Every large kernel is near its floor, so ncu is not run.")
        return None
    kernels = sorted({name for name, _ in wanted})
    notify(f"Running the command again under ncu, for {', '.join(kernels)}")
    patterns = "|".join(re.sub(r"\W", ".", name) for name in kernels), "|".join(sorted({str(n) for _, n in wanted}))
    line = [ncu, "--set", "full", "--clock-control", "none", "--kernel-id", "::regex:^({})$:^({})$".format(*patterns)]
    line += ["--profile-from-start", "off" if api_range else "on"]
    try:
        with scratch.folder() as private:
            return _raw_page(line, command, export, private, notify)
    except KperfError as error:
        notify(f"warning: the trace has no counters. {error}")
        return None


def _raw_page(
    ncu: Sequence[str], command: Sequence[str], export: Path, private: Path, notify: Callable[[str], None]
) -> Path:
    """Runs ncu with its files in `private`. Only what holds no secret is put beside the export."""
    secrets = secret_values(command, os.environ)
    report = private / export.with_suffix(".ncu-rep").name
    log = report.with_suffix(".log")
    ended = processes.run([*ncu, "--log-file", str(log), "--export", str(report).replace("%", "%%"), *command], None)
    said = redact(log.read_text(errors="replace"), secrets) if log.exists() else ""
    export.with_suffix(".log").write_text(said)
    written = next((path for suffix in ncu_report.SUFFIXES if (path := report.with_suffix(suffix)).exists()), None)
    if not written:
        problem = f"ncu ended with status {ended.status}: {said.strip()[-600:]}"
        raise KperfError(PERMISSION if "ERR_NVGPUCTRPERM" in said else problem)
    if secret_values(command) or _holds_any(written, secrets):
        notify("ncu's own report is not kept, since it may hold a secret.")
    else:
        written = Path(shutil.move(written, export.with_name(written.name)))
    page = export.with_suffix(".ncu-raw.csv")
    page.write_text(redact("".join(ncu_report.raw_page(written).lines), secrets))
    return page


def _holds_any(report: Path, secrets: Collection[str]) -> bool:
    """A wrapper may pass a variable on as an argument, and the report has each process's command line."""
    if not secrets:
        return False
    data = report.read_bytes()
    is_compressed = report.suffix == ".ncu-repz"
    return is_compressed or any(os.fsencode(secret) in data for secret in secrets)
