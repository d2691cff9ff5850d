"""Reads and writes the hardware profiles in the database."""

import json
from collections import defaultdict

from sqlalchemy import Connection, select, text

from kperf.db import rows
from kperf.db.schema import profile, profile_ceiling
from kperf.roofline.hardware import Catalog, Ceiling, Profile

_SETTINGS = ("name", "source", "l2_bytes", "llc_bytes", "latency_max_floor_us", "latency_max_time_us")


def stored(connection: Connection) -> list[Profile]:
    """Returns the stored profiles. It also works on an older schema, whose table may lack newer columns."""
    ceilings: dict[int, dict[str, Ceiling]] = defaultdict(dict)
    for row in connection.execute(select(profile_ceiling)):
        ceilings[row.profile_id][row.name] = Ceiling(row.value, row.origin, row.note, row.datasheet)
    return [
        Profile(
            **{name: row[name] for name in _SETTINGS if name in row},
            reported_names=tuple(json.loads(row["reported_names"])),
            ceilings=ceilings[row["id"]],
        )
        for row in connection.execute(text("SELECT * FROM profile ORDER BY id")).mappings()
    ]


def catalog(connection: Connection) -> Catalog:
    return Catalog(stored(connection))


def write(connection: Connection, entry: Profile) -> None:
    remove(connection, entry.name)
    settings = {name: getattr(entry, name) for name in _SETTINGS}
    profile_id = rows.insert_one(connection, profile, **settings, reported_names=json.dumps(entry.reported_names))
    listed = ({"profile_id": profile_id, "name": name, **ceiling._asdict()} for name, ceiling in entry.ceilings.items())
    rows.insert(connection, profile_ceiling, listed)


def remove(connection: Connection, name: str) -> None:
    connection.execute(profile.delete().where(profile.c.name == name))
