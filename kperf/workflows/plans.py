"""Declares a plan from a file or from a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from kperf.db import plans, profiles, schema
from kperf.db.store import Store
from kperf.errors import KperfError
from kperf.ingest.plans import read_plan
from kperf.name_matching import choose
from kperf.parsing import files
from kperf.queries.selection import NO_PLAN, one_run
from kperf.records import Plan


class Declared(NamedTuple):
    kernels: int
    replaced: bool
    warnings: Sequence[str]


def add_plan(
    store: Store,
    name: str,
    file: Path | None = None,
    *,
    from_run: str | None = None,
    regime: str | None = None,
    hardware: str | None = None,
    model: str | None = None,
) -> Declared:
    if (file is None) == (from_run is None) or (regime is not None and file):
        raise KperfError("give either a FILE of kernel names or --from-run RUN; --regime goes with --from-run")
    if not name.strip() or len(name) > 250 or name == NO_PLAN:
        raise KperfError("a plan's name has 1 to 250 characters, and is not `none`")
    if file:
        plan, source, sha256 = read_plan(file), file.name, files.sha256(file)
    else:
        plan, source, sha256 = _from_run(store, from_run or "", regime)
    with store.writing() as connection:
        scope = hardware and profiles.catalog(connection).require(hardware).name
        replaced = plans.store(connection, name, plan._replace(hardware=scope, model=model), source, sha256)
    return Declared(len(plan.kernels), replaced, plan.warnings)


def _from_run(store: Store, name: str, regime: str | None) -> tuple[Plan, str, str]:
    m, kernel = schema.measurement.c, schema.measurement_kernel.c
    with store.reading() as connection:
        run = one_run(connection, name)
        query = select(kernel.name, m.label, m.regime, m.timing).where(m.run_id == run.id)
        query = query.select_from(schema.measurement.outerjoin(schema.measurement_kernel))
        found = connection.execute(query.order_by(m.id, kernel.position)).all()
    if regime is not None:
        wanted = choose("regime", regime, {row.regime for row in found})
        found = [row for row in found if row.regime in wanted]
    if not any(row.name for row in found):
        raise KperfError(f"run {run.name!r} names no kernels")
    traced = all(row.timing != "record" for row in found)
    kernels = list(dict.fromkeys(row.name for row in found if row.name))
    others = list(dict.fromkeys(row.label for row in found if not row.name))
    return Plan(kernels, traced, labels=others), f"run {run.name}", run.source_sha256
