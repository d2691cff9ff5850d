"""JSON arrays of rows, and the tables of TritonBench, FlashInfer, trtexec and cutlass_profiler."""

import re
from pathlib import Path

import pytest

from kperf import limits
from kperf.errors import KperfError
from tests.support import CORPUS, needs_corpus, write
from tests.test_benchmark_formats import reading, rows

ARRAY = '[\n {"op": "add", "impl": "a", "time_us": 2},\n {"op": "add",\n  "impl": "b", "time_us": 3, "tags": []}\n]\n'
TRITONBENCH = """(M, N, K);hw_roofline;cudnn-latency;cudnn-9-latency;cudnn-9-accuracy
(64, 32, 16);989;0.25;0.125;1.0
(64, 32, 8);989;CUDA OOM;0.0625;0.0
average;989;0.25;0.09;0.5
"""
FLASHINFER = """routine,median_time,std_time,tflops,tb_per_sec,backend,m,top_k,input_dtype,top_k,case_tag,random_seed
mm_fp4,0.02,0.001,100,2.5,cudnn,512,,torch.bfloat16,,a,42
mm_fp4,0.04,0.001,50,1.25,cutlass,512,,torch.bfloat16,,b,42
rmsnorm,0.01,0.001,0.5,1,cuda,8,,float16,,plain,42
rmsnorm,0.02,0.001,0.25,0.5,cuda,8,,float16,,fused,42
moe_a2a_dispatch_combine,0.5,0.001,N/A,0.2,moe_a2a,8,2,float16,2,c,42
"""
TRTEXEC = """[
  { "count" : 10 }
, { "name" : "conv + relu", "timeMs" : 3, "averageMs" : 0.3, "medianMs" : 0.25, "percentage" : 75 }
, { "name" : "copy [0]", "timeMs" : 0, "averageMs" : 0, "medianMs" : 0, "percentage" : 0 }
, { "name" : "pool 2", "timeMs" : 1, "averageMs" : 0.1, "medianMs" : 0.1, "percentage" : 25 }
]
"""


def trtexec_log(*lines):
    lines = ("Selected Device: NVIDIA L4", "", "=== Profile (10 iterations ) ===", *lines, "")
    return "&&&& RUNNING TensorRT.trtexec\n" + "".join(f"[01/02/2026-10:00:00] [I] {line}\n" for line in lines)


TRTEXEC_LOG = trtexec_log(
    "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer",
    "       3.00       0.3000       0.2500      75.0   conv + relu",
    "       1.00       0.1000       0.1000      25.0   pool 2",
    "       4.00       0.4000       0.3500     100.0   Total",
)
OLD_TRTEXEC_LOG = trtexec_log(
    "       Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %",
    " conv + relu        3.00           0.3000             0.2500     75.0",
    "      pool 2        1.00           0.1000             0.1000     25.0",
    "       Total        4.00           0.4000             0.3500    100.0",
)


def test_a_json_array_is_a_table_whose_rows_cite_their_lines():
    assert [row[2:] for row in rows(ARRAY)] == [("a", 2), ("b", 3)]
    assert [row.origin[1:3] for row in reading(ARRAY).measurements] == [(2, 2), (3, 4)]
    assert rows('[{"n": 8, "gpuTimeMs": 0.5}]', column="time=gpuTimeMs") == [("t", "n=8", None, 500)]


def test_a_folder_skips_other_arrays_but_not_a_damaged_profile(cli):
    write(Path("night/labels.json"), '[{"cat": 1}, {"dog": 2}]')
    write(Path("night/profile.log"), TRTEXEC_LOG)
    assert "Skipped" in cli("ingest", "night").stderr
    write(Path("night/cut.json"), TRTEXEC[:-30])
    assert "cut.json:5: not valid JSON" in cli.refuses("ingest", "night")


def test_tritonbench(cli):
    path = write(Path("op_gemm_x7k2m9q1.csv"), TRITONBENCH)
    assert "cudnn at line 3 (CUDA OOM)" in cli("ingest", path).stderr
    assert [tuple(row.values()) for row in cli.sql("SELECT label, shape, impl, time_us, correct FROM kernels")] == [
        ("gemm", "M=64 N=32 K=16", "cudnn", 250, None),
        ("gemm", "M=64 N=32 K=16", "cudnn-9", 125, True),
        ("gemm", "M=64 N=32 K=8", "cudnn-9", 62.5, False),
    ]
    assert reading(TRITONBENCH, op="gemm M={M} N={N} K={K} dtype=bf16").work[0].flops == 2**16
    assert rows("x_val;a-latency\n(1, 2);0.5\n0.5\n") == [("t", "arg0=1 arg1=2", "a", 500)]
    assert len(rows(TRITONBENCH, column="time=cudnn-9-latency", unit="ms")) == 2


def test_flashinfer():
    result = reading(FLASHINFER)
    assert rows(FLASHINFER)[:4] == [
        ("mm_fp4", "m=512 input_dtype=bf16", "cudnn", 20),
        ("mm_fp4", "m=512 input_dtype=bf16", "cutlass", 40),
        ("rmsnorm", "m=8 input_dtype=fp16 case_tag=plain", "cuda", 10),
        ("rmsnorm", "m=8 input_dtype=fp16 case_tag=fused", "cuda", 20),
    ]
    assert [(work.bytes, work.flops, work.peak_class) for work in result.work[1:]] == [
        (50_000_000, 2_000_000_000, "fp4"),
        (10_000_000, 5_000_000, "fp16"),
        (10_000_000, 5_000_000, "fp16"),
        (None, None, None),
    ]


@pytest.mark.parametrize(("text", "hardware"), [(TRTEXEC, None), (TRTEXEC_LOG, "l4"), (OLD_TRTEXEC_LOG, "l4")])
def test_trtexec(cli, text, hardware):
    layers = cli.load(write(Path("profile.txt"), text))
    assert [(row["label"], row["time_us"], row["calls"], row["total_own_us"], row["hardware"]) for row in layers] == [
        ("conv + relu", 250, 10, 3000, hardware),
        ("pool 2", 100, 10, 1000, hardware),
    ]
    assert "--hardware" not in cli("top").output + cli("advise").output


def test_each_profile_of_a_log_is_a_regime():
    regimes = [row.subject.regime for row in reading(TRTEXEC_LOG + OLD_TRTEXEC_LOG).measurements]
    assert regimes == ["profile 1", "profile 1", "profile 2", "profile 2"]


@pytest.mark.parametrize(("column", "flags"), [("Disposition", []), ("check", ["--column", "correct=check"])])
def test_an_incorrect_row_is_never_ranked(cli, column, flags):
    text = f"kind,{column},m,t,math,flops\na,passed,8,4,tf32,9\nb,incorrect,8,1,tf32,9\nc,not_verified,8,2,tf32,9\n"
    roles = [part for role in ("impl=kind", "time=t", "peak_class=math") for part in ("--column", role)]
    output = cli("ingest", write(Path("t.csv"), text), *roles, *flags, "--unit", "ms").stderr
    assert "wrong in 1 row" in output
    assert "cannot read" not in output
    assert cli.sql("SELECT DISTINCT shape, peak_class FROM kernels") == [{"shape": "m=8", "peak_class": "tf32"}]
    assert [row["best_other"] for row in cli.rows("impls")] == ["c"]


def test_a_triton_report_may_have_a_text_axis():
    assert rows("p,mode,A,B\n0.5,fwd,0.25,0.75\n", unit="ms")[0] == ("t", "p=0.5 mode=fwd", "A", 250)
    text = "N,method,A (ms),B (ms)\n8,tiled,0.25,0.75\n"
    with pytest.raises(KperfError, match="with --column shape=N,method"):
        reading(text)
    assert rows(text, column="shape=N,method")[1] == ("t", "N=8 method=tiled", "B", 750)


@pytest.mark.parametrize("header", ["N,A (ms),B (ms)", "x_val,a-latency,b-latency"])
def test_a_wide_table_is_refused_before_its_rows_are_read(monkeypatch, header):
    monkeypatch.setattr(limits, "MEASUREMENTS", 2000)
    with pytest.raises(KperfError, match="2,000"):
        reading(f"{header}\n" + "8,0.25,0.75\n" * 1500 + "8,1,2,a row that is never reached\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"```json\n{ARRAY}```\n", "t.txt:2: a JSON array begins here"),
        ('[{"a": 1}, 2]', "item 2 is not a JSON object"),
        ('[{"n": 8, "median_ms": 2.5}]', "a JSON array whose columns kperf does not know"),
        ("op,n,n,time_ms\na,1,1,2\na,1,2,3\n", "t.txt:3: the column 'n' appears twice, with different values"),
        ("x_val;a-tflops\n8;100.5\n", "run it with --metrics latency"),
        (TRITONBENCH + "x_val;other-latency\n8;0.5\n", "t.txt:5: begins a second table"),
        ("batch,p50-latency,p99-latency\n8,2.5,3.5\naverage,2.5,3.5\n", "columns kperf does not know"),
        (TRTEXEC_LOG[: TRTEXEC_LOG.rindex("[01/02/2026-10:00:00] [I]        4.00")], "t.txt:4: this profile lacks"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(KperfError, match=re.escape(message)):
        reading(text)


@needs_corpus
def test_the_public_files(cli):
    cli(
        "ingest",
        *(CORPUS / "public/benchmarks" / name for name in ("flashinfer-benchmark.csv", "trtexec.profile.json")),
    )
    counts = cli.sql("SELECT count(*) AS rows, count(bytes) AS with_bytes FROM kernels GROUP BY run ORDER BY run")
    assert counts == [{"rows": 111, "with_bytes": 111}, {"rows": 25, "with_bytes": 0}]
