"""Each family's parameters and caches against transformers, a user's own family, and bad configs."""

import json

import pytest

import kperf
from kperf.errors import KperfError
from kperf.models import families, limit, model_config, serving
from kperf.models.decoder import Layer, Load
from kperf.roofline.hardware import bundled
from tests.model_support import (
    BIASED,
    DEEPSEEK,
    FP8,
    LLAMA,
    NORMED,
    SMALL,
    VARIED,
    compressed,
    weights,
    windows,
)
from tests.support import CORPUS, ROOT, needs_corpus, unavailable, write


def built(config, device="meta"):
    """Returns the model of transformers, and its complete config."""
    try:
        import torch
        import transformers
    except ImportError:
        unavailable("transformers")
    full_config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    with torch.device(device):
        if config["model_type"] == "step3p5":  # it has no class with a head
            model = transformers.Step3p7TextModel(full_config)
            model.lm_head = torch.nn.Linear(full_config.hidden_size, full_config.vocab_size, bias=False)
            if full_config.tie_word_embeddings:
                model.lm_head.weight = model.embed_tokens.weight
            return model, full_config
        has_images = hasattr(full_config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        return kind.from_config(full_config), full_config


def counted(config):
    """Returns the text model's parameter count, and its complete config."""
    model, full_config = built(config)
    has_images = hasattr(full_config, "vision_config")
    text = [
        parameter
        for name, parameter in model.named_parameters()
        if not has_images or "language_model" in name or "lm_head" in name
    ]
    return sum(parameter.numel() for parameter in text), full_config


def varied_config(name):
    return {"model_type": name, "pad_token_id": 0} | SMALL | BIASED | NORMED | {"num_key_value_heads": 2} | VARIED[name]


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


def test_every_family_that_transformers_has_is_compared():
    known = families.families()
    compared = {known[name].name for name in (*VARIED, *NESTED.values())}
    assert {family.name for family in known.values()} - compared == {"deepseek_ref", "mimo", "nemotron-nas"}


@pytest.mark.parametrize("name", VARIED)
def test_parameters_are_those_of_transformers(name, read_model):
    minimal = {"model_type": name, "pad_token_id": 0} | ({"num_experts_per_tok": 2} if name == "deepseek_v2" else {})
    varied = varied_config(name)
    for config in (minimal, varied):
        parameters, full_config = counted(config)
        assert read_model(full_config.to_dict()).parameters == parameters
    small = [] if name in ("nemotron_h", "mamba2") else [minimal | SMALL]  # their other defaults would not fit
    tied = (
        [] if name in ("nemotron_h", "kimi_linear") else [varied | {"tie_word_embeddings": True}]
    )  # transformers never ties them
    for config in (*small, *tied, varied | {"tie_word_embeddings": False}):
        model = read_model(config)
        assert (model.parameters, model.stored_bytes) == (counted(config)[0], 2 * model.parameters)
        assert not limit.unknown_layers(model)


def cached_elements(value):
    if isinstance(value, dict | list):
        return sum(map(cached_elements, value.values() if isinstance(value, dict) else value))
    return value.numel() if getattr(value, "ndim", 0) > 1 and value.is_floating_point() else 0


@pytest.mark.parametrize("name", VARIED)
def test_the_cache_is_that_of_transformers(name, read_model):
    config = varied_config(name) | {"hidden_size": 128, "vocab_size": 100, "dtype": "float32"}
    config |= {"head_dim": 8} if name == "mamba2" else {}
    their_model, _ = built(config, "cpu")
    import torch

    with torch.no_grad():
        output = their_model.eval()(torch.zeros(1, 128, dtype=torch.long), use_cache=True)
    layers = [vars(layer) for layer in (output.get("past_key_values") or output["cache_params"]).layers]
    if name == "deepseek_v4":  # its values are its keys
        layers = [layer | {"values": None} for layer in layers]
    model = read_model(config)
    # transformers drops a window's oldest entry one step early, and keeps a fourth input of each convolution.
    dropped = sum(
        cache.kv_heads * cache.kv_dim
        for block in model.blocks
        if (cache := block.attention) and 0 < (cache.window or 0) <= 128
    )
    extra = sum(block.state.convolution // 3 for block in model.blocks if block.state)
    assert limit.cache_bytes(model, 1, 128) / 4 - dropped + extra == cached_elements(layers)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("name", NESTED)
def test_the_text_model_of_a_nested_config(name, is_tied, read_model):
    tied = {"tie_word_embeddings": is_tied}
    config = {"model_type": name, "text_config": SMALL | tied | {"model_type": NESTED[name], "pad_token_id": 0}} | tied
    parameters, full_config = counted(config)
    assert read_model(config).parameters == read_model(full_config.to_dict()).parameters == parameters


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"])
def test_a_nested_config_may_leave_out_its_familys_sizes(name, read_model):
    assert read_model({"text_config": {"model_type": name}}).parameters == counted({"model_type": name})[0]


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
def test_models_of_published_sizes(config, parameters, read_model):
    """The counts are those of transformers on the meta device."""
    assert read_model(config).parameters == parameters


@needs_corpus
@pytest.mark.parametrize(
    ("folder", "billions"),
    [
        ("MiniMaxAI--MiniMax-M2.7", 228.690),
        ("MiniMaxAI--MiniMax-M3", 426.175),
        ("Qwen--Qwen3.5-27B", 26.896),
        ("XiaomiMiMo--MiMo-V2-Flash", 308.779),
        ("deepseek-ai--DeepSeek-V3.2", 671.878),
        ("deepseek-ai--DeepSeek-V4-Flash", 284.332),
        ("google--gemma-4-26B-A4B", 25.233),
        ("moonshotai--Kimi-K3", 2779.483),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 30.697),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.578),
        ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8", 120.669),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", 34.661),
        ("stepfun-ai--Step-3.7-Flash", 195.844),
        ("zai-org--GLM-5.2-FP8", 743.377),
    ],
)
def test_published_configs_are_described_completely(folder, billions):
    model = model_config.read(CORPUS / "models" / folder)
    assert (model.parameters / 1e9, limit.unknown_layers(model)) == (pytest.approx(billions, rel=1e-4), [])


def test_layers_that_a_search_has_removed_or_resized(read_model):
    whole = {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.625}}
    without_attention = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 0.5}}
    config = SMALL | {"model_type": "nemotron-nas", "num_hidden_layers": 2, "block_configs": [whole, without_attention]}
    model = read_model(config)
    assert {role: weight.n for role, weight in weights(model, 1).items()} == {
        "gate_proj": 512,
        "up_proj": 512,
        "down_proj": 1024,
    }
    assert (model.layers[0].attention.kv_heads, weights(model)["up_proj"].n, model.vector_bytes) == (
        4,
        1792,
        2 * 4 * 1024,
    )


OWN = """
[family.mine]
like = "llama"
blocks = ["attention", "adapter", "mlp"]
keys = { hidden_size = "d_model" }
let.window = "local_size if layer % 2 else 0"

[block.adapter]
matrices = [{ role = "adapter", n = "adapter_rank", k = "hidden" }]
"""


def test_a_user_adds_a_family_and_a_block_from_a_file(read_model, cli, tmp_path):
    own = write(tmp_path / "families.toml", OWN)
    config = LLAMA | {"model_type": "mine", "d_model": 1024, "hidden_size": None, "local_size": 64, "adapter_rank": 8}
    llama = read_model(LLAMA)
    model = read_model(config, own_families=own)
    assert (model.parameters - llama.parameters, windows(model)[:3]) == (7 * 8 * 1024, [None, 64, None])
    [row] = cli.rows("limit", tmp_path, "--hardware", "h200", "--families", own)
    assert row["parameters"] == model.parameters == kperf.limit(tmp_path, "h200", families=own)["parameters"][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"llama"', '"lama"', "families.toml:3: 'lama' is no bundled or earlier family .did you mean 'llama'"),
        ('"adapter", "mlp"', '"adapter", "mpl"', "families.toml:4: unknown block 'mpl'"),
        ("% 2 else 0", "% 2", "families.toml:6: .* is not an expression"),
        ("local_size if", "open('x') if", "families.toml:6: .*unknown function 'open'"),
        ("matrices", "matrixes", "families.toml:9: unknown key 'matrixes'"),
        ("local_size if", "window if", "the family defines window by itself"),
        ("local_size if", "0.5 if", "in layer 1, the window would be 0.5"),
        ("adapter_rank", "rank", "config.json: rank is missing"),
    ],
)
def test_a_mistake_in_a_users_family_is_named(old, new, message, read_model, tmp_path):
    config = LLAMA | {"model_type": "mine", "local_size": 64, "adapter_rank": 8}
    with pytest.raises(KperfError, match=message):
        read_model(config, own_families=write(tmp_path / "families.toml", OWN.replace(old, new)))


def test_the_families_blocks_and_fields_are_documented():
    page = (ROOT / "docs/models.md").read_text() + (ROOT / "data/blocks.toml").read_text()
    known = families.families().values()
    rules = (families.FamilyRule, families.BlockRule, families.MatrixRule, families.CacheRule, families.StateRule)
    names = {family.name for family in known} | {block for family in known for block in family.blocks}
    names |= {field for rule in rules for field in rule.__struct_fields__}
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []


def test_expert_frequency(read_model):
    model = read_model(DEEPSEEK | {"first_k_dense_replace": 1, "moe_layer_freq": 2})
    assert [index for index in range(7) if "router" in weights(model, index)] == [2, 4, 6]


def test_an_unknown_layer_is_named_and_has_no_weights(read_model, cli, tmp_path):
    model = read_model(LLAMA | {"layer_types": ["mamba", "full_attention"] * 3 + ["mamba"]})
    assert model.layers[0] == Layer((), "mamba")
    assert limit.work(model, Load(1, 1)).left_out == ("mamba in 4 layers", "the KV cache")
    assert "cannot describe mamba in 4 layers" in cli("limit", tmp_path, "--hardware", "h200").stdout
    assert [row["fits"] for row in cli.rows("limit", tmp_path, "--hardware", "h200", "--batch", "1,1000000")] == [
        None,
        False,
    ]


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
        (LLAMA | {"model_type": "llama5"}, "'llama5', which kperf cannot describe. Describe it in a file"),
        ({"model_type": "llama"}, "hidden_size is missing"),
        (LLAMA | {"hidden_size": "1024"}, 'hidden_size must be a whole number from 1 to 16,777,216, not "1024"'),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1"),
        (LLAMA | {"num_key_value_heads": 5}, "5 KV heads do not divide the 32 attention heads"),
        (LLAMA | {"num_local_experts": 8}, "llama has no experts"),
        (LLAMA | {"layer_types": ["full_attention"]}, "layer_types has no entry for layer 1"),
        (
            DEEPSEEK | {"num_experts_per_tok": 300},
            "would be 300, and not a whole number from 1 to 256.*num_experts_per_tok",
        ),
        ({"text_config": LLAMA | {"vocab_size": -1}}, "text_config.vocab_size must be"),
        (
            LLAMA | {"quantization_config": {"quant_method": "aqlm"}},
            "quant_method is 'aqlm'.* It knows auto-round, awq, ",
        ),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 5}}, "bits must be 2, 3, 4 or 8"),
        (
            LLAMA | {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["re:("]}},
            "not a regular expression",
        ),
    ],
)
def test_a_bad_config(config, message, read_model):
    with pytest.raises(KperfError, match=f"config.json: .*{message}"):
        read_model(config)


def test_no_value_of_any_key_causes_a_crash(read_model):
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
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": {"dtype": "int4", "group_size": 32}},
            "exclude": [],
        },
        {"quant_method": "auto-round", "bits": 4, "data_type": "int", "extra_config": {"mlp": {"bits": 8}}},
    ]
    configs = [
        SMALL | {"model_type": name} | families.families()[name].defaults | VARIED[name]
        for name in (
            "llama4_text",
            "qwen2_moe",
            "qwen3_next",
            "gemma4_text",
            "deepseek_v4",
            "nemotron_h",
            "step3p5",
            "kimi_linear",
        )
    ]
    for config in (*configs, *(LLAMA | {"num_hidden_layers": 1, "quantization_config": method} for method in methods)):
        for variant in changed(config):
            try:
                model = read_model(variant)
            except KperfError:
                continue
            assert serving.limit_of(model, bundled()["h200"], 2, serving.Requests(100)).model_floor_us > 0


def test_a_path_that_holds_no_model(cli, tmp_path):
    assert "holds no config.json and no GGUF file" in cli.refuses("limit", tmp_path, "--hardware", "h200")
    assert "does not exist" in cli.refuses("limit", tmp_path / "absent", "--hardware", "h200")
