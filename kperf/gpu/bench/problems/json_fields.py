"""Converts the JSON of a definition, a workload or a solution to its type, with errors that name the field."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kperf.errors import InputError

T = TypeVar("T")


def convert(document: Any, kind: type[T], what: str, path: Path, line: int | None = None) -> T:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        problem = _with_key(str(error), document, kind)
        raise InputError.at(path, line, f"is not a valid {what}: {problem}; correct that field") from error


def _with_key(message: str, document: Any, kind: type) -> str:
    """msgspec writes `$.axes[...]` for an entry of a dict, so this finds the entry that fails in the same way."""
    if field := re.search(r"\$\.(\w+)\[\.\.\.\]", message):
        for key, value in document[field[1]].items():
            try:
                msgspec.convert(document | {field[1]: {key: value}}, kind, strict=False)
            except msgspec.ValidationError as error:
                if str(error) == message:
                    return message.replace("[...]", f".{key}", 1)
    return message
