"""Commands that say whether a change helped: compare, check, history and experiment."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    FILE,
    as_text,
    db_option,
    emit,
    emit_summary,
    for_people,
    note,
    open_store,
    options,
    row_options,
    source_filters,
    summary_options,
    wants_summary,
    write,
)

if TYPE_CHECKING:
    from kperf.compare.run_comparison import Terms

_threshold_options = options(
    click.option(
        "--min-change", type=float, default=2.0, show_default=True, help="The least change that matters, in %."
    ),
    click.option("--tick-ns", type=float, default=32.0, show_default=True, help="The resolution of the GPU's timer."),
)
rule_options = options(
    _threshold_options,
    click.option("--paired", is_flag=True, help="The runs were interleaved; pair them in the order of their names."),
    click.option("--allow-different-hardware", "allow_hardware", is_flag=True, help="Compare different GPUs."),
    click.option("--allow-mixed-timing", "allow_timing", is_flag=True, help="Compare times from ncu with others."),
)
_term_options = options(click.option("--regime", help="Only this regime."), rule_options)


def terms_of(min_change: float, tick_ns: float, paired: bool, **rest: Any) -> "Terms":
    from kperf.compare.run_comparison import Terms
    from kperf.stats.difference import Rules

    return Terms(Rules(min_change, tick_ns, paired=paired), **rest)


@click.command()
@click.option("--base", required=True, metavar="GLOB", help="The reference runs, by name or by commit.")
@click.option("--new", required=True, metavar="GLOB", help="The runs to judge, by name or by commit.")
@_term_options
@click.option("--steps", is_flag=True, help="As JSON or CSV, print the step's rows, not the measurements'.")
@click.option("--save", metavar="NAME", help="Keep the comparison as an experiment.")
@click.option("--decision", help="With --save: what was decided, such as kept or rejected.")
@click.option("--change", help="With --save: what was changed.")
@summary_options
def compare(
    base: str, new: str, steps: bool, save: str | None, decision: str | None, change: str | None, **terms: Any
) -> None:
    """Runs against runs: a change, an interval and a verdict per measurement.

    A verdict needs three runs on each side. To fail a build on a regression, use `kperf check`.
    """
    from kperf.compare.run_comparison import by_name
    from kperf.present import changes, result_summaries
    from kperf.workflows import decisions

    if (decision or change) and not save:
        raise click.UsageError("--decision and --change go with --save NAME")
    with open_store().reading() as connection:
        found = by_name(connection, base, new, terms_of(**terms))
    if save:
        decisions.save(open_store(), found, save, decision, change, changes.conclusion(found))
    if wants_summary():
        emit_summary(result_summaries.compare(found))
    else:
        emit(found.steps if steps else found.rows, lambda: changes.comparison(found))
        if not for_people() and not steps and (totals := changes.steps(found)):
            note(as_text(totals).rstrip())
    note(*found.notes)
    if save:
        note(f"Saved as experiment {save}.")


@click.command()
@click.option("--commit", help="Judge this commit's runs.  [default: the newest commit]")
@click.option("--new", metavar="GLOB", help="Judge these runs, by name.")
@click.option("--base", "--baseline", metavar="GLOB", help="The baseline runs, by name.")
@click.option("--base-commit", metavar="COMMIT", help="The baseline is this commit's runs.")
@click.option(
    "--window", type=click.IntRange(1), default=5, show_default=True, help="Else: the most commits to go back."
)
@click.option(
    "--max-unmatched",
    type=click.FloatRange(0, 100),
    default=10,
    show_default=True,
    help="The share of the GPU time, in %, that may be in rows that only one side has.",
)
@click.option("--budgets", type=FILE, help="A TOML file with the longest time or the lowest SOL allowed per label.")
@_term_options
@click.option("--markdown", type=FILE, help="Also write the result here, for a pull request.")
@summary_options
def check(budgets: Path | None, markdown: Path | None, **given: Any) -> None:
    """The CI gate. Exits 1 on a regression or a broken budget, and 3 on too little evidence."""
    from kperf.compare import gate
    from kperf.ingest.budgets import read_budgets
    from kperf.present import changes, document, result_summaries

    wanted = gate.Candidates(**{name: given.pop(name) for name in gate.Candidates.__dataclass_fields__})
    with open_store().reading() as connection:
        found = gate.check(connection, wanted, terms_of(**given), read_budgets(budgets) if budgets else [])
    if wants_summary():
        emit_summary(result_summaries.check(found))
    else:
        emit(found.rows(), lambda: changes.gate(found))
        note(*([] if for_people() else found.failures + found.warnings))
    if markdown:
        write(document.as_markdown(changes.gate(found)), markdown)
    click.get_current_context().exit(found.status)


@click.command()
@click.argument("label")
@source_filters
@click.option("--shape", help="Only shapes with these keys, such as 'M=2'.")
@_threshold_options
@row_options
def history(label: str, shape: str | None, min_change: float, tick_ns: float, **where: Any) -> None:
    """Follow a measurement over commits, and find where it stepped."""
    from kperf.compare.history import history as follow
    from kperf.present import changes
    from kperf.queries.selection import Filter, current_runs, outdated
    from kperf.stats.difference import Rules

    with open_store().reading() as connection:
        found = follow(connection, label, Filter(**where), Rules(min_change, tick_ns), shape)
        notes = outdated(current_runs(connection, where["run"]))
    emit(found, lambda: changes.history(found))
    note(*notes)


@click.group(invoke_without_command=True)
@row_options
@click.pass_context
def experiment(ctx: click.Context) -> None:
    """List, search and show A/B experiments, so that nobody repeats a rejected idea."""
    if ctx.invoked_subcommand is None:
        _list_experiments("")


def _list_experiments(words: str) -> None:
    from kperf.present import changes
    from kperf.queries import experiments

    with open_store().reading() as connection:
        emit(experiments.search(connection, words), columns=changes.EXPERIMENT_COLUMNS)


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
@row_options
def show_experiment(name: str) -> None:
    """Show an experiment, with each cell recomputed from its processes."""
    from kperf.present import changes
    from kperf.queries import experiments

    with open_store().reading() as connection:
        found = experiments.detail(connection, name)
    emit(found.cells, lambda: changes.experiment(found))


@experiment.command("set")
@click.argument("name")
@click.option("--decision", help="What was decided, such as kept or rejected.")
@click.option("--conclusion", help="What was learned.")
@click.option("--change", help="What was changed.")
@db_option
def set_experiment(name: str, **values: str | None) -> None:
    """Add the decision or the conclusion to an experiment."""
    from kperf.workflows import decisions

    if not (given := {key: value for key, value in values.items() if value is not None}):
        raise click.UsageError("give --decision, --conclusion or --change")
    note(f"Updated experiment {decisions.amend(open_store(), name, given)}.")


COMMANDS: list[click.Command] = [compare, check, history, experiment]
