"""Which matrices each quantization method narrows, and to what size."""

import json

import pytest

from kperf.errors import KperfError
from kperf.models import model_config
from kperf.models.decoder import ROLES
from kperf.roofline import ops
from tests.model_support import DEEPSEEK, FP4, FP8, LLAMA, MODELS, SMALL, VARIED, compressed, weights

VALUES = 768 * 1024
NF4 = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4_EXPERTS = {
    "quantized_layers": {"model.layers.5.mlp.experts": {"quant_algo": "NVFP4"}},
    "quant_algo": "MIXED_PRECISION",
}


def quark(weight, inputs=None, **more):
    general = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": general, "exclude": ["lm_head"], **more}


@pytest.mark.parametrize(
    ("stated", "dtype", "peak_class", "size"),
    [
        ({"quant_method": "fp8"}, "fp8", "fp8", VALUES),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", "fp8", VALUES + 6 * 8 * 4),
        ({"quant_method": "fbgemm_fp8"}, "fp8", "fp8", VALUES + 768 * 4),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", "bf16", VALUES / 2 + VALUES / 64 * 2.5),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", "bf16", VALUES + 768 * 2),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, "nvfp4", "fp4", VALUES * 9 / 16),
        ({"quant_method": "mxfp8"}, "mxfp8", "fp8", VALUES * 33 / 32),
        ({"quant_method": "nvfp4"}, "nvfp4", "fp4", VALUES * 9 / 16),
        ({"quant_method": "gptq", "bits": 3}, "int3", "bf16", VALUES * 3 / 8 + VALUES / 128 * 2),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 32}, "int4", "bf16", VALUES / 2 + VALUES / 32 * 2),
        ({"quant_method": "auto-round", "data_type": "mx_fp", "act_bits": 4}, "mxfp4", "fp4", VALUES * 17 / 32),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8", "int8", VALUES + 768 * 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "fp4", "bf16", VALUES / 2 + VALUES / 64 * 4),
        (NF4, "nf4", "bf16", VALUES / 2 + VALUES / 64 + VALUES / 64 / 256 * 4),
        (quark({"dtype": "fp4", "group_size": 32}, {"dtype": "fp4"}), "mxfp4", "fp4", VALUES * 17 / 32),
        (quark({"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, {"dtype": "fp8_e4m3"}), "fp8", "fp8", VALUES),
        (
            quark([{"dtype": "fp8_e4m3"}, {"dtype": "int4", "qscheme": "per_channel"}]),
            "int4",
            "bf16",
            VALUES / 2 + 768 * 2,
        ),
        (compressed(FP4, FP4), "nvfp4", "fp4", VALUES * 9 / 16),
        (compressed(FP4 | {"group_size": 32}), "mxfp4", "bf16", VALUES * 17 / 32),
        (compressed(FP8 | {"strategy": "channel"}, FP8), "fp8", "fp8", VALUES + 768 * 2),
        (compressed({"num_bits": 8}, {"num_bits": 8}), "int8", "int8", VALUES),
        (compressed({"num_bits": 4, "group_size": 128}), "int4", "bf16", VALUES / 2 + VALUES / 128 * 2),
    ],
)
def test_quantized_weights(stated, dtype, peak_class, size, read_model):
    model = read_model(LLAMA | {"quantization_config": stated})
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
def test_excluded_modules_are_not_quantized(entry, wide, read_model):
    model = read_model(DEEPSEEK | {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": [entry]}})
    assert {role for role, weight in weights(model, 5).items() if weight.dtype == "bf16"} == {"router", *wide}


@pytest.mark.parametrize(
    ("stated", "attention", "experts", "shared"),
    [
        (FP8_BLOCKS | NVFP4_EXPERTS | {"ignore": ["*.self_attn.*", "*.shared_experts.*"]}, "fp8", "nvfp4", "fp8"),
        (FP8_BLOCKS | {"moe_quant_algo": "NVFP4", "modules_to_not_convert": ["self_attn"]}, "bf16", "nvfp4", "fp8"),
        (FP8_BLOCKS | {"expert_dtype": "fp4"}, "fp8", "mxfp4", "fp8"),
        ({"quant_method": "modelopt"} | NVFP4_EXPERTS, "bf16", "nvfp4", "bf16"),
        ({"quant_method": "w4afp8"}, "fp8", "int4", "fp8"),
        (
            {
                "quant_method": "auto-round",
                "bits": 2,
                "extra_config": {".*self_attn.*": {"bits": 16}, "shared_experts": {"bits": 8}},
            },
            "bf16",
            "int2",
            "int8",
        ),
        (
            quark(
                {"dtype": "fp4", "group_size": 32},
                layer_quant_config={"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}},
            ),
            "fp8",
            "mxfp4",
            "mxfp4",
        ),
    ],
)
def test_mixed_checkpoints(stated, attention, experts, shared, read_model):
    by_role = weights(read_model(DEEPSEEK | {"quantization_config": stated}), 5)
    roles = ("o_proj", "experts_up_proj", "shared_up_proj", "router")
    assert [by_role[role].dtype for role in roles] == [attention, experts, shared, "bf16"]


def test_an_fp8_model_may_have_its_narrower_experts_in_the_separate_file(read_model, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4_EXPERTS}))
    by_role = weights(read_model(DEEPSEEK | {"quantization_config": FP8_BLOCKS}), 5)
    assert (by_role["o_proj"].dtype, by_role["experts_up_proj"].dtype) == ("fp8", "nvfp4")


@pytest.mark.parametrize(
    ("name", "entry", "wide"),
    [
        ("nemotron_h", "backbone.layers.*.mixer.in_proj", {"in_proj"}),
        (
            "gemma4_text",
            "model.language_model.layers.*.mlp*",
            {"shared_gate_proj", "shared_up_proj", "shared_down_proj"},
        ),
        ("qwen3_5_text", "linear_attn.in_proj_qkv", {"linear_qkv_proj"}),
        ("deepseek_v32", "model.layers.*.self_attn.indexer*", {"index_q_proj", "index_k_proj"}),
        ("gpt2", "attn.c_attn", {"q_proj", "k_proj", "v_proj"}),
    ],
)
def test_each_family_has_its_checkpoints_names(name, entry, wide, read_model):
    def unquantized(excluded):
        model = read_model(
            SMALL | VARIED[name] | {"model_type": name, "quantization_config": FP8_BLOCKS | {"ignore": excluded}}
        )
        return {weight.role for block in model.blocks for weight in block.weights if weight.dtype == "bf16"}

    assert unquantized([entry]) - unquantized([]) == wide


def test_gptq_may_quantize_modules_differently(read_model):
    stated = {
        "quant_method": "gptq",
        "bits": 4,
        "lm_head": True,
        "dynamic": {"-:.*o_proj": {}, "+:.*down_proj": {"bits": 8}},
    }
    model = read_model(LLAMA | {"quantization_config": stated})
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


def test_the_kv_cache_dtype_and_model_optimizers_separate_file(read_model, tmp_path):
    assert read_model(LLAMA | {"quantization_config": compressed(FP8, kv_cache_scheme=FP8)}).kv_dtype == "fp8"
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    assert model_config.files_of(tmp_path) == [tmp_path / "config.json"]
    model = read_model(LLAMA)
    assert [weights(model, 0)["q_proj"].dtype, weights(model, 1)["q_proj"].dtype, model.kv_dtype] == [
        "bf16",
        "nvfp4",
        "fp8",
    ]
    assert model_config.files_of(tmp_path) == [tmp_path / "config.json", tmp_path / "hf_quant_config.json"]
    assert read_model(LLAMA, kv_dtype="float16").kv_dtype == "fp16"
    with pytest.raises(KperfError, match=r"is 'fp8', but hf_quant_config\.json lies beside it"):
        read_model(LLAMA | {"quantization_config": {"quant_method": "fp8"}})
