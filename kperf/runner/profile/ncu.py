"""Runs a command again under ncu, for the kernels of its trace that are worth examining, and exports the pages."""

import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kperf.errors import KperfError
from kperf.ingest import formats
from kperf.ingest.counters import ncu_collection, ncu_report
from kperf.records import ReadOptions
from kperf.redaction import redact, secret_values
from kperf.roofline.hardware import Profile
from kperf.runner import processes, scratch
from kperf.runner.profile import ncu_launches
from kperf.runner.profile.nsys import Traced
from kperf.trace.measurements import counters
from kperf.trace.order import ordered
from kperf.trace.tables import NONE, Trace
from kperf.wording import first_few
from kperf.workflows import file_analysis

# A program that never exits is stopped once ncu has logged nothing for the sum of these times.
_BASE_PATIENCE_S = 20
_PATIENCE_PER_TRACED_S = 3  # ncu slows down the launches that it skips too
_PATIENCE_PER_KERNEL_S = 300  # an instrumented pass is far slower than the kernel itself
_MAX_ERROR_LENGTH = 600
_MAX_NAMES_LISTED = 12
_ALL_METRICS = ("--set", "full")
PERMISSION = (
    "GPU counters need root, or the driver's option NVreg_RestrictProfilingToAdminUsers=0; "
    "in a container, also --cap-add=SYS_ADMIN. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
)


def capture(
    command: Sequence[str],
    traced: Traced,
    options: ReadOptions,
    profiles: Sequence[Profile],
    api_range: bool,
    notify: Callable[[str], None],
) -> list[Path]:
    """Returns ncu's raw page and its source page, beside the export. If one is missing, `notify` is told why."""
    if not (ncu := shutil.which("ncu")):
        notify("warning: ncu is not on the PATH, so the trace has no counters. It comes with Nsight Compute.")
        return []
    [run] = file_analysis.runs([traced.export], options, profiles, lambda message: None)
    trace = ncu_launches.in_launch_order(ordered(_parsed(traced.export)).trace)
    subjects = ncu_launches.subjects(trace, run)
    if not any(subject.is_chosen for subject in subjects):
        notify("Every large kernel is near its floor, so ncu is not run.")
        return []
    wanted = ncu_launches.narrowest_filter(trace, subjects)
    notify(_announcement(wanted, traced))
    flags = [*wanted.flags(), "--kill", "on", "--profile-from-start", "off" if api_range else "on"]
    capabilities = {gpu.capability for gpu in trace.gpus.values()}
    capability = capabilities.pop() if len(capabilities) == 1 else None
    try:
        pages = collect([ncu, *flags], command, capability, traced.export, notify, _patience_s(trace, wanted, traced))
        profiled = _parsed(pages[0])
    except KperfError as error:
        notify(f"warning: the trace has no counters. {error}")
        return []
    share = ncu_launches.share_counted(subjects, counters.joined(trace, [profiled])[0].row != NONE)
    notify(f"Counters cover {100 * share:.0f} % of the kernel time that is worth examining.")
    if len(profiled.launches) < len(wanted.launches):
        notify(
            f"warning: the command ended or was stopped after {len(profiled.launches)} of {len(wanted.launches)} "
            "profiled launches. Both runs must launch the same kernels, so fill any compile or autotuning cache first."
        )
    return pages


def collect(
    ncu: Sequence[str],
    command: Sequence[str],
    capability: str | None,
    export: Path,
    notify: Callable[[str], None],
    patience_s: float = math.inf,
) -> list[Path]:
    """Runs the command under `ncu`, which has the flags that select the launches, and returns the pages."""
    line = [*ncu, "--clock-control", "none", "--apply-rules", "no", "--import-source", "yes"]
    # The metrics that kperf reads need far fewer passes than the full set.
    metric_flags = ("--metrics", ",".join(ncu_collection.metrics(capability))) if capability else _ALL_METRICS
    with scratch.folder() as private:
        report = _report(line, metric_flags, command, patience_s, export, private, notify)
        return _pages(report, command, export, notify)


def _parsed(path: Path) -> Trace:
    trace = formats.parse(path)
    assert isinstance(trace, Trace)
    return trace


def _announcement(wanted: ncu_launches.Filter, traced: Traced) -> str:
    kernels = first_few(wanted.names, _MAX_NAMES_LISTED)
    launches = "1 launch" if len(wanted.launches) == 1 else f"{len(wanted.launches)} launches"
    text = f"Running the command again under ncu, until it has profiled {launches} of {kernels}."
    return text + " If it is a server, send it the same requests again." if traced.ended.finished_by else text


def _patience_s(trace: Trace, wanted: ncu_launches.Filter, traced: Traced) -> float:
    """Returns how long ncu may make no progress. A program that exited by itself has no such limit."""
    if not traced.ended.finished_by:
        return math.inf
    longest_s = float((trace.launches.end - trace.launches.start)[wanted.launches].max()) / 1e9
    return _BASE_PATIENCE_S + _PATIENCE_PER_TRACED_S * traced.ended.seconds + _PATIENCE_PER_KERNEL_S * longest_s


def _report(
    ncu: Sequence[str],
    metric_flags: Sequence[str],
    command: Sequence[str],
    patience_s: float,
    export: Path,
    private: Path,
    notify: Callable[[str], None],
) -> Path:
    """Runs ncu, and returns its report, which is in `private`. Its log is put beside the export."""
    report = private / export.with_suffix(".ncu-rep").name
    log = report.with_suffix(".log")
    log.touch()

    def has_stalled(seconds: float) -> bool:
        return min(seconds, time.time() - log.stat().st_mtime) > patience_s

    files = ["--log-file", str(log).replace("%", "%%"), "--export", str(report).replace("%", "%%")]
    line = [*ncu, *metric_flags, *files, *command]
    # There is nothing to finish, since ncu extends its report after each launch.
    ended = processes.run(line, None, should_stop=has_stalled, finish=lambda process: None)
    log_text = redact(log.read_text(errors="replace"), secret_values(command, os.environ))
    export.with_suffix(".log").write_text(log_text)
    if ended.finished_by == "time limit":
        notify(f"Stopped ncu, which profiled no launch for {patience_s:.0f} s.")
    if written := next((path for suffix in ncu_report.SUFFIXES if (path := report.with_suffix(suffix)).exists()), None):
        return written
    if ended.finished_by:
        raise KperfError("ncu was stopped before it had saved a launch.")
    if "ERR_NVGPUCTRPERM" in log_text:
        raise KperfError(PERMISSION)
    if "Failed to find metric" in log_text and metric_flags != _ALL_METRICS:
        notify("This ncu lacks a metric for this GPU, so it runs again with --set full, which is slower.")
        return _report(ncu, _ALL_METRICS, command, patience_s, export, private, notify)
    output = log_text.strip()[-_MAX_ERROR_LENGTH:] or "see its message above."
    raise KperfError(f"ncu ended with status {ended.status}: {output}")


def _pages(report: Path, command: Sequence[str], export: Path, notify: Callable[[str], None]) -> list[Path]:
    """Writes the report's pages beside the export, the raw page first, and the report too if it holds no secret."""
    secrets = secret_values(command, os.environ)
    if secret_values(command) or _holds_any(report, secrets):
        notify("ncu's own report is not kept, since it may hold a secret.")
    else:
        report = Path(shutil.move(report, export.with_name(report.name)))
    with ThreadPoolExecutor() as pool:
        source_page = pool.submit(ncu_report.source_page, report)
        texts = {".ncu-raw.csv": "".join(ncu_report.raw_page(report).lines)}
    if source_text := source_page.result():
        texts[".ncu-source.csv"] = source_text
    else:
        notify("No profiled kernel has line information. To name source lines, compile your own with nvcc -lineinfo.")
    for suffix, text in texts.items():
        export.with_suffix(suffix).write_text(redact(text, secrets), encoding="utf-8")
    return [export.with_suffix(suffix) for suffix in texts]


def _holds_any(report: Path, secrets: Collection[str]) -> bool:
    """Returns whether a secret may be in the report, which records each process's command line."""
    if not secrets:
        return False
    data = report.read_bytes()
    is_compressed = report.suffix == ".ncu-repz"
    return is_compressed or any(os.fsencode(secret) in data for secret in secrets)
