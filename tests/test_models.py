"""Models from their configs and GGUF files, and the limit of a step."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest

from kperf.errors import KperfError
from kperf.models import limit, model_config
from kperf.models.decoder import ROLES, Attention, Load
from kperf.models.model_families import Family, families
from kperf.records import dtypes
from kperf.roofline import ops
from kperf.roofline.hardware import Ceiling, Profile, bundled
from tests.support import ROOT, Cli, unavailable

MODELS = ROOT / "tests/fixtures/models"
SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 768,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
    "vocab_size": 1000,
}
LLAMA = SMALL | {"model_type": "llama", "num_key_value_heads": 4}
DEEPSEEK = SMALL | {"model_type": "deepseek_v3"}
Q = gguf.GGMLQuantizationType


@pytest.fixture
def read(tmp_path):
    def described(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return model_config.read(tmp_path, **options)

    return described


@pytest.fixture
def kperf(tmp_path):
    return Cli(tmp_path / "kperf.db")


def weights(model, layer=0):
    return {weight.role: weight for weight in model.layers[layer].weights}


def windows(model):
    return [layer.attention.window for layer in model.layers]


# Against transformers


def counted(config):
    """Returns the text model's parameter count on the meta device, and its complete config."""
    try:
        import torch
        import transformers
    except ImportError:
        unavailable("transformers")
    full_config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    has_images = hasattr(full_config, "vision_config")
    with torch.device("meta"):
        model = (
            transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        ).from_config(full_config)
    text = [
        parameter
        for name, parameter in model.named_parameters()
        if not has_images or "language_model" in name or "lm_head" in name
    ]
    return sum(parameter.numel() for parameter in text), full_config


BIASED = {"attention_bias": True, "mlp_bias": True, "lm_head_bias": True, "qkv_bias": False}
NORMED = {"use_qk_norm": True, "qk_layernorm": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "n_shared_experts": 3}
LATENT = ROUTED | {"num_key_value_heads": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 24, "v_head_dim": 40}
SLIDING = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3}
VARIED = {
    "llama": {"head_dim": 48},
    "llama4_text": LOCAL | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 320, "attention_chunk_size": 64},
    "mistral": {"head_dim": 48, "sliding_window": None},
    "ministral3": {"head_dim": 48},
    "mixtral": LOCAL,
    "qwen2": SLIDING,
    "qwen2_moe": EXPERTS
    | SLIDING
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "shared_expert_intermediate_size": 80},
    "qwen3": SLIDING | {"head_dim": 48},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0, 5], "head_dim": 48},
    "qwen3_next": EXPERTS | {"full_attention_interval": 3, "linear_key_head_dim": 24},
    "qwen3_5_text": {"linear_num_value_heads": 48},
    "qwen3_5_moe_text": EXPERTS,
    "gemma": {"head_dim": 48},
    "gemma2": {"sliding_window": 64},
    "gemma3_text": {"sliding_window_pattern": 3},
    "phi": {},
    "phi3": {"sliding_window": 64},
    "phimoe": LOCAL,
    "gpt_oss": LOCAL | {"attention_bias": False},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": LATENT | {"q_lora_rank": 72, "first_k_dense_replace": 2},
    "glm": {"attention_bias": False},
    "glm4": {"head_dim": 48},
    "glm4_moe": ROUTED | {"first_k_dense_replace": 3, "head_dim": 48},
    "glm4_moe_lite": LATENT | {"mlp_layer_types": ["dense", "sparse", "dense", *["sparse"] * 4]},
}
NESTED = {
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "llava": "llama",
}


def test_every_family_is_compared():
    assert {families()[name].name for name in (*VARIED, *NESTED.values())} == {
        family.name for family in families().values()
    }


@pytest.mark.parametrize("name", VARIED)
def test_parameters_and_windows_are_those_of_transformers(name, read):
    minimal = {"model_type": name, "pad_token_id": 0} | ({"num_experts_per_tok": 2} if name == "deepseek_v2" else {})
    varied = minimal | SMALL | BIASED | NORMED | {"num_key_value_heads": 2} | VARIED[name]
    parameters, full_config = counted(minimal)
    assert read(full_config.to_dict()).parameters == parameters
    for config in (minimal | SMALL, varied | {"tie_word_embeddings": True}, varied | {"tie_word_embeddings": False}):
        model, (parameters, full_config) = read(config), counted(config)
        assert model.parameters == parameters
        assert model.stored_bytes == 2 * parameters or any(layer.unknown for layer in model.layers)
        window = getattr(full_config, "sliding_window", None) or getattr(full_config, "attention_chunk_size", None)
        kinds = getattr(full_config, "layer_types", None) or ["sliding_attention"] * 7
        wanted = [{"full_attention": None, "linear_attention": "linear attention"}.get(kind, window) for kind in kinds]
        assert [layer.unknown or layer.attention.window for layer in model.layers] == wanted
        for index in range(7):
            assert list(weights(model, index)) == sorted(weights(model, index), key=ROLES.index)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("name", NESTED)
def test_the_text_model_of_a_nested_config(name, is_tied, read):
    tied = {"tie_word_embeddings": is_tied}
    config = {"model_type": name, "text_config": SMALL | tied | {"model_type": NESTED[name], "pad_token_id": 0}} | tied
    parameters, full_config = counted(config)
    assert read(config).parameters == read(full_config.to_dict()).parameters == parameters


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"])
def test_a_nested_config_may_leave_out_its_familys_sizes(name, read):
    assert read({"text_config": {"model_type": name}}).parameters == counted({"model_type": name})[0]


def sized(*values, **more):
    return dict(zip(("model_type", *SMALL, "num_key_value_heads"), values, strict=False)) | more


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (sized("llama", 4096, 14336, 32, 32, 128256, 8), 8_030_261_248),
        ({"text_config": sized("llama4_text", 5120, 8192, 48, 40, 202048, no_rope_layers=[])}, 107_769_861_120),
        (sized("qwen2", 3584, 18944, 28, 28, 152064, 4), 7_615_616_512),
        (sized("qwen3_moe", 4096, 12288, 94, 64, 151936, head_dim=128, moe_intermediate_size=1536), 235_093_634_560),
        ({"text_config": sized("gemma3_text", 2560, 10240, 34)}, 3_880_263_168),
        (sized("phi3", 5120, 17920, 40, 40, 100352, 10), 14_659_507_200),
        (sized("mixtral", 4096, 14336, 32, 32, 32000), 46_702_792_704),
        (sized("gpt_oss", 2880, 2880, 36, 64, 201088), 116_829_156_672),
        (sized("deepseek_v3", 7168, 18432, 61, 128, 129280), 671_026_404_352),
        (sized("glm4_moe", 4096, 10944, 46, 96, 151552, head_dim=128, attention_bias=True), 106_852_245_504),
    ],
)
def test_models_of_published_sizes(config, parameters, read):
    """The counts are those of transformers on the meta device."""
    assert read(config).parameters == parameters


def test_the_fields_of_a_family_are_documented():
    page = (ROOT / "docs/models.md").read_text()
    assert [
        name
        for name in (*Family.__struct_fields__[1:], *(family.name for family in families().values()))
        if f"`{name}`" not in page
    ] == []


def test_expert_frequency(read):
    model = read(DEEPSEEK | {"first_k_dense_replace": 1, "moe_layer_freq": 2})
    assert [index for index in range(7) if "router" in weights(model, index)] == [2, 4, 6]


def test_an_unknown_layer_is_named_and_has_no_weights(read, kperf, tmp_path):
    model = read(LLAMA | {"layer_types": ["mamba", "full_attention"] * 3 + ["mamba"]})
    assert model.layers[0] == ((), None, "mamba")
    assert limit.work(model, Load(1, 1)).left_out == ("mamba in 4 layers", "the KV cache")
    assert "cannot describe mamba in 4 layers" in kperf("limit", tmp_path, "--hardware", "h200").stdout
    assert [row["fits"] for row in kperf.rows("limit", tmp_path, "--hardware", "h200", "--batch", "1,1000000")] == [
        None,
        False,
    ]


# Quantization and tensor parallelism


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"], **more}


FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4, "group_size": 16}
VALUES = 768 * 1024


@pytest.mark.parametrize(
    ("stated", "dtype", "peak_class", "size"),
    [
        ({"quant_method": "fp8"}, "fp8", "fp8", VALUES),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", "fp8", VALUES + 6 * 8 * 4),
        ({"quant_method": "fbgemm_fp8"}, "fp8", "fp8", VALUES + 768 * 4),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", "bf16", VALUES / 2 + VALUES / 64 * 2.5),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", "bf16", VALUES + 768 * 2),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, "nvfp4", "fp4", VALUES * 9 / 16),
        (compressed(FP4, FP4), "nvfp4", "fp4", VALUES * 9 / 16),
        (compressed(FP4 | {"group_size": 32}), "mxfp4", "bf16", VALUES * 17 / 32),
        (compressed(FP8 | {"strategy": "channel"}, FP8), "fp8", "fp8", VALUES + 768 * 2),
        (compressed({"num_bits": 8}, {"num_bits": 8}), "int8", "int8", VALUES),
        (compressed({"num_bits": 4, "group_size": 128}), "int4", "bf16", VALUES / 2 + VALUES / 128 * 2),
    ],
)
def test_quantized_weights(stated, dtype, peak_class, size, read):
    model = read(LLAMA | {"quantization_config": stated})
    up = weights(model)["up_proj"]
    assert (up.dtype, up.peak_class, up.bytes, model.head.dtype, model.kv_dtype) == (
        dtype,
        peak_class,
        size,
        "bf16",
        "bf16",
    )
    assert ops.bundled().work({"op": "gemm", "M": "1", "N": "8", "K": "256", "dtype": "bf16", "wdtype": dtype}).bytes


@pytest.mark.parametrize(
    ("entry", "wide"),
    [
        ("mlp.gate", []),
        ("model.layers.4", []),
        ("model.layers.5.self_attn.o_proj", ["o_proj"]),
        ("model.layers.*.self_attn", ["q_a_proj", "kv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"]),
        ("kv_a_proj_with_mqa", ["kv_a_proj"]),
        ("re:.*shared_experts.*", ["shared_gate_proj", "shared_up_proj", "shared_down_proj"]),
        ("vision_tower.encoder.layers.5.self_attn.o_proj", []),
    ],
)
def test_excluded_modules_are_not_quantized(entry, wide, read):
    model = read(DEEPSEEK | {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": [entry]}})
    assert {role for role, weight in weights(model, 5).items() if weight.dtype == "bf16"} == {"router", *wide}


def test_gptq_may_quantize_modules_differently(read):
    stated = {
        "quant_method": "gptq",
        "bits": 4,
        "lm_head": True,
        "dynamic": {"-:.*o_proj": {}, "+:.*down_proj": {"bits": 8}},
    }
    model = read(LLAMA | {"quantization_config": stated})
    assert [weight.dtype for weight in (*model.layers[0].weights[2:], model.head)] == [
        "int4",
        "bf16",
        "int4",
        "int4",
        "int8",
        "int4",
    ]


def test_mxfp4_quantizes_only_experts():
    model = model_config.read(MODELS / "gpt-oss-20b.config.json")
    assert {role for role, weight in weights(model).items() if weight.dtype == "mxfp4"} == {
        role for role in ROLES if "experts" in role
    }
    assert model.stored_bytes == pytest.approx(13.76e9, rel=0.001)  # the size of its checkpoint


def test_the_kv_cache_dtype_and_model_optimizers_separate_file(read, tmp_path):
    assert read(LLAMA | {"quantization_config": compressed(FP8, kv_cache_scheme=FP8)}).kv_dtype == "fp8"
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    assert model_config.files_of(tmp_path) == [tmp_path / "config.json"]
    model = read(LLAMA)
    assert [weights(model, 0)["q_proj"].dtype, weights(model, 1)["q_proj"].dtype, model.kv_dtype] == [
        "bf16",
        "nvfp4",
        "fp8",
    ]
    assert model_config.files_of(tmp_path) == [tmp_path / "config.json", tmp_path / "hf_quant_config.json"]
    assert read(LLAMA, kv_dtype="float16").kv_dtype == "fp16"
    with pytest.raises(KperfError, match=r"is 'fp8', but hf_quant_config\.json lies beside it"):
        read(LLAMA | {"quantization_config": {"quant_method": "fp8"}})


def test_tensor_parallelism(read):
    model = read(LLAMA, tp=8)
    sizes = [(128, 1024), (32, 1024), (32, 1024), (1024, 128), (96, 1024), (96, 1024), (1024, 96)]
    assert [(weight.n, weight.k) for weight in model.layers[0].weights] == sizes
    assert (model.layers[0].attention, model.head.n) == (Attention(4, 1, 32, 32, 64), 125)
    assert model.parameters == read(LLAMA).parameters
    unsharded, halved = read(DEEPSEEK), read(DEEPSEEK, tp=2)
    assert [role for role, weight in weights(halved, 5).items() if weight == weights(unsharded, 5)[role]] == [
        "q_a_proj",
        "kv_a_proj",
        "router",
    ]
    assert halved.layers[0].attention == Attention(16, 1, 192, 128, 576)
    with pytest.raises(KperfError, match="--tp 3 does not divide the number of attention heads, 32"):
        read(LLAMA, tp=3)


# The limit


def test_the_decoders_step():
    model = model_config.read(MODELS / "decoder.config.json")
    step = limit.work(model, Load(2, 2, 2048))
    products = 4 * 4096 * (6144 + 4096 + 3 * 14336) + 4096 * 128256
    assert step.bytes == pytest.approx(2829e6, rel=0.001)
    assert step[1:] == ({"bf16": 2 * 2 * products + 4 * 4 * 32 * 128 * 2048}, ())


def test_prefill_runs_the_head_once_and_reads_no_cache(read):
    model = read(LLAMA)
    products = 7 * 1024 * (2 * 1024 + 2 * 128 + 3 * 768)
    step = limit.work(model, Load(1, 100, 100))
    assert step.flops == {"bf16": 2 * 100 * products + 2 * 1024 * 1000 + 7 * 4 * 1024 * 5050}
    assert step.bytes == 2 * (products + 1024 * 1000 + 15 * 1024 + 100 * 1024 + 7 * 100 * 256)
    assert limit.work(model, Load(1, 100)) == step._replace(left_out=("the KV cache",))


@pytest.mark.parametrize(
    ("kind", "entries"), [("full_attention", 1000), ("sliding_attention", 64), ("chunked_attention", 40)]
)
def test_a_sliding_window_bounds_the_kv_cache(kind, entries, read):
    model = read(LLAMA | {"layer_types": [kind] * 7, "sliding_window": 64, "attention_chunk_size": 64})
    long, short = limit.work(model, Load(3, 3, 3000)), limit.work(model, Load(3, 3, 3))
    assert long.bytes - short.bytes == 3 * 7 * (entries - 1) * 256 * 2
    assert long.flops["bf16"] - short.flops["bf16"] == 3 * 7 * (entries - 1) * 4 * 1024


def test_experts_are_read_as_random_tokens_reach_them(read):
    expert = weights(read(DEEPSEEK), 5)["experts_up_proj"]
    random = np.random.default_rng(0)
    drawn = np.mean(
        [len({expert for _ in range(32) for expert in random.choice(256, 8, replace=False)}) for _ in range(100)]
    )
    assert [limit.experts_reached(expert, tokens) for tokens in (1, 32, 10**6)] == pytest.approx(
        [8, drawn, 256], rel=0.01
    )


def test_memory_and_compute_floors_of_a_step():
    profile = Profile(
        "p",
        ceilings={name: Ceiling(value, "stated") for name, value in (("bandwidth", 1000), ("bf16", 100), ("fp8", 200))},
    )
    assert limit.floors_us(10**9, {"bf16": 10**9, "fp8": 10**9, "fp4": 10**9}, profile) == (1000, 25)
    assert limit.floors_us(10**9, {"tf32": 1}, profile) == (1000, None)


def test_the_limit_command(kperf, tmp_path):
    rows = kperf.rows("limit", MODELS / "qwen3-8b.config.json", "--hardware", "H200,rtx-3090", "--batch", "1,64")
    assert [(row["hardware"], row["batch"], row["fits"]) for row in rows] == [
        ("h200", 1, True),
        ("h200", 64, True),
        ("rtx-3090", 1, True),
        ("rtx-3090", 64, False),
    ]
    assert rows[1]["model_floor_us"] == pytest.approx(
        rows[1]["step_bytes"] / bundled()["h200"].ceilings["bandwidth"].value / 1e3
    )
    assert rows[1]["max_tokens_per_s"] == pytest.approx(64e6 / rows[1]["model_floor_us"])
    assert list(tmp_path.iterdir()) == []
    for options in (
        ["--batch", "1,x"],
        ["--batch", "0"],
        ["--batch", ","],
        ["--kv-dtype", "fp7"],
        ["--hardware", "h2000"],
    ):
        kperf.refuses("limit", MODELS / "qwen3-8b.config.json", "--hardware", "h200", *options)


def test_the_command_uses_the_databases_profiles(kperf, tmp_path):
    (tmp_path / "own.toml").write_text("[hardware.own]\nbandwidth_gbs = 1000\n")
    kperf("hardware", "add", tmp_path / "own.toml")
    [row] = kperf.rows("limit", MODELS / "decoder.config.json", "--hardware", "own", "--batch", "2")
    assert (round(row["model_floor_us"]), row["roof"], row["fits"]) == (2829, None, None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "is not a model's config"),
        ({"tokenizer_class": "LlamaTokenizer"}, "model_type is missing; name the model's own config.json"),
        (LLAMA | {"layers_block_type": ["mamba"] * 7}, "layers_block_type means Mamba layers"),
        (LLAMA | {"kv_lora_rank": 512}, "means latent attention, which kperf cannot describe in llama"),
        (DEEPSEEK | {"index_topk": 2048}, "means sparse attention"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "names a classifier"),
        (LLAMA | {"quantization": {"bits": 4, "group_size": 64}}, "quantization is MLX's"),
        (LLAMA | {"quantization_config": {"quant_method": "mxfp4"}}, "applies to no matrix"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads must be a whole number from 1"),
        (LLAMA | {"model_type": "jamba"}, "'jamba', which kperf cannot describe.* It knows deepseek_v2, "),
        ({"model_type": "llama"}, "hidden_size is missing"),
        (LLAMA | {"hidden_size": "1024"}, 'hidden_size must be a whole number from 1 to 16,777,216, not "1024"'),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 4,096"),
        (LLAMA | {"num_key_value_heads": 5}, "does not divide the 32 attention heads"),
        (LLAMA | {"num_local_experts": 8}, "llama has no experts"),
        (LLAMA | {"layer_types": ["full_attention"]}, "has 1 entries for 7 layers"),
        (DEEPSEEK | {"num_experts_per_tok": 300}, "num_experts_per_tok must be a whole number from 1 to 256"),
        ({"text_config": LLAMA | {"vocab_size": -1}}, "text_config.vocab_size must be"),
        (LLAMA | {"quantization_config": {"quant_method": "aqlm"}}, "quant_method is 'aqlm'.* It knows awq, "),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits must be 4 or 8"),
        (
            LLAMA | {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["re:("]}},
            "not a regular expression",
        ),
    ],
)
def test_a_bad_config(config, message, read):
    with pytest.raises(KperfError, match=f"config.json: .*{message}"):
        read(config)


def test_no_value_of_any_key_causes_a_crash(read):
    def changed(table):
        for key, value in table.items():
            inner = changed(value) if isinstance(value, dict) else []
            yield from (
                table | {key: odd}
                for odd in (None, True, 0, -1, 1.5, 10**30, "", "x", [], [[]], [0, 0], {}, {"x": 1}, *inner)
            )

    methods = [
        compressed(FP8 | {"block_structure": [128, 128], "strategy": "block"}, FP8, kv_cache_scheme=FP8),
        {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "dynamic": {"+:x": {"bits": 8}},
            "modules_in_block_to_quantize": [["mlp"]],
        },
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"mlp": {"quant_algo": "W4A16_AWQ", "group_size": 64}}},
    ]
    configs = [
        SMALL | {"model_type": name} | families()[name].defaults | VARIED[name]
        for name in ("llama4_text", "qwen2_moe", "qwen3_next", "gemma3_text", "deepseek_v3")
    ]
    for config in (*configs, *(LLAMA | {"num_hidden_layers": 1, "quantization_config": method} for method in methods)):
        for variant in changed(config):
            try:
                model = read(variant)
            except KperfError:
                continue
            assert limit.of_decode(model, bundled()["h200"], 2, 100).model_floor_us > 0


def test_a_path_that_holds_no_model(kperf, tmp_path):
    assert "holds no config.json and no GGUF file" in kperf.refuses("limit", tmp_path, "--hardware", "h200")
    assert "does not exist" in kperf.refuses("limit", tmp_path / "absent", "--hardware", "h200")


# GGUF


def test_ggml_types_have_the_packages_widths():
    # The package still gives q8_1 two fp32 scales; ggml's are fp16. No file stores that type.
    for kind, (values, size) in (gguf.GGML_QUANT_SIZES | {Q.Q8_1: (32, 36)}).items():
        assert dtypes.DTYPES[dtypes.canonical(kind.name)].width == size / values, kind.name
    assert (dtypes.find("Q4_k"), dtypes.find("q40")) == ("q4_K", None)
    work = ops.bundled().work({"op": "gemm", "M": "1", "N": "8", "K": "256", "dtype": "fp32", "wdtype": "Q6_K"})
    assert work.bytes == 4 * 256 + 8 * 210 + 4 * 8


ATTENTION = {
    "attn_q": (Q.Q4_K, 256, 256),
    "attn_k": (Q.Q4_K, 128, 256),
    "attn_v": (Q.Q6_K, 128, 256),
    "attn_output": (Q.Q5_K, 256, 256),
}
MLP = {
    "ffn_norm": (Q.F32, 256),
    "ffn_gate": (Q.IQ4_XS, 512, 256),
    "ffn_up": (Q.Q8_0, 512, 256),
    "ffn_down": (Q.F16, 256, 512),
}


def write_gguf(path, architecture="llama", block=ATTENTION | MLP, keys=(), is_tied=False, **options):
    """Writes a model with two layers, and returns the bytes and the elements of all its tensors."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (
        {"block_count": 2, "attention.head_count": 4, "attention.head_count_kv": 2} | dict(keys)
    ).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list([str(number) for number in range(5000)])
    writer.add_token_scores([0.0] * 5000)
    tensors = {"token_embd": (Q.Q4_0, 100, 256)} | ({} if is_tied else {"output": (Q.Q6_K, 100, 256)})
    tensors |= {f"blk.{index}.{name}": tensor for index in range(2) for name, tensor in block.items()}
    size = values = 0
    for name, (kind, *shape) in tensors.items():
        data = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        size, values = size + data.size, values + np.prod(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return size, values


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 7}, {"is_tied": True}])
def test_each_gguf_tensor_has_its_own_type(options, tmp_path):
    size, values = write_gguf(tmp_path / "m.gguf", **options)
    model = model_config.read(tmp_path)
    assert [weight.dtype for weight in model.layers[1].weights] == [
        "q4_K",
        "q4_K",
        "q6_K",
        "q5_K",
        "iq4_xs",
        "q8_0",
        "fp16",
    ]
    assert (model.stored_bytes, model.parameters, model.layers[0].attention) == (
        size,
        values,
        Attention(4, 2, 64, 64, 128),
    )
    assert model_config.files_of(tmp_path) == sorted(tmp_path.iterdir())
    unread = 0 if "is_tied" in options else 100 * 144
    assert limit.work(model, Load(1, 1, 10)).bytes == size - unread + 144 + 2 * 10 * 256 * 2


def test_gguf_layouts(tmp_path):
    def described(*arguments):
        size, _ = write_gguf(tmp_path / "m.gguf", *arguments)
        model = model_config.read(tmp_path / "m.gguf")
        assert model.stored_bytes == size
        return model

    joined = {
        "attn_qkv": (Q.Q4_K, 512, 256),
        "attn_output": (Q.Q4_K, 256, 256),
        "ffn_up": (Q.Q4_K, 1024, 256),
        "ffn_down": (Q.Q4_K, 256, 512),
    }
    assert [weight.n for weight in described("phi3", joined).layers[0].weights] == [256, 128, 128, 256, 512, 512, 256]
    experts = {f"ffn_{name}_exps": (Q.MXFP4, 8, 256, 256) for name in ("gate", "up", "down")} | {
        "ffn_gate_inp": (Q.F32, 8, 256)
    }
    model = described("gpt-oss", ATTENTION | experts, {"expert_used_count": 2, "attention.sliding_window": 32})
    assert (weights(model)["experts_up_proj"][1:7], windows(model)) == ((256, 256, "mxfp4", "fp4", 8, 2), [32, None])
    keys = {
        "attention.sliding_window": 32,
        "attention.sliding_window_pattern": [False, True],
        "attention.head_count_kv": [2, 2],
    }
    assert windows(described("gemma3", ATTENTION | MLP, keys)) == [None, 32]
    latent = {
        "attn_q": (Q.Q8_0, 384, 256),
        "attn_kv_a_mqa": (Q.Q8_0, 160, 256),
        "attn_k_b": (Q.Q8_0, 4, 128, 64),
        "attn_v_b": (Q.Q8_0, 4, 64, 128),
    }
    model = described("deepseek2", latent | {"attn_output": (Q.Q8_0, 256, 256)} | MLP)
    assert (model.layers[0].attention, weights(model)["kv_b_proj"][1:3]) == (Attention(4, 1, 96, 64, 160), (512, 128))
    model = described("qwen35", {"attn_qkv": (Q.Q4_K, 512, 256), "ssm_out": (Q.Q4_K, 256, 256)} | MLP)
    assert (model.layers[0][1:], list(weights(model))) == (
        (None, "linear attention"),
        ["gate_proj", "up_proj", "down_proj"],
    )
    assert described("llama", ATTENTION | MLP | {"odd": (Q.F16, 8, 8)}).layers[0].unknown == "the tensor odd.weight"


def test_a_bad_gguf_file(tmp_path):
    path = tmp_path / "m.gguf"
    write_gguf(path)
    whole = path.read_bytes()
    for size in (*range(0, 400, 7), 30_000, 79_500, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(KperfError, match="is truncated"):
            model_config.read(path)
    write_gguf(path, "rwkv7")
    with pytest.raises(KperfError, match="'rwkv7', which kperf cannot describe"):
        model_config.read(path)
    write_gguf(path, keys={"block_count": 3})
    with pytest.raises(KperfError, match=r"has no tensor of blk\.2"):
        model_config.read(path)
    write_gguf(path, split_max_tensors=10)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(KperfError, match=r"put m-00002-of-00002\.gguf beside it"):
        model_config.read(tmp_path / "m-00001-of-00002.gguf")


def test_a_config_loads_neither_gguf_nor_pandas(tmp_path):
    arguments = ["limit", str(MODELS / "decoder.config.json"), "--hardware", "h200"]
    code = f"import sys, kperf.cli; kperf.cli.main({arguments}, standalone_mode=False); assert not {{'gguf', 'pandas'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, capture_output=True)
