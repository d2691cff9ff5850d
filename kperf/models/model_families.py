"""Loads the model families of data/models.toml, and gives checked access to the keys of a model's config."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from kperf.errors import InputError
from kperf.parsing import files

LARGEST_SIZE = 2**24
MOST_LAYERS = 4096
_Part = Literal["qkv", "o", "mlp", "experts", "head", "norm"]


class Family(msgspec.Struct, forbid_unknown_fields=True):
    """A model family. docs/models.md describes the fields."""

    name: str
    aliases: tuple[str, ...] = ()
    gguf: tuple[str, ...] = ()
    defaults: dict[str, int | bool] = msgspec.field(default_factory=dict)
    nested: dict[str, int] = msgspec.field(default_factory=dict)
    bias: dict[_Part, bool | str] = msgspec.field(default_factory=dict)
    modules: dict[str, str] = msgspec.field(default_factory=dict)
    windows: Literal["none", "all", "pattern", "late", "early", "chunks", "linear"] = "none"
    norms: int = 2
    qk_norm: bool | str = False
    latent: bool = False
    sinks: bool = False
    gated_query: bool = False
    gated_mlp: bool = True
    dense_size: str = "intermediate_size"
    expert_size: str | None = None
    shared_size: str | None = None
    shared_router: bool = False


@cache
def families() -> dict[str, Family]:
    """Returns the families by `model_type`, including aliases."""
    entries: dict[str, dict[str, Any]] = {}
    for name, entry in files.read_toml(files.DATA / "models.toml")["family"].items():
        base = entries[entry.pop("like")] if "like" in entry else {}
        defaults = base.get("defaults", {}) | entry.get("defaults", {})
        entries[name] = base | {"name": name, "aliases": [], "gguf": []} | entry | {"defaults": defaults}
    converted = msgspec.convert(list(entries.values()), list[Family])
    return {name: family for family in converted for name in (family.name, *family.aliases)}


class Keys:
    """A table of a config. A value of the wrong kind is an error that names the file and the key."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self.prefix = prefix

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first(self, *keys: str) -> str:
        """Returns the first of these synonymous keys that the config has, or else the first key."""
        return next(filter(self.has, keys), keys[0])

    def fault(self, key: str, problem: str) -> InputError:
        return InputError.at(self.path, None, f"{self.prefix}{key} {problem}")

    def wrong(self, key: str, wanted: str) -> InputError:
        if key not in self.values:
            return self.fault(key, f"is missing; add it, as {wanted}")
        return self.fault(key, f"must be {wanted}, not {json.dumps(self.values[key], default=str):.60}")

    def size(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = LARGEST_SIZE) -> int:
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.wrong(key, f"a whole number from {minimum} to {maximum:,}")
        return value

    def count(self, key: str) -> int:
        """Returns a count, for which a missing key, null and 0 all give 0."""
        return self.size(key, 0, minimum=0)

    def flag(self, key: str, default: bool = False) -> bool:
        if self.has(key) and self.values[key] not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(self.values[key]) if self.has(key) else default

    def switch(self, rule: bool | str) -> bool:
        return rule if isinstance(rule, bool) else self.flag(rule)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, str):
            raise self.wrong(key, "a name in quotes")
        return value

    def listed(self, key: str, kind: type) -> list[Any]:
        value = self.values[key] if self.has(key) else []
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            nouns: dict[type, str] = {str: "names", int: "whole numbers"}
            raise self.wrong(key, f"a list of {nouns.get(kind, 'lists')}")
        return value

    def per_layer(self, key: str, kind: type, layers: int) -> list[Any]:
        """Returns a list with one entry per layer. A longer list is from a model whose last layers were removed."""
        if 0 < len(value := self.listed(key, kind)) < layers:
            raise self.fault(key, f"has {len(value)} entries for {layers} layers; give one for each layer")
        return value[:layers]

    def table(self, key: str) -> "Keys":
        value = self.values[key] if self.has(key) else {}
        if not isinstance(value, dict):
            raise self.wrong(key, "an object in braces")
        return Keys(self.path, value, f"{self.prefix}{key}.")


def layer_kinds(family: Family, keys: Keys, layers: int) -> list[str]:
    """Returns each layer's kind of attention, named as in `layer_types`."""
    if stated := keys.per_layer("layer_types", str, layers):
        return stated

    def all_but_every(key: str) -> list[bool]:
        return [(index + 1) % keys.size(key) > 0 for index in range(layers)]

    kind = "sliding_attention"
    chosen = [family.windows == "all"] * layers
    if family.windows == "linear":
        kind = "linear_attention"
        chosen = all_but_every("full_attention_interval")
    elif family.windows == "chunks":
        kind = "chunked_attention"
        chosen = keys.per_layer("no_rope_layers", int, layers) or all_but_every("no_rope_layer_interval")
    elif family.windows == "pattern":
        chosen = all_but_every("sliding_window_pattern")
    elif family.windows == "late":
        chosen = [index >= keys.count("max_window_layers") for index in range(layers)]
    elif family.windows == "early":
        chosen = [index % 2 == 0 and index < keys.count("max_window_layers") for index in range(layers)]
    return [kind if is_chosen else "full_attention" for is_chosen in chosen]


def window_of(kind: str, keys: Keys) -> int | None:
    if kind == "chunked_attention":
        return keys.count("attention_chunk_size") or None
    if kind == "sliding_attention" and keys.flag("use_sliding_window", True):
        return keys.count("sliding_window") or None
    return None
