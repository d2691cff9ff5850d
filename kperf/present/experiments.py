"""Builds the pages for A/B experiments."""

from collections import Counter, defaultdict
from collections.abc import Callable

import pandas as pd

from kperf.present.changes import comparison_columns, tally
from kperf.present.document import Block, Code, Heading, Table
from kperf.queries.experiments import Detail, Overall, Results
from kperf.queries.frames import Record, records
from kperf.redaction import MASK
from kperf.stats.difference import MIN_RUNS
from kperf.stats.paired import Pooled
from kperf.wording import count, duration, estimate, size

GAINS_TITLE = "Predicted and measured gains"
READING_GAINS = (
    "Each remedy is applied on top of those kept before it, and a positive gain means a shorter step. "
    "The output and gradient changes are relative errors against the unmodified program."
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


def verdicts(results: Results) -> list[tuple[str, str]]:
    """Returns a sentence for each arm and screen, preceded by its verdict."""
    return [
        (
            overall.pooled.verdict if overall.pooled else "unknown",
            _screen(results, overall) + _verdict_sentence(overall),
        )
        for overall in results.overall
    ]


def short_verdicts(results: Results) -> list[str]:
    """Returns a few words for each arm and screen, for a list of experiments."""
    texts = []
    for overall in results.overall:
        pooled = overall.pooled
        figures = f"{pooled.change_pct:+z.1f} % against {overall.reference}, {pooled.verdict}" if pooled else "unknown"
        texts.append(f"{_screen(results, overall)}{overall.arm} {figures}")
    return texts


def tally_of(overall: list[Overall]) -> str:
    """Returns how many of the arms and screens have each verdict."""
    counts = Counter(verdict.pooled.verdict if verdict.pooled else "unknown" for verdict in overall)
    return ", ".join(f"{number} {verdict}" for verdict, number in counts.most_common())


def _screen(results: Results, overall: Overall) -> str:
    return f"{overall.screen}: " if overall.screen and results.cells["screen"].nunique() > 1 else ""


def _verdict_sentence(overall: Overall) -> str:
    if overall.reference is None:
        return f"{overall.arm} has no verdict, since the record names no reference arm."
    if overall.pooled is None:
        return f"{overall.arm} has no verdict, since its times are not paired by process with {overall.reference}'s."
    pooled = overall.pooled
    clauses = [f"{overall.arm} {_standing(pooled, overall.reference)}"]
    wins = f"it wins {pooled.pairs_faster} of {count(pooled.pairs, 'pair')}"
    changes_pct = pooled.setting_changes_pct.values()
    if len(changes_pct) > 1:
        wins += (
            f", and its {len(changes_pct)} settings range from {min(changes_pct):+z.1f} to {max(changes_pct):+z.1f} %"
        )
    clauses.append(wins)
    if overall.left_out:
        clauses.append(f"this leaves out {count(len(overall.left_out), 'setting')} with missing times")
    return "; ".join(clauses) + "."


def _standing(pooled: Pooled, reference: str) -> str:
    change = f"{pooled.change_pct:+z.1f} %"
    if pooled.low_pct is None:
        return (
            f"is at {change} against {reference}, but a verdict takes {MIN_RUNS} processes and not {pooled.processes}"
        )
    figures = f"{change} ({pooled.low_pct:+z.1f} to {pooled.high_pct:+z.1f})"
    threshold = f"{pooled.threshold_pct:.3g} %"
    if pooled.verdict == "unknown":
        return f"cannot be told from {reference}, at {figures}"
    if pooled.verdict == "same":
        average = " on average" if len(pooled.setting_changes_pct) > 1 else ""
        return f"is within {threshold} of {reference}{average}, at {figures}"
    caveat = "" if pooled.is_beyond_min_change else f", though perhaps by less than {threshold}"
    return f"is {pooled.verdict} than {reference}, at {figures}{caveat}"


def legend(results: Results) -> str:
    threshold = f"{results.min_change_pct:g} %"
    return (
        "A negative change means that the arm is faster than the reference, which need not be the control. "
        "An arm's verdict pools the settings of each process, and has its own 95 % interval. "
        "The cells' intervals hold for all cells together, so they are wider. "
        f"A cell is faster or slower if its whole interval is beyond {threshold}, "
        f"and the same if its whole interval is within {threshold}. A verdict takes at least three rounds."
    )


def about(detail: Detail) -> list[tuple[str, str]]:
    """Returns the titles and texts that describe an experiment."""
    fields = ("change", "decision", "date", "commit_sha", "correctness", "conclusion")
    pairs = [(name.removesuffix("_sha").capitalize(), detail.about[name]) for name in fields]
    shown = {detail.about[name] for name in (*fields, "experiment")}
    extra = [
        ("GPU" if key == "gpu" else key.replace("_", " ").capitalize(), text)
        for key, text in detail.texts.items()
        if text not in shown and key != "patch"
    ]
    pairs = [pairs[0], *extra, *pairs[1:]]
    pairs += [(f"Arm {arm}", text or "(no settings)") for arm, text in detail.arms.items()]
    pairs.append(("Source", f"{detail.about['source_file']}, SHA-256 {detail.about['source_sha256']}"))
    return [(title, text) for title, text in pairs if text]


def warnings(row: Record) -> list[str]:
    """Returns the warnings for a row of the list of experiments."""
    notes = {
        "disagree": f"{row['disagree']} of {row['cells']} cells disagree with the times per process.",
        "unchecked": f"{row['unchecked']} of {row['cells']} cells cannot be checked.",
        "empty_logs": f"{row['empty_logs']} of {row['logs']} log hashes are of an empty file: they prove nothing.",
    }
    return [note for name, note in notes.items() if row[name]]


def remarks(detail: Detail) -> list[str]:
    """Returns the record's failures and notes. A note that several arms share is given once."""
    arms_by_note: dict[str, list[str]] = defaultdict(list)
    for remark in detail.remarks:
        arm = next((arm for arm in detail.arms if remark.startswith(f"{arm}: ")), None)
        arms_by_note[remark.removeprefix(f"{arm}: ") if arm else remark] += [arm] if arm else []
    return [f"{', '.join(arms)}: {note}" if arms else note for note, arms in arms_by_note.items()]


def patch_caveat(patch: str) -> str | None:
    """Warns if the stored patch may differ from the user's files, so that `git apply` would refuse it."""
    if MASK not in patch and "\N{REPLACEMENT CHARACTER}" not in patch:
        return None
    return (
        "A secret was masked in this patch, or a character was not UTF-8, so it may not apply. "
        "`kperf try --patch FILE` writes the exact bytes."
    )


def screen_title(screen: object, reference: object) -> str:
    arm = f"the reference arm is {reference}" if isinstance(reference, str) else "the record names no reference arm"
    return f"{screen or 'All rows'}: {arm}"


def cell_columns(table: pd.DataFrame) -> list[str]:
    optional = ("low_pct", "high_pct", "verdict", "agrees", "note")
    return [name for name in CELL_COLUMNS if name not in optional or table[name].notna().any()]


def cells(results: Results) -> list[Block]:
    blocks: list[Block] = []
    for (screen, reference), screen_rows in results.cells.groupby(["screen", "reference"], sort=False, dropna=False):
        blocks += [
            Heading(screen_title(screen, reference), 3),
            Table.of(records(screen_rows), cell_columns(screen_rows)),
        ]
    return [*blocks, legend(results)] if blocks else []


def _gain_text(gain_us: float | None, low_us: float | None, high_us: float | None) -> str | None:
    if gain_us is None:
        return None
    if low_us is None or high_us is None:
        return estimate(gain_us)
    return f"{estimate(gain_us)} ({estimate(low_us)} to {estimate(high_us)})"


def _optional(write: Callable[[float], str], value: float | None) -> str | None:
    return None if value is None else write(value)


def gain_rows(tried: list[Record]) -> list[Record]:
    """Formats the entries of a record's `changes` key for a table."""
    return [
        {
            "remedy": (row["remedy"] or row["arm"]) + (f" ({row['flags']})" if row.get("flags") else ""),
            "outcome": row["outcome"].partition(":")[0],  # the error of a crash is printed under the table
            "predicted_gain": _gain_text(row["predicted_us"], row["predicted_low_us"], row["predicted_high_us"]),
            "measured_gain": _gain_text(row["measured_us"], row["low_us"], row["high_us"]),
            "step": _optional(duration, row["step_us"]),
            "peak_memory": _optional(size, row["peak_memory_bytes"]),
            "output_change": _optional("{:.2g}".format, row["output_change"]),
            "gradient_change": _optional("{:.2g}".format, row["gradient_change"]),
        }
        for row in tried
    ]


def gains(tried: list[Record]) -> list[Block]:
    rows = gain_rows(tried)
    return [Heading(f"{GAINS_TITLE}:", 3), Table.of(rows, rows[0]), READING_GAINS] if rows else []


def ab(results: Results) -> list[Block]:
    return [*(text for _, text in verdicts(results)), *cells(results)]


def experiment(detail: Detail) -> list[Block]:
    blocks: list[Block] = [Heading(detail.about["experiment"]), *(text for _, text in verdicts(detail.results))]
    blocks += [*(f"{title}: {text}" for title, text in about(detail)), *warnings(detail.about), *detail.remarks]
    if detail.judged is not None:
        judged = Table.of(records(detail.judged), comparison_columns(detail.judged))
        return [*blocks, Heading(f"{tally(detail.judged)}:", 3), judged]
    blocks += gains(detail.changes)
    if patch := detail.texts.get("patch"):
        blocks += [Heading("The patch:", 3), Code(patch)]
    blocks += cells(detail.results)
    hashes = [row for row in records(detail.hashes) if row["kind"] == "source" or row["is_empty"]]
    if hashes:
        blocks += [Heading("Source hashes and empty logs:", 3), Table.of(hashes, detail.hashes.columns)]
    return blocks
