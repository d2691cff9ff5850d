"""Annotation ranges that both nsys and the PyTorch profiler record. This module imports nothing heavy."""

import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from kperf.records import dtypes, shapes

P = ParamSpec("P")
T = TypeVar("T")


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.ranges: list[tuple[Any, Any]] = []


_open = _OpenRanges()


@cache
def _nvtx(torch: Any) -> tuple[Any, Any] | None:
    """Returns the NVTX push and pop functions, from PyTorch if it has CUDA, or else from NVIDIA's `nvtx` package."""
    if torch is not None and torch.backends.cuda.is_built():
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    try:
        nvtx = import_module("nvtx")
    except ImportError:
        return None
    return nvtx.push_range, nvtx.pop_range


def compiling() -> bool:
    """Returns whether torch.compile is tracing, in which case a range would cause a graph break."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def push(text: str) -> None:
    torch = sys.modules.get("torch")
    if nvtx := _nvtx(torch):
        range_push, _ = nvtx
        range_push(text)
    recorded = None
    if torch is not None and torch.autograd._profiler_enabled():  # record_function is slow even when it is off
        recorded = torch.autograd.profiler.record_function(text)
        recorded.__enter__()
    _open.ranges.append((nvtx, recorded))


def pop() -> None:
    nvtx, recorded = _open.ranges.pop()
    if recorded is not None:
        recorded.__exit__(None, None, None)
    if nvtx:
        _, range_pop = nvtx
        range_pop()


class Annotation:
    """A context manager and a decorator. One object may be entered again, and from several threads."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __enter__(self) -> None:
        if not compiling():
            push(self.text)

    def __exit__(self, *exception: object) -> None:
        if not compiling():
            pop()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        # contextlib's decorator would not do: torch.compile cannot enter a context manager that was created outside.
        @wraps(function)
        def annotated(*args: P.args, **kwargs: P.kwargs) -> T:
            if compiling():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return annotated


def declaration(label: str, keys: dict[str, Any]) -> str:
    """Returns the text of the range. Dtypes may be PyTorch's, and a key whose value is None is left out."""
    parts = [label.replace("=", "_")]
    for key, value in keys.items():
        if type(value) is int:
            parts.append(f"{key}={value}")
        elif value is not None:
            dtype_name = dtypes.find(str(value)) if key.endswith("dtype") else None
            parts.append(f"{key}={dtype_name or shapes.spell(value)}")
    return " ".join(parts)


def op(label: str, /, **keys: Any) -> Annotation:
    """Declares the work of the kernels that are launched in the block: `op="gemm", M=…`, or `bytes=…` and `flops=…`."""
    if "op" not in keys and "bytes" not in keys:
        raise TypeError("kperf.op needs op= or bytes=; for a plain range use kperf.regime")
    return Annotation("" if compiling() else declaration(label, keys))


def regime(name: str) -> Annotation:
    """Marks one step of a regime, such as `decode`. Inside another regime, it marks a phase."""
    if "=" in name:
        raise ValueError("a regime's name cannot contain `=`, which marks an op's keys")
    return Annotation(name)
