"""Notices when an implementation replaces a timer, a part of the checker, or a function that the reference may call."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

_TORCH_FOLDER = str(Path(torch.__file__).parent)


class Guard:
    """It must be made before any of the user's code is imported."""

    def __init__(self) -> None:
        own_modules = [module for name, module in sys.modules.items() if name.startswith("kperf.gpu.bench.")]
        own_classes = [
            value
            for module in own_modules
            for value in vars(module).values()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        profilers = (torch.autograd.profiler, torch.autograd.profiler.profile)
        self._timers = _snapshots(time, statistics, json, torch.cuda, torch.cuda.Event, *profilers)
        self._timers += _snapshots(*own_modules, *own_classes)
        self._operators: list[tuple[Any, dict[str, Any]]] = []
        self.accept_operators()

    def accept_operators(self) -> None:
        """Takes PyTorch's operators as they are now. A benchmark file may replace some for all its implementations."""
        if not self._operators or any(_replaced(*snapshot) for snapshot in self._operators):
            self._operators = _snapshots(torch, torch.nn.functional, torch.Tensor)

    def undo(self) -> str | None:
        """Puts back the functions that were replaced, and returns the name of the first."""
        names = []
        for owner, functions in (*self._timers, *self._operators):
            attributes = vars(owner)
            for name in _replaced(owner, functions):
                if _is_pytorchs(attributes.get(name)):  # its compiler wraps a few functions when it is imported
                    functions[name] = attributes[name]
                    continue
                names.append(f"{owner.__name__}.{name}")
                if functions[name]:
                    setattr(owner, name, functions[name])
                else:
                    delattr(owner, name)
        return next(iter(names), None)


def _snapshots(*owners: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Returns the functions of modules and classes by name. One that a class only inherits is None."""
    snapshots = []
    for owner in owners:
        own = vars(owner)
        inherited = {name: None for name in dir(owner) if name not in own} if isinstance(owner, type) else {}
        snapshots.append((owner, inherited | {name: value for name, value in own.items() if callable(value)}))
    return snapshots


def _replaced(owner: Any, functions: dict[str, Any]) -> list[str]:
    attributes = vars(owner)
    return [name for name, function in functions.items() if attributes.get(name) is not function]


def _is_pytorchs(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER)
