"""Turns what a user typed, a name or a glob, into the names that exist."""

import fnmatch
from collections.abc import Collection

from kperf.errors import NoMatch, suggest
from kperf.records.names import natural


def choose(noun: str, pattern: str, choices: Collection[str]) -> list[str]:
    """The choice of that name, else those that the glob matches. `decode` also finds the regime `decode C=1`."""
    if pattern in choices:
        return [pattern]
    found = [choice for choice in choices if fnmatch.fnmatchcase(choice, pattern)]
    if not found and noun != "run":
        folded = pattern.casefold()
        found = [choice for choice in choices if choice.casefold() == folded]
        found = found or [
            choice for choice in choices if noun == "regime" and choice.casefold().startswith(f"{folded} ")
        ]
    if found:
        return sorted(found, key=natural)
    listed = ", ".join(map(repr, sorted(choices, key=natural)[:12])) + (", …" if len(choices) > 12 else "")
    exist = f"there are {listed}" if choices else "there is none"
    raise NoMatch(f"no {noun} matches {pattern!r}{suggest(pattern, choices)}; {exist}")
