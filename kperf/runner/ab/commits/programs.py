"""Refuses a program that reaches the checkout's code by itself: through the PATH, a path in a script, or its RPATH."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from kperf.errors import KperfError
from kperf.runner.ab.commits import file_kinds
from kperf.runner.ab.commits.paths import path_pattern
from kperf.runner.ab.commits.sharing import Sharing

SCRIPT_BYTES = 1 << 20  # that are read of a script


def on_path(sharing: Sharing, names: Iterable[str], search_path: str) -> list[Path]:
    """Returns the programs that the names mean on the arm's PATH."""
    programs = []
    for name in dict.fromkeys(names):
        usual = _in_checkout(sharing, shutil.which(name))
        if usual and not sharing.has(usual):
            raise sharing.refusal(usual, f"which is `{name}` on the PATH")
        if not (program := shutil.which(name, path=search_path)):
            continue
        if linked := _in_checkout(sharing, program):
            raise KperfError(
                f"`{name}` on the PATH is a link to {sharing.shown(linked)} in your checkout; "
                "give that path in its place, so that each commit runs its own"
            )
        programs.append(Path(program).absolute())
    return programs


def check(sharing: Sharing, file: Path, environment: Mapping[str, str]) -> None:
    """Refuses a script or a binary that has the checkout's path written into it."""
    if file_kinds.is_script(file):
        _check_script(sharing, file)
    elif file_kinds.head(file, 4) == file_kinds.ELF and (ldd := shutil.which("ldd")):
        done = subprocess.run([ldd, file], env={**os.environ, **environment}, capture_output=True, check=False)
        for library in re.findall(r"(?:=> |\t)(/.*) \(0x", os.fsdecode(done.stdout)):
            if path := _in_checkout(sharing, library):
                raise KperfError(
                    f"{file.name} loads {sharing.shown(path)} from your checkout; use --build to link it "
                    "in each commit's worktree, with an RPATH relative to $ORIGIN"
                )


def _check_script(sharing: Sharing, script: Path) -> None:
    text = os.fsdecode(file_kinds.head(script, SCRIPT_BYTES))
    code_lines = "\n".join(line for line in text.splitlines() if not re.match(r"\s*#(?!!)", line))
    for written in dict.fromkeys(path_pattern(sharing.tree.checkout).findall(code_lines)):
        expanded = re.sub(r"^(?:~|\$HOME|\$\{HOME\})(?=/)", lambda _: str(Path.home()), written)
        path = _in_checkout(sharing, expanded) if expanded.startswith("/") and "\0" not in expanded else None
        if path is None or not file_kinds.exists(path):
            continue
        if sharing.code_in(path, is_searched=sharing.has(path)):
            raise KperfError(
                f"{script.name} names {written}, so both commits would run your checkout's code; "
                "make that path relative to the working directory"
            )
        sharing.note_data(path)


def _in_checkout(sharing: Sharing, path: str | None) -> Path | None:
    """Returns the place in the checkout that a path leads to, unless that is in a virtual environment."""
    checkout = sharing.tree.checkout
    inside = file_kinds.within(Path(path).absolute(), checkout) if path else None
    if inside and (environment := file_kinds.environment_of(inside, checkout)):
        # An environment may hold a link back to the project's own program.
        real = inside.resolve()
        if real.is_relative_to(checkout) and not file_kinds.environment_of(real, checkout):
            return real
        if not sharing.has(environment):
            sharing.note_environment(environment)
        return None
    return inside
