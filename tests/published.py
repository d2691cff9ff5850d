"""Reads the pages of a published site."""

import html
import re
from pathlib import Path


def publish(cli, *options, folder="site"):
    """Returns the text of each page by its file's stem."""
    cli("publish", folder, *options)
    return {path.stem: path.read_text(encoding="utf-8") for path in Path(folder).glob("*.html")}


def words(markup):
    """Returns what a reader sees."""
    body = re.sub(r"<(style|script)>.*?</\1>|</?(code|wbr)>", "", markup, flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def rows(markup):
    """Returns each table row as a dict of its filled cells by title."""
    cells = (re.findall(r'<td data-title="([^"]*)"[^>]*>(.*?)</td>', row, re.S) for row in markup.split("<tr")[1:])
    return [{html.unescape(title): words(text) for title, text in row} for row in cells if row]
