"""Serves downloads: a page's unrounded rows, filtered and sorted as on screen, and the timeline for Perfetto."""

from collections.abc import Iterable

from flask import Flask, Response, abort, request

from kperf.dashboard import grid_filters, scope, ui
from kperf.dashboard.pages import experiments, kernels, sql, timeline
from kperf.db.store import Connection, Store
from kperf.errors import KperfError
from kperf.present import perfetto
from kperf.present.document import as_csv
from kperf.present.implementations import workload_columns
from kperf.queries import implementations
from kperf.queries.frames import Record, records


def _csv(names: Iterable[str], rows: list[Record]) -> str:
    names = list(names)
    return as_csv(names, [[row[name] for name in names] for row in rows])


def _kernels(connection: Connection, params: ui.Params) -> str:
    if not (selected := scope.resolve(connection, params)):
        return _csv([], [])
    sections = kernels.tables(selected, params)
    shown = [
        row
        for name, rows, columns in sections
        for row in grid_filters.as_shown(name or "kernels", rows, columns, params)
    ]
    return _csv(selected.selection.rows.columns, shown)


def _implementations(connection: Connection, params: ui.Params) -> str:
    wide, alternatives = implementations.widened(
        implementations.workloads(connection, params.get("run"), params.get("op"))
    )
    return _csv(wide.columns, grid_filters.as_shown("workloads", records(wide), workload_columns(alternatives), params))


def _query(connection: Connection, params: ui.Params) -> str:
    result = sql.run(connection, params.get("query", ""))
    return as_csv(result.columns, sql.as_shown(result, params))


def _timeline(connection: Connection, params: ui.Params) -> str:
    if not (selected := scope.resolve(connection, params)):
        raise KperfError("there are no measurements")
    return perfetto.as_json(timeline.picture_of(connection, selected, params))


_FILES = {
    "kernels.csv": _kernels,
    "implementations.csv": _implementations,
    "query.csv": _query,
    "timeline.json": _timeline,
    "kperf.patch": experiments.patch,
}
_MIME_TYPES = {"csv": "text/csv", "json": "application/json", "patch": "text/x-diff"}


def register(server: Flask, store: Store) -> None:
    @server.get("/download/<name>")
    def download(name: str) -> Response:
        if name not in _FILES:
            abort(404)
        try:
            with store.reading() as connection:
                text = _FILES[name](connection, request.args.to_dict())
        except KperfError as error:
            return Response(str(error), 400, mimetype="text/plain")
        mimetype = _MIME_TYPES[name.rpartition(".")[2]]
        return Response(text, mimetype=mimetype, headers={"Content-Disposition": f'attachment; filename="{name}"'})
