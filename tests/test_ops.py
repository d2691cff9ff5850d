"""Checks the op library. Each expected value is derived independently, by brute force, or is published."""

from itertools import product

import pytest

from kperf.errors import KperfError
from kperf.parsing.expr import ARITHMETIC, Expression, ExpressionError
from kperf.records import shapes
from kperf.roofline import ops
from tests.support import record, write


def work(text):
    return ops.bundled().work(shapes.parse(f"op={text}"))


@pytest.mark.parametrize(
    ("text", "moved", "flops", "peak_class"),
    [
        # From the GB10 records of Metrale/metrale-inference.
        ("gemm M=2 N=4096 K=768 dtype=bf16 wdtype=nvfp4", 1788928, 12582912, "bf16"),
        ("gemm M=2 N=288 K=4096 dtype=bf16 out_dtype=fp32", 2377984, 4718592, "bf16"),
        ("gemm M=2 N=4096 K=11264 dtype=fp8 out_dtype=bf16 group=11264", 46192648, 184549376, "fp8"),
        ("gemm M=1 N=51619 K=4096 dtype=bf16 wdtype=e4m3 group=4096", 211749330, 422862848, "bf16"),
        ("gemm M=8192 N=8192 K=2048 dtype=fp8 out_dtype=bf16 group=128 group_n=128", 168300544, 274877906944, "fp8"),
        ("gemm M=32 N=17408 K=5120 dtype=nvfp4 out_dtype=bf16", 51341312, 5704253440, "fp4"),
        (
            "moe_gemm tokens=4528 top_k=8 active=256 N=512 K=2048 dtype=fp8 out_dtype=bf16 group=128 group_n=128",
            315157504,
            75967234048,
            "fp8",
        ),
        (
            "attention q_len=8192 kv_len=32769 heads=24 kv_heads=4 head_dim=256 causal=1 dtype=bf16",
            335548416,
            5772738035712,
            "bf16",
        ),
        # Derived from each op's definition.
        ("gemm batch=3 M=2 N=4 K=8 dtype=fp16", 3 * (32 + 64 + 16), 384, "fp16"),
        ("gemm M=1 N=4 K=256 dtype=fp16 wdtype=int4 group=128", 512 + 512 + 8 * 2 + 8, 2048, "fp16"),
        ("gemm M=1 N=4 K=64 dtype=bf16 wdtype=mxfp4", 128 + 128 + 8 + 8, 512, "bf16"),
        ("gemm M=2 N=4 K=8 dtype=int8 out_dtype=int32", 16 + 32 + 32, 128, "int8"),
        ("moe tokens=4 top_k=2 active=5 experts=64 hidden=8 inter=16 dtype=bf16", 64 + 64 + 5 * 768, 8 * 768, "bf16"),
        ("moe tokens=1 top_k=2 hidden=8 inter=16 dtype=bf16 wdtype=fp8", 16 + 16 + 2 * 384, 2 * 768, "bf16"),
        (
            "attention q_len=1 kv_len=100 window=10 heads=4 kv_heads=1 head_dim=8 causal=1 dtype=bf16 kv_dtype=fp8",
            64 + 64 + 80 + 80,
            4 * 10 * 32,
            "bf16",
        ),
        ("attention_backward q_len=4 kv_len=4 heads=1 head_dim=8 dtype=bf16", 8 * 64, 5 * 256, "bf16"),
        (
            "mla_decode batch=2 kv_len=10 heads=4 latent=16 rope_dim=4 dtype=bf16 kv_dtype=fp8",
            2 * (200 + 160 + 128),
            2 * 40 * (40 + 32),
            "bf16",
        ),
        (
            "conv in_channels=3 out_channels=8 size=8x8 kernel=3 stride=2 padding=1 dtype=fp32",
            4 * (192 + 216 + 128),
            2 * 128 * 27,
            "fp32",
        ),
        (
            "conv in_channels=4 out_channels=4 size=8x8 kernel=1x1 stride=2 groups=4 dtype=fp16",
            2 * (64 + 4 + 64),
            128,
            "fp16",
        ),
        ("conv_backward in_channels=1 out_channels=1 size=5 kernel=2 dtype=fp32", 4 * (4 + 5 + 2 + 5 + 2), 32, "fp32"),
        ("rms_norm rows=2 N=8 dtype=bf16", 32 + 16 + 32, 64, "fp32"),
        ("layer_norm rows=2 N=8 dtype=fp32", 64 + 32 + 32 + 64, 112, "fp32"),
        ("layer_norm_backward rows=2 N=8 dtype=fp32", 3 * 64 + 3 * 32, 192, "fp32"),
        ("swiglu rows=2 N=8 dtype=bf16", 64 + 32, 80, "fp32"),
        ("softmax rows=2 N=8 dtype=bf16", 64, 80, "fp32"),
        ("rope tokens=2 heads=3 head_dim=8 rotary_dim=4 dtype=bf16", 48 + 48, 72, "fp32"),
        ("embedding tokens=3 N=8 dtype=bf16", 48 + 48 + 24, 0, "fp32"),
        ("elementwise n=10 inputs=2 dtype=fp32", 120, 10, "fp32"),
        ("pointwise reads=4x8:bf16+8:fp32 writes=4x8:fp32", 64 + 32 + 128, 32, "fp32"),
        ("copy n=10 dtype=fp32 out_dtype=bf16", 60, 0, "fp32"),
    ],
)
def test_bytes_and_flops_of_declared_ops(text, moved, flops, peak_class):
    result = work(text)
    assert (result.bytes, result.flops, result.peak_class, result.unused) == (moved, flops, peak_class, ())


@pytest.mark.parametrize(
    ("names", "moved", "flops"),
    [
        ("Sum Prod Amax Amin", 48 + 6, 24),
        ("Mean", 54, 27),
        ("Var LogSumExp", 54, 96),
        ("Std", 54, 99),
        ("VarMean", 60, 96),
        ("Argmax Argmin", 48 + 24, 24),
        ("Softmax LogSoftmax", 96, 120),
        ("VectorNorm", 54, 51),
        ("Cumsum Cumprod", 96, 24),
        ("All Any", 51, 48),
        ("CountNonzero", 72, 48),
    ],
)
def test_reductions_of_24_halves_to_3(names, moved, flops):
    assert {work(f"{name}Fwd shape=2x3x4 dim=[0,2] dtype=f16")[1:3] for name in names.split()} == {(moved, flops)}


def test_attention_counts_exactly_the_unmasked_pairs():
    for q_len, kv_len, window in product(range(1, 7), range(1, 7), range(8)):
        queries = range(kv_len - q_len, kv_len)
        pairs = [(q, k) for q in queries for k in range(kv_len) if k <= q and (not window or q - k < window)]
        result = work(f"attention q_len={q_len} kv_len={kv_len} window={window} heads=1 head_dim=1 causal=1 dtype=fp8")
        assert (result.flops, result.bytes) == (4 * len(pairs), 2 * q_len + 2 * len({k for _, k in pairs}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gemm M=1 N=1 dtype=bf16", "needs the key 'K'"),
        ("gemm M=1 N=1 KK=1 dtype=bf16", "no key 'KK' .did you mean 'K'"),
        ("gemm M=1 N=1 K=1 dtype=bf61", "unknown type 'bf61' .did you mean 'bf16'"),
        ("gemm M=-1 N=1 K=1 dtype=bf16", "cannot be negative"),
        ("gemm M=4,096 N=1 K=1 dtype=bf16", "M=4,096 is not a number"),
        ("gemm M=nan N=1 K=1 dtype=bf16", "not finite"),
        ("gemm M=1e12 N=1e12 K=1 dtype=bf16", r"outside 0 to 2\^63"),
        ("moe tokens=4 top_k=2 hidden=8 inter=16 dtype=bf16", "needs the key 'active'"),
        ("sum shape=2x3 dim=5 dtype=bf16", "has no value"),
    ],
)
def test_faulty_declarations(text, message):
    with pytest.raises(KperfError, match=message):
        work(text)


def test_a_collective_has_no_floor_even_with_bytes():
    assert "interconnect" in work("all_reduce bytes=1024").no_floor


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "().__class__",
        "open('f')",
        "[x for x in [1]]",
        "lambda: 1",
        "9**9**9",
        "'a' * 999",
        "[1] * 999",
        "max(1, key=len)",
        "(x := 1)",
        "1/0",
        "-" * 200 + "1",
        "1+" * 600 + "1",
        "f'{1}'",
    ],
)
def test_expressions_cannot_run_code_or_run_away(text):
    with pytest.raises(ExpressionError):
        Expression(text, ARITHMETIC).evaluate({}.get, ARITHMETIC)


def test_users_extend_the_library(cli, tmp_path):
    library = write(tmp_path / "ops.toml", '[op.scan]\nkeys = ["n", "dtype"]\nbytes = "3 * n * width(dtype)"\n')
    records = write(tmp_path / "m.toml", record(op="scan", n=100, dtype="fp32"))
    assert [row["bytes"] for row in cli.load(records)] == [None]
    [row] = cli.load(records, "--ops", library)
    assert "bytes = 3 * n * width(dtype) = 3 * 100 * width(fp32) = 1200" in cli("explain", row["id"]).stdout
    write(library, '[op.scan]\nkeys = ["length"]\nbytes = "lenght"\n')
    assert "[op.scan]: a formula uses 'lenght'" in cli.refuses("ingest", records, "--ops", library)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "layer_norm_backward", "add_rms_norm", "rms_norm_quant"])
def test_a_norm_takes_a_shape(op):
    def figures(keys):
        result = work(f"{op} {keys} dtype=bf16")
        return result.bytes, result.flops, result.unused

    assert figures("shape=2048x4096") == figures("shape=4x512x4096") == figures("rows=2048 N=4096")
    assert figures("shape=8x4x16 N=64") == figures("rows=8 N=64")
    assert figures("shape=64") == figures("rows=1 N=64")
    for keys, missing in (("rows=8", "N"), ("N=8", "rows")):
        with pytest.raises(KperfError, match=f"needs the key '{missing}'"):
            figures(keys)
