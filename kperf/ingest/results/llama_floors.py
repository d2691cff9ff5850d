"""Gives a test of llama-bench the least work that its model needs, or the reason why it has no floor."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from kperf import limits
from kperf.errors import InputError
from kperf.models import limit, model_config
from kperf.models.decoder import Load, Model
from kperf.records import ReadOptions, Stated, dtypes
from kperf.roofline.hardware import Catalog
from kperf.wording import duration

_NO_MODEL = "its model is not described; pass its GGUF file as --model-config"
_CPU_BACKENDS = {"cpu", "blas", "zendnn"}
_OLD_GPU_FLAGS = ("cuda", "opencl", "vulkan", "kompute", "metal", "sycl")  # before the field `backends`
_UNSET = ("", "0", "false", "none")
# The settings that take work off the GPU, or change it.
_OTHER_WORK = {
    "n_cpu_moe": "-ncmoe keeps experts on the CPU",
    "no_kv_offload": "-nkvo keeps its KV cache on the CPU",
    "tensor_buft_overrides": "-ot may keep tensors on the CPU",
    "fit_target": "-fitt may keep layers on the CPU",
    "fit_min_ctx": "-fitc may keep layers on the CPU",
    "embeddings": "it computes embeddings, and not logits",
}
_SCALES = {"": 1, "m": 10**6, "b": 10**9, "mib": 2**20, "gib": 2**30}
_SIZE_TOLERANCE = 0.001  # a GGUF file holds a few small tensors that are not parameters
# llama.cpp also counts draft layers, and older versions count a tied embedding twice.
_MAX_EXCESS = 0.3
_FASTEST_FIRST = ("fp4", "int4", "int8", "fp8", "fp16", "bf16", "tf32", "fp32")
_MAX_PASSES_COUNTED = 128  # of a longer series, each group of passes counts as its first, which has the least work
_NOTABLY_TIGHTER = 1.05


@dataclass(frozen=True)
class Test:
    prompt: int
    generated: int
    depth: int  # the tokens that are in the KV cache before the timing starts
    batch: int
    micro_batch: int
    gpu_layers: int  # negative for all
    settings: Mapping[str, str]
    line: int | None

    @property
    def name(self) -> str:
        """The test's name, as llama-bench prints it."""
        parts = [f"{kind}{tokens}" for kind, tokens in (("pp", self.prompt), ("tg", self.generated)) if tokens]
        return "+".join(parts) + (f" @ d{self.depth}" if self.depth else "")

    @property
    def phase(self) -> str:
        if self.prompt and self.generated:
            return ""
        return "prefill" if self.prompt else "decode"

    @property
    def formula(self) -> str:
        parts = [f"{self.prompt:,} prompt tokens in micro-batches of {self.micro_batch:,}"] if self.prompt else []
        parts += [f"{self.generated:,} decode steps"] if self.generated else []
        return f"the model's limit for {' and '.join(parts)}, after {self.depth:,} cached tokens"

    @property
    def gpu(self) -> str | None:
        """The name of the GPU that it ran on, if the file gives one and all its GPUs are alike."""
        return self.gpus[0] if len(set(self.gpus)) == 1 and not self.is_on_cpu else None

    def setting(self, name: str) -> str:
        return self.settings.get(name, "").lower()

    @cached_property
    def gpus(self) -> list[str]:
        """The GPUs that it used, out of the machine's."""
        names = [name.strip() for name in re.split(r", |/(?=NVIDIA|Tesla|AMD)", self.settings.get("gpu_info", ""))]
        names = list(filter(None, names))
        shares = self.setting("tensor_split").split("/")
        if self.setting("devices") not in ("", "auto"):
            indices = [int(index) for index in re.findall(r"(\d{1,4})(?:/|$)", self.setting("devices"))]
        elif self.setting("split_mode") == "none":
            indices = [int(index) for index in re.findall(r"^\d{1,4}$", self.setting("main_gpu") or "0")]
        else:
            indices = [index for index, share in enumerate(shares) if re.search("[1-9]", share)]
        if len(set(names)) > 1 and "," in self.setting("backends"):  # each backend numbers its own devices
            return names
        return [names[index] if index < len(names) else "" for index in indices] or names

    @property
    def is_on_cpu(self) -> bool:
        if backends := self.setting("backends"):
            lacks_gpu = set(backends.split(",")) <= _CPU_BACKENDS
        else:
            lacks_gpu = "cuda" in self.settings and all(self.setting(flag) in _UNSET for flag in _OLD_GPU_FLAGS)
        return lacks_gpu or self.setting("devices") == "none" or self.gpu_layers == 0

    def passes(self) -> Iterator[tuple[int, int]]:
        """Yields each forward pass's new tokens, and the length of the sequence with them."""
        length = self.depth
        for start in range(0, self.prompt, self.batch):
            in_batch = min(self.batch, self.prompt - start)
            for offset in range(0, in_batch, self.micro_batch):
                tokens = min(self.micro_batch, in_batch - offset)
                length += tokens
                yield tokens, length
        yield from ((1, length + position) for position in range(1, self.generated + 1))


class _Work(NamedTuple):
    """The work of one or more like passes."""

    bytes: int
    flops: Counter[str]  # by peak class


def _why_no_floor(test: Test, layers: int) -> str | None:
    """Returns why one GPU's limit does not apply to the test."""
    if test.is_on_cpu:
        return "its weights are on the CPU"
    if 0 < test.gpu_layers <= layers:  # the output head counts as one more
        return f"-ngl {test.gpu_layers} keeps layers on the CPU; run with -ngl {layers + 1}"
    if reason := next((reason for name, reason in _OTHER_WORK.items() if test.setting(name) not in _UNSET), None):
        return reason
    is_remote = "rpc" in test.setting("backends") and test.setting("devices") in ("", "auto")
    if len(test.gpus) > 1 or is_remote or "rpc" in test.setting("devices"):
        return "it may run on several GPUs; choose one with llama-bench's -dev"
    return None


class Judge:
    """Applies --model-config to the tests of one file."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self._models: dict[str, Model] = {}  # by the type of the KV cache
        self._passes: dict[tuple[str, int, int], _Work] = {}
        self._stated: dict[tuple[object, ...], Stated] = {}
        self._contradictions: list[InputError] = []
        self._has_matched = False
        self._tighter: list[str] = []

    def work(self, test: Test) -> Stated:
        config = self._options.model_config
        if config and (contradiction := self._contradiction(config, test)):
            self._contradictions.append(InputError.at(self._path, test.line, contradiction))
            return Stated(no_floor="it ran another model than --model-config describes")
        self._has_matched = True
        if reason := _why_no_floor(test, len(self._model(config, "fp16").layers) if config else 0):
            return Stated(no_floor=reason)
        if not config:
            return Stated(no_floor=_NO_MODEL)
        default = "f32" if test.setting("f16_kv") in ("0", "false") else "f16"
        spellings = [test.setting(name) or default for name in ("type_k", "type_v")]
        if unknown := next((spelling for spelling in spellings if not dtypes.find(spelling)), None):
            return Stated(no_floor=f"kperf does not know the KV cache type {unknown:.40}")
        cache_types = tuple(dict.fromkeys(map(dtypes.canonical, spellings)))
        identity = (test.name, test.batch, test.micro_batch, cache_types, test.setting("model_size"), *test.gpus)
        if identity not in self._stated:
            self._stated[identity] = self._total(config, test, cache_types)
        return self._stated[identity]

    def finish(self) -> list[str]:
        """Returns the warnings, or raises an error if no test ran the model."""
        if self._contradictions and not self._has_matched:
            raise self._contradictions[0]
        warnings = []
        if ignored := [name for name in ("batch", "context", "kv_dtype", "tp", "ep") if getattr(self._options, name)]:
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in ignored)
            warnings.append(f"Ignored {flags}, since llama-bench states each test's settings.")
        if self._tighter:
            warnings.append(
                "A row has one roof and one peak, so the floors of mixed work are low. Pass by pass, "
                f"the limit is {', '.join(self._tighter[:8])}{', …' if self._tighter[8:] else ''}."
            )
        return warnings

    def _model(self, config: Path, cache_type: str) -> Model:
        if cache_type not in self._models:
            self._models[cache_type] = model_config.read(config, cache_type, own_families=self._options.families)
        return self._models[cache_type]

    def _contradiction(self, config: Path, test: Test) -> str | None:
        model = self._model(config, "fp16")
        has_same_name = PureWindowsPath(test.settings.get("model_filename", "")).name == config.name.removesuffix(
            ".head"
        )
        sizes = (("model_n_params", model.parameters, "parameters"), ("model_size", model.stored_bytes, "bytes"))
        for name, described, unit in sizes:
            if not (written := re.fullmatch(r"([\d.,]{1,20}?)\s*(m|b|mib|gib|)", test.setting(name))):
                continue
            scale = _SCALES[written[2]]
            try:
                stated = float(written[1].replace(",", ".")) * scale
            except ValueError:
                continue
            slack = _SIZE_TOLERANCE * described + scale / 200  # the Markdown table rounds to two decimals
            if not -slack <= stated - described <= slack + (_MAX_EXCESS * described if has_same_name else 0):
                return (
                    f"{name} is {test.settings[name]}, but --model-config describes a {model.name} with "
                    f"{described:,} {unit}; pass the GGUF file that llama-bench ran"
                )
        return None

    def _total(self, config: Path, test: Test, cache_types: tuple[str, ...]) -> Stated:
        passes = list(test.passes())
        works = list(self._works(config, passes, cache_types))
        moved = sum(work.bytes for work in works)
        flops = sum((work.flops for work in works), Counter[str]())
        if max(moved, flops.total()) > limits.COUNT:
            return Stated(no_floor="its work is too large to count")
        # No mix of types beats the fastest one's peak.
        peak_class = next((name for name in _FASTEST_FIRST if flops[name]), None)
        assumptions = []
        if not test.gpus:
            assumptions.append("it ran on one GPU")
        if not test.setting("model_size"):
            assumptions.append("it ran this model")
        if len(cache_types) > 1:
            assumptions.append("keys and values have as many elements")
        if len(passes) - test.generated > -(-test.prompt // test.batch):
            assumptions.append("each micro-batch reads the LM head, though only the last of a batch needs it")
        if limit_us := self._tighter_limit_us(test, works, moved, {peak_class or "fp32": flops.total()}):
            self._tighter.append(f"{duration(limit_us)} for {test.name} (line {test.line})")
            assumptions.append(f"all its work has one roof and one peak; pass by pass it needs {duration(limit_us)}")
        assumption = "; ".join(assumptions) or None
        return Stated(bytes=moved, flops=flops.total(), peak_class=peak_class, assumption=assumption)

    def _works(self, config: Path, passes: list[tuple[int, int]], cache_types: tuple[str, ...]) -> Iterator[_Work]:
        """Yields the work of groups of passes. Keys and values of two types each make up half of the KV cache."""
        for tokens, series in groupby(sorted(passes), key=lambda forward_pass: forward_pass[0]):
            lengths = [length for _, length in series]
            stride = -(-len(lengths) // _MAX_PASSES_COUNTED)
            for start in range(0, len(lengths), stride):
                weight = min(stride, len(lengths) - start) / len(cache_types)
                halves = [self._pass(config, cache_type, tokens, lengths[start]) for cache_type in cache_types]
                flops = sum((half.flops for half in halves), Counter[str]())
                moved = round(weight * sum(half.bytes for half in halves))
                yield _Work(moved, Counter({name: round(weight * value) for name, value in flops.items()}))

    def _pass(self, config: Path, cache_type: str, tokens: int, length: int) -> _Work:
        if (cache_type, tokens, length) not in self._passes:
            work = limit.work(self._model(config, cache_type), Load(1, tokens, length))
            self._passes[cache_type, tokens, length] = _Work(work.bytes, Counter(work.flops))
        return self._passes[cache_type, tokens, length]

    def _tighter_limit_us(self, test: Test, works: list[_Work], moved: int, flops: dict[str, int]) -> float | None:
        """Returns the sum of the passes' own floors, if that is notably above the floor of their total work."""
        if not (profile := Catalog().find(self._options.hardware or test.gpu or "")):
            return None
        floors_us = [limit.floors_us(work.bytes, work.flops, profile) for work in works]
        limit_us = sum(max(memory_us, compute_us or 0) for memory_us, compute_us in floors_us)
        memory_us, compute_us = limit.floors_us(moved, flops, profile)
        return limit_us if limit_us > _NOTABLY_TIGHTER * max(memory_us, compute_us or 0) else None
