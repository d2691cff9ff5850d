"""Hardware profiles in the database, and the floors that follow them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields

from sqlalchemy import ColumnElement, Connection, select

from kperf.db import rows
from kperf.db.schema import measurement, measurement_floor, profile, profile_ceiling
from kperf.errors import KperfError
from kperf.records import ReportedGpu
from kperf.roofline import hardware
from kperf.roofline.floors import Facts, Floor, floor
from kperf.roofline.hardware import Catalog, Ceiling, Profile

_SETTINGS = ("name", "source", "l2_bytes", "latency_max_floor_us", "latency_max_time_us")
_FLOOR_COLUMNS = [field.name for field in fields(Floor)]


def stored(connection: Connection) -> list[Profile]:
    ceilings: dict[int, dict[str, Ceiling]] = defaultdict(dict)
    for row in connection.execute(select(profile_ceiling)):
        ceilings[row.profile_id][row.name] = Ceiling(row.value, row.origin, row.note, row.datasheet)
    return [
        Profile(
            **{name: row[name] for name in _SETTINGS},
            reported_names=tuple(json.loads(row["reported_names"])),
            ceilings=ceilings[row["id"]],
        )
        for row in connection.execute(select(profile).order_by(profile.c.id)).mappings()
    ]


def catalog(connection: Connection) -> Catalog:
    return Catalog(stored(connection))


def _write(connection: Connection, entry: Profile) -> None:
    connection.execute(profile.delete().where(profile.c.name == entry.name))
    settings = {name: getattr(entry, name) for name in _SETTINGS}
    owner = rows.insert_one(connection, profile, **settings, reported_names=json.dumps(entry.reported_names))
    listed = ({"profile_id": owner, "name": name, **ceiling._asdict()} for name, ceiling in entry.ceilings.items())
    rows.insert(connection, profile_ceiling, listed)


def change(connection: Connection, add: Iterable[Profile] = (), remove: str | None = None) -> int:
    """Returns how many measurements got new floors."""
    before = catalog(connection)
    if remove is not None:
        if before.require(remove).source != "user":
            raise KperfError(f"only profiles from `kperf hardware add` can be removed, and {remove!r} is not one")
        connection.execute(profile.delete().where(profile.c.name == before.require(remove).name))
    for entry in add:
        _write(connection, entry)
    after = catalog(connection)
    gpus = connection.scalars(select(measurement.c.gpu).where(measurement.c.gpu.is_not(None)).distinct())
    return compute_floors(connection, measurement.c.gpu.in_([g for g in gpus if before.find(g) != after.find(g)]))


def adopt(connection: Connection, gpus: Iterable[ReportedGpu]) -> None:
    """Makes a profile from what a file reports, for each GPU that has none."""
    for gpu in gpus:
        if not catalog(connection).find(gpu.name) and (entry := hardware.from_report(gpu)):
            change(connection, [entry])


def compute_floors(connection: Connection, which: ColumnElement[bool]) -> int:
    """A bundled profile is stored on first use, so that every version of kperf shows the same floors."""
    kept = stored(connection)
    known = Catalog(kept)
    found = connection.execute(select(measurement.c.id, *measurement.c[Facts._fields]).where(which)).all()
    profiles = {gpu: known.find(gpu) if gpu else None for gpu in {row.gpu for row in found}}
    for entry in {p.name: p for p in profiles.values() if p and p not in kept}.values():
        _write(connection, entry)
    names = {gpu: gpu and known.name_of(gpu) for gpu in profiles}
    ids = select(measurement.c.id).where(which)
    connection.execute(measurement_floor.delete().where(measurement_floor.c.measurement_id.in_(ids)))
    floors = ((row, floor(Facts(*row[1:]), profiles[row.gpu])) for row in found)
    rows.insert(
        connection,
        measurement_floor,
        (
            {"measurement_id": row.id, "hardware": names[row.gpu], **{c: getattr(result, c) for c in _FLOOR_COLUMNS}}
            for row, result in floors
        ),
    )
    return len(found)
