"""Commands that show where the time goes: table, top, steps, explain, impls and sql."""

from typing import Any

import click

from kperf.cli.common import emit, emit_rows, filters, is_human_readable, note, open_store, row_options, run_filter

_DEFAULT_TARGET_SOL = 80
_ROWS_SHOWN = 10


@click.command()
@filters
@click.option(
    "--by", type=click.Choice(["label", "phase", "module"]), help="Group the rows, summing over shapes and ranks."
)
@row_options
def table(by: str | None, **where: Any) -> None:
    """List the kernels with their times and floors.

    If a plan applies, the kernels inside and outside it are listed separately.
    """
    from kperf.present import kernels as present
    from kperf.queries import answers
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        rows, selection = answers.table(connection, Filter(**where), by)
    emit(rows, lambda: present.folded(rows, by) if by else [*present.tables(selection), *present.legend(rows)])
    note(*selection.notes)
    if not (selection.plan or by or where["plan"]):
        note(present.NO_PLAN_HINT)
    if selection.unmeasured and not is_human_readable():
        note(f"Kernels in the plan that have no measurement here: {', '.join(selection.unmeasured)}")


@click.command()
@filters
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(1),
    help=f"Number of rows to show.  [default: {_ROWS_SHOWN}; all with JSON or CSV]",
)
@click.option(
    "--target-sol",
    type=float,
    help="Also predict the step time if the top rows reached this SOL, in %.  "
    f"[default: {_DEFAULT_TARGET_SOL} with JSON or CSV]",
)
@row_options
def top(limit: int | None, target_sol: float | None, **where: Any) -> None:
    """Rank the kernels by recoverable time.

    Shows a breakdown of the step, then the measurements that would save the most time if they ran at their floor.
    """
    from kperf.analysis.assessment import REGIMES_SHOWN
    from kperf.present import advice, step
    from kperf.present.top import top_blocks
    from kperf.queries import answers
    from kperf.queries import top as row_ranking
    from kperf.queries.selection import Filter

    rows_shown = limit or _ROWS_SHOWN
    ranking_sol = _DEFAULT_TARGET_SOL if target_sol is None else target_sol
    with open_store().reading() as connection:
        ranked, selection = answers.top(connection, Filter(**where), ranking_sol)
        focuses, more = row_ranking.focuses(connection, selection.rows, REGIMES_SHOWN)
        rankings = []
        if is_human_readable():
            rankings = [row_ranking.ranking(connection, focus, rows_shown, target_sol) for focus in focuses]
    emit(ranked.iloc[:limit], lambda: top_blocks(rankings, more))
    for focus in focuses:
        if not is_human_readable() and (timeline := focus.regime.timeline):
            sentences = [step.headline(timeline), *step.bottlenecks(focus.assessment)]
            note(f"{focus.regime.run.name} {focus.regime.name}: {' '.join(sentences)}")
    note(*selection.notes)
    if not focuses:
        note(advice.NO_MEASUREMENTS)


@click.command()
@filters
@click.option("--waits", "detail", flag_value="waits", help="List the idle time by cause and site.")
@click.option("--by-batch", "detail", flag_value="batches", help="List a serving engine's step time by batch size.")
@click.option("--each", "detail", flag_value="each", help="List every step individually.")
@click.option("--gaps", "detail", flag_value="gaps", help="List the kernels that are preceded by idle gaps.")
@row_options
def steps(detail: str | None, **where: Any) -> None:
    """Show each rank's step time, spread and breakdown.

    For a serving engine, the requests and tokens per step are shown too.
    """
    from kperf.present import steps_table as present
    from kperf.queries import answers, step
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        rows, selection = answers.steps(connection, Filter(**where), detail or "split")
        batches = step.batches(connection, selection.rows) if is_human_readable() and not detail else None
    emit(rows, None if batches is None else lambda: present.overview(rows, batches))
    note(*selection.notes)


@click.command()
@click.argument("id", type=int)
@row_options
def explain(id: int) -> None:
    """Show everything known about one measurement.

    This covers its floor, launch configuration, memory traffic, bottleneck and source.
    """
    from kperf.present import explanation
    from kperf.queries import provenance

    with open_store().reading() as connection:
        details = provenance.explain(connection, id)
    note(*details.notes)
    row = explanation.columns(details)
    emit_rows(list(row), [list(row.values())], lambda: explanation.blocks(details))


@click.command()
@run_filter
@click.option("--op", metavar="GLOB", help="Only these ops.")
@click.option("--summary", is_flag=True, help="Show only the summary per op.")
@row_options
def impls(run: str | None, op: str | None, summary: bool) -> None:
    """Compare the implementations in benchmark results.

    The subject, which is the implementation under test, is compared with its alternatives per workload and per op.
    """
    from kperf.present import implementations as present
    from kperf.queries import implementations
    from kperf.queries.selection import Filter, chosen_runs, left_out

    with open_store().reading() as connection:
        workloads = implementations.workloads(connection, run, op)
        notes = left_out(connection, Filter(run), chosen_runs(connection, Filter(run)))
    emit(implementations.per_op(workloads) if summary else workloads, lambda: present.blocks(workloads, summary))
    note(*notes)


@click.command(context_settings={"ignore_unknown_options": True})  # a query may begin with a -- comment
@click.argument("query")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=60,
    show_default=True,
    help="Time limit for the query, in seconds.",
)
@row_options
def sql(query: str, timeout: float) -> None:
    """Run one read-only SQL query.

    The views are described in docs/sql.md.
    """
    from kperf.db import readonly
    from kperf.present.document import Table

    with open_store().reading() as connection:
        result = readonly.execute(connection, query, timeout, None)
    emit_rows(result.columns, result.rows, lambda: [Table.raw(result.columns, result.rows)])


COMMANDS: list[click.Command] = [table, top, steps, explain, impls, sql]
