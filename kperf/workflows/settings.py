"""Decides the options to read a file with: those given now, plus those kept from its previous ingest."""

import json
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection

from kperf import version
from kperf.db import runs
from kperf.db.runs import Companion, Source
from kperf.db.store import Store
from kperf.errors import InputError
from kperf.ingest import formats
from kperf.parsing import files
from kperf.records import FILE_LISTS, FILES, MODEL_OPTIONS, ReadOptions

_FILE_OPTIONS = (*FILES, *FILE_LISTS)


class Settled(NamedTuple):
    source: Source
    options: ReadOptions
    changes: list[str]  # sentences on how the options differ from those of the previous ingest


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _with_options(store: Store, path: Path, source: Source, options: ReadOptions) -> Source:
    """Returns the source with the text options, and the hashes of the other files that it is read with."""
    given = {name: value for name, value in asdict(options).items() if value is not None}
    companions = [(name, value) for name, value in given.items() if isinstance(value, Path)]
    companions += [(name, file) for name in FILE_LISTS for file in given[name]]
    companions += [("capture", file) for file in formats.companions(path)]
    return replace(
        source,
        options={name: value for name, value in given.items() if isinstance(value, str)},
        companions=[Companion(role, store.stored_path(file), files.sha256(file)) for role, file in companions],
    )


def _settings(source: Source) -> dict[str, Any]:
    """Maps each option to its text, or to the hashes of its files."""
    settings: dict[str, Any] = dict(source.options)
    for companion in source.companions:
        settings[companion.role] = [*settings.get(companion.role, []), companion.sha256]
    return settings


def settle(
    store: Store, connection: Connection, path: Path, source: Source, given: ReadOptions, cleared: Collection[str]
) -> Settled:
    """Merges `given` with the stored run's options, except the `cleared` ones. `source` has no options yet."""
    source = _with_options(store, path, source, given)
    if (old := runs.predecessor(connection, source)) is None:
        return Settled(source, given, [])
    stored = replace(source, options=json.loads(old.options), companions=runs.companions(connection, old.id))
    before = _settings(stored)
    cleared = {*cleared, *(MODEL_OPTIONS if "model_config" in cleared else ())}
    wanted = {name: value for name, value in before.items() if name not in cleared} | _settings(source)
    if wanted == before and old.source_sha256 == source.sha256 and not version.is_older(old.read_by):
        return Settled(stored, given, [])  # nothing will be read, so the companion files need not exist

    kept: dict[str, Any] = {name: value for name, value in stored.options.items() if name not in cleared}
    for role in _FILE_OPTIONS:
        if role not in before or role in cleared or getattr(given, role):
            continue
        paths = [store.located(companion.path) for companion in stored.companions if companion.role == role]
        if missing := next((file for file in paths if not file.is_file()), None):
            remedy = f"pass {_flag(role)} again, or --clear {_flag(role)[2:]}"
            raise InputError.at(path, None, f"run {old.name} was read with {missing}, which is gone; {remedy}")
        kept[role] = paths if role in FILE_LISTS else paths[0]
    options = ReadOptions.of(kept | {name: value for name, value in asdict(given).items() if value})
    source = _with_options(store, path, source, options)
    changes = _changes(stored, source)
    if left_out := [_flag(name) for name in kept if not getattr(given, name)]:
        changes.append(f"Kept {', '.join(left_out)} from the previous ingest; use --clear to drop an option.")
    return Settled(source, options, changes)


def _changes(old: Source, new: Source) -> list[str]:
    def shown(source: Source, name: str) -> str:
        paths = ", ".join(companion.path for companion in source.companions if companion.role == name)
        return source.options.get(name) or paths or "not set"

    before = _settings(old)
    after = _settings(new)
    changes = []
    for name in before | after:
        if name == "capture" or before.get(name) == after.get(name):
            continue
        if shown(old, name) == shown(new, name):
            changes.append(f"The {_flag(name)} file, {shown(new, name)}, has changed.")
        else:
            changes.append(f"{_flag(name)} was {shown(old, name)}, and is now {shown(new, name)}.")
    return changes
