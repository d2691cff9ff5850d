"""The small parts that pages are made of. Users' text always enters as a child or a prop, never as markup."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, urlencode

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.dashboard.figures.style import CONFIG, Figure
from kperf.errors import KperfError

Params = dict[str, str]


def parse(search: str | None) -> Params:
    return dict(parse_qsl((search or "").removeprefix("?"), keep_blank_values=True))


def url(path: str, /, **params: Any) -> str:
    query = urlencode({key: value for key, value in params.items() if value is not None})
    return f"{path}?{query}" if query else path


def link(text: str, path: str, /, **params: Any) -> Any:
    return dcc.Link(text, href=url(path, **params))


def number(params: Params, key: str, default: float) -> float:
    try:
        return float(params.get(key) or default)
    except ValueError as error:
        raise KperfError(f"{key} in the address must be a number, not {params[key]!r}") from error


def prose(text: str) -> list[Any]:
    """What stands between backticks is a command."""
    return [html.Code(part) if index % 2 else part for index, part in enumerate(text.split("`"))]


def card(title: str | None, *children: Any, aside: Any = None, note: str | None = None) -> Any:
    head = [html.Div([html.H2(title), html.Div(aside, className="aside")], className="head")] if title else []
    return html.Section([*head, *children, *([hint(note)] if note else [])], className="card")


def hint(text: str) -> Any:
    return html.P(prose(text), className="hint")


def notice(text: str, kind: str = "info") -> Any:
    mark = {"info": "i", "warn": "!", "bad": "×"}[kind]
    return html.Div(
        [html.Span(mark, className="mark"), html.Span(prose(text))], className=f"notice {kind}", role="note"
    )


def stats(*items: tuple[str, str, str]) -> Any:
    """Large figures: a title, the figure, and a line below it."""
    cells = [html.Div([html.Span(title), html.Strong(value), html.Small(below)]) for title, value, below in items]
    return html.Div(cells, className="stats")


def facts(pairs: Iterable[tuple[str, Any]]) -> Any:
    return html.Dl([part for title, value in pairs for part in (html.Dt(title), html.Dd(value))])


def row(*children: Any, kind: str = "controls") -> Any:
    return html.Div(list(children), className=kind)


def picker(
    name: str,
    label: str,
    value: str | None,
    options: Iterable[str],
    resets: str = "",
    width: int = 200,
    unset: str = "",
) -> Any:
    """Choosing sets `name` in the URL and drops the keys in `resets`. With a word for `unset`, it can be cleared."""
    return dmc.Select(
        id={"param": name, "was": (value or "").encode().hex(), "resets": resets},
        label=label,
        value=value,
        data=list(dict.fromkeys(options)),
        searchable=True,
        limit=200,
        allowDeselect=False,
        w=width,
        clearable=bool(unset),
        placeholder=unset,
    )


def form(path: str, *fields: Any, button: str, kind: str = "controls") -> Any:
    """Submitting puts the fields into the URL."""
    return html.Form([*fields, html.Button(button, type="submit", className="primary")], action=path, className=kind)


def field(name: str, label: str, value: str, width: int = 200, **props: Any) -> Any:
    return dmc.TextInput(name=name, label=label, value=value, w=width, **props)


def search(params: Params, placeholder: str = "Search") -> Any:
    return dmc.TextInput(
        id="search", label="Search", value=params.get("q", ""), placeholder=placeholder, w=280, debounce=150
    )


def download(name: str, **params: Any) -> Any:
    return html.A(
        "Download CSV", href=url(f"/download/{name}.csv", **params), download=f"{name}.csv", className="button"
    )


def plot(name: str, figure: Figure) -> Any:
    return dcc.Graph(id={"plot": name}, figure=figure, config=CONFIG, style={"height": figure["layout"]["height"]})


def empty(title: str, *lines: str) -> Any:
    return html.Section([html.H2(title), *(html.P(prose(line)) for line in lines)], className="card empty")


def nothing_ingested() -> Any:
    return empty(
        "No measurements yet",
        "Run `kperf ingest FILE` on an nsys export, a PyTorch trace or a measurements.toml, then reload this page.",
        "At a GPU, `kperf profile -- python your_script.py` captures and ingests in one step.",
        "To look around first, run `kperf demo`.",
    )
