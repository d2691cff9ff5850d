"""Chooses the commands that are worth running after `kperf bench`."""

from collections.abc import Sequence

import pandas as pd

from kperf.compare.attempts import CORRECT, Attempt
from kperf.gpu.bench.problems.catalog import REFERENCE, Catalog
from kperf.queries.frames import Record, records
from kperf.runner.bench.bench_sweeps import BenchOptions
from kperf.runner.bench.verdicts import Challenge

_MORE_PROCESSES = 2  # times as many as did not decide a verdict


def after(
    options: BenchOptions,
    catalog: Catalog,
    workloads: pd.DataFrame,
    attempts: Sequence[Attempt],
    challenges: Sequence[Challenge],
) -> list[list[str]]:
    commands = []
    if undecided := next((pair for pair in challenges if pair.is_open), None):
        command = _bench(options, catalog, undecided.attempt.label, undecided.attempt.solution)
        selections = [word for words in options.select for word in ("-k", words)]
        commands.append([*command, *selections, "--repeat", str(_MORE_PROCESSES * len(undecided.sweeps))])
    not_correct = {(attempt.label, attempt.solution) for attempt in attempts if attempt.outcome != CORRECT}
    rated = [
        row
        for row in records(workloads)
        if row["sol_pct"] and row["correct"] and (row["op"], row["subject"]) not in not_correct
    ]
    below = [row for row in rated if row["sol_band"] == "below" and not options.counters]
    if furthest := max(below, key=lambda row: row["time_us"] - row["floor_us"], default=None):
        command = _bench(options, catalog, furthest["op"], furthest["subject"])
        commands.append([*command, *_selection(furthest, catalog), "--counters"])
    if len({attempt.label for attempt in attempts}) == 1:
        commands.append(["kperf", "history", attempts[0].label])
    if rated:
        commands.append(["kperf", "explain", str(min(rated, key=lambda row: row["sol_pct"])["id"])])
    return commands


def _bench(options: BenchOptions, catalog: Catalog, label: str, subject: str) -> list[str]:
    problem = next((problem for problem in catalog.problems if problem.name == label), None)
    command = ["kperf", "bench", problem.path if problem else options.file]
    if problem and subject != REFERENCE:
        command += ["--solution", problem.solutions[subject]]
    return [*command, *(["--warm"] if options.warm else []), "--format", "summary"]


def _selection(row: Record, catalog: Catalog) -> list[str]:
    if catalog.problems:
        return ["-k", row["workload"]] if "=" in row["workload"] else []
    return ["-k", " ".join(filter(None, (row["op"], row["workload"], row["dtype"])))]
