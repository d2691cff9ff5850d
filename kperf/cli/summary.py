"""The text that `kperf ingest` prints for a stored file. It avoids importing pandas, which takes half a second."""

import re
import shlex
from typing import Any

from kperf.present import findings
from kperf.records import TRACE_FORMATS
from kperf.records.runs import GainBasis
from kperf.records.steps import LLAMA_CPP
from kperf.roofline.floors import UNDECLARED
from kperf.wording import count, duration, listed_ranks, percent
from kperf.workflows.summary import JobSummary, Summary

_OUTCOMES = {
    "new": "Stored run {}",
    "renamed": "That name is taken; stored as run {}",
    "version": "Stored a new version of run {}",
    "reread": "Read run {} again with different options",
    "refreshed": "Read run {} again, since an older kperf had ingested it",
    "unchanged": "Already stored and up to date as run {}",
}
_REGIMES_SHOWN = 6
_WARNINGS_SHOWN = 20
_NO_FLOOR_REASONS_SHOWN = 4
_MIN_SHARE_PCT = 0.05  # a smaller share would print as 0.0 %
_MIN_IDLE_PCT = 5  # to mention how much of the idle time is spent waiting for the host
_MIN_OUTSIDE_SHARE = 0.05  # of the regimes' GPU time
_MIN_UNDECLARED_PCT = 20  # of the GPU time, to suggest how to declare the ops


def lines(summary: Summary) -> list[str]:
    parts = [count(summary.measurements, "measurement")] if summary.measurements else []
    if summary.launches > 1:
        parts.append(count(summary.launches, "launch"))
    parts += [f"on {name}" for name in summary.hardware]
    if summary.cells:
        cells = count(sum(summary.cells.values()), "cell")
        if set(summary.cells) != {None}:
            cells += f", of which {summary.cells.get(True, 0)} were recomputed and match"
        parts.append(cells)
    outcome = _OUTCOMES[summary.outcome].format(summary.run)
    headline = f"{outcome} ({summary.format}): {', '.join(parts) or 'no times'}."
    details = [*summary.changes, *_night(summary), *_regimes(summary), *_floors(summary)]
    return [headline, *(f"  {line}" for line in details)]


def _night(summary: Summary) -> list[str]:
    result = []
    if summary.series:
        facts = [f"Series {summary.series}"]
        if summary.measured_at:
            facts.append(f"measured on {summary.measured_at:%Y-%m-%d}")
        if summary.commit_sha:
            facts.append(f"at commit {re.sub(r'(?<=^[0-9a-f]{12})[0-9a-f]+', '', summary.commit_sha)}")
        if summary.versions:
            facts.append(f"with {summary.versions:,} versions and settings")
        result.append(f"{', '.join(facts)}.")
    if summary.tested:
        correct, wrong, untested = (summary.tested.get(verdict, 0) for verdict in (True, False, None))
        result.append(f"Rows of {summary.subject}: {correct:,} correct, {wrong:,} wrong, {untested:,} untested.")
    return result


def _regimes(summary: Summary) -> list[str]:
    result = [_step(row) for row in summary.steps[:_REGIMES_SHOWN]]
    if len(summary.steps) > _REGIMES_SHOWN:
        result.append(f"… and {count(len(summary.steps) - _REGIMES_SHOWN, 'smaller regime')}.")
    if summary.regimes and not summary.steps:
        more = "; …" if len(summary.regimes) > _REGIMES_SHOWN else ""
        result.append(f"Regimes: {'; '.join(summary.regimes[:_REGIMES_SHOWN])}{more}")
    if summary.gain_basis is GainBasis.OWN_CALLS:
        result.append("It is a kernel benchmark, so each kernel is judged against its own time.")
    if summary.outside_us >= _MIN_OUTSIDE_SHARE * summary.judged_us > 0:
        result.append(
            f"Start-up and other work take another {duration(summary.outside_us)} of GPU time, and are not ranked."
        )
    if summary.leftovers:
        result.append(f"Ignored {count(summary.leftovers, 'launch')} from before the capture began.")
    return result


def _step(row: Any) -> str:
    """Returns a sentence on one row of `all_regimes`."""
    name = f"{row.regime} (inferred)" if row.inferred else row.regime
    text = f"{name}: {count(row.steady_steps, 'step')} of {duration(row.step_us)}, "
    text += f"without the {row.ignored_idle}'s idle time" if row.ignored_idle else f"{percent(row.idle_pct)} idle"
    if row.host_wait_us is not None and row.idle_pct >= _MIN_IDLE_PCT:
        text += f" ({percent(100 * row.host_wait_us / row.step_us)} waiting for the host)"
    if (row.between_us or 0) >= row.step_us / 100:
        text += f", and {duration(row.between_us)} between steps"
    if outliers := row.steps - row.steady_steps:
        text += f"; {count(outliers, 'outlier')} left out"
    elif stall_us := round(row.step_with_outliers_us - row.step_us, 3):
        text += f"; a stall of {duration(stall_us)} left out"
    return f"{text}."


def _floors(summary: Summary) -> list[str]:
    if summary.floor_pct is None:
        return []
    result = [f"{summary.floor_pct:.1f} % of the GPU time has a floor."]
    if summary.partial_pct >= _MIN_SHARE_PCT:
        result.append(f"{summary.partial_pct:.1f} % has only a memory floor, so its efficiency is unknown.")
    for reason, share_pct in list(summary.gaps.items())[:_NO_FLOOR_REASONS_SHOWN]:
        if share_pct >= _MIN_SHARE_PCT:
            result.append(f"{share_pct:.1f} % has no floor: {reason}.")
    if summary.gaps.get(UNDECLARED, 0) >= _MIN_UNDECLARED_PCT and summary.format in TRACE_FORMATS:
        fix = f"fill in the rules that `kperf sites {shlex.quote(summary.run)}` prints"
        if any(row.stack == LLAMA_CPP for row in summary.steps):
            fix = "pass the model's GGUF file as --model-config"
        elif summary.format != "xla" and all(row.stack not in ("cuda", "hip") for row in summary.steps):
            fix = f"pass --shapes-from with a PyTorch trace of the graph capture or of an eager run, or {fix}"
        result.append(f"To give those kernels floors, {fix}.")
    return result


def warnings(summary: Summary) -> list[str]:
    shown = summary.warnings[:_WARNINGS_SHOWN]
    if len(summary.warnings) > _WARNINGS_SHOWN:
        shown.append(f"… and {len(summary.warnings) - _WARNINGS_SHOWN} more, which `kperf runs --warnings` lists.")
    return shown + summary.derived_warnings


def job_lines(job: JobSummary) -> list[str]:
    headline = f"Job {job.name}: {count(job.ranks, 'rank')}."
    if job.stragglers:
        headline += f" The others wait for {listed_ranks(job.stragglers)}."
    result = [headline, *(f"  {note}" for note in job.notes)]
    if job.asked_name not in (None, job.name):
        result.append(
            f"  It is stored separately from {job.asked_name}, which already has these ranks or is a different capture."
        )
    return result


def first_finding(last: Summary, jobs: list[JobSummary]) -> list[str]:
    """Returns the top finding of the last multi-rank job, or else of the last file.

    Updating a single-rank job can recompute the last file's findings, so that job's summary takes precedence.
    """
    pace_runs = [job.pace for job in jobs if job.pace and (job.ranks > 1 or job.pace.run_id == last.run_id)]
    summary = pace_runs[-1] if pace_runs else last
    return findings.first(summary.finding, summary.gain_basis) if summary.finding else []
