"""The Runs page: sources, hashes, tags and ingest warnings."""

from dash import html

from kperf.dashboard import grid_filters, ui
from kperf.dashboard.grid import counted, grid
from kperf.db.store import Connection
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
_MAX_WARNINGS = 100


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
    warnings = [
        html.Li([html.B(row["run"]), " ", *ui.prose(row["warning"])])
        for row in records(inventory.run_warnings(connection).head(_MAX_WARNINGS))
    ]
    run_count = counted("runs", len(grid_filters.as_shown("runs", runs, _COLUMNS, params)), len(runs), "run")
    note = "Hover over a run for its full hash. `kperf verify` checks the hashes against the stored text and the files."
    older_note = "`kperf runs --warnings` lists the older ones." if len(warnings) == _MAX_WARNINGS else None
    page = [
        ui.row(ui.search(params, "run, commit, tag, hash…")),
        ui.card(
            "Runs",
            grid("runs", runs, _COLUMNS, params, ("run", _url), {"measurements": "rows"}),
            aside=run_count,
            note=note,
        ),
        ui.card("Ingest warnings", html.Ul(warnings) if warnings else ui.hint("None."), note=older_note),
    ]
    return ui.Page(page)
