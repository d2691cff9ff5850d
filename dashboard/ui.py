"""The small parts that pages are made of. Users' text always enters as a child or a prop, never as markup."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.dashboard.address import Params as Params
from kperf.dashboard.address import url as url
from kperf.dashboard.figures.style import CONFIG, Figure
from kperf.errors import KperfError

DROPDOWN: Any = {"width": "max-content", "position": "bottom-start", "keepMounted": False}


class Page(NamedTuple):
    content: Any
    pinned: Mapping[str, str] = {}  # the defaults that it chose. They go into the address, so that it keeps its view
    scope: Mapping[str, str] = {}  # the run and regime that the menu's pages about a step should open


def link(text: str, path: str, /, **params: Any) -> Any:
    return dcc.Link(text, href=url(path, **params))


def number(params: Params, key: str, default: float) -> float:
    """A percentage, as people type it: `5`, ` 5 %` or `2,5`."""
    typed = params.get(key, "").strip().removesuffix("%").strip().replace(",", ".")
    try:
        value = float(typed or default)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise KperfError(f"{params[key]!r} is not a percentage; write a number, such as {default:g}")
    return value


def whole_numbers(params: Params, key: str) -> list[int]:
    return [int(part) for part in params.get(key, "").split(",") if part.isdecimal() and len(part) < 18]


def prose(text: str) -> list[Any]:
    """What stands between backticks is a command."""
    return [html.Code(part) if index % 2 else part for index, part in enumerate(text.split("`"))]


def card(title: str | None, *children: Any, aside: Any = None, note: str | None = None) -> Any:
    head = [html.Div([html.H2(title), html.Div(aside, className="aside")], className="head")] if title else []
    return html.Section([*head, *children, *([hint(note)] if note else [])], className="card")


def hint(text: str) -> Any:
    return html.P(prose(text), className="hint")


def notice(text: str, kind: str = "info", link: Any = None) -> Any:
    mark = {"info": "i", "warn": "!", "bad": "×"}[kind]
    return html.Div(
        [html.Span(mark, className="mark"), html.Span([*prose(text), *([] if link is None else [" ", link])])],
        className=f"notice {kind}",
        role="note",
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
    titles: Mapping[str, str] | None = None,
    keeps: Iterable[str] = (),
) -> Any:
    """Choosing sets `name` in the URL, and drops the keys in `resets` unless the choice is among `keeps`.

    With a word for `unset`, it can be cleared.
    """
    kept = " ".join(f"x{each.encode().hex()}" for each in keeps)
    options = list(dict.fromkeys(options))
    return dmc.Select(
        id={"param": name, "was": (value or "").encode().hex(), "resets": resets, "keeps": kept},
        label=label,
        value=value,
        data=[{"value": each, "label": titles[each]} for each in options] if titles else options,
        searchable=True,
        limit=200,
        allowDeselect=False,
        w=max(
            width, min(56 + 24 * bool(unset) + round(7.4 * len((titles or {}).get(value or "", value or ""))), 1200)
        ),  # names may differ only at their ends
        maw="100%",
        comboboxProps=DROPDOWN,
        clearable=bool(unset),
        placeholder=unset,
    )


def form(path: str, *fields: Any, button: str, kind: str = "controls") -> Any:
    """Submitting puts the fields into the URL."""
    return html.Form(
        [*fields, html.Button(button, type="submit", className="primary")], action=url(path), className=kind
    )


def field(name: str, label: str, value: str, width: int = 200, **props: Any) -> Any:
    return dmc.TextInput(name=name, label=label, value=value, w=width, maw="100%", **props)


def search(params: Params, placeholder: str = "Search") -> Any:
    return dmc.TextInput(
        id="search", label="Search", value=params.get("q", ""), placeholder=placeholder, w=280, debounce=150
    )


def download(file: str, shown: Params, text: str = "Download CSV", /, **params: Any) -> Any:
    """The rows come searched and sorted as they are `shown`. The browser keeps that part of the link up to date."""
    view = {key: value for key, value in shown.items() if key == "q" or key.startswith("sort-")}
    return html.A(text, href=url(f"/download/{file}", **params, **view), download=file, className="button download")


def bar(value: float, most: float, kind: str = "", start: float = 0) -> Any:
    width, left = (f"{100 * abs(each) / most if most else 0:.2f}%" for each in (value, start))
    return html.Div(className=f"length {kind}", style={"width": width, "left": left})


def meters(rows: Iterable[tuple[Any, list[Any], str]]) -> Any:
    """For each row: its name, the bars that lie over each other, and its figures."""
    cells = [
        part
        for name, bars, figures in rows
        for part in (html.Span(name), html.Div(bars, className="lengths"), html.Span(figures, className="hint"))
    ]
    return html.Div(cells, className="meters")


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
