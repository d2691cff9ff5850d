"""Commands that load data into the database: ingest, plan and sites."""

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
    note,
    open_store,
    options,
    output_option,
    print_error,
    row_options,
    setting,
    write,
)

if TYPE_CHECKING:
    from kperf.db.store import Store
    from kperf.records import ReadOptions
    from kperf.workflows.ingest import Outcome, Request

read_options = options(
    click.option(
        "--sites", type=FILE, help="A file of site rules, which assign ops to launches that are not annotated."
    ),
    click.option(
        "--shapes-from",
        metavar="FILE_OR_RUN",
        multiple=True,
        help="Copy ops and shapes from this trace of the CUDA graph capture or of an eager run; may be repeated.",
    ),
    click.option(
        "--counters-from",
        metavar="FILE_OR_RUN",
        multiple=True,
        help="Copy hardware counters from this ncu or rocprofv3 profile of the same kernels; may be repeated.",
    ),
    click.option(
        "--model-config", type=click.Path(path_type=Path), help="The model's config.json, folder or GGUF file."
    ),
    click.option(
        "--batch", type=click.IntRange(1), help="With --model-config: the batch size, if the trace does not record it."
    ),
    click.option(
        "--context",
        type=click.IntRange(1),
        help="With --model-config: the context length, if the trace does not record it.",
    ),
    click.option("--kv-dtype", help="With --model-config: the data type of the KV cache."),
    click.option("--tp", type=click.IntRange(1), help="With --model-config: the tensor-parallel size."),
    click.option("--ep", type=click.IntRange(1), help="With --model-config: the expert-parallel size."),
    click.option("--families", type=FILE, help="With --model-config: a file that describes further model families."),
    click.option("--ops", type=FILE, envvar="KPERF_OPS", help="A file of extra op formulas.  [default: $KPERF_OPS]"),
    click.option("--dtype", help="The data type, for traces and benchmark results that state none."),
    click.option(
        "--regime-pattern",
        metavar="REGEX",
        help="Treat matching ranges as regimes, named by the pattern's capture group.",
    ),
    click.option("--loop", type=click.Choice(["outer", "inner"]), help="Which of two nested loops is the step."),
)
table_options = options(
    click.option(
        "--column",
        metavar="ROLE=FIELD",
        multiple=True,
        help="For benchmark results: the column, axis or parameter that holds a role such as time, impl, name, shape, "
        "unit, hardware or correct; may be repeated.",
    ),
    click.option(
        "--where",
        metavar="FIELD=GLOB",
        multiple=True,
        help="For benchmark results: read only matching rows; may be repeated.",
    ),
    click.option("--unit", metavar="s|ms|us|ns", help="The time unit, if the file does not state one."),
    click.option(
        "--op",
        metavar="TEXT",
        help="For benchmark results: each row's op, such as 'rms_norm rows=2048 N={N} dtype=bf16'.",
    ),
)
run_options = options(
    click.option("--run", help="The run's name.  [default: the file's stem]"),
    click.option(
        "--as-job", metavar="NAME", help="Store the runs as ranks of this job. More ranks can be added later."
    ),
    click.option("--hardware", help="The hardware profile, if the file names no GPU or the wrong one."),
    click.option("--model", help="The model that was run."),
    click.option("--commit", help="The commit that was measured: a hash, HEAD, a branch or any name."),
    click.option("--tag", "tags", multiple=True, help="A tag for the run; may be repeated."),
    read_options,
    db_option,
)


def options_of(arguments: dict[str, Any]) -> "ReadOptions":
    from kperf.records import ReadOptions

    return ReadOptions.of(
        {name: value for name, value in arguments.items() if name in ReadOptions.__dataclass_fields__}
    )


def request_of(arguments: dict[str, Any]) -> "Request":
    """Returns the ingest request for the values of `run_options` and any other `Request` fields."""
    from kperf.workflows.ingest import Request

    fields = {name: value for name, value in arguments.items() if name in Request.__dataclass_fields__}
    return Request(options_of(arguments), **fields)


def ingest_files(batches: "Iterable[tuple[Iterable[Path], Request]]") -> None:
    from kperf.cli import summary
    from kperf.workflows import ingest as workflow

    outcomes = [_report(outcome) for batch in batches for outcome in workflow.ingest(open_store(), *batch, note)]
    if stored := [outcome.summary for outcome in outcomes if outcome.summary]:
        jobs = [outcome.job for outcome in outcomes if outcome.job]
        job = next((candidate for candidate in reversed(jobs) if candidate.ranks > 1), None)
        if finding := summary.first_finding(stored[-1], jobs):
            write(as_text(finding))
        database = ["--db", open_store().name] if setting("db") else []
        click.echo(f"Next: {shlex.join([*(job or stored[-1]).next_command(), *database])}")
    if failures := [outcome for outcome in outcomes if outcome.error and not outcome.skipped]:
        file_count = sum(not outcome.job for outcome in outcomes)
        if file_count > 1:
            failed_paths = ", ".join(str(outcome.path) for outcome in failures)
            note(f"Stored {len(stored)} of {len(stored) + len(failures)} files. Failed: {failed_paths}")
        click.get_current_context().exit(2)


def ingest_quietly(store: "Store", paths: Iterable[Path], request: "Request") -> list["Outcome"]:
    """Ingests files for a command that has its own output. Prints only warnings, and raises at the first bad file."""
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
        print_error(outcome.error)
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
@click.option(
    "--replace-commit", is_flag=True, help="Reassign runs that are already stored with another commit to --commit."
)
@click.option(
    "--clear",
    metavar="OPTION",
    multiple=True,
    callback=lambda ctx, parameter, names: tuple(name.strip("-").replace("-", "_") for name in names),
    help="Clear an option set by an earlier ingest, such as sites, model, commit or tags; may be repeated.",
)
@table_options
@click.option("--subject", help="For benchmark results: the implementation under test.  [default: the first]")
@click.option("--series", help="The series of nights that the runs belong to.  [default: the file's stem]")
@click.option("--meta", type=FILE, help="A JSON file with the commit, date and GPU.  [default: the folder's meta.json]")
@click.option(
    "--test-results",
    type=FILE,
    multiple=True,
    help="JUnit results of the subject's correctness tests; may be repeated.  [default: those in the folder]",
)
@click.option(
    "--source-url",
    metavar="TEMPLATE",
    help="A URL template for source links, with {file}, {commit}, {line_start} and {line_end}.",
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1),
    help="Number of files to read in parallel.  [default: based on cores and memory]",
)
def ingest(paths: tuple[Path, ...], **arguments: Any) -> None:
    """Store traces, records, benchmark results and experiments.

    PATHS are files or folders; the format is detected from the content. Each file is stored whole or not at all.
    A file that is ingested again keeps its commit and any options that you do not pass again.
    A folder's meta.json gives its results their commit, date, GPU and versions.
    """
    from kperf.parsing import files

    with files.hashing_ahead(paths[0]) as wait:
        request = request_of(arguments)
        wait()
        ingest_files([(paths, request)])


@click.command()
@click.argument("run")
@click.option("--source", type=FILE, help="A copy of the run's file, if it has moved.")
@output_option
@db_option
def sites(run: str, source: Path | None, output: Path | None) -> None:
    """Print site rules learned from a run, for `ingest --sites`.

    Kernels with no op get blank entries to fill in, in launch order. `ingest --model-config` fills in those it can.
    """
    from kperf.workflows.sources import site_rules

    write(site_rules(open_store(), run, source), output)


@click.group(invoke_without_command=True)
@row_options
@click.pass_context
def plan(ctx: click.Context) -> None:
    """Manage plans, which list an engine's kernels."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_plans)


@plan.command("add")
@click.argument("name")
@click.argument("file", required=False, type=FILE)
@click.option("--from-run", metavar="RUN", help="Use the kernels that this run launched.")
@click.option("--regime", help="With --from-run: use only this regime's kernels.")
@click.option("--hardware", help="Apply the plan to this GPU only.")
@click.option("--model", help="Apply the plan to this model only.")
@db_option
def add_plan(name: str, file: Path | None, **arguments: Any) -> None:
    """Add a plan from a list of kernel names, a text or JSON plan, or a run."""
    from kperf.workflows import plans

    declared = plans.add_plan(open_store(), name, file, **arguments)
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
