"""Finds the paths in a command and in the environment, and makes those into the checkout lead into a worktree."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from kperf.runner.ab.commits import file_kinds
from kperf.runner.ab.commits.file_kinds import exists
from kperf.runner.ab.commits.sharing import Sharing

SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_NOT_INPUTS = ("PWD", "OLDPWD", "_", "TMPDIR")
_WORKING_FOLDER = re.compile(r"^(?:\$PWD\b|\$\{PWD\}|\$\(pwd\))")
_UNEXPANDED_END = re.compile(r"/[^/]*[$*?\[{].*")
_AFTER_CD = re.compile(r"""(?:^|[\s;&|(])(?:cd|pushd)\s+["']?$""")
_AFTER_SEARCH_PATH = re.compile(r"PATH=\S*$")
_AFTER_REDIRECTION = re.compile(r""">\s*["']?$""")
_AFTER_RM = re.compile(r"(?:^|[\s;&|(])rm\s[^;&|\n]*$")
_AT_COMMAND_START = re.compile(r"""(?:^|[;&|(\n]|\b(?:sh|bash|python[\d.]*|source)\s)\s*(?:\w+=\S*\s+)*["']?$""")
MAKES_ENVIRONMENT = re.compile(r"(?:-m venv|uv venv|virtualenv|(?:conda|mamba) create)\b")


def path_pattern(checkout: Path) -> re.Pattern[str]:
    """Returns a pattern whose group `path` is anything in a line for the shell that may be a path."""
    # The checkout's own name may hold characters that would otherwise end a path.
    whole = "|".join((re.escape(str(checkout)), r"\$\(pwd\)", r"\\ "))
    return re.compile(rf"""(?:(?<![^\s,])-[ILo](?=[./]))?(?P<path>(?:{whole}|[^\s'"`=:;,|&<>()])+)""")


class Relocation:
    """Rewrites the words of one command, in order, since a `cd` changes what the paths after it mean."""

    def __init__(self, sharing: Sharing, is_build: bool = False) -> None:
        self._sharing = sharing
        self._tree = sharing.tree
        self._is_build = is_build
        self._pattern = path_pattern(self._tree.checkout)
        self._folder = Path.cwd().resolve()
        self._makes_environment = False
        self._outputs: set[Path] = set()  # that the command removes or overwrites, so they must not be linked
        self.files: list[Path] = []  # that the command names, as the arm will find them
        self.names: list[str] = []  # that may be programs on the PATH

    def word(self, word: str) -> str:
        """Returns the word for the worktree. It may be a path, `--flag=path`, `VAR=path` or a line for the shell."""
        self._makes_environment = bool(MAKES_ENVIRONMENT.search(word))
        flag, equals, value = word.partition("=")
        if word and exists(self._folder / word):
            return self._path(word, "", str)
        if equals and " " in value and " " not in flag and exists(self._folder / value):
            return f"{flag}={self._path(value, f'{flag}=', str)}"
        quote: Callable[[str], str] = shlex.quote if " " in word else str
        parts = []
        position = 0
        for start, end in self._path_spans(word):
            is_quoted = word[:start].endswith(("'", '"'))
            parts += [word[position:start], self._path(word[start:end], word[:start], str if is_quoted else quote)]
            position = end
        return "".join(parts) + word[position:]

    def _path_spans(self, line: str) -> Iterator[tuple[int, int]]:
        position = 0
        while match := self._pattern.search(line, position):
            start, position = match.span("path")
            if line[:start].endswith(("'", '"')):  # a quoted path may hold spaces
                closing = line.find(line[start - 1], position)
                if closing > 0 and exists(self._folder / line[start:closing]):
                    position = closing
            yield start, position

    def _path(self, text: str, before: str, quote: Callable[[str], str]) -> str:
        """Returns what stands for one path. `before` is what precedes it in its word."""
        expanded = _WORKING_FOLDER.sub(".", text).replace("\\ ", " ")
        expanded = os.path.expanduser(os.path.expandvars(expanded))  # noqa: PTH111, which leaves an unknown user alone
        # Of `build/*.so` or `build/$NAME`, only the folder is known.
        unexpanded = None if exists(self._folder / expanded) else _UNEXPANDED_END.search(expanded)
        known = expanded[: unexpanded.start()] if unexpanded else expanded
        if not known or (text.startswith("/") and before.endswith((")", "`", ')"'))):
            return text
        if "/" not in known:
            self.names.append(known)
        path = file_kinds.normalised(self._folder / known)
        inside = file_kinds.within(path, self._tree.checkout)
        found_at = file_kinds.normalised(self._own_folder() / known)
        wanted = self._place(inside, before, is_absolute=Path(known).is_absolute()) if inside else path
        if not inside and not exists(path):
            return text
        if _AFTER_CD.search(before):
            self._folder = inside or path
        self.files.append(wanted)
        return text if found_at == wanted else quote(str(wanted)) + expanded[len(known) :]

    def _own_folder(self) -> Path:
        return self._tree.own(self._folder) if self._folder.is_relative_to(self._tree.checkout) else self._folder

    def _place(self, path: Path, before: str, is_absolute: bool) -> Path:
        """Returns where the arm is to find a path of the checkout, after putting it there if need be."""
        own = self._tree.own(path)
        environment = file_kinds.environment_of(path, self._tree.checkout)
        if self._is_build:
            # What a build names may be its output, and a copy from the checkout would pass for up to date.
            if environment and not self._makes_environment:
                self._sharing.supply(path)
            elif not exists(own) and _AT_COMMAND_START.search(before) and self._sharing.is_driver(path):
                self._sharing.copy_driver(path)
            return own
        if _AFTER_RM.search(before) or (_AFTER_REDIRECTION.search(before) and not is_absolute):
            self._outputs.add(path)
        if not self._outputs.isdisjoint((path, *path.parents)):
            return own
        if _AFTER_REDIRECTION.search(before):
            return path
        if _AFTER_SEARCH_PATH.search(before):
            return search_folder(self._sharing, path, "a search path of the command")
        self._sharing.supply(path, is_searched=bool(_AFTER_CD.search(before)))
        if is_absolute and not exists(own):
            self._tree.notes.append(f"{self._sharing.shown(path)} is taken for an output, and goes to your checkout.")
            return path
        return own


def search_folder(sharing: Sharing, folder: Path, variable: str) -> Path:
    """Returns what replaces a folder of the checkout in a search path.

    A library that the worktree's folder lacks is refused, since the search might go on to an installed copy.
    """
    own = sharing.tree.own(folder)
    environment = file_kinds.environment_of(folder, sharing.tree.checkout)
    if environment and not sharing.has(environment):
        sharing.note_environment(environment)
        return folder
    if not folder.is_dir():
        return own
    if variable == "PATH":  # it may hold unrelated tools, so only one that the command names is refused
        for program in sorted(folder.iterdir()):
            if file_kinds.is_program(program) and not sharing.has(program):
                sharing.tree.notes.append(
                    f"{sharing.shown(program)} is only in your checkout, so it is not on the PATH."
                )
    else:
        if not exists(own) and (code := sharing.code_in(folder, is_searched=True)):
            raise sharing.refusal(code, f"on {variable}")
        for library in sorted(folder.glob("*.so*")):
            if file_kinds.is_program(library) and not sharing.has(library):
                raise sharing.refusal(library, f"on {variable}")
    return own


def relocated_variables(sharing: Sharing, is_build: bool = False) -> dict[str, str]:
    """Returns the variables that name paths in the checkout, with their values for the worktree."""
    changed = {}
    for name, value in os.environ.items():
        if name in _NOT_INPUTS or name.startswith(("KPERF_", "GIT_")):
            continue
        entries = re.split(r"([: ])" if name == "LD_PRELOAD" else "(:)", value)
        relocated = "".join(_entry(sharing, name, entry, is_build) for entry in entries)
        if relocated != value:
            changed[name] = relocated
    return changed


def _entry(sharing: Sharing, name: str, entry: str, is_build: bool) -> str:
    tree = sharing.tree
    is_path = entry.startswith("/") or (name in (*SEARCH_PATHS, "LD_PRELOAD") and entry.strip(": "))
    if not is_path or not (path := file_kinds.within(Path.cwd().resolve() / entry, tree.checkout)):
        return entry
    if not entry.startswith("/") and not exists(path):
        return entry
    environment = file_kinds.environment_of(path, tree.checkout)
    if sharing.has(path) and name not in SEARCH_PATHS:
        return str(tree.own(path))
    if is_build:
        is_code = name in SEARCH_PATHS or (path.is_file() and file_kinds.is_code(path))
        return str(tree.own(path)) if is_code and not environment else entry
    if name in SEARCH_PATHS:
        return str(search_folder(sharing, path, name))
    if environment:
        sharing.note_environment(environment)
    elif path.is_file() and file_kinds.is_code(path):
        raise sharing.refusal(path, f"which {name} names")
    else:  # such a folder is often a cache, whose binaries are no reason to refuse
        tree.notes.append(f"{name} names {sharing.shown(path)}, which comes from your checkout.")
    return entry
