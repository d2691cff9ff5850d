"""Commands that show whether a change helped: compare, check and history."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    FILE,
    as_text,
    emit,
    emit_summary,
    is_human_readable,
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
        "--min-change", type=float, default=2.0, show_default=True, help="The smallest change that matters, in %."
    ),
    click.option("--tick-ns", type=float, default=32.0, show_default=True, help="The GPU timer's resolution, in ns."),
)
rule_options = options(
    _threshold_options,
    click.option("--paired", is_flag=True, help="The runs were interleaved; pair them in the order of their names."),
    click.option(
        "--allow-different-hardware", "allow_hardware", is_flag=True, help="Allow comparing runs from different GPUs."
    ),
    click.option(
        "--allow-mixed-timing",
        "allow_timing",
        is_flag=True,
        help="Allow comparing ncu times with times from other tools.",
    ),
)
_term_options = options(click.option("--regime", help="Only this regime."), rule_options)


def terms_of(min_change: float, tick_ns: float, paired: bool, **rest: Any) -> "Terms":
    from kperf.compare.run_comparison import Terms
    from kperf.stats.difference import Rules

    return Terms(Rules(min_change, tick_ns, paired=paired), **rest)


@click.command()
@click.option("--base", required=True, metavar="GLOB", help="The baseline runs, by name or by commit.")
@click.option("--new", required=True, metavar="GLOB", help="The new runs, by name or by commit.")
@_term_options
@click.option("--steps", is_flag=True, help="With JSON or CSV, compare whole steps instead of measurements.")
@click.option("--save", metavar="NAME", help="Save the comparison as an experiment.")
@click.option("--decision", help="With --save: what was decided, such as kept or rejected.")
@click.option("--change", help="With --save: what was changed.")
@summary_options
def compare(
    base: str, new: str, steps: bool, save: str | None, decision: str | None, change: str | None, **terms: Any
) -> None:
    """Compare two sets of runs.

    Each measurement gets a relative change, a confidence interval and a verdict.
    A verdict needs three runs on each side. To fail a build on a regression, use `kperf check`.
    """
    from kperf.compare.run_comparison import by_name
    from kperf.present import changes, result_summaries
    from kperf.workflows import decisions

    if (decision or change) and not save:
        raise click.UsageError("--decision and --change require --save NAME")
    with open_store().reading() as connection:
        comparison = by_name(connection, base, new, terms_of(**terms))
    if save:
        decisions.save(open_store(), comparison, save, decision, change, changes.conclusion(comparison))
    if wants_summary():
        emit_summary(result_summaries.compare(comparison))
    else:
        emit(comparison.steps if steps else comparison.rows, lambda: changes.comparison(comparison))
        if not is_human_readable() and not steps and (totals := changes.steps(comparison)):
            note(as_text(totals).rstrip())
    note(*comparison.notes)
    if save:
        note(f"Saved as experiment {save}.")


@click.command()
@click.option("--commit", help="Check this commit's runs.  [default: the newest commit]")
@click.option("--new", metavar="GLOB", help="Check these runs, by name.")
@click.option("--base", "--baseline", metavar="GLOB", help="The baseline runs, by name.")
@click.option("--base-commit", metavar="COMMIT", help="Use this commit's runs as the baseline.")
@click.option(
    "--window",
    type=click.IntRange(1),
    default=15,
    show_default=True,
    help="Without --base or --base-commit: the maximum number of earlier commits in the baseline.",
)
@click.option(
    "--max-unmatched",
    type=click.FloatRange(0, 100),
    default=10,
    show_default=True,
    help="The maximum share of GPU time, in %, in measurements that only one side has.",
)
@click.option("--budgets", type=FILE, help="A TOML file with the maximum time or minimum SOL per label.")
@_term_options
@click.option("--markdown", type=FILE, help="Also write the result to this Markdown file, for a pull request.")
@summary_options
def check(budgets: Path | None, markdown: Path | None, **arguments: Any) -> None:
    """Check for performance regressions in CI.

    Exits with 1 on a regression or an exceeded budget, and with 3 if there is too little evidence.
    """
    from kperf.compare import gate
    from kperf.ingest.budgets import read_budgets
    from kperf.present import gate as gate_page
    from kperf.present import result_summaries

    candidates = gate.Candidates(**{name: arguments.pop(name) for name in gate.Candidates.__dataclass_fields__})
    with open_store().reading() as connection:
        result = gate.check(connection, candidates, terms_of(**arguments), read_budgets(budgets) if budgets else [])
    if wants_summary():
        emit_summary(result_summaries.check(result))
    else:
        emit(result.rows(), lambda: gate_page.page(result))
        if not is_human_readable():
            note(*result.failures, *result.warnings, *result.notes)
    if markdown:
        write(gate_page.comment(result), markdown)
    click.get_current_context().exit(result.status)


@click.command()
@click.argument("label")
@source_filters
@click.option("--shape", help="Only shapes with these keys, such as 'M=2'.")
@_threshold_options
@row_options
def history(label: str, shape: str | None, min_change: float, tick_ns: float, **where: Any) -> None:
    """Find the commits at which a measurement changed.

    For a problem that `kperf bench` has solutions of, list the attempts.
    """
    from kperf.compare.history import of_label
    from kperf.present import bench, changes
    from kperf.queries.selection import Filter, current_runs, outdated
    from kperf.stats.difference import Rules

    store = open_store()
    with store.reading() as connection:
        rows = of_label(connection, label, Filter(**where), Rules(min_change, tick_ns), shape, store.located)
        notes = outdated(current_runs(connection, where["run"]))
    emit(rows, lambda: bench.history(rows) if "attempt" in rows else changes.history(rows))
    note(*notes)


COMMANDS: list[click.Command] = [compare, check, history]
