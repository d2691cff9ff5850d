"""Small operations on tensors of any dtype and layout."""

from typing import Any

import torch

Tensor = Any
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_POISON = -1  # all bits set, which is a NaN in every floating-point type


def as_tensor(value: Any) -> Tensor | None:
    """Returns a dense tensor, or one that shares the memory of a NumPy or CuPy array. Anything else gives None."""
    if isinstance(value, torch.Tensor):
        return value if value.layout == torch.strided and not value.is_nested and not value.is_meta else None
    kind = type(value)
    if not (hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__array_interface__")):
        return None
    try:
        return torch.as_tensor(value, device="cuda" if hasattr(kind, "__cuda_array_interface__") else "cpu")
    except (TypeError, ValueError, RuntimeError):  # strings, objects or negative strides
        return None


def plain(tensor: Tensor) -> Tensor:
    """Returns an alias outside autograd. A write through it does not invalidate a saved backward graph."""
    return tensor.data


def bits(tensor: Tensor) -> Tensor:
    """Returns a view as integers, in which a NaN equals itself."""
    real = torch.view_as_real(plain(tensor).resolve_conj()) if tensor.is_complex() else plain(tensor)
    return real.resolve_neg().view(_INTEGERS_BY_SIZE[real.itemsize])


def is_identical(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return bool(is_alike and torch.equal(bits(a), bits(b)))


def is_constant(tensor: Tensor) -> bool:
    """Returns whether all elements are the same, as after `zeros`."""
    elements = bits(tensor).flatten()
    return bool((elements == elements[:1]).all())


def write(target: Tensor, values: Tensor) -> None:
    """Copies the values into the target, which may have dimensions that `expand` added."""
    index = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    with torch.inference_mode():  # the target may have been made in this mode
        plain(target)[index].copy_(values[index])


def poisoned_like(tensor: Tensor) -> Tensor:
    poisoned = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    poison_storage(poisoned)
    return poisoned


def poison_storage(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    torch.empty(0, dtype=torch.int8, device=storage.device).set_(storage).fill_(_POISON)


def address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
