"""Which runs are of one program, perhaps before and after a change."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import pandas as pd

from kperf.compare.matching import bare_label
from kperf.queries.frames import records
from kperf.records import families, shapes
from kperf.records.runs import Row

_IN_COMMON = 0.5
_IDENTICAL = 0.9  # what runs with unrelated names must share to be repeats
_TYPES = re.compile(r"(?<!\S)\w*(dtype|causal)=\S+|:[a-z]+\d*")


def is_one_program(ours: Sequence[Row], theirs: Sequence[Row]) -> bool:
    """A change leaves most of the work of at least one side as it was, in whatever type and kernel it is done.

    Where a side has no shapes, it must run the same kernels equally often.
    """
    if len({row.model for row in (*ours, *theirs)} - {None}) > 1:
        return False
    return max(_shared(ours, theirs), _shared(theirs, ours)) >= _IN_COMMON


def _work(row: Row) -> Hashable:
    if row.op:
        return row.family, shapes.match_key(_TYPES.sub("", row.shape))
    return row.kernel or row.label, row.shape


def _kernel_calls(rows: Sequence[Row]) -> Counter[str]:
    """Per step."""
    found: Counter[str] = Counter()
    for row in rows:
        found[row.kernel or row.label] += row.weight / (row.steps or 1)  # type: ignore[assignment]
    return found


def _shared(ours: Sequence[Row], theirs: Sequence[Row]) -> float:
    """The share of our time in rows that they have too.

    Matrix ops decide where there are any: a compiler keeps those.
    """
    work, our_calls, their_calls = set(map(_work, theirs)), _kernel_calls(ours), _kernel_calls(theirs)
    has_shapes = {row.kernel for row in theirs if row.op}

    def is_shared(row: Row) -> bool:
        kernel = row.kernel or row.label
        is_like_for_like = bool(row.op) == (row.kernel in has_shapes)
        return _work(row) in work or (not is_like_for_like and abs(their_calls[kernel] / our_calls[kernel] - 1) < 0.1)

    rows = [row for row in ours if row.family in families.MATRIX] or ours
    return sum(row.weight_us for row in rows if is_shared(row)) / (sum(row.weight_us for row in rows) or 1)


class _Content(NamedTuple):
    stem: str
    models: frozenset[str]
    rows: dict[Hashable, tuple[float, float]]  # each one's share of the time, and its calls per step

    def likeness(self, other: "_Content") -> float:
        """From 0 to 1. A deeper model has the same rows, but more calls of them."""
        if self.models != other.models:
            return 0
        both = [(ours, other.rows[key]) for key, ours in self.rows.items() if key in other.rows]
        shared = sum(max(a[0], b[0]) * min(a[1], b[1]) / max(a[1], b[1]) for a, b in both)
        return min(shared, 1) if self.rows or other.rows else 1

    def is_repeat_of(self, other: "_Content") -> bool:
        return self.likeness(other) >= (_IN_COMMON if self.stem == other.stem else _IDENTICAL)


def stem(name: str) -> str:
    """A run's name without the counter that repeats have."""
    return re.sub(r"[-_.]?(?<!\d)\d{1,2}$", "", name)


def _content(own: pd.DataFrame, served: set[str]) -> _Content:
    """A benchmark's rows are no whole, and in a regime that is `served` the shapes follow the traffic."""
    parts = own[(own["timing"] != "benchmark") & own["calls"].notna()]
    rows: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0, 0))
    total_us = parts["weight_us"].sum() or 1
    for row in records(parts):
        is_served = row["regime"] in served
        key = bare_label(row) if is_served else (row["regime"], bare_label(row), row["shape"])
        calls = rows[key][1] + row["calls"] / row["steps"] if row["steps"] and not is_served else 1
        rows[key] = rows[key][0] + row["weight_us"] / total_us, calls
    return _Content(stem(own["run"].iloc[0]), frozenset(own["model"].dropna()), dict(rows))


def of_runs(table: pd.DataFrame, groups: Mapping[int, Hashable], served: set[str]) -> dict[int, str]:
    """A name for each run's program. It is "" for all unless one of the groups, such as a commit, holds several."""
    contents = {int(own["run_id"].iloc[0]): _content(own, served) for _, own in table.groupby("run_id")}
    repeats: dict[Hashable, list[list[int]]] = defaultdict(list)
    for run, content in sorted(contents.items(), reverse=True):
        own = repeats[groups[run]]
        if (same := next((each for each in own if content.is_repeat_of(contents[each[0]])), None)) is None:
            own.append(same := [])
        same.append(run)
    if all(len(own) == 1 for own in repeats.values()):
        return dict.fromkeys(contents, "")
    programs: list[list[int]] = []
    for own in sorted(repeats.values(), key=len, reverse=True):
        _join(programs, own, contents)
    names: dict[str, list[int]] = {}
    has_models = len({contents[runs[0]].models for runs in programs}) == len(programs)
    for runs in programs:
        first = contents[runs[0]]
        name = (has_models and "+".join(sorted(first.models))) or first.stem or "program"
        names[f"{name} ({len(names) + 1})" if name in names else name] = runs
    return {run: name for name, runs in names.items() for run in runs}


def _join(programs: list[list[int]], offered: list[list[int]], contents: Mapping[int, _Content]) -> None:
    """Adds each set of repeats to the program that it is most like, and no two to the same one."""
    pairs = []
    for place, runs in enumerate(offered):
        for number, program in enumerate(programs):
            ours, theirs = contents[runs[0]], contents[program[0]]
            if ours.models == theirs.models:
                pairs.append(
                    (ours.likeness(theirs), SequenceMatcher(None, ours.stem, theirs.stem).ratio(), place, number)
                )
    joined: dict[int, int] = {}
    for likeness, _, place, number in sorted(pairs, reverse=True):
        if likeness and place not in joined and number not in joined.values():
            joined[place] = number
    for place, runs in enumerate(offered):
        if place in joined:
            programs[joined[place]] += runs
        else:
            programs.append(list(runs))
