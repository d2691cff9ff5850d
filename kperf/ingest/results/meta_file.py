"""Reads a night's `meta.json`: its commit, date, GPU and versions."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import InputError
from kperf.parsing import files
from kperf.records import Reading
from kperf.records.nights import Setting

_FILE_NAMES = ("meta.json", "metadata.json")
# The spellings of each field, best first, without case or punctuation. A nested key is joined to its parent's.
_SPELLINGS = {
    "commit": "commit commitsha commithash commitid gitcommit gitcommitsha gitcommithash gitcommitid gitsha githash "
    "githubsha headsha sha gitrevision gitrev revision rev",
    "date": "date datetime timestamp rundate runtimestamp startedat starttime createdat created",
    "gpu": "gpu gpus gpuname gpusname gpumodel gputype devicename device hardware accelerator",
    "subject": "subject",
    "series": "series",
}
_ENVIRONMENT = ("environment", "env", "versions", "system", "software")
_PACKAGES = ("packages", "dependencies", "pip", "pipfreeze", "requirements")
# The keys of these objects count as if they were at the top.
_SECTIONS = (*_ENVIRONMENT, "meta", "metadata", "run", "info", "hardware", "machine", "host")
_VERSION_KEY = re.compile(r"cuda|rocm|hip|driver|cudnn|nccl|(py)?torch|triton|python|image|.+version")
_DEVICE_INDEX = re.compile(r"(cuda|hip|gpu)?:?\d*", re.I)  # says where a program ran, and not on what
_MAX_NAME_CHARS = 250
_MIN_EPOCH_MS = 1e11


class Meta(NamedTuple):
    commit: str | None
    measured_at: datetime | None  # UTC; midnight if only the day is known
    gpu: str | None
    subject: str | None
    series: str | None
    settings: list[Setting]
    warnings: list[str]


def recognises(path: Path) -> bool:
    """Returns whether the file describes a night. A damaged one does, so that its night is not stored without it."""
    if path.name.lower().removesuffix(".gz") not in _FILE_NAMES:
        return False
    try:
        document = files.read_json(path)
    except InputError:
        return True
    return isinstance(document, dict) and bool(_fields(document))


def read(path: Path) -> Meta:
    text = files.read_text(path)
    document = files.read_json(path, text)
    if not isinstance(document, dict):
        raise InputError.at(path, 1, 'is not a JSON object; write it as {"commit": …, "date": …, "gpu": …}')
    fields = _fields(document)

    def fault(field: str, problem: str) -> InputError:
        key, value = fields[field]
        position = text.find(json.dumps(key))
        line = text.count("\n", 0, position) + 1 if position >= 0 else None
        return InputError.at(path, line, f"{key} is {value!r:.60}, {problem}")

    def name(field: str) -> str | None:
        if field not in fields:
            return None
        value = fields[field][1]
        if not (isinstance(value, str) and value.isprintable() and len(value) <= _MAX_NAME_CHARS):
            raise fault(field, f"which cannot name a {field}; write one name, in quotes")
        return value

    measured_at = moment(fields["date"][1]) if "date" in fields else None
    if "date" in fields and measured_at is None:
        raise fault("date", "which is not a date with the year first; write it as 2026-08-22 or 2026-08-22T18:30:00Z")
    warnings = [f"{path.name} has no key for the {field}." for field in ("commit", "date") if field not in fields]
    settings = list(_settings(document))
    return Meta(name("commit"), measured_at, name("gpu"), name("subject"), name("series"), settings, warnings)


def applied(reading: Reading, meta: Meta) -> Reading:
    """Returns the reading with what `meta` adds. A GPU that the results themselves name is kept."""
    rows = [
        row if row.subject.gpu or not meta.gpu else row._replace(subject=row.subject._replace(gpu=meta.gpu))
        for row in reading.measurements
    ]
    measured_at = meta.measured_at or reading.measured_at
    if reading.measured_at and measured_at == datetime.combine(reading.measured_at, time()):
        measured_at = reading.measured_at  # its time of day orders two runs of one date
    impls = {row.subject.impl.casefold() for row in rows if row.subject.impl}
    subject = meta.subject if meta.subject and meta.subject.casefold() in impls else None
    warnings = [*reading.warnings, *meta.warnings]
    if impls and meta.subject and not subject:  # it may be the commit's subject line
        warnings.append(f"Ignored the night's subject {meta.subject!r:.60}, which is not an implementation.")
    return replace(
        reading,
        measurements=rows,
        commit=meta.commit,
        measured_at=measured_at,
        subject=reading.subject or subject,
        series=meta.series,
        environment=meta.settings,
        warnings=warnings,
    )


def moment(value: Any) -> datetime | None:
    """Returns the time in UTC, from ISO 8601, RFC 2822 or Unix time. A date such as 01/02/2026 gives None."""
    text = re.sub(r"\s*(UTC|GMT)$", "+00:00", str(value).strip())
    parsed = None
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"\d{10}(\d{3})?(\.\d*)?", text):
            parsed = datetime.fromtimestamp(float(text) / (1e3 if float(text) >= _MIN_EPOCH_MS else 1), UTC)
        elif year_first := re.match(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)", text):
            year, month, day = map(int, year_first.groups())
            clock = re.sub(r" (?=[-+]\d)", "", text[year_first.end() :])
            parsed = datetime.fromisoformat(f"{year:04}-{month:02}-{day:02}{clock}")
        elif re.match(r"\d{8}(T|$)", text):
            parsed = datetime.fromisoformat(text)
        elif re.search(r"\b\d{4}\b", text):
            parsed = parsedate_to_datetime(str(value) if ":" in text else f"{text} 00:00")
        if parsed and parsed.tzinfo:
            return parsed.astimezone(UTC).replace(tzinfo=None)
        return parsed
    return None


def _spelling(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value that is set, with the keys that lead to it. The items of a list share its key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key.strip()))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    elif isinstance(value, str):
        if text := files.tidy(value):
            yield path, text
    elif value is not None:
        yield path, value


def _fields(document: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Returns the key and value of each field that the document has. Values that differ are returned as a list."""
    values: dict[tuple[bool, str], tuple[str, list[Any]]] = {}
    for path, value in _leaves(document):
        is_in_section = len(path) > 1 and _spelling(path[0]) in _SECTIONS
        _, known = values.setdefault((is_in_section, _spelling("".join(path[is_in_section:]))), (path[-1], []))
        if value not in known:
            known.append(value)
    fields = {}
    for field, spellings in _SPELLINGS.items():
        places = ((is_in_section, spelling) for is_in_section in (False, True) for spelling in spellings.split())
        for key, known in (values[place] for place in places if place in values):
            if field != "gpu" or not _DEVICE_INDEX.fullmatch(str(known[0])):
                fields[field] = key, known[0] if len(known) == 1 else known
                break
    return fields


def _settings(document: dict[str, Any]) -> Iterator[Setting]:
    """Yields everything that the file says, so that nothing in it is lost."""
    for key, value in document.items():
        spelling = _spelling(key)
        if spelling in _PACKAGES and isinstance(value, list):
            yield from (Setting("packages", *_package(item)) for item in value)
        elif spelling in (*_PACKAGES, *_ENVIRONMENT) and isinstance(value, dict):
            section = "packages" if spelling in _PACKAGES else "environment"
            yield from (Setting(section, ".".join(path), _text(leaf)) for path, leaf in _leaves(value))
        else:
            section = "environment" if _VERSION_KEY.fullmatch(spelling) else "other"
            yield from (Setting(section, ".".join(path), _text(leaf)) for path, leaf in _leaves({key: value}))


def _package(item: Any) -> tuple[str, str]:
    """Returns the name and version in a line of `pip freeze`, or in an entry of `pip list --format json`."""
    if isinstance(item, dict):
        return _text(item.get("name", "")), _text(item.get("version", ""))
    name, _, version = _text(item).partition("==")
    return name, version


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
