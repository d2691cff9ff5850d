"""Commands for the browser: serve, view, demo, publish and report."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from kperf.site.contents import Request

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
        or_any_port = _is_default("port")
        run(
            store,
            note,
            host,
            port,
            allowed,
            open_browser=True,
            prefix=prefix,
            or_any_port=or_any_port,
            is_temporary=True,
        )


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
            run(store, note, open_browser=True, is_demo=True, is_temporary=not setting("db"), **server_options)


_content_options = options(
    click.option("--title", help="The title of the first page."),
    click.option(
        "--limit",
        "findings",
        type=click.IntRange(1),
        default=3,
        show_default=True,
        help="Number of findings per regime.",
    ),
    click.option(
        "--include-private",
        is_flag=True,
        help="Keep local paths, host names, command lines, failure messages and patches.",
    ),
)


def _request(arguments: dict[str, Any]) -> "Request":
    """Takes the filters and the content options out of a command's arguments."""
    from kperf.queries.selection import Filter
    from kperf.site.contents import Request

    where = Filter(**{name: arguments.pop(name) for name in Filter.__dataclass_fields__ if name in arguments})
    return Request(where, **{name: arguments.pop(name) for name in Request._fields if name in arguments})


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@filters
@_content_options
@db_option
def publish(folder: Path, **arguments: Any) -> None:
    """Write a static site of the results.

    It has pages for each model and GPU, kernel library and experiment, and needs no server or network.
    DIR must be new, empty, or a site that this command wrote.
    """
    from kperf.site import publishing
    from kperf.wording import count

    site = publishing.publish(open_store(), folder, _request(arguments))
    note(*site.notes, f"Wrote {count(site.pages, 'page')}; open {site.first_page}.")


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
@_content_options
@db_option
def report(output: Path | None, format: str | None, base: str | None, new: str | None, **arguments: Any) -> None:
    """Write an HTML or Markdown report.

    The report is the site of `kperf publish` in a single file.
    """
    from kperf.site import publishing

    is_markdown = output is not None and output.suffix in (".md", ".markdown")
    request = _request(arguments)
    terms = terms_of(regime=request.where.regime, **arguments)
    result = publishing.report(
        open_store(), request, format or ("markdown" if is_markdown else "html"), base, new, terms
    )
    write(result.text, output)
    note(*result.notes)


COMMANDS: list[click.Command] = [serve, view, demo, publish, report]
