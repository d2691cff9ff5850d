"""Work that depends on the data: the floor is a bound for any data, and gains rest on the expected time."""

import pytest

from kperf.errors import KperfError
from kperf.records import shapes
from kperf.roofline.ops import OpLibrary, bundled
from tests.support import PyTorch, record, steps, write

# 64 tokens choose 8 of 128 experts. An expert has 37.7 MB, which an H200 reads in 8.38 µs.
TOKENS, TOP_K, EXPERTS, HIDDEN, INTER = 64, 8, 128, 4096, 1536
LAYER = f"op=routed_moe tokens={TOKENS} top_k={TOP_K} experts={EXPERTS} hidden={HIDDEN} inter={INTER} dtype=bf16"
EXPERT_BYTES = 3 * HIDDEN * INTER * 2
TOKEN_BYTES = TOKENS * HIDDEN * 2
REACHED = EXPERTS * (1 - (15 / 16) ** TOKENS)
FLOOR_US, EXPECTED_US = ((2 * TOKEN_BYTES + experts * EXPERT_BYTES) / 4502.4e3 for experts in (TOP_K, REACHED))


def work(declaration):
    return bundled().work(shapes.parse(declaration))


def moe_steps(time_us):
    """Returns a trace whose steps are four MoE layers of SGLang, back to back."""
    dims = [[TOKENS, HIDDEN], [EXPERTS, 2 * INTER, HIDDEN], [EXPERTS, HIDDEN, INTER], *[[TOKENS, TOP_K]] * 2]
    types = [*["c10::BFloat16"] * 3, "float", "int"]

    def build(trace, now):
        for layer in range(4):
            issued = now + 10 * layer
            trace.op("sglang::inplace_fused_experts", issued + 1, issued + 9, dims=dims, types=types, values=[""] * 5)
            start = now + 10 + layer * time_us
            trace.kernel("fused_moe_kernel", start, start + time_us, issued + 2, grid=4096)
        trace.call("cudaStreamSynchronize", now + 45, now + 12 + 4 * time_us)

    return steps(build, 4 * time_us + 20)


def test_the_least_work_reads_only_the_experts_of_one_token():
    layer = work(LAYER)
    assert layer.bytes == 2 * TOKEN_BYTES + TOP_K * EXPERT_BYTES
    assert layer.expected_bytes == pytest.approx(2 * TOKEN_BYTES + REACHED * EXPERT_BYTES)
    assert layer.flops == layer.expected_flops == TOKENS * TOP_K * EXPERT_BYTES


@pytest.mark.parametrize(("local", "least_experts"), [(16, 0), (120, 0), (125, 5)])
def test_with_expert_parallelism_the_tokens_may_choose_the_experts_of_other_gpus(local, least_experts):
    layer = work(f"{LAYER} local={local}")
    assert layer.bytes == (2 if least_experts else 1) * TOKEN_BYTES + least_experts * EXPERT_BYTES
    assert layer.flops == TOKENS * least_experts * EXPERT_BYTES
    assert layer.expected_flops == TOKENS * TOP_K * EXPERT_BYTES * local // EXPERTS


@pytest.mark.parametrize(
    "declaration",
    [
        f"{LAYER} active=40",
        LAYER.replace("tokens=64", "tokens=1") + " wdtype=mxfp4",
        LAYER.replace("experts=128", "experts=8"),
        "op=routed_gemm rows=8 top_k=8 experts=384 N=33 K=33 dtype=bf16 wdtype=nvfp4",
        "op=attention q_len=64 kv_len=64 heads=2 head_dim=8 dtype=bf16 causal=1",
    ],
)
def test_known_work_has_no_expected_work(declaration):
    assert work(declaration).expected_if is None


@pytest.mark.parametrize("op", ["attention", "attention_backward"])
def test_a_mask_may_hide_all_but_one_key(op):
    declaration = f"op={op} q_len=64 kv_len={{}} heads=2 head_dim=8 dtype=bf16"
    masked, whole, one_key = (work(declaration.format(keys)) for keys in ("256 masked=1", "256", "1"))
    assert (masked.bytes, masked.flops) == (one_key.bytes, one_key.flops)
    assert (masked.expected_bytes, masked.expected_flops) == (whole.bytes, whole.flops)


def test_an_own_op_can_have_expected_work(tmp_path):
    entry = '[op.sparse]\nkeys = ["n"]\nlet = { used = "1" }\nbytes = "4 * used"\n'
    assumption = 'expected_if = "half of the blocks are set"\n'

    def solved(text):
        return OpLibrary(write(tmp_path / "ops.toml", entry + text)).work({"op": "sparse", "n": "100"})

    sparse = solved('expected = { used = "n / 2" }\n' + assumption)
    assert (sparse.bytes, sparse.expected_bytes, sparse.expected_if) == (4, 200, "half of the blocks are set")
    for text, fault in (
        ('expected = { used = "n" }\n', "say in expected_if"),
        ('expected = { usd = "n" }\n' + assumption, "has no 'usd'"),
        ('expected = { used = "0" }\n' + assumption, "less than its least work"),
    ):
        with pytest.raises(KperfError, match=fault):
            solved(text)


def test_skewed_routing_keeps_its_floor_and_claims_nothing(either):
    [row] = either.load(moe_steps(600))
    assert (row["floor_us"], row["expected_us"]) == pytest.approx((FLOOR_US, EXPECTED_US))
    assert (row["sol_pct"], row["expected_pct"]) == pytest.approx((FLOOR_US / 6, EXPECTED_US / 6))
    assert (row["flags"], row["recoverable_us"]) == ("estimated,loose_floor", None)
    summary = either("advise", "--format", "summary").stdout
    assert '"cannot_judge"' in summary
    assert (
        "kperf cannot tell whether `sglang::inplace_fused_experts` could be faster (2.40 ms per step). A call takes "
        "600 µs. Its floor is 67.31 µs, and it needs 1.06 ms if tokens are routed to the experts uniformly, so it does "
        "less work than that."
    ) in " ".join(either("advise").stdout.split())
    assert "Faster than their expected time" in either("top").stdout
    assert "unknown: it beats its expected time" in either("explain", row["id"]).stdout


@pytest.mark.parametrize(("name", "is_idle_named"), [("step[DECODE bs=8]", True), ("step", False)])
def test_an_engine_whose_gpu_is_a_tenth_idle_is_never_near_its_limit(cli, name, is_idle_named):
    trace = PyTorch()
    for now in range(0, 4000, 1000):
        trace.range(name, now, now + 999)
        trace.range("read bytes=4000000000", now + 1, now + 9)
        trace.kernel("read", now + 10, now + 910, now + 2, grid=4096)
    output = cli("advise", trace.save("engine")).stdout
    assert ("kperf finds no fix for that" in output) == is_idle_named


def test_a_kernel_near_its_expected_time_is_neither_tuned_nor_cleared(cli):
    [row] = cli.load(moe_steps(1200))
    assert row["sol_pct"] < 6
    assert row["recoverable_us"] == pytest.approx(1200 - EXPECTED_US)
    assert [finding["kind"] for finding in cli.rows("advise")] == ["cannot_judge"]


def test_stating_the_active_experts_settles_it(cli, tmp_path):
    trace = moe_steps(600)
    cli("ingest", trace)
    rules = cli("sites", "made").stdout.replace("experts=128", "experts=128 active=64")
    cli("ingest", trace, "--sites", write(tmp_path / "sites.toml", rules))
    assert cli.sql("SELECT round(sol_pct) AS sol, expected_us FROM kernels") == [{"sol": 89, "expected_us": None}]
    assert "Nothing large is left" in cli("advise").stdout


def test_a_gain_rests_on_the_expected_time(cli):
    cli("ingest", moe_steps(4000))
    [finding] = cli.rows("advise")
    assert finding["title"] == "`sglang::inplace_fused_experts` takes 3.8 times its expected time"
    assert finding["gain_us"] == pytest.approx(4 * (4000 - EXPECTED_US / 0.45), rel=0.02)
    assert finding["gain_high_us"] < 4 * (4000 - EXPECTED_US)
    assert finding["caveat"].startswith("The gain assumes that tokens are routed to the experts uniformly, and that")
    [ranked] = cli.rows("top", "--target-sol", 50)
    assert ranked["saved_us"] == pytest.approx(4000 - 2 * EXPECTED_US)


def test_an_export_keeps_the_expected_work(cli, tmp_path):
    cli("ingest", moe_steps(1200))
    original, copy = cli.load(write(tmp_path / "copy.toml", cli("export", "made").stdout))
    columns = ("floor_us", "expected_us", "expected_note", "recoverable_us", "flags")
    assert [copy[name] for name in columns] == [original[name] for name in columns]


FP8_US, FP16_US = (2 * 8192**3 / tflops / 1e6 for tflops in (660.6, 330.3))  # with fp16 accumulation


@pytest.mark.parametrize(
    ("dtype", "kernel", "time_us", "floor_us", "expected_us"),
    [
        ("fp8", "my_gemm", 1.1 * FP8_US, FP8_US, None),  # only fp16 accumulation is that fast
        ("fp8", "my_gemm", 2.2 * FP8_US, FP8_US, 2 * FP8_US),
        ("fp8", "sm89_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n", 2.2 * FP8_US, 2 * FP8_US, None),
        ("fp16", "my_gemm", 2.2 * FP16_US, FP16_US, 2 * FP16_US),
        ("fp16", "ampere_h16816gemm_128x128", 2.2 * FP16_US, FP16_US, None),
        ("fp16", "flash_attn_ext_f16", 1.1 * FP16_US, FP16_US, None),
        ("fp16", "ampere_fp16_s16816gemm_fp16_128x128", 2.2 * FP16_US, 2 * FP16_US, None),
    ],
)
def test_a_geforce_floor_allows_for_fp16_accumulation(cli, tmp_path, dtype, kernel, time_us, floor_us, expected_us):
    text = record(kernel=kernel, hardware="rtx-4090", op="gemm", M=8192, N=8192, K=8192, dtype=dtype, time_us=time_us)
    [row] = cli.load(write(tmp_path / "m.toml", text))
    assert row["floor_us"] == pytest.approx(floor_us, rel=1e-3)
    assert row["expected_us"] == (expected_us and pytest.approx(expected_us, rel=1e-3))
    assert row["flags"] == ("loose_floor" if expected_us else "")


def test_a_calibration_with_fp32_accumulation_does_not_lower_the_ceiling(cli, tmp_path):
    measured = "[hardware.rtx-4090.measured]\nbf16_tflops = 170\nfp16_tflops = 170\nfp8_tflops = 330\n"
    cli("hardware", "add", write(tmp_path / "gpu.toml", measured))
    text = record(hardware="rtx-4090", op="gemm", M=8192, N=8192, K=8192, dtype="fp8", time_us=1.1 * FP8_US)
    [row] = cli.load(write(tmp_path / "m.toml", text))
    assert (round(row["sol_pct"]), row["flags"]) == (91, "")
