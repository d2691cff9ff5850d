"""The History page: a measurement across commits, with its change points."""

import re

from kperf.compare import history
from kperf.dashboard import change_cards, ui
from kperf.dashboard.figures import history as figures
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.present import changes
from kperf.queries.frames import Record, records
from kperf.queries.selection import Filter
from kperf.stats.difference import Rules

_MAX_OTHER_SERIES = 3


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    labels = history.labels(connection)
    if not labels:
        return ui.Page(ui.nothing_ingested())
    label = params.get("label") or history.likely_label(connection)
    table = history.history(connection, label, Filter(), Rules())
    series: dict[str, list[Record]] = {}
    for _, rows in table.groupby("series"):
        points = records(rows)
        title = changes.series_title(points[0])
        series[f"{title} (different kernels, {len(series) + 1})" if title in series else title] = points
    wanted = re.sub(r"^\d+\. ", "", params.get("series", ""))  # saved links may start with a number, which can change
    title = wanted if wanted in series else next(iter(series))
    points = series[title]
    titles = dict(zip(series, changes.series_choices([*series.values()]), strict=True))
    others = [name for name in series if name != title and history.has_step(series[name])]
    page = [
        ui.row(
            ui.picker("label", "Label", label, [label, *labels], "series", 320),
            ui.picker("series", "Series", title, series, width=560, titles=titles),
        ),
        *(
            ui.notice(
                "Another series has a change point:", link=ui.link(titles[name], "/history", label=label, series=name)
            )
            for name in others[:_MAX_OTHER_SERIES]
        ),
        ui.card(
            changes.series_title(points[0]),
            ui.plot("history", figures.figure(points)),
            *change_cards.steps_of_a_history(points),
            note=f"A point is the median of a commit's runs, and its bar is their range. {changes.basis(points)}",
        ),
        ui.card("Commits", grid("commits", points[::-1], changes.HISTORY_COLUMNS, params, ("run", to_measurement))),
    ]
    return ui.Page(page, {"label": label, "series": title})
