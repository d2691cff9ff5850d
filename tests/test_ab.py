"""`kperf ab`, with real processes. Arms that write their times make the figures exact."""

import json
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from kperf.stats import paired
from tests.support import Cli, write
from tests.test_bench import benchmark
from tests.test_gpu_tools import NSYS, program

WRITES = """printf 'op,workload,time_us\\nnorm,small,%s\\n' $US > "$KPERF_OUT/times.csv"; echo $US >> order"""


def arms(**times):
    return [word for name, us in times.items() for word in ("--arm", f"{name}=US={us}")]


def ab(cli, *arguments):
    return json.loads(cli("ab", "--format", "json", *arguments).stdout)


def figures(cells):
    return {cell["arm"]: (cell["median_us"], cell["repeats"], cell["verdict"]) for cell in cells}


def test_arms_rotate_and_are_judged_by_the_files_that_they_write(cli):
    cells = ab(cli, *arms(old=100, new=80, equal=100.5), "--rounds", 3, "--save", "x", "--", "sh", "-c", WRITES)
    assert Path("order").read_text().split() == ["100", "80", "100.5", "80", "100.5", "100", "100.5", "100", "80"]
    assert figures(cells) == {"old": (100, 3, None), "new": (80, 3, "faster"), "equal": (100.5, 3, "same")}
    assert figures(cli.rows("experiment", "show", "x")) == figures(cells)
    [listed] = cli.rows("experiment", "list")
    assert (listed["logs"], listed["empty_logs"], listed["unchecked"]) == (9, 0, 0)


def test_a_decision_is_added_later_and_the_export_ingests_to_the_same_cells(cli):
    cli("ab", *arms(old=100, new=80), "--rounds", 2, "--save", "x", "--", "sh", "-c", WRITES)
    cli("experiment", "set", "x", "--decision", "kept", "--conclusion", "流水线")
    cli("refresh")
    cli("export", "x", "-o", "copy.json")
    (other := Cli("other.db"))("ingest", "copy.json", "--run", "x")
    for each in (cli, other):
        assert [(row["decision"], row["conclusion"]) for row in each.rows("experiment", "list")] == [("kept", "流水线")]
    assert other.rows("experiment", "show", "x") == cli.rows("experiment", "show", "x") != []
    assert all(row["ok"] for row in cli.rows("verify"))


def test_a_saved_comparison_takes_a_decision_too(cli):
    for name, us in (("a", 10), ("b", 20)):
        cli("ingest", write(Path(f"{name}.csv"), f"op,time_us\nnorm,{us}\n"))
    cli("compare", "--base", "a", "--new", "b", "--save", "x")
    cli("experiment", "set", "x", "--decision", "rejected")
    assert [row["decision"] for row in cli.rows("experiment", "list")] == ["rejected"]
    assert all(row["ok"] for row in cli.rows("verify"))


def test_a_failed_process_is_reported_and_no_other_round_takes_its_place(cli):
    script = f"echo >> $US.count; N=$(wc -l < $US.count); [ $US$N = 1002 ] && echo broken && exit 7; US=$((US * N)); {WRITES}"
    result = cli("ab", *arms(old=100, new=50), "--rounds", 4, "--format", "json", "--", "sh", "-c", script, code=1)
    assert "old in round 2 failed with status 7: broken" in result.stderr
    new = json.loads(result.stdout)[1]
    assert (new["times"], new["reference_times"]) == ([50, 150, 200], [100, 300, 400])


def test_without_files_it_is_wall_time_and_nothing_outlives_an_arm(cli):
    slow = "slow=setsid sleep 1000 & echo $! >> pids; sleep 0.2"
    result = cli(
        "ab",
        "--arm",
        "quick=true",
        "--arm",
        slow,
        "--arm",
        "hangs=sleep 1000",
        "--timeout",
        1,
        "--rounds",
        3,
        "--format",
        "json",
        code=1,
    )
    _, cell = json.loads(result.stdout)
    assert (cell["params"], cell["median_us"] > 2e5) == ("wall time", True)
    assert "hangs in round 1 was stopped after 1 s" in result.stderr
    left = [psutil.Process(pid) for pid in map(int, Path("pids").read_text().split()) if psutil.pid_exists(pid)]
    assert {each.status() for each in left} <= {psutil.STATUS_ZOMBIE}


def git(*words):
    return subprocess.check_output(["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *words], text=True)


def test_commits_are_built_apart_and_a_benchmark_file_gives_their_times(cli, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    git("init", "-q")
    for ms in (2, 20):
        write(Path("kernels.in"), f"MS = {ms}\n")
        git("add", ".")
        git("commit", "-qm", "m")
    write(Path("kernels.in"), "unsaved work")
    text = """import kernels
@kperf.benchmark()
def nap():
    return {"mine": lambda: time.sleep(kernels.MS / 1e3)}
"""
    file, before = benchmark(text), git("status", "--short")
    old, new = ab(cli, "--commits", "HEAD~1", "HEAD", "--build", "cp kernels.in kernels.py", "--rounds", 1, "--", file)
    assert (new["params"], old["median_us"] >= 2000, new["median_us"] >= 20000) == ("nap mine", True, True)
    assert (git("status", "--short"), Path("kernels.in").read_text()) == (before, "unsaved work")
    assert len(git("worktree", "list").splitlines()) == 1


def test_a_trace_gives_the_step_and_the_large_kernels(cli, tmp_path, monkeypatch):
    nsys = program(tmp_path / "bin/nsys", NSYS.replace("SUFFIX", ".nsys-rep"))
    monkeypatch.setenv("PATH", str(nsys.parent), prepend=":")
    cells = ab(cli, "--trace", "--arm", "a=true", "--arm", "b=true", "--rounds", 3)
    own = {cell["params"]: cell["verdict"] for cell in cells if cell["arm"] == "b"}
    assert own.items() >= dict.fromkeys(("step (wall time)", "step (GPU busy)", "attention"), "same").items()


@pytest.mark.parametrize(("rounds", "cells", "noise"), [(3, 1, 0.3), (6, 1, 0.1), (6, 30, 0.1)])
def test_equal_arms_are_called_a_change_in_at_most_one_trial_of_twenty(rounds, cells, noise):
    trials = np.exp(np.random.default_rng(0).normal(5, noise, (3000 // cells, cells, 2, rounds))).tolist()
    called = [any(each.verdict in ("faster", "slower") for each in paired.judge_cells(trial, 2)) for trial in trials]
    assert sum(called) <= len(called) / 20


def test_a_minimal_record_is_taken_as_it_is_written(cli):
    processes = [{"median_us": {"old": {"small": 10}, "new": {"small": 9}}}] * 3
    result = cli("ingest", write(Path("r.json"), json.dumps({"change": "c", "processes": processes})))
    assert "checked" not in result.output
    assert [(c["params"], c["note"], c["verdict"]) for c in cli.rows("experiment", "show", "r")] == [
        *(("small", None, None), ("small", None, "faster"))
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arm", "a=true"], "two or more arms"),
        (["--arm", "a=true", "--arm", "a=false"], "different names"),
        (["--arm", "a=true", "--arm", "python run.py"], "needs a name and a command"),
        (["--commits", "x", "y", "--", "true"], "git knows no commit 'x'"),
        (["--arm", "a=false", "--arm", "b=false"], "no arm produced a timing"),
    ],
)
def test_slips_are_named(cli, arguments, message):
    assert message in cli.refuses("ab", *arguments)
