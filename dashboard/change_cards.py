"""Cards that show a change: a comparison's rows, and the change points of a history."""

from typing import Any

import pandas as pd

from kperf.dashboard import ui
from kperf.dashboard.figures import intervals
from kperf.dashboard.grid import grid, to_measurement
from kperf.present import changes
from kperf.queries.frames import Record, records
from kperf.wording import count


def verdict(name: str, text: str, link: Any = None) -> Any:
    return ui.notice(text, {"wrong": "bad", "slower": "warn"}.get(name, "info"), link)


def steps_of_a_history(points: list[Record]) -> list[Any]:
    """Returns notices on wrong results and change points. A change point links to its comparison."""
    notices = [verdict("wrong", text) for text in changes.wrong_results(points)]
    change_points = [point for point in points if point["step"]]
    if not change_points:
        return [*notices, *map(ui.notice, changes.stepped(points))]
    for point, text in zip(change_points, changes.stepped(points), strict=True):
        if not point["sides"]:  # it is unconfirmed
            notices.append(verdict(changes.direction(point), text))
            continue
        base, new = point["sides"]
        notices.append(
            verdict(point["step"], text, ui.link("Compare across this change", "/compare", base=base, new=new))
        )
    return notices


def comparison_rows(
    table: pd.DataFrame,
    min_change_pct: float,
    params: ui.Params,
    method: str | None,
    title: str = "Measurements, by effect on the step",
) -> list[Any]:
    """Returns a plot and a table of a comparison's rows. A saved comparison has no `method`."""
    is_saved = not method  # then its measurements may be gone, so its rows get no links
    rows = [row | {"id": None} for row in records(table)] if is_saved else records(table)
    figure, omitted = intervals.figure(rows, min_change_pct)
    omitted_note = f"The table also has {count(omitted, 'smaller row')}." if omitted else None
    plot = ui.plot("intervals", figure) if figure["data"] else ui.hint("No measurement is on both sides.")
    link = None if is_saved else ("label", to_measurement)
    rows_grid = grid("changes", rows, changes.comparison_columns(table), params, link)
    return [
        ui.card(changes.tally(table), plot, note=" ".join(filter(None, (method, omitted_note)))),
        ui.card(title, rows_grid),
    ]
