"""Loads the workloads that the user's options select."""

import sys
from pathlib import Path
from typing import Any

from kperf.errors import KperfError
from kperf.gpu.bench import declarations
from kperf.gpu.bench.problems import definition_workloads
from kperf.gpu.bench.problems.catalog import Problem
from kperf.gpu.bench.problems.kernelbench import KernelBenchWorkload
from kperf.gpu.bench.problems.loaded import UnreadableProblem
from kperf.gpu.bench.workloads import Workload


def selected_workloads(plan: dict[str, Any]) -> list[Workload]:
    if plan.get("problems"):
        sys.argv = [""]  # a solution that parses its arguments must not see kperf's
        workloads = [workload for problem in plan["problems"] for workload in _of_problem(Problem(**problem))]
    else:
        workloads = declarations.load(Path(plan["file"]).absolute())
    if not workloads:
        raise KperfError("it has no function with @kperf.benchmark(…), and no Model with get_inputs")
    selections = [text.split() for text in plan["select"] or [""]]
    return [workload for workload in workloads if any(_matches(workload, words) for words in selections)]


def _of_problem(problem: Problem) -> list[Workload]:
    if problem.error:
        return [UnreadableProblem(problem)]
    return definition_workloads.workloads(problem) if problem.is_definition else [KernelBenchWorkload(problem)]


def _matches(workload: Workload, words: list[str]) -> bool:
    """Returns whether each word is part of the function's or the workload's name, a parameter value, or key=value."""
    names = f"{workload.described()['label']} {workload.name}"
    parameters = {text for key, value in workload.parameter_texts().items() for text in (value, f"{key}={value}")}
    if workload.is_problem:  # batch_size=1 must not select batch_size=16
        names = workload.described()["label"]
        parameters |= set(workload.name.split())
    return all(word in parameters or word in names for word in words)
