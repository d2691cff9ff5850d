"""One check-and-time of a solution by `kperf bench`, beside KernelBench's own harness. It needs a GPU.

python benchmarks/kernelbench.py BACKEND PROBLEM SOLUTION [PROBLEM SOLUTION …]

BACKEND is `cuda` or `triton`, and the package `kernelbench` must be importable. Both get a new process and an empty
build cache, and both time the reference too. The harness has the trial counts of its `scripts/run_and_check.py`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HARNESS = """
import pathlib, sys, time
from kernelbench.eval import eval_kernel_against_ref
began = time.perf_counter()
sources = [pathlib.Path(path).read_text() for path in sys.argv[2:]]
result = eval_kernel_against_ref(
    *sources, num_correct_trials=5, num_perf_trials=100, measure_performance=True, backend=sys.argv[1]
)
print(result.correctness, time.perf_counter() - began)
"""
CACHES = ("XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")


def timed(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(CACHES, folder)
        began = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        )
        return ended, time.perf_counter() - began


def main(backend, *paths):
    print(
        "| Problem | Harness s | Without its imports | kperf s | Times as fast | Both pass |\n|---|--:|--:|--:|--:|---|"
    )
    for problem, solution in zip(paths[::2], paths[1::2], strict=True):
        problem, solution = Path(problem).resolve(), Path(solution).resolve()
        ours, our_s = timed("-m", "kperf", "bench", problem, "--solution", solution)
        theirs, their_s = timed("-c", HARNESS, backend, problem, solution)
        is_correct, evaluation_s = theirs.stdout.split()[-2:]
        both_pass = is_correct == "True" and ours.returncode == 0
        figures = f"{their_s:.1f} | {float(evaluation_s):.1f} | {our_s:.1f} | {their_s / our_s:.1f}"
        print(f"| {problem.stem} | {figures} | {'yes' if both_pass else 'no'} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
