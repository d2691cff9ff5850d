"""Runs the arms of an A/B test, and makes the experiment's record."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kperf import vcs
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.queries import experiments
from kperf.records import ReadOptions
from kperf.runner import experiment
from kperf.runner.ab import ab_arms
from kperf.runner.ab.ab_arms import AbOptions
from kperf.workflows import decisions, folders, ingest, inputs, reading


class AbResult(NamedTuple):
    cells: pd.DataFrame  # one for each arm and setting, with its verdict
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
    traces_dir: Path | None = None,
    notify: Callable[..., None] = lambda *messages: None,
) -> AbResult:
    """Runs the rounds, and with `save` stores the experiment. An interrupt keeps the rounds that are done."""
    if (decision or change) and not save:
        raise KperfError("--decision and --change require --save NAME")
    inputs.check_options(read_options)
    if save:
        store.prepare()
        with store.reading() as connection:
            decisions.check_name(connection, save)
    folder = folders.new_folder(store, save or "ab", traces_dir)
    is_interrupted = False
    results: list[experiment.Result] = []
    with ab_arms.arms_of(options, folder, notify) as arms:
        try:
            results.extend(ab_arms.results(options, arms, folder, read_options, notify))
        except KeyboardInterrupt:
            is_interrupted = True
    change = change or f"{', '.join(arm.name for arm in arms[1:])} against {arms[0].name}"
    record = experiment.record(arms, results, change=change, decision=decision, measured_at=vcs.head())
    path = folder / "record.json"
    path.write_text(decisions.as_json(record), encoding="utf-8")
    if not record["screens"]:
        raise KperfError(f"no arm produced a timing; the logs are in {folder}")
    if save:
        try:
            ingest.one(store, path, ingest.Request(run=save))
        except KperfError as error:
            raise KperfError(f"{error}\nThe result is kept in {path}; save it with `kperf ingest`.") from error
    later_notes = [note for note in record.get("notes", ()) if note not in experiment.notes_of(arms)]
    cells = experiments.cells_of(reading.read(path, ReadOptions()))
    return AbResult(cells, record, path, [*record.get("failures", ()), *later_notes], is_interrupted)
