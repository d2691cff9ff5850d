"""Options that several commands share, and helpers that print to stdout and stderr."""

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
SECONDS = click.FloatRange(0, 1e7, min_open=True)


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combines several click options into one decorator."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _remember(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[parameter.name or ""] = value


# --db and --format are accepted before or after a subcommand, so they are stored in the context; see `setting`.
db_option = click.option("--db", metavar="PATH_OR_URL", expose_value=False, callback=_remember, help=DB_HELP)


def _format_option(*formats: str, help: str) -> Callable[[Any], Any]:
    choice = click.Choice(["table", "csv", "json", "markdown", *formats], case_sensitive=False)
    return click.option("--format", type=choice, expose_value=False, callback=_remember, help=help)


_FORMAT_HELP = "The output format. JSON and CSV values are not rounded."
row_options = options(_format_option(help=_FORMAT_HELP), db_option)
summary_options = options(
    _format_option("summary", help=f"{_FORMAT_HELP} `summary` is one small JSON object with the verdict."), db_option
)
run_filter = click.option("--run", metavar="GLOB", help="Only these runs, or the newest run of this series.")
source_filters = options(
    run_filter,
    click.option("--job", metavar="GLOB", help="Only the runs of these jobs."),
    click.option("--model", help="Only this model."),
    click.option("--hardware", help="Only this GPU."),
    click.option("--regime", help="Only this regime."),
)
filters = options(
    source_filters,
    click.option("--plan", help="Split the kernels by this plan, or `none`.  [default: the newest matching plan]"),
)
traces_option = click.option(
    "--traces",
    "traces_dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for traces, results and logs.  [default: kperf-traces]",
)
output_option = click.option("--output", "-o", type=FILE, help="Write to this file instead of stdout.")


def setting(name: str) -> str | None:
    """Returns the value of --db or --format, wherever on the command line it was given."""
    return click.get_current_context().meta.get(name)


def open_store() -> "Store":
    from kperf.db.store import Store

    return Store(setting("db"), note)


def stored_profiles() -> list["Profile"]:
    """Returns the database's hardware profiles. With no database, it avoids the slow import of SQLAlchemy."""
    if not (setting("db") or os.environ.get("KPERF_DB") or Path("kperf.db").exists()):
        return []
    store = open_store()
    if store.path and not store.path.exists():
        note(f"There is no database at {store.name}, so the bundled hardware profiles are used.")
    return store.profiles()


def note(*messages: str) -> None:
    """Prints each message to stderr, with secrets redacted."""
    from kperf.present.document import printable

    for message in messages:
        click.echo(printable(redact(message)), err=True)


def print_error(error: Exception) -> None:
    for line in str(error).split("\n"):
        note(f"error: {line}")


def write(text: str, output: Path | None = None) -> None:
    if output is None:
        click.echo(text, nl=False)
        return
    from kperf.workflows import outputs

    backup = outputs.write(open_store(), output, text)
    note(f"Wrote {output}." + (f" Its previous contents are saved as {backup.name}." if backup else ""))


def is_human_readable() -> bool:
    return setting("format") not in ("csv", "json", "summary")


def wants_summary() -> bool:
    return setting("format") == "summary"


def emit_summary(summary: "Summary") -> None:
    from kperf.present.summary import as_json

    context = click.get_current_context()
    write(as_json(context.command.name or "", summary))
    context.meta["has_summary"] = True  # so that a later error does not print a second summary


def as_text(blocks: "Iterable[Block]") -> str:
    from kperf.present import document

    return document.as_text(blocks, shutil.get_terminal_size().columns if sys.stdout.isatty() else None)


def emit_rows(names: list[str], rows: Iterable[Any], page: "Callable[[], Iterable[Block]]") -> None:
    """Prints `rows` as JSON or CSV, or `page()` as text or Markdown, depending on --format."""
    from kperf.present import document

    output_format = setting("format")
    if output_format == "markdown":
        write(document.as_markdown(page()))
    elif is_human_readable():
        write(as_text(page()))
    elif output_format == "json":
        write(document.as_json(names, rows))
    else:
        write(document.as_csv(names, rows))


def emit(
    table: "pd.DataFrame", page: "Callable[[], Iterable[Block]] | None" = None, columns: Iterable[str] = ()
) -> None:
    """Prints a DataFrame as `emit_rows` does. The default page is one table of `columns`, or of every column."""
    from kperf.present.document import Table
    from kperf.queries.frames import records

    rows = [] if page and is_human_readable() else records(table)
    names = [str(name) for name in table.columns]

    def default_page() -> "list[Block]":
        return [Table.of(rows, list(columns) or names)]

    emit_rows(names, (list(row.values()) for row in rows), page or default_page)
