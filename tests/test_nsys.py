import json
import os
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import kperf
from kperf import limits
from kperf.ingest.nsys import sqlite_tables
from kperf.records import ReadOptions
from kperf.records.names import short_name
from kperf.workflows import reading
from tests.support import CORPUS, H200, Export, by_label, h200, needs_corpus, read_csv, write

FIGURES = ("calls", "launches", "time_us", "own_us", "total_own_us", "bytes", "flops")


@pytest.mark.parametrize("name", ["fused", "legacy", "overlap", "two-process", "train", "graph-node", "graph-prebuilt"])
def test_h200_exports_match_the_independent_reading(cli, name):
    rows = cli.load(h200(f"{name}.sqlite"))
    kernel = {row["id"]: row["name"] for row in cli.sql("SELECT * FROM measurement_kernels")}
    ours = {
        (
            str(r["process"]),
            r["regime"],
            r["phase"],
            kernel[r["id"]] if r["kind"] == "kernel" else r["label"],
            r["shape"],
        ): r
        for r in rows
    }
    expected = read_csv(H200 / f"expected/{name}.csv")
    assert len(rows) == len(expected)
    for theirs in expected:
        row = ours[
            theirs["process"], theirs["regime"], theirs["phase"], theirs["kernel"] or theirs["label"], theirs["shape"]
        ]
        assert row["label"].startswith(theirs["label"])
        assert row["hardware"] == "h200"
        stated = {key: float(theirs[key]) for key in FIGURES if theirs[key]}
        assert {key: row[key] for key in stated} == pytest.approx(stated, abs=1e-3)


@pytest.mark.parametrize("name", ["fused", "train"])
def test_kernel_totals_match_nsys_stats(cli, name):
    cli("ingest", h200(f"{name}.sqlite"))
    ours = cli.sql("SELECT name, sum(launches) AS n, sum(total_us) AS us FROM measurement_kernels GROUP BY name")
    theirs = read_csv(H200 / f"expected/{name}.kern_sum.csv")
    assert {r["name"]: (r["n"], round(r["us"] * 1000)) for r in ours} == {
        r["Name"]: (int(r["Instances"]), int(r["Total Time (ns)"])) for r in theirs
    }


def test_a_kernel_that_waits_has_little_to_recover(cli):
    cli("ingest", h200("overlap.sqlite"))
    read, combine = cli.rows("top", "--regime", "pdl")
    assert (read["label"], combine["label"], combine["flags"]) == ("read", "combine", "overlapped")
    assert combine["recoverable_us"] == pytest.approx(0.544)


def test_opaque_graphs_keep_their_time_and_name_the_flag(cli):
    message = cli("ingest", h200("graph-opaque.sqlite")).stderr
    assert "100.0 % of the GPU time is hidden" in message
    assert "--cuda-graph-trace=node" in message
    [graph] = cli.rows("table", "--regime", "decode")
    assert (graph["label"], graph["calls"], graph["flags"]) == ("[graph]", 20, "no_floor")


def test_an_export_is_left_untouched(cli, tmp_path):
    path = write(tmp_path / "odd ?#%/a?b.sqlite", h200("fused.sqlite").read_bytes())
    stamp = path.stat().st_mtime_ns
    assert len(cli.load(path)) == 20
    assert (list(path.parent.iterdir()), path.stat().st_mtime_ns) == ([path], stamp)


def test_no_secret_or_path_of_the_capture_reaches_the_database(cli, tmp_path):
    path = shutil.copyfile(h200("fused.sqlite"), tmp_path / "t.sqlite")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "insert into TARGET_INFO_SYSTEM_ENV(globalVid, devStateName, name, nameEnum, value) values (0, '', 'DeviceEnvironment', 0, 'TOKEN=s3cr3t')"
        )
        db.execute("insert into META_DATA_CAPTURE values ('PROCESS_0:ARGUMENT_0', '--key=s3cr3t')")
        db.execute("insert into StringIds values (99999, 'curl -u s3cr3t')")
        db.execute("update META_DATA_EXPORT set value = '/home/s3cr3t/x' where name like '%PATH%'")
    assert "s3cr3t" not in cli("ingest", path).output
    stored = (tmp_path / "test.db").read_bytes()
    assert b"s3cr3t" not in stored
    assert os.fsencode(tmp_path) not in stored


def test_a_truncated_export_is_refused(cli, tmp_path):
    assert "truncated or damaged" in cli.refuses(
        "ingest", write(tmp_path / "t.sqlite", h200("fused.sqlite").read_bytes()[:200_000])
    )


def test_control_characters_in_a_range_do_not_shift_the_others(cli, tmp_path):
    export = Export().range("a\x1f", 0, 5).range("\x1f\x1e", 6, 8).range("decode", 10, 20).kernel("k", 14, 16, 13)
    assert places(cli, export, tmp_path) == {"k": ("decode", "")}


def test_a_report_needs_nsys_or_gets_the_command(cli, tmp_path, monkeypatch):
    report = write(tmp_path / "my run.nsys-rep", b"NVIDIA Tegra Profiler Report 1\0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert f"nsys export -t sqlite --include-blobs=true -o '{tmp_path}/my run.sqlite' '{report}'" in cli.refuses(
        "ingest", report
    )
    write(tmp_path / "nsys", f'#!/bin/sh\n/bin/cp "{h200("fused.sqlite")}" "$5"\n').chmod(0o755)
    assert {(row["run"], row["source_file"]) for row in cli.load(report)} == {("my run", "my run.nsys-rep")}


def places(cli, export, tmp_path, *options):
    return {
        row["label"]: (row["regime"], row["phase"]) for row in cli.load(export.save(tmp_path / "t.sqlite"), *options)
    }


def test_ranges_of_every_kind(cli, tmp_path):
    export = Export().range("library", 0, 500, domain=1).range("mark", 0, None, kind=34)
    export.range("iteration7", 10, 50, kind=60).range("fp8", 11, 20).range("foreign bytes=8", 12, 15, domain=1)
    export.kernel("a", 14, 16, 13).kernel("borrower", 17, 18, 16, tid=2).kernel("other_process", 17, 18, 16, pid=2)
    export.kernel("late", 60, 61, 30).kernel("orphan", 20, 21).range("x=1", 70, 80).kernel("keyed", 72, 73, 71)
    export.range("endless #3", 100, None).kernel("last", 110, 120, 105)
    assert places(cli, export, tmp_path) == {
        "foreign": ("iteration", "fp8"),
        "borrower": ("iteration", "fp8"),
        "other_process": ("", ""),
        "late": ("iteration", ""),
        "orphan": ("", ""),
        "keyed": ("", ""),
        "last": ("endless", ""),
    }
    assert {row["regime"]: row["step_us"] for row in cli.sql("SELECT * FROM regimes")} == {
        "iteration": 51,
        "endless": 20,
    }
    warnings = " ".join(row["warning"] for row in cli.rows("runs", "--warnings"))
    assert "1 of its ranges never end" in warnings
    assert "1 of 7 launches" in warnings


def test_a_pattern_chooses_the_regimes(cli, tmp_path):
    export = Export().range("main", 0, 100).range("run decode b=2", 10, 50).range("mlp", 11, 20)
    export.kernel("a", 14, 16, 13).kernel("b", 60, 61, 59)
    assert places(cli, export, tmp_path, "--regime-pattern", r"run (\w+)") == {"a": ("decode", "mlp"), "b": ("", "")}


def test_the_innermost_op_wins_and_a_call_is_the_union_of_its_launches(cli, tmp_path):
    export = Export().range("outer bytes=8", 0, 50).range("inner bytes=4", 10, 20)
    export.kernel("a", 100, 110, 11).kernel("b", 105, 112, 12, stream=8).kernel("c", 120, 121, 13).kernel(
        "d", 130, 131, 30
    )
    rows = by_label(cli.load(export.save(tmp_path / "t.sqlite")))
    assert [(row["launches"], row["time_us"]) for row in (rows["inner"], rows["outer"])] == [(3, 13), (1, 1)]


def test_key_order_and_type_spelling_do_not_split_a_measurement(cli, tmp_path):
    export = Export().sequence(("c op=copy n=8 dtype=bf16", "k"), ("c dtype=torch.bfloat16, n=8, op=copy", "k"))
    [row] = cli.load(export.save(tmp_path / "t.sqlite"))
    assert (row["calls"], row["bytes"]) == (2, 32)


def test_collectives_come_last_and_get_no_dram_floor(cli, tmp_path):
    export = Export().range("step", 0, 100).range("sync bytes=1000000", 1, 3).range("upload bytes=64", 6, 8)
    export.kernel("ncclDevKernel_AllReduce(x)", 10, 60, 2, stream=9).kernel("compute", 20, 50, 5).copy(1, 64, 70, 80, 7)
    rows = by_label(cli.load(export.save(tmp_path / "t.sqlite")))
    assert {label: (row["own_us"], row["floor_us"]) for label, row in rows.items()} == {
        "sync": (20, None),
        "compute": (30, None),
        "upload": (10, None),
    }
    [step] = cli.rows("steps")
    assert [step[key] for key in ("step_us", "comm_us", "outside_us", "idle_us")] == pytest.approx([100, 20, 40, 40])
    assert {row["label"]: row["idle_step_us"] for row in cli.rows("steps", "--gaps")} == {"sync": 10, "upload": 10}


def test_copies_have_the_floor_of_memory_or_of_the_link(cli, tmp_path):
    rows = by_label(cli.load(Export().copy(8, 10**6, 0, 1).copy(1, 10**6, 10, 30).save(tmp_path / "t.sqlite")))
    assert (rows["[memcpy DtoD]"]["shape"], rows["[memcpy DtoD]"]["bytes"]) == ("bytes=1000000", 2 * 10**6)
    assert (rows["[memcpy HtoD]"]["floor_us"], rows["[memcpy HtoD]"]["rate_gbs"]) == (15.625, 50)  # PCIe 5


def test_a_host_that_runs_ahead_is_not_called_the_limit(cli, tmp_path):
    export = Export().range("forward", 0, 2).range("backward", 3, 4).range("backward", 5, 6)
    export.kernel("f", 1, 90, 1).kernel("b", 90, 95, 3).kernel("b", 95, 100, 5)
    cli("ingest", export.save(tmp_path / "t.sqlite"))
    [step] = cli.rows("steps", "--regime", "backward")
    assert [step[key] for key in ("steps", "step_us", "busy_us", "other_us", "idle_us")] == [2, 5, 5, 0, 0]
    assert "The host" not in cli("top").stdout


def test_an_unknown_gpu_uses_the_exports_bandwidth_and_an_unnamed_one_gets_a_hint(cli, tmp_path):
    calls = ("c bytes=1000000", "k"), ("g op=gemm M=1 N=64 K=64 dtype=bf16", "k")
    rows = by_label(cli.load(Export("NVIDIA GeForce RTX 9999").sequence(*calls).save(tmp_path / "a.sqlite")))
    assert (rows["c"]["hardware"], rows["c"]["floor_us"], rows["c"]["flags"]) == ("rtx-9999", 2, "")
    assert (rows["g"]["compute_floor_us"], rows["g"]["bound"], rows["g"]["flags"]) == (None, None, "partial_floor")
    assert "pass --hardware" in cli("ingest", Export(None).sequence(*calls).save(tmp_path / "b.sqlite")).stderr
    assert [row["floor_us"] for row in cli.rows("table", "--run", "b")] == [None, None]


def test_a_mistyped_op_warns_once_and_keeps_its_time(cli, tmp_path):
    export = Export().sequence(*[(f"p op=gem M={m} N=8 K=8 dtype=bf16", "k") for m in (1, 1, 2)])
    assert (
        cli("ingest", export.save(tmp_path / "t.sqlite")).stderr.count("unknown op 'gem' (did you mean 'gemm'?)") == 1
    )
    assert [(row["time_us"], row["flags"]) for row in cli.rows("table")] == [(5, "no_floor")] * 2


def test_launches_as_a_dataframe():
    launches = kperf.launches(h200("legacy.sqlite"))
    norm = launches[(launches["label"] == "norm") & (launches["regime"] == "decode")]
    assert (len(launches), len(norm), norm["call"].nunique(), norm["step_start_ns"].nunique()) == (2645, 1280, 160, 20)
    assert norm["own_us"].sum() == pytest.approx(2265.029)


@needs_corpus
def test_short_names_match_nsys_and_labels_distinguish_equal_short_names(cli):
    for path in [*CORPUS.glob("public/nsys/*"), *CORPUS.glob("h200/*.sqlite")]:
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
            query = "select distinct a.value, b.value from CUPTI_ACTIVITY_KIND_KERNEL join StringIds a on a.id = demangledName join StringIds b on b.id = shortName"
            assert [(full, short) for full, short in db.execute(query) if short_name(full) != short] == []
    rows = cli.load(CORPUS / "public/nsys/2024.5-a100-cloverleaf.sqlite")
    assert len({row["label"] for row in rows if row["kind"] == "kernel"}) == 102
    assert "par_ranged2d_kernel[PdV_kernel #2]" in cli("top").stdout


@needs_corpus
def test_two_gpus_and_launches_without_an_api_call():
    path = "nsys/2026.2-h100-two-gpus.sqlite"
    expected = json.loads((CORPUS / "public/expected.json").read_text())[path]
    kernels = kperf.launches(CORPUS / "public" / path).query("kind == 'kernel'")
    assert Counter(map(str, kernels["device"])) == expected["launches_by_device"]
    assert (~kernels["label"].str.startswith("aten::")).sum() == expected["launches_without_runtime_call"]


def test_an_op_whose_range_contains_another_has_no_floor(cli):
    export = Export().range("block op=gemm M=4096 N=4096 K=4096 dtype=bf16", 0, 100).kernel("prepare", 5, 10, 1)
    export.range("copy op=copy n=1000 dtype=bf16", 20, 40).kernel("gemm", 25, 300, 21)
    rows = by_label(cli.load(export.save(Path("t.sqlite"))))
    assert (rows["block"]["floor_us"], rows["copy"]["bytes"]) == (None, 4000)
    assert "contains another op's" in rows["block"]["floor_note"]


@pytest.mark.parametrize("name", ["train.sqlite", "graph-node.sqlite", "two-process.sqlite"])
def test_many_cores_and_chunks_read_the_same_as_one(monkeypatch, name):
    def read_on(cores, rows):
        monkeypatch.setattr(limits, "cores", lambda: cores)
        monkeypatch.setattr(sqlite_tables, "_CHUNK_ROWS", rows)
        return reading.read(h200(name), ReadOptions())

    assert read_on(16, 50) == read_on(1, 10**6)
