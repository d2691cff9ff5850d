"""Applies a checkpoint's quantization rules to its matrices, by the names of their modules."""

import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from kperf.models.config_keys import Keys
from kperf.models.decoder import Weight
from kperf.models.families import Family, MatrixRule, as_list

# What precedes a checkpoint's `model`, or replaces it, without and with an image encoder.
_ROOTS = ("{model}", "language_model.{model}", "{model}.language_model")


class Format(NamedTuple):
    dtype: str
    peak_class: str | None = None  # None if the weights are dequantized to the activations' dtype
    group: int = 0
    group_n: int = 1
    scale_width: float = 0


class Names(NamedTuple):
    """The names that checkpoints use for one matrix."""

    modules: set[str]  # those names, and the names of the modules that contain it
    parts: set[str]  # every run of consecutive words in them
    is_routed: bool = False

    @classmethod
    def of(cls, names: Iterable[str], is_routed: bool = False) -> "Names":
        modules = {name[: dot.start()] for name in names for dot in re.finditer(r"\.|$", name)}
        parts = {module[dot.end() :] for module in modules for dot in re.finditer(r"^|\.", module)}
        return cls(modules, parts, is_routed)


class Modules:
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

    def match(self, names: Names) -> bool:
        """Returns whether the matrix, or a module that contains it, is in the list."""
        if not self.parts.isdisjoint(names.parts):
            return True
        return any(pattern.match(module) for pattern in self.patterns for module in names.modules)


class RoutedExperts:
    def match(self, names: Names) -> bool:
        return names.is_routed


# The first rule that matches decides. None for the modules matches all, and None for the format leaves a matrix
# unquantized.
Rule = tuple[Modules | RoutedExperts | None, Format | None]


class Recipe(NamedTuple):
    rules: list[Rule]
    has_head: bool = False  # a rule for all modules includes the output head
    kv_dtype: str | None = None


class Scheme:
    def __init__(self, recipe: Recipe, family: Family) -> None:
        self._recipe = recipe
        self._family = family
        self.kv_dtype = recipe.kv_dtype
        self.quantizes = any(form for _, form in recipe.rules)

    def quantized(self, weight: Weight, layer: int, block: str, matrix: MatrixRule) -> Weight:
        if not self._recipe.rules:
            return weight
        return _in_format(weight, self._recipe.rules, self._names(layer, block, matrix, bool(weight.experts)))

    def head(self, head: Weight) -> Weight:
        rules = [(modules, form) for modules, form in self._recipe.rules if modules or self._recipe.has_head]
        own_names = self._family.modules.get("lm_head", [])
        return _in_format(head, rules, Names.of(["lm_head", "language_model.lm_head", *own_names]))

    def _names(self, layer: int, block: str, matrix: MatrixRule, is_routed: bool) -> Names:
        """The first expert represents all."""
        renamed = self._family.modules
        roots = [root.format(model=model) for model in renamed.get("model", ["model"]) for root in _ROOTS]
        layers = [f"{root}.{name}.{layer}" for root in roots for name in renamed.get("layers", ["layers"])]
        modules = renamed.get(block) or as_list(self._family.blocks[block].module)
        parents = [f"{prefix}.{module}" for prefix in layers for module in modules] or layers
        if is_routed:
            parents += [f"{parent}.0" for parent in parents]
        usual = [matrix.name or matrix.role, *([matrix.fused] if matrix.fused else [])]
        leaves = {matrix.role, *usual, *(name for leaf in usual for name in renamed.get(leaf, ()))}
        return Names.of([f"{parent}.{leaf}" for parent in parents for leaf in leaves], is_routed)


def _in_format(weight: Weight, rules: list[Rule], names: Names) -> Weight:
    form = next((form for modules, form in rules if not modules or modules.match(names)), None)
    if form is None:
        return weight
    return weight._replace(
        dtype=form.dtype,
        peak_class=form.peak_class or weight.peak_class,
        group=min(form.group, weight.k),
        group_n=form.group_n,
        scale_width=form.scale_width,
    )
