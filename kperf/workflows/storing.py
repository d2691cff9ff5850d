"""Analyses a reading with the database's hardware profiles, and stores the result."""

from collections.abc import Iterable
from dataclasses import replace

from sqlalchemy import Connection

from kperf.analysis import findings
from kperf.analysis.runs import analyse, experiment_warnings, floor_warnings, with_floors
from kperf.db import checksums, contents, floors, loading, plans, profiles, runs
from kperf.db.job_tables import of_runs
from kperf.errors import KperfError
from kperf.records import Reading, ReadOptions
from kperf.records.runs import Run
from kperf.roofline import hardware
from kperf.roofline.hardware import Catalog, Profile
from kperf.stats.paired import recompute
from kperf.workflows import job_updates


def store(
    connection: Connection, source: runs.Source, reading: Reading | None, options: ReadOptions | None = None
) -> runs.Stored | None:
    """Stores the reading as a run. With no reading, it only returns the matching stored run, or None."""
    stored = runs.store(connection, source, reading)
    if reading and stored and stored.outcome != "unchanged":
        fill(connection, Run(stored.id, stored.name, reading.format, source.path), reading, options or ReadOptions())
    return stored


def fill(connection: Connection, run: Run, reading: Reading, options: ReadOptions) -> None:
    """Analyses a reading, and writes it into an empty run."""
    _replace_reported_profiles(connection)
    run, reading, contexts, reported_profiles = analyse(reading, options, run, profiles.stored(connection))
    if reported_profiles:
        change_profiles(connection, reported_profiles)
    _store_used_profiles(connection, {row.gpu for row in run.rows})
    checks = [recompute(cell)._asdict() for cell in reading.experiment.cells] if reading.experiment else []

    contents.write(connection, run, reading, contexts)
    contents.replace_findings(connection, run)
    contents.replace_derived_warnings(connection, run.id, floor_warnings(run) + experiment_warnings(reading, checks))
    if reading.experiment:
        contents.write_experiment(connection, run.id, reading.experiment, checks)
    checksums.store(connection, run.id)
    plans.store_of_run(connection, run.name, reading.plan)


def _replace_reported_profiles(connection: Connection) -> None:
    """Replaces each profile that was built from a file's device properties, if kperf now bundles one for that GPU."""
    bundled = hardware.bundled()
    reported = (profile.name for profile in profiles.stored(connection) if profile.source == "reported")
    if better := [bundled[name] for name in reported if name in bundled]:
        change_profiles(connection, better)


def _store_used_profiles(connection: Connection, gpus: Iterable[str | None]) -> None:
    """Stores each bundled profile on first use, so that every version of kperf shows the same floors."""
    stored = profiles.stored(connection)
    catalog = Catalog(stored)
    used = {profile.name: profile for gpu in gpus if gpu and (profile := catalog.find(gpu))}
    for profile in used.values():
        if profile not in stored:
            profiles.write(connection, profile)


def change_profiles(connection: Connection, add: Iterable[Profile] = (), remove: str | None = None) -> int:
    """Adds or removes profiles and recomputes what depends on them. Returns how many measurements got new floors."""
    before = profiles.catalog(connection)
    if remove is not None:
        if before.require(remove).source != "user":
            raise KperfError(f"only profiles from `kperf hardware add` can be removed, and {remove!r} is not one")
        profiles.remove(connection, before.require(remove).name)
    for profile in add:
        profiles.write(connection, profile)
    catalog = profiles.catalog(connection)
    changed = [gpu for gpu in floors.gpus(connection) if before.find(gpu) != catalog.find(gpu)]
    _store_used_profiles(connection, changed)
    affected = floors.runs_on(connection, changed)
    count = 0
    for run_id in affected:
        run = loading.run(connection, run_id)
        run = findings.with_findings(replace(run, rows=with_floors(run.rows, catalog)), catalog)
        floors.replace(connection, run)
        contents.replace_findings(connection, run)
        contents.replace_derived_warnings(connection, run_id, floor_warnings(run))
        count += sum(row.gpu in changed for row in run.rows)
    job_updates.update(connection, of_runs(connection, set(affected)))
    return count
