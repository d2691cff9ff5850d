"""The Python API, and what importing it loads."""

import subprocess
import sys

import pytest

import kperf
from kperf.queries.frames import records
from tests.support import DEMO, H200, Cli, h200, write


@pytest.mark.parametrize(
    "program", ["from kperf.cli import main", "import kperf; kperf.op, kperf.regime, kperf.annotate"]
)
def test_help_and_annotations_load_nothing_heavy(program):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"], text=True
    ).split()
    assert {"pandas", "numpy", "sqlalchemy", "dash", "torch"}.isdisjoint(loaded)


def test_the_python_api(tmp_path):
    db = kperf.Database(tmp_path / "api.db")
    assert db.ingest(h200("legacy.sqlite"), h200("fused.sqlite"), tags="t") == ["legacy", "fused"]
    db.add_plan("new", from_run="fused")
    best = db.top(run="legacy", regime="decode").iloc[0]
    assert (best["label"], best["section"]) == ("norm", "outside")
    assert round(db.steps(run="legacy", regime="decode")["idle_pct"].iloc[0]) == 79
    assert [
        len(table)
        for table in (db.runs(), db.compare("legacy", "fused"), db.history("norm"), db.impls(), db.experiments())
    ] == [2, 20, 4, 0, 0]
    assert db.sql("SELECT count(*) AS n FROM kernels")["n"].tolist() == [40]
    with pytest.raises(kperf.KperfError, match="no such file"):
        db.ingest(H200 / "absent")


@pytest.mark.parametrize("demo", ["sqlite"], indirect=True)
def test_the_api_gives_what_the_commands_print(demo):
    db, config = kperf.Database(demo.db), DEMO / "decoder.config.json"
    trace = DEMO / "bert-fp32.json.gz"
    gate = db.check(base="base-*", new="slow-*")
    pairs = [
        (records(gate.rows), demo.rows("check", "--base", "base-*", "--new", "slow-*", code=1)),
        ([db.explain(7)], demo.rows("explain", 7)),
        (records(kperf.limit(config, "h200", [1, 8])), demo.rows("limit", config, "--hardware=h200", "--batch=1,8")),
        (records(kperf.advise(trace, db=demo.db)), demo.rows("advise", trace)),
        (records(db.advise(run="rank0")), demo.rows("advise", "--run", "rank0")),
        (records(db.experiment("per-block-counts")), demo.rows("experiment", "show", "per-block-counts")),
        (records(db.jobs()), demo.rows("jobs")),
        (records(db.plans()), demo.rows("plan", "list")),
        (records(db.hardware()), demo.rows("hardware", "list")),
        (records(db.verify("legacy")), demo.rows("verify", "legacy")),
        (db.export("gb10-glm"), demo("export", "gb10-glm").stdout),
        (db.sites("fused"), demo("sites", "fused").stdout),
        (db.timeline([1], run="legacy"), demo("timeline", "--run", "legacy", "--finding", 1).stdout),
    ]
    for ours, printed in pairs:
        assert ours == printed and len(ours)
    assert (gate.verdict, kperf.assess(trace)[0].verdict) == ("fail", "findings")


def test_the_api_keeps_a_database(tmp_path):
    db = kperf.Database(tmp_path / "api.db")
    db.ingest(h200("fused.sqlite"), DEMO / "per-block-counts.json")
    db.add_plan("engine", from_run="fused")
    assert db.add_hardware(write(tmp_path / "gpu.toml", "[hardware.mine]\nbandwidth_gbs = 100\n")) == ["mine"]
    db.set_experiment("per-block-counts", decision="kept")
    db.remove_hardware("mine")
    db.remove_plan("engine")
    assert db.remove("fused") == ["fused"]
    db.copy(tmp_path / "copy.db")
    copy = kperf.Database(tmp_path / "copy.db")
    assert (copy.experiments()["decision"].tolist(), len(copy.plans()), len(copy.table())) == (["kept"], 0, 0)
    assert "mine" not in copy.hardware().to_string()


def test_an_ab_test_and_a_report(tmp_path):
    db = kperf.Database(tmp_path / "api.db")
    cells = db.ab(arms={"old": "sleep 0.3", "new": "true"}, rounds=3, save="nap", decision="kept")
    assert cells["arm"].tolist() == ["old", "new"]
    assert cells["geomean_change_pct"].iloc[1] < -50
    assert db.experiments()[["experiment", "decision"]].values.tolist() == [["nap", "kept"]]
    db.ingest(h200("fused.sqlite"))
    assert (
        db.report(format="markdown", run="fused")
        == Cli(tmp_path / "api.db")("report", "--run", "fused", "--format", "markdown").stdout
    )
    with pytest.raises(kperf.KperfError, match="html or markdown"):
        db.report(format="pdf")
