"""Runs the arms of an A/B test, and makes the experiment's record."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kperf import vcs
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.queries import experiments
from kperf.records import ReadOptions
from kperf.runner import experiment
from kperf.runner.ab import ab_arms
from kperf.runner.ab.ab_arms import AbOptions
from kperf.stats.difference import Rules
from kperf.workflows import decisions, folders, ingest, inputs


class AbResult(NamedTuple):
    results: experiments.Results
    record: dict[str, Any]
    path: Path  # of the record, as JSON
    warnings: list[str]  # failures, and notes that were not given before the rounds
    is_interrupted: bool


def ab(
    store: Store,
    options: AbOptions,
    read_options: ReadOptions,
    *,
    save: str | None = None,
    change: str | None = None,
    decision: str | None = None,
    min_change_pct: float = experiments.MIN_CHANGE_PCT,
    reference: str | None = None,
    traces_dir: Path | None = None,
    notify: Callable[..., None] = lambda *messages: None,
) -> AbResult:
    """Runs the rounds, and with `save` stores the experiment. An interrupt keeps the rounds that are done."""
    if (decision or change) and not save:
        raise KperfError("--decision and --change require --save NAME")
    inputs.check_options(read_options)
    Rules(min_change_pct)  # refuses a bad value before the rounds
    if save:
        store.prepare()
        with store.reading() as connection:
            decisions.check_name(connection, save)
    folder = folders.new_folder(store, save or "ab", traces_dir)
    is_interrupted = False
    results: list[experiment.Result] = []
    with ab_arms.arms_of(options, folder, notify) as arms:
        if reference is not None:
            experiments.check_reference(reference, [arm.name for arm in arms])
        try:
            results.extend(ab_arms.results(options, arms, folder, read_options, notify))
        except KeyboardInterrupt:
            is_interrupted = True
    change = change or f"{', '.join(arm.name for arm in arms[1:])} against {arms[0].name}"
    record = experiment.record(arms, results, change=change, decision=decision, measured_at=vcs.head())
    path = folder / "record.json"
    text = decisions.as_json(record)
    path.write_text(text, encoding="utf-8")
    if not record["screens"]:
        raise KperfError(f"no arm produced a timing; the logs are in {folder}")
    if save:
        try:
            ingest.one(store, path, ingest.Request(run=save))
        except KperfError as error:
            raise KperfError(f"{error}\nThe result is kept in {path}; save it with `kperf ingest`.") from error
    later_notes = [note for note in record.get("notes", ()) if note not in experiment.notes_of(arms)]
    if reference is not None and not any(run.times for run in results if run.trial.arm.name == reference):
        later_notes.append(f"{reference} has no times, so the arms are compared with {arms[0].name}.")
        reference = None
    judged = experiments.results_of(json.loads(text), min_change_pct, reference)
    return AbResult(judged, record, path, [*record.get("failures", ()), *later_notes], is_interrupted)
