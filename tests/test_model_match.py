"""A trace's kernels get their ops from --model-config."""

import json
from pathlib import Path

import pytest

from kperf.records import names
from tests.support import CORPUS, DEMO, H200, Export, by_label, needs_corpus, read_csv, write

TRACE = DEMO / "graph-prebuilt.sqlite"
DECODER = json.loads((DEMO / "decoder.config.json").read_text())
LOAD = ("--batch", 2, "--context", 1024)
SMALL = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000}
SMALL |= {"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
MB_US = 1e6 / 4.0e6  # the time that a kernel takes per megabyte of weights


def config(keys):
    return "--model-config", write(Path("config.json").absolute(), json.dumps(keys))


def engine(layer, head=("gemv", 262), layers=3):
    """Returns a trace of decode steps. Each launch of a layer is given as its name and the megabytes that it reads."""
    export, now = Export(), 0.0
    for _ in range(4):
        start = now
        for name, megabytes in [*layer * layers, head]:
            export.kernel(name, now + 1, now + 3 + megabytes * MB_US, now + 0.5, grid=1056)
            now += 4 + megabytes * MB_US
        export.range("decode", start, now - 0.1)
    return export.save(Path("engine.sqlite").absolute())


def ops(rows):
    return {row["label"]: row["shape"].removesuffix(" dtype=bf16") for row in rows if row["op"]}


def test_an_unannotated_export_gets_the_ops_that_its_annotated_twin_declares(cli):
    rows = cli.load(TRACE, *config(DECODER), *LOAD)
    truth = by_label([row for row in read_csv(H200 / "expected/graph-node.csv") if row["regime"] == "decode"])
    by_label_with_op = {row["label"]: row for row in rows if row["op"]}
    assert by_label_with_op.keys() == {label for label, row in truth.items() if row["bytes"]} - {"residual"}
    for label, row in by_label_with_op.items():
        assert [str(row[key]) for key in ("shape", "calls", "launches", "bytes")] == [
            truth[label][key] for key in ("shape", "calls", "launches", "bytes")
        ]
        assert "estimated" in row["flags"]
    assert sum(row["share_pct"] for row in by_label_with_op.values()) > 85


def test_the_limit_opens_the_advice_and_is_in_the_view(cli):
    cli("ingest", TRACE, *config(DECODER), *LOAD)
    [regime] = cli.sql("SELECT * FROM regimes")
    assert regime["model_bytes"] == pytest.approx(2829e6, rel=0.001)
    assert regime["model_tokens_per_s"] == pytest.approx(2e6 / regime["model_floor_us"])
    for text in (cli("advise", TRACE, *config(DECODER), *LOAD).stdout, cli("top").stdout):
        assert "must move 2.83 GB per step. That takes at least 628 µs, for at most 3,183 tokens/s." in text
        assert "MFU" not in text


def test_the_layers_are_the_plan_of_that_run_alone(cli):
    cli("ingest", TRACE, *config(DECODER), *LOAD)
    cli("ingest", DEMO / "fused.sqlite")
    rows = cli.rows("table", "--run", "graph-prebuilt")
    assert [row["label"] for row in rows if row["section"] == "outside"] == ["reduce_kernel"]
    assert {row["plan"] for row in cli.rows("table", "--run", "fused")} == {None}


def test_the_match_can_be_kept_as_rules(cli):
    matched = ops(cli.load(TRACE, *config(DECODER), *LOAD))
    cli("sites", "graph-prebuilt", "-o", "rules.toml")
    assert ops(cli.load(TRACE, "--sites", "rules.toml", "--clear", "model-config")) == matched


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"num_hidden_layers": 6}, "it has 6 layers, but a step runs attention 4 times"),
        ({"num_hidden_layers": 2}, "it has 2 layers, but a step runs attention 4 times"),
        ({"intermediate_size": 28672}, "gate_up_proj of 470 MB needs"),
        ({"intermediate_size": 7168}, "takes as much as"),
        ({"vocab_size": 151936}, "lm_head of 1.24 GB needs"),
        ({"model_type": "mixtral"}, "its layers have experts"),
    ],
)
def test_another_models_config_matches_nothing_and_says_why(cli, change, reason):
    assert reason in cli("ingest", TRACE, *config(DECODER | change), *LOAD).stderr
    assert cli.value("SELECT count(floor_us) FROM kernels WHERE kind = 'op'") == 0
    assert cli.value("SELECT model_floor_us FROM regimes") is None


def test_what_is_missing_is_named(cli):
    assert "needs --batch" in cli("ingest", TRACE, *config(DECODER)).stderr
    attention = by_label([row for row in cli.load(TRACE, "--batch", 2) if row["label"] == "attn"])["attn"]
    assert (attention["floor_us"], attention["floor_note"][-14:]) == (None, "pass --context")
    assert "--batch goes with --model-config" in cli.refuses("ingest", DEMO / "fused.sqlite", "--batch", 2)


def test_one_kernel_for_all_weights_is_matched_by_its_position(cli):
    layer = [("gemv", 34), ("gemv", 8), ("gemv", 8), ("softmax_free_attn", 4), ("gemv", 34), *[("gemv", 117)] * 3]
    matched_ops = ops(cli.load(engine(layer), *config(SMALL), "--batch", 1, "--context", 1024))
    assert {label: shape for label, shape in matched_ops.items() if label != "attn"} == {
        **dict.fromkeys(("q_proj", "o_proj"), "op=gemm M=1 N=4096 K=4096"),
        **dict.fromkeys(("k_proj", "v_proj"), "op=gemm M=1 N=1024 K=4096"),
        **dict.fromkeys(("gate_proj", "up_proj"), "op=gemm M=1 N=14336 K=4096"),
        "down_proj": "op=gemm M=1 N=4096 K=14336",
        "lm_head": "op=gemm M=1 N=32000 K=4096",
    }


def test_attention_may_be_two_gemms_and_a_softmax(cli):
    layer = [
        ("gemv", 50),
        ("gemm_qk", 2),
        ("soft_max_f32", 0),
        ("gemm_pv", 2),
        ("gemv", 34),
        ("gemv", 235),
        ("gemv", 117),
    ]
    rows = by_label(cli.load(engine(layer), *config(SMALL), "--batch", 1, "--context", 1024))
    assert {label: row["launches"] / row["calls"] for label, row in rows.items()} == {
        "attn": 3,
        **dict.fromkeys(("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"), 1),
    }


@pytest.mark.parametrize(
    ("experts", "labels"),
    [
        ([("fused_moe_kernel", 470), ("fused_moe_kernel", 235)], {"experts_gate_up_proj", "experts_down_proj"}),
        ([("fmoe_bf16", 705)], {"experts"}),
        ([("gemv", 117)] * 6, {"experts"}),
    ],
)
def test_experts_run_as_one_kernel_as_two_or_in_a_loop(cli, experts, labels):
    is_plain = len(experts) > 2
    qkv = [("gemv", 34), ("gemv", 8), ("gemv", 8)] if is_plain else [("gemv", 50)]
    layer = [*qkv, ("flash_fwd", 4), ("gemv", 34), ("gemv", 0), ("topk", 0), *experts]
    mixtral = SMALL | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    rows = cli.load(engine(layer), *config(mixtral), "--batch", 1, "--context", 1024)
    routed = [row for row in rows if row["label"].startswith("experts")]
    assert {row["label"] for row in routed} == labels
    assert sum(row["bytes"] for row in routed) == pytest.approx(2 * 3 * 4096 * 14336 * 2, rel=0.01)


def test_a_step_that_beats_uniform_routing_keeps_its_limit(cli):
    layer = [("gemv", 50), ("flash_fwd", 4), ("gemv", 34), ("gemv", 0), ("topk", 0), ("fmoe_bf16", 705)]
    mixtral = SMALL | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    cli.load(engine(layer), *config(mixtral), "--batch", 16, "--context", 16)
    [row] = cli.sql("SELECT * FROM regimes")
    assert row["model_floor_us"] < row["busy_us"] < row["model_expected_us"]
    unread_experts = 6 - 8 * 0.75**16
    assert row["model_expected_bytes"] - row["model_bytes"] == pytest.approx(
        SMALL["num_hidden_layers"] * unread_experts * 3 * 4096 * 14336 * 2
    )
    assert "That limit is the best case, as when all tokens choose the same experts" in cli("advise").stdout


def test_a_model_with_linear_attention_gets_its_limit_and_no_matched_kernels(cli):
    layer = [("gemv", 50), ("flash_fwd", 4), ("gemv", 34), ("gemv", 235), ("gemv", 117)]
    hybrid = SMALL | {"model_type": "qwen3_5_text", "full_attention_interval": 2, "intermediate_size": 4096}
    errors = cli("ingest", engine(layer), *config(hybrid), "--batch", 1, "--context", 1024).stderr
    assert "gives the step's limit, but matches no kernels in a model whose block `gated_delta_net`" in errors
    assert cli.value("SELECT model_floor_us FROM regimes") > 0


def test_latent_attention_reads_one_latent_for_each_token(cli):
    deepseek = SMALL | {"model_type": "deepseek_v3", "first_k_dense_replace": 3, "num_key_value_heads": 32}
    deepseek |= {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    layer = [("gemm", 17), ("gemm", 19), ("bmm_gemm", 4), ("flash_mla_decode", 10), ("bmm_gemm", 4), ("gemm", 34)]
    rows = cli.load(engine([*layer, ("gemm", 235), ("gemm", 117)]), *config(deepseek), "--batch", 1, "--context", 8192)
    [attention] = [row for row in rows if row["label"] == "attn"]
    assert attention["bytes"] == pytest.approx(8192 * 576 * 2, rel=0.01)
    assert ops(rows)["gate_up_proj"] == "op=gemm M=1 N=28672 K=4096"


def test_long_names_are_short_and_cutlass_families_stay_apart():
    tensile = "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT32x32x256_MI16x16x1_SN_" + "LDSB1_" * 60
    kernel = "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<{}>::GemmKernel>(int)"
    families = [
        kernel.format(argument) for argument in ("cutlass::gemm::GroupProblemShape<int>", "MainloopSm90TmaGmma<3>")
    ]
    labels = names.labels([tensile, *families])
    assert labels[tensile] == "Cijk_Alik_Bljk_BBS_MT32x32x256"
    assert [labels[name] for name in families] == [
        *("device_kernel[GroupProblemShape]", "device_kernel[MainloopSm90TmaGmma]")
    ]


@needs_corpus
@pytest.mark.parametrize(
    ("trace", "model", "needed_pct"),
    [
        ("vllm-decode", "gpt-oss-20b", 85),
        ("sglang-decode", "qwen3-8b", 75),
        ("vllm-rtx3090", "gpt-oss-20b", 75),
    ],
)
def test_serving_engines(cli, trace, model, needed_pct):
    serving = CORPUS / "public/serving"
    rows = cli.load(serving / f"{trace}.json.gz", "--model-config", CORPUS / f"engines/{model}.config.json")
    decode = [row for row in rows if row["regime"] == "decode" and row["floor_us"]]
    assert sum(row["share_pct"] for row in decode) >= needed_pct
    if (reference := serving / f"reference/{trace}.GEMM.csv").exists():
        sizes = [[row[f"param: {key}"] for key in "MNK"] for row in read_csv(reference)]
        truth = {f"op=gemm M={m} N={n} K={k}" for m, n, k in sizes}
        assert {shape for shape in ops(decode).values() if shape.startswith("op=gemm")} == truth


@needs_corpus
def test_gemma_agrees_with_its_trace_with_shapes(cli):
    engines = CORPUS / "engines"
    model = ("--model-config", engines / "gemma2.config.json", "--batch", 1, "--context", 512)
    matched_ops = ops(row for row in cli.load(engines / "gemma2.sqlite", *model) if row["regime"] == "decode")
    assert len(matched_ops) == 9
    cli("ingest", engines / "gemma2.json.gz")
    recorded = {row["shape"] for row in cli.sql("SELECT shape FROM kernels WHERE run = 'gemma2' AND op = 'gemm'")}
    assert {f"{shape} dtype=bf16" for shape in matched_ops.values() if "gemm" in shape} <= recorded


@needs_corpus
def test_sampled_traffic_refutes_a_model_of_nearly_the_same_size(cli):
    trace = CORPUS / "engines/decoder.sampled.sqlite"
    assert "matched 95" in cli("ingest", trace, *config(DECODER), *LOAD).stderr
    stderr = cli("ingest", trace, *config(DECODER | {"intermediate_size": 12288}), *LOAD).stderr
    assert "gate_up_proj has 201 MB, but `nvjet_sm90_tst_128x8_64x12_2x1_v_bz_TNT` moves 236 MB" in stderr
