"""Gives checked access to the keys of a model's config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kperf.errors import InputError

LARGEST_SIZE = 2**24
MOST_LAYERS = 4096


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

    def entry(self, key: str, layer: int, kind: Any) -> Any:
        """Returns a layer's entry. A list may be too long, since it also covers draft layers or removed ones."""
        entries = self.values[key]
        if layer >= len(entries):
            raise self.fault(key, f"has no entry for layer {layer}; give one for each layer")
        if not isinstance(entries[layer], kind):
            raise self.wrong(key, "a list with an entry for each layer")
        return entries[layer]

    def table(self, key: str) -> "Keys":
        value = self.values[key] if self.has(key) else {}
        if not isinstance(value, dict):
            raise self.wrong(key, "an object in braces")
        return Keys(self.path, value, f"{self.prefix}{key}.")
