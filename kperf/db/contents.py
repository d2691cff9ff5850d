"""Writes a run's contents: measurements, timelines, findings, warnings and its experiment."""

import json
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

from sqlalchemy import Connection, func, select

from kperf import version
from kperf.db import checksums, floors, rows, schema, texts
from kperf.parsing import files
from kperf.records import (
    EMPTY_SHA256,
    MEASURED,
    Context,
    Experiment,
    KernelUse,
    Reading,
    measured,
    names,
    record_hash,
)
from kperf.records.runs import Run
from kperf.records.steps import Timeline

_EXPERIMENT_COLUMNS = ("change", "decision", "date", "commit_sha", "conclusion", "correctness")


def write(connection: Connection, run: Run, reading: Reading, contexts: Sequence[Context]) -> None:
    """Writes a reading together with `run`, which holds the results of its analysis."""
    warnings = ({"warning": text, "is_derived": False} for text in reading.warnings)
    rows.insert_list(connection, schema.run_warning, run.id, warnings)
    rows.insert_list(connection, schema.run_setting, run.id, (setting._asdict() for setting in reading.environment))
    rows.insert_list(connection, schema.run_problem, run.id, (problem._asdict() for problem in reading.problems))
    _write_timelines(connection, run.id, run.timelines)
    _write_measurements(connection, run, reading, contexts)
    rows.insert_list(connection, schema.lane, run.id, (lane._asdict() for lane in run.lanes))


def replace_findings(connection: Connection, run: Run) -> None:
    """Replaces the findings, and the values computed with them: each step's untraced time and model floor."""
    _clear_findings(connection, [run.id])
    listed = (
        finding._asdict() | {"position": position, "place": finding.position, "measurement": finding.row}
        for position, finding in enumerate(run.findings)
    )
    rows.insert_list(connection, schema.finding, run.id, listed)
    table = schema.timeline
    for position, timeline in enumerate(run.timelines):
        if timeline.samples or timeline.model_bytes:
            is_this_timeline = (table.c.run_id == run.id) & (table.c.position == position)
            computed = ("untraced_step_us", "model_floor_us", "model_roof", "model_expected_us")
            values = {name: getattr(timeline, name) for name in computed}
            connection.execute(table.update().where(is_this_timeline).values(values))


def drop_findings(connection: Connection, run_ids: Collection[int]) -> None:
    """Deletes these runs' findings and untraced step times, without loading the runs."""
    _clear_findings(connection, run_ids)
    connection.execute(
        schema.timeline.update().where(schema.timeline.c.run_id.in_(run_ids)).values(untraced_step_us=None)
    )


def _clear_findings(connection: Connection, run_ids: Collection[int]) -> None:
    connection.execute(schema.finding.delete().where(schema.finding.c.run_id.in_(run_ids)))
    connection.execute(
        schema.run.update().where(schema.run.c.id.in_(run_ids)).values(advised_by=version.current_advice())
    )


def replace_derived_warnings(connection: Connection, run_id: int, warnings: list[str]) -> None:
    table = schema.run_warning
    connection.execute(table.delete().where(table.c.run_id == run_id, table.c.is_derived))
    first = connection.scalars(select(func.count()).where(table.c.run_id == run_id)).one()
    new = [{"position": position, "warning": text, "is_derived": True} for position, text in enumerate(warnings, first)]
    rows.insert_list(connection, table, run_id, new)


def _write_timelines(connection: Connection, run_id: int, timelines: Sequence[Timeline]) -> None:
    columns = [field.name for field in fields(Timeline) if field.name in schema.timeline.c]
    totals = []
    steps = []
    waits = []
    samples = []
    for position, timeline in enumerate(timelines):
        steady = timeline.without_left_out()
        kept = {f"kept_{name}": getattr(steady, name) for name in ("span_us", "busy_us", "other_us", "host_us")}
        kept["kept_steps"] = timeline.steady_steps
        totals.append({name: getattr(timeline, name) for name in columns} | kept)
        key = {"run_id": run_id, "line": position}
        steps += [key | step._asdict() for step in timeline.listed]
        for number, (wait, steady_wait) in enumerate(zip(timeline.waits, steady.waits, strict=True)):
            waits.append(key | wait._asdict() | {"position": number, "kept_us": steady_wait.total_us})
        if timeline.samples:
            samples.append(key | {"data": timeline.samples})
    rows.insert_list(connection, schema.timeline, run_id, totals)
    rows.insert(connection, schema.timeline_step, steps)
    rows.insert(connection, schema.timeline_wait, waits)
    rows.insert(connection, schema.timeline_sample, samples)


def _text_and_hash(raw_text: str) -> dict[str, str]:
    text = rows.storable(raw_text)
    return {"raw_text": text, "record_hash": record_hash(text)}


def _write_measurements(connection: Connection, run: Run, reading: Reading, contexts: Sequence[Context]) -> None:
    table = schema.measurement
    raw_texts = [rows.storable(row.origin.raw_text) for row in reading.measurements]
    hashes = list(map(record_hash, raw_texts))
    values = (
        (*measured(row, work, context), texts.inline(raw_texts[position]), hashes[position], run.id, position)
        for position, (row, work, context) in enumerate(zip(reading.measurements, reading.work, contexts, strict=True))
    )
    rows.insert_tuples(connection, table, (*MEASURED, "raw_text", "record_hash", "run_id", "position"), values)
    texts.write(connection, run.id, raw_texts, hashes)
    ids = connection.scalars(select(table.c.id).where(table.c.run_id == run.id).order_by(table.c.position)).all()
    floors.write(connection, ids, run.rows)
    stored = list(zip(ids, reading.measurements, strict=True))
    kernels = (
        (id_, index, *use, names.short_name(use.name)) for id_, row in stored for index, use in enumerate(row.kernels)
    )
    modules = ((id_, index, *pair) for id_, row in stored for index, pair in enumerate(row.modules.items()))
    keys = (
        (id_, index, key, *_key_value(value))
        for id_, row in stored
        for index, (key, value) in enumerate(row.keys.items())
    )
    for child_table, columns, child_rows in (
        (schema.measurement_kernel, (*KernelUse._fields, "short_name"), kernels),
        (schema.measurement_module, ("module", "own_us"), modules),
        (schema.measurement_key, ("key", "value", "is_json", "number"), keys),
    ):
        rows.insert_tuples(connection, child_table, ("measurement_id", "position", *columns), child_rows)


def _key_value(value: Any) -> tuple[str, bool, float | None]:
    """Returns the value as text, whether that text is JSON, and the value as a number if it is one."""
    if isinstance(value, str):
        return value, False, None
    if hasattr(value, "isoformat"):
        return value.isoformat(), False, None
    return json.dumps(value, default=str, ensure_ascii=False), True, float(value) if files.is_number(value) else None


def amend_experiment(connection: Connection, experiment_id: int, values: dict[str, str]) -> None:
    """Sets these keys in a record that kperf itself wrote, and leaves its other keys unchanged."""
    table = schema.experiment
    stored = connection.execute(select(table.c.raw_text).where(table.c.id == experiment_id)).scalar_one()
    text = json.dumps(json.loads(stored) | values, indent=1)
    update = table.update().where(table.c.id == experiment_id).values(**values, **_text_and_hash(text))
    checksums.store(connection, connection.execute(update.returning(table.c.run_id)).scalar_one())


def write_experiment(connection: Connection, run_id: int, experiment: Experiment, checks: list[dict[str, Any]]) -> None:
    """Writes an experiment. `checks` holds the recomputed statistics of each cell."""
    experiment_id = rows.insert_one(
        connection,
        schema.experiment,
        run_id=run_id,
        arms=json.dumps(experiment.arms),
        **{name: getattr(experiment, name) for name in _EXPERIMENT_COLUMNS},
        **_text_and_hash(experiment.raw_text),
    )
    cells = (
        {
            **{name: getattr(cell, name) for name in ("screen", "arm", "reference", "params")},
            **{name: json.dumps(getattr(cell, name)) for name in ("times_us", "reference_us")},
            **check,
        }
        for cell, check in zip(experiment.cells, checks, strict=True)
    )
    rows.insert_list(connection, schema.experiment_cell, experiment_id, cells)
    hashes = ({**entry._asdict(), "is_empty": entry.sha256 == EMPTY_SHA256} for entry in experiment.hashes)
    rows.insert_list(connection, schema.experiment_hash, experiment_id, hashes)
