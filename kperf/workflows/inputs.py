"""Expands the user's paths into files to read, and validates those files and the read options."""

from collections.abc import Callable, Iterable
from pathlib import Path

from kperf.errors import InputError, KperfError, NotForIngest
from kperf.ingest import formats
from kperf.ingest.results import result_rows
from kperf.records import ReadOptions
from kperf.records.names import natural
from kperf.roofline.ops import OpLibrary
from kperf.trace.model import step_limits
from kperf.trace.ops import aten, site_rules
from kperf.trace.steps import marks

NOTHING_READ = "found no file that kperf can read; docs/formats.md lists the formats"


def expand(paths: Iterable[Path], is_database: Callable[[Path], bool] = lambda path: False) -> dict[Path, bool]:
    """Maps each file to read to whether the user named it, as opposed to its being found in a folder."""
    is_named: dict[Path, bool] = {}
    for path in paths:
        if not path.is_dir():
            is_named[path] = True
            continue
        for file in sorted(path.rglob("*"), key=lambda file: natural(str(file))):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            is_wanted = file.is_file() and not is_hidden and not formats.is_exported(file) and formats.is_wanted(file)
            if is_wanted and not is_database(file):
                is_named.setdefault(file, False)
    companions = {companion for path in is_named for companion in formats.companions(path)}
    return {path: named for path, named in is_named.items() if path not in companions}


def is_skipped(error: KperfError, is_named: bool) -> bool:
    """Returns whether to skip a file instead of failing. A folder may contain other files besides traces."""
    return isinstance(error, NotForIngest) and not is_named


def check_file(path: Path, is_database: bool = False) -> None:
    if not path.is_file() or is_database:
        raise InputError.at(path, None, "is not a file that can be ingested" if path.exists() else "no such file")
    formats.refuse_oversized(path)


def check_options(options: ReadOptions) -> None:
    """Raises if an option, or a file that it names, is invalid."""
    result_rows.check(options)
    if options.model_config:
        step_limits.read(options)
    if options.sites:
        site_rules.read_rules(options.sites)
    if options.ops:
        OpLibrary(options.ops)
        aten.AtenTable(options.ops)
    if options.regime_pattern:
        marks.compile_pattern(options.regime_pattern)


def progress_line(path: Path, number: int, total: int) -> str:
    counter = f"[{number}/{total}] " if total > 1 else ""
    return f"{counter}Reading {path} ({path.stat().st_size / 1e6:,.1f} MB)"
