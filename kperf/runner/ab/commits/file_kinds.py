"""Tells code, which must be a commit's own, from data and virtual environments, which both arms may share."""

import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

DRIVER_SUFFIXES = (".py", ".sh")
_SOURCE_SUFFIXES = (*DRIVER_SUFFIXES, ".bash", ".pl", ".rb", ".js", ".jl", ".lua", ".c", ".cc", ".cpp", ".cu", ".ptx")
_COMPILED_NAME = re.compile(r"\.(so(\.\d+)*|dylib|pyd|pyc|pyz|a|o|jar|whl|wasm|cubin|fatbin|hsaco)$")
ELF = b"\x7fELF"
_PROGRAM_STARTS = (ELF, b"#!", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # the last two are Mach-O
_MOST_ENTRIES = 5000  # that are looked at in a folder, which may be a data set of millions


def head(path: Path, size: int) -> bytes:
    """Returns the start of a regular file, and nothing for anything else."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def is_program(path: Path) -> bool:
    """Returns whether it is a binary, a library or a script with a `#!` line."""
    return bool(_COMPILED_NAME.search(path.name)) or head(path, 4).startswith(_PROGRAM_STARTS)


def is_code(path: Path) -> bool:
    return is_program(path) or path.suffix in _SOURCE_SUFFIXES


def is_script(path: Path) -> bool:
    return path.suffix in DRIVER_SUFFIXES or head(path, 2) == b"#!"


def first_file(folder: Path, is_wanted: Callable[[Path], bool]) -> Path | None:
    """Returns the wanted file that is nearest to the top of the folder."""
    folders = deque([folder])
    seen = 0
    while folders and seen < _MOST_ENTRIES:
        with suppress(OSError):
            for path in sorted(folders.popleft().iterdir())[:_MOST_ENTRIES]:
                seen += 1
                if path.is_dir():
                    if path.name not in (".git", "__pycache__"):
                        folders.append(path)
                elif is_wanted(path):
                    return path
    return None


def environment_of(path: Path, checkout: Path) -> Path | None:
    """Returns the virtual or conda environment below the checkout that holds the path."""
    for folder in (path, *path.parents):
        if folder == checkout:
            break
        if exists(folder / "pyvenv.cfg") or exists(folder / "conda-meta"):
            return folder
    return None


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110, which unlike Path.exists takes any word of a command


def normalised(path: Path) -> Path:
    return Path(os.path.normpath(path))


def within(path: Path, checkout: Path) -> Path | None:
    """Returns the path in the checkout that an absolute path leads to.

    Links are followed only until they enter the checkout: `.venv/bin/python` leads out of it again.
    """
    for _ in range(40):  # as many links as Linux follows
        path = normalised(path)
        if path.is_relative_to(checkout):
            return path
        link = next((part for part in (*reversed(path.parents), path) if os.path.islink(part)), None)  # noqa: PTH114
        if link is None:
            break
        path = link.parent / link.readlink() / path.relative_to(link)
    return None
