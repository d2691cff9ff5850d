"""Checks that an implementation returns the reference's result and leaves its inputs unchanged."""

import functools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from kperf.gpu.bench.workloads import Implementations

Tensors = list[Any]
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 5e-3, 1: 0.25}  # by the size of a real number in bytes
_BF16_TOLERANCE = 3e-2
# A small bias in every element is worse than the same error in one element, so the overall error counts this much more.
_OVERALL_ERROR_WEIGHT = 3
_MAX_SEARCH_DEPTH = 6  # how many references are followed from a callable to its tensors
_POISON_BYTE = 0xFF  # a NaN in every floating-point type


class Verdict(NamedTuple):
    problem: str | None = None
    error: float | None = None


def seed(number: int) -> None:
    """Seeds the CPU and GPU generators. `torch.manual_seed` would first import the compiler, which takes seconds."""
    torch.default_generator.manual_seed(number)
    torch.cuda.manual_seed_all(number)


def tensors_of(*roots: Any) -> Tensors:
    """Returns the tensors reachable through closures, arguments, containers and attributes, in a fixed order."""
    seen: dict[int, Any] = {}

    def visit(item: Any, depth: int) -> None:
        if id(item) in seen:
            return
        seen[id(item)] = item
        if depth:
            for child in _children(item):
                visit(child, depth - 1)

    for root in roots:
        visit(root, _MAX_SEARCH_DEPTH)
    return [item for item in seen.values() if isinstance(item, torch.Tensor) and item.layout == torch.strided]


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, torch.Tensor | types.ModuleType | type):
        return ()
    if isinstance(item, torch.nn.Module):
        return [*item.parameters(), *item.buffers()]
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.MethodType):
        return (item.__self__,)
    if isinstance(item, types.FunctionType):
        captured = [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
        used_globals = (item.__globals__.get(name) for name in item.__code__.co_names)
        global_tensors = [value for value in used_globals if isinstance(value, torch.Tensor | torch.nn.Module)]
        return (*captured, item.__defaults__, item.__kwdefaults__, *global_tensors)
    return list(getattr(item, "__dict__", {}).values())


def _writable_view(tensor: Any) -> Any:
    """Returns the tensor without the broadcast dimensions that `expand` adds."""
    return tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _is_bitwise_equal(a: Any, b: Any) -> bool:
    """Compares the bits, so that a NaN equals itself."""
    bits = (tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in (a, b))
    return bool(a.shape == b.shape and torch.equal(*bits))


def _tolerance(dtype: Any) -> float:
    if dtype == torch.bfloat16:
        return _BF16_TOLERANCE
    if dtype.is_complex:
        return _TOLERANCES[dtype.itemsize // 2]
    return _TOLERANCES[dtype.itemsize] if dtype.is_floating_point else 0


def _comparison_dtype(dtype: Any) -> Any:
    if dtype.is_complex:
        return torch.complex128
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 8 else torch.float64


def _signature(tensors: Tensors) -> list[tuple[tuple[int, ...], Any]]:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def relative_error(actual: Any, expected: Any) -> float:
    """Returns the larger of the worst element's relative error and the weighted relative error of the whole tensor.

    An element's error is divided by its magnitude plus the RMS magnitude of its row. Without the second term, a sum
    that cancels to nearly zero could never pass.
    """
    dtype = _comparison_dtype(expected.dtype)
    actual = torch.atleast_1d(actual.to(expected.device, dtype))
    expected = torch.atleast_1d(expected.to(dtype))
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = torch.where(is_equal, 0, actual - expected).abs().nan_to_num(math.inf, math.inf)
    if not errors.any():
        return 0
    magnitudes = expected.abs().nan_to_num(0, 0)
    scale = magnitudes.max().clamp(min=1e-30)  # scaling keeps the squares from overflowing
    errors = errors / scale
    magnitudes = magnitudes / scale
    squares = magnitudes.square()
    rms = torch.maximum(squares.mean(-1, keepdim=True), squares.mean()).sqrt()
    worst_error = (errors / (magnitudes + rms)).nan_to_num(0, math.inf).max()
    overall_error = (errors.square().sum() / squares.sum()).sqrt()
    return float(torch.maximum(worst_error, _OVERALL_ERROR_WEIGHT * overall_error))


class Checker:
    """Checks calls, each from the same initial values. The inputs are the tensors that the reference can reach."""

    def __init__(self, calls: Implementations, reference: Callable[[], Any] | None, tolerance: float | None) -> None:
        self.reference = reference
        self.tolerance = tolerance
        self.tensors = tensors_of(*calls.values())
        self.input_ids = {id(tensor) for tensor in tensors_of(reference)}
        ids_by_call = [{id(tensor) for tensor in tensors_of(call)} for call in calls.values()]
        self.shared = [tensor for tensor in self.tensors if all(id(tensor) in ids for ids in ids_by_call)]
        self.initial_values = [tensor.detach().clone() for tensor in self.tensors]
        self.in_place_ids: set[int] = set()  # the inputs that the reference updates, so that others may too
        self.expected: Tensors = []

    def restore(self) -> None:
        for tensor, initial in zip(self.tensors, self.initial_values, strict=True):
            view = _writable_view(tensor)
            view.copy_(initial[tuple(map(slice, view.shape))])

    def run_reference(self) -> bool:
        """Stores the reference's result, and returns whether it differs from the previous one."""
        assert self.reference
        previous = self.expected
        self.expected, _ = self._run(self.reference)
        return len(previous) != len(self.expected) or not all(map(_is_bitwise_equal, previous, self.expected))

    def change_inputs(self, rebuilt: Implementations) -> None:
        """Takes the values of a second build, which keeps the inputs valid and consistent with tensors derived from
        them.
        """
        new_tensors = tensors_of(*rebuilt.values())
        if _signature(new_tensors) == _signature(self.initial_values):
            triples = list(zip(self.tensors, self.initial_values, new_tensors, strict=True))
            has_new_input = any(
                id(tensor) in self.input_ids and tensor is not new and not _is_bitwise_equal(old, new)
                for tensor, old, new in triples
            )
            if has_new_input:
                self.initial_values = [old if tensor is new else new.detach() for tensor, old, new in triples]
                return
        # The build sets its own seed, or its tensors are global. So halve the largest one that all implementations
        # read.
        floats = [
            tensor for tensor in self.shared if tensor.is_floating_point() and id(tensor) not in self.in_place_ids
        ]
        if floats:
            largest = max(floats, key=torch.numel)
            self.initial_values = [
                (old.float() / 2).to(old.dtype) if tensor is largest else old
                for tensor, old in zip(self.tensors, self.initial_values, strict=True)
            ]

    def check(self, call: Callable[[], Any], is_second: bool) -> Verdict:
        """Judges the call. The second check runs it twice, which exposes an output that accumulates across calls."""
        results, changed_ids = self._run(call, 2 if is_second and not self.in_place_ids else 1)
        if changed_ids - self.in_place_ids:
            return Verdict("it overwrites an input")
        if _signature(results) != _signature(self.expected):
            return Verdict(f"it returns {_described(results)}, but the reference returns {_described(self.expected)}")
        errors = [relative_error(actual, expected) for actual, expected in zip(results, self.expected, strict=True)]
        for error, expected in zip(errors, self.expected, strict=True):
            allowed = self._allowed_error(expected.dtype)
            if error > allowed:
                when = "once the inputs have changed, " if is_second else ""
                return Verdict(f"{when}its result is off by {error:.2g}, but the tolerance is {allowed:.2g}", error)
        return Verdict(None, max(errors, default=None))

    def _inputs(self) -> Tensors:
        return [tensor for tensor in self.tensors if id(tensor) in self.input_ids]

    def _allowed_error(self, dtype: Any) -> float:
        """Returns the user's tolerance, or that of the lowest precision among the result and the inputs
        above 8 bits.
        """
        if self.tolerance is not None:
            return self.tolerance
        if not _tolerance(dtype):
            return 0
        input_dtypes = [tensor.dtype for tensor in self._inputs() if tensor.itemsize > 1]
        return max(map(_tolerance, [dtype, *input_dtypes]))

    def _clear_gradients(self) -> None:
        for tensor in self.tensors:
            if tensor.is_leaf and tensor.requires_grad:
                tensor.grad = None

    def _changed_input_ids(self) -> set[int]:
        return {
            id(tensor)
            for tensor, initial in zip(self.tensors, self.initial_values, strict=True)
            if id(tensor) in self.input_ids and not _is_bitwise_equal(tensor, initial)
        }

    def _run(self, call: Callable[[], Any], times: int = 1) -> tuple[Tensors, set[int]]:
        """Returns copies of the call's results, and the ids of the inputs that it changed.

        The results are what the call returns, or else the inputs that the reference updates, or else the gradients.
        """
        self.restore()
        for _ in range(times):
            self._clear_gradients()
            seed(0)
            returned = call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        changed_ids = self._changed_input_ids()
        if call is self.reference:
            self.in_place_ids |= changed_ids
        outputs = [torch.tensor(returned)] if isinstance(returned, int | float) else _tensors_in(returned)
        updated = [tensor for tensor in self.tensors if id(tensor) in self.in_place_ids]
        gradients = [tensor.grad for tensor in self._inputs() if tensor.is_leaf and tensor.grad is not None]
        results = [tensor.detach().clone() for tensor in outputs or updated or gradients]
        self._poison(outputs)
        return results, changed_ids

    def _poison(self, outputs: Tensors) -> None:
        """Overwrites new outputs. Otherwise a call that writes nothing could reuse their freed memory, and pass."""
        known_addresses = {tensor.untyped_storage().data_ptr() for tensor in self.tensors}
        for output in outputs:
            if output.untyped_storage().data_ptr() not in known_addresses:
                output.untyped_storage().fill_(_POISON_BYTE)


def _tensors_in(value: Any) -> Tensors:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _described(tensors: Tensors) -> str:
    texts = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors]
    return ", ".join(texts) or "no tensor"
