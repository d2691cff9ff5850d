"""Samples of a step's inputs, outputs and gradients, for the runner to compare between arms."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

_VALUES = 512  # of each tensor


def tensors_in(torch: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(torch, each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(torch, [getattr(value, each.name, None) for each in dataclasses.fields(value)])


def sample(torch: Any, tensors: Iterable[Any]) -> list[tuple[int, list[float]]]:
    """Each tensor's size, and values spread evenly over it."""
    found = []
    for tensor in (each for each in tensors if each.layout == torch.strided and each.numel() and not each.is_complex()):
        with suppress(RuntimeError):  # some have no values to read, as under vmap; that must not end the program
            own = tensor.detach()
            own = own.to_local() if hasattr(own, "to_local") else own
            values = own.reshape(-1)[:: (own.numel() // _VALUES) | 1]
            found.append((own.numel(), values.float().tolist()))
    return found
