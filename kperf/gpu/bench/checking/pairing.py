"""Finds, for each thing that the reference did, what an implementation did in its place."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kperf.gpu.bench.checking import tensors
from kperf.gpu.bench.checking.outcomes import Outcome
from kperf.gpu.bench.checking.reach import Path, name_of
from kperf.gpu.bench.checking.state import State
from kperf.gpu.bench.checking.tensors import Tensor


class Wrong(Exception):
    """Its text says what an implementation does wrong."""


class Pair(NamedTuple):
    what: str  # the subject of a sentence, such as "its result"
    key: Any  # in the reference's `Outcome.values()`
    candidates: list[Tensor]  # an implementation may keep its own copy of a cache, so one of these must match


class Pairing:
    def __init__(self, state: State, name: str, actual: Outcome, expected: Outcome, is_problem: bool) -> None:
        self.state = state
        self.actual = actual
        self.expected = expected
        self.is_problem = is_problem
        self.reached = state.reach.paths_by_call[name]
        self.private = set(state.private(name))

    def returned(self) -> Iterator[Pair]:
        """Pairs the returned values by their keys, or else in order."""
        actual, expected = self.actual.returned, self.expected.returned
        if not expected or (not actual and expected.keys() == self.expected.returned_in_place.keys()):
            return
        if len(actual) != len(expected):
            raise Wrong(f"it returns {_listed(actual)}, but the reference returns {_listed(expected)}")
        values = map(actual.get, expected) if actual.keys() == expected.keys() else actual.values()
        for (place, wanted), value in zip(expected.items(), values, strict=True):
            if isinstance(wanted, torch.Tensor) and self._is_alike(value, wanted):
                yield Pair(f"its result{place}", ("returned", place), [value])
            elif isinstance(wanted, torch.Tensor) or isinstance(value, torch.Tensor) or value != wanted:
                raise Wrong(f"it returns {_listed(actual)}, but the reference returns {_listed(expected)}")

    def effects(self) -> Iterator[Pair]:
        """Pairs the updated tensors, the caches and the gradients."""
        if lazy := self.actual.subclasses - self.expected.subclasses:
            raise Wrong(f"it returns a {lazy.pop().__name__}, which may be computed later, and not a plain tensor")
        for path in self.actual.updated.keys() - self.private - self.expected.updated.keys():
            raise Wrong(f"it overwrites an input, `{name_of(path)}`")
        yield from self._updates()
        yield from self._stored()
        yield from self._gradients()

    def _updates(self) -> Iterator[Pair]:
        for path, wanted in self.expected.updated.items():
            is_own_buffer = self.is_problem or (
                self.actual.returned and path in self.expected.returned_in_place.values()
            )
            if path in self.actual.updated:
                candidates = [self.actual.updated[path]]
            elif path in self.reached:
                candidates = [copy for twin, copy in self.actual.updated.items() if self._is_twin(twin, path)]
            elif is_own_buffer:
                continue
            else:
                candidates = self._alike(wanted, self.actual.updated)
            if not candidates:
                raise Wrong(f"it does not update `{name_of(path)}`, as the reference does")
            yield Pair(f"`{name_of(path)}` after the call", ("updated", path), candidates)

    def _stored(self) -> Iterator[Pair]:
        for path, wanted in self.expected.stored.items():
            if self.is_problem or self.state.is_stash(path):
                continue
            own = [self.actual.stored[path]] if path in self.actual.stored else self.actual.stored.values()
            for index, tensor in enumerate(wanted):
                candidates = [held[index] for held in own if len(held) == len(wanted)]
                if not (candidates := [other for other in candidates if self._is_alike(other, tensor)]):
                    raise Wrong(f"it does not update `{name_of(path)}`, as the reference does")
                yield Pair(f"`{name_of(path)}` after the call", ("stored", (*path, index)), candidates)

    def _gradients(self) -> Iterator[Pair]:
        own = self.actual.gradients
        for path, wanted in self.expected.gradients.items():
            if not (candidates := [own[path]] if path in own else self._alike(wanted, own)):
                raise Wrong(f"it leaves no gradient in `{name_of(path)}`, as the reference does")
            yield Pair(f"the gradient of `{name_of(path)}`", ("gradients", path), candidates)

    def _alike(self, wanted: Tensor, by_path: dict[Path, Tensor]) -> list[Tensor]:
        """Returns the implementation's own tensors of this shape, and those that only it returns."""
        own = [tensor for path, tensor in by_path.items() if path in self.private]
        extra = [] if self.expected.returned else self.actual.returned.values()
        return [tensor for tensor in (*own, *extra) if self._is_alike(tensor, wanted)]

    def _is_twin(self, own: Path, shared: Path) -> bool:
        return own in self.private and tensors.is_identical(self.state.initial[own], self.state.initial[shared])

    def _is_alike(self, value: Any, wanted: Tensor) -> bool:
        """A reference is often computed in a higher precision than the kernel's, but a problem fixes its dtypes."""
        if not isinstance(value, torch.Tensor):
            return False
        if self.is_problem or value.itemsize == 1 or wanted.itemsize == 1:
            return bool((value.shape, value.dtype) == (wanted.shape, wanted.dtype))
        has_shape = value.shape == wanted.shape or value.numel() == wanted.numel() == 1
        return bool(has_shape and _kind(value) == _kind(wanted))


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex()


def _listed(values: dict[str, Any]) -> str:
    texts = [
        tensors.described(value) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
        for value in values.values()
    ]
    return ", ".join(texts) or "nothing"
