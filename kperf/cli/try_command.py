"""The command that tries remedies on an untouched program: try."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import emit_rows, note, open_store, row_options, traces_option
from kperf.redaction import redact

if TYPE_CHECKING:
    from kperf.runner.try_.search import Search

timeout_option = click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(0, 1e7, min_open=True),
    default=120,
    show_default=True,
    help="Seconds that the program may go without a step.",
)

sandbox_option = click.option(
    "--no-sandbox",
    "has_sandbox",
    flag_value=False,
    default=True,
    help="Let the program really change files, on a machine that allows no sandbox.",
)


def name_of(command: Sequence[str]) -> str:
    """Returns the name of the command's script, or else of its program."""
    words = [word.strip("'\"") for word in redact(shlex.join(command)).split()]
    return Path(next((word for word in words if word.endswith((".py", ".sh"))), words[0])).stem


@click.command("try", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option(
    "--remedy", "remedies", metavar="ID", multiple=True, help="Try only this, such as autocast; may be repeated."
)
@click.option("--exact", is_flag=True, help="Leave out what changes the numerics.")
@click.option(
    "--budget", "budget_s", type=click.FloatRange(0), default=300, show_default=True, help="Seconds for all of it."
)
@timeout_option
@sandbox_option
@click.option("--run", help="The experiment's name; its runs are NAME.before and NAME.after.  [default: the script's]")
@traces_option
@row_options
def try_(run: str | None, parent: Path | None, has_sandbox: bool, **given: Any) -> None:
    """Make an untouched PyTorch program faster from outside, and print the lines that would do the same.

    It runs COMMAND many times, for a few steps each, in a sandbox that discards its file changes.
    Example: kperf try -- python train.py
    """
    from kperf.name_matching import choose
    from kperf.runner.sandbox import session
    from kperf.runner.try_ import search, search_record
    from kperf.workflows import folders

    given["remedies"] = tuple(dict.fromkeys(choose("remedy", each, search.REMEDIES)[0] for each in given["remedies"]))
    store, name = open_store(), run or name_of(given["command"])
    store.prepare()
    predictor = search_record.Predictor(store.profiles())
    with session.opened(has_sandbox) as sandbox:
        folder = folders.new_folder(store, name, parent)
        found = search.Search(search.SearchOptions(**given), sandbox, folder, predictor.advise, predictor.predict, note)
        note(*sandbox.notice())
        try:
            found.run()
        finally:
            if found.outcomes[()]:
                _keep(found, name)


def _keep(found: "Search", name: str) -> None:
    from kperf import vcs
    from kperf.present import try_result as present
    from kperf.runner.try_ import search_record
    from kperf.workflows import decisions, ingest

    record = search_record.record(found, change=f"Remedies from outside, on {redact(shlex.join(found.plan.command))}")
    rows, left = record["changes"], search_record.for_a_person(found)
    emit_rows(list(rows[0]) if rows else [], [list(row.values()) for row in rows], lambda: present.blocks(record, left))
    (path := found.folder / "record.json").write_text(decisions.as_json(record), encoding="utf-8")
    store = open_store()
    name = ingest.one(store, path, ingest.Request(run=decisions.free_name(store, name))).run
    runs = [
        ingest.one(
            store, each, ingest.Request(run=f"{name}.{side}", commit=vcs.head() if side == "before" else None)
        ).run
        for side, each in search_record.files(found).items()
    ]
    note(f"Stored experiment {name}, and {' and '.join(f'run {each}' for each in runs)}.")


COMMANDS: list[click.Command] = [try_]
