"""Reads plan files: a list of kernel names, a text plan of numbered groups, or JSON with `groups[].kernels[]`."""

import re
from pathlib import Path
from typing import Any

from kperf.errors import InputError
from kperf.ingest.csv_table import CsvTable
from kperf.parsing import files
from kperf.records import Plan, names

_GROUP = re.compile(r"g\d+\s+\S+\s+\[[^\]]*\]\s+(.*)", re.I)
_JOINED = re.compile(r"(?:^|\+)\s*([^\s+(][^\s+]*)")
_TITLES = ("kernel", "kernels", "kernel_name", "name")
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_NAME = re.compile(r"[\w$.:/@*?-]+")
_MAX_TITLE_LINES = 3  # a list may begin with a title


def read_plan(path: Path) -> Plan:
    text = files.read_text(path)
    warnings: list[str] = []
    if text.lstrip().startswith(("{", "[")):
        kernels = _from_json(path, files.read_json(path, text))
    else:
        lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
        kernels = (
            _from_groups(lines, warnings) or _from_table(path, text, warnings) or _from_list(path, lines, warnings)
        )
    if not kernels:
        raise InputError.at(path, None, "names no kernels; list one per line")
    return Plan(list(dict.fromkeys(kernels)), warnings=warnings)


def _from_groups(lines: list[tuple[int, str]], warnings: list[str]) -> list[str]:
    """Returns the kernels of numbered groups. They are joined by `+`, and a group such as `(copy)` has none."""
    groups = [match[1] for _, line in lines if (match := _GROUP.match(line))]
    if groups:
        malformed = (number for number, line in lines if re.match(r"(?i)g\d+\s", line) and not _GROUP.match(line))
        warnings += [
            f"line {number} is left out: a group reads `g0001 block [node] kernel + kernel`." for number in malformed
        ]
    return [name for rest in groups for name in _JOINED.findall(re.split(r"\s\w+=", rest)[0])]


def _from_table(path: Path, text: str, warnings: list[str]) -> list[str]:
    table = CsvTable.find(path, text, lambda columns: not columns.isdisjoint(_TITLES))
    if table is None:
        return []
    column = next(title for title in _TITLES if title in table.columns)
    kernels = [row.cells[column] for row in table.rows(ragged=True) if row.cells[column]]
    warnings += table.warnings
    return kernels


def _from_list(path: Path, lines: list[tuple[int, str]], warnings: list[str]) -> list[str]:
    kernels: list[str] = []
    faults: list[tuple[int, str]] = []
    for number, line in lines:
        line = _BULLET.sub("", re.sub(r"(^|\s)#.*", "", line))
        if not kernels and (line.lower() in _TITLES or line.endswith(":")):
            continue
        # Commas inside a C++ signature do not separate names.
        for item in [line] if re.search("[<(]", line) else re.split(r"[,;\t]", line):
            name = item.strip(" \"'`,;\xa0")
            if _NAME.fullmatch(name) or (re.search(r"\w[<(]", name) and _NAME.fullmatch(names.short_name(name))):
                kernels.append(name)
            elif name and (kernels or faults or number > _MAX_TITLE_LINES):
                faults.append(
                    (number, f"{name[:60]!r} is not a kernel name; list one per line, and start notes with #")
                )
            elif name:
                warnings.append(f"line {number}: {name[:60]!r} is not a kernel name, so it is read as a title.")
    if faults:
        raise InputError.listing(path, faults)
    return kernels


def _from_json(path: Path, document: Any) -> list[str]:
    try:
        top = files.folded(document) if isinstance(document, dict) else {"kernels": document}
        listed = [item for group in top.get("groups", [top]) for item in _list(files.folded(group).get("kernels"))]
        tables = (files.folded(item) if isinstance(item, dict) else {"name": item} for item in listed)
        return [next(table[key] for key in ("name", "kernel", "func") if key in table).strip() for table in tables]
    except (AttributeError, TypeError, RuntimeError, StopIteration) as error:
        raise InputError.at(path, None, 'a JSON plan looks like {"groups": [{"kernels": ["name"]}]}') from error


def _list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
