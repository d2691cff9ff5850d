"""Judges each solution against the best attempt so far. One that looks faster is timed beside it in fresh processes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kperf.compare import attempts
from kperf.compare.attempts import Attempt
from kperf.gpu.bench.problems.catalog import Catalog, Problem
from kperf.runner.bench.bench_sweeps import BenchOptions, Sweep
from kperf.stats import paired
from kperf.stats.difference import MIN_RUNS, Rules

_MIN_CHANGE_PCT = Rules().min_change_pct
_MAX_PROCESSES = 6  # unless --repeat asks for more
_BEST = "best"


def set_outcome(attempt: Attempt, sweeps: Sequence[Sweep]) -> None:
    """Sets the outcome from the sweeps of its problem. The worst one on any workload counts."""
    failures = [failure for sweep in sweeps for failure in sweep.failures()]
    failures = [failure for failure in failures if failure["impl"] in (attempt.solution, None)]
    rows = [row for sweep in sweeps for row in sweep.rows if row["impl"] == attempt.solution]
    wrong = [row for row in rows if row["correct"] is False]
    unchecked = [row for row in rows if row["unchecked"] or not row["correct"]]
    if failures:
        attempt.outcome, attempt.note = attempts.FAILED, failures[0]["problem"]
    elif wrong:
        attempt.outcome, attempt.note = attempts.WRONG, wrong[0]["notes"]
    elif unchecked:
        attempt.outcome, attempt.note = attempts.UNCHECKED, unchecked[0]["unchecked"]
    elif not sweeps or any(sweep.done < len(sweep.workloads or ()) for sweep in sweeps):
        attempt.outcome, attempt.note = attempts.UNCHECKED, "the run was interrupted"
    else:
        attempt.outcome = attempts.CORRECT
    if attempt.outcome != attempts.CORRECT:
        attempt.verdict = attempt.change_pct = None


@dataclass
class Challenge:
    attempt: Attempt
    best: Attempt
    problem: Problem  # with only these two solutions
    sweeps: list[Sweep] = field(default_factory=list)
    is_open: bool = True

    @property
    def best_name(self) -> str:
        return list(self.problem.solutions)[-1]


def first_look(attempt: Attempt, best: Attempt | None) -> bool:
    """Sets the verdict that the stored times allow, and returns whether the attempt may be a new best."""
    if best is None:
        attempt.verdict = attempts.FIRST
        return False
    if attempt.sha256 == best.sha256:
        attempt.verdict, attempt.note = attempts.UNCHANGED, f"it has the source of attempt {best.number}"
        return False
    measure = _measures(attempt, best)[0]
    attempt.change_pct = _change_pct(attempt.geomean(measure), best.geomean(measure, attempt.timings))
    # Against the reference too, since the GPU may be slower now than it was for the best attempt.
    relative_pct = _change_pct(best.speedup(attempt.timings), attempt.speedup())
    if attempt.change_pct > _MIN_CHANGE_PCT:
        attempt.verdict = attempts.SLOWER
    else:
        attempt.verdict = attempts.NOT_PROVEN
    basis = "wall time" if measure == "wall_us" else "time"
    attempt.note = f"its {basis} is {attempt.change_pct:+z.1f} % against attempt {best.number}'s, without confirmation"
    return min(attempt.change_pct, relative_pct) < -_MIN_CHANGE_PCT


def _measures(attempt: Attempt, best: Attempt) -> list[str]:
    """Returns the times in which it must be faster. GPU time alone flatters a solution that waits for the host."""
    if attempt.geomean("wall_us") and best.geomean("wall_us"):
        if attempt.is_host_limited:
            return ["time_us", "wall_us"]
        if best.is_host_limited:
            return ["wall_us"]
    return ["time_us"]


def _change_pct(new: float | None, old: float | None) -> float:
    return 100 * (new / old - 1) if new and old else 0


def challenge(attempt: Attempt, best: Attempt, problem: Problem, best_copy: Path) -> Challenge:
    with_both = replace(problem, solutions={attempt.solution: problem.solutions[attempt.solution]})
    with_both.add_solution(_BEST, best_copy)
    return Challenge(attempt, best, with_both)


def confirm(
    challenges: Sequence[Challenge], options: BenchOptions, repeat: int, run: Callable[[str, Sweep], None]
) -> None:
    """Sets their verdicts. They are judged only twice, since each further look would give luck another chance."""
    for processes in dict.fromkeys((max(MIN_RUNS, repeat), max(_MAX_PROCESSES, repeat))):
        while waiting := [pair for pair in challenges if pair.is_open and len(pair.sweeps) < processes]:
            catalog = Catalog([pair.problem for pair in waiting])
            sweep = Sweep(options._replace(compile=False), catalog=catalog)
            run(f"confirming, process {len(waiting[0].sweeps) + 1}", sweep)
            for pair in waiting:
                pair.sweeps.append(sweep.part(pair.problem.name))
                _check_outcomes(pair)
        for pair in challenges:
            if pair.is_open:
                _judge(pair)


def _check_outcomes(pair: Challenge) -> None:
    set_outcome(pair.attempt, pair.sweeps)
    best_now = replace(pair.best, solution=pair.best_name)
    set_outcome(best_now, pair.sweeps)
    if pair.attempt.outcome != attempts.CORRECT:
        pair.is_open = False
    elif best_now.outcome != attempts.CORRECT:
        pair.is_open = False
        pair.attempt.verdict = attempts.FIRST
        pair.attempt.note = (
            f"the search starts again, since attempt {pair.best.number} no longer passes: {best_now.note}"
        )


def _judge(pair: Challenge) -> None:
    attempt = pair.attempt
    pooled_by_measure = {measure: _pooled(pair, measure) for measure in _measures(attempt, pair.best)}
    # The measure in which it does worst decides.
    measure, pooled = max(pooled_by_measure.items(), key=lambda item: item[1].high_pct or 0)
    if pooled.verdict == "faster" and pooled.is_beyond_min_change:
        attempt.verdict = attempts.NEW_BEST
    else:
        attempt.verdict = attempts.SLOWER if pooled.verdict == "slower" else attempts.NOT_PROVEN
    pair.is_open = attempt.verdict == attempts.NOT_PROVEN and (pooled.low_pct or 0) < -pooled.threshold_pct
    attempt.change_pct = pooled.change_pct
    attempt.note = (
        f"its {'wall time' if measure == 'wall_us' else 'time'} is {pooled.change_pct:+z.1f} % "
        f"({pooled.low_pct:+z.1f} to {pooled.high_pct:+z.1f}) against attempt {pair.best.number}'s, "
        f"in {pooled.processes} fresh processes"
    )


def _pooled(pair: Challenge, measure: str) -> paired.Pooled:
    def times_us(impl: str) -> Mapping[str, Mapping[int, float]]:
        by_shape: dict[str, dict[int, float]] = defaultdict(dict)
        for process, sweep in enumerate(pair.sweeps):
            for row in sweep.rows:
                if row["impl"] == impl:
                    by_shape[row["shape"]][process] = row.get(measure) or row["time_us"]
        return by_shape

    pooled = paired.pool(times_us(pair.attempt.solution), times_us(pair.best_name), _MIN_CHANGE_PCT)
    assert pooled  # both are correct, so both have a time for every workload
    return pooled
