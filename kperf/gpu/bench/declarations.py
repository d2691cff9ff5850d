"""Defines `kperf.benchmark`, and loads the workloads that a benchmark file declares."""

import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kperf.errors import KperfError
from kperf.gpu.bench.workloads import Announce, Implementations, Workload
from kperf.records import dtypes, shapes

F = TypeVar("F", bound=Callable[..., Any])
_USUAL_REFERENCES = ("reference", "ref", "torch", "pytorch", "eager", "baseline")
_TORCH_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "c64": "complex64",
    "c128": "complex128",
}


@dataclass
class Declared(Workload):
    """One combination of the parameters of a function with `@kperf.benchmark`."""

    function: Callable[..., Any]
    name: str
    keys: Mapping[str, Any]
    op: str | Callable[..., str] | None
    reference: str | None
    tolerance: float | None = None
    check: Callable[[Any, Any], Any] | None = None

    def parameter_texts(self) -> dict[str, str]:
        return {key: _parameter_text(key, value) for key, value in self.keys.items()}

    def described(self) -> dict[str, str]:
        """Returns the keys that identify this workload in a record."""
        texts = self.parameter_texts()
        name = self.name or shapes.render({key: text for key, text in texts.items() if key != "dtype"})
        record = {"label": self.function.__name__, "workload": name, "shape": self._shape(texts)}
        if "dtype" in texts:
            record["dtype"] = texts["dtype"]
        return record

    def _shape(self, texts: dict[str, str]) -> str:
        if not self.op:
            return shapes.render(texts)
        if callable(self.op):
            shape = self.op(**self.keys)
        elif "=" in self.op:
            shape = self.op.format(**texts)
        else:
            shape = f"{self.op} {shapes.render(texts)}"
        return shape if "=" in shape.split()[0] else f"op={shape}"

    def build(self, announce: Announce, skipped: Collection[str]) -> Implementations:
        """Calls the user's function with the parameters that it accepts, and returns its implementations."""
        import torch  # declaring a benchmark does not need it

        arguments = {
            key: _torch_dtype(torch, value) if key.endswith("dtype") else value for key, value in self.keys.items()
        }
        accepted = inspect.signature(self.function).parameters
        if "device" in accepted:
            arguments.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in accepted.values()):
            arguments = {key: value for key, value in arguments.items() if key in accepted}
        calls = self.function(**arguments)
        if not (isinstance(calls, dict) and calls and all(map(callable, calls.values()))):
            raise KperfError(
                f'{self.function.__name__} must return a dict of callables, such as {{"mine": lambda: f(x)}}'
            )
        return {str(name): call for name, call in calls.items()}

    def reference_among(self, names: list[str]) -> str:
        if self.reference and self.reference not in names:
            raise KperfError(f"the reference {self.reference!r} is not one of {', '.join(names)}")
        return self.reference or next((name for name in _USUAL_REFERENCES if name in names), names[-1])


DECLARED: list[Workload] = []


def benchmark(
    op: str | Callable[..., str] | None = None,
    *,
    workloads: Mapping[str, Mapping[str, Any]] | None = None,
    reference: str | None = None,
    tolerance: float | None = None,
    **axes: Any,
) -> Callable[[F], F]:
    """Marks a function for `kperf bench`. It takes a workload's parameters and returns the implementations by name.

    Every other keyword argument is a parameter, with one value or a list of values. Every named workload is run with
    every combination of them. `check=function` replaces the comparison of returned values: it takes an
    implementation's and the reference's, and returns False or raises AssertionError if the first is wrong.
    """
    check = axes.pop("check") if callable(axes.get("check")) else None

    def declare(function: F) -> F:
        for name, keys in _combinations(workloads or {"": {}}, axes):
            DECLARED.append(Declared(function, name, keys, op, reference, tolerance, check))
        return function

    return declare


def _combinations(
    named: Mapping[str, Mapping[str, Any]], axes: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and the parameters of each workload. A named workload's own values override the axes."""
    for name, fixed in named.items():
        choices = {
            key: values if isinstance(values, list | tuple | range) else [values]
            for key, values in axes.items()
            if key not in fixed
        }
        for combination in itertools.product(*choices.values()):
            chosen = dict(zip(choices, combination, strict=True))
            varied = {
                key: _parameter_text(key, value)
                for key, value in chosen.items()
                if len(choices[key]) > 1 and key != "dtype"
            }
            full_name = f"{name} {shapes.render(varied)}".strip() if name else ""
            yield full_name, {**fixed, **chosen}


def _parameter_text(key: str, value: Any) -> str:
    if key.endswith("dtype"):
        name = str(value).removeprefix("torch.")
        return dtypes.find(name) or name
    if isinstance(value, tuple | list):
        return ("x" if key == "shape" else ",").join(map(str, value))
    return "".join(str(int(value) if isinstance(value, bool) else value).split())


def _torch_dtype(torch: Any, value: Any) -> Any:
    """Returns PyTorch's dtype for a name, or the value unchanged if PyTorch has no such dtype."""
    if not isinstance(value, str):
        return value
    canonical = dtypes.find(value) or ""
    for name in (value, _TORCH_NAMES.get(canonical, canonical)):
        if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
    return value


def load(path: Path) -> list[Workload]:
    sys.path.insert(0, str(path.absolute().parent))
    sys.argv = [str(path)]
    specification = importlib.util.spec_from_file_location("kperf_benchmarks", path)
    if not (specification and specification.loader):
        raise KperfError(f"{path} is not a Python file")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return DECLARED
