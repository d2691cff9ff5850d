"""What a kernel of a kind usually reaches on an architecture, by data/efficiencies.toml."""

import re
from functools import cache
from typing import Any

from kperf.parsing import files
from kperf.records import Estimate, families
from kperf.records.runs import Row

_FAR_BELOW = 0.6  # of the likely share


@cache
def _architectures() -> dict[str, Any]:
    return files.read_toml(files.DATA / "efficiencies.toml")


@cache
def share(kind: str, hardware: str | None) -> Estimate:
    """Of the speed of light. `hardware` is a profile's name."""
    architectures = _architectures()
    own = [
        architecture
        for architecture in architectures.values()
        if re.match(architecture["profiles"], hardware or "") and kind in architecture["kinds"]
    ]
    return Estimate(*(*own, architectures["hopper"])[0]["kinds"][kind])


def of_row(row: Row) -> Estimate | None:
    """None where the row has no whole floor, or is too short for its floor to matter."""
    if row.bound == "memory" and row.family != families.ATTENTION:
        return share("bandwidth", row.hardware)
    if row.bound not in ("memory", "compute"):
        return None
    kind = {"fp32": "fp32_product", "tf32": "tf32_gradient"}.get(row.peak_class or "", "product")
    if row.family == families.ATTENTION:
        kind = "attention_backward" if "backward" in (row.op or "") else "attention"
    return share("convolution" if row.family == families.CONVOLUTION else kind, row.hardware)


def is_far_below(row: Row, part: float = _FAR_BELOW) -> bool:
    usual = of_row(row)
    return usual is not None and (row.sol_pct or 0) < 100 * part * usual.likely
