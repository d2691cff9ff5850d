"""The step in words: how long it takes, where it goes, and why the GPU waits. It loads no pandas."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kperf.analysis.assessment import Assessment, Bottleneck, Outside
from kperf.models import limit
from kperf.records.runs import Regime
from kperf.records.steps import WARM_UP, Step, Timeline, Wait
from kperf.wording import count, duration, listed_ranks, percent, size

_OTHERS_NAMED = 8
_OUTLIERS_NAMED = 3
_SITES_NAMED = 3
# Below these shares of the step, a figure is not worth a mention.
_MEDIAN_DIFFERS = 0.03
_BETWEEN_STEPS = 0.01
_PART = 0.0005


def parts(line: Timeline, plan_us: float | None) -> dict[str, float]:
    """Returns the parts of the steady step by title. `plan_us` is the time of all steps in a plan's kernels."""
    breakdown = line.breakdown(plan_us or 0)
    titled = {
        "plan": breakdown.plan_us,
        "kernels and copies" if plan_us is None else "outside the plan": breakdown.outside_us,
        "exposed communication": breakdown.comm_us,
        "other regimes or processes": breakdown.other_us,
        "waiting for the host": breakdown.host_us,
        "unexplained": breakdown.unexplained_us,
        "gaps between launches": breakdown.queue_us,
        "idle": breakdown.unknown_idle_us,
    }
    return {title: time_us for title, time_us in titled.items() if time_us >= _PART * line.steady_us}


def split(line: Timeline, plan_us: float | None) -> str:
    listed = (
        f"{title} {duration(time_us)} ({percent(100 * time_us / line.steady_us)})"
        for title, time_us in parts(line, plan_us).items()
    )
    return f"Breakdown: {', '.join(listed)}."


def basis(line: Timeline) -> str:
    """Says which steps the reported step stands for."""
    if line.steady_steps > 1:
        text = f"mean of {line.steady_steps:,}{' steady steps' if line.left_out else ''}"
    else:
        text = "the only one" if line.steps == 1 else "the only steady one"
    if line.inferred:
        text += ", inferred from the launches" + (" that repeat" if line.steps != 1 else "")
    if line.p50_us and line.steady_steps > 1 and abs(line.p50_us / line.steady_us - 1) > _MEDIAN_DIFFERS:
        text += f"; the median is {duration(line.p50_us)}"
    return text


def headline(line: Timeline) -> str:
    if line.ignored_idle:
        return kernels_only(line)
    busy = f"the GPU is busy for {duration(line.steady_busy_us)} and {percent(line.idle_pct)} idle"
    if not line.steps:
        return f"No step is marked or repeats here. From first launch to last: {duration(line.steady_us)}; {busy}."
    peak = f"Peak tensor memory is {size(line.peak_memory_bytes)}." if line.peak_memory_bytes else None
    return " ".join(filter(None, [f"Step: {duration(line.steady_us)} ({basis(line)}); {busy}.", between(line), peak]))


def kernels_only(line: Timeline) -> str:
    """Says why a regime's time holds no idle time."""
    time = duration(line.steady_us)
    if line.is_harness:
        return f"These launches prepare and check a kernel benchmark, and take {time}. They are not ranked."
    if line.ignored_idle == WARM_UP:
        return (
            f"Step: {time} on the GPU. It runs only once, while CUDA loads its kernels, so its idle time is left out."
        )
    if line.steps:
        return f"Kernel benchmark: a step is one call, and takes {time} without the harness ({basis(line)})."
    return f"Kernel benchmark: each kernel is judged against its own time. All their calls take {time}."


def outside(work: Outside | None, regime: Regime) -> str | None:
    if not work:
        return None
    parts_us = {
        f"uploading {size(work.upload_bytes)}": work.upload_us,
        "in other copies and memsets" if work.upload_us else "in copies and memsets": work.other_copies_us,
        "in kernels": work.kernels_us,
    }
    total_us = sum(parts_us.values())
    listed = [f"{duration(time_us)} {title}" for title, time_us in parts_us.items() if time_us > _PART * total_us]
    what = "the harness" if regime.is_kernel_benchmark else "other work outside the steps"
    return f"Start-up and {what} are not ranked: {', '.join(listed)}."


def between(line: Timeline) -> str | None:
    if not line.between_us or line.between_us < _BETWEEN_STEPS * line.steady_us:
        return None
    return f"Another {duration(line.between_us)} pass between steps, so an iteration takes {duration(line.loop_us)}."


def left_out(line: Timeline) -> str | None:
    if not line.left_out:
        return None
    if line.stall_us:
        stall = max((wait for wait in line.waits if wait.cause == "unexplained"), key=lambda wait: wait.total_us)
        return (
            f"Left out: a stall of {duration(line.stall_us)} {stall.site}, which had already been launched. The GPU "
            "may have been running earlier work that the trace lacks. Capture several steps to see whether it repeats."
        )
    slowest = sorted(line.left_out, key=lambda step: -step.step_us - (step.between_us or 0))
    named = [_outlier(step, line) for step in slowest[:_OUTLIERS_NAMED]]
    if more := len(slowest) - len(named):
        named.append(f"{more:,} more are slow")
    extra_us = sum(step.step_us - line.steady_us for step in slowest)
    waits = [wait for wait in line.waits if wait.in_outlier and wait.total_us > extra_us / 4 > 0]
    return f"Left out as outliers: {', '.join(named)}." + (f" There the GPU waits {_sites(waits, 2)}." if waits else "")


def _outlier(step: Step, line: Timeline) -> str:
    text = f"step {step.number:,} takes {duration(step.step_us)}"
    if step.between_us and step.between_us > line.loop_us / 2:
        text += f" after a pause of {duration(step.between_us)}"
    return text


def serving(line: Timeline) -> str | None:
    if line.requests is None:
        return None
    requests = f"{line.requests:.1f}".removesuffix(".0")
    text = f"A step has {requests} request{'' if requests == '1' else 's'}"
    return f"{text}, and the engine processes {line.tokens_per_s:,.0f} tokens/s." if line.tokens_per_s else f"{text}."


def ranks(regime: Regime) -> str | None:
    """Says which of several ranks is shown."""
    if not (shown := regime.rank):
        steps_us = [other.step_us for other in regime.run.regimes if other.kind == regime.kind and other.timeline]
        if len(steps_us) < 2:
            return None
        process, device = regime.lane
        slowest = "the slowest, " if regime.step_us == max(steps_us) else ""
        return (
            f"{len(steps_us)} ranks take {duration(min(steps_us))} to {duration(max(steps_us))}. "
            f"Shown: {slowest}process {process} on device {device}."
        )
    peers = [rank for rank in regime.run.ranks if rank.regime == regime.name]
    if len(peers) == 1:
        return "This is one rank of a job, so its collectives' times include waiting for the others."
    opening = f"Job {regime.run.job} has {len(peers):,} ranks. Shown: rank {shown.rank}"
    why = f"{command(regime, 'ranks')} says why"
    if shown.is_straggler:
        return f"{opening}, which the others wait for; {why}."
    if stragglers := [rank.rank for rank in peers if rank.is_straggler]:
        return f"{opening}, which waits for {listed_ranks(stragglers)}; {why}."
    if shown.sets_pace and shown.wait_us is not None:
        return f"{opening}, which waits least for the others."
    return f"{opening}."


def command(regime: Regime, arguments: str) -> str:
    """Names a command that needs the run in a database."""
    return f"`kperf {arguments}`" if regime.rows[0].id else f"after `kperf ingest`, `kperf {arguments}`"


def model_limit(line: Timeline) -> str | None:
    if not (line.model_bytes and line.model_tokens and line.model_flops):
        return None
    if not line.model_floor_us:
        return "The step is shorter than the model's work allows on this GPU. Check its config, --batch and --tp."
    if line.model_roof == "memory":
        work, peak = f"move {size(line.model_bytes)}", "peak bandwidth"
    else:
        work, peak = f"compute {sum(json.loads(line.model_flops).values()) / 1e12:.3g} TFLOP", "peak FLOP rate"
    without = f", not counting {line.model_note}" if line.model_note else ""
    bound = (
        f"The model must {work} per step{without}. That takes at least {duration(line.model_floor_us)}, "
        f"for at most {1e6 * line.model_tokens / line.model_floor_us:,.0f} tokens/s."
    )
    reached = f"{percent(min(100 * line.model_floor_us / line.real_step_us, 100))} of the {peak}"
    if not (expected_us := expected_model_us(line)):
        return f"{bound} The step reaches {reached}."
    return (
        f"{bound} That limit is the best case, as when all tokens choose the same experts. The expected traffic is "
        f"{size(line.model_expected_bytes or 0)}, which takes {duration(expected_us)}. "
        f"The step reaches at least {reached}."
    )


def expected_model_us(line: Timeline) -> float | None:
    """Returns the model's expected step at the hardware's peaks, unless that is hardly more than its floor."""
    is_notable = (line.model_expected_us or 0) > limit.NOTABLE_RATIO * (line.model_floor_us or 0)
    return line.model_expected_us if is_notable else None


def traffic(line: Timeline) -> str | None:
    if not (line.counted_bytes and line.steps):
        return None
    rate_gbs = line.counted_bytes / line.steady_us / 1e3
    return f"By sampled metrics, a step moves {size(line.counted_bytes)} through DRAM, which is {rate_gbs:,.0f} GB/s."


def opening(assessment: Assessment) -> list[str]:
    regime = assessment.regime
    if not (line := regime.timeline):
        return []
    sentences = (headline(line), left_out(line), serving(line), model_limit(line), traffic(line), ranks(regime))
    return [sentence for sentence in (*sentences, outside(assessment.outside, regime)) if sentence]


def bottlenecks(assessment: Assessment, with_findings: bool = False) -> list[str]:
    """`with_findings` says that the findings are on the same page, so what they explain is left out."""
    describe: dict[str, Callable[[Regime, Timeline, Bottleneck], str]] = {
        "host": partial(_host, may_be_start_up=assessment.needs_more_steps),
        "unexplained": _unexplained,
        "communication": _communication,
    }
    regime = assessment.regime
    return [
        describe[bottleneck.cause](regime, regime.timeline, bottleneck)
        for bottleneck in assessment.bottlenecks
        if regime.timeline and not (with_findings and bottleneck.has_finding)
    ]


def _sites(waits: list[Wait], number: int) -> str:
    """Names the longest waits, without those that are small beside the first."""
    waits = sorted(waits, key=lambda wait: -wait.total_us)
    named = [wait for wait in waits if wait.site_kind != "rest" and wait.total_us >= waits[0].total_us / 10]
    return ", ".join(f"{wait.place} ({duration(wait.total_us)})" for wait in named[:number])


def _amount(bottleneck: Bottleneck) -> str:
    return f"{duration(bottleneck.time_us)} ({percent(100 * bottleneck.share)})"


def _host(regime: Regime, line: Timeline, bottleneck: Bottleneck, may_be_start_up: bool) -> str:
    waits = line.steady_waits("host")
    opening = "The step is host-bound" if bottleneck.is_main else "The host falls behind"
    named_us = sum([wait.total_us for wait in waits if wait.site_kind != "rest"][:_SITES_NAMED])
    where = ", mostly" if named_us >= bottleneck.time_us / 2 else ". That is spread over many places, and longest"
    text = f"{opening}: the GPU waits for the host for {_amount(bottleneck)}{where} {_sites(waits, _SITES_NAMED)}."
    return f"{text} That may be start-up." if may_be_start_up else text


def _unexplained(regime: Regime, line: Timeline, bottleneck: Bottleneck) -> str:
    longest = _sites(line.steady_waits("unexplained"), 1)
    if line.host_us is None:
        fix = "add --runtime-trace to rocprofv3" if regime.run.format == "rocprof" else "ingest the whole trace"
        idle = f"The GPU is idle for {_amount(bottleneck)}, most of all {longest}."
        return f"{idle} To see why, {fix}: this file has no API calls."
    causes = "earlier work or another process that the trace lacks, or a wait for another stream or GPU"
    if line.graph_pct and line.steady_steps > 1:
        causes = f"graph nodes that the profiler missed, {causes}"
    return (
        f"For {_amount(bottleneck)}, a kernel had been launched and did not start, most of all {longest}. "
        f"The host is not the cause; it may be {causes}."
    )


def _communication(regime: Regime, line: Timeline, bottleneck: Bottleneck) -> str:
    opening = f"Exposed communication takes {percent(100 * bottleneck.share)} of the step"
    if (rank := regime.rank) and rank.wait_us is not None:
        transfer = duration(max(rank.exposed_comm_us - rank.unmatched_us, 0))
        parts = f"{opening}: {transfer} of transfer, and {duration(rank.wait_us)} of waiting for other ranks."
        is_known = rank.unmatched_us <= rank.exposed_comm_us / 1000
        return parts if is_known else f"{parts} Another {duration(rank.unmatched_us)} may be either."
    return f"{opening}. That may be waiting for a late rank: give kperf the traces of all ranks to find out."


def other_regimes(regime: Regime) -> list[str]:
    """Returns a line for each regime with steps in its run that is not shown in full."""
    if not regime.timeline:
        return []
    first_rank = {other.name: other.timeline for other in reversed(regime.run.regimes) if other.name != regime.name}
    lines = [line for line in reversed(first_rank.values()) if line and line.steps]
    lines.sort(key=lambda line: -(line.span_us or 0))
    listed = [_brief(line) for line in lines[:_OTHERS_NAMED]]
    if more := len(lines) - len(listed):
        listed.append(f"… and {count(more, 'smaller regime')}, which `kperf steps` lists.")
    return listed


def _brief(line: Timeline) -> str:
    steps = f"Also {line.regime}: {count(line.steady_steps, 'step')} of {duration(line.steady_us)}"
    if line.ignored_idle:
        return f"{steps} on the GPU."
    total = f", {duration(line.span_us or 0)} in total" if line.steps != 1 else ""
    return f"{steps}, {percent(line.idle_pct)} idle{total}."


class Segment(NamedTuple):
    """A part of a capture, such as start-up, prefill or decode."""

    regime: str
    title: str
    time_us: float
    busy_us: float
    summary: str


def segments(regime: Regime) -> list[Segment]:
    """Returns the segments of this regime's process and GPU. Those that are ranked come first, the longest on top."""
    lines = [(other, other.timeline) for other in regime.run.regimes if other.timeline and other.lane == regime.lane]
    has_steps = any(line.steps for _, line in lines)
    listed = []
    for other, line in lines:
        # Beside regimes with steps, one without them spans the others, so only its busy time is comparable.
        time_us = (line.span_us or 0) if line.steps or not has_steps else line.busy_us
        title = other.name or ("start-up and the rest" if other.is_outside else "(no regime)")
        summary = _segment_summary(line, time_us) + (", not ranked" if other.is_outside else "")
        listed.append(Segment(other.name, title, time_us, line.busy_us, summary))
    return listed


def _segment_summary(line: Timeline, time_us: float) -> str:
    if not line.steps:
        return f"busy for {duration(line.busy_us)}"
    steps = f"{count(line.steady_steps, 'step')} of {duration(line.steady_us)}"
    total = f"{duration(time_us)}: " if line.steps > 1 else ""
    idle = " on the GPU" if line.ignored_idle else f", {percent(line.idle_pct)} idle"
    outliers = f"; {len(line.left_out)} left out" if line.left_out else ""
    return f"{total}{steps}{idle}{outliers}"
