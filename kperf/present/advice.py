"""Renders an assessment, as `kperf advise` prints it. It decides nothing, and loads no pandas."""

import shlex
from collections.abc import Iterator
from typing import Any

from kperf.advice import backends, floor_coverage
from kperf.advice.changes import common_figures
from kperf.analysis.assessment import Advice, Assessment, Gap, Reason, Verdict, main_reason_for_no_floor
from kperf.analysis.predictions import WhatIf
from kperf.analysis.runs import lacks_work
from kperf.present import findings, launches, step
from kperf.present.document import Block, Heading, WithCode
from kperf.records import TRACE_FORMATS
from kperf.records.runs import FINDING_COLUMNS, Finding, GainBasis, Regime, Row
from kperf.records.steps import ENGINES, LLAMA_CPP, PYTORCH_STACKS
from kperf.roofline import usual
from kperf.roofline.floors import UNDECLARED
from kperf.wording import count, duration, estimate, percent, place, speedup

NO_MEASUREMENTS = "There are no measurements; name a trace, or `kperf ingest` some."
NEAR_LIMIT = "Nothing large is left."
_UNDERFILLED_NAMED = 3
_KEYS_FOR_REAL_WORK = {
    **dict.fromkeys(("routed_moe", "routed_gemm"), "state the number of experts that a call reads as `active`"),
    **dict.fromkeys(("attention", "attention_backward"), "replace `masked` by `causal`, `window` or the real `kv_len`"),
}


def untraced(assessment: Assessment) -> str | None:
    step_us = assessment.untraced_step_us
    return f"With no profiler attached, the step takes about {estimate(step_us)}." if step_us else None


def distance(assessment: Assessment) -> str | None:
    if not (found := assessment.distance):
        return None
    if found.is_of_busy_time:
        return f"The GPU is busy for {found.ratio:.1f} times the sum of the step's floors."
    mfu = "" if found.mfu_pct is None else f", and its MFU is {percent(found.mfu_pct)}"
    text = f"The step takes {found.ratio:.1f} times the sum of its floors ({estimate(found.floors_us)}){mfu}."
    if found.expected_us:
        text += f" With each kernel's expected work in place of its least, that sum is {estimate(found.expected_us)}."
    return text


def verdict(assessment: Assessment) -> list[str]:
    """Returns the all-clear, or what the findings leave open."""
    if assessment.verdict is Verdict.NEAR_LIMIT:
        return [NEAR_LIMIT]
    return [gap_text(assessment.regime, gap) for gap in assessment.gaps]


def headline(assessment: Assessment) -> str:
    """Returns the whole answer in a sentence or two."""
    if assessment.verdict is Verdict.FINDINGS:
        return findings.sentence(assessment.findings[0], assessment.regime.gain_basis)
    return verdict(assessment)[0]


def gap_text(regime: Regime, gap: Gap) -> str:
    amount = f"{duration(gap.time_us)} {'per step' if regime.steps else 'in total'}"
    match gap.reason:
        case Reason.NO_FLOOR:
            return _no_floor(regime, gap, amount)
        case Reason.SLOW_ROWS:
            row = gap.rows[0]
            typical = usual.of_row(row)
            explain = step.command(regime, f"explain {row.id or 'ID'}")
            if row.sol_pct is None:
                sms = f" and {percent(row.counted.sm_pct)} of the SMs' throughput" if row.counted.sm_pct else ""
                return (
                    f"`{row.label}` takes {amount}, with {percent(row.peak_pct or 0)} of the memory bandwidth{sms}. "
                    f"kperf finds no cause, and does not know its speed of light. {_how_to_declare_ops(regime)}"
                )
            basis = f"the GPU's peak if {row.expected_note}" if row.has_loose_floor else "its speed of light"
            return (
                f"`{row.label}` takes {amount} at {percent(row.sol_pct)} of {basis}, where such "
                f"kernels usually reach {percent(100 * typical.likely if typical else 100)}. kperf cannot tell why; "
                f"{explain} shows its floor. {_other_backend(regime, row)}"
            ).rstrip()
        case Reason.LOOSE_FLOORS:
            return _loose_floors(regime, gap, amount)
        case Reason.IDLE:
            waits = step.command(regime, "steps --waits")
            return f"The GPU is idle for {amount}, and kperf finds no fix for that; {waits} says where."
        case Reason.COMMUNICATION:
            return f"kperf finds no large change in the kernels, but exposed communication takes {amount}."
        case Reason.OWN_TRAFFIC:
            return (
                "The kernels move their data quickly, but kperf cannot tell whether they need to move so much, since "
                f"their floors come from their measured traffic. {_how_to_declare_ops(regime)}"
            )
        case Reason.OTHER_RANK:
            return (
                "Only the rank that sets the job's pace has findings, since speeding up another saves the job nothing. "
                + (
                    f"Choose the job, with --job {shlex.quote(regime.run.job)}."
                    if regime.run.job
                    else "Ingest all ranks."
                )
            )
        case Reason.OUTDATED:
            return "An older kperf read this run, so it has no findings yet; `kperf refresh` works them out."
        case Reason.WHOLE_MODEL:
            return (
                "llama-bench times whole forward passes, so kperf cannot tell where their time goes. To find out, "
                "trace one test: `kperf profile --model-config M.gguf -- llama-bench -m M.gguf -r 1 -p 0 -n 16`."
            )
        case Reason.NO_STEPS:
            return "No step repeats in this trace, so kperf cannot judge its idle time."
        case Reason.NO_SAMPLES:
            return "No sample steps were kept for this regime, so its idle time was not judged."
        case Reason.COLD:
            return "kperf cannot judge this step's idle time; capture it twice or more."
        case Reason.LEFT_OUT:
            return "kperf finds no large change in the steady steps, but much of the capture was left out."
        case Reason.TIMED_STEP if gap.time_us > 0:
            return (
                f"The trace does not explain {duration(gap.time_us)} of the timed step, and no finding claims it. "
                "Look for work that only some steps do, such as logging, evaluation or a new epoch."
            )
        case Reason.TIMED_STEP:
            return (
                f"The traced steps keep the GPU busy for {duration(-gap.time_us)} longer than the whole timed step "
                "took. They may have larger inputs than most, so the gains may be too large."
            )
        case Reason.UNLISTED:
            return f"The records do not list the kernels that take the other {amount}, so those were not judged."
        case Reason.WEAK_FLOORS:
            return "kperf finds no large change, but too few kernels are long enough for their floors to prove that."


def _other_backend(regime: Regime, row: Row) -> str:
    figures = common_figures(regime)
    return backends.instructions(row, figures["stack"], figures["is_amd"])


def _loose_floors(regime: Regime, gap: Gap, amount: str) -> str:
    row = gap.rows[0]
    others = f" and {count(len(gap.rows) - 1, 'more row')}" if len(gap.rows) > 1 else ""
    text = (
        f"kperf cannot tell whether `{row.label}`{others} could be faster ({amount}). A call takes "
        f"{duration(row.time_us)}. Its floor is {duration(row.floor_us or 0)}, and it needs "
        f"{duration(row.expected_us or 0)} if {row.expected_note}"
    )
    text += ", so it does less work than that." if row.beats_expected_time else "."
    if not (row.expected_if and (keys := _KEYS_FOR_REAL_WORK.get(row.op or ""))):
        return text
    if regime.run.format not in TRACE_FORMATS:
        return f"{text} If you know its real work, {keys} in its declaration."
    sites = step.command(regime, f"sites {shlex.quote(regime.run.name)}")
    return f"{text} If you know its real work, {keys} in its rule for --sites; {sites} prints the rules."


def _no_floor(regime: Regime, gap: Gap, amount: str) -> str:
    share = percent(100 * gap.time_us / floor_coverage.own_us(regime, regime.rows))
    reason = main_reason_for_no_floor(gap.rows)
    fix = _how_to_declare_ops(regime) if reason == UNDECLARED else f"For most of it, {reason}."
    if regime.hardware is None and not lacks_work(regime.run):
        fix = "The file does not name its GPU: pass --hardware."
    partial_us = floor_coverage.own_us(regime, (row for row in gap.rows if row.floor_us is not None))
    lack = "has only a memory floor" if partial_us > gap.time_us / 2 else "has no floor"
    return f"kperf cannot judge the {share} of the GPU time that {lack} ({amount}). {fix}"


def _how_to_declare_ops(regime: Regime) -> str:
    line = regime.timeline
    if regime.run.format not in TRACE_FORMATS or not line:
        return "Its rows state no op or bytes; a trace can be given those, with --sites."
    has_model = any(other.model_bytes for other in regime.run.timelines)
    if line.stack == LLAMA_CPP and not has_model:
        return "Pass the model's GGUF file as --model-config."
    if line.stack in ENGINES and not has_model:
        return "Pass the model's config.json as --model-config, or a trace of the graph capture as --shapes-from."
    if line.stack in (*PYTORCH_STACKS, *ENGINES):
        if line.graph_pct:
            or_config = "" if has_model else ", or a decoder's config as --model-config"
            return (
                "Those kernels come from CUDA graphs: pass a PyTorch trace of the graph capture or of an eager run as "
                f"--shapes-from{or_config}."
            )
        if regime.run.format != "kineto":
            return "Capture with the PyTorch profiler and `record_shapes=True`."
    sites = step.command(regime, f"sites {shlex.quote(regime.run.name)}")
    return f"{sites[0].upper()}{sites[1:]} prints a rule for each kernel. Fill in their ops, and pass it as --sites."


def underfilled(assessment: Assessment) -> list[str]:
    busy_us = assessment.regime.busy_us
    lines = [
        f"`{row.label}` launches only {launches.spread(row)}, and takes {100 * row.weight_us / busy_us:.1f} % of the "
        "GPU time."
        for row in assessment.underfilled[:_UNDERFILLED_NAMED]
    ]
    if more := len(assessment.underfilled) - len(lines):
        lines.append(f"{count(more, 'more large row')} {'has' if more == 1 else 'have'} as few blocks.")
    return lines


def hints(assessment: Assessment) -> list[str]:
    """Returns what to capture next time, where that would sharpen the answer."""
    lines = [gap_text(assessment.regime, gap) for gap in assessment.minor_gaps]
    if assessment.needs_more_steps:
        lines.append("Capture three or more steps after the warm-up, since one pass may be mostly start-up.")
    if assessment.needs_stacks:
        lines.append("To see the file and line of each finding, capture with `with_stack=True`.")
    return lines


def finding_parts(
    assessment: Assessment, shown: list[Finding], in_terminal: bool = False
) -> Iterator[tuple[Finding, dict[str, str]]]:
    """Yields each finding with its parts. Advice that an earlier finding gave is referred to, and not repeated."""
    regime = assessment.regime
    first_with: dict[str, int] = {}
    for finding in shown:
        row_id = regime.finding_columns(finding)["measurement_id"] if in_terminal else None
        parts = findings.parts(finding, regime.gain_basis, row_id)
        for name in ("Change", "Cost"):
            if (position := first_with.setdefault(parts[name], finding.position)) != finding.position:
                parts[name] = f"As for finding {position}."
        yield finding, parts


def _alternative(finding: Finding, basis: GainBasis) -> Block:
    gain = findings.gain(finding, basis)
    return WithCode(f"Alternative (finding {finding.position}): {finding.title}. {finding.change} That saves {gain}.")


def blocks(assessment: Assessment, limit: int, in_terminal: bool = True) -> list[Block]:
    """A published page names no ids and no options, since its reader has neither the database nor the command."""
    regime = assessment.regime
    page: list[Block] = [Heading(place(regime.run.name, regime.name, regime.hardware)), *step.opening(assessment)]
    page += filter(None, [untraced(assessment), distance(assessment), *map(WithCode, verdict(assessment))])
    page += step.bottlenecks(assessment, with_findings=True)
    for finding, parts in finding_parts(assessment, assessment.main_findings[:limit], in_terminal):
        page.append(Heading(findings.title(finding), 3))
        page += [WithCode(f"{name}: {text}") for name, text in parts.items()]
        page += [_alternative(other, regime.gain_basis) for other in assessment.alternatives(finding)]
    notes = underfilled(assessment)
    if (more := len(assessment.main_findings) - limit) > 0:
        notes.append(f"… and {count(more, 'more finding')}{'; show them with --limit' if in_terminal else ''}.")
    if others := step.other_regimes(regime):
        notes += [*others, "Choose one of those with --regime."] if in_terminal else others
    if notes := notes + hints(assessment):
        page += [Heading("Notes", 3), *map(WithCode, notes)]
    return page + best_set(assessment)


def best_set(assessment: Assessment) -> list[Block]:
    if len(stages := assessment.stages) < 2:
        return []
    first_us = stages[0].before_us
    page: list[Block] = [Heading(f"With each change in turn, from {estimate(first_us)} with no profiler", 3)]
    for finding, _, after_us in stages:
        faster = f"{speedup(first_us / after_us)} as fast"
        page.append(
            WithCode(f"{findings.action(finding)} (finding {finding.position}): {estimate(after_us)}, {faster}.")
        )
    what_if = step.command(assessment.regime, "what-if")
    return [*page, f"These are predictions from a replay of the step; {what_if} replays any other set."]


def page(advice: Advice, limit: int) -> list[Block]:
    shown = [block for assessment in advice.assessments for block in blocks(assessment, limit)]
    return [*shown, *not_shown(advice.not_shown)] or [NO_MEASUREMENTS]


def rows(advice: Advice) -> list[dict[str, Any]]:
    """Returns the findings as rows. A program takes no rows to mean "done", so a run that cannot be judged gets one."""
    listed = [{name: finding[name] for name in FINDING_COLUMNS} for finding in advice.findings]
    if listed or advice.verdict is Verdict.NEAR_LIMIT:
        return listed
    unjudged = [assessment for assessment in advice.assessments if assessment.verdict is Verdict.CANNOT_JUDGE]
    if not unjudged:
        return [_unjudged_row([*not_shown(advice.not_shown), NO_MEASUREMENTS][0])]
    return [_unjudged_row(" ".join(verdict(assessment)), assessment.regime) for assessment in unjudged]


def _unjudged_row(why: str, regime: Regime | None = None) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(FINDING_COLUMNS)
    row |= {"kind": Verdict.CANNOT_JUDGE.value, "title": "kperf cannot judge this run", "change": why}
    row |= dict.fromkeys(("evidence", "site", "caveat"), "")
    row |= dict.fromkeys(("gain_us", "gain_low_us", "gain_high_us", "gain_left_us", "gain_pct"), 0.0)
    if regime:
        row |= {"run": regime.run.name, "run_id": regime.run.id, "position": 1}
        row |= zip(("process", "device", "regime"), regime.place, strict=True)
    return row


def not_shown(more: int) -> list[str]:
    return [f"{more:,} more runs or regimes are not shown; choose with --run and --regime."] if more else []


def ending(assessment: Assessment) -> list[str]:
    """Returns the lines that `top` ends with."""
    if assessment.verdict is Verdict.FINDINGS:
        return findings.first(assessment.findings[0], assessment.regime.gain_basis)
    return [WithCode(headline(assessment))]


def assumptions(result: WhatIf, regime: Regime) -> list[str]:
    """Returns what a prediction takes for granted beyond the changes that were asked for."""
    lines = []
    if result.fused_launches:
        lines.append(
            f"This assumes that each call of the tuned rows is fused into one kernel, which removes "
            f"{count(round(result.fused_launches), 'launch')} per step. {estimate(result.launch_gain_us)} of the gain "
            "comes from not issuing those; without fusion, only the rows' recoverable GPU time can be saved."
        )
    if result.tunes_measured_traffic:
        lines.append("For a row that has no SOL, the target is a share of the peak bandwidth, with the same traffic.")
    if regime.rank and regime.rank.wait_us is not None:
        lines.append("This is the gain of the whole job, if every rank that runs these kernels gets the change.")
    if regime.has_overlap_in_shares:
        lines.append(busy_time_of_records(regime))
    return lines


def busy_time_of_records(regime: Regime) -> str:
    busy, summed = estimate(regime.total_busy_us or 0), estimate(regime.traced_total_us or 0)
    return (
        f"Gains are shares of the GPU's busy time, about {busy}. The records' traced shares, and recov. %, are of "
        f"the summed kernel times, {summed}, in which overlapping kernels count twice."
    )
