"""Commands that run code and time it: bench and ab."""

import os
import shlex
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    emit,
    emit_summary,
    note,
    open_store,
    repeat_names,
    summary_options,
    traces_option,
    wants_summary,
)
from kperf.cli.ingest import options_of, read_options, request_of
from kperf.errors import KperfError
from kperf.redaction import redact

if TYPE_CHECKING:
    from kperf.db.store import Store
    from kperf.runner.bench.bench_sweeps import Sweep

_SECONDS = click.FloatRange(0, 1e7, min_open=True)
_EXIT_INTERRUPTED = 130


@click.command()
@click.argument("file")
@click.option(
    "-k",
    "select",
    metavar="WORDS",
    multiple=True,
    help="Run only the workloads that match these words, such as 'norm N=4096'.",
)
@click.option("--compile", is_flag=True, help="Also time torch.compile of the reference.")
@click.option("--warm", is_flag=True, help="Do not flush the L2 cache before each call.")
@click.option(
    "--repeat", type=click.IntRange(1), default=1, help="Number of fresh processes, stored as RUN-1, RUN-2, …"
)
@click.option(
    "--timeout",
    "timeout_s",
    type=_SECONDS,
    default=120,
    show_default=True,
    help="Time limit for one call, including compilation, in seconds.",
)
@click.option("--run", help="The run's name.  [default: the file's stem]")
@click.option("--hardware", help="The hardware profile.  [default: detected from the GPU]")
@click.option("--commit", help="The commit that is measured.  [default: HEAD]")
@click.option("--tag", "tags", multiple=True, help="A tag for the run; may be repeated.")
@click.option(
    "--ops",
    type=click.Path(path_type=Path),
    envvar="KPERF_OPS",
    help="A file of extra op formulas.  [default: $KPERF_OPS]",
)
@traces_option
@summary_options
def bench(repeat: int, traces_dir: Path | None, **arguments: Any) -> None:
    """Check and time FILE's @kperf.benchmark functions.

    Each implementation is checked for correctness and timed, and the results are stored. Exits with 1 if a result is
    wrong or an implementation fails. After Ctrl-C, the finished workloads are still stored.
    """
    from kperf import vcs
    from kperf.runner.bench import bench_sweeps as runner
    from kperf.runner.rounds import OUT
    from kperf.workflows import folders

    plan = runner.BenchOptions(**{name: arguments.pop(name) for name in runner.BenchOptions._fields})
    runner.check(plan)
    name = redact(arguments["run"] or Path(plan.file).stem)
    store = open_store()
    if out_dir := os.environ.get(OUT):  # this is an arm of `kperf ab`, which reads the result files itself
        sweep = runner.Sweep(plan)
        runner.run(sweep, Path(out_dir) / "bench.log", lambda sweep: None)
        runner.write(sweep, Path(out_dir) / folders.file_name(name))
        note(*sweep.problems())
        click.get_current_context().exit(0 if sweep.rows else 1)

    prepared = ThreadPoolExecutor(1).submit(_prepare, store, arguments)  # while the benchmark process imports PyTorch
    arguments["commit"] = arguments["commit"] or vcs.head()
    folder = folders.new_folder(store, name, traces_dir)
    sweeps = []
    run_ids = []
    for run in repeat_names(name, repeat):
        stem = folder / folders.file_name(run)
        sweep = runner.Sweep(plan)
        sweeps.append(sweep)
        try:
            _run_with_progress(sweep, run, stem.with_name(f"{stem.name}.log"), prepared)
        finally:
            paths = runner.write(sweep, stem)
            for subject, path in paths.items():
                run_name = run if len(paths) == 1 else f"{run}.{subject}"
                run_ids.append(_ingest_results(path, arguments | {"run": run_name}))
            if not paths:
                note(*(f"error: {problem}" for problem in sweep.problems()))
    _show(run_ids, sweeps)
    click.get_current_context().exit(1 if any(sweep.problems() for sweep in sweeps) else 0)


def _prepare(store: "Store", arguments: dict[str, Any]) -> None:
    """Checks the options and prepares the database, so that a mistake is reported before a long sweep."""
    from kperf.workflows.ingest import prepare

    prepare(store, request_of(arguments))


def _show(runs: list[int], sweeps: list["Sweep"]) -> None:
    from kperf.present import implementations as present
    from kperf.present import result_summaries
    from kperf.queries import implementations

    with open_store().reading() as connection:
        workloads = implementations.of_runs(connection, runs)
    if wants_summary():
        problems = [problem for sweep in sweeps for problem in sweep.problems()]
        warnings = [warning for sweep in sweeps for warning in sweep.warnings()]
        is_checked = not any(row["unchecked"] for sweep in sweeps for row in sweep.rows)
        emit_summary(result_summaries.bench(workloads, problems, warnings, is_checked))
    elif runs:
        emit(workloads, lambda: present.blocks(workloads, False))


def _run_with_progress(sweep: "Sweep", run: str, log: Path, prepared: "Future[None]") -> None:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    from kperf.runner.bench import bench_sweeps as runner

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(escape(run), total=None)

        def update_progress(current: "Sweep") -> None:
            prepared.result()  # raises if the options were bad
            bar.update(task, total=len(current.workloads or ()), completed=current.done)

        runner.run(sweep, log, update_progress)


def _ingest_results(path: Path, arguments: dict[str, Any]) -> int:
    """Stores a results file, and returns the id of its run."""
    from kperf.cli import summary
    from kperf.workflows import ingest

    stored = ingest.one(open_store(), path, request_of(arguments))
    note(*(f"warning: {warning}" for warning in summary.warnings(stored)), summary.lines(stored)[0])
    return stored.run_id


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@click.option(
    "--arm",
    "arms",
    metavar="NAME=COMMAND",
    multiple=True,
    help="A variant to time, as a shell command. The first arm is the baseline.",
)
@click.option("--commits", nargs=2, metavar="A B", help="Run COMMAND at these two commits, each in a worktree.")
@click.option("--build", metavar="COMMAND", help="With --commits: run this once in each worktree.")
@click.option(
    "--rounds", type=click.IntRange(1, 1000), default=6, show_default=True, help="Number of processes per arm."
)
@click.option("--trace", is_flag=True, help="Trace each process with nsys, and compare its steps and kernels.")
@click.option("--timeout", "timeout_s", type=_SECONDS, help="Time limit for each process, in seconds.")
@click.option("--save", metavar="NAME", help="Save the result as an experiment.")
@click.option("--change", help="With --save: what was changed.")
@click.option("--decision", help="With --save: what was decided, such as kept or rejected.")
@traces_option
@read_options
@summary_options
def ab(save: str | None, change: str | None, decision: str | None, traces_dir: Path | None, **arguments: Any) -> None:
    """Run an A/B test of several commands or two commits.

    The arms run in rounds, in rotating order. An arm's times come from the files that it writes into the folder
    $KPERF_OUT, or from a benchmark file; otherwise its wall time is used. With --arm, COMMAND is appended to each
    arm's command. Exits with 1 if a process failed.

    \b
    kperf ab --arm old= --arm new=FUSED=1 -- python run.py
    kperf ab --commits main HEAD -- bench_norm.py
    """
    from kperf import vcs
    from kperf.present import changes, result_summaries
    from kperf.queries import experiments
    from kperf.runner import experiment
    from kperf.runner.ab import ab_arms as runner
    from kperf.workflows import decisions, folders, ingest, inputs, reading

    if (decision or change) and not save:
        raise click.UsageError("--decision and --change require --save NAME")
    arguments["commits"] = arguments["commits"] or ()
    plan = runner.AbOptions(**{name: arguments.pop(name) for name in runner.AbOptions._fields})
    store = open_store()
    options = options_of(arguments)
    inputs.check_options(options)
    if save:
        store.prepare()
        with store.reading() as connection:
            decisions.check_name(connection, save)
    folder = folders.new_folder(store, save or "ab", traces_dir)
    status = 0
    results: list[experiment.Result] = []
    with runner.arms_of(plan, folder, note) as arms:
        try:
            results.extend(runner.results(plan, arms, folder, options, note))
        except KeyboardInterrupt:
            status = _EXIT_INTERRUPTED
    change = change or f"{', '.join(arm.name for arm in arms[1:])} against {arms[0].name}"
    record = experiment.record(arms, results, change=change, decision=decision, measured_at=vcs.head())
    path = folder / "record.json"
    path.write_text(decisions.as_json(record), encoding="utf-8")
    if not record["screens"]:
        raise KperfError(f"no arm produced a timing; the logs are in {folder}")
    cells = experiments.cells_of(reading.read(path, options_of({})))
    if wants_summary():
        next_command = ["experiment", "show", save] if save else ["ingest", str(path)]
        emit_summary(result_summaries.ab(cells, record, ["kperf", *next_command]))
    else:
        emit(cells, lambda: changes.cells(cells))
    later_notes = [remark for remark in record.get("notes", ()) if remark not in experiment.notes_of(arms)]
    note(*(f"warning: {remark}" for remark in (*record.get("failures", ()), *later_notes)))
    if save:
        ingest.one(store, path, ingest.Request(run=save))
        note(f"Saved as experiment {save}.")
    else:
        note(f"To save it: kperf ingest {shlex.quote(str(path))} --run NAME")
    click.get_current_context().exit(status or int("failures" in record))


COMMANDS: list[click.Command] = [bench, ab]
