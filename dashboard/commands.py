"""Adapts the commands that kperf's sentences name to a reader who is in the browser."""

import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from flask import current_app, g, has_app_context

from kperf.dashboard.address import to_measurement, url

TEMPORARY_DATABASE = "KPERF_TEMPORARY_DATABASE"  # the server's setting that holds its path, if it is temporary

# The commands whose answer is on a page, with the link's text and the page's path.
_PAGES = {
    "kperf advise": ("the Overview page", "/overview"),
    "kperf collectives": ("the Ranks page", "/ranks"),
    "kperf impls": ("the Implementations page", "/implementations"),
    "kperf ranks": ("the Ranks page", "/ranks"),
    "kperf steps --waits": ("the Timeline page", "/timeline"),
    "kperf table": ("the Kernels page", "/"),
    "kperf what-if": ("the What if page", "/what-if"),
}
_EXPLAIN = re.compile(r"kperf explain ([0-9]{1,18})")
_READS_DATABASE = re.compile(r"kperf (?=(plan|refresh|runs|sites|sql|steps|table|verify)\b)")


class Link(NamedTuple):
    text: str
    url: str


def know_rows(run: str, keys: Mapping[int, str]) -> None:
    """Notes the stable keys of this request's rows, so that a link to one outlasts a new reading of its run."""
    if has_app_context():
        g.known_rows = {row_id: {"run": run, "key": key} for row_id, key in keys.items()}


def link(command: str) -> Link | None:
    """Returns the link that replaces a command, or None if no page has its answer."""
    if match := _EXPLAIN.fullmatch(command):
        row_id = int(match[1])
        known_rows = g.get("known_rows", {}) if has_app_context() else {}
        return Link("its measurement", to_measurement({"id": row_id, **known_rows.get(row_id, {})}))
    if command in _PAGES:
        text, path = _PAGES[command]
        return Link(text, url(path))
    return None


def runnable(command: str) -> str:
    """Returns the command with --db if it reads a temporary database, which it would not find by itself."""
    path = current_app.config.get(TEMPORARY_DATABASE) if has_app_context() else None
    match = _READS_DATABASE.match(command)
    return f"kperf --db {shlex.quote(str(path))} {command[match.end() :]}" if path and match else command
