"""The Python API. Results are DataFrames with the columns of the SQL views."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from kperf.compare import history, run_comparison
from kperf.db import readonly
from kperf.db.store import Store
from kperf.errors import InputError
from kperf.queries import answers, experiments, implementations, inventory, jobs
from kperf.queries.selection import Filter
from kperf.records import ReadOptions
from kperf.stats.difference import Rules
from kperf.workflows import ingest, plans, refresh, sources


def launches(path: str | Path, **options: Any) -> pd.DataFrame:
    """A trace's launches, each with its regime, phase, label, shape, call and own time. It needs no database.

    The options are `sites`, `ops`, `dtype`, `regime_pattern` and `loop`, as for `kperf ingest`.
    """
    return sources.launches(Path(path), ReadOptions.of(options))


class Database:
    """A kperf database: a path or a URL, else `KPERF_DB`, else `./kperf.db`.

    `where` stands for the filters `run`, `job`, `model`, `hardware`, `regime` and `plan`.
    """

    def __init__(self, db: str | Path | None = None) -> None:
        self._store = Store(db)

    def ingest(
        self,
        *paths: str | Path,
        run: str | None = None,
        commit: str | None = None,
        tags: Iterable[str] = (),
        source_url: str | None = None,
        as_job: str | None = None,
        replace_commit: bool = False,
        clear: Iterable[str] = (),
        **options: Any,
    ) -> list[str]:
        """Returns the runs' names. Stores every good file, then raises KperfError if any was bad."""
        labels = (tags,) if isinstance(tags, str) else tuple(tags)
        request = ingest.Request(ReadOptions.of(options), run, commit, labels, source_url, as_job=as_job)
        request = replace(
            request, replace_commit=replace_commit, clear=(clear,) if isinstance(clear, str) else tuple(clear)
        )
        outcomes = list(ingest.ingest(self._store, map(Path, paths), request))
        if errors := [str(outcome.error) for outcome in outcomes if outcome.error and not outcome.skipped]:
            raise InputError("\n".join(errors))
        return [outcome.summary.run for outcome in outcomes if outcome.summary]

    def add_plan(self, name: str, file: str | Path | None = None, **options: str) -> None:
        """The options are `from_run`, `regime`, `hardware` and `model`."""
        plans.add_plan(self._store, name, Path(file) if file else None, **options)

    def table(self, by: str | None = None, **where: Any) -> pd.DataFrame:
        """Measurements with their `section`; folded if `by` is `label`, `phase` or `module`."""
        with self._store.reading() as connection:
            return answers.table(connection, Filter(**where), by).rows

    def top(self, *, target_sol_pct: float = 80, **where: Any) -> pd.DataFrame:
        """Measurements by recoverable time. `group` sets apart those with part of a floor, or none."""
        with self._store.reading() as connection:
            return answers.top(connection, Filter(**where), target_sol_pct).rows

    def advise(self, **where: Any) -> pd.DataFrame:
        """The findings: changes to make, each with its gain. The newest run comes first, and in it the largest."""
        with self._store.reading() as connection:
            return answers.advise(connection, Filter(**where)).rows

    def what_if(
        self, findings: Iterable[int] = (), rows: Iterable[int] = (), *, target_sol_pct: float = 80, **where: Any
    ) -> pd.DataFrame:
        """The step with these findings, by position, and with these rows tuned, by id."""
        with self._store.reading() as connection:
            return answers.what_if(connection, Filter(**where), list(findings), list(rows), target_sol_pct).rows

    def steps(self, **where: Any) -> pd.DataFrame:
        """Where the step goes, per rank and regime."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where)).rows

    def waits(self, **where: Any) -> pd.DataFrame:
        """The idle time of a step, by cause and site."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where), "waits").rows

    def batches(self, **where: Any) -> pd.DataFrame:
        """A serving engine's step time by batch size."""
        with self._store.reading() as connection:
            return answers.steps(connection, Filter(**where), "batches").rows

    def ranks(self, job: str | None = None, regime: str | None = None) -> pd.DataFrame:
        """Each rank's step, split into compute, transfer and waiting. Without a name, those of the newest job."""
        with self._store.reading() as connection:
            return jobs.job(connection, job, regime).ranks

    def collectives(self, job: str | None = None) -> pd.DataFrame:
        """A job's collectives by kind and size, with bandwidths and ceilings."""
        with self._store.reading() as connection:
            return jobs.job(connection, job).collectives

    def refresh(self, *runs: str) -> pd.DataFrame:
        """Reads again the runs that an older kperf read. `outcome` is refreshed, current or failed."""
        return pd.DataFrame(refresh.refresh(self._store, runs), columns=list(refresh.Refreshed._fields))

    def impls(self, run: str | None = None, op: str | None = None) -> pd.DataFrame:
        """The subject against its alternatives, per workload."""
        with self._store.reading() as connection:
            return implementations.workloads(connection, run, op)

    def experiments(self, words: str = "") -> pd.DataFrame:
        """The experiments that mention all the words."""
        with self._store.reading() as connection:
            return experiments.search(connection, words)

    def compare(
        self, base: str, new: str, *, min_change_pct: float = 2.0, paired: bool = False, **terms: Any
    ) -> pd.DataFrame:
        """Runs against runs, by glob. The terms are `regime`, `allow_hardware` and `allow_timing`."""
        rules = Rules(min_change_pct, paired=paired)
        with self._store.reading() as connection:
            return run_comparison.by_name(connection, base, new, run_comparison.Terms(rules, **terms)).rows

    def history(self, label: str, shape: str | None = None, **where: Any) -> pd.DataFrame:
        """A measurement over commits; `step` marks where it changed."""
        with self._store.reading() as connection:
            return history.history(connection, label, Filter(**where), Rules(), shape)

    def runs(self) -> pd.DataFrame:
        """Every version of every run."""
        with self._store.reading() as connection:
            return inventory.runs(connection)

    def sql(self, query: str, timeout_s: float = 60) -> pd.DataFrame:
        """One read-only query."""
        with self._store.reading() as connection:
            result = readonly.execute(connection, query, timeout_s, None)
        return pd.DataFrame(result.rows, columns=result.columns)
