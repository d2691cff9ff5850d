import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from kperf.compare import choices, gate, run_comparison
from kperf.db.store import Store
from kperf.parsing import files
from kperf.queries.selection import current_runs
from kperf.stats.change_points import change_points
from kperf.stats.difference import Rules, judge
from tests.support import DEMO, ENCODER, Export, by_label, h200, record, write


def test_only_norm_is_slower(demo):
    rows = demo.rows("compare", "--base", "base-*", "--new", "slow-*")
    assert [(row["label"], row["verdict"]) for row in rows if row["verdict"] not in ("same", "unknown")] == [
        ("norm", "slower")
    ]
    assert (rows[0]["label"], round(rows[0]["change_pct"])) == ("norm", 12)
    assert rows[0]["low_pct"] < rows[0]["change_pct"] < rows[0]["high_pct"]
    steps = by_label(demo.rows("compare", "--base", "base-*", "--new", "slow-*", "--steps"))
    assert (steps["step (wall time)"]["verdict"], steps["step (GPU busy)"]["verdict"]) == ("unknown", "same")


def test_a_comparison_opens_with_its_verdict_and_gives_one_figure_for_the_step(demo):
    text = demo("compare", "--base", "base-*", "--new", "slow-*").stdout
    assert text.splitlines()[:2] == [
        "norm is 11.8 % slower (+10.8 to +12.7 %).",
        "The step has no verdict yet (-27.9 to +9.2 %): it needs about 22 more runs.",
    ]
    assert re.findall(r"step(?: \(wall time\))? +([\d,]+) +([\d,]+) ", text) == [("3,536", "3,139")] * 2
    assert re.search(r"^GEMM +716.58 +717.0", text, re.M)  # a steady part keeps its mean
    text = demo("compare", "--base", "base-5", "--new", "base-7").stdout
    assert text.startswith("There are too few runs for a verdict.\n")
    assert text.index("10 unknown") < text.index("The step went from 4.20 ms to 2.95 ms (this may be noise).")


def test_no_split_of_equal_runs_gives_a_verdict_or_fails_the_gate(cli, monkeypatch):
    monkeypatch.setattr(
        run_comparison, "between", lambda *_: []
    )  # where the time moved is slow, and no part of a verdict
    cli("ingest", *DEMO.glob("repeats/base-*"))
    with Store(cli.db).reading() as connection:
        runs = current_runs(connection)
        for base in (*combinations(runs, 4), *combinations(runs, 3), *combinations(runs, 5)):
            found = run_comparison.compare(
                connection, list(base), [run for run in runs if run not in base], run_comparison.Terms(), history=[]
            )
            assert {*found.rows["verdict"], *found.steps["verdict"]} <= {"same", "unknown"}
            judged = gate.Gate(found)
            gate.judge_comparison(judged, found, 10)
            assert judged.status == gate.PASS


def test_the_interval_is_welchs():
    base, new = [100, 103, 98, 101], [110, 118, 107]
    theirs = stats.ttest_ind(np.log(new), np.log(base), equal_var=False).confidence_interval(1 - 0.05 / 7)
    found = judge(base, new, Rules(), rows=7)
    assert (found.low_pct, found.high_pct) == pytest.approx(100 * np.expm1(theirs))


def test_one_tick_of_the_timer_is_no_verdict():
    assert judge([1.28] * 8, [1.312] * 8, Rules()).verdict == "unknown"
    assert judge([128] * 8, [131.2] * 8, Rules()).verdict == "slower"
    assert judge([128] * 8, [129] * 8, Rules()).verdict == "same"


def test_too_few_runs_show_the_change_and_say_what_is_needed(cli):
    cli("ingest", h200("legacy.sqlite"), h200("graph-node.sqlite"))
    sides = ("compare", "--base", "legacy", "--new", "graph-node")
    norm = by_label([row for row in cli.rows(*sides) if row["regime"] == "decode"])["norm"]  # other kernels and phase
    assert (norm["verdict"], round(norm["change_pct"]), norm["low_pct"]) == ("unknown", -85, None)
    assert {row["regime"]: row["verdict"] for row in cli.rows(*sides)} == {
        "decode": "unknown",
        "prefill": "removed",
        "": "added",
    }
    assert "at least 3 runs on each side" in cli(*sides).stderr


def test_rows_that_differ_only_by_phase_or_kernel_stay_apart(cli, tmp_path):
    for name, slower in (("a", 0), ("b", 5)):
        export = Export().range("step", 0, 99).range("fwd", 1, 9).range("bwd", 10, 19)
        export.kernel("k<Add>()", 20, 25, 2).kernel("k<Mul>()", 30, 35 + slower, 3).kernel("k<Add>()", 50, 60, 11)
        cli("ingest", export.save(tmp_path / f"{name}.sqlite"))
    rows = cli.rows("compare", "--base", "a", "--new", "b")
    assert sorted((row["phase"], row["label"], round(row["change_pct"])) for row in rows) == [
        ("bwd", "k[Add]", 0),
        ("fwd", "k[Add]", 0),
        ("fwd", "k[Mul]", 100),
    ]


def runs_of(cli, tmp_path, name, times, *options, **keys):
    for number, time_us in enumerate(times, 1):
        text = f"# {name} {number}\n" + record(time_us=time_us, bytes=45024000, **keys)
        cli("ingest", write(tmp_path / f"{name}-{number}.toml", text), *options)


def test_different_hardware_and_overlapping_sides_are_refused(cli, tmp_path):
    runs_of(cli, tmp_path, "a", [10])
    runs_of(cli, tmp_path, "b", [10], hardware="gb10")
    assert "different hardware: gb10, h200" in cli.refuses("compare", "--base", "a*", "--new", "b*")
    assert len(cli.rows("compare", "--base", "a*", "--new", "b*", "--allow-different-hardware")) == 1
    assert "both sides" in cli.refuses("compare", "--base", "a*", "--new", "*")


def test_one_file_under_three_names_is_one_run(cli):
    for number in range(3):
        cli("ingest", DEMO / "repeats/base-1.sqlite", "--run", f"a{number}")
        cli("ingest", DEMO / "repeats/slow-1.sqlite", "--run", f"b{number}")
    assert {row["verdict"] for row in cli.rows("compare", "--base", "a*", "--new", "b*")} == {"unknown"}


def test_paired_runs_get_the_experiments_statistics_and_can_be_saved(either, tmp_path):
    runs_of(either, tmp_path, "a", [100, 200, 300])
    runs_of(either, tmp_path, "b", [90, 180.5, 269])
    sides = ("compare", "--base", "a-*", "--new", "b-*")
    assert either.rows(*sides)[0]["verdict"] == "unknown"
    [row] = either.rows(*sides, "--paired", "--save", "tiles", "--decision", "kept", "--change", "wider tiles")
    assert (row["verdict"], row["repeats_faster"], round(row["geomean_change_pct"])) == ("faster", 3, -10)
    assert [(found["experiment"], found["decision"]) for found in either.rows("experiment", "search", "wider")] == [
        ("tiles", "kept")
    ]
    assert [
        (c["arm"], c["reference"], c["median_us"], c["agrees"]) for c in either.rows("experiment", "show", "tiles")
    ] == [("base", "base", 200, True), ("new", "base", 180.5, True)]
    assert "taken" in either.refuses(*sides, "--save", "tiles")
    either("verify")


def test_the_tutorials_measured_gain_is_within_the_predicted_bound(cli):
    cli("ingest", *ENCODER.glob("eager-*"), *ENCODER.glob("fused-*"))
    top, change = (
        cli.rows("top", "--run", "eager-1")[0],
        cli.rows("compare", "--base", "eager-*", "--new", "fused-*")[0],
    )
    assert (top["label"], change["label"], change["verdict"]) == ("attention", "attention", "faster")
    assert 0.9 * top["recoverable_step_us"] < -change["step_effect_us"] < top["recoverable_step_us"]


def test_change_points_are_found_and_not_invented():
    random = np.random.default_rng(1)

    def series(*levels):
        return [[level * random.normal(1, 0.01)] for level in levels for _ in range(10)]

    assert {at: step.difference.verdict for at, step in change_points(series(50, 60, 50), Rules()).items()} == {
        10: "slower",
        20: "faster",
    }
    assert not any(change_points(series(50, 50, 50), Rules()) for _ in range(40))


def test_history_finds_the_commit(demo):
    rows = demo.rows("history", "norm", "--model", "decoder-repeats")
    assert [(row["commit_sha"], row["runs"], row["step"]) for row in rows] == [
        ("norm-8-warps", 8, None),
        ("norm-1-warp", 4, "slower"),
    ]
    assert rows[1]["sides"] == ["commit:norm-8-warps", "commit:norm-1-warp"]


def test_history_includes_earlier_versions_of_a_file(cli, tmp_path):
    for number, time_us in enumerate([10, 10.1, 9.9, 20, 20.1, 19.9]):
        cli("ingest", write(tmp_path / "m.toml", record(time_us=time_us, file="f.cu")), "--commit", f"c{number}")
    assert [row["commit_sha"] for row in cli.rows("history", "k") if row["step"]] == ["c3"]


def test_history_leads_with_the_series_that_stepped_and_names_the_runs_that_it_judged(either):
    for number, time_us in enumerate([10, 10.1, 3, 9.9, 10, 12, 12.1, 11.9]):
        text = record(shape="M=1", time_us=50) + record(shape="M=2", time_us=time_us)
        either("ingest", write(Path("m.toml"), f"# {number}\n{text}"), "--commit", f"c{number}")
    rows = either.rows("history", "k")
    [step] = [row for row in rows if row["step"]]
    assert (step["series"], step["shape"], step["commit_sha"]) == (1, "M=2", "c5")
    assert step["sides"] == ["id:1-2,4-5", "id:6-8"]  # without the odd run
    sides = ("compare", "--base", step["sides"][0], "--new", step["sides"][1])
    assert either.rows(*sides)[0]["change_pct"] == pytest.approx(step["change_pct"])
    assert either(*sides).stdout.startswith("k M=2 is 20.0 % slower")
    assert "no run has the id 9" in either.refuses("compare", "--base", "id:1", "--new", "id:8-99999999999")
    assert "such as id:3-5,9" in either.refuses("compare", "--base", "id:1", "--new", "id:x")


def test_runs_without_a_commit_are_offered_by_name(cli):
    def offered():
        with Store(cli.db).reading() as connection:
            names = choices.offered(connection)
            return choices.likely_pair(connection, names), names.newest_first()

    for time_us, name in enumerate(("tuned", "before"), 1):
        cli("ingest", write(Path(f"{name}.toml"), record(time_us=time_us)))
    assert offered() == (("before", "tuned"), ["before", "tuned"])
    cli("ingest", write(Path("third.toml"), record()))
    assert offered() == (("", ""), ["third", "before", "tuned"])


def test_a_report_names_the_slower_row_of_a_long_table_and_takes_the_flags_of_compare(cli):
    for side, hardware, factor in (("a", "h200", 1), ("b", "gb10", 1.3)):
        for run in range(3):
            times = {n: (300 - n + run / 10) * (factor if n == 175 else 1) for n in range(176)}
            text = "".join(record(shape=f"M={n}", time_us=time_us, hardware=hardware) for n, time_us in times.items())
            write(Path(f"{side}-{run}.toml"), text)
    cli("ingest", *Path().glob("*.toml"))
    command = ("report", "--base", "a-*", "--new", "b-*")
    assert "--allow-different-hardware" in cli.refuses(*command)
    page = cli(*command, "--allow-different-hardware", "--limit", 1).stdout
    opened = page[page.index("<h1>") : page.index("<details>")]
    assert "k M=175 is 30.0 % slower" in opened and ">slower</td>" in opened


def test_the_example_query_finds_the_time_outside_the_plans_that_fit(demo):
    rows = demo.sql(files.read_toml(files.DATA / "queries.toml")["How much time is outside each plan?"])
    found = [(row["plan"], round(row["outside_pct"], 1)) for row in rows if row["run"] == "gb10-glm"]
    assert sorted(found) == [("gb10-glm", 39.6), ("gb10-glm", 67.7)]
    assert not {"bert-fp32", "overlap", "rank0", "train.kineto"} & {row["run"] for row in rows}


def test_the_gate_fails_a_regression_and_writes_markdown(demo, tmp_path):
    demo("check", "--markdown", "pr.md", code=1)
    assert (
        (tmp_path / "pr.md").read_text().startswith("## kperf check: regression\n\nnorm in decode is 11.8 % slower.\n")
    )
    demo("check", "--base", "base-[1-4]", "--new", "base-[5-8]")
    demo("check", "--commit", "norm-8-warps", "--base-commit", "norm-1-warp")


@pytest.mark.parametrize(
    "options",
    [
        ("--commit", "absent"),
        ("--new", "absent-*"),
        ("--commit", "norm-8-warps"),
        ("--new", "slow-*", "--regime", "absent"),
    ],
)
def test_the_gate_never_passes_without_evidence(demo, options):
    assert "too little evidence" in demo("check", *options, code=3).stdout


def test_the_gate_does_not_pass_what_did_not_match_or_is_too_noisy(cli, tmp_path):
    runs_of(cli, tmp_path, "a", [10, 10, 10], "--commit", "a")
    runs_of(cli, tmp_path, "b", [10, 10, 10], "--commit", "b", kernel="renamed")
    runs_of(cli, tmp_path, "c", [10, 20, 30], "--commit", "c")
    assert "nothing was compared" in cli("check", "--commit", "b", code=3).stdout
    assert "k may be slower" in cli("check", "--commit", "c", "--base-commit", "a", code=3).stdout


@pytest.mark.parametrize(
    ("budget", "code"),
    [
        ('label = "k"\nmax_time_us = 25', 0),
        ('label = "k"\nmax_time_us = 15', 1),
        ('label = "*"\nmin_sol_pct = 60', 1),
        ('label = "absent"\nmax_time_us = 25', 3),
        ('label = "k"\nmax_time = 25', 2),
    ],
)
def test_budgets(cli, tmp_path, budget, code):
    runs_of(cli, tmp_path, "a", [20], "--commit", "a")
    assert cli("check", "--budgets", write(tmp_path / "b.toml", f"[[budget]]\n{budget}\n"), code=code).exit_code == code
