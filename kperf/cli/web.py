"""Commands for the browser: serve, view, demo and report."""

import tempfile
from pathlib import Path
from typing import Any

import click

from kperf.cli.changes import rule_options, terms_of
from kperf.cli.common import (
    db_option,
    filters,
    note,
    open_store,
    options,
    output_option,
    setting,
    stored_profiles,
    write,
)
from kperf.cli.ingest import ingest_quietly, read_options, request_of

_server_options = options(
    click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=8050,
        show_default=True,
        help="The port to listen on; 0 picks a free one.",
    ),
    click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on. There is no login."),
    click.option(
        "--allow-host",
        "allowed",
        multiple=True,
        help="Also accept this Host header, as sent by a reverse proxy; may be repeated.",
    ),
    click.option("--prefix", metavar="PATH", default="", help="The URL prefix, if a reverse proxy does not strip it."),
)


@click.command()
@_server_options
@db_option
def serve(**server_options: Any) -> None:
    """Serve the dashboard. It is read-only, and shows new runs without a restart."""
    from kperf.dashboard.server import serve as run

    run(open_store(), note, **server_options)


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--hardware", help="The hardware profile, if a file names no GPU or the wrong one.")
@read_options
@_server_options
@db_option
def view(
    paths: tuple[Path, ...], port: int, host: str, allowed: tuple[str, ...], prefix: str, **arguments: Any
) -> None:
    """Open traces in the dashboard without storing them.

    The database is used only for its hardware profiles.
    """
    from kperf.dashboard.server import serve as run
    from kperf.db.store import Store
    from kperf.workflows.storing import change_profiles

    with tempfile.TemporaryDirectory(prefix="kperf-") as folder:
        store = Store(Path(folder) / "kperf.db")
        with store.writing() as connection:
            change_profiles(connection, stored_profiles())
        ingest_quietly(store, paths, request_of(arguments))
        store.name = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        run(store, note, host, port, allowed, open_browser=True, prefix=prefix, or_any_port=_is_default("port"))


def _is_default(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) == click.core.ParameterSource.DEFAULT


@click.command()
@_server_options
@db_option
@click.option("--serve/--no-serve", "serving", default=True, help="With --db and --no-serve, only load the data.")
def demo(serving: bool, **server_options: Any) -> None:
    """Open the dashboard on bundled H200 and GB10 data.

    The data is loaded into a temporary database, or into --db. $KPERF_DB is ignored.
    """
    from kperf.dashboard.server import serve as run
    from kperf.db.store import Store
    from kperf.workflows.demo import load

    with tempfile.TemporaryDirectory(prefix="kperf-demo-") as folder:
        store = Store(setting("db") or Path(folder) / "demo.db", note)
        note(f"Loading the demo data into {store.name}")
        load(store)
        if serving:
            run(store, note, open_browser=True, **server_options)


@click.command()
@filters
@output_option
@click.option(
    "--format",
    type=click.Choice(["html", "markdown"]),
    help="The output format.  [default: markdown for a .md file, else html]",
)
@click.option(
    "--base", metavar="GLOB", help="With --new: begin the report with a comparison against these runs or this commit."
)
@click.option("--new", metavar="GLOB", help="The runs to compare with --base.")
@rule_options
@click.option("--limit", type=click.IntRange(1), default=3, show_default=True, help="Number of findings per regime.")
@db_option
def report(
    output: Path | None, format: str | None, base: str | None, new: str | None, limit: int, **arguments: Any
) -> None:
    """Write an HTML or Markdown report.

    The report is a single file with the findings, tables and plots.
    """
    from kperf.compare import run_comparison
    from kperf.dashboard import report as reports
    from kperf.queries.selection import Filter

    if bool(base) != bool(new):
        raise click.UsageError("a comparison needs both --base and --new")
    if format is None and output is not None and output.suffix in (".md", ".markdown"):
        format = "markdown"
    render = reports.markdown if format == "markdown" else reports.html
    where = Filter(**{name: arguments.pop(name) for name in Filter.__dataclass_fields__ if name in arguments})
    with open_store().reading() as connection:
        comparison = None
        if base and new:
            comparison = run_comparison.by_name(connection, base, new, terms_of(regime=where.regime, **arguments))
        text = render(connection, where, comparison, limit)
    write(text, output)


COMMANDS: list[click.Command] = [serve, view, demo, report]
