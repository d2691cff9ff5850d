"""Commands that name the change to make: advise, what-if and timeline."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import (
    db_option,
    emit,
    emit_rows,
    emit_summary,
    filters,
    note,
    open_store,
    output_option,
    row_options,
    stored_profiles,
    summary_options,
    wants_summary,
    write,
)
from kperf.cli.ingest import options_of, read_options

if TYPE_CHECKING:
    from kperf.analysis.assessment import Advice

_FINDINGS_SHOWN = 5


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@filters
@click.option(
    "--limit", "-n", type=click.IntRange(1), help=f"Findings to show.  [default: {_FINDINGS_SHOWN}; all as JSON or CSV]"
)
@read_options
@summary_options
def advise(paths: tuple[Path, ...], limit: int | None, **given: Any) -> None:
    """Name the changes that save the most step time, in the order to apply them.

    With PATHS it reads those traces, and stores nothing; --hardware and --model then describe them, as in `ingest`.
    Of a database it then uses only the hardware profiles.
    """
    from kperf.present import advice as text
    from kperf.present.advice_summary import summary
    from kperf.records.runs import FINDING_COLUMNS

    where = {name: given.pop(name) for name in ("run", "job", "model", "hardware", "regime", "plan")}
    advice = _advice_on_files(paths, given, where) if paths else _advice_on_runs(given, where)
    if wants_summary():
        emit_summary(summary(advice))
        return
    rows = (list(row.values()) for row in text.rows(advice)[:limit])
    emit_rows(FINDING_COLUMNS, rows, lambda: text.page(advice, limit or _FINDINGS_SHOWN))
    note(*advice.notes)


def _advice_on_files(paths: tuple[Path, ...], given: dict[str, Any], where: dict[str, Any]) -> "Advice":
    from kperf.workflows import file_analysis

    if where.pop("plan") not in (None, "none"):
        raise click.UsageError("--plan splits stored runs, so leave it out with a file")
    options = options_of(given | {name: where.pop(name) for name in ("model", "hardware")})
    return file_analysis.advice(file_analysis.runs(paths, options, stored_profiles(), note), **where)


def _advice_on_runs(given: dict[str, Any], where: dict[str, Any]) -> "Advice":
    from kperf.queries import answers
    from kperf.queries.selection import Filter

    if unused := [name for name, value in given.items() if value and name != "ops"]:
        raise click.UsageError(f"--{unused[0].replace('_', '-')} says how to read a file, so name one")
    with open_store().reading() as connection:
        return answers.advise(connection, Filter(**where))


@click.command("what-if")
@filters
@click.option("--finding", "positions", type=int, multiple=True, help="A finding, by its number; may be repeated.")
@click.option("--row", "row_ids", type=int, multiple=True, help="A measurement to tune, by its id; may be repeated.")
@click.option("--target-sol", type=float, default=80, show_default=True, help="The SOL, in %, that the rows reach.")
@row_options
def what_if(positions: tuple[int, ...], row_ids: tuple[int, ...], target_sol: float, **where: Any) -> None:
    """Replay the step with several findings and tuned rows together.

    It takes the run and regime that `kperf advise` shows first. Times are those with no profiler attached.
    """
    from kperf.present.advice import assumptions
    from kperf.queries import answers
    from kperf.queries.selection import Filter

    if not positions and not row_ids:
        raise click.UsageError("name at least one --finding or --row")
    with open_store().reading() as connection:
        prediction = answers.what_if(connection, Filter(**where), positions, row_ids, target_sol)
    rows = prediction.rows()
    emit(rows, columns=rows.columns.drop(["fused_launches", "launch_gain_us"]).tolist())
    note(*assumptions(prediction.result, prediction.regime))


@click.command()
@filters
@click.option("--finding", "positions", type=int, multiple=True, help="Add the step replayed with this finding.")
@output_option
@db_option
def timeline(positions: tuple[int, ...], output: Path | None, **where: Any) -> None:
    """Write the sample step as a trace for ui.perfetto.dev, with each launch's floor in its arguments."""
    from kperf.present import perfetto
    from kperf.queries import answers
    from kperf.queries.selection import Filter

    with open_store().reading() as connection:
        picture = answers.timeline(connection, Filter(**where), positions)
    write(perfetto.as_json(picture), output)


COMMANDS: list[click.Command] = [advise, what_if, timeline]
