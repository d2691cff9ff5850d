"""Checks whether the GPU has the extra memory that a remedy needs."""

from typing import Any

from kperf.advice.step import AnalysedStep
from kperf.roofline import identity

_USABLE_SHARE = 0.9  # of the GPU's memory; fragmentation and the CUDA context take the rest
_ASSUMED_PEAK_SHARE = 0.3  # of the GPU's memory, for a trace that does not record the step's peak


def _capacity_bytes(step: AnalysedStep) -> float | None:
    return identity.memory_bytes(step.profile) if step.profile else None


def share_that_fits(step: AnalysedStep, more_bytes: float) -> float:
    capacity_bytes = _capacity_bytes(step)
    if not capacity_bytes or more_bytes <= 0:
        return 1
    peak_bytes = step.peak_memory_bytes or _ASSUMED_PEAK_SHARE * capacity_bytes
    free_bytes = _USABLE_SHARE * capacity_bytes - peak_bytes
    return min(max(free_bytes / more_bytes, 0), 1)


def figures(step: AnalysedStep, more_bytes: float) -> dict[str, Any]:
    """Returns the figures for the macro `memory` of data/remedies.toml."""
    return {
        "more_bytes": more_bytes,
        "peak_bytes": step.peak_memory_bytes,
        "memory_bytes": _capacity_bytes(step),
        "fitting": share_that_fits(step, more_bytes),
    }
