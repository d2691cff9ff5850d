"""`kperf bench` on problems and their solutions, for real on CPU PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import kperf
from kperf.gpu.bench import failures
from kperf.gpu.bench.problems import backend_flags, catalog, definition_workloads
from kperf.queries.frames import records
from kperf.runner.bench import bench_sweeps
from tests.support import write

PROBLEM = """
import time
import torch
from torch import nn

rows, width = 4, 2 * 8

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, x):
        assert torch.get_float32_matmul_precision() == "highest"
        time.sleep(0.004)
        return self.linear(x).relu()

def get_inputs():
    return [torch.randn(rows, width)]

def get_init_inputs():
    return [width]
"""
SOLUTION = """
class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(width, width))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, x):
        return (x @ self.weight.T).relu()
"""


@pytest.fixture(autouse=True)
def _own_build_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(Path(name), text if isinstance(text, str) else json.dumps(text))


DEFINITION = {
    "name": "scale",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 4},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "order": {"shape": ["rows"], "dtype": "int64"},
        "bias": {"shape": ["width"], "dtype": "float32"},
        "factor": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "y": {"shape": ["rows", "width"], "dtype": "float32"},
        "sums": {"shape": ["rows"], "dtype": "float32"},
    },
    "custom_inputs_entrypoint": "make",
    "reference": """
import torch
def make(sizes, device):
    return {"order": torch.randperm(sizes["rows"], device=device)}
def run(x, order, bias, factor):
    assert factor == 0.5 and x.shape[1] == 8
    y = x[order] * factor + bias
    return {"sums": y.square().sum(1), "y": y}
""",
}
INPUTS = {
    "x": {"type": "random"},
    "order": {"type": "custom"},
    "bias": {"type": "safetensors", "path": "blob/bias.safetensors", "tensor_key": "b"},
    "factor": {"type": "scalar", "value": 0.5},
}
INTO_BUFFERS = """
def run(x, order, bias, factor, y, sums):
    y.copy_(x[order] * factor + bias)
    sums.copy_(y.square().sum(1))
"""


def solution_json(name, sources, **spec):
    listed = [{"path": path, "content": text} for path, text in sources.items()]
    return {"name": name, "definition": "scale", "spec": {"entry_point": "main.py::run", **spec}, "sources": listed}


def summary_of(cli, *words, code=0):
    return json.loads(cli("bench", *words, "--format", "summary", code=code).stdout)


def test_each_solution_has_its_own_result_and_failures_name_their_line(cli, monkeypatch):
    solutions = {
        "right": "torch.set_float32_matmul_precision('high')\n" + SOLUTION,
        "wrong": SOLUTION.replace(".relu()", ""),
        "raises": SOLUTION.replace(".relu()", ".rleu()"),
        "syntax": SOLUTION.replace("forward(self, x):", "forward(self, x)"),
        "lacks": "import absent_package\n",
        "unnamed": SOLUTION.replace("ModelNew", "ModelNow"),
        "crashes": "import os\nos.kill(os.getpid(), 11)\n",
    }
    files({"1_Linear.py": PROBLEM, **{f"{name}.py": text for name, text in solutions.items()}})
    table = kperf.Database(cli.db).bench("1_Linear.py", solutions=[f"{name}.py" for name in solutions])
    rows = {row["subject"]: row for row in records(table)}
    assert {row["shape"] for row in rows.values()} == {"rows=4 width=16"}
    assert (rows["right"]["ratio_band"], rows["wrong"]["ratio_band"]) == ("ahead", "wrong")
    assert rows["right"]["speedup"] == rows["right"]["reference_us"] / rows["right"]["time_us"]
    assert {name: row["problem"] for name, row in rows.items() if row["ratio_band"] == "failed"} == {
        "raises": "AttributeError at raises.py:9: 'Tensor' object has no attribute 'rleu'",
        "syntax": "it did not build: SyntaxError at syntax.py:8: expected ':'",
        "lacks": "it did not build: ModuleNotFoundError at lacks.py:1: No module named 'absent_package'; install it",
        "unnamed": "it did not build: unnamed.py does not define ModelNew (did you mean 'ModelNow'?)",
        "crashes": "its process was killed by SIGSEGV",
    }
    monkeypatch.chdir("kperf-traces")  # the copies are found from any folder
    history = cli.rows("history", "1_Linear")
    assert [row["outcome"] for row in history] == ["correct", "wrong", *["failed"] * 5]
    assert [Path(row["solution_copy"]).read_text() for row in history] == list(solutions.values())


def test_a_new_best_is_confirmed_in_fresh_processes_and_history_shows_the_search(cli):
    files({"1_Linear.py": PROBLEM})

    def attempt(milliseconds):
        solution = "from helper import MS\n" + SOLUTION.replace("return (x", "time.sleep(MS / 1e3)\n        return (x")
        files({"mine.py": solution, "helper.py": f"MS = {milliseconds}"})
        summary = summary_of(cli, "1_Linear.py", "--solution", "mine.py")
        own, best, workload = summary["items"]
        assert (summary["verdict"], summary["next"]) == ("pass", ["kperf history 1_Linear"])
        assert workload["time_us"] > 1e3 * milliseconds
        return own["verdict"], best["best_attempt"], "fresh processes" in summary["headline"]

    assert attempt(3) == ("first", 1, False)
    assert attempt(0) == ("new best", 2, True)
    assert attempt(3) == ("slower", 2, False)
    history = cli.rows("history", "1_Linear")
    assert [(row["attempt"], row["is_best"]) for row in history] == [(1, False), (2, True), (3, False)]
    assert history[0]["solution_sha256"] == history[2]["solution_sha256"] != history[1]["solution_sha256"]
    assert "The best is attempt 2" in cli("history", "1_Linear").stdout


def test_a_suite_counts_missing_wrong_and_unreadable_problems_as_failed(cli):
    files(
        {
            **{f"level1/{name}.py": PROBLEM for name in ("1_Fast", "2_Slow", "3_Wrong", "10_Unsolved")},
            "level1/4_Broken.py": PROBLEM + "(",
            "level1/other/definition.json": "{",
            "runs/level_1_problem_1_sample_0_kernel.py": SOLUTION,
            "runs/level_2_problem_10_sample_0_kernel.py": SOLUTION,
            "runs/2_Slow.py": SOLUTION.replace("return (x", "time.sleep(0.012)\n        return (x"),
            "runs/3_Wrong_v2.py": SOLUTION.replace(".relu()", ""),
            "runs/4_Broken.py": SOLUTION,
        }
    )
    summary = summary_of(cli, "level1", "--solution", "runs", code=1)
    score = summary["items"][0]
    assert (score["problems"], score["correct"], round(score["fast_1_pct"])) == (6, 2, 17)
    assert summary["headline"].startswith("Correct on 2 of 6 problems (33 %); fast_1 is 17 %")
    problems = "\n".join(item["problem"] for item in summary["items"] if item.get("verdict") == "failed")
    for text in ("SyntaxError at 4_Broken.py:", "other/definition.json:1:", "10_Unsolved has no solution"):
        assert text in problems
    assert "level_2_problem_10_sample_0_kernel.py" in summary["warnings"][0]


def test_a_definition_runs_with_every_kind_of_input_and_the_solutions_that_lie_with_it(cli):
    safetensors = pytest.importorskip("safetensors.torch")
    lines = [{"definition": "scale", "workload": {"axes": {"rows": rows}, "inputs": INPUTS}} for rows in (3, 3, 30)]
    returning = "def run(x, order, bias, factor):\n    y = x[order] * factor + bias\n    return y, y.square().sum(1)"
    files(
        {
            "set/definitions/norm/scale.json": DEFINITION,
            "set/workloads/norm/scale.jsonl": "\n".join(map(json.dumps, lines)),
            "set/solutions/a.json": solution_json("buffers", {"main.py": "from .k import run", "k.py": INTO_BUFFERS}),
            "set/solutions/b.json": solution_json("returns", {"main.py": returning}, destination_passing_style=False),
            "set/solutions/c.json": solution_json("crashes", {"main.py": "import os\nos._exit(3)"}),
            "set/blob/README": "",
        }
    )
    safetensors.save_file({"b": torch.arange(8.0)}, "set/blob/bias.safetensors")
    result = cli("bench", "set/definitions/norm/scale.json", "-k", "rows=3", "--format", "json", code=1)
    assert [
        (row["subject"], row["workload"], row["correct"] or row["problem"]) for row in json.loads(result.stdout)
    ] == [
        *((name, f"rows=3 case={case}", True) for name in ("buffers", "returns") for case in (1, 2)),
        ("crashes", "rows=3 case=1", "its process failed with status 3"),
        ("crashes", "rows=3 case=2", "it was skipped after it failed on rows=3 case=1"),
    ]


@pytest.mark.parametrize(
    ("definition", "workload", "message"),
    [
        (
            {"reference": 3},
            {},
            "definition.json: is not a valid definition: Expected `str`, got `int` - at `$.reference`",
        ),
        ({}, {"axes": {}}, "workload.jsonl:2: the axis 'rows' has no size"),
        ({}, {"axes": {"row": 1}}, "workload.jsonl:2: the definition has no axis 'row' (did you mean 'rows'?)"),
        ({}, {"inputs": {"factor": {"type": "scalar"}}}, "workload.jsonl:2: the scalar input 'factor' has no 'value'"),
        ({}, {"inputs": INPUTS | {"bias": {"type": "zeros"}}}, "Invalid enum value 'zeros' - at `$.inputs.bias.type`"),
        ({}, {"tolerance": {"max_rtol": -1}}, "workload.jsonl:2: is not a valid workload"),
        ({"axes": DEFINITION["axes"] | {"half": {"type": "expr", "expression": "width"}}}, {}, "depends on itself"),
    ],
)
def test_a_bad_definition_is_refused_with_its_line(cli, definition, workload, message):
    good = {"axes": {"rows": 1}, "inputs": INPUTS}
    files(
        {
            "p/definition.json": DEFINITION | definition,
            "p/workload.jsonl": f"{json.dumps(good)}\n{json.dumps(good | workload)}",
        }
    )
    assert message in cli.refuses("bench", "p")


def test_only_a_stated_absolute_tolerance_applies():
    stated = {"tolerance": {"max_atol": 0.5, "max_rtol": 0.1, "required_matched_ratio": 0.9}}
    lines = [json.dumps({"axes": {"rows": 1}} | tolerance) for tolerance in (stated, {})]
    files({"p/definition.json": DEFINITION, "p/workload.jsonl": "\n".join(lines)})
    workloads = definition_workloads.workloads(catalog.find(Path("p"), []).problems[0])
    assert [(case.tolerance, case.absolute_tolerance, case.matched_share) for case in workloads] == [
        (0.1, 0.5, 0.9),
        (0.01, 0, 1),
    ]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cudnn, "benchmark", True),
    ],
)
def test_a_setting_that_a_call_changes_holds_only_in_that_solutions_calls(owner, name, value):
    shared = backend_flags.read()
    flags = backend_flags.OwnFlags(shared)
    flags.call(lambda: setattr(owner, name, value))
    assert backend_flags.read() == shared
    assert [flags.call(lambda: getattr(owner, name)) for _ in range(5)] == [value] * 5
    assert backend_flags.read() == shared


def test_a_compilers_errors_name_the_line_of_the_string_in_the_solution():
    files(
        {
            "mine.py": 'A = """\nint f() {\n  return y;\n}\nint g() {\n  return y;\n}"""',
            "build/cuda.cu": "#include <a>\nint g() {\n  return y;\n}",
        }
    )
    failures.add_user_file(Path("mine.py").absolute(), "mine.py")
    generated = Path("build/cuda.cu").absolute()
    output = f"""Error building extension 'x': [1/3] nvcc -c {generated}
{generated}(3): error: identifier "y" is undefined
/include/list.h:7:2: fatal error: z.h: No such file or directory
ninja: build stopped"""
    assert failures.log_and_describe(RuntimeError(output)) == (
        'mine.py:6: error: identifier "y" is undefined | list.h:7: error: z.h: No such file or directory'
    )


@pytest.mark.skipif(not (shutil.which("ninja") and shutil.which("c++")), reason="it needs ninja and a C++ compiler")
def test_inline_extensions_of_one_name_are_built_apart(cli):
    inline = """
import ctypes
from torch.utils.cpp_extension import load_inline
SOURCE = '''
extern "C" int factor() { return FACTOR; }
'''
library = load_inline("same", SOURCE, no_implicit_headers=True, is_python_module=False, verbose=True)
factor = ctypes.CDLL(library).factor()
"""
    solution = inline + SOLUTION.replace(".relu()", ".relu() * factor")
    factors = {"one.py": "1", "two.py": "2", "typo.py": "undeclared"}
    files({"p.py": PROBLEM, **{name: solution.replace("FACTOR", factor) for name, factor in factors.items()}})
    summary = summary_of(cli, "p.py", *(f"--solution={name}" for name in factors), code=1)
    attempts = [item for item in summary["items"] if "outcome" in item]
    assert [attempt["outcome"] for attempt in attempts] == ["correct", "wrong", "failed"]
    assert attempts[2]["note"].startswith("it did not build: typo.py:5: error: ")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Replaces the benchmark process. Each solution's file holds its row's keys, with a list for varying times."""
    processes = []

    def run(sweep, log, on_progress, meanwhile):
        [problem] = sweep.catalog.problems
        described = {"label": problem.name, "workload": "default", "shape": "rows=4"}
        stated = {name: json.loads(Path(path).read_text()) for name, path in problem.solutions.items()}
        rows = []
        for impl, keys in (stated | {"reference": {"time_us": [400]}}).items():
            time_us = keys["time_us"][len(processes) % len(keys["time_us"])]
            row = {"impl": impl, "correct": True, "max_error": 0, "subject": "", "unchecked": None, "bytes": 10**8}
            row |= {"calls": 10, "launches": 20, "kernels": [{"name": "k", "launches": 20, "total_us": 10 * time_us}]}
            rows.append(described | row | {"wall_us": time_us + 5} | keys | {"time_us": time_us})
        processes.append(sweep)
        gpu = {"name": "NVIDIA H200", "sms": 132, "capability": "9.0"}
        sweep.take({"workloads": [described], "rows": rows, "versions": {}, "gpu": gpu})
        sweep.take({"done": 0})

    monkeypatch.setattr(bench_sweeps, "run", run)
    files({"p.py": PROBLEM})
    return processes


@pytest.mark.parametrize(
    ("keys", "verdict", "processes"),
    [
        ({"time_us": [50]}, "new best", 4),
        ({"time_us": [99]}, "not proven", 1),
        ({"time_us": [100, 80, 110]}, "not proven", 7),
        ({"time_us": [110, 80, 110, 110, 110]}, "slower", 4),
        ({"time_us": [50], "wall_us": 2000, "host_us": 1990, "host_limited": True}, "slower", 4),
    ],
)
def test_a_lucky_run_or_a_slow_host_is_no_new_best(cli, fake_gpu, keys, verdict, processes):
    files({"old.py": {"time_us": [100]}, "new.py": keys})
    cli("bench", "p.py", "--solution", "old.py")
    summary = summary_of(cli, "p.py", "--solution", "new.py")
    assert (summary["items"][0]["verdict"], len(fake_gpu) - 1) == (verdict, processes)
    assert ("--repeat 12" in summary["next"][0]) == (processes == 7)


def test_the_summary_has_the_floor_the_kernels_and_the_hosts_part(cli, fake_gpu):
    files({"mine.py": {"time_us": [50], "wall_us": 2000, "host_us": 1990, "host_limited": True, "warning": "odd"}})
    summary = summary_of(cli, "p.py", "--solution", "mine.py")
    workload = summary["items"][-1]
    assert (workload["speedup"], workload["wall_us"], workload["bound"]) == (8, 2000, "memory")
    assert workload["sol_pct"] == pytest.approx(100 * workload["floor_us"] / 50, rel=1e-4)
    assert workload["kernels"] == [{"name": "k", "launches": 2, "time_us": 50}]
    assert summary["warnings"] == [
        "The host is the limit in mine on p default: it takes 1.99 ms to issue a call that the GPU runs in 50.00 µs.",
        "mine on p default: odd.",
    ]
    assert summary["next"][0] == "kperf bench p.py --solution mine.py --format summary --counters"
    assert cli.rows("impls")[0]["ratio_band"] == "behind"


def test_an_unchecked_result_is_never_ranked(cli, fake_gpu):
    files({"mine.py": {"time_us": [50], "correct": None, "unchecked": "the reference is random"}})
    summary = summary_of(cli, "p.py", "--solution", "mine.py")
    attempt, workload = summary["items"]
    assert (summary["verdict"], attempt["outcome"]) == ("inconclusive", "unchecked")
    assert not {"verdict", "speedup", "ratio"} & {*attempt, *workload}
    [row] = cli.rows("impls")
    assert (row["ratio"], row["ratio_band"], row["sol_band"]) == (None, "not rated", "not rated")
