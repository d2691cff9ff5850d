"""Options that several commands share, and the two output streams."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kperf.redaction import redact

if TYPE_CHECKING:
    import pandas as pd

    from kperf.db.store import Store
    from kperf.present.document import Block
    from kperf.present.summary import Summary
    from kperf.roofline.hardware import Profile

F = TypeVar("F", bound=Callable[..., Any])
DB_HELP = "The database: a file, or postgresql://…  [default: $KPERF_DB, else ./kperf.db]"
FILE = click.Path(dir_okay=False, path_type=Path)


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _remember(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[parameter.name or ""] = value


# These two work before or after a subcommand, so they are kept in the context, not passed.
db_option = click.option("--db", metavar="PATH_OR_URL", expose_value=False, callback=_remember, help=DB_HELP)


def _format_option(*formats: str, help: str) -> Callable[[Any], Any]:
    choice = click.Choice(["table", "csv", "json", "markdown", *formats], case_sensitive=False)
    return click.option("--format", type=choice, expose_value=False, callback=_remember, help=help)


_ROWS_HELP = "How to print rows. JSON and CSV are unrounded."
row_options = options(_format_option(help=_ROWS_HELP), db_option)
summary_options = options(
    _format_option("summary", help=f"{_ROWS_HELP} `summary` is one small JSON object with the verdict."), db_option
)
source_filters = options(
    click.option("--run", metavar="GLOB", help="Only these runs."),
    click.option("--job", metavar="GLOB", help="Only the runs of these jobs."),
    click.option("--model", help="Only this model."),
    click.option("--hardware", help="Only this GPU."),
    click.option("--regime", help="Only this regime."),
)
filters = options(
    source_filters, click.option("--plan", help="The plan to split by, or `none`.  [default: the newest that fits]")
)
traces_option = click.option(
    "--traces",
    "parent",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to keep the files and logs.  [default: kperf-traces]",
)
output_option = click.option("--output", "-o", type=FILE, help="Write to this file, not to stdout.")


def setting(name: str) -> str | None:
    return click.get_current_context().meta.get(name)


def open_store() -> "Store":
    from kperf.db.store import Store

    return Store(setting("db"), note)


def stored_profiles() -> list["Profile"]:
    """Those of the database, if there is one. If there is none, its libraries are not loaded."""
    if not (setting("db") or os.environ.get("KPERF_DB") or Path("kperf.db").exists()):
        return []
    store = open_store()
    if store.path and not store.path.exists():
        note(f"There is no database at {store.name}, so the bundled hardware profiles are used.")
    return store.profiles()


def note(*messages: str) -> None:
    from kperf.present.document import printable

    for message in messages:
        click.echo(printable(redact(message)), err=True)


def fail(error: Exception) -> None:
    for line in str(error).split("\n"):
        note(f"error: {line}")


def write(text: str, output: Path | None = None) -> None:
    if output is None:
        click.echo(text, nl=False)
        return
    from kperf.workflows import outputs

    kept = outputs.write(open_store(), output, text)
    note(f"Wrote {output}." + (f" What it held before is kept as {kept.name}." if kept else ""))


def for_people() -> bool:
    return setting("format") not in ("csv", "json", "summary")


def wants_summary() -> bool:
    return setting("format") == "summary"


def emit_summary(summary: "Summary") -> None:
    from kperf.present.summary import as_json

    context = click.get_current_context()
    write(as_json(context.command.name or "", summary))
    context.meta["has_summary"] = True  # an error after this must not print a second one


def as_text(blocks: "Iterable[Block]") -> str:
    from kperf.present import document

    return document.as_text(blocks, shutil.get_terminal_size().columns if sys.stdout.isatty() else None)


def emit_rows(names: list[str], rows: Iterable[Any], page: "Callable[[], Iterable[Block]]") -> None:
    """Prints the rows for programs, or the page for people."""
    from kperf.present import document

    if for_people():
        write(document.as_markdown(page()) if setting("format") == "markdown" else as_text(page()))
    else:
        write((document.as_json if setting("format") == "json" else document.as_csv)(names, rows))


def emit(
    table: "pd.DataFrame", page: "Callable[[], Iterable[Block]] | None" = None, columns: Iterable[str] = ()
) -> None:
    """Without a page, people get one table of `columns`, or of all."""
    from kperf.present.document import Table
    from kperf.queries.frames import records

    rows = [] if page and for_people() else records(table)
    names = [str(name) for name in table.columns]
    emit_rows(names, (list(row.values()) for row in rows), page or (lambda: [Table.of(rows, list(columns) or names)]))
