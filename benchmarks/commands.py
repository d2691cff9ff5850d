"""Seconds that each command takes on a year of nights, a whole llama.cpp capture and a trace with Python stacks."""

import re
import statistics
import subprocess
import tempfile
import time

import workloads
from harness import KPERF

ROUNDS = 5
ENOUGH_S = 15  # no further round once a command has taken this long in all
BAD_INPUT = 2  # the exit code of a command that does not apply to this database
COMMANDS = [
    "advise",
    "what-if --finding 1",
    "steps",
    "timeline -o {scratch}/step.json",
    "table",
    "top",
    "explain {id}",
    "sites {run}",
    "impls",
    "compare --base {earlier} --new {run}",
    "history {label}",
    "check",
    "experiment list",
    "jobs",
    "publish {scratch}/site",
    "report -o {scratch}/report.html",
    "sql {query}",
    "export {run} -o {scratch}/run.toml",
    "runs",
    "refresh",
    "verify",
    "copy {scratch}/copy.db",
]
QUERY = "SELECT run, count(*), avg(sol_pct) FROM kernels GROUP BY run"


def seconds(database, *arguments):
    """None if the command does not apply."""
    began = time.perf_counter()
    result = subprocess.run([*KPERF, *arguments, "--db", database], capture_output=True, check=False)
    return None if result.returncode == BAD_INPUT else time.perf_counter() - began


def median(measure):
    times = []
    while len(times) < ROUNDS and sum(times) < ENOUGH_S:
        times.append(measure())
        if times[-1] is None:
            return None
    return statistics.median(times)


def time_command(command, workload, fields):
    with tempfile.TemporaryDirectory() as scratch:
        return seconds(workload.database, *(word.format(scratch=scratch, **fields) for word in command.split()))


def time_ingest(workload):
    """One more run. A trace gets a new database, since kperf would not read a file that it already has."""
    with tempfile.TemporaryDirectory() as scratch:
        if workload.files[0].is_file():
            return seconds(f"{scratch}/new.db", "ingest", *workload.files)
    taken = seconds(workload.database, "ingest", *workload.files, "--run", "one-more")
    seconds(workload.database, "rm", "one-more")
    return taken


def fields_of(workload):
    earlier = workload.first_row("SELECT run FROM runs ORDER BY run_id")["run"]
    return workload.longest_row() | {"earlier": earlier, "query": QUERY}


def main():
    args = workloads.parser(__doc__).parse_args()
    named = workloads.build(args)
    fields = [(workload, fields_of(workload)) for workload in named.values()]
    workloads.print_row("Command", list(named))
    if re.search(args.only, "ingest"):
        workloads.print_row("`ingest`", [median(lambda w=workload: time_ingest(w)) for workload in named.values()])
    for command in filter(re.compile(args.only).search, COMMANDS):
        cells = [median(lambda c=command, pair=pair: time_command(c, *pair)) for pair in fields]
        workloads.print_row(f"`{command.split()[0]}`", cells)


if __name__ == "__main__":
    main()
