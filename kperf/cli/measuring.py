"""Commands that run code and time it: bench and ab."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    SECONDS,
    emit,
    emit_summary,
    note,
    open_store,
    summary_options,
    traces_option,
    wants_summary,
)
from kperf.cli.experiments import verdict_options
from kperf.cli.ingest import options_of, read_options, request_of

if TYPE_CHECKING:
    from kperf.runner.bench.bench_sweeps import Sweep
    from kperf.workflows.summary import Summary

_EXIT_INTERRUPTED = 130


@click.command()
@click.argument("file")
@click.option(
    "--solution",
    "solutions",
    metavar="PATH",
    multiple=True,
    help="A solution of the problem, or a folder of solutions named after their problems; may be repeated.",
)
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
    type=SECONDS,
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
    from kperf.present import implementations, result_summaries
    from kperf.runner.bench import workflow
    from kperf.runner.bench.bench_sweeps import BenchOptions
    from kperf.runner.rounds import OUT

    options = BenchOptions(**{name: arguments.pop(name) for name in BenchOptions._fields})
    if out_dir := os.environ.get(OUT):  # this is an arm of `kperf ab`, which reads the result files itself
        sweep = workflow.write_results(options, arguments["run"], Path(out_dir))
        note(*sweep.problems())
        click.get_current_context().exit(0 if sweep.rows else 1)
    progress = _BenchProgress()
    result = workflow.bench(
        open_store(),
        options,
        request_of(arguments),
        repeat=repeat,
        traces_dir=traces_dir,
        on_progress=progress.update,
        on_stored=progress.finish,
    )
    if wants_summary():
        emit_summary(result_summaries.bench(*result))
    elif not result.workloads.empty:
        emit(result.workloads, lambda: implementations.blocks(result.workloads, False))
    click.get_current_context().exit(1 if result.problems else 0)


class _BenchProgress:
    """Shows a bar while a run's workloads are timed, and then what was stored."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        self._bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
        self._task = self._bar.add_task("", total=None)

    def update(self, run: str, sweep: "Sweep") -> None:
        from rich.markup import escape

        self._bar.start()
        self._bar.update(self._task, description=escape(run), total=len(sweep.workloads or ()), completed=sweep.done)

    def finish(self, sweep: "Sweep", runs: list["Summary"]) -> None:
        from kperf.cli import summary

        self._bar.stop()
        self._bar.reset(self._task)
        for run in runs:
            note(*(f"warning: {warning}" for warning in summary.warnings(run)), summary.lines(run)[0])
        if not runs:
            note(*(f"error: {problem}" for problem in sweep.problems()))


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
@click.option("--timeout", "timeout_s", type=SECONDS, help="Time limit for each process, in seconds.")
@click.option("--save", metavar="NAME", help="Save the result as an experiment.")
@click.option("--change", help="With --save: what was changed.")
@click.option("--decision", help="With --save: what was decided, such as kept or rejected.")
@verdict_options
@traces_option
@read_options
@summary_options
def ab(
    save: str | None,
    change: str | None,
    decision: str | None,
    min_change_pct: float,
    reference: str | None,
    traces_dir: Path | None,
    **arguments: Any,
) -> None:
    """Run an A/B test of several commands or two commits.

    The arms run in rounds, in rotating order. An arm's times come from the files that it writes into the folder
    $KPERF_OUT, or from a benchmark file; otherwise its wall time is used. With --arm, COMMAND is appended to each
    arm's command. Exits with 1 if a process failed.

    \b
    kperf ab --arm old= --arm new=FUSED=1 -- python run.py
    kperf ab --commits main HEAD -- bench_norm.py
    """
    from kperf.present import experiments, result_summaries
    from kperf.runner.ab import workflow
    from kperf.runner.ab.ab_arms import AbOptions

    arguments["commits"] = arguments["commits"] or ()
    result = workflow.ab(
        open_store(),
        AbOptions(**{name: arguments.pop(name) for name in AbOptions._fields}),
        options_of(arguments),
        save=save,
        change=change,
        decision=decision,
        min_change_pct=min_change_pct,
        reference=reference,
        traces_dir=traces_dir,
        notify=note,
    )
    if wants_summary():
        next_command = ["experiment", "show", save] if save else ["ingest", str(result.path)]
        emit_summary(result_summaries.ab(result.results, result.record, ["kperf", *next_command]))
    else:
        emit(result.results.cells, lambda: experiments.ab(result.results))
    note(*(f"warning: {warning}" for warning in result.warnings))
    if save:
        note(f"Saved as experiment {save}.")
    else:
        note(f"To save it: kperf ingest {shlex.quote(str(result.path))} --run NAME")
    click.get_current_context().exit(_EXIT_INTERRUPTED if result.is_interrupted else int("failures" in result.record))


COMMANDS: list[click.Command] = [bench, ab]
