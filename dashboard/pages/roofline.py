"""The Roofline page: FLOP rate against arithmetic intensity, and time against bytes."""

from kperf.dashboard import scope as scopes
from kperf.dashboard import ui
from kperf.dashboard.figures.roofline import RIVALS, left_out, plots
from kperf.db.store import Connection
from kperf.queries import inventory
from kperf.records.runs import is_rival

_MAX_RIVALS = 500  # more would hide the subject's points


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    scope = scopes.resolve(connection, params)
    if scope is None:
        return ui.Page(ui.nothing_ingested())
    rows = scope.selection.rows.assign(key=scope.selection.rows["id"].map(scope.keys))
    subject = inventory.subject_of(connection, scope.run["run_id"])
    rivals = rows["impl"].map(lambda impl: is_rival(impl, subject), na_action="ignore").eq(True)
    rows = rows.assign(section=rows["section"].astype(object).mask(rivals, RIVALS))
    notices = []
    if rivals.sum() > _MAX_RIVALS:
        rows = rows[~rivals]
        link = ui.link("Compare them with it", "/implementations", run=scope.run["run"])
        text = f"Only {subject} is drawn, and not the {rivals.sum():,} rows of its rivals."
        notices.append(ui.notice(text, link=link))
    cards = [
        ui.card(title, ui.plot(f"roofline-{index}", figure), note=f"{note} Click a point to open it.")
        for index, (title, figure, note) in enumerate(plots(rows, inventory.profiles_of(connection, rows)))
    ]
    omitted = left_out(rows)
    if not cards:
        return scope.page(ui.empty("Nothing to plot", omitted or "No measurement here moves any bytes."))
    return scope.page(*notices, *([ui.notice(omitted, "warn")] if omitted else []), *cards)
