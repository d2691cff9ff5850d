"""Opens a page with the choices that the browser remembers, or without them if what they name is gone."""

from collections.abc import Callable

from kperf.dashboard import ui
from kperf.db.store import Connection
from kperf.errors import NoMatch

Layout = Callable[[Connection, ui.Params], ui.Page]


def page(layout: Layout, connection: Connection, params: ui.Params, requested: ui.Params) -> ui.Page:
    """Returns the page for `params`, which are the `requested` ones and the remembered ones.

    What a link itself names is never replaced: if that is gone, it is an error.
    """
    try:
        return layout(connection, params)
    except NoMatch as error:
        if params == requested:
            raise
        default = layout(connection, requested)
        notice = ui.notice(f"What you last chose is gone, so this page shows its default: {error}.", "warn")
    forgotten = dict.fromkeys(params.keys() - requested.keys())
    content = default.content if isinstance(default.content, list) else [default.content]
    return ui.Page([notice, *content], forgotten | dict(default.pinned), default.scope, forgets=True)
