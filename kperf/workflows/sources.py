"""Checks whether a run's source files still exist unchanged, and re-reads them for site rules and launches."""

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
    """Returns `same`, `changed` or `missing`."""
    if not path.is_file():
        return "missing"
    return "same" if files.sha256(path) == sha256 else "changed"


def companion_states(store: Store, run: Row[Any]) -> list[tuple[str, Path, str]]:
    """Returns the role, path and state of each extra file that the run was read with."""
    with store.reading() as connection:
        companions = runs.companions(connection, run.id)
    result = []
    for companion in companions:
        path = store.located(companion.path)
        result.append((companion.role, path, state_of(path, companion.sha256)))
    return result


def states(store: Store, run: Row[Any]) -> list[tuple[Path, str]]:
    """Returns the path and state of the run's source file, and of each extra file that it was read with."""
    source = store.located(run.source_path)
    companions = [(path, state) for _, path, state in companion_states(store, run)]
    return [(source, state_of(source, run.source_sha256)), *companions]


def stored_options(store: Store, run: Row[Any]) -> ReadOptions:
    """Returns the run's options without the files that have changed. A rules file is often edited after use."""
    same = [(role, path) for role, path, state in companion_states(store, run) if state == "same"]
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
    """Returns a row per launch of a trace."""
    analysis = analysed(path, options)
    columns = analysis.trace.launches
    symbols = analysis.trace.symbols
    placed = analysis.placed
    sites = analysis.calls.sites

    def named(names: list[str], codes: Ints) -> "pd.Categorical[Any]":
        distinct, inverse = np.unique(np.array(names, object), return_inverse=True)
        return pd.Categorical.from_codes(inverse[codes], pd.Index(distinct)).remove_unused_categories()

    return pd.DataFrame(
        {
            "process": analysis.process_numbers(),
            "device": columns.device,
            "stream": columns.stream,
            "regime": named(placed.names, placed.regime),
            "phase": named(placed.names, placed.phase),
            "step_start_ns": pd.Series(pick(placed.steps.start, placed.step), dtype="Int64").where(placed.step >= 0),
            "label": named([site.label for site in sites], analysis.calls.site),
            "shape": named([site.shape for site in sites], analysis.calls.site),
            "call": analysis.calls.leader,
            "kind": named([symbol.kind for symbol in symbols], columns.symbol),
            "name": named([symbol.name for symbol in symbols], columns.symbol),
            "grid": named([symbol.grid for symbol in symbols], columns.symbol),
            "start_ns": columns.start,
            "end_ns": columns.end,
            "time_us": (columns.end - columns.start) / 1e3,
            "own_us": analysis.own / 1e3,
            "source_row": columns.row,
            "leftover": placed.leftover,
        }
    )
