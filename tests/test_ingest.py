"""`ingest`, and which run a file becomes."""

import hashlib
from pathlib import Path

from kperf.parsing import files
from tests.support import DEMO, Cli, h200, record, write


def test_ingest_summarises_and_names_the_next_command(cli):
    assert cli("ingest", h200("fused.sqlite")).stdout == (
        "Stored run fused (nsys): 20 measurements, 1,265 launches, on h200.\n"
        "  decode: 20 steps of 3.38 ms, 76 % idle (74 % waiting for the host).\n"
        "  prefill: 3 steps of 6.53 ms, 14 % idle (13 % waiting for the host).\n"
        "  97.5 % of the GPU time has a floor.\n"
        "  2.5 % has no floor: no op or bytes are declared for it.\n"
        "First finding: The step is limited by kernel launch overhead. "
        "Fixing that saves about 1.6 ms per step (1.36 ms to 1.65 ms), a 2.85× speed-up.\n"
        'Capture the step with `torch.cuda.graph` and replay it, or use `model = torch.compile(model, mode="reduce-overhead")`. '
        "With `reduce-overhead`, each replay overwrites the last one's outputs. "
        "Call `torch.compiler.cudagraph_mark_step_begin()` before each step, and clone any tensor that outlives a step, "
        "such as a hidden state or a mask that the model caches. "
        'The KV cache needs a fixed size, which `cache_implementation="static"` gives it in Hugging Face\'s `generate`.\n'
        f"Next: kperf top --run fused --db {cli.db}\n"
    )


def test_the_same_bytes_change_nothing_and_a_trace_never_replaces_another(either, tmp_path):
    first, second = (
        write(tmp_path / f"{name}/t.sqlite", h200(f"{name}.sqlite").read_bytes()) for name in ("fused", "overlap")
    )
    before = either.load(first, "--commit", "abc", "--tag", "b", "--tag", "a")
    assert either.load(first) == before
    assert "stored as run t-2" in either("ingest", second).stdout
    assert "Already stored" in either("ingest", second, "--run", "t").stdout
    again = either.load(first, "--hardware", "h100")
    assert min(row["id"] for row in again) > max(row["id"] for row in before)
    assert sorted((run["run"], run["commit_sha"], run["tags"]) for run in either.rows("runs")) == [
        ("t", "abc", "a,b"),
        ("t-2", None, None),
    ]


def test_rm_leaves_nothing_and_ids_are_never_reused(either):
    last = either.load(h200("fused.sqlite"))[-1]["id"]
    assert "did you mean 'fused'" in either.refuses("rm", "fused", "fusd")
    either("rm", "fus*")
    assert [
        either.value(f"SELECT count(*) FROM {table}") for table in ("measurement", "measurement_kernel", "timeline")
    ] == [0, 0, 0]
    assert either.load(h200("fused.sqlite"))[0]["id"] > last


def test_good_files_are_stored_and_each_bad_one_is_named(either, tmp_path):
    bad = [
        write(tmp_path / "bad.toml", record(time_us=-1)),
        tmp_path / "absent.csv",
        write(tmp_path / "odd.bin", b"\0\1"),
    ]
    message = either.refuses("ingest", bad[0], h200("fused.sqlite"), *bad[1:], h200("overlap.sqlite"))
    assert all(f"error: {path}" in message for path in bad)
    assert [run["run"] for run in either.rows("runs")] == ["fused", "overlap"]


def test_a_folder_skips_what_is_not_a_measurement(cli, tmp_path):
    for name, text in (
        ("a.toml", record()),
        ("notes.md", "x"),
        ("settings.toml", "x = 1"),
        (".hidden/b.toml", record(time_us=2)),
    ):
        write(tmp_path / name, text)
    for _ in range(2):  # the second time, the database is in the folder too
        assert "Skipped" in cli("ingest", tmp_path).stderr
    assert [run["run"] for run in cli.rows("runs")] == ["a"]


def test_workers_read_the_same_as_one_process(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("kperf.workflows.reading._MIN_BYTES_FOR_WORKERS", 0)
    paths = [*sorted(DEMO.glob("*.sqlite")), write(tmp_path / "bad.toml", record(time_us=0))]
    serial = Cli(tmp_path / "serial.db")
    assert cli.refuses("ingest", *paths, "-j2") == serial.refuses("ingest", *paths, "-j1")
    assert cli.rows("table") == serial.rows("table")


def test_a_hash_that_was_taken_ahead_and_not_used_is_forgotten():
    path = write(Path("m.toml"), "before")
    with files.hashing_ahead(path) as wait:
        wait()
    write(path, "after")
    assert files.sha256(path) == hashlib.sha256(b"after").hexdigest()
