"""`kperf bench` against ncu with its cache flush, and beside Triton's `do_bench`. It needs a GPU, Triton and ncu.

python benchmarks/timer.py
"""

import csv
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import kperf
from kperf.gpu.bench import declarations

NCU_CALLS = 5


@kperf.benchmark(op="elementwise n={n} inputs=2 dtype=fp32", n=[2**k for k in (0, 18, 20, 22, 24, 26, 28)])
def add(n):
    x, y = torch.randn(2, n, device="cuda")
    return {"mine": lambda: x + y, "torch": lambda: torch.add(y, x)}


@kperf.benchmark(op="softmax", rows=[64, 2048, 32768], N=4096, dtype="bf16")
def softmax(rows, N, dtype):
    x = torch.randn(rows, N, dtype=dtype, device="cuda")
    return {"mine": lambda: x.softmax(-1), "torch": lambda: torch.softmax(x, 1)}


@kperf.benchmark(op="gemm", M=[16, 512, 4096, 16384], N=4096, K=4096, dtype="bf16")
def gemm(M, N, K, dtype):
    x, w = torch.randn(M, K, dtype=dtype, device="cuda"), torch.randn(N, K, dtype=dtype, device="cuda")
    return {"mine": lambda: x @ w.T, "torch": lambda: torch.nn.functional.linear(x, w)}


def under_ncu():
    """Each workload's calls stand in an NVTX range of their own."""
    for number, workload in enumerate(declarations.DECLARED):
        call = workload.build(print, ())["mine"]
        call()
        torch.cuda.profiler.start()
        with torch.cuda.nvtx.range(f"workload-{number}-"):
            for _ in range(NCU_CALLS):
                call()
        torch.cuda.profiler.stop()


def with_do_bench():
    from triton.testing import do_bench

    for workload in declarations.DECLARED:
        print(1e3 * [do_bench(call, return_mode="median") for call in workload.build(print, ()).values()][0])  # noqa: RUF015


def ncu_times():
    line = ["ncu", "--clock-control", "none", "--cache-control", "all", "--profile-from-start", "off", "--nvtx"]
    line += ["--metrics", "gpu__time_duration.sum", "--print-units", "base", "--csv", sys.executable, __file__, "ncu"]
    text = subprocess.check_output(line, text=True)
    rows = list(csv.DictReader(io.StringIO(text[text.index('"ID"') :])))
    for number in range(len(declarations.DECLARED)):
        own = [float(row["Metric Value"].replace(",", "")) / 1e3 for row in rows if f"workload-{number}-" in str(row)]
        launches = len(own) // NCU_CALLS
        yield statistics.median(sum(own[call * launches : (call + 1) * launches]) for call in range(NCU_CALLS))


def timed(*arguments):
    began = time.perf_counter()
    return subprocess.check_output([sys.executable, *arguments], text=True), time.perf_counter() - began


def main():
    theirs, their_s = timed(__file__, "do_bench")
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder) / "kperf.db"
        our_s = min(timed("-m", "kperf", "bench", __file__, "--db", database, "--run", run)[1] for run in "ab")
        rows = kperf.Database(database).sql("SELECT * FROM kernels WHERE impl = 'mine' ORDER BY id")
    first, second = (rows[rows["run"] == run] for run in "ab")
    print(
        "| Kernel | ncu µs | kperf µs | Off by | Second run | `do_bench` µs | Off by |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for row, again, peer, true in zip(
        first.itertuples(), second["time_us"], map(float, theirs.split()), ncu_times(), strict=True
    ):
        off = [f"{us:,.2f} | {100 * (us / true - 1):+.1f} %" for us in (row.time_us, peer)]
        repeated = f"{100 * (again / row.time_us - 1):+.1f} %"
        print(f"| {row.label} {row.workload} | {true:,.2f} | {off[0]} | {repeated} | {off[1]} |")
    print(f"\nThe whole command takes {our_s:.1f} s with kperf, and {their_s:.1f} s with do_bench.")


if __name__ == "__main__":
    {"ncu": under_ncu, "do_bench": with_do_bench}.get(sys.argv[-1], main)()
