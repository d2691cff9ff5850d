"""Applies remedies to an unmodified program one at a time, keeps those that make it faster, and repeats."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.advice.remedies import catalog, for_trials
from kperf.errors import KperfError
from kperf.records.runs import Finding
from kperf.runner.experiment import Result
from kperf.runner.rounds import Arm, Trial
from kperf.runner.sandbox.session import Sandbox
from kperf.runner.try_ import numeric_error, trials
from kperf.runner.try_.trials import Outcome
from kperf.stats.difference import MIN_RUNS, Rules, judge

AS_WRITTEN = "as written"  # the name of the arm with no remedy

# The outcomes of an attempt whose process ran without a problem.
KEPT = "kept"
NO_GAIN = "no gain"
NO_EFFECT = "did not take effect"
UNPROVEN = "not proven"
_UNSUCCESSFUL = (NO_GAIN, UNPROVEN)

# Gains, as shares of the step time.
_MIN_GAIN = 0.02  # a smaller gain is not worth an edit
_CLEAR_GAIN = 0.15  # a smaller gain may be noise between processes, and so needs repeats
_RETRY_GAIN = 0.05  # a remedy that saved nothing is retried, later or with others, if it is predicted to save this

_MAX_RUNS = 6  # processes per arm, while a gain is neither proven nor refuted
_COMPILE_COST = 5  # a process that compiles takes about this many times as long as one that does not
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
    remedies: Remedies  # one remedy, or several that each saved nothing alone
    baseline: Remedies  # what was kept before this attempt
    predicted: Sequence[float] | None  # the low, likely and high gain, in µs
    outcome: str

    @property
    def arm(self) -> Remedies:
        return (*self.baseline, *self.remedies)


class Capture(NamedTuple):
    traces: Sequence[Path]
    findings: Sequence[Finding]
    facts: dict[str, Any]


class Gain(NamedTuple):
    """A measured gain. The ends of its interval are None if there are too few samples."""

    low_us: float | None
    measured_us: float
    high_us: float | None


@dataclass
class Search:
    plan: SearchOptions
    sandbox: Sandbox
    folder: Path
    advise: Callable[[Sequence[Path]], Sequence[Finding]]
    predict: Callable[[Sequence[Path], Remedies, Remedies], Sequence[float] | None]
    notify: Callable[[str], None]
    kept: Remedies = ()  # the best arm so far
    attempts: list[Attempt] = field(default_factory=list)
    captures: dict[Remedies, Capture] = field(default_factory=dict)
    outcomes: dict[Remedies, list[Outcome]] = field(default_factory=lambda: defaultdict(list))  # without failed runs
    predictions: dict[tuple[Remedies, ...], Sequence[float] | None] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # the remedies for which the budget had no time
    unconfirmed: list[Attempt] = field(default_factory=list)  # kept at first, but not after the repeats
    began: float = field(default_factory=time.monotonic)
    analysis_s: float = 0  # the longest time that analysing a trace has taken

    def run(self) -> None:
        if self.plan.exact and (
            inexact := [remedy for remedy in self.plan.remedies if catalog()[remedy].changes_numerics]
        ):
            raise KperfError(f"--exact leaves out {inexact[0]}, which --remedy asks for")
        try:
            while self.kept not in self.captures and (not self.results or self._has_time(0)):
                problem = self._run_process(self.kept, trace=True)
                if not problem:
                    self._try_findings()
            self._repeat_kept_arms()
        finally:  # an interrupted search is reported too
            self._drop_unconfirmed()

    # What was measured

    def step_us(self, arm: Remedies) -> float:
        return statistics.geometric_mean(outcome.step_us for outcome in self.outcomes[arm])

    def gain(self, before: Remedies, after: Remedies) -> Gain:
        """Returns the gain. Its interval is taken across processes if there are enough, or else across timed blocks."""
        arms = (before, after)
        if self.is_repeated(*arms):
            samples_us = [[outcome.step_us for outcome in self.outcomes[arm]] for arm in arms]
        else:
            samples_us = [[us for outcome in self.outcomes[arm] for us in outcome.facts["blocks_us"]] for arm in arms]
        difference = judge(samples_us[0], samples_us[1], Rules())
        before_us = self.step_us(before)
        after_us = self.step_us(after)
        if difference.low_pct is None or difference.high_pct is None:
            return Gain(None, before_us - after_us, None)
        slowest_us = after_us * (100 + difference.high_pct) / (100 + difference.change_pct)
        fastest_us = after_us * (100 + difference.low_pct) / (100 + difference.change_pct)
        return Gain(before_us - slowest_us, before_us - after_us, before_us - fastest_us)

    def is_repeated(self, *arms: Remedies) -> bool:
        return all(len(self.outcomes[arm]) >= MIN_RUNS for arm in arms)

    def is_significant(self, before: Remedies, after: Remedies) -> bool:
        """Returns whether the whole interval of the gain is above zero."""
        low_us = self.gain(before, after).low_us
        return low_us is not None and low_us > 0

    def kept_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == KEPT]

    def _gain_share(self, before: Remedies, after: Remedies) -> float:
        return 1 - self.step_us(after) / self.step_us(before)

    def _is_proven(self, before: Remedies, after: Remedies) -> bool:
        share = self._gain_share(before, after)
        has_enough_runs = share >= _CLEAR_GAIN or self.is_repeated(before, after)
        return has_enough_runs and share > _MIN_GAIN and self.is_significant(before, after)

    def _may_be_proven(self, before: Remedies, after: Remedies) -> bool:
        """Returns whether the gain is still unproven and more processes could prove it."""
        is_undecided = self._gain_share(before, after) > _MIN_GAIN and not self._is_proven(before, after)
        return is_undecided and min(len(self.outcomes[arm]) for arm in (before, after)) < _MAX_RUNS

    def _verdict(self, attempt: Attempt) -> str:
        """Judges the attempt by the runs so far. If there was no time for repeats, that is by the timed blocks."""
        if self._gain_share(attempt.baseline, attempt.arm) <= _MIN_GAIN:
            return NO_GAIN
        return KEPT if self.is_significant(attempt.baseline, attempt.arm) else UNPROVEN

    # The time budget

    def _spent_s(self) -> float:
        return time.monotonic() - self.began

    def _remaining_s(self) -> float:
        """Returns the remaining budget, less the time that storing the traces will take."""
        return self.plan.budget_s - self._spent_s() - _STORED_TRACES * self.analysis_s

    def _process_s(self, arm: Remedies) -> float:
        """Returns the time of the arm's fastest process, because the next process will also find warm caches."""
        return min(outcome.ended.seconds for outcome in self.outcomes[arm])

    def _shortest_process_s(self) -> float:
        return min(self._process_s(arm) for arm, outcomes in self.outcomes.items() if outcomes)

    def _has_time(self, seconds: float) -> bool:
        """Returns whether the budget allows that many seconds, followed by a trace of the kept arm."""
        return self._remaining_s() > seconds + self._shortest_process_s() + self.analysis_s

    def _least_run(self, arms: Sequence[Remedies]) -> Remedies:
        return min(arms, key=lambda arm: len(self.outcomes[arm]))

    def _can_repeat(self, arms: Sequence[Remedies], pending: Sequence[str] = ()) -> bool:
        """Returns whether a repeat leaves enough time to try each pending remedy."""
        pending_cost = sum(_COMPILE_COST if for_trials()[remedy].is_slow else 1 for remedy in pending)
        return self._has_time(self._process_s(self._least_run(arms)) + pending_cost * self._shortest_process_s())

    # Running the program

    def _run_process(self, arm: Remedies, trace: bool = False) -> str | None:
        """Runs the program once with the arm's remedies, and returns what went wrong, if anything."""
        out = (self.folder / str(len(self.results) + 1)).absolute()
        out.mkdir()
        log = out.with_suffix(".log")
        activity = "Timing and tracing" if trace else "Timing"
        self.notify(f"[{self._spent_s():.0f} s] {activity}: {name_of(arm)}")
        program = trials.Program(self.plan.command, self.sandbox, self.plan.timeout_s)
        if not self.results:
            outcome = program.first_run(out, log, self.notify)
        elif trace:
            outcome = program.timed_and_traced(out, log, arm, lambda: self._remaining_s() < 0)
        else:
            outcome = program.run(out, log, arm, ["time"], lambda: self._remaining_s() < 0)
        problem = outcome.problem
        if not problem and arm and self._introduced_nan(outcome):
            problem = "gave NaN"
        if not problem:
            self.outcomes[arm].append(outcome)
        experiment_arm = Arm(name_of(arm), self.plan.command)
        earlier_runs = sum(result.trial.arm == experiment_arm for result in self.results)
        trial = Trial(experiment_arm, earlier_runs + 1, out, log, outcome.ended)
        self.results.append(Result(trial, {} if problem else {("", "step"): outcome.step_us}, problem))
        if trace:
            self._analyse(arm, outcome)
        return problem

    def _introduced_nan(self, outcome: Outcome) -> bool:
        return not numeric_error.is_finite(outcome.facts) and numeric_error.is_finite(self.outcomes[()][0].facts)

    def _analyse(self, arm: Remedies, outcome: Outcome) -> None:
        traces = outcome.traces if outcome.facts.get("has_gpu") else ()
        start_s = self._spent_s()
        self.captures[arm] = Capture(traces, self.advise(traces) if traces else (), outcome.facts)
        self.analysis_s = max(self.analysis_s, self._spent_s() - start_s)

    # Choosing what to try

    def _try_findings(self) -> None:
        """Tries each remedy that the latest trace suggests."""
        traced = self.kept
        pending = list(self.plan.remedies or self._candidates(self.captures[traced]))
        masked: list[str] = []  # predicted to help, but saved nothing alone, as when the host is the bottleneck
        while pending := [remedy for remedy in pending if self._is_due(traced, remedy)]:
            remedy = pending.pop(0)
            if self._remaining_s() < self._shortest_process_s():
                was_tried = any(remedy in attempt.remedies for attempt in self.attempts)
                if not was_tried and remedy not in self.untried:
                    self.untried.append(remedy)
                continue
            self._try(traced, (remedy,), pending)
            if self.attempts[-1].outcome in _UNSUCCESSFUL and self._is_predicted_to_save(traced, (remedy,), _MIN_GAIN):
                masked = [name for name in (*masked, remedy) if name not in self.kept]
                self._try_together(traced, masked, pending)

    def _candidates(self, capture: Capture) -> list[str]:
        """Returns the remedies to try, in order."""
        allowed = {
            remedy: trial
            for remedy, trial in for_trials().items()
            if not (self.plan.exact and catalog()[remedy].changes_numerics)
        }
        if not capture.facts.get("has_gpu"):
            possible = capture.facts.get("possible", ())
            return [remedy for remedy, trial in allowed.items() if trial.on_cpu and remedy in possible]
        suggested = dict.fromkeys(finding.remedy for finding in capture.findings if finding.remedy in allowed)
        # 16-bit convolutions are faster only once they are channels-last. The compiler should see the final model.
        last = ("autocast", "allow-tf32", "compile") if "channels-last" in suggested else ("compile",)
        return sorted(filter(None, suggested), key=lambda remedy: last.index(remedy) + 1 if remedy in last else 0)

    def _is_due(self, traced: Remedies, remedy: str) -> bool:
        """Returns whether the remedy is untried, or deserves a second attempt on top of what was kept since."""
        is_replaced = _is_replaced(remedy, self.kept) and not self.plan.remedies
        if remedy in self.kept or is_replaced:
            return False
        earlier = [attempt for attempt in self.attempts if attempt.remedies == (remedy,)]
        if len(earlier) != 1:
            return not earlier
        may_differ = earlier[0].outcome in _UNSUCCESSFUL and earlier[0].baseline != self.kept
        return may_differ and self._is_predicted_to_save(traced, (remedy,), _RETRY_GAIN)

    def _prediction(self, traced: Remedies, remedies: Remedies) -> Sequence[float] | None:
        """Returns the gain of the remedies on top of the kept ones, as predicted from the trace of the arm `traced`."""
        key = (traced, self.kept, remedies)
        if key not in self.predictions:
            traces = self.captures[traced].traces
            self.predictions[key] = self.predict(traces, self.kept[len(traced) :], remedies) if traces else None
        return self.predictions[key]

    def _is_predicted_to_save(self, traced: Remedies, remedies: Remedies, share: float) -> bool:
        prediction = self._prediction(traced, remedies)
        if not prediction:
            return False
        _, likely_us, _ = prediction
        return likely_us > share * self.step_us(self.kept)

    def _try_together(self, traced: Remedies, masked: Sequence[str], pending: Sequence[str]) -> None:
        together = tuple(remedy for remedy in masked if not _is_replaced(remedy, masked))
        is_new = masked[-1] in together and len(together) > 1
        is_promising = is_new and self._is_predicted_to_save(traced, together, _RETRY_GAIN)
        if is_promising and self._remaining_s() > self._shortest_process_s():
            self._try(traced, together, pending)

    def _try(self, traced: Remedies, remedies: Remedies, pending: Sequence[str]) -> None:
        attempt = Attempt(remedies, self.kept, self._prediction(traced, remedies), "was interrupted")
        self.attempts.append(attempt)
        if problem := self._run_process(attempt.arm):
            attempt.outcome = problem
        elif any(remedy not in self.outcomes[attempt.arm][0].facts["possible"] for remedy in remedies):
            attempt.outcome = NO_EFFECT
        else:
            attempt.outcome = self._repeat_until_decided(attempt, pending) or self._verdict(attempt)
        if attempt.outcome == KEPT:
            self.kept = attempt.arm

    # Confirming the gains

    def _repeat_until_decided(self, attempt: Attempt, pending: Sequence[str]) -> str | None:
        """Repeats the attempt and its baseline while that could prove a gain. Returns what went wrong, if anything."""
        arms = attempt.baseline, attempt.arm
        # Beyond three processes, only a large gain is worth time that other remedies could use.
        while (
            self._may_be_proven(*arms)
            and (not self.is_repeated(*arms) or self._gain_share(*arms) >= _CLEAR_GAIN)
            and self._can_repeat(arms, pending)
        ):
            if problem := self._run_process(self._least_run(arms)):
                return problem
        return None

    def _repeat_kept_arms(self) -> None:
        """Spends the remaining budget on repeats, starting with the two arms that give the overall speed-up."""
        if not self.kept:
            return
        pairs = [((), self.kept), *((attempt.baseline, attempt.arm) for attempt in self.kept_attempts())]
        for arms in pairs:
            while self._can_repeat(arms) and (not self.is_repeated(*arms) or self._may_be_proven(*arms)):
                problem = self._run_process(self._least_run(arms))
                if problem:
                    return

    def _drop_unconfirmed(self) -> None:
        """Judges each kept attempt again with its repeats, and goes back to the last arm that is still kept."""
        for attempt in self.kept_attempts():
            attempt.outcome = self._verdict(attempt)
            if attempt.outcome != KEPT:
                self.unconfirmed.append(attempt)
        confirmed = self.kept_attempts()
        self.kept = confirmed[-1].arm if confirmed else ()


def _is_replaced(remedy: str, others: Sequence[str]) -> bool:
    return any(remedy in catalog()[other].replaces for other in others)


def name_of(arm: Remedies) -> str:
    return " + ".join(arm) or AS_WRITTEN
