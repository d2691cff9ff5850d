"""Runs a command under nsys, and exports what was captured."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from kperf.errors import KperfError
from kperf.ingest.nsys import rep_file
from kperf.redaction import secret_values
from kperf.runner import processes, rounds, scratch
from kperf.runner.processes import Ended
from kperf.runner.profile import nsys_export
from kperf.runner.rounds import Arm, Starter

# Tracing graph nodes shows kernels instead of opaque graph launches. CPU sampling slows the host and needs privileges.
_FLAGS = ("--trace=cuda,nvtx", "--cuda-graph-trace=node", "--sample=none", "--cpuctxsw=none")
_DISCARD = "--discard-environment"  # the environment may hold tokens
_API_RANGE = ("--capture-range=cudaProfilerApi", "--capture-range-end=stop")
_MAX_ERROR_LENGTH = 600


def find(given: str | None) -> str:
    if path := shutil.which(given or "nsys"):
        return path
    problem = f"{given} is not a program" if given else "nsys is not on the PATH"
    raise KperfError(
        f"{problem}; put it there or name it with --nsys PATH, "
        "or use kperf.capture() in the program, which needs no nsys"
    )


@cache
def _supports(nsys: str, flag: str) -> bool:
    """Returns whether this version of nsys has the flag."""
    return flag in subprocess.run([nsys, "profile", "--help"], capture_output=True, text=True, check=False).stdout


def _temporary_files_in(folder: Path) -> dict[str, str]:
    """Returns the variables that move nsys's own temporary files, which hold the environment and survive a kill."""
    return dict.fromkeys(("TMPDIR", "NSYS_TMPDIR"), str(folder))


def sampling_flags(nsys: str) -> list[str]:
    """Returns the flags that sample GPU metrics, or none if sampling is not permitted.

    It tests that on an empty program, so that the user's program runs only once.
    """
    devices = "--gpu-metrics-devices" if _supports(nsys, "--gpu-metrics-devices") else "--gpu-metrics-device"
    flags = [
        f"{devices}={'cuda-visible' if _supports(nsys, 'cuda-visible') else 'all'}",
        "--gpu-metrics-frequency=20000",
    ]
    with scratch.folder() as private:
        command = [nsys, "profile", "--trace=none", "--sample=none", "--cpuctxsw=none", *flags]
        command += ["--output", f"{private}/trial".replace("%", "%%"), sys.executable, "-c", ""]
        variables = os.environ | _temporary_files_in(private)
        return [] if subprocess.run(command, capture_output=True, env=variables, check=False).returncode else flags


class Nsys(NamedTuple):
    program: str
    api_range: bool = False
    flags: Sequence[str] = ()

    def trace(self, start: Starter, notify: Callable[[str], None], arm: Arm, out: Path, log: Path) -> Ended:
        """Starts the arm under nsys, and leaves the export in its folder, with the report if that holds no secret."""
        environment = {**os.environ, **arm.environment}
        secrets = secret_values(arm.command, environment)
        # Until an export shows what it holds, a report is kept only if no secret can be in it.
        is_clean = self._discards_environment() and not secrets
        with scratch.folder() as private:
            raw = export_in(private / out.name)
            raw.parent.mkdir()
            try:
                ended = start(self._traced(arm, raw, private), out, log)
                if not ended.problem():
                    rep_file.export(self._report(raw), raw, self.program)
                    has_changed = nsys_export.copy_clean(raw, export_in(out), environment, secrets)
                    is_clean = self._discards_environment() and not has_changed and not secret_values(arm.command)
            finally:
                if is_clean:
                    _keep_reports(private, out)
        if not is_clean:
            held = (
                "a secret or the environment"
                if self._discards_environment()
                else "the environment, which nsys did not discard"
            )
            notify(f"nsys's own report is not kept, since it may hold {held}.")
        return ended

    def _discards_environment(self) -> bool:
        return _supports(self.program, _DISCARD) and f"{_DISCARD}=false" not in self.flags

    def _traced(self, arm: Arm, export: Path, private: Path) -> Arm:
        """Returns the arm under nsys, which writes its report beside `export`."""
        command = [self.program, "profile", *_FLAGS, *(_API_RANGE if self.api_range else ()), *self.flags]
        if self._discards_environment() and not any(flag.startswith(_DISCARD) for flag in self.flags):
            command.append(f"{_DISCARD}=true")
        command += ["--output", str(export.with_suffix("")).replace("%", "%%")]  # nsys expands %p and others
        # The program gets its usual temporary folder back, problem compilers keep their caches.
        tmpdir = arm.environment.get("TMPDIR") or os.environ.get("TMPDIR")
        command += ["env", f"TMPDIR={tmpdir}"] if tmpdir else ["env", "-u", "TMPDIR"]
        variables = {**arm.environment, **_temporary_files_in(private)}
        return arm._replace(command=[*command, *arm.command], environment=variables)

    def _report(self, export: Path) -> Path:
        report = export.with_suffix(".nsys-rep")
        stream = export.with_suffix(".qdstrm")
        if not report.exists() and stream.exists():
            _import_stream(Path(self.program), stream, report)
        if not report.exists():
            hint = "; did the program call cudaProfilerStart?" if self.api_range else ""
            raise KperfError(f"nsys wrote no report{hint}")
        return report

    def repeat(self, arm: Arm, times: int, folder: Path, notify: Callable[[str], None]) -> list[Path]:
        """Traces the arm several times and returns the exports. The output goes to stderr, and any failure raises."""

        def start(arm: Arm, out: Path, log: Path) -> Ended:
            return processes.run(arm.command, None, arm.environment)

        exports = []
        for trial in rounds.run([arm], times, folder, partial(self.trace, start, cache(notify)), notify):
            if problem := trial.ended.problem():
                raise KperfError(f"`{arm.described()}` {problem}; nothing was ingested")
            exports.append(export_in(trial.out))
        return exports


def export_in(out: Path) -> Path:
    return out / f"{out.name}.sqlite"


def _keep_reports(private: Path, out: Path) -> None:
    for suffix in (".nsys-rep", ".qdstrm"):
        if (path := export_in(private / out.name).with_suffix(suffix)).exists():
            shutil.move(path, out / path.name)


def _import_stream(nsys: Path, stream: Path, report: Path) -> None:
    """Converts a .qdstrm file to a report. The nsys that ships with Nsight Compute leaves that step to its caller."""
    beside = sorted(nsys.resolve().parents[1].glob("*/QdstrmImporter"))
    failures = []
    for importer in filter(None, (shutil.which("QdstrmImporter"), *beside)):
        command = [str(importer), "--input-file", str(stream), "--output-file", str(report)]
        completed = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if report.exists():
            stream.unlink()
            return
        failures.append((completed.stderr + completed.stdout).strip()[-_MAX_ERROR_LENGTH:])
    failure = "; ".join(failures) or "there is none on the PATH or beside nsys"
    raise KperfError(
        f"this nsys wrote only a .qdstrm file, which needs QdstrmImporter: {failure}\n"
        "Put one that works on the PATH: Nsight Systems and conda-forge's nsight-compute have it."
    )
