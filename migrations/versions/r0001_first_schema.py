"""The first schema: tables and views."""

import sqlalchemy as sa
from alembic import op

revision = "kperf_0001"
down_revision = None

KERNEL_COLUMNS = """id, run, hardware, model, process, device, regime, phase, label, shape, impl, calls, launches,
    time_us, p10_us, p90_us, own_us, total_own_us, share_pct, traced_share_pct, bytes, flops, memory_floor_us,
    compute_floor_us, latency_floor_us, floor_us, sol_pct, roof, bound, recoverable_us, recoverable_pct,
    recoverable_step_us, flags, source_file, source_sha256, line_start, line_end, record_hash,
    run_id, kind, timing, op, peak_class, workload, dtype, floor_note, steps, own_step_us, comm_us, idle_before_us,
    rate_gbs, tflops, counted_bytes, counted_flops, traffic_ratio, source_rows"""

VIEWS = {
    "all_kernels": """
        SELECT m.id, r.name AS run, f.hardware, m.model, m.process, m.device, m.regime, m.phase, m.label, m.shape,
            m.impl, m.calls, m.launches, m.time_us, m.p10_us, m.p90_us, m.own_us, m.total_own_us,
            100 * m.total_own_us / NULLIF(m.regime_own_us, 0) AS share_pct, m.traced_share_pct, m.bytes, m.flops,
            f.memory_floor_us, f.compute_floor_us, f.latency_floor_us, f.floor_us, f.sol_pct, f.roof, f.bound,
            f.recoverable_us, f.recoverable_pct, f.recoverable_step_us, f.flags, r.source_file, r.source_sha256,
            m.line_start, m.line_end, m.record_hash, m.run_id, m.kind, m.timing, m.op, m.peak_class, m.workload,
            m.dtype, f.floor_note, m.steps, m.total_own_us / m.steps AS own_step_us, m.comm_us, m.idle_before_us,
            m.bytes / m.time_us / 1000 AS rate_gbs, m.flops / m.time_us / 1000000 AS tflops, m.counted_bytes,
            m.counted_flops, CAST(m.counted_bytes AS DOUBLE PRECISION) / NULLIF(m.bytes, 0) AS traffic_ratio,
            m.source_rows, r.is_current, r.commit_sha
        FROM measurement m
        JOIN run r ON r.id = m.run_id
        JOIN measurement_floor f ON f.measurement_id = m.id""",
    "kernels": f"SELECT {KERNEL_COLUMNS} FROM all_kernels WHERE is_current",
    "measurement_kernels": """
        SELECT k.measurement_id AS id, k.name, k.short_name, k.launches, k.total_us
        FROM measurement_kernel k JOIN measurement m ON m.id = k.measurement_id JOIN run r ON r.id = m.run_id
        WHERE r.is_current""",
    "record_keys": """
        SELECT k.measurement_id AS id, k.key, k.value, k.number
        FROM measurement_key k JOIN measurement m ON m.id = k.measurement_id JOIN run r ON r.id = m.run_id
        WHERE r.is_current""",
    "regimes": """
        SELECT r.name AS run, t.process, t.device, t.regime, t.steps, t.span_us / t.steps AS step_us,
            t.busy_us / t.steps AS busy_us, 100 * (1 - t.busy_us / NULLIF(t.span_us, 0)) AS idle_pct,
            t.other_us / t.steps AS other_us
        FROM timeline t JOIN run r ON r.id = t.run_id
        WHERE r.is_current AND t.steps IS NOT NULL""",
    "runs": """
        SELECT r.name AS run, r.is_current, r.commit_sha,
            (SELECT {concat}(tag, ',') FROM (SELECT tag FROM run_tag WHERE run_id = r.id ORDER BY tag) t) AS tags,
            r.format, r.ingested_at, r.source_file, r.source_sha256, r.id AS run_id,
            (SELECT count(*) FROM measurement WHERE run_id = r.id) AS measurements,
            (SELECT count(*) FROM run_warning WHERE run_id = r.id) AS warnings
        FROM run r""",
    # `+ 0` makes SQLite look entries up by name, not scan a plan's entries for each kernel.
    "plan_kernels": """
        SELECT p.name AS plan,
            CASE WHEN EXISTS (SELECT 1 FROM measurement_kernel WHERE measurement_id = k.id) AND NOT EXISTS (
                SELECT 1 FROM measurement_kernel u WHERE u.measurement_id = k.id AND NOT EXISTS (
                    SELECT 1 FROM plan_entry e
                    WHERE e.short_name = u.short_name AND e.plan_id + 0 = p.id
                        AND (NOT p.full_names OR e.name = u.name)))
            THEN 'plan' ELSE 'outside' END AS section, k.*
        FROM "plan" p JOIN kernels k
            ON (p.hardware IS NULL OR p.hardware = k.hardware) AND (p.model IS NULL OR p.model = k.model)""",
    "implementations": """
        SELECT r.name AS run, m.label AS op, COALESCE(m.workload, m.shape) AS workload, m.dtype, m.impl AS subject,
            m.time_us, o.impl AS best_other, o.time_us AS best_other_us, o.time_us / m.time_us AS ratio,
            m.flops / m.time_us / 1000000 AS tflops, f.sol_pct, f.bound, m.id, f.hardware, m.shape, f.flags
        FROM run r
        JOIN measurement m ON m.run_id = r.id AND m.impl = r.subject
        JOIN measurement_floor f ON f.measurement_id = m.id
        LEFT JOIN measurement o ON o.id = (
            SELECT id FROM measurement
            WHERE run_id = m.run_id AND contest = m.contest AND impl <> m.impl AND comparable
            ORDER BY time_us, impl LIMIT 1)
        WHERE r.is_current""",
    "experiment_cells": """
        SELECT r.name AS experiment, c.screen, c.arm, c.params, c.median_us, c.geomean_change_pct, c.repeats_faster,
            c.repeats, c.agrees, c.reference, c.note
        FROM experiment_cell c JOIN experiment e ON e.id = c.experiment_id JOIN run r ON r.id = e.run_id
        WHERE r.is_current""",
    "ceilings": """
        SELECT p.name AS hardware, c.name AS ceiling, c.value,
            CASE c.name WHEN 'bandwidth' THEN 'GB/s' WHEN 'latency' THEN 'us' ELSE 'TFLOP/s' END AS unit,
            c.origin, c.datasheet, c.note
        FROM profile_ceiling c JOIN profile p ON p.id = c.profile_id""",
}


def upgrade() -> None:
    _tables()
    concat = "string_agg" if op.get_bind().dialect.name == "postgresql" else "group_concat"
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query.format(concat=concat)}")


def _tables() -> None:
    op.create_table(
        "plan",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("full_names", sa.Boolean, nullable=False),
        sa.Column("source_sha256", sa.Text),
        sa.Column("hardware", sa.Text),
        sa.Column("model", sa.Text),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_plan")),
        sa.UniqueConstraint("name", name=op.f("uq_plan_name")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "profile",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("reported_names", sa.Text, nullable=False),
        sa.Column("l2_bytes", sa.BigInteger),
        sa.Column("latency_max_floor_us", sa.Double, nullable=False),
        sa.Column("latency_max_time_us", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_profile")),
        sa.UniqueConstraint("name", name=op.f("uq_profile_name")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "run",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("format", sa.Text, nullable=False),
        sa.Column("source_file", sa.Text, nullable=False),
        sa.Column("source_path", sa.Text, nullable=False),
        sa.Column("source_sha256", sa.Text, nullable=False),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("options_sha256", sa.Text, nullable=False),
        sa.Column("is_current", sa.Boolean, nullable=False),
        sa.Column("ingested_at", sa.DateTime, nullable=False),
        sa.Column("commit_sha", sa.Text),
        sa.Column("source_url", sa.Text),
        sa.Column("subject", sa.Text),
        sa.Column("committed_at", sa.DateTime),
        sa.CheckConstraint("name <> ''", name=op.f("ck_run_named")),
        sa.CheckConstraint("length(source_sha256) = 64", name=op.f("ck_run_sha256")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_run")),
        sa.UniqueConstraint("name", "source_sha256", name=op.f("uq_run_name_source_sha256")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "ix_run_current",
        "run",
        ["name"],
        unique=True,
        sqlite_where=sa.text("is_current"),
        postgresql_where=sa.text("is_current"),
    )
    op.create_index(op.f("ix_run_source_sha256"), "run", ["source_sha256"], unique=False)
    op.create_table(
        "experiment",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("change", sa.Text),
        sa.Column("decision", sa.Text),
        sa.Column("date", sa.Text),
        sa.Column("commit_sha", sa.Text),
        sa.Column("conclusion", sa.Text),
        sa.Column("correctness", sa.Text),
        sa.Column("arms", sa.Text, nullable=False),
        sa.Column("raw_text", sa.Text, nullable=False),
        sa.Column("record_hash", sa.Text, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_experiment_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_experiment")),
        sa.UniqueConstraint("run_id", name=op.f("uq_experiment_run_id")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "measurement",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("label", sa.Text, nullable=False),
        sa.Column("shape", sa.Text, nullable=False),
        sa.Column("regime", sa.Text, nullable=False),
        sa.Column("phase", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("timing", sa.Text, nullable=False),
        sa.Column("gpu", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("impl", sa.Text),
        sa.Column("workload", sa.Text),
        sa.Column("dtype", sa.Text),
        sa.Column("process", sa.Integer),
        sa.Column("device", sa.Integer),
        sa.Column("contest", sa.Integer),
        sa.Column("comparable", sa.Boolean, nullable=False),
        sa.Column("calls", sa.BigInteger),
        sa.Column("launches", sa.BigInteger),
        sa.Column("steps", sa.BigInteger),
        sa.Column("time_us", sa.Double, nullable=False),
        sa.Column("p10_us", sa.Double),
        sa.Column("p90_us", sa.Double),
        sa.Column("own_us", sa.Double),
        sa.Column("total_own_us", sa.Double),
        sa.Column("regime_own_us", sa.Double),
        sa.Column("traced_share_pct", sa.Double),
        sa.Column("comm_us", sa.Double),
        sa.Column("idle_before_us", sa.Double),
        sa.Column("uncounted_us", sa.Double),
        sa.Column("stated_floor_us", sa.Double),
        sa.Column("stated_pct", sa.Double),
        sa.Column("bytes", sa.BigInteger),
        sa.Column("flops", sa.BigInteger),
        sa.Column("counted_bytes", sa.BigInteger),
        sa.Column("counted_flops", sa.BigInteger),
        sa.Column("op", sa.Text),
        sa.Column("peak_class", sa.Text),
        sa.Column("formula", sa.Text),
        sa.Column("no_floor", sa.Text),
        sa.Column("raw_text", sa.Text, nullable=False),
        sa.Column("record_hash", sa.Text, nullable=False),
        sa.Column("line_start", sa.Integer),
        sa.Column("line_end", sa.Integer),
        sa.Column("source_rows", sa.Text),
        sa.CheckConstraint(
            "bytes >= 0 AND flops >= 0 AND calls > 0 AND launches > 0", name=op.f("ck_measurement_amounts")
        ),
        sa.CheckConstraint("length(record_hash) = 12", name=op.f("ck_measurement_hash")),
        sa.CheckConstraint("line_start >= 1 AND line_end >= line_start", name=op.f("ck_measurement_lines")),
        sa.CheckConstraint("time_us > 0 AND own_us >= 0 AND total_own_us >= 0", name=op.f("ck_measurement_times")),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_measurement_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_measurement")),
        sa.UniqueConstraint("run_id", "position", name=op.f("uq_measurement_run_id_position")),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_measurement_label"), "measurement", ["label"], unique=False, postgresql_using="hash")
    op.create_index(op.f("ix_measurement_run_id_contest"), "measurement", ["run_id", "contest"], unique=False)
    op.create_index(op.f("ix_measurement_run_id_gpu_model"), "measurement", ["run_id", "gpu", "model"], unique=False)
    op.create_table(
        "plan_entry",
        sa.Column("plan_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("short_name", sa.Text, nullable=False),
        sa.ForeignKeyConstraint(["plan_id"], ["plan.id"], name=op.f("fk_plan_entry_plan_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("plan_id", "position", name=op.f("pk_plan_entry")),
    )
    op.create_index(
        op.f("ix_plan_entry_short_name"), "plan_entry", ["short_name"], unique=False, postgresql_using="hash"
    )
    op.create_table(
        "profile_ceiling",
        sa.Column("profile_id", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        sa.Column("origin", sa.Text, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("datasheet", sa.Double),
        sa.CheckConstraint("value > 0", name=op.f("ck_profile_ceiling_positive")),
        sa.ForeignKeyConstraint(
            ["profile_id"], ["profile.id"], name=op.f("fk_profile_ceiling_profile_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("profile_id", "name", name=op.f("pk_profile_ceiling")),
    )
    op.create_table(
        "run_file",
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_run_file_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "position", name=op.f("pk_run_file")),
    )
    op.create_table(
        "run_tag",
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("tag", sa.Text, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_run_tag_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "tag", name=op.f("pk_run_tag")),
    )
    op.create_table(
        "run_warning",
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("warning", sa.Text, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_run_warning_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "position", name=op.f("pk_run_warning")),
    )
    op.create_table(
        "timeline",
        sa.Column("run_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("regime", sa.Text, nullable=False),
        sa.Column("process", sa.Integer),
        sa.Column("device", sa.Integer),
        sa.Column("steps", sa.BigInteger),
        sa.Column("busy_us", sa.Double, nullable=False),
        sa.Column("span_us", sa.Double),
        sa.Column("other_us", sa.Double),
        sa.CheckConstraint(
            "steps > 0 AND busy_us >= 0 AND span_us >= 0 AND other_us >= 0", name=op.f("ck_timeline_amounts")
        ),
        sa.ForeignKeyConstraint(["run_id"], ["run.id"], name=op.f("fk_timeline_run_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "position", name=op.f("pk_timeline")),
    )
    op.create_table(
        "experiment_cell",
        sa.Column("experiment_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("screen", sa.Text, nullable=False),
        sa.Column("arm", sa.Text, nullable=False),
        sa.Column("params", sa.Text, nullable=False),
        sa.Column("reference", sa.Text),
        sa.Column("note", sa.Text),
        sa.Column("median_us", sa.Double, nullable=False),
        sa.Column("geomean_change_pct", sa.Double),
        sa.Column("repeats_faster", sa.Integer),
        sa.Column("repeats", sa.Integer),
        sa.Column("agrees", sa.Boolean),
        sa.Column("times_us", sa.Text, nullable=False),
        sa.Column("reference_us", sa.Text, nullable=False),
        sa.CheckConstraint("median_us > 0", name=op.f("ck_experiment_cell_time")),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiment.id"], name=op.f("fk_experiment_cell_experiment_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("experiment_id", "position", name=op.f("pk_experiment_cell")),
    )
    op.create_table(
        "experiment_hash",
        sa.Column("experiment_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("is_empty", sa.Boolean, nullable=False),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiment.id"], name=op.f("fk_experiment_hash_experiment_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("experiment_id", "position", name=op.f("pk_experiment_hash")),
    )
    op.create_table(
        "measurement_floor",
        sa.Column("measurement_id", sa.Integer, nullable=False),
        sa.Column("hardware", sa.Text),
        sa.Column("memory_floor_us", sa.Double),
        sa.Column("compute_floor_us", sa.Double),
        sa.Column("latency_floor_us", sa.Double),
        sa.Column("floor_us", sa.Double),
        sa.Column("sol_pct", sa.Double),
        sa.Column("recoverable_us", sa.Double),
        sa.Column("recoverable_pct", sa.Double),
        sa.Column("recoverable_step_us", sa.Double),
        sa.Column("roof", sa.Text),
        sa.Column("bound", sa.Text),
        sa.Column("floor_note", sa.Text),
        sa.Column("flags", sa.Text, nullable=False),
        sa.CheckConstraint(
            "roof IN ('memory', 'compute') AND bound IN ('memory', 'compute', 'latency')",
            name=op.f("ck_measurement_floor_bound"),
        ),
        sa.CheckConstraint("floor_us >= 0 AND recoverable_us >= 0", name=op.f("ck_measurement_floor_times")),
        sa.CheckConstraint("floor_us IS NOT NULL OR floor_note IS NOT NULL", name=op.f("ck_measurement_floor_reason")),
        sa.ForeignKeyConstraint(
            ["measurement_id"], ["measurement.id"], name=op.f("fk_measurement_floor_measurement_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("measurement_id", name=op.f("pk_measurement_floor")),
    )
    op.create_table(
        "measurement_kernel",
        sa.Column("measurement_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("short_name", sa.Text, nullable=False),
        sa.Column("launches", sa.BigInteger),
        sa.Column("total_us", sa.Double),
        sa.ForeignKeyConstraint(
            ["measurement_id"],
            ["measurement.id"],
            name=op.f("fk_measurement_kernel_measurement_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("measurement_id", "position", name=op.f("pk_measurement_kernel")),
    )
    op.create_table(
        "measurement_key",
        sa.Column("measurement_id", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("is_json", sa.Boolean, nullable=False),
        sa.Column("number", sa.Double),
        sa.ForeignKeyConstraint(
            ["measurement_id"], ["measurement.id"], name=op.f("fk_measurement_key_measurement_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("measurement_id", "position", name=op.f("pk_measurement_key")),
    )
