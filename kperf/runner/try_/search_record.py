"""Turns a finished search into an experiment record, with the edits to make and the findings left to the user."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kperf.advice import remedies
from kperf.advice.advisor import Advisor
from kperf.analysis import findings
from kperf.parsing.toml_writing import toml_table
from kperf.records import ReadOptions
from kperf.records.runs import Finding, leading
from kperf.roofline.hardware import Catalog, Profile
from kperf.runner import experiment
from kperf.runner.try_ import numeric_error
from kperf.runner.try_.search import KEPT, NO_EFFECT, UNPROVEN, Attempt, Remedies, Search, name_of
from kperf.wording import duration
from kperf.workflows import file_analysis

_LARGE_NUMERIC_ERROR = 0.1  # a relative change of the outputs or gradients that the user should check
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
        """Returns the gain of the remedies `tried`, on top of those that were kept `since` the trace was taken."""
        advisor = self.advisors[traces[0]]
        if not advisor:
            return None
        tried_changes = [change for change in advisor.changes if change.remedy in tried]
        if not tried_changes:
            return None
        kept_changes = [change for change in advisor.changes if change.remedy in since]
        kept_gain_us = advisor.gain_us(advisor.combined(kept_changes))
        likely_us = max(advisor.estimate([*kept_changes, *tried_changes]).likely - kept_gain_us, 0)
        # The range keeps the proportions that it has when the remedies are applied alone.
        alone = advisor.estimate(tried_changes)
        return [likely_us * gain_us / alone.likely if alone.likely else likely_us for gain_us in alone]


def _change_row(search: Search, attempt: Attempt) -> dict[str, Any]:
    row: dict[str, Any] = {
        "arm": name_of(attempt.arm),
        "remedy": name_of(attempt.remedies),
        "outcome": attempt.outcome,
        **dict.fromkeys((*_PREDICTED_KEYS, *_MEASURED_KEYS)),
    }
    if attempt.predicted:
        row |= zip(_PREDICTED_KEYS, attempt.predicted, strict=True)
    if not search.outcomes[attempt.arm] or attempt.outcome == NO_EFFECT:
        return row
    original = search.outcomes[()][0].facts
    changed = search.outcomes[attempt.arm][0].facts
    return row | {
        **search.gain(attempt.baseline, attempt.arm)._asdict(),
        "step_us": search.step_us(attempt.arm),
        "peak_memory_bytes": changed["peak_memory_bytes"],
        "output_change": numeric_error.relative_error("outputs", original, changed),
        "gradient_change": numeric_error.relative_error("gradients", original, changed),
    }


def _edit_lines(search: Search) -> list[str]:
    """Returns the edit that makes each confirmed remedy permanent, with its file and line."""
    facts = search.outcomes[search.kept][0].facts
    # The compiler hides the lines inside a model, so the sites of the unmodified program take precedence.
    all_sites = facts["sites"] | search.outcomes[()][0].facts["sites"]
    lines = []
    for attempt in search.kept_attempts():
        for remedy in attempt.remedies:
            site_kind, text = remedies.edit(remedy, facts["stack"], facts["possible"].get(remedy, {}))
            sites = all_sites.get(site_kind) or all_sites.get(remedy) or ()
            locations = ", ".join(site.removeprefix(f"{Path.cwd()}{os.sep}") for site in sites)
            lines.append(f"{locations}: {text}" if locations else text)
    return lines


def _numerics_notes(search: Search, changes: list[dict[str, Any]]) -> list[str]:
    kept = [change for change in changes if change["outcome"] == KEPT]
    if not kept:
        return []
    errors = (kept[-1]["output_change"], kept[-1]["gradient_change"])
    if not any(error is not None and error > _LARGE_NUMERIC_ERROR for error in errors):
        return []
    reason = numeric_error.other_explanation(search.outcomes[()][0].facts, search.outcomes[search.kept][0].facts)
    perhaps = f", perhaps only because {reason}" if reason else ""
    return [
        f"The outputs or gradients changed by more than {100 * _LARGE_NUMERIC_ERROR:.0f} %{perhaps}. "
        "Check your metric, or pass --exact."
    ]


def _unconfirmed_note(search: Search, attempt: Attempt) -> str:
    note = f"The repeats did not confirm the gain of {name_of(attempt.remedies)}, so it is not kept."
    if set(attempt.remedies) <= set(search.kept):
        note += " It was still applied when the later remedies were timed, and their gains may depend on it."
    return f"{note} Time it on a quieter machine."


def _notes(search: Search, changes: list[dict[str, Any]]) -> list[str]:
    notes = _numerics_notes(search, changes)
    if any(not search.is_repeated(attempt.baseline, attempt.arm) for attempt in search.kept_attempts()):
        notes.append(
            "Some intervals are based on fewer than three processes, and may be too narrow. "
            "A larger --budget allows more repeats."
        )
    notes += [_unconfirmed_note(search, attempt) for attempt in search.unconfirmed]
    overhead_warnings = (search.outcomes[arm][0].overhead_warning() for arm in ((), search.kept))
    if warning := next(filter(None, overhead_warnings), None):
        notes.append(warning)
    if search.untried:
        notes.append(f"The budget ran out before {', '.join(search.untried)} could be tried.")
    if not search.outcomes[()][0].facts["has_gpu"]:
        notes.append(
            "The program uses no GPU, so there are no findings or predictions, and the peak memory is host memory."
        )
    return notes


def conclusion(search: Search) -> str:
    before_us = search.step_us(())
    if not search.attempts:
        return f"The step takes {duration(before_us)}, and kperf has tried nothing."
    if not search.kept:
        return f"The step takes {duration(before_us)}, and nothing that was tried is proven to make it faster."
    after_us = search.step_us(search.kept)
    change = f"The step went from {duration(before_us)} to {duration(after_us)}"
    if not search.is_significant((), search.kept):
        return f"{change}, but it varies too much between processes to prove a gain."
    return f"{change}, which is {before_us / after_us:.2f}× as fast."


def manual_findings(search: Search) -> list[Finding]:
    """Returns the findings of the last trace that no attempt has confirmed or refuted."""
    decided = {
        remedy
        for attempt in search.attempts
        if search.outcomes[attempt.arm] and attempt.outcome not in (NO_EFFECT, UNPROVEN)
        for remedy in attempt.remedies
    }
    # A longer arm than the kept one contains a remedy that the repeats did not confirm.
    captures = [capture for arm, capture in search.captures.items() if capture.traces and len(arm) <= len(search.kept)]
    if not captures:
        return []
    return [finding for finding in captures[-1].findings if finding.remedy not in decided]


def record(search: Search, **about: Any) -> dict[str, Any]:
    changes = [_change_row(search, attempt) for attempt in search.attempts]
    arms = list({result.trial.arm.name: result.trial.arm for result in search.results}.values())
    return experiment.record(arms, search.results, conclusion=conclusion(search), **about) | {
        "changes": changes,
        "lines": _edit_lines(search),
        "notes": _notes(search, changes),
        "peak_memory_bytes": search.outcomes[()][0].facts["peak_memory_bytes"],
    }


def files(search: Search) -> dict[str, Path]:
    """Returns the first rank's trace before and after.

    For an arm with no trace, it writes a record of the step time.
    """
    arms: dict[str, Remedies] = {"before": ()}
    if search.kept:
        arms["after"] = search.kept
    paths = {}
    for side, arm in arms.items():
        if arm in search.captures and search.captures[arm].traces:
            paths[side] = search.captures[arm].traces[0]
            continue
        step = {
            "label": "step",
            "time_us": search.step_us(arm),
            "timing": "benchmark",
            "no_floor": "it is a whole step",
        }
        paths[side] = search.folder / f"{side}.toml"
        paths[side].write_text(toml_table("m", step))
    return paths
