"""Describes a decoder from its Hugging Face config, its folder or its GGUF file."""

from pathlib import Path

from kperf.errors import InputError
from kperf.models import gguf_model, layers, quantization, sharding
from kperf.models.config_keys import Keys
from kperf.models.decoder import Model
from kperf.models.families import Family, families
from kperf.models.formulas import Config
from kperf.models.quantized_modules import Scheme
from kperf.parsing import files
from kperf.records import dtypes

_ACTIVATIONS = ("bf16", "fp16", "fp32")
_TEXT_MODEL_KEYS = ("text_config", "llm_config", "language_config")
# Other architectures reuse a known model_type. One of these keys reveals that, unless the family reads it.
_REVEALING_KEYS = {
    "layers_block_type": "Mamba layers",
    "hybrid_override_pattern": "Mamba layers",
    "linear_attn_config": "linear attention",
    "cross_attention_layers": "cross attention",
    "add_cross_attention": "cross attention",
    "kv_lora_rank": "latent attention",
    "index_topk": "sparse attention",
    "sparse_attention_config": "sparse attention",
    "draft_vocab_size": "a draft model",
}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def read(path: Path, kv_dtype: str | None = None, tp: int = 1, ep: int = 1, own_families: Path | None = None) -> Model:
    sharding.check(tp, ep)
    kv_dtype = None if kv_dtype in (None, "auto") else dtypes.canonical(kv_dtype or "")
    path = _main_file(path)
    known = families(own_families)
    if gguf_model.is_gguf(path):
        return gguf_model.read(path, known, kv_dtype, tp, ep)
    outer = _document(path)
    family, config = _text_model(outer, known)
    dtype = _dtype(config.keys, outer)
    settings = _quantization_settings(outer)
    table, key = config.find("expert_dtype", 0)
    scheme = Scheme(quantization.read(settings, table.text(key, "")), family)
    decoder = layers.build(family, config, dtype, scheme)
    _check_nothing_is_missed(family, config)
    is_tied = _is_tied(family, outer)
    head = decoder.head if is_tied else scheme.head(decoder.head)
    weights = [head, *(weight for layer in decoder.layers for weight in layer.weights)]
    if scheme.quantizes and all(weight.dtype == dtype for weight in weights):
        problem = "the quantization applies to no matrix that kperf knows; name modules as in mlp.up_proj, or remove it"
        raise InputError.at(settings.path, None, problem)
    embedding = 0 if is_tied else head.n * head.k
    width = dtypes.DTYPES[dtype].width
    unsharded = Model(
        name=family.name,
        hidden=head.k,
        dtype=dtype,
        kv_dtype=kv_dtype or scheme.kv_dtype or dtype,
        layers=decoder.layers,
        head=head,
        parameters=sum(weight.parameters for weight in weights) + embedding + decoder.vectors + decoder.tables,
        stored_bytes=0,
        vector_bytes=round(decoder.vectors * width),
    )
    return sharding.sharded(path, unsharded, tp, ep, is_tied, round(decoder.tables * width))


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
        level.table(level.first("quantization_config", "compression_config")) for level in (outer, _text_keys(outer))
    )
    stated = next((table for table in tables if table.values), Keys(outer.path, {}))
    beside = outer.path.with_name("hf_quant_config.json")
    method = stated.text("quant_method", "").lower()
    if outer.has("quantization") and not method:
        raise outer.fault("quantization", "is MLX's, which kperf cannot describe; use the model's GGUF file")
    is_from_modelopt = method.startswith(("modelopt", "compressed")) or stated.has("quant_algo")
    if method and not is_from_modelopt and beside.is_file():
        narrowed = _document(beside).table("quantization")
        if method == "fp8" and narrowed.has("quantized_layers"):
            return Keys(beside, {**stated.values, **narrowed.values})
        raise stated.fault("quant_method", f"is {method!r:.60}, but {beside.name} lies beside it; remove the stale one")
    only_names_it = method.startswith("modelopt") and not stated.has("quant_algo")
    return _document(beside) if (only_names_it or not stated.values) and beside.is_file() else stated


def _text_keys(outer: Keys) -> Keys:
    """Returns the keys of the text model, which are the whole config unless it also has an image encoder."""
    return outer.table(key) if outer.has(key := outer.first(*_TEXT_MODEL_KEYS)) else outer


def _text_model(outer: Keys, known: dict[str, Family]) -> tuple[Family, Config]:
    keys = _text_keys(outer)
    named = keys if keys.has("model_type") else outer
    if not named.has("model_type"):
        raise named.fault("model_type", "is missing; name the model's own config.json, which has that key")
    name = named.text("model_type")
    # A similar name is usually another architecture, so none is suggested.
    if (family := known.get(name) or known.get(name.strip().lower())) is None:
        problem = f"is {name!r:.60}, which kperf cannot describe. Describe it in a file, and pass that with --families"
        raise named.fault("model_type", problem)
    if any("Classification" in architecture for architecture in outer.listed("architectures", str)):
        raise outer.fault("architectures", "names a classifier; kperf describes only models that generate tokens")
    # transformers omits the sizes that are the family's defaults when it saves a nested config.
    return family, Config(keys, family.keys, family.defaults | ({} if keys is outer else family.nested))


def _check_nothing_is_missed(family: Family, config: Config) -> None:
    keys = config.keys
    for key, what in _REVEALING_KEYS.items():
        if keys.values.get(key) and key not in config.consulted:
            raise keys.fault(key, f"means {what}, which kperf cannot describe in {family.name}; check model_type")
    if config.consulted.isdisjoint(_EXPERT_KEYS) and keys.count(key := keys.first(*_EXPERT_KEYS)) > 1:
        raise keys.fault(key, f"is set, but {family.name} has no experts; correct model_type")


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
    stated = [table.flag(key) for table in (outer, _text_keys(outer)) if table.has(key)]
    return any(stated) if stated else bool(family.defaults.get(key))
