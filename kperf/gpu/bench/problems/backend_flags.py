"""Keeps PyTorch's global settings apart, so that a solution that turns on TF32 does so only for itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

import torch

Flags = tuple[Any, ...]
# Under `torch.backends`. Setting one may change those after it, so the order matters.
_BACKEND_FLAGS = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
)
_WATCHED_CALLS = 3  # reading the flags takes microseconds, so a solution that leaves them alone is soon trusted


def _accessors() -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    for backend in ("flash", "mem_efficient", "math", "cudnn"):
        with suppress(AttributeError):
            cuda = torch.backends.cuda
            yield getattr(cuda, f"{backend}_sdp_enabled"), getattr(cuda, f"enable_{backend}_sdp")
    for flag in _BACKEND_FLAGS:
        *owners, name = flag.split(".")
        with suppress(AttributeError):  # an older PyTorch lacks some
            owner = reduce(getattr, owners, torch.backends)
            yield partial(getattr, owner, name), partial(setattr, owner, name)


_ACCESSORS = list(_accessors())


def _value(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except (AttributeError, RuntimeError):  # the old TF32 flags cannot be read once the new ones disagree with them
        return None


def read() -> Flags:
    return tuple(_value(get) for get, _ in _ACCESSORS)


def apply(flags: Flags) -> None:
    for (get, put), value in zip(_ACCESSORS, flags, strict=True):
        if value is not None and _value(get) != value:
            put(value)


class OwnFlags:
    """The settings of one solution, which hold only while its code runs."""

    __slots__ = ("calls", "own", "shared")  # hides them from the checker, which restores what a call can reach

    def __init__(self, shared: Flags) -> None:
        self.shared = shared
        self.own = shared
        self.calls = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self.own != self.shared:
            apply(self.own)
        try:
            yield
        finally:
            self.own = read()
            if self.own != self.shared:
                apply(self.shared)

    def call(self, function: Callable[[], Any]) -> Any:
        self.calls += 1
        if self.calls > _WATCHED_CALLS and self.own == self.shared:
            return function()
        with self.applied():
            return function()
