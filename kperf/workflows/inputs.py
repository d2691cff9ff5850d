"""The files that some paths stand for, and faults in the options that they are to be read with."""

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
    """The files to read, and whether the user named each."""
    found: dict[Path, bool] = {}
    for path in paths:
        if not path.is_dir():
            found[path] = True
            continue
        for each in sorted(path.rglob("*"), key=lambda each: natural(str(each))):
            hidden = any(part.startswith(".") for part in each.relative_to(path).parts)
            wanted = each.is_file() and not hidden and not formats.is_exported(each) and formats.is_wanted(each)
            if wanted and not is_database(each):
                found.setdefault(each, False)
    companions = {companion for path in found for companion in formats.companions(path)}
    return {path: named for path, named in found.items() if path not in companions}


def is_skipped(error: KperfError, is_named: bool) -> bool:
    """A folder may hold other things beside its traces."""
    return isinstance(error, NotForIngest) and not is_named


def check_file(path: Path, is_database: bool = False) -> None:
    if not path.is_file() or is_database:
        raise InputError.at(path, None, "is not a file that can be ingested" if path.exists() else "no such file")
    formats.refuse_oversized(path)


def check_options(options: ReadOptions) -> None:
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
    return f"{f'[{number}/{total}] ' if total > 1 else ''}Reading {path} ({path.stat().st_size / 1e6:,.1f} MB)"
