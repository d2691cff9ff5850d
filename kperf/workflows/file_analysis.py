"""Analyses files as ingest does, but stores nothing. It does not import the database libraries."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from kperf.analysis.assessment import REGIMES_SHOWN, Advice, assess, in_listing_order
from kperf.analysis.runs import analyse, floor_warnings
from kperf.errors import KperfError
from kperf.name_matching import choose
from kperf.records import ReadOptions, names
from kperf.records.runs import Regime, Run, leading
from kperf.roofline.hardware import Catalog, Profile
from kperf.workflows import inputs, nights, reading


def runs(
    paths: Iterable[Path], options: ReadOptions, profiles: Sequence[Profile], notify: Callable[[str], None]
) -> list[Run]:
    """Returns a run for each file, and raises at the first bad one. `notify` receives progress and warnings."""
    inputs.check_options(options)
    files = inputs.expand(paths)
    options = replace(
        options,
        shapes_from=tuple(inputs.expand(options.shapes_from)),
        counters_from=tuple(inputs.expand(options.counters_from)),
        hardware=options.hardware and Catalog(profiles).require(options.hardware).name,
    )
    for path in (*files, *options.shapes_from, *options.counters_from):
        inputs.check_file(path)
    by_id: dict[int, Run] = {}
    options_of = nights.paired(files, options)
    readings = reading.read_all(options_of, None)
    for number, path in enumerate(options_of, 1):
        notify(inputs.progress_line(path, number, len(options_of)))
        if isinstance(result := next(readings), KperfError):
            if not inputs.is_skipped(result, files[path]):
                raise result
            notify(f"Skipped {result}")
            continue
        name = _free_name(names.stem(path.name), {run.name for run in by_id.values()})
        analysis = analyse(result, options, Run(len(by_id) + 1, name, result.format, str(path.resolve())), profiles)
        profiles = [*profiles, *analysis.reported_profiles]
        by_id[analysis.run.id] = analysis.run
        for warning in (*analysis.reading.warnings, *floor_warnings(analysis.run)):
            notify(f"warning: {path.name}: {warning}")
    if not by_id:
        raise KperfError(inputs.NOTHING_READ)
    if any(run.communicates for run in by_id.values()):
        _form_jobs(by_id, Catalog(profiles))
    return list(by_id.values())


def _free_name(stem: str, taken: set[str]) -> str:
    numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in numbered if name not in taken)


def _form_jobs(by_id: dict[int, Run], catalog: Catalog) -> None:
    from kperf.analysis import findings, job_analysis
    from kperf.jobs import grouping

    for candidate in job_analysis.grouped(list(by_id.values())):
        members = [by_id[run_id] for run_id in candidate.run_ids]
        job = job_analysis.Job(members, by_id.__getitem__)
        name = grouping.name_for([run.name for run in members], [run.path for run in members])
        pace_run = job.advised(catalog)
        for member in members:
            run = pace_run if pace_run and pace_run.id == member.id else member
            run = replace(run, job=name, ranks=job.steps)
            is_waiting = run.id in findings.waiting_runs(job.steps)
            by_id[run.id] = findings.with_findings(run, catalog) if is_waiting else run


def advice(
    analysed: list[Run],
    run: str | None = None,
    job: str | None = None,
    regime: str | None = None,
    most_shown: int | None = REGIMES_SHOWN,
) -> Advice:
    """Returns the advice on the regimes that these names or globs select."""
    regimes = _selected_regimes(analysed, run, job, regime)
    shown = leading(regimes)
    findings = (selected.finding_columns(finding) for selected in regimes for finding in selected.findings)
    assessments = [assess(selected) for selected in shown[:most_shown]]
    return Advice(assessments, in_listing_order(findings), not_shown=len(shown) - len(assessments))


def _selected_regimes(runs: list[Run], run: str | None, job: str | None, regime: str | None) -> list[Regime]:
    """Returns the regimes that these names or globs select, last file first."""
    job_names = {candidate.job for candidate in runs if candidate.job}
    if run is not None:
        wanted = choose("run", run, {candidate.name for candidate in runs} | job_names)
        runs = [candidate for candidate in runs if candidate.name in wanted or candidate.job in wanted]
    if job is not None:
        wanted = choose("job", job, job_names)
        runs = [candidate for candidate in runs if candidate.job in wanted]
    regimes = [found for candidate in reversed(runs) for found in candidate.regimes]
    if regime is not None:
        wanted = choose("regime", regime, {candidate.name for candidate in regimes})
        regimes = [candidate for candidate in regimes if candidate.name in wanted]
    return _at_pace(regimes)


def _at_pace(regimes: list[Regime]) -> list[Regime]:
    """Returns the regimes with only the pace-setting rank of each job, where that rank is among them."""

    def rank_key(regime: Regime) -> tuple[object, ...]:
        return regime.run.id, regime.lane

    job_by_pace_setter = {
        rank_key(regime): regime.run.job for regime in regimes if regime.rank and regime.rank.sets_pace
    }
    jobs = set(job_by_pace_setter.values())
    return [regime for regime in regimes if regime.run.job not in jobs or rank_key(regime) in job_by_pace_setter]
