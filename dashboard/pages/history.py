"""History: a measurement over commits, with its change points."""

from typing import Any

from kperf.dashboard import ui
from kperf.dashboard.figures import history as figures
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.present import changes
from kperf.queries import history
from kperf.queries.frames import records
from kperf.queries.selection import Filter
from kperf.stats.difference import Rules


def layout(connection: Connection, params: ui.Params) -> Any:
    labels = history.labels(connection)
    if not labels:
        return ui.nothing_ingested()
    label = params.get("label") or history.likely_label(connection)
    table = history.history(connection, label, Filter(), Rules())
    series = {
        f"{number}. {changes.series_title(records(rows.head(1))[0])}": rows for number, rows in table.groupby("series")
    }
    title = params["series"] if params.get("series") in series else next(iter(series))
    points = records(series[title])
    return [
        ui.row(
            ui.picker("label", "Label", label, [label, *labels], "series", 320),
            ui.picker("series", "Series", title, series, width=760),
        ),
        ui.card(
            changes.series_title(points[0]),
            ui.plot("history", figures.figure(points)),
            *(ui.notice(text, "warn" if " slower " in text else "info") for text in changes.stepped(points)),
            note="A point is the median of a commit's runs, and its bar their range. `--commit` groups runs.",
        ),
        ui.card("Commits", grid("commits", points[::-1], changes.HISTORY_COLUMNS, params, ("run", to_measurement))),
    ]
