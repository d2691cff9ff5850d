"""Describes a decoder from its Hugging Face config, its folder or its GGUF file."""

from pathlib import Path

from kperf.errors import InputError, KperfError, suggest
from kperf.models import gguf_model, quantization
from kperf.models.decoder import Attention, Layer, Model, Weight
from kperf.models.model_families import MOST_LAYERS, Family, Keys, families, layer_kinds, window_of
from kperf.models.sharding import peak_class, sharded
from kperf.parsing import files
from kperf.records import dtypes

_ACTIVATIONS = ("bf16", "fp16", "fp32")
_STANDARD_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")
# Other architectures reuse a known model_type, and these keys reveal them.
_UNSUPPORTED_KEYS = {
    "layers_block_type": "Mamba layers",
    "hybrid_override_pattern": "Mamba layers",
    "linear_attn_config": "linear attention",
    "cross_attention_layers": "cross attention",
    "index_topk": "sparse attention",
    "draft_vocab_size": "a draft model",
}


def read(path: Path, kv_dtype: str | None = None, tp: int = 1) -> Model:
    if tp < 1:
        raise KperfError(f"--tp is a number of GPUs, so it cannot be {tp}")
    kv_dtype = None if kv_dtype in (None, "auto") else dtypes.canonical(kv_dtype or "")
    path = _main_file(path)
    if gguf_model.is_gguf(path):
        return gguf_model.read(path, kv_dtype, tp)
    outer = _document(path)
    family, keys = _text_model(outer)
    decoder = _Decoder(family, keys, _dtype(keys, outer))
    scheme = quantization.read(stated := _quantization_settings(outer), family)
    count = keys.size("num_hidden_layers", maximum=MOST_LAYERS)
    layers = list(map(decoder.layer, layer_kinds(family, keys, count), decoder.sparse_layers(count)))
    head = decoder.weight("lm_head", keys.size("vocab_size"), decoder.hidden, decoder.has_bias("head"))
    is_tied = _is_tied(family, outer)
    vectors = sum(map(decoder.vectors, layers)) + decoder.norm(decoder.hidden)
    parameters = vectors + _parameters(head) + (0 if is_tied else head.n * head.k)
    parameters += sum(sum(map(_parameters, layer.weights)) + decoder.undescribed(layer) for layer in layers)
    unsharded = Model(
        name=family.name,
        hidden=decoder.hidden,
        dtype=decoder.dtype,
        kv_dtype=kv_dtype or scheme.kv_dtype or decoder.dtype,
        layers=tuple(scheme.layer(layer, index) for index, layer in enumerate(layers)),
        head=head if is_tied else scheme.head(head),
        parameters=parameters,
        stored_bytes=0,
        vector_bytes=round(vectors * decoder.width),
    )
    if scheme.quantizes and (unsharded.layers, unsharded.head) == (tuple(layers), head):
        problem = "the quantization applies to no matrix that kperf knows; name modules as in mlp.up_proj, or remove it"
        raise InputError.at(stated.path, None, problem)
    return sharded(path, unsharded, tp, is_tied)


def files_of(path: Path) -> list[Path]:
    """Returns the files that the model's description is read from."""
    path = _main_file(path)
    if gguf_model.is_gguf(path):
        return gguf_model.parts(path)
    return list(dict.fromkeys([path, _quantization_settings(_document(path)).path]))


def _main_file(path: Path) -> Path:
    if not path.exists():
        raise InputError.at(path, None, "does not exist; name a model's config.json, its folder or a GGUF file")
    if not path.is_dir():
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    # A file named mmproj holds the image encoder of the model beside it.
    models = sorted({gguf_model.parts(file)[0] for file in path.glob("*.gguf") if "mmproj" not in file.name})
    if len(models) > 1:
        raise InputError.at(path, None, f"holds several GGUF models; name one, such as {models[0].name}")
    if not models:
        raise InputError.at(path, None, "holds no config.json and no GGUF file; name the model's own folder")
    return models[0]


def _document(path: Path) -> Keys:
    if path.suffix in (".safetensors", ".bin", ".pt", ".pth"):
        raise InputError.at(path, None, "holds weights; name the config.json beside it")
    if not isinstance(document := files.read_json(path), dict):
        raise InputError.at(path, None, "is not a model's config, which is one JSON object with a model_type")
    return Keys(path, document)


def _quantization_settings(outer: Keys) -> Keys:
    """Returns the quantization settings. NVIDIA Model Optimizer may keep them in a separate file."""
    tables = (
        level.table(level.first("quantization_config", "compression_config"))
        for level in (outer, outer.table("text_config"))
    )
    stated = next((table for table in tables if table.values), Keys(outer.path, {}))
    beside = outer.path.with_name("hf_quant_config.json")
    method = stated.text("quant_method", "").lower()
    if outer.has("quantization") and not method:
        raise outer.fault("quantization", "is MLX's, which kperf cannot describe; use the model's GGUF file")
    if method and not method.startswith(("modelopt", "compressed")) and beside.is_file():
        raise stated.fault("quant_method", f"is {method!r:.60}, but {beside.name} lies beside it; remove the stale one")
    only_names_it = method.startswith("modelopt") and not stated.has("quant_algo")
    return _document(beside) if (only_names_it or not stated.values) and beside.is_file() else stated


def _text_model(outer: Keys) -> tuple[Family, Keys]:
    """Returns the text model's family, and its keys with their defaults."""
    keys = outer.table("text_config") if outer.has("text_config") else outer
    named = keys if keys.has("model_type") else outer
    if not named.has("model_type"):
        raise named.fault("model_type", "is missing; name the model's own config.json, which has that key")
    name = named.text("model_type")
    if (family := families().get(name)) is None:
        known = ", ".join(sorted({known_family.name for known_family in families().values()}))
        problem = f"is {name!r:.60}, which kperf cannot describe{suggest(name, families())}. It knows {known}"
        raise named.fault("model_type", problem)
    for key, what in (_UNSUPPORTED_KEYS | ({} if family.latent else {"kv_lora_rank": "latent attention"})).items():
        if keys.values.get(key):
            raise keys.fault(key, f"means {what}, which kperf cannot describe in {family.name}; check model_type")
    if any("Classification" in architecture for architecture in outer.listed("architectures", str)):
        raise outer.fault("architectures", "names a classifier; kperf describes only models that generate tokens")
    # transformers omits the sizes that are the family's defaults when it saves a nested config.
    defaults = family.defaults | ({} if keys is outer else family.nested)
    return family, Keys(keys.path, {**defaults, **keys.values}, keys.prefix)


def _dtype(keys: Keys, outer: Keys) -> str:
    for table in (keys, outer):
        if table.has(key := table.first("dtype", "torch_dtype")):
            if (name := dtypes.find(table.text(key))) is None or name not in _ACTIVATIONS:
                raise table.wrong(key, '"bfloat16", "float16" or "float32"')
            return name
    return "bf16"


def _is_tied(family: Family, outer: Keys) -> bool:
    """Returns whether the head shares the embedding's weights. transformers puts the key at either level."""
    key = "tie_word_embeddings"
    stated = [table.flag(key) for table in (outer, outer.table("text_config")) if table.has(key)]
    return any(stated) if stated else bool(family.defaults.get(key))


def _parameters(weight: Weight) -> int:
    return weight.n * (weight.k + bool(weight.bias_width)) * (weight.experts or 1)


class _Decoder:
    """Builds unsharded layers, before quantization."""

    def __init__(self, family: Family, keys: Keys, dtype: str) -> None:
        self.family = family
        self.keys = keys
        self.dtype = dtype
        self.width = dtypes.DTYPES[dtype].width
        self.hidden = keys.size("hidden_size")
        self.heads = keys.size("num_attention_heads")
        experts = keys.first("num_local_experts", "n_routed_experts", "num_experts")
        self.experts = keys.count(experts) if family.expert_size else 0
        if not family.expert_size and keys.count(experts) > 1:
            raise keys.fault(experts, f"is set, but {family.name} has no experts; correct model_type")

    def has_bias(self, part: str) -> bool:
        return any(self.keys.switch(rule) for name, rule in self.family.bias.items() if name == part)

    def weight(self, role: str, n: int, k: int, has_bias: bool = False) -> Weight:
        return Weight(role, n, k, self.dtype, peak_class(self.dtype), bias_width=self.width * has_bias)

    def sparse_layers(self, count: int) -> list[bool]:
        """Returns whether each layer has experts. Each family uses only one of these keys to say so."""
        keys = self.keys
        if not self.experts:
            return [False] * count
        if kinds := keys.per_layer("mlp_layer_types", str, count):
            return [kind == "sparse" for kind in kinds]
        if keys.has("moe_layers"):
            return [index in keys.listed("moe_layers", int) for index in range(count)]
        first = keys.count("first_k_dense_replace")
        dense = keys.listed("mlp_only_layers", int)
        frequency = keys.size("moe_layer_freq", 1)
        step = keys.size(keys.first("decoder_sparse_step", "interleave_moe_layer_step"), 1)
        return [
            index >= first and index not in dense and index % frequency == 0 and (index + 1) % step == 0
            for index in range(count)
        ]

    def layer(self, kind: str, is_sparse: bool) -> Layer:
        if kind not in _STANDARD_ATTENTION and (kind, self.family.windows) != ("linear_attention", "linear"):
            return Layer((), None, kind.replace("_", " ")[:60] or "no kind")  # its MLP may differ as well
        size = self.family.dense_size
        mlp = self._moe() if is_sparse else self._mlp("", self.keys.size(size), self.has_bias("mlp"))
        if kind not in _STANDARD_ATTENTION:
            return Layer(tuple(mlp), None, "linear attention")
        weights, attention = self._latent_attention() if self.family.latent else self._grouped_query_attention()
        weights.append(self.weight("o_proj", self.hidden, self.heads * attention.v_head_dim, self.has_bias("o")))
        window = window_of(kind, self.keys)
        is_chunked = bool(window) and kind == "chunked_attention"
        return Layer((*weights, *mlp), attention._replace(window=window, chunked=is_chunked))

    def _grouped_query_attention(self) -> tuple[list[Weight], Attention]:
        keys = self.keys
        heads = self.heads
        kv_heads = keys.size("num_key_value_heads", heads)
        dim = keys.size("head_dim", self.hidden // heads)
        if not dim:
            raise keys.wrong("num_attention_heads", f"at most hidden_size, which is {self.hidden}")
        if heads % kv_heads:
            problem = f"is {kv_heads}, which does not divide the {heads} attention heads; state the right number"
            raise keys.fault("num_key_value_heads", problem)
        rows = {"q_proj": heads * (1 + self.family.gated_query), "k_proj": kv_heads, "v_proj": kv_heads}
        weights = [self.weight(role, n * dim, self.hidden, self.has_bias("qkv")) for role, n in rows.items()]
        return weights, Attention(heads, kv_heads, dim, dim, 2 * dim)

    def _latent_attention(self) -> tuple[list[Weight], Attention]:
        keys = self.keys
        heads = self.heads
        has_bias = self.has_bias("qkv")
        plain, rope, value = map(keys.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        q_rank = keys.count("q_lora_rank")
        kv_rank = keys.size("kv_lora_rank")
        queries = heads * (plain + rope)
        kv_a = self.weight("kv_a_proj", kv_rank + rope, self.hidden, has_bias)
        if q_rank:
            q_a = self.weight("q_a_proj", q_rank, self.hidden, has_bias)
            weights = [q_a, kv_a, self.weight("q_b_proj", queries, q_rank)]
        else:
            weights = [self.weight("q_proj", queries, self.hidden), kv_a]
        weights.append(self.weight("kv_b_proj", heads * (plain + value), kv_rank))
        return weights, Attention(heads, 1, plain + rope, value, kv_rank + rope)

    def _mlp(self, prefix: str, size: int, has_bias: bool) -> list[Weight]:
        roles = ("gate_proj", "up_proj") if self.family.gated_mlp else ("up_proj",)
        up_weights = [self.weight(prefix + role, size, self.hidden, has_bias) for role in roles]
        return [*up_weights, self.weight(f"{prefix}down_proj", self.hidden, size, has_bias)]

    def _moe(self) -> list[Weight]:
        keys = self.keys
        family = self.family
        has_bias = self.has_bias("experts")
        top_k = keys.size("num_experts_per_tok", maximum=self.experts)
        routed = self._mlp("experts_", keys.size(family.expert_size or ""), has_bias)
        weights = [self.weight("router", self.experts, self.hidden, has_bias)]
        weights += [weight._replace(experts=self.experts, top_k=top_k) for weight in routed]
        copies = keys.count("n_shared_experts") if "n_shared_experts" in keys.values else 1
        if family.shared_size and (size := copies * keys.count(family.shared_size)):
            weights += self._mlp("shared_", size, self.has_bias("mlp"))
        return [*weights, self.weight("shared_router", 1, self.hidden)] if family.shared_router else weights

    def norm(self, size: int) -> int:
        return size * (1 + self.has_bias("norm"))

    def vectors(self, layer: Layer) -> int:
        """Returns the number of parameters in a layer's norms and attention sinks."""
        count = self.family.norms * self.norm(self.hidden) if layer.weights else 0
        if layer.attention:
            count += 2 * self.norm(layer.attention.head_dim) * self.keys.switch(self.family.qk_norm)
            count += self.heads * self.family.sinks
        return count + sum(weight.k for weight in layer.weights if weight.role in ("q_b_proj", "kv_b_proj"))

    def undescribed(self, layer: Layer) -> int:
        """Returns the number of parameters in Qwen's linear attention, which count towards the model's size."""
        if not (layer.unknown and layer.weights):
            return 0
        size = self.keys.size
        heads = size("linear_num_value_heads")
        dim = size("linear_value_head_dim")
        convolved = 2 * size("linear_num_key_heads") * size("linear_key_head_dim") + heads * dim
        projections = self.hidden * (convolved + 2 * heads * dim + 2 * heads)
        return projections + convolved * size("linear_conv_kernel_dim") + 2 * heads + dim
