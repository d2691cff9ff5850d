"""Small model configs, and helpers that read them."""

import json

from kperf.models import model_config
from tests.support import ROOT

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


def weights(model, layer=0):
    return {weight.role: weight for weight in model.layers[layer].weights}


def windows(model):
    return [layer.attention.window for layer in model.layers]


def described(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return model_config.read(folder, **options)


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"], **more}


FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4, "group_size": 16}
BIASED = {"attention_bias": True, "mlp_bias": True, "lm_head_bias": True, "qkv_bias": False}
NORMED = {"use_qk_norm": True, "qk_layernorm": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "n_shared_experts": 3}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = ROUTED | {"num_key_value_heads": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 24, "v_head_dim": 40}
SLIDING = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3}
INDEXED = {"index_topk": 16, "index_n_heads": 4, "index_head_dim": 64, "q_lora_rank": 72}
COMPRESSED = {
    "compress_ratios": [0, 4, 128, 4, 128, 4, 0, 0],
    "n_shared_experts": 1,
    "head_dim": 128,
    "o_lora_rank": 16,
}
COMPRESSED |= {
    "intermediate_size": 96,
    "num_key_value_heads": 1,
    "sliding_window": 64,
    "mlp_bias": False,
    "attention_bias": False,
}
KIMI_LAYERS = {"kda_layers": [1, 2, 3, 5, 6], "full_attn_layers": [4, 7]}
MINIMAX_M3 = {"moe_layer_freq": [0, 0, 1, 1, 1, 1, 1], "dense_intermediate_size": 320, "shared_intermediate_size": 80}
MINIMAX_M3["sparse_attention_config"] = {"sparse_attention_freq": [0, 0, 1, 1, 1, 1, 1], "sparse_num_index_heads": 2}
STEP = {"layer_types": ["full_attention", *["sliding_attention"] * 6], "sliding_window": 64, "share_expert_dim": 80}
STEP |= {
    "attention_bias": False,
    "mlp_bias": False,
    "moe_layers_enum": "2,4,5",
    "attention_other_setting": {"num_attention_heads": 48},
}
GEMMA_4 = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
    "sliding_window": 64,
}
GEMMA_4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "head_dim": 32, "global_head_dim": 64}
GEMMA_4 |= {"num_kv_shared_layers": 1, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 1000}
NEMOTRON = {"hybrid_override_pattern": "M-*EME*", "moe_latent_size": 64, "mamba_num_heads": 8, "ssm_state_size": 8}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 80, "mlp_bias": False}
MAMBA = {"mamba_n_heads": 16, "mamba_d_state": 8, "mamba_proj_bias": True}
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
    "deepseek_v32": LATENT | INDEXED,
    "glm_moe_dsa": LATENT | INDEXED | {"index_topk_freq": 3},
    "deepseek_v4": ROUTED | INDEXED | COMPRESSED,
    "kimi_linear": LATENT
    | {
        "num_experts": 8,
        "n_routed_experts": None,
        "linear_attn_config": KIMI_LAYERS | {"num_heads": 4, "head_dim": 16},
    },
    "minimax_m2": LOCAL | {"head_dim": 48},
    "minimax_m3_vl_text": LOCAL | MINIMAX_M3,
    "mimo_v2_flash": ROUTED | {"sliding_window": 64, "n_shared_experts": None},
    "step3p5": ROUTED | STEP,
    "gemma4_text": GEMMA_4,
    "nemotron_h": ROUTED | NEMOTRON,
    "gpt2": {"n_inner": 96},
    "olmo": {},
    "olmo2": {},
    "olmo3": {"sliding_window": 64},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3},
    "granite": {},
    "granitemoe": LOCAL,
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 80},
    "granitemoehybrid": LOCAL | MAMBA | {"layer_types": ["mamba", "attention"] * 3 + ["mamba"], "mamba_n_groups": 2},
    "smollm3": {"use_sliding_window": True, "sliding_window": 64},
    "mamba": {"state_size": 8, "use_bias": True},
    "falcon_mamba": {"time_step_rank": 12},
    "mamba2": {"state_size": 8, "num_heads": 32, "head_dim": 64, "n_groups": 2},
    "jamba": MAMBA | {"num_experts": 4, "attn_layer_period": 3, "attn_layer_offset": 1},
}
