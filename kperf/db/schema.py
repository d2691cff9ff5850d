"""The current tables. Only migrations create them; a test checks that the two agree."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


def _id() -> Column[int]:
    return Column("id", Integer, primary_key=True)


def _owner(table: str, **options: Any) -> Column[int]:
    return Column(f"{table}_id", ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, **options)


def _position() -> Column[int]:
    return Column("position", Integer, primary_key=True)


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


run = Table(
    "run",
    metadata,
    _id(),
    *_required(Text, "name format source_file source_path source_sha256"),
    *_required(Text, "options options_sha256"),  # JSON, and a hash that also covers the companion files
    *_required(Text, "read_by"),  # see kperf.version
    *_optional(Text, "advised_by"),
    *_required(Boolean, "is_current"),
    *_required(DateTime, "ingested_at"),  # UTC
    *_optional(Text, "commit_sha source_url subject"),
    *_optional(Text, "series"),  # shared by the nights of one benchmark suite
    *_optional(DateTime, "committed_at measured_at"),
    *_optional(Integer, "commit_depth"),
    *_optional(Text, "figures_sha256"),  # see kperf.db.checksums
    CheckConstraint("name <> ''", name="named"),
    CheckConstraint("length(source_sha256) = 64", name="sha256"),
    UniqueConstraint("name", "source_sha256"),
    Index("ix_run_current", "name", unique=True, sqlite_where=text("is_current"), postgresql_where=text("is_current")),
    Index(None, "source_sha256"),
    sqlite_autoincrement=True,
)
run_tag = Table("run_tag", metadata, _owner("run", primary_key=True), Column("tag", Text, primary_key=True))
run_file = Table(
    "run_file", metadata, _owner("run", primary_key=True), _position(), *_required(Text, "role path sha256")
)
run_warning = Table(
    "run_warning",
    metadata,
    _owner("run", primary_key=True),
    _position(),
    *_required(Text, "warning"),
    *_required(Boolean, "is_derived"),
)  # derived ones depend on the floors
run_setting = Table(
    "run_setting", metadata, _owner("run", primary_key=True), _position(), *_required(Text, "section key value")
)
run_problem = Table(
    "run_problem",
    metadata,
    _owner("run", primary_key=True),
    _position(),
    *_required(Text, "suite test workload dtype outcome message"),
    *_optional(Text, "op"),
)

timeline = Table(
    "timeline",
    metadata,
    _owner("run", primary_key=True),
    _position(),
    *_required(Text, "regime"),
    *_optional(Integer, "process device"),
    *_optional(BigInteger, "steps"),
    *_required(Double, "busy_us"),
    *_optional(Double, "span_us other_us host_us p50_us p99_us requests tokens_per_s graph_pct untraced_step_us"),
    *_required(Boolean, "inferred has_frames"),
    *_required(Double, "comm_us"),
    *_optional(Double, "between_us counted_bytes clock_mhz model_bytes model_tokens model_floor_us peak_memory_bytes"),
    *_optional(Text, "stack model_flops model_note model_roof"),
    # The totals of the steady steps alone, for the views.
    *_optional(BigInteger, "kept_steps"),
    *_optional(Double, "kept_span_us kept_busy_us kept_other_us kept_host_us"),
    *_optional(Text, "ignored_idle"),
    *_optional(Double, "model_expected_bytes model_expected_us"),
    CheckConstraint("steps > 0 AND busy_us >= 0 AND span_us >= 0 AND other_us >= 0", name="amounts"),
)


def _part_of_a_timeline(name: str, key: str, *columns: Column[Any]) -> Table:
    return Table(
        name,
        metadata,
        *(Column(column, Integer, primary_key=True) for column in ("run_id", "line", *key.split())),
        *columns,
        ForeignKeyConstraint(["run_id", "line"], ["timeline.run_id", "timeline.position"], ondelete="CASCADE"),
    )


timeline_step = _part_of_a_timeline(
    "timeline_step",
    "number",
    *_required(Double, "step_us busy_us"),
    *_optional(BigInteger, "requests tokens"),
    *_optional(Double, "start_us between_us"),
    *_required(Boolean, "is_outlier"),
    *_required(Double, "stall_us"),
)
timeline_wait = _part_of_a_timeline(
    "timeline_wait",
    "position",
    *_required(Text, "cause site site_kind"),
    *_optional(Double, "kept_us"),  # in the steady steps
    *_required(Double, "total_us"),
    *_optional(Double, "gap_us"),
    *_required(Boolean, "in_outlier"),
)
timeline_sample = _part_of_a_timeline("timeline_sample", "", *_required(LargeBinary, "data"))
finding = Table(
    "finding",
    metadata,
    _owner("run", primary_key=True),
    _position(),
    *_optional(Integer, "process device"),
    *_required(Integer, "place"),  # among those of its regime and rank, from 1
    *_required(Text, "regime kind title change evidence site caveat"),
    *_required(Double, "gain_us gain_low_us gain_high_us gain_left_us"),
    *_optional(Double, "gain_pct best_step_us hidden_gain_us"),
    *_optional(Integer, "best_order pointless_after"),
    *_optional(Text, "remedy target action"),
    *_optional(Integer, "measurement"),  # its position, where the finding concerns one
)

lane = Table(
    "lane",
    metadata,
    _owner("run", primary_key=True),
    _position(),
    *_required(Integer, "process device collectives"),
    *_optional(Integer, "rank world_size"),
    *_optional(Text, "host"),
    *_required(LargeBinary, "log"),
)
job = Table(
    "job",
    metadata,
    _id(),
    *_required(Text, "name"),
    *_optional(Text, "asked_name"),  # the value of --as-job
    *_optional(Integer, "world_size"),
    UniqueConstraint("name"),
    sqlite_autoincrement=True,
)
job_run = Table("job_run", metadata, _owner("run", primary_key=True), _owner("job", index=True))
# The next three tables are computed from a job's runs, and recomputed whenever those change.
job_note = Table("job_note", metadata, _owner("job", primary_key=True), _position(), *_required(Text, "note"))
job_rank = _part_of_a_timeline(
    "job_rank",
    "",
    _owner("job", index=True),
    *_required(Integer, "rank last_arrivals matched"),
    *_required(Double, "compute_us exposed_comm_us unmatched_us"),
    *_optional(Double, "wait_us total_wait_us"),
    *_optional(Text, "host"),
    *_required(Boolean, "sets_pace is_straggler"),
)
job_collective = Table(
    "job_collective",
    metadata,
    _owner("job", primary_key=True),
    _position(),
    *_required(Text, "kind ceiling"),
    *_optional(BigInteger, "bytes"),
    *_optional(Integer, "group_size machines"),
    *_required(BigInteger, "calls"),
    *_required(Double, "time_us total_us"),
    *_optional(Double, "wait_us algbw_gbs busbw_gbs floor_us sol_pct"),
    *_required(Boolean, "includes_waiting"),
)

# The values as they were read. Those that depend on a hardware profile are in `measurement_floor`.
measurement = Table(
    "measurement",
    metadata,
    _id(),
    _owner("run"),
    *_required(Integer, "position"),
    *_required(Text, "label shape regime phase kind timing"),
    *_optional(Text, "gpu model impl workload dtype"),
    *_optional(Integer, "process device"),
    *_optional(Integer, "contest"),  # shared by the implementations of one workload
    *_required(Boolean, "comparable leftover"),
    *_optional(BigInteger, "calls launches steps"),
    *_required(Double, "time_us"),
    *_optional(Double, "p10_us p90_us trimmed_us own_us total_own_us total_us regime_own_us traced_share_pct"),
    *_optional(Double, "comm_us idle_before_us uncounted_us stated_floor_us stated_pct"),
    *_optional(BigInteger, "bytes shared_bytes written_bytes flops counted_bytes counted_flops"),
    *_optional(BigInteger, "expected_bytes expected_flops"),
    *_optional(Text, "op peak_class formula no_floor assumption expected_if"),
    *_required(Text, "raw_text record_hash"),  # a long text is in `measurement_text` instead
    *_optional(Integer, "line_start line_end"),
    *_optional(Text, "source_rows"),
    *_optional(Boolean, "correct"),
    *_optional(Double, "max_error kernel_us kernel_share waves occupancy_pct"),
    *_optional(BigInteger, "blocks threads registers smem_bytes sms"),
    *_optional(Text, "capability occupancy_limit counters"),
    CheckConstraint("time_us > 0 AND own_us >= 0 AND total_own_us >= 0", name="times"),
    CheckConstraint("bytes >= 0 AND flops >= 0 AND calls > 0 AND launches > 0", name="amounts"),
    CheckConstraint("line_start >= 1 AND line_end >= line_start", name="lines"),
    CheckConstraint("length(record_hash) = 12", name="hash"),
    UniqueConstraint("run_id", "position"),
    Index(None, "run_id", "contest"),
    Index(None, "run_id", "gpu", "model"),
    Index(None, "label", postgresql_using="hash"),  # a B-tree there refuses long values
    sqlite_autoincrement=True,
)
measurement_text = Table(
    "measurement_text",
    metadata,
    _owner("run", primary_key=True),
    Column("block", Integer, primary_key=True),
    *_required(LargeBinary, "data"),  # see kperf.db.texts
)
measurement_floor = Table(
    "measurement_floor",
    metadata,
    _owner("measurement", primary_key=True),
    *_optional(Text, "hardware"),
    *_optional(Double, "memory_floor_us compute_floor_us latency_floor_us floor_us sol_pct"),
    *_optional(Double, "recoverable_us recoverable_total_us recoverable_pct recoverable_step_us"),
    *_optional(Double, "expected_memory_us expected_compute_us expected_us"),
    *_optional(Text, "roof bound floor_note expected_note"),
    *_required(Text, "flags"),
    CheckConstraint("floor_us >= 0 AND recoverable_us >= 0", name="times"),
    CheckConstraint(
        "roof IN ('memory', 'compute', 'link') AND bound IN ('memory', 'compute', 'link', 'latency')", name="bound"
    ),
    CheckConstraint("floor_us IS NOT NULL OR floor_note IS NOT NULL", name="reason"),
)
measurement_kernel = Table(
    "measurement_kernel",
    metadata,
    _owner("measurement", primary_key=True),
    _position(),
    *_required(Text, "name short_name"),
    *_optional(BigInteger, "launches"),
    *_optional(Double, "total_us"),
)
measurement_module = Table(
    "measurement_module",
    metadata,
    _owner("measurement", primary_key=True),
    _position(),
    *_required(Text, "module"),
    *_required(Double, "own_us"),
)
measurement_key = Table(
    "measurement_key",
    metadata,
    _owner("measurement", primary_key=True),
    _position(),
    *_required(Text, "key value"),
    *_required(Boolean, "is_json"),  # false where the value is plain text
    *_optional(Double, "number"),
)

profile = Table(
    "profile",
    metadata,
    _id(),
    *_required(Text, "name source reported_names"),
    *_optional(BigInteger, "l2_bytes llc_bytes"),
    *_required(Double, "latency_max_floor_us latency_max_time_us"),
    UniqueConstraint("name"),
    sqlite_autoincrement=True,
)
profile_ceiling = Table(
    "profile_ceiling",
    metadata,
    _owner("profile", primary_key=True),
    Column("name", Text, primary_key=True),
    *_required(Double, "value"),
    *_required(Text, "origin note"),
    *_optional(Double, "datasheet"),
    CheckConstraint("value > 0", name="positive"),
)

plan = Table(
    "plan",
    metadata,
    _id(),
    *_required(Text, "name source"),
    *_required(Boolean, "full_names"),
    *_optional(Text, "source_sha256 hardware model"),
    UniqueConstraint("name"),
    sqlite_autoincrement=True,
)
plan_entry = Table(
    "plan_entry",
    metadata,
    _owner("plan", primary_key=True),
    _position(),
    *_required(Text, "name short_name"),
    *_required(Boolean, "is_label"),  # it names a row that launches no kernel
    Index(None, "short_name", postgresql_using="hash"),
)

experiment = Table(
    "experiment",
    metadata,
    _id(),
    _owner("run", unique=True),
    *_optional(Text, "change decision date commit_sha conclusion correctness"),
    *_required(Text, "arms raw_text record_hash"),
    sqlite_autoincrement=True,
)
experiment_cell = Table(
    "experiment_cell",
    metadata,
    _owner("experiment", primary_key=True),
    _position(),
    *_required(Text, "screen arm params"),
    *_optional(Text, "reference note"),
    *_required(Double, "median_us"),
    *_optional(Double, "geomean_change_pct"),
    *_optional(Integer, "repeats_faster repeats"),
    *_optional(Boolean, "agrees"),  # NULL where it cannot be checked
    *_required(Text, "times_us reference_us"),  # JSON lists, a time per process
    CheckConstraint("median_us > 0", name="time"),
)
experiment_hash = Table(
    "experiment_hash",
    metadata,
    _owner("experiment", primary_key=True),
    _position(),
    *_required(Text, "kind name sha256"),
    *_required(Boolean, "is_empty"),
)
