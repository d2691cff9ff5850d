"""Compares two sets of runs, and gives a change, an interval and a verdict for each measurement and for the step."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pandas as pd
from sqlalchemy import Connection, Row

from kperf.compare import batches, commits, crashes, matching, programs, totals, verdicts
from kperf.compare.commits import COMMIT as COMMIT
from kperf.compare.step_diff import StepDiff, between
from kperf.compare.totals import WALL_TIME, Scope
from kperf.errors import KperfError, NoMatch
from kperf.queries import jobs
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.queries.selection import Filter, current_runs, narrowed, outdated, read_otherwise
from kperf.stats.difference import MIN_RUNS, Rules, Sides
from kperf.wording import first_few

Runs = list[Row[Any]]
_KEY_COLUMNS = ["label", "regime", "shape", "phase", "impl", "workload"]
_DETAIL_COLUMNS = ["step_effect_us", "id", "base_times", "new_times", "more_runs", "program", "alarm_pct"]
_DETAIL_COLUMNS += ["is_rival", "recent_times", "earlier_change_pct"]
_MAX_CLOCK_DIFFERENCE = 0.02  # a larger difference between the sides gets a note
_MAX_CALL_DIFFERENCE = 0.01  # the same for the calls per step
_MAX_NAMED_RUNS = 3
_RIVALS_HISTORY_RUNS = 2  # most rows of a night are rivals', and they get only a note


class Unlike(KperfError):
    """The runs cannot be compared unless a term is changed. Each front end has its own name for that term."""

    def __init__(self, problem: str, term: str, remedy: str) -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem = problem
        self.term = term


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
    comparison = compare(connection, side(connection, base), side(connection, new), terms)
    crashes.mark_rows(comparison.rows, crashes.find(connection, comparison.new))  # they are not simply removed
    return comparison


def side(connection: Connection, name: str) -> Runs:
    """Returns the runs or jobs with this name or glob, or else a commit's runs. `commit:NAME` always means a commit."""
    if name not in {run.name for run in current_runs(connection)}:
        name = name.strip()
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


def compare(connection: Connection, base: Runs, new: Runs, terms: Terms, history: Runs | None = None) -> Comparison:
    """`history` holds the runs before the base, oldest first. With it, even if it is empty, one new run is enough.

    Each row is then judged against the newest level of its own times.
    """
    is_history = history is not None
    latest_ids = {run.id for run in base}
    base = [*(history or ()), *base]
    _check_sides(base, new)
    notes = outdated(base + new)
    leaders = jobs.leaders(connection, base) | jobs.leaders(connection, new)
    base = _without_duplicates([run for run in base if leaders[run.id] == run.id], notes)
    new = _without_duplicates([run for run in new if leaders[run.id] == run.id], notes)
    if any(run_id != leader for run_id, leader in leaders.items()):
        notes.append("A job counts as one run, under the name of the rank that sets its pace.")
    if terms.rules.paired and len(base) != len(new):
        problem = f"pairing needs the same number of runs on each side, not {len(base)} and {len(new)}"
        raise Unlike(problem, "paired", "leave out --paired")
    sides = [run.id for run in base], [run.id for run in new]
    member_ids = [run_id for run_id, leader in leaders.items() if any(leader in side for side in sides)]
    without_rivals = [run.id for run in (history or [])[:-_RIVALS_HISTORY_RUNS]]
    table = matching.with_jobs_as_runs(matching.rows_of(connection, member_ids, without_rivals), leaders)
    table = narrowed(table, Filter(regime=terms.regime), "regime")
    gpu_by_run = _gpu_by_run(table)
    base_gpus, new_gpus = ({gpu_by_run[run] for run in side if run in gpu_by_run} for side in sides)
    is_by_gpu = base_gpus == new_gpus and len(new_gpus) > 1
    notes += _check_conditions(table, set() if is_by_gpu else base_gpus | new_gpus, terms)

    groups = {run.id: (number, run.commit_sha) for number, runs in enumerate((base, new)) for run in runs}
    serving = query(connection, f"SELECT regime FROM timeline WHERE run_id IN ({id_list(member_ids)}) AND requests > 0")
    program_by_run = programs.names_by_run(table, groups, set(serving["regime"]))
    if is_by_gpu:
        program_by_run = {
            run: f"{name} on {gpu_by_run[run]}" if name else gpu_by_run[run] for run, name in program_by_run.items()
        }
    table = table.assign(program=table["run_id"].map(program_by_run))
    all_series = matching.match(connection, table, ("program",))
    all_series = matching.join_across_grids(all_series, lambda variants: _changed_grids(variants, sides), ("program",))
    matching.mark_rivals(all_series, base + new)

    steps, different_traffic = totals.judge_totals(connection, all_series, sides, terms.rules, is_history)
    # What is added, removed or moved is relative to the base alone.
    latest = [run.id for run in base if run.id in latest_ids] or sides[0], sides[1]
    all_series = [series for series in all_series if not series.rows.keys().isdisjoint(chain(*latest))]
    rows = _judge_rows(all_series, sides, latest, terms.rules, program_by_run, different_traffic, is_history)
    comparison = Comparison(base, new, terms, rows, steps, notes)
    gated = [series for series in all_series if not series.example["is_rival"]]
    comparison.unmatched_pct = totals.unjudged_pct(gated, latest, steps, different_traffic)
    program_names = sorted(set(program_by_run.values()))
    all_regimes = {series.example["regime"] for series in all_series}
    for program in program_names or [""]:
        base_ids, new_ids = ([run for run in side if program_by_run.get(run, "") == program] for side in latest)
        regimes = {regime for regime in all_regimes if (program, regime) not in different_traffic}
        for diff in between(connection, base_ids, new_ids, regimes) if len(steps) else ():
            comparison.diffs.append(diff._replace(is_noise=_may_be_noise(diff, program, steps), program=program))
        if min(len(base_ids), len(new_ids)) < (1 if is_history else MIN_RUNS):
            comparison.too_few.append(_too_few_note(program, len(base_ids), len(new_ids)))

    if len(program_names) > 1:
        notes.append(
            f"The runs are of {len(program_names)} programs, and each is judged separately: {', '.join(program_names)}."
        )
    notes += _clock_notes(connection, latest)
    if different_traffic:
        notes.append("The two sides served different traffic, so only steps with matching batch sizes are compared.")
    notes += comparison.too_few
    return comparison


def _check_sides(base: Runs, new: Runs) -> None:
    new_ids = {run.id for run in new}
    if on_both_sides := [run.name for run in base if run.id in new_ids]:
        raise KperfError(f"a run cannot be on both sides: {', '.join(on_both_sides)}")
    if outdated_runs := read_otherwise(base + new):
        raise KperfError(
            f"run `kperf refresh` first: another version of kperf read {_listed(outdated_runs)}, and may have got "
            "different figures from the same trace. If those files are gone, capture the baseline again"
        )


def _may_be_noise(diff: StepDiff, program: str, steps: pd.DataFrame) -> bool:
    """Returns whether the step's change is unproven.

    With too few runs, a large change or a fixed finding is evidence.
    """
    undecided = (WALL_TIME, program, diff.regime, "unknown")
    for row in records(steps):
        if (row["label"], row["program"], row["regime"], row["verdict"]) == undecided and row["change_pct"] is not None:
            has_interval = row["low_pct"] is not None
            return has_interval or (not diff.gone and verdicts.is_within_noise(row))
    return False


def _clock_notes(connection: Connection, sides: Sides) -> list[str]:
    sql = "SELECT avg(clock_mhz) AS clock_mhz FROM timeline WHERE run_id IN ({})"
    base_mhz, new_mhz = (float(query(connection, sql.format(id_list(side)))["clock_mhz"].iloc[0]) for side in sides)
    if abs(new_mhz / base_mhz - 1) > _MAX_CLOCK_DIFFERENCE:  # an unknown clock is NaN, for which this is false
        return [
            f"The GPU's clock was {base_mhz:,.0f} MHz in the base and {new_mhz:,.0f} MHz in the new runs, "
            "which also affects the times."
        ]
    return []


def _listed(runs: Runs) -> str:
    return first_few([run.name for run in runs], _MAX_NAMED_RUNS)


def _too_few_note(program: str, base_count: int, new_count: int) -> str:
    of_program = f" of {program}" if program else ""
    return (
        f"A verdict needs at least {MIN_RUNS} runs on each side, and there are {base_count} and {new_count}"
        f"{of_program}. Fewer runs do not show the noise between processes. "
        "Capture more with `kperf profile --repeat 5`."
    )


def _changed_grids(variants: list[matching.Series], sides: Sides) -> list[matching.Series]:
    """Returns the grids that only one side has, provided that each side has some."""
    base_ids, new_ids = sides
    removed = [series for series in variants if series.rows.keys().isdisjoint(new_ids)]
    added = [series for series in variants if series.rows.keys().isdisjoint(base_ids)]
    return removed + added if removed and added else []


def _without_duplicates(runs: Runs, notes: list[str]) -> Runs:
    by_file: dict[str, Row[Any]] = {}
    for run in runs:
        if (first := by_file.setdefault(run.source_sha256, run)) is not run:
            notes.append(f"{run.name} is the same file as {first.name}, so it counts once.")
    return list(by_file.values())


def _gpu_by_run(table: pd.DataFrame) -> dict[int, str]:
    gpus = table[["run_id", "hardware"]].drop_duplicates().fillna("unknown").groupby("run_id")["hardware"]
    return {int(str(run_id)): "+".join(sorted(names)) for run_id, names in gpus}


def _check_conditions(table: pd.DataFrame, hardware: set[str], terms: Terms) -> list[str]:
    """Raises Unlike if the runs were measured under different conditions, and returns notes if the terms allow that."""
    notes = []
    if len(hardware) > 1:
        problem = f"the runs are from different hardware: {', '.join(sorted(hardware))}"
        if not terms.allow_hardware:
            raise Unlike(problem, "allow_hardware", "pass --allow-different-hardware to compare them anyway")
        notes.append(f"Note that {problem}.")
    timings = set(table["timing"])
    if "ncu" in timings and len(timings) > 1:
        problem = "some times are from ncu, which runs kernels alone with flushed caches, and some are not"
        if not terms.allow_timing:
            raise Unlike(problem, "allow_timing", "pass --allow-mixed-timing to compare them anyway")
        notes.append(f"Note that {problem}.")
    if table["model"].nunique() > 1 and table.groupby("run_id")["model"].nunique().max() == 1:
        notes.append(f"Note that the runs are of different models: {', '.join(sorted(set(table['model'].dropna())))}.")
    return notes


def _judge_rows(
    all_series: list[matching.Series],
    sides: Sides,
    latest: Sides,
    rules: Rules,
    program_by_run: dict[int, str],
    different_traffic: set[Scope],
    is_history: bool,
) -> pd.DataFrame:
    """`latest` is the sides without the history."""
    base_ids, new_ids = sides
    run_counts = Counter(program_by_run.values())
    matched_count = sum(not any(series.rows.keys().isdisjoint(side) for side in sides) for series in all_series)
    rows: list[Record] = []
    for series in all_series:
        # A wrong result is no baseline. In a history, the runs before it still are.
        right_ids = series.right_runs(base_ids)
        has_wrong_base = len(right_ids) < len(series.rows.keys() & base_ids)
        base_us = series.times(right_ids if is_history and right_ids else base_ids)
        new_us = series.times(new_ids)
        row = {name: series.example[name] for name in (*_KEY_COLUMNS, "id", "program", "is_rival")}
        is_complete = len(series.rows) == run_counts[row["program"]]
        row |= verdicts.judge_row(base_us, new_us, rules, matched_count, is_complete, 0, series.averaged_calls)
        if False in series.values("correct", new_ids):
            row |= verdicts.not_comparable("its result is wrong", "wrong")
        elif has_wrong_base and new_us and not (is_history and right_ids):
            row |= verdicts.not_comparable("the base's result is wrong", "added")
        elif base_us and new_us and totals.depends_on_traffic(series, different_traffic):
            row |= verdicts.not_comparable(batches.DIFFERENT_TRAFFIC_NOTE)
        rows.append(row)
    if is_history:
        verdicts.judge_from_history(rows, rules)
    for series, row in zip(all_series, rows, strict=True):
        has_different_traffic = (row["program"], row["regime"]) in different_traffic
        row["step_effect_us"] = None if has_different_traffic else _step_effect_us(series, latest)
        # This orders the rows that have no effect per step.
        row["_total_change_us"] = abs(row.get("new_us", 0) - row.get("base_us", 0)) * _mean_calls(series, latest)
        remarks = _remarks(series, latest) if all(map(series.times, latest)) else []
        row["note"] = "; ".join(filter(None, (row.get("note"), *remarks)))
    rows.sort(key=lambda row: (-abs(row["step_effect_us"] or 0), -row["_total_change_us"]))
    return frame(rows, [*_KEY_COLUMNS, *verdicts.COLUMNS, *_DETAIL_COLUMNS])


def _step_effect_us(series: matching.Series, sides: Sides) -> float | None:
    """Returns the change in the row's own time per step. A side that lacks the row counts as zero."""
    before_us, after_us = (series.mean("own_step_us", side) if series.times(side) else 0.0 for side in sides)
    return None if before_us is None or after_us is None else after_us - before_us


def _mean_calls(series: matching.Series, sides: Sides) -> float:
    """Returns the calls per run.

    A benchmark's calls are repetitions, so they count as one, as does an unknown number.
    """
    calls = series.mean("calls", [*sides[0], *sides[1]])
    return calls if calls and series.example["timing"] != "benchmark" else 1


def _calls_per_step(series: matching.Series, run_ids: list[int]) -> float | None:
    calls = series.mean("calls", run_ids)
    steps = series.mean("steps", run_ids)
    return calls / steps if calls and steps else None


def _remarks(series: matching.Series, sides: Sides) -> list[str]:
    base_ids, new_ids = sides
    remarks = []
    if series.has_several_grids:
        base_shapes, new_shapes = (", ".join(sorted(series.values("shape", side))) for side in sides)
        remarks.append(f"{base_shapes} → {new_shapes}")
    if series.values("kernels", base_ids) != series.values("kernels", new_ids):
        remarks.append("different kernels")
    if any("overlapped" in flags for flags in series.values("flags", base_ids + new_ids)):
        remarks.append("overlapped: its time includes waiting")
    base_calls = _calls_per_step(series, base_ids)
    new_calls = _calls_per_step(series, new_ids)
    if base_calls and new_calls and abs(new_calls / base_calls - 1) > _MAX_CALL_DIFFERENCE:
        remarks.append(f"{base_calls:.3g} → {new_calls:.3g} calls per step")
    return remarks
