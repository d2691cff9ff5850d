"""Other tools' benchmark results. Expected figures are worked out here, from what the small files hold."""

import json
import re
import shlex
from pathlib import Path

import pytest

import kperf
from kperf.errors import KperfError
from kperf.records import ReadOptions
from kperf.workflows.reading import read
from tests.support import CORPUS, needs_corpus, read_csv, record, write

PUBLIC = CORPUS / "public/benchmarks"
NORM = "rms_norm rows=2048 N={N} dtype=bf16"
TRITON = "N,Ours,Plain Torch\n1024.000000,0.010500,0.042000\n4096.000000,0.020000,0.030000\n"
LABELLED = TRITON.replace("Ours,Plain Torch", "Ours (ms),Plain Torch (ms)")
CONFIG = '"{""M"": 2048, ""H"": null, ""dtype"": ""torch.bfloat16""}"'
LONG = "kernel_name,lib,pass,metric,metric_unit,x_name,x_value,y_50,y_80,config,gpu_name,timestamp\n" + "".join(
    f"norm,{lib},{mode},{metric},{unit},H,1024,{y},{y * 1.5},{CONFIG},NVIDIA {gpu},2025-01-0{day}\n"
    for day, (lib, mode, metric, unit, y, gpu) in enumerate(
        [
            ("ours", "forward", "speed", "ms", 0.25, "H200"),
            ("torch", "forward", "speed", "ms", 0.5, "H200"),
            ("ours", "backward", "speed", "ms", 1.25, "H200"),
            ("torch", "backward", "speed", "ms", 3.75, "H200"),
            ("ours", "forward", "memory", "MB", 16.5, "H200"),
            ("ours", "forward", "speed", "us", 125.0, "B200"),
            ("torch", "forward", "speed", "us", 500.0, "B200"),
        ],
        1,
    )
)
NAMED = ("--column", "impl=lib", "--column", "time=y_50")
SPEED = {"column": ["impl=lib", "time=y_50"], "where": "metric=speed"}
LINES = '{"op": "sum", "impl": "a", "shape": "8x64", "dtype": "f32", "time_us": 2.5}\n' * 2
LINES = LINES.replace('"a"', '"b"', 1).replace("2.5", "5", 1)


def gbench(name, time, unit="us", **more):
    return {"name": name, "iterations": 10, "real_time": time, "cpu_time": 2 * time, "time_unit": unit, **more}


def aggregate(name, kind, time):
    return gbench(f"{name}_{kind}", time, run_type="aggregate", aggregate_name=kind)


GOOGLE = json.dumps(
    {
        "context": {"num_cpus": 4},
        "benchmarks": [
            *(gbench("BM_norm/ours/8/N:64/repeats:3", time, run_type="iteration") for time in (5, 90, 7)),
            aggregate("BM_norm/ours/8/N:64/repeats:3", "mean", 34),
            aggregate("BM_norm/ours/8/N:64/repeats:3", "stddev", 48),
            aggregate("BM_norm/plain/8/N:64", "mean", 22),
            aggregate("BM_norm/plain/8/N:64", "median", 21),
            gbench("BM_copy/1", 2, "ms", bytes_per_second=1e9),
            gbench("BM_copy/2/manual_time", 2e6, "ns", bytes_per_second=1e9),
            gbench("BM_copy/3/threads:2", 1, "s", bytes_per_second=1e9, threads=2),
            gbench("BM_broken", 0, error_occurred=True, error_message="no device"),
            gbench("BM_later", 0, skipped=True, skip_message="too big"),
            {"name": "BM_copy_BigO", "run_type": "aggregate", "aggregate_name": "BigO", "real_coefficient": 3.0},
        ],
    }
)
GOOGLE_CSV = """2025-01-01T10:00:00+00:00
Run on (4 X 3000 MHz CPU s)
Load Average: 0.52, 0.58, 0.59
name,iterations,real_time,cpu_time,time_unit,bytes_per_second,items_per_second,label,error_occurred,error_message
"BM_a/8",100,2.5,2.5,us,4e+06,,,,
"BM_a/8",100,3.5,3.5,us,2.85714e+06,,,,
"BM_a/8_mean",2,3,3,us,3.4e+06,,,,
"BM_a/8_stddev",2,0.7,0.7,us,1e+05,,,,
"BM_a_BigO",,1.5,1.5,N,,,,,
"BM_b",,,,,,,,true,"no device"
"BM_row_mean",5,1.25,1.25,ms,,,,,
"""


def case(name, median, params=None, **more):
    stats = {"median": median, "mean": 2 * median, "min": median / 2, "rounds": 5, "iterations": 2}
    return {"name": name, "fullname": f"t.py::{name}", "params": params, "stats": stats, "group": None, **more}


PYTEST = json.dumps(
    {
        "machine_info": {},
        "benchmarks": [
            case(f"test_norm[{f}-64]", time, {"f": f"UNSERIALIZABLE[<function {f} at 0x7f{at}>]", "N": 64})
            for at, (f, time) in enumerate([("ours", 1e-5), ("plain", 4e-5)])
        ],
    }
)


def state(kind, seconds):
    summaries = {"nv/cold/time/gpu/mean": seconds, "nv/cold/bw/global/bytes_per_second": 8 / seconds}
    return {
        "name": kind,
        "device": 0,
        "axis_values": [{"name": k, "value": v} for k, v in {"Kind": kind, "T": "F16", "Side": "512"}.items()],
        "summaries": [{"tag": k, "data": [{"name": "value", "value": str(v)}]} for k, v in summaries.items()],
    }


NVBENCH = json.dumps(
    {
        "devices": [{"id": 0, "name": "NVIDIA H200"}],
        "benchmarks": [{"name": "mm", "states": [state("ours", 1e-5), state("cublas", 2e-5)]}],
    }
)


def reading(text, **options):
    return read(write(Path("t.txt"), text), ReadOptions.of(options))


def rows(text, **options):
    rows = reading(text, **options).measurements
    return [(row.subject.label, row.subject.shape, row.subject.impl, row.times.time_us) for row in rows]


def test_a_triton_report_gets_ranks_and_floors(either):
    stored = either.load(write(Path("norm.csv"), TRITON), "--unit", "ms", "--op", NORM, "--hardware", "h200")
    assert [row["bytes"] for row in stored] == [2 * (2 * 2048 + 1) * n for n in (1024, 1024, 4096, 4096)]
    assert [(r["op"], r["workload"], r["dtype"], r["best_other"], r["ratio"]) for r in either.rows("impls")] == [
        ("rms_norm", "N=1024", "bf16", "Plain Torch", 4),
        ("rms_norm", "N=4096", "bf16", "Plain Torch", 1.5),
    ]
    assert all(row["floor_us"] for row in stored)


@pytest.mark.parametrize(
    ("header", "cells", "options", "shape"),
    [
        ("N,A (us),B (us)", "8.000000,2.000000,3.000000", {}, "N=8"),
        ("N,A (Time (us)),B (Time (us))", "8,2,3", {"unit": "us"}, "N=8"),
        ("N,A (runtime),B (runtime)", "8,2,3", {"unit": "us"}, "N=8"),
        ("N,A_us,B_ms,A (GB/s)", "8,2,0.003,900", {"column": "shape=N"}, "N=8"),
        ("N,p,A (us),B (us),A-min (us),A-max (us)", "8,0.100000,2,3,1,4", {}, "N=8 p=0.1"),
        ("B0,S,causal,A,B,A-min,Diff", "8,16.0,True,0.002,0.003,0.001,0.001", {"unit": "ms"}, "B0=8 S=16 causal=True"),
        ("N,p,A,B", "8,0.5,2,3", {"unit": "us", "column": "shape=N,p"}, "N=8 p=0.5"),
        ("N;A (ms);B (ms)", "1024,000000;0,002000;0,003000", {}, "N=1024"),
    ],
)
def test_tritons_headers(header, cells, options, shape):
    assert rows(f"{header}\n{cells}\n", **options) == [("t", shape, "A", 2), ("t", shape, "B", 3)]


def test_tables_saved_by_spreadsheets_or_pasted_are_read():
    assert rows(f"```\n{LABELLED}```\n") == rows(f"My run, on Monday\n\n{LABELLED}") == rows(LABELLED)
    assert rows("A (us),B (us),N\n2,3,8\n", unit="us") == rows("N,A (us),B (us),Remarks\n8,2,3,fine\n", unit="us")
    assert rows('note,n,t\n"two\nlines",8,2\nok,9,3\n', column="time=t", unit="us")[0] == ("t", "n=8", None, 2)


def test_a_missing_or_coarse_time_is_reported():
    warnings = " ".join(reading("N,A,B\n8.0,0.1,\n16.0,12.5,20.5\n", unit="ms").warnings)
    assert "line 2, B: no time" in warnings
    assert "line 2: a time has only one digit" in warnings


def test_a_long_table_ranks_within_one_pass_on_one_gpu(cli):
    told = cli("ingest", write(Path("t.csv"), LONG), *NAMED, "--where", "metric=speed").stderr
    assert "--where leaves out 1 of 7 rows" in told
    assert [(r["hardware"], r["workload"], r["dtype"], r["time_us"], r["ratio"]) for r in cli.rows("impls")] == [
        ("h200", "H=1024 pass=forward M=2048", "bf16", 250, 2),
        ("h200", "H=1024 pass=backward M=2048", "bf16", 1250, 3),
        ("b200", "H=1024 pass=forward M=2048", "bf16", 125, 4),
    ]


def test_one_op_for_different_rows_gives_a_warning():
    result = reading(LONG, **SPEED, op="rms_norm rows={M / 2} N={H} dtype={dtype}")
    assert {work.bytes for work in result.work} == {2 * (2 * 1024 + 1) * 1024}
    assert "differ in pass (forward, backward)" in " ".join(result.warnings)


def test_a_refusal_gives_flags_that_work(cli):
    path = write(Path("t.csv"), "provider,n,latency_ms,mem\na,8,0.5,1.5\nb,8,1.5,2.5\n")
    flags = re.search("ingest it with (.*)", cli.refuses("ingest", path))[1]
    cli("ingest", path, *shlex.split(flags))
    assert [(row["workload"], row["ratio"]) for row in cli.rows("impls")] == [("n=8", 3)]


def test_google_benchmark():
    result = reading(GOOGLE)
    assert [
        (m.subject.label, m.subject.shape, m.times.time_us, m.times.calls, m.stated.bytes) for m in result.measurements
    ] == [
        ("BM_norm", "case=ours arg0=8 N=64", 7, 30, None),
        ("BM_norm", "case=plain arg0=8 N=64", 21, None, None),
        ("BM_copy", "arg0=1", 2000, 10, 4_000_000),  # its rate is per second of the CPU's time
        ("BM_copy", "arg0=2 timer=manual_time", 2000, 10, 2_000_000),
        ("BM_copy", "arg0=3 threads=2", 1e6, 10, None),
    ]
    assert "BM_broken (no device), BM_later (too big)" in result.warnings[0]
    assert "BigO" in result.warnings[1]
    assert rows(GOOGLE, column="time=cpu_time")[0][3] == 14
    assert rows(GOOGLE_CSV) == [("BM_a", "arg0=8", None, 3), ("BM_row_mean", "", None, 1250)]


def test_a_cpu_benchmark_has_no_floor_without_hardware(cli):
    flags = ("--where", "name=*norm", "--column", "impl=case", "--op", "rms_norm rows={0} N={1} dtype=f32")
    stored = cli.load(write(Path("g.json"), GOOGLE), *flags)
    assert [(row["bytes"], row["floor_us"]) for row in stored] == [(4 * 17 * 64, None)] * 2
    assert [row["ratio"] for row in cli.rows("impls")] == [3]
    assert all(row["floor_us"] for row in cli.load("g.json", "--hardware", "h200"))


def test_rows_that_lack_a_field_of_the_op_say_so():
    result = reading(GOOGLE, op="rms_norm rows={0} N={N} dtype=f32")
    assert [work.no_floor for work in result.work] == [None] * 2 + ["it has no field N for --op"] * 3


def test_pytest_benchmark():
    assert rows(PYTEST) == [("test_norm", "f=ours N=64", None, 10), ("test_norm", "f=plain N=64", None, 40)]
    assert rows(PYTEST, column={"impl": "f", "time": "min"})[1] == ("test_norm", "N=64", "plain", 20)
    typed = PYTEST.replace('"N": 64', """"dtype": "UNSERIALIZABLE[<class 'numpy.float32'>]" """)
    assert rows(typed)[0][1] == "f=ours dtype=float32"
    grouped = [case(name, 1e-6, group="sort", extra_info={"gpu_ms": 3}) for name in ("test_a", "test_b")]
    text = json.dumps({"machine_info": {}, "benchmarks": grouped})
    assert rows(text, column=["impl=name", "time=gpu_ms"]) == [
        ("sort", "", "test_a", 3000),
        ("sort", "", "test_b", 3000),
    ]


def test_an_axis_of_nvbench_is_the_implementation_and_the_op_replaces_its_bytes(cli):
    op = "gemm M={Side} N={Side} K={Side} dtype={T}"
    stored = cli.load(write(Path("n.json"), NVBENCH), "--column", "impl=Kind", "--op", op)
    assert [(row["bytes"], row["flops"]) for row in stored] == [(6 * 512**2, 2 * 512**3)] * 2
    assert [(row["subject"], row["best_other"], row["ratio"]) for row in cli.rows("impls")] == [("ours", "cublas", 2)]


def test_a_timing_table_takes_the_options_too():
    text = "kernel,impl,N,params,time\nk,a,64,rows=8,2\nk,a,32,rows=8,1\n"
    result = reading(text, unit="us", op="rms_norm rows={rows} N={N} dtype=bf16")
    assert [work.bytes for work in result.work] == [2 * 17 * 64, 2 * 17 * 32]
    assert not result.warnings


def test_json_lines():
    assert [row[2:] for row in rows(LINES)] == [("b", 5), ("a", 2.5)]
    text = '{"cfg": {"n": 8}, "took": 2}\n\n{"cfg": {"n": 9}, "took": 3}\n'
    assert rows(text, column="time=took", unit="us") == [("t", "n=8", None, 2), ("t", "n=9", None, 3)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TRITON, {}, "does not state its unit. If it holds times"),
        (LABELLED, {"unit": "us"}, "t.txt:2: the file says that its times are in ms, not us"),
        (LABELLED.replace("ms", "GB/s"), {"unit": "ms"}, "holds GB/s, which is not a time"),
        (LABELLED.replace("ms", "TFLOPS"), {}, "holds TFLOPS, which is not a time"),
        ("N,A,B\n8,2,3\n", {"unit": "ns"}, "cannot tell the x columns from the implementations"),
        ("N,mean (ms),std (ms)\n8,2.5,0.5\n", {}, "ingest it with --column 'time=mean (ms)'"),
        ("N,own_us,floor_us\n8,2.5,0.5\n", {}, "a column for each implementation, with --column shape=N"),
        ("n,TB/s_median\n8,2.5\n", {"column": "time=TB/s_median", "unit": "s"}, "TB/s_median is not a time"),
        (LABELLED, {"op": "sum N={M}"}, "has no field 'M' for --op"),
        (LABELLED, {"op": "sum rows=1 N=1024 dtype=f32"}, "t.txt:3: N is 4096, but --op says 1024; write N={N}"),
        (LONG, {}, "--column time=y_50 --where metric_unit=ms --where metric_unit=us"),
        (LONG, {"column": "time=y_50"}, "t.txt:6: metric_unit is 'MB', which is not a unit of time; keep the times"),
        (LONG, SPEED | {"unit": "ms"}, "t.txt:7: the file says that its times are in us"),
        (LONG, SPEED | {"hardware": "h200"}, "has 2 GPUs, which --hardware would mix"),
        (LONG, SPEED | {"where": "metric=sped"}, "no row matches --where metric=sped; metric is speed, memory"),
        (LONG, SPEED | {"op": "sum N={pass * 2}"}, "--op"),
        (LONG, {"column": "time=y50"}, "has no field 'y50' for --column (did you mean 'y_50'?)"),
        ("n,p,t\n8,0.1,1\n8,0.2,2\n", {"column": "time=t", "unit": "s"}, "--where p=0.1, or --column shape=n,p"),
        ("n,t\n8,1\n", {"column": "time=t"}, "does not state the unit of t"),
        (GOOGLE, {"column": "time=bytes_per_second", "unit": "s", "where": "name=BM_copy"}, "is not a time"),
        (PYTEST, {"unit": "ms"}, "its times are in s, not ms"),
        ('{"a": 1}\n{"a": 2}\n', {}, "is JSON Lines whose columns kperf does not know"),
        (LINES + '{"op": ', {}, "t.txt:3: not valid JSON"),
        ('{\n"a": 1}\n{\n"a": 2}\n', {}, "t.txt:3: after its JSON comes another JSON document"),
    ],
)
def test_unreadable_results_are_refused_with_a_remedy(text, options, message):
    with pytest.raises(KperfError, match=re.escape(message)):
        reading(text, **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--unit GB/s", "--unit is s, ms, us or ns"),
        ("--column time", "--column takes a name and a value"),
        ("--column imp=a", "did you mean 'impl'"),
        ("--column time=a --column time=b", "two fields for time"),
        ("--op 'sum N={N'", "an unmatched brace"),
        ("--op N=1", "begins with the op's name"),
        ("--op 'sum N={0*1}'", "names no field"),
    ],
)
def test_bad_flags(cli, flags, message):
    assert message in cli.refuses("ingest", write(Path("t.csv"), LABELLED), *shlex.split(flags))


def test_a_folder_skips_other_tables_and_other_formats_ignore_the_flags(cli):
    for name, text in {"a.csv": LABELLED, "b.csv": "x,x\n1,2\n", "c.jsonl": "{}\n[", "d.toml": record()}.items():
        write(Path("all", name), text)
    told = cli("ingest", "all", "--op", NORM).stderr
    assert (told.count("Skipped"), told.count("d.toml: Ignored --op")) == (2, 1)


def test_options_are_remembered_and_runs_refresh_verify_export_and_compare(cli, monkeypatch):
    def figures(run):
        return cli.sql(
            f"SELECT label, shape, impl, time_us, bytes, floor_us FROM kernels WHERE run = '{run}' ORDER BY id"
        )

    database, op = kperf.Database(cli.db), "rms_norm rows={M} N={H} dtype={dtype}"
    where = {"metric": "speed", "gpu_name": ["NVIDIA H200"], "pass": "forward"}
    assert database.ingest(write(Path("t.csv"), LONG), column={"time": "y_50", "impl": "lib"}, where=where, op=op) == [
        "t"
    ]
    flags = (
        *NAMED,
        "--op",
        op,
        *(
            word
            for condition in ("pass=forward", "metric=speed", "gpu_name=NVIDIA H200")
            for word in ("--where", condition)
        ),
    )
    before = figures("t")
    assert "again" not in cli("ingest", "t.csv", *flags).stdout
    assert "Kept --column" in cli("ingest", "t.csv", "--model", "m").stdout
    monkeypatch.setattr("kperf.version.current", lambda: "999.x")
    monkeypatch.setattr("kperf.version.READER", 999)
    assert "Runs read again: 1." in cli("refresh").output
    assert [row["ok"] for row in cli.rows("verify")] == [True]
    cli("export", "t", "-o", "copy.toml")
    cli("ingest", "copy.toml")
    assert before == figures("t") == figures("copy")
    assert [row["ratio"] for row in cli.rows("impls")] == [2, 2]
    cli("ingest", write(Path("new.csv"), LONG.replace(",0.25,", ",0.125,")), *flags, "--model", "m")
    compared = cli.rows("compare", "--base", "t", "--new", "new")
    assert sorted(row["new_us"] / row["base_us"] for row in compared) == pytest.approx([0.5, 1])
    assert {row["bytes"] for row in cli.load("t.csv", "--clear", "op") if row["run"] == "t"} == {None}


@needs_corpus
def test_the_public_files():
    def times(name, **options):
        return [row.times.time_us for row in read(PUBLIC / name, ReadOptions.of(options)).measurements]

    assert times("triton-perf-report.csv", unit="ms")[:2] == [8.672, 56.832]
    assert times("pytest-benchmark.json") == [pytest.approx(0.22016643907)]
    assert (len(google := times("google-benchmark.json")), google[0], google[-3]) == (14, 0.01, 4e5)
    speeds = [float(row["y_value_50"]) * 1e3 for row in read_csv(PUBLIC / "liger.csv") if row["metric_name"] == "speed"]
    named = {"column": ["impl=kernel_provider", "time=y_value_50"], "where": "metric_name=speed"}
    assert times("liger.csv", **named) == pytest.approx(speeds)
