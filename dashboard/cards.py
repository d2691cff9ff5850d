"""Cards that several pages show."""

from typing import Any

from dash import html

from kperf.analysis.predictions import WhatIf
from kperf.compare.run_comparison import COMMIT
from kperf.dashboard import ui
from kperf.present import step
from kperf.queries.frames import Record
from kperf.queries.top import Focus
from kperf.records.steps import Timeline
from kperf.wording import duration, estimate, percent, size


def step_card(focus: Focus, line: Timeline, with_findings: bool = False) -> Any:
    regime = focus.regime
    parts = step.parts(line, focus.plan_us)
    shares = {title: 100 * time_us / sum(parts.values()) for title, time_us in parts.items()}
    bar = [
        html.Div(className=f"part {title.split()[0]}", style={"flexGrow": share}, title=title)
        for title, share in shares.items()
    ]
    key = [
        html.Span(
            [
                html.I(className=f"part {title.split()[0]}"),
                f"{title} ",
                html.B(duration(parts[title])),
                f" {share:.0f} %",
            ]
        )
        for title, share in shares.items()
    ]
    figures = [
        ("Step", duration(line.steady_us), step.basis(line))
        if line.steps
        else ("First to last launch", duration(line.steady_us), "no steps"),
        ("GPU busy", duration(line.steady_busy_us), f"{percent(line.idle_pct)} idle"),
    ]
    figures += [("Peak memory", size(line.peak_memory_bytes), "tensors only")] if line.peak_memory_bytes else []
    which = "step" if regime.name in ("step", "ProfilerStep") else f"{regime.name} step".replace("step step", "step")
    warnings = [step.between(line), step.left_out(line), *step.bottlenecks(focus.assessment, with_findings)]
    return ui.card(
        f"Where the {which} goes" if line.steps else "Where the time goes",
        ui.row(
            ui.stats(*figures),
            html.Div([html.Div(bar, className="bar"), html.Div(key, className="key")], className="split"),
            kind="step",
        ),
        *(ui.notice(text, "warn") for text in warnings if text),
        *(ui.notice(text, "info") for text in (step.serving(line), step.traffic(line), step.ranks(regime)) if text),
    )


def replayed(result: WhatIf) -> Any:
    span = f"{estimate(result.gain_low_us)} to {estimate(result.gain_high_us)}"
    return ui.stats(
        ("Step, replayed", estimate(result.new_step_us), f"now {estimate(result.step_us)} with no profiler"),
        ("Gain", estimate(result.gain_us), span),
        ("Speed-up", f"{result.speedup:.2f}×", "of all the ticked changes together"),
    )


def across(before: Record, after: Record, text: str) -> Any:
    """A link that compares two points of a history."""
    base, new = (COMMIT + point["commit_sha"] if point["commit_sha"] else point["run"] for point in (before, after))
    return ui.link(text, "/compare", base=base, new=new)
