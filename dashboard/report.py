"""The report: one self-contained HTML file, or a Markdown page."""

from pathlib import Path
from typing import NamedTuple

import jinja2
import plotly.io
import plotly.offline

from kperf.compare import repeats
from kperf.compare.run_comparison import Comparison
from kperf.dashboard.figures import roofline, style
from kperf.db.store import Connection
from kperf.present import report as content
from kperf.present.document import Block, Heading, as_markdown
from kperf.queries import implementations, inventory, kernels, provenance, top
from kperf.queries.selection import Filter
from kperf.roofline.hardware import Profile

_FOLDER = Path(__file__).parent


class _Content(NamedTuple):
    selection: kernels.Selection
    profiles: list[Profile]
    answer: list[Block]
    details: list[Block]


def _gather(connection: Connection, where: Filter, comparison: Comparison | None, findings: int) -> _Content:
    selection = kernels.measurements(connection, where)
    every_row = selection.rows
    if comparison and not (where.run or where.job):
        every_row = every_row[every_row["run_id"].isin([run.id for run in comparison.base + comparison.new])]
    rows, folded = repeats.folded(connection, every_row)
    selection.rows = provenance.with_links(connection, rows)
    subjects = implementations.of_runs(connection, rows["run_id"].unique().tolist())
    subjects = subjects[subjects["id"].isin(rows["id"]) | (subjects["ratio_band"] == implementations.MISSING)]
    is_table = selection.rows["run"].isin(subjects["run"]) & (selection.rows["timing"] == "benchmark")
    focuses, more = top.focuses(connection, selection.rows[~is_table], content.REGIMES)
    rankings = [top.ranking(connection, focus, content.ROWS) for focus in focuses]
    profiles = inventory.profiles_of(connection, selection.rows)
    parts = [
        *([content.comparison(comparison)] if comparison else []),
        content.Parts(content.answer(rankings, more, folded, findings), []),
        content.subjects(subjects, folded),
        content.Parts([], content.details(selection, profiles, every_row)),
    ]
    answer = [block for part in parts for block in part.answer]
    return _Content(selection, profiles, answer, [block for part in parts for block in part.details])


def markdown(connection: Connection, where: Filter, comparison: Comparison | None = None, findings: int = 3) -> str:
    *_, answer, details = _gather(connection, where, comparison, findings)
    return as_markdown([Heading(content.TITLE, 1), *answer, *details])


def html(connection: Connection, where: Filter, comparison: Comparison | None = None, findings: int = 3) -> str:
    selection, profiles, answer, details = _gather(connection, where, comparison, findings)
    plots = [
        (title, plotly.io.to_html(figure, style.CONFIG, include_plotlyjs=False, full_html=False, validate=False), note)
        for title, figure, note in roofline.plots(selection.rows, profiles)
    ]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True)
    return templates.get_template("report.html").render(
        title=content.TITLE,
        answer=answer,
        details=details,
        long=content.LONG,
        plots=plots,
        left_out=roofline.left_out(selection.rows),
        kind=lambda block: type(block).__name__,
        styles=(_FOLDER / "assets" / "base.css").read_text(encoding="utf-8"),
        plotly=plotly.offline.get_plotlyjs() if plots else "",
    )
