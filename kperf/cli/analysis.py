"""Commands that say where the time goes: table, top, steps, explain, impls and sql."""

from typing import Any

import click

from kperf.cli.common import emit, emit_rows, filters, for_people, note, open_store, row_options

_TARGET_SOL = 80
_ROWS_SHOWN = 10


@click.command()
@filters
@click.option("--by", type=click.Choice(["label", "phase", "module"]), help="Fold shapes and ranks together.")
@row_options
def table(by: str | None, **where: Any) -> None:
    """The kernels inside and outside a plan, with their floors."""
    from kperf.present import kernels as present
    from kperf.queries import answers
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        rows, selection = answers.table(connection, Filter(**where), by)
    emit(rows, lambda: present.folded(rows, by) if by else [*present.tables(selection), *present.legend(rows)])
    note(*selection.notes)
    if not (selection.plan or by or where["plan"]):
        note(present.NO_PLAN_HINT)
    if selection.unmeasured and not for_people():
        note(f"The plan's kernels with no measurement here: {', '.join(selection.unmeasured)}")


@click.command()
@filters
@click.option(
    "--limit", "-n", type=click.IntRange(1), help=f"Rows to show.  [default: {_ROWS_SHOWN}; all as JSON or CSV]"
)
@click.option(
    "--target-sol",
    type=float,
    help="Also say what the step would be if the top rows reached this SOL, in %.  [default: 80, as JSON or CSV]",
)
@row_options
def top(limit: int | None, target_sol: float | None, **where: Any) -> None:
    """Where the step goes, and the measurements with the most time to recover."""
    from kperf.analysis.assessment import REGIMES_SHOWN
    from kperf.present import advice, step
    from kperf.present.top import top_blocks
    from kperf.queries import answers
    from kperf.queries import top as row_ranking
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        ranked, selection = answers.top(connection, Filter(**where), _TARGET_SOL if target_sol is None else target_sol)
        focuses, more = row_ranking.focuses(connection, selection.rows, REGIMES_SHOWN)
        rows_shown = limit or _ROWS_SHOWN
        rankings = [row_ranking.ranking(connection, focus, rows_shown, target_sol) for focus in focuses if for_people()]
    emit(ranked.iloc[:limit], lambda: top_blocks(rankings, more))
    for focus in focuses:
        if not for_people() and (line := focus.regime.timeline):
            sentences = [step.headline(line), *step.bottlenecks(focus.assessment)]
            note(f"{focus.regime.run.name} {focus.regime.name}: {' '.join(sentences)}")
    note(*selection.notes, *([] if focuses else [advice.NO_MEASUREMENTS]))


@click.command()
@filters
@click.option("--waits", "detail", flag_value="waits", help="List the idle time by cause and site.")
@click.option("--by-batch", "detail", flag_value="batches", help="List a serving engine's step time by batch size.")
@click.option("--each", "detail", flag_value="each", help="List the single steps.")
@click.option("--gaps", "detail", flag_value="gaps", help="List the rows that idle gaps come before.")
@row_options
def steps(detail: str | None, **where: Any) -> None:
    """Each rank's step: its spread, its parts and, for a serving engine, its requests and tokens."""
    from kperf.present import steps_table as present
    from kperf.queries import answers, step
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        found, selection = answers.steps(connection, Filter(**where), detail or "split")
        batches = step.batches(connection, selection.rows) if for_people() and not detail else None
    emit(found, None if batches is None else lambda: present.overview(found, batches))
    note(*selection.notes)


@click.command()
@click.argument("id", type=int)
@row_options
def explain(id: int) -> None:
    """A measurement's whole story: its floor, launch, traffic and cause, and its source."""
    from kperf.present import explanation
    from kperf.queries import provenance

    with open_store().reading() as connection:
        found = provenance.explain(connection, id)
    note(*found.notes)
    row = explanation.columns(found)
    emit_rows(list(row), [list(row.values())], lambda: explanation.blocks(found))


@click.command()
@click.option("--run", metavar="GLOB", help="Only these runs.")
@click.option("--op", metavar="GLOB", help="Only these ops.")
@click.option("--summary", is_flag=True, help="Only the summary per op.")
@row_options
def impls(run: str | None, op: str | None, summary: bool) -> None:
    """A subject against its alternatives, per workload and per op."""
    from kperf.present import implementations as present
    from kperf.queries import implementations

    with open_store().reading() as connection:
        found = implementations.workloads(connection, run, op)
    emit(implementations.per_op(found) if summary else found, lambda: present.blocks(found, summary))


@click.command(context_settings={"ignore_unknown_options": True})  # a query may begin with a -- comment
@click.argument("query")
@click.option("--timeout", type=click.FloatRange(0, 1e6, min_open=True), default=60, show_default=True, help="Seconds.")
@row_options
def sql(query: str, timeout: float) -> None:
    """Run one read-only SQL query. docs/sql.md describes the views."""
    from kperf.db import readonly
    from kperf.present.document import Table

    with open_store().reading() as connection:
        result = readonly.execute(connection, query, timeout, None)
    emit_rows(result.columns, result.rows, lambda: [Table.raw(result.columns, result.rows)])


COMMANDS: list[click.Command] = [table, top, steps, explain, impls, sql]
