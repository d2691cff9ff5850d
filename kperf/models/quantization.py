"""Works out which matrices a config quantizes, and to which format."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kperf.models.decoder import Layer, Weight
from kperf.models.model_families import LARGEST_SIZE, Family, Keys

_PER_ROW = LARGEST_SIZE  # a group size that gives one scale per row, however long the row is
# The prefixes of `layers` in a checkpoint, without and with an image encoder.
_ROOTS = ("model", "language_model.model", "model.language_model")
_OTHER_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    "kv_a_proj": "kv_a_proj_with_mqa",
}


class _Format(NamedTuple):
    dtype: str
    peak_class: str | None = None  # None if the weights are dequantized to the activations' dtype
    group: int = 0
    group_n: int = 1
    scale_width: float = 0


class _Modules:
    """A list of modules. An entry is a part of a dotted name, a glob, or a regular expression after `re:`."""

    def __init__(self, keys: Keys, key: str, entries: Iterable[str] | None = None) -> None:
        self.parts: set[str] = set()
        self.patterns: list[re.Pattern[str]] = []
        globs = []
        for entry in keys.listed(key, str) if entries is None else entries:
            if entry.startswith("re:"):
                try:
                    self.patterns.append(re.compile(entry[3:]))
                except (re.error, OverflowError, RecursionError) as error:
                    raise keys.fault(key, f"has {entry!r:.60}, which is not a regular expression: {error}") from error
            elif "*" in entry:
                globs.append(fnmatch.translate(entry))
            else:
                self.parts.add(entry.strip("."))
        if globs:  # a config may list hundreds, and one expression is much faster than that many
            self.patterns.append(re.compile("|".join(globs)))

    def match(self, names: list[str]) -> bool:
        """Returns whether any of the names, or a module that contains it, is in the list."""
        for words in (name.split(".") for name in names):
            for end in range(1, len(words) + 1):
                if any(".".join(words[start:end]) in self.parts for start in range(end)):
                    return True
                if any(pattern.match(".".join(words[:end])) for pattern in self.patterns):
                    return True
        return False


# The first rule that matches decides. None for the modules matches all, and None for the format leaves a matrix
# unquantized.
_Rule = tuple[_Modules | None, _Format | None]


class _Recipe(NamedTuple):
    rules: list[_Rule]
    has_head: bool = False
    kv_dtype: str | None = None


class Scheme:
    def __init__(self, recipe: _Recipe, family: Family) -> None:
        self._recipe = recipe
        self._family = family
        self.kv_dtype = recipe.kv_dtype
        self.quantizes = any(form for _, form in recipe.rules)

    def layer(self, layer: Layer, index: int) -> Layer:
        """Returns the quantized layer. Engines leave routers unquantized, whether or not the config lists them."""
        if not self._recipe.rules:
            return layer
        weights = (
            weight if weight.role.endswith("router") else self._quantized(weight, self._names(weight.role, index))
            for weight in layer.weights
        )
        return layer._replace(weights=tuple(weights))

    def head(self, head: Weight) -> Weight:
        return self._quantized(head, ["lm_head", "language_model.lm_head"]) if self._recipe.has_head else head

    def _quantized(self, weight: Weight, names: list[str]) -> Weight:
        matched = next((form for modules, form in self._recipe.rules if not modules or modules.match(names)), None)
        if matched is None:
            return weight
        return weight._replace(
            dtype=matched.dtype,
            peak_class=matched.peak_class or weight.peak_class,
            group=min(matched.group, weight.k),
            group_n=matched.group_n,
            scale_width=matched.scale_width,
        )

    def _names(self, role: str, index: int) -> list[str]:
        """Returns the names that checkpoints use for this matrix. The first expert represents all."""
        renamed = self._family.modules
        leaf = role.removeprefix("experts_").removeprefix("shared_")
        inner = {"experts": (".experts.0", ".experts"), "shared": (".shared_expert", ".shared_experts")}
        parents = [
            mlp + suffix for mlp in {"mlp", renamed.get("mlp", "mlp")} for suffix in inner.get(role.split("_")[0], [""])
        ]
        if not leaf.startswith(("gate", "up", "down")):
            parents = ["self_attn"]
        leaves = {leaf, renamed.get(leaf, leaf), _OTHER_NAMES.get(leaf, leaf)}
        return [f"{root}.layers.{index}.{parent}.{name}" for root in _ROOTS for parent in parents for name in leaves]


def read(keys: Keys, family: Family) -> Scheme:
    if not keys.values:
        return Scheme(_Recipe([]), family)
    if keys.has("quantization") or keys.has("quant_algo"):
        return Scheme(_modelopt(keys), family)
    method = keys.text("quant_method")
    if (reader := _METHODS.get(method.lower().replace("compressed_", "compressed-"))) is None:
        problem = f"is {method!r:.60}, which kperf cannot describe. It knows {', '.join(_METHODS)}"
        raise keys.fault("quant_method", problem)
    return Scheme(reader(keys), family)


def _exclusions(keys: Keys) -> list[_Rule]:
    lists = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
    return [(_Modules(keys, key), None) for key in lists if keys.has(key)]


def _block(keys: Keys, key: str) -> tuple[int, int]:
    """Returns the numbers of columns and rows that share a scale."""
    block = keys.listed(key, int) or [1, 0]
    if keys.listed(key, int) and (len(block) != 2 or not all(0 < size <= LARGEST_SIZE for size in block)):
        raise keys.wrong(key, "two sizes, such as [128, 128]")
    return block[1], block[0]


def _fp8(keys: Keys) -> _Recipe:
    if keys.text("expert_dtype", "fp8") != "fp8":
        raise keys.wrong("expert_dtype", '"fp8", since kperf cannot describe another')
    return _Recipe([*_exclusions(keys), (None, _Format("fp8", "fp8", *_block(keys, "weight_block_size"), 4))])


def _fbgemm_fp8(keys: Keys) -> _Recipe:
    return _Recipe([*_exclusions(keys), (None, _Format("fp8", "fp8", _PER_ROW, 1, 4))])


def _mxfp4(keys: Keys) -> _Recipe:
    """Quantizes only the experts. Some engines also quantize the activations, so only the fp4 peak is a safe bound."""
    return _Recipe([*_exclusions(keys), (_Modules(keys, "", ["experts"]), _Format("mxfp4", "fp4"))])


def _integer_format(keys: Keys, has_zeros: bool) -> _Format:
    key = keys.first("bits", "w_bit")
    if (bits := keys.size(key, 4)) not in (4, 8):
        raise keys.wrong(key, "4 or 8, since kperf has no other integer type for weights")
    group = keys.size(keys.first("group_size", "q_group_size"), 128, minimum=-1)
    return _Format(f"int{bits}", None, group if group > 0 else _PER_ROW, 1, 2 + has_zeros * bits / 8)


def _awq(keys: Keys) -> _Recipe:
    return _Recipe([*_exclusions(keys), (None, _integer_format(keys, keys.flag("zero_point", True)))])


def _gptq(keys: Keys) -> _Recipe:
    def format_of(table: Keys) -> _Format:
        return _integer_format(table, not table.flag("sym", True))

    rules = _exclusions(keys)
    dynamic = keys.table("dynamic")
    for pattern in dynamic.values:
        modules = _Modules(keys, "dynamic", ["re:" + pattern.removeprefix("-:").removeprefix("+:")])
        if pattern.startswith("-:"):
            rules.append((modules, None))
        else:
            changed = dynamic.table(pattern)
            rules.append((modules, format_of(Keys(keys.path, {**keys.values, **changed.values}, changed.prefix))))
    key = "modules_in_block_to_quantize"
    chosen = [str(name) for names in keys.listed(key, list) for name in names]
    rules.append((_Modules(keys, key, [*chosen, "lm_head"]) if chosen else None, format_of(keys)))
    return _Recipe(rules, keys.flag("lm_head"))


def _kv_dtype(keys: Keys) -> str | None:
    key = keys.first("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(keys.values.get(key), dict):
        return _compressed_format(keys.table(key), None).dtype
    if (name := keys.text(key, "none").lower()) not in ("none", "fp8", "int8", "nvfp4"):
        raise keys.wrong(key, "FP8, INT8, NVFP4 or null")
    return None if name == "none" else name


def _compressed_format(weights: Keys, inputs: Keys | None) -> _Format:
    """Returns the format that the arguments of compressed-tensors describe."""
    kind = weights.text("type", "int")
    bits = weights.size("num_bits", 8)
    group = weights.size("group_size", 0, -1)
    if kind not in ("int", "float") or bits not in (4, 8):
        raise weights.fault("num_bits", f"and type are {bits} and {kind!r:.20}; kperf knows int and float of 4 or 8")
    input_class = None
    if inputs and inputs.values and (input_bits := inputs.size("num_bits", 8)) <= 8:
        float_class = "fp4" if input_bits == 4 else "fp8"
        input_class = "int8" if inputs.text("type", "int") == "int" else float_class
    if kind == "float" and (bits == 4 or group == 32):
        fp4_format = "mxfp4" if group == 32 else "nvfp4"
        return _Format("mxfp8" if bits == 8 else fp4_format, input_class)
    columns, rows = _block(weights, "block_structure")
    columns = columns or max(group, 0) or (_PER_ROW if weights.text("strategy", "tensor") == "channel" else 0)
    zero_width = 0 if weights.flag("symmetric", True) else bits / 8
    return _Format("fp8" if kind == "float" else f"int{bits}", input_class, columns, rows, 2 + zero_width)


def _compressed_tensors(keys: Keys) -> _Recipe:
    if (sparsity := keys.table("sparsity_config")).text("format", "dense") != "dense":
        raise sparsity.wrong("format", '"dense", since kperf cannot describe sparse weights')
    groups = keys.table("config_groups")
    named = list[_Rule]()
    general = list[_Rule]()
    for group in map(groups.table, groups.values):
        if group.has("weights"):
            form = _compressed_format(group.table("weights"), group.table("input_activations"))
            named.append((_Modules(group, "targets"), form))
            if "Linear" in (group.listed("targets", str) or ["Linear"]):
                general.append((None, form))
    if not named and not keys.has("kv_cache_scheme"):
        raise keys.wrong("config_groups", "an object whose groups describe their weights")
    return _Recipe([*_exclusions(keys), *named, *general], keys.has("ignore"), _kv_dtype(keys))


_ALGORITHMS = {
    "FP8": _Format("fp8", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": _Format("fp8", "fp8", _PER_ROW, 1, 4),
    "FP8_PB_WO": _Format("fp8", "fp8", 128, 128, 4),
    "MXFP8": _Format("mxfp8", "fp8"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), _Format("nvfp4", "fp4")),
    "W4A16_NVFP4": _Format("nvfp4"),
    "W4A16_AWQ": _Format("int4", None, 128, 1, 2),
    "W4A8_AWQ": _Format("int4", "fp8", 128, 1, 2),
}


def _algorithm(keys: Keys) -> _Format:
    if (form := _ALGORITHMS.get(name := keys.text("quant_algo").upper())) is None:
        problem = f"is {name!r:.60}, which kperf cannot describe. It knows {', '.join(_ALGORITHMS)}"
        raise keys.fault("quant_algo", problem)
    return form._replace(group=keys.size("group_size", form.group)) if form.dtype == "int4" else form


def _modelopt(keys: Keys) -> _Recipe:
    keys = keys.table("quantization") if keys.has("quantization") else keys
    rules = _exclusions(keys)
    layers = keys.table("quantized_layers")
    has_head = bool(rules or layers.values)
    by_format: dict[_Format, list[str]] = {}
    for name in layers.values:
        by_format.setdefault(_algorithm(layers.table(name)), []).append(name)
    rules += [(_Modules(layers, "", names), form) for form, names in by_format.items()]
    kv_dtype = _kv_dtype(keys)
    if not by_format and (keys.has("quant_algo") or not kv_dtype):
        rules.append((None, _algorithm(keys)))
    return _Recipe(rules, has_head, kv_dtype)


_METHODS: dict[str, Callable[[Keys], _Recipe]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
