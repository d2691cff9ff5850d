"""Saves a comparison or a record as an experiment, and amends it with a decision."""

import hashlib
import itertools
import json
import statistics
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection

from kperf.compare.run_comparison import Comparison
from kperf.db import contents, runs
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.queries import experiments, publication
from kperf.queries.frames import records
from kperf.records import Cell, EvidenceHash, Experiment, Reading
from kperf.redaction import redact
from kperf.workflows import folders, ingest, storing

_MAX_NAME_CHARS = 250
_STATED_TOLERANCE = 1e-9  # the saved values are not rounded


def save(
    store: Store, comparison: Comparison, name: str, decision: str | None, change: str | None, conclusion: str
) -> None:
    """Stores the comparison as an experiment, with the base runs as the reference arm."""
    name = redact(name)
    change = change and redact(change)
    decision = decision and redact(decision)
    sides = {"base": comparison.base, "new": comparison.new}
    rows = records(comparison.rows) + records(comparison.steps)
    cells = []
    for row in rows:
        params = " ".join(filter(None, (row["program"], row["label"], row["shape"], row.get("phase"), row.get("impl"))))
        paired_times = row["base_times"] if row["repeats_faster"] is not None else []
        for arm in sides:
            times = row[f"{arm}_times"]
            if not times:
                continue
            stated = {"median_us": statistics.median(times)}
            if arm == "new" and row["change_pct"] is not None:
                stated["geomean_change_pct"] = row["change_pct"]
            tolerances = dict.fromkeys(stated, _STATED_TOLERANCE)
            cells.append(Cell(row["regime"], arm, "base", params, times, paired_times, stated, tolerances))
    arms = {arm: ", ".join(run.name for run in side) for arm, side in sides.items()}
    with store.reading() as connection:
        new_runs = publication.runs(connection, [run.id for run in comparison.new])
    gpus = ", ".join(dict.fromkeys(gpu for run in new_runs for gpu in run["gpus"]))
    about = {"name": name, "change": change, "decision": decision, "gpu": gpus or None}
    text = json.dumps(about | {"arms": arms, "rows": rows}, indent=1)
    experiment = Experiment(
        text,
        change,
        decision,
        f"{datetime.now(UTC):%Y-%m-%d}",
        ", ".join(dict.fromkeys(run.commit_sha for run in comparison.new if run.commit_sha)) or None,
        conclusion,
        arms=arms,
        cells=cells,
        hashes=[EvidenceHash("source", run.name, run.source_sha256) for side in sides.values() for run in side],
    )
    source = runs.Source("(kperf compare)", hashlib.sha256(text.encode()).hexdigest(), name)
    with store.writing() as connection:
        check_name(connection, name)
        storing.store(connection, source, Reading("comparison", experiment=experiment))


def check_name(connection: Connection, name: str) -> None:
    if not name.strip() or len(name) > _MAX_NAME_CHARS or runs.is_taken(connection, redact(name)):
        raise KperfError(f"cannot save as {name!r}: the name is empty, too long or taken; `kperf rm` removes a run")


def free_name(store: Store, name: str) -> str:
    """Returns the first unused name of NAME, NAME-2, …, so that a new experiment is not a version of an old one."""
    name = redact(name)
    with store.reading() as connection:
        numbered = (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))
        return next(candidate for candidate in numbered if not runs.is_taken(connection, candidate))


def as_json(record: dict[str, Any]) -> str:
    """Returns the text of a record, without secrets."""
    return redact(json.dumps(record, indent=1, ensure_ascii=False)) + "\n"


def amend(store: Store, name: str, values: dict[str, str]) -> str:
    """Sets fields of an experiment, and returns its name.

    An ingested record gets a new version in a new file, because the original file may belong to the user.
    """
    with store.reading() as connection:
        about = experiments.detail(connection, name).about
    values = {key: redact(value) for key, value in values.items()}
    if about["format"] == "comparison":
        with store.writing() as connection:
            contents.amend_experiment(connection, about["id"], values)
    else:
        record = json.loads(about["raw_text"].lstrip("\ufeff"))
        text = as_json(values | {key: value for key, value in record.items() if key.lower() not in values})
        path = folders.new_folder(store, about["experiment"]) / "record.json"
        path.write_text(text, encoding="utf-8")
        ingest.one(store, path, ingest.Request(run=about["experiment"]))
    return str(about["experiment"])
