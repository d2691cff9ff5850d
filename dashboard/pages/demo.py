"""The demo's first page: what kperf is for, and the cases to open."""

from typing import Any

from dash import dcc, html

from kperf.dashboard import ui
from kperf.db.store import Connection
from kperf.queries import demo_cases

_HEADLINE = "Find what makes a GPU program slow, and what a fix would save"
_PURPOSE = (
    "kperf reads a profiler's trace, and compares each kernel with its floor: the least time that the GPU needs for "
    "that work. It ranks the changes worth making, predicts each gain by replaying the step, and tells you "
    "afterwards whether the change helped."
)
_OWN_PROGRAM = (
    ("You have a trace", "`kperf view trace.json.gz` opens a PyTorch, nsys or rocprof trace in these pages."),
    ("You have a GPU", "`kperf profile -- python train.py` captures a program, and `kperf serve` shows it here."),
)


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    cases = demo_cases.stored(connection)
    if not cases:
        return ui.Page(ui.empty("This database does not hold the demo", "Run `kperf demo` to open it."))
    introduction = html.Div([html.H1(_HEADLINE), html.P(_PURPOSE)], className="introduction")
    own_program = ui.card("On your own program", ui.facts((title, ui.prose(text)) for title, text in _OWN_PROGRAM))
    return ui.Page([introduction, html.Div(list(map(_case, cases)), className="cases"), own_program])


def _case(case: demo_cases.Case) -> Any:
    parts = [html.Small(case.field), html.H2(case.question), html.P(ui.prose(case.text))]
    return dcc.Link(parts, href=ui.url(case.page, **case.params), className="card case")
