"""Publishes a database as a site, or as a report in one file."""

from pathlib import Path
from typing import NamedTuple

from kperf.compare import run_comparison
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.site import contents, folder, rendering
from kperf.site.contents import Request
from kperf.wording import count

_RENDERERS = {"html": rendering.one_file, "markdown": rendering.markdown}


class Site(NamedTuple):
    first_page: Path
    pages: int
    notes: list[str]


class Report(NamedTuple):
    text: str
    notes: list[str]


def publish(store: Store, target: Path, request: Request) -> Site:
    folder.own_files(target)  # refuses before the work
    with store.reading() as connection:
        gathered = contents.gather(connection, request)
    files = rendering.files(gathered.pages)
    kept = folder.replace(target, files)
    notes = _notes(gathered) + ([f"Kept what kperf did not write: {', '.join(kept)}."] if kept else [])
    return Site(target / "index.html", sum(name.endswith(".html") for name in files), notes)


def report(
    store: Store, request: Request, format: str, base: str | None, new: str | None, terms: run_comparison.Terms
) -> Report:
    """With `base` and `new`, the report opens with their comparison."""
    if format not in _RENDERERS:
        raise KperfError(f"a report's format is html or markdown, not {format!r}")
    if bool(base) != bool(new):
        raise KperfError("a comparison needs both --base and --new")
    with store.reading() as connection:
        comparison = run_comparison.by_name(connection, base, new, terms) if base and new else None
        gathered = contents.gather(connection, request._replace(comparison=comparison))
    return Report(_RENDERERS[format](gathered.pages), _notes(gathered))


def _notes(gathered: contents.Contents) -> list[str]:
    if not gathered.masked_texts:
        return []
    texts = count(gathered.masked_texts, "text")
    return [f"Masked paths, host names, commands or code in {texts}; --include-private keeps them."]
