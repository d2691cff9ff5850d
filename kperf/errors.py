"""Errors that are meant for the user: each says what is wrong, where, and what to do."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class KperfError(Exception):
    """Bad input or usage. The CLI prints it without a traceback and exits with 2."""


class InputError(KperfError):
    """One or more faults in a file."""

    path: Path | None = None  # once the message names it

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
    """No reader recognises the file, or it is a trace of a process that never used a GPU."""


class NoMatch(KperfError):
    """Nothing has that name."""


class DatabaseError(KperfError):
    """The database cannot be opened, read or written."""


class ReadOnly(DatabaseError):
    """The database can be read, but not written to."""


class NoDatabase(DatabaseError):
    """Nothing has been ingested there yet."""


def near(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` most likely is a slip for."""
    by_folded = {choice.casefold(): choice for choice in choices}
    found = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[found[0]] if found else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A clause to append to a message about an unknown name; empty where nothing is near."""
    match = near(word, choices)
    return f" (did you mean {match!r}?)" if match else ""
