"""Stores floors, and finds the runs whose floors must be recomputed when a hardware profile changes."""

from collections.abc import Iterable

from sqlalchemy import Connection, select

from kperf.db import rows
from kperf.db.schema import measurement, measurement_floor
from kperf.records import Floor
from kperf.records.runs import Row, Run

_COLUMNS = ("hardware", *Floor._fields)


def gpus(connection: Connection) -> list[str]:
    return list(connection.scalars(select(measurement.c.gpu).where(measurement.c.gpu.is_not(None)).distinct()))


def runs_on(connection: Connection, names: list[str]) -> list[int]:
    return list(connection.scalars(select(measurement.c.run_id).where(measurement.c.gpu.in_(names)).distinct()))


def write(connection: Connection, ids: Iterable[int | None], rows_with_floors: Iterable[Row]) -> None:
    # `_COLUMNS` are the last fields of `Row`.
    values = ((id_, *row[-len(_COLUMNS) :]) for id_, row in zip(ids, rows_with_floors, strict=True))
    rows.insert_tuples(connection, measurement_floor, ("measurement_id", *_COLUMNS), values)


def replace(connection: Connection, run: Run) -> None:
    ids = select(measurement.c.id).where(measurement.c.run_id == run.id)
    connection.execute(measurement_floor.delete().where(measurement_floor.c.measurement_id.in_(ids)))
    write(connection, (row.id for row in run.rows), run.rows)
