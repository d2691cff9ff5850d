"""Loads the workloads that the user's options select."""

from pathlib import Path
from typing import Any

from kperf.errors import KperfError
from kperf.gpu.bench import declarations
from kperf.gpu.bench.workloads import Workload


def selected_workloads(plan: dict[str, Any]) -> list[Workload]:
    workloads = declarations.load(Path(plan["file"]).absolute())
    if not workloads:
        raise KperfError("it has no function with @kperf.benchmark(…)")
    selections = [text.split() for text in plan["select"] or [""]]
    return [workload for workload in workloads if any(_matches(workload, words) for words in selections)]


def _matches(workload: Workload, words: list[str]) -> bool:
    """Returns whether each word is part of the function's or the workload's name, a parameter value, or key=value."""
    names = f"{workload.described()['label']} {workload.name}"
    parameters = {text for key, value in workload.parameter_texts().items() for text in (value, f"{key}={value}")}
    return all(word in parameters or word in names for word in words)
