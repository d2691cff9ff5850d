"""What a search found: as the record of an experiment, with the lines to write and what needs a person."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kperf.advice.advisor import Advisor
from kperf.analysis import findings, remedies
from kperf.parsing.toml_writing import toml_table
from kperf.records import ReadOptions
from kperf.records.runs import Finding, leading
from kperf.roofline.hardware import Catalog, Profile
from kperf.runner import experiment
from kperf.runner.try_ import numeric_error
from kperf.runner.try_.search import KEPT, NO_EFFECT, UNPROVEN, Attempt, Remedies, Search, name_of
from kperf.wording import duration
from kperf.workflows import unstored

_FAR = 0.1  # a relative change of outputs or gradients that a person should look at


class Predictor:
    """Of the first rank's trace."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = profiles
        self.advisors: dict[Path, Advisor | None] = {}

    def advise(self, traces: Sequence[Path]) -> Sequence[Finding]:
        [run] = unstored.runs(traces[:1], ReadOptions(), self.profiles, lambda message: None)
        regime = leading(run.regimes)[0]
        self.advisors[traces[0]] = findings.advisor_of(regime, Catalog(self.profiles))
        return regime.findings

    def predict(self, traces: Sequence[Path], since: Remedies, tried: Remedies) -> Sequence[float] | None:
        """What they win after the remedies that were kept since the trace."""
        advisor = self.advisors[traces[0]]
        if not advisor or not (own := [each for each in advisor.changes if each.remedy in tried]):
            return None
        earlier = [each for each in advisor.changes if each.remedy in since]
        both, before = advisor.estimate([*earlier, *own]), advisor.gain_us(advisor.combined(earlier))
        likely, alone = max(both.likely - before, 0), advisor.estimate(own)
        return [likely * each / alone.likely for each in alone] if alone.likely else [likely] * 3


def _change(search: Search, attempt: Attempt) -> dict[str, Any]:
    found: dict[str, Any] = {
        "arm": name_of(attempt.arm),
        "remedy": name_of(attempt.remedies),
        "outcome": attempt.outcome,
    }
    found |= zip(
        ("predicted_low_us", "predicted_us", "predicted_high_us"), attempt.predicted or (None, None, None), strict=True
    )
    measured = ("low_us", "measured_us", "high_us", "step_us", "peak_memory_bytes", "output_change", "gradient_change")
    if not search.outcomes[attempt.arm] or attempt.outcome == NO_EFFECT:
        return found | dict.fromkeys(measured)
    before, own = (search.outcomes[arm][0].facts for arm in ((), attempt.arm))
    values = *search.gain_us(attempt.after, attempt.arm), search.step_us(attempt.arm), own["peak_memory_bytes"]
    moved = (numeric_error.change(name, before, own) for name in ("outputs", "gradients"))
    return found | dict(zip(measured, (*values, *moved), strict=True))


def _lines(search: Search) -> list[str]:
    facts = search.outcomes[search.kept][0].facts
    known = facts["sites"] | search.outcomes[()][0].facts["sites"]  # the compiler hides the lines in a model
    found = []
    for remedy in search.kept:
        place, text = remedies.edit(remedy, facts["stack"], facts["possible"].get(remedy, {}))
        sites = known.get(place) or known.get(remedy) or ()
        named = ", ".join(site.removeprefix(f"{Path.cwd()}{os.sep}") for site in sites)
        found.append(f"{named}: {text}" if named else text)
    return found


def _notes(search: Search, changes: list[dict[str, Any]]) -> list[str]:
    notes, before = [], search.outcomes[()][0].facts
    last: dict[str, Any] = next((each for each in reversed(changes) if each["outcome"] == KEPT), {})
    if max(last.get("output_change") or 0, last.get("gradient_change") or 0) > _FAR:
        doubt = numeric_error.doubt(before, search.outcomes[search.kept][0].facts)
        perhaps = f", perhaps only because {doubt}" if doubt else ""
        notes.append(
            f"The outputs or gradients moved by over {100 * _FAR:.0f} %{perhaps}. Check your metric, or pass --exact."
        )
    kept = [each for each in search.attempts if each.outcome == KEPT]
    if any(not search.is_repeated(each.after, each.arm) for each in kept):
        notes.append(
            "Some intervals rest on fewer than three processes, and may be too narrow; a larger --budget repeats them."
        )
    if weak := [name_of(each.remedies) for each in kept if not search.is_above_zero(each.after, each.arm)]:
        notes.append(f"The repeats did not confirm the gain of {', '.join(weak)}. Time it on a quieter machine.")
    overheads = (search.outcomes[arm][0].overhead_warning() for arm in ((), search.kept))
    if overhead := next(filter(None, overheads), None):
        notes.append(overhead)
    if search.untried:
        notes.append(f"The budget ran out before {', '.join(search.untried)} could be tried.")
    if not before["has_gpu"]:
        notes.append(
            "The program uses no GPU, so there are no findings or predictions, and its memory is that of the process."
        )
    return notes


def conclusion(search: Search) -> str:
    before, after = search.step_us(()), search.step_us(search.kept)
    if not search.kept:
        return (
            f"The step takes {duration(before)}, and nothing that was tried is proven to make it faster."
            if search.attempts
            else f"The step takes {duration(before)}, and kperf has tried nothing."
        )
    went = f"The step went from {duration(before)} to {duration(after)}"
    if not search.is_above_zero((), search.kept):
        return f"{went}, but its processes vary too much to prove a gain."
    return f"{went}, which is {before / after:.2f}× as fast."


def for_a_person(search: Search) -> list[Finding]:
    """The findings of the last trace that no trial has settled."""
    timed = [
        each for each in search.attempts if search.outcomes[each.arm] and each.outcome not in (NO_EFFECT, UNPROVEN)
    ]
    settled = {remedy for each in timed for remedy in each.remedies}
    last = next((each.findings for each in reversed(search.captures.values()) if each.traces), ())
    return [each for each in last if each.remedy not in settled]


def record(search: Search, **about: Any) -> dict[str, Any]:
    changes = [_change(search, each) for each in search.attempts]
    arms = list({each.trial.arm.name: each.trial.arm for each in search.results}.values())
    found = experiment.record(arms, search.results, conclusion=conclusion(search), **about)
    peak = search.outcomes[()][0].facts["peak_memory_bytes"]
    return found | {
        "changes": changes,
        "lines": _lines(search),
        "notes": _notes(search, changes),
        "peak_memory_bytes": peak,
    }


def files(search: Search) -> dict[str, Path]:
    """The first rank's trace before and after. Without one, a record of the step's time stands in."""
    found = {}
    for side, arm in {"before": (), **({"after": search.kept} if search.kept else {})}.items():
        if arm in search.captures and search.captures[arm].traces:
            found[side] = search.captures[arm].traces[0]
        else:
            step = {
                "label": "step",
                "time_us": search.step_us(arm),
                "timing": "benchmark",
                "no_floor": "it is a whole step",
            }
            (found.setdefault(side, search.folder / f"{side}.toml")).write_text(toml_table("m", step))
    return found
