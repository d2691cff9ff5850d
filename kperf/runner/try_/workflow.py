"""Searches for the remedies that speed up an unmodified program, and stores the experiment."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kperf import vcs
from kperf.advice.remedies import for_trials
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.name_matching import choose
from kperf.queries.experiments import TRIED_ON
from kperf.records.runs import Finding
from kperf.redaction import redact
from kperf.runner import run_names
from kperf.runner.sandbox import session
from kperf.runner.try_ import search_record
from kperf.runner.try_.arm_runner import ArmRunner
from kperf.runner.try_.confirmation import Confirmation
from kperf.runner.try_.search import Search, SearchOptions
from kperf.workflows import decisions, folders, ingest


class TryResult(NamedTuple):
    experiment: str  # its name
    record: dict[str, Any]
    manual_findings: list[Finding]  # those that kperf cannot apply, or could neither prove nor refute


def try_remedies(
    store: Store,
    options: SearchOptions,
    *,
    run: str | None = None,
    has_sandbox: bool = True,
    traces_dir: Path | None = None,
    patch_file: Path | None = None,
    notify: Callable[..., None] = lambda *messages: None,
    on_result: Callable[[TryResult], None] = lambda result: None,
) -> TryResult:
    """Runs the search. After an interrupt or a failure, what was measured still goes to `on_result` and is stored."""
    remedy_ids = (choose("remedy", remedy, for_trials())[0] for remedy in options.remedies)
    options = options._replace(remedies=tuple(dict.fromkeys(remedy_ids)))
    name = run or run_names.of_command(options.command)
    if patch_file:
        _check_patch_file(patch_file)
    store.prepare()
    predictor = search_record.Predictor(store.profiles())
    with session.opened(has_sandbox) as sandbox:
        folder = folders.new_folder(store, name, traces_dir)
        runner = ArmRunner(options.command, sandbox, options.timeout_s, options.budget_s, folder, notify)
        confirmation = Confirmation(Search(options, runner, predictor.advise, predictor.predict))
        notify(*sandbox.notice())
        try:
            confirmation.search.run()
            confirmation.run()
        finally:
            if runner.outcomes[()]:  # the unmodified program was timed
                confirmation.drop_unless_proven()
                result = _result(confirmation, decisions.free_name(store, name))
                on_result(result)
                notify(_store(store, confirmation, result))
                if patch_file:
                    notify(_write_patch(patch_file, confirmation))
    return result


def _result(confirmation: Confirmation, name: str) -> TryResult:
    search = confirmation.search
    command = redact(shlex.join(search.plan.command))
    record = search_record.record(confirmation, change=TRIED_ON + command)
    return TryResult(name, record, search_record.manual_findings(search))


def _check_patch_file(path: Path) -> None:
    """Refuses, before the slow search, a file that cannot be written or that holds anything but an earlier patch."""
    if not path.parent.is_dir() or path.is_dir():
        raise KperfError(f"cannot write the patch to {path}; name a file in an existing folder")
    if path.is_file() and path.read_bytes()[:4] not in (b"", b"diff", b"--- "):
        raise KperfError(f"{path} exists and is not a patch; name another file")


def _write_patch(path: Path, confirmation: Confirmation) -> str:
    """An earlier patch must not pass for this search's, so it is replaced even if there is nothing to write."""
    diff = confirmation.edits.diff_bytes if confirmation.edits else b""
    if not diff and not path.exists():
        return f"There is no patch, so {path} was not written."
    path.write_bytes(diff)
    return (
        f"Apply the patch with: {shlex.join(['git', 'apply', str(path)])}"
        if diff
        else f"There is no patch, so {path} is empty."
    )


def _store(store: Store, confirmation: Confirmation, result: TryResult) -> str:
    """Stores the experiment with the runs before and after, and returns a sentence that names them."""
    record_file = confirmation.search.runner.folder / "record.json"
    record_file.write_text(decisions.as_json(result.record), encoding="utf-8")
    name = ingest.one(store, record_file, ingest.Request(run=result.experiment)).run
    runs = []
    for side, path in search_record.files(confirmation).items():
        request = ingest.Request(run=f"{name}.{side}", commit=vcs.head() if side == "before" else None)
        runs.append(ingest.one(store, path, request).run)
    return f"Stored experiment {name}, and the {'runs' if len(runs) > 1 else 'run'} {' and '.join(runs)}."
