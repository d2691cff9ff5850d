"""Proves what a search has found: checks its results, patches the script, and times that against the original."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kperf.runner import rounds
from kperf.runner.processes import Ended
from kperf.runner.sandbox.spec import Tier
from kperf.runner.try_ import arms, numeric_error, patch
from kperf.runner.try_.arm_runner import Gain
from kperf.runner.try_.arms import Changes
from kperf.runner.try_.search import MAX_RUNS, MIN_GAIN, UNPROVEN, Search
from kperf.runner.try_.trials import Outcome
from kperf.stats.difference import MIN_RUNS

PATCHED = "patched"  # the names of the confirmed arm, with and without a patch
ALL_KEPT = "all kept"


@dataclass
class Confirmation:
    search: Search
    edits: patch.Patch | None = None  # for the kept remedies that have no flag
    is_patch_timed: bool = False
    original_us: list[float] = field(default_factory=list)  # by round
    changed_us: list[float] = field(default_factory=list)
    checked: tuple[dict[str, Any], dict[str, Any]] | None = None  # the facts of two processes without dropout
    notes: list[str] = field(default_factory=list)

    @property
    def gain(self) -> Gain:
        return Gain.of(self.original_us, self.changed_us, paired=True)

    @property
    def is_proven(self) -> bool:
        if len(self.changed_us) < MIN_RUNS:
            return False
        return self.gain.is_significant and self.gain.measured_us > MIN_GAIN * min(self.original_us)

    def run(self) -> None:
        search = self.search
        self._check_without_randomness()
        if not search.kept:
            return
        self.edits = self._patch(arms.injected(search.kept))
        if self.edits.files and search.runner.sandbox.tier is Tier.NONE:
            self.notes.append("Without a sandbox the patched script was not run. The changes were timed from outside.")
        elif self.edits.files:
            if not (problem := self._time(self.edits)):
                self.is_patch_timed = True
                return
            self.notes.append(f"The patched script {problem}, so the changes are described, and timed from outside.")
            self.edits = self._patch(arms.injected(search.kept), may_write=False)
        if problem := self._time(None):
            self.notes.append(f"With all the changes, the program {problem}.")

    def drop_unless_proven(self) -> None:
        """This also follows an interrupt, after which nothing is proven."""
        if self.search.kept and not self.is_proven:
            if len(self.changed_us) >= MIN_RUNS:
                self.notes.append(
                    f"{len(self.changed_us)} rounds against the original did not confirm the gain of "
                    f"{arms.name_of(self.search.kept)}. Time it on a quieter machine."
                )
            elif not self.notes:  # nothing else has gone wrong
                self.notes.append(f"kperf was stopped before it had confirmed {arms.name_of(self.search.kept)}.")
            for attempt in self.search.kept_attempts():
                self.search.drop(attempt, UNPROVEN)
        if not self.search.kept:
            self.edits = None

    def in_words(self, remedies: Sequence[str]) -> list[str]:
        """Returns a sentence with the file and line for each of some kept remedies."""
        return self._patch(remedies, may_write=False).described

    def _patch(self, remedies: Sequence[str], may_write: bool = True) -> patch.Patch:
        runner = self.search.runner
        changed = runner.facts(self.search.kept_attempts()[-1].arm)
        facts = patch.facts_of(runner.facts(), changed)
        return patch.write(remedies, facts, Path.cwd(), may_write)

    # Results

    def _check_without_randomness(self) -> None:
        """Drops the latest remedy that changes the numerics, until the results agree with dropout turned off."""
        search = self.search
        if not numeric_error.is_random(search.runner.facts()):
            return  # each attempt was checked as it was timed
        reference = None
        while inexact := [attempt for attempt in search.kept_attempts() if arms.changes_numerics(attempt.changes)]:
            # The other remedies stay in the reference, since data loader workers draw other augmentations.
            exact = tuple(change for change in search.kept if not arms.changes_numerics((change,)))
            reference = reference or self._check(exact)
            outcome = self._check(search.kept)
            problem = reference.problem or outcome.problem or numeric_error.problem(reference.facts, outcome.facts)
            if not problem:
                self.checked = reference.facts, outcome.facts
                return
            search.drop(inexact[-1], f"{problem}, with dropout off")

    def _check(self, arm: Changes) -> Outcome:
        runner = self.search.runner
        runner.announce(f"Checking the results without dropout: {arms.name_of(arm)}")
        return runner.without_nan(runner.program(arm).run(*runner.new_paths(), arms.injected(arm), ["check"]))

    # Time

    def _time(self, edits: patch.Patch | None) -> str | None:
        """Runs rotated rounds until the gain is proven or no more can be. Returns what went wrong, if anything."""
        runner = self.search.runner
        original = rounds.Arm(arms.AS_WRITTEN, runner.command)
        changed = rounds.Arm(PATCHED if edits else ALL_KEPT, runner.program(self.search.kept).command)
        outcomes: dict[str, list[Outcome]] = {original.name: [], changed.name: []}

        def start(arm: rounds.Arm, out: Path, log: Path) -> Ended:
            if arm is original:
                outcome = runner.program(()).run(out, log, (), ["time"])
            else:
                outcome = self._run_changed(edits, out, log)
            outcomes[arm.name].append(outcome)
            return outcome.ended

        def announce(progress: str) -> None:
            runner.announce(f"Confirming {progress}")

        folder, _ = runner.new_paths()
        earlier_rounds = max(result.trial.round for result in runner.results)
        self.original_us, self.changed_us = [], []
        round_began_s = runner.spent_s()
        for trial in rounds.run([changed, original], MAX_RUNS, folder, start, announce):
            outcome = outcomes[trial.arm.name][-1]
            runner.record(trial._replace(round=earlier_rounds + trial.round), outcome)
            if outcome.problem:
                self.original_us, self.changed_us = [], []
                return (
                    outcome.problem
                    if trial.arm is changed
                    else f"could not be compared: the original {outcome.problem}"
                )
            if len(outcomes[original.name]) == len(outcomes[changed.name]):
                self.original_us.append(outcomes[original.name][-1].step_us)
                self.changed_us.append(outcomes[changed.name][-1].step_us)
                has_time = self.search.remaining_s() > runner.spent_s() - round_began_s
                round_began_s = runner.spent_s()
                if trial.round >= MIN_RUNS and (self.is_proven or self.gain.measured_us <= 0 or not has_time):
                    break
        return None

    def _run_changed(self, edits: patch.Patch | None, out: Path, log: Path) -> Outcome:
        runner = self.search.runner
        kept = self.search.kept
        from_outside = [remedy for remedy in arms.injected(kept) if not edits or remedy not in edits.written]
        with runner.sandbox.replacing(edits.files if edits else {}):
            outcome = runner.without_nan(runner.program(kept).run(out, log, from_outside, ["time"]))
        if outcome.problem or numeric_error.is_random(runner.facts()):
            return outcome
        return outcome._replace(problem=numeric_error.problem(runner.facts(), outcome.facts))
