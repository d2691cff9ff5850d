"""Describes a decoder from a GGUF file, in which each tensor states its own shape and type."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kperf.errors import InputError
from kperf.models.config_keys import MOST_LAYERS, Keys
from kperf.models.decoder import ROLES, Attention, Block, Layer, Model, State, Weight
from kperf.models.families import Family
from kperf.models.formulas import Config, Scope
from kperf.models.sharding import peak_class, sharded
from kperf.parsing import files

if TYPE_CHECKING:
    from kperf.models.gguf_header import Tensor

_MLP = ("gate", "up", "down")
_ATTENTION = {
    **{f"attn_{name}": f"{name}_proj" for name in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{"attn_kv_a_mqa": "kv_a_proj", "attn_output": "o_proj"},
}
_FEED_FORWARD = {
    **{f"ffn_{name}": f"{name}_proj" for name in _MLP},
    **{f"ffn_{name}_exps": f"experts_{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"shared_{name}_proj" for name in _MLP},
    **{"ffn_gate_up_exps": "experts_up_proj", "ffn_gate_inp": "router", "ffn_gate_inp_shexp": "shared_router"},
}
_RECURRENT = {
    **{"attn_qkv": "linear_qkv_proj", "attn_gate": "linear_z_proj", "ssm_in": "in_proj", "ssm_conv1d": "conv1d"},
    **{"ssm_ba": "linear_ba_proj", "ssm_beta": "b_proj", "ssm_alpha": "a_proj", "ssm_out": "out_proj"},
}
_REPLICATED = ("q_a_proj", "kv_a_proj", "router", "shared_router")
_NOT_PARAMETERS = ("rope_", "exp_probs_b")  # transformers keeps these as buffers


def is_gguf(path: Path) -> bool:
    with files.reading(path), path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def parts(path: Path) -> list[Path]:
    """Returns all the files of a split model, given any one of them."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(?!0{5})(\d{5})\.gguf", path.name)):
        return [path]
    paths = [path.with_name(f"{split[1]}-{index + 1:05}-of-{split[2]}.gguf") for index in range(int(split[2]))]
    if missing := next((part for part in paths if not part.is_file()), None):
        raise InputError.at(path, None, f"is one part of a model; put {missing.name} beside it")
    return paths


def read(path: Path, families: dict[str, Family], kv_dtype: str | None, tp: int, ep: int) -> Model:
    from kperf.models import gguf_header

    headers = [gguf_header.read(part) for part in parts(path)]
    tensors = {name: tensor for _, part_tensors in headers for name, tensor in part_tensors.items()}
    general = Keys(path, headers[0][0])
    if general.count("split.count") > len(headers):
        raise InputError.at(path, None, "is one part of a model; name the parts as in NAME-00001-of-00002.gguf")
    family, keys = _family(general, families)
    # The draft layers for multi-token prediction come last, and a plain step does not run them.
    count = keys.size("block_count", maximum=MOST_LAYERS)
    count -= keys.size("nextn_predict_layers", 0, minimum=0, maximum=count - 1)
    blocks: list[dict[str, Tensor]] = [{} for _ in range(count)]
    outside = {}
    for name, tensor in tensors.items():
        if not (block := re.fullmatch(r"blk\.(\d{1,9})\.(.*)", name)):
            outside[name] = tensor
        elif int(block[1]) < count:
            blocks[int(block[1])][block[2]] = tensor
    if "token_embd.weight" not in outside or not all(blocks):
        lacking = f"blk.{blocks.index({})}" if not all(blocks) else "token_embd"
        raise InputError.at(path, None, f"has no tensor of {lacking}; name the file of a whole model")
    windows = _windows(family, keys, count)
    layers = tuple(_layer(keys, index, blocks[index], *windows[index]) for index in range(count))
    embedding = outside["token_embd.weight"]
    is_tied = "output.weight" not in outside
    head = _weight("lm_head", outside.get("output.weight", embedding), outside.get("output.bias"))
    used = [(name, tensor) for named in (outside, *blocks) for name, tensor in named.items()]
    parameters = sum(tensor.values for name, tensor in used if not name.startswith(_NOT_PARAMETERS))
    vectors = sum(tensor.bytes for name, tensor in used if "norm" in name or "sinks" in name)
    # llama.cpp keeps activations in fp32, and the KV cache in fp16 by default.
    unsharded = Model(
        name=family.name,
        hidden=head.k,
        dtype="fp32",
        kv_dtype=kv_dtype or "fp16",
        layers=layers,
        head=head,
        parameters=parameters,
        stored_bytes=0,
        vector_bytes=vectors,
        embedding_dtype=embedding.dtype,
    )
    undescribed = sum(tensor.bytes for _, tensor in used) - sharded(path, unsharded, 1, 1, is_tied).stored_bytes
    return sharded(path, unsharded, tp, ep, is_tied, undescribed)


def _family(general: Keys, families: dict[str, Family]) -> tuple[Family, Keys]:
    name = general.text("general.architecture")
    known = {architecture: family for family in families.values() for architecture in family.gguf}
    if name not in known:
        problem = f"is {name!r:.60}, which kperf cannot describe. It knows {', '.join(sorted(known))}"
        raise general.fault("general.architecture", problem)
    prefix = f"{name}."
    values = {key.removeprefix(prefix): value for key, value in general.values.items() if key.startswith(prefix)}
    return known[name], Keys(general.path, values, prefix)


def _windows(family: Family, keys: Keys, count: int) -> list[tuple[int | None, bool]]:
    """Returns each layer's attention window, and whether it is a chunk.

    Most files leave the pattern to their family.
    """
    stated: dict[str, Any] = {}
    if keys.has("attention.sliding_window"):
        stated = dict.fromkeys(("sliding_window", "attention_chunk_size"), keys.count("attention.sliding_window"))
    if isinstance(keys.values.get(key := "attention.sliding_window_pattern"), list):
        slides = [keys.entry(key, layer, int) for layer in range(count)]
        stated["layer_types"] = ["sliding_attention" if slide else "full_attention" for slide in slides]
    elif keys.has(key):
        stated["sliding_window_pattern"] = keys.size(key)
    config = Config(Keys(keys.path, stated), family.keys, family.defaults)
    scopes = (Scope(config, family.let | {"layers": count}, layer) for layer in range(count))
    return [(scope.value("window") or None, scope.value("window and kind == 'chunked_attention'")) for scope in scopes]


def _weight(role: str, tensor: "Tensor", bias: "Tensor | None") -> Weight:
    k, n, experts = (*tensor.shape, 1, 1)[:3]
    bias_width = bias.bytes / bias.values if bias else 0
    weight = Weight(role, n, k, tensor.dtype, peak_class(tensor.dtype), bias_width=bias_width)
    return weight._replace(experts=experts) if role.startswith("experts_") else weight._replace(n=n * experts)


def _layer(keys: Keys, index: int, block: dict[str, "Tensor"], window: int | None, is_chunked: bool) -> Layer:
    is_recurrent = any(name.startswith("ssm_") for name in block)
    mixer_roles = _RECURRENT if is_recurrent else _ATTENTION
    mixer = _weights(block, mixer_roles)
    feed_forward = _weights(block, _FEED_FORWARD)
    unknown = next(
        (
            f"the tensor {name}"
            for name, tensor in block.items()
            if _is_matrix(name, tensor) and name.rpartition(".")[0] not in mixer_roles | _FEED_FORWARD
        ),
        None,
    )
    blocks = []
    if is_recurrent:
        divisible = (_with_parts(weight) for weight in mixer.values())
        blocks.append(Block("recurrent", tuple(divisible), state=_state(keys)))
    elif mixer:
        attention = None
        try:
            attention = _attention(keys, index, mixer)._replace(window=window, chunked=is_chunked)
        except KeyError as error:
            unknown = unknown or f"attention without {error.args[0]}"
        weights = tuple(_with_parts(mixer[role], attention) for role in ROLES if role in mixer)
        blocks.append(Block("attention", weights, attention))
    return Layer((*blocks, _feed_forward(keys, feed_forward)), unknown)


def _is_matrix(name: str, tensor: "Tensor") -> bool:
    """Mamba stores some of its vectors with a dimension for their groups."""
    return len(tensor.shape) > 1 and not name.startswith(("ssm_a", "ssm_d", "ssm_norm"))


def _weights(block: dict[str, "Tensor"], roles: dict[str, str]) -> dict[str, Weight]:
    return {
        role: _weight(role, block[f"{name}.weight"], block.get(f"{name}.bias"))
        for name, role in roles.items()
        if f"{name}.weight" in block
    }


def _with_parts(weight: Weight, attention: Attention | None = None) -> Weight:
    """Says how tensor parallelism divides the weight: by heads in attention, and otherwise anywhere."""
    if weight.role in _REPLICATED:
        return weight
    split = "k" if weight.role.endswith(("o_proj", "out_proj", "down_proj")) else "n"
    parts = weight.k if split == "k" else weight.n
    if attention:
        parts = attention.kv_heads if weight.role in ("k_proj", "v_proj") else attention.heads
    return weight._replace(parts=parts, split=split)


def _feed_forward(keys: Keys, by_role: dict[str, Weight]) -> Block:
    for prefix in ("", "experts_"):
        up = by_role.get(f"{prefix}up_proj")
        down = by_role.get(f"{prefix}down_proj")
        if up and down and up.n == 2 * down.k and f"{prefix}gate_proj" not in by_role:
            by_role |= {role: up._replace(role=role, n=down.k) for role in (f"{prefix}gate_proj", up.role)}
    weights = (_with_parts(by_role[role]) for role in ROLES if role in by_role)
    routed = (
        weight._replace(top_k=keys.size("expert_used_count", maximum=weight.experts)) if weight.experts else weight
        for weight in weights
    )
    return Block("mlp", tuple(routed))


def _state(keys: Keys) -> State:
    """llama.cpp describes linear attention with Mamba's keys, and keeps the state in fp32."""
    inner = keys.size("ssm.inner_size")
    state_size = keys.size("ssm.state_size")
    convolved = inner + 2 * keys.count("ssm.group_count") * state_size
    return State(inner * state_size, "fp32", convolved * (keys.size("ssm.conv_kernel") - 1), parts=inner)


def _attention(keys: Keys, index: int, by_role: dict[str, Weight]) -> Attention:
    """Returns a layer's attention.

    It also splits the matrices in `by_role` that the file fuses, and fuses split ones.
    """

    def size(key: str, default: int | None = None) -> int:
        value = keys.values.get(key)
        layer_value = value[index] if isinstance(value, list) and index < len(value) else value
        return Keys(keys.path, {} if layer_value is None else {key: layer_value}, keys.prefix).size(key, default)

    heads = size("attention.head_count")
    value_dim = by_role["o_proj"].k // heads
    if "kv_a_proj" in by_role:
        if "v_b_proj" in by_role:
            value_part = by_role["v_b_proj"]
            key_part = by_role["k_b_proj"]
            # The two may differ in dtype. Using the lower precision keeps the floor a lower bound.
            smaller = min(value_part, key_part, key=lambda weight: weight.bytes / weight.n / weight.k)
            by_role["kv_b_proj"] = smaller._replace(
                role="kv_b_proj", n=value_part.n + key_part.n * key_part.k // value_part.k, k=value_part.k
            )
        queries = by_role.get("q_b_proj") or by_role["q_proj"]
        return Attention(heads, 1, queries.n // heads, value_dim, by_role["kv_a_proj"].n)
    kv_heads = size("attention.head_count_kv", heads)
    if joined := by_role.get("qkv_proj"):
        rows = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        by_role |= {role: joined._replace(role=role, n=joined.n * n // sum(rows.values())) for role, n in rows.items()}
    if by_role["v_proj"].n != kv_heads * value_dim or "q_proj" not in by_role:
        raise keys.fault("attention.head_count_kv", f"does not fit the tensors of blk.{index}; convert the model again")
    key_dim = by_role["k_proj"].n // kv_heads
    return Attention(heads, kv_heads, key_dim, value_dim, key_dim + value_dim)
