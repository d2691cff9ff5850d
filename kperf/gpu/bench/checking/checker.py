"""Runs a workload's implementations in rounds. Each round has new inputs, and every call in it is checked."""

import threading
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from kperf.gpu.bench.checking import draws, errors, outcomes, tensors
from kperf.gpu.bench.checking.draws import Distribution, Transform
from kperf.gpu.bench.checking.judge import Judge, Precision, Uncheckable
from kperf.gpu.bench.checking.outcomes import Outcome
from kperf.gpu.bench.checking.pairing import Wrong
from kperf.gpu.bench.checking.reach import Path, name_of
from kperf.gpu.bench.checking.state import State
from kperf.gpu.bench.checking.tensors import Tensor
from kperf.gpu.bench.dispatch import OpMode
from kperf.gpu.bench.workloads import BUILD, OPTIONAL, Announce, Implementations, Workload

Measure = Callable[[str, Callable[[], Any]], Any]  # makes one call of an implementation, and returns its result

_NOISE_STAGE = f"{OPTIONAL}the reference with noise"
_VARIATION_SLACK = 4  # other distributions look for a wrong formula, and may be worse conditioned
_CALLS_THAT_MAY_ADD_THREADS = 2  # a pool may start its workers one by one
_REHEARSALS = 3
_SCALE_STEPS = 64  # an input that cannot be redrawn is scaled in steps that even bf16 can tell apart


@dataclass
class Verdict:
    problem: str | None = None
    error: float | None = None
    unchecked: str | None = None  # the reason
    warning: str | None = None


def _call(name: str, call: Callable[[], Any]) -> Any:
    return call()


class Checker:
    def __init__(
        self,
        workload: Workload,
        calls: Implementations,
        reference: str,
        rebuild: Callable[[OpMode | None, str], Implementations],
        announce: Announce,
        failed: Collection[str],
    ) -> None:
        self.workload = workload
        self.reference = reference
        self.rebuild = rebuild
        self.announce = announce
        self.failed = failed
        self.state = State(calls, reference)
        self.subjects = [name for name in calls if name != reference]
        self.has_reference = reference in calls
        self.verdicts = {name: Verdict() for name in calls}
        dtypes = [self.state.initial[path].dtype for path in self.state.inputs()]
        tolerances = [errors.tolerance_of(dtype) for dtype in dtypes if dtype.itemsize > 1]
        self.precision = Precision(max(tolerances, default=0.0))
        self.written_bytes = 0
        self.is_on_gpu = any(tensor.is_cuda for tensor in self.state.reach.tensors.values())
        self._rounds = 0
        self._result_sizes: dict[str, int] = {}  # of one element of each returned tensor
        self._first_fingerprint: list[Any] = []
        self._has_result_changed = False
        self._not_finite: dict[Any, int] = {}
        self._added_threads: Counter[str] = Counter()

    def check_first(self, measure_warm: Measure) -> None:
        """Warms up each implementation, learns what the reference does, and checks on two sets of inputs."""
        if self.has_reference:
            self._warm_up(self.reference, measure_warm)
            expected = self.run(self.reference)
            self._learn_from(expected)
            del expected
        for name in self.subjects:
            self._warm_up(name, measure_warm)
        self._check_round(_call, "")
        self.run_round(_call)

    def check_variations(self) -> None:
        """Checks on rescaled and shifted inputs, where the reference accepts them."""
        for distribution in draws.VARIATIONS:
            stage = f"{OPTIONAL}{distribution.words} inputs"
            if self.has_reference and stage not in self.failed and self._open_subjects():
                self._check_variation(distribution, stage)

    def run_round(self, measure: Measure) -> None:
        """Calls each implementation once, on inputs that none has seen."""
        self._rounds += 1
        try:
            rebuilt = self.rebuild(draws.Redraw(self._rounds, draws.AS_DECLARED), BUILD)
        except Exception:  # some ops cannot run under a mode
            draws.seed(self._rounds)
            rebuilt = self.rebuild(None, BUILD)
        scale = 1 - (1 + self._rounds % (_SCALE_STEPS // 2)) / _SCALE_STEPS
        blind = {} if self.state.refresh(rebuilt, Transform(scale)) else self._warm_up_new_calls()
        del rebuilt
        self._check_round(measure, "once the inputs have changed, ", blind)

    def finish(self) -> dict[str, Verdict]:
        reason = None
        if not self.has_reference:
            reason = "the reference failed"
        elif not self._first_fingerprint:
            reason = "the reference returns no tensor and changes none"
        elif not self._has_result_changed:
            reason = "the reference's result never changes, so a stored one would pass"
        for name in self.subjects:
            verdict = self.verdicts[name]
            if self._added_threads[name] > _CALLS_THAT_MAY_ADD_THREADS:
                verdict.problem = verdict.problem or "it returns while a thread that it started is still running"
            verdict.unchecked = None if verdict.problem else verdict.unchecked or reason
        return self.verdicts

    def run(self, name: str, measure: Measure = _call, seed: int = 0, blamed: str | None = None) -> Outcome:
        """Calls an implementation, and restores the inputs."""
        self.announce(blamed or name)
        draws.seed(seed)

        def call() -> Any:
            threads = threading.active_count()
            returned = self.state.calls[name]()
            self._added_threads[name] += threading.active_count() > threads
            return returned

        returned = measure(name, call)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.announce(blamed or name)  # undoes any tampering before the checker's own ops run
        return outcomes.take(self.state, name, returned, keeps_structure=bool(self.workload.check))

    def rehearse(self, name: str) -> None:
        """Calls an implementation on other values than this round's, so that its code is in the CPU's caches."""
        paths = [*self.state.inputs(), *self.state.private(name)]
        for _ in range(_REHEARSALS):
            self.state.halve(paths)
            with suppress(Exception):  # it need not accept these values
                self.state.calls[name]()
            self.state.restore(paths)

    def run_optional(self, stage: str, measure: Measure, seed: int = 0) -> Outcome | None:
        """Runs the reference in a way that it may not support, and returns None if it does not."""
        if stage in self.failed:
            return None
        with suppress(Exception):
            return self.run(self.reference, measure, seed, blamed=stage)
        self.state.restore(self.state.changed(self.reference))  # after a sticky CUDA error, this fails the stage
        return None

    def _warm_up(self, name: str, measure_warm: Measure) -> None:
        """Calls it twice. A container that changes both times is a cache, and not something that is built once."""
        state = self.state
        first = self.run(name)
        self.is_on_gpu |= any(value.is_cuda for value in first.values().values())
        written = first.updated.keys() & state.private(name) if name != self.reference else set()
        state.scratch |= {path for path in written if self._is_scratch(path)}
        if name != self.reference:
            self.verdicts[name].warning = self._warning(name, first)
        del first
        before = state.held_tensors(name)
        self.run(name, measure_warm)
        if name == self.reference or state.stateful:
            after = state.held_tensors(name)
            state.stateful |= {path for path in after if list(map(id, after[path])) != list(map(id, before[path]))}
            state.restore(())

    def _is_scratch(self, path: Path) -> bool:
        initial = self.state.initial[path]
        return tensors.is_constant(initial) and not self._is_copy_of_an_input(initial)

    def _is_copy_of_an_input(self, tensor: Tensor) -> bool:
        return any(tensors.is_identical(tensor, self.state.initial[path]) for path in self.state.inputs())

    def _warning(self, name: str, outcome: Outcome) -> str | None:
        state = self.state
        input_sizes = [
            state.initial[path].itemsize for path in state.inputs() if state.initial[path].is_floating_point()
        ]
        for place, value in outcome.returned.items():
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float and value.itemsize < min(self._result_sizes.get(place, 0), *input_sizes, 8):
                return f"it returns {tensors.described(value)}, a lower precision than its inputs and the reference"
        private = state.private(name)
        prepared = [path for path in private if path not in outcome.updated]
        if not (state.inputs() and prepared) or len(private) < len(state.reach.tensors_of(name)):
            return None
        if any(self._is_copy_of_an_input(state.initial[path]) for path in prepared):
            return None
        return f"it reads `{name_of(prepared[0])}` and none of the reference's inputs; preparing that is not timed"

    def _learn_from(self, expected: Outcome) -> None:
        values = expected.values()
        self._result_sizes = {place: value.itemsize for (kind, place), value in values.items() if kind == "returned"}
        self.written_bytes = _written_bytes(expected, self.state)
        if not self.workload.is_problem:  # a problem returns its results, and its solutions are built before its inputs
            judge = self._judge(expected)
            self._poison_output_buffers(judge)
            self._poison_prepared_results(judge)

    def _poison_output_buffers(self, judge: Judge) -> None:
        """Finds the zeroed buffers that the reference only writes. Restoring zeros would do a kernel's work for it."""
        for path in judge.expected.updated:
            initial = self.state.initial[path]
            if initial.is_floating_point() and tensors.is_constant(initial):
                self.state.poison([path])
                again = self.run_optional(f"{OPTIONAL}the reference on NaNs", _call)
                values = again.values() if again else {}
                if any(key not in values or judge.differs(values[key], value) for key, value in judge.values.items()):
                    self.state.unpoison(path, initial)

    def _poison_prepared_results(self, judge: Judge) -> None:
        """Finds the implementations' own tensors that hold the result before any call."""
        initial = self.state.initial

        def holding(value: Tensor, paths: Collection[Path]) -> list[Path]:
            alike = [path for path in paths if initial[path].numel() == value.numel()]
            return [path for path in alike if not judge.differs(initial[path], value)]

        private = {path for name in self.subjects for path in self.state.private(name)}
        for value in judge.values.values():
            is_trivial = value.numel() > 1 and tensors.is_constant(value)
            if (paths := holding(value, private)) and not is_trivial and not holding(value, self.state.inputs()):
                self.state.poison(paths)

    def _warm_up_new_calls(self) -> dict[str, list[Any]]:
        """Runs each call on other values than those of its round, and returns the fingerprints of the outcomes."""
        fingerprints = {}
        for name in self.state.calls:
            self.state.halve(self.state.initial)
            fingerprints[name] = self.run(name).fingerprint(only_returned=True)
        self.state.restore(self.state.initial)
        return fingerprints

    def _open_subjects(self) -> list[str]:
        return [name for name in self.subjects if not self.verdicts[name].problem]

    def _check_round(self, measure: Measure, when: str, blind: dict[str, list[Any]] | None = None) -> None:
        """The reference runs last, so that its result is nowhere to be found. The order of the others rotates."""
        first = self._rounds % len(self.subjects) if self.subjects else 0
        actuals = {name: self.run(name, measure) for name in self.subjects[first:] + self.subjects[:first]}
        if not self.has_reference:
            return
        expected = self.run(self.reference, measure)
        if not self._first_fingerprint:
            self._first_fingerprint = expected.fingerprint()
            self._not_finite = _not_finite(expected)
        self._note_change(expected)
        judge = self._judge(expected)
        for name in self._open_subjects():
            self._record(judge, name, actuals[name], when)
            if (
                blind
                and _ignores_inputs(blind[name], actuals[name])
                and not _ignores_inputs(blind[self.reference], expected)
            ):
                self.verdicts[name].problem = self.verdicts[name].problem or "its result does not depend on its inputs"

    def _check_variation(self, distribution: Distribution, stage: str) -> None:
        self._rounds += 1
        try:
            rebuilt = self.rebuild(draws.Redraw(self._rounds, distribution), stage)
        except Exception:  # the build does not accept them
            return
        self.state.refresh(rebuilt, distribution.of_normal)
        del rebuilt
        expected = self.run_optional(stage, _call)
        if not expected or any(
            count > 2 * self._not_finite.get(key, 0) for key, count in _not_finite(expected).items()
        ):
            return
        self._note_change(expected)
        judge = self._judge(expected, _VARIATION_SLACK)
        for name in self._open_subjects():
            error = self.verdicts[name].error
            self._record(judge, name, self.run(name), f"on {distribution.words} inputs, ")
            if not self.verdicts[name].problem:
                self.verdicts[name].error = error

    def _note_change(self, expected: Outcome) -> None:
        self._has_result_changed = self._has_result_changed or expected.fingerprint() != self._first_fingerprint

    def _judge(self, expected: Outcome, slack: float = 1) -> Judge:
        def rerun(seed: int, mode: OpMode | None) -> Outcome | None:
            def under_mode(name: str, call: Callable[[], Any]) -> Any:
                with mode.active() if mode else nullcontext():
                    return call()

            return self.run_optional(_NOISE_STAGE, under_mode, seed)

        return Judge(self.workload, self.state, self.precision, expected, rerun, slack)

    def _record(self, judge: Judge, name: str, actual: Outcome, when: str) -> None:
        verdict = self.verdicts[name]
        if verdict.unchecked:
            return
        self.announce(name)
        try:
            verdict.error = max(verdict.error or 0.0, judge.error_of(name, actual))
        except Uncheckable as reason:
            verdict.unchecked = str(reason)
        except Wrong as wrong:
            problem, *error = wrong.args
            prepared = [
                path for path in self.state.private(name) if path in self.state.poisoned - actual.updated.keys()
            ]
            verdict.problem = (
                f"it uses `{name_of(prepared[0])}`, a result from before the call" if prepared else when + problem
            )
            verdict.error = next(iter(error), None)


def _ignores_inputs(on_other_inputs: list[Any], outcome: Outcome) -> bool:
    return on_other_inputs == outcome.fingerprint(only_returned=True)


def _not_finite(outcome: Outcome) -> dict[Any, int]:
    floats = {key: value for key, value in outcome.values().items() if value.is_floating_point()}
    return {
        key: value.numel() - int((value if value.itemsize > 1 else value.half()).isfinite().count_nonzero())
        for key, value in floats.items()
    }


def _written_bytes(outcome: Outcome, state: State) -> int:
    """Returns the size of the results. Of a tensor that is updated in place, only the changed elements count."""
    size = 0
    for (kind, key), value in outcome.values().items():
        if kind == "updated":
            changed = tensors.bits(value) != tensors.bits(state.initial[key])
            size += int(changed.count_nonzero()) * value.nbytes // changed.numel()
        elif key not in outcome.returned_in_place:
            size += value.nbytes
    return size
