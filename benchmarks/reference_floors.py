"""Gives a floor to each KernelBench problem in a folder, and checks the floors against measured times.

    python benchmarks/reference_floors.py KernelBench/level1 KernelBench/level2 --times baseline_time_torch.json

The problems run on fake tensors, so they need neither a GPU nor its memory. One that gets no floor there runs again on
the CPU. A file of times has KernelBench's form: {"level1": {"1_name.py": {"min": milliseconds}}}.
"""

import argparse
import contextlib
import json
import runpy
import time
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from kperf.gpu.bench.reference_work import work_of
from kperf.records.runs import Row
from kperf.roofline import floors, hardware


def problem_work(path: Path, device: str) -> dict[str, Any]:
    with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True), torch.device(device):
        if "no_floor" not in (work := forward_work(path)):
            return work
    return forward_work(path) | {"real_tensors": True}


def forward_work(path: Path) -> dict[str, Any]:
    problem = runpy.run_path(str(path))
    with torch.no_grad():
        model = problem["Model"](*problem["get_init_inputs"]())
        inputs = problem["get_inputs"]()
        start = time.perf_counter()
        work = work_of(lambda: model(*inputs))
    return work | {"seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu", help="of the fake tensors; cuda needs a CUDA build of PyTorch")
    parser.add_argument("--hardware", default="h100")
    parser.add_argument("--times", type=Path, action="append", default=[])
    arguments = parser.parse_args()
    profile = hardware.Catalog().require(arguments.hardware)
    tables = [json.loads(path.read_text()) for path in arguments.times]
    rows = []
    for path in (path for folder in arguments.folders for path in sorted(folder.glob("*.py"))):
        row: dict[str, Any] = {"problem": f"{path.parent.name}/{path.name}"}
        try:
            row |= problem_work(path, arguments.device)
        except Exception as error:
            row["no_floor"] = f"it does not run: {error!r:.200}"
        if "no_floor" not in row:
            work = {key: value for key, value in row.items() if key in Row._fields}
            row["floor_us"] = floors.floor(Row(time_us=1e12, **work), profile).floor_us
        measured = [table.get(path.parent.name, {}).get(path.name) for table in tables]
        if times_ms := [entry["min"] for entry in measured if entry]:
            row["time_us"] = 1e3 * min(times_ms)
        print(json.dumps(row), flush=True)
        rows.append(row)
    with_floor = [row for row in rows if "floor_us" in row]
    timed = [row for row in with_floor if "time_us" in row]
    beaten = [row["problem"] for row in timed if row["time_us"] < row["floor_us"]]
    print(f"{len(with_floor)} of {len(rows)} have a floor, {sum('assumption' in row for row in rows)} as an estimate")
    print(f"{len(beaten)} of {len(timed)} measured times beat their floor", *beaten, sep="\n")


if __name__ == "__main__":
    main()
