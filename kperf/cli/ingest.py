"""Commands that bring things in: ingest, plan and sites."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    FILE,
    as_text,
    db_option,
    emit,
    fail,
    note,
    open_store,
    options,
    output_option,
    row_options,
    setting,
    write,
)

if TYPE_CHECKING:
    from kperf.db.store import Store
    from kperf.records import ReadOptions
    from kperf.workflows.ingest import Outcome, Request
    from kperf.workflows.prefetch import Begun

read_options = options(
    click.option("--sites", type=FILE, help="Site rules, for launches that no range declares."),
    click.option(
        "--shapes-from",
        metavar="FILE_OR_RUN",
        multiple=True,
        help="A trace of the graphs' capture, or of an eager run, that has the ops; may be repeated.",
    ),
    click.option(
        "--counters-from",
        metavar="FILE_OR_RUN",
        multiple=True,
        help="The counters of the same kernels, from ncu or rocprofv3; may be repeated.",
    ),
    click.option(
        "--model-config", type=click.Path(path_type=Path), help="The model's config.json, folder or GGUF file."
    ),
    click.option(
        "--batch", type=click.IntRange(1), help="With --model-config: the requests in a step, unless it states them."
    ),
    click.option(
        "--context", type=click.IntRange(1), help="With --model-config: a request's length, unless the step states it."
    ),
    click.option("--kv-dtype", help="With --model-config: the type of the KV cache."),
    click.option("--tp", type=click.IntRange(1), help="With --model-config: the GPUs that share each layer."),
    click.option("--ops", type=FILE, envvar="KPERF_OPS", help="More op formulas.  [default: $KPERF_OPS]"),
    click.option("--dtype", help="The element type, where a trace records sizes but no types."),
    click.option("--regime-pattern", metavar="REGEX", help="Ranges that match are the regimes; a group names them."),
    click.option("--loop", type=click.Choice(["outer", "inner"]), help="Where loops nest, which one is the step."),
)
table_options = options(
    click.option(
        "--column",
        metavar="ROLE=FIELD",
        multiple=True,
        help="In benchmark results, the column, axis or param that is the time, impl, name, shape, unit, hardware "
        "or the like; may be repeated.",
    ),
    click.option(
        "--where", metavar="FIELD=GLOB", multiple=True, help="In benchmark results, the rows to read; may be repeated."
    ),
    click.option("--unit", metavar="s|ms|us|ns", help="The unit of the times, where the file states none."),
    click.option(
        "--op", metavar="TEXT", help="The work of each row of benchmark results: 'rms_norm rows=2048 N={N} dtype=bf16'."
    ),
)
run_options = options(
    click.option("--run", help="The run's name.  [default: the file's stem]"),
    click.option("--as-job", metavar="NAME", help="The runs are ranks of this job, which other commands may add to."),
    click.option("--hardware", help="The hardware profile, where the file names no GPU or the wrong one."),
    click.option("--model", help="The model that was run."),
    click.option("--commit", help="The commit that was measured: a hash, HEAD, a branch or any name."),
    click.option("--tag", "tags", multiple=True, help="A tag for the run; may be repeated."),
    read_options,
    db_option,
)


def options_of(given: dict[str, Any]) -> "ReadOptions":
    from kperf.records import ReadOptions

    return ReadOptions.of({name: value for name, value in given.items() if name in ReadOptions.__dataclass_fields__})


def request_of(given: dict[str, Any]) -> "Request":
    """`given` holds the values of `run_options`, and any other field of a request."""
    from kperf.workflows.ingest import Request

    return Request(options_of(given), **{k: v for k, v in given.items() if k in Request.__dataclass_fields__})


def ingest_files(batches: "Iterable[tuple[Iterable[Path], Request]]", begun: "Begun | None" = None) -> None:
    from kperf.cli import summary
    from kperf.workflows import ingest as workflow

    outcomes = [_report(outcome) for batch in batches for outcome in workflow.ingest(open_store(), *batch, note, begun)]
    if stored := [outcome.summary for outcome in outcomes if outcome.summary]:
        jobs = [outcome.job for outcome in outcomes if outcome.job]
        job = next((each for each in reversed(jobs) if each.ranks > 1), None)
        write(as_text(first) if (first := summary.first_finding(stored[-1], jobs)) else "")
        database = ["--db", open_store().name] if setting("db") else []
        click.echo(f"Next: {shlex.join([*(job or stored[-1]).next_command(), *database])}")
    if bad := [outcome for outcome in outcomes if outcome.error and not outcome.skipped]:
        if sum(not outcome.job for outcome in outcomes) > 1:
            refused = ", ".join(str(outcome.path) for outcome in bad)
            note(f"Stored {len(stored)} of {len(stored) + len(bad)} files. Refused: {refused}")
        click.get_current_context().exit(2)


def ingest_quietly(store: "Store", paths: Iterable[Path], request: "Request") -> list["Outcome"]:
    """For commands that go on to show the files. It says only what is wrong, and stops at a bad file."""
    from kperf.workflows import ingest as workflow

    outcomes = []
    for outcome in workflow.ingest(store, paths, request, note):
        if outcome.error and not outcome.skipped:
            raise outcome.error
        outcomes.append(_report(outcome, is_quiet=True))
    return outcomes


def _report(outcome: "Outcome", is_quiet: bool = False) -> "Outcome":
    from kperf.cli import summary

    if outcome.skipped:
        note(f"Skipped {outcome.error}")
    elif outcome.error:
        fail(outcome.error)
    elif outcome.summary:
        for warning in summary.warnings(outcome.summary):
            note(f"warning: {outcome.path.name}: {warning}")
        if not is_quiet:
            write(as_text(summary.lines(outcome.summary)))
    elif outcome.job and not is_quiet:
        write(as_text(summary.job_lines(outcome.job)))
    return outcome


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@run_options
@click.option("--replace-commit", is_flag=True, help="Move runs that are stored with another commit to --commit.")
@click.option(
    "--clear",
    metavar="OPTION",
    multiple=True,
    callback=lambda ctx, parameter, names: tuple(name.strip("-").replace("-", "_") for name in names),
    help="Drop what an earlier ingest set, such as sites, model, commit or tags; may be repeated.",
)
@table_options
@click.option("--subject", help="In benchmark results, the implementation to judge.  [default: the first]")
@click.option("--source-url", metavar="TEMPLATE", help="Links to lines: {file}, {commit}, {line_start}, {line_end}.")
@click.option(
    "--jobs", "-j", type=click.IntRange(1), help="Files to read at once.  [default: as the cores and memory allow]"
)
def ingest(paths: tuple[Path, ...], **given: Any) -> None:
    """Store traces, records, benchmark results and experiments.

    PATHS are files or folders; the format is told from the content. Each file is stored whole or not at all.
    A file that is stored already keeps its commit, and the options that are left out.
    """
    from kperf.cli import tuning

    tuning.for_ingest()
    from kperf.workflows import prefetch

    begun = prefetch.begin(paths, options_of(given))
    ingest_files([(paths, request_of(given))], begun)


@click.command()
@click.argument("run")
@click.option("--source", type=FILE, help="A copy of the run's file, if it has moved.")
@output_option
@db_option
def sites(run: str, source: Path | None, output: Path | None) -> None:
    """Print site rules learned from a run, for `ingest --sites`.

    Kernels that have no op get entries to fill in, in the order of launch. --model-config fills in what it can.
    """
    from kperf.workflows.sources import site_rules

    write(site_rules(open_store(), run, source), output)


@click.group(invoke_without_command=True)
@row_options
@click.pass_context
def plan(ctx: click.Context) -> None:
    """Declare and list plans: the kernels that an engine launches."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_plans)


@plan.command("add")
@click.argument("name")
@click.argument("file", required=False, type=FILE)
@click.option("--from-run", metavar="RUN", help="Take the kernels that this run launched.")
@click.option("--regime", help="With --from-run: only those of this regime.")
@click.option("--hardware", help="The plan is for this GPU only.")
@click.option("--model", help="The plan is for this model only.")
@db_option
def add_plan(name: str, file: Path | None, **given: Any) -> None:
    """Declare a plan from a list of names, a text or JSON plan, or a run."""
    from kperf.workflows import plans

    declared = plans.add_plan(open_store(), name, file, **given)
    note(*(f"warning: {file}: {warning}" for warning in declared.warnings))
    write(f"{'Replaced' if declared.replaced else 'Added'} plan {name!r}: {declared.kernels} kernels.\n")


@plan.command("list")
@row_options
def list_plans() -> None:
    """List the plans."""
    from kperf.queries import inventory

    with open_store().reading() as connection:
        emit(inventory.plans(connection))


@plan.command("show")
@click.argument("name")
@row_options
def show_plan(name: str) -> None:
    """List a plan's kernels, and how many measurements each has."""
    from kperf.queries import inventory

    with open_store().reading() as connection:
        emit(inventory.plan_entries(connection, name), columns=["measurements", "name"])


@plan.command("rm")
@click.argument("name")
@db_option
def remove_plan(name: str) -> None:
    """Remove a plan."""
    from kperf.db import plans

    with open_store().writing() as connection:
        plans.remove(connection, name)
    write(f"Removed plan {name!r}.\n")


COMMANDS: list[click.Command] = [ingest, plan, sites]
