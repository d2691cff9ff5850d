"""What the trials reported about the program's code, joined with the files under the user's folder."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import libcst as cst
import msgspec

from kperf.gpu.inside.imports import is_users
from kperf.runner.try_.patch.source import Source, Unwritable, dotted


class Frame(msgspec.Struct, frozen=True):
    """One of the user's frames, while a model was called."""

    site: str  # FILE:LINE
    names: tuple[str, ...] = ()  # the expressions that meant the model, or the optimizer, in it


class Call(msgspec.Struct, frozen=True, kw_only=True):
    """The innermost call in the user's code that built or called something."""

    site: str
    end: tuple[int, int] | None = None  # its last line, and the byte offset after it
    is_direct: bool = True  # otherwise it called a library, which did the building or calling
    callee: str = ""  # the name of the class, or of the library's function
    parameters: tuple[str, ...] = ()  # the callee's


class ModelCall(Call, frozen=True):
    returns_floats: bool = False  # the result was a single fp32 tensor
    opens_step: bool = True  # no output of an earlier call is needed any more


class Model(msgspec.Struct, frozen=True):
    site: str  # of its first call
    calls: tuple[ModelCall, ...]
    stack: tuple[Frame, ...]  # from the outermost frame
    device: str = "cuda"
    is_pytorchs: bool = False  # its `forward` is in torch.nn, where the compiler does not start tracing
    is_deepspeed: bool = False


class Optimizer(Call, frozen=True):
    name: str
    can_fuse: bool = False
    is_fused: bool = False
    stack: tuple[Frame, ...] = ()


class Loader(Call, frozen=True):
    is_iterable: bool = False


class Trainer(Call, frozen=True):
    """Lightning's `Trainer`, or Hugging Face's `TrainingArguments`."""

    fields: tuple[str, ...] = ()  # the options of this version of `TrainingArguments`
    given_flags: tuple[str, ...] = ()  # those that the command line sets


class Places(msgspec.Struct, frozen=True):
    models: tuple[Model, ...] = ()
    optimizers: tuple[Optimizer, ...] = ()
    loaders: tuple[Loader, ...] = ()
    trainers: tuple[Trainer, ...] = ()
    files: tuple[str, ...] = ()  # the user's modules that the program had imported
    checkpoint_options: tuple[str, ...] = ()  # each release of PyTorch adds some


class Project:
    def __init__(self, facts: Mapping[str, Any], root: Path, remedies: Sequence[str]) -> None:
        self.remedies = remedies
        self.root = root.resolve()
        self.stack: str = facts["stack"]
        self.has_gpu: bool = facts.get("has_gpu", True)
        self.sites: Mapping[str, Sequence[str]] = facts["sites"]
        self.possible: Mapping[str, Mapping[str, Any]] = facts["possible"]
        self.places = msgspec.convert(facts.get("places", {}), Places)
        self._sources: dict[Path, Source] = {}

    def figure(self, remedy: str, name: str) -> Any:
        return self.possible.get(remedy, {}).get(name)

    def shown(self, site: str) -> str:
        """Returns FILE:LINE, relative to the user's folder if it lies there."""
        file, _, line = site.rpartition(":")
        path = self._resolved(file)
        return f"{path.relative_to(self.root) if path.is_relative_to(self.root) else file}:{line}"

    def _resolved(self, file: str) -> Path:
        return Path(os.path.realpath(self.root / file))

    def source(self, file: str) -> Source:
        path = self._resolved(file)
        if not path.is_relative_to(self.root):
            raise Unwritable(f"{file} is outside the current folder")
        name = path.relative_to(self.root).as_posix()
        if not is_users(str(path)):
            raise Unwritable(f"{name} belongs to an installed package")
        if not name.isprintable() or name.startswith('"'):
            raise Unwritable("a diff cannot hold the name of that file")
        if path not in self._sources:
            self._sources[path] = Source(path, name)
        return self._sources[path]

    def locate(self, site: str) -> tuple[Source, int]:
        file, _, line = site.rpartition(":")
        return self.source(file), int(line)

    def call(self, call: Call, callees: Sequence[str] = ()) -> tuple[Source, cst.Call]:
        """Finds the call by its columns. Under Python 3.10 there are none, and its callee's name must tell."""
        source, line = self.locate(call.site)
        if call.end:
            found = list(filter(None, [source.call_ending_at(*call.end)]))
        else:
            found = [
                node for node in source.find(cst.Call) if dotted(node.func) in callees and source.spans(node, line)
            ]
            found = found or source.calls_on(line, call.callee)
        if len(found) != 1:
            raise Unwritable(f"the call at {self.shown(call.site)} cannot be identified")
        return source, found[0]

    def mentions(self, pattern: str) -> list[str]:
        """Returns the program's own files that match a regular expression. It is far cheaper than parsing them."""
        files = []
        for file in self.places.files:
            with suppress(OSError):
                if re.search(pattern.encode(), self._resolved(file).read_bytes()):
                    files.append(file)
        return files

    def sources_mentioning(self, pattern: str) -> Iterator[Source]:
        """Yields those of the files that match which can be patched."""
        for file in self.mentions(pattern):
            with suppress(Unwritable):
                yield self.source(file)

    def models_for(self, remedy: str) -> list[Model]:
        """Returns the models that the remedy changed."""
        sites = self.sites.get(remedy)
        models = [model for model in self.places.models if not sites or model.site in sites]
        if not models:
            raise Unwritable("no line of the program calls the model")
        return models
