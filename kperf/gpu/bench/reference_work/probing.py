"""Copies the few values that decide an op's work to the host: indices, masks and the zeros of a triangular input."""

from typing import Any

import torch
from numpy.typing import NDArray

from kperf.gpu.bench.reference_work import kinds, masks
from kperf.gpu.bench.reference_work.steps import Step, View

MASKED_SCORE = -1e4  # softmax gives exactly 0 for a score that is lowered by this much
_LOWEST_BIAS = -1e3  # a tensor with values between this and `MASKED_SCORE` holds data, and is no mask
_MAX_INDICES = 1 << 23
_INDEX_ARGUMENTS = ("index", "indices", "target", "mask")
_INDEXED = kinds.GATHERS | kinds.SCATTERS | kinds.LOSSES_OF_ONE_CLASS
_MASKED = ("masked_fill", "where", "masked_select", "mul", "_to_copy")
_MIN_TRIANGLE = 8  # a smaller matrix may be triangular by chance


def has_values(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta and tensor.numel() > 0


def is_constant(tensor: Any) -> bool:
    if not (has_values(tensor) and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 1):
        return False
    return bool(tensor.amin() == tensor.amax())


class Prober:
    """Fills in `Step.values`.

    An integer or boolean tensor gives its values. A floating-point tensor gives a mask that is true where it has an
    effect: where an additive mask hides nothing, or where a factor is not zero.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, View, int], NDArray[Any] | None] = {}  # one mask often serves every layer

    def probe(self, step: Step, argument: str, view: View, tensor: Any) -> None:
        reader = _reader(step, argument, view, tensor)
        if reader is None or not has_values(tensor):
            return
        key = (reader, view, view.storage.writes)
        if key not in self._known:
            stored = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            self._known[key] = reader(stored) if stored.numel() <= masks.MAX_ELEMENTS else None
        if (values := self._known[key]) is not None:
            step.values[view] = values


def _reader(step: Step, argument: str, view: View, tensor: Any) -> Any:
    if step.name in _INDEXED and argument in _INDEX_ARGUMENTS:
        return _indices
    if view.dtype == "bool":
        return _flags if step.name in _MASKED or kinds.is_attention(step) else None
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    if step.name == "where" and view.numel == 1:
        return _scalar
    if step.name == "masked_fill" and argument == "value":
        return _scalar
    is_bias = argument in ("attn_bias", "attn_mask") or (step.name, argument) == ("baddbmm", "self")
    if is_bias or (step.name == "add" and view.ndim > 1):
        return _unmasked_scores
    if _is_weight_of_rows(step, view):
        return _nonzero
    is_factor = step.name == "mul" or argument in kinds.MATMULS.get(step.name, ())
    if is_factor and view.storage.is_input and view.ndim > 1 and min(view.shape[-2:]) >= _MIN_TRIANGLE:
        return _triangle
    return None


def _is_weight_of_rows(step: Step, view: View) -> bool:
    """Returns whether each of its elements scales many others, as the routing weights of a dense MoE layer do."""
    is_smaller = any(view.numel < other.numel for _, other in step.operands())
    return is_smaller and (step.name == "mul" or (step.name == "bmm" and 1 in view.shape[-2:]))


def _on_host(tensor: Any) -> NDArray[Any]:
    values: NDArray[Any] = tensor.to("cpu", copy=True).numpy()
    return values


def _indices(tensor: Any) -> NDArray[Any] | None:
    return _on_host(tensor) if tensor.numel() <= _MAX_INDICES else None


def _scalar(tensor: Any) -> NDArray[Any]:
    return _on_host(tensor.float())


def _flags(tensor: Any) -> NDArray[Any]:
    return masks.compact(_on_host(tensor))


def _unmasked_scores(tensor: Any) -> NDArray[Any]:
    if tensor.amin() <= MASKED_SCORE:
        is_unmasked = tensor > MASKED_SCORE
        if torch.equal(is_unmasked, tensor > _LOWEST_BIAS):
            return _flags(is_unmasked)
    return masks.everything(tensor.ndim)


def _nonzero(tensor: Any) -> NDArray[Any]:
    return masks.everything(tensor.ndim) if tensor.all() else _flags(tensor != 0)


def _triangle(tensor: Any) -> NDArray[Any] | None:
    """Returns the half that holds the values of a triangular matrix. Other zeros are taken to be there by chance."""
    rows, columns = tensor.shape[-2:]
    is_lower = not tensor[..., 0, 1:].any()
    is_upper = not tensor[..., 1:, 0].any()
    if is_lower == is_upper:
        return None
    nonzero = tensor != 0
    if (nonzero.triu(1) if is_lower else nonzero.tril(-1)).any():
        return None
    half = masks.triangle(rows, columns, 0) if is_lower else ~masks.triangle(rows, columns, -1)
    return masks.with_ndim(half, tensor.ndim)
