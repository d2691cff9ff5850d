import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import kperf
from kperf.dashboard.figures import gains
from kperf.dashboard.pages import experiments as experiments_page
from kperf.db.store import Store
from kperf.ingest.results import experiments
from kperf.records import EMPTY_SHA256
from tests.support import CORPUS, needs_corpus, write

PROCESSES = [
    {"order": ["new", "old"], "median_us": {"new": {"1": a}, "old": {"1": b}}}
    for a, b in ((10, 20), (40, 20), (10, 80))
]


CHANGES = [
    {"arm": "tf32", "remedy": "allow_tf32", "outcome": "kept", "step_us": 9300, "peak_memory_bytes": 2 * 10**9}
    | {"predicted_us": 23_000, "predicted_low_us": 20_000, "predicted_high_us": 27_000, "output_change": 3e-4}
    | {"measured_us": 23_500, "low_us": 23_000, "high_us": 24_500, "gradient_change": float("nan")},
    {"arm": "compiled", "remedy": "compile", "outcome": "crashed", "predicted_us": 3000, "measured_us": None},
]


def screen(change=100.0):
    stated = {"median_us": 20.0, "geomean_change_pct": change, "repeats_faster": 1}
    return {"processes": PROCESSES, "table": [{"tokens": 1, "new": {"median_us": 10.0}, "old": stated}]}


@needs_corpus
def test_all_66_checkable_cells_agree_and_empty_logs_are_flagged(either):
    assert "13 of 28 log hashes are the hash of an empty file" in either("ingest", CORPUS / "experiments").stderr
    listed = {row["experiment"].removeprefix("validation-v2.1-"): row for row in either.rows("experiment")}
    assert {
        name: (row["cells"] - row["unchecked"], row["disagree"], row["logs"], row["empty_logs"])
        for name, row in listed.items()
    } == {
        "per-cta-counts-rejected": (36, 0, 0, 0),
        "hybrid-buffers-rejected": (18, 0, 28, 13),
        "attention-entry-sync": (12, 0, 50, 14),
        "stream-rejected": (8, 0, 0, 0),  # which state nothing that could disagree
    }
    assert either.value("SELECT count(*) FROM experiment_cells WHERE agrees") == 66
    assert listed["attention-entry-sync"]["decision"] == "kept"
    assert "the reference arm is masked" in either("experiment", "show", "stream").stdout


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (screen(), "screen 1"),
        ({"screen": screen()}, "screen 1"),
        ({"screens": [screen() | {"hidden": 8}]}, "hidden=8"),
        ({"screens": {"h100": screen()}}, "h100"),
        ({"screens": {"h100": {"bf16": screen()}}}, "h100/bf16"),
    ],
)
def test_every_layout_gives_the_same_cells(cli, tmp_path, layout, name):
    cli("ingest", write(tmp_path / "e.json", json.dumps({"purpose": "why", **layout})))
    cells = cli.sql(
        "SELECT screen, arm, reference, params, median_us, round(geomean_change_pct, 6) AS g, repeats_faster, repeats, agrees FROM experiment_cells"
    )
    assert [list(cell.values()) for cell in cells] == [
        [name, "new", "new", "tokens=1", 10, 0, 0, 3, 1],
        [name, "old", "new", "tokens=1", 20, 100, 1, 3, 1],
    ]


def test_a_wrong_cell_is_flagged_and_shown_as_recomputed(cli, tmp_path):
    assert "1 cells disagree" in cli("ingest", write(tmp_path / "e.json", json.dumps(screen(100.1)))).stderr
    cell = cli.rows("experiment", "show", "e")[1]
    assert (cell["agrees"], round(cell["geomean_change_pct"], 6)) == (False, 100)
    assert cell["note"] == "geomean_change_pct is stated as 100.1, but the processes give 100"


def test_log_lines_block_times_and_search(cli, tmp_path):
    blocks = [{"order": ["a"], "blocks_us": {"a": {"1": [1, 2, 9]}}}]
    logs = f"{EMPTY_SHA256}  one.log\n{'a' * 64}  two.log"
    cli(
        "ingest",
        write(
            tmp_path / "e.json",
            json.dumps({"change": "Wider Tiles", "decision": "rejected", "log_sha256s": logs, "processes": blocks}),
        ),
    )
    [found] = cli.rows("experiment", "search", "tiles", "REJECTED")
    assert (found["logs"], found["empty_logs"], found["unchecked"]) == (2, 1, 0)
    assert cli.value("SELECT median_us FROM experiment_cells") == 2
    assert cli.rows("experiment", "search", "tiles", "kept") == []


def test_a_zero_time_refuses_the_record(cli, tmp_path):
    text = json.dumps(screen()).replace("80", "0")
    assert "the time of old at 1 in process 3 is 0" in cli.refuses("ingest", write(tmp_path / "e.json", text))


def test_a_search_reads_the_record_as_text(either):
    motivation = "A trace of the whole round trip at one token showed that the first block waits for 2 µs too long"
    document = {"change": "减少流水线气泡", "motivation": motivation, "result": None, "ratio": 1.4096, **screen()}
    either("ingest", write(Path("e.json"), json.dumps(document)))
    found = {
        words: [row["match"] for row in either.rows("experiment", "search", words)]
        for words in ("µs", "μs", "流水线", "none", "null", "4096")
    }
    excerpt = "motivation: …trip at one token showed that the first block waits for 2 µs too long"
    assert found == {
        "µs": [excerpt],
        "μs": [excerpt],
        "流水线": ["change: 减少流水线气泡"],
        "none": [],
        "null": [],
        "4096": [],
    }
    assert f"Motivation: {motivation}" in either("experiment", "show", "e").stdout


def test_arms_are_shown_predicted_against_measured(cli):
    cli("ingest", write(Path("e.json"), json.dumps({"changes": CHANGES, **screen()})))
    lines = [" ".join(line.split()) for line in cli("experiment", "show", "e").stdout.splitlines()]
    assert "allow_tf32 kept 23 ms (20 ms to 27 ms) 23.5 ms (23 ms to 24.5 ms) 9.30 ms 2 GB 0.0003" in lines
    assert "compile crashed 3 ms" in lines
    predicted, measured = gains.figure(experiments.changes({"changes": CHANGES}))["data"]
    assert (predicted["x"], predicted["error_x"]["array"]) == ([23, 3], [4, None])
    assert (measured["x"], measured["error_x"]["arrayminus"]) == ([23.5], [0.5])


@pytest.mark.parametrize("changes", ["many", {"a.cu": 3}, ["one", None], [], [CHANGES[0] | {"low_us": "1"}]])
def test_a_key_changes_of_another_shape_is_only_text(cli, changes):
    cli("ingest", write(Path("e.json"), json.dumps({"changes": changes, **screen()})))
    assert "Predicted" not in cli("experiment", "show", "e").stdout


def rounds(**arms):
    """Each arm has a dict of times by setting for each process, or None where it failed."""
    by_round = zip(*arms.values(), strict=True)
    times = [{arm: each for arm, each in zip(arms, of_round, strict=True) if each} for of_round in by_round]
    return {"change": "x", "processes": [{"order": list(arms), "median_us": each} for each in times]}


def opening(cli, document, *options):
    cli("ingest", write(Path("e.json"), json.dumps(document)))
    return cli("experiment", "show", "e", *options).stdout.partition("Change:")[0].splitlines()[2:]


def scaled(*factors, **settings):
    return [factor and {name: time_us * factor for name, time_us in settings.items()} for factor in factors]


@needs_corpus
def test_the_control_of_per_cta_counts_wins_when_pooled_by_process(cli):
    cli("ingest", CORPUS / "experiments")
    assert cli("experiment", "show", "per-cta").stdout.splitlines()[2] == (
        "hidden=2048: sm0_counts is faster than afd, at -1.8 % (-3.1 to -0.5), though perhaps by less than 2 %; "
        "it wins 18 of 18 pairs, and its 6 settings range from -3.1 to -0.6 %."
    )


def test_a_process_is_one_sample_however_many_settings_it_has(cli):
    factors = (0.90, 0.91, 0.92)
    cli(
        "ingest",
        write(Path("e.json"), json.dumps(rounds(a=scaled(1, 1, 1, x=50, y=70), b=scaled(*factors, x=50, y=70)))),
    )
    low, high = stats.ttest_1samp(np.log(factors), 0).confidence_interval()
    cells = kperf.Database(cli.db).experiment("e")
    assert cells["overall_low_pct"].dropna().tolist() == pytest.approx([100 * np.expm1(low)] * 2)
    assert cells["overall_high_pct"].dropna().tolist() == pytest.approx([100 * np.expm1(high)] * 2)
    assert cells.attrs["verdicts"] == [
        "b is faster than a, at -9.0 % (-11.5 to -6.5); it wins 6 of 6 pairs, and its 2 settings range from -9.0 to -9.0 %."
    ]


@pytest.mark.parametrize(
    ("factors", "options", "sentence"),
    [
        ((1.03, 1.035, 1.04), ("--min-change", 3), "b is slower than a, at +3.5 % (+2.3 to +4.7), though perhaps by less than 3 %; it wins 0 of 3 pairs."),
        ((1.03, 1.035, 1.04), ("--min-change", 5), "b is within 5 % of a, at +3.5 % (+2.3 to +4.7); it wins 0 of 3 pairs."),
        ((1.03, 1.035, 1.04), ("--reference", "b"), "a is faster than b, at -3.4 % (-4.5 to -2.2); it wins 3 of 3 pairs."),
        ((0.9, 1.0, 1.1), (), "b cannot be told from a, at -0.3 % (-22.3 to +27.9); it wins 1 of 3 pairs."),
        ((0.5, None, 0.5), (), "b is at -50.0 % against a, but a verdict takes 3 processes and not 2; it wins 2 of 2 pairs."),
    ],
)  # fmt: skip
def test_the_verdict_of_an_arm(cli, factors, options, sentence):
    assert opening(cli, rounds(a=scaled(1, 1, 1, x=100), b=scaled(*factors, x=100)), *options) == [sentence]


def test_another_reference_is_paired_by_process_and_not_by_position(cli):
    drifting = rounds(
        a=scaled(1, 2, 3, 4, 5, x=100), b=scaled(None, 2, 3, 4, 5, x=100), c=scaled(1, 2, 3, 4, None, x=50)
    )
    assert opening(cli, drifting, "--reference", "b")[1].startswith("c is faster than b, at -50.0 % (-50.0 to -50.0)")
    assert "there is no arm 'd'; the arms are a, c, b" in cli.refuses("experiment", "show", "e", "--reference", "d")


def test_settings_that_cancel_or_are_missing_are_named(cli):
    [sentence] = opening(cli, rounds(a=scaled(1, 1, 1, x=100, y=100, z=9), b=scaled(1, 1, 1, x=125, y=80)))
    assert sentence.startswith("b is within 2 % of a on average")
    assert sentence.endswith("range from -20.0 to +25.0 %; this leaves out 1 setting with missing times.")


def test_the_verdict_on_a_traced_step_is_not_a_mean_with_its_kernels(cli):
    before = scaled(1, 1, 1, **{"step (wall time)": 1000, "tiny": 20})
    after = scaled(1, 1, 1, **{"step (wall time)": 1100, "tiny": 10})
    assert opening(cli, rounds(a=before, b=after))[0].startswith("b is slower than a, at +10.0 %")


def test_the_dashboard_opens_an_experiment_with_the_same_verdict(cli):
    [sentence] = opening(cli, rounds(a=scaled(1, 1, 1, x=100), b=scaled(2, 2, 2, x=100)), "--reference", "b")
    with Store(cli.db).reading() as connection:
        assert sentence in repr(experiments_page.layout(connection, {"reference": "b"}).content)


def test_ab_opens_with_the_verdict_against_the_chosen_reference(cli):
    arms = [
        f"--arm={arm}=printf 'op,impl,time_us\\nk,x,{time_us}\\n' > $KPERF_OUT/t.csv"
        for arm, time_us in (("a", 100), ("b", 50))
    ]
    assert "there is no arm 'c'" in cli.refuses("ab", *arms, "--reference", "c")
    assert cli("ab", *arms, "--rounds", 3, "--reference", "b").stdout.startswith("a is slower than b, at +100.0 %")
