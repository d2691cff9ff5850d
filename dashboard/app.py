"""The Dash app. The URL is its only state: a control changes the URL, and the URL decides the page."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import dash_ag_grid  # noqa: F401  # Dash serves the scripts only of libraries that are imported before it starts
import dash_mantine_components as dmc
from dash import ALL, ClientsideFunction, Dash, Input, Output, State, dcc, html
from flask import Response, redirect, request

from kperf.dashboard import address, commands, downloads, remembered, ui
from kperf.dashboard.pages import (
    check,
    compare,
    demo,
    experiments,
    history,
    implementations,
    kernels,
    measurement,
    overview,
    ranks,
    roofline,
    runs,
    sql,
    timeline,
    what_if,
)
from kperf.db.store import Connection, Store
from kperf.errors import KperfError, NoDatabase

_LAYOUTS = {
    "/overview": overview.layout,
    "/timeline": timeline.layout,
    "/": kernels.layout,
    "/roofline": roofline.layout,
    "/ranks": ranks.layout,
    "/what-if": what_if.layout,
    "/experiments": experiments.layout,
    "/implementations": implementations.layout,
    "/compare": compare.layout,
    "/history": history.layout,
    "/check": check.layout,
    "/runs": runs.layout,
    "/sql": sql.layout,
    "/measurement": measurement.layout,
    "/demo": demo.layout,
}
# The menu: for each task, the paths and titles of its pages.
_MENU = {
    "Find what is slow": {
        "/overview": "Overview",
        "/timeline": "Timeline",
        "/": "Kernels",
        "/roofline": "Roofline",
        "/ranks": "Ranks",
    },
    "Choose a change": {"/what-if": "What if", "/experiments": "Experiments", "/implementations": "Implementations"},
    "Catch regressions": {"/check": "Check", "/compare": "Compare", "/history": "History"},
    "See the data": {"/runs": "Runs", "/sql": "SQL"},
}
_PAGES_WITH_SCOPE = ("/overview", "/timeline", "/", "/roofline", "/what-if")
_CONTENT_SECURITY_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
_NO_ANSWER = "The server did not answer, so this page could not be loaded. Is `kperf serve` still running?"


class _App(Dash):
    def interpolate_index(self, **parts: Any) -> str:  # type: ignore[override]
        parts["favicon"] = '<link rel="icon" href="/assets/icon.svg">'
        parts["metas"] += "".join(  # Dash asks for these only once all its scripts have run
            f'<link rel="preload" as="fetch" crossorigin href="/_dash-{name}">' for name in ("layout", "dependencies")
        )
        parts["metas"] += "<script>const nativeTrim = String.prototype.trim</script>"  # see assets/navigation.js
        return address.relative(super().interpolate_index(**parts))  # type: ignore[no-untyped-call]


def create_app(store: Store, prefix: str = "", is_demo: bool = False, is_temporary: bool = False) -> Dash:
    """Returns the app, whose `server` is a WSGI application. It makes the store read-only.

    It works under any path. `prefix` is needed only for a proxy that leaves that path in its requests.
    `is_temporary` says that the database lasts only as long as the server.
    """
    store.may_write = False
    assets = str(Path(__file__).parent / "assets")
    app = _App(__name__, assets_folder=assets, title="kperf", update_title="", suppress_callback_exceptions=True)
    app.layout = _shell(Path(store.name).name if store.path else store.name, is_demo)
    app.server.config[commands.TEMPORARY_DATABASE] = store.path if is_temporary else None
    downloads.register(app.server, store)
    app.server.before_request(address.reject_nested_paths)
    if is_demo:
        app.server.before_request(_start_at_the_cases)
    app.server.after_request(_add_security_headers)
    app.server.after_request(_cache_assets)
    app.server.wsgi_app = address.without_prefix(app.server.wsgi_app, prefix)
    _add_server_callbacks(app, store)
    _add_browser_callbacks(app)
    return app


def _add_server_callbacks(app: Dash, store: Store) -> None:
    @app.callback(
        Output("page", "children"),
        Output("nav", "children"),
        Output("pinned", "data"),
        Input("visit", "data"),
        prevent_initial_call=True,
    )
    def show(visit: dict[str, Any]) -> tuple[Any, Any, Any]:
        path = address.visit(visit["path"])
        page = _page(store, path, address.parse(visit["search"]), address.parse(visit["requested"]))
        # A new key makes React start afresh, so that no grid keeps the state of the last page.
        content = html.Div(page.content, id={"view": uuid4().hex})
        pinned = {
            "visit": visit["number"],
            "params": dict(page.pinned),
            "scope": dict(page.scope),
            "forget": page.forgets,
        }
        return content, _navigation(path, {} if path == "/ranks" else page.scope), pinned

    @app.callback(
        Output("prediction", "children"),
        Input({"grid": "what-if"}, "selectedRows"),
        Input("target", "value"),
        Input("applied", "value"),
        State("what-if-scope", "data"),
        prevent_initial_call=True,
    )
    def update_what_if(rows: list[dict[str, Any]] | None, target: float, ticked: list[str], params: ui.Params) -> Any:
        return _guarded(store, lambda db: what_if.update_prediction(db, params, rows or [], target, ticked or []))

    @app.callback(
        Output("replayed", "children"),
        Input("ticked", "value"),
        State("overview-scope", "data"),
        State("visit", "data"),
        prevent_initial_call=True,
    )
    def update_overview(ticked: list[str], params: ui.Params, visit: dict[str, Any]) -> Any:
        address.visit(visit["path"])
        return _guarded(store, lambda db: overview.update_prediction(db, params, ticked))


def _add_browser_callbacks(app: Dash) -> None:
    def call(function: str, *dependencies: Any, on_load: bool = False) -> None:
        register: Any = app.clientside_callback
        register(ClientsideFunction("kperf", function), *dependencies, prevent_initial_call=not on_load)

    call("start", Output("visit", "data"), Input("page", "id"), on_load=True)
    call("pin", Input("pinned", "data"))
    call("pick", Input({"param": ALL, "was": ALL, "resets": ALL, "keeps": ALL}, "value"))
    grids = {"grid": ALL}, "dashGridOptions"
    call("search", Output(*grids), Input("search", "value"), State(*grids))
    call("open", Input({"plot": ALL}, "clickData"))
    call("whatIf", Input({"grid": "what-if"}, "selectedRows"), Input("target", "value"), Input("applied", "value"))
    call("tick", Input("ticked", "value"))
    call("timeline", Output("timeline-tip", "hidden"), Input("timeline-data", "data"), on_load=True)


def _start_at_the_cases() -> Any:
    """Leads from the bare address to the demo's first page. The Kernels page always has its run in the URL."""
    return redirect("./demo") if request.path == "/" and not request.args else None


def _add_security_headers(response: Response) -> Response:
    response.headers.update({"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "X-Content-Type-Options": "nosniff"})
    return response


def _cache_assets(response: Response) -> Response:
    """Lets the browser cache assets for a year, which is safe because Dash puts their modification time in the URL."""
    if request.path.startswith("/assets/") and "m" in request.args and response.status_code == 200:
        response.headers["Cache-Control"] = "max-age=31536000"
    return response


def _shell(database: str, is_demo: bool) -> Any:
    toggle = dmc.ColorSchemeToggle(
        lightIcon="☀", darkIcon="☾", variant="default", id="theme", **{"aria-label": "Light or dark"}
    )
    home = "./demo" if is_demo else "./overview"
    source: Any = html.Span(database, className="database", title=database)
    if is_demo:
        source = dcc.Link("Demo cases", href=home, className="to-cases")
    header = html.Header(
        [
            dcc.Link([html.Img(src="./assets/icon.svg", alt=""), "kperf"], href=home, className="brand"),
            html.Nav(id="nav"),
            source,
            toggle,
        ]
    )
    lost = html.Div(
        [*ui.prose(_NO_ANSWER), html.Button("Try again", id="retry", className="button")], id="lost", role="alert"
    )
    theme: Any = {"primaryColor": "blue", "fontFamily": "var(--font)", "defaultRadius": "md"}
    theme |= {"components": {"Checkbox": {"defaultProps": {"radius": "sm"}}}}
    return dmc.MantineProvider(
        [
            dcc.Store("visit"),
            dcc.Store("pinned"),
            header,
            html.Main(id="page"),
            lost,
        ],
        theme=theme,
        defaultColorScheme="auto",
    )


def _navigation(current: str, scope: Mapping[str, str]) -> list[Any]:
    """Returns the menu's links, by task. The browser adds the last chosen run and regime: see assets/navigation.js."""

    def link(path: str, title: str) -> Any:
        params = scope if path in _PAGES_WITH_SCOPE else {}
        return dcc.Link(title, href=ui.url(path, **params), className="current" if path == current else "")

    def group(task: str, pages: Mapping[str, str]) -> Any:
        links = html.Div([link(path, title) for path, title in pages.items()])
        label: Any = {"aria-label": task}
        return html.Div([html.Small(task), links], role="group", className="task", **label)

    return [group(task, pages) for task, pages in _MENU.items()]


def _page(store: Store, path: str, params: ui.Params, requested: ui.Params) -> ui.Page:
    """`params` are the `requested` ones, with the choices that the browser remembers."""
    if path not in _LAYOUTS:
        return ui.Page(ui.notice("There is no such page.", "bad"))
    layout = _LAYOUTS[path]
    result = _guarded(store, lambda db: remembered.page(layout, db, params, requested), path)
    return result if isinstance(result, ui.Page) else ui.Page(result)


def _guarded(store: Store, build: Callable[[Connection], Any], path: str = "/") -> Any:
    """Returns what `build` makes from the database, or a notice if that fails."""
    try:
        with store.reading() as connection:
            return build(connection)
    except NoDatabase:
        return ui.nothing_ingested()
    except KperfError as error:
        is_in_menu = any(path in pages for pages in _MENU.values())
        return [ui.notice(str(error), "bad"), ui.link("Start again", path if is_in_menu else "/")]
