"""Tries remedies on an untouched program one at a time, keeps what wins, and goes on from there."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import KperfError
from kperf.records.runs import Finding
from kperf.runner.experiment import Result
from kperf.runner.rounds import Arm, Trial
from kperf.runner.sandbox.session import Sandbox
from kperf.runner.try_ import numeric_error, trials
from kperf.runner.try_.trials import Outcome
from kperf.stats.difference import LEAST_RUNS, Rules, judge

EXACT = ("debugging-off", "keep-allocator-cache", "store-activations", "loader-workers", "pin-memory")
REMEDIES = (*EXACT, "allow-tf32", "autocast", "channels-last", "fuse-optimizer", "compile-optimizer", "compile")
AS_WRITTEN, KEPT, NO_GAIN, NO_EFFECT = "as written", "kept", "no gain", "did not take effect"
UNPROVEN = "not proven"
_IN_VAIN = (NO_GAIN, UNPROVEN)
_ON_CPU = (*EXACT, "fuse-optimizer")  # worth a try where there is no trace to go by
_LEAST, _CLEAR = 0.02, 0.15  # of the step. A gain between the two needs more processes before it is believed
_MOST_RUNS = 6  # processes of one arm, while a gain is neither proven nor refuted
_AGAIN = 0.05  # what won nothing is tried again, later or in company, if it is then predicted to win so much
_COMPILING = 5  # a process that compiles takes about as long as so many that do not
Remedies = tuple[str, ...]


class SearchOptions(NamedTuple):
    command: tuple[str, ...]
    remedies: Remedies  # chosen by hand
    exact: bool
    budget_s: float
    timeout_s: float


@dataclass
class Attempt:
    remedies: Remedies  # one, unless each of them won nothing alone
    after: Remedies  # what was kept before it
    predicted: Sequence[float] | None  # low, likely and high, in µs
    outcome: str

    @property
    def arm(self) -> Remedies:
        return (*self.after, *self.remedies)


class Capture(NamedTuple):
    traces: Sequence[Path]
    findings: Sequence[Finding]
    facts: dict[str, Any]


@dataclass
class Search:
    plan: SearchOptions
    sandbox: Sandbox
    folder: Path
    advise: Callable[[Sequence[Path]], Sequence[Finding]]
    predict: Callable[[Sequence[Path], Remedies, Remedies], Sequence[float] | None]
    notify: Callable[[str], None]
    kept: Remedies = ()
    attempts: list[Attempt] = field(default_factory=list)
    captures: dict[Remedies, Capture] = field(default_factory=dict)
    outcomes: dict[Remedies, list[Outcome]] = field(default_factory=lambda: defaultdict(list))  # the sound ones
    predictions: dict[tuple[Remedies, ...], Sequence[float] | None] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # for want of time
    began: float = field(default_factory=time.monotonic)
    analysis_s: float = 0  # the longest that a trace took to analyse

    def _spent_s(self) -> float:
        return time.monotonic() - self.began

    def _left_s(self) -> float:
        """Storing the runs before and after is part of the budget."""
        return self.plan.budget_s - self._spent_s() - 2 * self.analysis_s

    def _process_s(self, arm: Remedies) -> float:
        """The quickest one counts, since the next finds its caches warm."""
        return min(each.ended.seconds for each in self.outcomes[arm])

    def _usual_s(self) -> float:
        return min(self._process_s(arm) for arm, same in self.outcomes.items() if same)

    def _has_time(self, seconds: float) -> bool:
        """For so many more, and then for a trace of what is kept."""
        return self._left_s() > seconds + self._usual_s() + self.analysis_s

    def _time(self, arm: Remedies, trace: bool = False) -> str | None:
        """Runs one process, and returns its problem."""
        out = (self.folder / str(len(self.results) + 1)).absolute()
        out.mkdir()
        log, is_first = out.with_suffix(".log"), not self.results
        doing = "Timing and tracing" if trace else "Timing"
        self.notify(f"[{self._spent_s():.0f} s] {doing}: {name_of(arm)}")
        program = trials.Program(self.plan.command, self.sandbox, self.plan.timeout_s)
        if is_first:
            outcome = program.first_run(out, log, self.notify)
        elif trace:
            outcome = program.timed_and_traced(out, log, arm, lambda: self._left_s() < 0)
        else:
            outcome = program.run(out, log, arm, ["time"], lambda: self._left_s() < 0)
        problem = outcome.problem
        if (
            not problem
            and arm
            and not numeric_error.is_finite(outcome.facts)
            and numeric_error.is_finite(self.outcomes[()][0].facts)
        ):
            problem = "gave NaN"
        if not problem:
            self.outcomes[arm].append(outcome)
        own = Arm(name_of(arm), self.plan.command)
        trial = Trial(own, 1 + sum(each.trial.arm == own for each in self.results), out, log, outcome.ended)
        self.results.append(Result(trial, {} if problem else {("", "step"): outcome.step_us}, problem))
        if trace:
            traces, since_s = outcome.traces if outcome.facts.get("has_gpu") else (), self._spent_s()
            self.captures[arm] = Capture(traces, self.advise(traces) if traces else (), outcome.facts)
            self.analysis_s = max(self.analysis_s, self._spent_s() - since_s)
        return problem

    def step_us(self, arm: Remedies) -> float:
        return statistics.geometric_mean(each.step_us for each in self.outcomes[arm])

    def gain_us(self, before: Remedies, after: Remedies) -> tuple[float | None, float, float | None]:
        """With its interval: between processes if there are enough, and else between the blocks of steps in them."""
        sides = [[each.step_us for each in self.outcomes[arm]] for arm in (before, after)]
        if not self.is_repeated(before, after):
            sides = [[us for each in self.outcomes[arm] for us in each.facts["blocks_us"]] for arm in (before, after)]
        found, base_us, new_us = judge(sides[0], sides[1], Rules()), self.step_us(before), self.step_us(after)
        if found.low_pct is None or found.high_pct is None:
            return None, base_us - new_us, None
        low, high = (
            base_us - new_us * (100 + pct) / (100 + found.change_pct) for pct in (found.high_pct, found.low_pct)
        )
        return low, base_us - new_us, high

    def is_repeated(self, *arms: Remedies) -> bool:
        return all(len(self.outcomes[arm]) >= LEAST_RUNS for arm in arms)

    def _try(self, traced: Remedies, remedies: Remedies, waiting: Sequence[str]) -> None:
        attempt = Attempt(remedies, self.kept, self._predicted(traced, remedies), "was interrupted")
        self.attempts.append(attempt)
        if problem := self._time(attempt.arm):
            attempt.outcome = problem
        elif any(each not in self.outcomes[attempt.arm][0].facts["possible"] for each in remedies):
            attempt.outcome = NO_EFFECT
        else:
            attempt.outcome = self._judged(attempt, waiting)
        self.kept = attempt.arm if attempt.outcome == KEPT else self.kept

    def _share(self, before: Remedies, after: Remedies) -> float:
        return 1 - self.step_us(after) / self.step_us(before)

    def is_above_zero(self, before: Remedies, after: Remedies) -> bool:
        """Whether the whole interval of the gain is."""
        return (self.gain_us(before, after)[0] or 0) > 0

    def _is_proven(self, before: Remedies, after: Remedies) -> bool:
        is_believed = self._share(before, after) >= _CLEAR or self.is_repeated(before, after)
        return is_believed and self._share(before, after) > _LEAST and self.is_above_zero(before, after)

    def _may_be_proven(self, before: Remedies, after: Remedies) -> bool:
        """Whether more processes could do that."""
        is_open = self._share(before, after) > _LEAST and not self._is_proven(before, after)
        return is_open and min(len(self.outcomes[arm]) for arm in (before, after)) < _MOST_RUNS

    def _fewest(self, arms: Sequence[Remedies]) -> Remedies:
        return min(arms, key=lambda arm: len(self.outcomes[arm]))

    def _can_repeat(self, arms: Sequence[Remedies], waiting: Sequence[str] = ()) -> bool:
        """A remedy that is still untried comes before any repeat."""
        trial_count = sum(_COMPILING if each == "compile" else 1 for each in waiting)
        return self._has_time(self._process_s(self._fewest(arms)) + trial_count * self._usual_s())

    def _judged(self, attempt: Attempt, waiting: Sequence[str]) -> str:
        arms = attempt.after, attempt.arm
        # Beyond three processes, only a large gain is worth the time that other remedies need.
        while (
            self._may_be_proven(*arms)
            and (not self.is_repeated(*arms) or self._share(*arms) >= _CLEAR)
            and self._can_repeat(arms, waiting)
        ):
            if problem := self._time(self._fewest(arms)):
                return problem
        if self._share(*arms) <= _LEAST:
            return NO_GAIN
        # With no time left to repeat it, the blocks of steps must do.
        return KEPT if self.is_above_zero(*arms) else UNPROVEN

    def _candidates(self, capture: Capture) -> list[str]:
        allowed = EXACT if self.plan.exact else REMEDIES
        if not capture.facts.get("has_gpu"):
            return [each for each in _ON_CPU if each in allowed and each in capture.facts.get("possible", ())]
        ordered = sorted(capture.findings, key=lambda each: (each.best_order or math.inf, each.position))
        # 16-bit convolutions win only once they are channels-last. The compiler should see the final model.
        found = dict.fromkeys(each.remedy for each in ordered if each.remedy in allowed)
        last = ("autocast", "allow-tf32", "compile") if "channels-last" in found else ("compile",)
        return sorted(filter(None, found), key=lambda each: last.index(each) + 1 if each in last else 0)

    def _predicted(self, traced: Remedies, remedies: Remedies) -> Sequence[float] | None:
        """What they would win after all that is kept, by the trace of the arm `traced`."""
        traces, key = self.captures[traced].traces, (traced, self.kept, remedies)
        if key not in self.predictions:
            self.predictions[key] = self.predict(traces, self.kept[len(traced) :], remedies) if traces else None
        return self.predictions[key]

    def _promises(self, traced: Remedies, remedies: Remedies, share: float) -> bool:
        return (self._predicted(traced, remedies) or (0, 0))[1] > share * self.step_us(self.kept)

    def _is_due(self, traced: Remedies, remedy: str) -> bool:
        is_covered = remedy == "allow-tf32" and "autocast" in self.kept and not self.plan.remedies
        if remedy in self.kept or is_covered:
            return False
        earlier = [each for each in self.attempts if each.remedies == (remedy,)]
        if len(earlier) != 1:
            return not earlier
        may_differ = earlier[0].outcome in _IN_VAIN and earlier[0].after != self.kept
        return may_differ and self._promises(traced, (remedy,), _AGAIN)

    def _round(self) -> None:
        """Tries what the latest trace suggests."""
        traced, waiting = self.kept, list(self.plan.remedies or self._candidates(self.captures[self.kept]))
        idle: list[str] = []  # each won nothing alone, as when the host hides what the GPU gains
        while waiting := [each for each in waiting if self._is_due(traced, each)]:
            remedy = waiting.pop(0)
            if self._left_s() < self._usual_s():
                is_known = remedy in self.untried or any(remedy in each.remedies for each in self.attempts)
                self.untried += [] if is_known else [remedy]
                continue
            self._try(traced, (remedy,), waiting)
            if self.attempts[-1].outcome in _IN_VAIN and self._promises(traced, (remedy,), _LEAST):
                idle = [each for each in (*idle, remedy) if each not in self.kept]
                self._try_together(traced, idle, waiting)

    def _try_together(self, traced: Remedies, idle: Sequence[str], waiting: Sequence[str]) -> None:
        together = tuple(each for each in idle if each != "allow-tf32" or "autocast" not in idle)
        is_new = idle[-1] in together and len(together) > 1
        if is_new and self._promises(traced, together, _AGAIN) and self._left_s() > self._usual_s():
            self._try(traced, together, waiting)

    def run(self) -> None:
        if self.plan.exact and (inexact := [each for each in self.plan.remedies if each not in EXACT]):
            raise KperfError(f"--exact leaves out {inexact[0]}, which --remedy asks for")
        while self.kept not in self.captures and (not self.results or self._has_time(0)):
            if not self._time(self.kept, trace=True):
                self._round()
        # What time is left goes to repeats: first of the two ends, which the speed-up rests on.
        links = [(each.after, each.arm) for each in self.attempts if each.outcome == KEPT]
        for arms in [((), self.kept), *links] if links else ():
            while self._can_repeat(arms) and (not self.is_repeated(*arms) or self._may_be_proven(*arms)):
                if self._time(self._fewest(arms)):
                    return


def name_of(arm: Remedies) -> str:
    return " + ".join(arm) or AS_WRITTEN
