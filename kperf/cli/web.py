"""Commands for the browser: serve, demo and report."""

import tempfile
from pathlib import Path
from typing import Any

import click

from kperf.cli.common import db_option, filters, note, open_store, options, output_option, setting, write

_server_options = options(
    click.option("--port", type=click.IntRange(0, 65535), default=8050, show_default=True, help="0 takes a free one."),
    click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on. There is no login."),
    click.option("--allow-host", "allowed", multiple=True, help="A host name that a proxy passes on; may be repeated."),
    db_option,
)


@click.command()
@_server_options
def serve(**where: Any) -> None:
    """Serve the dashboard. It only reads, and shows new runs without a restart."""
    from kperf.dashboard.server import serve as run

    run(open_store(), note, **where)


@click.command()
@_server_options
@click.option("--serve/--no-serve", "serving", default=True, help="With --db and --no-serve, only load the data.")
def demo(serving: bool, **where: Any) -> None:
    """Open the dashboard on bundled H200 and GB10 data.

    The data goes into a temporary database, or into --db. KPERF_DB is left alone.
    """
    from kperf.dashboard.server import serve as run
    from kperf.db.store import Store
    from kperf.workflows.demo import load

    with tempfile.TemporaryDirectory(prefix="kperf-demo-") as folder:
        store = Store(setting("db") or Path(folder) / "demo.db", note)
        note(f"Loading the demo data into {store.name}")
        load(store)
        if serving:
            run(store, note, open_browser=True, **where)


@click.command()
@filters
@output_option
@click.option("--format", type=click.Choice(["html", "markdown"]), help="[default: markdown for a .md file, else html]")
@db_option
def report(output: Path | None, format: str | None, **where: Any) -> None:
    """Write the tables and plots as one HTML file, or as a Markdown page."""
    from kperf.dashboard import report as reports
    from kperf.queries.selection import Filter

    markdown = format == "markdown" or (format is None and output is not None and output.suffix in (".md", ".markdown"))
    with open_store().reading() as connection:
        text = (reports.markdown if markdown else reports.html)(connection, Filter(**where))
    write(text, output)


COMMANDS: list[click.Command] = [serve, demo, report]
