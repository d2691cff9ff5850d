"""Adds a plan from a file or from a run."""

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

_MAX_NAME_CHARS = 250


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
        raise KperfError("pass either a FILE of kernel names or --from-run RUN; --regime requires --from-run")
    if not name.strip() or len(name) > _MAX_NAME_CHARS or name == NO_PLAN:
        raise KperfError(f"a plan's name must have 1 to {_MAX_NAME_CHARS} characters, and must not be `none`")
    if file:
        plan = read_plan(file)
        source = file.name
        sha256 = files.sha256(file)
    else:
        plan, source, sha256 = _from_run(store, from_run or "", regime)
    with store.writing() as connection:
        scope = hardware and profiles.catalog(connection).require(hardware).name
        replaced = plans.store(connection, name, plan._replace(hardware=scope, model=model), source, sha256)
    return Declared(len(plan.kernels), replaced, plan.warnings)


def _from_run(store: Store, name: str, regime: str | None) -> tuple[Plan, str, str]:
    """Returns the plan of a run's kernels, a description of its source, and the source's hash."""
    measurement = schema.measurement.c
    kernel = schema.measurement_kernel.c
    with store.reading() as connection:
        run = one_run(connection, name)
        query = (
            select(kernel.name, measurement.label, measurement.regime, measurement.timing)
            .select_from(schema.measurement.outerjoin(schema.measurement_kernel))
            .where(measurement.run_id == run.id)
            .order_by(measurement.id, kernel.position)
        )
        rows = connection.execute(query).all()
    if regime is not None:
        wanted = choose("regime", regime, {row.regime for row in rows})
        rows = [row for row in rows if row.regime in wanted]
    if not any(row.name for row in rows):
        raise KperfError(f"run {run.name!r} names no kernels")
    is_traced = all(row.timing != "record" for row in rows)
    kernels = list(dict.fromkeys(row.name for row in rows if row.name))
    labels_without_kernels = list(dict.fromkeys(row.label for row in rows if not row.name))
    return Plan(kernels, is_traced, labels=labels_without_kernels), f"run {run.name}", run.source_sha256
