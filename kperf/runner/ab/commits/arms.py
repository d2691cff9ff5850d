"""Builds a commit in its worktree, and makes the arm that runs the command there."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kperf.errors import KperfError
from kperf.runner import processes
from kperf.runner.ab.commits import file_kinds, imports, paths, programs
from kperf.runner.ab.commits.sharing import Sharing, redirect_links
from kperf.runner.ab.commits.worktrees import Worktree
from kperf.runner.rounds import Arm

_INSTALLS = re.compile(r"\bpip[\d.]* install\b|\bsetup\.py (?:install|develop)\b|\bmaturin develop\b")
_INSTALLS_APART = re.compile(r"\s(?:--target|--prefix|--root|-t)[ =]")


def check_build(build: str) -> None:
    """Refuses a build that installs into the environment, where the second commit's would replace the first's."""
    if _INSTALLS.search(build) and not _INSTALLS_APART.search(build) and not paths.MAKES_ENVIRONMENT.search(build):
        raise KperfError(
            "--build installs into a Python environment that both commits share, so both would run the last build. "
            "Build in place, as with `python setup.py build_ext --inplace` or `pip install --no-deps --target . .`"
        )


def arm(
    tree: Worktree, others: Sequence[Worktree], commit: str, command: Sequence[str], build: str | None, log: Path
) -> Arm:
    """Returns the arm, or raises KperfError if it would run code that is not the commit's."""
    sharing = Sharing(tree, others)
    folder = tree.own(Path.cwd().resolve())
    linked = redirect_links(tree)
    folder.mkdir(parents=True, exist_ok=True)
    if build:
        _build(sharing, build, folder, log)
        linked += redirect_links(tree)
    for path in linked:
        sharing.supply(path)

    environment = paths.relocated_variables(sharing) | {"PWD": str(folder)}
    relocation = paths.Relocation(sharing)
    words = [relocation.word(word) for word in command]
    search_path = environment.get("PATH", os.environ.get("PATH", os.defpath))
    files = [*relocation.files, *programs.on_path(sharing, relocation.names, search_path)]
    files = [file for file in dict.fromkeys(files) if file_kinds.head(file, 1)]
    for file in files:
        programs.check(sharing, file, environment)

    pythons = imports.interpreters(files, search_path)
    environment["PYTHONPATH"] = imports.python_path(sharing, pythons, _given_python_path(environment))
    scripts = list(filter(file_kinds.is_script, files))
    for python in pythons:
        imports.check(sharing, python, " ".join(words), scripts, environment)
    return Arm(tree.name, words, environment, folder, f"commit {commit}", tuple(dict.fromkeys(tree.notes)))


def _given_python_path(environment: dict[str, str]) -> str:
    return environment.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


def _build(sharing: Sharing, build: str, folder: Path, log: Path) -> None:
    environment = paths.relocated_variables(sharing, is_build=True) | {"PWD": str(folder)}
    environment["PYTHONPATH"] = imports.python_path(sharing, (), _given_python_path(environment))
    relocation = paths.Relocation(sharing, is_build=True)
    line = relocation.word(build)
    for script in filter(file_kinds.is_script, relocation.files):
        programs.check(sharing, script, environment)
    if problem := processes.run(["sh", "-c", line], log, environment, folder).problem():
        raise KperfError(f"the build of {sharing.tree.name} {problem}:\n{processes.tail(log)}")
