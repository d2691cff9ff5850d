"""The process that `kperf bench` starts. It reports as it goes, so that a crash or a hang loses only one row."""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from kperf.gpu.bench import loading
from kperf.gpu.bench.checking.tampering import Guard
from kperf.gpu.bench.failures import log_and_describe
from kperf.gpu.bench.measuring import Measurement
from kperf.gpu.bench.workloads import BUILD

_STATUS_BYTES = 1024  # the status is padded to one size, so that a single write replaces it


class Reporter:
    """Appends a line of JSON to the file `events` for each result, and keeps what runs now in the file `doing`."""

    def __init__(self, folder: Path) -> None:
        self.events = (folder / "events").open("a", encoding="utf-8", buffering=1)
        self.status_fd = os.open(folder / "doing", os.O_WRONLY | os.O_CREAT)
        self.workload = -1
        self.impl = BUILD
        self.announcements = 0

    def report(self, **event: Any) -> None:
        print(json.dumps(event), file=self.events)

    def announce(self, impl: str) -> None:
        self.impl = impl
        self.announcements += 1
        status = json.dumps([self.workload, impl, self.announcements])
        os.pwrite(self.status_fd, status.encode().ljust(_STATUS_BYTES), 0)


def _machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "hip": torch.version.hip}
    for package in ("torch", "triton", "cupy", "tilelang"):
        versions[package] = getattr(sys.modules.get(package), "__version__", None)
    machine: dict[str, Any] = {
        "versions": {f"{name}_version": str(version) for name, version in versions.items() if version}
    }
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(None)
        machine["gpu"] = {
            "name": gpu.name,
            "sms": gpu.multi_processor_count,
            "capability": f"{gpu.major}.{gpu.minor}",
            "memory_bytes": gpu.total_memory,
            "l2_bytes": gpu.L2_cache_size,
        }
    return machine


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan").read_text())
    reporter = Reporter(folder)
    guard = Guard()
    try:
        workloads = loading.selected_workloads(plan)
        reporter.report(workloads=[workload.described() for workload in workloads])
    except Exception as error:
        reporter.report(refused=log_and_describe(error))
        return
    for index in range(plan["first"], len(workloads)):
        reporter.workload = index
        failed = [impl for failed_index, impl in plan["failed"] if failed_index == index]
        while BUILD not in failed:
            try:
                measurement = Measurement(workloads[index], plan, failed, reporter.announce, guard)
                reporter.report(rows=list(measurement.rows()), **_machine())
                break
            except Exception as error:
                guard.undo()  # or the next implementation would be blamed
                reporter.report(failed=[index, reporter.impl], problem=log_and_describe(error))
                failed.append(reporter.impl)
                if not _is_gpu_usable():
                    return
        reporter.report(done=index)


def _is_gpu_usable() -> bool:
    """Returns False after a sticky error, such as an illegal address, from which only a new process recovers."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # a thread that an implementation left behind must not keep the process alive
