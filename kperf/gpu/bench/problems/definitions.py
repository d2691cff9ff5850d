"""Reads a definition of FlashInfer Trace or SOL-ExecBench, and its workloads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from kperf.errors import InputError, KperfError, suggest
from kperf.gpu.bench.problems.json_fields import convert
from kperf.parsing import files
from kperf.parsing.expr import ARITHMETIC, Expression

_Size = Annotated[int, Meta(ge=0)]
_Bound = Annotated[float, Meta(ge=0)]
_Share = Annotated[float, Meta(gt=0, le=1)]
_DEFAULT_RTOL = 1e-2  # in both projects


@dataclass
class Axis:
    type: Literal["const", "var", "expr"]
    value: _Size | None = None
    expression: str | None = None


@dataclass
class TensorSpec:
    shape: list[str | int] | None  # None for a Python scalar
    dtype: str
    description: str | None = None


@dataclass
class Definition:
    name: Annotated[str, Meta(min_length=1)]
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str  # Python source with a function `run`
    custom_inputs_entrypoint: str | None = None


@dataclass
class InputSource:
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str | None = None
    tensor_key: str | None = None


@dataclass
class Tolerance:
    """The formats' default `max_atol` is not assumed: it would let zeros pass for a softmax over a long row."""

    max_rtol: _Bound = _DEFAULT_RTOL
    max_atol: _Bound = 0.0
    required_matched_ratio: _Share = 1.0
    max_error_cap: _Bound | None = None


@dataclass
class WorkloadSpec:
    axes: dict[str, _Size]
    inputs: dict[str, InputSource] = field(default_factory=dict)
    uuid: str = ""
    tolerance: Tolerance | None = None


class Case(NamedTuple):
    """One line of the workloads file, with the size of every axis and the shape of every tensor."""

    spec: WorkloadSpec
    line: int
    sizes: dict[str, int]
    shapes: dict[str, tuple[int, ...]]


def read_definition(path: Path) -> Definition:
    definition = convert(files.read_json(path), Definition, "definition", path)
    for name, axis in definition.axes.items():
        needed = {"const": "value", "expr": "expression"}.get(axis.type)
        if needed and getattr(axis, needed) is None:
            raise InputError.at(path, None, f"the {axis.type} axis {name!r} has no {needed!r}; add it")
    for name, tensor in (definition.inputs | definition.outputs).items():
        for dimension in tensor.shape or ():
            if str(dimension).isidentifier() and dimension not in definition.axes:
                hint = suggest(str(dimension), definition.axes)
                raise InputError.at(path, None, f"the shape of {name!r} has {dimension!r}{hint}; add it to the axes")
    return definition


def read_cases(path: Path, definition: Definition) -> list[Case]:
    cases = []
    for line, text in enumerate(files.read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        document = files.read_json(path, text, line)
        if isinstance(document, dict) and "workload" in document:  # FlashInfer wraps a workload in a trace
            if document.get("definition", definition.name) != definition.name:
                problem = f"is a workload of {document['definition']!r}, not of {definition.name!r}; remove that line"
                raise InputError.at(path, line, problem)
            document = document["workload"]
        spec = convert(document, WorkloadSpec, "workload", path, line)
        try:
            _check_inputs(spec, definition)
            cases.append(_case(spec, line, definition))
        except KperfError as error:
            raise InputError.at(path, line, str(error)) from error
    if not cases:
        raise InputError.at(path, None, "has no workloads; write one JSON object on each line")
    return cases


def _check_inputs(spec: WorkloadSpec, definition: Definition) -> None:
    for name, source in spec.inputs.items():
        if name not in definition.inputs:
            raise KperfError(f"the definition has no input {name!r}{suggest(name, definition.inputs)}; remove it")
        for needed in {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(source.type, []):
            if getattr(source, needed) is None:
                raise KperfError(f"the {source.type} input {name!r} has no {needed!r}; add it")
        if source.type == "custom" and not definition.custom_inputs_entrypoint:
            raise KperfError(f"the input {name!r} is custom; give the definition a custom_inputs_entrypoint")


def _case(spec: WorkloadSpec, line: int, definition: Definition) -> Case:
    for name in spec.axes:
        if name not in definition.axes:
            raise KperfError(f"the definition has no axis {name!r}{suggest(name, definition.axes)}; remove it")

    def evaluate(text: str, waiting: tuple[str, ...] = ()) -> int:
        size: Any = Expression(text, ARITHMETIC).evaluate(lambda name: size_of(name, waiting), ARITHMETIC)
        if not files.is_number(size) or size < 0 or size != int(size):
            raise KperfError(f"{text!r} is {size!r}, which is not a size; correct the axes")
        return int(size)

    def size_of(name: str, waiting: tuple[str, ...] = ()) -> int:
        """`waiting` has the axes whose expressions led here."""
        axis = definition.axes.get(name)
        if name in waiting:
            raise KperfError(f"the axis {name!r} depends on itself; correct its expression")
        if axis and axis.type == "expr":
            return evaluate(str(axis.expression), (*waiting, name))
        size = axis.value if axis and axis.type == "const" else spec.axes.get(name)
        if size is None:
            raise KperfError(f"the axis {name!r} has no size; add it to the workload's axes")
        if spec.axes.get(name, size) != size:
            raise KperfError(f"the axis {name!r} is {size} in the definition; remove it from the workload")
        return size

    shapes = {
        name: tuple(evaluate(str(dimension)) for dimension in tensor.shape or ())
        for name, tensor in (definition.inputs | definition.outputs).items()
    }
    return Case(spec, line, {name: size_of(name) for name in definition.axes}, shapes)
