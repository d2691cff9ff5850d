"""Evaluates a family's formulas for one layer of a config."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from kperf.errors import InputError
from kperf.models.config_keys import LARGEST_SIZE, Keys
from kperf.parsing.expr import ARITHMETIC, Expression, ExpressionError

Formula = str | int | bool

_LARGEST_RESULT = LARGEST_SIZE**2
_READERS = ("has", "size", "count", "number", "flag", "text", "entry", "listed", "length", "is_list")


@cache
def compiled(text: str) -> Expression:
    return Expression(text, {**ARITHMETIC, **dict.fromkeys(_READERS, print)})


class Config:
    """A config as a family reads it: with its other names for keys, and its defaults."""

    def __init__(self, keys: Keys, synonyms: Mapping[str, list[str]], defaults: Mapping[str, Any]) -> None:
        self.keys = keys
        self.synonyms = synonyms
        self.defaults = Keys(keys.path, defaults, keys.prefix)
        self.consulted: set[str] = set()  # the top-level keys that a formula has looked for
        overrides = keys.table("per_layer_config")
        self._by_layer = {int(key): overrides.table(key) for key in overrides.values if re.fullmatch(r"\d{1,9}", key)}

    def find(self, key: str, layer: int) -> tuple[Keys, str]:
        """Returns the table that holds the key's value for this layer, and its name there.

        A null counts as stated, and so hides the default.
        """
        if (override := self._by_layer.get(layer)) and override.has(key):
            return override, key
        places = [self._place(name, layer) for name in (*self.synonyms.get(key, ()), key)]
        stated = [(table, name) for table, name in places if name in table.values]
        if stated:
            return next(((table, name) for table, name in stated if table.has(name)), stated[0])
        return (self.defaults, key) if key in self.defaults.values else places[-1]

    def _place(self, dotted: str, layer: int) -> tuple[Keys, str]:
        """Follows a dotted name. A list on the way has one table for each layer."""
        *parents, name = parts = dotted.split(".")
        self.consulted.add(parts[0])
        table = self.keys
        for parent in parents:
            if isinstance(table.values.get(parent), list):
                entry = table.entry(parent, layer, dict)
                table = Keys(table.path, entry, f"{table.prefix}{parent}[{layer}].")
            else:
                table = table.table(parent)
        return table, name


class Scope:
    """The names of one layer. The methods in `_READERS` are the functions with which a formula reads the config."""

    def __init__(self, config: Config, lets: Mapping[str, Formula], layer: int) -> None:
        self.config = config
        self.layer = layer
        self._lets = lets
        self._values: dict[str, Any] = {"layer": layer}
        self._open: set[str] = set()
        self._functions = {**ARITHMETIC, **{name: getattr(self, name) for name in _READERS}}

    def value(self, formula: Formula) -> Any:
        if not isinstance(formula, str):
            return formula
        try:
            return compiled(formula).evaluate(self._lookup, self._functions)
        except ExpressionError as error:
            raise self.fault(f"its family's formulas do not fit it: {error}") from error

    def whole(self, formula: Formula, what: str, minimum: int = 1, maximum: int = _LARGEST_RESULT) -> int:
        value = self.value(formula)
        if not isinstance(value, int) or not minimum <= value <= maximum:
            problem = f"{what} would be {value!r:.30}, and not a whole number from {minimum} to {maximum:,}"
            raise self.fault(f"{problem}; check the sizes in `{formula}`")
        return int(value)

    def fault(self, problem: str) -> InputError:
        return InputError.at(self.config.keys.path, None, f"in layer {self.layer}, {problem}")

    def _lookup(self, name: str) -> Any:
        if name not in self._values:
            if name in self._open:
                raise self.fault(f"the family defines {name} by itself; read the config's key with size('{name}')")
            self._open.add(name)
            self._values[name] = self.value(self._lets[name]) if name in self._lets else self.size(name)
        return self._values[name]

    def _stated(self, key: str) -> Any:
        table, name = self.config.find(key, self.layer)
        return table.values.get(name)

    def has(self, key: str) -> bool:
        return self._stated(key) not in (None, [])

    def is_list(self, key: str) -> bool:
        return isinstance(self._stated(key), list)

    def size(self, key: str, default: int | None = None) -> int:
        table, name = self.config.find(key, self.layer)
        return table.size(name, default)

    def count(self, key: str) -> int:
        table, name = self.config.find(key, self.layer)
        return table.count(name)

    def number(self, key: str) -> float:
        table, name = self.config.find(key, self.layer)
        if type(table.values.get(name)) not in (int, float):
            raise table.wrong(name, "a number")
        return float(table.values[name])

    def flag(self, key: str, default: bool = False) -> bool:
        table, name = self.config.find(key, self.layer)
        return table.flag(name, default)

    def text(self, key: str, default: str | None = None) -> str:
        table, name = self.config.find(key, self.layer)
        return table.text(name, default)

    def listed(self, key: str) -> list[int]:
        """Returns a list of layers, which may also be written as "3,4,5"."""
        table, name = self.config.find(key, self.layer)
        if isinstance(text := table.values.get(name), str) and re.fullmatch(r"(\s*\d{1,9}\s*,?)*+", text):
            return list(map(int, re.findall(r"\d+", text)))
        return table.listed(name, int)

    def length(self, key: str) -> int:
        table, name = self.config.find(key, self.layer)
        if not isinstance(value := table.values.get(name), list | str):
            raise table.wrong(name, "a list with an entry for each layer")
        return len(value)

    def entry(self, key: str, default: Any = None) -> Any:
        """Returns this layer's entry of a list, or its letter of a pattern. Any other value holds for every layer."""
        if not self.has(key):
            return default
        table, name = self.config.find(key, self.layer)
        value = table.values[name]
        is_pattern = isinstance(value, str) and name.endswith("pattern")
        return table.entry(name, self.layer, str | int) if is_pattern or isinstance(value, list) else value
