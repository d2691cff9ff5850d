"""Resolves what a user typed, a name or a glob, to the names that exist."""

import fnmatch
from collections.abc import Collection

from kperf.errors import NoMatch, suggest
from kperf.records.names import natural

_MAX_LISTED = 12  # choices in an error message


def choose(noun: str, pattern: str, choices: Collection[str]) -> list[str]:
    """Returns the choice of that name, or else those that the glob matches.

    For a regime, `decode` also finds `decode C=1`.
    """
    if pattern in choices:
        return [pattern]
    matches = [choice for choice in choices if fnmatch.fnmatchcase(choice, pattern)]
    if not matches and noun != "run":
        folded = pattern.casefold()
        matches = [choice for choice in choices if choice.casefold() == folded]
        if not matches and noun == "regime":
            matches = [choice for choice in choices if choice.casefold().startswith(f"{folded} ")]
    if matches:
        return sorted(matches, key=natural)
    listed = ", ".join(map(repr, sorted(choices, key=natural)[:_MAX_LISTED])) + (
        ", …" if len(choices) > _MAX_LISTED else ""
    )
    exist = f"there are {listed}" if choices else "there is none"
    raise NoMatch(f"no {noun} matches {pattern!r}{suggest(pattern, choices)}; {exist}")
