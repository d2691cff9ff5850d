"""Benchmarks a file in fresh processes, and stores each one's results as a run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kperf import vcs
from kperf.db.store import Store
from kperf.queries import implementations
from kperf.redaction import redact
from kperf.runner import run_names
from kperf.runner.bench import bench_sweeps
from kperf.runner.bench.bench_sweeps import BenchOptions, Sweep
from kperf.workflows import folders, ingest
from kperf.workflows.summary import Summary


class BenchResult(NamedTuple):
    workloads: pd.DataFrame  # rows of the view `implementations`
    problems: list[str]  # wrong results and failures
    warnings: list[str]
    is_checked: bool  # every result was compared with a reference


def bench(
    store: Store,
    options: BenchOptions,
    request: ingest.Request,
    *,
    repeat: int = 1,
    traces_dir: Path | None = None,
    on_progress: Callable[[str, Sweep], None] = lambda run, sweep: None,
    on_stored: Callable[[Sweep, list[Summary]], None] = lambda sweep, runs: None,
) -> BenchResult:
    """Runs the benchmarks. After an interrupt, the finished workloads are still stored."""
    catalog = bench_sweeps.check(options)
    ingest.prepare(store, request)  # so that a mistake is reported before a long sweep
    request = replace(request, commit=request.commit or vcs.head())
    name = _run_name(options, request.run)
    runs = run_names.repeated(name, repeat)
    folder = folders.new_folder(store, name, traces_dir)
    sweeps = [Sweep(options, catalog=catalog) for _ in runs]
    run_ids = []
    for run, sweep in zip(runs, sweeps, strict=True):
        stem = folder / folders.file_name(run)
        try:
            bench_sweeps.run(sweep, stem.with_name(f"{stem.name}.log"), partial(on_progress, run))
        finally:
            stored = _store(store, sweep, stem, run, request)
            run_ids += [summary.run_id for summary in stored]
            on_stored(sweep, stored)
    with store.reading() as connection:
        workloads = implementations.of_runs(connection, run_ids)
    return BenchResult(
        workloads,
        problems=[problem for sweep in sweeps for problem in sweep.problems()],
        warnings=[warning for sweep in sweeps for warning in sweep.warnings()],
        is_checked=not any(row["unchecked"] for sweep in sweeps for row in sweep.rows),
    )


def write_results(options: BenchOptions, run: str | None, folder: Path) -> Sweep:
    """Runs the benchmarks once, and only writes their result files."""
    sweep = Sweep(options, catalog=bench_sweeps.check(options))
    bench_sweeps.run(sweep, folder / "bench.log", lambda sweep: None)
    bench_sweeps.write(sweep, folder / folders.file_name(_run_name(options, run)))
    return sweep


def _run_name(options: BenchOptions, given: str | None) -> str:
    return redact(given or Path(options.file).stem)


def _store(store: Store, sweep: Sweep, stem: Path, run: str, request: ingest.Request) -> list[Summary]:
    """Stores one run for each subject that the file benchmarks."""
    paths = bench_sweeps.write(sweep, stem)
    return [
        ingest.one(store, path, replace(request, run=run if len(paths) == 1 else f"{run}.{subject}"))
        for subject, path in paths.items()
    ]
