"""Checks each step's wall time, and the causes of idle time."""

import json
import sqlite3
from contextlib import closing

import pytest

import kperf
from kperf.records import sample
from kperf.trace import vocabulary
from tests.support import CLINIC, CORPUS, DEMO, Export, PyTorch, by_label, h200, needs_corpus, read_csv, write


def regimes(cli, trace, *options):
    cli("ingest", trace if hasattr(trace, "exists") else trace.save("t"), *options)
    return {row["regime"]: row for row in cli.sql("SELECT * FROM regimes")}


def waits(cli):
    return {
        (row["cause"], row["site"]): pytest.approx(row["wait_us"], abs=0.2) for row in cli.sql("SELECT * FROM waits")
    }


@needs_corpus
def test_the_development_set_agrees_with_an_independent_reading(cli):
    expected = [row for row in read_csv(CORPUS / "clinic/expected.csv") if ".before" in row["file"]]
    cli("ingest", *(CORPUS / "clinic" / row["file"] for row in expected))
    by_run = {row["run"]: row for row in cli.sql("SELECT * FROM regimes")}
    for row in expected:
        ours, step_us = by_run[row["file"].removesuffix(".json.gz")], float(row["step_us"])
        assert (ours["steps"], ours["step_us"]) == (3, pytest.approx(step_us, rel=0.02))
        assert ours["host_wait_us"] == pytest.approx(float(row["host_wait_us"]), abs=0.02 * step_us)
    loader = cli("top", "--run", "c07.before").stdout
    assert "mostly in enumerate(DataLoader)" in loader
    assert "CUDA graph" not in loader


@needs_corpus
@pytest.mark.parametrize(
    ("name", "regime", "steps", "figures", "most_host_pct"),
    [
        ("public/ranks/ddp8-rank0.json.gz", "ProfilerStep", 3, {"step_us": 18_900}, 0),
        ("public/ranks/graphs16-rank0.json.gz", "ProfilerStep", 5, {"step_us": 216_000}, 2),
        ("public/serving/vllm-decode.json.gz", "decode", 1, {"step_us": 10_743, "idle_pct": 0.24, "requests": 32}, 0),
        ("public/serving/sglang-decode.json.gz", "decode", 1, {"busy_us": 9773, "step_us": 10_580}, 8),
        ("public/serving/sglang-prefill.json.gz", "prefill", 1, {"busy_us": 492_800, "requests": 15}, 1),
        ("public/serving/vllm-rtx3090.json.gz", "decode", 15, {"step_us": 12_400}, 10),
        ("clinic/c10.before.sqlite", "step", 7, {"step_us": 79_400}, 3),
        ("clinic/generate.before.sqlite", "step", 7, {"step_us": 93_600}, 100),
        ("clinic/jax.before.sqlite", "step", 7, {"p50_us": 6540}, 4),
    ],
)
def test_unprepared_traces(cli, name, regime, steps, figures, most_host_pct):
    row = regimes(cli, CORPUS / name)[regime]
    assert row["steps"] == steps
    assert {key: row[key] for key in figures} == pytest.approx(figures, rel=0.02)
    assert row["host_wait_us"] <= most_host_pct / 100 * row["step_us"]
    assert ("torch.cuda.graph" in cli("top").stdout) == ("generate" in name)


@needs_corpus
@pytest.mark.parametrize("name", ["generate.before.sqlite", "generate.before.json.gz"])
def test_the_inner_loop_of_generate_is_its_decode_steps(cli, name):
    row = regimes(cli, CORPUS / "clinic" / name, "--loop", "inner")["step"]
    assert row["steps"] == 5 * (7 if "sqlite" in name else 3)


def test_leftovers_are_kept_but_count_nowhere(cli):
    assert "Ignored 142 launches from before the capture began." in cli("ingest", DEMO / "bert-fp32.json.gz").stdout
    [step] = cli.sql("SELECT * FROM regimes")
    assert (round(step["step_us"]), step["host_wait_us"]) == (32_760, 0)
    [left] = cli.sql(
        "SELECT sum(launches) AS n, sum(share_pct) AS share, max(regime) AS regime FROM kernels WHERE leftover"
    )
    assert left == {"n": 142, "share": None, "regime": ""}
    assert cli.value("SELECT sum(share_pct) FROM kernels") == pytest.approx(100)
    assert {row["regime"] for row in cli.rows("top")} == {"ProfilerStep"}


def test_a_step_begins_when_earlier_work_ends_even_if_the_trace_lacks_it(cli):
    trace = PyTorch().range("ProfilerStep#1", 0, 50).kernel("k", 5000, 6000, 10)
    regime = regimes(cli, trace.range("ProfilerStep#2", 50, 100).kernel("k", 6001, 7000, 60))["ProfilerStep"]
    assert (regime["step_us"], regime["host_wait_us"]) == (1000, 0)
    assert [(row["number"], row["step_us"], row["busy_us"]) for row in cli.sql("SELECT * FROM steps")] == [
        (1, 1000, 1000),
        (2, 1000, 999),
    ]


def test_a_prefetch_on_another_stream_does_not_begin_the_step(cli):
    trace = PyTorch()
    for n in range(3):
        trace.range(f"step {n}", 10 * n, 10 * n + 10).kernel("prefetch", 10 * n + 3, 10 * n + 4, 10 * n + 1, stream=9)
        trace.kernel("a", 1000 * n + 5, 1000 * n + 500, 10 * n + 2).kernel(
            "b", 1000 * n + 500, 1000 * n + 1005, 10 * n + 4
        )
    regimes(cli, trace)
    assert [row["step_us"] for row in cli.sql("SELECT * FROM steps")] == [1005, 1000, 1000]


def test_each_cause_and_site(cli):
    trace = PyTorch().range("step", 0, 1000).range("enumerate(DataLoader)#_Iter.__next__", 0, 300)
    trace.op("aten::linear", 300, 402).kernel("a", 404, 500, 400).kernel("queued", 502, 600, 410)
    trace.kernel("stuck", 700, 800, 420).frame("train.py(9): log", 790, 1000).frame(
        "torch/_tensor.py(1): norm", 800, 990
    )
    row = regimes(cli, trace)["step"]
    assert (row["busy_us"], row["host_wait_us"]) == (294, 602)
    assert waits(cli) == {
        ("host", "enumerate(DataLoader)#_Iter.__next__"): 300,
        ("host", "aten::linear"): 102,
        ("host", "train.py(9): log"): 200,
        ("unexplained", "before stuck"): 100,
        ("queue", ""): 4,
    }
    assert cli.rows("steps", "--waits")[0]["site_kind"] == "loader"


def test_another_process_on_the_gpu_is_not_the_hosts_fault(cli, tmp_path):
    export = (
        Export().range("step", 0, 100).kernel("a", 1, 10, 0).kernel("theirs", 10, 90, 5, pid=2).kernel("b", 90, 100, 89)
    )
    row = regimes(cli, export.save(tmp_path / "t.sqlite"))["step"]
    assert (row["other_us"], row["host_wait_us"]) == (80, 0)


def test_a_blocking_copy_that_was_issued_in_time_is_not_a_late_host(cli):
    trace = PyTorch().range("step", 0, 1000).kernel("a", 2, 100, 0)
    assert (
        regimes(cli, trace.copy("DtoH", 8, 990, 995, 50, returns=1000, call="cudaMemcpy"))["step"]["host_wait_us"] == 7
    )


def test_without_api_calls_the_host_is_never_blamed(cli, tmp_path):
    export = Export()
    for n in range(6):
        export.kernel("a", 100 * n, 100 * n + 10).kernel("b", 100 * n + 10, 100 * n + 20)
    row = regimes(cli, export.save(tmp_path / "t.sqlite"))["step"]
    assert (row["steps"], row["step_us"], row["host_wait_us"]) == (6, 100, None)
    assert "this file has no API calls" in cli("top").stdout


@pytest.mark.parametrize("graphs", [False, True])
def test_a_graph_is_advised_only_for_launches_that_are_not_from_one(cli, graphs):
    trace = PyTorch()
    for n in range(3):
        call = "cudaGraphLaunch" if graphs else "cudaLaunchKernel"
        trace.range("decode", 2000 * n, 2000 * n + 2000)
        for now in range(2000 * n, 2000 * n + 2000, 100):
            trace.kernel("k", now + 90, now + 100, now + 87, call=call)
    regimes(cli, trace.op("aten::empty", 1, 2))
    text = cli("top").stdout
    assert ("host-bound" in text, "torch.cuda.graph" in text) == (True, not graphs)


def test_a_step_with_lost_launches_is_left_out_but_a_capture_loses_none(cli):
    trace = PyTorch()
    for n in range(3):
        trace.range("step", 100 * n, 100 * n + 100).kernel("k", 100 * n + 5, 100 * n + 50, 100 * n + 1)
    trace.call("cudaStreamBeginCapture", 10).call("cudaLaunchKernel", 20).call("cudaStreamEndCapture", 30)
    assert "1 of 3 steps are left out" in cli("ingest", trace.call("cudaLaunchKernel", 220).save("t")).stderr
    assert cli.value("SELECT steps FROM regimes") == 2


@pytest.mark.parametrize(
    ("text", "regime", "requests", "tokens"),
    [
        ("execute_new_0_cached_4", "decode", 4, 4),
        ("execute_new_2_cached_2", "mixed", 4, None),
        ("execute_context_2(700)_generation_0(0)", "prefill", 2, 700),
        ("execute_context_1(888_788544)_generation_3(6)", "mixed", 4, 894),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk55086sqsq32sqsk55086)", "decode", 32, 32),
        ("step[EXTEND bs=15 toks=15360]", "prefill", 15, 15360),
        ("step[DECODE bs=8 g_sq=8 g_sqsq=8 g_sqsk=99 g_sk=99 forward_id=7]", "decode", 8, 8),
        ("step[MIXED bs=3 c=1 g=2 c_sq=50 c_sk=50 g_sq=2 g_sk=20]", "mixed", 3, 52),
        ("step[VERIFY bs=4]", "verify", 4, None),
        ("step[DRAFT_LOOP raw_bs=3 bs=4 topk=1]", "draft_loop", 4, None),
        ("[Executor] _forward_step 12: 0 ctx reqs, 9 gen reqs", "decode", 9, 9),
        ("[Executor] _forward_step: 2 ctx reqs, 0 gen reqs", "prefill", 2, None),
        ("[Executor] _forward_step 3: 1 ctx reqs, 64 ctx tokens, 5 gen reqs", "mixed", 6, 69),
    ],
)
def test_engines_names_for_a_step(cli, tmp_path, text, regime, requests, tokens):
    export = Export().range("loop", 0, 100).range(text, 10, 20, domain=3).kernel("k", 15, 30, 12)
    assert list(regimes(cli, export.save(tmp_path / "t.sqlite"))) == [regime]
    assert cli.sql("SELECT requests, tokens FROM steps") == [{"requests": requests, "tokens": tokens}]


def test_an_engines_step_lasts_until_the_next_unless_the_engine_is_idle(either):
    trace = PyTorch()
    for start, batch in ((0, 2), (1000, 2), (2000, 4), (3000, 4), (900_000, 4)):
        trace.range(f"execute_context_0(0)_generation_{batch}({batch})", start, start + 100)
        trace.range(f"step[DECODE bs={batch}]", start + 10, start + 90).kernel(
            "forward", start + 30, start + 700, start + 20
        )
        trace.kernel("sample", start + 700, start + 800, start + 200)
    assert list(regimes(either, trace)) == ["decode"]
    assert [row["step_us"] for row in either.rows("steps", "--each")] == [1000, 1000, 1000, 800, 800]
    assert [(row["requests"], row["p50_us"], row["tokens_per_s"]) for row in either.rows("steps", "--by-batch")] == [
        (2, 1000, 2000),
        (4, 800, pytest.approx(12e6 / 2600)),
    ]
    assert all(word in either("steps").stdout for word in ("p99", "tokens/s", "Step time by batch size"))
    assert {(row["label"], row["phase"], row["calls"]) for row in either.rows("table")} == {
        ("forward", "", 5),
        ("sample", "", 5),
    }


@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        (["train"], {"step": 4}),
        (["epoch 0", "epoch 1"], {"step": 8}),
        (["warmup", "timed"], {"warmup/step": 4, "timed/step": 4}),
        (["generate", "generate"], {"generate": 2}),
    ],
)
def test_counted_steps_inside_a_range_around_the_loop(cli, outer, expected):
    trace = PyTorch()
    for number, name in enumerate(outer):
        trace.range(name, 500 * number, 500 * number + 450)
        for start in range(500 * number + 10, 500 * number + 400, 100):
            trace.range(f"step={start}", start, start + 90).kernel("k", start + 5, start + 50, start + 1)
    assert {name: row["steps"] for name, row in regimes(cli, trace).items()} == expected


def test_a_librarys_ranges_are_phases_of_an_inferred_step(cli):
    trace = PyTorch()
    for start in range(0, 400, 100):
        trace.kernel("forward", start + 25, start + 50, start + 20).kernel(
            "backward", start + 50, start + 70, start + 25, tid=2
        )
        trace.range("Optimizer.step#Adam.step", start + 30, start + 40).kernel(
            "adam", start + 70, start + 90, start + 31
        )
    by_regime = regimes(cli, trace)
    assert [(name, row["steps"], row["step_us"]) for name, row in by_regime.items()] == [
        ("step", 4, pytest.approx(100, abs=3))
    ]
    assert by_label(cli.rows("table"))["adam"]["phase"] == "Optimizer.step#Adam.step"
    assert "inferred" in cli("top").stdout


def test_top_opens_with_the_most_wall_time_and_names_the_rest(cli):
    cli("ingest", h200("legacy.sqlite"))
    text = cli("top").stdout
    assert text.startswith("legacy · decode")
    assert "Also prefill: 3 steps of 8.12 ms, 15 % idle, 24.36 ms in total." in text


def test_a_shapeless_op_is_split_by_its_grids_and_judged_by_its_sum(cli):
    trace = PyTorch()
    for number, (grid, length) in enumerate([(1, 2), (1, 2), (1, 60), (900, 500)]):
        start = 1000 * number
        trace.op("aten::mm", start, start + 5).kernel("gemm", start + 10, start + 10 + length, start + 1, grid=grid)
    cli("ingest", trace.save("t"))
    assert [(row["shape"], row["calls"], row["total_us"], row["remedy"]) for row in cli.rows("top")] == [
        ("grid=900x1x1", 1, 500, None),
        ("grid=1x1x1", 3, 64, None),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("void dpsk::ep::internode::dispatch<false, 2>(int4*)", True),
        ("void deep_ep::intranode::combine<__nv_bfloat16>(int)", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>(int)", True),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", True),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<half>(int)", True),
        ("ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)", True),
        ("void gemm<nccl::Tag>(internode::Args)", False),
        ("SmallReduceKernel", False),
        ("overall_gather", False),
        ("triton_per_fused_all_reduce_sum_3", False),
    ],
)
def test_what_counts_as_a_collective(name, expected):
    assert vocabulary.is_collective(name) == expected


def test_the_steps_of_a_jax_trace(cli, tmp_path):
    row = regimes(cli, CLINIC / "jax.trace.json.gz")["step"]
    assert (row["steps"], row["p50_us"]) == (7, pytest.approx(6540, rel=0.01))
    assert by_label(cli.rows("table", "--by", "label"))["fusion_104"]["calls"] == 14
    assert "host.trace.json.gz" in cli.refuses("ingest", write(tmp_path / "host.xplane.pb", b"\n\x01\0"))


def test_jax_names_kernels_by_hlo_op_and_takes_marked_steps(cli, tmp_path):
    events = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "/device:GPU:0"}},
        {"ph": "M", "pid": 1, "tid": 7, "name": "thread_name", "args": {"name": "Stream #7(Compute)"}},
        {"ph": "X", "pid": 9, "tid": 1, "ts": 0, "dur": 50, "name": "train", "args": {"step_num": "3"}},
        {"ph": "X", "pid": 9, "tid": 1, "ts": 1, "dur": 2, "name": "nvjet", "args": {"correlation_id": "1"}},
        {
            "ph": "X",
            "pid": 1,
            "tid": 7,
            "ts": 5,
            "dur": 95,
            "name": "nvjet",
            "args": {"correlation_id": "1", "hlo_op": "custom-call.8"},
        },
        {"ph": "X", "pid": 1, "tid": 99, "ts": 5, "dur": 95, "name": "jit_step"},
    ]
    [row] = cli.load(write(tmp_path / "t.json", json.dumps({"traceEvents": events})))
    assert (row["label"], row["regime"], cli.value("SELECT step_us FROM regimes")) == ("custom-call.8", "train", 100)


def test_a_sample_holds_a_step_with_its_calls_and_ranges(cli):
    trace = PyTorch()
    for start, length in ((0, 52), (100, 48), (200, 50)):
        trace.range("step", start, start + 10).op("aten::linear", start + 1, start + 9).op(
            "aten::mm", start + 2, start + 8
        )
        trace.kernel("gemm", start + 6, start + length, start + 3)
    cli("ingest", trace.save("t"))
    with closing(sqlite3.connect(cli.db)) as db:
        [(data,)] = db.execute("SELECT data FROM timeline_sample")
    [step] = sample.unpack(data)
    [launch] = step.launches
    # It begins at 110 µs, where the host left the step before it.
    assert (step.number, step.end, launch.start, step.host_calls[launch.host_call].start) == (
        3,
        140_000,
        96_000,
        93_000,
    )
    inner = step.ranges[launch.range]
    assert [step.texts[step_range.text].name for step_range in (inner, step.ranges[inner.parent])] == [
        "aten::mm",
        "aten::linear",
    ]


def test_every_step_of_a_run_is_listed(tmp_path):
    trace = PyTorch()
    for n in range(101):
        trace.range("step", 1000 * n, 1000 * n + 100 + n).kernel("k", 1000 * n + 5, 1000 * n + 50, 1000 * n + 1)
    db = kperf.Database(tmp_path / "api.db")
    db.ingest(trace.save("t"))
    assert db.sql("SELECT number FROM steps")["number"].tolist() == list(range(1, 102))
    assert db.steps()[["steps", "p50_us", "p99_us"]].values.tolist() == [[101, 150, 199]]
    assert db.waits()["wait_us"].sum() == pytest.approx(105)


@pytest.mark.parametrize(("gap_us", "steps_kept"), [(1, 3), (40, None)])
def test_steps_that_all_lost_a_launch_are_kept_only_if_it_cannot_matter(cli, gap_us, steps_kept):
    trace = PyTorch()
    for now in (0, 200, 400):
        trace.range("step", now, now + 199).kernel("a", now + 5, now + 50, now + 1).call("cudaLaunchKernel", now + 10)
        trace.kernel("b", now + 50 + gap_us, now + 190, now + 20)
    assert "The profiler lost launches" in cli("ingest", trace.save("t")).stderr
    assert cli.value("SELECT max(steps) FROM regimes") == steps_kept
