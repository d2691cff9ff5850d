"""Runs a KernelBench problem: `Model`, `get_inputs` and `get_init_inputs`, with `ModelNew` in each solution."""

import ast
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kperf.errors import KperfError
from kperf.gpu.bench.problems import importing, solutions
from kperf.gpu.bench.problems.catalog import Problem
from kperf.gpu.bench.problems.loaded import LoadedProblem, ProblemWorkload, device, seeded_for_weights, shape_text
from kperf.gpu.bench.workloads import Announce, Implementations
from kperf.parsing import files
from kperf.parsing.expr import ARITHMETIC, Expression

_RTOL = 1e-4  # KernelBench's for fp32. Its atol is left out, since zeros would pass for a softmax over a long row.
_WORKLOAD = "default"  # a problem has only one


class _Models(LoadedProblem):
    module: Any = None

    def load_reference(self) -> Any:
        path = Path(self.problem.path)
        self.module = importing.module_of(solutions.read(path))
        return self._construct(importing.member(self.module, "Model", path.name))

    def load_solution(self, source: solutions.Source) -> Any:
        if source.path.suffix != ".py":
            raise KperfError("a solution of a KernelBench problem is a Python file that defines ModelNew")
        # KernelBench runs a solution in the problem's namespace, so some solutions use its imports and sizes.
        inherited = {name: value for name, value in vars(self.module).items() if name != "ModelNew"}
        module = importing.module_of(source, inherited)
        return self._construct(importing.member(module, "ModelNew", source.path.name))

    def _construct(self, model_class: Any) -> Any:
        """Weights are drawn on the CPU, as KernelBench draws them.

        Under `torch.device("cuda")`, `torch.Tensor(n, k)` would stay on the CPU and get other values than `nn.Linear`.
        """
        with seeded_for_weights():
            arguments = _on_device(getattr(self.module, "get_init_inputs", list)())
        with seeded_for_weights():
            return model_class(*arguments).to(device())

    def inputs(self) -> list[Any]:
        # Drawing gigabytes on the CPU takes seconds. Only code that needs the CPU, such as NumPy's, is run there.
        with suppress(TypeError), device():
            return _on_device(self.module.get_inputs())
        return _on_device(self.module.get_inputs())

    def release(self) -> None:
        super().release()
        self.module = None


def _on_device(values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise KperfError(f"get_inputs and get_init_inputs must return a list, not a {type(values).__name__}")
    return [value.to(device()) if isinstance(value, torch.Tensor) else value for value in values]


def _forward(model: Any, inputs: list[Any]) -> Callable[[], Any]:
    """The model stays in training mode, as in KernelBench."""

    def call() -> Any:
        with torch.no_grad():
            return model(*inputs)

    return call


class KernelBenchWorkload(ProblemWorkload):
    name = _WORKLOAD
    tolerance = _RTOL

    def __init__(self, problem: Problem) -> None:
        self.models = _Models(problem)
        self.constants = _constants(Path(problem.path))

    def parameter_texts(self) -> dict[str, str]:
        return {}

    def described(self) -> dict[str, str]:
        shape = shape_text(self.constants or {"inputs": "fixed"})
        return {"label": self.models.problem.name, "workload": self.name, "shape": shape}

    def build(self, announce: Announce, skipped: Collection[str]) -> Implementations:
        models = self.models.implementations(announce, skipped)
        inputs = self.models.inputs()
        return {name: self.models.with_own_flags(name, _forward(model, inputs)) for name, model in models.items()}


def _constants(path: Path) -> dict[str, Any]:
    """Returns the sizes that the file assigns at its top level, without running it."""
    constants: dict[str, Any] = {}

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return [value_of(element) for element in node.elts]
        value = Expression(ast.unparse(node), ARITHMETIC).evaluate(constants.__getitem__, ARITHMETIC)
        if not isinstance(value, int | float | list):
            raise KperfError("not a size")
        return value

    def assign(target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            constants[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, list):
            for element, part in zip(target.elts, value, strict=False):
                assign(element, part)

    with suppress(SyntaxError, ValueError, KperfError):  # loading the problem reports these
        for statement in ast.parse(files.read_text(path)).body:
            if isinstance(statement, ast.Assign):
                with suppress(KperfError):
                    for target in statement.targets:
                        assign(target, value_of(statement.value))
    return constants
