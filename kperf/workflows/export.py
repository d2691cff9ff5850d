"""Writes a run as `measurements.toml`, or an experiment as JSON, which ingests to the same figures."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table, select

from kperf.db import profiles, schema
from kperf.db.store import Store
from kperf.ingest.measurements_toml import FIELDS, KEYS, REGIME, SHAPE_MARK
from kperf.parsing import files
from kperf.parsing.toml_writing import known, toml_table
from kperf.queries.selection import one_run
from kperf.records import Launch
from kperf.redaction import redact


def export(store: Store, name: str) -> str:
    m, line = schema.measurement, schema.timeline
    with store.reading() as connection:
        run = one_run(connection, name)
        rows = connection.execute(select(m).where(m.c.run_id == run.id).order_by(m.c.position)).mappings().all()
        lines = connection.execute(select(line).where(line.c.run_id == run.id).order_by(line.c.position)).all()
        kernels = _children(connection, schema.measurement_kernel, run.id)
        keys = _children(connection, schema.measurement_key, run.id)
        catalog = profiles.catalog(connection)
        record = connection.scalar(select(schema.experiment.c.raw_text).where(schema.experiment.c.run_id == run.id))
    if record is not None:
        return redact(record)
    parts = [toml_table(None, {"exported_from_sha256": run.source_sha256, "subject": run.subject})]
    for gpu in dict.fromkeys(row["gpu"] for row in rows if row["gpu"]):
        if (profile := catalog.find(gpu)) and profile.source == "reported":
            bandwidth = profile.ceilings["bandwidth"].value
            parts.append(toml_table("gpu", {"name": gpu, "bandwidth_gbs": bandwidth, "l2_bytes": profile.l2_bytes}))
    for each in lines:
        figures = {key: getattr(each, key) for key in REGIME if key != "name"}
        parts.append(toml_table("regime", {"name": each.regime, **figures}))
    parts += [
        toml_table("m", _record(row, kernels[row["id"]], keys[row["id"]], run.format == "records")) for row in rows
    ]
    return "\n".join(parts)


def _children(connection: Connection, table: Table, run_id: int) -> dict[int, list[Any]]:
    query = select(table).join(schema.measurement).where(schema.measurement.c.run_id == run_id)
    children = defaultdict(list)
    for row in connection.execute(query.order_by(table.c.position)):
        children[row.measurement_id].append(row)
    return children


def _record(row: Mapping[Any, Any], kernels: list[Any], keys: list[Any], from_records: bool) -> dict[str, Any]:
    record = {"label": row["label"], "hardware": row["gpu"], "regime": row["regime"]}
    if SHAPE_MARK in row["regime"] or row["regime"] != files.tidy(row["regime"]):
        record["regime_name"] = row["regime"]
    record |= {name: row[name] for name in (*FIELDS, "kind", "timing", "dtype")}
    record["comparable"] = None if row["comparable"] else False
    record["leftover"] = True if row["leftover"] else None
    for each in keys:
        # A column of someone's table may have the name of a key that means something here.
        clashes = not from_records and each.key.lower() in KEYS
        record[f"source_{each.key}" if clashes else each.key] = json.loads(each.value) if each.is_json else each.value
    record["kernels"] = [known({"name": k.name, "launches": k.launches, "total_us": k.total_us}) for k in kernels]
    if launch := known({name: row[name] for name in Launch._fields}):
        record["launch"] = launch
    return record
