"""Stores and removes plans."""

from sqlalchemy import Connection, select

from kperf.db import rows, schema
from kperf.errors import KperfError, suggest
from kperf.records import Plan, names

FROM_MODEL_CONFIG = "--model-config"  # the source of a plan derived from a run's model: the kernels of its layers


def store_of_run(connection: Connection, run: str, plan: Plan | None) -> None:
    """Stores the plan derived from a run's model under the run's name, unless a user's plan has that name."""
    has_name = schema.plan.c.name == run
    connection.execute(schema.plan.delete().where(has_name, schema.plan.c.source == FROM_MODEL_CONFIG))
    if plan and connection.scalar(select(schema.plan.c.id).where(has_name)) is None:
        store(connection, run, plan, FROM_MODEL_CONFIG, None)


def store(connection: Connection, name: str, plan: Plan, source: str, sha256: str | None) -> bool:
    """Returns whether it replaced a plan of that name."""
    replaced = connection.execute(schema.plan.delete().where(schema.plan.c.name == name)).rowcount
    scope = {"full_names": plan.full_names, "hardware": plan.hardware, "model": plan.model}
    plan_id = rows.insert_one(connection, schema.plan, name=name, source=source, source_sha256=sha256, **scope)
    entries = [{"name": kernel, "short_name": names.short_name(kernel), "is_label": False} for kernel in plan.kernels]
    entries += [{"name": label, "short_name": "", "is_label": True} for label in plan.labels]
    rows.insert_list(connection, schema.plan_entry, plan_id, entries)
    return bool(replaced)


def remove(connection: Connection, name: str) -> None:
    if not connection.execute(schema.plan.delete().where(schema.plan.c.name == name)).rowcount:
        raise KperfError(f"there is no plan {name!r}{suggest(name, connection.scalars(select(schema.plan.c.name)))}")
