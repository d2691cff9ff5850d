"""An upgrade reaches stored runs."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import create_engine

import kperf
from kperf import version
from kperf.db import migrate
from kperf.db.clone import clone
from kperf.db.store import Store
from tests.support import DEMO, ROOT, Cli, h200, write

RELEASED = ROOT / "tests/fixtures/databases"
OLDER = "An older kperf read"


@pytest.fixture
def first_release(either, tmp_path):
    """The database of the first release, on each engine, with the files of its trace beside it."""
    with (
        create_engine(f"sqlite:///{RELEASED / 'kperf_0001.db'}").connect() as old,
        Store(either.db)._transaction(write=True) as new,
    ):
        migrate.upgrade(new, "kperf_0001")
        clone(old, new)
    for name in ("graph-prebuilt.sqlite", "decoder.sites.toml"):
        shutil.copy(DEMO / name, tmp_path)
    return either


def test_the_first_release_opens_whole(first_release):
    for view, rows in json.loads((RELEASED / "kperf_0001.json").read_text()).items():
        names = [name for name in rows[0] if name != "ingested_at"]
        found = first_release.sql(f"SELECT {', '.join(names)} FROM {view}")
        assert len(found) == len(rows)
        assert all(
            pytest.approx({name: int(v) if isinstance(v := row[name], bool) else v for name in names})
            in [{name: each[name] for name in names} for each in rows]
            for row in found
        )
    for command in (
        "top",
        "table",
        "steps",
        "runs",
        "explain 1",
        "history norm",
        "compare --base table --new graph-prebuilt",
    ):
        assert OLDER in first_release(*command.split()).stderr


def test_refresh_reads_what_it_can_and_names_the_rest(first_release):
    cli = first_release
    before = cli.sql("SELECT run, run_id, commit_sha, tags, ingested_at FROM runs ORDER BY run_id")
    assert cli.sql("SELECT * FROM waits") == []
    result = cli("refresh")
    assert "Runs read again: 1. Already up to date: 0. Could not be read: 3." in result.stdout
    assert "table.csv is missing" in result.stderr
    assert cli.sql("SELECT run, run_id, commit_sha, tags, ingested_at FROM runs ORDER BY run_id") == before
    assert cli.value("SELECT count(*) FROM steps") == 20
    assert cli.value("SELECT count(*) FROM kernels WHERE label = 'norm' AND floor_us > 0") == 1  # its --sites
    assert OLDER not in cli("top", "--run", "graph-prebuilt").stderr
    assert "is missing" in cli.refuses("refresh", "table")
    assert kperf.Database(cli.db).refresh("graph*")["outcome"].tolist() == ["current"]


def test_rules_that_were_edited_do_not_refresh_a_run(first_release, tmp_path):
    (tmp_path / "decoder.sites.toml").chmod(0o644)
    (tmp_path / "decoder.sites.toml").write_text("")
    assert "decoder.sites.toml has changed" in first_release.refuses("refresh", "graph-prebuilt")


def test_ingest_reads_an_older_run_again_and_leaves_a_newer_one(cli, monkeypatch):
    cli("ingest", h200("fused.sqlite"))
    for reader, expected in ((version.READER + 1, "since an older kperf"), (version.READER, "Already stored")):
        monkeypatch.setattr(version, "READER", reader)
        monkeypatch.setattr(version, "current", lambda reader=reader: f"{reader}.0")
        assert expected in cli("ingest", h200("fused.sqlite")).stdout
    assert cli.value("SELECT count(*) FROM kernels") == 20


def test_an_override_gains_the_ceilings_that_were_added_since(cli):
    cli("hardware", "add", write(Path("mine.toml"), "[hardware.h200]\nbandwidth_gbs = 4000\n"))
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("DELETE FROM profile_ceiling WHERE name = 'gpu_link'")
    cli("refresh")
    ceilings = {row["ceiling"]: row["value"] for row in cli.rows("hardware", "show", "h200")}
    assert (ceilings["bandwidth"], ceilings["gpu_link"]) == (4000, 450)


def test_an_older_database_that_cannot_be_written_is_read_through_a_copy(cli, monkeypatch, tmp_path):
    original = (ROOT / "tests/fixtures/databases/kperf_0001.db").read_bytes()
    write(Path(cli.db), original)
    connect = sqlite3.connect  # permissions do not bind root, who may well run the tests
    monkeypatch.setattr(
        sqlite3, "connect", lambda name, **how: connect(str(name).replace("test.db?mode=rwc", "test.db?mode=ro"), **how)
    )
    assert "a temporary copy of it is read" in cli("runs").stderr
    cli("copy", "new.db")
    assert Cli("new.db").value("SELECT count(*) FROM kernels") == cli.value("SELECT count(*) FROM kernels") > 0
    assert "readonly" in cli.refuses("refresh")
    assert (Path(cli.db).read_bytes() == original, sorted(path.name for path in tmp_path.iterdir())) == (
        True,
        ["new.db", "test.db"],
    )
