"""The Runs page: sources, hashes, tags and ingest warnings."""

from typing import Any

from kperf.dashboard import grid_filters, ui
from kperf.dashboard.grid import counted, grid
from kperf.db.store import Connection
from kperf.present.columns import cell
from kperf.queries import inventory
from kperf.queries.frames import Record, records
from kperf.records import TRACE_FORMATS

_COLUMNS = [
    "run",
    "job",
    "format",
    "measurements",
    "commit_sha",
    "tags",
    "is_current",
    "warnings",
    "ingested_at",
    "source_sha256",
    "source_file",
]
_WARNING_COLUMNS = ["run", "warning"]


def _url(row: Record) -> str:
    version = None if row["is_current"] else row["run_id"]
    if not row["measurements"]:
        return ui.url("/experiments", name=row["run"], version=version)
    return ui.url("/overview" if row["format"] in TRACE_FORMATS else "/", run=row["run"], version=version)


def _tooltip(row: Record) -> str:
    commit = f"\ncommit {row['commit_sha']}" if row["commit_sha"] else ""
    return f"SHA-256 {row['source_sha256']}{commit}"


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    runs = [row | {"tip": _tooltip(row)} for row in reversed(records(inventory.runs(connection)))]
    if not runs:
        return ui.Page(ui.nothing_ingested())
    run_count = counted("runs", len(grid_filters.as_shown("runs", runs, _COLUMNS, params)), len(runs), "run")
    note = "Hover over a run for its full hash. `kperf verify` checks the hashes against the stored text and the files."
    page = [
        ui.row(ui.search(params, "run, commit, tag, hash…")),
        ui.card(
            "Runs",
            grid("runs", runs, _COLUMNS, params, ("run", _url), {"measurements": "rows"}),
            aside=run_count,
            note=note,
        ),
        _warnings_card(connection, runs, params),
    ]
    return ui.Page(page)


def _warnings_card(connection: Connection, runs: list[Record], params: ui.Params) -> Any:
    """Returns the warnings as a grid, in which the search finds a warning by its text or by anything about its run."""
    current = {run["run"]: run for run in runs if run["is_current"]}
    about = {name: "\n".join([*(cell(key, run[key]) for key in _COLUMNS), run["tip"]]) for name, run in current.items()}
    warnings = [
        {"run": row["run"], "warning": ui.without_backticks(row["warning"]), "tip": about[row["run"]]}
        for row in records(inventory.run_warnings(connection))
    ]
    if not warnings:
        return ui.card("Ingest warnings", ui.hint("None."))
    shown = grid_filters.as_shown("warnings", warnings, _WARNING_COLUMNS, params)
    warning_count = counted("warnings", len(shown), len(warnings), "warning")
    return ui.card("Ingest warnings", grid("warnings", warnings, _WARNING_COLUMNS, params), aside=warning_count)
