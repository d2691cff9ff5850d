"""Decides which runs are of the same program, perhaps before and after a change."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import pandas as pd

from kperf.compare.matching import bare_label, without_grid
from kperf.queries.frames import records
from kperf.records import families, shapes
from kperf.records.runs import Row

_MIN_COMMON_SHARE = 0.5  # of their time, which two runs of one program have in common
_MIN_COMMON_SHARE_IF_RENAMED = 0.9  # runs with unrelated names need more to count as repeats
_MAX_CALL_DIFFERENCE = 0.1  # within this, two runs call a kernel equally often
_DTYPE_KEYS = re.compile(r"(?<!\S)\w*(dtype|causal)=\S+|:[a-z]+\d*")

RunIds = list[int]
Work = dict[Hashable, float]  # the time in µs of each op and shape, in any precision


def is_one_program(rows: Sequence[Row], other_rows: Sequence[Row]) -> bool:
    """Returns whether most of the work of at least one side is also on the other, in any precision or kernel.

    If a side has no shapes, it must instead run the same kernels equally often.
    """
    if len({row.model for row in (*rows, *other_rows)} - {None}) > 1:
        return False
    return max(_common_share(rows, other_rows), _common_share(other_rows, rows)) >= _MIN_COMMON_SHARE


def work_of(table: pd.DataFrame) -> Work:
    work: Work = defaultdict(float)
    for row in records(table):
        shape = shapes.match_key(_DTYPE_KEYS.sub("", without_grid(row["shape"])))
        work[bare_label(row), shape] += row["weight_us"]
    return work


def have_common_work(work: Work, other: Work) -> bool:
    """Returns whether most of the time of at least one side is in work that both have."""
    common = work.keys() & other.keys()
    shares = (sum(side[key] for key in common) >= _MIN_COMMON_SHARE * sum(side.values()) for side in (work, other))
    return bool(common) and any(shares)


def _work_key(row: Row) -> Hashable:
    if row.op:
        return row.family, shapes.match_key(_DTYPE_KEYS.sub("", row.shape))
    return row.kernel or row.label, row.shape


def _calls_per_step(rows: Sequence[Row]) -> dict[str, float]:
    calls_by_kernel: dict[str, float] = defaultdict(float)
    for row in rows:
        calls_by_kernel[row.kernel or row.label] += row.weight / row.steps if row.steps else row.weight
    return calls_by_kernel


def _common_share(rows: Sequence[Row], other_rows: Sequence[Row]) -> float:
    """Returns the share of the time in `rows` whose work is also in `other_rows`.

    If there are GEMMs, convolutions or attention, only they count, because a compiler leaves those unchanged.
    """
    other_work = set(map(_work_key, other_rows))
    calls = _calls_per_step(rows)
    other_calls = _calls_per_step(other_rows)
    other_kernels_with_shapes = {row.kernel for row in other_rows if row.op}

    def is_common(row: Row) -> bool:
        if _work_key(row) in other_work:
            return True
        kernel = row.kernel or row.label
        only_one_side_has_shapes = bool(row.op) != (row.kernel in other_kernels_with_shapes)
        return only_one_side_has_shapes and abs(other_calls[kernel] / calls[kernel] - 1) < _MAX_CALL_DIFFERENCE

    decisive = [row for row in rows if row.family in families.MATRIX] or rows
    total_us = sum(row.weight_us for row in decisive)
    return sum(row.weight_us for row in decisive if is_common(row)) / total_us if total_us else 0


class _Usage(NamedTuple):
    time_share: float = 0
    calls_per_step: float = 0


class _Fingerprint(NamedTuple):
    stem: str
    models: frozenset[str]
    rows: dict[Hashable, _Usage]

    def similarity(self, other: "_Fingerprint") -> float:
        """Returns a value from 0 to 1. Call counts matter, because a deeper model has the same rows with more calls."""
        if self.models != other.models:
            return 0
        if not self.rows and not other.rows:
            return 1
        common_share = 0.0
        for key, usage in self.rows.items():
            if (other_usage := other.rows.get(key)) is not None:
                fewer_calls, more_calls = sorted((usage.calls_per_step, other_usage.calls_per_step))
                common_share += max(usage.time_share, other_usage.time_share) * fewer_calls / more_calls
        return min(common_share, 1)

    def is_repeat_of(self, other: "_Fingerprint") -> bool:
        return self.similarity(other) >= (
            _MIN_COMMON_SHARE if self.stem == other.stem else _MIN_COMMON_SHARE_IF_RENAMED
        )


def stem(name: str) -> str:
    """Returns a run's name without the counter that repeats have."""
    return re.sub(r"[-_.]?(?<!\d)\d{1,2}$", "", name)


def _fingerprint(run_rows: pd.DataFrame, serving_regimes: set[str]) -> _Fingerprint:
    # A benchmark's rows do not add up to a program.
    is_traced = (run_rows["timing"] != "benchmark") & run_rows["calls"].notna()
    traced = records(run_rows[is_traced]) if is_traced.any() else []
    total_us = sum(row["weight_us"] for row in traced)
    usages: dict[Hashable, _Usage] = {}
    for row in traced:
        is_serving = row["regime"] in serving_regimes  # then the shapes and the calls follow the traffic
        key = bare_label(row) if is_serving else (row["regime"], bare_label(row), row["shape"])
        so_far = usages.get(key, _Usage())
        usages[key] = _Usage(
            time_share=so_far.time_share + (row["weight_us"] / total_us if total_us else 0),
            calls_per_step=so_far.calls_per_step + row["calls"] / row["steps"]
            if row["steps"] and not is_serving
            else 1,
        )
    return _Fingerprint(stem(run_rows["run"].iloc[0]), frozenset(run_rows["model"].dropna()), usages)


def names_by_run(table: pd.DataFrame, groups: Mapping[int, Hashable], serving_regimes: set[str]) -> dict[int, str]:
    """Returns the name of each run's program. All are "" unless one group, such as a commit, has several programs."""
    fingerprints = {
        int(rows["run_id"].iloc[0]): _fingerprint(rows, serving_regimes) for _, rows in table.groupby("run_id")
    }
    repeats_by_group: dict[Hashable, list[RunIds]] = defaultdict(list)
    for run, fingerprint in sorted(fingerprints.items(), reverse=True):
        repeat_sets = repeats_by_group[groups[run]]
        if repeats := next((runs for runs in repeat_sets if fingerprint.is_repeat_of(fingerprints[runs[0]])), None):
            repeats.append(run)
        else:
            repeat_sets.append([run])
    if all(len(repeat_sets) == 1 for repeat_sets in repeats_by_group.values()):
        return dict.fromkeys(fingerprints, "")
    programs: list[RunIds] = []
    for repeat_sets in sorted(repeats_by_group.values(), key=len, reverse=True):
        _add_to_programs(programs, repeat_sets, fingerprints)
    runs_by_name: dict[str, RunIds] = {}
    models_are_distinct = len({fingerprints[runs[0]].models for runs in programs}) == len(programs)
    for runs in programs:
        fingerprint = fingerprints[runs[0]]
        model_name = "+".join(sorted(fingerprint.models)) if models_are_distinct else ""
        name = model_name or fingerprint.stem or "program"
        if name in runs_by_name:
            name = f"{name} ({len(runs_by_name) + 1})"
        runs_by_name[name] = runs
    return {run: name for name, runs in runs_by_name.items() for run in runs}


def _add_to_programs(
    programs: list[RunIds], repeat_sets: list[RunIds], fingerprints: Mapping[int, _Fingerprint]
) -> None:
    """Adds each set of repeats to its most similar program, or as a new program. No two sets join the same one."""
    candidates = []
    for set_index, runs in enumerate(repeat_sets):
        for program_index, program in enumerate(programs):
            fingerprint = fingerprints[runs[0]]
            other = fingerprints[program[0]]
            if similarity := fingerprint.similarity(other):
                name_similarity = SequenceMatcher(None, fingerprint.stem, other.stem).ratio()
                candidates.append((similarity, name_similarity, set_index, program_index))
    program_by_set: dict[int, int] = {}
    for _, _, set_index, program_index in sorted(candidates, reverse=True):
        if set_index not in program_by_set and program_index not in program_by_set.values():
            program_by_set[set_index] = program_index
    for set_index, runs in enumerate(repeat_sets):
        if set_index in program_by_set:
            programs[program_by_set[set_index]] += runs
        else:
            programs.append(list(runs))
