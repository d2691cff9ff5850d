"""Replays edited sample steps to predict what changes save, and the range that should hold three times in four."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kperf.advice import constants
from kperf.advice.changes import Change, Edits
from kperf.advice.step import AnalysedStep
from kperf.records import HIGH, LIKELY, LOW, Estimate
from kperf.replay.constants import OVERHEAD
from kperf.replay.edits import Edit, together
from kperf.replay.regime import Replay

_UNKNOWN_FLOOR_SHARE = 0.5  # of a launch's time, where its row has no floor; a judgement
_PROFILER_ERRORS = (OVERHEAD.low, OVERHEAD.high)


@dataclass(frozen=True)
class Estimator:
    replay: Replay
    steps: Sequence[AnalysedStep]
    applied: Sequence[Change] = ()  # every gain is on top of these

    @cached_property
    def _traced_us(self) -> list[list[float]]:
        return [[task.duration_us for task in program.tasks] for program in self.replay.programs]

    @cached_property
    def baseline(self) -> Edits:
        return self.combined(self.applied)

    @cached_property
    def step_us(self) -> float:
        """The mean steady step with no profiler attached."""
        return self.replay.mean_us(self.baseline, OVERHEAD.likely)

    def combined(self, changes: Sequence[Change], scenario: int = LIKELY) -> Edits:
        return self.together([change.edits[scenario] for change in changes])

    def together(self, edits: Sequence[Edits]) -> Edits:
        if len(edits) == 1:
            return edits[0]
        return [together(same_step, traced_us) for traced_us, *same_step in zip(self._traced_us, *edits, strict=True)]

    def _on_top(self, edits: Edits) -> Edits:
        return self.together([self.baseline, edits]) if self.applied else edits

    def _signed_gain_us(self, edits: Edits, profiler_cost: float = OVERHEAD.likely) -> float:
        before_us = self.replay.mean_us(self.baseline, profiler_cost)
        after_us = self.replay.mean_us(self._on_top(edits), profiler_cost)
        return round(before_us - after_us, 6)

    def gain_us(self, edits: Edits, profiler_cost: float = OVERHEAD.likely) -> float:
        return max(self._signed_gain_us(edits, profiler_cost), 0)

    @cached_property
    def fast_host(self) -> Edits:
        """The edits that remove all of the host's time between its API calls."""
        calls = (range(len(step.sample.host_calls) + 1) for step in self.steps)
        return [Edit(pauses=dict.fromkeys(indices, 0.0), batch_period=0.0) for indices in calls]

    @cached_property
    def host_bound_us(self) -> float:
        return self.gain_us(self.fast_host)

    def estimate(self, changes: Sequence[Change]) -> Estimate:
        """Returns what the changes save together. A range that would include a loss starts at zero."""
        return Estimate._make(max(gain_us, 0) for gain_us in self.signed_estimate(changes))

    def signed_estimate(self, changes: Sequence[Change]) -> Estimate:
        """Returns what the changes save together, which is negative where they would make the step slower."""
        likely_us = self._signed_gain_us(self.combined(changes))
        margin_us = self._margin_us(changes, likely_us)
        worst = self.combined(changes, LOW)
        best = self.combined(changes, HIGH)
        # A faster host helps some changes and hinders others, so both errors of the profiler's cost are tried.
        low_us = min(*(self._signed_gain_us(worst, cost) for cost in _PROFILER_ERRORS), likely_us - margin_us)
        # A timed step is known, so a change cannot gain more from the host being slower than it seems.
        best_costs = [OVERHEAD.likely] if self.steps[0].sample.timed_us else _PROFILER_ERRORS
        high_us = max(*(self._signed_gain_us(best, cost) for cost in best_costs), likely_us + margin_us)
        above_floors_us = self.step_us - self._floors_us(self._on_top(best))
        high_us = min(high_us, self._removable_us(changes, high_us))
        high_us = max(high_us, self._gain_with_a_faster_loader_us(best))
        return Estimate(low_us, likely_us, max(min(high_us, above_floors_us), likely_us))

    def _margin_us(self, changes: Sequence[Change], likely_us: float) -> float:
        """Returns how far a range extends to each side at least."""
        is_straggler = any(change.edits[LIKELY][0].on_time for change in changes)
        share = constants.STRAGGLER_MARGIN if is_straggler else constants.MARGIN
        first = self.steps[0]
        if not first.is_steady or first.is_kernel_benchmark:
            return share * abs(likely_us)
        noise = constants.LOADER_NOISE if self._waits_for_loader else constants.HOST_NOISE
        return max(share * abs(likely_us), noise * self.host_bound_us)

    @cached_property
    def _without_loader(self) -> Edits:
        return [replace(edit, batch_period=0.0) for edit in self.baseline]

    @cached_property
    def _waits_for_loader(self) -> bool:
        """Whether a loader's workers set the pace."""
        if not self.replay.loader:
            return False
        return self.replay.mean_us(self._without_loader, OVERHEAD.likely) < self.step_us

    def _gain_with_a_faster_loader_us(self, best: Edits) -> float:
        """A loader's pace varies, so one that seems to hold the step up may leave room for other changes."""
        if not self._waits_for_loader or any(edit.batch_period < 1 for edit in best):
            return 0
        before_us = self.replay.mean_us(self._without_loader, OVERHEAD.likely)
        after_us = self.replay.mean_us(self.together([self._without_loader, best]), OVERHEAD.likely)
        return min(before_us - after_us, constants.LOADER_NOISE * self.step_us)

    def _removable_us(self, changes: Sequence[Change], wanted_us: float) -> float:
        """Returns the time that the changes are taken from, which no gain exceeds."""
        upper_bound = self.together([change.upper_bound() for change in changes])
        removed_us = self.gain_us(upper_bound)
        if wanted_us > removed_us:  # the host may be faster or slower than it seems, but the streams' work stays
            removed_us = max(removed_us, *(self.gain_us(upper_bound, cost) for cost in _PROFILER_ERRORS))
            removed_us = min(removed_us, self.step_us - self.replay.busiest_stream_us(self._on_top(upper_bound)))
        if any(change.definition.removes_work for change in changes):
            return min(constants.REMOVAL_GAIN_FACTOR * removed_us, (removed_us + self.step_us) / 2)
        return removed_us

    def _floors_us(self, edits: Edits) -> float:
        """Returns the sum of the floors on the busiest stream after these edits. No step is shorter."""
        at_floors: list[Edit] = []
        for step, edit, traced_us in zip(self.steps, edits, self._traced_us, strict=True):
            floors_us = {}
            for index, launch in enumerate(step.sample.launches):
                row = step.rows[launch.measurement]
                edited_us = edit.durations.get(index, traced_us[index])
                if row.sol_pct is None:
                    floors_us[index] = _UNKNOWN_FLOOR_SHARE * edited_us
                else:  # a change of precision or of the work lowers the floor, and its best case stands for that
                    floors_us[index] = min(row.sol_pct / 100 * traced_us[index], edited_us)
            at_floors.append(replace(edit, durations=floors_us))
        return self.replay.busiest_stream_us(at_floors)
