-- Written by scripts/freeze_database.py from the migrations.
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
CREATE TABLE "plan" (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	source TEXT NOT NULL,
	full_names BOOLEAN NOT NULL,
	source_sha256 TEXT,
	hardware TEXT,
	model TEXT,
	CONSTRAINT uq_plan_name UNIQUE (name)
);
CREATE TABLE profile (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	source TEXT NOT NULL,
	reported_names TEXT NOT NULL,
	l2_bytes BIGINT,
	latency_max_floor_us DOUBLE NOT NULL,
	latency_max_time_us DOUBLE NOT NULL, llc_bytes BIGINT,
	CONSTRAINT uq_profile_name UNIQUE (name)
);
CREATE TABLE run (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	format TEXT NOT NULL,
	source_file TEXT NOT NULL,
	source_path TEXT NOT NULL,
	source_sha256 TEXT NOT NULL,
	options TEXT NOT NULL,
	options_sha256 TEXT NOT NULL,
	is_current BOOLEAN NOT NULL,
	ingested_at DATETIME NOT NULL,
	commit_sha TEXT,
	source_url TEXT,
	subject TEXT,
	committed_at DATETIME, read_by TEXT DEFAULT '1' NOT NULL, commit_depth INTEGER, figures_sha256 TEXT, advised_by TEXT, series TEXT, measured_at DATETIME,
	CONSTRAINT ck_run_named CHECK (name <> ''),
	CONSTRAINT ck_run_sha256 CHECK (length(source_sha256) = 64),
	CONSTRAINT uq_run_name_source_sha256 UNIQUE (name, source_sha256)
);
CREATE TABLE experiment (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	run_id INTEGER NOT NULL,
	change TEXT,
	decision TEXT,
	date TEXT,
	commit_sha TEXT,
	conclusion TEXT,
	correctness TEXT,
	arms TEXT NOT NULL,
	raw_text TEXT NOT NULL,
	record_hash TEXT NOT NULL,
	CONSTRAINT fk_experiment_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE,
	CONSTRAINT uq_experiment_run_id UNIQUE (run_id)
);
CREATE TABLE measurement (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	label TEXT NOT NULL,
	shape TEXT NOT NULL,
	regime TEXT NOT NULL,
	phase TEXT NOT NULL,
	kind TEXT NOT NULL,
	timing TEXT NOT NULL,
	gpu TEXT,
	model TEXT,
	impl TEXT,
	workload TEXT,
	dtype TEXT,
	process INTEGER,
	device INTEGER,
	contest INTEGER,
	comparable BOOLEAN NOT NULL,
	calls BIGINT,
	launches BIGINT,
	steps BIGINT,
	time_us DOUBLE NOT NULL,
	p10_us DOUBLE,
	p90_us DOUBLE,
	own_us DOUBLE,
	total_own_us DOUBLE,
	regime_own_us DOUBLE,
	traced_share_pct DOUBLE,
	comm_us DOUBLE,
	idle_before_us DOUBLE,
	uncounted_us DOUBLE,
	stated_floor_us DOUBLE,
	stated_pct DOUBLE,
	bytes BIGINT,
	flops BIGINT,
	counted_bytes BIGINT,
	counted_flops BIGINT,
	op TEXT,
	peak_class TEXT,
	formula TEXT,
	no_floor TEXT,
	raw_text TEXT NOT NULL,
	record_hash TEXT NOT NULL,
	line_start INTEGER,
	line_end INTEGER,
	source_rows TEXT, trimmed_us DOUBLE, total_us DOUBLE, leftover BOOLEAN DEFAULT 0 NOT NULL, assumption TEXT, shared_bytes BIGINT, correct BOOLEAN, max_error DOUBLE, kernel_us DOUBLE, kernel_share DOUBLE, waves DOUBLE, occupancy_pct DOUBLE, blocks BIGINT, threads BIGINT, registers BIGINT, smem_bytes BIGINT, sms BIGINT, capability TEXT, occupancy_limit TEXT, counters TEXT, written_bytes BIGINT, expected_bytes BIGINT, expected_flops BIGINT, expected_if TEXT,
	CONSTRAINT ck_measurement_amounts CHECK (bytes >= 0 AND flops >= 0 AND calls > 0 AND launches > 0),
	CONSTRAINT ck_measurement_hash CHECK (length(record_hash) = 12),
	CONSTRAINT ck_measurement_lines CHECK (line_start >= 1 AND line_end >= line_start),
	CONSTRAINT ck_measurement_times CHECK (time_us > 0 AND own_us >= 0 AND total_own_us >= 0),
	CONSTRAINT fk_measurement_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE,
	CONSTRAINT uq_measurement_run_id_position UNIQUE (run_id, position)
);
CREATE TABLE plan_entry (
	plan_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	name TEXT NOT NULL,
	short_name TEXT NOT NULL, is_label BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_plan_entry PRIMARY KEY (plan_id, position),
	CONSTRAINT fk_plan_entry_plan_id FOREIGN KEY(plan_id) REFERENCES "plan" (id) ON DELETE CASCADE
);
CREATE TABLE profile_ceiling (
	profile_id INTEGER NOT NULL,
	name TEXT NOT NULL,
	value DOUBLE NOT NULL,
	origin TEXT NOT NULL,
	note TEXT NOT NULL,
	datasheet DOUBLE,
	CONSTRAINT pk_profile_ceiling PRIMARY KEY (profile_id, name),
	CONSTRAINT ck_profile_ceiling_positive CHECK (value > 0),
	CONSTRAINT fk_profile_ceiling_profile_id FOREIGN KEY(profile_id) REFERENCES profile (id) ON DELETE CASCADE
);
CREATE TABLE run_file (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	role TEXT NOT NULL,
	path TEXT NOT NULL,
	sha256 TEXT NOT NULL,
	CONSTRAINT pk_run_file PRIMARY KEY (run_id, position),
	CONSTRAINT fk_run_file_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE run_tag (
	run_id INTEGER NOT NULL,
	tag TEXT NOT NULL,
	CONSTRAINT pk_run_tag PRIMARY KEY (run_id, tag),
	CONSTRAINT fk_run_tag_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE run_warning (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	warning TEXT NOT NULL, is_derived BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_run_warning PRIMARY KEY (run_id, position),
	CONSTRAINT fk_run_warning_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE timeline (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	regime TEXT NOT NULL,
	process INTEGER,
	device INTEGER,
	steps BIGINT,
	busy_us DOUBLE NOT NULL,
	span_us DOUBLE,
	other_us DOUBLE, host_us DOUBLE, p50_us DOUBLE, p99_us DOUBLE, requests DOUBLE, tokens_per_s DOUBLE, graph_pct DOUBLE, untraced_step_us DOUBLE, inferred BOOLEAN DEFAULT 0 NOT NULL, between_us DOUBLE, counted_bytes DOUBLE, clock_mhz DOUBLE, model_bytes DOUBLE, model_tokens DOUBLE, model_floor_us DOUBLE, peak_memory_bytes DOUBLE, stack TEXT, model_flops TEXT, model_note TEXT, model_roof TEXT, comm_us DOUBLE DEFAULT '0' NOT NULL, has_frames BOOLEAN DEFAULT 0 NOT NULL, kept_steps BIGINT, kept_span_us DOUBLE, kept_busy_us DOUBLE, kept_other_us DOUBLE, kept_host_us DOUBLE, ignored_idle TEXT, model_expected_bytes DOUBLE, model_expected_us DOUBLE,
	CONSTRAINT pk_timeline PRIMARY KEY (run_id, position),
	CONSTRAINT ck_timeline_amounts CHECK (steps > 0 AND busy_us >= 0 AND span_us >= 0 AND other_us >= 0),
	CONSTRAINT fk_timeline_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE experiment_cell (
	experiment_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	screen TEXT NOT NULL,
	arm TEXT NOT NULL,
	params TEXT NOT NULL,
	reference TEXT,
	note TEXT,
	median_us DOUBLE NOT NULL,
	geomean_change_pct DOUBLE,
	repeats_faster INTEGER,
	repeats INTEGER,
	agrees BOOLEAN,
	times_us TEXT NOT NULL,
	reference_us TEXT NOT NULL,
	CONSTRAINT pk_experiment_cell PRIMARY KEY (experiment_id, position),
	CONSTRAINT ck_experiment_cell_time CHECK (median_us > 0),
	CONSTRAINT fk_experiment_cell_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiment (id) ON DELETE CASCADE
);
CREATE TABLE experiment_hash (
	experiment_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	kind TEXT NOT NULL,
	name TEXT NOT NULL,
	sha256 TEXT NOT NULL,
	is_empty BOOLEAN NOT NULL,
	CONSTRAINT pk_experiment_hash PRIMARY KEY (experiment_id, position),
	CONSTRAINT fk_experiment_hash_experiment_id FOREIGN KEY(experiment_id) REFERENCES experiment (id) ON DELETE CASCADE
);
CREATE TABLE measurement_kernel (
	measurement_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	name TEXT NOT NULL,
	short_name TEXT NOT NULL,
	launches BIGINT,
	total_us DOUBLE,
	CONSTRAINT pk_measurement_kernel PRIMARY KEY (measurement_id, position),
	CONSTRAINT fk_measurement_kernel_measurement_id FOREIGN KEY(measurement_id) REFERENCES measurement (id) ON DELETE CASCADE
);
CREATE TABLE measurement_key (
	measurement_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	value TEXT NOT NULL,
	is_json BOOLEAN NOT NULL,
	number DOUBLE,
	CONSTRAINT pk_measurement_key PRIMARY KEY (measurement_id, position),
	CONSTRAINT fk_measurement_key_measurement_id FOREIGN KEY(measurement_id) REFERENCES measurement (id) ON DELETE CASCADE
);
CREATE TABLE finding (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	process INTEGER,
	device INTEGER,
	place INTEGER NOT NULL,
	regime TEXT NOT NULL,
	kind TEXT NOT NULL,
	title TEXT NOT NULL,
	change TEXT NOT NULL,
	evidence TEXT NOT NULL,
	site TEXT NOT NULL,
	caveat TEXT NOT NULL,
	gain_us DOUBLE NOT NULL,
	gain_low_us DOUBLE NOT NULL,
	gain_high_us DOUBLE NOT NULL,
	gain_pct DOUBLE, remedy TEXT, target TEXT, measurement INTEGER, gain_left_us DOUBLE DEFAULT '0' NOT NULL, best_order INTEGER, pointless_after INTEGER, best_step_us DOUBLE, action TEXT, hidden_gain_us DOUBLE,
	CONSTRAINT pk_finding PRIMARY KEY (run_id, position),
	CONSTRAINT fk_finding_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE measurement_module (
	measurement_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	module TEXT NOT NULL,
	own_us DOUBLE NOT NULL,
	CONSTRAINT pk_measurement_module PRIMARY KEY (measurement_id, position),
	CONSTRAINT fk_measurement_module_measurement_id FOREIGN KEY(measurement_id) REFERENCES measurement (id) ON DELETE CASCADE
);
CREATE TABLE timeline_step (
	run_id INTEGER NOT NULL,
	line INTEGER NOT NULL,
	number INTEGER NOT NULL,
	step_us DOUBLE NOT NULL,
	busy_us DOUBLE NOT NULL,
	requests BIGINT,
	tokens BIGINT,
	start_us DOUBLE, between_us DOUBLE, is_outlier BOOLEAN DEFAULT 0 NOT NULL, stall_us DOUBLE DEFAULT '0' NOT NULL,
	CONSTRAINT pk_timeline_step PRIMARY KEY (run_id, line, number),
	CONSTRAINT fk_timeline_step_run_id FOREIGN KEY(run_id, line) REFERENCES timeline (run_id, position) ON DELETE CASCADE
);
CREATE TABLE timeline_wait (
	run_id INTEGER NOT NULL,
	line INTEGER NOT NULL,
	position INTEGER NOT NULL,
	cause TEXT NOT NULL,
	site TEXT NOT NULL,
	site_kind TEXT NOT NULL,
	total_us DOUBLE NOT NULL,
	gap_us DOUBLE, in_outlier BOOLEAN DEFAULT 0 NOT NULL, kept_us DOUBLE,
	CONSTRAINT pk_timeline_wait PRIMARY KEY (run_id, line, position),
	CONSTRAINT fk_timeline_wait_run_id FOREIGN KEY(run_id, line) REFERENCES timeline (run_id, position) ON DELETE CASCADE
);
CREATE TABLE timeline_sample (
	run_id INTEGER NOT NULL,
	line INTEGER NOT NULL,
	data BLOB NOT NULL,
	CONSTRAINT pk_timeline_sample PRIMARY KEY (run_id, line),
	CONSTRAINT fk_timeline_sample_run_id FOREIGN KEY(run_id, line) REFERENCES timeline (run_id, position) ON DELETE CASCADE
);
CREATE TABLE "lane" (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	process INTEGER NOT NULL,
	device INTEGER NOT NULL,
	collectives INTEGER NOT NULL,
	rank INTEGER,
	world_size INTEGER,
	host TEXT,
	log BLOB NOT NULL,
	CONSTRAINT pk_member PRIMARY KEY (run_id, position),
	CONSTRAINT fk_member_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE job (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	name TEXT NOT NULL,
	asked_name TEXT,
	world_size INTEGER,
	CONSTRAINT uq_job_name UNIQUE (name)
);
CREATE TABLE job_run (
	run_id INTEGER NOT NULL,
	job_id INTEGER NOT NULL,
	CONSTRAINT pk_job_run PRIMARY KEY (run_id),
	CONSTRAINT fk_job_run_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE,
	CONSTRAINT fk_job_run_job_id FOREIGN KEY(job_id) REFERENCES job (id) ON DELETE CASCADE
);
CREATE TABLE job_note (
	job_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	note TEXT NOT NULL,
	CONSTRAINT pk_job_note PRIMARY KEY (job_id, position),
	CONSTRAINT fk_job_note_job_id FOREIGN KEY(job_id) REFERENCES job (id) ON DELETE CASCADE
);
CREATE TABLE job_rank (
	run_id INTEGER NOT NULL,
	line INTEGER NOT NULL,
	job_id INTEGER NOT NULL,
	rank INTEGER NOT NULL,
	last_arrivals INTEGER NOT NULL,
	matched INTEGER NOT NULL,
	compute_us DOUBLE NOT NULL,
	exposed_comm_us DOUBLE NOT NULL,
	unmatched_us DOUBLE NOT NULL,
	wait_us DOUBLE,
	total_wait_us DOUBLE,
	host TEXT,
	sets_pace BOOLEAN NOT NULL,
	is_straggler BOOLEAN NOT NULL,
	CONSTRAINT pk_job_rank PRIMARY KEY (run_id, line),
	CONSTRAINT fk_job_rank_run_id FOREIGN KEY(run_id, line) REFERENCES timeline (run_id, position) ON DELETE CASCADE,
	CONSTRAINT fk_job_rank_job_id FOREIGN KEY(job_id) REFERENCES job (id) ON DELETE CASCADE
);
CREATE TABLE job_collective (
	job_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	kind TEXT NOT NULL,
	ceiling TEXT NOT NULL,
	bytes BIGINT,
	group_size INTEGER,
	machines INTEGER,
	calls BIGINT NOT NULL,
	time_us DOUBLE NOT NULL,
	total_us DOUBLE NOT NULL,
	wait_us DOUBLE,
	algbw_gbs DOUBLE,
	busbw_gbs DOUBLE,
	floor_us DOUBLE,
	sol_pct DOUBLE,
	includes_waiting BOOLEAN NOT NULL,
	CONSTRAINT pk_job_collective PRIMARY KEY (job_id, position),
	CONSTRAINT fk_job_collective_job_id FOREIGN KEY(job_id) REFERENCES job (id) ON DELETE CASCADE
);
CREATE TABLE "measurement_floor" (
	measurement_id INTEGER NOT NULL,
	hardware TEXT,
	memory_floor_us DOUBLE,
	compute_floor_us DOUBLE,
	latency_floor_us DOUBLE,
	floor_us DOUBLE,
	sol_pct DOUBLE,
	recoverable_us DOUBLE,
	recoverable_pct DOUBLE,
	recoverable_step_us DOUBLE,
	roof TEXT,
	bound TEXT,
	floor_note TEXT,
	flags TEXT NOT NULL,
	recoverable_total_us DOUBLE, expected_memory_us DOUBLE, expected_compute_us DOUBLE, expected_us DOUBLE, expected_note TEXT,
	CONSTRAINT pk_measurement_floor PRIMARY KEY (measurement_id),
	CONSTRAINT ck_measurement_floor_reason CHECK (floor_us IS NOT NULL OR floor_note IS NOT NULL),
	CONSTRAINT ck_measurement_floor_times CHECK (floor_us >= 0 AND recoverable_us >= 0),
	CONSTRAINT fk_measurement_floor_measurement_id FOREIGN KEY(measurement_id) REFERENCES measurement (id) ON DELETE CASCADE,
	CONSTRAINT ck_measurement_floor_bound CHECK (roof IN ('memory', 'compute', 'link') AND bound IN ('memory', 'compute', 'link', 'latency'))
);
CREATE TABLE run_setting (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	section TEXT NOT NULL,
	"key" TEXT NOT NULL,
	value TEXT NOT NULL,
	CONSTRAINT pk_run_setting PRIMARY KEY (run_id, position),
	CONSTRAINT fk_run_setting_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE run_problem (
	run_id INTEGER NOT NULL,
	position INTEGER NOT NULL,
	suite TEXT NOT NULL,
	test TEXT NOT NULL,
	workload TEXT NOT NULL,
	dtype TEXT NOT NULL,
	outcome TEXT NOT NULL,
	message TEXT NOT NULL,
	op TEXT,
	CONSTRAINT pk_run_problem PRIMARY KEY (run_id, position),
	CONSTRAINT fk_run_problem_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE TABLE measurement_text (
	run_id INTEGER NOT NULL,
	block INTEGER NOT NULL,
	data BLOB NOT NULL,
	CONSTRAINT pk_measurement_text PRIMARY KEY (run_id, block),
	CONSTRAINT fk_measurement_text_run_id FOREIGN KEY(run_id) REFERENCES run (id) ON DELETE CASCADE
);
CREATE UNIQUE INDEX ix_run_current ON run (name) WHERE is_current;
CREATE INDEX ix_run_source_sha256 ON run (source_sha256);
CREATE INDEX ix_measurement_label ON measurement (label);
CREATE INDEX ix_measurement_run_id_contest ON measurement (run_id, contest);
CREATE INDEX ix_measurement_run_id_gpu_model ON measurement (run_id, gpu, model);
CREATE INDEX ix_plan_entry_short_name ON plan_entry (short_name);
CREATE INDEX ix_job_run_job_id ON job_run (job_id);
CREATE INDEX ix_job_rank_job_id ON job_rank (job_id);
CREATE VIEW measurement_kernels AS
        SELECT k.measurement_id AS id, k.name, k.short_name, k.launches, k.total_us
        FROM measurement_kernel k JOIN measurement m ON m.id = k.measurement_id JOIN run r ON r.id = m.run_id
        WHERE r.is_current;
CREATE VIEW record_keys AS
        SELECT k.measurement_id AS id, k.key, k.value, k.number
        FROM measurement_key k JOIN measurement m ON m.id = k.measurement_id JOIN run r ON r.id = m.run_id
        WHERE r.is_current;
CREATE VIEW experiment_cells AS
        SELECT r.name AS experiment, c.screen, c.arm, c.params, c.median_us, c.geomean_change_pct, c.repeats_faster,
            c.repeats, c.agrees, c.reference, c.note
        FROM experiment_cell c JOIN experiment e ON e.id = c.experiment_id JOIN run r ON r.id = e.run_id
        WHERE r.is_current;
CREATE VIEW collectives AS
        SELECT j.name AS job, c.kind, c.bytes, c.group_size, c.calls, c.time_us, c.wait_us, c.algbw_gbs, c.busbw_gbs,
            c.floor_us, c.sol_pct, c.ceiling, c.machines, c.includes_waiting, c.total_us
        FROM job_collective c JOIN job j ON j.id = c.job_id;
CREATE VIEW jobs AS
        SELECT j.name AS job, (SELECT count(DISTINCT rank) FROM job_rank WHERE job_id = j.id) AS ranks, j.world_size,
            (SELECT count(*) FROM job_run WHERE job_id = j.id) AS runs,
            (SELECT max(run_id) FROM job_run WHERE job_id = j.id) AS last_run_id, j.id AS job_id
        FROM job j;
CREATE VIEW ceilings AS
        SELECT p.name AS hardware, c.name AS ceiling, c.value,
            CASE WHEN c.name IN ('bandwidth', 'host_link', 'gpu_link') THEN 'GB/s' WHEN c.name = 'latency' THEN 'us'
                ELSE 'TFLOP/s' END AS unit,
            c.origin, c.datasheet, c.note
        FROM profile_ceiling c JOIN profile p ON p.id = c.profile_id;
CREATE VIEW plan_matches AS
        SELECT p.id AS plan_id, e.position AS entry, u.measurement_id AS id, u.position AS kernel
        FROM measurement_kernel u
        JOIN plan_entry e ON e.short_name = u.short_name
        JOIN "plan" p ON p.id = e.plan_id + 0 AND (NOT p.full_names OR e.name = u.name);
CREATE VIEW implementations AS
        SELECT r.name AS run, m.label AS op, COALESCE(m.workload, m.shape) AS workload, m.dtype, m.impl AS subject,
            m.time_us, o.impl AS best_other, o.time_us AS best_other_us,
            CASE WHEN m.correct IS NOT FALSE THEN o.time_us / m.time_us END AS ratio,
            m.flops / m.time_us / 1000000 AS tflops, f.sol_pct, f.bound, m.id, f.hardware, m.shape, f.flags, m.correct
        FROM run r
        JOIN measurement m ON m.run_id = r.id AND m.impl = r.subject
        JOIN measurement_floor f ON f.measurement_id = m.id
        LEFT JOIN measurement o ON o.id = (
            SELECT id FROM measurement
            WHERE run_id = m.run_id AND contest = m.contest AND impl <> m.impl AND comparable AND correct IS NOT FALSE
            ORDER BY time_us, impl LIMIT 1)
        WHERE r.is_current;
CREATE VIEW plan_sections AS
        SELECT p.name AS plan,
            CASE WHEN NOT EXISTS (SELECT 1 FROM measurement_kernel WHERE measurement_id = k.id) THEN
                CASE WHEN EXISTS (SELECT 1 FROM plan_entry e WHERE e.plan_id = p.id AND e.is_label AND e.name = k.label)
                THEN 'plan' ELSE 'outside' END
            WHEN NOT EXISTS (
                SELECT 1 FROM measurement_kernel u WHERE u.measurement_id = k.id AND NOT EXISTS (
                    SELECT 1 FROM plan_matches x WHERE x.id = k.id AND x.kernel = u.position AND x.plan_id = p.id))
            THEN 'plan' ELSE 'outside' END AS section, k.id, k.run_id
        FROM "plan" p JOIN all_kernels k
            ON (p.hardware IS NULL OR p.hardware = k.hardware) AND (p.model IS NULL OR p.model = k.model);
CREATE VIEW steps AS
        SELECT t.run, t.process, t.device, t.regime, s.number, s.step_us, s.busy_us, s.requests, s.tokens,
            s.start_us, s.between_us, s.is_outlier, s.stall_us
        FROM timeline_step s JOIN all_regimes t ON t.run_id = s.run_id AND t.line = s.line
        WHERE t.is_current;
CREATE VIEW all_kernels AS
        SELECT m.id, r.name AS run, f.hardware, m.model, m.process, m.device, m.regime, m.phase, m.label, m.shape,
            m.impl, m.calls, m.launches, m.time_us, m.p10_us, m.p90_us, m.own_us, m.total_own_us,
            100 * m.total_own_us / NULLIF(m.regime_own_us, 0) AS share_pct, m.traced_share_pct, m.bytes, m.flops,
            f.memory_floor_us, f.compute_floor_us, f.latency_floor_us, f.floor_us, f.sol_pct, f.roof, f.bound,
            f.recoverable_us, f.recoverable_pct, f.recoverable_step_us, f.flags, r.source_file, r.source_sha256,
            m.line_start, m.line_end, m.record_hash, m.run_id, m.kind, m.timing, m.op, m.peak_class, m.workload,
            m.dtype, f.floor_note, m.steps, m.total_own_us / m.steps AS own_step_us, m.comm_us, m.idle_before_us,
            COALESCE(m.expected_bytes, m.bytes) / m.time_us / 1000 AS rate_gbs, COALESCE(m.expected_flops, m.flops) / m.time_us / 1000000 AS tflops, m.counted_bytes,
            m.counted_flops, CAST(m.counted_bytes AS DOUBLE PRECISION) / NULLIF(COALESCE(m.expected_bytes, m.bytes), 0) AS traffic_ratio,
            m.source_rows, r.is_current, r.commit_sha, m.total_us, f.recoverable_total_us, m.leftover,
            CASE WHEN m.timing = 'benchmark' THEN 1 ELSE COALESCE(m.calls, 1) END AS weight,
            CASE WHEN m.leftover THEN 0 ELSE COALESCE(m.total_own_us, m.time_us * CASE WHEN m.timing = 'benchmark' THEN 1 ELSE COALESCE(m.calls, 1) END) END AS weight_us,
            m.trimmed_us, m.correct, m.max_error, m.blocks, m.waves, m.occupancy_pct, m.occupancy_limit, m.threads,
            m.registers, m.smem_bytes, m.sms, m.counters, f.expected_us,
            100 * f.expected_us / (m.time_us + COALESCE(m.uncounted_us, 0)) AS expected_pct, m.expected_bytes,
            m.expected_flops, f.expected_note
        FROM measurement m
        JOIN run r ON r.id = m.run_id
        JOIN measurement_floor f ON f.measurement_id = m.id;
CREATE VIEW kernels AS SELECT id, run, hardware, model, process, device, regime, phase, label, shape, impl, calls, launches,
    time_us, p10_us, p90_us, own_us, total_own_us, share_pct, traced_share_pct, bytes, flops, memory_floor_us,
    compute_floor_us, latency_floor_us, floor_us, sol_pct, roof, bound, recoverable_us, recoverable_pct,
    recoverable_step_us, flags, source_file, source_sha256, line_start, line_end, record_hash,
    run_id, kind, timing, op, peak_class, workload, dtype, floor_note, steps, own_step_us, comm_us, idle_before_us,
    rate_gbs, tflops, counted_bytes, counted_flops, traffic_ratio, source_rows,
    total_us, recoverable_total_us, leftover, weight, weight_us, trimmed_us,
    correct, max_error, blocks, waves, occupancy_pct, occupancy_limit, threads, registers, smem_bytes, sms, counters,
    expected_us, expected_pct, expected_bytes, expected_flops, expected_note FROM all_kernels WHERE is_current;
CREATE VIEW plan_kernels AS SELECT s.plan, s.section, k.* FROM plan_sections s JOIN kernels k ON k.id = s.id;
CREATE VIEW all_regimes AS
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
        LEFT JOIN job j ON j.id = x.job_id;
CREATE VIEW regimes AS
        SELECT run, process, device, regime, steps, step_us, busy_us, idle_pct, other_us, host_wait_us,
            untraced_step_us, p50_us, p99_us, requests, tokens_per_s, inferred, between_us, stack, counted_bytes,
            clock_mhz, model_bytes, model_floor_us, model_roof, model_tokens_per_s, peak_memory_bytes,
            steady_steps, step_with_outliers_us, ignored_idle, model_expected_bytes, model_expected_us
        FROM all_regimes WHERE is_current AND steps IS NOT NULL;
CREATE VIEW waits AS
        SELECT t.run, t.process, t.device, t.regime, w.cause, w.site,
            CASE WHEN w.in_outlier THEN w.total_us / t.steps ELSE w.kept_us / t.steady_steps END AS wait_us,
            w.site_kind, w.gap_us, w.in_outlier
        FROM timeline_wait w JOIN all_regimes t ON t.run_id = w.run_id AND t.line = w.line
        WHERE t.is_current AND t.steps IS NOT NULL;
CREATE VIEW ranks AS
        SELECT t.job, k.rank, t.run, t.regime, t.step_with_outliers_us AS step_us, k.compute_us, k.exposed_comm_us,
            k.wait_us, l.host_us / COALESCE(l.steps, 1) AS host_wait_us, k.last_arrivals,
            t.step_with_outliers_us - l.busy_us / COALESCE(l.steps, 1) - COALESCE(l.host_us / COALESCE(l.steps, 1), 0)
                AS other_idle_us,
            k.total_wait_us, k.unmatched_us, k.matched, k.is_straggler, k.sets_pace, t.steps, k.host, t.process,
            t.device, t.run_id, t.line, t.step_us AS steady_step_us
        FROM job_rank k JOIN all_regimes t ON t.run_id = k.run_id AND t.line = k.line
        JOIN timeline l ON l.run_id = k.run_id AND l.position = k.line;
CREATE VIEW findings AS
        SELECT r.name AS run, f.process, f.device, f.regime, f.place AS position, f.kind, f.title, f.change, f.evidence,
            f.site, f.gain_us, f.gain_low_us, f.gain_high_us, f.caveat, f.gain_pct, f.run_id, f.remedy, f.target,
            f.gain_left_us, m.id AS measurement_id, f.best_order, f.best_step_us, f.pointless_after, f.action,
            f.hidden_gain_us
        FROM finding f JOIN run r ON r.id = f.run_id
        LEFT JOIN measurement m ON m.run_id = f.run_id AND m.position = f.measurement
        WHERE r.is_current;
CREATE VIEW runs AS
        SELECT r.name AS run, r.is_current, r.commit_sha,
            (SELECT group_concat(tag, ',') FROM (SELECT tag FROM run_tag WHERE run_id = r.id ORDER BY tag) t) AS tags,
            r.format, r.ingested_at, r.source_file, r.source_sha256, r.id AS run_id,
            (SELECT count(*) FROM measurement WHERE run_id = r.id) AS measurements,
            (SELECT count(*) FROM run_warning WHERE run_id = r.id) AS warnings, r.read_by,
            (SELECT j.name FROM job_run x JOIN job j ON j.id = x.job_id WHERE x.run_id = r.id) AS job,
            r.series, r.measured_at
        FROM run r;
CREATE VIEW run_environment AS
        SELECT r.name AS run, s.section, s.key, s.value, s.run_id
        FROM run_setting s JOIN run r ON r.id = s.run_id
        WHERE r.is_current;
CREATE VIEW test_problems AS
        SELECT r.name AS run, p.suite, p.test, p.op, p.workload, p.dtype, p.outcome, p.message, p.run_id
        FROM run_problem p JOIN run r ON r.id = p.run_id
        WHERE r.is_current;
INSERT INTO alembic_version VALUES ('kperf_0004');
