"""Screens remedies on an unmodified program one at a time, and builds on those that make it faster.

A single process is enough to go on with a large gain. What the search ends with is only a candidate, which
`confirmation` must still prove.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.advice.remedies import catalog, for_trials
from kperf.errors import KperfError
from kperf.records.runs import Finding
from kperf.runner.try_ import arms, numeric_error
from kperf.runner.try_.arm_runner import ArmRunner, compiles
from kperf.runner.try_.arms import Change, Changes
from kperf.stats.difference import MIN_RUNS

# The outcomes of an attempt whose process ran without a problem.
KEPT = "kept"
NO_GAIN = "no gain"
NO_EFFECT = "did not take effect"
UNPROVEN = "not proven"
NO_TIME = "no time to confirm"
_UNSUCCESSFUL = (NO_GAIN, UNPROVEN)

# Gains, as shares of the step time.
MIN_GAIN = 0.02  # a smaller gain is not worth an edit
_CLEAR_GAIN = 0.15  # a smaller gain may be noise between processes, and so needs repeats
_RETRY_GAIN = 0.05  # a remedy that saved nothing is retried, later or with others, if it is predicted to save this

MAX_RUNS = 6  # processes per arm, while a gain is neither proven nor refuted
_COMPILE_COST = 10  # trying the compiler and confirming its gain adds up to this many plain processes
_STORED_TRACES = 2  # before and after

Remedies = tuple[str, ...]


class SearchOptions(NamedTuple):
    command: tuple[str, ...]
    remedies: Remedies  # those that the user named
    exact: bool
    budget_s: float
    timeout_s: float


@dataclass
class Attempt:
    changes: Changes  # one, or several that each saved too little alone
    baseline: Changes  # what was kept before this attempt
    predicted: Sequence[float] | None  # the low, likely and high gain, as shares of the baseline's step
    outcome: str

    @property
    def arm(self) -> Changes:
        return (*self.baseline, *self.changes)

    @property
    def remedies(self) -> Remedies:
        return arms.remedies_of(self.changes)


class Capture(NamedTuple):
    traces: Sequence[Path]
    findings: Sequence[Finding]
    facts: dict[str, Any]


@dataclass
class Search:
    plan: SearchOptions
    runner: ArmRunner
    advise: Callable[[Sequence[Path]], Sequence[Finding]]
    predict: Callable[[Sequence[Path], Remedies, Remedies], Sequence[float] | None]
    kept: Changes = ()  # the best arm so far
    attempts: list[Attempt] = field(default_factory=list)
    captures: dict[Changes, Capture] = field(default_factory=dict)
    predictions: dict[tuple[Any, ...], Sequence[float] | None] = field(default_factory=dict)
    untried: list[str] = field(default_factory=list)  # the remedies for which the budget had no time
    analysis_s: float = 0  # the longest time that analysing a trace has taken
    needed_budget_s: float = 0  # to confirm the gains for which there was no time

    def run(self) -> None:
        inexact = [remedy for remedy in self.plan.remedies if catalog()[remedy].changes_numerics]
        if self.plan.exact and inexact:
            raise KperfError(f"--exact leaves out {inexact[0]}, which --remedy asks for")
        self._trace()
        self._try_findings()
        while self.kept not in self.captures and self._has_time(self.runner.process_s(self.kept) + self.analysis_s):
            if self._trace():
                self._try_findings()
        self._try_small_gains_together()
        self._repeat_kept_attempts()
        for attempt in self.attempts:  # later repeats of its baseline may have changed its gain
            if attempt.outcome in _UNSUCCESSFUL:
                attempt.outcome = NO_GAIN if self._verdict(attempt) == NO_GAIN else UNPROVEN

    def kept_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == KEPT]

    def drop(self, attempt: Attempt, outcome: str) -> None:
        attempt.outcome = outcome
        self.kept = tuple(change for change in self.kept if change not in attempt.changes)

    # What was measured

    def _gain_share(self, attempt: Attempt) -> float:
        return 1 - self.runner.step_us(attempt.arm) / self.runner.step_us(attempt.baseline)

    def _verdict(self, attempt: Attempt) -> str:
        share = self._gain_share(attempt)
        if share <= MIN_GAIN:
            return NO_GAIN
        if self.runner.is_repeated(attempt.baseline, attempt.arm):
            return KEPT if self.runner.gain(attempt.baseline, attempt.arm).is_significant else UNPROVEN
        return KEPT if share >= _CLEAR_GAIN else UNPROVEN

    def _is_surprising(self, attempt: Attempt) -> bool:
        """Returns whether a single process contradicts the prediction. A busy machine slows a process by up to half."""
        if not attempt.predicted or len(self.runner.outcomes[self._least_run(attempt)]) > 1:
            return False
        _, likely_share, high_share = attempt.predicted
        share = self._gain_share(attempt)
        return share > 2 * high_share if share > MIN_GAIN else likely_share >= _CLEAR_GAIN

    def _may_be_proven(self, attempt: Attempt) -> bool:
        """Beyond three processes, only a large gain is worth time that other remedies could use."""
        most_runs = MAX_RUNS if self._gain_share(attempt) >= _CLEAR_GAIN else MIN_RUNS
        return self._verdict(attempt) == UNPROVEN and len(self.runner.outcomes[self._least_run(attempt)]) < most_runs

    def _is_in_doubt(self, attempt: Attempt) -> bool:
        return self._may_be_proven(attempt) or self._is_surprising(attempt)

    # The time budget

    def remaining_s(self) -> float:
        """Returns the remaining budget, less the time that storing the traces will take."""
        return self.plan.budget_s - self.runner.spent_s() - _STORED_TRACES * self.analysis_s

    def _confirmation_s(self, arm: Changes) -> float:
        """Returns about how long it takes to check an arm's results, and to prove its gain."""
        if not arm:
            return 0
        original_s = self.runner.process_s(())
        changed_s = self.runner.process_s(arm)
        check_s = 0.0
        if numeric_error.is_random(self.runner.facts()) and arms.changes_numerics(arm):
            check_s = original_s + changed_s * (2 if compiles(arm) else 1)  # without dropout, it compiles again
        return MIN_RUNS * (original_s + changed_s) + check_s

    def _has_time(self, seconds: float) -> bool:
        return self.remaining_s() - self._confirmation_s(self.kept) > seconds

    def _least_run(self, attempt: Attempt) -> Changes:
        return min((attempt.baseline, attempt.arm), key=lambda arm: len(self.runner.outcomes[arm]))

    def _can_repeat(self, attempt: Attempt, pending: Sequence[str] = ()) -> bool:
        """Returns whether a repeat leaves time to try each pending remedy, and to trace and confirm the result."""
        pending_cost = sum(_COMPILE_COST if for_trials()[remedy].is_slow else 1 for remedy in pending)
        others_s = (pending_cost + 1) * self.runner.shortest_process_s() + self.analysis_s
        others_s += max(self._confirmation_s(attempt.arm) - self._confirmation_s(self.kept), 0)
        return self._has_time(self.runner.process_s(self._least_run(attempt)) + others_s)

    # Running the program

    def _run(self, arm: Changes) -> str | None:
        """Times the arm once, and returns what went wrong, if anything."""
        return self.runner.run(arm, lambda: not self._has_time(0)).problem

    def _trace(self) -> bool:
        """Times, traces and analyses the kept arm. Returns whether that worked."""
        outcome = self.runner.run(self.kept, lambda: not self._has_time(0), trace=True)
        traces = outcome.traces if outcome.facts.get("has_gpu") else ()
        start_s = self.runner.spent_s()
        self.captures[self.kept] = Capture(traces, self.advise(traces) if traces else (), outcome.facts)
        self.analysis_s = max(self.analysis_s, self.runner.spent_s() - start_s)
        return not outcome.problem

    # Choosing what to try

    def _try_findings(self) -> None:
        """Tries each remedy that the latest trace suggests."""
        traced = self.kept
        pending = list(self.plan.remedies or self._candidates(self.captures[traced]))
        masked: list[str] = []  # predicted to help, but saved nothing alone, as when the host is the bottleneck
        while pending := [remedy for remedy in pending if self._is_due(traced, remedy)]:
            remedy = pending.pop(0)
            if not self._has_time(self.runner.shortest_process_s()):
                was_tried = any(remedy in attempt.remedies for attempt in self.attempts)
                if not was_tried and remedy not in self.untried:
                    self.untried.append(remedy)
                continue
            self._try_remedy(traced, remedy, pending)
            if self.attempts[-1].outcome in _UNSUCCESSFUL and self._is_predicted_to_save(traced, (remedy,), MIN_GAIN):
                masked = [name for name in (*masked, remedy) if name not in arms.remedies_of(self.kept)]
                self._try_together(traced, masked, pending)

    def _candidates(self, capture: Capture) -> list[str]:
        """Returns the remedies to try, in order."""
        allowed = {
            remedy: trial
            for remedy, trial in for_trials().items()
            if remedy in capture.facts["possible"] and not (self.plan.exact and catalog()[remedy].changes_numerics)
        }
        if not capture.facts.get("has_gpu"):
            return [remedy for remedy, trial in allowed.items() if trial.on_cpu]
        found = dict.fromkeys(finding.remedy or "" for finding in capture.findings)
        if capture.facts.get("loader_us", 0) > _RETRY_GAIN * capture.facts["step_us"]:  # whatever the trace shows
            found = {"loader-workers": None} | found
        suggested = [remedy for remedy in found if remedy in allowed]
        suggested += [remedy for remedy, trial in allowed.items() if trial.without_finding and remedy not in found]
        # 16-bit convolutions are faster only once they are channels-last. The compiler should see the final model.
        last = ["static-cache", "cuda-graph", "compile"]
        if "channels-last" in suggested:
            last[:0] = ["autocast", "allow-tf32", "cudnn-benchmark"]
        return sorted(suggested, key=lambda remedy: last.index(remedy) + 1 if remedy in last else 0)

    def _is_due(self, traced: Changes, remedy: str) -> bool:
        """Returns whether the remedy is untried, or deserves a second attempt on top of what was kept since."""
        kept = arms.remedies_of(self.kept)
        if remedy in kept or (_is_replaced(remedy, kept) and not self.plan.remedies):
            return False
        earlier = [attempt for attempt in self.attempts if attempt.remedies == (remedy,)]
        if len({attempt.baseline for attempt in earlier}) != 1:
            return not earlier
        may_differ = earlier[-1].outcome in _UNSUCCESSFUL and earlier[-1].baseline != self.kept
        return may_differ and self._is_predicted_to_save(traced, (remedy,), _RETRY_GAIN)

    def _prediction(self, traced: Changes, remedies: Remedies) -> Sequence[float] | None:
        """Returns the share of the kept arm's step that the remedies save, going by the trace of the arm `traced`."""
        key = (traced, self.kept, remedies)
        if key not in self.predictions:
            traces = self.captures[traced].traces
            kept_since = arms.remedies_of(self.kept[len(traced) :])
            self.predictions[key] = self.predict(traces, kept_since, remedies) if traces else None
        return self.predictions[key]

    def _is_predicted_to_save(self, traced: Changes, remedies: Remedies, share: float) -> bool:
        prediction = self._prediction(traced, remedies)
        if not prediction:
            return False
        _, likely_share, _ = prediction
        return likely_share > share

    def _try_remedy(self, traced: Changes, remedy: str, pending: Sequence[str]) -> None:
        """Uses the program's own flag if it has one, and applies the remedy from outside if that does not work."""
        predicted = self._prediction(traced, (remedy,))
        if by_flag := arms.by_own_flag(remedy, self.plan.command, self.runner.facts()):
            self._try((by_flag,), predicted, pending)
            has_worked = self.attempts[-1].outcome in (KEPT, NO_TIME, *_UNSUCCESSFUL)
            if has_worked or not self._has_time(self.runner.shortest_process_s()):
                return
        self._try((Change(remedy),), predicted, pending)

    def _as_last_tried(self, remedy: str) -> Change:
        changes = (change for attempt in reversed(self.attempts) for change in attempt.changes)
        return next(change for change in changes if change.remedy == remedy)

    def _try_together(self, traced: Changes, masked: Sequence[str], pending: Sequence[str]) -> None:
        together = tuple(remedy for remedy in masked if not _is_replaced(remedy, masked))
        is_new = masked[-1] in together and len(together) > 1
        is_promising = is_new and self._is_predicted_to_save(traced, together, _RETRY_GAIN)
        if is_promising and self._has_time(self.runner.shortest_process_s()):
            self._try(tuple(map(self._as_last_tried, together)), self._prediction(traced, together), pending)

    def _try_small_gains_together(self) -> None:
        """The gains that there was no time to prove may add up to one that is clear."""
        kept = arms.remedies_of(self.kept)
        unproven = (
            remedy
            for attempt in self.attempts
            if attempt.outcome == UNPROVEN and not self.runner.is_repeated(attempt.baseline, attempt.arm)
            for remedy in attempt.remedies
        )
        left = [remedy for remedy in dict.fromkeys(unproven) if remedy not in kept]
        changes = tuple(self._as_last_tried(remedy) for remedy in left if not _is_replaced(remedy, (*kept, *left)))
        if changes and self._has_time(self.runner.process_s(self.kept)):
            self._try(changes, None, ())

    def _try(self, changes: Changes, predicted: Sequence[float] | None, pending: Sequence[str]) -> None:
        arm = (*self.kept, *changes)
        attempt = next(
            (earlier for earlier in self.attempts if (earlier.baseline, earlier.arm) == (self.kept, arm)), None
        )
        if attempt is None:
            self.attempts.append(attempt := Attempt(changes, self.kept, predicted, "was interrupted"))
        problem = self._run(arm) or self._no_effect(attempt) or self._wrong_results(attempt)
        while not problem and self._is_in_doubt(attempt) and self._can_repeat(attempt, pending):
            problem = self._run(self._least_run(attempt))
        attempt.outcome = problem or self._verdict(attempt)
        if attempt.outcome != KEPT:
            return
        if (missing_s := self._confirmation_s(arm) - self.remaining_s()) > 0:
            attempt.outcome = NO_TIME
            self.needed_budget_s = max(self.needed_budget_s, self.plan.budget_s + missing_s)
        else:
            self.kept = arm

    def _no_effect(self, attempt: Attempt) -> str | None:
        """A remedy from outside reports that it changed something. After a flag, it finds nothing left to change."""
        possible = self.runner.facts(attempt.arm)["possible"]
        took_effect = all((change.remedy in possible) != bool(change.flags) for change in attempt.changes)
        return None if took_effect else NO_EFFECT

    def _wrong_results(self, attempt: Attempt) -> str | None:
        """A model that draws random numbers is checked at the end, in processes of its own."""
        before, after = map(self.runner.facts, (attempt.baseline, attempt.arm))
        return None if numeric_error.is_random(before) else numeric_error.problem(before, after)

    def _repeat_kept_attempts(self) -> None:
        """Spends what is left on the gains that rest on one process, and drops any that was luck."""
        if len(self.kept_attempts()) == 1:
            return  # the confirmation repeats it
        for attempt in sorted(self.kept_attempts(), key=self._gain_share):
            compared = attempt.baseline, attempt.arm
            while self._can_repeat(attempt) and (
                not self.runner.is_repeated(*compared) or self._may_be_proven(attempt)
            ):
                if self._run(self._least_run(attempt)):
                    return
            if (outcome := self._verdict(attempt)) != KEPT:
                was_built_on = attempt.arm != self.kept
                self.drop(attempt, outcome)
                if was_built_on:
                    self._try_on_top(attempt.changes)

    def _try_on_top(self, changes: Changes) -> None:
        """The later remedies were timed with these changes, and may need them, as CUDA graphs need a fast optimizer."""
        if self._has_time(2 * self.runner.process_s(self.kept)) and not self._run(self.kept):
            self._try(changes, None, ())


def _is_replaced(remedy: str, others: Sequence[str]) -> bool:
    return any(remedy in (*catalog()[other].replaces, *for_trials()[other].includes) for other in others)
