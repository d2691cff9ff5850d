"""Finds the tensors that implementations can reach through closures, arguments, containers and attributes."""

import functools
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from kperf.gpu.bench.checking.tensors import Tensor, as_tensor
from kperf.gpu.bench.workloads import Implementations

# The way from an implementation to an object: its name, and then names of variables, keys and indices. It is the same
# in every build of a workload.
Path = tuple[Any, ...]

_MAX_DEPTH = 8
_OPAQUE_PACKAGES = ("torch._", "triton.", "logging", "threading", "kperf.runner")  # they hold no inputs
_TEXTS = (str, bytes, types.NoneType, types.ModuleType, type)


class Reach:
    """An object that several implementations reach has the path by which the first one does."""

    def __init__(self, calls: Implementations, ignored_ids: Container[int] = ()) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.numbers: dict[Path, int | float] = {}
        self.containers: dict[Path, dict[Any, Any] | list[Any]] = {}
        self.paths_by_call: dict[str, set[Path]] = {}
        self.objects: dict[int, Any] = {}  # by id; holding them keeps the ids unique
        self._paths_by_id: dict[int, Path] = {}
        for name, call in calls.items():
            self.paths_by_call[name] = {self._add(path, item) for path, item in self._walk((name,), call, ignored_ids)}

    def tensors_of(self, name: str) -> list[Path]:
        return [path for path in self.tensors if path in self.paths_by_call[name]]

    def _walk(self, root: Path, call: Any, ignored_ids: Container[int]) -> Iterator[tuple[Path, Any]]:
        seen = {}
        queue = deque([(root, call, _MAX_DEPTH)])
        while queue:
            path, item, depth = queue.popleft()
            if isinstance(item, int | float):
                self.numbers[path] = item
            elif not isinstance(item, _TEXTS) and id(item) not in seen and id(item) not in ignored_ids:
                seen[id(item)] = item
                yield path, item
                # A model is followed to its last layer, however deeply that is nested.
                child_depth = _MAX_DEPTH if isinstance(item, torch.nn.Module) else depth - 1
                if child_depth:
                    queue += (((*path, key), child, child_depth) for key, child in _children(item))

    def _add(self, path: Path, item: Any) -> Path:
        if id(item) not in self.objects:
            self.objects[id(item)] = item
            self._paths_by_id[id(item)] = path
            if isinstance(item, dict | list):
                self.containers[path] = item
            elif (tensor := as_tensor(item)) is not None:
                self.tensors[path] = tensor
        return self._paths_by_id[id(item)]


def name_of(path: Path) -> str:
    """Returns the variable or attribute that holds an object, such as `cache[0]`."""
    name = ""
    for key in reversed(path[1:]):
        if isinstance(key, int):
            name = f"[{key}]{name}"
        elif not str(key).startswith("__"):
            return f"{key}{name}"
    return name


def _children(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, torch.Tensor):
        return enumerate(_leaves_of_graph(item)) if item.grad_fn else ()
    if isinstance(item, dict):
        return [(key, value) for key, value in item.items() if isinstance(key, str | int | tuple)]
    if isinstance(item, list | tuple):
        return enumerate(item)
    if isinstance(item, functools.partial):
        return ("__func__", item.func), ("args", item.args), ("__keywords__", item.keywords)
    if isinstance(item, types.MethodType):
        return (("self", item.__self__),)
    if isinstance(item, types.FunctionType):
        return _variables(item)
    if type(item).__module__.startswith(_OPAQUE_PACKAGES) and not isinstance(item, torch.nn.Module):
        return ()
    return (("__dict__", vars(item)),) if isinstance(getattr(item, "__dict__", None), dict) else ()


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields the closure, the defaults, and the globals that the function names and that may lead to its inputs."""
    if original := getattr(function, "_torchdynamo_orig_callable", None):
        yield "__wrapped__", original
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    yield "__kwdefaults__", function.__kwdefaults__
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        is_helper = isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__
        if is_helper or isinstance(value, torch.Tensor | torch.nn.Module):
            yield name, value


def _leaves_of_graph(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors that get a gradient from a backward pass that starts here."""
    nodes = [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [node.variable for node in nodes if hasattr(node, "variable")]
