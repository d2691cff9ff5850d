"""Runs a command under ncu, for only the kernels of its trace that have the most to gain."""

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
from kperf.workflows import file_analysis

MOST_KERNELS = 12
_MIN_GAIN_SHARE = 0.01  # of the GPU's time
_REACHABLE_SOL = 0.8
# A missing floor, or one that is based on the kernel's own traffic, may hide this share of its time.
_GAIN_SHARE_WITHOUT_FLOOR = 0.5
_GAIN_SHARE_WITH_TRAFFIC_FLOOR = 0.2
_TYPICAL_TOLERANCE = 0.15  # the first launch that is within this of the most typical one is profiled
_MAX_ERROR_LENGTH = 600
PERMISSION = (
    "GPU counters need root, or the driver's option NVreg_RestrictProfilingToAdminUsers=0; "
    "in a container, also --cap-add=SYS_ADMIN. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
)


def _possible_gain_us(row: Row) -> float:
    """Returns a rough estimate of what fixing the kernel could save, for choosing the kernels to profile."""
    gain_us = 0.0
    if row.recoverable_total_us and row.floor_us:
        gain_us = row.recoverable_total_us - (1 / _REACHABLE_SOL - 1) * row.weight * row.floor_us
    if not row.bound:
        return max(gain_us, _GAIN_SHARE_WITHOUT_FLOOR * row.weight_us)
    if "counted" in row.flags:
        return max(gain_us, _GAIN_SHARE_WITH_TRAFFIC_FLOOR * row.weight_us)
    return max(gain_us, 0)


def _rows_to_profile(rows: Sequence[Row]) -> list[Row]:
    kernels = [row for row in rows if row.blocks and row.kind != "collective" and not row.leftover]
    if any(row.steps for row in rows):
        kernels = [row for row in kernels if row.steps]
    min_gain_us = _MIN_GAIN_SHARE * sum(row.weight_us for row in kernels)
    worthwhile = [row for row in kernels if _possible_gain_us(row) >= min_gain_us]
    return sorted(worthwhile, key=_possible_gain_us, reverse=True)[:MOST_KERNELS]


def invocations(trace: Trace, rows: Sequence[Row]) -> set[tuple[str, int]]:
    """Returns, for each row, its main kernel's name and the number of a typical launch, as `ncu --kernel-id` counts."""
    launches = trace.launches.take(np.argsort(trace.launches.issued, kind="stable"))
    durations_us = (launches.end - launches.start) / 1e3
    short_names = [names.short_name(names.demangled(symbol.name)) for symbol in trace.symbols]
    configurations = [
        (math.prod(map(int, filter(None, symbol.grid.split("x")))), symbol.block.threads) for symbol in trace.symbols
    ]
    chosen = set()
    for row in rows:
        is_single_kernel = row.launches == row.calls
        symbol_matches = [
            configuration == (row.blocks, row.threads) and (not is_single_kernel or symbol.name == row.kernel)
            for configuration, symbol in zip(configurations, trace.symbols, strict=True)
        ]
        candidates = np.flatnonzero(np.array(symbol_matches)[launches.symbol])
        deviations = np.abs(durations_us[candidates] / (row.kernel_us or 1) - 1)
        typical = candidates[np.argmax(deviations <= deviations.min() + _TYPICAL_TOLERANCE)]
        name = short_names[launches.symbol[typical]]
        is_same_process = launches.process[: typical + 1] == launches.process[typical]
        counts = Counter(launches.symbol[: typical + 1][is_same_process].tolist())
        chosen.add((name, sum(count for symbol, count in counts.items() if short_names[symbol] == name)))
    return chosen


def capture(
    command: Sequence[str],
    export: Path,
    options: ReadOptions,
    profiles: Sequence[Profile],
    api_range: bool,
    notify: Callable[[str], None],
) -> Path | None:
    """Returns ncu's raw page, beside the export. If there is none, `notify` is told why."""
    if not (ncu := shutil.which("ncu")):
        notify("warning: ncu is not on the PATH, so the trace has no counters. It comes with Nsight Compute.")
        return None
    [run], trace = file_analysis.runs([export], options, profiles, lambda message: None), formats.parse(export)
    assert isinstance(trace, Trace)
    if not (wanted := invocations(ordered(trace).trace, _rows_to_profile(run.rows))):
        notify("Every large kernel is near its floor, so ncu is not run.")
        return None
    kernels = sorted({name for name, _ in wanted})
    notify(f"Running the command again under ncu, for {', '.join(kernels)}")
    name_pattern = "|".join(re.sub(r"\W", ".", name) for name in kernels)
    number_pattern = "|".join(sorted({str(number) for _, number in wanted}))
    line = [ncu, "--set", "full", "--clock-control", "none"]
    line += ["--kernel-id", f"::regex:^({name_pattern})$:^({number_pattern})$"]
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
    log_text = redact(log.read_text(errors="replace"), secrets) if log.exists() else ""
    export.with_suffix(".log").write_text(log_text)
    written = next((path for suffix in ncu_report.SUFFIXES if (path := report.with_suffix(suffix)).exists()), None)
    if not written:
        problem = f"ncu ended with status {ended.status}: {log_text.strip()[-_MAX_ERROR_LENGTH:]}"
        raise KperfError(PERMISSION if "ERR_NVGPUCTRPERM" in log_text else problem)
    if secret_values(command) or _holds_any(written, secrets):
        notify("ncu's own report is not kept, since it may hold a secret.")
    else:
        written = Path(shutil.move(written, export.with_name(written.name)))
    page = export.with_suffix(".ncu-raw.csv")
    page.write_text(redact("".join(ncu_report.raw_page(written).lines), secrets))
    return page


def _holds_any(report: Path, secrets: Collection[str]) -> bool:
    """Returns whether a secret may be in the report, which records each process's command line."""
    if not secrets:
        return False
    data = report.read_bytes()
    is_compressed = report.suffix == ".ncu-repz"
    return is_compressed or any(os.fsencode(secret) in data for secret in secrets)
