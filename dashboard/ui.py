"""The components that pages are built from. Users' text always enters as a child or a prop, never as markup."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import dash_mantine_components as dmc
from dash import dcc, html

from kperf.dashboard import commands
from kperf.dashboard.address import Params as Params
from kperf.dashboard.address import url as url
from kperf.dashboard.code_spans import split_code
from kperf.dashboard.figures.style import CONFIG, Figure
from kperf.errors import KperfError

DROPDOWN: Any = {"width": "max-content", "position": "bottom-start", "keepMounted": False}
MAX_OPTIONS = 200  # that a drop-down lists at once; typing finds the others
_PICKER_PADDING_PX = 56
_PICKER_LETTER_PX = 7.6
_PICKER_WIDE_LETTER_PX = 10.5  # capitals, digits and signs
_CLEAR_BUTTON_PX = 24
_MAX_PICKER_PX = 1200
_MAX_DIGITS = 17  # a longer number could overflow the database's integers

Meter = tuple[Any, list[Any], str]  # a name, the bars to draw over each other, and a text with its figures


class Page(NamedTuple):
    content: Any
    pinned: Mapping[str, str | None] = {}  # the defaults that it chose, for the URL to keep; None removes a key
    scope: Mapping[str, str] = {}  # the run and regime that the menu's pages about a step should open
    forgets: bool = False  # a choice that the browser remembers is gone


def link(text: str, path: str, /, **params: Any) -> Any:
    return dcc.Link(text, href=url(path, **params))


def number(params: Params, key: str, default: float) -> float:
    """Parses a percentage as people type it: `5`, ` 5 %` or `2,5`."""
    typed = params.get(key, "").strip().removesuffix("%").strip().replace(",", ".")
    try:
        value = float(typed or default)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise KperfError(f"{params[key]!r} is not a percentage; write a number, such as {default:g}")
    return value


def whole_numbers(params: Params, key: str) -> list[int]:
    return [int(part) for part in params.get(key, "").split(",") if part.isdecimal() and len(part) <= _MAX_DIGITS]


def prose(text: str) -> list[Any]:
    """Returns a text of kperf's, with the parts between backticks set as code. A command becomes a link if it can."""
    parts: list[Any] = []
    before = ""
    for part, is_code in split_code(text):
        if not is_code:
            parts.append(part)
        elif page := commands.link(part):
            starts_sentence = not before or before.endswith(". ")
            title = page.text[0].upper() + page.text[1:] if starts_sentence else page.text
            parts.append(dcc.Link(title, href=page.url))
        else:
            parts.append(html.Code(commands.runnable(part)))
        before = part
    return parts


def quoted(text: str) -> list[Any]:
    """Returns a text of the user's word for word, with the parts between backticks set as code."""
    return [html.Code(part) if is_code else part for part, is_code in split_code(text)]


def without_backticks(text: str) -> str:
    """Returns the text for a place that cannot hold components, such as a drop-down's option."""
    return "".join(part for part, _ in split_code(text))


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
    """Returns a row of large figures. Each item is a title, a figure, and a line to go below it."""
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
    """Returns a drop-down that sets `name` in the URL, and drops the keys in `resets` unless the choice is in `keeps`.

    If `unset` is given, the picker can be cleared, and then shows that word.
    """
    options = list(dict.fromkeys(options))
    shown = titles.get(value, value) if titles and value else value or ""
    # The picker grows to show the whole value, because names may differ only at their ends.
    fitting_px = _PICKER_PADDING_PX + (_CLEAR_BUTTON_PX if unset else 0) + _text_px(shown)
    encoded_keeps = " ".join(f"x{choice.encode().hex()}" for choice in keeps)
    return dmc.Select(
        id={"param": name, "was": (value or "").encode().hex(), "resets": resets, "keeps": encoded_keeps},
        label=label,
        value=value,
        data=[{"value": option, "label": titles[option]} for option in options] if titles else options,
        searchable=True,
        limit=MAX_OPTIONS,
        allowDeselect=False,
        w=max(width, min(fitting_px, _MAX_PICKER_PX)),
        maw="100%",
        comboboxProps=DROPDOWN,
        clearable=bool(unset),
        placeholder=unset,
    )


def _text_px(text: str) -> int:
    narrow = sum(letter.islower() or letter in " .,:()" for letter in text)
    return round(_PICKER_LETTER_PX * narrow + _PICKER_WIDE_LETTER_PX * (len(text) - narrow))


def form(path: str, *fields: Any, button: str, kind: str = "controls") -> Any:
    """Returns a form that puts its fields into the URL when it is submitted."""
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
    """Returns a link to the rows with the search and sort order in `shown`, which the browser keeps up to date."""
    view = {key: value for key, value in shown.items() if key == "q" or key.startswith("sort-")}
    return html.A(text, href=url(f"/download/{file}", **params, **view), download=file, className="button download")


def bar(value: float, most: float, kind: str = "", start: float = 0) -> Any:
    """Returns a horizontal bar, on a scale whose full width is `most`."""

    def css_length(amount: float) -> str:
        return f"{100 * abs(amount) / most if most else 0:.2f}%"

    return html.Div(className=f"length {kind}", style={"width": css_length(value), "left": css_length(start)})


def meters(rows: Iterable[Meter]) -> Any:
    """Returns a horizontal bar chart."""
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
