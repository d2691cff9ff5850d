"""Comparisons, the gate, histories and experiments as pages."""

from collections.abc import Callable

import pandas as pd

from kperf.compare.gate import NO_EVIDENCE, PASS, REGRESSION, Gate
from kperf.compare.run_comparison import Comparison, Runs
from kperf.compare.totals import BUSY_TIME, WALL_TIME
from kperf.present import step_diff
from kperf.present.columns import cell
from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, varying
from kperf.queries.experiments import Detail
from kperf.queries.frames import Record, records
from kperf.wording import count, duration, estimate, place, short_shape, size

VERDICT_COLUMNS = ["base_us", "new_us", "change_pct", "low_pct", "high_pct", "verdict"]
_READING_CELLS = (
    "A negative change means that the arm is faster than the reference, which need not be the control. "
    "An arm is faster or slower if all of its interval is beyond 2 %, and the same if all is within. "
    "That takes three rounds."
)
GAINS_TITLE = "Predicted against measured"
READING_GAINS = (
    "Each remedy comes on top of those kept before it, and its gain is positive if the step gets shorter. "
    "The output's and the gradients' change is relative, against the program as written."
)
CELL_COLUMNS = [
    "params",
    "arm",
    "median_us",
    "geomean_change_pct",
    "low_pct",
    "high_pct",
    "verdict",
    "repeats_faster",
    "repeats",
    "agrees",
    "note",
]
EXPERIMENT_COLUMNS = [
    "experiment",
    "date",
    "decision",
    "cells",
    "disagree",
    "unchecked",
    "empty_logs",
    "change",
    "match",
]
HISTORY_COLUMNS = ["commit_sha", "run", "runs", "time_us", "min_us", "max_us", "step", "change_pct"]
_NEWS, _MOST_NAMED = ("wrong", "slower", "faster"), 4
_TITLES = {PASS: "passed", REGRESSION: "regression", NO_EVIDENCE: "too little evidence"}


def _named(runs: Runs) -> str:
    """Versions of one run are told apart by their commits."""
    are_versions = len({run.name for run in runs}) < len(runs)
    names = [
        f"{run.name} at {cell('commit_sha', run.commit_sha)}" if are_versions and run.commit_sha else run.name
        for run in runs
    ]
    return f"{count(len(names), 'run')}: {', '.join(names if len(names) <= 6 else [*names[:3], '…', names[-1]])}"


def sides(comparison: Comparison) -> str:
    return f"New ({_named(comparison.new)}) against base, the reference ({_named(comparison.base)})."


def method(comparison: Comparison) -> str:
    rules = comparison.terms.rules
    return (
        f"The intervals (from, to) hold for all rows together at {100 * (1 - rules.alpha):g} %. "
        f"A row is faster or slower if all of its interval is beyond {rules.min_change_pct:g} % and one timer tick, "
        "and the same if all is within."
    )


def tally(rows: pd.DataFrame) -> str:
    return ", ".join(f"{n} {verdict}" for verdict, n in rows["verdict"].value_counts().items()) or "No rows"


def comparison_columns(rows: pd.DataFrame) -> list[str]:
    names = [
        *varying(rows, *(["program"] if "program" in rows else []), "regime", "phase", "workload"),
        "label",
        "shape",
        "impl",
    ]
    return [*names, *VERDICT_COLUMNS, *known(rows, "step_effect_us"), "repeats_faster", "note"]


def step_columns(steps: pd.DataFrame) -> list[str]:
    return [*varying(steps, "program"), "regime", "label", *VERDICT_COLUMNS, "note"]


def steps(comparison: Comparison) -> list[Block]:
    table = Table.of(records(comparison.steps), step_columns(comparison.steps))
    return [Heading("The whole, judged apart:", 3), table] if len(comparison.steps) else []


def row_names(rows: list[Record], among: list[Record]) -> list[tuple[str, str]]:
    """Each row's label, and whatever tells it from the others of that label."""

    def words(row: Record) -> list[str]:
        parts = (row.get(name) for name in ("program", "regime", "phase", "impl", "workload"))
        return " ".join([*filter(None, parts), short_shape(row["shape"] or "")]).split()

    found = []
    for row in rows:
        alike = [words(other) for other in among if other["label"] == row["label"]]
        own = dict.fromkeys(word for word in words(row) if not all(word in other for other in alike))
        found.append((row["label"], " ".join(own)))
    return found


def changed(table: pd.DataFrame) -> list[Record]:
    """The worst news first."""
    return [row for verdict in _NEWS for row in records(table[table["verdict"] == verdict])]


def verdicts(found: Comparison) -> list[tuple[str, str]]:
    """What a comparison opens with: sentences, each with its verdict."""
    said = [("unknown", "There are too few runs for a verdict.")] if found.too_few else []
    every = records(found.rows)
    for verdict in _NEWS:
        rows = [row for row in every if row["verdict"] == verdict]
        named = zip(rows, row_names(rows[:_MOST_NAMED], every), strict=False)
        said += [(verdict, _judged(" ".join(name).strip(), row)) for row, name in named]
        if rows[_MOST_NAMED:]:
            said.append((verdict, f"In all, {len(rows):,} rows are {verdict}."))
    if not said:
        said.append(("same", "No row was found faster or slower."))
    wholes = [row for row in records(found.steps) if row["label"] != BUSY_TIME and row["low_pct"] is not None]
    for row in wholes[:_MOST_NAMED]:
        where = f" of {place(row['program'], row['regime'])}" if len(wholes) > 1 and row["regime"] else ""
        said.append((row["verdict"], _judged(f"The {'step' if row['label'] == WALL_TIME else 'GPU time'}{where}", row)))
    return said


def _judged(name: str, row: Record) -> str:
    if row["verdict"] == "wrong":
        return f"{name} gives a wrong result."
    interval = f"({row['low_pct']:+.1f} to {row['high_pct']:+.1f} %)"
    if row["verdict"] == "unknown":
        return f"{name} has no verdict yet {interval}: it {row['note']}."
    amount = "the same" if row["verdict"] == "same" else f"{abs(row['change_pct']):.1f} % {row['verdict']}"
    return f"{name} is {amount} {interval}."


def rows_table(found: Comparison, rows: list[Record] | None = None) -> Table:
    return Table.of(records(found.rows) if rows is None else rows, comparison_columns(found.rows))


def evidence(found: Comparison, rows: list[Block] | None = None) -> list[Block]:
    """`rows` stands in for the table of all rows. A step whose change may be noise comes last."""
    clear, noisy = (
        [block for each in found.diffs if each.is_noise == is_noise for block in step_diff.blocks(each)]
        for is_noise in (False, True)
    )
    listed = [Heading(f"{tally(found.rows)}:", 3), *(rows or [rows_table(found)])]
    return [sides(found), *clear, *listed, *steps(found), *noisy, method(found)]


def comparison(found: Comparison, rows: list[Block] | None = None) -> list[Block]:
    return [*(text for _, text in verdicts(found)), *evidence(found, rows)]


def conclusion(found: Comparison) -> str:
    """What an experiment keeps of it: the step, where the time moved, the gain and the verdicts."""
    said = [text for each in found.diffs for text in step_diff.summary(each)]
    return " ".join([*said, *(text for _, text in verdicts(found))])


def gate(found: Gate) -> list[Block]:
    blocks: list[Block] = [Heading(f"kperf check: {_TITLES[found.status]}"), *found.failures, *found.warnings]
    if found.comparison:
        blocks += [
            *evidence(found.comparison),
            *(note for note in found.comparison.notes if note not in found.warnings),
        ]
    if len(found.budgets):
        blocks += [Heading("Budgets:", 3), Table.of(records(found.budgets), found.budgets.columns)]
    return blocks


def series_title(row: Record) -> str:
    parts = [row[name] for name in ("label", "shape", "impl", "regime", "phase", "hardware", "model")]
    return " · ".join(filter(None, [*parts, "timed by ncu" if row["timing"] == "ncu" else None]))


def series_choices(every: list[list[Record]]) -> list[str]:
    """Short titles to choose among: a series' last step, and the parts that not all series share."""
    parts = [series_title(points[0]).split(" · ") for points in every]
    shared = set(parts[0]).intersection(*parts)
    found: list[str] = []
    for points, own in zip(every, parts, strict=True):
        marks = [f"{abs(point['change_pct']):.1f} % {point['step']}: " for point in points if point["step"]]
        telling = [part for part in own if part not in shared] or own
        title = "".join(marks[-1:]) + " · ".join(map(short_shape, telling))
        found.append(f"{title} (other kernels, {len(found) + 1})" if title in found else title)
    return found


def stepped(points: list[Record]) -> list[str]:
    found = [
        f"It became {abs(p['change_pct']):.1f} % {p['step']} at {cell('commit_sha', p['commit_sha']) or p['run']} "
        f"({p['low_pct']:+.1f} to {p['high_pct']:+.1f} %)."
        for p in points
        if p["step"]
    ]
    too_few = sum(point["runs"] for point in points) < 6 or len(points) < 2
    return found or ["Too few runs to find a step: it takes three on each side." if too_few else "No step was found."]


def basis(points: list[Record]) -> str:
    """A median moves in ticks, so without this the table would seem to contradict the size of a step."""
    judged = " The times are medians, but steps are judged on trimmed means where the runs are traces."
    return str(points[0]["order"]) + (judged if any(point["step"] for point in points) else "")


def history(table: pd.DataFrame) -> list[Block]:
    blocks: list[Block] = []
    for _, series in table.groupby("series"):
        points = records(series)
        blocks += [Heading(series_title(points[0]), 3), Table.of(points, HISTORY_COLUMNS), *stepped(points)]
        blocks.append(basis(points))
    return blocks or ["No measurement has that label and shape."]


def about(detail: Detail) -> list[tuple[str, str]]:
    fields = ("change", "decision", "date", "commit_sha", "correctness", "conclusion")
    pairs = [(name.removesuffix("_sha").capitalize(), detail.about[name]) for name in fields]
    shown = {detail.about[name] for name in (*fields, "experiment")}
    pairs[1:1] = [(key.replace("_", " ").capitalize(), text) for key, text in detail.texts.items() if text not in shown]
    pairs += [(f"Arm {arm}", text or "(no settings)") for arm, text in detail.arms.items()]
    pairs.append(("Source", f"{detail.about['source_file']}, SHA-256 {detail.about['source_sha256']}"))
    return [(title, text) for title, text in pairs if text]


def warnings(row: Record) -> list[str]:
    """For a row of the list of experiments."""
    notes = {
        "disagree": f"{row['disagree']} of {row['cells']} cells disagree with the times per process.",
        "unchecked": f"{row['unchecked']} of {row['cells']} cells cannot be checked.",
        "empty_logs": f"{row['empty_logs']} of {row['logs']} log hashes are of an empty file: they prove nothing.",
    }
    return [note for name, note in notes.items() if row[name]]


def screen_title(screen: object, reference: object) -> str:
    arm = f"the reference arm is {reference}" if isinstance(reference, str) else "the record names no reference arm"
    return f"{screen or 'All rows'}: {arm}"


def cell_columns(table: pd.DataFrame) -> list[str]:
    optional = ("low_pct", "high_pct", "verdict", "agrees", "note")
    return [name for name in CELL_COLUMNS if name not in optional or table[name].notna().any()]


def cells(table: pd.DataFrame) -> list[Block]:
    blocks: list[Block] = []
    for (screen, reference), own in table.groupby(["screen", "reference"], sort=False, dropna=False):
        blocks += [Heading(screen_title(screen, reference), 3), Table.of(records(own), cell_columns(own))]
    return [*blocks, _READING_CELLS] if blocks else []


def _gain(gain_us: float | None, low_us: float | None, high_us: float | None) -> str | None:
    span = "" if low_us is None or high_us is None else f" ({estimate(low_us)} to {estimate(high_us)})"
    return None if gain_us is None else estimate(gain_us) + span


def gain_rows(tried: list[Record]) -> list[Record]:
    """The key `changes` of a record, in words."""
    figures: list[tuple[str, str, Callable[[float], str]]] = [
        ("step", "step_us", duration),
        ("peak_memory", "peak_memory_bytes", size),
        *((name, name, "{:.2g}".format) for name in ("output_change", "gradient_change")),
    ]
    return [
        {"remedy": row["remedy"] or row["arm"], "outcome": row["outcome"]}
        | {"predicted_gain": _gain(row["predicted_us"], row["predicted_low_us"], row["predicted_high_us"])}
        | {"measured_gain": _gain(row["measured_us"], row["low_us"], row["high_us"])}
        | {name: None if row[key] is None else write(row[key]) for name, key, write in figures}
        for row in tried
    ]


def gains(tried: list[Record]) -> list[Block]:
    rows = gain_rows(tried)
    return [Heading(f"{GAINS_TITLE}:", 3), Table.of(rows, rows[0]), READING_GAINS] if rows else []


def experiment(detail: Detail) -> list[Block]:
    blocks: list[Block] = [Heading(detail.about["experiment"])]
    blocks += [*(f"{title}: {text}" for title, text in about(detail)), *warnings(detail.about), *detail.remarks]
    if detail.judged is not None:
        judged = Table.of(records(detail.judged), comparison_columns(detail.judged))
        return [*blocks, Heading(f"{tally(detail.judged)}:", 3), judged]
    blocks += [*gains(detail.changes), *cells(detail.cells)]
    hashes = [row for row in records(detail.hashes) if row["kind"] == "source" or row["is_empty"]]
    return blocks + (
        [Heading("Source hashes, and empty logs:", 3), Table.of(hashes, detail.hashes.columns)] if hashes else []
    )
