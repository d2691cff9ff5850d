"""`kperf bench --counters`. The benchmark process's rows are given, and a script plays ncu with the demo's pages."""

import json
from pathlib import Path

import pytest

from kperf.gpu.bench import timing_analysis
from kperf.gpu.bench.problems import solutions
from kperf.records.counters import SourceLine
from kperf.runner import processes
from kperf.runner.bench import bench_sweeps, counters
from tests.support import write
from tests.test_bench import launch
from tests.test_profile import install_profilers

WORKLOAD = {"label": "sums", "workload": "", "shape": "op=reduce rows=262144 N=256 dtype=fp32"}
GPU = {"name": "NVIDIA H200", "sms": 132, "capability": "9.0"}


def row(impl, kernel, time_us):
    call = timing_analysis.Call(time_us, [launch(1, 0, time_us, kernel, grid=[1024, 1, 1], block=[256, 1, 1])])
    checked = {"correct": True, "max_error": 0, "subject": "mine", "unchecked": None}
    return WORKLOAD | {"impl": impl} | timing_analysis.summarize([call] * 7) | checked


@pytest.fixture
def measured(tmp_path, monkeypatch):
    rows = [row("mine", "row_sum(float const*, float*, int)", 270), row("torch", "reduce_kernel()", 70)]

    def run(sweep, log, on_progress, meanwhile):
        sweep.take({"workloads": [WORKLOAD]})
        sweep.take({"rows": rows, "versions": {}, "gpu": GPU})
        sweep.take({"done": 0})

    monkeypatch.setattr(bench_sweeps, "run", run)
    run_process = processes.run  # it would copy ncu's output to stderr, which is no file under Click's runner
    monkeypatch.setattr(
        processes, "run", lambda command, log, **options: run_process(command, tmp_path / "log", **options)
    )
    install_profilers(tmp_path, monkeypatch)
    write(tmp_path / "sums.py", "import kperf\n")
    return rows


def test_the_summary_has_the_cause_the_line_and_the_gain_of_the_subject(cli, measured):
    summary = json.loads(cli("bench", "sums.py", "--counters", "--format", "summary").stdout)
    [item] = summary["items"]
    assert (item["remedy"], item["site"].partition(":")[0]) == ("coalesce", "kernels.cu")
    assert item["gain_low_us"] < item["gain_us"] <= item["gain_high_us"] <= item["time_us"] - item["floor_us"]
    assert "--kernel-name regex:^(row_sum)$ " in Path("ncu-flags").read_text()
    assert not any("--counters" in command for command in summary["next"])


def test_the_text_has_them_too(cli, measured, snapshot):
    assert cli("bench", "sums.py", "--counters").stdout.partition("mine on sums")[2] == snapshot


def test_a_launch_of_another_size_gives_no_counters_and_a_warning(cli, measured):
    measured[0]["launch"]["blocks"] = 7
    summary = json.loads(cli("bench", "sums.py", "--counters", "--format", "summary").stdout)
    assert "cause" not in summary["items"][0]
    assert summary["warnings"] == ["ncu saw no launch like that of `row_sum` in sums."]


def test_a_line_of_inline_cuda_is_named_in_the_solutions_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    solutions.write(
        {"cuda.cu": "#include <cuda.h>\nvoid a() {\ny = x;\n}\nvoid b() {\ny = x;\n}"}, solutions.builds_folder()
    )
    write(tmp_path / "mine.py", 'import torch\n\nSOURCE = """\nvoid a() {\n  y = x;\n}\nvoid b() {\n  y = x;\n}"""')
    line = SourceLine(str(solutions.builds_folder() / "cuda.cu"), 6, "y = x;", 100)
    assert counters._in_users_file(line, ["mine.py"]).site == "mine.py:8"
