"""Budget files for `kperf check`: a most time or a least speed of light per label."""

from pathlib import Path
from typing import Any, NamedTuple

from kperf import files
from kperf.errors import InputError, suggest


class Budget(NamedTuple):
    label: str
    regime: str | None = None
    shape: str | None = None
    max_time_us: float | None = None
    min_sol_pct: float | None = None


def read_budgets(path: Path) -> list[Budget]:
    entries = files.folded(files.read_toml(path)).get("budget")
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError.at(
            path, None, "holds no budgets; each is [[budget]] with a label, and max_time_us or min_sol_pct"
        )
    faults = [
        f"{path}: budget {number}: {fault}"
        for number, entry in enumerate(entries, 1)
        for fault in _faults(files.folded(entry))
    ]
    if faults:
        raise InputError("\n".join(faults))
    return [Budget(**files.folded(entry)) for entry in entries]


def _faults(entry: dict[str, Any]) -> list[str]:
    faults = []
    for key, value in entry.items():
        if key not in Budget._fields:
            faults.append(f"unknown key {key!r}{suggest(key, Budget._fields)}")
        elif key in ("label", "regime", "shape"):
            faults += [] if isinstance(value, str) else [f"{key} must be text in quotes"]
        elif not files.is_number(value) or value <= 0:
            faults.append(f"{key} must be a positive number, without quotes")
    if "label" not in entry or not entry.keys() & {"max_time_us", "min_sol_pct"}:
        faults.append("needs a label, and max_time_us or min_sol_pct")
    return faults
