"""Turns a finished search into an experiment record, with the edits to make and the findings left to the user."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kperf.advice import remedies
from kperf.advice.advisor import Advisor
from kperf.advice.changes import Change
from kperf.analysis import findings
from kperf.parsing.toml_writing import toml_table
from kperf.records import ReadOptions
from kperf.records.runs import Finding, leading
from kperf.redaction import redact, secret_values
from kperf.roofline.hardware import Catalog, Profile
from kperf.runner import experiment
from kperf.runner.try_ import arms, numeric_error
from kperf.runner.try_.arms import Changes, name_of
from kperf.runner.try_.confirmation import Confirmation
from kperf.runner.try_.search import KEPT, NO_EFFECT, NO_TIME, UNPROVEN, Attempt, Remedies, Search
from kperf.wording import duration, percent, speedup
from kperf.workflows import file_analysis

_PREDICTED_KEYS = ("predicted_low_us", "predicted_us", "predicted_high_us")
_MEASURED_KEYS = (
    "low_us",
    "measured_us",
    "high_us",
    "step_us",
    "peak_memory_bytes",
    "output_change",
    "gradient_change",
)


class Predictor:
    """Finds remedies and predicts their gains from the first rank's trace."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = profiles
        self.advisors: dict[Path, Advisor | None] = {}

    def advise(self, traces: Sequence[Path]) -> Sequence[Finding]:
        [run] = file_analysis.runs(traces[:1], ReadOptions(), self.profiles, lambda message: None)
        regime = leading(run.regimes)[0]
        self.advisors[traces[0]] = findings.advisor_of(regime, Catalog(self.profiles))
        return regime.findings

    def predict(self, traces: Sequence[Path], since: Remedies, tried: Remedies) -> Sequence[float] | None:
        """Returns what the remedies `tried` save, on top of those that were kept `since` the trace was taken.

        The gains are shares of the step, since a process on a busier host is slower both with and without a remedy.
        """
        advisor = self.advisors[traces[0]]
        if not advisor:
            return None
        tried_changes = _changes_of(advisor, tried)
        if not tried_changes:
            return None
        estimator = replace(advisor.estimator, applied=_changes_of(advisor, since))
        return [gain_us / estimator.step_us for gain_us in estimator.signed_estimate(tried_changes)]


def _changes_of(advisor: Advisor, tried: Remedies) -> list[Change]:
    """Returns the replay's changes for some remedies, with those that each of them includes."""
    wanted = {name for remedy in tried for name in (remedy, *remedies.for_trials()[remedy].includes)}
    return [change.as_tried() for change in advisor.changes if change.remedy in wanted]


def _change_row(confirmation: Confirmation, attempt: Attempt) -> dict[str, Any]:
    runner = confirmation.search.runner
    row: dict[str, Any] = {
        "arm": name_of(attempt.arm),
        "remedy": " + ".join(attempt.remedies),
        "outcome": attempt.outcome,
        **dict.fromkeys((*_PREDICTED_KEYS, *_MEASURED_KEYS)),
        "flags": " ".join(flag for change in attempt.changes for flag in change.flags),
    }
    is_confirmed_alone = confirmation.search.kept_attempts() == [attempt] and not attempt.baseline
    if attempt.predicted:
        before_us = geometric_mean(confirmation.original_us) if is_confirmed_alone else runner.step_us(attempt.baseline)
        row |= {key: share * before_us for key, share in zip(_PREDICTED_KEYS, attempt.predicted, strict=True)}
    if not runner.outcomes[attempt.arm] or attempt.outcome == NO_EFFECT:
        return row
    row |= runner.gain(attempt.baseline, attempt.arm)._asdict()
    row |= {"step_us": runner.step_us(attempt.arm), "peak_memory_bytes": runner.facts(attempt.arm)["peak_memory_bytes"]}
    if is_confirmed_alone:
        row |= confirmation.gain._asdict() | {"step_us": geometric_mean(confirmation.changed_us)}
    compared: tuple[dict[str, Any], dict[str, Any]] | None = runner.facts(), runner.facts(attempt.arm)
    if numeric_error.is_random(runner.facts()):
        compared = confirmation.checked if attempt in confirmation.search.kept_attempts()[-1:] else None
    if compared:
        row["output_change"] = numeric_error.relative_error("outputs", *compared)
        row["gradient_change"] = numeric_error.relative_error("gradients", *compared)
    return row


def _lines(confirmation: Confirmation) -> dict[str, list[str]]:
    """Returns all the changes in words, and those of them that the patch does not hold."""
    search = confirmation.search
    command = []
    if any(change.flags for change in search.kept):
        command = [f"Run it as `{redact(shlex.join(arms.command_of(search.plan.command, search.kept)))}`."]
    if not (edits := confirmation.edits):
        return {"lines": command, "by_hand": command}
    by_hand = [*command, *edits.described]
    return {"lines": [*by_hand, *confirmation.in_words(edits.written)], "by_hand": by_hand}


def _notes(confirmation: Confirmation, changes: list[dict[str, Any]]) -> list[str]:
    search = confirmation.search
    runner = search.runner
    notes = list(confirmation.notes)
    errors = [
        row[name] or 0 for row in changes if row["outcome"] == KEPT for name in ("output_change", "gradient_change")
    ]
    if max(errors, default=0) > numeric_error.NOTABLE_ERROR:
        cause = ", as batch norms amplify rounding in a new model" if runner.facts().get("trains_batch_norm") else ""
        change = percent(100 * max(errors))
        notes.append(f"The outputs or gradients changed by {change}{cause}. Check your metric, or pass --exact.")
    kept = search.kept_attempts()
    if len(kept) > 1 and not all(runner.is_repeated(attempt.baseline, attempt.arm) for attempt in kept):
        notes.append("The gains with no interval come from single processes, and were confirmed only all together.")
    outcomes = (outcome for arm in ((), search.kept) for outcome in runner.outcomes[arm][:1])
    if warning := next(filter(None, (outcome.overhead_warning() for outcome in outcomes)), None):
        notes.append(warning)
    if unconfirmed := [name_of(attempt.changes) for attempt in search.attempts if attempt.outcome == NO_TIME]:
        notes.append(
            f"There was no time to confirm the gain of {', '.join(unconfirmed)}. "
            f"That takes about --budget {search.needed_budget_s:.0f}."
        )
    if search.untried:
        notes.append(f"The budget ran out before {', '.join(search.untried)} could be tried.")
    if not runner.facts()["has_gpu"]:
        notes.append(
            "The program uses no GPU, so there are no findings or predictions, and the peak memory is host memory."
        )
    return notes


def conclusion(confirmation: Confirmation) -> str:
    search = confirmation.search
    if not search.kept:
        step = duration(search.runner.step_us(()))
        outcome = "nothing that was tried is proven to make it faster" if search.attempts else "kperf has tried nothing"
        return f"The step takes {step}, and {outcome}."
    before_us, after_us = map(geometric_mean, (confirmation.original_us, confirmation.changed_us))
    low_us, _, high_us = confirmation.gain
    interval = " to ".join(speedup(before_us / (before_us - (gain_us or 0))) for gain_us in (low_us, high_us))
    timed = "the patched script" if confirmation.is_patch_timed else "the changes"
    return (
        f"The step went from {duration(before_us)} to {duration(after_us)}, which is {speedup(before_us / after_us)} "
        f"as fast ({interval}, from {len(confirmation.changed_us)} rounds of {timed} against the original)."
    )


def manual_findings(search: Search) -> list[Finding]:
    """Returns the findings of the last trace that no attempt has confirmed or refuted."""
    decided = {
        remedy
        for attempt in search.attempts
        if attempt.outcome not in (NO_EFFECT, NO_TIME, UNPROVEN) and search.runner.outcomes[attempt.arm]
        for remedy in attempt.remedies
        if not remedies.for_trials()[remedy].is_partial
    }
    decided |= {included for change in search.kept for included in remedies.for_trials()[change.remedy].includes}
    captures = [capture for arm, capture in search.captures.items() if capture.traces and set(arm) <= set(search.kept)]
    if not captures:
        return []
    return [finding for finding in captures[-1].findings if finding.remedy not in decided]


def record(confirmation: Confirmation, **about: Any) -> dict[str, Any]:
    search = confirmation.search
    results = search.runner.results
    changes = [_change_row(confirmation, attempt) for attempt in search.attempts]
    timed_arms = list({result.trial.arm.name: result.trial.arm for result in results}.values())
    secrets = secret_values(search.plan.command, os.environ)
    return experiment.record(timed_arms, results, conclusion=conclusion(confirmation), **about) | {
        "changes": changes,
        "patch": confirmation.edits.redacted_diff(secrets) if confirmation.edits else "",
        **_lines(confirmation),
        "notes": _notes(confirmation, changes),
        "peak_memory_bytes": search.runner.facts()["peak_memory_bytes"],
    }


def files(confirmation: Confirmation) -> dict[str, Path]:
    """Returns the first rank's trace before and after. For an arm with no trace, it writes a record of its step."""
    search = confirmation.search
    sides: dict[str, tuple[Changes, float]] = {"before": ((), search.runner.step_us(()))}
    if search.kept:
        sides["after"] = search.kept, geometric_mean(confirmation.changed_us)
    paths = {}
    for side, (arm, step_us) in sides.items():
        if arm in search.captures and search.captures[arm].traces:
            paths[side] = search.captures[arm].traces[0]
            continue
        step = {"label": "step", "time_us": step_us, "timing": "benchmark", "no_floor": "it is a whole step"}
        paths[side] = search.runner.folder / f"{side}.toml"
        paths[side].write_text(toml_table("m", step))
    return paths
