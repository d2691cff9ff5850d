"""Runs the Python source of a problem or a solution as a module of its own."""

import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from kperf.errors import KperfError, suggest
from kperf.gpu.bench import failures
from kperf.gpu.bench.problems import extensions
from kperf.gpu.bench.problems.solutions import Source

_NUMBERS = itertools.count()


def module_of(source: Source, inherited: Mapping[str, Any] = {}) -> Any:
    """Imports or compiles the source. A Python module starts with the `inherited` globals."""
    entry_file = source.spec.entry_point.partition("::")[0]
    if not entry_file.endswith(".py"):
        return extensions.build(source)
    if any("cpp_extension" in text for text in source.code.values()):  # importing it takes a second
        extensions.cache_torch_builds()
    folder = extensions.unpacked(source.code) if source.is_json else source.path.absolute().parent
    for name in source.code:
        failures.add_user_file(folder / name, name)
    module = ModuleType(f"kperf_source_{next(_NUMBERS)}")
    vars(module).update({name: value for name, value in inherited.items() if not name.startswith("__")})
    module.__file__ = str(folder / entry_file)
    if source.is_json:  # its files may import each other relatively
        package = sys.modules[f"{module.__name__}_package"] = ModuleType(f"{module.__name__}_package")
        package.__path__ = [str(folder)]
        module.__package__ = ".".join([package.__name__, *Path(entry_file).parent.parts])
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # bytecode looks current after an edit within one second that keeps the size
    try:
        exec(compile(source.code[entry_file], module.__file__, "exec", dont_inherit=True), vars(module))
    finally:
        sys.dont_write_bytecode = False
        sys.path.append(sys.path.pop(sys.path.index(str(folder))))  # for imports inside functions
        _forget_helpers(source, folder, module)
    return module


def _forget_helpers(source: Source, folder: Path, module: ModuleType) -> None:
    """Another solution may have a helper module of the same name."""
    for name in source.code:
        helper_name = ".".join(Path(name).with_suffix("").parts).removesuffix(".__init__")
        helper = sys.modules.get(helper_name)
        if helper is not module and getattr(helper, "__file__", None) == str(folder / name):
            del sys.modules[helper_name]


def member(module: Any, name: str, file_name: str) -> Any:
    if not hasattr(module, name):
        raise KperfError(f"{file_name} does not define {name}{suggest(name, set(dir(module)) - {'Model'})}")
    return getattr(module, name)


def release() -> None:
    """Frees the modules of the problem that has ended, with the tensors that they keep."""
    for name in [name for name in sys.modules if name.startswith("kperf_source_")]:
        del sys.modules[name]
