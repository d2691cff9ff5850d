"""Chooses the runs to show, and gathers their pages."""

import socket
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from kperf.compare import repeats
from kperf.compare.run_comparison import Comparison
from kperf.db.store import Connection
from kperf.errors import KperfError, NoMatch
from kperf.present.document import Heading, Table
from kperf.queries import experiments as experiment_queries
from kperf.queries import implementations, inventory, kernels, publication
from kperf.queries.publication import Run
from kperf.queries.selection import NO_PLAN, Filter, chosen_runs
from kperf.roofline.hardware import Catalog
from kperf.site import comparison, engine, experiments, library, sources
from kperf.site.pages import Block, Entries, Entry, Folded, Link, Page, Stamp, for_readers
from kperf.site.privacy import Scrubber

DEFAULT_TITLE = "Kernel measurements"


class Request(NamedTuple):
    where: Filter = Filter()
    comparison: Comparison | None = None  # to open with
    findings: int = 3  # for each regime
    title: str | None = None
    include_private: bool = False


class Contents(NamedTuple):
    pages: list[Page]  # the first is the one to open
    masked_texts: int  # that held a path, a host name, a command line or code


def gather(connection: Connection, request: Request) -> Contents:
    runs, all_rows = _selected(connection, request)
    rows, all_repeats = repeats.folded(connection, all_rows)
    run_ids = dict(zip(all_rows["run"], all_rows["run_id"].tolist(), strict=True))
    measured_ids = set(run_ids.values())
    # A run with no measurements has no model or GPU to match.
    unmeasured = [] if _narrows_rows(request.where) else [run for run in runs if run.id not in measured_ids]
    details = experiment_queries.details(connection, [run.id for run in unmeasured])

    workloads = implementations.of_runs(connection, rows["run_id"].unique().tolist())
    workloads = workloads[workloads["id"].isin(rows["id"]) | (workloads["ratio_band"] == implementations.MISSING)]
    in_library = rows["run"].isin(workloads["run"]) & (rows["timing"] == "benchmark")
    library_ids = {*rows.loc[in_library, "run_id"], *(run.id for run in unmeasured if run.series)}
    library_runs = _without_stand_ins(
        connection, [run for run in runs if run.id in library_ids], unmeasured, request.where
    )
    measured_pages = [
        *_libraries(connection, library_runs, workloads, all_repeats, run_ids, request.include_private),
        *engine.pages(connection, rows[~in_library], request.where, all_repeats, run_ids, request.findings),
    ]
    pages = [*measured_pages, *experiments.pages(details, request.include_private)]
    if not pages:
        raise KperfError("there is nothing to show; `kperf ingest` some results, or try `kperf demo`")
    pages = _with_opening(connection, pages, request)
    if measured_pages:
        stamp = Stamp.of_all(page.stamp for page in measured_pages)
        pages.append(sources.method(inventory.profiles_of(connection, rows), stamp))
    pages = [page._replace(blocks=[_for_readers(block) for block in page.blocks]) for page in pages]
    if request.include_private:
        return Contents(pages, 0)
    hosts = {socket.gethostname(), *publication.hosts(connection, [run.id for run in runs])}
    hosts |= {host for detail in details for host in experiments.hosts(detail)}
    hosts -= set(rows["hardware"])  # a machine may be named after its GPU
    citations = inventory.ceilings(Catalog().profiles.values())["note"]  # of the bundled profiles
    scrubber = Scrubber(hosts, citations)
    return Contents([scrubber.page(page) for page in pages], scrubber.masked_texts)


def _narrows_rows(where: Filter) -> bool:
    return any(value is not None for value in (where.model, where.hardware, where.regime))


def _selected(connection: Connection, request: Request) -> tuple[list[Run], pd.DataFrame]:
    """Returns the runs and their measurements. With a comparison, those are by default the compared ones."""
    where = replace(request.where, plan=NO_PLAN)  # each page chooses its own
    if not request.comparison or where.run or where.job:
        return chosen_runs(connection, where), kernels.measurements(connection, where).rows
    runs = sorted({*request.comparison.base, *request.comparison.new}, key=lambda run: run.id)
    tables = []
    for run in runs:
        with suppress(NoMatch):
            tables.append(kernels.measurements(connection, replace(where, version=run.id)).rows)
    if not tables:
        raise NoMatch("no compared run has that model, GPU and regime")
    return runs, pd.concat(tables, ignore_index=True)


def _without_stand_ins(connection: Connection, runs: list[Run], unmeasured: list[Run], where: Filter) -> list[Run]:
    """Drops the night that is chosen besides one in which every benchmark crashed, lest it pass for the newest."""
    crashed = [run for run in unmeasured if run.series and where.run in (None, run.series)]
    if not crashed:
        return runs
    gpus = {run["id"]: run["gpus"] for run in publication.runs(connection, [run.id for run in runs])}

    def is_stand_in(run: Run, night: Run) -> bool:
        is_earlier = run.measured_at and night.measured_at and run.measured_at.date() < night.measured_at.date()
        return bool(is_earlier) and run.series == night.series and gpus[night.id] in ([], gpus[run.id])

    return [run for run in runs if not any(is_stand_in(run, night) for night in crashed)]


def _libraries(
    connection: Connection,
    runs: list[Run],
    workloads: pd.DataFrame,
    all_repeats: list[repeats.Repeats],
    run_ids: dict[str, int],
    include_private: bool,
) -> list[Page]:
    repeats_of = {run_ids[same.shown]: same for same in all_repeats}
    libraries = []
    for run in runs:
        same = repeats_of.get(run.id)
        described = publication.runs(connection, [run_ids[name] for name in same.runs] if same else [run.id])
        own = workloads[workloads["run"] == next(each["name"] for each in described if each["id"] == run.id)]
        opening = [sources.repeats(same)] if same else []
        libraries.append((library.Library(connection, run, own, described, include_private), opening))
    titles = [built.title for built, _ in libraries]
    for built, _ in libraries:
        if titles.count(built.title) > 1:
            built.title += f" ({built.run_name})"
    return [page for built, opening in libraries for page in built.pages(opening, len(libraries) > 1)]


def _with_opening(connection: Connection, pages: list[Page], request: Request) -> list[Page]:
    """Puts a comparison or an index first. A site of one library, model or log opens with that, and needs no index."""
    top = [page for page in pages if page.parent is None]
    if compared := request.comparison:
        stamp = sources.stamp(publication.runs(connection, [run.id for run in (*compared.base, *compared.new)]))
        pages = [comparison.page(compared, stamp), *pages]
    elif len(top) > 1:
        pages = [_index(top), *pages]
    return [pages[0]._replace(title=request.title or pages[0].title), *pages[1:]]


def _index(top: list[Page]) -> Page:
    blocks: list[Block] = []
    for section in dict.fromkeys(page.section for page in top):
        entries = [
            Entry(Link(page.title, page.key), page.summary, _origin(page.stamp))
            for page in top
            if page.section == section
        ]
        blocks += [Heading(section), Entries(entries)]
    return Page("index", DEFAULT_TITLE, Stamp.of_all(page.stamp for page in top), blocks)


def _origin(stamp: Stamp) -> str:
    """Returns the commit and the date, each if the page has only one."""
    return " · ".join(values[0] for values in (stamp.commits, stamp.dates) if len(values) == 1)


def _for_readers(block: Block) -> Block:
    if isinstance(block, Folded) and isinstance(block.block, Table):
        return block._replace(block=for_readers(block.block))
    return for_readers(block) if isinstance(block, Table) else block
