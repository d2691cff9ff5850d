"""Hashes a run's stored values, so that `kperf verify` can detect an edit."""

import hashlib

import msgspec
from sqlalchemy import Connection, text

from kperf.db.schema import run

_BATCH_ROWS = 5000  # part of the checksum's definition, since each batch is encoded as one list
# Only values read from the file, not those that depend on a hardware profile.
# Changing these queries would invalidate every stored checksum.
_HASHED_QUERIES = (
    """SELECT label, shape, regime, phase, gpu, model, impl, calls, launches, steps, time_us, p10_us, p90_us,
        trimmed_us, own_us, total_own_us, total_us, bytes, flops, record_hash
        FROM measurement WHERE run_id = :run ORDER BY position""",
    "SELECT regime, steps, busy_us, span_us, other_us, host_us FROM timeline WHERE run_id = :run ORDER BY position",
    "SELECT step_us, busy_us FROM timeline_step WHERE run_id = :run ORDER BY line, number",
    """SELECT arm, params, median_us, geomean_change_pct, times_us, reference_us FROM experiment_cell
        WHERE experiment_id IN (SELECT id FROM experiment WHERE run_id = :run) ORDER BY position""",
)


def of(connection: Connection, run_id: int) -> str:
    digest = hashlib.sha256()
    for query in _HASHED_QUERIES:
        for batch in connection.execute(text(query), {"run": run_id}).partitions(_BATCH_ROWS):
            digest.update(msgspec.msgpack.encode(list(map(tuple, batch))))
    return digest.hexdigest()


def store(connection: Connection, run_id: int) -> None:
    connection.execute(run.update().where(run.c.id == run_id).values(figures_sha256=of(connection, run_id)))
