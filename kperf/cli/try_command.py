"""The command that tries remedies on an untouched program: try."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kperf.cli.common import emit_rows, emit_summary, note, open_store, summary_options, traces_option, wants_summary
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
@summary_options
def try_(run: str | None, parent: Path | None, has_sandbox: bool, **given: Any) -> None:
    """Make an untouched PyTorch program faster from outside, and print the lines that would do the same.

    It runs COMMAND many times, for a few steps each, in a sandbox that discards its file changes.
    Example: kperf try -- python train.py
    """
    from kperf.advice.remedies import for_trials
    from kperf.name_matching import choose
    from kperf.runner.sandbox import session
    from kperf.runner.try_ import search, search_record
    from kperf.workflows import folders

    given["remedies"] = tuple(dict.fromkeys(choose("remedy", each, for_trials())[0] for each in given["remedies"]))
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


def _keep(search: "Search", name: str) -> None:
    """Prints the result, and stores the experiment with the runs before and after."""
    from kperf import vcs
    from kperf.present import result_summaries, try_result
    from kperf.runner.try_ import search_record
    from kperf.workflows import decisions, ingest

    store = open_store()
    name = decisions.free_name(store, name)
    record = search_record.record(search, change=f"Remedies from outside, on {redact(shlex.join(search.plan.command))}")
    changes = record["changes"]
    if wants_summary():
        is_faster = bool(record["lines"])
        emit_summary(result_summaries.try_(record, is_faster, ["kperf", "experiment", "show", name]))
    else:
        manual = search_record.for_a_person(search)
        rows = [list(change.values()) for change in changes]
        emit_rows(list(changes[0]) if changes else [], rows, lambda: try_result.blocks(record, manual))
    record_file = search.folder / "record.json"
    record_file.write_text(decisions.as_json(record), encoding="utf-8")
    name = ingest.one(store, record_file, ingest.Request(run=name)).run
    runs = []
    for side, path in search_record.files(search).items():
        request = ingest.Request(run=f"{name}.{side}", commit=vcs.head() if side == "before" else None)
        runs.append(ingest.one(store, path, request).run)
    note(f"Stored experiment {name}, and the {'runs' if len(runs) > 1 else 'run'} {' and '.join(runs)}.")


COMMANDS: list[click.Command] = [try_]
