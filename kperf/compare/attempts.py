"""The attempts at a problem. Each is one solution that `kperf bench` measured, stored as a run with these keys."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.queries import implementations
from kperf.queries.frames import Record, frame, query, records
from kperf.records import shapes

REFERENCE = "reference"
# Outcomes. Only a correct attempt is ranked.
CORRECT, WRONG, FAILED, UNCHECKED = "correct", "wrong", "failed", "unchecked"
# Verdicts against the best attempt before it.
FIRST, NEW_BEST, NOT_PROVEN, SLOWER, UNCHANGED = "first", "new best", "not proven", "slower", "unchanged"
_KEYS = {
    "number": "attempt",
    "outcome": "attempt_outcome",
    "verdict": "attempt_verdict",
    "note": "attempt_note",
    "change_pct": "attempt_change_pct",
    "sha256": "solution_sha256",
    "copy": "solution_copy",
    "problem_sha256": "problem_sha256",
}
_HISTORY_COLUMNS = (
    "label attempt run solution solution_sha256 outcome workloads time_us speedup sol_pct verdict change_pct is_best"
    " note hardware solution_copy"
)


class Timing(NamedTuple):
    """A solution's times on one workload. Each is the median over the attempt's processes."""

    time_us: float
    wall_us: float | None = None
    reference_us: float | None = None
    reference_wall_us: float | None = None
    sol_pct: float | None = None
    host_limited: bool = False

    @classmethod
    def of(cls, own: Sequence[Record], reference: Sequence[Record]) -> "Timing":
        return cls(
            time_us=statistics.median(row["time_us"] for row in own),
            wall_us=_median(row.get("wall_us") for row in own),
            reference_us=_median(row["time_us"] for row in reference),
            reference_wall_us=_median(row.get("wall_us") for row in reference),
            sol_pct=_median(row.get("sol_pct") for row in own),
            host_limited=any(row.get("host_limited") for row in own),
        )


@dataclass
class Attempt:
    label: str
    solution: str
    sha256: str
    problem_sha256: str
    number: int = 0
    outcome: str = UNCHECKED
    verdict: str | None = None
    note: str | None = None  # why it is not correct, or the evidence for its verdict
    change_pct: float | None = None  # of its time, against the best attempt before it
    copy: str | None = None  # the path of the copy of its source
    run: str = ""
    gpu: str | None = None
    regime: str = ""
    timings: dict[str, Timing] = field(default_factory=dict)  # by shape

    def record_keys(self) -> Record:
        return {key: getattr(self, name) for name, key in _KEYS.items()}

    def geomean(self, name: str, only: Collection[str] | None = None) -> float | None:
        """Returns the geometric mean of a field of `Timing` over its workloads, or over `only` these."""
        values = [getattr(self.timings[shape], name) for shape in only or self.timings]
        return statistics.geometric_mean(values) if values and all(values) else None

    def speedup(self, only: Collection[str] | None = None) -> float | None:
        if self.outcome != CORRECT:
            return None
        return _ratio(self.geomean("reference_us", only), self.geomean("time_us", only))

    @property
    def is_host_limited(self) -> bool:
        return any(timing.host_limited for timing in self.timings.values())

    @property
    def beats_reference(self) -> bool:
        wall_speedup = _ratio(self.geomean("reference_wall_us"), self.geomean("wall_us"))
        is_held_back = self.is_host_limited and wall_speedup is not None and wall_speedup <= 1
        speedup = self.speedup()
        return speedup is not None and speedup > 1 and not is_held_back

    def row(self) -> Record:
        """Returns its row of a history. An attempt that is not correct has no figures."""
        is_correct = self.outcome == CORRECT
        return {
            "label": self.label,
            "attempt": self.number,
            "run": self.run,
            "solution": self.solution,
            "solution_sha256": self.sha256,
            "outcome": self.outcome,
            "workloads": len(self.timings),
            "time_us": self.geomean("time_us") if is_correct else None,
            "speedup": self.speedup(),
            "sol_pct": _median(timing.sol_pct for timing in self.timings.values()) if is_correct else None,
            "verdict": self.verdict,
            "change_pct": self.change_pct,
            "note": self.note,
            "hardware": self.gpu,
            "solution_copy": self.copy,
        }


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def timings_of(rows: Iterable[Record], solution: str) -> dict[str, Timing]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["impl"], row["shape"]].append(row)
    return {
        shape: Timing.of(own, grouped.get((REFERENCE, shape), []))
        for (impl, shape), own in grouped.items()
        if impl == solution
    }


def stored(connection: Connection, label: str, locate: Callable[[str], Path]) -> list[Attempt]:
    """Returns the attempts at a problem, oldest first, also those whose run a later one of its name replaced.

    `locate` turns a path that the database stores into one that can be opened.
    """
    rows = records(
        query(
            connection,
            "SELECT m.id, m.run_id, r.name AS run, r.subject, m.impl, m.shape, m.gpu, m.regime, m.time_us, f.sol_pct "
            "FROM measurement m JOIN run r ON r.id = m.run_id JOIN measurement_floor f ON f.measurement_id = m.id "
            "JOIN measurement_key k ON k.measurement_id = m.id AND k.key = 'solution_sha256' "
            "WHERE m.label = :label AND r.subject IS NOT NULL ORDER BY m.id",
            label=label,
        )
    )
    run_ids = {row["run_id"] for row in rows}
    keys = implementations.record_keys(connection, run_ids, [*_KEYS.values(), *implementations.HOST_KEYS])
    by_attempt = defaultdict(list)
    for row in rows:
        its_keys = keys[row["id"]]
        if isinstance(its_keys.get("attempt"), int):
            by_attempt[its_keys["attempt"], its_keys["solution_sha256"]].append(row | its_keys)
    attempts = []
    for its_rows in by_attempt.values():
        first = its_rows[0]
        fields: Record = {name: first.get(key) for name, key in _KEYS.items()}
        fields["copy"] = str(locate(str(fields["copy"])))
        attempts.append(
            Attempt(
                label,
                first["subject"],
                **fields,
                run=first["run"],
                gpu=first["gpu"],
                regime=first["regime"],
                timings=timings_of(its_rows, first["subject"]),
            )
        )
    return attempts


def best_for(attempt: Attempt, earlier: Sequence[Attempt]) -> Attempt | None:
    """Returns the attempt to beat: the best on the same problem and GPU that ran all of this one's workloads."""
    refuted = {(other.sha256, other.problem_sha256) for other in earlier if other.outcome == WRONG}
    champions = {
        frozenset(other.timings): other  # the last one for each set of workloads
        for other in earlier
        if other.verdict in (FIRST, NEW_BEST)
        and (other.problem_sha256, other.gpu, other.regime) == (attempt.problem_sha256, attempt.gpu, attempt.regime)
        and (other.sha256, other.problem_sha256) not in refuted
        and other.timings.keys() >= attempt.timings.keys()
    }
    if not attempt.timings:  # it did not run
        return max(champions.values(), key=lambda other: len(other.timings), default=None)
    return min(champions.values(), key=lambda other: other.geomean("time_us", attempt.timings) or 0, default=None)


def history(attempts: Sequence[Attempt], shape: str | None = None) -> pd.DataFrame:
    """Returns a row for each attempt. With a shape, its figures are those of the matching workloads."""
    best_ids = {id(best_for(attempt, attempts)) for attempt in attempts}
    rows = []
    for attempt in attempts:
        timings = {key: timing for key, timing in attempt.timings.items() if shapes.includes(key, shape or "")}
        rows.append(replace(attempt, timings=timings).row() | {"is_best": id(attempt) in best_ids})
    return frame(rows, _HISTORY_COLUMNS.split())


class Score(NamedTuple):
    """A suite's score. Each problem counts with its fastest correct solution."""

    problems: int
    correct: int
    correct_pct: float
    fast_1_pct: float  # of all problems, those that are correct and faster than the reference
    geomean_speedup: float | None  # of the correct ones
    median_sol_pct: float | None


def score(labels: Collection[str], attempts: Iterable[Attempt]) -> Score:
    correct = [attempt for attempt in attempts if attempt.outcome == CORRECT]
    ranked = sorted(correct, key=lambda attempt: (attempt.beats_reference, attempt.speedup() or 0))
    fastest = list({attempt.label: attempt for attempt in ranked}.values())
    speedups = [speedup for attempt in fastest if (speedup := attempt.speedup())]
    return Score(
        problems=len(labels),
        correct=len(fastest),
        correct_pct=100 * len(fastest) / len(labels),
        fast_1_pct=100 * sum(attempt.beats_reference for attempt in fastest) / len(labels),
        geomean_speedup=statistics.geometric_mean(speedups) if speedups else None,
        median_sol_pct=_median(attempt.row()["sol_pct"] for attempt in fastest),
    )
