"""Loads stored runs as the records that the analysis produces. Ingest uses it, so it must not import pandas."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Table, select

from kperf import version
from kperf.db import schema
from kperf.records import Floor
from kperf.records.runs import Finding, RankStep, Row, Run
from kperf.records.steps import Lane, Step, Timeline, Wait

T = TypeVar("T", bound=NamedTuple)


def run(connection: Connection, run_id: int) -> Run:
    """Returns a run with all its contents except the individual steady steps."""
    [outline] = outlines(connection, [run_id])
    table = schema.timeline_sample.c
    samples = {
        row.line: row.data for row in connection.execute(select(table.line, table.data).where(table.run_id == run_id))
    }
    timelines = [
        replace(timeline, samples=samples.get(position)) for position, timeline in enumerate(outline.timelines)
    ]
    loaded = replace(
        outline, timelines=timelines, rows=_rows(connection, run_id), findings=findings(connection, run_id)
    )
    job = connection.execute(select(schema.job).join(schema.job_run).where(schema.job_run.c.run_id == run_id)).first()
    return replace(loaded, job=job.name, ranks=ranks(connection, job.id)) if job else loaded


def outlines(connection: Connection, run_ids: Collection[int]) -> list[Run]:
    """Returns the runs with only their timelines and lanes, which is all that a job needs for most of its ranks."""
    step = schema.timeline_step
    waits = _child_rows(connection, schema.timeline_wait, Wait, run_ids)
    left_out = _child_rows(connection, step, Step, run_ids, step.c.is_outlier | (step.c.stall_us > 0))
    lanes = _child_rows(connection, schema.lane, Lane, run_ids)
    names = [field.name for field in fields(Timeline) if field.name in schema.timeline.c]
    timelines = defaultdict(list)
    query = select(schema.timeline).where(schema.timeline.c.run_id.in_(run_ids)).order_by("run_id", "position")
    for row in connection.execute(query).mappings():
        key = row["run_id"], row["position"]
        timeline = Timeline(**{name: row[name] for name in names}, waits=waits[key], left_out=left_out[key])
        timelines[row["run_id"]].append(timeline)
    return [
        Run(
            row.id,
            row.name,
            row.format,
            row.source_path,
            (),
            timelines[row.id],
            lanes[row.id,],
            is_outdated=is_outdated(row),
            has_stale_advice=version.is_older_advice(row.advised_by),
            subject=row.subject,
        )
        for row in connection.execute(select(schema.run).where(schema.run.c.id.in_(run_ids)).order_by("id"))
    ]


def is_outdated(row: Any) -> bool:
    """Returns whether an older kperf read this row of `run`. A saved comparison is never outdated."""
    return bool(row.format != "comparison" and version.is_older(row.read_by))


def of_format(connection: Connection, format: str) -> list[Run]:
    ids = select(schema.run.c.id).where(schema.run.c.format == format, schema.run.c.is_current).order_by("id")
    return [run(connection, run_id) for run_id in connection.scalars(ids).all()]


def ranks(connection: Connection, job_id: int) -> list[RankStep]:
    rank = schema.job_rank.c
    columns = [schema.timeline.c.regime if name == "regime" else rank[name] for name in RankStep._fields]
    query = select(*columns).join_from(schema.job_rank, schema.timeline).where(rank.job_id == job_id)
    return [RankStep._make(row) for row in connection.execute(query.order_by(rank.rank, rank.line))]


def _child_rows(
    connection: Connection, table: Table, kind: type[T], run_ids: Collection[int], *conditions: Any
) -> Mapping[tuple[int, ...], list[T]]:
    """Returns a child table's rows by their parent's key: (run id,), or (run id, timeline position)."""
    parent_key = list(table.primary_key)[:-1]
    query = select(*parent_key, *table.c[kind._fields]).where(table.c.run_id.in_(run_ids), *conditions)
    by_parent = defaultdict(list)
    for row in connection.execute(query.order_by(*table.primary_key)):
        by_parent[row[: len(parent_key)]].append(kind._make(row[len(parent_key) :]))
    return by_parent


def _rows(connection: Connection, run_id: int) -> list[Row]:
    measurement = schema.measurement
    floor = schema.measurement_floor
    kernel = schema.measurement_kernel
    joined = {name: floor.c[name] for name in ("hardware", *Floor._fields)} | {"kernel": kernel.c.name}
    query = select(*(joined[name] if name in joined else measurement.c[name] for name in Row._fields))
    query = query.join_from(measurement, floor).where(measurement.c.run_id == run_id).order_by(measurement.c.position)
    query = query.outerjoin(kernel, (kernel.c.measurement_id == measurement.c.id) & (kernel.c.position == 0))
    return list(map(Row._make, connection.execute(query).all()))


def findings(connection: Connection, run_id: int) -> list[Finding]:
    table = schema.finding.c
    column_of_field = {"position": "place", "row": "measurement"}
    query = select(*(table[column_of_field.get(name, name)] for name in Finding._fields)).where(table.run_id == run_id)
    return list(map(Finding._make, connection.execute(query.order_by(table.position))))
