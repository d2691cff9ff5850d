"""Runs the arms of a search, keeps what each process measured, and estimates what another will cost."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kperf.advice.remedies import for_trials
from kperf.runner.experiment import Result
from kperf.runner.rounds import Arm, Trial
from kperf.runner.sandbox.session import Sandbox
from kperf.runner.try_ import arms, numeric_error, trials
from kperf.runner.try_.arms import Changes
from kperf.runner.try_.trials import Outcome
from kperf.stats.difference import MIN_RUNS, Rules, judge

_WARM_SHARE = 0.3  # of the compiler's time, once its cache is filled; 0.2 to 0.4 on public scripts


class Gain(NamedTuple):
    """A measured gain. The ends of its interval are None with fewer than three processes on each side."""

    low_us: float | None
    measured_us: float
    high_us: float | None

    @classmethod
    def of(cls, before_us: Sequence[float], after_us: Sequence[float], paired: bool = False) -> "Gain":
        """Each time is one process's. The blocks of one process are not independent, so they give no interval."""
        difference = judge(before_us, after_us, Rules(paired=paired))
        low_us, high_us = (
            None if pct is None else -difference.base_us * pct / 100
            for pct in (difference.high_pct, difference.low_pct)
        )
        return cls(low_us, difference.base_us - difference.new_us, high_us)

    @property
    def is_significant(self) -> bool:
        return self.low_us is not None and self.low_us > 0


def compiles(arm: Changes) -> bool:
    return any(for_trials()[change.remedy].is_slow for change in arm)


def _start_up_s(outcome: Outcome) -> float:
    return float(outcome.ended.seconds - outcome.facts.get("timing_s", 0) - outcome.facts.get("tracing_s", 0))


@dataclass
class ArmRunner:
    command: tuple[str, ...]
    sandbox: Sandbox
    timeout_s: float
    budget_s: float
    folder: Path
    notify: Callable[[str], None]
    outcomes: dict[Changes, list[Outcome]] = field(default_factory=lambda: defaultdict(list))  # without failed runs
    results: list[Result] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def spent_s(self) -> float:
        return time.monotonic() - self.began

    def facts(self, arm: Changes = ()) -> dict[str, Any]:
        return self.outcomes[arm][0].facts

    def program(self, arm: Changes) -> trials.Program:
        known = self.facts()["possible"] if self.outcomes[()] else {}
        timeout_s = max(self.timeout_s, self.budget_s) if compiles(arm) else self.timeout_s  # a U-Net takes minutes
        return trials.Program(arms.command_of(self.command, arm), self.sandbox, timeout_s, known)

    def announce(self, activity: str) -> None:
        self.notify(f"[{self.spent_s():.0f} s] {activity}")

    def new_paths(self) -> tuple[Path, Path]:
        """Returns a new folder for a process's files, and the path of its log."""
        out = (self.folder / str(1 + sum(path.is_dir() for path in self.folder.iterdir()))).absolute()
        out.mkdir()
        return out, out.with_suffix(".log")

    def run(self, arm: Changes, is_over: Callable[[], bool], trace: bool = False) -> Outcome:
        """Times the arm in one process."""
        out, log = self.new_paths()
        self.announce(f"{'Timing and tracing' if trace else 'Timing'}: {arms.name_of(arm)}")
        program = self.program(arm)
        if not self.results:
            outcome = program.first_run(out, log, self.notify)
        elif trace:
            outcome = program.timed_and_traced(out, log, arms.injected(arm), is_over)
        else:
            outcome = program.run(out, log, arms.injected(arm), ["time"], is_over)
        outcome = self.without_nan(outcome)
        if not outcome.problem:
            self.outcomes[arm].append(outcome)
        experiment_arm = Arm(arms.name_of(arm), program.command)
        earlier_runs = sum(result.trial.arm == experiment_arm for result in self.results)
        self.record(Trial(experiment_arm, earlier_runs + 1, out, log, outcome.ended), outcome)
        return outcome

    def without_nan(self, outcome: Outcome) -> Outcome:
        """Returns the outcome, with a problem if it has NaN where the unmodified program has none."""
        if outcome.problem or not self.outcomes[()] or numeric_error.is_finite(outcome.facts):
            return outcome
        return outcome._replace(problem="gave NaN") if numeric_error.is_finite(self.facts()) else outcome

    def record(self, trial: Trial, outcome: Outcome) -> None:
        self.results.append(Result(trial, {} if outcome.problem else {("", "step"): outcome.step_us}, outcome.problem))

    def steps_us(self, arm: Changes) -> list[float]:
        return [outcome.step_us for outcome in self.outcomes[arm]]

    def step_us(self, arm: Changes) -> float:
        return statistics.geometric_mean(self.steps_us(arm))

    def gain(self, before: Changes, after: Changes) -> Gain:
        return Gain.of(self.steps_us(before), self.steps_us(after))

    def is_repeated(self, *compared: Changes) -> bool:
        return all(len(self.outcomes[arm]) >= MIN_RUNS for arm in compared)

    def process_s(self, arm: Changes) -> float:
        """Returns about how long the next process of an arm takes, without a trace and with warm caches."""
        if not self.outcomes[arm]:  # it is what remains of a longer arm
            timed = (other for other, outcomes in self.outcomes.items() if outcomes and set(arm) < set(other))
            return self.process_s(min(timed, key=len))
        # The first process fills the caches of imports and data, so any later one shows the start-up better.
        start_up_s = min(_start_up_s(outcome) for outcomes in self.outcomes.values() for outcome in outcomes)
        if compiles(arm):
            warm_share = _WARM_SHARE if len(self.outcomes[arm]) == 1 else 1
            start_up_s += warm_share * (min(map(_start_up_s, self.outcomes[arm])) - start_up_s)
        return start_up_s + float(min(outcome.facts.get("timing_s", 0) for outcome in self.outcomes[arm]))

    def shortest_process_s(self) -> float:
        return min(self.process_s(arm) for arm, outcomes in list(self.outcomes.items()) if outcomes)
