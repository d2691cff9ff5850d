"""The History page: a measurement across commits, with its change points."""

import re

from kperf.compare import history, recent_changes
from kperf.dashboard import change_cards, ui
from kperf.dashboard.figures import history as figures
from kperf.dashboard.grid import grid, to_measurement
from kperf.db.store import Connection
from kperf.present import changes
from kperf.queries import provenance
from kperf.queries.frames import Record, records
from kperf.queries.selection import Filter
from kperf.stats.difference import Rules

_MAX_OTHER_SERIES = 3


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    labels = history.labels(connection)
    if not labels:
        return ui.Page(ui.nothing_ingested())
    news = recent_changes.by_label(connection, Rules())
    label = params.get("label") or recent_changes.likely_label(connection, news)
    label_titles = {name: f"{name} ({changes.latest_news(points)})" for name, points in news.items()}
    label_titles |= {name: name for name in (label, *labels) if name not in news}
    table = provenance.with_keys(connection, history.history(connection, label, Filter(), Rules()))
    series: dict[str, list[Record]] = {}
    for _, rows in table.groupby("series"):
        points = records(rows)
        title = changes.series_title(points[0])
        series[f"{title} (different kernels, {len(series) + 1})" if title in series else title] = points
    wanted = re.sub(r"^\d+\. ", "", params.get("series", ""))  # saved links may start with a number, which can change
    title = wanted if wanted in series else next(iter(series))
    points = series[title]
    titles = dict(zip(series, changes.series_choices([*series.values()]), strict=True))
    others = [name for name in series if name != title and changes.latest_news(series[name])]
    other_labels = [name for name in news if name != label]
    page = [
        ui.row(
            ui.picker("label", "Label", label, label_titles, "series", 320, titles=label_titles),
            ui.picker("series", "Series", title, series, width=560, titles=titles),
        ),
        *(
            ui.notice("Another series changed:", link=ui.link(titles[name], "/history", label=label, series=name))
            for name in others[:_MAX_OTHER_SERIES]
        ),
        *(
            ui.notice("Another label changed recently:", link=ui.link(label_titles[name], "/history", label=name))
            for name in other_labels[:_MAX_OTHER_SERIES]
        ),
        ui.card(
            changes.series_title(points[0]),
            ui.plot("history", figures.figure(points)),
            *change_cards.steps_of_a_history(points),
            note=f"A point is the median of a commit's runs, and its bar is their range. {changes.basis(points)}",
        ),
        ui.card("Commits", grid("commits", points[::-1], changes.HISTORY_COLUMNS, params, ("run", to_measurement))),
    ]
    if wanted and wanted != title:
        page.insert(1, ui.notice(f"{label} no longer has the series {wanted}, so another is shown.", "warn"))
    return ui.Page(page, {"label": label, "series": title})
