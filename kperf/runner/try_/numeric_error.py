"""How far an arm's outputs and gradients are from those of the program as it is written."""

from typing import Any

import numpy as np

Facts = dict[str, Any]


def is_finite(facts: Facts) -> bool:
    """Gradients are left out: a loss scaler expects some to overflow."""
    samples = (values for name in ("outputs", "weights") for _, values in facts["numerics"].get(name, ()))
    return all(np.isfinite(values).all() for values in samples)


def change(name: str, before: Facts, after: Facts) -> float | None:
    """The norm of the difference over that of the values, with each sample standing for its whole tensor."""
    old, new = (facts["numerics"].get(name) or [] for facts in (before, after))
    if not old or [size for size, _ in old] != [size for size, _ in new]:
        return None
    off = whole = 0.0
    for (size, theirs), (_, ours) in zip(old, new, strict=True):
        a, b = (np.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in (theirs, ours))
        off, whole = off + size * np.mean((a - b) ** 2), whole + size * np.mean(a**2)
    return float(np.sqrt(off / whole)) if whole else None


def doubt(before: Facts, after: Facts) -> str | None:
    """Why the two may differ through no fault of the change."""
    if change("inputs", before, after):
        return "its first batches are others"
    return "the model draws random numbers" if before["numerics"].get("is_random") else None
