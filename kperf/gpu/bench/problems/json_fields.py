"""Converts the JSON of a definition, a workload or a solution to its type, with errors that name the field."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kperf.errors import InputError

T = TypeVar("T")


def convert(document: Any, kind: type[T], what: str, path: Path, line: int | None = None) -> T:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError.at(path, line, f"is not a valid {what}: {error}; correct that field") from error
