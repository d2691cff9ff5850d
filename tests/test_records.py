import hashlib

import pytest

from tests.support import CORPUS, by_label, needs_corpus, read_csv, record, write


@needs_corpus
def test_the_published_gb10_page_is_reproduced(either, tmp_path):
    expected = read_csv(CORPUS / "records/gb10-glm.expected.csv")
    names = {row["kernel"] for row in expected if row["section"] == "plan"}
    either("ingest", CORPUS / "records/gb10-glm.toml")
    either("plan", "add", "glm", write(tmp_path / "plan.txt", "\n".join(names)))
    rows = {row["record_hash"]: row for row in either.rows("table", "--plan", "glm")}
    assert (len(names), len(rows)) == (11, 62)
    for page in expected:
        row = rows[page["record_hash"]]
        assert [row[key] for key in ("section", "label", "regime", "shape", "roof")] == [
            page[key] for key in ("section", "kernel", "regime", "shape", "bound")
        ]
        assert (row["line_start"] + 3000, row["line_end"] + 3000) == (int(page["line_start"]), int(page["line_end"]))
        for ours, theirs in (("time_us", "time_us"), ("floor_us", "floor_us"), ("sol_pct", "pct_of_floor")):
            assert row[ours] == pytest.approx(float(page[theirs]), abs=0.0056)


@needs_corpus
def test_mixed_records_agree_and_ignore_a_quoted_solo_time(cli):
    rows = cli.load(CORPUS / "records/gb10-mixed.toml")
    assert len(rows) == 21
    assert not [row for row in rows if "mismatch" in row["flags"]]
    [segment] = [row for row in rows if row["label"].endswith("dense_seg_pipe_m2")]
    assert (segment["own_us"], round(segment["recoverable_us"], 1)) == (None, 10.8)
    assert cli.value("SELECT number FROM record_keys WHERE key = 'energy_j'") == 0.00431338


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("", "\r\n"), ("\ufeff", "\r\n")])
def test_lines_and_hash_cover_the_record_alone(cli, tmp_path, start, line_end):
    first = '[[m]] # one\nkernel = "a" # [not a table\n# inside\ntime_us = 1\nnotes = """\n[[m]]\n\n"""\nx = [\n[1],\n]\n[m.sub]\ny = 2\n'
    second = "[[ m ]]\nkernel = 'b'\ntime_us = 2\n"
    text = f"{start}# title\n\n{first}\n# after\n{second.rstrip()}".replace("\n", line_end)
    rows = cli.load(write(tmp_path / "m.toml", text))
    assert [(row["line_start"], row["line_end"]) for row in rows] == [(3, 15), (18, 20)]
    assert [row["record_hash"] for row in rows] == [
        hashlib.sha256(raw.encode()).hexdigest()[:12] for raw in (first, second)
    ]
    assert rows[0]["source_sha256"] == hashlib.sha256(text.encode()).hexdigest()


def test_clauses_of_notes_and_the_keys_that_override_them(cli, tmp_path):
    notes = (
        "n=1,200 calls, 12.5% of regime kernel time; Peak class BF16; other (median solo 9 us); median solo 0.00 us (x)"
    )
    base = {"file": "a/b/gemv.cu", "regime": "decode · M=2", "bytes": 4502400, "flops": 989500000, "notes": notes}
    keyed = record(**base, label="keyed", calls=3, own_us=90, peak_class="fp32", shape="M=3", traced_share_pct=50)
    rows = cli.load(write(tmp_path / "m.toml", record(kernel="model::k", **base) + keyed))
    names = ("label", "regime", "shape", "calls", "own_us", "traced_share_pct", "peak_class")
    assert [[row[name] for name in names] for row in rows] == [
        ["gemv::k", "decode", "M=2", 1200, 0, 12.5, "bf16"],
        ["keyed", "decode", "M=3", 3, 90, 50, "fp32"],
    ]
    assert (rows[0]["recoverable_us"], rows[0]["flags"]) == (0, "overlapped")
    assert rows[1]["recoverable_pct"] == pytest.approx(50 * (100 - 989.5 / 57.2716) / 100)


def test_an_op_replaces_bytes_and_flops(cli, tmp_path):
    keys = {"op": "gemm", "M": 2, "N": 4096, "K": 768, "dtype": "bf16", "author": "x"}
    text = record(label="right", wdtype="nvfp4", **keys) + record(label="slip", wdtyp="nvfp4", **keys)
    result = cli("ingest", write(tmp_path / "m.toml", text))
    rows = by_label(cli.sql("SELECT * FROM kernels"))
    assert (rows["right"]["bytes"], rows["right"]["flops"]) == (1788928, 12582912)
    assert rows["right"]["shape"] == "op=gemm wdtype=nvfp4 M=2 N=4096 K=768 dtype=bf16"
    assert (rows["slip"]["floor_us"], rows["slip"]["time_us"]) == (None, 100)
    assert "no key 'wdtyp' (did you mean 'wdtype'?)" in result.stderr


def test_stated_floors_are_checked_and_never_used(cli, tmp_path):
    stated = [{"pct_of_floor": 10.4}, {"pct_of_floor": 10.6}, {"floor_us": 20}]
    rows = cli.load(write(tmp_path / "m.toml", "".join(record(bytes=45024000, **keys) for keys in stated)))
    assert [(row["floor_us"], row["flags"]) for row in rows] == [(10, ""), (10, "mismatch"), (10, "mismatch")]


def test_every_fault_is_listed_with_its_line_and_nothing_is_stored(cli, tmp_path):
    text = record() + record(time_us=0, bytes=-1) + record(time_us=None, time_ms=3) + record(kernel=None, time_us="1,5")
    path = write(tmp_path / "m.toml", text)
    assert cli.refuses("ingest", path).replace(f"error: {path}", "").splitlines()[1:] == [
        ":8: time_us must be a positive, finite number of µs, without quotes, not 0",
        ":9: bytes must be a number from 0 to 2^63, without quotes, not -1",
        ":10: [[m]] has no time_us; add it (it has 'time_ms')",
        ':14: [[m]] has no name; add kernel = "…" or label = "…"',
        ":16: time_us must be a positive, finite number of µs, without quotes, not '1,5'",
    ]
    assert cli.rows("runs") == []


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "0e-20", "true", "1,5", "1 us"])
def test_a_bad_time_names_its_line(cli, tmp_path, value):
    assert "m.toml:3: " in cli.refuses(
        "ingest", write(tmp_path / "m.toml", f'[[m]]\nkernel = "k"\ntime_us = {value}\n')
    )


def test_keys_may_be_in_any_letter_case(cli, tmp_path):
    [row] = cli.load(write(tmp_path / "m.txt", '[[M]]\nKernel = "k"\nTIME_US = 2\nBytes = 249000\nHardware = "GB10"\n'))
    assert (row["hardware"], row["sol_pct"]) == ("gb10", 50)


def test_an_edit_makes_a_version_and_keeps_unchanged_hashes(either, tmp_path):
    path = write(tmp_path / "m.toml", record(kernel="a") + record(kernel="b"))
    original, before = path.read_text(), by_label(either.load(path))
    after = by_label(either.load(write(path, "# new\n" + record(kernel="a", time_us=5) + record(kernel="b"))))
    assert after["b"]["record_hash"] == before["b"]["record_hash"]
    assert after["b"]["line_start"] == before["b"]["line_start"] + 1
    assert after["a"]["record_hash"] != before["a"]["record_hash"]
    assert [(run["run"], run["is_current"]) for run in either.rows("runs")] == [("m", False), ("m", True)]
    assert by_label(either.load(write(path, original))) == before
    assert [row["file"] for row in either.rows("verify")] == ["same", "superseded"]


def test_an_empty_label_gives_way_to_the_kernels_name(cli, tmp_path):
    assert [row["label"] for row in cli.load(write(tmp_path / "m.toml", record(label=" ")))] == ["k"]


@pytest.mark.parametrize(
    ("line", "cause"), [('notes =\xa0"a"', "a no-break space"), ("notes = \u201ca\u201d", "a curly quote")]
)
def test_a_pasted_character_is_named(cli, tmp_path, line, cause):
    output = cli("ingest", write(tmp_path / "m.toml", record() + line), code=2).output
    assert "m.toml:5: not valid TOML" in output
    assert cause in output
