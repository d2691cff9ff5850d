"""Runs against runs: a change, an interval and a verdict per measurement, and for the step."""

import glob
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from sqlalchemy import Connection, Row

from kperf.compare import batches, commits, matching, programs, totals, verdicts
from kperf.compare.commits import COMMIT as COMMIT
from kperf.compare.step_diff import StepDiff, between
from kperf.compare.totals import WALL_TIME, Place
from kperf.errors import KperfError, NoMatch
from kperf.queries import jobs
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.queries.selection import Filter, current_runs, narrowed, outdated, read_otherwise
from kperf.stats.difference import LEAST_RUNS, Rules, Sides

Runs = list[Row[Any]]
_BASELINE = r"(?i)(.*[-_.])?(base(line)?|before|old)([-_.]|$)"
_NAMES = ["label", "regime", "shape", "phase", "impl", "workload"]
_LATER = ["step_effect_us", "id", "base_times", "new_times", "more_runs", "program", "alarm_pct"]


class Unlike(KperfError):
    """The runs cannot be compared unless a term is changed. Each front end has its own name for that term."""

    def __init__(self, problem: str, term: str, remedy: str) -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem, self.term = problem, term


@dataclass(frozen=True)
class Terms:
    rules: Rules = field(default_factory=Rules)
    regime: str | None = None
    allow_hardware: bool = False
    allow_timing: bool = False


@dataclass
class Comparison:
    base: Runs
    new: Runs
    terms: Terms
    rows: pd.DataFrame  # the largest effect on the step first
    steps: pd.DataFrame  # per regime, its wall time and its GPU time
    notes: list[str]
    diffs: list[StepDiff] = field(default_factory=list)
    unmatched_pct: float = 0  # of a program's GPU time on one side, in rows that no verdict covers
    too_few: list[str] = field(default_factory=list)  # a note for each program that has too few runs


def by_name(connection: Connection, base: str, new: str, terms: Terms) -> Comparison:
    return compare(connection, side(connection, base), side(connection, new), terms)


def side(connection: Connection, name: str) -> Runs:
    """Runs or jobs by name or glob, or else a commit's. `commit:NAME` is a commit even if a run has that name."""
    name = name if name in {run.name for run in current_runs(connection)} else name.strip()
    if name.startswith(commits.IDS):
        return commits.runs_by_id(commits.in_order(connection), name.removeprefix(commits.IDS))
    if name.startswith(COMMIT):
        return commits.runs_of(commits.in_order(connection), name.removeprefix(COMMIT))
    try:
        return current_runs(connection, name)
    except NoMatch as error:
        try:
            return commits.runs_of(commits.in_order(connection), name)
        except NoMatch:
            raise error from None


class Choices(NamedTuple):
    """The names that a side can have, each kind in the order of first ingest, which reading again does not change."""

    repeats: list[str]  # globs of numbered runs, such as `base-*`
    commits: list[str]
    runs: list[str]  # and jobs

    def likely(self) -> tuple[str, str]:
        """The two newest sets of repeats; else the two newest commits; else the only two runs; or nothing."""
        for names in (self.repeats, self.commits, self.runs if len(self.runs) == 2 else []):
            if len(names) >= 2:
                base, new = sorted(names[-2:], key=lambda name: not re.match(_BASELINE, name))
                return base, new
        return "", ""

    def newest_first(self) -> list[str]:
        return list(dict.fromkeys(name for names in self for name in reversed(names)))


def choices(connection: Connection) -> Choices:
    found = query(
        connection,
        "SELECT coalesce(j.name, r.name) AS name FROM run r LEFT JOIN job_run x ON x.run_id = r.id "
        "LEFT JOIN job j ON j.id = x.job_id WHERE r.is_current "
        "AND EXISTS (SELECT 1 FROM measurement WHERE run_id = r.id) ORDER BY r.ingested_at, r.id",
    )
    names = list(dict.fromkeys(found["name"]))
    stems = Counter(match[1] for name in names if (match := re.fullmatch(r"(.+[-_.])\d+", name)))
    return Choices(
        [f"{glob.escape(stem)}*" for stem, number in stems.items() if 2 <= number <= 20],
        [COMMIT + group[0].commit_sha for group in commits.in_order(connection) if group[0].commit_sha],
        names,
    )


def compare(connection: Connection, base: Runs, new: Runs, terms: Terms) -> Comparison:
    if both := {run.id for run in base} & {run.id for run in new}:
        names = ", ".join(run.name for run in base if run.id in both)
        raise KperfError(f"a run cannot be on both sides: {names}")
    if older := read_otherwise(base + new):
        raise KperfError(
            f"run `kperf refresh` first: another version of kperf read {_listed(older)}, so the same trace would give "
            "other figures there. If those files are gone, capture the baseline again"
        )
    notes = outdated(base + new)
    leaders = jobs.leaders(connection, base) | jobs.leaders(connection, new)
    base, new = (_distinct([run for run in side if leaders[run.id] == run.id], notes) for side in (base, new))
    if any(run_id != leader for run_id, leader in leaders.items()):
        notes.append("A job counts as one run, under the name of the rank that sets its pace.")
    if terms.rules.paired and len(base) != len(new):
        raise Unlike(
            f"pairing needs as many runs on each side, not {len(base)} and {len(new)}", "paired", "leave out --paired"
        )
    sides = [run.id for run in base], [run.id for run in new]
    members = [run_id for run_id, leader in leaders.items() if leader in sides[0] + sides[1]]
    table = narrowed(
        matching.led(matching.rows_of(connection, members), leaders), Filter(regime=terms.regime), "regime"
    )
    _refuse_unlike(table, terms, notes)
    groups = {run.id: (number, run.commit_sha) for number, side in enumerate((base, new)) for run in side}
    served = query(connection, f"SELECT regime FROM timeline WHERE run_id IN ({id_list(members)}) AND requests > 0")
    named = programs.of_runs(table, groups, set(served["regime"]))
    table, also = table.assign(program=table["run_id"].map(named)), ("program",)
    series = matching.match(connection, table, also)
    series = matching.across_grids(series, lambda same: _changed_grids(same, sides), also)
    steps, uneven = totals.judged(connection, series, sides, terms.rules)
    found = Comparison(base, new, terms, _rows(series, sides, terms.rules, named, uneven), steps, notes)
    found.unmatched_pct = totals.unjudged_pct(series, sides, steps, uneven)
    for program in sorted(set(named.values()) or {""}):
        own = [[run for run in side if named.get(run, "") == program] for side in sides]
        regimes = {each.example["regime"] for each in series if (program, each.example["regime"]) not in uneven}
        for each in between(connection, own[0], own[1], regimes):
            found.diffs.append(each._replace(is_noise=_is_noise(each, program, steps), program=program))
        if min(map(len, own)) < LEAST_RUNS:
            found.too_few.append(_too_few(program, *map(len, own)))
    if len(apart := sorted(set(named.values()))) > 1:
        notes.append(f"The runs are of {len(apart)} programs, and each is judged apart: {', '.join(apart)}.")
    notes += _clocks(connection, sides)
    if uneven:
        notes.append("The two sides served different traffic, so only steps of like batch are compared.")
    notes += found.too_few
    return found


def _is_noise(diff: StepDiff, program: str, steps: pd.DataFrame) -> bool:
    """Where the runs are too few for a verdict, a large change or a finding that went is evidence too."""
    wanted = WALL_TIME, program, diff.regime, "unknown"
    for row in records(steps):
        if (row["label"], row["program"], row["regime"], row["verdict"]) == wanted and row["change_pct"] is not None:
            return row["low_pct"] is not None or (not diff.gone and verdicts.is_within_noise(row))
    return False


def _clocks(connection: Connection, sides: Sides) -> list[str]:
    sql = "SELECT avg(clock_mhz) AS clock_mhz FROM timeline WHERE run_id IN ({})"
    base, new = (float(query(connection, sql.format(id_list(side)))["clock_mhz"].iloc[0]) for side in sides)
    if not abs(new / base - 1) > 0.02:
        return []
    return [
        f"The GPU's clock was {base:,.0f} MHz in the base and {new:,.0f} MHz in the new runs, which changes times too."
    ]


def _listed(runs: Runs) -> str:
    return ", ".join(run.name for run in runs[:3]) + (f" and {len(runs) - 3} more" if len(runs) > 3 else "")


def _too_few(program: str, base: int, new: int) -> str:
    return (
        f"A verdict needs at least {LEAST_RUNS} runs on each side, and there are {base} and {new}"
        f"{program and f' of {program}'}: the noise between processes cannot be seen in fewer. "
        "Capture more with `kperf profile --repeat 5`."
    )


def _changed_grids(same: list[matching.Series], sides: Sides) -> list[matching.Series]:
    """The grids that only one side has, if each side has some."""
    removed, added = ([each for each in same if not each.rows.keys() & other] for other in reversed(sides))
    return removed + added if removed and added else []


def _distinct(runs: Runs, notes: list[str]) -> Runs:
    first: dict[str, Row[Any]] = {}
    for run in runs:
        if (twin := first.setdefault(run.source_sha256, run)) is not run:
            notes.append(f"{run.name} is the same file as {twin.name}, so it counts once.")
    return list(first.values())


def _refuse_unlike(table: pd.DataFrame, terms: Terms, notes: list[str]) -> None:
    hardware = {tuple(sorted(set(gpus.fillna("unknown")))) for _, gpus in table.groupby("run_id")["hardware"]}
    timings = set(table["timing"])
    for differs, term, flag, problem in (
        (len(hardware) > 1, "allow_hardware", "--allow-different-hardware",
         f"the runs are from different hardware: {', '.join(sorted('+'.join(gpus) for gpus in hardware))}"),
        ("ncu" in timings and len(timings) > 1, "allow_timing", "--allow-mixed-timing",
         "some times are from ncu, which runs kernels alone with flushed caches, and some are not"),
    ):  # fmt: skip
        if differs and not getattr(terms, term):
            raise Unlike(problem, term, f"pass {flag} to compare them all the same")
        if differs:
            notes.append(f"Note that {problem}.")
    if table["model"].nunique() > 1 and table.groupby("run_id")["model"].nunique().max() == 1:
        notes.append(f"Note that the runs are of different models: {', '.join(sorted(set(table['model'].dropna())))}.")


def _rows(
    series: list[matching.Series], sides: Sides, rules: Rules, named: dict[int, str], uneven: set[Place]
) -> pd.DataFrame:
    runs = Counter(named.values())
    on_both = sum(all(each.times(side) for side in sides) for each in series)
    rows: list[Record] = []
    for each in series:
        base, new = (each.times(side) for side in sides)
        row = {name: each.example[name] for name in (*_NAMES, "id", "program")}
        row |= verdicts.judged(base, new, rules, on_both, len(each.rows) == runs[row["program"]], 0, each.averaged)
        if False in each.values("correct", sides[1]):
            row |= verdicts.refused("its result is wrong", "wrong")
        elif False in each.values("correct", sides[0]):
            row |= verdicts.refused("the base's result is wrong", "added")
        elif base and new and totals.depends_on_traffic(each, uneven):
            row |= verdicts.refused(batches.UNEVEN)
        before, after = (each.mean("own_step_us", side) if each.times(side) else 0.0 for side in sides)
        is_uneven = (row["program"], row["regime"]) in uneven
        row["step_effect_us"] = None if before is None or after is None or is_uneven else after - before
        calls = each.mean("calls", sides[0] + sides[1]) if each.example["timing"] != "benchmark" else None
        row["_effect"] = abs(row.get("new_us", 0) - row.get("base_us", 0)) * (calls or 1)
        remarks = [row.get("note"), *(_remarks(each, sides) if base and new else ())]
        rows.append(row | {"note": "; ".join(filter(None, remarks))})
    rows.sort(key=lambda row: (-abs(row["step_effect_us"] or 0), -row["_effect"]))
    return frame(rows, [*_NAMES, *verdicts.COLUMNS, *_LATER])


def _remarks(series: matching.Series, sides: Sides) -> list[str]:
    remarks = []
    if series.regridded:
        before, after = (", ".join(sorted(series.values("shape", side))) for side in sides)
        remarks.append(f"{before} → {after}")
    if series.values("kernels", sides[0]) != series.values("kernels", sides[1]):
        remarks.append("other kernels")
    if any("overlapped" in flags for flags in series.values("flags", sides[0] + sides[1])):
        remarks.append("overlapped: its time includes waiting")
    calls, steps = ([series.mean(column, side) for side in sides] for column in ("calls", "steps"))
    per_step = [made / among for made, among in zip(calls, steps, strict=True) if made and among]
    if len(per_step) == 2 and abs(per_step[1] / per_step[0] - 1) > 0.01:
        remarks.append(f"{per_step[0]:.3g} → {per_step[1]:.3g} calls per step")
    return remarks
