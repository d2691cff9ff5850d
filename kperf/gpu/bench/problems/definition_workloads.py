"""Runs the workloads of a FlashInfer Trace or SOL-ExecBench definition."""

import importlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kperf.errors import InputError, KperfError
from kperf.gpu.bench.problems import definitions, importing, random_inputs
from kperf.gpu.bench.problems.catalog import Problem
from kperf.gpu.bench.problems.definitions import Case, InputSource, Tolerance
from kperf.gpu.bench.problems.loaded import LoadedProblem, ProblemWorkload, device, shape_text
from kperf.gpu.bench.problems.solutions import BuildSpec, Source
from kperf.gpu.bench.workloads import Announce, Implementations, Workload
from kperf.records import dtypes

_RANDOM = InputSource("random")


class _Function(NamedTuple):
    run: Callable[..., Any]
    takes_outputs: bool  # destination-passing style


class _Functions(LoadedProblem):
    module: Any = None  # the reference's

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.definition = definitions.read_definition(Path(problem.path))
        self.fixed_inputs: dict[int, dict[str, Any]] = {}  # of the present workload only, by its line

    def load_reference(self) -> _Function:
        spec = BuildSpec("reference.py::run", destination_passing_style=None)
        source = Source(Path(self.problem.path), "", spec, {"reference.py": self.definition.reference}, {})
        self.module = importing.module_of(source)
        return self._function(self.module, source)

    def load_solution(self, source: Source) -> _Function:
        return self._function(importing.module_of(source), source)

    def _function(self, module: Any, source: Source) -> _Function:
        file_name, _, name = source.spec.entry_point.partition("::")
        run = importing.member(module, name, file_name)
        if source.spec.destination_passing_style is not None:
            return _Function(run, source.spec.destination_passing_style)
        if not file_name.endswith(".py"):
            return _Function(run, bool(re.search(rf"\bvoid\s+{name}\s*\(", "\n".join(source.code.values()))))
        try:
            inspect.signature(run).bind(*self.definition.inputs)
        except TypeError:
            return _Function(run, takes_outputs=True)
        return _Function(run, takes_outputs=False)

    def release(self) -> None:
        super().release()
        self.module = None
        self.fixed_inputs = {}


class DefinitionWorkload(ProblemWorkload):
    def __init__(self, functions: _Functions, case: Case, name: str) -> None:
        self.functions = functions
        self.definition = functions.definition
        self.case = case
        self.name = name
        tolerance = case.spec.tolerance or Tolerance()
        self.tolerance = tolerance.max_rtol
        self.absolute_tolerance = tolerance.max_atol
        # The checker has no cap on the elements that may miss the tolerance, so with a cap none may.
        self.matched_share = tolerance.required_matched_ratio if tolerance.max_error_cap is None else 1.0

    def parameter_texts(self) -> dict[str, str]:
        return {name: str(size) for name, size in self.case.sizes.items()} | {"uuid": self.case.spec.uuid}

    def described(self) -> dict[str, str]:
        keys: dict[str, Any] = dict(self.case.sizes)
        if " case=" in f" {self.name}":
            keys["case"] = self.name.rpartition("=")[2]
        record = {"label": self.functions.problem.name, "workload": self.name, "shape": shape_text(keys or {"case": 1})}
        tensor_dtypes = [spec.dtype for spec in self.definition.inputs.values() if spec.shape is not None]
        if dtype := next((name for name in tensor_dtypes if "float" in name), None):
            record["dtype"] = dtypes.find(dtype) or dtype
        return record

    def build(self, announce: Announce, skipped: Collection[str]) -> Implementations:
        functions = self.functions.implementations(announce, skipped)
        inputs = self._inputs()
        output_names = tuple(self.definition.outputs)
        return {
            name: self.functions.with_own_flags(
                name,
                _into_buffers(function.run, inputs, self._output_buffers())
                if function.takes_outputs
                else _returning(function.run, inputs, output_names),
            )
            for name, function in functions.items()
        }

    def _output_buffers(self) -> list[Any]:
        return [
            torch.zeros(self.case.shapes[name], dtype=random_inputs.torch_dtype(spec.dtype), device=device())
            for name, spec in self.definition.outputs.items()
        ]

    def _inputs(self) -> list[Any]:
        sources = {name: self.case.spec.inputs.get(name, _RANDOM) for name in self.definition.inputs}
        custom = self._custom_inputs(sources)
        inputs = []
        for name, spec in self.definition.inputs.items():
            source = sources[name]
            if source.type == "scalar":
                value: Any = source.value
            elif source.type == "custom":
                value = custom[name].to(device()) if isinstance(custom[name], torch.Tensor) else custom[name]
            elif source.type == "safetensors":
                value = self._stored_tensor(name, source).clone()
            else:
                value = random_inputs.draw(name, spec, self.case.shapes[name], device())
            is_scalar = spec.shape is None and isinstance(value, torch.Tensor) and source.type != "custom"
            inputs.append(self._fixed_scalar(name, value) if is_scalar else value)
        return inputs

    def _fixed_scalar(self, name: str, drawn: Any) -> Any:
        """A Python scalar keeps its first value, since the checker cannot copy a new one into a call."""
        return self._kept().setdefault(f"scalar {name}", drawn.item())

    def _kept(self) -> dict[str, Any]:
        if self.case.line not in self.functions.fixed_inputs:
            self.functions.fixed_inputs = {self.case.line: {}}
        return self.functions.fixed_inputs[self.case.line]

    def _custom_inputs(self, sources: Mapping[str, InputSource]) -> Mapping[str, Any]:
        wanted = [name for name, source in sources.items() if source.type == "custom"]
        if not wanted:
            return {}
        entry_point = str(self.definition.custom_inputs_entrypoint)
        scalars = {name: source.value for name, source in sources.items() if source.type == "scalar"}
        generate = importing.member(self.functions.module, entry_point, "the definition's reference")
        generated: Mapping[str, Any] = generate(self.case.sizes | scalars, device())
        if missing := [name for name in wanted if name not in generated]:
            raise KperfError(f"{entry_point} returns no {', '.join(missing)}; return a dict with every custom input")
        return generated

    def _stored_tensor(self, name: str, source: InputSource) -> Any:
        if name not in self._kept():
            workloads_path = Path(str(self.functions.problem.workloads_path))
            try:
                self._kept()[name] = self._read_tensor(name, source, workloads_path).to(device())
            except KperfError as error:
                raise InputError.at(workloads_path, self.case.line, str(error)) from error
        return self._kept()[name]

    def _read_tensor(self, name: str, source: InputSource, workloads_path: Path) -> Any:
        try:
            safetensors = importlib.import_module("safetensors")
        except ImportError as error:
            raise KperfError("this workload needs safetensors: pip install safetensors") from error
        path = _locate(Path(str(source.path)), workloads_path)
        try:
            with safetensors.safe_open(path, framework="pt") as stored:
                tensor = stored.get_tensor(source.tensor_key)
        except safetensors.SafetensorError as error:
            raise KperfError(f"cannot read {source.tensor_key!r} from {path}: {error}") from error
        expected = self.case.shapes[name], random_inputs.torch_dtype(self.definition.inputs[name].dtype)
        if (tuple(tensor.shape), tensor.dtype) != expected:
            found = f"{list(tensor.shape)} {tensor.dtype}"
            raise KperfError(f"{name!r} must be {list(expected[0])} {expected[1]}, but {path} has {found}")
        return tensor


def _locate(stated: Path, workloads_path: Path) -> Path:
    """A path is relative to the root of its data set, which is some folder above the workloads."""
    roots = (*workloads_path.absolute().parents, Path.cwd())
    tails = (Path(*stated.parts[start:]) for start in range(len(stated.parts)))
    found = next((root / tail for tail in tails for root in roots if (root / tail).is_file()), None)
    if not found:
        raise KperfError(f"{stated} is in no folder above this file; download it there")
    return found


def _into_buffers(run: Callable[..., Any], inputs: list[Any], outputs: list[Any]) -> Callable[[], Any]:
    def call() -> Any:
        with torch.no_grad():
            run(*inputs, *outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def _returning(run: Callable[..., Any], inputs: list[Any], output_names: tuple[str, ...]) -> Callable[[], Any]:
    """Outputs may come as a dict, a tuple or a list. The call returns them as `_into_buffers` does."""

    def call() -> Any:
        with torch.no_grad():
            result = run(*inputs)
        if isinstance(result, dict) and all(name in result for name in output_names):
            result = [result[name] for name in output_names]
        if isinstance(result, list | tuple):
            return result[0] if len(result) == 1 else tuple(result)
        return result

    return call


def workloads(problem: Problem) -> list[Workload]:
    """A workload is named by its variable axes. Those with the same sizes are numbered."""
    functions = _Functions(problem)
    cases = definitions.read_cases(Path(str(problem.workloads_path)), functions.definition)
    variable = [name for name, axis in functions.definition.axes.items() if axis.type == "var"]
    names = [shape_text({name: case.sizes[name] for name in variable}) for case in cases]
    uses = Counter(names)
    seen: Counter[str] = Counter()
    found: list[Workload] = []
    for case, name in zip(cases, names, strict=True):
        seen[name] += 1
        is_distinct = name and uses[name] == 1
        found.append(DefinitionWorkload(functions, case, name if is_distinct else f"{name} case={seen[name]}".strip()))
    return found
