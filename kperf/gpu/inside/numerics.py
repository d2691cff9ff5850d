"""Samples a step's inputs, outputs and gradients, so that the runner can compare them between arms."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

_VALUES_PER_TENSOR = 512


def tensors_in(torch: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(torch, item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(torch, [getattr(value, field.name, None) for field in dataclasses.fields(value)])


def sample(torch: Any, tensors: Iterable[Any]) -> list[tuple[int, list[float]]]:
    """Returns each tensor's size, with evenly spaced values from it."""
    samples = []
    for tensor in tensors:
        if tensor.layout != torch.strided or not tensor.numel() or tensor.is_complex():
            continue
        with suppress(RuntimeError):  # some tensors cannot be read, as under vmap, and that must not end the program
            local = tensor.detach()
            if hasattr(local, "to_local"):  # a DTensor
                local = local.to_local()
            stride = (local.numel() // _VALUES_PER_TENSOR) | 1  # an odd stride avoids sampling a single column
            samples.append((local.numel(), local.reshape(-1)[::stride].float().tolist()))
    return samples
