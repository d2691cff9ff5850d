"""`verify`."""

import re
import sqlite3
from contextlib import closing

import pytest

from tests.support import DEMO, Cli, h200, record, write


def test_verify(cli, tmp_path):
    path = write(tmp_path / "m.toml", record())
    cli("ingest", path, h200("fused.sqlite"))
    cli("verify")
    write(path, record(time_us=1))
    assert "has changed" in cli("verify", code=1).stdout
    path.unlink()
    assert [row["file"] for row in cli.rows("verify")] == ["missing", "same"]
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute("UPDATE measurement SET raw_text = raw_text || ' ' WHERE id = 1")
    assert "the text of measurement 1 (line 1) does not match its hash" in cli("verify", code=1).stdout


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fused.sqlite", "measurement SET time_us = time_us * 2 WHERE id = 1"),
        ("fused.sqlite", "timeline SET span_us = span_us * 2"),
        ("gb10-glm.toml", "measurement SET time_us = 1 WHERE id = 1"),
        ("h200-reductions.csv", "measurement SET time_us = 1 WHERE id = 1"),
        ("per-block-counts.json", "experiment_cell SET median_us = 1 WHERE position = 0"),
    ],
)
def test_an_altered_figure_fails(cli, name, change):
    cli("ingest", DEMO / name)
    cli("verify")
    with closing(sqlite3.connect(cli.db)) as db, db:
        db.execute(f"UPDATE {change}")
    assert re.search("altered|does not match its stored text", cli("verify", code=1).stdout)


def test_a_source_that_has_changed_is_never_ok(cli, tmp_path):
    original = h200("fused.sqlite").read_bytes()
    cli("ingest", path := write(tmp_path / "t.sqlite", original))
    write(path, h200("overlap.sqlite").read_bytes())
    assert [(row["ok"], row["file"]) for row in cli.rows("verify", code=1)] == [(False, "changed")]
    cli("ingest", path)
    assert [(row["ok"], row["file"]) for row in cli.rows("verify")] == [(None, "replaced"), (True, "same")]
    for damaged in (original[:9000], original + b"x"):
        write(path, damaged)
        cli("verify", code=1)


def test_a_copy_on_the_other_engine_verifies(cli, either):
    source = Cli("source.db")
    source("ingest", h200("fused.sqlite"), DEMO / "gb10-glm.toml", DEMO / "per-block-counts.json")
    source("copy", either.db)
    assert [row["ok"] for row in either.rows("verify")] == [True] * 3
