"""Follows the data from the inputs on: which elements a mask has fixed, their precision, and what is computed twice."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from kperf.gpu.bench.reference_work import kinds, masks
from kperf.gpu.bench.reference_work.byte_sets import ByteSet
from kperf.gpu.bench.reference_work.masks import Mask, TooLarge
from kperf.gpu.bench.reference_work.probing import MASKED_SCORE
from kperf.gpu.bench.reference_work.steps import Step, Storage, View, views_in
from kperf.records import dtypes

UNKNOWN_MASK = "its masks hide nothing"
_ZERO = "zero"
_MASKED = "masked"  # minus infinity, or as good as that
# What becomes of a fixed element of the first operand, whatever the other operands are.
_CARRIED = {
    **{(name, _ZERO): _ZERO for name in (*kinds.COPIES, "div", "neg", "relu", "native_dropout", "tril", "triu")},
    **{(name, _MASKED): _MASKED for name in (*kinds.COPIES, "add", "sub", "mul", "div")},
    **{(name, _MASKED): _ZERO for name in (*kinds.SOFTMAXES, "exp", "exp2", "relu", "sigmoid")},
    ("native_dropout_backward", _ZERO): _ZERO,
    ("nan_to_num", _ZERO): _ZERO,
}
_NOT_DATA = ("bool", "int16", "int32", "int64", "uint16", "uint32", "uint64")  # these are masks and indices


class _Fixed(NamedTuple):
    kind: str
    where: Mask


def annotate(steps: list[Step]) -> None:
    """Sets `skipped`, `precision` and `computation` in each step."""
    fixed = _FixedElements()
    precisions: dict[Storage, str | None] = {}
    for step in steps:
        fixed.follow(step)
        _follow_precision(step, precisions)
    _number_computations(steps)


def _number_computations(steps: list[Step]) -> None:
    """Gives one number to the steps that apply the same op to the same values, as a recomputation does."""
    numbers: dict[Any, int] = {}
    contents: dict[Storage, Any] = {}

    def identity(value: Any) -> Any:
        if isinstance(value, View):
            return contents.get(value.storage, value.storage), value.layout, value.dtype
        return tuple(map(identity, value)) if isinstance(value, list) else repr(value)

    for step in steps:
        is_unique = "nondeterministic_seeded" in step.tags or step.name == "lift_fresh"
        key = step if is_unique else (step.op, identity(list(step.arguments.values())))
        step.computation = numbers.setdefault(key, len(numbers))
        for position, view in enumerate(views_in(step.results)):
            contents[view.storage] = step.computation, position


def _width(dtype: str) -> float:
    return dtypes.DTYPES[dtype].width


def _follow_precision(step: Step, precisions: dict[Storage, str | None]) -> None:
    """An upcast adds no information, so a result is as precise as the op's largest operand, or its two factors."""
    sized = []
    for name, view in step.operands():
        own = view.dtype if view.dtype in dtypes.DTYPES and view.dtype not in _NOT_DATA else None
        if precision := precisions.get(view.storage, own):
            sized.append((name, view.numel, precision))
    precision = min(sized, key=lambda item: (-item[1], _width(item[2])))[2] if sized else None
    factors = kinds.MATMULS.get(step.name) or ("input", "weight", "query", "key")
    is_product = step.name in kinds.MATMULS or step.name in kinds.CONVOLUTIONS or kinds.is_attention(step)
    if is_product and (types := sorted((dtype for name, _, dtype in sized if name in factors), key=_width)):
        precision = types[-1]
        if _width(types[0]) <= _width("bf16") < _width(precision):  # the narrow factor sets the tolerance
            precision = "fp16" if types[0] == "fp16" else "bf16"
    step.precision = precision
    for view in views_in(step.results):
        is_data = view.dtype in dtypes.DTYPES and view.dtype not in _NOT_DATA
        if precision and is_data:
            precisions[view.storage] = min(precision, view.dtype, key=_width)
        else:  # packed weights are unpacked through wider integers
            precisions[view.storage] = precision if precision in ("uint8", "int8") else None


def _kind_of(value: Any) -> str | None:
    if not isinstance(value, int | float):
        return None
    if value <= MASKED_SCORE:
        return _MASKED
    return _ZERO if value == 0 else None


class _FixedElements:
    def __init__(self) -> None:
        self._sets: dict[Storage, tuple[str, ByteSet]] = {}

    def follow(self, step: Step) -> None:
        fixed = None
        try:
            fixed = self._of_result(step)
        except TooLarge:
            step.assumptions.append(UNKNOWN_MASK)
        for view in views_in(step.results):
            self._sets.pop(view.storage, None)
        if fixed and fixed.where.any():
            where = masks.with_ndim(fixed.where, step.result.ndim)
            self._sets[step.result.storage] = fixed.kind, step.result.bytes(where)

    def _of(self, view: Any) -> _Fixed | None:
        if not isinstance(view, View) or view.storage not in self._sets:
            return None
        kind, where = self._sets[view.storage]
        return _Fixed(kind, where.elements(view.layout))

    def _zeros(self, step: Step, argument: str) -> Mask:
        value = step[argument]
        if not isinstance(value, View):
            return np.asarray(_kind_of(value) == _ZERO)
        if value in step.values:
            return np.asarray(~step.values[value])
        if value.dtype == "bool":
            _note_unknown_mask(step, value)
        fixed = self._of(value)
        return fixed.where if fixed and fixed.kind == _ZERO else masks.nothing(value.ndim)

    def _of_result(self, step: Step) -> _Fixed | None:
        if step.name in kinds.MATMULS:
            step.skipped = {factor: self._zeros(step, factor) for factor in kinds.MATMULS[step.name]}
            if step.name == "baddbmm" and step["beta"] and step["self"] in step.values:
                step.skipped["result"] = ~step.values[step["self"]]
                return _Fixed(_MASKED, step.skipped["result"])
            return None
        rule = getattr(self, f"_after_{step.name.lstrip('_')}", None)
        fixed: _Fixed | None = rule(step) if rule else None
        if fixed and fixed.where.any():
            return fixed
        operands = step.operands()
        with contextlib.suppress(TooLarge):
            first = self._of(operands[0][1]) if operands else None
            if first and (kind := _CARRIED.get((step.name, first.kind))):
                return _Fixed(kind, first.where)
        return None

    def _after_to_copy(self, step: Step) -> _Fixed | None:
        return _Fixed(_ZERO, ~step.values[step["self"]]) if step["self"] in step.values else None

    def _after_mul(self, step: Step) -> _Fixed:
        step.skipped = {"self": self._zeros(step, "other"), "other": self._zeros(step, "self")}
        zeros = masks.either(step.skipped["self"], step.skipped["other"])
        # Where both are zero, one of them must be read to know it.
        step.skipped["other"] = masks.both(step.skipped["other"], ~step.skipped["self"])
        return _Fixed(_ZERO, zeros)

    def _after_add(self, step: Step) -> _Fixed | None:
        for mask, scores in (("other", "self"), ("self", "other")):
            if isinstance(step[mask], View) and not step.values.get(step[mask], np.True_).all():
                step.skipped[scores] = ~step.values[step[mask]]
                return _Fixed(_MASKED, step.skipped[scores])
        return None

    def _after_masked_fill(self, step: Step) -> _Fixed | None:
        if step["mask"] not in step.values:
            _note_unknown_mask(step, step["mask"])
            return None
        step.skipped["self"] = step.values[step["mask"]]
        kind = _kind_of(_scalar(step, "value"))
        if not kind:
            return None
        earlier = self._of(step["self"])
        if earlier and earlier.kind == kind:
            return _Fixed(kind, masks.either(earlier.where, step.skipped["self"]))
        return _Fixed(kind, step.skipped["self"])

    def _after_where(self, step: Step) -> _Fixed | None:
        if step["condition"] not in step.values:
            _note_unknown_mask(step, step["condition"])
            return None
        condition = step.values[step["condition"]]
        step.skipped = {"self": np.asarray(~condition), "other": condition}
        for argument, skipped in step.skipped.items():
            if kind := _kind_of(_scalar(step, argument)):
                return _Fixed(kind, np.asarray(~skipped))
        return None

    def _after_tril(self, step: Step) -> _Fixed:
        rows, columns = step.result.shape[-2:]
        step.skipped["self"] = ~masks.triangle(rows, columns, step["diagonal"])
        return _Fixed(_ZERO, step.skipped["self"])

    def _after_triu(self, step: Step) -> _Fixed:
        rows, columns = step.result.shape[-2:]
        step.skipped["self"] = masks.triangle(rows, columns, step["diagonal"] - 1)
        return _Fixed(_ZERO, step.skipped["self"])

    def _after_diag_embed(self, step: Step) -> _Fixed:
        ndim = step.result.ndim
        size = step.result.shape[step["dim1"]]
        masks.check_size((size, size))
        zeros = masks.with_ndim(~np.eye(size, k=step["offset"], dtype=bool), ndim)
        return _Fixed(_ZERO, np.moveaxis(zeros, (-2, -1), (step["dim1"], step["dim2"])))

    def _after_eye(self, step: Step) -> _Fixed:
        masks.check_size(step.result.shape)
        return _Fixed(_ZERO, ~np.eye(step.result.shape[0], step.result.shape[1], dtype=bool))

    def _after_softmax_backward_data(self, step: Step) -> _Fixed:
        step.skipped["grad_output"] = self._zeros(step, "output")
        return _Fixed(_ZERO, step.skipped["grad_output"])


def _scalar(step: Step, argument: str) -> Any:
    value = step[argument]
    if not isinstance(value, View):
        return value
    return step.values[value].item() if value in step.values and value.numel == 1 else None


def _note_unknown_mask(step: Step, mask: View) -> None:
    """A computed mask of full size, as in `where(x > 0, x, y)`, has needed the data that it hides."""
    if mask.storage.is_input or mask.numel < step.result.numel:
        step.assumptions.append(UNKNOWN_MASK)
