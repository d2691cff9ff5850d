"""A night's folder is one command: its meta.json, its test results, its floors and its series."""

import gzip
import json
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.queries import inventory, series
from kperf.records import ReadOptions
from kperf.workflows import reading
from tests.nights import COMMIT, CRASH, case, suite, timings, write_night
from tests.support import CORPUS, needs_corpus, record, write
from tests.test_properties import mutated

ATTENTION = {"op": "FancyAttentionFwdOp"}
MISMATCH = '<failure message="Tensor-likes are not close!"/>'


def night(day=22, **options):
    return write_night(Path(f"nights/n{day}"), f"2026-08-{day:02}", **options)


def verdicts(cli):
    rows = cli.sql("SELECT impl, workload, correct FROM kernels WHERE correct IS NOT NULL")
    return {(row["impl"], row["workload"]): bool(row["correct"]) for row in rows}


def shown_runs(cli, *arguments):
    return list(dict.fromkeys(row["run"] for row in cli.rows(*arguments)))


def test_a_folder_is_one_run_with_its_commit_date_gpu_versions_and_correctness(either):
    assert either("ingest", night()).stdout.splitlines()[:-1] == [
        "Stored run bench_results-2026-08-22 (junit): 6 measurements, on h200.",
        "  Series bench_results, measured on 2026-08-22, at commit 202608225316, with 2 versions and settings.",
        "  Rows of ours: 2 correct, 0 wrong, 1 untested.",
        "  100.0 % of the GPU time has a floor.",
    ]
    [run] = either.rows("runs")
    assert (run["series"], run["measured_at"]) == ("bench_results", "2026-08-22 00:00:00")
    assert either.sql("SELECT section, key, value FROM run_environment WHERE section <> 'other' ORDER BY 1") == [
        {"section": "environment", "key": "cuda", "value": "13.2"},
        {"section": "packages", "key": "torch", "value": "2.13.0"},
    ]
    assert "Already stored" in either("ingest", "nights").stdout
    assert "Already stored" in either("ingest", "nights/n22/bench_results.xml").stdout
    assert [row["ok"] for row in either.rows("verify")] == [True]


@pytest.mark.parametrize(
    "meta",
    [
        {"git_sha": COMMIT, "timestamp": "2026-08-22T20:30:00+02:00", "gpu_name": "NVIDIA H200"},
        {"Commit": f" {COMMIT} ", "Date": "2026/8/22 18:30", "GPU": ["NVIDIA H200", "NVIDIA H200"]},
        {"git": {"commit": COMMIT}, "created_at": 1787423400, "gpus": [{"name": "NVIDIA H200", "index": 0}]},
        {"commitHash": COMMIT, "date": "Sat, 22 Aug 2026 18:30:00 GMT", "device": "cuda:0", "env": {"gpu": "h200"}},
        {"revision": COMMIT, "date": "2026-08-22 18:30:00 +0000", "environment": {"device_name": "NVIDIA H200"}},
    ],
)
def test_other_spellings_of_the_keys(cli, meta):
    cli("ingest", night(meta=meta))
    [run] = cli.rows("runs")
    assert (run["commit_sha"], run["measured_at"]) == (COMMIT, "2026-08-22 18:30:00")
    assert cli.value("SELECT DISTINCT hardware FROM kernels") == "h200"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "meta.json",
            '{\n"date": "01/02/2026"}',
            "meta.json:2: date is '01/02/2026', which is not a date with the year",
        ),
        ("meta.json", '{"commit": 1234567}', "meta.json:1: commit is 1234567, which cannot name a commit"),
        ("meta.json", '{"gpu": ["H100", "H200"]}', "meta.json:1: gpu is ['H100', 'H200'], which cannot name a gpu"),
        ("meta.json", '{"commit": "ab', "meta.json:1: not valid JSON"),
        ("test_results.xml", "<testsuite><testcase", "test_results.xml:1: not valid XML"),
        ("test_results.xml", "<testsuite/>", "test_results.xml: has no JUnit testcase"),
        ("test_results.xml", "", "test_results.xml:1: not valid XML"),
    ],
)
def test_a_night_with_a_damaged_file_is_not_stored_and_the_others_are(cli, name, text, message):
    night(21)
    write(night() / name, text)
    assert message in cli.refuses("ingest", "nights")
    assert [run["run"] for run in cli.rows("runs")] == ["bench_results-2026-08-21"]


def test_a_night_without_results_is_an_error_and_an_unrelated_meta_file_is_skipped(cli):
    night(21)
    for path in night().glob("*.xml"):
        path.unlink()
    assert "n22/meta.json: describes a night, but no results" in cli.refuses("ingest", "nights")
    write(Path("nights/n22/meta.json"), '{"vocab_size": 50304}')
    assert "Skipped nights/n22/meta.json" in cli("ingest", "nights").stderr


@pytest.mark.parametrize(("named", "subject"), [("Torch", "torch"), ("Fix the GEMM", "ours")])
def test_meta_may_name_the_subject_and_the_series(cli, named, subject):
    result = cli("ingest", night(meta={"subject": named, "series": "gemm", "hardware": {"gpu": "h200"}}))
    assert {(row["subject"], row["hardware"]) for row in cli.rows("impls", "--run", "gemm")} == {(subject, "h200")}
    assert ("Ignored the night's subject" in result.stderr) == (subject == "ours")
    assert "meta.json has no key for the commit" in result.stderr


@pytest.mark.parametrize("name", ["meta.json", "test_results.xml"])
def test_a_mutated_companion_is_read_or_refused_by_name(name):
    folder = night(tests=[case("test_a[x]", MISMATCH, **ATTENTION), case("test_a[y]", "<error>gone</error>")])
    options = ReadOptions(meta=folder / "meta.json", test_results=(folder / "test_results.xml",))
    original = (folder / name).read_text()
    chance = random.Random(name)
    refusals = []
    for _ in range(200):
        write(folder / name, mutated(original, chance))
        result = reading.attempt(folder / "bench_results.xml", options)
        if isinstance(result, KperfError):
            refusals.append(str(result))
    assert 3 < len(refusals) < 200
    assert all(name in message for message in refusals)


def test_gzipped_files_and_subfolders(cli):
    folder = night()
    for path in list(folder.iterdir()):
        target = folder / ("" if path.suffix == ".json" else path.stem) / f"{path.name}.gz"
        write(target, gzip.compress(path.read_bytes()))
        path.unlink()
    assert "Rows of ours: 2 correct" in cli("ingest", folder).stdout
    assert shown_runs(cli, "impls") == ["bench_results-2026-08-22"]


def test_options_win_over_the_files(cli):
    options = ("--commit", "mine", "--hardware", "h100-sxm", "--run", "r", "--series", "s", "--subject", "torch")
    result = cli("ingest", night(), *options, "--clear", "test-results")
    [run] = cli.rows("runs")
    assert (run["run"], run["commit_sha"], run["series"], verdicts(cli)) == ("r", "mine", "s", {})
    assert {(row["hardware"], row["subject"]) for row in cli.rows("impls")} == {("h100", "torch")}
    assert "The file names another GPU, NVIDIA H200" in result.stderr


def test_a_file_named_alone_is_read_alone_unless_its_companions_are_named(cli):
    folder = night()
    cli("ingest", folder / "bench_results.xml")
    assert [(run["run"], run["commit_sha"]) for run in cli.rows("runs")] == [("bench_results", None)]
    meta = (folder / "meta.json").rename("about.json")
    cli("ingest", folder / "bench_results.xml", "--meta", meta, "--test-results", folder / "test_results.xml")
    assert (cli.value("SELECT commit_sha FROM runs")[:8], len(verdicts(cli))) == ("20260822", 2)
    assert "together with the benchmark results" in cli.refuses("ingest", folder / "test_results.xml")


def test_results_left_over_from_another_night_are_refused(cli):
    cli("ingest", night(21))
    shutil.copy("nights/n21/bench_results.xml", night())
    assert "is identical to run bench_results-2026-08-21" in cli.refuses("ingest", "nights/n22")
    assert [run["measured_at"][:10] for run in cli.rows("runs")] == ["2026-08-21"]


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ([case("test_a[x]", **ATTENTION), case("test_b[y]", MISMATCH, **ATTENTION)], {"small": False, "large": False}),
        ([case("test_a[x]", **ATTENTION), case("test_a[y]", MISMATCH)], {"small": False, "large": False}),
        ([case("test_fancy_scan[y]", MISMATCH)], {"long": False}),
        (
            [case("test_a[small-fp16]", **ATTENTION), case("test_a[large-fp16]", MISMATCH, **ATTENTION)],
            {"small": True, "large": False},
        ),
        ([case("test_a[x]", **ATTENTION), case("test_a[y]", "<error>no GPU</error>")], {}),
        ([case("test_a[x]", "<skipped/>", **ATTENTION), case("test_fancy_scan")], {}),
    ],
)
def test_which_rows_a_test_decides(cli, tests, expected):
    cli("ingest", night(tests=tests))
    assert verdicts(cli) == {("ours", workload): verdict for workload, verdict in expected.items()}


def test_a_wrong_row_is_reported_and_has_no_floor_or_rank_and_survives_an_export(cli):
    tests = [case("test_a[x]", MISMATCH, **ATTENTION), case("test_other", "<failure>boom</failure>")]
    warnings = cli("ingest", night(tests=tests)).stderr
    assert "2 correctness tests failed (FancyAttentionFwd, test_other). The first message: Tensor-likes" in warnings
    assert "No row is marked for test_other" in warnings
    assert [(row["ratio_band"], row["sol_pct"]) for row in cli.rows("impls")][:2] == [("wrong", None)] * 2
    assert cli.value("SELECT message FROM test_problems WHERE op IS NULL") == "boom"
    before = verdicts(cli)
    cli("export", "bench_results", "-o", "again.toml")
    cli("rm", "bench*")
    cli("ingest", "again.toml")
    assert verdicts(cli) == before


def test_the_tests_are_of_the_library_even_if_a_rival_is_the_subject(cli):
    cli("ingest", night(tests=[case("t", MISMATCH, op_module="ours.ops", **ATTENTION)]), "--subject", "torch")
    assert {impl for impl, _ in verdicts(cli)} == {"ours"}


def test_a_crash_is_stored_with_its_op_and_message(either):
    night(21)
    night(22, crashed=["large", "long"])
    either("ingest", "nights")
    with Store(either.db).reading() as connection:
        problems = series.test_problems(connection, series.nights(connection)["run_id"].tolist())
    message = "CUDA error: an illegal memory access"
    assert problems[["suite", "op", "workload", "dtype", "outcome", "message"]].to_numpy().tolist() == [
        ["benchmark", "FancyAttentionFwd", "large", "float16", "failed", message],
        ["benchmark", "FancyScanFwd", "long", "float16", "failed", message],
    ]
    assert "2 benchmark tests failed in bench_results-2026-08-22" in either("impls").stderr


def test_a_night_in_which_everything_crashed_is_stored_and_reported_until_the_next(cli):
    night(21)
    night(22, crashed=["small", "large", "long"])
    cli("ingest", "nights")
    assert [run["measurements"] for run in cli.rows("runs")] == [6, 0]
    for command in ("impls", "top", "table"):
        assert "3 benchmark tests failed in bench_results-2026-08-22" in cli(command).stderr
    cli("ingest", night(23))
    assert "failed" not in cli("impls").stderr


def test_the_subject_does_not_change_when_the_first_case_times_only_a_rival(cli):
    both = timings("ours", 1, 0, 8) | timings("torch", 2, 0, 8)
    cases = case("t[a]", **timings("torch", 2, 0, 8)), case("t[b]", **both), case("t[c]", **both), case("t[d]", CRASH)
    cli("ingest", write(Path("r.xml"), suite(*cases)))
    assert {row["subject"] for row in cli.rows("impls")} == {"ours"}


def test_commands_show_the_newest_night_of_each_gpu_unless_asked_for_more(either):
    other_gpu = night(20, meta={"commit": COMMIT, "date": "2026-08-20", "gpu": "NVIDIA H100 80GB HBM3"})
    either("ingest", night(22), night(21), other_gpu)
    names = [f"bench_results-2026-08-{day}" for day in (20, 21, 22)]
    for command in ("impls", "top", "table"):
        assert sorted(shown_runs(either, command)) == [names[0], names[2]]
        assert "Series bench_results has 1 earlier run, not shown" in either(command).stderr
        assert sorted(shown_runs(either, command, "--run", "bench_results")) == [names[0], names[2]]
        assert sorted(shown_runs(either, command, "--run", "*")) == names
        assert shown_runs(either, command, "--run", names[1]) == [names[1]]
    with Store(either.db).reading() as connection:
        assert list(series.nights(connection)["run"]) == names
        assert list(inventory.run_facets(connection)["run"]) == names[::-1]


def test_a_night_that_names_no_gpu_is_superseded_by_any_later_one(cli):
    cli("ingest", night(21, meta={"date": "2026-08-21"}), night(22))
    assert shown_runs(cli, "impls") == ["bench_results-2026-08-22"]


def test_tables_with_one_name_are_a_series_only_if_something_orders_them(cli):
    def table(folder, time_us):
        return write(Path(folder, "results.csv"), f"op,impl,time_us\nsum,a,{time_us}\nsum,b,9\n")

    cli("ingest", table("x", 1), table("y", 2))
    assert shown_runs(cli, "impls") == ["results", "results-2"]
    cli("ingest", table("z", 3), table("shard", 4), "--commit", "abc")
    assert shown_runs(cli, "impls") == ["results-3", "results-4"]
    assert shown_runs(cli, "impls", "--run", "results") == ["results"]
    assert "The newest of its series is results-4." in cli("impls", "--run", "results").stderr


def test_a_stated_type_gives_a_compute_floor(cli):
    rows = cli.load(night())
    assert [(row["bound"], round(row["sol_pct"], 1)) for row in rows if row["impl"] == "ours"] == [
        ("compute", 40),  # 98.95 GFLOP at 989.5 TFLOP/s is 100 of 250 µs
        ("compute", 50),
        ("memory", 50),
    ]
    work = {"bytes": 1000, "flops": 10**9}
    types = {"a": "bf16", "b": "float8_e4m3fn", "c": "int32", "d": "bool", "e": None, "fp8_attention": "fp16"}
    text = "".join(record(label=label, dtype=dtype, **work) for label, dtype in types.items())
    assert [(row["peak_class"], row["flags"]) for row in cli.load(write(Path("m.toml"), text))[6:]] == [
        ("bf16", ""),
        ("fp8", ""),
        ("fp32", ""),
        ("fp32", ""),
        (None, "partial_floor"),
        ("fp16", "estimated"),
    ]
    classes = [row["peak_class"] for row in cli.load("m.toml", "--dtype", "tf32")[6:]]
    assert classes == ["bf16", "fp8", "fp32", "fp32", "tf32", "fp16"]


def test_most_to_recover_lists_the_subject_alone(cli):
    cli("ingest", night())
    assert [(row["impl"], row["workload"]) for row in cli.rows("top")] == [
        ("ours", "large"),
        ("ours", "small"),
        ("ours", "long"),
    ]
    result = cli("top")
    assert "Most to recover" in result.stdout and "torch" not in result.stdout
    assert "Not ranked: 3 rows of the subject's alternatives" in result.stderr


def test_a_rival_without_a_floor_is_no_gap_in_the_advice(cli):
    slow_rival = timings("torch", 99, 0, 8) | {"torch_timing": "events"}
    path = write(Path("r.xml"), suite(case("t[a-fp16]", **timings("ours", 1, 0, 10**9), **slow_rival)))
    cli("ingest", path, "--hardware", "h200")
    for arguments in (["top"], ["advise"], ["advise", path, "--hardware", "h200"]):
        assert "CUPTI" not in cli(*arguments).stdout
    cli("ingest", path, "--subject", "torch")
    assert "CUPTI" in cli("advise").stdout


def test_a_long_source_text_is_compressed_and_still_shown_and_verified(cli):
    folder = night()
    cli("ingest", folder)
    assert cli.value("SELECT max(length(raw_text)) FROM measurement") == 0
    [row] = cli.rows("explain", 3)
    assert (
        row["raw_text"] == (folder / "bench_results.xml").read_text().splitlines(keepends=True)[row["line_start"] - 1]
    )
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("UPDATE measurement_text SET data = substr(data, 1, 50)")
    assert [row["bad_records"] for row in cli.rows("verify", code=1)] == [6]


def test_refresh_keeps_what_the_night_gave(cli):
    cli("ingest", night(crashed=["long"]))
    views = ("runs", "run_environment", "test_problems")
    before = [cli.sql(f"SELECT * FROM {view}") for view in views], verdicts(cli)
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("UPDATE run SET read_by = '1'")
    assert "Runs read again: 1." in cli("refresh").stdout
    assert ([cli.sql(f"SELECT * FROM {view}") for view in views], verdicts(cli)) == before


@needs_corpus
def test_the_real_night(cli):
    folder = CORPUS / "nightly"
    cli("ingest", folder)
    [run] = cli.rows("runs")
    meta = json.loads((folder / "meta.json").read_text())
    assert (run["commit_sha"], run["measured_at"][:10], run["measurements"]) == (meta["commit"], meta["date"], 3408)
    [attention] = cli.sql(
        "SELECT * FROM implementations WHERE op = 'GroupedQueryAttentionFwd' "
        "AND workload = 'llama-70b-long' AND dtype = 'float16'"
    )
    assert (round(attention["sol_pct"]), attention["bound"], attention["correct"]) == (43, "compute", True)
    assert Path(cli.db).stat().st_size < 6e6
