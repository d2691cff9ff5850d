"""What `kperf ingest` says about a stored file. It loads no pandas, which would add half a second."""

import shlex
from typing import Any

from kperf.present import findings
from kperf.records import TRACE_FORMATS
from kperf.roofline.floors import UNDECLARED
from kperf.wording import count, duration, listed_ranks, percent
from kperf.workflows.summary import JobSummary, Summary

_OUTCOMES = {
    "new": "Stored run {}",
    "renamed": "That name is taken, so this is run {}",
    "version": "Stored a new version of run {}",
    "reread": "Read run {} again, with other options",
    "refreshed": "Read run {} again, since an older kperf had read it",
    "unchanged": "Already stored, and current, as run {}",
}
_REGIMES_SHOWN, _WARNINGS_SHOWN = 6, 20


def lines(summary: Summary) -> list[str]:
    found = [count(summary.measurements, "measurement")] if summary.measurements else []
    if summary.launches > 1:
        found.append(count(summary.launches, "launch"))
    found += [f"on {name}" for name in summary.hardware]
    if summary.cells:
        checked = (
            f", of which {summary.cells.get(True, 0)} were checked and agree" if set(summary.cells) != {None} else ""
        )
        found.append(f"{count(sum(summary.cells.values()), 'cell')}{checked}")
    opening = f"{_OUTCOMES[summary.outcome].format(summary.run)} ({summary.format}): {', '.join(found) or 'no times'}."
    return [opening, *(f"  {line}" for line in (*summary.changes, *_regimes(summary), *_floors(summary)))]


def _regimes(summary: Summary) -> list[str]:
    result = [_step(line) for line in summary.steps[:_REGIMES_SHOWN]]
    if len(summary.steps) > _REGIMES_SHOWN:
        result.append(f"… and {count(len(summary.steps) - _REGIMES_SHOWN, 'smaller regime')}.")
    if summary.regimes and not summary.steps:
        more = "; …" if len(summary.regimes) > _REGIMES_SHOWN else ""
        result.append(f"Regimes: {'; '.join(summary.regimes[:_REGIMES_SHOWN])}{more}")
    if summary.leftovers:
        result.append(f"Left over from before the capture, and not counted: {count(summary.leftovers, 'launch')}.")
    return result


def _step(line: Any) -> str:
    name = f"{line.regime} (inferred)" if line.inferred else line.regime
    text = f"{name}: {count(line.steady_steps, 'step')} of {duration(line.step_us)}, {percent(line.idle_pct)} idle"
    if line.host_wait_us is not None and line.idle_pct >= 5:
        text += f" ({percent(100 * line.host_wait_us / line.step_us)} waiting for the host)"
    if (line.between_us or 0) >= line.step_us / 100:
        text += f", and {duration(line.between_us)} between steps"
    if outliers := line.steps - line.steady_steps:
        text += f"; {count(outliers, 'outlier')} left out"
    elif stall_us := round(line.step_with_outliers_us - line.step_us, 3):
        text += f"; a stall of {duration(stall_us)} left out"
    return f"{text}."


def _floors(summary: Summary) -> list[str]:
    if summary.floor_pct is None:
        return []
    result = [f"{summary.floor_pct:.1f} % of the GPU time has a floor."]
    if summary.partial_pct >= 0.05:
        result.append(f"{summary.partial_pct:.1f} % has only a memory floor, so kperf cannot judge it.")
    result += [f"{share:.1f} % has none: {why}." for why, share in list(summary.gaps.items())[:4] if share >= 0.05]
    if summary.gaps.get(UNDECLARED, 0) >= 20 and summary.format in TRACE_FORMATS:
        rules = f"fill in what `kperf sites {shlex.quote(summary.run)}` prints"
        lender = "pass --shapes-from a PyTorch trace of the graph's capture or of an eager run"
        result.append(f"To give those kernels floors, {rules if summary.format == 'xla' else f'{lender}, or {rules}'}.")
    return result


def warnings(summary: Summary) -> list[str]:
    found = summary.warnings[:_WARNINGS_SHOWN]
    if len(summary.warnings) > _WARNINGS_SHOWN:
        found.append(f"… and {len(summary.warnings) - _WARNINGS_SHOWN} more, which `kperf runs --warnings` lists.")
    return found + summary.derived_warnings


def job_lines(job: JobSummary) -> list[str]:
    late = f" The others wait for {listed_ranks(job.stragglers)}." if job.stragglers else ""
    found = [f"Job {job.name}: {count(job.ranks, 'rank')}.{late}", *(f"  {note}" for note in job.notes)]
    if job.asked_name not in (None, job.name):
        found.append(f"  It is kept apart from {job.asked_name}, which has these ranks already or is another capture.")
    return found


def first_finding(last: Summary, jobs: list[JobSummary]) -> list[str]:
    """Of the last job of several ranks, or else of the last file, whose findings a job of one may have renewed."""
    paces = [job.pace for job in jobs if job.pace and (job.ranks > 1 or job.pace.run_id == last.run_id)]
    last = paces[-1] if paces else last
    return findings.first(last.finding, bool(last.steps)) if last.finding else []
