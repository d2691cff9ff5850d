"""Detects frozen weights that are cast, transposed or concatenated again in every step."""

import math
import re
from collections.abc import Iterator
from functools import cache

from kperf.advice import constants
from kperf.advice.ops import Shape, parse_arguments, shape_of, shapes_of
from kperf.advice.proposal import Proposal, shortened, without_launches
from kperf.advice.step import AnalysedStep, Call, launches_of
from kperf.records import HIGH, families
from kperf.replay.edits import Edit, together

_WEIGHT_ARGUMENT = {"linear": 1, "conv": 1, "matmul": 1, "mm": 1, "addmm": 2}
_MAX_DISTANCE = 4  # in calls, from a copy to the GEMM that uses it


def _operand_shapes(call: Call) -> tuple[Shape, Shape] | None:
    """Returns the shapes of the weight and the input of a GEMM or convolution."""
    for text in reversed(call.enclosing):
        match = re.match(r"aten::(linear|conv|matmul|mm|addmm)(?!\w*backward)", text.name)
        if not match:
            continue
        shapes = shapes_of(text)
        position = _WEIGHT_ARGUMENT[match[1]]
        if len(shapes) > position:
            is_weight = len(shapes[position]) == 2 or match[1] == "conv"
            return (shapes[position], shapes[position - 1]) if is_weight else None
    return None


def _output_shape(copy: Call) -> Shape:
    first_argument = copy.dims[0] if copy.dims else None
    if copy.row.label != "aten::cat":
        return shape_of(first_argument)
    parts = list(filter(None, map(shape_of, first_argument))) if isinstance(first_argument, list) else []
    return (sum(shape[0] for shape in parts), *parts[0][1:]) if parts else ()


def _sorted_sizes(shape: Shape) -> Shape:
    """Returns a key that is equal for a shape and its transposes."""
    return tuple(sorted(size for size in shape if size > 1))


def _changing_shapes(step: AnalysedStep) -> set[Shape]:
    """Returns the sorted sizes of trained parameters and of activations, since `keys.T` can look like a weight."""
    shapes = [shape for text in step.sample.texts if "AccumulateGrad" in text.name for shape in shapes_of(text)]
    for call in step.calls:
        if call.family in families.MATRIX:
            if not call.is_backward:
                shapes.append((call.row.number("M"), call.row.number("N")))
        elif call.family not in (families.COPY, families.INDEXING):
            shapes.extend(map(shape_of, call.dims))
    return set(map(_sorted_sizes, shapes))


def _is_copy_of(copy: Call, shape: Shape) -> bool:
    output = _output_shape(copy)
    return len(output) == len(shape) and _sorted_sizes(output) == _sorted_sizes(shape)


def _find_copies(step: AnalysedStep) -> tuple[list[Call], list[Call]]:
    """Returns the copies of frozen weights, and the casts of the inputs that those weights are multiplied with."""
    calls = [call for call in step.calls if not call.is_backward and call.row.kind != "memset"]
    changing_shapes = cache(lambda: _changing_shapes(step))  # most steps never need them
    weight_copies: list[Call] = []
    input_casts: list[Call] = []
    for index, call in enumerate(calls):
        if call.family not in (families.GEMM, families.CONVOLUTION) or not (operands := _operand_shapes(call)):
            continue
        weight_shape, input_shape = operands
        preceding = calls[max(index - _MAX_DISTANCE, 0) : index]
        copies = [copy for copy in preceding if copy.family == families.COPY and step.is_unexplained(copy)]
        weight_copy = next((copy for copy in reversed(copies) if _is_copy_of(copy, weight_shape)), None)
        if weight_copy is None or weight_shape == input_shape or _sorted_sizes(weight_shape) in changing_shapes():
            continue
        if not any(weight_copy is earlier for earlier in weight_copies[-_MAX_DISTANCE:]):
            weight_copies.append(weight_copy)
            input_casts += [
                copy
                for copy in copies[-2:]
                if _output_shape(copy) == input_shape and copy.inside(r"aten::(linear|conv)")
            ]
    return weight_copies, input_casts


def _is_cast(copy: Call) -> bool:
    if copy.row.label == "aten::cat" or not copy.enclosing:
        return False
    target_and_source = parse_arguments(copy.enclosing[0].types)[:2]
    return len(set(map(str, target_and_source))) > 1


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    weight_copies, input_casts = _find_copies(step)
    if not weight_copies or not step.is_steady:
        return
    small_ops = step.of_family(families.ELEMENTWISE, families.NORM) if input_casts else []
    fp32_small_ops = [call for call in small_ops if "fp32" in call.row.shape]

    def edit(scenario: int) -> Edit:
        # A model that is entirely in 16 bits does not cast the inputs either, and its norms move fewer bytes.
        fewer_casts = shortened(input_casts, lambda call: call.time_us * constants.LEFT_OF_INPUT_CASTS[scenario])
        halved_ops = shortened(fp32_small_ops if scenario == HIGH else [], lambda call: call.time_us / 2)
        return together([without_launches(step, launches_of(weight_copies)), fewer_casts, halved_ops])

    figures = {"is_cast": _is_cast(weight_copies[0])}
    amounts = {"values": sum(math.prod(_output_shape(call)) for call in weight_copies)}
    yield Proposal("cast-weights-once", edit, weight_copies, amounts=amounts, figures=figures, explains=())
