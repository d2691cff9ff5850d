"""Breaks each regime's step into plan, outside, exposed communication, other work and idle, and lists why it idles."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd
from sqlalchemy import Connection

from kperf.db import loading
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.records.steps import Step

PLACE = ["run", "process", "device", "regime"]
COLUMNS = [
    *(*PLACE, "steps", "step_us", "busy_us", "idle_pct"),
    *("plan_us", "outside_us", "comm_us", "other_us", "idle_us", "ranks", "fastest_step_us", "is_slowest"),
    *("host_wait_us", "untraced_step_us", "p50_us", "p99_us", "requests", "tokens_per_s", "inferred", "graph_pct"),
    *("wall_us", "run_id", "line", "job", "rank", "sets_pace", "between_us", "stack"),
    *("counted_bytes", "clock_mhz", "model_bytes", "model_floor_us", "model_roof", "model_tokens_per_s"),
    *("peak_memory_bytes", "steady_steps", "step_with_outliers_us", "model_expected_bytes", "model_expected_us"),
]


def place(row: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns the run, process, device and regime that a row belongs to."""
    return tuple(row[name] for name in PLACE)


def _lines(connection: Connection, rows: pd.DataFrame) -> list[Record]:
    """Returns the timelines that the measurements belong to."""
    wanted = {place(row) for row in records(rows[PLACE].drop_duplicates())}
    runs = id_list(rows["run_id"].unique())
    lines = query(
        connection, f"SELECT * FROM all_regimes WHERE run_id IN ({runs}) AND wall_us > 0 ORDER BY run_id, line"
    )
    return [line for line in records(lines) if place(line) in wanted]


def split(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per rank and regime of `rows`, with the parts of its steady step.

    The five parts add up to `step_us`. Without a plan, all of the kernels' time is `outside_us`.
    """
    plan_us: dict[tuple[Any, ...], float] = defaultdict(float)
    in_plan = (rows["section"] == "plan") & (rows["weight_us"] > 0)
    for row in records(rows.loc[in_plan, [*PLACE, "total_own_us", "comm_us"]]):
        plan_us[place(row)] += (row["total_own_us"] or 0) - (row["comm_us"] or 0)
    lines = _lines(connection, rows)
    timelines = {run.id: run.timelines for run in loading.outlines(connection, {line["run_id"] for line in lines})}
    for line in lines:
        parts = timelines[line["run_id"]][line["line"]].breakdown(plan_us[place(line)])
        line |= {name: getattr(parts, name) for name in ("plan_us", "outside_us", "comm_us", "other_us", "idle_us")}
    table = frame(lines, COLUMNS)
    # A job's ranks wait for each other, so their step times are similar. The pace setter counts as the slowest.
    group_keys = [table["job"].fillna(""), table["run"].where(table["job"].isna(), ""), table["regime"]]
    ranks = table.groupby(group_keys)["step_us"]
    slowness = table["step_us"].mask(table["sets_pace"].eq(True), float("inf"))
    return table.assign(
        ranks=ranks.transform("size"),
        fastest_step_us=ranks.transform("min"),
        is_slowest=slowness.groupby(group_keys).rank(method="first", ascending=False) == 1,
    )


def _child_rows(connection: Connection, lines: list[Record], table: str, order: str) -> list[Record]:
    """Returns the timelines' rows in `table`, each with its timeline's `PLACE` columns and step counts."""
    about = (*PLACE, "steps", "steady_steps")
    wanted = {(line["run_id"], line["line"]): {name: line[name] for name in about} for line in lines}
    runs = id_list({line["run_id"] for line in lines})
    parts = query(connection, f"SELECT * FROM {table} WHERE run_id IN ({runs}) ORDER BY run_id, line, {order}")
    return [wanted[key] | row for row in records(parts) if (key := (row["run_id"], row["line"])) in wanted]


def waits(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the idle time of a steady step by cause and site, the largest first, and then that of the outliers."""
    listed = _child_rows(connection, _lines(connection, rows), "timeline_wait", "kept_us DESC, total_us DESC, position")
    for wait in listed:
        if wait["in_outlier"]:
            wait["wait_us"] = wait["total_us"] / (wait["steps"] or 1)
        else:
            wait["wait_us"] = wait["kept_us"] / (wait["steady_steps"] or 1)
    return frame(listed, [*PLACE, "cause", "site", "wait_us", "site_kind", "gap_us", "in_outlier"])


def single_steps(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    return steps_of(connection, _lines(connection, rows))


def steps_of(connection: Connection, lines: list[Record]) -> pd.DataFrame:
    return frame(_child_rows(connection, lines, "timeline_step", "number"), [*PLACE, *Step._fields])


def batches(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a serving engine's steady step time by the number of requests in the batch."""
    steps = single_steps(connection, rows).dropna(subset="requests")
    steps = steps[~steps["is_outlier"].astype(bool)].assign(step_us=steps["step_us"] - steps["stall_us"])
    by_size = []
    for _, batch in steps.groupby([*PLACE, "requests"], dropna=False):
        times_us = batch["step_us"]
        statistics = {
            "steps": len(batch),
            "step_us": times_us.mean(),
            "busy_us": batch["busy_us"].mean(),
            "p50_us": times_us.quantile(0.5),
            "p99_us": times_us.quantile(0.99),
            "tokens_per_s": 1e6 * batch["tokens"].sum(skipna=False) / times_us.sum() if times_us.sum() else None,
        }
        by_size.append(records(batch[[*PLACE, "requests"]].head(1))[0] | statistics)
    return frame(by_size, [*PLACE, "requests", "steps", "step_us", "p50_us", "p99_us", "busy_us", "tokens_per_s"])


def gaps(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the measurements that are preceded by idle gaps, longest gap first."""
    idle = rows.assign(idle_step_us=rows["idle_before_us"] / rows["steps"].fillna(1))
    idle = idle[idle["idle_step_us"] > 0].sort_values("idle_step_us", ascending=False, kind="stable")
    return idle[["id", *PLACE, "phase", "label", "shape", "calls", "idle_step_us"]]


DETAILS = {"split": split, "waits": waits, "batches": batches, "each": single_steps, "gaps": gaps}
