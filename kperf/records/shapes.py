"""Parses and renders shapes (`op=gemm M=2 dtype=bf16`) and declarations (a label, then a shape)."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

from kperf.records import dtypes

_PAIR = re.compile(r"(?<![^\s,;(])([A-Za-z_]\w*) ?= ?(\[[^\]\[]*\]|(?:(?![,;][A-Za-z_]\w*=)\S)+)")
# Most shapes have this simple form, which is far faster to split than to search.
_SIMPLE = re.compile(r"(?:[A-Za-z_]\w*+=[\w.:+-]++(?: |$))++")


class Declaration(NamedTuple):
    label: str
    shape: str


def parse(shape: str) -> dict[str, str]:
    """Returns the `key=value` pairs, in their order."""
    if _SIMPLE.fullmatch(shape):
        words = shape.replace("=", " ").split()
        return dict(zip(words[::2], words[1::2], strict=True))
    return {key: value.rstrip(",;") for key, value in _PAIR.findall(shape)}


def render(keys: Mapping[str, object]) -> str:
    return " ".join(f"{key}={spell(value)}" for key, value in keys.items())


def spell(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(spell(item) for item in value) + "]"
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value).strip()


def declares_work(keys: Mapping[str, object]) -> bool:
    return "op" in keys or any(key.lower() in ("op", "bytes") for key in keys)


def declaration(text: str) -> Declaration | None:
    """Returns the op that a range's text declares, if it has a key `op` or `bytes`."""
    if not (first := _PAIR.search(text)):
        return None
    label = text[: first.start()].strip(" ,;:(")
    shape = text[first.start() :].strip()
    if label and first[1] == "op":
        return Declaration(label, shape)
    keys = {key.lower(): value for key, value in parse(shape).items()}
    return Declaration(label or keys.get("op", "op"), shape) if declares_work(keys) else None


@lru_cache(maxsize=1 << 16)
def match_key(shape: str) -> str:
    """Returns a key that is equal for shapes that differ only in key order, letter case or the spelling of dtypes."""
    pairs = sorted(starmap(_plain_pair, parse(shape).items()))
    words = [] if _SIMPLE.fullmatch(shape) else _PAIR.sub(" ", shape).replace(",", " ").replace(";", " ").split()
    return " ".join([*words, *map("=".join, pairs)])


def includes(shape: str, part: str) -> bool:
    """Returns whether the shape has every key and value of `part`."""
    return set(match_key(part).split()) <= set(match_key(shape).split())


@lru_cache(maxsize=4096)
def _plain_pair(key: str, value: str) -> tuple[str, str]:
    return key.lower(), _plain(key.lower(), value)


def _plain(key: str, value: str) -> str:
    if key.endswith("dtype"):
        return dtypes.find(value) or value
    if key == "op":
        return value.lower()
    return {"true": "1", "false": "0"}.get(value.lower(), value.replace(" ", ""))
