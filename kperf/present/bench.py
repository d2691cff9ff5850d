"""Renders the result of `kperf bench`, and the history of the attempts at a problem."""

import shlex
from collections.abc import Sequence
from itertools import groupby

import pandas as pd

from kperf.compare import attempts
from kperf.compare.attempts import Attempt, Score
from kperf.compare.bench_result import CAUSE_COLUMNS, FAILED, BenchResult
from kperf.present import implementations
from kperf.present.document import Block, Heading, Table, WithCode
from kperf.present.summary import Summary
from kperf.queries.frames import Record, records
from kperf.wording import count, duration, estimate, percent, speedup

_OF_A_WORKLOAD = (
    *("op", "workload", "dtype", "subject", "time_us", "wall_us", "reference_us", "speedup", "best_other"),
    *("best_other_us", "ratio", "floor_us", "sol_pct", "bound", "id", "problem"),
)
_OF_AN_ATTEMPT = ("attempt", "solution", "outcome", "verdict", "time_us", "speedup", "sol_pct", "change_pct", "note")
_OF_THE_BEST = ("solution", "time_us", "speedup", "sol_pct", "solution_copy")
_PROBLEM_COLUMNS = "id op subject workload dtype time_us wall_us reference_us speedup ratio_band floor_us sol_pct bound"
_HISTORY_COLUMNS = "attempt solution solution_sha256 outcome workloads time_us speedup sol_pct verdict note"
_MAX_KERNELS = 5  # of one call, in a summary
_MAX_KERNEL_NAME = 80
_MAX_LEADING_FAILURES = 10  # so that a long list of failures leaves room for the attempts


def attempt_sentence(attempt: Attempt) -> str:
    start = f"Attempt {attempt.number} at {attempt.label}, {attempt.solution},"
    if attempt.outcome != attempts.CORRECT:
        what = {attempts.WRONG: "is wrong", attempts.FAILED: "failed"}.get(attempt.outcome, "could not be checked")
        return f"{start} {what}: {attempt.note}".removesuffix(".") + "."
    verdict = {
        attempts.FIRST: "It is the one to beat",
        attempts.NEW_BEST: "It is the new best",
        attempts.SLOWER: "It is slower than the best",
        attempts.UNCHANGED: "It is the best, measured again",
    }.get(str(attempt.verdict), "It is not proven faster than the best")
    return f"{start} is correct: {_figures(attempt.row())}. {': '.join(filter(None, (verdict, attempt.note)))}."


def _figures(row: Record) -> str:
    parts = [duration(row["time_us"])] if row["time_us"] else []
    if row["speedup"]:
        parts.append(f"{speedup(row['speedup'])} the reference's speed")
    if row["sol_pct"]:
        parts.append(f"{percent(row['sol_pct'])} of the speed of light")
    return ", ".join(parts)


def _best_sentence(row: Record) -> str:
    return f"The best is attempt {row['attempt']} ({_figures(row)}). Its source is in {row['solution_copy']}."


def score_sentence(score: Score) -> str:
    parts = [f"fast_1 is {percent(score.fast_1_pct)}"]
    if score.geomean_speedup:
        parts.append(f"the geometric-mean speed-up is {speedup(score.geomean_speedup)}")
    if score.median_sol_pct:
        parts.append(f"the median SOL is {percent(score.median_sol_pct)}")
    solved = f"Correct on {score.correct:,} of {count(score.problems, 'problem')} ({percent(score.correct_pct)})"
    return f"{solved}; {', '.join(parts)}."


def page(result: BenchResult) -> list[Block]:
    rows = records(result.workloads)
    has_problems = result.attempts or any(row["subject"] == attempts.REFERENCE for row in rows)
    if has_problems:
        blocks: list[Block] = [Table.of(rows, _PROBLEM_COLUMNS.split()), *map(attempt_sentence, result.attempts)]
    else:
        stored = result.workloads[
            (result.workloads["ratio_band"] != FAILED) | result.workloads["alternatives"].map(bool)
        ]
        blocks = implementations.blocks(stored, False) if len(stored) else []
    attempted = {(attempt.label, attempt.solution) for attempt in result.attempts}
    unexplained = [row for row in rows if row["problem"] and (row["op"], row["subject"]) not in attempted]
    if unexplained:
        blocks += [Heading("Not ranked:", 3), Table.of(unexplained, ["op", "workload", "dtype", "subject", "problem"])]
    for row in rows:
        blocks += _cause_blocks(row) if row.get("cause") else []
    if without_cause := [row for row in rows if row.get("has_counters") and not row["cause"]]:
        blocks.append(f"In {count(len(without_cause), 'workload')}, the counters show nothing that would save 10 %.")
    if result.score:
        return [*blocks, score_sentence(result.score)]
    return [*blocks, *(_best_sentence(best.row()) for best in result.best if best not in result.attempts)]


def _cause_blocks(row: Record) -> list[Block]:
    workload = " ".join(filter(None, (row["op"], row["workload"], row["dtype"])))
    gain = f"{estimate(row['gain_us'])} ({estimate(row['gain_low_us'])} to {estimate(row['gain_high_us'])})"
    return [
        Heading(f"{row['subject']} on {workload}", 3),
        WithCode(f"{row['cause']}. {row['evidence']}"),
        *([": ".join(filter(None, (row["site"], row["source_line"])))] if row["site"] else []),
        WithCode(f"Change: {row['change']}"),
        f"Gain: about {gain} of its {duration(row['time_us'])}.",
    ]


def summary(result: BenchResult) -> Summary:
    rows = [row for row in records(result.workloads) if row["ratio_band"] != FAILED]
    rows.sort(key=lambda row: (row["correct"] is not False, row["ratio"] or float("inf")))
    if result.problems:
        verdict, headline = "fail", result.problems[0]
    elif result.is_checked and rows:
        verdict, headline = "pass", f"All results are correct, on {count(len(rows), 'workload')}."
    else:
        verdict, headline = "inconclusive", "Nothing failed, but not every result was checked."
    if result.score:
        headline = score_sentence(result.score)
    elif result.attempts and not result.problems:
        leader = next((attempt for attempt in result.attempts if attempt in result.best), result.attempts[0])
        headline = attempt_sentence(leader)
    failures = [{"verdict": "failed", "problem": problem} for problem in result.problems]
    return Summary(
        verdict,
        headline,
        items=[
            *([result.score._asdict()] if result.score else []),
            *failures[:_MAX_LEADING_FAILURES],
            *(_attempt_item(attempt) for attempt in result.attempts),
            *(_best_item(best) for best in result.best if not result.score),
            *failures[_MAX_LEADING_FAILURES:],
            *map(_workload_item, rows),
        ],
        warnings=[warning for warning in result.warnings if warning not in result.problems],
        next=[shlex.join(command) for command in result.next],
    )


def _attempt_item(attempt: Attempt) -> Record:
    row = attempt.row()
    return {"op": attempt.label} | {name: row[name] for name in _OF_AN_ATTEMPT}


def _best_item(best: Attempt) -> Record:
    row = best.row()
    return {"op": best.label, "best_attempt": best.number} | {name: row[name] for name in _OF_THE_BEST}


def _workload_item(row: Record) -> Record:
    item = {name: row[name] for name in _OF_A_WORKLOAD}
    if row.get("has_counters"):
        item |= {name: row[name] for name in CAUSE_COLUMNS} | {"has_counters": True}
    if row["host_limited"]:
        item |= {"host_limited": True, "host_us": row["host_us"]}
    if len(row["alternatives"]) > 1:
        item["alternatives_us"] = row["alternatives"]
    if row["kernels"]:
        item["kernels"] = _largest_kernels(row["kernels"])
    return item


def _largest_kernels(kernels: Sequence[Record]) -> list[Record]:
    shown = [kernel | {"name": kernel["name"][:_MAX_KERNEL_NAME]} for kernel in kernels[:_MAX_KERNELS]]
    if rest := kernels[_MAX_KERNELS:]:
        totals = {name: round(sum(kernel[name] for kernel in rest), 2) for name in ("launches", "time_us")}
        shown.append({"name": count(len(rest), "other kernel"), **totals})
    return shown


def history(table: pd.DataFrame) -> list[Block]:
    blocks: list[Block] = []
    for label, grouped in groupby(records(table), lambda row: row["label"]):
        rows = list(grouped)
        columns = _HISTORY_COLUMNS.split() + (["hardware"] if len({row["hardware"] for row in rows}) > 1 else [])
        blocks += [Heading(f"{label}: {count(len(rows), 'attempt')}", 3), Table.of(rows, columns)]
        blocks += [_best_sentence(row) for row in rows if row["is_best"]] or ["No attempt is correct yet."]
    return blocks
