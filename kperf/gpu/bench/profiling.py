"""The process that `kperf bench --counters` runs under ncu. It calls one implementation once on each workload."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from kperf.gpu.bench import loading
from kperf.gpu.bench.checking.draws import seed
from kperf.gpu.bench.checking.state import State


def main(plan: dict[str, Any]) -> None:
    name = plan["profiled"]
    for index, workload in enumerate(loading.selected_workloads(plan)):
        if index not in plan["profiled_workloads"]:
            continue
        seed(0)
        call = workload.build(lambda name: None, plan["skipped"])[name]
        state = State({name: call}, name)
        call()  # compiles and autotunes
        state.restore(state.changed(name))
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
    sys.stdout.flush()
    os._exit(0)
