"""Stored runs with today's advice. It loads no pandas, since ingest needs it."""

from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from kperf.advice.advisor import Advisor
from kperf.analysis import findings
from kperf.analysis.job_analysis import Job
from kperf.db import loading, profiles
from kperf.records import TRACE_FORMATS
from kperf.records.runs import Regime, Run


def run(connection: Connection, run_id: int) -> Run:
    """Returns a whole run. If older rules or words made its findings, they are recomputed from what is stored."""
    stored = loading.run(connection, run_id)
    lacks_samples = stored.format in TRACE_FORMATS and not any(line.samples for line in stored.timelines)
    if not stored.has_stale_advice or (stored.is_outdated and lacks_samples):
        return stored
    catalog = profiles.catalog(connection)
    if stored.sets_pace and (pace := _job_of(connection, stored).advised(catalog)):
        return replace(pace, job=stored.job)
    return findings.with_findings(stored, catalog)


def advisor_of(connection: Connection, regime: Regime) -> Advisor | None:
    """Returns None where there is no step to replay. A rank of a job is replayed with the others."""
    is_in_a_job = regime.rank and len({rank.rank for rank in regime.run.ranks}) > 1
    job = _job_of(connection, regime.run).replay(regime.rank) if regime.rank and is_in_a_job else None
    return findings.advisor_of(regime, profiles.catalog(connection), job)


def _job_of(connection: Connection, member: Run) -> Job:
    return Job(loading.outlines(connection, {rank.run_id for rank in member.ranks}), partial(loading.run, connection))
