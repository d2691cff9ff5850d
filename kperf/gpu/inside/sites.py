"""Records where the program builds and calls its models, optimizers, loaders and trainers, for the patch.

A `site` is FILE:LINE. `kperf/runner/try_/patch/places.py` describes the records.
"""

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import imports, torch_facts

_OWN_FOLDER = str(Path(__file__).parent)
_REFERENCES_TO_OWN_SNAPSHOT = 3  # the frame's, ours, and the argument of getrefcount


class Places:
    def __init__(self) -> None:
        self.facts: dict[str, list[Any]] = {"models": [], "optimizers": [], "loaders": [], "trainers": [], "files": []}
        self.models: dict[int, dict[str, Any]] = {}  # each module's record, by its id
        self.optimizers: dict[str, tuple[Any, dict[str, Any]]] = {}  # a weak reference to each, and its record
        self.first_model: int | None = None  # its id
        self.first_lines: dict[tuple[Any, bool], int] = {}  # that call it, for each function and grad mode

    def watch(self, torch: Any) -> None:
        self.torch = torch
        imports.wrap(torch.utils.data.DataLoader, "__init__", self._create_loader)
        imports.wrap(torch.optim.Optimizer, "__init__", self._create_optimizer)
        imports.after("torch.utils.checkpoint", self._read_checkpoint_options)

    def _read_checkpoint_options(self, module: Any) -> None:
        self.facts["checkpoint_options"] = torch_facts.checkpoint_options(module)

    def opens_step(self, module: Any) -> bool:
        """Returns whether this call of an outermost module begins a step, so that earlier outputs may be overwritten.

        It does on each function's first line that calls the first model. A GAN's later calls need the earlier outputs.
        """
        self.first_model = self.first_model or id(module)
        if id(module) != self.first_model:
            return False
        frame: Any = sys._getframe()
        while frame.f_back and not imports.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        line: int = frame.f_lineno
        return line == self.first_lines.setdefault((frame.f_code, self.torch.is_grad_enabled()), line)

    def model_called(self, module: Any, result: Any) -> None:
        """Records a call of an outermost module. Each line that calls it is recorded once."""
        if not (call := _users_call(module)):
            return
        if id(module) not in self.models:
            self.models[id(module)] = {
                "site": call["site"],
                "device": next((weight.device.type for weight in module.parameters() if not weight.is_meta), "cpu"),
                "is_pytorchs": torch_facts.is_pytorchs(module),
                "is_deepspeed": type(module).__module__.startswith("deepspeed."),
                "calls": [],
            }
            self.facts["models"].append(self.models[id(module)])
        model = self.models[id(module)]
        call["returns_floats"] = isinstance(result, self.torch.Tensor) and result.dtype == self.torch.float32
        call["opens_step"] = self.opens_step(module)
        if call in model["calls"]:
            return
        model["calls"].append(call)
        model["stack"] = _users_stack(module)
        for reference, optimizer in self.optimizers.values():
            if reference() is not None:
                optimizer["stack"] = _users_stack(reference())
        self.facts["files"] = _users_files()

    def trainer_created(self, trainer: Any) -> None:
        """Records where Lightning's `Trainer`, or Hugging Face's `TrainingArguments`, is built."""
        if call := _users_call(trainer, skips_subclass=True):
            flags = [word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--")]
            fields = list(getattr(trainer, "__dataclass_fields__", ()))
            call |= {"fields": fields, "given_flags": [flag for flag in flags if flag in fields]}
            self._add("trainers", call)

    def _create_loader(self, original: Callable[..., None], loader: Any, *arguments: Any, **options: Any) -> None:
        original(loader, *arguments, **options)
        if call := _users_call(loader):
            is_iterable = isinstance(loader.dataset, self.torch.utils.data.IterableDataset)
            self._add("loaders", call | {"is_iterable": is_iterable})

    def _create_optimizer(self, original: Callable[..., None], optimizer: Any, *arguments: Any, **options: Any) -> None:
        original(optimizer, *arguments, **options)
        if call := _users_call(optimizer, skips_subclass=True):
            group = optimizer.param_groups[0]
            call |= {
                "name": type(optimizer).__name__,
                "can_fuse": "fused" in group,
                "is_fused": bool(group.get("fused")),
            }
            # A program may build an optimizer in every step, so each call has one record, for the latest.
            key = repr(call)
            if key not in self.optimizers:
                self.facts["optimizers"].append(call)
            record = self.optimizers[key][1] if key in self.optimizers else call
            self.optimizers[key] = weakref.ref(optimizer), record

    def _add(self, kind: str, record: dict[str, Any]) -> None:
        if record not in self.facts[kind]:
            self.facts[kind].append(record)


def _users_call(subject: Any, skips_subclass: bool = False) -> dict[str, Any] | None:
    """Describes the innermost call in the user's code, which is building or calling `subject`.

    With `skips_subclass`, that is the call of the user's own subclass, and not its call of `super().__init__`.
    """
    frame: Any = sys._getframe()
    callee = None
    while frame and (not imports.is_users(frame.f_code.co_filename) or (skips_subclass and _builds(frame, subject))):
        if not frame.f_code.co_filename.startswith(_OWN_FOLDER) and not _only_forwards(frame.f_code):
            callee = frame
        frame = frame.f_back
    if not frame:
        return None
    call = {"site": _site(frame), "end": _end_of_call(frame)}
    if callee is None:
        parameters = list(inspect.signature(type(subject).__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return call | {"is_direct": True, "callee": type(subject).__name__, "parameters": names}
    code = callee.f_code
    names = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    is_method = names[:1] in (["self"], ["cls"])
    is_direct = _builds(callee, subject)
    name = type(subject).__name__ if is_direct else code.co_name
    return call | {"is_direct": is_direct, "callee": name, "parameters": names[1:] if is_method else names}


def _builds(frame: Any, subject: Any) -> bool:
    return frame.f_code.co_name in ("__init__", "__post_init__") and _variables(frame).get("self") is subject


def _only_forwards(code: Any) -> bool:
    """Returns True for a wrapper such as `def call(self, *args, **kwargs)`."""
    takes_anything = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    return bool(takes_anything) and code.co_argcount <= 1


def _site(frame: Any) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _end_of_call(frame: Any) -> list[int] | None:
    """Returns the line and the byte offset at which the frame's current call ends. Python 3.10 does not know them."""
    if not hasattr(frame.f_code, "co_positions"):
        return None
    _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return None if column is None else [line, column]


def _users_stack(subject: Any) -> list[dict[str, Any]]:
    """Returns the user's frames from the outermost, each with the expressions that mean `subject` in it."""
    stack = []
    frame: Any = sys._getframe()
    while frame:
        if imports.is_users(frame.f_code.co_filename):
            stack.append({"site": _site(frame), "names": _names_of(subject, frame.f_globals | _variables(frame))})
        frame = frame.f_back
    return stack[::-1]


def _variables(frame: Any) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it tensors that the program has let go.
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(snapshot) <= _REFERENCES_TO_OWN_SNAPSHOT:
        snapshot.clear()
    return variables


def _names_of(subject: Any, variables: dict[str, Any]) -> list[str]:
    """Returns the variables, and then their attributes, that hold `subject`."""
    names = [name for name, value in variables.items() if value is subject]
    for name, value in variables.items():
        names += [f"{name}.{attribute}" for attribute, held in _attributes(value).items() if held is subject]
    return [name for name in names if all(part.isidentifier() for part in name.split("."))]


def _attributes(value: Any) -> dict[Any, Any]:
    """Returns an object's attributes and submodules, without running any of its properties."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    submodules = attributes.get("_modules")
    return attributes | submodules if isinstance(submodules, dict) else attributes


def _users_files() -> list[str]:
    paths = (_attributes(module).get("__file__") for module in list(sys.modules.values()))
    return sorted({path for path in paths if isinstance(path, str) and path.endswith(".py") and imports.is_users(path)})
