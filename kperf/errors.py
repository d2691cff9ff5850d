"""Errors for the user. Each message says what is wrong, where, and what to do."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class KperfError(Exception):
    """Bad input or usage. The CLI prints it without a traceback and exits with 2."""


class InputError(KperfError):
    """One or more faults in a file."""

    path: Path | None = None  # set once the message names the file

    @classmethod
    def at(cls, path: Path, line: int | None, problem: str) -> "InputError":
        return cls.listing(path, [(line or 0, problem)])

    @classmethod
    def listing(cls, path: Path, faults: Iterable[tuple[int, str]]) -> "InputError":
        error = cls(
            "\n".join(f"{path}:{line}: {problem}" if line else f"{path}: {problem}" for line, problem in sorted(faults))
        )
        error.path = path
        return error

    @classmethod
    def too_many(cls, path: Path, limit: int) -> "InputError":
        return cls.at(path, None, f"has more measurements than the limit of {limit:,}; split it")


class NotForIngest(InputError):
    """The file is in no known format, or is a trace of a process that never used a GPU. In a folder, it is skipped."""


class NoMatch(KperfError):
    """Nothing has that name."""


class DatabaseError(KperfError):
    """The database cannot be opened, read or written."""


class ReadOnly(DatabaseError):
    """The database can be read, but not written to."""


class NoDatabase(DatabaseError):
    """Nothing has been ingested there yet."""


def closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the choice that `word` is most likely a misspelling of, or None."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a "did you mean" clause for a message about an unknown name, or "" if no choice is close."""
    match = closest_match(word, choices)
    return f" (did you mean {match!r}?)" if match else ""
