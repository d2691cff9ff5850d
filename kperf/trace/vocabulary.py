"""Recognises well-known ranges, kernels and Python frames, using the patterns in data/vocabulary.toml."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from kperf.parsing import files
from kperf.records import names

_TEXT_LENGTH_LIMIT = 500  # no known range name is this long, and matching a long text is slow
_MAX_DIGITS = 15  # a longer number cannot be a count of requests or tokens


class EngineStep(NamedTuple):
    """What a serving engine's step range says about the step."""

    stage: str  # the engine's name for the regime, or "" if it must be derived from the request counts
    keys: Mapping[str, int]
    stack: str = ""

    @property
    def regime(self) -> str:
        if self.stage:
            return self.stage
        prefill = self.keys.get("prefill_requests")
        decode = self.keys.get("decode_requests")
        if prefill:
            return "mixed" if decode else "prefill"
        return "decode" if decode else "idle"

    @property
    def requests(self) -> int | None:
        parts = [self.keys[key] for key in ("prefill_requests", "decode_requests") if key in self.keys]
        return self.keys.get("requests", sum(parts) if parts else None)

    @property
    def tokens(self) -> int | None:
        """Returns the step's tokens. If the range gives no decode tokens, each decoding request counts as one."""
        keys = self.keys
        if "tokens" in keys:
            return keys["tokens"]
        if self.regime == "decode":
            return keys.get("decode_tokens", self.requests)
        if "prefill_tokens" in keys or self.regime not in ("prefill", "mixed"):
            return keys.get("prefill_tokens", 0) + keys.get("decode_tokens", keys.get("decode_requests", 0)) or None
        return None


@cache
def _document() -> dict[str, Any]:
    return files.read_toml(files.DATA / "vocabulary.toml")


@cache
def _patterns(*path: str) -> list[re.Pattern[str]]:
    entry: Any = _document()
    for key in path:
        entry = entry[key]
    return [re.compile(pattern) for pattern in entry]


def is_among(kind: str, text: str) -> bool:
    """Returns whether `text` matches a pattern in the vocabulary's list `kind`, such as `loaders`."""
    return len(text) < _TEXT_LENGTH_LIMIT and any(pattern.fullmatch(text) for pattern in _patterns(kind))


def stem_kinds(kernel: str) -> int:
    """Returns a bit mask of the kinds of input layer (embedding, pooling, convolution) that the name matches."""
    return sum(1 << kind for kind, pattern in enumerate(_patterns("stems")) if pattern.search(kernel))


def ends_a_step(kernel: str) -> bool:
    return any(pattern.search(kernel) for pattern in _patterns("endings"))


def is_flush(kernel: str) -> bool:
    return any(pattern.search(kernel) for pattern in _patterns("flushes"))


def stack_of(texts: Iterable[str]) -> str | None:
    """Returns the first software stack that any of these range, op, frame or kernel names belongs to."""
    joined = "\n".join(texts)
    return next((stack for stack, pattern in _document()["stacks"].items() if re.search(pattern, joined, re.M)), None)


def is_library_range(text: str) -> bool:
    return is_among("phases", text) or is_among("plumbing", text)


@cache
def _engine_patterns() -> list[tuple[re.Pattern[str], dict[str, Any]]]:
    return [(re.compile(pattern, re.X), engine) for engine in _document()["engine"] for pattern in engine["ranges"]]


def engine_step(text: str) -> EngineStep | None:
    """Returns what a serving engine's step range says, or None if the text is not such a range."""
    for pattern, engine in _engine_patterns():
        if match := pattern.fullmatch(text.strip()):
            groups = {name: value for name, value in match.groupdict().items() if value is not None}
            stage = groups.pop("stage", "").lower()
            key_names = engine.get("keys", {})
            groups |= {key_names[key]: value for key, value in re.findall(r"(\w+)=(\d+)", text) if key in key_names}
            keys = {name: int(value) for name, value in groups.items() if len(value) <= _MAX_DIGITS}
            return EngineStep(engine.get("stages", {}).get(stage, stage), keys, engine["stack"])
    return None


@lru_cache(maxsize=1 << 16)
def is_collective(kernel: str) -> bool:
    kernel = names.demangled(kernel)
    short = names.short_name(kernel)
    if any(pattern.search(short) for pattern in _patterns("collectives", "never")):
        return False
    scope = "".join(kernel[: kernel.find(short)].split()[-1:])
    in_namespace = any(pattern.search(scope) for pattern in _patterns("collectives", "namespaces"))
    return in_namespace or any(pattern.search(short) for pattern in _patterns("collectives", "kernels"))


@lru_cache(maxsize=1 << 16)
def is_user_frame(frame: str) -> bool:
    """Returns whether a Python frame, such as `train.py(82): step`, is outside the libraries."""
    match = re.match(r"([^<].*)\.py(\(\d+\)|: )", frame)
    if not match or re.search(r"torchinductor_|<eval_with_key>", frame):
        return False
    path = re.split(r"(?:site|dist)-packages/|/lib/python[\d.]+/(?!site-|dist-)", match[1].replace("\\", "/"))[-1]
    package = path.partition("/")[0]
    return package not in _document()["packages"] and package not in sys.stdlib_module_names


@lru_cache(maxsize=1 << 16)
def part_of(kernel: str) -> str:
    """Returns the kernel's role in a decoder layer, or "" if its name does not tell."""
    name = names.demangled(kernel).replace("(anonymous namespace)", "").removeprefix("void ")
    spellings = (names.short_name(name), re.sub(r"\([\w ]+\)(?=\d)", "", name).partition("(")[0])
    parts = _document()["parts"].items()
    if re.search(_document()["parts"]["experts"], spellings[1]):
        return "experts"
    return next((part for spelling in spellings for part, pattern in parts if re.search(pattern, spelling)), "")
