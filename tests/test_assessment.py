"""Every command gives the same step, the same ranking and the same verdict, and no gain breaks physics."""

import json
import shutil
import sqlite3
from contextlib import closing
from itertools import accumulate
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from hypothesis import given
from hypothesis import strategies as st

import kperf
from kperf import version
from kperf.advice import ranking, remedies
from kperf.db.store import Store
from kperf.migrations.versions import r0004_steady_step_and_advice_version as migration
from kperf.parsing import files
from kperf.queries import provenance
from tests.support import ADD, CORPUS, DEMO, ENCODER, Cli, PyTorch, h200, needs_corpus, record, steps, write

on_sqlite = pytest.mark.parametrize("demo", ["sqlite"], indirect=True)
GLM = ("--run", "gb10-glm", "--regime", "decode KV≈1k")


def ordered(parts_us, changes):
    """Each change is a remedy and the times that it leaves of some parts. Returns (remedy, gain left, main change)."""

    def gain_us(indices):
        left = {part: min([us, *(changes[i][1].get(part, us) for i in indices)]) for part, us in parts_us.items()}
        return sum(parts_us.values()) - sum(left.values())

    candidates = [ranking.Candidate(remedies.catalog()[name], gain_us([i])) for i, (name, _) in enumerate(changes)]
    names = [name for name, _ in changes]
    return [
        (
            names[place.candidate],
            place.gain_left_us,
            None if place.alternative_to is None else names[place.alternative_to],
        )
        for place in ranking.order(candidates, gain_us)
    ]


def test_the_largest_gain_comes_first_and_a_milder_remedy_is_its_alternative():
    changes = [("allow-tf32", {"gemms": 30}), ("pin-memory", {"copies": 0}), ("autocast", {"gemms": 10})]
    assert ordered({"gemms": 60, "copies": 10}, changes) == [
        ("autocast", 50, None),
        ("allow-tf32", 0, "autocast"),
        ("pin-memory", 10, None),
    ]


def test_a_specific_fix_comes_before_a_general_one_that_saves_the_same_time():
    parts = {"attention": 50, "small ops": 20}
    changes = [("compile", {"attention": 10, "small ops": 5}), ("fused-attention", {"attention": 10})]
    assert ordered(parts, changes) == [("fused-attention", 40, None), ("compile", 15, None)]


@given(
    st.dictionaries(
        st.sampled_from(sorted(remedies.catalog())),
        st.dictionaries(st.sampled_from("abcd"), st.integers(0, 99), min_size=1),
        max_size=12,
    )
)
def test_every_change_is_listed_once_and_the_gains_left_add_up(changes):
    places = ordered(dict.fromkeys("abcd", 100), list(changes.items()))
    applied = [name for name, _, main in places if not main]
    left_us = sum(min([100, *(changes[name].get(part, 100) for name in applied)]) for part in "abcd")
    assert sorted(name for name, _, _ in places) == sorted(changes)
    assert sum(gain_us for _, gain_us, main in places if not main) == 400 - left_us
    for position, (_, _, main) in enumerate(places):
        assert main is None or main == next(name for name, _, of in reversed(places[:position]) if not of)


@on_sqlite
def test_the_best_set_is_the_ranking_and_what_if_agrees_with_it(demo):
    assessments = [found for found in kperf.Database(demo.db).assess() if len(found.stages) > 1]
    assert len(assessments) >= 3
    for assessment in assessments:
        findings = [stage.finding for stage in assessment.stages]
        assert findings == assessment.main_findings
        where = {"run": assessment.regime.run.name, "regime": assessment.regime.name}
        [together] = kperf.Database(demo.db).what_if([finding.position for finding in findings], **where).itertuples()
        gains_us = list(accumulate(finding.gain_left_us for finding in findings))
        assert together.gain_us == pytest.approx(gains_us[-1], rel=0.01)
        assert together.new_step_us == pytest.approx(findings[-1].best_step_us, rel=0.01)


@on_sqlite
def test_top_advise_and_explain_agree_on_records(demo):
    findings, rows = demo.rows("advise", *GLM), demo.rows("top", *GLM)
    assert [row["id"] for row in rows[: len(findings)]] == [finding["measurement_id"] for finding in findings]
    [explained] = demo.rows("explain", rows[0]["id"])
    assert "It is finding 1" in explained["cause"] and "near its floor" not in explained["cause"]


@on_sqlite
def test_no_row_promises_more_than_its_own_time(demo):
    with Store(demo.db).reading() as connection:
        ids = [row["id"] for row in demo.sql("SELECT id FROM kernels WHERE run IN ('gb10-glm', 'overlap')")]
        explained = [provenance.explain(connection, id_) for id_ in ids]
    with_cause = [found for found in explained if found.cause]
    assert len(with_cause) > 10
    for found in with_cause:
        assert found.cause.saved_us * found.record.weight <= found.record.added_us


def test_a_share_of_records_is_taken_of_busy_time_and_not_of_overlapping_kernels(cli):
    common = {"calls": 10, "bytes": 45024000, "flops": 0, "traced_share_pct": 50}
    hidden = record(kernel="hidden", own_us=0.0, **common)
    cli("ingest", write(Path("m.toml"), record(kernel="main", own_us=100.0, **common) + hidden))
    result = cli("what-if", "--row", 1, "--row", 2, "--target-sol", 20, "--format", "json")
    assert json.loads(result.stdout)[0]["speedup"] == pytest.approx(2)
    assert "busy time, about 1 ms" in result.stderr


def test_what_if_says_that_it_assumes_fusion(cli):
    [norm] = [row for row in cli.load(h200("legacy.sqlite")) if (row["regime"], row["label"]) == ("decode", "norm")]
    result = cli("what-if", "--row", norm["id"], "--regime", "decode", "--format", "json")
    [predicted] = json.loads(result.stdout)
    assert predicted["fused_launches"] == 56
    assert predicted["gain_us"] - predicted["launch_gain_us"] <= norm["recoverable_step_us"] < predicted["gain_us"]
    assert "fused into one kernel, which removes 56 launches per step" in result.stderr


def with_a_slow_step(name, slow_us, number=6):
    trace, now = PyTorch(), 0
    for step in range(number):
        length_us = slow_us if step == 2 else 1000 + step
        trace.range(f"ProfilerStep#{step}", now, now + length_us)
        trace.kernel(ADD, now + length_us - 905, now + length_us - 5, now + length_us - 910)
        trace.call("cudaDeviceSynchronize", now + length_us - 900, now + length_us - 1)
        now += length_us
    return trace.save(name)


def test_every_command_reports_the_steady_step(either):
    assert "5 steps of 1.00 ms" in either("ingest", with_a_slow_step("t", 50_000)).stdout
    [assessment] = kperf.Database(either.db).assess()
    [split], [view] = either.rows("steps"), either.sql("SELECT * FROM regimes")
    assert assessment.step_us == pytest.approx(1003, rel=0.01)
    assert [split["step_us"], view["step_us"], sum(assessment.breakdown)] == pytest.approx([assessment.step_us] * 3)
    assert view["step_with_outliers_us"] == pytest.approx(9170, rel=0.01)
    waits_us = sum(row["wait_us"] for row in either.rows("steps", "--waits") if not row["in_outlier"])
    in_sql_us = either.value("SELECT sum(wait_us) FROM waits WHERE NOT in_outlier")
    assert [waits_us, in_sql_us, view["step_us"] - view["busy_us"]] == pytest.approx([split["idle_us"]] * 3)


def test_a_regression_in_one_step_of_each_capture_fails_the_gate(cli):
    for number in range(4):
        cli(
            "ingest",
            with_a_slow_step(f"base-{number}", 1002 + number),
            with_a_slow_step(f"new-{number}", 50_000 + number),
        )
    assert (
        "step (with outliers) in ProfilerStep is 8" in cli("check", "--base", "base-*", "--new", "new-*", code=1).stdout
    )


@on_sqlite
def test_a_waiting_rank_has_no_findings_and_its_what_if_is_the_jobs(demo):
    assert [row["run"] for row in demo.sql("SELECT DISTINCT run FROM findings WHERE run LIKE 'rank%'")] == ["rank2"]
    assert [row["kind"] for row in demo.rows("advise", "--run", "rank0")] == ["cannot_judge"]


@needs_corpus
def test_tuning_a_waiting_rank_saves_no_more_than_tuning_the_pace(cli):
    cli("ingest", CORPUS / "public/ranks/megatron-tp8")
    gains_us = {}
    for rank in cli.sql("SELECT run, sets_pace FROM ranks ORDER BY sets_pace DESC, wait_us DESC LIMIT 2"):
        rows = [f"--row={row['id']}" for row in cli.rows("top", "--run", rank["run"], "-n", 3)]
        gains_us[bool(rank["sets_pace"])] = cli.rows("what-if", "--run", rank["run"], *rows)[0]["gain_us"]
    assert gains_us[False] <= gains_us[True] + 1


def test_a_rank_gets_findings_again_when_its_job_is_gone(cli):
    cli("ingest", DEMO / "late-loader")
    cli("rm", "rank1", "rank2", "rank3")
    alone = Cli("alone.db")
    alone("ingest", DEMO / "late-loader/rank0.json.gz")
    query = "SELECT step_us, untraced_step_us, (SELECT count(*) FROM findings) AS findings FROM regimes"
    assert cli.sql(query) == alone.sql(query)


@needs_corpus
def test_the_largest_gain_leads_and_no_range_reaches_a_step_of_nothing(cli):
    cli("ingest", CORPUS / "scripts/finetune.json.gz")
    findings = cli.rows("advise")
    assert findings[0]["gain_us"] == max(finding["gain_us"] for finding in findings)
    [result] = cli.rows("what-if", *(f"--finding={row['position']}" for row in findings if row["best_order"]))
    assert result["step_us"] - result["gain_high_us"] > 8000  # the GEMMs alone need 7.8 ms in bf16


def test_no_rows_means_that_nothing_is_left(cli):
    unknown = steps(lambda trace, now: trace.kernel("mine", now + 2, now + 998, now + 1, grid=10**5), 1000)
    [row] = cli.rows("advise", unknown)
    assert (row["kind"], row["gain_us"]) == ("cannot_judge", 0)
    assert row["change"].startswith("kperf cannot judge the 100 % of the GPU time that has no floor")
    at_floor = write(Path("m.toml"), record(bytes=440_000_000, flops=0))
    assert (cli.rows("advise", at_floor), kperf.assess(at_floor)[0].verdict) == ([], "near_limit")


@pytest.fixture
def edit_data(tmp_path, monkeypatch):
    """Returns a function that replaces text in a copy of the bundled data."""
    data = shutil.copytree(files.DATA, tmp_path / "data", ignore=shutil.ignore_patterns("demo"))
    monkeypatch.setattr(files, "DATA", data)
    caches = (version.current, version.current_advice, remedies._document, remedies.catalog, remedies.offered)

    def edit(name, old, new):
        text = (data / name).read_text()
        assert old in text
        (data / name).write_text(text.replace(old, new, 1))
        for cached in caches:
            cached.cache_clear()

    yield edit
    for cached in caches:
        cached.cache_clear()


@pytest.mark.parametrize(
    ("name", "old", "new", "changes_reader", "changes_advice"),
    [
        ("remedies.toml", "[autocast]", "# A comment.\n[autocast]", False, False),
        ("ops.toml", "\n[op.", "\n# A comment.\n[op.", False, False),
        ("libraries.toml", 'assumes = "', 'assumes = "reworded: ', False, False),
        ("remedies.toml", 'action = "Use mixed precision', 'action = "Reworded', False, True),
        ("efficiencies.toml", "0.82", "0.83", False, True),
        ("models.toml", "= true", "= false", True, False),
    ],
)
def test_a_version_changes_only_with_what_it_stands_for(edit_data, name, old, new, changes_reader, changes_advice):
    before = version.current(), version.current_advice()
    edit_data(name, old, new)
    assert (version.current() != before[0], version.current_advice() != before[1]) == (changes_reader, changes_advice)


def test_new_wording_reaches_stored_runs_without_their_files_and_keeps_baselines(cli, edit_data, tmp_path):
    copy = shutil.copy(DEMO / "bert-fp32.json.gz", tmp_path)
    cli("ingest", copy)
    Path(copy).unlink()
    edit_data("remedies.toml", 'action = "Use mixed precision', 'action = "Reworded')
    cli("ingest", DEMO / "bert-tf32.json.gz")
    assert "Gone: GEMMs run in fp32" in cli("compare", "--base", "bert-fp32", "--new", "bert-tf32").stdout
    stored = "SELECT action FROM findings WHERE run = 'bert-fp32' AND position = 1"
    assert (cli.rows("advise", "--run", "bert-fp32")[0]["action"], cli.value(stored)) == (
        "Reworded",
        "Use mixed precision",
    )
    assert "Recomputed the advice of 1 run." in cli("refresh").stderr
    assert cli.value(stored) == "Reworded"


def test_the_migration_gives_stored_runs_their_steady_step(cli):
    """The tables of today's database are filled as kperf_0003 left them."""
    cli("ingest", with_a_slow_step("t", 50_000), h200("legacy.sqlite"))
    query = "SELECT step_us, busy_us, idle_pct, host_wait_us, steady_steps FROM regimes ORDER BY run, regime"
    expected = cli.sql(query)
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute(
            "UPDATE timeline SET kept_steps = NULL, kept_span_us = NULL, kept_busy_us = NULL, kept_host_us = NULL"
        )
    with Store(cli.db).writing() as connection, Operations.context(MigrationContext.configure(connection)):
        migration._fill_steady_totals()
    assert cli.sql(query) == [pytest.approx(row) for row in expected]


def test_explain_gives_the_finding_that_advise_gives_for_a_row(cli):
    cli("ingest", ENCODER / "eager-1.sqlite")
    first, *_ = cli.rows("advise")
    [explained] = cli.rows("explain", cli.value("SELECT id FROM kernels WHERE label = 'attention'"))
    assert first["remedy"] == "fused-attention"
    assert explained["cause"].startswith(first["title"])
    assert f"Change: {first['change']} It is finding 1," in explained["cause"]


def test_a_change_that_keeps_little_of_its_gain_stays_if_that_is_much_of_the_rest():
    catalog = remedies.catalog()
    candidates = [ranking.Candidate(catalog["cuda-graph"], 900), ranking.Candidate(catalog["compile"], 500)]
    _, fusion = ranking.order(candidates, lambda indices: 950, step_us=1000)
    assert (fusion.gain_left_us, fusion.alternative_to) == (50, None)
    _, fusion = ranking.order(candidates, lambda indices: 950, step_us=10_000)
    assert fusion.alternative_to == 0
