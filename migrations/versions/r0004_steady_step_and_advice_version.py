"""The views report the steady step; the advice has a version of its own; a finding names its change.

Runs form series of nights, with their environments and failed tests, and long source texts are compressed.
Work that depends on the data has an expected time beside its floor.
"""

import hashlib
import json
import re
import zlib
from collections import defaultdict
from pathlib import PurePath
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "kperf_0004"
down_revision = "kperf_0003"

COLUMNS: dict[str, dict[str, Any]] = {
    "run": {"advised_by": sa.Text, "series": sa.Text, "measured_at": sa.DateTime},
    "measurement": {
        **dict.fromkeys(("written_bytes", "expected_bytes", "expected_flops"), sa.BigInteger),
        "expected_if": sa.Text,
    },
    "measurement_floor": {
        **dict.fromkeys(("expected_memory_us", "expected_compute_us", "expected_us"), sa.Double),
        "expected_note": sa.Text,
    },
    "finding": {"action": sa.Text, "hidden_gain_us": sa.Double},
    "timeline": {
        "kept_steps": sa.BigInteger,
        **dict.fromkeys(("kept_span_us", "kept_busy_us", "kept_other_us", "kept_host_us"), sa.Double),
        "ignored_idle": sa.Text,
        **dict.fromkeys(("model_expected_bytes", "model_expected_us"), sa.Double),
    },
    "timeline_wait": {"kept_us": sa.Double},
}

KERNEL_COLUMNS = """id, run, hardware, model, process, device, regime, phase, label, shape, impl, calls, launches,
    time_us, p10_us, p90_us, own_us, total_own_us, share_pct, traced_share_pct, bytes, flops, memory_floor_us,
    compute_floor_us, latency_floor_us, floor_us, sol_pct, roof, bound, recoverable_us, recoverable_pct,
    recoverable_step_us, flags, source_file, source_sha256, line_start, line_end, record_hash,
    run_id, kind, timing, op, peak_class, workload, dtype, floor_note, steps, own_step_us, comm_us, idle_before_us,
    rate_gbs, tflops, counted_bytes, counted_flops, traffic_ratio, source_rows,
    total_us, recoverable_total_us, leftover, weight, weight_us, trimmed_us,
    correct, max_error, blocks, waves, occupancy_pct, occupancy_limit, threads, registers, smem_bytes, sms, counters,
    expected_us, expected_pct, expected_bytes, expected_flops, expected_note"""
# How often a row counts. A benchmark's number of samples is no weight.
WEIGHT = "CASE WHEN m.timing = 'benchmark' THEN 1 ELSE COALESCE(m.calls, 1) END"
BYTES = "COALESCE(m.expected_bytes, m.bytes)"
FLOPS = "COALESCE(m.expected_flops, m.flops)"

# Columns are only ever added at the end of a view, so that PostgreSQL can replace it and keep its grants.
VIEWS = {
    "all_kernels": f"""
        SELECT m.id, r.name AS run, f.hardware, m.model, m.process, m.device, m.regime, m.phase, m.label, m.shape,
            m.impl, m.calls, m.launches, m.time_us, m.p10_us, m.p90_us, m.own_us, m.total_own_us,
            100 * m.total_own_us / NULLIF(m.regime_own_us, 0) AS share_pct, m.traced_share_pct, m.bytes, m.flops,
            f.memory_floor_us, f.compute_floor_us, f.latency_floor_us, f.floor_us, f.sol_pct, f.roof, f.bound,
            f.recoverable_us, f.recoverable_pct, f.recoverable_step_us, f.flags, r.source_file, r.source_sha256,
            m.line_start, m.line_end, m.record_hash, m.run_id, m.kind, m.timing, m.op, m.peak_class, m.workload,
            m.dtype, f.floor_note, m.steps, m.total_own_us / m.steps AS own_step_us, m.comm_us, m.idle_before_us,
            {BYTES} / m.time_us / 1000 AS rate_gbs, {FLOPS} / m.time_us / 1000000 AS tflops, m.counted_bytes,
            m.counted_flops, CAST(m.counted_bytes AS DOUBLE PRECISION) / NULLIF({BYTES}, 0) AS traffic_ratio,
            m.source_rows, r.is_current, r.commit_sha, m.total_us, f.recoverable_total_us, m.leftover,
            {WEIGHT} AS weight,
            CASE WHEN m.leftover THEN 0 ELSE COALESCE(m.total_own_us, m.time_us * {WEIGHT}) END AS weight_us,
            m.trimmed_us, m.correct, m.max_error, m.blocks, m.waves, m.occupancy_pct, m.occupancy_limit, m.threads,
            m.registers, m.smem_bytes, m.sms, m.counters, f.expected_us,
            100 * f.expected_us / (m.time_us + COALESCE(m.uncounted_us, 0)) AS expected_pct, m.expected_bytes,
            m.expected_flops, f.expected_note
        FROM measurement m
        JOIN run r ON r.id = m.run_id
        JOIN measurement_floor f ON f.measurement_id = m.id""",
    "kernels": f"SELECT {KERNEL_COLUMNS} FROM all_kernels WHERE is_current",
    "plan_kernels": "SELECT s.plan, s.section, k.* FROM plan_sections s JOIN kernels k ON k.id = s.id",
    "all_regimes": """
        SELECT r.name AS run, t.process, t.device, t.regime, t.steps, t.kept_span_us / t.kept_steps AS step_us,
            t.kept_busy_us / t.kept_steps AS busy_us,
            100 * (1 - t.kept_busy_us / NULLIF(t.kept_span_us, 0)) AS idle_pct,
            t.kept_other_us / t.kept_steps AS other_us, t.kept_host_us / t.kept_steps AS host_wait_us,
            t.untraced_step_us, t.p50_us, t.p99_us, t.requests, t.tokens_per_s, t.inferred, t.graph_pct,
            t.span_us AS wall_us, t.run_id, t.position AS line, r.is_current, j.name AS job, k.rank, k.sets_pace,
            t.between_us, t.stack, t.counted_bytes, t.clock_mhz, t.model_bytes, t.model_floor_us, t.model_roof,
            1000000 * t.model_tokens / t.model_floor_us AS model_tokens_per_s, t.peak_memory_bytes,
            CASE WHEN t.steps IS NOT NULL THEN t.kept_steps END AS steady_steps,
            t.span_us / COALESCE(t.steps, 1) AS step_with_outliers_us, t.ignored_idle,
            t.model_expected_bytes, t.model_expected_us
        FROM timeline t JOIN run r ON r.id = t.run_id
        LEFT JOIN job_rank k ON k.run_id = t.run_id AND k.line = t.position
        LEFT JOIN job_run x ON x.run_id = t.run_id
        LEFT JOIN job j ON j.id = x.job_id""",
    "regimes": """
        SELECT run, process, device, regime, steps, step_us, busy_us, idle_pct, other_us, host_wait_us,
            untraced_step_us, p50_us, p99_us, requests, tokens_per_s, inferred, between_us, stack, counted_bytes,
            clock_mhz, model_bytes, model_floor_us, model_roof, model_tokens_per_s, peak_memory_bytes,
            steady_steps, step_with_outliers_us, ignored_idle, model_expected_bytes, model_expected_us
        FROM all_regimes WHERE is_current AND steps IS NOT NULL""",
    "waits": """
        SELECT t.run, t.process, t.device, t.regime, w.cause, w.site,
            CASE WHEN w.in_outlier THEN w.total_us / t.steps ELSE w.kept_us / t.steady_steps END AS wait_us,
            w.site_kind, w.gap_us, w.in_outlier
        FROM timeline_wait w JOIN all_regimes t ON t.run_id = w.run_id AND t.line = w.line
        WHERE t.is_current AND t.steps IS NOT NULL""",
    # Ranks wait for each other in every step, so all of a rank's parts count the outliers too.
    "ranks": """
        SELECT t.job, k.rank, t.run, t.regime, t.step_with_outliers_us AS step_us, k.compute_us, k.exposed_comm_us,
            k.wait_us, l.host_us / COALESCE(l.steps, 1) AS host_wait_us, k.last_arrivals,
            t.step_with_outliers_us - l.busy_us / COALESCE(l.steps, 1) - COALESCE(l.host_us / COALESCE(l.steps, 1), 0)
                AS other_idle_us,
            k.total_wait_us, k.unmatched_us, k.matched, k.is_straggler, k.sets_pace, t.steps, k.host, t.process,
            t.device, t.run_id, t.line, t.step_us AS steady_step_us
        FROM job_rank k JOIN all_regimes t ON t.run_id = k.run_id AND t.line = k.line
        JOIN timeline l ON l.run_id = k.run_id AND l.position = k.line""",
    "findings": """
        SELECT r.name AS run, f.process, f.device, f.regime, f.place AS position, f.kind, f.title, f.change, f.evidence,
            f.site, f.gain_us, f.gain_low_us, f.gain_high_us, f.caveat, f.gain_pct, f.run_id, f.remedy, f.target,
            f.gain_left_us, m.id AS measurement_id, f.best_order, f.best_step_us, f.pointless_after, f.action,
            f.hidden_gain_us
        FROM finding f JOIN run r ON r.id = f.run_id
        LEFT JOIN measurement m ON m.run_id = f.run_id AND m.position = f.measurement
        WHERE r.is_current""",
    "runs": """
        SELECT r.name AS run, r.is_current, r.commit_sha,
            (SELECT {joined_tags} FROM (SELECT tag FROM run_tag WHERE run_id = r.id ORDER BY tag) t) AS tags,
            r.format, r.ingested_at, r.source_file, r.source_sha256, r.id AS run_id,
            (SELECT count(*) FROM measurement WHERE run_id = r.id) AS measurements,
            (SELECT count(*) FROM run_warning WHERE run_id = r.id) AS warnings, r.read_by,
            (SELECT j.name FROM job_run x JOIN job j ON j.id = x.job_id WHERE x.run_id = r.id) AS job,
            r.series, r.measured_at
        FROM run r""",
    "run_environment": """
        SELECT r.name AS run, s.section, s.key, s.value, s.run_id
        FROM run_setting s JOIN run r ON r.id = s.run_id
        WHERE r.is_current""",
    "test_problems": """
        SELECT r.name AS run, p.suite, p.test, p.op, p.workload, p.dtype, p.outcome, p.message, p.run_id
        FROM run_problem p JOIN run r ON r.id = p.run_id
        WHERE r.is_current""",
}

MAX_INLINE_CHARS = 1000
BLOCK_ROWS = 256
SUITE_FORMATS = "'junit', 'timings', 'triton', 'nvbench', 'google-benchmark', 'pytest-benchmark'"
DATE_IN_NAME = re.compile(r"[-_. ]*(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d(?:[T_-]\d{4,6}Z?)?(?!\d)")


def upgrade() -> None:
    for table, columns in COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    _create_part_of_a_run("run_setting", "position", *_required_texts("section key value"))
    _create_part_of_a_run(
        "run_problem",
        "position",
        *_required_texts("suite test workload dtype outcome message"),
        sa.Column("op", sa.Text),
    )
    _create_part_of_a_run("measurement_text", "block", sa.Column("data", sa.LargeBinary, nullable=False))
    _fill_steady_totals()
    _fill_series()
    _compress_long_texts()
    is_postgres = op.get_bind().dialect.name == "postgresql"
    joined_tags = "string_agg(tag, ',')" if is_postgres else "group_concat(tag, ',')"
    for name, query in VIEWS.items():
        if not is_postgres:
            op.execute(f"DROP VIEW IF EXISTS {name}")
        op.execute(
            f"CREATE {'OR REPLACE ' if is_postgres else ''}VIEW {name} AS {query.format(joined_tags=joined_tags)}"
        )


def _required_texts(names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False) for name in names.split()]


def _create_part_of_a_run(name: str, key: str, *columns: sa.Column[Any]) -> None:
    op.create_table(
        name,
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column(key, sa.Integer, nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("run_id", key, name=f"pk_{name}"),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=f"fk_{name}_run_id", ondelete="CASCADE"),
    )


def _fill_series() -> None:
    connection = op.get_bind()
    suites = f"SELECT id, source_file FROM run WHERE subject IS NOT NULL AND format IN ({SUITE_FORMATS})"
    for run_id, file_name in connection.execute(sa.text(suites)).all():
        series = DATE_IN_NAME.sub("", PurePath(file_name.removesuffix(".gz")).stem).strip("-_. ") or "results"
        connection.execute(sa.text("UPDATE run SET series = :series WHERE id = :id"), {"series": series, "id": run_id})


def _compress_long_texts() -> None:
    """Moves the texts a run at a time. A text that does not match its hash stays, so that `verify` still finds it."""
    connection = op.get_bind()
    blocks_table = sa.table("measurement_text", sa.column("run_id"), sa.column("block"), sa.column("data"))
    long_texts = sa.text(
        "SELECT id, position, record_hash, raw_text FROM measurement "
        f"WHERE run_id = :run AND length(raw_text) > {MAX_INLINE_CHARS}"
    )
    for run_id in connection.scalars(sa.text("SELECT id FROM run")).all():
        blocks: dict[int, dict[str, str]] = defaultdict(dict)
        moved = []
        for row in connection.execute(long_texts, {"run": run_id}):
            if hashlib.sha256(row.raw_text.encode()).hexdigest().startswith(row.record_hash):
                blocks[row.position // BLOCK_ROWS][row.record_hash] = row.raw_text
                moved.append({"id": row.id})
        if moved:
            packed = [
                {"run_id": run_id, "block": block, "data": zlib.compress(json.dumps(texts).encode())}
                for block, texts in blocks.items()
            ]
            connection.execute(blocks_table.insert(), packed)
            connection.execute(sa.text("UPDATE measurement SET raw_text = '' WHERE id = :id"), moved)


def _sum(expression: str, table: str, condition: str, line: str = "timeline.position") -> str:
    """Returns SQL for a sum over the parts of the row that is being updated."""
    owner = f"p.run_id = {line.partition('.')[0]}.run_id AND p.line = {line}"
    return f"COALESCE((SELECT sum({expression}) FROM {table} p WHERE {owner} AND {condition}), 0)"


def _fill_steady_totals() -> None:
    outliers = ("timeline_step", "p.is_outlier")
    op.execute(
        f"""UPDATE timeline SET
            kept_steps = COALESCE(steps, 1) - {_sum("1", *outliers)},
            kept_span_us = span_us - {_sum("p.step_us", *outliers)} - {_sum("p.stall_us", "timeline_step", "1 = 1")},
            kept_busy_us = busy_us - {_sum("p.busy_us", *outliers)},
            kept_other_us = other_us,
            kept_host_us = host_us - {_sum("p.total_us", "timeline_wait", "p.in_outlier AND p.cause = 'host'")}"""
    )
    op.execute("UPDATE timeline_wait SET kept_us = CASE WHEN in_outlier THEN 0 ELSE total_us END")
    stall_us = _sum("p.stall_us", "timeline_step", "1 = 1", line="timeline_wait.line")
    op.execute(
        f"UPDATE timeline_wait SET kept_us = kept_us - {stall_us} WHERE cause = 'unexplained' AND kept_us >= {stall_us}"
    )
