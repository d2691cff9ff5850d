"""Reads budget files for `kperf check`, which give a label's maximum time or minimum SOL."""

from pathlib import Path

from kperf.errors import InputError
from kperf.parsing import toml_schema
from kperf.parsing.toml_schema import Positive, Schema, Text


class Budget(Schema):
    label: Text
    regime: Text | None = None
    shape: Text | None = None
    max_time_us: Positive | None = None
    min_sol_pct: Positive | None = None


class _File(Schema):
    budget: list[Budget] = []


def read_budgets(path: Path) -> list[Budget]:
    document = toml_schema.load(path, _File)
    if not (budgets := document.content.budget):
        problem = "holds no budgets; each is [[budget]] with a label, and max_time_us or min_sol_pct"
        raise InputError.at(path, None, problem)
    if empty := [index for index, budget in enumerate(budgets) if not (budget.max_time_us or budget.min_sol_pct)]:
        raise document.faults([(("budget", index), "a budget needs max_time_us or min_sol_pct") for index in empty])
    return budgets
