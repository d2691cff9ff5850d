"""Two versions: of the reader that made a run's measurements, and of the advice that made its findings.

Each is a number for the code, and a hash of the data files. Comments and layout are not hashed.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from kperf.parsing import files

READER = 8  # raise it with any change to the code that gives other measurements for the same file
ADVICE = 2  # raise it with any change to the code that gives other findings for the same measurements

_READER_DATA = (
    "aten*.toml",
    "blocks.toml",
    "libraries.toml",
    "models.toml",
    "multiprocessors.toml",
    "ops.toml",
    "vocabulary.toml",
)
_ADVICE_DATA = ("backends.toml", "efficiencies.toml", "remedies.toml")
_PROSE_KEYS = ("assumes", "expected_if", "no_floor", "origin", "summary")  # their wording does not matter


@cache
def current() -> str:
    """Returns the reader's version. Traces are only compared if theirs are equal."""
    return f"{READER}.{_digest(_READER_DATA)}"


@cache
def current_advice() -> str:
    return f"{ADVICE}.{_digest(_ADVICE_DATA)}"


def is_older(read_by: str) -> bool:
    """A run that a newer kperf has read is left alone, since versions meet on a team's server."""
    return read_by != current() and _number(read_by) <= READER


def is_older_advice(advised_by: str | None) -> bool:
    return advised_by is None or (advised_by != current_advice() and _number(advised_by) <= ADVICE)


def _number(version: str) -> int:
    return int(version.partition(".")[0])


def _digest(patterns: Iterable[str]) -> str:
    documents = [files.read_toml(path) for pattern in patterns for path in sorted(files.DATA.glob(pattern))]
    return hashlib.sha256(json.dumps(_without_prose(documents)).encode()).hexdigest()[:8]


def _without_prose(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: key in _PROSE_KEYS or _without_prose(item) for key, item in value.items()}
    return [_without_prose(item) for item in value] if isinstance(value, list) else value
