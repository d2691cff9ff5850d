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
    is_human_readable,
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
@click.option("--counters", is_flag=True, help="Run ncu on the subject's main kernel, and say why it is slow.")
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
    help="Time limit for one call, including compilation, in seconds. A solution's C++ or CUDA build gets 900.",
)
@click.option("--run", help="The run's name.  [default: the file's stem, or PROBLEM-attempt-N]")
@click.option("--hardware", help="The hardware profile.  [default: detected from the GPU]")
@click.option("--commit", help="The commit that is measured.  [default: HEAD, or none for a solution]")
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
    """Check and time benchmarks, or solutions of a problem.

    FILE has @kperf.benchmark functions, or is a KernelBench problem, a definition.json, or a folder of problems. Each
    implementation is checked for correctness and timed, and the results are stored. Exits with 1 if a result is wrong
    or an implementation fails. After Ctrl-C, the finished workloads are still stored.
    """
    from kperf.runner.bench import workflow
    from kperf.runner.bench.bench_sweeps import BenchOptions
    from kperf.runner.rounds import OUT

    given = {name: arguments.pop(name) for name in BenchOptions._fields if name != "ops"}
    options = BenchOptions(**given, ops=arguments["ops"] and str(arguments["ops"]))
    if out_dir := os.environ.get(OUT):  # this is an arm of `kperf ab`, which reads the result files itself
        sweep = workflow.write_results(options, arguments["run"], Path(out_dir))
        note(*sweep.problems())
        click.get_current_context().exit(0 if sweep.rows else 1)
    progress = _BenchProgress()
    result = workflow.bench(
        lambda: (open_store(), request_of(arguments)),
        options,
        repeat=repeat,
        traces_dir=traces_dir,
        on_progress=progress.update,
        on_stored=progress.finish,
    )
    from kperf.present import bench as bench_page  # only now, so that the process starts before pandas is imported

    if wants_summary():
        emit_summary(bench_page.summary(result))
    else:
        emit(result.workloads, lambda: bench_page.page(result))
        if not is_human_readable():
            note(*map(bench_page.attempt_sentence, result.attempts))
            note(*([bench_page.score_sentence(result.score)] if result.score else []))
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

    def finish(self, sweeps: list["Sweep"], runs: list["Summary"]) -> None:
        from kperf.cli import summary

        if self._bar.live.is_started:
            self._bar.stop()
        stored = {warning for run in runs for warning in run.warnings}
        unstored = [problem for sweep in sweeps for problem in sweep.problems() if problem not in stored]
        warnings = [*sweeps[0].catalog.warnings, *(warning for run in runs for warning in summary.warnings(run))]
        note(*(f"warning: {warning}" for warning in dict.fromkeys(warnings)))
        note(*(summary.lines(run)[0] for run in runs), *(f"error: {problem}" for problem in unstored))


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
