"""Records everything that one call did: what it returned, the tensors that it updated, and its gradients."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kperf.gpu.bench.checking import tensors
from kperf.gpu.bench.checking.reach import Path
from kperf.gpu.bench.checking.state import State
from kperf.gpu.bench.checking.tensors import Tensor

_EAGER_TYPES = (torch.Tensor, torch.nn.Parameter)
_FINGERPRINT_ELEMENTS = 64


@dataclass
class Outcome:
    """It holds copies, which later calls cannot change."""

    returned: dict[str, Any]  # tensors and plain values, by their place in the result, such as `[0]['lse']`
    updated: dict[Path, Tensor]
    stored: dict[Path, list[Tensor]]  # what the stateful containers hold
    gradients: dict[Path, Tensor]
    returned_in_place: dict[str, Path]  # the returned tensors that are updated ones
    subclasses: set[type]  # of the returned tensors
    structure: Any = None  # the returned value as it was, for the benchmark's own check

    def values(self) -> dict[Any, Tensor]:
        """Returns all tensors, under keys that are the same for each call of an implementation."""
        by_kind: dict[str, dict[Any, Any]] = {
            "returned": self.returned,
            "updated": self.updated,
            "gradients": self.gradients,
        }
        values = {(kind, key): value for kind, part in by_kind.items() for key, value in part.items()}
        for path, held in self.stored.items():
            values |= {("stored", (*path, index)): tensor for index, tensor in enumerate(held)}
        return {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}

    def fingerprint(self, only_returned: bool = False) -> list[Any]:
        """Returns a few numbers that change when the outcome does."""
        values = [value for (kind, _), value in self.values().items() if kind == "returned" or not only_returned]
        elements = [tensors.bits(value).flatten() for value in values]
        return [
            (int(part.sum(dtype=part.dtype)), part[:: len(part) // _FINGERPRINT_ELEMENTS | 1].tolist())
            for part in elements
        ]


def take(state: State, name: str, returned: Any, keeps_structure: bool = False) -> Outcome:
    """Returns the outcome of the call that has just ended, and restores the state."""
    leaves = dict(_leaves(returned, ""))
    outputs = {place: leaf for place, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    subclasses = {type(output) for output in outputs.values()} - set(_EAGER_TYPES)
    leaves |= {place: _copy(output) for place, output in outputs.items()}  # first, before anything else can write
    reached = state.reach.tensors
    changed = state.changed(name)
    changed_by_address = {tensors.address(reached[path]): path for path in changed}
    addresses = {place: tensors.address(output) for place, output in outputs.items() if type(output) in _EAGER_TYPES}
    held = state.held_tensors(name) if state.stateful else {}
    outcome = Outcome(
        returned=leaves,
        updated={path: _copy(reached[path]) for path in changed},
        stored={path: list(map(_copy, held[path])) for path in held if path in state.stateful},
        gradients={
            path: _copy(tensor.grad.to_dense())
            for path, tensor in reached.items()
            if tensor.is_leaf and tensor.grad is not None
        },
        returned_in_place={
            place: changed_by_address[at] for place, at in addresses.items() if at in changed_by_address
        },
        subclasses=subclasses,
        structure=tree_map_only(torch.Tensor, _copy, returned) if keeps_structure else None,
    )
    # Otherwise a call that writes nothing could be given this memory once it is freed, and pass.
    known_addresses = set(map(tensors.address, reached.values()))
    for place, at in addresses.items():
        if at not in known_addresses and not keeps_structure:
            tensors.poison_storage(outputs[place])
    state.restore(changed)
    return outcome


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor
    return copy.to_dense()


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yields the tensors, numbers and other plain values of a result. Numbers and arrays become tensors."""
    if isinstance(value, torch.Tensor):
        yield from _leaves(value.unbind(), place) if value.is_nested else [(place, value.to_dense())]
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(part, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple) and value and all(type(part) in (int, float) for part in value):
        yield place, _of_numbers(value)
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from _leaves(part, f"{place}[{index}]")
    elif isinstance(value, int | float | complex):
        yield place, _of_numbers(value)
    elif (tensor := tensors.as_tensor(value)) is not None:
        yield place, tensor.clone()
    elif dataclasses.is_dataclass(value):
        yield from _leaves({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, place)
    elif isinstance(value, str | bytes) or callable(value) or isinstance(value, Iterator):
        yield place, value
    elif attributes := getattr(value, "__dict__", None):
        held = {key: part for key, part in attributes.items() if isinstance(part, torch.Tensor | list | tuple)}
        yield from _leaves(held, place)


def _of_numbers(numbers: Any) -> Tensor:
    tensor = torch.tensor(numbers, device="cpu")
    return torch.tensor(numbers, dtype=torch.float64, device="cpu") if tensor.is_floating_point() else tensor
