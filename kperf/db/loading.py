"""Stored runs as the records that an analysis gives. It loads no pandas, since ingest needs it."""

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
    """With all that it holds, but for its steady steps one by one."""
    [found] = outlines(connection, [run_id])
    table = schema.timeline_sample.c
    samples = {
        row.line: row.data for row in connection.execute(select(table.line, table.data).where(table.run_id == run_id))
    }
    lines = [replace(line, samples=samples.get(position)) for position, line in enumerate(found.timelines)]
    found = replace(found, timelines=lines, rows=_rows(connection, run_id), findings=findings(connection, run_id))
    job = connection.execute(select(schema.job).join(schema.job_run).where(schema.job_run.c.run_id == run_id)).first()
    return replace(found, job=job.name, ranks=ranks(connection, job.id)) if job else found


def outlines(connection: Connection, run_ids: Collection[int]) -> list[Run]:
    """With timelines and lanes alone, which is what a job needs of most of its ranks."""
    step = schema.timeline_step
    waits = _parts(connection, schema.timeline_wait, Wait, run_ids)
    left_out = _parts(connection, step, Step, run_ids, step.c.is_outlier | (step.c.stall_us > 0))
    lanes = _parts(connection, schema.lane, Lane, run_ids)
    names = [each.name for each in fields(Timeline) if each.name in schema.timeline.c]
    lines = defaultdict(list)
    query = select(schema.timeline).where(schema.timeline.c.run_id.in_(run_ids)).order_by("run_id", "position")
    for row in connection.execute(query).mappings():
        key = row["run_id"], row["position"]
        lines[key[0]].append(Timeline(**{name: row[name] for name in names}, waits=waits[key], left_out=left_out[key]))
    return [
        Run(
            row.id,
            row.name,
            row.format,
            row.source_path,
            (),
            lines[row.id],
            lanes[row.id,],
            is_outdated=is_outdated(row),
            has_stale_advice=version.is_older_advice(row.advised_by),
        )
        for row in connection.execute(select(schema.run).where(schema.run.c.id.in_(run_ids)).order_by("id"))
    ]


def is_outdated(row: Any) -> bool:
    """Whether older code read this row of `run`. A saved comparison was not read from a file."""
    return bool(row.format != "comparison" and version.is_older(row.read_by))


def of_format(connection: Connection, format: str) -> list[Run]:
    ids = select(schema.run.c.id).where(schema.run.c.format == format, schema.run.c.is_current).order_by("id")
    return [run(connection, run_id) for run_id in connection.scalars(ids).all()]


def ranks(connection: Connection, job_id: int) -> list[RankStep]:
    rank, line = schema.job_rank.c, schema.timeline.c
    columns = [line.regime if name == "regime" else rank[name] for name in RankStep._fields]
    query = select(*columns).join_from(schema.job_rank, schema.timeline).where(rank.job_id == job_id)
    return [RankStep._make(row) for row in connection.execute(query.order_by(rank.rank, rank.line))]


def _parts(
    connection: Connection, table: Table, kind: type[T], run_ids: Collection[int], *conditions: Any
) -> Mapping[tuple[int, ...], list[T]]:
    """By run and, for the parts of a timeline, by its position."""
    owner = list(table.primary_key)[:-1]
    query = select(*owner, *table.c[kind._fields]).where(table.c.run_id.in_(run_ids), *conditions)
    found = defaultdict(list)
    for row in connection.execute(query.order_by(*table.primary_key)):
        found[row[: len(owner)]].append(kind._make(row[len(owner) :]))
    return found


def _rows(connection: Connection, run_id: int) -> list[Row]:
    measurement, floor, kernel = schema.measurement, schema.measurement_floor, schema.measurement_kernel
    others = {name: floor.c[name] for name in ("hardware", *Floor._fields)} | {"kernel": kernel.c.name}
    query = select(*(others[name] if name in others else measurement.c[name] for name in Row._fields))
    query = query.join_from(measurement, floor).where(measurement.c.run_id == run_id).order_by(measurement.c.position)
    query = query.outerjoin(kernel, (kernel.c.measurement_id == measurement.c.id) & (kernel.c.position == 0))
    return list(map(Row._make, connection.execute(query).all()))


def findings(connection: Connection, run_id: int) -> list[Finding]:
    table, spelt = schema.finding.c, {"position": "place", "row": "measurement"}
    query = select(*(table[spelt.get(name, name)] for name in Finding._fields)).where(table.run_id == run_id)
    return list(map(Finding._make, connection.execute(query.order_by(table.position))))
