"""Puts a site into its folder: all of it or nothing, and only over a site that kperf wrote."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from uuid import uuid4

from kperf.errors import KperfError

MANIFEST = ".kperf-site.json"  # lists the files that the next site may replace


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files that kperf wrote there. Raises unless the folder is new, empty or such a site."""
    if Path.cwd().is_relative_to(folder.resolve()):
        raise KperfError(f"{folder} would be replaced, but the current directory is in it; publish from outside it")
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise KperfError(f"{folder} is a file; name a folder, or write one file with `kperf report`")
    if not any(folder.iterdir()):
        return set()
    try:
        return {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise KperfError(
            f"{folder} is not a site that kperf wrote, so it is left alone; name a new or empty folder"
        ) from error


def replace(folder: Path, files: Mapping[str, str]) -> list[str]:
    """Writes the files, and returns the names of what others had added, such as CNAME or .git, which stays."""
    own = own_files(folder)
    target = folder.resolve()
    entries = list(target.iterdir()) if target.exists() else []
    kept = sorted(entry.name for entry in entries if entry.name not in own or entry.is_dir())
    if taken := [name for name in kept if name in files]:
        raise KperfError(f"{folder / taken[0]} was not written by kperf, and a page needs its name; move it away")
    new = target.with_name(f".{target.name[:100]}.new-{uuid4().hex[:8]}")
    old = target.with_name(f".{target.name[:100]}.old-{uuid4().hex[:8]}")
    try:
        new.mkdir(parents=True)
        for name, text in {**files, MANIFEST: json.dumps({"files": sorted(files)}, indent=1)}.items():
            (new / name).write_text(text, encoding="utf-8", errors="replace")
        if target.exists():
            shutil.copymode(target, new)
        _swap(target, new, old, kept)
    except OSError as error:
        raise KperfError(f"cannot write {folder}: {error.strerror}. Nothing was changed") from error
    finally:
        _remove(new, {*files, MANIFEST})
    _remove(old, own)
    return kept


def _swap(target: Path, new: Path, old: Path, kept: list[str]) -> None:
    """Renames `new` to the target, with the entries that stay. After an error or Ctrl-C, each move is undone."""
    moves = [(target / name, new / name) for name in kept]
    moves += [(target, old)] if target.exists() else []
    done: list[tuple[Path, Path]] = []
    try:
        for source, destination in [*moves, (new, target)]:
            done.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(done):
            if not os.path.lexists(source):
                destination.rename(source)
        raise


def _remove(folder: Path, names: set[str]) -> None:
    """Removes the named files, and then the folder if nothing else is in it."""
    if not folder.is_dir():
        return
    for entry in folder.iterdir():
        if entry.name in names:
            entry.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()
