"""Loads stored runs with up-to-date findings. Ingest uses this module, so it must not import pandas."""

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
    """Returns a whole run. If an older version of kperf produced its findings, they are recomputed from stored data."""
    stored = loading.run(connection, run_id)
    lacks_samples = stored.format in TRACE_FORMATS and not any(timeline.samples for timeline in stored.timelines)
    if not stored.has_stale_advice or (stored.is_outdated and lacks_samples):
        return stored
    catalog = profiles.catalog(connection)
    if stored.sets_pace and (advised_run := _job_of(connection, stored).advised(catalog)):
        return replace(advised_run, job=stored.job)
    return findings.with_findings(stored, catalog)


def advisor_of(connection: Connection, regime: Regime) -> Advisor | None:
    """Returns the regime's advisor, or None if it has no step to replay. A job's ranks are replayed together."""
    job_replay = None
    if regime.rank and len({rank.rank for rank in regime.run.ranks}) > 1:
        job_replay = _job_of(connection, regime.run).replay(regime.rank)
    return findings.advisor_of(regime, profiles.catalog(connection), job_replay)


def _job_of(connection: Connection, member: Run) -> Job:
    run_ids = {rank.run_id for rank in member.ranks}
    return Job(loading.outlines(connection, run_ids), partial(loading.run, connection))
