"""A model's share of each GPU, and the limits of its decode step and its first token."""

import subprocess
import sys

import numpy as np
import pytest

import kperf
from kperf.errors import KperfError
from kperf.models import limit, model_config, serving
from kperf.models.decoder import Attention, Load
from kperf.roofline.hardware import Ceiling, Profile, bundled
from tests.model_support import DEEPSEEK, LLAMA, MODELS, SMALL, VARIED, weights


def test_tensor_parallelism(read_model):
    model = read_model(LLAMA, tp=8)
    sizes = [(128, 1024), (32, 1024), (32, 1024), (1024, 128), (96, 1024), (96, 1024), (1024, 96)]
    assert [(weight.n, weight.k) for weight in model.layers[0].weights] == sizes
    assert (model.layers[0].attention, model.head.n) == (Attention(4, 1, 32, 32, 64), 125)
    assert model.parameters == read_model(LLAMA).parameters
    unsharded, halved = read_model(DEEPSEEK), read_model(DEEPSEEK, tp=2)
    assert [role for role, weight in weights(halved, 5).items() if weight == weights(unsharded, 5)[role]] == [
        "q_a_proj",
        "kv_a_proj",
        "router",
    ]
    assert halved.layers[0].attention == Attention(16, 1, 192, 128, 576)


def test_an_uneven_split_gives_the_busiest_gpu(read_model):
    model = read_model(LLAMA | {"intermediate_size": 1000}, tp=3)
    assert [weight.n for weight in model.layers[0].weights] == [11 * 32, 2 * 32, 2 * 32, 1024, 334, 334, 1024]
    assert (model.layers[0].attention[:2], model.is_uneven, read_model(LLAMA, tp=8).is_uneven) == ((11, 2), True, False)


@pytest.mark.parametrize(("tp", "ep", "rows", "own_batch"), [(8, 8, 2048, 64), (8, 2, 512, 64), (2, 8, 2048, 16)])
def test_expert_parallelism_spreads_whole_experts(tp, ep, rows, own_batch, read_model):
    model = read_model(DEEPSEEK, tp=tp, ep=ep)
    expert = weights(model, 5)["experts_up_proj"]
    assert (expert.n, limit.experts_read(expert, 10**6, ep)) == (rows, (8 // ep, 256 // ep))
    row = serving.limit_of(model, bundled()["h200"], 64, serving.Requests(100))
    assert row.cache_bytes == own_batch * 100 * 7 * 576 * 2
    assert model.stored_bytes == pytest.approx(read_model(DEEPSEEK).stored_bytes / 8, rel=0.1)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [(LLAMA, {"ep": 2}, "has no experts in a layer"), (DEEPSEEK, {"tp": 4, "ep": 6}, "one must be a multiple")],
)
def test_a_deployment_that_cannot_be(config, options, message, read_model):
    with pytest.raises(KperfError, match=message):
        read_model(config, **options)


def test_the_decoders_step():
    model = model_config.read(MODELS / "decoder.config.json")
    step = limit.work(model, Load(2, 2, 2048))
    products = 4 * 4096 * (6144 + 4096 + 3 * 14336) + 4096 * 128256
    assert step.bytes == pytest.approx(2829e6, rel=0.001)
    assert step[1:] == ({"bf16": 2 * 2 * products + 4 * 4 * 32 * 128 * 2048}, (), step.bytes)


def test_prefill_runs_the_head_once_and_reads_no_cache(read_model):
    model = read_model(LLAMA)
    products = 7 * 1024 * (2 * 1024 + 2 * 128 + 3 * 768)
    step = limit.work(model, Load(1, 100, 100))
    # In the last layer, only the keys and values are needed of the first 99 tokens.
    skipped = 0.99 * (2 * 100 * (products / 7 - 1024 * 2 * 128) + 4 * 1024 * 5050)
    assert step.flops == {"bf16": pytest.approx(2 * 100 * products + 2 * 1024 * 1000 + 7 * 4 * 1024 * 5050 - skipped)}
    assert step.bytes == 2 * (products + 1024 * 1000 + 15 * 1024 + 100 * 1024 + 7 * 100 * 256)
    assert limit.work(model, Load(1, 100)) == step._replace(left_out=("the KV cache",))


@pytest.mark.parametrize(
    ("kind", "entries"), [("full_attention", 1000), ("sliding_attention", 64), ("chunked_attention", 40)]
)
def test_a_sliding_window_bounds_the_kv_cache(kind, entries, read_model):
    model = read_model(LLAMA | {"layer_types": [kind] * 7, "sliding_window": 64, "attention_chunk_size": 64})
    long, short = limit.work(model, Load(3, 3, 3000)), limit.work(model, Load(3, 3, 3))
    assert long.bytes - short.bytes == 3 * 7 * (entries - 1) * 256 * 2
    assert long.flops["bf16"] - short.flops["bf16"] == 3 * 7 * (entries - 1) * 4 * 1024


def test_the_bound_has_the_fewest_experts_and_the_expected_value_those_of_random_tokens(read_model):
    expert = weights(read_model(DEEPSEEK), 5)["experts_up_proj"]
    random = np.random.default_rng(0)
    drawn = np.mean(
        [len({expert for _ in range(32) for expert in random.choice(256, 8, replace=False)}) for _ in range(100)]
    )
    fewest, expected = zip(*(limit.experts_read(expert, tokens) for tokens in (1, 32, 10**6)), strict=True)
    assert (fewest, expected) == ((8, 8, 8), pytest.approx((8, drawn, 256), rel=0.01))


@pytest.mark.parametrize(("ratio", "top_k"), [(1, None), (1, 16), (4, None), (4, 16), (128, None)])
@pytest.mark.parametrize(("earlier", "new"), [(0, 300), (41, 1), (299, 1), (250, 50)])
def test_sparse_and_compressed_attention_against_a_count(ratio, top_k, earlier, new):
    attention = Attention(1, 1, 8, 8, 16, top_k=top_k, ratio=ratio)
    seen = [min(token // ratio, top_k or token) for token in range(earlier + 1, earlier + new + 1)]
    cached, pairs = limit._attended(attention, Load(1, new, earlier + new))
    assert pairs == sum(seen)
    assert seen[0] - 1 <= cached <= seen[0]


def test_an_indexer_reads_every_key_in_fp8_and_the_attention_only_those_selected(read_model):
    model = read_model(SMALL | VARIED["deepseek_v32"] | {"model_type": "deepseek_v32"})
    longer, shorter = (limit.work(model, Load(1, 1, context)) for context in (2000, 1000))
    assert longer.bytes - shorter.bytes == 7 * 1000 * 64
    assert limit.cache_bytes(model, 1, 1000) == 7 * 1000 * (48 + 64 + 64) * 2


def test_a_recurrent_state_does_not_grow_with_the_context(read_model):
    model = read_model(SMALL | {"model_type": "mamba2", "num_heads": 32, "state_size": 16, "n_groups": 1})
    state_bytes = 7 * (2048 * 16 + (2048 + 2 * 16) * 3) * 2
    step = limit.work(model, Load(3, 3, 3000))
    assert step == limit.work(model, Load(3, 3, 30)) == limit.work(model, Load(3, 3))
    assert step.expected_bytes - step.bytes == limit.cache_bytes(model, 3, 1000) == 3 * state_bytes


def test_drafted_tokens_and_a_cached_prefix():
    def row(**options):
        return kperf.limit(MODELS / "qwen3-8b.config.json", "h200", context=4096, **options).iloc[0]

    plain, drafted, cached = row(), row(draft=3), row(prefix=4095)
    assert drafted["step_flops"] == pytest.approx(4 * plain["step_flops"], rel=0.001)
    assert drafted["max_tokens_per_s"] == pytest.approx(4 * plain["max_tokens_per_s"], rel=0.001)
    assert cached["first_token_us"] == plain["model_floor_us"]  # one new token is a decode step
    flops = 35 * (2 * 4096 * 192.9e6 + 4 * 4096 * 4096 * 4097 / 2)
    assert plain["first_token_us"] == pytest.approx(flops / bundled()["h200"].ceiling("bf16").value / 1e6, rel=0.005)
    with pytest.raises(KperfError, match="--prefix 4096 leaves no token"):
        row(prefix=4096)


def test_a_model_must_fit_in_what_the_driver_reports(read_model):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    model = read_model(LLAMA | sizes | {"vocab_size": 128256})
    row = serving.limit_of(model, bundled()["t4"], 1, serving.Requests(1024))
    assert (row.needed_bytes >> 20, row.memory_bytes >> 20, row.fits) == (15444, 15360, False)


def test_the_page_of_a_model_with_experts_and_a_state(read_model, cli, tmp_path, snapshot):
    read_model({"model_type": "qwen3_next"} | SMALL | {"num_hidden_layers": 48, "hidden_size": 2048})
    options = "--hardware h100,b200 --batch 1,64 --tp 3 --ep 6 --draft 2 --prefix 1000 --context 8000"
    assert cli("limit", tmp_path, *options.split()).stdout == snapshot


def test_memory_and_compute_floors_of_a_step():
    profile = Profile(
        "p",
        ceilings={name: Ceiling(value, "stated") for name, value in (("bandwidth", 1000), ("bf16", 100), ("fp8", 200))},
    )
    assert limit.floors_us(10**9, {"bf16": 10**9, "fp8": 10**9, "fp4": 10**9}, profile) == (1000, 20)
    assert limit.floors_us(10**9, {"tf32": 1}, profile) == (1000, None)


def test_the_limit_command(cli, tmp_path):
    rows = cli.rows("limit", MODELS / "qwen3-8b.config.json", "--hardware", "H200,rtx-3090", "--batch", "1,64")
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
        cli.refuses("limit", MODELS / "qwen3-8b.config.json", "--hardware", "h200", *options)


def test_the_command_uses_the_databases_profiles(cli, tmp_path):
    (tmp_path / "own.toml").write_text("[hardware.own]\nbandwidth_gbs = 1000\n")
    cli("hardware", "add", tmp_path / "own.toml")
    [row] = cli.rows("limit", MODELS / "decoder.config.json", "--hardware", "own", "--batch", "2")
    assert (round(row["model_floor_us"]), row["roof"], row["fits"]) == (2829, None, None)


def test_a_config_loads_neither_gguf_nor_pandas(tmp_path):
    arguments = ["limit", str(MODELS / "decoder.config.json"), "--hardware", "h200"]
    code = f"import sys, kperf.cli; kperf.cli.main({arguments}, standalone_mode=False); assert not {{'gguf', 'pandas'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, capture_output=True)
