"""Finds how far rounding alone can move the reference's result, by running it with noise on every op's operands.

This tells a sum that cancels, a value on a rounding boundary and a tie in top-k from a wrong result.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kperf.gpu.bench.checking import errors
from kperf.gpu.bench.checking.tensors import Tensor
from kperf.gpu.bench.dispatch import OpMode

_GEMMS = ("mm", "addmm", "bmm", "baddbmm", "_addmm_activation")
_CUDNN_OPS = ("convolution", "convolution_backward", "cudnn_convolution", "_cudnn_rnn")
_SELECTIONS = ("topk", "sort", "argsort", "max", "min", "argmax", "argmin", "kthvalue", "median")
_EXACT_OPS = ("_to_copy", "clone", "_unsafe_view", "_local_scalar_dense", "eq", "ne", "isnan", "isinf", "cat", "stack")


class Selection(NamedTuple):
    """An op that returns positions along one dimension of its operand."""

    operand: Tensor
    dim: int
    indices: Tensor  # with as many dimensions as the operand


class Observer(OpMode):
    """Records the selections of a call, and the tolerance of the lowest precision in which it multiplies matrices."""

    def __init__(self) -> None:
        super().__init__()
        self.selections: list[Selection] = []
        self.tolerance = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in (*_GEMMS, *_CUDNN_OPS) or "attention" in name:
            operand = args[0]
            is_tf32 = operand.is_cuda and operand.dtype == torch.float32 and _allows_tf32(name)
            self.tolerance = max(
                self.tolerance, errors.TF32_TOLERANCE if is_tf32 else errors.tolerance_of(operand.dtype)
            )
        elif name in _SELECTIONS and (isinstance(result, tuple) or name.startswith("arg")):
            arguments = {argument.name: argument.default_value for argument in op._schema.arguments}
            arguments |= dict(zip(arguments, args, strict=False)) | (kwargs or {})
            self._add_selection(args[0], arguments["dim"], tree_leaves(result)[-1])
        return result

    def _add_selection(self, operand: Tensor, dim: int | None, indices: Tensor) -> None:
        if dim is None or not operand.ndim:
            operand, dim, indices = operand.flatten(), 0, indices.flatten()
        elif indices.ndim < operand.ndim:
            indices = indices.unsqueeze(dim)
        self.selections.append(Selection(operand.clone(), dim % operand.ndim, indices.clone()))


def _allows_tf32(op_name: str) -> bool:
    with suppress(RuntimeError):  # PyTorch refuses to answer once its newer flags have asked for TF32
        if op_name in _CUDNN_OPS:
            return bool(torch.backends.cudnn.allow_tf32)
        return op_name in _GEMMS and bool(torch.backends.cuda.matmul.allow_tf32)
    return True


class Noise(OpMode):
    """Multiplies each floating-point element that an op reads by 1 plus normal noise.

    Two runs with one seed and opposite amounts move a value to both sides of a boundary that it is near.
    """

    def __init__(self, amount: float, seed: int) -> None:
        super().__init__()
        self.amount = amount
        self.seed = seed
        self.generators: dict[Any, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = op._schema
        returns_alias = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        name = op.overloadpacket.__name__
        if not (returns_alias or name in _EXACT_OPS or "_like" in name or name.startswith("new_")):
            # A custom op may write to an argument without saying so, and that must not be a copy.
            is_known = op.namespace == "aten" and "batch_norm" not in name
            args = [
                tree_map_only(torch.Tensor, self._noisy, value)
                if not argument.alias_info and (is_known or argument is schema.arguments[0])
                else value
                for argument, value in zip(schema.arguments, args, strict=False)
            ]
        return op(*args, **(kwargs or {}))

    def _noisy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.layout != torch.strided:
            return tensor
        if tensor.device not in self.generators:
            self.generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self.seed)
        noise = torch.empty_like(tensor).normal_(0, abs(self.amount), generator=self.generators[tensor.device])
        finite = tensor.nan_to_num(0, 0, 0)
        return torch.addcmul(tensor, finite, noise, value=1 if self.amount > 0 else -1, out=noise)


def are_ties(actual: Tensor, expected: Tensor, selections: list[Selection], tolerance: float) -> bool | None:
    """Returns whether other indices select the same values as the reference's, or None if these are not indices."""
    for operand, dim, indices in selections:
        count, remainder = divmod(expected.numel() * indices.shape[dim], indices.numel())
        if remainder or not 0 < count <= indices.shape[dim]:
            continue
        wanted = indices.narrow(dim, 0, count)  # a top-k may be the start of a sort
        if not torch.equal(wanted.flatten(), expected.to(wanted).flatten()):
            continue
        chosen = actual.to(wanted).reshape(wanted.shape)
        in_order = chosen.sort(dim).values
        if chosen.min() < 0 or chosen.max() >= operand.shape[dim] or (in_order.diff(dim=dim) == 0).any():
            return False
        values = operand.gather(dim, wanted)
        differences = errors.distance(operand.gather(dim, chosen), values)
        return bool((differences <= tolerance * errors.widened(values).abs().nan_to_num(0, 0)).all())
    return None
