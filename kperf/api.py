"""The Python API. Results are DataFrames with the columns of the SQL views."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kperf.analysis.assessment import Advice, Assessment
from kperf.compare import gate, history, run_comparison
from kperf.db import plans as stored_plans
from kperf.db import readonly
from kperf.db.store import Store
from kperf.errors import InputError, KperfError
from kperf.ingest.budgets import read_budgets
from kperf.models import model_config
from kperf.models.serving import Limit, Requests
from kperf.present import advice as advice_text
from kperf.present import experiments as experiment_text
from kperf.present import explanation, perfetto
from kperf.queries import answers, experiments, implementations, inventory, jobs, provenance
from kperf.queries.frames import frame
from kperf.queries.selection import Filter
from kperf.records import ReadOptions
from kperf.records.runs import FINDING_COLUMNS
from kperf.redaction import redact
from kperf.roofline.hardware import Profile
from kperf.stats.difference import Rules
from kperf.workflows import (
    decisions,
    export,
    file_analysis,
    ingest,
    model_limits,
    plans,
    refresh,
    sources,
    upkeep,
    verify,
)


class Check(NamedTuple):
    """The result of the CI gate."""

    verdict: str  # pass, fail or inconclusive
    failures: list[str]
    warnings: list[str]  # why the evidence is too little
    rows: pd.DataFrame  # everything that was judged


def launches(path: str | Path, **options: Any) -> pd.DataFrame:
    """Returns a trace's launches, each with its regime, phase, label, shape, call and own time.

    The options are `sites`, `ops`, `dtype`, `regime_pattern` and `loop`, as for `kperf ingest`.
    """
    return sources.launches(Path(path), ReadOptions.of(options))


def assess(
    *paths: str | Path, regime: str | None = None, db: str | Path | None = None, **options: Any
) -> list[Assessment]:
    """Returns kperf's whole answer about each trace or file of records, and stores nothing.

    The options are those of `Database.ingest`. Of the database `db`, only the hardware profiles are used.
    """
    return _advice_on_files(paths, regime, db, options).assessments


def advise(*paths: str | Path, regime: str | None = None, db: str | Path | None = None, **options: Any) -> pd.DataFrame:
    """Returns the findings of these files, in the order in which to apply them. The arguments are those of `assess`."""
    return _findings(_advice_on_files(paths, regime, db, options))


def limit(
    config: str | Path,
    hardware: str | Sequence[str],
    batch: int | Sequence[int] = 1,
    context: int = 1024,
    *,
    kv_dtype: str | None = None,
    tp: int = 1,
    ep: int = 1,
    prefix: int = 0,
    draft: int = 0,
    families: str | Path | None = None,
    db: str | Path | None = None,
) -> pd.DataFrame:
    """Returns the fastest decode step and first token that a model allows, for each GPU and batch size."""
    model = model_config.read(Path(config), kv_dtype, tp, ep, Path(families) if families else None)
    sizes = [batch] if isinstance(batch, int) else list(batch)
    limits = model_limits.limits(model, _profiles(db), _several(hardware), sizes, Requests(context, prefix, draft))
    return pd.DataFrame(limits, columns=list(Limit._fields))


def _advice_on_files(
    paths: Iterable[str | Path], regime: str | None, db: str | Path | None, options: dict[str, Any]
) -> Advice:
    messages: list[str] = []
    runs = file_analysis.runs(map(Path, paths), ReadOptions.of(options), _profiles(db), messages.append)
    warnings = [message for message in messages if message.startswith(("warning: ", "Skipped "))]
    return file_analysis.advice(runs, regime=regime, most_shown=None)._replace(notes=warnings)


def _findings(advice: Advice) -> pd.DataFrame:
    table = frame(advice_text.rows(advice), FINDING_COLUMNS)
    table.attrs |= {"verdict": advice.verdict.value, "warnings": list(advice.notes)}
    return table


def _cells(results: experiments.Results) -> pd.DataFrame:
    results.cells.attrs["verdicts"] = [text for _, text in experiment_text.verdicts(results)]
    return results.cells


def _profiles(db: str | Path | None) -> Sequence[Profile]:
    return [] if db is None else Store(db).profiles()


def _several(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _words(command: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(shlex.split(command) if isinstance(command, str) else map(str, command))


def _to_stderr(*messages: str) -> None:
    """Progress and the sandbox's notice, which a caller should see while a program runs for minutes."""
    for message in messages:
        print(redact(message), file=sys.stderr)


def _terms(min_change_pct: float, paired: bool, terms: dict[str, Any]) -> run_comparison.Terms:
    return run_comparison.Terms(Rules(min_change_pct, paired=paired), **terms)


class Database:
    """A kperf database: a path or a URL, else `KPERF_DB`, else `./kperf.db`.

    `where` stands for the filters `run`, `job`, `model`, `hardware`, `regime` and `plan`.
    """

    def __init__(self, db: str | Path | None = None) -> None:
        self._store = Store(db)

    def ingest(self, *paths: str | Path, **options: Any) -> list[str]:
        """Returns the runs' names. Stores every good file, then raises KperfError if any was bad.

        The options are those of `kperf ingest`.
        """
        request = ingest.Request.of(options)
        outcomes = list(ingest.ingest(self._store, map(Path, paths), request))
        if errors := [str(outcome.error) for outcome in outcomes if outcome.error and not outcome.skipped]:
            raise InputError("\n".join(errors))
        return [outcome.summary.run for outcome in outcomes if outcome.summary]

    def add_plan(self, name: str, file: str | Path | None = None, **options: str) -> None:
        """The options are `from_run`, `regime`, `hardware` and `model`."""
        plans.add_plan(self._store, name, Path(file) if file else None, **options)

    def table(self, by: str | None = None, **where: Any) -> pd.DataFrame:
        """Returns the measurements with their `section`; folded if `by` is `label`, `phase` or `module`."""
        with self._store.reading() as connection:
            return answers.table(connection, Filter(**where), by).rows

    def top(self, *, target_sol_pct: float = 80, **where: Any) -> pd.DataFrame:
        """Returns the measurements worth working on. `group` sets apart those with part of a floor, or none."""
        with self._store.reading() as connection:
            return answers.top(connection, Filter(**where), target_sol_pct).rows

    def explain(self, id: int) -> dict[str, Any]:
        """Returns one measurement with its floor worked out, its launch, its traffic and its cause."""
        with self._store.reading() as connection:
            return explanation.columns(provenance.explain(connection, int(id)))

    def assess(self, **where: Any) -> list[Assessment]:
        """Returns kperf's whole answer about each selected run, the newest first."""
        with self._store.reading() as connection:
            return answers.advise(connection, Filter(**where), most_shown=None).assessments

    def advise(self, **where: Any) -> pd.DataFrame:
        """Returns the findings: the newest run's first, in the order in which to apply them."""
        with self._store.reading() as connection:
            return _findings(answers.advise(connection, Filter(**where)))

    def what_if(
        self, findings: Iterable[int] = (), rows: Iterable[int] = (), *, target_sol_pct: float = 80, **where: Any
    ) -> pd.DataFrame:
        """Returns the step with these findings, by position, and with these rows tuned, by id."""
        with self._store.reading() as connection:
            return answers.what_if(connection, Filter(**where), list(findings), list(rows), target_sol_pct).rows()

    def timeline(self, findings: Iterable[int] = (), **where: Any) -> str:
        """Returns the sample step as a Perfetto trace, with the step replayed if findings are named."""
        with self._store.reading() as connection:
            return perfetto.as_json(answers.timeline(connection, Filter(**where), list(findings)))

    def steps(self, **where: Any) -> pd.DataFrame:
        """Returns where the steady step goes, per rank and regime."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where)).rows

    def waits(self, **where: Any) -> pd.DataFrame:
        """Returns the idle time of a step, by cause and site."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where), "waits").rows

    def batches(self, **where: Any) -> pd.DataFrame:
        """Returns a serving engine's step time by batch size."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where), "batches").rows

    def ranks(self, job: str | None = None, regime: str | None = None) -> pd.DataFrame:
        """Returns each rank's compute, transfer and waiting. Without a name, it takes the newest job."""
        with self._store.reading() as connection:
            return jobs.job(connection, job, regime).ranks

    def collectives(self, job: str | None = None) -> pd.DataFrame:
        """Returns a job's collectives by kind and size, with bandwidths and ceilings."""
        with self._store.reading() as connection:
            return jobs.job(connection, job).collectives

    def refresh(self, *runs: str) -> pd.DataFrame:
        """Reads again the runs that an older kperf read. `outcome` is refreshed, current or failed."""
        return pd.DataFrame(refresh.refresh(self._store, runs), columns=list(refresh.Refreshed._fields))

    def impls(self, run: str | None = None, op: str | None = None) -> pd.DataFrame:
        """Returns the subject against its alternatives, per workload."""
        with self._store.reading() as connection:
            return implementations.workloads(connection, run, op)

    def experiments(self, words: str = "") -> pd.DataFrame:
        """Returns the experiments that mention all the words."""
        with self._store.reading() as connection:
            return experiments.search(connection, words)

    def experiment(self, name: str, *, min_change_pct: float = 2.0, reference: str | None = None) -> pd.DataFrame:
        """Returns an experiment's cells, with each arm's verdict in `overall_*` and as text in `attrs["verdicts"]`."""
        with self._store.reading() as connection:
            detail = experiments.detail(connection, name, min_change_pct=min_change_pct, reference=reference)
        return _cells(detail.results)

    def set_experiment(
        self, name: str, *, decision: str | None = None, conclusion: str | None = None, change: str | None = None
    ) -> None:
        """Adds the decision, the conclusion or what was changed to an experiment."""
        values = {"decision": decision, "conclusion": conclusion, "change": change}
        decisions.amend(self._store, name, {key: value for key, value in values.items() if value is not None})

    def compare(
        self, base: str, new: str, *, min_change_pct: float = 2.0, paired: bool = False, **terms: Any
    ) -> pd.DataFrame:
        """Compares runs, given by glob. The terms are `regime`, `allow_hardware` and `allow_timing`."""
        with self._store.reading() as connection:
            return run_comparison.by_name(connection, base, new, _terms(min_change_pct, paired, terms)).rows

    def check(
        self, *, budgets: str | Path | None = None, min_change_pct: float = 2.0, paired: bool = False, **options: Any
    ) -> Check:
        """Runs the CI gate.

        The options are `commit`, `new`, `base`, `base_commit`, `window`, `max_unmatched` and the terms of `compare`.
        """
        names = [field.name for field in fields(gate.Candidates) if field.name in options]
        candidates = gate.Candidates(**{name: options.pop(name) for name in names})
        limits = read_budgets(Path(budgets)) if budgets else []
        with self._store.reading() as connection:
            result = gate.check(connection, candidates, _terms(min_change_pct, paired, options), limits)
        return Check(result.verdict, result.failures, result.warnings, result.rows())

    def history(self, label: str, shape: str | None = None, **where: Any) -> pd.DataFrame:
        """Returns a measurement over commits; `step` marks where it changed. For a problem, returns its attempts."""
        with self._store.reading() as connection:
            return history.of_label(connection, label, Filter(**where), Rules(), shape, self._store.located)

    # The site is imported on use, since its figures and templates take a while to load.

    def publish(
        self,
        folder: str | Path,
        *,
        title: str | None = None,
        limit: int = 3,
        include_private: bool = False,
        **where: Any,
    ) -> Path:
        """Writes a static site into a folder that is new, empty or an earlier site, and returns its index page."""
        from kperf.site import contents, publishing

        request = contents.Request(Filter(**where), findings=limit, title=title, include_private=include_private)
        return publishing.publish(self._store, Path(folder), request).first_page

    def report(
        self,
        *,
        format: str = "html",
        base: str | None = None,
        new: str | None = None,
        title: str | None = None,
        limit: int = 3,
        include_private: bool = False,
        **where: Any,
    ) -> str:
        """Returns the site as one `html` or `markdown` text. With `base` and `new`, it opens with their comparison."""
        from kperf.site import contents, publishing

        request = contents.Request(Filter(**where), findings=limit, title=title, include_private=include_private)
        terms = run_comparison.Terms(regime=request.where.regime)
        return publishing.report(self._store, request, format, base, new, terms).text

    # These four run programs. The runner is imported on use, so that queries do not pay for it.

    def bench(
        self,
        file: str | Path,
        *,
        solutions: str | Path | Iterable[str | Path] = (),
        select: Iterable[str] = (),
        compile: bool = False,
        counters: bool = False,
        warm: bool = False,
        repeat: int = 1,
        timeout_s: float = 120,
        **options: Any,
    ) -> pd.DataFrame:
        """Checks, times and stores a file's benchmarks, or the solutions of a problem or of a folder of problems.

        `attrs` has the `problems` (wrong results and failures), the `warnings`, the `attempts` and a suite's `score`.
        """
        from kperf.runner.bench import bench_sweeps, workflow

        paths = tuple(map(str, [solutions] if isinstance(solutions, str | Path) else solutions))
        ops = str(options["ops"]) if options.get("ops") else None
        bench_options = bench_sweeps.BenchOptions(
            str(file), _several(select), compile, warm, timeout_s, paths, counters, ops
        )
        request = ingest.Request.of(options)
        result = workflow.bench(lambda: (self._store, request), bench_options, repeat=repeat)
        result.workloads.attrs |= {
            "problems": result.problems,
            "warnings": result.warnings,
            "attempts": [attempt.row() for attempt in result.attempts],
            "score": result.score and result.score._asdict(),
        }
        return result.workloads

    def ab(
        self,
        command: str | Sequence[str] = (),
        *,
        arms: Mapping[str, str] | None = None,
        commits: Sequence[str] = (),
        build: str | None = None,
        rounds: int = 6,
        trace: bool = False,
        timeout_s: float | None = None,
        save: str | None = None,
        change: str | None = None,
        decision: str | None = None,
        min_change_pct: float = 2.0,
        reference: str | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Runs an A/B test, and returns its cells as `experiment` does. `attrs["warnings"]` lists what failed."""
        from kperf.runner.ab import ab_arms, workflow

        if rounds < 1 or len(commits) not in (0, 2):
            raise KperfError("rounds must be at least 1, and commits must name two commits")
        ab_options = ab_arms.AbOptions(
            arms=tuple(f"{name}={arm}" for name, arm in (arms or {}).items()),
            commits=tuple(commits),
            command=_words(command),
            build=build,
            rounds=rounds,
            timeout_s=timeout_s,
            trace=trace,
        )
        read_options = ReadOptions.of(options)
        result = workflow.ab(
            self._store,
            ab_options,
            read_options,
            save=save,
            change=change,
            decision=decision,
            min_change_pct=min_change_pct,
            reference=reference,
        )
        if result.is_interrupted:
            raise KeyboardInterrupt
        cells = _cells(result.results)
        cells.attrs["warnings"] = [*result.record.get("failures", ()), *result.record.get("notes", ())]
        return cells

    def try_(
        self,
        command: str | Sequence[str],
        *,
        remedies: Iterable[str] = (),
        exact: bool = False,
        budget_s: float = 300,
        timeout_s: float = 120,
        sandbox: bool = True,
        run: str | None = None,
        patch: str | Path | None = None,
    ) -> dict[str, Any]:
        """Tries remedies on an unmodified PyTorch program, and returns the stored experiment's record."""
        from kperf.runner.try_ import search, workflow

        options = search.SearchOptions(_words(command), _several(remedies), exact, budget_s, timeout_s)
        patch_file = Path(patch) if patch else None
        return workflow.try_remedies(
            self._store, options, run=run, has_sandbox=sandbox, patch_file=patch_file, notify=_to_stderr
        ).record

    def profile(
        self,
        command: str | Sequence[str],
        *,
        repeat: int = 1,
        torch: bool = False,
        timeout_s: float | None = None,
        sandbox: bool = True,
        counters: bool = False,
        nsys: str | None = None,
        api_range: bool = False,
        nsys_flags: Iterable[str] = (),
        **options: Any,
    ) -> list[str]:
        """Captures a command with nsys or the PyTorch profiler, and returns the stored runs' names."""
        from kperf.runner.profile import workflow

        profile_options = workflow.ProfileOptions(
            command=_words(command),
            repeat=repeat,
            is_torch=torch,
            timeout_s=timeout_s,
            has_sandbox=sandbox,
            counters=counters,
            nsys_path=nsys,
            api_range=api_range,
            flags=_several(nsys_flags),
        )
        captures = workflow.capture(self._store, profile_options, ingest.Request.of(options), notify=_to_stderr)
        return [ingest.one(self._store, path, request).run for path, request in captures]

    def runs(self) -> pd.DataFrame:
        """Returns every version of every run."""
        with self._store.reading() as connection:
            return inventory.runs(connection)

    def jobs(self) -> pd.DataFrame:
        """Returns the jobs, the newest first."""
        with self._store.reading() as connection:
            return jobs.listing(connection)

    def plans(self) -> pd.DataFrame:
        with self._store.reading() as connection:
            return inventory.plans(connection)

    def remove_plan(self, name: str) -> None:
        with self._store.writing() as connection:
            stored_plans.remove(connection, name)

    def hardware(self) -> pd.DataFrame:
        """Returns the hardware profiles: those in the database, and the bundled ones."""
        return inventory.hardware(inventory.catalog(self._store).profiles.values())

    def add_hardware(self, file: str | Path) -> list[str]:
        """Adds or overrides profiles from a TOML file, recomputes the floors, and returns the profiles' names."""
        added, _ = upkeep.add_profiles(self._store, Path(file))
        return [profile.name for profile in added]

    def remove_hardware(self, name: str) -> None:
        upkeep.remove_profile(self._store, name)

    def sites(self, run: str, source: str | Path | None = None) -> str:
        """Returns the site rules learned from a run, as TOML."""
        return sources.site_rules(self._store, run, Path(source) if source else None)

    def export(self, run: str) -> str:
        """Returns a run as measurements.toml, or an experiment as JSON."""
        return export.export(self._store, run)

    def verify(self, *runs: str) -> pd.DataFrame:
        """Checks stored figures against their hashes, and against the files that are still there."""
        return verify.verify(self._store, runs)

    def remove(self, *runs: str) -> list[str]:
        """Removes runs or jobs, by name or glob, and returns the runs' names. Their files stay."""
        return upkeep.remove_runs(self._store, runs)

    def copy(self, target: str | Path) -> int:
        """Copies the whole database into a new one, and returns the number of runs."""
        return upkeep.copy(self._store, Store(target))

    def sql(self, query: str, timeout_s: float = 60) -> pd.DataFrame:
        """Runs one read-only query."""
        with self._store.reading() as connection:
            result = readonly.execute(connection, query, timeout_s, None)
        return pd.DataFrame(result.rows, columns=result.columns)
