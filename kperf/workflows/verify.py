"""Checks the stored data against its hashes, and against the source files that still exist."""

import json
from collections.abc import Iterator
from functools import lru_cache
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
    checks = [*_measurement_problems(connection, run), *_experiment_problems(connection, run)]
    bad = list(filter(None, checks))
    count = len(checks)
    if not bad and run.figures_sha256 not in (None, checksums.of(connection, run.id)):
        return count, 0, ["a stored value was altered after the ingest"]
    return count, len(bad), bad[:_PROBLEMS_SHOWN]


def _measurement_problems(connection: Connection, run: Row[Any]) -> Iterator[str | None]:
    """Yields each measurement's problem, or None."""
    table = schema.measurement.c
    states_figures = run.format in TRACE_FORMATS or run.format == "records"
    names = ["id", "position", "line_start", "raw_text", "record_hash"]
    if states_figures:
        names += ["source_rows", *_STATED_COLUMNS]
    rows = connection.execute(select(*table[*names]).where(table.run_id == run.id).order_by(table.position))
    texts = Texts(connection, run.id)
    hash_of = lru_cache(1)(record_hash)  # the implementations of a benchmark's case share its text
    for row in rows.all():
        text = texts.of(row)
        if hash_of(text) != row.record_hash:
            yield f"the text of {_place(row)} does not match its hash"
        elif states_figures and (altered := list(_altered_columns(run, row, text))):
            yield f"{' and '.join(altered)} of {_place(row)} does not match its stored text"
        else:
            yield None


def _place(row: Row[Any]) -> str:
    return f"measurement {row.id}" + (f" (line {row.line_start})" if row.line_start else "")


def _experiment_problems(connection: Connection, run: Row[Any]) -> Iterator[str | None]:
    for row in connection.execute(select(schema.experiment).where(schema.experiment.c.run_id == run.id)):
        is_sound = record_hash(row.raw_text) == row.record_hash
        yield None if is_sound else f"the text of experiment {row.id} does not match its hash"


def _altered_columns(run: Row[Any], row: Row[Any], text: str) -> Iterator[str]:
    """Returns the columns whose values differ from those in the row's stored text. This needs no checksum."""
    stated: dict[str, Any] = {}
    if run.format == "records":
        [[entry]] = tomli.loads(text).values()
        stated = files.folded(entry)
    elif row.source_rows:
        stated = json.loads(text)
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
