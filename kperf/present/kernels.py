"""Builds the tables of kernels, split into those that a plan launches and those outside it."""

from collections.abc import Iterator

import pandas as pd

from kperf.present.document import Block, Heading, Table
from kperf.queries.frames import Record, records
from kperf.queries.kernels import Selection
from kperf.roofline.floors import FLAGS
from kperf.wording import place

SECTIONS = {"plan": "Kernels this plan launches", "outside": "Kernels outside this plan", None: "Kernels"}
NO_PLAN_HINT = (
    "No plan applies. To split these into the kernels that your engine launches and the rest, declare one: "
    "`kperf plan add NAME FILE`, or `kperf plan add NAME --from-run RUN`."
)
_MAX_REASONS = 8


def with_lines(table: pd.DataFrame) -> list[Record]:
    """Returns the rows, each with its range of lines in the source file as `lines`."""
    rows = records(table)
    for row in rows:
        first = row["line_start"]
        last = row["line_end"]
        if first is None:
            row["lines"] = None
        else:
            row["lines"] = str(first) if first == last else f"{first}–{last}"
    return rows


def varying(table: pd.DataFrame, *names: str) -> list[str]:
    """Returns those of the columns that have more than one value."""
    return [name for name in names if table[name].nunique(dropna=False) > 1]


def known(table: pd.DataFrame, *names: str) -> list[str]:
    """Returns those of the columns that have a value in any row."""
    return [name for name in names if table[name].notna().any()]


def share_column(table: pd.DataFrame) -> list[str]:
    return known(table, "share_pct", "traced_share_pct")[:1]


def expected_columns(table: pd.DataFrame) -> list[str]:
    has_loose_floor = len(table) > 0 and table["flags"].str.contains("loose_floor").any()
    return ["expected_us", "expected_pct"] if has_loose_floor else []


def table_columns(table: pd.DataFrame) -> list[str]:
    """Returns the columns that are informative for these rows."""
    has_overlap = len(table) > 0 and table["flags"].str.contains("overlapped").any()
    has_copies = (table["kind"] == "memcpy").any()
    return [
        "id",
        *varying(table, "hardware", "model", "process", "device"),
        "phase",
        "label",
        "shape",
        "impl",
        *known(table, "calls"),
        "time_us",
        *(["own_us"] if has_overlap else []),
        "floor_us",
        "sol_pct",
        *expected_columns(table),
        "bound",
        *share_column(table),
        *(["rate_gbs"] if has_copies else []),
        *known(table, "counted_bytes", "traffic_ratio"),
        "recoverable_us",
        "flags",
        "lines",
    ]


def sections(selection: Selection) -> Iterator[tuple[str | None, pd.DataFrame]]:
    rows = selection.rows
    for section in ("plan", "outside") if selection.plan else (None,):
        yield section, rows[rows["section"] == section] if section else rows


def tables(selection: Selection, hashes: bool = False) -> list[Block]:
    blocks: list[Block] = []
    for section, rows in sections(selection):
        blocks.append(Heading(SECTIONS[section] + (f" ({selection.plan})" if section else "")))
        for (run, regime), group in rows.groupby(["run", "regime"], sort=False):
            hardware = group["hardware"].iloc[0] if not varying(group, "hardware") else None
            columns = table_columns(group) + (["record_hash"] if hashes or known(group, "line_start") else [])
            blocks += [Heading(place(str(run), str(regime), hardware), 3), Table.of(with_lines(group), columns)]
        if rows.empty:
            blocks.append("None.")
    if selection.unmeasured:
        blocks += [Heading("Kernels of this plan with no measurement here")]
        blocks += [Table.of([{"name": name} for name in selection.unmeasured], ["name"])]
    return blocks


def legend(table: pd.DataFrame) -> list[str]:
    """Returns sentences that explain the table's flags, and why figures are unknown or estimated."""
    used = {flag for flags in table["flags"].unique() for flag in flags.split(",")}
    lines = [f"{flag}: {meaning}" for flag, meaning in FLAGS.items() if flag in used]
    has_floor = table["bound"].notna()
    for opening, rows in (("Unknown (?)", table[~has_floor]), ("Estimated", table[has_floor])):
        reasons = rows["floor_note"].value_counts().head(_MAX_REASONS)
        lines += [f"{opening} in {count} of the rows: {reason}." for reason, count in reasons.items()]
    if expected_columns(table):
        notes = table["expected_note"].value_counts()
        lines += [f"The expected time of {count} of the rows assumes that {note}." for note, count in notes.items()]
    return lines


def folded(table: pd.DataFrame, by: str) -> list[Block]:
    """Returns the tables for measurements that were summed by the column `by`."""
    blocks: list[Block] = []
    for (section, run, regime), group in table.groupby(["section", "run", "regime"], sort=False, dropna=False):
        title = place(str(run), str(regime)) + (f" · {SECTIONS[section]}" if isinstance(section, str) else "")
        times = known(group, "calls", "own_step_us", "total_own_us")
        floors = ["sol_pct", "with_floor_pct", *known(group, "recoverable_step_us", "recoverable_pct")]
        columns = [
            *varying(group, "hardware", "model"),
            by,
            "impl",
            "measurements",
            *times,
            *share_column(group),
            *floors,
        ]
        rows = [row | {by: row[by] or "(none)"} for row in records(group)]
        blocks += [Heading(title, 3), Table.of(rows, columns)]
    return blocks
