"""Writes what a run holds: measurements, timelines and an experiment."""

import json
from collections import defaultdict
from dataclasses import asdict, fields
from typing import Any

from sqlalchemy import Connection, select

from kperf import dtypes, files, names, shapes
from kperf.db import profiles, rows, schema
from kperf.records import EMPTY_SHA256, Experiment, Measurement, Reading, record_hash
from kperf.stats.paired import recompute

AS_READ = [field.name for field in fields(Measurement) if field.name in schema.measurement.c]
_DESCRIPTION = ("change", "decision", "date", "commit_sha", "conclusion", "correctness")


def write(connection: Connection, run_id: int, reading: Reading) -> None:
    rows.insert_list(connection, schema.run_warning, run_id, ({"warning": text} for text in reading.warnings))
    rows.insert_list(connection, schema.timeline, run_id, map(asdict, reading.timelines))
    _measurements(connection, run_id, reading)
    profiles.adopt(connection, reading.gpus)
    profiles.compute_floors(connection, schema.measurement.c.run_id == run_id)
    if reading.experiment:
        _experiment(connection, run_id, reading.experiment)


def _hashed(raw_text: str) -> dict[str, str]:
    text = rows.storable(raw_text)
    return {"raw_text": text, "record_hash": record_hash(text)}


def _measurements(connection: Connection, run_id: int, reading: Reading) -> None:
    lines = {(line.process, line.device, line.regime): line for line in reading.timelines}
    own_times: dict[tuple[Any, ...], list[float | None]] = defaultdict(list)
    for row in reading.measurements:
        own_times[row.process, row.device, row.regime, row.gpu, row.model].append(row.total_own_us)
    # Without a timeline, a regime's total is known only if every row states its part.
    totals = {key: None if None in parts else sum(filter(None, parts)) for key, parts in own_times.items()}
    contests: dict[tuple[Any, ...], int] = {}

    def values(position: int, row: Measurement) -> dict[str, Any]:
        place = (row.process, row.device, row.regime, row.gpu, row.model)
        line = lines.get(place[:3])
        workload = (*place, *_workload(row)) if row.impl else None
        return {
            **{name: getattr(row, name) for name in AS_READ},
            **_hashed(row.raw_text),
            "run_id": run_id,
            "position": position,
            "steps": line.steps if line else None,
            "regime_own_us": line.busy_us if line else totals[place],
            "contest": contests.setdefault(workload, len(contests)) if workload else None,
        }

    table = schema.measurement
    rows.insert(connection, table, (values(*each) for each in enumerate(reading.measurements)))
    ids = connection.scalars(select(table.c.id).where(table.c.run_id == run_id).order_by(table.c.position)).all()
    stored = list(zip(ids, reading.measurements, strict=True))
    kernels = (
        {"measurement_id": id_, "position": index, "short_name": names.short_name(use.name), **use._asdict()}
        for id_, row in stored
        for index, use in enumerate(row.kernels)
    )
    rows.insert(connection, schema.measurement_kernel, kernels)
    keys = (
        {"measurement_id": id_, "position": index, "key": key, **_key_value(value)}
        for id_, row in stored
        for index, (key, value) in enumerate(row.keys.items())
    )
    rows.insert(connection, schema.measurement_key, keys)


def _workload(row: Measurement) -> tuple[str, ...]:
    types = [dtypes.find(part) or part for part in (row.dtype or "").split("/")]
    return row.label.casefold(), (row.workload or "").casefold(), shapes.match_key(row.shape), *types


def _key_value(value: Any) -> dict[str, Any]:
    value = value.isoformat() if hasattr(value, "isoformat") else value
    is_json = not isinstance(value, str)
    text = json.dumps(value, default=str, ensure_ascii=False) if is_json else value
    return {"value": text, "is_json": is_json, "number": float(value) if files.is_number(value) else None}


def _experiment(connection: Connection, run_id: int, experiment: Experiment) -> None:
    owner = rows.insert_one(
        connection,
        schema.experiment,
        run_id=run_id,
        arms=json.dumps(experiment.arms),
        **{name: getattr(experiment, name) for name in _DESCRIPTION},
        **_hashed(experiment.raw_text),
    )
    cells = (
        {
            **{name: getattr(cell, name) for name in ("screen", "arm", "reference", "params")},
            **{name: json.dumps(getattr(cell, name)) for name in ("times_us", "reference_us")},
            **recompute(cell)._asdict(),
        }
        for cell in experiment.cells
    )
    rows.insert_list(connection, schema.experiment_cell, owner, cells)
    hashes = ({**each._asdict(), "is_empty": each.sha256 == EMPTY_SHA256} for each in experiment.hashes)
    rows.insert_list(connection, schema.experiment_hash, owner, hashes)
