"""The report: one self-contained HTML file, or a Markdown page."""

from pathlib import Path

import jinja2
import plotly.io
import plotly.offline

from kperf.dashboard.figures import roofline, style
from kperf.db.store import Connection
from kperf.present import report as content
from kperf.present.document import Block, Heading, as_markdown
from kperf.queries import inventory, kernels, provenance, top
from kperf.queries.selection import Filter
from kperf.roofline.hardware import Profile

_FOLDER = Path(__file__).parent


def _gather(connection: Connection, where: Filter) -> tuple[kernels.Selection, list[Profile], list[Block], list[Block]]:
    selection = kernels.measurements(connection, where)
    selection.rows = provenance.with_links(connection, selection.rows)
    answer = content.answer(*top.focuses(connection, selection.rows, content.REGIMES))
    profiles = inventory.profiles_of(connection, selection.rows)
    return selection, profiles, answer, content.details(selection, profiles)


def markdown(connection: Connection, where: Filter) -> str:
    *_, answer, details = _gather(connection, where)
    return as_markdown([Heading(content.TITLE, 1), *answer, *details])


def html(connection: Connection, where: Filter) -> str:
    selection, profiles, answer, details = _gather(connection, where)
    plots = [
        (title, plotly.io.to_html(figure, style.CONFIG, include_plotlyjs=False, full_html=False, validate=False), note)
        for title, figure, note in roofline.plots(selection.rows, profiles)
    ]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True)
    return templates.get_template("report.html").render(
        title=content.TITLE,
        answer=answer,
        details=details,
        plots=plots,
        kind=lambda block: type(block).__name__,
        styles=(_FOLDER / "assets" / "base.css").read_text(encoding="utf-8"),
        plotly=plotly.offline.get_plotlyjs() if plots else "",
    )
