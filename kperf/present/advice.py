"""What `advise` says about a regime: its step, what kperf cannot judge, and its findings. It loads no pandas."""

import shlex
from collections import Counter

from kperf.advice import floor_coverage
from kperf.advice.advisor import LARGE_PCT
from kperf.analysis.findings import is_advised
from kperf.present import findings, launches, step
from kperf.present.document import Block, Heading, WithCode
from kperf.records import TRACE_FORMATS
from kperf.records.runs import Finding, Regime
from kperf.records.steps import ENGINES, PYTORCH_STACKS, Timeline
from kperf.roofline import usual
from kperf.roofline.floors import UNDECLARED
from kperf.wording import count, duration, estimate, percent, place

METHOD = "Gains come from replaying the step with no profiler attached. They do not add up"
_SLOWED = 1.05


def untraced(line: Timeline) -> str | None:
    if line.untraced_step_us and line.loop_us > _SLOWED * line.untraced_step_us:
        return f"With no profiler attached, the step takes about {estimate(line.untraced_step_us)}."
    return None


def distance(regime: Regime) -> str | None:
    """How far the step as a whole is from its floors."""
    line, floors_us = regime.timeline, floor_coverage.floors_us(regime)
    if not line or not line.steps or not floors_us or floor_coverage.rests_on_traffic(regime):
        return None
    step_us = line.untraced_step_us or line.loop_us
    if line.wait_us("unexplained") > line.steady_us / 2 or line.steady_busy_us < step_us / 20:
        return f"The GPU is busy for {line.steady_busy_us / floors_us:.1f} times the sum of the step's floors."
    mfu = (
        ""
        if line.model_roof == "memory" or (share := floor_coverage.mfu_pct(regime, step_us)) is None
        else f", and its MFU is {percent(share)}"
    )
    return f"The step takes {step_us / floors_us:.1f} times the sum of its floors, which is {estimate(floors_us)}{mfu}."


def _best_us(regime: Regime) -> float:
    return max((each.gain_us for each in regime.findings), default=0)


def _idle_us(line: Timeline) -> float:
    """With no profiler attached."""
    return (line.untraced_step_us or line.loop_us) - line.steady_busy_us


def is_host_explained(regime: Regime) -> bool:
    line = regime.timeline
    return bool(line and regime.findings) and (line is None or _best_us(regime) >= _idle_us(line) / 4)


def _amount(regime: Regime, time_us: float) -> str:
    return f"{duration(time_us)} {'a step' if regime.steps else 'in all'}"


def unjudged(regime: Regime) -> tuple[float, str] | None:
    """The time that has no floor, and what would give it one."""
    if not (rows := floor_coverage.unjudged(regime)):
        return None
    time_us = floor_coverage.own_us(regime, rows)
    share = percent(100 * time_us / floor_coverage.own_us(regime, regime.rows))
    reasons: Counter[str] = Counter()
    for row in rows:
        reasons[row.floor_note or ""] += round(1e3 * row.weight_us)
    [(reason, _)] = reasons.most_common(1)
    remedy = _declaring(regime) if reason == UNDECLARED else f"For most of it, {reason}."
    if regime.hardware is None:
        remedy = "The file does not name its GPU: pass --hardware."
    is_partial = floor_coverage.own_us(regime, [row for row in rows if row.floor_us is not None]) > time_us / 2
    lacks = "has only a memory floor" if is_partial else "has no floor"
    return (
        time_us,
        f"kperf cannot judge the {share} of the GPU time that {lacks} ({_amount(regime, time_us)}). {remedy}",
    )


def _declaring(regime: Regime) -> str:
    line = regime.timeline
    if regime.run.format not in TRACE_FORMATS or not line:
        return "Its rows state no op or bytes; a trace can be given those, with --sites."
    if line.stack in ENGINES and not line.model_bytes:
        return "Pass the model's config.json as --model-config, or a trace of the graphs' capture as --shapes-from."
    if line.stack in (*PYTORCH_STACKS, *ENGINES):
        if line.graph_pct:
            return (
                "Those kernels come from graphs: "
                "pass --shapes-from a PyTorch trace of their capture or of an eager run, or a decoder's --model-config."
            )
        if regime.run.format != "kineto":
            return "Capture with the PyTorch profiler and `record_shapes=True`."
    printing = step.command(regime, f"sites {shlex.quote(regime.run.name)}")
    return (
        f"{printing[0].upper()}{printing[1:]} prints a rule for each kernel. Fill in their ops, and pass it as --sites."
    )


def unexplained(regime: Regime) -> list[str]:
    """The large rows that are far below their kind, where no finding is large enough to account for them."""
    steps, found = regime.steps or 1, []
    for same in floor_coverage.slow_rows(regime.rows, regime.step_us * steps):
        row, time_us = same[0], floor_coverage.own_us(regime, same)
        likely_pct = 100 * (each.likely if (each := usual.of_row(row)) else 1)
        more = step.command(regime, f"explain {row.id or 'ID'}")
        found.append(
            f"{row.label} takes {_amount(regime, time_us)} at {percent(row.sol_pct or 0)} of its speed of "
            "light, where its "
            f"kind usually reaches {percent(likely_pct)}, and kperf cannot tell why; {more} shows its floor."
        )
    return found


def verdict(regime: Regime) -> list[str]:
    """What the findings leave open. A step is called healthy only if all of it was judged, and nothing stands out."""
    line, unseen = regime.timeline, unjudged(regime)
    if not is_advised(regime.run):
        return ["In a job this large, only the rank that sets the pace has findings; choose the job, not a run."]
    if regime.run.is_outdated and not regime.findings:
        return ["An older kperf read this run, so it has no findings yet; `kperf refresh` works them out."]
    if any((each.gain_pct or 100) >= LARGE_PCT or each.gain_left_us > each.gain_us for each in regime.findings):
        return [unseen[1]] if unseen and unseen[0] > _best_us(regime) else []
    found = [*([unseen[1]] if unseen else []), *unexplained(regime)]
    if not line or not line.steps:
        return found or ["kperf finds no large change."]
    if not line.samples and regime.run.format in TRACE_FORMATS:
        found.append("The run has too many regimes for this one's steps to be kept, so its idle time was not judged.")
    if (idle_us := _idle_us(line)) > step.LARGE * (line.untraced_step_us or line.loop_us):
        listing = step.command(regime, "steps --waits")
        found.append(
            f"kperf finds no change that fills the {_amount(regime, idle_us)} in which the GPU idles; "
            f"{listing} says where."
        )
    elif line.comm_us > step.LARGE * (line.span_us or 0):
        found.append("kperf finds no large change in the kernels, but much of the step is communication.")
    if not found and floor_coverage.rests_on_traffic(regime):
        found.append(
            "Its kernels move their data quickly, but kperf cannot tell whether they need to move so much: their "
            f"floors rest on the traffic that they had. {_declaring(regime)}"
        )
    left_out_us = (
        (line.span_us or 0) + sum(each.between_us or 0 for each in line.left_out) - line.steps * line.steady_us
    )
    is_proven = (
        line.samples and left_out_us < step.NOTABLE * line.steps * line.loop_us and floor_coverage.floors_us(regime)
    )
    return found or [
        "Nothing large is left." if is_proven else "kperf finds no large change in the steps that it judged."
    ]


def hints(regime: Regime) -> list[str]:
    """What to capture next time, where that would sharpen the answer."""
    line, unseen = regime.timeline, unjudged(regime)
    found = [unseen[1]] if unseen and unseen[1] not in verdict(regime) else []
    if not line or regime.run.format not in TRACE_FORMATS:
        return found
    if not line.steps or (line.steps == 1 and not line.left_out and step.idle_pct(line) > 100 * step.LARGE):
        found.append("Capture three or more steps after the warm-up: one pass may be mostly start-up.")
    if regime.run.format == "kineto" and line.stack in PYTORCH_STACKS and regime.findings and not line.has_frames:
        found.append("To see the file and line of each finding, capture with `with_stack=True`.")
    return found


def parts(regime: Regime, finding: Finding) -> dict[str, str]:
    return findings.parts(finding, bool(regime.steps), regime.finding_columns(finding)["measurement_id"])


def blocks(regime: Regime, limit: int) -> list[Block]:
    line = regime.timeline
    page: list[Block] = [Heading(place(regime.run.name, regime.name, regime.hardware)), *step.opening(regime)]
    page += filter(None, [untraced(line) if line else None, distance(regime), *verdict(regime)])
    page += step.limits(regime, is_host_explained(regime))
    for finding in regime.findings[:limit]:
        page.append(Heading(findings.title(finding), 3))
        for name, text in parts(regime, finding).items():
            page.append((WithCode if name in ("Change", "Cost") else str)(f"{name}: {text}"))
    rest = step.other_regimes(regime, only_steps=True)
    if rest:
        rest.append("Choose one of those with --regime.")
    if (more := len(regime.findings) - limit) > 0:
        rest.insert(0, f"… and {count(more, 'smaller finding')}; show them with --limit.")
    if line and line.steps and len(regime.findings) > 1:
        rest.append(f"{METHOD}: {step.command(regime, 'what-if')} combines them.")
    if rest := launches.starved(regime) + rest + hints(regime):
        page += [Heading("Notes", 3), *rest]
    return page + best_set(regime)


def best_set(regime: Regime) -> list[Block]:
    chosen = sorted((each for each in regime.findings if each.best_order), key=lambda each: each.best_order or 0)
    if len(regime.findings) < 2 or not chosen or not regime.steps:
        return []
    before_us = chosen[0].gain_us + (chosen[0].best_step_us or 0)
    page: list[Block] = [Heading(f"How far it can go, from a step of {estimate(before_us)}", 3)]
    for each in chosen:
        after_us = each.best_step_us or before_us
        opening, speedup = "Follow" if each is chosen[0] else "Then", f"{before_us / after_us:.2f}× as fast"
        page.append(f"{opening} finding {each.position} ({each.remedy}): {estimate(after_us)}, {speedup}.")
    return page + [
        f"Finding {each.position} ({each.remedy}) is pointless after finding {each.pointless_after}."
        for each in regime.findings
        if each.pointless_after
    ]


def not_shown(more: int) -> str:
    return f"{more:,} more runs or regimes are not shown; choose with --run and --regime."


def ending(regime: Regime) -> list[str]:
    """How `top` ends."""
    return findings.first(regime.findings[0], bool(regime.steps)) if regime.findings else []
