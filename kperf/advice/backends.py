"""Looks up the options with which a serving engine selects another kernel for a row, in data/backends.toml."""

import re
from functools import cache

import msgspec

from kperf.parsing import files
from kperf.records import dtypes, families, shapes
from kperf.records.runs import Row
from kperf.roofline import identity
from kperf.trace import vocabulary

_EXPERT_OPS = re.compile("moe|routed|grouped_gemm|experts", re.I)
_LATENT_ATTENTION = re.compile(r"(?i:(?<![a-z])mla)|MLA|Mla|kv_dim=")
_SENTENCE = "Start the server with each of these values of `{option}`, and keep the fastest: {values}."
_SENTENCE_FOR_YAML = "In the YAML file for `--config`, set `{option}` to each of these, and keep the fastest: {values}."


class _Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    gpus: str = ""
    weights: str = ""
    kernel: str = ""

    def holds(self, row: Row, is_amd: bool) -> bool:
        weights = _weights(row)
        fits_gpu = not self.gpus or not _gpu_names(row, is_amd).isdisjoint(self.gpus.split())
        fits_weights = not self.weights or weights is None or weights in self.weights.split()
        return fits_gpu and fits_weights and bool(re.search(self.kernel, row.kernel or ""))


class _Backend(_Condition, frozen=True, kw_only=True):
    stack: str
    kinds: list[str]
    option: str = ""
    values: dict[str, _Condition | list[_Condition]] = {}  # a list holds alternatives
    note: str = ""

    def choices(self, row: Row, is_amd: bool) -> list[str]:
        listed = {name: rule if isinstance(rule, list) else [rule] for name, rule in self.values.items()}
        return [name for name, rules in listed.items() if any(rule.holds(row, is_amd) for rule in rules)]


@cache
def _backends() -> list[_Backend]:
    return msgspec.convert(files.read_toml(files.DATA / "backends.toml")["backend"], list[_Backend])


def instructions(row: Row, stack: str, is_amd: bool) -> str:
    """Returns how the engine's user selects another kernel for the row, or "" if no option does."""
    kind = _kind(row)
    sentences = []
    for backend in _backends():
        if backend.stack != stack or kind not in backend.kinds or not backend.holds(row, is_amd):
            continue
        if len(choices := backend.choices(row, is_amd)) > 1:
            sentence = _SENTENCE if backend.option.startswith("--") else _SENTENCE_FOR_YAML
            sentences.append(sentence.format(option=backend.option, values=", ".join(f"`{name}`" for name in choices)))
        if backend.note:
            sentences.append(backend.note)
    return " ".join(sentences)


def _kind(row: Row) -> str | None:
    if row.family == families.ATTENTION:
        return "mla" if _LATENT_ATTENTION.search(f"{row.label} {row.shape} {row.kernel}") else "attention"
    if _EXPERT_OPS.search(f"{row.op} {row.label}") or vocabulary.part_of(row.kernel or "") == "experts":
        return "moe"
    return "gemm" if row.family == families.GEMM else None


def _gpu_names(row: Row, is_amd: bool) -> set[str]:
    if is_amd:
        return {"amd"}
    device = identity.devices().get(row.hardware or "")
    return {"nvidia", f"sm{device.capability.partition('.')[0]}"} if device else {"nvidia"}


def _weights(row: Row) -> str | None:
    keys = shapes.parse(row.shape)
    if not (dtype := dtypes.find(keys.get("wdtype") or keys.get("dtype") or "")):
        return None
    peak_class = dtypes.DTYPES[dtype].peak_class
    return "16-bit" if peak_class in ("bf16", "fp16") else peak_class
