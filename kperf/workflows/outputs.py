"""Writes a command's output file atomically, without ever destroying an input file."""

import filecmp
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from sqlalchemy import select

from kperf.db import schema
from kperf.db.store import Store
from kperf.errors import KperfError, NoDatabase

_REPORT_SUFFIXES = (".html", ".htm", ".md", ".markdown")  # never inputs, so they need no backup
_EXPORT_HEADER = b"exported_from_sha256 = "


def write(store: Store, path: Path, text: str) -> Path | None:
    """Writes the file. If it replaces one that may have been an input, returns the path of that file's backup."""
    data = text.encode()
    if store.is_at(path):
        raise KperfError(f"{path} is the database; write to another file")
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(data)
        return None
    target = path.resolve()
    differs = target.exists() and (target.stat().st_size != len(data) or target.read_bytes() != data)
    if differs:
        _check_not_a_source(store, target)
    temporary = target.with_name(f".{target.name[:100]}.{uuid4().hex[:8]}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        needs_backup = differs and target.stat().st_size and target.suffix.lower() not in _REPORT_SUFFIXES
        backup = _back_up(target) if needs_backup else None
        temporary.replace(target)
    except OSError as error:
        raise KperfError(f"cannot write {path}: {error.strerror}. Nothing was changed") from error
    finally:
        temporary.unlink(missing_ok=True)
    return backup


def _check_not_a_source(store: Store, path: Path) -> None:
    """Raises if the file is the source of a stored run. A file written by `export` is a copy, and may be replaced."""
    with path.open("rb") as file:
        if file.read(len(_EXPORT_HEADER)) == _EXPORT_HEADER:
            return
    run = schema.run.c
    run_file = schema.run_file.c
    is_trace = run_file.role.in_(["capture", "shapes_from"])
    traces = select(run.name, run_file.path).join(schema.run_file).where(is_trace)
    with suppress(NoDatabase), store.reading() as connection:
        for name, stored in connection.execute(select(run.name, run.source_path).union_all(traces)):
            if store.located(stored).is_file() and store.located(stored).samefile(path):
                raise KperfError(f"{path} is the source of run {name}; write to another file")


def _back_up(path: Path) -> Path:
    """Copies the file to NAME.bak, NAME.bak2, …. No backup is overwritten, and an identical one is reused."""
    names = (path.with_name(f"{path.name}.bak{number if number > 1 else ''}") for number in count(1))
    copy = next(name for name in names if not name.exists() or filecmp.cmp(name, path, shallow=False))
    if not copy.exists():
        try:
            shutil.copy2(path, copy)
        except OSError:
            copy.unlink(missing_ok=True)
            raise
    return copy
