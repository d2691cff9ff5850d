"""Searches for the remedies that speed up an unmodified program, and stores the experiment."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kperf import vcs
from kperf.advice.remedies import for_trials
from kperf.db.store import Store
from kperf.name_matching import choose
from kperf.records.runs import Finding
from kperf.redaction import redact
from kperf.runner import run_names
from kperf.runner.sandbox import session
from kperf.runner.try_ import search_record
from kperf.runner.try_.search import Search, SearchOptions
from kperf.workflows import decisions, folders, ingest


class TryResult(NamedTuple):
    experiment: str  # its name
    record: dict[str, Any]
    manual_findings: list[Finding]  # those that kperf cannot apply from outside


def try_remedies(
    store: Store,
    options: SearchOptions,
    *,
    run: str | None = None,
    has_sandbox: bool = True,
    traces_dir: Path | None = None,
    notify: Callable[..., None] = lambda *messages: None,
    on_result: Callable[[TryResult], None] = lambda result: None,
) -> TryResult:
    """Runs the search. After an interrupt or a failure, what was measured still goes to `on_result` and is stored."""
    remedy_ids = (choose("remedy", remedy, for_trials())[0] for remedy in options.remedies)
    options = options._replace(remedies=tuple(dict.fromkeys(remedy_ids)))
    name = run or run_names.of_command(options.command)
    store.prepare()
    predictor = search_record.Predictor(store.profiles())
    with session.opened(has_sandbox) as sandbox:
        folder = folders.new_folder(store, name, traces_dir)
        search = Search(options, sandbox, folder, predictor.advise, predictor.predict, notify)
        notify(*sandbox.notice())
        try:
            search.run()
        finally:
            if search.outcomes[()]:  # the unmodified program was timed
                result = _result(search, decisions.free_name(store, name))
                on_result(result)
                notify(_store(store, search, result))
    return result


def _result(search: Search, name: str) -> TryResult:
    command = redact(shlex.join(search.plan.command))
    record = search_record.record(search, change=f"Remedies from outside, on {command}")
    return TryResult(name, record, search_record.manual_findings(search))


def _store(store: Store, search: Search, result: TryResult) -> str:
    """Stores the experiment with the runs before and after, and returns a sentence that names them."""
    record_file = search.folder / "record.json"
    record_file.write_text(decisions.as_json(result.record), encoding="utf-8")
    name = ingest.one(store, record_file, ingest.Request(run=result.experiment)).run
    runs = []
    for side, path in search_record.files(search).items():
        request = ingest.Request(run=f"{name}.{side}", commit=vcs.head() if side == "before" else None)
        runs.append(ingest.one(store, path, request).run)
    return f"Stored experiment {name}, and the {'runs' if len(runs) > 1 else 'run'} {' and '.join(runs)}."
