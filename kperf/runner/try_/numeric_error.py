"""Measures how far an arm's outputs and gradients are from those of the unmodified program."""

from typing import Any

import numpy as np

Facts = dict[str, Any]


def is_finite(facts: Facts) -> bool:
    """Returns whether the outputs and weights are finite.

    Gradients are skipped, as a loss scaler lets some overflow.
    """
    samples = (values for name in ("outputs", "weights") for _, values in facts["numerics"].get(name, ()))
    return all(np.isfinite(values).all() for values in samples)


def relative_error(name: str, before: Facts, after: Facts) -> float | None:
    """Returns the norm of the difference divided by the norm of the values. A sample stands for its whole tensor."""
    old_tensors = before["numerics"].get(name) or []
    new_tensors = after["numerics"].get(name) or []
    if not old_tensors or [size for size, _ in old_tensors] != [size for size, _ in new_tensors]:
        return None
    squared_error = 0.0
    squared_norm = 0.0
    for (size, old_sample), (_, new_sample) in zip(old_tensors, new_tensors, strict=True):
        old = np.nan_to_num(old_sample, nan=0, posinf=0, neginf=0)
        new = np.nan_to_num(new_sample, nan=0, posinf=0, neginf=0)
        squared_error += size * np.mean((old - new) ** 2)
        squared_norm += size * np.mean(old**2)
    return float(np.sqrt(squared_error / squared_norm)) if squared_norm else None


def other_explanation(before: Facts, after: Facts) -> str | None:
    """Returns a reason other than the remedy why the two runs may differ."""
    if relative_error("inputs", before, after):
        return "the first batches are different"
    return "the model draws random numbers" if before["numerics"].get("is_random") else None
