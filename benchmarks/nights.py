"""Makes up the nights of a kernel library.

They have the size of a real one: 1,140 test cases of 190 ops, with three implementations each, in 3.7 MB of JUnit XML.
"""

import json
import random
import shutil
from datetime import date, timedelta

from harness import KPERF, run

OPS = 190
WORKLOADS = 6
IMPLS = ("library", "torch", "torch-compile")
PACKAGES = 224
NIGHTS_PER_INGEST = 20  # so that the files of a whole year need not be on the disk at once


def properties(impl, time_ms, size):
    times = {"device_busy": 1, "latency": 1.02, "gap": 0.02, "device_busy_p10": 0.99, "device_busy_p90": 1.01}
    metrics = {f"{name}_ms": f"{time_ms * factor:.7f}" for name, factor in times.items()}
    metrics |= {"n_samples": 200, "n_kernels": 1, "timing": "cupti", "flops": 2 * size, "bytes": size}
    metrics |= {"tflops": f"{2 * size / time_ms / 1e9:g}", "bandwidth_tbs": f"{size / time_ms / 1e9:g}"}
    return {f"{impl}_{name}": value for name, value in (metrics | {"dtype": "float16"}).items()}


def case(name, values):
    listed = "".join(f'<property name="{key}" value="{value}" />' for key, value in values.items())
    return f'<testcase classname="benchmarks.ops" name="{name}"><properties>{listed}</properties></testcase>'


def write_night(parent, number):
    """Each time has 0.5 % of noise from night to night."""
    noise = random.Random(number)
    benchmarks = []
    tests = []
    for op in range(OPS):
        about = {"op": f"Kernel{op}FwdOp", "op_module": f"library.ops.family{op % 12}"}
        for workload in range(WORKLOADS):
            size = (op + 10) << (18 + workload)
            values = dict(about)
            for slowdown, impl in enumerate(IMPLS, 2):
                time_ms = slowdown * size / 4.5e9 * noise.gauss(1, 0.005)
                values |= properties(impl, time_ms, size)
            values |= {"baseline_tag": impl} | properties("baseline", time_ms, size)
            benchmarks.append(case(f"test_kernel{op}_bench[llama-8b-shape{workload}-float16]", values))
            tests.append(case(f"test_kernel{op}[{workload}]", about))
    folder = parent / f"night{number}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, cases in (("bench_results.xml", benchmarks), ("test_results.xml", tests)):
        (folder / name).write_text(f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>")
    meta = {"commit": f"{noise.getrandbits(160):040x}", "date": str(date(2026, 1, 1) + timedelta(number))}
    meta |= {"gpu": "NVIDIA H200", "packages": {f"package-{n}": "1.0.0" for n in range(PACKAGES)}}
    (folder / "meta.json").write_text(json.dumps(meta))
    return folder


def build(database, inputs, nights):
    """An interrupted build leaves no database, so a database that exists is whole."""
    unfinished = database.with_suffix(".unfinished")
    unfinished.unlink(missing_ok=True)
    for first in range(0, nights, NIGHTS_PER_INGEST):
        for number in range(first, min(first + NIGHTS_PER_INGEST, nights)):
            write_night(inputs, number)
        run([*KPERF, "ingest", inputs, "--db", unfinished])
        shutil.rmtree(inputs)
    unfinished.rename(database)
