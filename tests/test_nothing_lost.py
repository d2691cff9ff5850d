"""Ordinary commands that could discard a commit, an option, a run or a file."""

import resource
from functools import partial
from pathlib import Path

import pytest

import kperf
from tests.support import DEMO, Cli, h200, record, write

SITES = DEMO / "decoder.sites.toml"


def described(cli):
    return {run["run"]: (run["commit_sha"], run["tags"]) for run in cli.rows("runs") if run["is_current"]}


def test_a_stored_commit_changes_only_when_asked(cli):
    write(Path("traces/a.toml"), record())
    cli("ingest", "traces", "--commit", "c1")
    write(Path("traces/b.toml"), record(time_us=2))
    assert "stays at commit c1" in cli("ingest", "traces", "--commit", "c2").stderr
    cli("ingest", "traces", "--commit", "c3", "--model", "m", "--tag", "t")
    assert described(cli) == {"a": ("c1", "t"), "b": ("c2", "t")}
    cli("ingest", "traces/a.toml", "--commit", "c3", "--replace-commit")
    kperf.Database(cli.db).ingest("traces/b.toml", clear=["commit", "tags"])
    assert described(cli) == {"a": ("c3", "t"), "b": (None, None)}


def test_options_that_are_left_out_stay_and_changed_ones_are_named(either):
    trace, rules = h200("graph-prebuilt.sqlite"), write(Path("rules.toml"), SITES.read_text())
    before = either.load(trace, "--sites", rules, "--model", "m")
    assert either.load(trace, "--tag", "t") == before
    said = either("ingest", trace, "--model", "n").stdout
    assert "--model was m, and is now n." in said
    assert "Kept --sites" in said
    assert [row["floor_us"] for row in either.sql("SELECT * FROM kernels ORDER BY id")] == [
        r["floor_us"] for r in before
    ]
    rules.unlink()
    either("ingest", trace, "--tag", "u")
    assert "pass --sites again, or --clear sites" in either.refuses("ingest", trace, "--model", "o")
    assert {(row["model"], row["op"]) for row in either.load(trace, "--clear", "sites")} == {("n", None)}
    assert "no option 'site'" in either.refuses("ingest", trace, "--clear", "site")


def test_two_documents_under_one_name_are_two_runs_with_their_own_versions(cli):
    paths = [write(Path(f"{name}/measurements.toml"), record(kernel=name)) for name in "ab"]
    for _ in range(2):
        assert [(row["run"], row["label"]) for row in cli.load(*paths, "--run", "x")] == [("x", "a"), ("x-2", "b")]
    write(paths[1], record(kernel="b", time_us=7))
    assert [(row["run"], row["time_us"]) for row in cli.load(paths[1], "--run", "x")] == [("x", 100), ("x-2", 7)]


@pytest.mark.parametrize("command", [["sites", "t"], ["export", "t"], ["report"], ["timeline"]])
def test_no_output_replaces_a_runs_source(cli, command):
    trace = write(Path("t.sqlite"), h200("fused.sqlite").read_bytes())
    cli("ingest", trace)
    Path("link").symlink_to(trace)
    assert "is the source of run t" in cli.refuses(*command, "-o", "link")
    assert trace.read_bytes() == h200("fused.sqlite").read_bytes()


def test_a_replaced_input_is_kept_and_scripts_may_run_again(cli):
    cli("ingest", h200("fused.sqlite"), h200("overlap.sqlite"))
    for text in ("first edit", "second edit"):
        write(Path("rules.toml"), text)
        for _ in range(2):
            cli("sites", "fused", "-o", "rules.toml")
            cli("report", "--run", "fused" if text == "first edit" else "overlap", "-o", "report.md")
    assert {path.name: path.read_text() for path in Path().glob("*.bak*")} == {
        "rules.toml.bak": "first edit",
        "rules.toml.bak2": "second edit",
    }
    cli("export", "fused", "-o", "m.toml")
    cli("ingest", "m.toml")
    assert "saved as m.toml.bak" in cli("export", "overlap", "-o", "m.toml").stderr


def test_a_full_disk_leaves_no_half_file_and_no_empty_backup(cli):
    cli("ingest", DEMO / "repeats", h200("legacy.sqlite"))
    write(Path("report.html"), "the last one")
    empty = Cli("empty.db")
    empty("ingest", write(Path("m.toml"), record()))
    room = Path(empty.db).stat().st_size + 8192  # enough for the schema

    def limit(room):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    before = set(Path().iterdir())
    for command, size in ((["copy", "backup.db"], room), (["report", "-o", "report.html"], 40_000)):
        process = cli.process(*command, preexec_fn=partial(limit, size))
        assert "Nothing was changed" in process.communicate()[1]
        assert process.returncode == 2
    assert set(Path().iterdir()) == before
    assert Path("report.html").read_text() == "the last one"
