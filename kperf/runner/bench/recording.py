"""Stores what the benchmark processes measured. Each solution of a problem is stored as an attempt, with its source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kperf import vcs
from kperf.compare import attempts, bench_result
from kperf.compare.attempts import Attempt
from kperf.compare.bench_result import BenchResult
from kperf.db.store import Store
from kperf.gpu.bench.problems import solutions
from kperf.gpu.bench.problems.catalog import REFERENCE, Catalog, Problem
from kperf.redaction import redact
from kperf.runner import run_names
from kperf.runner.bench import bench_sweeps, next_commands, verdicts
from kperf.runner.bench.bench_sweeps import BenchOptions, Record, Sweep
from kperf.runner.bench.snapshots import Snapshot
from kperf.workflows import folders, ingest
from kperf.workflows.summary import Summary


class Recording:
    def __init__(
        self,
        store: Store,
        request: ingest.Request,
        sweeps: Sequence[Sweep],
        snapshots: Mapping[str, Snapshot],
        traces_dir: Path | None,
    ) -> None:
        ingest.prepare(store, request)  # so that a mistake is reported before a long sweep
        self.store = store
        self.sweeps = sweeps
        self.options: BenchOptions = sweeps[0].plan
        self.catalog: Catalog = sweeps[0].catalog
        self.snapshots = snapshots
        # Attempts are not repeats of one commit, so they get a commit only if the user names one.
        self.request = request if snapshots else replace(request, commit=request.commit or vcs.head())
        self.name = bench_sweeps.run_name(self.options, self.catalog, request.run)
        self.folder = folders.new_folder(store, self.name, traces_dir)
        self.attempts: list[Attempt] = []
        self.challenges: list[verdicts.Challenge] = []
        self.runs: list[Summary] = []
        self.failures: list[Record] = []
        self._is_looked_at = False

    def _parts(self, problem: Problem) -> list[Sweep]:
        """Returns what each process measured of this problem."""
        return [sweep.part(problem.name) for sweep in self.sweeps if sweep.has_begun(problem.name)]

    def judge(self, run: Callable[[str, Sweep], None]) -> None:
        self._first_look()
        verdicts.confirm(self.challenges, self.options, len(self.sweeps), run)

    def _first_look(self) -> None:
        self._is_looked_at = True
        for problem in self.catalog.problems:
            if problem.solutions and (parts := self._parts(problem)):
                with self.store.reading() as connection:
                    earlier = attempts.stored(connection, redact(problem.name), self.store.located)
                last_number = max((attempt.number for attempt in earlier), default=0)
                new = [
                    self._attempt(problem, name, number, parts)
                    for number, name in enumerate(problem.solutions, last_number + 1)
                ]
                self.attempts += new
                self._rank(problem, new, earlier)

    def _attempt(self, problem: Problem, name: str, number: int, parts: Sequence[Sweep]) -> Attempt:
        snapshot = self.snapshots[problem.name]
        source = snapshot.sources[name]
        copy_folder = self.folder / f"{len(self.attempts)}-{folders.file_name(problem.name)}-attempt-{number}"
        solutions.write(source.on_disk, copy_folder)
        rows = [row for part in parts for row in part.rows]
        gpu_rows = [row for row in rows if "launches" in row]
        attempt = Attempt(
            label=problem.name,
            solution=name,
            sha256=source.sha256(),
            problem_sha256=snapshot.problem_sha256,
            number=number,
            copy=str(copy_folder / source.path.name),
            gpu=parts[0].machine["gpu"]["name"] if gpu_rows else None,
            regime=bench_sweeps.WARM if gpu_rows and self.options.warm else "",
            timings=attempts.timings_of(rows, name),
        )
        verdicts.set_outcome(attempt, parts)
        return attempt

    def _rank(self, problem: Problem, new: list[Attempt], earlier: list[Attempt]) -> None:
        """Only the fastest of the new attempts may challenge the best."""
        correct = [attempt for attempt in new if attempt.outcome == attempts.CORRECT]
        correct.sort(key=lambda attempt: (not attempt.beats_reference, attempt.geomean("time_us")))
        for place, attempt in enumerate(correct):
            best = attempts.best_for(attempt, [*earlier, *correct[:place]])
            if verdicts.first_look(attempt, best) and best and place == 0:
                self.challenges.append(verdicts.challenge(attempt, best, problem, Path(str(best.copy))))

    def save(self) -> None:
        """Stores every run. After an interrupt, an attempt that looked faster stays `not proven`."""
        if not self.catalog.problems:
            self._save(self.name, self.sweeps, {})
            return
        if not self._is_looked_at:
            self._first_look()
        is_alone = len(self.catalog.problems) == 1 and len(self.attempts) <= 1
        for problem in self.catalog.problems:
            parts = self._parts(problem)
            name = self.name if is_alone else problem.name
            if self.request.run and not is_alone:
                name = f"{self.name}.{problem.name}"
            if parts and not problem.solutions:
                self._save(name, [part.with_subject(REFERENCE) for part in parts], {})
            for attempt in self.attempts:
                if attempt.label == problem.name:
                    run = name if self.request.run and is_alone else f"{name}-attempt-{attempt.number}"
                    keys = replace(attempt, copy=self.store.stored_path(Path(str(attempt.copy)))).record_keys()
                    self._save(run, [part.with_subject(attempt.solution) for part in parts], keys)

    def _save(self, name: str, sweeps: Sequence[Sweep], keys: Record) -> None:
        """Stores a run for each process, and for each subject that it benchmarks."""
        for run, sweep in zip(run_names.repeated(redact(name), len(self.sweeps)), sweeps, strict=False):
            stem = self.folder / folders.file_name(run)
            if stem.with_name(f"{stem.name}.toml").exists():  # long names are cut
                stem = stem.with_name(f"{stem.name}-{len(self.runs)}")
            paths = bench_sweeps.write(sweep, stem, keys)
            run_of = {subject: run if len(paths) == 1 else f"{run}.{subject}" for subject in paths}
            for subject, path in paths.items():
                self.runs.append(ingest.one(self.store, path, replace(self.request, run=run_of[subject])))
            self.failures += [failure | {"run": run_of.get(failure["impl"], run)} for failure in sweep.failures()]

    def result(self) -> BenchResult:
        labels = list(dict.fromkeys(workload["label"] for workload in self.sweeps[0].workloads or ()))
        with self.store.reading() as connection:
            run_ids = [run.run_id for run in self.runs]
            workloads = bench_result.workload_rows(connection, run_ids, self.failures)
            if self.options.counters:
                workloads = bench_result.with_causes(connection, run_ids, workloads)
            stored = {label: attempts.stored(connection, redact(label), self.store.located) for label in self.snapshots}
        # The stored attempts also have their SOL. One whose problem could not run at all has no run.
        by_identity = {(other.label, other.number, other.sha256): other for found in stored.values() for other in found}
        new = [by_identity.get((attempt.label, attempt.number, attempt.sha256), attempt) for attempt in self.attempts]
        best = {attempt.label: attempts.best_for(attempt, stored.get(attempt.label, ())) for attempt in new}
        problems = [problem for sweep in self.sweeps for problem in sweep.problems()]
        problems += [
            f"{pair.attempt.solution} on {pair.attempt.label} passed once, but not again: {pair.attempt.note}"
            for pair in self.challenges
            if pair.attempt.outcome in (attempts.WRONG, attempts.FAILED)
        ]
        is_scored = self.catalog.is_suite and bool(self.snapshots)
        if is_scored:
            unsolved = [problem.name for problem in self.catalog.problems if not (problem.solutions or problem.error)]
            problems += [f"{label} has no solution." for label in unsolved if label in labels]
        is_checked = not any(row["unchecked"] for sweep in self.sweeps for row in sweep.rows)
        return BenchResult(
            workloads,
            problems,
            warnings=[warning for sweep in self.sweeps for warning in sweep.warnings()],
            is_checked=is_checked and all(attempt.outcome != attempts.UNCHECKED for attempt in new),
            attempts=new,
            best=[attempt for attempt in best.values() if attempt],
            score=attempts.score(labels, new) if is_scored else None,
            next=next_commands.after(self.options, self.catalog, workloads, new, self.challenges),
        )
