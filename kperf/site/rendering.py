"""Renders pages as the files of a site, as one HTML file, or as Markdown."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from kperf.dashboard.code_spans import split_code
from kperf.present import document
from kperf.present.columns import column
from kperf.present.document import Heading, Table, printable
from kperf.site import svg
from kperf.site.pages import (
    PAGE_LINK,
    Block,
    Entries,
    Facts,
    Folded,
    Link,
    Notice,
    Page,
    Stamp,
    Stats,
    is_wrong,
    name_column,
    without,
)
from kperf.wording import first_few

_FOLDER = Path(__file__).parent
_MAX_CONTENT_BYTES = 850_000  # keeps a page under 1 MB, with its header and style sheet
_MAX_TEXT_CHARS = 20_000
_MAX_TITLE_CHARS = 200
_MAX_NAME_CHARS = 80  # of a file
_MAX_STAMP_VALUES = 8
_MAX_MENU_PAGES = 3  # of one section; more are left to the index
_WIDE_CHARS = 22  # on a phone, a longer cell gets a line of its own
_MADE_BY = f"kperf {version('kperf-db')}"
_NOT_RECORDED = "not recorded"
_BAND_COLUMNS = {
    "ratio": "ratio_band",
    "ratio_band": "ratio_band",
    "sol_pct": "sol_band",
    "verdict": "verdict",
    "change_pct": "verdict",
    "latest_change_pct": "verdict",
}
_TONES = {
    **dict.fromkeys(("ahead", "faster", "at ceiling"), "good"),
    **dict.fromkeys(("behind", "slower", "wrong"), "bad"),
    **dict.fromkeys(("not rated", "missing", "unknown"), "soft"),
    "suspect": "warn",
}
_STYLED_COLUMNS = ("keywords", "verdicts", "shape")
_ALARM_COLUMNS = ("wrong", "wrong_results", "failed", "slower")


class _Cell(NamedTuple):
    text: str
    classes: str
    address: str | None
    sol_pct: float | None
    sparkline: Markup | None


def _shortened(text: str, limit: int = _MAX_TEXT_CHARS) -> str:
    return printable(text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)")


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_FOLDER / "templates")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["shortened"] = _shortened
    templates.globals |= {"split_code": split_code, "draw": svg.draw, "column": column}
    return templates


@cache
def _assets() -> dict[str, Markup]:
    """Every page holds its own styles and script, so that it can be saved or sent alone."""
    sheets = (_FOLDER.parent / "dashboard/assets/base.css", _FOLDER / "templates/site.css")
    script = (_FOLDER / "templates/site.js").read_text(encoding="utf-8")
    return {
        "styles": Markup("".join(path.read_text(encoding="utf-8") for path in sheets)),
        "script": Markup(script),
        # The page's policy lets no other script run.
        "script_hash": Markup(f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"),
    }


def _stamp_items(stamp: Stamp) -> list[tuple[str, str]]:
    def listed(values: list[str], limit: int = _MAX_STAMP_VALUES) -> str:
        return first_few([_shortened(value, _MAX_TITLE_CHARS) for value in values], limit) or _NOT_RECORDED

    return [
        ("Commit", listed(stamp.commits)),
        ("Date", listed(stamp.dates)),
        ("GPU", listed(stamp.gpus)),
        ("Versions", listed(stamp.versions, 2 * _MAX_STAMP_VALUES)),
        ("Made by", _MADE_BY),
    ]


class _Blocks:
    """Renders blocks as HTML, given the address of each page."""

    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses
        self._macros: Any = _templates().get_template("blocks.html").module

    def html(self, block: Block) -> Markup:
        if isinstance(block, Table):
            rows = [(is_wrong(block, index), list(self._cells(block, index))) for index in range(len(block.cells))]
            return Markup(self._macros.table(block, rows))
        if isinstance(block, Folded):
            return Markup(self._macros.folded(block.summary, self.html(block.block)))
        if isinstance(block, Link):
            return Markup(self._macros.link(block.text, self._addresses.get(block.key)))
        if isinstance(block, Entries):
            return Markup(self._macros.entries(block, self._addresses))
        kind = "paragraph" if isinstance(block, str) else type(block).__name__.lower()
        return Markup(getattr(self._macros, kind)(block))

    def _cells(self, table: Table, index: int) -> Iterator[_Cell]:
        row = table.rows[index] if table.rows else {}
        name_position = name_column(table)
        for position, text in enumerate(table.cells[index]):
            name = table.names[position] if table.names else ""
            address = table.links.get((index, position))
            if address and address.startswith(PAGE_LINK):
                address = self._addresses.get(address.removeprefix(PAGE_LINK))
            tone = "bad" if name in _ALARM_COLUMNS else _TONES.get(row.get(_BAND_COLUMNS.get(name, ""), ""))
            recent_times = row[name] if name == "recent_times" else None
            layout = (
                "number"
                if table.numeric[position]
                else "wide"
                if len(text) > _WIDE_CHARS and not recent_times
                else None
            )
            role = "name" if position == name_position else name if name in _STYLED_COLUMNS else None
            yield _Cell(
                text=_shortened(text),
                classes=" ".join(filter(None, (role, layout, tone))),
                address=address,
                sol_pct=row[name] if name == "sol_pct" else None,
                sparkline=svg.sparkline(recent_times) if recent_times else None,
            )

    def pieces(self, block: Block) -> Iterator[Markup]:
        """Yields the block's HTML in pieces that each fit on a page."""
        markup = self.html(block)
        table = block.block if isinstance(block, Folded) else block
        if len(markup.encode(errors="replace")) <= _MAX_CONTENT_BYTES:
            yield markup
        elif isinstance(table, Table) and len(table.cells) > 1:
            middle = len(table.cells) // 2
            yield from self.pieces(_rows(table, 0, middle))
            yield from self.pieces(_rows(table, middle, len(table.cells)))
        else:
            yield self.html(Notice("A figure here is too large for a page. The dashboard, `kperf serve`, shows it."))


def _rows(table: Table, start: int, end: int) -> Table:
    links = {(row - start, position): url for (row, position), url in table.links.items() if start <= row < end}
    return table._replace(cells=table.cells[start:end], rows=table.rows[start:end], links=links)


def _names(pages: Sequence[Page]) -> dict[str, str]:
    """Returns a file's stem for each page. It comes from the title, so that links survive the next night."""
    names = {pages[0].key: "index"}
    taken = {"index"}
    for page in pages[1:]:
        stem = re.sub(r"[^a-z0-9]+", "-", page.title.lower())[:_MAX_NAME_CHARS].strip("-") or "page"
        name = stem
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name)
        names[page.key] = name
    return names


def _parts(pieces: list[Markup]) -> list[list[Markup]]:
    """Groups the pieces of a page into as many files as they need."""
    parts: list[list[Markup]] = [[]]
    room = _MAX_CONTENT_BYTES
    for piece in pieces:
        size = len(piece.encode(errors="replace")) + 1
        if size > room and parts[-1]:
            parts.append([])
            room = _MAX_CONTENT_BYTES
        parts[-1].append(piece)
        room -= size
    return parts


def _article(page: Page, anchor: str, pieces: list[Markup], **navigation: Any) -> dict[str, Any]:
    title = _shortened(page.title, _MAX_TITLE_CHARS)
    return {"title": title, "anchor": anchor, "stamp": _stamp_items(page.stamp), "pieces": pieces, **navigation}


def _menu(pages: Sequence[Page], addresses: Mapping[str, str]) -> list[tuple[str, str]]:
    top = [page for page in pages if page.parent is None]
    sizes = Counter(page.section for page in top)
    shown = [page for page in top if not page.section or sizes[page.section] <= _MAX_MENU_PAGES]
    return [(_shortened(page.title, _MAX_TITLE_CHARS), addresses[page.key]) for page in shown]


def files(pages: Sequence[Page]) -> dict[str, str]:
    """Returns the site's files by name. The first page is the index."""
    names = _names(pages)
    addresses = {key: f"{name}.html" for key, name in names.items()}
    by_key = {page.key: page for page in pages}
    blocks = _Blocks(addresses)
    template = _templates().get_template("page.html")
    menu = _menu(pages, addresses)
    site = {".nojekyll": ""}  # GitHub Pages then serves the files as they are
    for page in pages:
        parts = _parts([piece for block in page.blocks for piece in blocks.pieces(block)])
        part_files = [addresses[page.key], *(f"{names[page.key]}.{n}.html" for n in range(2, len(parts) + 1))]
        trail: list[tuple[str, str]] = []
        ancestor = page
        while ancestor.parent:
            ancestor = by_key[ancestor.parent]
            trail.insert(0, (_shortened(ancestor.title, _MAX_TITLE_CHARS), addresses[ancestor.key]))
        for file, pieces in zip(part_files, parts, strict=True):
            article = _article(page, "section", pieces, trail=trail, parts=part_files, file=file)
            site[file] = template.render(articles=[article], menu=menu, current=addresses[ancestor.key], **_assets())
    return site


def one_file(pages: Sequence[Page]) -> str:
    pages = [page for page in pages if not page.is_digest]
    anchors = {key: f"page-{name}" for key, name in _names(pages).items()}
    addresses = {key: f"#{anchor}" for key, anchor in anchors.items()}
    blocks = _Blocks(addresses)
    articles = [_article(page, anchors[page.key], list(map(blocks.html, page.blocks))) for page in pages]
    return _templates().get_template("page.html").render(articles=articles, menu=_menu(pages, addresses), **_assets())


def markdown(pages: Sequence[Page]) -> str:
    """Markdown has no plots and no links between pages."""
    blocks: list[document.Block] = []
    for page in pages:
        if not page.is_digest:
            stamp = " · ".join(f"{title}: {text}" for title, text in _stamp_items(page.stamp))
            blocks += [Heading(page.title, 1), stamp, *(part for block in page.blocks for part in _plain(block))]
    return document.as_markdown(
        block for block, following in zip_longest(blocks, blocks[1:]) if not _is_empty_section(block, following)
    )


def _is_empty_section(block: document.Block, following: document.Block | None) -> bool:
    """Returns whether the block is the heading of what was only plots."""
    if not isinstance(block, Heading):
        return False
    return following is None or (isinstance(following, Heading) and following.level <= block.level)


def _plain(block: Block) -> list[document.Block]:
    if isinstance(block, Folded):
        return _plain(block.block)
    if isinstance(block, Table):
        links = {place: url for place, url in block.links.items() if not url.startswith(PAGE_LINK)}
        return [without(block._replace(links=links), "keywords")]
    if isinstance(block, Notice):
        return [block.text]
    if isinstance(block, Facts):
        return [f"{title}: {text}" for title, text in block.items]
    if isinstance(block, Entries):
        return [f"{entry.link.text}: {entry.summary}" for entry in block.items]
    if isinstance(block, Stats):
        return [" · ".join(f"{title}: {figure}" for title, figure, _ in block.items)]
    return [block] if isinstance(block, Heading | document.Code | str) else []
