"""The `experiment` command, which lists, searches, shows and amends saved A/B experiments."""

import click

from kperf.cli.common import db_option, emit, note, open_store, options, row_options

verdict_options = options(
    click.option(
        "--min-change",
        "min_change_pct",
        type=click.FloatRange(0, 100, max_open=True),
        default=2.0,
        show_default=True,
        help="The smallest change that matters, in %.",
    ),
    click.option("--reference", metavar="ARM", help="Compare the other arms with this one.  [default: the first]"),
)


@click.group(invoke_without_command=True)
@row_options
@click.pass_context
def experiment(ctx: click.Context) -> None:
    """List, search and show saved A/B experiments."""
    if ctx.invoked_subcommand is None:
        _list_experiments("")


def _list_experiments(words: str) -> None:
    from kperf.present import experiments as present
    from kperf.queries import experiments

    with open_store().reading() as connection:
        emit(experiments.search(connection, words), columns=present.EXPERIMENT_COLUMNS)


@experiment.command("list")
@row_options
def list_experiments() -> None:
    """List the experiments with their decisions."""
    _list_experiments("")


@experiment.command("search")
@click.argument("words", nargs=-1, required=True)
@row_options
def search_experiments(words: tuple[str, ...]) -> None:
    """List the experiments that mention all the words."""
    _list_experiments(" ".join(words))


@experiment.command("show")
@click.argument("name")
@verdict_options
@row_options
def show_experiment(name: str, min_change_pct: float, reference: str | None) -> None:
    """Show an experiment's verdicts, with each result recomputed from the per-process times."""
    from kperf.present import experiments as present
    from kperf.queries import experiments

    with open_store().reading() as connection:
        detail = experiments.detail(connection, name, min_change_pct=min_change_pct, reference=reference)
    emit(detail.results.cells, lambda: present.experiment(detail))


@experiment.command("set")
@click.argument("name")
@click.option("--decision", help="What was decided, such as kept or rejected.")
@click.option("--conclusion", help="What was learned.")
@click.option("--change", help="What was changed.")
@db_option
def set_experiment(name: str, **values: str | None) -> None:
    """Set an experiment's decision, conclusion or change."""
    from kperf.workflows import decisions

    updates = {key: value for key, value in values.items() if value is not None}
    if not updates:
        raise click.UsageError("pass --decision, --conclusion or --change")
    note(f"Updated experiment {decisions.amend(open_store(), name, updates)}.")


COMMANDS: list[click.Command] = [experiment]
