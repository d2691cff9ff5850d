"""Summarizes a stored run or job, for ingest to report."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, func, select, text

from kperf import version
from kperf.db import loading, runs, schema
from kperf.db.runs import Stored
from kperf.queries import advised
from kperf.records import TRACE_FORMATS
from kperf.records.runs import Finding, GainBasis
from kperf.records.steps import HARNESS

_ROWS = """SELECT regime, hardware, leftover, CASE WHEN floor_us IS NULL THEN floor_note END AS reason,
        sum(CASE WHEN floor_us IS NOT NULL AND bound IS NULL THEN weight_us ELSE 0 END) AS partial_us,
        count(*) AS measurements, sum(launches + 0.0) AS launches, sum(weight_us) AS weight_us
    FROM all_kernels WHERE run_id = :run GROUP BY 1, 2, 3, 4"""
_STEPS = "SELECT * FROM all_regimes WHERE run_id = :run AND steps > 0 AND step_us > 0"
_BENCHMARKS = "SELECT count(*) FROM timeline WHERE run_id = :run AND ignored_idle = :harness"
_RANKS = "SELECT * FROM ranks WHERE job = :job ORDER BY step_us * coalesce(steps, 1) DESC"


@dataclass
class Summary:
    run: str
    outcome: str
    format: str
    run_id: int
    commit_sha: str | None
    changes: list[str] = field(default_factory=list)  # how its options differ from those of the previous ingest
    measurements: int = 0
    launches: int = 0
    hardware: list[str] = field(default_factory=list)
    regimes: list[str] = field(default_factory=list)
    steps: list[Row[Any]] = field(default_factory=list)  # of `all_regimes`: each regime's slowest rank, longest first
    leftovers: int = 0  # launches from before the capture began
    outside_us: float = 0  # GPU time outside a trace's regimes, which is mostly start-up
    judged_us: float = 0  # all other GPU time; the shares below are of this
    floor_pct: float | None = None  # the share of GPU time that has a floor
    partial_pct: float = 0  # the share of GPU time that has only a memory floor
    gaps: dict[str, float] = field(default_factory=dict)  # the share of GPU time that has no floor, by reason
    subject: str | None = None
    series: str | None = None  # this and the next two are set only for a run that has a meta.json
    measured_at: datetime | None = None
    versions: int = 0  # the entries of its environment and packages
    tested: dict[bool | None, int] = field(default_factory=dict)  # with test results: the subject's rows by `correct`
    cells: dict[bool | None, int] = field(default_factory=dict)  # an experiment's cell counts, by their `agrees`
    warnings: list[str] = field(default_factory=list)  # from the reader
    derived_warnings: list[str] = field(default_factory=list)  # from the analysis
    finding: Finding | None = None  # the top finding of the longest regime
    gain_basis: GainBasis = GainBasis.GPU_TIME

    def next_command(self) -> list[str]:
        if not self.measurements and self.format == "junit":
            return ["kperf", "sql", "SELECT * FROM test_problems"]
        if not self.measurements:
            return ["kperf", "experiment", "show", self.run]
        if self.format == "nccl-tests":
            return ["kperf", "table", "--run", self.run]
        return ["kperf", "impls" if self.subject else "top", "--run", self.run]


@dataclass
class JobSummary:
    name: str
    asked_name: str | None
    ranks: int
    stragglers: list[int]
    notes: list[str]
    pace: Summary | None  # of the run that sets the pace

    def next_command(self) -> list[str]:
        return ["kperf", "ranks", "--job", self.name]


def summarize_job(connection: Connection, job_id: int) -> JobSummary:
    job = connection.execute(select(schema.job).where(schema.job.c.id == job_id)).one()
    note = schema.job_note.c
    ranks = connection.execute(text(_RANKS), {"job": job.name}).all()
    pace = next((row for row in ranks if row.sets_pace), None)
    return JobSummary(
        name=job.name,
        asked_name=job.asked_name,
        ranks=len({row.rank for row in ranks}),
        stragglers=[row.rank for row in ranks if row.is_straggler and pace and row.regime == pace.regime],
        notes=list(connection.scalars(select(note.note).where(note.job_id == job_id).order_by(note.position))),
        pace=summarize(connection, Stored(pace.run_id, pace.run, "unchanged")) if pace else None,
    )


def _first_finding(connection: Connection, run_id: int, timeline: Row[Any] | None) -> Finding | None:
    """Returns the top finding of the timeline, or the largest of the run's top findings if there is no timeline."""
    advised_by = connection.scalar(select(schema.run.c.advised_by).where(schema.run.c.id == run_id))
    is_stale = version.is_older_advice(advised_by)
    findings = advised.run(connection, run_id).findings if is_stale else loading.findings(connection, run_id)
    firsts = [finding for finding in findings if finding.position == 1]
    if timeline:
        place = (timeline.process, timeline.device, timeline.regime)
        firsts = [finding for finding in firsts if finding.place == place]
    return max(firsts, key=lambda finding: finding.gain_us, default=None)


def _add_night(connection: Connection, summary: Summary) -> None:
    """Adds what the run's meta.json and test results gave it."""
    roles = {companion.role for companion in runs.companions(connection, summary.run_id)}
    if "meta" in roles:
        run = connection.execute(select(schema.run).where(schema.run.c.id == summary.run_id)).one()
        setting = schema.run_setting.c
        versions = select(func.count()).where(setting.run_id == run.id, setting.section != "other")
        summary.series = run.series
        summary.measured_at = run.measured_at
        summary.versions = connection.scalars(versions).one()
    if "test_results" in roles:
        row = schema.measurement.c
        verdicts = select(row.correct).where(row.run_id == summary.run_id, row.impl == summary.subject)
        summary.tested = Counter(connection.scalars(verdicts)) if summary.subject else {}


def summarize(connection: Connection, stored: Stored) -> Summary:
    run = schema.run.c
    warning = schema.run_warning.c
    format, subject, commit = connection.execute(
        select(run.format, run.subject, run.commit_sha).where(run.id == stored.id)
    ).one()
    summary = Summary(stored.name, stored.outcome, format, stored.id, commit, subject=subject)
    _add_night(connection, summary)
    warnings = select(warning.warning).where(warning.run_id == stored.id).order_by(warning.position)
    summary.warnings = list(connection.scalars(warnings.where(~warning.is_derived)))
    summary.derived_warnings = list(connection.scalars(warnings.where(warning.is_derived)))
    rows = connection.execute(text(_ROWS), {"run": stored.id}).all()
    summary.measurements = sum(row.measurements for row in rows)
    summary.launches = sum(int(row.launches or 0) for row in rows)
    summary.hardware = sorted({row.hardware for row in rows if row.hardware})
    summary.regimes = sorted({row.regime for row in rows if row.regime})
    summary.leftovers = sum(int(row.launches or 0) for row in rows if row.leftover)
    timelines = connection.execute(text(_STEPS), {"run": stored.id})
    slowest_last = sorted(timelines, key=lambda timeline: (bool(timeline.sets_pace), timeline.step_us))
    slowest_by_regime = {timeline.regime: timeline for timeline in slowest_last}
    summary.steps = sorted(slowest_by_regime.values(), key=lambda timeline: -timeline.wall_us)

    summary.finding = _first_finding(connection, stored.id, summary.steps[0] if summary.steps else None)

    rows = [row for row in rows if not row.leftover]
    outside = None  # the name of the regime that is not judged
    if summary.steps:
        summary.gain_basis = GainBasis.STEP
        outside = "" if format in TRACE_FORMATS else None
    elif connection.scalar(text(_BENCHMARKS), {"run": stored.id, "harness": HARNESS}):
        summary.gain_basis = GainBasis.OWN_CALLS
        summary.regimes = []
        outside = HARNESS
    summary.outside_us = sum(row.weight_us for row in rows if row.regime == outside)
    rows = [row for row in rows if row.regime != outside]
    by_reason: dict[str | None, float] = defaultdict(float)
    for row in rows:
        by_reason[row.reason] += row.weight_us
    if total := sum(by_reason.values()):
        summary.judged_us = total
        summary.floor_pct = 100 * by_reason[None] / total
        summary.partial_pct = 100 * sum(row.partial_us for row in rows) / total
        ranked = sorted(by_reason.items(), key=lambda item: -item[1])
        summary.gaps = {reason: 100 * time_us / total for reason, time_us in ranked if reason}

    experiment_id = select(schema.experiment.c.id).where(schema.experiment.c.run_id == stored.id).scalar_subquery()
    cell = schema.experiment_cell.c
    for agrees in connection.scalars(select(cell.agrees).where(cell.experiment_id == experiment_id)):
        summary.cells[agrees] = summary.cells.get(agrees, 0) + 1
    return summary
