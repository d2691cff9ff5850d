"""Benchmarks a file or a problem in fresh processes, and stores each one's results as a run.

pandas and SQLAlchemy take a second to import, so they are imported while the first process starts.
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kperf.runner import run_names
from kperf.runner.bench import bench_sweeps, snapshots
from kperf.runner.bench.bench_sweeps import BenchOptions, Sweep
from kperf.workflows import folders

if TYPE_CHECKING:
    from kperf.compare.bench_result import BenchResult
    from kperf.db.store import Store
    from kperf.runner.bench.recording import Recording
    from kperf.workflows.ingest import Request
    from kperf.workflows.summary import Summary


def bench(
    open_database: "Callable[[], tuple[Store, Request]]",
    options: BenchOptions,
    *,
    repeat: int = 1,
    traces_dir: Path | None = None,
    on_progress: Callable[[str, Sweep], None] = lambda title, sweep: None,
    on_stored: "Callable[[list[Sweep], list[Summary]], None]" = lambda sweeps, runs: None,
) -> "BenchResult":
    """Runs the benchmarks. After an interrupt, the finished workloads are still stored."""
    catalog = bench_sweeps.check(options)
    sources = snapshots.take(catalog)
    titles = run_names.repeated(bench_sweeps.run_name(options, catalog, None), repeat)
    sweeps = [Sweep(options, catalog=catalog) for _ in titles]
    recording: Recording | None = None

    def prepare() -> None:
        nonlocal recording
        from kperf.runner.bench.recording import Recording

        recording = recording or Recording(*open_database(), sweeps, sources, traces_dir)

    with tempfile.TemporaryDirectory(prefix="kperf-") as log_folder:

        def run(title: str, sweep: Sweep) -> None:
            log = Path(log_folder, f"{folders.file_name(title)}.log")
            bench_sweeps.run(sweep, log, partial(on_progress, title), meanwhile=prepare)

        try:
            for title, sweep in zip(titles, sweeps, strict=True):
                run(title, sweep)
            prepare()
            assert recording
            recording.judge(run)
            if options.counters:
                from kperf.runner.bench import counters

                counters.add(sweeps[0], sources, recording.folder)
        finally:
            if recording:
                for log in Path(log_folder).iterdir():
                    shutil.move(log, recording.folder)
                recording.save()
            on_stored(sweeps, recording.runs if recording else [])
    return recording.result()


def write_results(options: BenchOptions, run: str | None, folder: Path) -> Sweep:
    """Runs the benchmarks once, and only writes their result files."""
    sweep = Sweep(options, catalog=bench_sweeps.check(options))
    bench_sweeps.run(sweep, folder / "bench.log", lambda sweep: None)
    bench_sweeps.write(sweep, folder / folders.file_name(bench_sweeps.run_name(options, sweep.catalog, run)))
    return sweep
