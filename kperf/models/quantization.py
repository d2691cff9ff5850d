"""Reads each method's quantization settings, as rules that say which matrices have which format."""

from collections.abc import Callable

from kperf.models.config_keys import LARGEST_SIZE, Keys
from kperf.models.quantized_modules import Format, Modules, Recipe, RoutedExperts, Rule

_PER_ROW = LARGEST_SIZE  # a group size that gives one scale per row, however long the row is
_INTEGER_BITS = (2, 3, 4, 8)
_MXFP4 = Format("mxfp4", "fp4")  # some engines also quantize the activations, so only the fp4 peak is a safe bound
_BITSANDBYTES_BLOCK = 64


def read(keys: Keys, expert_dtype: str | None) -> Recipe:
    """`expert_dtype` is the model's own key, with which DeepSeek V4 takes its experts out of fp8."""
    if not keys.values:
        return Recipe([])
    method = keys.text("quant_method", "").lower().replace("compressed_", "compressed-").replace("auto_r", "auto-r")
    has_algorithm = keys.has("quantization") or keys.has("quant_algo")
    if has_algorithm and method != "fp8":
        return _modelopt(keys)
    if method == "fp8":
        return _fp8(keys, expert_dtype)
    if (reader := _METHODS.get(method)) is None:
        known = ", ".join(sorted((*_METHODS, "fp8")))
        raise keys.fault(
            "quant_method", f"is {keys.text('quant_method')!r:.60}, which kperf cannot describe. It knows {known}"
        )
    return reader(keys)


def _exclusions(keys: Keys) -> list[Rule]:
    lists = (
        "modules_to_not_convert",
        "ignored_layers",
        "ignore",
        "exclude_modules",
        "exclude",
        "llm_int8_skip_modules",
    )
    return [(Modules(keys, key), None) for key in lists if keys.has(key)]


def _block(keys: Keys, key: str) -> tuple[int, int]:
    """Returns the numbers of columns and rows that share a scale."""
    block = keys.listed(key, int) or [1, 0]
    if keys.listed(key, int) and (len(block) != 2 or not all(0 < size <= LARGEST_SIZE for size in block)):
        raise keys.wrong(key, "two sizes, such as [128, 128]")
    return block[1], block[0]


def _fp8(keys: Keys, expert_dtype: str | None) -> Recipe:
    """Model Optimizer may have narrowed some modules further. Its `ignore` then lists those that stay in fp8."""
    narrowed = _named_layers(keys)
    if keys.has("moe_quant_algo"):
        narrowed.append((RoutedExperts(), _algorithm(keys, "moe_quant_algo")))
    if not narrowed and keys.has("quant_algo"):
        return _modelopt(keys)
    own = {key: value for key, value in keys.values.items() if not narrowed or key not in ("ignore", "exclude_modules")}
    rules = [*narrowed, *_exclusions(Keys(keys.path, own, keys.prefix))]
    if (experts := keys.text("expert_dtype", expert_dtype or "fp8")) not in ("fp8", "fp4"):
        raise keys.fault("expert_dtype", f"is {experts!r:.60}, but kperf knows only fp8 and fp4")
    if experts == "fp4":
        rules.append((RoutedExperts(), _MXFP4))
    rules.append((None, Format("fp8", "fp8", *_block(keys, "weight_block_size"), 4)))
    return Recipe(rules, kv_dtype=_kv_dtype(keys))


def _all_in(form: Format) -> Callable[[Keys], Recipe]:
    return lambda keys: Recipe([*_exclusions(keys), (None, form)], kv_dtype=_kv_dtype(keys))


def _mxfp4(keys: Keys) -> Recipe:
    return Recipe([*_exclusions(keys), (RoutedExperts(), _MXFP4)])


def _w4afp8(keys: Keys) -> Recipe:
    experts = Format("int4", "fp8", keys.size("group_size", 128), 1, 2)
    return Recipe([*_exclusions(keys), (RoutedExperts(), experts), (None, Format("fp8", "fp8", 128, 128, 4))])


def _bitsandbytes(keys: Keys) -> Recipe:
    """A list of skipped modules replaces the default one, which is the head."""
    if keys.flag("load_in_8bit"):
        form = Format("int8", "int8", _PER_ROW, 1, 4)
    elif keys.flag("load_in_4bit"):
        dtype = "nf4" if keys.text("bnb_4bit_quant_type", "fp4") == "nf4" else "fp4"
        scale_width = 1 + 4 / 256 if keys.flag("bnb_4bit_use_double_quant") else 4
        form = Format(dtype, None, _BITSANDBYTES_BLOCK, 1, scale_width)
    else:
        raise keys.fault("load_in_4bit", "and load_in_8bit are both off; set the one that the checkpoint has")
    return Recipe([*_exclusions(keys), (None, form)], bool(keys.listed("llm_int8_skip_modules", str)))


def _integer_format(keys: Keys, has_zeros: bool) -> Format:
    key = keys.first("bits", "w_bit")
    if (bits := keys.size(key, 4)) not in _INTEGER_BITS:
        raise keys.wrong(key, "2, 3, 4 or 8, since kperf has no other integer type for weights")
    group = keys.size(keys.first("group_size", "q_group_size"), 128, minimum=-1)
    return Format(f"int{bits}", None, group if group > 0 else _PER_ROW, 1, 2 + has_zeros * bits / 8)


def _overridden(keys: Keys, changed: Keys) -> Keys:
    return Keys(keys.path, {**keys.values, **changed.values}, changed.prefix)


def _auto_round_format(keys: Keys) -> Format | None:
    if (bits := keys.size("bits", 4)) >= 16:
        return None
    kind = keys.text("data_type", "int")
    has_low_inputs = keys.size("act_bits", 16) <= 8
    if kind.startswith("int"):
        return _integer_format(keys, not keys.flag("sym", True))._replace(peak_class="int8" if has_low_inputs else None)
    dtype = {("mx", 4): "mxfp4", ("mx", 8): "mxfp8", ("nv", 4): "nvfp4", ("fp", 8): "fp8"}.get((kind[:2], bits))
    if not dtype:
        raise keys.fault("data_type", f"is {kind!r:.60} with {bits} bits; kperf knows int, mx_fp, nv_fp and fp8")
    return Format(dtype, f"fp{bits}" if has_low_inputs else None)


def _auto_round(keys: Keys) -> Recipe:
    if keys.has("config_groups"):
        return _compressed_tensors(keys)
    extra = keys.table("extra_config")
    by_format: dict[Format | None, list[str]] = {}
    for name in extra.values:
        is_pattern = any(character in name for character in "*\\[(|")
        form = _auto_round_format(_overridden(keys, extra.table(name)))
        by_format.setdefault(form, []).append(f"re:(?:{name})$" if is_pattern else name)
    rules: list[Rule] = [(Modules(keys, "extra_config", names), form) for form, names in by_format.items()]
    return Recipe([*_exclusions(keys), *rules, (None, _auto_round_format(keys))])


def _quark_format(keys: Keys) -> Format | None:
    """A weight that is quantized in several stages is stored as the last leaves it."""

    def last_stage(key: str) -> Keys:
        stages = keys.listed(key, dict) if isinstance(keys.values.get(key), list) else None
        return Keys(keys.path, stages[-1], f"{keys.prefix}{key}.") if stages else keys.table(key)

    if not (weight := last_stage("weight")).values:
        return None
    kind = weight.text("dtype").removeprefix("u").partition("_")[0]
    if kind not in ("fp8", "fp4", "int8", "int4"):
        raise weight.wrong("dtype", "one of fp8_e4m3, fp8_e5m2, fp4, int8 and int4")
    inputs = last_stage("input_tensors").text("dtype", "").partition("_")[0]
    peak_class = {"fp8": "fp8", "fp6": "fp4", "fp4": "fp4", "int8": "int8"}.get(inputs)
    group = weight.size("group_size", 0, minimum=-1)
    if kind == "fp4" or (kind == "fp8" and group == 32):
        return Format("nvfp4" if group == 16 else f"mx{kind}", peak_class)
    columns, rows = _block(weight, "block_size")
    columns = columns or max(group, 0) or (0 if weight.text("qscheme", "per_tensor") == "per_tensor" else _PER_ROW)
    return Format(kind, peak_class, columns, rows, 2)


def _quark(keys: Keys) -> Recipe:
    layers = keys.table("layer_quant_config")
    named = [(Modules(keys, "layer_quant_config", [name]), _quark_format(layers.table(name))) for name in layers.values]
    general = _quark_format(keys.table("global_quant_config"))
    has_kv_scales = keys.table("export").listed("kv_cache_group", str) or keys.table("kv_cache_quant_config").values
    return Recipe([*_exclusions(keys), *named, (None, general)], keys.has("exclude"), "fp8" if has_kv_scales else None)


def _awq(keys: Keys) -> Recipe:
    return Recipe([*_exclusions(keys), (None, _integer_format(keys, keys.flag("zero_point", True)))])


def _gptq(keys: Keys) -> Recipe:
    def format_of(table: Keys) -> Format:
        return _integer_format(table, not table.flag("sym", True))

    rules = _exclusions(keys)
    dynamic = keys.table("dynamic")
    for pattern in dynamic.values:
        modules = Modules(keys, "dynamic", ["re:" + pattern.removeprefix("-:").removeprefix("+:")])
        if pattern.startswith("-:"):
            rules.append((modules, None))
        else:
            rules.append((modules, format_of(_overridden(keys, dynamic.table(pattern)))))
    key = "modules_in_block_to_quantize"
    chosen = [str(name) for names in keys.listed(key, list) for name in names]
    rules.append(
        (
            Modules(keys, key, [*chosen, *(["lm_head"] if keys.flag("lm_head") else [])]) if chosen else None,
            format_of(keys),
        )
    )
    return Recipe(rules, keys.flag("lm_head"))


def _kv_dtype(keys: Keys) -> str | None:
    key = keys.first("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(keys.values.get(key), dict):
        return _compressed_format(keys.table(key), None).dtype
    if (name := keys.text(key, "none").lower()) not in ("none", "fp8", "int8", "nvfp4"):
        raise keys.wrong(key, "FP8, INT8, NVFP4 or null")
    return None if name == "none" else name


def _compressed_format(weights: Keys, inputs: Keys | None) -> Format:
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
        return Format("mxfp8" if bits == 8 else fp4_format, input_class)
    columns, rows = _block(weights, "block_structure")
    columns = columns or max(group, 0) or (_PER_ROW if weights.text("strategy", "tensor") == "channel" else 0)
    zero_width = 0 if weights.flag("symmetric", True) else bits / 8
    return Format("fp8" if kind == "float" else f"int{bits}", input_class, columns, rows, 2 + zero_width)


def _compressed_tensors(keys: Keys) -> Recipe:
    if (sparsity := keys.table("sparsity_config")).text("format", "dense") != "dense":
        raise sparsity.wrong("format", '"dense", since kperf cannot describe sparse weights')
    groups = keys.table("config_groups")
    named = list[Rule]()
    general = list[Rule]()
    for group in map(groups.table, groups.values):
        if group.has("weights"):
            form = _compressed_format(group.table("weights"), group.table("input_activations"))
            named.append((Modules(group, "targets"), form))
            if "Linear" in (group.listed("targets", str) or ["Linear"]):
                general.append((None, form))
    if not named and not keys.has("kv_cache_scheme"):
        raise keys.wrong("config_groups", "an object whose groups describe their weights")
    return Recipe([*_exclusions(keys), *named, *general], keys.has("ignore"), _kv_dtype(keys))


_ALGORITHMS = {
    "FP8": Format("fp8", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8", "fp8", _PER_ROW, 1, 4),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Format("fp8", "fp8", 128, 128, 4)),
    "W8A16_FP8": Format("fp8"),
    "MXFP8": Format("mxfp8", "fp8"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), Format("nvfp4", "fp4")),
    "W4A16_NVFP4": Format("nvfp4"),
    "W4A8_NVFP4_FP8": Format("nvfp4", "fp8"),
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": Format("mxfp4"),
    **dict.fromkeys(("W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"), Format("mxfp4", "fp8")),
    "W8A8_SQ_PER_CHANNEL": Format("int8", "int8", _PER_ROW, 1, 4),
    "W4A16_AWQ": Format("int4", None, 128, 1, 2),
    "W4A8_AWQ": Format("int4", "fp8", 128, 1, 2),
}


def _algorithm(keys: Keys, key: str = "quant_algo") -> Format:
    if (form := _ALGORITHMS.get(name := keys.text(key).upper())) is None:
        problem = f"is {name!r:.60}, which kperf cannot describe. It knows {', '.join(_ALGORITHMS)}"
        raise keys.fault(key, problem)
    return form._replace(group=keys.size("group_size", form.group)) if form.dtype == "int4" else form


def _named_layers(keys: Keys) -> list[Rule]:
    layers = keys.table("quantized_layers")
    by_format: dict[Format, list[str]] = {}
    for name in layers.values:
        by_format.setdefault(_algorithm(layers.table(name)), []).append(name)
    return [(Modules(layers, "", names), form) for form, names in by_format.items()]


def _modelopt(keys: Keys) -> Recipe:
    keys = keys.table("quantization") if keys.has("quantization") else keys
    excluded = _exclusions(keys)
    rules = _named_layers(keys)
    kv_dtype = _kv_dtype(keys)
    if not rules and (keys.has("quant_algo") or not kv_dtype):
        rules.append((None, _algorithm(keys)))
    return Recipe([*excluded, *rules], bool(excluded), kv_dtype)


_METHODS: dict[str, Callable[[Keys], Recipe]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _all_in(Format("fp8", "fp8", _PER_ROW, 1, 4)),
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _all_in(_ALGORITHMS["MXFP8"]),
    "nvfp4": _all_in(_ALGORITHMS["NVFP4"]),
    "quark": _quark,
    "w4afp8": _w4afp8,
}
