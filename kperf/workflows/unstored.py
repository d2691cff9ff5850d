"""Analyses files as an ingest does, and stores nothing. It loads none of the database's libraries."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from kperf.analysis.runs import analysed, contexts, floor_warnings
from kperf.errors import KperfError
from kperf.name_matching import choose
from kperf.records import ReadOptions, names
from kperf.records.runs import Regime, Run, leading
from kperf.roofline import identity
from kperf.roofline.hardware import Catalog, Profile
from kperf.roofline.occupancy import with_occupancy
from kperf.workflows import inputs, reading


def runs(
    paths: Iterable[Path], options: ReadOptions, profiles: Sequence[Profile], notify: Callable[[str], None]
) -> list[Run]:
    """Stops at a bad file. `notify` hears of progress and warnings."""
    inputs.check_options(options)
    catalog, files = Catalog(profiles), inputs.expand(paths)
    options = replace(options, shapes_from=tuple(inputs.expand(options.shapes_from)))
    options = replace(options, counters_from=tuple(inputs.expand(options.counters_from)))
    options = replace(options, hardware=options.hardware and catalog.require(options.hardware).name)
    for path in (*files, *options.shapes_from, *options.counters_from):
        inputs.check_file(path)
    found: dict[str, Run] = {}
    readings = reading.read_all(dict.fromkeys(files, options), None)
    for number, (path, is_named) in enumerate(files.items(), 1):
        notify(inputs.progress_line(path, number, len(files)))
        if isinstance(result := next(readings), KperfError):
            if not inputs.is_skipped(result, is_named):
                raise result
            notify(f"Skipped {result}")
            continue
        result = identity.identified(result, options, catalog)
        profiles = [*profiles, *identity.reported_profiles(result, catalog)]
        catalog, stem = Catalog(profiles), names.stem(path.name)
        name = next(name for n in count(1) if (name := f"{stem}-{n}" if n > 1 else stem) not in found)
        result = with_occupancy(result, catalog)
        run = Run(len(found) + 1, name, result.format, str(path.resolve()))
        found[name] = analysed(result, list(contexts(result)), run, catalog)
        for warning in (*result.warnings, *floor_warnings(found[name])):
            notify(f"warning: {path.name}: {warning}")
    if not found:
        raise KperfError(inputs.NOTHING_READ)
    by_id = {run.id: run for run in found.values()}
    return _in_jobs(by_id, catalog) if any(run.communicates for run in by_id.values()) else list(by_id.values())


def _in_jobs(runs: dict[int, Run], catalog: Catalog) -> list[Run]:
    from kperf.analysis import job_analysis
    from kperf.jobs import grouping

    for each in job_analysis.grouped(list(runs.values())):
        own = [runs[run_id] for run_id in each.run_ids]
        job, name = (
            job_analysis.Job(own, runs.__getitem__),
            grouping.name_for([r.name for r in own], [r.path for r in own]),
        )
        pace = job.advised(catalog)
        runs |= {run.id: replace(pace if pace and pace.id == run.id else run, job=name, ranks=job.steps) for run in own}
    return list(runs.values())


def chosen(runs: list[Run], run: str | None, job: str | None, regime: str | None) -> tuple[list[Regime], list[Regime]]:
    """The regimes that these names or globs select, and those of them to show. A job's pace stands for its ranks."""
    if run is not None:
        named = choose("run", run, {each.name for each in runs} | {each.job for each in runs if each.job})
        runs = [each for each in runs if each.name in named or each.job in named]
    if job is not None:
        runs = [each for each in runs if each.job in choose("job", job, {each.job for each in runs if each.job})]
    regimes = [each for own in reversed(runs) for each in own.regimes]
    if regime is not None:
        wanted = choose("regime", regime, {each.name for each in regimes})
        regimes = [each for each in regimes if each.name in wanted]
    paces = {(each.run.job, each.run.id, *each.place[:2]) for each in regimes if each.rank and each.rank.sets_pace}
    led = {job for job, *_ in paces}
    regimes = [
        each for each in regimes if each.run.job not in led or (each.run.job, each.run.id, *each.place[:2]) in paces
    ]
    return regimes, [each for own in reversed(runs) for each in leading([r for r in regimes if r.run is own])]
