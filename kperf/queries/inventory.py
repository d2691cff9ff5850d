"""Lists what a database contains: runs, plans, hardware profiles and views."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from sqlalchemy import Connection, inspect

from kperf.db import profiles
from kperf.db.store import Store
from kperf.errors import NoDatabase, NoMatch
from kperf.name_matching import choose
from kperf.queries import series
from kperf.queries.frames import Record, frame, query, records, valid_id
from kperf.queries.selection import Filter, narrowed
from kperf.queries.top import by_wall_time
from kperf.roofline.hardware import CEILING_KEYS, UNITS, Catalog, Profile


def runs(connection: Connection) -> pd.DataFrame:
    table = query(connection, "SELECT * FROM runs ORDER BY run_id")
    return table.assign(ingested_at=table["ingested_at"].map(_seconds), measured_at=table["measured_at"].map(_seconds))


def _seconds(moment: Any) -> str | None:
    """Returns a stored time to the second, in the same form on both engines."""
    return None if pd.isna(moment) else str(moment)[:19]


def run_warnings(connection: Connection) -> pd.DataFrame:
    return query(
        connection,
        "SELECT r.name AS run, w.warning FROM run_warning w JOIN run r ON r.id = w.run_id "
        "WHERE r.is_current ORDER BY r.id DESC, w.position",
    )


def run_facets(connection: Connection) -> pd.DataFrame:
    """Returns a row per run, GPU and model for the current runs that have measurements, newest first."""
    # An index sorts a run's rows by GPU and model. Most runs have one of each, as its two ends show without a scan.
    end = "(SELECT id FROM measurement WHERE run_id = r.id ORDER BY gpu {0}, model {0} LIMIT 1)"
    mixed = (
        f"SELECT r.id FROM run r JOIN measurement a ON a.id = {end.format('ASC')} "
        f"JOIN measurement z ON z.id = {end.format('DESC')} "
        "WHERE coalesce(a.gpu, '') <> coalesce(z.gpu, '') OR coalesce(a.model, '') <> coalesce(z.model, '')"
    )
    table = query(
        connection,
        "SELECT r.id, r.name AS run, m.gpu, m.model, r.format FROM run r JOIN ("
        f"SELECT run_id, gpu, model FROM measurement WHERE id IN (SELECT {end.format('ASC')} FROM run r) "
        f"UNION SELECT run_id, gpu, model FROM measurement WHERE run_id IN ({mixed})"
        ") m ON m.run_id = r.id WHERE r.is_current",
    )
    places = series.places(connection)
    table = table.sort_values("id", key=lambda ids: -ids.map(places).astype(int), kind="stable", ignore_index=True)
    catalog = profiles.catalog(connection)
    return table.assign(hardware=table["gpu"].map({gpu: catalog.name_of(gpu) for gpu in set(table["gpu"].dropna())}))


def regimes(connection: Connection, run_id: int, where: Filter) -> list[str]:
    """Returns the names of one run's regimes, in the order in which `top` shows them."""
    table = query(
        connection,
        "SELECT regime, hardware, model, sum(weight_us) AS own_us, "
        "(SELECT max(wall_us) FROM all_regimes t WHERE t.run_id = :run AND t.regime = k.regime) AS wall_us "
        "FROM all_kernels k WHERE run_id = :run GROUP BY regime, hardware, model",
        run=run_id,
    )
    return list(dict.fromkeys(by_wall_time(narrowed(table, where, "hardware", "model"))["regime"]))


def lines(connection: Connection, run_id: int) -> pd.DataFrame:
    """Returns one run's rows of `all_regimes`, longest first."""
    table = query(connection, "SELECT * FROM all_regimes WHERE run_id = :run AND wall_us > 0 ORDER BY line", run=run_id)
    return by_wall_time(table.assign(own_us=0.0))


def version(connection: Connection, run_id: int) -> Record:
    """Returns the row of the view `runs` with that id."""
    table = query(connection, "SELECT * FROM runs WHERE run_id = :run", run=valid_id(run_id))
    if table.empty:
        raise NoMatch(f"there is no version {run_id} of any run; it may have been removed or read again")
    return records(table)[0]


def subject_of(connection: Connection, run_id: int) -> str | None:
    """Returns the implementation that a benchmark's run is about."""
    table = query(connection, "SELECT subject FROM run WHERE id = :run", run=run_id)
    subject: str | None = records(table)[0]["subject"]
    return subject


def profiles_of(connection: Connection, rows: pd.DataFrame) -> list[Profile]:
    known = profiles.catalog(connection).profiles
    return [known[name] for name in rows["hardware"].dropna().unique() if name in known]


def plans(connection: Connection) -> pd.DataFrame:
    return query(
        connection,
        "SELECT name AS plan, (SELECT count(*) FROM plan_entry WHERE plan_id = p.id) AS kernels, hardware, model, "
        'full_names, source, source_sha256 FROM "plan" p ORDER BY id',
    )


def plan_entries(connection: Connection, name: str) -> pd.DataFrame:
    """Returns each kernel of the plan, with the number of current measurements that match it."""
    return query(
        connection,
        """SELECT e.name, e.short_name, count(k.id) AS measurements
        FROM "plan" p JOIN plan_entry e ON e.plan_id = p.id
        LEFT JOIN (
            SELECT x.entry, k.id FROM plan_kernels k JOIN plan_matches x ON x.id = k.id
            JOIN "plan" q ON q.id = x.plan_id AND q.name = k.plan WHERE k.plan = :name
        ) k ON k.entry = e.position
        WHERE p.name = :name GROUP BY e.position, e.name, e.short_name ORDER BY e.position""",
        name=choose("plan", name, set(plans(connection)["plan"]))[0],
    )


def catalog(store: Store) -> Catalog:
    """Returns the database's hardware catalog, or the bundled one if there is no database."""
    try:
        with store.reading() as connection:
            return profiles.catalog(connection)
    except NoDatabase:
        return Catalog()


def hardware(entries: Iterable[Profile]) -> pd.DataFrame:
    """Returns a row per profile."""
    peaks = (f"{name}_tflops" for name in ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "int8", "fp4"))
    keys = ["bandwidth_gbs", *peaks, "host_link_gbs", "gpu_link_gbs", "latency_us"]
    rows = []
    for entry in entries:
        values = [ceiling.value if (ceiling := entry.ceiling(CEILING_KEYS[key])) else None for key in keys]
        origins: dict[str, list[str]] = {}
        for name, ceiling in sorted(entry.ceilings.items()):
            origins.setdefault(ceiling.origin, []).append(name)
        if len(origins) == 1:
            [origin] = origins
        else:
            origin = "; ".join(f"{kind}: {' '.join(names)}" for kind, names in origins.items())
        caches_mib = [size and size / 2**20 for size in (entry.l2_bytes, entry.llc_bytes or entry.l2_bytes)]
        rows.append((entry.name, ", ".join(entry.reported_names), *values, *caches_mib, origin, entry.source))
    return frame(rows, ["hardware", "reported_names", *keys, "l2_mib", "llc_mib", "origin", "source"])


def ceilings(entries: Iterable[Profile]) -> pd.DataFrame:
    """Returns a row per ceiling of each profile."""
    rows = [
        (entry.name, name, ceiling.value, UNITS[name], ceiling.origin, ceiling.datasheet, ceiling.note)
        for entry in entries
        for name in UNITS
        if (ceiling := entry.ceilings.get(name))
    ]
    return frame(rows, ["hardware", "ceiling", "value", "unit", "origin", "datasheet", "note"])


def views(connection: Connection) -> dict[str, list[str]]:
    """Returns the column names of each view, with `kernels` first."""
    inspector = inspect(connection)
    names = sorted(inspector.get_view_names(), key=lambda name: (name != "kernels", name))
    return {name: [column["name"] for column in inspector.get_columns(name)] for name in names}
