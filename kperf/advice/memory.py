"""Whether the memory that a remedy costs is there."""

from typing import Any

from kperf.advice.step import AnalysedStep
from kperf.models import limit

_USABLE = 0.9  # of the GPU's memory; the allocator's fragments and the context take the rest
_UNKNOWN_PEAK = 0.3  # of the GPU's memory, which a step is taken to need if its trace does not say


def share_that_fits(step: AnalysedStep, more_bytes: float) -> float:
    if not (total := step.profile and limit.memory_bytes(step.profile)) or more_bytes <= 0:
        return 1
    free = _USABLE * total - (step.peak_memory_bytes or _UNKNOWN_PEAK * total)
    return min(max(free / more_bytes, 0), 1)


def figures(step: AnalysedStep, more_bytes: float) -> dict[str, Any]:
    """For the macro `memory` of data/remedies.toml."""
    total = step.profile and limit.memory_bytes(step.profile)
    return {
        "more_bytes": more_bytes,
        "peak_bytes": step.peak_memory_bytes,
        "memory_bytes": total,
        "fitting": share_that_fits(step, more_bytes),
    }
