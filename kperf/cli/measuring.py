"""Commands that take measurements of their own: bench and ab."""

import os
import shlex
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import emit, emit_summary, note, open_store, summary_options, traces_option, wants_summary
from kperf.cli.ingest import options_of, read_options, request_of
from kperf.errors import KperfError
from kperf.redaction import redact

if TYPE_CHECKING:
    from kperf.db.store import Store
    from kperf.runner.bench.bench_sweeps import Sweep

_SECONDS = click.FloatRange(0, 1e7, min_open=True)


@click.command()
@click.argument("file")
@click.option(
    "-k", "select", metavar="WORDS", multiple=True, help="Only workloads with these words, such as 'norm N=4096'."
)
@click.option("--compile", is_flag=True, help="Also time torch.compile of the reference.")
@click.option("--warm", is_flag=True, help="Do not flush the L2 cache before each call.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Fresh processes, each a run: RUN-1, RUN-2, …")
@click.option(
    "--timeout",
    "timeout_s",
    type=_SECONDS,
    default=120,
    show_default=True,
    help="Seconds for one call, with its compilation.",
)
@click.option("--run", help="The run's name.  [default: the file's stem]")
@click.option("--hardware", help="The hardware profile.  [default: that of the GPU]")
@click.option("--commit", help="The commit that is measured.  [default: HEAD]")
@click.option("--tag", "tags", multiple=True, help="A tag for the run; may be repeated.")
@click.option(
    "--ops", type=click.Path(path_type=Path), envvar="KPERF_OPS", help="More op formulas.  [default: $KPERF_OPS]"
)
@traces_option
@summary_options
def bench(repeat: int, parent: Path | None, **given: Any) -> None:
    """Check and time the implementations of FILE's @kperf.benchmark functions, and store the results.

    It exits with 1 if a result is wrong or an implementation fails. Ctrl-C keeps the workloads that are finished.
    """
    from kperf import vcs
    from kperf.runner.bench import bench_sweeps as runner
    from kperf.runner.rounds import OUT
    from kperf.workflows import folders

    runner.check(plan := runner.BenchOptions(*(given.pop(name) for name in runner.BenchOptions._fields)))
    name, store = redact(given["run"] or Path(plan.file).stem), open_store()
    if out := os.environ.get(OUT):  # an arm of `kperf ab`, which reads the files itself
        runner.run(sweep := runner.Sweep(plan), Path(out) / "bench.log", lambda sweep: None)
        runner.write(sweep, Path(out) / folders.file_name(name))
        note(*sweep.problems())
        click.get_current_context().exit(0 if sweep.rows else 1)
    prepared = ThreadPoolExecutor(1).submit(_prepare, store, given)  # while the other process loads PyTorch
    given["commit"], folder = given["commit"] or vcs.head(), folders.new_folder(store, name, parent)
    sweeps, runs = [], []
    for run in [f"{name}-{number}" for number in range(1, repeat + 1)] if repeat > 1 else [name]:
        stem, sweep = folder / folders.file_name(run), runner.Sweep(plan)
        sweeps.append(sweep)
        try:
            _with_progress(sweep, run, stem.with_name(f"{stem.name}.log"), prepared)
        finally:
            for subject, path in (paths := runner.write(sweep, stem)).items():
                runs += _stored(path, given | {"run": run if len(paths) == 1 else f"{run}.{subject}"})
            note(*(f"error: {each}" for each in ([] if paths else sweep.problems())))
    _show(runs, sweeps)
    click.get_current_context().exit(1 if any(sweep.problems() for sweep in sweeps) else 0)


def _prepare(store: "Store", given: dict[str, Any]) -> None:
    """A slip in the options should not cost a sweep."""
    from kperf.workflows.ingest import prepare

    prepare(store, request_of(given))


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


def _with_progress(sweep: "Sweep", run: str, log: Path, prepared: "Future[None]") -> None:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    from kperf.runner.bench import bench_sweeps as runner

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(escape(run), total=None)

        def show(own: "Sweep") -> None:
            prepared.result()
            bar.update(task, total=len(own.workloads or ()), completed=own.done)

        runner.run(sweep, log, show)


def _stored(path: Path, given: dict[str, Any]) -> list[int]:
    from kperf.cli import summary
    from kperf.workflows import ingest

    stored = ingest.one(open_store(), path, request_of(given))
    note(*(f"warning: {each}" for each in summary.warnings(stored)), summary.lines(stored)[0])
    return [stored.run_id]


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@click.option(
    "--arm",
    "arms",
    metavar="NAME=COMMAND",
    multiple=True,
    help="One way to run it, as a line for the shell. The first is the reference.",
)
@click.option("--commits", nargs=2, metavar="A B", help="Run COMMAND at these two commits, each in a worktree.")
@click.option("--build", metavar="COMMAND", help="With --commits: run this once in each worktree.")
@click.option("--rounds", type=click.IntRange(1, 1000), default=6, show_default=True, help="Processes for each arm.")
@click.option("--trace", is_flag=True, help="Trace each process with nsys, and judge its steps and kernels.")
@click.option("--timeout", "timeout_s", type=_SECONDS, help="Seconds after which a process counts as failed.")
@click.option("--save", metavar="NAME", help="Keep it as an experiment.")
@click.option("--change", help="With --save: what was changed.")
@click.option("--decision", help="With --save: what was decided, such as kept or rejected.")
@traces_option
@read_options
@summary_options
def ab(save: str | None, change: str | None, decision: str | None, parent: Path | None, **given: Any) -> None:
    """Run arms in rotated rounds, and say which is faster.

    An arm's times are those of the files that it writes into the folder $KPERF_OUT, or of a benchmark file;
    else its wall time. With --arm, COMMAND is added to each arm's line. It exits with 1 if a process failed.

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
        raise click.UsageError("--decision and --change go with --save NAME")
    given["commits"] = given["commits"] or ()
    plan, store = runner.AbOptions(*(given.pop(name) for name in runner.AbOptions._fields)), open_store()
    inputs.check_options(options := options_of(given))
    if save:
        store.prepare()
        with store.reading() as connection:
            decisions.check_name(connection, save)
    folder, status = folders.new_folder(store, save or "ab", parent), 0
    results: list[experiment.Result] = []
    with runner.arms_of(plan, folder, note) as arms:
        try:
            results.extend(runner.results(plan, arms, folder, options, note))
        except KeyboardInterrupt:
            status = 130
    change = change or f"{', '.join(arm.name for arm in arms[1:])} against {arms[0].name}"
    record = experiment.record(arms, results, change=change, decision=decision, measured_at=vcs.head())
    (path := folder / "record.json").write_text(decisions.as_json(record), encoding="utf-8")
    if not record["screens"]:
        raise KperfError(f"no arm gave a time; the logs are in {folder}")
    cells = experiments.cells_of(reading.read(path, options_of({})))
    if wants_summary():
        keep = ["experiment", "show", save] if save else ["ingest", str(path)]
        emit_summary(result_summaries.ab(cells, record, ["kperf", *keep]))
    else:
        emit(cells, lambda: changes.cells(cells))
    later_notes = [remark for remark in record.get("notes", ()) if remark not in experiment.notes_of(arms)]
    note(*(f"warning: {remark}" for remark in (*record.get("failures", ()), *later_notes)))
    if save:
        ingest.one(store, path, ingest.Request(run=save))
    note(f"Saved as experiment {save}." if save else f"To keep it: kperf ingest {shlex.quote(str(path))} --run NAME")
    click.get_current_context().exit(status or int("failures" in record))


COMMANDS: list[click.Command] = [bench, ab]
