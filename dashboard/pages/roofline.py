"""The Roofline page: FLOP rate against arithmetic intensity, and time against bytes."""

from kperf.dashboard import scope as scopes
from kperf.dashboard import ui
from kperf.dashboard.figures.roofline import left_out, plots
from kperf.db.store import Connection
from kperf.queries import inventory


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    rows = scope.selection.rows.assign(key=scope.selection.rows["id"].map(scope.keys))
    cards = [
        ui.card(title, ui.plot(f"roofline-{index}", figure), note=f"{note} Click a point to open it.")
        for index, (title, figure, note) in enumerate(plots(rows, inventory.profiles_of(connection, rows)))
    ]
    omitted = left_out(rows)
    if not cards:
        return scope.page(ui.empty("Nothing to plot", omitted or "No measurement here moves any bytes."))
    return scope.page(*([ui.notice(omitted, "warn")] if omitted else []), *cards)
