"""Keeps a workload's tensors at known values: it restores them after each call, and gives them new ones each round."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from kperf.gpu.bench.checking import tensors
from kperf.gpu.bench.checking.draws import Transform
from kperf.gpu.bench.checking.reach import Path, Reach
from kperf.gpu.bench.checking.tensors import Tensor
from kperf.gpu.bench.workloads import Implementations


class State:
    def __init__(self, calls: Implementations, reference: str) -> None:
        self.reference = reference
        self.poisoned: set[Path] = set()  # they start each call as NaNs, so the call must write them
        self.scratch: set[Path] = set()  # they are never restored, so the call must clear them itself
        self.stateful: set[Path] = set()  # containers in which a call replaces or adds tensors
        self._adopt(calls)

    def _adopt(self, calls: Implementations) -> None:
        self.calls = calls
        self.reach = Reach(self._reference_first(calls))
        self.initial = {path: tensors.plain(tensor).clone() for path, tensor in self.reach.tensors.items()}
        self._contents = {path: copy.copy(container) for path, container in self.reach.containers.items()}
        self._scaled: tuple[Path, Tensor] | None = None
        self.poison(self.poisoned & self.initial.keys())

    def _reference_first(self, calls: Implementations) -> Implementations:
        return dict(sorted(calls.items(), key=lambda item: item[0] != self.reference))

    def inputs(self) -> list[Path]:
        """Returns the tensors that the reference can reach."""
        return self.reach.tensors_of(self.reference) if self.reference in self.calls else []

    def private(self, name: str) -> list[Path]:
        """Returns the tensors that an implementation can reach, and the reference cannot."""
        shared = self.reach.paths_by_call.get(self.reference, ())
        return [path for path in self.reach.tensors_of(name) if path not in shared]

    def changed(self, name: str) -> list[Path]:
        """Returns the tensors that the implementation's last call has written."""
        paths = (*self.inputs(), *self.private(name))
        return [path for path in paths if not tensors.is_identical(self.reach.tensors[path], self.initial[path])]

    def held_tensors(self, name: str) -> dict[Path, list[Tensor]]:
        """Returns the tensors that each container of an implementation holds now."""
        own = self.reach.paths_by_call[name]
        return {path: _held(container) for path, container in self.reach.containers.items() if path in own}

    def is_stash(self, path: Path) -> bool:
        """Returns whether these are the attributes of a module that only keeps intermediate results in them."""
        contents = self._contents[path]
        return isinstance(contents, dict) and "_parameters" in contents and not _held(contents)

    def restore(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self.scratch:
                tensors.write(self.reach.tensors[path], self.initial[path])
        for path in self.stateful & self._contents.keys():
            _refill(self.reach.containers[path], self._contents[path])
        for tensor in self.reach.tensors.values():
            if tensor.requires_grad and tensor.is_leaf:
                tensor.grad = None

    def poison(self, paths: Iterable[Path]) -> None:
        for path in list(paths):
            self.poisoned.add(path)
            self._set(path, tensors.poisoned_like(self.initial[path]))

    def unpoison(self, path: Path, initial: Tensor) -> None:
        self.poisoned.remove(path)
        self._set(path, initial)

    def refresh(self, rebuilt: Implementations, transform: Transform) -> bool:
        """Takes the inputs of another build. Returns False if that takes its calls too, which have never run.

        Its values are copied into the old tensors if possible, since that exposes a result that is kept between calls.
        If it has no new values, as with global tensors, the largest shared input is transformed instead.
        """
        new = Reach(self._reference_first(rebuilt), ignored_ids=self.reach.objects)
        if not self._can_copy(new):
            self._adopt(rebuilt)
            return False
        if self._scaled:
            self._set(*self._scaled)
        is_new = {
            path: not tensors.is_identical(tensor, self.initial[path])
            for path, tensor in new.tensors.items()
            if path not in self.poisoned and path not in self.scratch
        }
        for path in filter(is_new.get, is_new):
            self._set(path, tensors.plain(new.tensors[path]))
            if not self.reach.tensors[path].is_inference():
                torch.autograd.graph.increment_version(self.reach.tensors[path])
        if not any(map(is_new.get, self.inputs())):
            self._transform_largest(transform)
        return True

    def halve(self, paths: Iterable[Path]) -> None:
        """Halves those that are floating-point, until the next `restore`."""
        for path in paths:
            initial = self.initial[path]
            if initial.is_floating_point() and path not in self.scratch:
                tensors.write(self.reach.tensors[path], initial.float() / 2)

    def _set(self, path: Path, values: Tensor) -> None:
        self.initial[path] = values
        tensors.write(self.reach.tensors[path], values)

    def _can_copy(self, new: Reach) -> bool:
        """Returns whether the new build differs from the old one only in the values of its tensors."""
        old = self.reach
        if any(old.numbers.get(path) != number for path, number in new.numbers.items()):
            return False  # such as a maximum length, or a pointer
        for path, tensor in new.tensors.items():
            if path not in old.tensors or tensor.grad_fn:  # a backward graph has saved tensors out of reach
                return False
            if (tensor.shape, tensor.dtype) != (old.tensors[path].shape, old.tensors[path].dtype):
                return False
        if self.reference not in self.calls:
            return True
        now = Reach({self.reference: self.calls[self.reference]}).tensors  # a build may assign to global variables
        return all(
            tensors.address(now[path]) == tensors.address(old.tensors[path]) for path in self.inputs() if path in now
        )

    def _transform_largest(self, transform: Transform) -> None:
        shared = set.intersection(*self.reach.paths_by_call.values()) - self.poisoned
        floats = [path for path, initial in self.initial.items() if path in shared and initial.is_floating_point()]
        if floats:
            largest = max(floats, key=lambda path: self.initial[path].numel())
            original = self.initial[largest]
            self._scaled = largest, original
            values = original.to(torch.float64 if original.itemsize == 8 else torch.float32, copy=True)
            transform.apply_(values)
            self._set(largest, values.to(original.dtype))


def _held(container: Any) -> list[Tensor]:
    """Returns the tensors in a list or a dict, and in the tuples among its values."""
    values = container.values() if isinstance(container, dict) else container
    parts = (part for value in values for part in (value if isinstance(value, tuple) else (value,)))
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)
