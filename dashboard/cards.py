"""Cards and helpers that several pages share."""

from collections.abc import Iterable
from typing import Any

from dash import html

from kperf.analysis.predictions import WhatIf
from kperf.dashboard import ui
from kperf.present import step
from kperf.queries.top import Focus
from kperf.records.runs import Finding, Regime
from kperf.records.steps import Timeline
from kperf.wording import duration, estimate, percent, size


def step_card(focus: Focus, line: Timeline, with_findings: bool = False) -> Any:
    """Returns the step's time and its breakdown. `with_findings` leaves out the warnings that a finding repeats."""
    warnings = [step.between(line), step.left_out(line), *step.bottlenecks(focus.assessment, with_findings)]
    remarks = [
        step.kernels_only(line) if line.ignored_idle else None,
        step.serving(line),
        step.traffic(line),
        step.ranks(focus.regime),
        step.outside(focus.assessment.outside, focus.regime),
    ]
    return ui.card(
        f"Where the {_step_name(focus.regime)} goes" if line.steps else "Where the time goes",
        ui.row(_step_stats(line), _breakdown(step.parts(line, focus.plan_us)), kind="step"),
        *(ui.notice(text, "warn") for text in warnings if text),
        ui.notice(" ".join(filter(None, remarks))) if any(remarks) else None,
    )


def _step_name(regime: Regime) -> str:
    if regime.name == "ProfilerStep":
        return "step"
    return regime.name if regime.name.endswith("step") else f"{regime.name} step"


def _step_stats(line: Timeline) -> Any:
    if line.steps:
        stats = [("Step", duration(line.steady_us), step.basis(line))]
    elif line.ignored_idle:
        stats = [("All calls", duration(line.steady_us), "without the harness")]
    else:
        stats = [("First to last launch", duration(line.steady_us), "no steps")]
    if not line.ignored_idle:
        stats.append(("GPU busy", duration(line.steady_busy_us), f"{percent(line.idle_pct)} idle"))
    if line.peak_memory_bytes:
        stats.append(("Peak memory", size(line.peak_memory_bytes), "tensors only"))
    return ui.stats(*stats)


def _breakdown(parts_us: dict[str, float]) -> Any:
    """Returns a stacked bar of the step's parts, with its legend."""
    total_us = sum(parts_us.values())
    segments = []
    legend = []
    for title, time_us in parts_us.items():
        share_pct = 100 * time_us / total_us
        css_class = f"part {title.split()[0]}"  # the style sheet colours a part by its first word
        segments.append(html.Div(className=css_class, style={"flexGrow": share_pct}, title=title))
        swatch = html.I(className=css_class)
        legend.append(html.Span([swatch, f"{title} ", html.B(duration(time_us)), f" {percent(share_pct)}"]))
    return html.Div([html.Div(segments, className="bar"), html.Div(legend, className="key")], className="split")


def replayed_stats(result: WhatIf, scenario: str = "of all the ticked changes together") -> Any:
    gain_range = f"{estimate(result.gain_low_us)} to {estimate(result.gain_high_us)}"
    return ui.stats(
        ("Step, replayed", estimate(result.new_step_us), f"now {estimate(result.step_us)} with no profiler"),
        ("Gain", estimate(result.gain_us), gain_range),
        ("Speed-up", f"{result.speedup:.2f}×", scenario),
    )


def with_alternatives_grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Returns the findings in the order of `kperf advise`, in which each is followed by its alternatives."""
    return sorted(
        findings, key=lambda finding: (finding.pointless_after or finding.position, bool(finding.pointless_after))
    )
