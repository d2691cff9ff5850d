import json
from pathlib import Path

import pytest

from kperf.dashboard.figures import gains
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
