"""Prints, as JSON, where the modules that were installed from a checkout are found.

It runs in the interpreter of the user's command, so it imports nothing of kperf, and none of those modules.
"""

from __future__ import annotations

import json
import pkgutil
import sys
from importlib import metadata, util
from pathlib import Path
from urllib.parse import unquote, urlparse


def _is_project(path: str, checkout: Path) -> bool:
    """Returns whether the path is in the checkout, and not in an environment that lies there."""
    real = Path(path).resolve()
    return checkout in (real, *real.parents) and not {"site-packages", "dist-packages"} & set(real.parts)


def _module_names(checkout: Path) -> set[str]:
    standard_library = Path(sys.base_prefix).resolve() / "lib"
    folders = [path for path in sys.path if _is_project(path, checkout) and standard_library not in Path(path).parents]
    names = {module.name for module in pkgutil.iter_modules(folders)}
    for folder in folders:  # a namespace package is a folder with no __init__.py
        names.update(path.parent.name for path in Path(folder).glob("*/*.py"))
    for distribution in metadata.distributions():
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        if url.startswith("file:") and _is_project(unquote(urlparse(url).path), checkout):
            names.update((distribution.read_text("top_level.txt") or "").split())
            names.update(file.parts[0].partition(".")[0] for file in distribution.files or ())
            names.add(distribution.metadata["Name"].replace("-", "_"))
    for name, finder in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools maps each package to its folder
            mapping = getattr(finder, "MAPPING", {})
            names.update(package.partition(".")[0] for package in mapping if _is_project(mapping[package], checkout))
    return {name for name in names if name.isidentifier() and not name.startswith("__") and name not in sys.modules}


def _location(name: str) -> str | None:
    """Returns a package's folder, or a module's file."""
    try:
        spec = util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.has_location and spec.origin:
        origin = Path(spec.origin)
        return str(origin.parent if origin.stem == "__init__" else origin)
    return next(iter(spec.submodule_search_locations or ()), None)


if __name__ == "__main__":
    sys.path[:] = [path for path in sys.path if path != str(Path(__file__).resolve().parent)]
    wanted = _module_names(Path(sys.argv[1]))
    print(json.dumps({name: location for name in sorted(wanted) if (location := _location(name))}))
