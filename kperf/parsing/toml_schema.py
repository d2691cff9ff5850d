"""Reads a TOML file into a typed schema. An unknown table or key is an error that gives its line and a near match.

Names may be in any letter case. A schema's field `rest` collects the keys that resemble none of its other fields.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

import msgspec

from kperf.errors import InputError, closest_match, suggest
from kperf.parsing import files
from kperf.parsing.toml_layout import Place, lines_of_keys

# One file may serve several options, so each option ignores the others' tables.
_TABLES = ("site", "op", "aten", "budget", "hardware", "source", "family", "block")
_TYPO_SIMILARITY = 0.8  # a key this close to a field is a typo, and does not go into `rest`


class Schema(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


def described(words: str, **limits: Any) -> msgspec.Meta:
    """Returns a field's constraints, with `words` that complete the error message "… must be"."""
    return msgspec.Meta(description=words, **limits)


Text = Annotated[str, described("text in quotes")]
Positive = Annotated[float, described("a positive number, without quotes", gt=1e-6, lt=1e12)]
T = TypeVar("T", bound=Schema)


@dataclass
class Document(Generic[T]):
    path: Path
    content: T
    _reader: "_Reader"

    def faults(self, problems: list[tuple[Place, str]]) -> InputError:
        """Returns an error for faults that only the caller can detect. A place is a path into `content`."""
        self._reader.read(type(self.content))
        lines = self._reader.lines_of_content
        return InputError.listing(self.path, [(lines.get(place, 1), problem) for place, problem in problems])


def load(path: Path, schema: type[T]) -> Document[T]:
    text = files.read_text(path)
    reader = _Reader(text, files.read_toml(path, text))
    try:
        return Document(path, msgspec.convert(reader.raw, schema), reader)
    except msgspec.ValidationError:  # msgspec reports only the first fault, and rejects other letter cases
        tidied = reader.read(schema)
    if reader.problems:
        raise InputError.listing(path, reader.problems)
    return Document(path, msgspec.convert(tidied, schema), reader)


@dataclass
class _Reader:
    text: str
    raw: dict[str, Any]
    problems: list[tuple[int, str]] = field(default_factory=list)
    lines_of_content: dict[Place, int] = field(default_factory=dict)

    @cached_property
    def _lines(self) -> dict[Place, int]:
        return lines_of_keys(self.text)

    def _line(self, place: Place) -> int:
        """Returns the line of a place. Inside an inline table or list, that is the line of its key."""
        return next((self._lines[place[:end]] for end in range(len(place), 0, -1) if place[:end] in self._lines), 1)

    def _fault(self, place: Place, problem: str) -> None:
        self.problems.append((self._line(place), problem))

    def read(self, schema: type[Schema]) -> Any:
        return self._value([((), self.raw)], schema, ())

    def _value(self, parts: list[tuple[Place, Any]], kind: Any, target: Place) -> Any:
        """Returns the value with its names normalised, and records its faults.

        `parts` holds the place and value of each spelling of one name, such as [[budget]] and [[Budget]].
        """
        place, value = parts[0]
        self.lines_of_content[target] = self._line(place)
        kind = _branch(kind, value)
        is_table = isinstance(kind, type) and issubclass(kind, Schema)
        if is_table or get_origin(kind) is dict:
            if all(isinstance(part, dict) for _, part in parts):
                return self._table(parts, kind, target)
            return self._fault(place, f"{_name(place)} must be a table, such as [{_name(place)}.name]")
        if get_origin(kind) is list:
            if all(isinstance(part, list) for _, part in parts):
                items = [((*where, index), item) for where, part in parts for index, item in enumerate(part)]
                items.sort(key=lambda item: self._line(item[0]))
                return [
                    self._value([item], get_args(kind)[0], (*target, position)) for position, item in enumerate(items)
                ]
            return self._fault(place, f"{_name(place)} must be a list; for tables, write [[{_name(place)}]]")
        if len(parts) > 1:
            self._fault(parts[1][0], f"{_name(place)} is given twice, in different letter case")
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            words = get_args(kind)[1].description if get_origin(kind) is Annotated else f"another type ({error})"
            self._fault(place, f"{_name(place)} must be {words}, not {value!r:.60}")
        return value

    def _table(self, parts: list[tuple[Place, Any]], kind: Any, target: Place) -> dict[str, Any]:
        is_open = get_origin(kind) is dict
        fields = {} if is_open else {info.encode_name: info for info in msgspec.structs.fields(kind)}
        takes_rest = fields.pop("rest", None) is not None
        spellings: dict[str, list[tuple[Place, Any]]] = {}
        for place, table in parts:
            for key, value in table.items():
                name = key.strip().lower() if key.strip().lower() in fields else key
                spellings.setdefault(name, []).append(((*place, key), value))
        content: dict[str, Any] = {}
        for name, occurrences in spellings.items():
            if is_open or name in fields:
                content[name] = self._value(
                    occurrences, get_args(kind)[1] if is_open else fields[name].type, (*target, name)
                )
            elif takes_rest and not closest_match(name, fields, cutoff=_TYPO_SIMILARITY):
                content.setdefault("rest", {})[name] = occurrences[0][1]
            elif target or name.lower() not in _TABLES:
                noun = "key" if target or not isinstance(occurrences[0][1], dict | list) else "table"
                choices = suggest(name, fields) or f"; there are {', '.join(fields)}"
                self._fault(occurrences[0][0], f"unknown {noun} {name!r}{choices}")
        for name in (name for name, info in fields.items() if info.required and name not in content):
            self._fault(parts[0][0], f"{_name(parts[0][0])} has no {name}; add it")
        return content


def _name(place: Place) -> str:
    return next((part for part in reversed(place) if isinstance(part, str)), "the file")


def _branch(kind: Any, value: Any) -> Any:
    """Returns the member of a union that has the value's form."""
    if get_origin(kind) in (Annotated, list, dict, None):
        return kind
    members = [member for member in get_args(kind) if member is not type(None)]

    def form(member: Any) -> Any:
        return dict if isinstance(member, type) and issubclass(member, Schema) else get_origin(member)

    wanted = type(value) if isinstance(value, list | dict) else Annotated
    return next((member for member in members if form(member) is wanted), members[0])
