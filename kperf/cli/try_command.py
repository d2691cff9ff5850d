"""The `try` command, which applies remedies to an unmodified program and measures them."""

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
    help="Time limit for the program to complete its next step, in seconds.",
)

sandbox_option = click.option(
    "--no-sandbox",
    "has_sandbox",
    flag_value=False,
    default=True,
    help="Run without the sandbox, on machines that do not support it. The program's file changes are then real.",
)


def name_of(command: Sequence[str]) -> str:
    """Returns the name of the command's script, or else of its program."""
    words = [word.strip("'\"") for word in redact(shlex.join(command)).split()]
    scripts = [word for word in words if word.endswith((".py", ".sh"))]
    return Path(scripts[0] if scripts else words[0]).stem


@click.command("try", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option(
    "--remedy", "remedies", metavar="ID", multiple=True, help="Try only this remedy, such as autocast; may be repeated."
)
@click.option("--exact", is_flag=True, help="Skip the remedies that change the numerics.")
@click.option(
    "--budget",
    "budget_s",
    type=click.FloatRange(0),
    default=300,
    show_default=True,
    help="Total time budget, in seconds.",
)
@timeout_option
@sandbox_option
@click.option(
    "--run", help="The experiment's name; its runs are NAME.before and NAME.after.  [default: the script's name]"
)
@traces_option
@summary_options
def try_(run: str | None, traces_dir: Path | None, has_sandbox: bool, **arguments: Any) -> None:
    """Try optimizations on an unmodified PyTorch program.

    Runs COMMAND many times, for a few steps each, in a sandbox that discards its file changes. It measures each remedy,
    and prints the code edits for those that make the step faster.

    Example: kperf try -- python train.py
    """
    from kperf.advice.remedies import for_trials
    from kperf.name_matching import choose
    from kperf.runner.sandbox import session
    from kperf.runner.try_ import search_record
    from kperf.runner.try_.search import Search, SearchOptions
    from kperf.workflows import folders

    remedy_ids = [choose("remedy", remedy, for_trials())[0] for remedy in arguments["remedies"]]
    arguments["remedies"] = tuple(dict.fromkeys(remedy_ids))
    store = open_store()
    name = run or name_of(arguments["command"])
    store.prepare()
    predictor = search_record.Predictor(store.profiles())
    with session.opened(has_sandbox) as sandbox:
        folder = folders.new_folder(store, name, traces_dir)
        search = Search(SearchOptions(**arguments), sandbox, folder, predictor.advise, predictor.predict, note)
        note(*sandbox.notice())
        try:
            search.run()
        finally:
            if search.outcomes[()]:  # the unmodified program was timed
                _report_and_store(search, name)


def _report_and_store(search: "Search", name: str) -> None:
    """Prints the result, and stores the experiment with the runs before and after."""
    from kperf import vcs
    from kperf.present import result_summaries, try_result
    from kperf.runner.try_ import search_record
    from kperf.workflows import decisions, ingest

    store = open_store()
    name = decisions.free_name(store, name)
    command = redact(shlex.join(search.plan.command))
    record = search_record.record(search, change=f"Remedies from outside, on {command}")
    changes = record["changes"]
    if wants_summary():
        is_faster = bool(record["lines"])
        emit_summary(result_summaries.try_(record, is_faster, ["kperf", "experiment", "show", name]))
    else:
        manual = search_record.manual_findings(search)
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
