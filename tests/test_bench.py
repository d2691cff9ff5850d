"""`kperf bench`, for real on CPU PyTorch. A trace's calls are tested on hand-built events."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import kperf
from kperf.gpu.bench import timing_analysis
from kperf.runner.bench import bench_sweeps
from tests.support import ROOT, write

FAULTY = ROOT / "tests/fixtures/faulty_benchmarks.py"
HEAD = "import os, time, torch, kperf\n"
SLEEPS = """
@kperf.benchmark(workloads={"short": {"ms": 1}, "long": {"ms": 5}}, dtype=["bf16", torch.float32], reference="slow")
def nap(ms, dtype):
    x = torch.randn(4, dtype=dtype)
    return {"slow": lambda: time.sleep(3 * ms / 1e3) or x + 1, "quick": lambda: time.sleep(ms / 1e3) or x + 1}
"""


def benchmark(text, name="mine.py"):
    return write(Path(name).absolute(), HEAD + text)


def test_a_file_becomes_the_implementations_page_and_says_that_it_ran_on_the_cpu(cli):
    result = cli("bench", benchmark(SLEEPS), "-k", "long", "-k", "short bf16", "--repeat", 2, "--format", "json")
    rows = json.loads(result.stdout)
    assert [(row["run"], row["workload"], row["dtype"], row["subject"]) for row in rows] == [
        (run, *workload, "quick")
        for run in ("mine-1", "mine-2")
        for workload in (("short", "bf16"), ("long", "bf16"), ("long", "fp32"))
    ]
    assert all(row["time_us"] >= 5000 and row["best_other_us"] >= 15000 for row in rows if row["workload"] == "long")
    assert "nothing ran on a GPU, so the time is wall time" in result.stderr
    assert cli.value("SELECT count(floor_us) FROM kernels") == 0
    assert cli.value("SELECT min(value) FROM record_keys WHERE key = 'torch_version'") == torch.__version__
    assert len(cli.rows("compare", "--base", "mine-1", "--new", "mine-2")) == 6


def test_each_fault_costs_its_own_row_and_is_never_ranked(cli):
    errors = cli("bench", FAULTY, "--timeout", 5, code=1).stderr
    rows = cli.sql("SELECT label, workload, impl, correct FROM kernels")
    assert {(row["label"], row["impl"]) for row in rows if not row["correct"]} == {
        *(("results", each) for each in ("one-value-off", "writes-nothing", "cached", "overwrites", "accumulates")),
        *(("seeded", "cached"), ("in_place", "one-value-off")),
    }
    assert [(row["workload"], row["impl"]) for row in rows if row["label"] == "failures"] == [
        (workload, impl) for workload in ("n=8", "n=16") for impl in ("right", "torch")
    ]
    for text in (
        "overwrites on results n=65536 is wrong: it overwrites an input",
        "cached on results n=65536 is wrong: once the inputs have changed",
        "raises on failures n=8 has no time: IndexError at line",
        "crashes on failures n=8 has no time: its process was killed by SIGSEGV",
        "hangs on failures n=8 has no time: it hung for 5 s",
    ):
        assert text in errors
        assert text in cli("runs", "--warnings").stdout
    assert {row["best_other"] for row in cli.rows("impls")} <= {"torch", "into-its-buffer", "from-derived-input"}


def test_ctrl_c_keeps_what_is_finished_and_leaves_no_process(cli):
    text = """
@kperf.benchmark(n=[1, 2])
def waits(n):
    if n == 2:
        open("pid", "w").write(str(os.getpid()))
        time.sleep(1000)
    x = torch.randn(4)
    return {"mine": lambda: x + x, "torch": lambda: 2 * x}
"""
    process = cli.process("bench", benchmark(text))
    while not (Path("pid").exists() and Path("pid").read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "interrupted, with 1 workload left" in process.communicate()[1]
    assert process.returncode == 130
    assert [row["workload"] for row in cli.rows("impls")] == ["n=1"]
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "no function with @kperf.benchmark"),
        ("import absent", [], "ModuleNotFoundError at line 2: No module named 'absent'"),
        (SLEEPS, ["-k", "other"], "-k other selects no workload"),
    ],
)
def test_a_file_that_cannot_run_is_refused(cli, text, options, message):
    assert message in cli.refuses("bench", benchmark(text), *options)


def test_a_gpus_rows_get_floors_launches_and_a_word_on_clocks(cli):
    sweep = bench_sweeps.Sweep(bench_sweeps.BenchOptions("f.py"), [{}], 1)
    rows = [
        {"label": "norm", "workload": "w", "shape": "op=rms_norm rows=8192 N=4096 dtype=bf16", "impl": impl}
        | timing_analysis.summarize(
            [timing_analysis.Call(us, [launch(1, 0, us, grid=[8192, 1, 1], block=[128, 1, 1])], False, mhz)] * 7
        )
        | {"correct": True, "max_error": 0, "subject": "mine", "unchecked": None}
        for impl, us, mhz in (("mine", 40, 1980), ("torch", 80, 1400))
    ]
    sweep.take({"rows": rows, "versions": {}, "gpu": {"name": "NVIDIA H200", "sms": 132, "capability": "9.0"}})
    assert (
        "clock fell from 1,980 to 1,400 MHz, in 1 row"
        in cli("ingest", bench_sweeps.write(sweep, Path("f"))["mine"]).stderr
    )
    [row] = cli.rows("impls")
    assert (row["ratio"], row["bound"], round(row["sol_pct"])) == (2, "memory", 75)
    assert cli.value("SELECT min(blocks) FROM kernels") == 8192


def launch(correlation, start, end, name="k", stream=7, category="kernel", **more):
    arguments = {"correlation": correlation, "stream": stream, **more}
    return {"cat": category, "name": name, "ts": start, "dur": end - start, "args": arguments}


@pytest.mark.parametrize(
    ("inside", "time_us", "is_left_running"),
    [
        ([launch(4, 110, 120), launch(5, 125, 130, category="gpu_memset")], 15, False),
        (
            [
                launch(4, 110, 130),
                launch(5, 120, 140, stream=8),
                launch(6, 0, 1, "cudaStreamWaitEvent", category="cuda_runtime"),
            ],
            30,
            False,
        ),
        ([launch(4, 110, 210, stream=8)], 100, True),
        ([launch(4, 50, 60, stream=8)], 10, True),
    ],
)
def test_a_calls_time_is_that_in_which_any_of_its_launches_runs(inside, time_us, is_left_running):
    mark = "heaviside_kernel<short>"
    around = [
        launch(1, -50, 0, "flush"),
        launch(2, 0, 100, "spin_kernel"),
        launch(3, 100, 101, mark),
        launch(9, 150, 151, mark),
    ]
    recording = timing_analysis.Recording(inside + around, ["mine"], {"mine": 198_000})
    [call] = timing_analysis.calls_by_implementation(recording)["mine"]
    assert (call.time_us, call.is_left_running, call.clock_mhz) == (time_us, is_left_running, 1980)


@pytest.mark.parametrize(("own_thread", "next_thread", "is_left_running"), [(2, 1, False), (1, 2, True)])
def test_another_thread_may_launch_during_a_call_as_autograd_does_but_not_after_it(
    own_thread, next_thread, is_left_running
):
    kernels = {1: "heaviside_kernel<short>", 2: "own", 3: "heaviside_kernel<short>", 4: "next"}
    threads = {1: 1, 2: own_thread, 3: 1, 4: next_thread}
    events = [launch(number, 10 * number, 10 * number + 5, name) for number, name in kernels.items()]
    events += [
        launch(number, 0, 1, "cudaLaunchKernel", category="cuda_runtime") | {"tid": threads[number]}
        for number in kernels
    ]
    [call] = timing_analysis.calls_by_implementation(timing_analysis.Recording(events, ["mine"], {"mine": 1}))["mine"]
    assert call.is_left_running == is_left_running


def test_the_python_api_returns_the_workloads_and_the_problems(cli):
    wrong = SLEEPS.replace("time.sleep(ms / 1e3) or x + 1", "x + 2")
    workloads = kperf.Database(cli.db).bench(benchmark(wrong), select="short bf16", run="api", tags="t")
    assert workloads[["run", "workload", "correct"]].values.tolist() == [["api", "short", False]]
    [problem] = workloads.attrs["problems"]
    assert "quick" in problem
    assert cli.value("SELECT tags FROM runs") == "t"
