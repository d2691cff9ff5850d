"""Judges the outcomes of one round against the reference's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kperf.gpu.bench.checking import errors, noise
from kperf.gpu.bench.checking.errors import Allowance, Error
from kperf.gpu.bench.checking.outcomes import Outcome
from kperf.gpu.bench.checking.pairing import Pair, Pairing, Wrong
from kperf.gpu.bench.checking.state import State
from kperf.gpu.bench.checking.tensors import Tensor
from kperf.gpu.bench.dispatch import OpMode
from kperf.gpu.bench.workloads import Workload

# Runs the reference again, with a seed and under a mode. It returns None if that fails.
Rerun = Callable[[int, OpMode | None], Outcome | None]

_NOISE_SHARE = 1 / 8  # of the tolerance, which for 16 bits is about one unit in the last place
_NOISE_PAIRS = 2
_NOISE_PAIRS_IF_SMALL = 8  # a small result has no neighbors over which to average
_SMALL_ELEMENTS = 32
_UNEXPLAINED_FLIPS_SHARE = 0.25  # of the integers that round differently; a few runs with noise do not find all


class Uncheckable(Exception):
    """Its text says why a difference from the reference may not be an error."""


@dataclass
class Precision:
    """What is known of a workload's precision. It is kept from round to round."""

    of_inputs: float  # the tolerance of the lowest precision among the inputs, above 8 bits
    of_gemms: float = 0.0  # that of the reference's own GEMMs, which may use TF32 or autocast


class Judge:
    def __init__(
        self, workload: Workload, state: State, precision: Precision, expected: Outcome, rerun: Rerun, slack: float
    ) -> None:
        self.workload = workload
        self.state = state
        self.precision = precision
        self.expected = expected
        self.values = expected.values()
        self.rerun = rerun
        self.slack = slack  # multiplies the tolerance
        self._deviations: dict[float, dict[Any, Tensor]] = {}

    def error_of(self, name: str, actual: Outcome) -> float:
        """Returns the largest error, or raises `Wrong` or `Uncheckable`."""
        pairing = Pairing(self.state, name, actual, self.expected, self.workload.is_problem)
        if self.workload.check:
            _run_own_check(self.workload.check, actual.structure, self.expected.structure)
        pairs = [*pairing.effects(), *(() if self.workload.check else pairing.returned())]
        pairs.sort(key=lambda pair: pair.key[0] != "returned")
        return max(map(self._error_of_pair, pairs), default=0.0)

    def allowance(self, actual: Tensor, expected: Tensor) -> Allowance:
        workload = self.workload
        if workload.tolerance is not None and not workload.is_problem:
            return Allowance(self.slack * workload.tolerance)
        if not errors.tolerance_of(expected.dtype):
            return Allowance(0)
        tolerances = (errors.tolerance_of(actual.dtype), errors.tolerance_of(expected.dtype), workload.tolerance or 0)
        tolerance = max(*tolerances, self.precision.of_inputs, self.precision.of_gemms)
        return Allowance(self.slack * tolerance, workload.absolute_tolerance, workload.matched_share)

    def _error_of_pair(self, pair: Pair) -> float:
        expected = self.values[pair.key]
        measured = [(self._measured(actual, expected), actual) for actual in pair.candidates]
        error, actual = min(measured, key=lambda item: item[0].size)
        if error.size <= self.allowance(actual, expected).tolerance:
            return error.size
        if (explained := self._error_beyond_rounding(pair.key, actual)) is not None:
            return explained
        if self._is_random(pair.key):
            raise Uncheckable("the reference's result is random; give the benchmark its own check=")
        raise Wrong(_described(pair.what, actual, expected, error, self.allowance(actual, expected)), error.size)

    def _measured(self, actual: Tensor, expected: Tensor, magnitudes: Tensor | None = None) -> Error:
        return errors.measure(actual, expected, self.allowance(actual, expected), magnitudes)

    def _error_beyond_rounding(self, key: Any, actual: Tensor) -> float | None:
        """Returns the error if the reference's own sensitivity to rounding explains it, and otherwise None."""
        expected = self.values[key]
        selections = self._selections
        if not errors.tolerance_of(expected.dtype):
            return 0.0 if self._are_integers_explained(key, actual.to(expected.device), selections) else None
        tolerance = self.allowance(actual, expected).tolerance
        error = self._measured(actual, expected)  # the tolerance may now be that of the reference's GEMMs
        amount = _NOISE_SHARE * tolerance / self.slack
        if error.size > tolerance and (deviation := self._deviation(key, amount)) is not None:
            factor = errors.OVERALL_WEIGHT if expected.numel() < _SMALL_ELEMENTS else 1
            error = self._measured(actual, expected, deviation * (factor / (2 * amount)))
        return error.size if error.size <= tolerance else None

    def _are_integers_explained(self, key: Any, actual: Tensor, selections: list[noise.Selection]) -> bool:
        expected = self.values[key]
        amount = _NOISE_SHARE * max(self.precision.of_inputs, self.precision.of_gemms)
        if (are_ties := noise.are_ties(actual, expected, selections, 2 * amount)) is not None:
            return are_ties
        if (deviation := self._deviation(key, amount)) is None:
            return False
        differences = errors.distance(actual, expected)
        if differences.max() <= 1:  # rounded values, as in quantization
            return bool((differences > deviation).sum() <= _UNEXPLAINED_FLIPS_SHARE * differences.sum())
        return bool((differences <= deviation).all())

    @functools.cached_property
    def _selections(self) -> list[noise.Selection]:
        observer = noise.Observer()
        self.rerun(0, observer)
        self.precision.of_gemms = min(observer.tolerance, errors.tolerance_of(torch.bfloat16))
        return observer.selections

    def _deviation(self, key: Any, amount: float) -> Tensor | None:
        """Returns the most that noise of this amount moves each element."""
        if amount and amount not in self._deviations:
            deviations = self._deviations[amount] = {}
            is_small = any(value.numel() < _SMALL_ELEMENTS for value in self.values.values())
            for seed in range(_NOISE_PAIRS_IF_SMALL if is_small else _NOISE_PAIRS):
                for sign in (1, -1):
                    self._add_deviations(deviations, self.rerun(0, noise.Noise(sign * amount, seed)))
        return self._deviations.get(amount, {}).get(key)

    def _add_deviations(self, deviations: dict[Any, Tensor], noisy: Outcome | None) -> None:
        for key, value in noisy.values().items() if noisy else ():
            if key in self.values and value.shape == self.values[key].shape:
                deviation = (errors.widened(value) - errors.widened(self.values[key])).abs().nan_to_num_(0, 0)
                deviations[key] = torch.maximum(deviations.get(key, deviation), deviation, out=deviation)

    def _is_random(self, key: Any) -> bool:
        reseeded = self.rerun(1, None)
        if not reseeded or (other := reseeded.values().get(key)) is None:
            return False
        expected = self.values[key]
        return other.shape != expected.shape or self.differs(other, expected)

    def differs(self, actual: Tensor, expected: Tensor) -> bool:
        return self._measured(actual, expected).size > self.allowance(actual, expected).tolerance


def _run_own_check(check: Callable[[Any, Any], Any], actual: Any, expected: Any) -> None:
    try:
        answer = check(actual, expected)
    except AssertionError as error:
        reason = " ".join(str(error).split())
        raise Wrong(f"the benchmark's check fails{': ' if reason else ''}{reason}") from None
    if answer is not None and not bool(torch.as_tensor(answer).all()):
        raise Wrong("the benchmark's check fails")


def _described(what: str, actual: Tensor, expected: Tensor, error: Error, allowance: Allowance) -> str:
    index = [int(part) for part in torch.unravel_index(torch.tensor(error.position), expected.shape or (1,))]
    got, wanted = (errors.widened(tensor.flatten()[error.position]).item() for tensor in (actual, expected))
    example = f"{got:.6g} for {wanted:.6g}" + (f" at {index}" if expected.numel() > 1 else "")
    if expected.numel() > 1 and error.elements_off:
        example = f"in {error.elements_off:,} of {expected.numel():,} elements, such as {example}"
    elif expected.numel() > 1:
        example = f"overall, with {example}"
    if got != got and wanted == wanted:
        return f"{what} has NaNs or is not written ({example})"
    if not allowance.tolerance:
        return f"{what} differs ({example})"
    return f"{what} is off by {error.size:.2g} ({example}), but the tolerance is {allowance.tolerance:.2g}"
