"""Makes Python import a project's modules from a worktree, where an installation would lead it to the checkout."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kperf.errors import KperfError
from kperf.runner.ab.commits import file_kinds, import_probe
from kperf.runner.ab.commits.programs import SCRIPT_BYTES
from kperf.runner.ab.commits.sharing import Sharing
from kperf.runner.ab.commits.worktrees import git_succeeds

_INTERPRETER = re.compile(r"(?:python|pypy)[\d.]*t?")
# Pip writes a long interpreter's path on the second line of a console script.
_SHEBANG = re.compile(
    r"""(?:#!\s*(?:\S*/env\s+(?:-S\s+)?)?|'''exec' ["']?)(\S*?(?:python|pypy)[\d.]*t?)["']?(?:\s|$)"""
)
_IGNORES_PYTHONPATH = re.compile(r"python[\d.]*\s+(?:-\w+\s+)*-[a-zB]*[IE]\b|\benv\s+-i\b|(?:-u|unset)\s+PYTHONPATH\b")
_SETS_PYTHONPATH = re.compile(r"""\bPYTHONPATH=["']?([^\s"';]*)""")
_PROBE_S = 60


def interpreters(files: Iterable[Path], search_path: str) -> list[Path]:
    """Returns the Python interpreters that these programs are or start. A shell script may start that of the PATH."""
    names = []
    for file in files:
        if _INTERPRETER.fullmatch(file.name):
            names.append(str(file))
        elif file_kinds.is_script(file):
            text = os.fsdecode(file_kinds.head(file, SCRIPT_BYTES))
            if shebang := _SHEBANG.search(text[:1000]):
                names.append(shebang[1])
            elif file.suffix != ".py":
                names += [*re.findall(r"[\w./-]*/python[\d.]*", text), "python", "python3"]
    paths = (shutil.which(name, path=search_path) for name in names)
    return [Path(program).absolute() for program in dict.fromkeys(paths) if program]


def python_path(sharing: Sharing, pythons: Sequence[Path], given: str) -> str:
    """Returns the arm's PYTHONPATH: the worktree, what was `given`, and the folders of editable installs."""
    tree = sharing.tree
    folders = [str(folder) for folder in (tree.root / "src", tree.root) if folder.is_dir()]
    folders += filter(None, given.split(os.pathsep))
    for python in pythons:
        for location in _installed_modules(sharing, python, {"PYTHONPATH": ""}).values():
            path = file_kinds.within(location, tree.checkout)
            if path and path != tree.checkout and not file_kinds.environment_of(path, tree.checkout):
                folders.append(str(tree.own(path.parent)))
    return os.pathsep.join(dict.fromkeys(folders))


def check(sharing: Sharing, python: Path, line: str, scripts: Iterable[Path], environment: Mapping[str, str]) -> None:
    """Refuses a module that the command imports and that Python would still find outside the worktree."""
    tree = sharing.tree
    text = "\n".join([line, *(os.fsdecode(file_kinds.head(script, SCRIPT_BYTES)) for script in scripts)])
    usual = environment["PYTHONPATH"]
    effective = usual
    if _IGNORES_PYTHONPATH.search(text):
        effective = ""
    elif setting := _SETS_PYTHONPATH.search(text):
        effective = re.sub(r"\$\{?PYTHONPATH\}?", lambda _: usual, setting[1])
        effective = re.sub(r"\$\{?PWD\}?|\$\(pwd\)", ".", effective)
    for name, location in _installed_modules(sharing, python, {**environment, "PYTHONPATH": effective}).items():
        if location.is_relative_to(tree.root) or not _is_imported(name, text, tree.root):
            continue
        path = file_kinds.within(location, tree.checkout)
        if path and not file_kinds.environment_of(path, tree.checkout) and not sharing.has(path):
            raise sharing.refusal(path, f"which Python imports as `{name}`")
        fix = "keep $PYTHONPATH in the command, and do not pass -I or -E to Python"
        if effective == usual:
            fix = "uninstall it and put its folder on PYTHONPATH, or have --build make an environment for it"
        raise KperfError(f"Python would import `{name}` from {location}, not from {tree.name}; {fix}")


def _is_imported(name: str, text: str, root: Path) -> bool:
    statement = rf"(from|import|import .*,|-m) +{name}([^A-Za-z0-9_]|$)|import_module\(.{name}[^A-Za-z0-9_]"
    if re.search(statement, text, re.M):
        return True
    return git_succeeds(root, "grep", "--quiet", "--recurse-submodules", "-E", "-e", statement, "--", "*.py", "*.sh")


def _installed_modules(sharing: Sharing, python: Path, variables: Mapping[str, str]) -> dict[str, Path]:
    tree = sharing.tree
    folder = tree.own(Path.cwd().resolve())
    line = [str(python), "-B", import_probe.__file__, str(tree.checkout)]
    try:
        done = subprocess.run(
            line, cwd=folder, env={**os.environ, **variables}, capture_output=True, timeout=_PROBE_S, check=True
        )
        locations: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        tree.notes.append(f"kperf could not ask {python} whether it imports from your checkout.")
        return {}
    return {name: file_kinds.normalised(folder / location) for name, location in locations.items()}
