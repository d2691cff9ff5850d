"""Roofline: FLOP rate against intensity, and time against bytes."""

from typing import Any

from kperf.dashboard import scope as scopes
from kperf.dashboard import ui
from kperf.dashboard.figures.roofline import plots
from kperf.db.store import Connection
from kperf.queries import inventory


def layout(connection: Connection, params: ui.Params) -> Any:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.nothing_ingested()
    found = plots(scope.selection.rows, inventory.profiles_of(connection, scope.selection.rows))
    cards = [
        ui.card(title, ui.plot(f"roofline-{index}", figure), note=f"{note} Click a point to open it.")
        for index, (title, figure, note) in enumerate(found)
    ]
    nothing = ui.empty("Nothing to plot", "No measurement here has a floor. The Kernels page gives the reasons.")
    return [scope.pickers, *(cards or [nothing])]
