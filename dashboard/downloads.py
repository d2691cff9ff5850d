"""CSV downloads: the unrounded rows behind a page."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from flask import Flask, Response, abort, request

from kperf.dashboard import scope, ui
from kperf.dashboard.pages import kernels, sql
from kperf.db.store import Connection, Store
from kperf.errors import KperfError
from kperf.present.document import as_csv
from kperf.queries import implementations
from kperf.queries.frames import records

Rows = tuple[list[str], Sequence[Sequence[Any]]]


def _rows(table: pd.DataFrame) -> Rows:
    return [str(name) for name in table.columns], [list(row.values()) for row in records(table)]


def _kernels(connection: Connection, params: ui.Params) -> Rows:
    found = scope.resolve(connection, params)
    return _rows(kernels.filtered(found.selection.rows, params)) if found else ([], [])


def _implementations(connection: Connection, params: ui.Params) -> Rows:
    return _rows(implementations.widened(implementations.workloads(connection, params.get("run"), params.get("op")))[0])


def _query(connection: Connection, params: ui.Params) -> Rows:
    result = sql.run(connection, params.get("query", ""))
    return result.columns, result.rows


_SOURCES = {"kernels": _kernels, "implementations": _implementations, "query": _query}


def register(server: Flask, store: Store) -> None:
    @server.get("/download/<name>.csv")
    def download(name: str) -> Response:
        if name not in _SOURCES:
            abort(404)
        try:
            with store.reading() as connection:
                text = as_csv(*_SOURCES[name](connection, request.args.to_dict()))
        except KperfError as error:
            return Response(str(error), 400, mimetype="text/plain")
        return Response(
            text, mimetype="text/csv", headers={"Content-Disposition": f'attachment; filename="{name}.csv"'}
        )
