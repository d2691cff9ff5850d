"""Checks the stored data against its hashes, and against the source files that still exist."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd
import tomli
from sqlalchemy import Connection, Row, select

from kperf.db import checksums, schema
from kperf.db import runs as stored_runs
from kperf.db.store import Store
from kperf.db.texts import Texts
from kperf.parsing import files
from kperf.queries.selection import named_runs
from kperf.records import TRACE_FORMATS, record_hash
from kperf.workflows import sources

_COLUMNS = ["run", "is_current", "ok", "records", "bad_records", "file", "detail"]
_STATED_COLUMNS = ("time_us", "p10_us", "p90_us", "own_us", "total_own_us", "calls", "launches")
_PROBLEMS_SHOWN = 10


def verify(store: Store, patterns: tuple[str, ...] = ()) -> pd.DataFrame:
    """Returns a row per version of each run. A missing file is no failure, as the stored text is still checked."""
    with store.reading() as connection:
        runs = connection.execute(select(schema.run).order_by(schema.run.c.id)).all()
        wanted = named_runs(connection, patterns)
        stored = [(run, *_check_stored(connection, run)) for run in runs if not patterns or run.name in wanted]
    known_hashes = {run.source_sha256 for run in runs}
    rows = []
    for run, records, bad, problems in stored:
        state = _file_state(store, run, known_hashes)
        if state == "changed":
            problems.append(f"{run.source_path} has changed since it was ingested")
        if run.is_current and state != "replaced":
            changed = (path for _, path, status in sources.companion_states(store, run) if status == "changed")
            problems += [f"{path} has changed since it was ingested" for path in changed]
        ok = None if state == "replaced" and not problems else not problems
        rows.append((run.name, run.is_current, ok, records, bad, state, "; ".join(problems)))
    return pd.DataFrame(rows, columns=_COLUMNS)


def _check_stored(connection: Connection, run: Row[Any]) -> tuple[int, int, list[str]]:
    """Returns the number of the run's records, the number of bad ones, and the first few problems."""
    count = 0
    bad = []
    texts = Texts(connection, run.id)
    for table in (schema.measurement, schema.experiment):
        for row in connection.execute(select(table).where(table.c.run_id == run.id).order_by(table.c.id)):
            text = texts.of(row) if table is schema.measurement else row.raw_text
            count += 1
            line = getattr(row, "line_start", None)
            place = f"{table.name} {row.id}" + (f" (line {line})" if line else "")
            if record_hash(text) != row.record_hash:
                bad.append(f"the text of {place} does not match its hash")
            elif table is schema.measurement and (altered := list(_altered_columns(run, row, text))):
                bad.append(f"{' and '.join(altered)} of {place} does not match its stored text")
    if not bad and run.figures_sha256 not in (None, checksums.of(connection, run.id)):
        return count, 0, ["a stored value was altered after the ingest"]
    return count, len(bad), bad[:_PROBLEMS_SHOWN]


def _altered_columns(run: Row[Any], row: Row[Any], text: str) -> Iterator[str]:
    """Returns the columns whose values differ from those in the row's stored text. This needs no checksum."""
    stated: dict[str, Any] = {}
    if row.source_rows and run.format in TRACE_FORMATS:
        stated = json.loads(text)
    elif run.format == "records":
        [[entry]] = tomli.loads(text).values()
        stated = files.folded(entry)
    return (name for name in _STATED_COLUMNS if name in stated and stated[name] != getattr(row, name))


def _file_state(store: Store, run: Row[Any], known_hashes: set[str]) -> str:
    """Returns the source file's state. `replaced` means that the file's new contents are stored as another run."""
    path = store.located(run.source_path)
    state = "none" if run.format == "comparison" else sources.state_of(path, run.source_sha256)
    if state != "changed":
        return state
    if not run.is_current:
        return "superseded"
    return "replaced" if run.format not in stored_runs.VERSIONED and files.sha256(path) in known_hashes else state
