"""Going back to a run's source: whether it is still there, and its launches."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sqlalchemy import Row

from kperf.db import runs
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.parsing import files
from kperf.queries.selection import one_run
from kperf.records import FILE_LISTS, FILES, ReadOptions
from kperf.trace.arrays import pick
from kperf.trace.ops import learn
from kperf.trace.tables import Ints
from kperf.workflows.reading import analysed


def state_of(path: Path, sha256: str) -> str:
    return "missing" if not path.is_file() else "same" if files.sha256(path) == sha256 else "changed"


def beside(store: Store, run: Row[Any]) -> list[tuple[str, Path, str]]:
    """The role, path and state of each file that the run was read with."""
    with store.reading() as connection:
        companions = runs.companions(connection, run.id)
    return [
        (each.role, store.located(each.path), state_of(store.located(each.path), each.sha256)) for each in companions
    ]


def states(store: Store, run: Row[Any]) -> list[tuple[Path, str]]:
    """Whether the run's file, and each that it was read with, is the same, changed or missing."""
    path = store.located(run.source_path)
    return [(path, state_of(path, run.source_sha256)), *((path, state) for _, path, state in beside(store, run))]


def stored_options(store: Store, run: Row[Any]) -> ReadOptions:
    """Without the files that have changed: a rules file is usually edited after it is used."""
    same = [(role, path) for role, path, state in beside(store, run) if state == "same"]
    named: dict[str, Any] = {role: path for role, path in same if role in FILES}
    named |= {name: [path for role, path in same if role == name] for name in FILE_LISTS}
    return ReadOptions.of(json.loads(run.options) | named)


def site_rules(store: Store, name: str, source: Path | None = None) -> str:
    with store.reading() as connection:
        run = one_run(connection, name)
    path = source or store.located(run.source_path)
    if (state := state_of(path, run.source_sha256)) != "same":
        raise KperfError(f"the source of run {run.name!r}, {path}, is {state}; name a copy of it with --source")
    return learn.site_rules(analysed(path, stored_options(store, run)))


def launches(path: Path, options: ReadOptions) -> pd.DataFrame:
    found = analysed(path, options)
    columns, symbols, placed, sites = found.trace.launches, found.trace.symbols, found.placed, found.calls.sites

    def named(names: list[str], codes: Ints) -> "pd.Categorical[Any]":
        distinct, inverse = np.unique(np.array(names, object), return_inverse=True)
        return pd.Categorical.from_codes(inverse[codes], pd.Index(distinct)).remove_unused_categories()

    return pd.DataFrame(
        {
            "process": found.process_numbers(),
            "device": columns.device,
            "stream": columns.stream,
            "regime": named(placed.names, placed.regime),
            "phase": named(placed.names, placed.phase),
            "step_start_ns": pd.Series(pick(placed.steps.start, placed.step), dtype="Int64").where(placed.step >= 0),
            "label": named([site.label for site in sites], found.calls.site),
            "shape": named([site.shape for site in sites], found.calls.site),
            "call": found.calls.leader,
            "kind": named([symbol.kind for symbol in symbols], columns.symbol),
            "name": named([symbol.name for symbol in symbols], columns.symbol),
            "grid": named([symbol.grid for symbol in symbols], columns.symbol),
            "start_ns": columns.start,
            "end_ns": columns.end,
            "time_us": (columns.end - columns.start) / 1e3,
            "own_us": found.own / 1e3,
            "source_row": columns.row,
            "leftover": placed.leftover,
        }
    )
