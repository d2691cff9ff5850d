"""Loads the model families and their blocks: the bundled ones, and those of a user's file."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from kperf.errors import suggest
from kperf.models.formulas import Formula, compiled
from kperf.parsing import files, toml_schema
from kperf.parsing.expr import ExpressionError
from kperf.parsing.toml_layout import Place
from kperf.parsing.toml_schema import Schema, Text, described

_Formula = Annotated[Formula, described("a formula in quotes, a whole number, true or false")]
_Default = Annotated[int | bool | str, described("a whole number, true, false or text in quotes")]
_Names = Text | list[Text]
_NOT_FORMULAS = (
    "role",
    "name",
    "fused",
    "split",
    "module",
    "like",
    "aliases",
    "gguf",
    "blocks",
    "keys",
    "defaults",
    "nested",
    "modules",
)


class MatrixRule(Schema):
    role: Text
    n: _Formula  # outputs
    k: _Formula  # inputs
    when: _Formula = True
    bias: _Formula = False
    parts: _Formula = 1  # that tensor parallelism can put on different GPUs, such as heads
    split: Literal["n", "k"] = "n"  # the side that has those parts
    is_routed: _Formula = False  # each expert has one
    is_plain: _Formula = False  # it is never quantized
    name: Text | None = None  # in checkpoints, if it is not the role
    fused: Text | None = None  # the name of a matrix that may hold it with others


class CacheRule(Schema):
    """The fields are those of `decoder.Attention`."""

    heads: _Formula
    head_dim: _Formula
    kv_dim: _Formula
    kv_heads: _Formula = 1
    v_head_dim: _Formula = 0
    window: _Formula = 0
    chunked: _Formula = False
    top_k: _Formula = 0
    ratio: _Formula = 1
    pending: _Formula = 0
    read_as: _Formula = "''"
    is_shared: _Formula = False


class StateRule(Schema):
    """The fields are those of `decoder.State`."""

    recurrent: _Formula
    convolution: _Formula = 0
    parts: _Formula = 1
    dtype: _Formula = "''"


class BlockRule(Schema):
    when: _Formula = True
    module: _Names = []  # within a layer of a checkpoint
    matrices: list[MatrixRule] = []
    vectors: _Formula = 0  # elements of its norms and other small weights
    table: _Formula = 0  # elements of a lookup table, of which a step reads next to nothing
    experts: _Formula = 0
    top_k: _Formula = 0
    cache: CacheRule | None = None
    state: StateRule | None = None
    let: dict[str, _Formula] = {}


class FamilyRule(Schema):
    like: Text | None = None
    aliases: list[Text] = []
    gguf: list[Text] = []
    blocks: list[Text] | None = None
    keys: dict[str, _Names] = {}
    defaults: dict[str, _Default] = {}
    nested: dict[str, _Default] | None = None
    modules: dict[str, _Names] = {}
    let: dict[str, _Formula] = {}


class _FamilyFile(Schema):
    block: dict[str, BlockRule] = {}
    family: dict[str, FamilyRule] = {}


@dataclass(frozen=True)
class Family:
    """A family with everything that it inherits. docs/models.md describes the fields."""

    name: str
    aliases: list[str]
    gguf: list[str]
    blocks: dict[str, BlockRule]
    keys: dict[str, list[str]]
    defaults: dict[str, Any]
    nested: dict[str, Any]
    modules: dict[str, list[str]]
    let: dict[str, Formula]


def as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


@cache
def _bundled() -> tuple[FamilyRule, _FamilyFile]:
    """Returns what all families have in common, and the bundled blocks and families."""
    tables = files.read_toml(files.DATA / "blocks.toml") | files.read_toml(files.DATA / "models.toml")
    return msgspec.convert(tables.pop("common"), FamilyRule), msgspec.convert(tables, _FamilyFile)


def families(own_file: Path | None = None) -> dict[str, Family]:
    """Returns the families by `model_type`, including aliases. A user's family replaces a bundled one of its name."""
    common, bundled = _bundled()
    rules: dict[str, FamilyRule] = {}
    by_type: dict[str, Family] = {}
    blocks: dict[str, BlockRule] = {}
    for file in (bundled, *([_read(own_file, bundled)] if own_file else [])):
        blocks = blocks | file.block
        for name, rule in file.family.items():
            merged = _merged(rules[rule.like], rule) if rule.like else rule
            for model_type in (name, *rule.aliases):
                rules[model_type] = merged
            by_type |= dict.fromkeys((name, *rule.aliases), _family(name, merged, common, blocks))
    return by_type


def _merged(base: FamilyRule, rule: FamilyRule) -> FamilyRule:
    tables = {name: getattr(base, name) | getattr(rule, name) for name in ("keys", "defaults", "modules", "let")}
    nested = base.nested if rule.nested is None else rule.nested
    return msgspec.structs.replace(rule, blocks=rule.blocks or base.blocks, nested=nested, **tables)


def _family(name: str, rule: FamilyRule, common: FamilyRule, blocks: dict[str, BlockRule]) -> Family:
    whole = _merged(common, rule)
    own_blocks = {block: blocks[block] for block in whole.blocks or ()}
    block_lets = {key: formula for block in own_blocks.values() for key, formula in block.let.items()}
    return Family(
        name=name,
        aliases=rule.aliases,
        gguf=rule.gguf,
        blocks=own_blocks,
        keys={key: as_list(names) for key, names in whole.keys.items()},
        defaults=whole.defaults,
        nested=whole.nested or {},
        modules={key: as_list(names) for key, names in whole.modules.items()},
        let=common.let | block_lets | rule.let,
    )


def _read(path: Path, bundled: _FamilyFile) -> _FamilyFile:
    document = toml_schema.load(path, _FamilyFile)
    file = document.content
    problems = list(_bad_formulas(msgspec.to_builtins(file), ()))
    if not file.family:
        problems.append(((), "there is no family; add a table such as [family.my_model]"))
    blocks = bundled.block | file.block
    earlier = {alias for name, rule in bundled.family.items() for alias in (name, *rule.aliases)}
    for name, rule in file.family.items():
        if rule.like and rule.like not in earlier:
            problem = f"{rule.like!r} is no bundled or earlier family{suggest(rule.like, earlier)}"
            problems.append((("family", name, "like"), problem))
        for block in rule.blocks or ():
            if block not in blocks:
                choices = suggest(block, blocks) or f"; there are {', '.join(blocks)}"
                problems.append((("family", name, "blocks"), f"unknown block {block!r}{choices}"))
        earlier |= {name, *rule.aliases}
    if problems:
        raise document.faults(problems)
    return file


def _bad_formulas(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    is_field = len(place) > 2 and place[-2] != "let"
    if is_field and place[-1] in _NOT_FORMULAS:
        return
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bad_formulas(part, (*place, key))
    elif isinstance(value, str):
        try:
            compiled(value)
        except ExpressionError as error:
            yield place, str(error)
