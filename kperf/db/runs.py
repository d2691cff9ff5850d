"""Decides whether a file is a new run, a new version of a run, or already stored, and writes the table `run`."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from kperf import version
from kperf.db import rows
from kperf.db.schema import (
    experiment,
    finding,
    job_run,
    lane,
    measurement,
    measurement_text,
    run,
    run_file,
    run_problem,
    run_setting,
    run_tag,
    run_warning,
    timeline,
)
from kperf.records import TRACE_FORMATS, Reading, names
from kperf.records.nights import series_name

# The formats that people edit, so a changed file is a new version. Any other file is a capture, and replaces nothing.
VERSIONED = ("records", "experiment")
_MIN_SHORT_HASH_CHARS = 4
_CONTENTS = (run_warning, run_setting, run_problem, finding, timeline, measurement, measurement_text, lane, experiment)


class Companion(NamedTuple):
    """An extra file that a run was read with. `role` is the option that named it, or `capture`."""

    role: str
    path: str
    sha256: str


@dataclass
class Source:
    """A file to ingest, with the options and metadata that the user gave for it."""

    path: str
    sha256: str
    name: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    companions: list[Companion] = field(default_factory=list)
    commit_sha: str | None = None
    committed_at: datetime | None = None
    tags: tuple[str, ...] = ()
    source_url: str | None = None
    commit_depth: int | None = None
    replaces: frozenset[str] = frozenset()  # `commit` and/or `tags`, if the given value overwrites the stored one
    beside: frozenset[str] = (
        frozenset()
    )  # paths and hashes of the files in the same command, whose runs it must not replace

    @property
    def options_sha256(self) -> str:
        identity = [self.options, [(companion.role, companion.sha256) for companion in self.companions]]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    @property
    def stem(self) -> str:
        return names.stem(Path(self.path).name)


class Stored(NamedTuple):
    id: int
    name: str
    outcome: str  # new, renamed (new, under a suffix), version, reread, refreshed or unchanged


def _earlier_version(connection: Connection, source: Source) -> Row[Any] | None:
    """Returns the stored run of a `VERSIONED` format that this file is a version of, if any."""
    newest = select(run).where(run.c.format.in_(VERSIONED)).order_by(run.c.is_current.desc(), run.c.id.desc())
    at_path = connection.execute(newest.where(run.c.source_path == source.path)).all()
    if not source.name:
        return next(iter(at_path), None)
    for row in at_path:
        if row.is_current and _is_suffixed(connection, row, source.name):
            return row
    named = connection.execute(newest.where(run.c.name == source.name)).first()
    if named is None or named.source_path == source.path or named.source_sha256 == source.sha256:
        return named
    return None if source.beside & {named.source_path, named.source_sha256} else named


def predecessor(connection: Connection, source: Source) -> Row[Any] | None:
    """Returns the stored run that has this file's contents, or that this file is a new version of."""
    return _same_bytes(connection, source) or _earlier_version(connection, source)


def companions(connection: Connection, run_id: int) -> list[Companion]:
    files = connection.execute(select(run_file).where(run_file.c.run_id == run_id).order_by(run_file.c.position))
    return [Companion(row.role, row.path, row.sha256) for row in files]


def _same_bytes(connection: Connection, source: Source) -> Row[Any] | None:
    """Returns the stored run with this file's hash and name, preferring one that was read with the same options."""
    document = _earlier_version(connection, source)
    name = document.name if document else source.name
    matches = connection.execute(select(run).where(run.c.source_sha256 == source.sha256).order_by(run.c.id)).all()
    if name is not None:
        # A capture whose name clashed is stored under that name and a number.
        matches = [row for row in matches if row.name == name or (not document and _is_suffixed(connection, row, name))]
    return min(matches, key=lambda row: row.options_sha256 != source.options_sha256, default=None)


def _is_suffixed(connection: Connection, row: Row[Any], name: str) -> bool:
    """Returns whether the run is named NAME-2, NAME-3, … because `name` was taken."""
    stem, _, number = row.name.rpartition("-")
    return stem == name and number.isdigit() and is_taken(connection, name)


def is_taken(connection: Connection, name: str) -> bool:
    return connection.scalar(select(run.c.id).where(run.c.name == name).limit(1)) is not None


def is_stored(connection: Connection, source: Source) -> bool:
    old = _same_bytes(connection, source)
    return old is not None and old.options_sha256 == source.options_sha256 and not version.is_older(old.read_by)


def of_another_night(connection: Connection, source: Source) -> Row[Any] | None:
    """Returns the stored run of this very file, if it came with another `meta.json` and has another commit."""
    old = _same_bytes(connection, source)
    if old is None or old.format in VERSIONED or _accepts_commit(old, source) or old.commit_sha == source.commit_sha:
        return None
    old_metas = {file.sha256 for file in companions(connection, old.id) if file.role == "meta"}
    return old if old_metas - {file.sha256 for file in source.companions} else None


def _described(reading: Reading) -> dict[str, Any]:
    """Returns the columns of `run` that come from the reading."""
    return {name: rows.storable(getattr(reading, name)) for name in ("format", "subject", "series", "measured_at")}


def _default_name(source: Source, reading: Reading) -> str:
    """Returns the file's stem. A night's results have the same one every night, so their date is added."""
    is_night = any(companion.role == "meta" for companion in source.companions)
    if is_night and reading.measured_at and reading.format not in (*VERSIONED, *TRACE_FORMATS):
        return f"{series_name(source.stem)}-{reading.measured_at:%Y-%m-%d}"
    return source.stem


def clear(connection: Connection, run_id: int, reading: Reading, read_by: str) -> bool:
    """Empties a run so that it can be filled from a new reading of its file. Returns False if the run is gone."""
    for table in _CONTENTS:
        connection.execute(table.delete().where(table.c.run_id == run_id))
    values = _described(reading) | {"read_by": read_by}
    return bool(connection.execute(run.update().where(run.c.id == run_id).values(values)).rowcount)


def store(connection: Connection, source: Source, reading: Reading | None) -> Stored | None:
    """Finds the run, or creates an empty one. With no reading, it only finds the run, or returns None."""
    old = _same_bytes(connection, source)
    if old is not None and old.options_sha256 == source.options_sha256:
        _update_metadata(connection, old.id, old.name, source)
        if reading is None or not version.is_older(old.read_by):
            return Stored(old.id, old.name, "unchanged")
        clear(connection, old.id, reading, version.current())
        return Stored(old.id, old.name, "refreshed")
    if reading is None:
        return None
    kept: dict[str, Any] = {"ingested_at": datetime.now(UTC).replace(tzinfo=None)}
    tags = source.tags
    jobs = []
    if old is not None:
        name = old.name
        outcome = "reread"
        kept = {
            key: getattr(old, key)
            for key in ("ingested_at", "commit_sha", "committed_at", "commit_depth", "source_url")
        }
        if "tags" not in source.replaces:
            tags += tuple(connection.scalars(select(run_tag.c.tag).where(run_tag.c.run_id == old.id)))
        jobs = list(connection.scalars(select(job_run.c.job_id).where(job_run.c.run_id == old.id)))
        connection.execute(run.delete().where(run.c.id == old.id))
    elif (document := _earlier_version(connection, source)) is not None and document.format == reading.format:
        name = document.name
        outcome = "version"
    else:
        wanted = rows.storable(source.name or _default_name(source, reading))
        candidates = (f"{wanted}-{number}" if number > 1 else wanted for number in count(1))
        name = next(candidate for candidate in candidates if not is_taken(connection, candidate))
        outcome = "new" if name == wanted else "renamed"
    run_id = rows.insert_one(
        connection,
        run,
        **kept,
        name=name,
        **_described(reading),
        read_by=version.current(),
        is_current=False,
        source_file=Path(source.path).name,
        source_path=source.path,
        source_sha256=source.sha256,
        options=json.dumps(source.options),
        options_sha256=source.options_sha256,
    )
    rows.insert_list(connection, run_file, run_id, (companion._asdict() for companion in source.companions))
    rows.insert(connection, job_run, ({"run_id": run_id, "job_id": job} for job in jobs))
    _update_metadata(connection, run_id, name, replace(source, tags=tags))
    return Stored(run_id, name, outcome)


def _update_metadata(connection: Connection, run_id: int, name: str, source: Source) -> None:
    """Makes the run current, and sets its commit, source URL and tags. Only values that differ are written."""
    row = connection.execute(select(run).where(run.c.id == run_id)).one()
    wanted: dict[str, Any] = {"is_current": True}
    if "commit" in source.replaces or (source.commit_sha and _accepts_commit(row, source)):
        wanted |= {name: getattr(source, name) for name in ("commit_sha", "committed_at", "commit_depth")}
    if source.source_url:
        wanted["source_url"] = source.source_url
    if changed := {key: value for key, value in wanted.items() if getattr(row, key) != value}:
        connection.execute(run.update().where(run.c.name == name, run.c.is_current).values(is_current=False))
        connection.execute(run.update().where(run.c.id == run_id).values(changed | {"is_current": True}))
    if "tags" in source.replaces:
        connection.execute(run_tag.delete().where(run_tag.c.run_id == run_id, run_tag.c.tag.not_in(source.tags)))
    known = set(connection.scalars(select(run_tag.c.tag).where(run_tag.c.run_id == run_id)))
    rows.insert(connection, run_tag, ({"run_id": run_id, "tag": tag} for tag in sorted(set(source.tags) - known)))


def _accepts_commit(row: Row[Any], source: Source) -> bool:
    """Returns whether to store the given commit. A run keeps its commit, but may gain its full hash and git date."""
    if row.commit_sha is None:
        return True
    given = source.commit_sha or ""
    may_be_abbreviated = len(row.commit_sha) >= _MIN_SHORT_HASH_CHARS and "-" not in given
    is_same_commit = given == row.commit_sha or (may_be_abbreviated and given.startswith(row.commit_sha))
    return bool(source.committed_at) and is_same_commit


def relocate(connection: Connection, run_id: int, path: str) -> None:
    connection.execute(run.update().where(run.c.id == run_id).values(source_path=rows.storable(path)))


def remove(connection: Connection, run_names: list[str]) -> int:
    """Removes the runs with all their versions."""
    return connection.execute(run.delete().where(run.c.name.in_(run_names))).rowcount
