"""Renders the report, as one self-contained HTML file or as a Markdown page."""

from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
import plotly.io
import plotly.offline

from kperf.compare import repeats
from kperf.compare.run_comparison import Comparison
from kperf.dashboard.code_spans import split_code
from kperf.dashboard.figures import roofline, style
from kperf.db.store import Connection
from kperf.present import report as content
from kperf.present.document import Block, Heading, as_markdown
from kperf.queries import implementations, inventory, kernels, provenance, top
from kperf.queries.selection import Filter
from kperf.roofline.hardware import Profile

_FOLDER = Path(__file__).parent


class _Report(NamedTuple):
    rows: pd.DataFrame
    profiles: list[Profile]
    answer: list[Block]  # comes before the plots
    details: list[Block]  # come after them


def markdown(connection: Connection, where: Filter, comparison: Comparison | None = None, findings: int = 3) -> str:
    report = _gather(connection, where, comparison, findings)
    return as_markdown([Heading(content.TITLE, 1), *report.answer, *report.details])


def html(connection: Connection, where: Filter, comparison: Comparison | None = None, findings: int = 3) -> str:
    report = _gather(connection, where, comparison, findings)
    plots = [
        (title, plotly.io.to_html(figure, style.CONFIG, include_plotlyjs=False, full_html=False, validate=False), note)
        for title, figure, note in roofline.plots(report.rows, report.profiles)
    ]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True)
    return templates.get_template("report.html").render(
        title=content.TITLE,
        answer=report.answer,
        details=report.details,
        long=content.LONG,
        plots=plots,
        left_out=roofline.left_out(report.rows),
        kind=lambda block: type(block).__name__,
        split_code=split_code,
        styles=(_FOLDER / "assets" / "base.css").read_text(encoding="utf-8"),
        plotly=plotly.offline.get_plotlyjs() if plots else "",
    )


def _gather(connection: Connection, where: Filter, comparison: Comparison | None, max_findings: int) -> _Report:
    selection = kernels.measurements(connection, where)
    all_rows = selection.rows
    if comparison and not (where.run or where.job):
        compared_run_ids = [run.id for run in comparison.base + comparison.new]
        all_rows = all_rows[all_rows["run_id"].isin(compared_run_ids)]
    median_rows, repeat_groups = repeats.folded(connection, all_rows)
    rows = provenance.with_links(connection, median_rows)
    selection.rows = rows

    subjects = implementations.of_runs(connection, rows["run_id"].unique().tolist())
    subjects = subjects[subjects["id"].isin(rows["id"]) | (subjects["ratio_band"] == implementations.MISSING)]
    # Benchmarks of competing implementations get their own section, and no ranking.
    is_implementation = rows["run"].isin(subjects["run"]) & (rows["timing"] == "benchmark")
    focuses, not_shown = top.focuses(connection, rows[~is_implementation], content.REGIMES)
    rankings = [top.ranking(connection, focus, content.ROWS) for focus in focuses]
    profiles = inventory.profiles_of(connection, rows)

    sections = [content.comparison(comparison)] if comparison else []
    sections += [
        content.Parts(content.answer(rankings, not_shown, repeat_groups, max_findings), []),
        content.subjects(subjects, repeat_groups),
        content.Parts([], content.details(selection, profiles, all_rows)),
    ]
    return _Report(
        rows=rows,
        profiles=profiles,
        answer=[block for section in sections for block in section.answer],
        details=[block for section in sections for block in section.details],
    )
