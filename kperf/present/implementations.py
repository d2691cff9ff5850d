"""Builds the page that compares one implementation, the subject, with its alternatives."""

import pandas as pd

from kperf.present.document import Block, Heading, Table
from kperf.queries import implementations
from kperf.queries.frames import records
from kperf.wording import count

NONE_YET = "There are no implementations. Ingest a timing table: `kperf ingest FILE --hardware GPU --subject NAME`."
BANDS = (
    "The ratio is the best alternative's time over the subject's. "
    "The subject is ahead at 1.05 or more, and behind below 0.95. Where the host limits it, wall time counts too. "
    "At the ceiling means 80 % of the speed of light or more; latency-bound rows are not rated. "
    "An implementation whose result is wrong is never ranked."
)
_MAX_NAMED_OPS = 6
SUMMARY_COLUMNS = [
    "op",
    "workloads",
    "geomean_ratio",
    "worst_ratio",
    "ahead",
    "level",
    "behind",
    "median_sol_pct",
    "at_ceiling",
    "wrong_results",
]


def workload_columns(alternatives: list[str]) -> list[str]:
    return [
        "op",
        "workload",
        "dtype",
        "time_us",
        *alternatives,
        "ratio",
        "ratio_band",
        "tflops",
        "sol_pct",
        "bound",
        "sol_band",
        "wrong",
    ]


def standing(table: pd.DataFrame) -> list[str]:
    """Returns sentences that say how one run's subject compares with its alternatives, and which workloads it lacks."""
    subject = table["subject"].iloc[0]
    band_counts = table["ratio_band"].value_counts()
    sentences = []
    bands = [band for band in ("ahead", "level", "behind", "wrong") if band in band_counts]
    if bands:
        standings = ", ".join(f"{band} in {band_counts[band]:,}" for band in bands)
        sentences.append(f"Of {count(len(table), 'workload')}, {subject} is {standings}.")
    missing_by_op = table.loc[table["id"].isna(), "op"].value_counts()
    if len(missing_by_op):
        listed = ", ".join(f"{number} of {op}" for op, number in missing_by_op.head(_MAX_NAMED_OPS).items())
        if len(missing_by_op) > _MAX_NAMED_OPS:
            listed += f", and {missing_by_op.iloc[_MAX_NAMED_OPS:].sum()} of other ops"
        sentences.append(f"{subject} has no time for {count(int(missing_by_op.sum()), 'workload')}: {listed}.")
    return sentences


def sweep_title(sweep: implementations.Sweep) -> str:
    title = " ".join(filter(None, (sweep.op, sweep.dtype, "against", sweep.axis)))
    return f"{title}, at {sweep.fixed}" if sweep.fixed else title


def workloads_table(table: pd.DataFrame) -> Table:
    wide, alternatives = implementations.widened(table)
    rows = [row | {"wall_us": row["wall_us"] if row["host_limited"] else None} for row in records(wide)]
    wall = ["wall_us"] if any(row["wall_us"] for row in rows) else []
    return Table.of(rows, ["id", *workload_columns([*wall, *alternatives])])


def blocks(table: pd.DataFrame, only_summary: bool) -> list[Block]:
    page: list[Block] = []
    for (run, subject), group in table.groupby(["run", "subject"], sort=False):
        page += [Heading(f"{run}: {subject} against its alternatives"), *standing(group)]
        if not only_summary:
            page.append(workloads_table(group))
        page += [Heading("Per op:", 3), Table.of(records(implementations.per_op(group)), SUMMARY_COLUMNS)]
    return [*page, BANDS] if page else [NONE_YET]
