"""A change that the user can make to a regime, and what it saves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from kperf.advice import ranking, remedies
from kperf.advice.proposal import Proposal
from kperf.records import SCENARIOS, Estimate
from kperf.records.runs import Regime, Row
from kperf.records.steps import PREFILL_REGIMES
from kperf.replay.edits import Edit, together
from kperf.roofline.hardware import is_amd

Edits = Sequence[Edit]  # one for each sample step


@dataclass(frozen=True)
class Change:
    """One remedy on one target, in all the sample steps that show it."""

    remedy: str
    target: str  # JSON
    site: str
    figures: Mapping[str, Any]
    row: Row | None
    proposals: Sequence[Proposal | None] = ()  # by sample step

    @property
    def definition(self) -> remedies.Remedy:
        return remedies.definition(self.remedy, self.figures)

    @cached_property
    def edits(self) -> list[Edits]:
        """The edits of each scenario."""
        return [
            [proposal.edit(scenario) if proposal else Edit() for proposal in self.proposals] for scenario in SCENARIOS
        ]

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(remedy for proposal in self.proposals if proposal for remedy in proposal.needs)

    def as_tried(self) -> "Change":
        """Returns the part of this change that `kperf try` applies."""
        proposals = [
            replace(proposal, edit=proposal.tried_edit) if proposal and proposal.tried_edit else proposal
            for proposal in self.proposals
        ]
        return replace(self, proposals=proposals)

    def explains(self, row: Row) -> bool:
        """Returns whether this change is the fix for the row, so that the row gets no finding of its own."""
        calls = (call for proposal in self.proposals if proposal for call in proposal.explained_calls)
        return any(call.row.position == row.position for call in calls)

    def upper_bound(self) -> Edits:
        """Returns edits that remove all the time that the change touches."""
        by_sample = zip(self.proposals, zip(*self.edits, strict=True), strict=True)
        return [(proposal and proposal.upper_bound) or together(edits).upper_bound() for proposal, edits in by_sample]


class Gain(NamedTuple):
    """What a change saves alone: per step, or over all recorded calls where there are no steps."""

    change: Change
    saved_us: Estimate
    pct: float | None  # of the step, or of the GPU's busy time
    hidden_us: float | None = None  # what it would save if the host kept up, where that is much more


def in_order(
    gains: Sequence[Gain], joint_gain_us: Callable[[Sequence[Gain]], float], step_us: float = math.inf
) -> list[tuple[Gain, ranking.Place]]:
    """Returns the gains in the order in which to apply their changes."""
    candidates = [
        ranking.Candidate(gain.change.definition, gain.saved_us.likely, gain.hidden_us or 0, gain.change.needs)
        for gain in gains
    ]

    def gain_of_us(indices: frozenset[int]) -> float:
        return joint_gain_us([gains[index] for index in sorted(indices)])

    places = ranking.order(candidates, gain_of_us, step_us)
    return [(gains[place.candidate], place) for place in places]


def stack_of(regime: Regime) -> str:
    """Records do not say what made them, and most come from hand-written kernels."""
    named = None if regime.line is None else regime.run.timelines[regime.line].stack
    return named or ("hip" if is_amd(regime.hardware or "") else "cuda")


def common_figures(regime: Regime) -> dict[str, Any]:
    """Returns the figures that every remedy's text may use."""
    stack = stack_of(regime)
    line = regime.timeline
    return {
        "stack": stack,
        "is_amd": stack == "hip" or is_amd(regime.hardware or ""),
        "is_prefill": regime.name in PREFILL_REGIMES,
        "tokens": line.tokens_per_s * line.steady_us / 1e6 if line and line.tokens_per_s else None,
        "share": 1.0,
    }
