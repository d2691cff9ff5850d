"""The gate cannot pass by accident, and a history cannot flip."""

import itertools
import os
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import kperf
from kperf.cli import main
from kperf.stats.change_points import change_points
from kperf.stats.difference import Rules, judge
from tests.support import DEMO, Export, record, write


def commit(cli, name, kernels, calls=3):
    """Three traces with no steps. A kernel is its name, its grid and its time."""
    for run in range(3):
        export, now = Export(), 0
        for kernel, grid, time_us in kernels:
            for _ in range(calls):
                export.kernel(kernel, now + 2, now + 2 + time_us * (1 + run / 1000), now, grid=grid)
                now += 2 * time_us
        cli("ingest", export.save(Path(f"{name}-{run}.sqlite")), "--commit", name)


def test_a_kernel_that_changes_its_grid_is_judged(cli):
    commit(cli, "a", [("steady", 1, 500), ("k", 8, 100)])
    commit(cli, "b", [("steady", 1, 500), ("k", 64, 1000)])
    said = cli("check", code=1).stdout
    assert "k is 900.0 % slower" in said
    assert "grid=8x1x1 → grid=64x1x1" in said
    assert [row["step"] for row in cli.rows("history", "k")] == [None, "slower"]


def test_the_total_is_judged_and_unmatched_time_does_not_pass(cli):
    commit(cli, "a", [("steady", 1, 500), ("old", 1, 100)])
    commit(cli, "b", [("steady", 1, 500), ("new", 1, 1000)])
    assert "total (GPU time) is 150.0 % slower" in cli("check", code=1).stdout
    commit(cli, "c", [("steady", 1, 500), ("new", 1, 100)], calls=2)
    assert "17 % of the GPU time is in rows that only one side has" in cli("check", "--base-commit", "a", code=3).stdout
    cli("check", "--base-commit", "a", "--max-unmatched", 20)


def test_six_runs_against_three_resolve_less_than_a_tick(cli):
    cli("ingest", DEMO / "repeats")
    database = kperf.Database(cli.db)
    for base, new in itertools.product(("1-6", "2-7", "3-8"), ("123", "124", "134", "234")):
        rows = database.compare(f"base-[{base}]", f"slow-[{new}]")
        assert list(rows.loc[rows["verdict"].isin(["slower", "faster"]), "label"]) == ["norm"], (base, new)


def test_one_stalled_call_moves_no_verdict(cli):
    for side, stall_us in (("a", 0), ("b", 5000)):
        for run in range(3):
            export = Export()
            for call in range(20):
                export.kernel("k", 9000 * call, 9000 * call + 10 + run / 100 + (stall_us if call == 7 else 0))
            cli("ingest", export.save(Path(f"{side}-{run}.sqlite")))
    assert [row["verdict"] for row in cli.rows("compare", "--base", "a-*", "--new", "b-*")] == ["same"]


def test_an_unknown_says_how_many_more_runs_it_needs():
    base, new = [98, 100, 102], [103, 105, 107]
    found = judge(base, new, Rules())
    assert (found.verdict, found.more_runs) == ("unknown", 4)
    assert judge([*base, 98, 102], [*new, 103, 107], Rules()).verdict == "slower"
    assert judge([100], [100, 100], Rules()).more_runs == 3


def levels(cli, *commits):
    for name, time_us in commits:
        for run in range(3):
            path = write(Path(f"{len(list(Path().glob('*.toml')))}.toml"), record(time_us=time_us + run / 10))
            cli("ingest", path, "--commit", name)


def steps(cli):
    return [(row["step"], round(row["change_pct"])) for row in cli.rows("history", "k") if row["step"]]


def test_an_odd_run_does_not_erase_a_step(cli):
    levels(cli, ("a", 100), ("b", 110))
    cli("ingest", write(Path("odd.toml"), record(time_us=20)))
    assert steps(cli) == [("slower", 10)]
    cli("ingest", write(Path("odder.toml"), record(time_us=900)), "--commit", "b")
    assert steps(cli) == [("slower", 10)]
    assert list(change_points([[t] for t in (100, 101, 100, 30, 101, 110, 111, 110, 111)], Rules())) == [5]


def test_a_year_of_noise_hides_neither_a_small_step_nor_a_short_bump():
    times = 100 * np.random.default_rng(0).normal(1, 0.005, 365)
    assert change_points(times[:, None].tolist(), Rules()) == {}
    times[100:106] *= 1.1
    times[300:] *= 1.03
    assert list(change_points(times[:, None].tolist(), Rules())) == [100, 106, 300]


@pytest.fixture
def hashes():
    """Three commits of one second, oldest first."""

    def git(*words):
        environment = os.environ | {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z"}
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout

    git("init")
    for message in "abc":
        git("commit", "--allow-empty", "-m", message)
    return git("rev-list", "--reverse", "HEAD").split()


def test_names_of_commits_are_resolved_and_git_gives_the_order(cli, hashes):
    levels(cli, ("HEAD", 110), ("HEAD~1", 100), (hashes[1][:8], 100.05))
    assert [(row["commit_sha"], row["runs"]) for row in cli.rows("history", "k")] == [(hashes[1], 6), (hashes[2], 3)]
    cli("ingest", write(Path("other.toml"), record(kernel="other")), "--commit", "nightly")
    assert steps(cli) == [("slower", 10)]
    assert "Commits are in git's order." in cli("history", "k").stdout
    assert "in the order of ingestion" in cli("history", "other").stdout
    cli("check", "--commit", "HEAD", "--base-commit", "HEAD~1", code=1)
    levels(cli, ("nightly", 110.05))
    assert steps(cli) == [("slower", 10)]


def loops(cli, name, kernels, *, idle_us=(0, 0, 0), between_us=0, options=(), label=None):
    """Three traces of five steps. A kernel is its name and its time."""
    for run, idle in enumerate(idle_us):
        export, now = Export(), 0
        for _ in range(5):
            began = now
            for kernel, time_us in kernels:
                export.kernel(kernel, now + 2, now + 2 + time_us * (1 + run / 1000), now + 1)
                now += time_us * 1.01 + 2
            export.range("train", began, now := now + idle)
            now += between_us + 1
        cli("ingest", export.save(Path(f"{label or name}-{run}.sqlite")), "--commit", name, *options)


@pytest.mark.parametrize(
    "slower", [{"idle_us": (300, 900, 3500)}, {"idle_us": (2000, 6000, 20000)}, {"between_us": 10000}]
)
def test_a_step_that_is_much_slower_in_wall_time_never_passes(cli, slower):
    loops(cli, "a", [("k", 3000)], idle_us=(400, 500, 600))
    loops(cli, "b", [("k", 3000)], **{"idle_us": (400, 500, 600)} | slower)
    result = CliRunner().invoke(main, ["--db", cli.db, "check"])
    assert result.exit_code in (1, 3)
    assert re.search(r"step \(wall time\) in train (is|may be)", result.stdout)


def test_a_fusion_passes_if_the_step_is_proven_faster(cli):
    loops(cli, "a", [("steady", 500), ("add", 200), ("norm", 200)])
    loops(cli, "b", [("steady", 500), ("add_norm", 250)])
    assert "kperf check: passed" in cli("check").stdout


@pytest.mark.parametrize("options", [lambda model: ("--model", model), lambda model: ()])
def test_each_program_of_a_commit_is_judged_apart(cli, options):
    for name, small_us in (("a", 100), ("b", 130)):
        loops(cli, name, [("k", small_us)] * 2, options=options("small"), label=f"{name}-small")
        loops(cli, name, [("k", 1000 + small_us / 1000)] * 6, options=options("large"), label=f"{name}-large")
    rows = [row for row in cli.rows("check", code=1) if row["label"] == "step (GPU busy)"]
    found = {row["program"][-5:]: (round(row["base_us"], -1), row["verdict"]) for row in rows}
    assert found == {"small": (200, "slower"), "large": (6010, "same")}


def serve(cli, name, batches, slowed=1.0):
    for run in range(3):
        export, now = Export(), 0
        for batch in batches * 3:
            time_us = (500 + 100 * batch) * slowed * (1 + run / 1000)
            export.range(f"execute_context_0(0)_generation_{batch}({batch})", now, now + 20)
            export.kernel("attend", now + 2, now + 2 + time_us, now + 1)
            now += time_us + 5
        cli("ingest", export.save(Path(f"{name}-{run}.sqlite")), "--commit", name)


def test_a_serving_engine_is_judged_on_steps_of_like_batch(cli):
    serve(cli, "base", [4, 8, 16, 16])
    serve(cli, "slower-and-lighter", [1, 2, 4, 8], slowed=1.2)
    assert "step (GPU busy) in decode is 20.0 % slower" in cli("check", "--base-commit", "base", code=1).stdout
    serve(cli, "heavier", [8, 16, 32, 32])
    cli("check", "--base-commit", "base")
    serve(cli, "unlike", [64, 128])
    assert "no steps with matching batch sizes" in cli("check", "--base-commit", "base", code=3).stdout


def test_a_baseline_that_an_older_kperf_read_is_refused(cli):
    loops(cli, "a", [("k", 100)])
    loops(cli, "b", [("k", 100.1)])
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("UPDATE run SET read_by = '1' WHERE commit_sha = 'a'")
    for command in (["check"], ["compare", "--base", "a-*", "--new", "b-*"]):
        assert cli.refuses(*command).startswith("error: run `kperf refresh` first")
    cli("refresh")
    cli("check")


def test_a_wrong_result_fails_the_gate_and_is_never_ranked(either):
    table = "op,shape,dtype,impl,time_us,correct\nsum,8x8,fp32,mine,{},{}\nsum,8x8,fp32,torch,{},true\nsum,8x8,fp32,cheat,1,FALSE\n"
    either("ingest", write(Path("a.csv"), table.format(5, "true", 10)), "--hardware", "h200", "--commit", "a")
    [row] = either.rows("impls")
    assert (row["ratio"], row["best_other"], row["wrong"]) == (2, "torch", "cheat")
    either("ingest", write(Path("b.csv"), table.format(2, "false", 10)), "--hardware", "h200", "--commit", "b")
    [row] = either.rows("impls", "--run", "b")
    assert (row["ratio"], row["ratio_band"], row["sol_pct"]) == (None, "wrong", None)
    assert "sum (mine, sum shape=8x8 fp32) gives a wrong result" in either("check", code=1).stdout


def test_a_saved_comparison_keeps_the_step_and_the_gain(cli):
    loops(cli, "a", [("gemm", 600)], idle_us=[0])
    loops(cli, "b", [("gemm", 100)], idle_us=[0])
    cli("compare", "--base", "a-0", "--new", "b-0", "--save", "trial")
    said = cli.value("SELECT conclusion FROM experiment")
    assert re.match(r"train: The step went from 609 µs to 104 µs .* The time moved in: GEMM −500 µs", said)


@pytest.mark.parametrize("names", [("host_101.1700000001", "host_102.1700000002"), ("run-1", "run-2")])
def test_a_report_does_not_take_a_before_and_an_after_for_repeats(cli, names):
    for name, time_us in zip(names, (600, 100), strict=True):
        cli("ingest", Export().range("train", 0, 700).kernel("k", 2, 2 + time_us, 1).save(Path(f"{name}.sqlite")))
    report = cli("report", "--format", "markdown").stdout
    assert "repeats" not in report
    assert all(f"## {name}" in report for name in names)


def test_names_stay_text_in_markdown(cli):
    name = "a `b` @octocat #12"
    for commit_name, time_us in (("a", 100), ("b", 200)):
        for run in range(3):
            path = write(Path(f"{commit_name}{run}.toml"), record(kernel=None, label=name, time_us=time_us + run))
            cli("ingest", path, "--commit", commit_name)
    cli("check", "--markdown", "comment.md", code=1)
    comment = Path("comment.md").read_text()
    assert comment.count(r"a \`b\` @&#8203;octocat #&#8203;12") == 2
    assert "@octocat" not in comment
