"""What a report says, whatever it is written as."""

from typing import NamedTuple

import pandas as pd

from kperf.compare.repeats import Repeats
from kperf.compare.run_comparison import Comparison
from kperf.present import advice, changes, implementations, step, top
from kperf.present import kernels as tables
from kperf.present.document import Block, Code, Heading, Table
from kperf.queries import inventory
from kperf.queries.frames import records
from kperf.queries.kernels import Selection
from kperf.queries.top import Ranking
from kperf.roofline.floors import RECOVERABLE
from kperf.roofline.hardware import Profile

TITLE = "Kernel measurements"
REGIMES, ROWS = 12, 5
LONG = 30  # rows of a table
_FORMULAS = """\
memory floor  = bytes / bandwidth
compute floor = FLOPs / the peak of the row's class
floor         = the larger of the two
SOL           = 100 × floor / time
recoverable   = max(0, min(time − max(floor, latency floor), own time))"""
_METHOD = (
    "Times are medians per call. Bytes are the least traffic: each input read once and each output written once. "
    "Own time is what a call adds to the GPU's busy time, without waiting and overlap. A row is latency-bound "
    "if both its floor and its time are tiny: by default, under 3 and 20 µs.",
    RECOVERABLE,
    "A row's hash is the first 12 hex digits of the SHA-256 of its source lines or, for a trace, of its figures.",
)


class Parts(NamedTuple):
    """What stands before the plots, and what after them, where long tables are closed."""

    answer: list[Block]
    details: list[Block]


def answer(rankings: list[Ranking], more: int, repeats: list[Repeats], findings: int) -> list[Block]:
    """Returns a section per program: its findings, and then where its time goes."""
    blocks: list[Block] = []
    for ranking in rankings:
        regime = ranking.focus.regime
        heading, *rest = advice.blocks(ranking.focus.assessment, findings)
        blocks += [heading, *(_repeats(same) for same in repeats if same.shown == regime.run.name), *rest]
        if regime.timeline:
            blocks += [Heading("Where the time goes", 3), step.split(regime.timeline, ranking.focus.plan_us)]
        blocks += top.ranking_blocks(ranking)
    return [*blocks, *advice.not_shown(more)]


def _repeats(same: Repeats) -> str:
    return (
        f"This is the median of {len(same.runs)} repeats: {', '.join(same.runs)}. "
        f"The others' GPU time lies from {same.least_pct:+.1f} % to {same.most_pct:+.1f} % of it."
    )


def comparison(found: Comparison) -> Parts:
    """Of a long table, the answer has only the rows that changed."""
    opening = Heading("Did it help?")
    if len(found.rows) <= LONG:
        return Parts([opening, *changes.comparison(found), *found.notes], [])
    rows = changes.changed(found.rows)[:LONG]
    shown: list[Block] = [changes.rows_table(found, rows)] if rows else []
    answer = changes.comparison(found, [*shown, f"All {len(found.rows):,} rows are listed further down."])
    return Parts([opening, *answer, *found.notes], [Heading("Every row of the comparison"), changes.rows_table(found)])


def subjects(table: pd.DataFrame, repeats: list[Repeats]) -> Parts:
    """A timing table has no step to advise on. Its answer is how the subject fares."""
    parts = Parts([], [])
    for run, own in table.groupby("run", sort=False):
        heading, *rest = implementations.blocks(own, only_summary=True)
        parts.answer.extend([heading, *(_repeats(same) for same in repeats if same.shown == run), *rest])
        behind = own[own["ratio_band"].isin(["wrong", "behind"])].sort_values("ratio", na_position="first")
        if len(behind):
            parts.answer.extend([Heading("Furthest behind:", 3), implementations.workloads_table(behind.head(ROWS))])
        parts.details.extend([Heading(f"Every workload of {run}"), implementations.workloads_table(own)])
    return parts


def details(selection: Selection, profiles: list[Profile], every_row: pd.DataFrame) -> list[Block]:
    """The sources include the repeats that the selection leaves out."""
    blocks = [*tables.tables(selection, hashes=True), *selection.notes, *tables.legend(selection.rows)]
    if profiles:
        ceilings = inventory.ceilings(profiles)
        blocks += [Heading("Ceilings"), Table.of(records(ceilings), ceilings.columns)]
    sources = every_row[["run", "source_file", "source_sha256"]].drop_duplicates()
    blocks += [Heading("Method"), Code(_FORMULAS), *_METHOD, Heading("Sources")]
    return [*blocks, Table.raw(["run", "file", "SHA-256"], [list(row.values()) for row in records(sources)])]
